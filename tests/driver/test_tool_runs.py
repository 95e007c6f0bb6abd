"""Whole runs of the tools and bare agents."""

import json
import shutil
from dataclasses import replace

import pytest

import clawfleet
from clawfleet.analysis.humanclaw import HUMANCLAW
from clawfleet.analysis.report.humanclaw_viewer import EpisodeFiles, episode_detail
from clawfleet.bench.chaos import results_in
from clawfleet.driver.schedule import FleetSizer
from clawfleet.engine.metrics.score import score
from clawfleet.engine.store import journal
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.schedulers.sizing import Machine, size_fleet
from tests.commands import invoke
from tests.driver.scripted_server import ScriptedServer, completion
from tests.driver.support import cut, logs_in, model_file, record_ends

FLAGS = {"agent": "tools", "episodes": "builtin:1", "max_steps": 4, "serial": True}


@pytest.fixture
def config(server, tmp_path):
    model = model_file(tmp_path, server.base_url, backend="anthropic", revision="1")
    return clawfleet.RunConfig(output=tmp_path / "run", model_config=model, **FLAGS)


def turn(observation):
    fields = {"request_id": f"r{observation}", "observation_id": observation, "visible_state": "A wall."}
    function = {"name": "turn", "arguments": json.dumps(fields | {"action_name": "Turn left 30"})}
    return completion(None, "tool_calls", {"tool_calls": [{"id": "c", "function": function}]})


def test_it_resumes_after_any_record_while_images_are_dropped_and_then_reruns_from_the_cache(config, server, tmp_path):
    config = replace(config, images=3, max_steps=5)
    assert clawfleet.run(replace(config, output=tmp_path / "whole", cache=tmp_path / "cache")).complete
    expected, (whole,) = results_in(tmp_path / "whole"), logs_in(tmp_path / "whole")
    for records in range(2, len(whole.calls) + len(whole.steps) + 1):
        shutil.copytree(tmp_path / "whole", output := tmp_path / f"cut{records}")
        kept, asked = cut(output, records), server.counts["requests"]
        clawfleet.run(replace(config, output=output, resume=True))
        assert results_in(output) == expected
        assert server.counts["requests"] - asked == len(whole.calls) - len(kept.calls)

    asked = server.counts["requests"]
    clawfleet.run(replace(config, cache=tmp_path / "cache"))
    assert results_in(config.output) == expected and server.counts["requests"] == asked


def test_a_late_step_takes_no_more_of_the_journal_than_an_early_one(tmp_path):
    with ScriptedServer(lambda number, body: turn(number - 1)) as server:
        result = server.run(tmp_path, **FLAGS | {"max_steps": 12, "thumbnails": False})
    data = next(result.output.glob("journal/*")).read_bytes()
    ends = record_ends(data)
    sizes = [after - before for before, after in zip(ends[0::2], ends[2::2], strict=False)]
    assert len(server.bodies[-1]) > 5 * len(server.bodies[0]) and sizes[-1] < 1.5 * sizes[1]
    assert len(journal.decode(data)[0].steps[-1].decision.exchanges[0].prompt) < 300


@pytest.mark.parametrize(
    ("later", "counts", "flag"),
    [
        (completion("I have arrived."), (0, 1, 0), "ended early"),
        (turn(7), (5, 0, 1), "call rejected"),
    ],
)
def test_an_early_end_is_scored_without_a_stop_counted_and_shown(tmp_path, later, counts, flag):
    with ScriptedServer(lambda number, body: later if b'"role":"tool"' in body else turn(0)) as server:
        result = server.run(tmp_path, **FLAGS)
    assert result.complete and result.health["steps"] == 2
    assert tuple(result.health[key] for key in ("calls_rejected", "turns_ended_early", "attempts_used_up")) == counts

    (log,) = logs_in(result.output)
    # With so wide a threshold, only the missing Stop can fail it.
    log.start = replace(log.start, scoring=replace(log.start.scoring, nav_distance_m=1000))
    success = score(log)["success"]
    assert success["geo_nav_sr_20cm"] and not success["nav_sr_20cm"] and not success["active_stop"]

    ((key, metrics),) = result.episodes.items()
    assert HUMANCLAW.actions(result.output / key / "rollout_00", metrics)[-1].text == "ended early"

    files = EpisodeFiles(result.output, result.output, next(result.output.glob("journal/*")))
    first, last = episode_detail(files).moments
    assert ("Sees", "A wall.") in first.passages[0].fields and flag in last.bad and last.title == "No action"


def test_a_server_that_never_gives_a_tool_call_is_stopped_and_nothing_is_scored(tmp_path):
    with ScriptedServer(lambda number, body: completion('<tool_call>{"name": "turn"}</tool_call>')) as server:
        result = server.run(tmp_path, **FLAGS)
        assert not result.episodes and "tool-call parser" in result.cause and len(server.bodies) <= 5
        flags = ["--episodes", "builtin:1", "--max-steps", 2, "--model-config", tmp_path / "model.json"]
        assert "called no tool" in invoke("doctor", "--agent", "tools", *flags, "--output", tmp_path / "other").stdout


@pytest.mark.parametrize(("failed_checks", "ends_early"), [(1, 1), (4, 0)])
def test_only_a_lasting_lack_of_tool_calls_is_an_outage(tmp_path, monkeypatch, failed_checks, ends_early):
    monkeypatch.setattr("clawfleet.engine.vlm.retry.FIRST_BACKOFF_S", 0.001)

    def answer(number, body):
        return completion("Done.") if 2 <= number <= 2 + failed_checks else turn(body.count(b'"role":"tool"'))

    with ScriptedServer(answer) as server:
        result = server.run(tmp_path, **FLAGS | {"max_steps": 2})
    assert result.complete and result.health["turns_ended_early"] == ends_early


def test_a_full_context_leaves_the_episode_unfinished_until_it_is_raised(tmp_path):
    full = completion("", "model_context_window_exceeded")
    with ScriptedServer(lambda number, body: full if number == 2 else turn(min(number - 1, 1))) as server:
        stopped = server.run(tmp_path, **FLAGS | {"max_steps": 2})
        assert "filled the model's context" in next(iter(stopped.unfinished.values())) and stopped.bill["calls"] == 2
        assert server.run(tmp_path, **FLAGS | {"max_steps": 2}).health["calls"] == 2


def test_without_usage_a_calls_arguments_count_as_output(tmp_path):
    with ScriptedServer(lambda number, body: turn(0) | {"usage": None}) as server:
        result = server.run(tmp_path, **FLAGS | {"max_steps": 1})
    assert result.bill["output_tokens"] == result.summary["cost"]["visible_output_tokens_per_step"] > 20


def test_the_bare_agent_sends_one_image_and_no_history_and_a_rejected_action_is_an_unusable_answer(tmp_path):
    replies = ['{"action_name": "Turn 90"}'] * 6 + ['{"visible_state": "A bed.", "action_name": "Turn right 120"}']
    with ScriptedServer(lambda number, body: completion(replies[number - 1])) as server:
        result = server.run(tmp_path, **FLAGS | {"agent": "bare", "max_steps": 2})
    (log,) = logs_in(result.output)
    assert [step.decision.action.action_name for step in log.steps] == ["Walk<forward><slow>", "Turn<right><120>"]
    assert result.health["planner_fallbacks"] == 1 and log.steps[1].decision.visible_state == "A bed."
    (first, _), (last, _) = (json.loads(server.bodies[at])["messages"][0]["content"] for at in (0, -1))
    assert first == last


def test_a_sweep_of_the_three_agents_on_ray_names_each_protocol_and_equals_the_serial_run(config, tmp_path):
    sweep = tmp_path / "sweep.toml"
    sweep.write_text(
        'episodes = "builtin:2"\nmax_steps = 4\nmodels = ["model.json"]\noutput = "out"\n'
        '[settings]\nplanner = {}\ntools = { agent = "tools" }\nbare = { agent = "bare" }\n'
    )
    results = clawfleet.sweep(clawfleet.SweepConfig(file=sweep))
    assert [(each.protocol, each.complete) for each in results] == [
        (None, True),
        ("native-actions-v2", True),
        ("bare", True),
    ]
    serial = clawfleet.run(replace(config, episodes="builtin:2"))
    assert results_in(serial.output) == results_in(results[1].output) and "tools agent" in serial.differences

    for command in "metrics", "compare":
        text = invoke(command, tmp_path / "out").stdout
        assert "(native-actions-v2, simulated)" in text and "(bare, simulated)" in text
    assert "Overall" in invoke("metrics", tmp_path / "out").stdout
    assert "Overall" not in invoke("metrics", results[0].output).stdout
    invoke("report", tmp_path / "out", "--output", tmp_path / "report")
    page = (tmp_path / "report/index.html").read_text()
    assert all(text in page for text in ("native-actions-v2", "Overall", "Rejected tool calls"))


@pytest.mark.parametrize(
    ("sits", "nav", "interact", "expected"),
    [
        (False, True, False, (1, None, 1)),
        (False, False, False, (0, None, 0)),
        (True, True, False, (None, 0, 0)),
        (True, False, True, (None, 1, 1)),
    ],
)
def test_overall_success_is_navigation_or_interaction_as_the_episode_asks(sits, nav, interact, expected):
    metrics = {"success": {"is_interact_episode": sits, "nav_sr_20cm": nav, "interact_sr": interact}}
    assert tuple(HUMANCLAW.value(metrics, rate) for rate in ("navigation_sr", "interact_sr", "overall_sr")) == expected


def test_a_budget_holds_and_finishes_the_episodes_that_it_starts(config, server):
    result = clawfleet.run(replace(config, episodes="builtin:4", budget="60000 tokens"))
    assert "budget" in result.cause and result.episodes and server.counts["total_tokens"] <= 60_000


def test_doctor_and_the_estimate_use_the_conversations_size(config, server):
    flags = [
        "--agent",
        "tools",
        "--episodes",
        "builtin:1",
        "--model-config",
        config.model_config,
        "--output",
        config.output,
    ]
    assert "50 images" in invoke("doctor", *flags).stdout
    profile = HumanClawTask(replace(config, max_steps=100)).request_profile()
    assert profile.images.max() == 50 and profile.images[50] == 41 and profile.chars[-1] > 5 * profile.chars[0]
    tools, bare = (
        json.loads(invoke("run", *flags, "--agent", agent, "--estimate", "--json").stdout)
        for agent in ("tools", "bare")
    )
    assert (
        tools["runs"][0]["in_all"]["input_tokens"]["middle"] > 10 * bare["runs"][0]["in_all"]["input_tokens"]["middle"]
    )


def test_a_sweep_is_sized_for_the_run_with_most_images(config):
    planner, tools = (HumanClawTask(replace(config, agent=agent)) for agent in ("planner", "tools"))
    machine = Machine(cpus=64, free_bytes=32 << 30)
    alone, both = (
        size_fleet(machine, sizer.demand(1218, None)) for sizer in (FleetSizer(planner), FleetSizer(planner, tools))
    )
    assert both.simulators < alone.simulators


@pytest.mark.parametrize(
    ("flags", "model", "error"),
    [
        ({"history": 5}, {}, "--history: is a setting of the planner, not of --agent tools"),
        ({"agent": "bare", "images": 2}, {}, "--images: is a setting of the planner and of tools, not of --agent bare"),
        ({"model_config": None}, {}, "--model-config: missing"),
        ({}, {"extra_body": {"tools": []}}, "extra_body: sets tools"),
        ({}, {"backend": "filesystem_queue", "queue_dir": "q", "base_url": None, "api_key": None}, "cannot carry"),
    ],
)
def test_a_setting_that_the_agent_cannot_use_is_refused(config, flags, model, error):
    path = config.model_config
    path.write_text(json.dumps(json.loads(path.read_text()) | model))
    with pytest.raises(clawfleet.InputError, match=error):
        clawfleet.run(replace(config, **flags))
