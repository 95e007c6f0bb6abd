import json
import shutil
import sys
from contextlib import ExitStack
from dataclasses import replace
from threading import Timer

import pytest

import clawfleet
from clawfleet import InputError, SweepConfig
from clawfleet.bench.chaos import results_in
from clawfleet.driver import doctor
from clawfleet.driver.estimate import estimates, total_estimate
from clawfleet.driver.sweep import load_sweep, read_sweep
from clawfleet.engine.vlm import checks
from clawfleet.engine.vlm.config import load_model_config
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.schedulers.budget import BudgetLimit
from clawfleet.utils.files import lock_folder
from tests.commands import invoke
from tests.data import ROOT
from tests.driver.sweeps import PRICE, dollars, write_model, write_sweep

BACKENDS = ("openai_compatible", "azure_openai", "anthropic", "gemini", "filesystem_queue")


def command(*args):
    done = invoke(*args)
    return done.exit_code, done.stdout, done.stderr


def test_five_transports_end_with_the_right_table_bill_and_status_and_finish_once_mended(tmp_path, monkeypatch):
    with ExitStack() as stack:
        servers = {}
        for backend in BACKENDS:
            settings = MockSettings(api_key="sk-right-key", requests_per_s=4 if backend == "gemini" else None)
            queue = tmp_path / "queue" if backend == "filesystem_queue" else None
            servers[backend] = stack.enter_context(MockServer(settings, queue_dir=queue))
            keys = {"api_key": None, "api_key_env": "SWEEP_KEY"} if backend == "azure_openai" else {}
            write_model(tmp_path, backend, servers[backend], backend, price=PRICE, **keys)
        servers["gemini"].script("throttle")
        monkeypatch.setenv("SWEEP_KEY", "sk-dead-key")
        sweep = ["sweep", write_sweep(tmp_path, BACKENDS, steps=3), "--json", "--cache", tmp_path / "cache", "--budget"]

        status, printed, said = command(*sweep, "anthropic=0.05usd")
        first = json.loads(printed)
        runs = {row["run"]["name"]: row["run"] for row in first["runs"]}
        assert status == 1 and [name for name in runs if not runs[name]["complete"]] == ["azure_openai", "anthropic"]
        assert "azure_openai: " in said and "401" in said and "anthropic: the budget of $0.0500 is reached" in said
        assert 0 < runs["anthropic"]["bill"]["dollars"] <= 0.05 and runs["gemini"]["health"]["faults_retried"]
        assert first["bill"]["dollars"] == pytest.approx(sum(dollars(each.counts) for each in servers.values()))

        before = {name: each.counts["requests"] for name, each in servers.items()}
        monkeypatch.setenv("SWEEP_KEY", "sk-right-key")
        status, printed, _ = command(*sweep, "anthropic=1usd")
    assert status == 0
    assert [name for name in servers if servers[name].counts["requests"] > before[name]] == list(BACKENDS[1:3])
    for row, (name, server) in zip(json.loads(printed)["runs"], servers.items(), strict=True):
        assert row["counts"]["episodes"] == 2 and row["run"]["health"]["calls"] == server.counts["replies"]
        assert row["run"]["bill"]["dollars"] == pytest.approx(dollars(server.counts))
        assert clawfleet.load_run(tmp_path / "out" / name / "baseline" / "seed-0").complete
    assert not [path for path in tmp_path.glob("out/**/*.json") if b"-key" in path.read_bytes()]


def test_a_sweep_makes_ordinary_runs_and_runs_only_what_is_new(tmp_path, server, undisturbed):
    for name in "mn":
        write_model(tmp_path, name, server)
    axes = "seeds = [0, 1]\n[settings.baseline]\n[settings.blind]\nverifier = false\n"
    results = clawfleet.sweep(SweepConfig(file=write_sweep(tmp_path, "m", axes, steps=3)))
    assert [each.name for each in results] == [f"m {s} seed {n}" for s in ("baseline", "blind") for n in (0, 1)]
    assert results_in(results[0].output) == undisturbed.files != results_in(results[1].output)
    assert results[2].health["calls"] == 6 < results[0].health["calls"]

    before, file = server.counts["requests"], write_sweep(tmp_path, "mn", steps=3)
    old, new = clawfleet.sweep(SweepConfig(file=file))
    assert old.summary == results[0].summary and server.counts["requests"] - before == new.health["calls"]
    status, printed, _ = command("metrics", tmp_path / "out")
    assert status == 0 and "| m/blind/seed-1 (simulated)" in printed


def test_jobs_fill_one_sweep_side_by_side_unless_they_would_share_a_budget(tmp_path, server):
    write_model(tmp_path, "m", server)  # the other model's file is not even there
    config = SweepConfig(file=write_sweep(tmp_path, ["m", "other"], episodes=1, steps=1), only=["M"])
    with lock_folder(tmp_path / "out/other/baseline/seed-0", ""), lock_folder(tmp_path / "out", ""):
        assert [(each.name, each.complete) for each in clawfleet.sweep(config)] == [("m", True)]
        with pytest.raises(InputError, match="another job holds its overall budget"):
            clawfleet.sweep(replace(config, budget="1M tokens"))
    with pytest.raises(InputError, match="did you mean 'other'"):
        clawfleet.sweep(replace(config, only=["othr"]))


def test_an_overall_budget_counts_the_runs_that_are_not_launched(tmp_path, server):
    for name in "mn":
        write_model(tmp_path, name, server)
    (first,) = clawfleet.sweep(SweepConfig(file=write_sweep(tmp_path, "m")))
    limit = server.counts["total_tokens"] + 1000
    (second,) = clawfleet.sweep(SweepConfig(file=write_sweep(tmp_path, "n"), budget=f"{limit} tokens"))
    assert first.complete and f"{limit - 1000:,} tokens spent" in second.cause and second.bill is None


def test_a_cached_rerun_makes_no_request_and_a_second_attempt_is_its_own(tmp_path, server):
    write_model(tmp_path, "m", server, price=PRICE, revision="step 1000")
    config = SweepConfig(file=write_sweep(tmp_path, "m", 'cache = "my cache"'))
    server.script("prose")
    (first,), counts = clawfleet.sweep(config), server.counts
    assert first.health["repeated_attempts"] == 1 and not first.health["planner_fallbacks"]

    (again,) = clawfleet.sweep(replace(config, output=tmp_path / "again", budget="1 token"))
    assert server.counts == counts and results_in(again.output) == results_in(first.output)
    assert again.bill["dollars"] == 0 and again.bill["saved_by_response_cache"] == pytest.approx(dollars(counts))

    write_model(tmp_path, "m", server, revision="step 2000")
    (other,) = clawfleet.sweep(replace(config, output=tmp_path / "other"))
    assert not other.bill["reused_calls"]


def test_a_server_that_is_still_starting_is_waited_for_and_holds_up_no_other(tmp_path, server, monkeypatch):
    monkeypatch.setattr(checks, "POLL_S", 0.02)
    with MockServer(MockSettings()) as late:
        write_model(tmp_path, "late", late, retry_deadline_s=0.01)
    write_model(tmp_path, "m", server)
    with ExitStack() as stack:

        def start_once_the_other_is_done():
            if len(list(tmp_path.glob("out/m/*/*/*/rollout_00"))) == 2:
                stack.enter_context(late)
            else:
                timer = Timer(0.05, start_once_the_other_is_done)
                timer.daemon = True
                timer.start()

        start_once_the_other_is_done()
        status, _, said = command("sweep", write_sweep(tmp_path, ["late", "m"]), "--wait-for-endpoint")
    assert status == 0 and "late: Waiting" in said and late.counts["replies"]


def test_early_stopping_leaves_a_marked_partial_run_that_can_be_finished(tmp_path, server):
    write_model(tmp_path, "m", server)
    file = write_sweep(tmp_path, "m", "[early_stop]\nwidth = 60", episodes=12, steps=1)
    status, printed, _ = command("sweep", file)
    requests = server.counts["requests"]
    assert (
        status == 0 and "stopped early, partial" in printed and not list(tmp_path.glob("out/**/metrics_summary.json"))
    )
    assert command("sweep", file)[0] == 0 and server.counts["requests"] == requests
    status, printed, _ = command("sweep", write_sweep(tmp_path, "m", episodes=12, steps=1))
    assert status == 0 and "partial" not in printed and server.counts["requests"] > requests


def test_an_estimate_is_free_and_a_pilot_counts_toward_the_sweep(tmp_path, server):
    write_model(tmp_path, "m", server, price=PRICE)
    file = write_sweep(tmp_path, "m", episodes=4)
    free = json.loads(command("sweep", file, "--estimate", "--json")[1])["total"]
    assert command("sweep", file, "--dry-run")[0] == 0
    assert not server.counts and not (tmp_path / "out").exists()
    status, printed, _ = command("sweep", file, "--pilot", 2, "--json")
    assert status == 0 and (free["finished"], json.loads(printed)["total"]["finished"]) == (0, 2)
    (result,) = clawfleet.sweep(SweepConfig(file=file))
    assert result.complete and result.health["calls"] == server.counts["requests"]


def test_a_flag_takes_the_place_of_the_files_value_and_a_changed_run_is_refused(tmp_path, server):
    write_model(tmp_path, "m", server)
    file = write_sweep(tmp_path, "m")
    assert command("sweep", file, "--episodes", "builtin:1", "--max-steps", 1)[0] == 0
    assert clawfleet.load_run(next(tmp_path.glob("out/m/*/seed-0"))).planned == 1
    with pytest.raises(InputError, match=r"seed-0: cannot resume.*max_steps was 1, now 2"):
        command("sweep", file, "--episodes", "builtin:1")
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(InputError, match="the price of m is unknown"):
        command("sweep", file, "--budget", "5")
    assert not (tmp_path / "out").exists()


def test_a_hosted_model_is_priced_with_no_key_and_set_against_its_published_row(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    model = ROOT / "configs/models/paper/gpt-5.5.json"
    run = ["run", "--episodes", "builtin:9", "--model-config", model, "--output", tmp_path / "out", "--json"]
    assert json.loads(command(*run, "--estimate")[1])["total"]["in_all"]["dollars"]["low"] > 0
    with pytest.raises(InputError, match="needs a key"):
        command(*run, "--dry-run")
    monkeypatch.setenv("OPENAI_API_KEY", "x")
    assert "reasoning_budget_tokens not sent (GPT-5.5: 512)" in json.loads(command(*run, "--dry-run")[1])["differences"]


def test_the_doctor_names_the_setting_whose_largest_request_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.setattr(doctor, "_fleet_checks", lambda task: {})  # slow, and tested with `doctor` itself
    with MockServer(MockSettings(context_tokens=12_000)) as server:
        write_model(tmp_path, "m", server)
        file = write_sweep(tmp_path, "m", "[settings]\nshort = {}\nlong = { history = 100 }", steps=100)
        status, printed, _ = command("sweep", file, "--doctor", "--json")
    (failed,) = (check for check in json.loads(printed)["checks"] if check["status"] == "failed")
    assert (status, failed["check"]) == (1, "largest") and failed["detail"].startswith("m long: ")


@pytest.mark.parametrize(("keys", "flags"), [({"max_in_flight": 2}, {"serial": False}), ({}, {})])
def test_runs_that_share_a_concurrency_limit_are_estimated_to_take_longer(tmp_path, server, keys, flags):
    write_model(tmp_path, "m", server, **keys)

    def hours(seeds):
        file = write_sweep(tmp_path, "m", f"seeds = {seeds}", episodes=40)
        return total_estimate(estimates(load_sweep(SweepConfig(file=file, flags=flags))[0])).hours_left.middle

    assert hours([0, 1, 2, 3]) / hours([0]) == pytest.approx(4, rel=0.1)


def test_two_agents_cannot_have_helpers_of_one_name(tmp_path, server, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for version in ("v1", "v2"):
        (tmp_path / version).mkdir()
        (tmp_path / version / "twin_helper.py").write_text(f"NAME = {version!r}")
        (tmp_path / version / "agent.py").write_text("import twin_helper\nclass A:\n async def act(self, o): ...")
    write_model(tmp_path, "m", server)
    file = write_sweep(tmp_path, "m", '[settings]\na.agent = "v1/agent.py:A"\nb.agent = "v2/agent.py:A"')
    with pytest.raises(InputError, match="two agents import a module twin_helper"):
        clawfleet.sweep(SweepConfig(file=file))


CLEAN = """episodes = "lists/é.json"
gpus = "0"
budget = "20usd"
models = ["a b.json", { config = "~/c.json", name = "c-1.5", budget = "5M tokens" }]
[settings.own]
agent = "agents/mine.py:Mine"
[settings.paper]
prompts = "release"
history = 20
"""


def read(tmp_path, text):
    (tmp_path / "x.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_sweep(tmp_path / "x.toml")


def test_paths_are_taken_from_the_files_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    file = read(tmp_path, CLEAN)
    assert file.models == {
        "a b": {"model_config": tmp_path / "a b.json"},
        "c-1.5": {"model_config": tmp_path / "home/c.json"},
    }
    assert file.flags == {"episodes": str(tmp_path / "lists/é.json"), "gpus": "0"}
    assert file.settings == {
        "own": {"agent": f"{tmp_path}/agents/mine.py:Mine"},
        "paper": {"prompts": "release", "history": 20},
    }
    assert (file.overall_budget, file.budgets, file.seeds) == (
        BudgetLimit(20, True),
        {"c-1.5": BudgetLimit(5e6, False)},
        [0],
    )


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"0"', "0").replace('"20usd"', "20").replace("history = 20", 'history = "20"'),
        CLEAN.replace('"a b.json"', '" a b.json "').replace("history = 20", "history = 20.0"),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    assert read(tmp_path, text) == read(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("gpus", "gpu", "unknown key 'gpu'; did you mean 'gpus'"),
        ("models", "model", "did you mean 'models'"),
        ("history", "histroy", "settings.paper: unknown key 'histroy'; did you mean 'history'"),
        ("history = 20", "history = true", "settings.paper: history: expected a number"),
        ("history = 20", "seeds = [1]", "settings.paper: seeds: holds for all runs"),
        ("[settings.own]", "[settings]\nlimit = 3\n[settings.own]", "settings: limit: holds for all runs"),
        ('gpus = "0"', 'cache = ""', "cache: is empty"),
        ("settings.own", 'settings."../own"', "cannot name a folder"),
        ('"c-1.5"', '".."', "cannot name a folder"),
        ('"c-1.5"', '"A B"', "models: a b is given 2 times"),
        ('"5M tokens"', '"5M"', "models: c-1.5: budget: expected an amount"),
        ('"a b.json"', '{ name = "x" }', "models, entry 1: config: missing"),
        (
            "history = 20",
            'model_args.base_url = "x"',
            "settings.paper: model_args: base_url: a setting may change only",
        ),
        ('"a b.json"', "3", "models, entry 1: expected a table"),
        ('gpus = "0"', "seeds = [1, 1]", "seeds: 1 is given 2 times"),
        ('gpus = "0"', f"seeds = {[*range(200)]}", "800 runs are more than the limit"),
        ('gpus = "0"', "gpus = ", "line 2"),
        ('gpus = "0"', "#" * (1 << 20), "larger than the limit of 1 MiB"),
        ('gpus = "0"', "gpus = " + "[" * 5000, ""),
        ('gpus = "0"', "early_stop = { widht = 3 }", "early_stop: unknown key 'widht'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_its_file_and_place(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=rf"sweep .*x\.toml: .*{cause}"):
        read(tmp_path, CLEAN.replace(old, new))


@pytest.mark.parametrize(("name", "runs"), [("table2", 9), ("table3", 10), ("simulated", 4)])
def test_the_shipped_sweeps_name_models_that_load(name, runs, monkeypatch):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(variable, "x")
    file = read_sweep(ROOT / "configs" / "sweeps" / f"{name}.toml")
    assert len({load_model_config(entry["model_config"]).model for entry in file.models.values()}) == len(file.models)
    assert len(file.models) * len(file.settings) * len(file.seeds) == runs


@pytest.mark.parametrize("part", ["a", '"a"', " 'a' "])
def test_a_key_of_very_many_parts_is_refused(tmp_path, part):
    (tmp_path / "sweep.toml").write_text("\n" + ".".join([part] * 150_000) + " = 1")
    with pytest.raises(InputError, match="line 2 has a key of more than the limit of 32 dotted parts"):
        read_sweep(tmp_path / "sweep.toml")


def test_baselines_and_agents_run_once_for_each_setting_that_applies_to_them(tmp_path, server, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up")
    (tmp_path / "p.py").write_text("class Net:\n def __init__(self, size): ...\n def act_batch(self, seen): ...")
    write_model(tmp_path, "m", server, extra_body={"top_p": 0.5})
    (tmp_path / "x.toml").write_text("""
        episodes = "builtin:1"
        history = 3
        models = ["m.json", "openai/gpt-5.5", "oracle", { agent = "p.py:Net", agent_args = { size = 2 } }]
        [settings]
        paper = {}
        hot = { model_args = { temperature = 0.7, extra_body.top_k = 3 } }
        depth = { observe = ["depth"] }
        chance = { agent = "random", observe = "collisions" }
    """)
    runs, _ = load_sweep(SweepConfig(file=tmp_path / "x.toml", flags={"model_args": ["max_tokens=77"]}))
    tasks = {run.label: run.task for run in runs}
    assert [*tasks] == [
        *("m paper", "m hot", "m depth", "random", "gpt-5.5 paper", "gpt-5.5 hot", "gpt-5.5 depth"),
        *("oracle", "Net paper", "Net depth"),
    ]
    hot = tasks["m hot"].model
    assert (hot.temperature, hot.max_tokens, hot.extra_body) == (0.7, 77, {"top_p": 0.5, "top_k": 3})
    assert tasks["m paper"].model.temperature == 0 and tasks["gpt-5.5 depth"].settings().history == 3
    assert tasks["Net paper"].custom is tasks["Net depth"].custom and tasks["Net depth"].custom.args == {"size": 2}
    assert tasks["oracle"].model is tasks["random"].model is tasks["Net paper"].model is None


def test_a_setting_adds_to_an_agents_arguments(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "p.py").write_text("class Net:\n def __init__(self, **given): ...\n def act_batch(self, seen): ...")
    (tmp_path / "x.toml").write_text("""
        episodes = "builtin:1"
        models = [{ agent = "p.py:Net", agent_args = { checkpoint = "late.pt", heat = 0 } }]
        settings.hot.agent_args = { heat = 1 }
    """)
    [run], _ = load_sweep(SweepConfig(file=tmp_path / "x.toml", flags={"agent_args": ["device=cpu"]}))
    assert run.task.custom.args == {"checkpoint": "late.pt", "heat": 1, "device": "cpu"}
