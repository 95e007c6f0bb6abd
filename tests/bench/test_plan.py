import json
import random
import shutil
from statistics import fmean

import pytest

from clawfleet.bench.plan import costs as plan_costs
from clawfleet.bench.plan.costs import EpisodeLength, StageCosts, assumed_lengths, read_costs
from clawfleet.bench.plan.predict import PredictionTarget, predict
from clawfleet.bench.plan.simulation import VirtualClock, VirtualFleet, VirtualWorker
from clawfleet.engine.ports import FleetError
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.errors import InputError
from tests.commands import invoke

SETUP = {"weights": "w", "width": 64, "precision": "float32", "device": "cpu", "motion_threads": 1}
SETUP |= {"world": "bullet", "renderer": "r", "cores": 2, "gpus": 0, "solver_steps": 30}


def cost(seconds, threads=1):
    return {"wall_s": seconds, "cpu_s": seconds * threads}


def costs(lone=0.01, further=0.001, step=0.05, host=0.002, driver=0.001, start_up=10, **setup):
    threads = setup.get("motion_threads", 1)
    return StageCosts(
        hardware={"cpu": "made up"},
        versions={},
        setup=SETUP | setup,
        motion=[{"size": size, **cost(lone + further * (size - 1), threads)} for size in (1, 8, 64)],
        first_open=cost(0.5),
        open=cost(0.1),
        step=cost(step),
        host_s=host,
        driver_s=driver,
        start_up_s=start_up,
        shut_down_s=1,
    )


def predicted(measured, episodes=64, concurrency=32, latency=0.0, **target):
    lengths = [EpisodeLength(scene="a", steps=20, moves=20, calls=30)] * episodes
    return predict(PredictionTarget(latency=latency, **target).scenario(measured, lengths, concurrency, 0))


def bench(*args):
    return invoke("bench", "plan", *args)


def test_work_slows_only_while_it_wants_more_cores_than_there_are():
    clock, ended = VirtualClock(cores=2), {}
    worker = VirtualWorker(clock)

    def process(name, delay_s, wait):
        yield clock.sleep(delay_s)
        yield wait
        ended[name] = clock.now

    clock.start(process("two threads", 0, VirtualWorker(clock).do((4, 8))))
    clock.start(process("first", 1, worker.do((1, 1))))
    clock.start(process("queued", 2, worker.do((1, 1))))
    clock.start(process("asleep", 0, clock.sleep(3)))
    clock.run()
    assert ended == pytest.approx({"first": 2.5, "asleep": 3, "queued": 4, "two threads": 5})


def test_background_work_has_only_the_cores_that_are_left():
    clock, ended = VirtualClock(cores=2), {}
    for name, work, background in ("behind", (3, 6), True), ("short", (1, 1), False), ("long", (3, 3), False):
        clock.compute(work, lambda name=name: ended.update({name: clock.now}), background)
    clock.run()
    assert ended == pytest.approx({"short": 1, "long": 3, "behind": 5})


def test_one_episode_at_a_time_takes_the_sum_of_its_parts():
    result = predicted(costs(), episodes=2, concurrency=1)
    assert result["wall_s"] == pytest.approx(10 + 0.5 + 0.1 + 40 * (0.01 + 0.05) + 100 * 0.003 + 1)


@pytest.mark.parametrize(
    ("measured", "target", "limit", "seconds"),
    [
        ({}, {"latency": 4, "concurrency": 4}, "concurrency, mostly model", 1920 * 4.33 / 4),
        ({}, {"latency": 0.5, "rate_limit": 2}, "rate limit", 1920 / 2),
        ({"step": 1, "host": 0.1}, {}, "cores, mostly world", (1280 + 320) / 2),
        ({"lone": 1, "further": 0.5, "width": 512, "motion_threads": 2}, {}, "cores, mostly motion", 1280 * 0.55),
        ({"width": 512}, {"cores": 16, "motion_rate": 5}, "motion server", 1280 / 5),
        ({"driver": 0.1}, {"cores": 16}, "driver", 320),
    ],
)
def test_it_names_the_limit_and_takes_about_that_long(measured, target, limit, seconds):
    result = predicted(costs(start_up=0, **measured), **target)
    assert result["limit"] == limit and result["wall_s"] == pytest.approx(seconds, rel=0.1)
    assert bool(result["throttled"]) == ("rate_limit" in target)


def test_batches_grow_with_the_queue():
    slow = costs(lone=1, further=0.01)
    assert predicted(slow, concurrency=1)["mean_batch_size"] == 1 and predicted(slow)["mean_batch_size"] > 10


@pytest.mark.parametrize("seed", range(60))
def test_any_fleet_finishes_every_episode_no_sooner_than_each_stage_allows(seed):
    rng = random.Random(seed)
    setup = rng.choice([{}, {"world": "habitat"}, {"width": 512, "motion_threads": 2}, {"gpus": 1, "device": "cuda:0"}])
    measured = costs(*(10 ** rng.uniform(-3, 0) for _ in range(5)), **setup)
    lengths = assumed_lengths(rng.choices("abcdefg", k=rng.randint(1, 40)), rng.randint(1, 12), seed)
    target = PredictionTarget(
        latency=rng.choice([0, 0.1, 5]), rate_limit=rng.choice([None, 0.1, 7]), cores=rng.randint(1, 40)
    )
    scenario = target.scenario(measured, lengths, rng.choice([None, 1, 3, 50]), seed)
    result = predict(scenario)
    playing_s, floors = result["wall_s"] - 11, result["floors_s"]
    fleet = VirtualFleet(scenario)
    assert fleet.run() == pytest.approx(playing_s) and all(timing.ended_s > 0 for timing in fleet.times)
    assert all(playing_s >= seconds - 1e-6 for stage, seconds in floors.items() if not stage.startswith("start-up"))
    live_s = sum(result["step_s"].values()) * result["workload"]["steps"]
    assert playing_s - 1e-6 <= live_s <= playing_s * scenario.sizes.concurrency + 1e-6


def test_batch_costs_are_interpolated_and_never_improve_past_the_last():
    measured = costs(lone=1, further=0.5)
    assert [measured.batch(size)[0] for size in (1, 3, 8, 20, 64, 128)] == pytest.approx([1, 2, 4.5, 10.5, 32.5, 65])


def test_assumed_episodes_are_as_long_as_the_published_ones():
    lengths = assumed_lengths(["a"] * 1218, 100, 0)
    assert fmean(length.steps for length in lengths) == pytest.approx(60.5, abs=2)
    assert sum(length.calls for length in lengths) / sum(length.steps for length in lengths) == pytest.approx(
        1.67, 0.01
    )


@pytest.fixture
def saved(tmp_path):
    costs(width=512, motion_threads=2).write(tmp_path / "costs.json")
    return tmp_path / "costs.json"


def test_the_output_is_labelled_and_states_what_it_assumes(saved, tmp_path):
    text = bench("--costs", saved, "--max-steps", 2, "--cores", 8).stdout
    assert text.startswith("Predicted: ") and "1,218 episodes" in text and "made up" in text
    assert "assumes: motion scales perfectly from 2 threads to 8" in text
    flags = ["--episodes", "builtin:6", "--concurrency", 2, "--json", "--plot", tmp_path / "plot.svg"]
    walls = json.loads(bench("--costs", saved, *flags).stdout)["wall_s_by_concurrency"]
    assert list(walls) == ["1", "2", "4", "6"] and walls["1"] > walls["2"] > walls["6"]
    assert "Predicted: " in (tmp_path / "plot.svg").read_text()
    assert "assumes" not in bench("--costs", saved, "--episodes", "builtin:1").stdout


def test_the_papers_split_is_predicted_with_a_runs_sizing_and_nothing_measured(monkeypatch):
    monkeypatch.delattr("clawfleet.bench.plan.predict.measure_costs")

    def plan(*flags):
        node = ["--world-ratio", 3, "--cores", 64, "--motion-rate", 150, "--max-steps", 1]
        return bench(*node, *flags).stdout

    text = plan("--memory", 256, "--gpu-memory", 40)
    assert text.startswith("Predicted: ") and "1,218 episodes" in text and "Not measured" in text
    assert "concurrency 1218," in text and "(limited by GPU memory)" in text
    small = json.loads(plan("--memory", 32, "--json"))
    assert small["fleet"]["simulators_limited_by"] == "memory" and small["fleet"]["concurrency"] < 400
    assert small["costs"]["step"]["wall_s"] == pytest.approx(1.22)


def test_the_lowest_motion_rate_meets_the_time_and_the_next_below_does_not(saved):
    def plan(rate, *flags):
        run = ["--costs", saved, "--episodes", "builtin:40", "--max-steps", 10, "--latency", 0.1, "--cores", 16]
        return json.loads(bench(*run, "--motion-rate", rate, *flags, "--json").stdout)

    lowest = plan(150, "--within", 0.7)["lowest_motion_rate"]
    assert plan(lowest)["wall_s"] <= 42 < plan(lowest - 1)["wall_s"]
    assert plan(150, "--within", 0.1)["lowest_motion_rate"] is None


def test_lengths_come_from_a_finished_run_only(saved, undisturbed, tmp_path):
    run = shutil.copytree(undisturbed.output, tmp_path / "run")
    work = json.loads(bench("--costs", saved, "--like", run, "--episodes", "builtin:6", "--json").stdout)["workload"]
    assert [work["steps"], work["calls"]] == [3 * undisturbed.result.health[name] for name in ("steps", "calls")]
    health = next(run.glob("*/rollout_00/health.json"))
    for counts, cause in ({"steps": 1e12}, "does not hold"), ({}, "is unfinished"):
        health.write_text(json.dumps({"counts": counts}))
        with pytest.raises(InputError, match=cause):
            bench("--costs", saved, "--like", run)


@pytest.mark.parametrize(
    ("flags", "change", "cause"),
    [
        ("--gpu-count 1", None, "no GPU is measured"),
        ("--gpu-count 1", {}, "no GPU is measured"),
        ("--gpu-count 0", {"setup": SETUP | {"gpus": 1}}, "the costs are for a GPU"),
        ("--gpu-count 0 --motion-rate 9", None, "is for a GPU"),
        ("--latency nan", None, "--latency: expected 0 to 3,600"),
        ("--world-ratio 3 --cores 4", None, "give --cores and --motion-rate"),
        ("--world-ratio 3", {}, "--costs: --world-ratio already determines it"),
        ("--world-ratio 3 --cores 4 --motion-rate 9 --solver-steps 2", None, "--world-ratio already determines it"),
        ("--within 60", None, "give --motion-rate"),
        ("--gpu-memory 40", None, "has no GPU"),
        ("--memory 0", None, "--memory: expected"),
        ("--cores 0", None, "--cores"),
        ("--concurrency 0", None, "--concurrency"),
        ("--like . --max-steps 3", None, "leave one of the two out"),
        ("--save-costs no/such/folder.json", None, "cannot be written"),
        ("--precision bfloat16", {}, "--costs already determines it"),
        ("", {"version": 2}, "version: 2 is unknown"),
        ("", {"step": cost(-1)}, "step.wall_s"),
        ("", {"step": {"wall_s": 1e-7, "cpu_s": 1e5}}, "step"),
        ("", {"motion": [{"size": 2, **cost(1)}] * 2}, "sizes must rise from 1"),
        ("", {"hardware": {"cpu": "\x1b[2J"}}, "hardware.cpu"),
        ("", {"setup": SETUP | {"world": "habitat"}}, "are for habitat"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(saved, monkeypatch, flags, change, cause):
    monkeypatch.delattr("clawfleet.bench.plan.predict.measure_costs")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | (change or {})))
    with pytest.raises(InputError, match=cause):
        bench(*flags.split(), *([] if change is None else ["--costs", saved]))


def test_it_measures_this_machine_and_predicts_the_same_from_the_file(monkeypatch, tmp_path):
    monkeypatch.setattr(plan_costs, "_TRIAL_STEPS", (4, 4))
    monkeypatch.setattr(plan_costs, "_SLOW_BATCH_S", 0)
    monkeypatch.setattr(plan_costs, "check_world_in_subprocess", lambda *args: "")  # it only warms a cache
    flags = ["--episodes", "builtin:2", "--json"]
    first = bench(*flags, "--save-costs", tmp_path / "costs.json")
    assert first.exit_code == 0, first.stderr
    assert first.stdout == bench(*flags, "--costs", tmp_path / "costs.json").stdout
    measured = read_costs(tmp_path / "costs.json")
    assert [batch.size for batch in measured.motion] == [1, 2, 4, 8]
    assert min(measured.host_s, measured.driver_s, measured.start_up_s, measured.step.cpu_s) > 0


def test_a_trial_run_that_fails_says_why(tmp_path):
    with pytest.raises(FleetError, match="trial run failed: error: weight manifest"):
        plan_costs.trial_run(RunConfig(output="", weights=tmp_path / "none.json"), builtin_episodes()[:1], 1)
