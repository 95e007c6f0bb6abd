"""Whole runs of agents that clawfleet starts."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import psutil
import pytest

import clawfleet
from clawfleet.analysis.results import load_run
from clawfleet.driver.merge import merge_shards
from clawfleet.driver.outside import controller
from clawfleet.driver.outside.episode import MAX_REJECTED_CALLS, MAX_REQUESTS
from clawfleet.driver.outside.services import AgentServices, RunAgents
from clawfleet.driver.status import read_status
from clawfleet.engine.agent.outside import OutsideAgent
from clawfleet.engine.ports import ActorLost
from clawfleet.engine.records import Step
from clawfleet.engine.runner import Recorder
from clawfleet.engine.store import journal
from clawfleet.errors import InputError
from tests.driver.scripted_server import ScriptedServer, completion
from tests.driver.support import CLI, alive, logs_in, model_file, wait_until

KEY = "sk-proj-Zq81hT0vLm3xW9aa27bYcD4e"
TOO_LONG = 400, {"error": {"message": "The prompt is too long.", "code": "context_length_exceeded"}}
GB = 1 << 30


class ScriptedAgent:
    def __init__(self, folder):
        self.folder, self.plan = folder, folder / "plan.json"
        self.command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("scripted_agent.py")), str(self.plan)]

    def run(self, *scripts, server=None, model=(), name="run", **flags):
        """One episode for each script."""
        self.plan.write_text(json.dumps(scripts))
        flags = {"episodes": f"builtin:{len(scripts)}", "max_steps": 3, "camera_size": 32, "resume": True} | flags
        config = server and model_file(self.folder, server.base_url, **dict(model))
        return clawfleet.run(
            clawfleet.RunConfig(
                output=self.folder / name, agent_command=self.command, model_config=config, serial=True, **flags
            )
        )

    def notes(self, key):
        path = self.plan.with_suffix(".notes")
        rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
        return [row for row in rows if key in row]


@pytest.fixture
def agent(tmp_path, monkeypatch):
    monkeypatch.setattr(controller, "_SIGNAL_S", 0)
    return ScriptedAgent(tmp_path)


def running(pids):
    return alive([process for process in psutil.process_iter() if process.pid in pids])


def test_an_agent_gets_a_clean_start_and_leaves_nothing_behind(agent, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("PRIVATE", "1")
    monkeypatch.setenv("SHARED", "2")
    with ScriptedServer(lambda number, body: completion(f"Your key is {KEY}.")) as server:
        script = "describe children ask turn ask ask bad stand ask"
        result = agent.run(script, server=server, model={"api_key": KEY}, agent_args={"env": "SHARED"})

    (seen,), (log,) = agent.notes("env"), logs_in(result.output)
    env, token = seen["env"], seen["env"]["CLAWFLEET_MCP_TOKEN"]
    assert (env["OPENAI_API_KEY"], env["SHARED"], "PRIVATE" in env) == (token, "2", False)
    assert env["OPENAI_BASE_URL"] == env["CLAWFLEET_MCP_URL"].replace("/mcp", "/v1")
    assert (seen["files"], seen["leads"], seen["image"]) == ([], True, b"\x89PNG".hex())
    assert "observation 0" in seen["prompt"] and seen["stdin"] == seen["prompt"]
    assert KEY not in agent.plan.with_suffix(".notes").read_text()
    assert not running(agent.notes("pids")[0]["pids"]) and not Path(seen["cwd"]).parents[1].exists()
    assert next(result.output.glob("logs/*")).read_text() == "My token is ***\n"

    assert {(body["model"], body["max_tokens"]) for body in map(json.loads, server.bodies)} == {("m", 1200)}
    assert [(call.step, call.attempt) for call in log.calls] == [(0, 0), (1, 0), (1, 1)]
    assert (result.bill["calls"], result.bill["unscored_calls"]) == (4, 1)  # the last came after the Stop
    assert log.steps[-1].decision.is_active_stop and result.health["calls_rejected"] == 1
    assert result.complete and result.protocol == "native-actions-v2" and "not isolated" in result.differences


def test_which_endings_are_scored(agent):
    scripts = {
        "turn": "turn_ended",
        "bad " * (MAX_REJECTED_CALLS + 1): "attempts_used",
        "ask " * (MAX_REQUESTS + 1): "attempts_used",
        "stand crash": None,
        "turn turn turn crash": None,
    }
    with ScriptedServer() as server:
        result = agent.run(*scripts, server=server)
    assert result.complete and len(server.bodies) == MAX_REQUESTS
    ends = [journal.read(result.output / f"journal/{key}.jsonl.gz")[0].steps[-1] for key in result.episodes]
    assert [step.decision.early_end for step in ends] == [*scripts.values()]


def test_a_crash_or_a_hang_is_not_scored_and_a_resume_starts_afresh_and_keeps_the_bill(agent, tmp_path):
    with ScriptedServer() as server:
        flags = {"server": server, "shard": "1/1", "budget": "1Mtokens"}
        crashed = agent.run("ask turn ask crash", "ask turn crash", **flags)
        assert "exited with status 1: Out of cheese; its output is in logs/" in crashed.cause
        hung = agent.run("hang", "crash", hang_timeout=1, **flags)
        assert "--hang-timeout" in hung.cause and not hung.episodes and hung.bill["calls"] == 3

        second = agent.run("ask stand", "ask stand", **flags)
        assert second.complete and second.health["steps"] == 2 and second.health["fresh_starts"] == 4
        assert second.bill["calls"] == read_status(second.output).bill["calls"] == len(server.bodies) == 5
        assert json.loads((second.output / "spending.json").read_text())["tokens"] == 5 * 2050

    merge_shards([second.output], tmp_path / "merged")
    merged = load_run(tmp_path / "merged")
    assert (merged.bill["calls"], merged.health["fresh_starts"]) == (5, 4)


def test_a_fault_at_the_proxy_never_becomes_an_action_or_an_early_end(agent):
    def answer(number, body):
        if number == 5:
            agent.plan.with_suffix(".asked").touch()
            wait_until(lambda: not running([agent.notes("pid")[0]["pid"]]))
        return {1: TOO_LONG, 3: TOO_LONG, 4: TOO_LONG, 6: (500, {})}.get(number, completion())

    with ScriptedServer(answer) as server:
        scripts = "ask ask stand", "ask", "ask stand", "ask-and-leave", "ask stand"
        result = agent.run(*scripts, server=server)
    assert len(result.episodes) == 2  # the agent that mended its request, and the one whose fault was retried
    gave_up, acted, impatient = result.unfinished.values()
    assert "gave up" in gave_up and "called a tool after" in acted and "did not wait" in impatient
    assert (result.bill["calls"], result.health["faults_retried"]) == (3, 1)


@pytest.mark.parametrize("stop", ["budget", "outage"])
def test_an_agent_that_goes_on_after_a_stop_is_not_scored(agent, stop):
    big = completion(usage={"prompt_tokens": 30_000, "completion_tokens": 50})
    with ScriptedServer(lambda number, body: big if number == 1 or stop == "budget" else (401, {})) as server:
        result = agent.run("ask turn ask ask stand", server=server, budget="50ktokens" if stop == "budget" else None)
    assert not result.episodes and len(logs_in(result.output)[0].steps) == 1
    assert ("budget" if stop == "budget" else "401") in result.cause
    assert len(server.bodies) == (1 if stop == "budget" else 2) and "error" in agent.notes("reply")[1]["reply"]


def test_an_agent_plays_on_when_an_actor_is_lost(agent, monkeypatch):
    """Actors are lost before step 1 is recorded, after that, and after the last step."""
    append, losses = Recorder.append, [(1, "before"), (1, "after"), (2, "after")]

    def lose(record, when):
        if isinstance(record, Step) and losses[:1] == [(record.step, when)]:
            losses.pop(0)
            raise ActorLost("host")

    async def append_and_lose(self, record):
        lose(record, "before")
        await append(self, record)
        lose(record, "after")

    monkeypatch.setattr(Recorder, "append", append_and_lose)
    with ScriptedServer() as server:
        result = agent.run("ask turn ask turn ask stand", server=server)
    assert result.complete and not losses and not result.health.get("fresh_starts") and result.bill["calls"] == 3
    assert [json.loads(row["result"])["observation_id"] for row in agent.notes("result")] == [1, 2, 3]


def test_a_command_that_always_fails_stops_the_run(agent):
    result = agent.run(*["crash"] * 7)
    assert "5 episodes failed before any action" in result.cause and json.loads(agent.plan.read_text()) == ["crash"] * 2
    with pytest.raises(InputError, match="agent_digest"):
        agent.command.append("--other")
        agent.run(*["crash"] * 7)


def test_a_source_file_that_changes_during_the_run_stops_it(agent, tmp_path):
    source = tmp_path / "settings.py"
    source.write_text("speed = 1")
    agent.command.append(str(source))

    def edit(number, body):
        source.write_text("speed = 2")
        return completion()

    with ScriptedServer(edit) as server:
        result = agent.run("ask stand", "stand", "stand", server=server)
    assert len(result.episodes) == len(logs_in(result.output)) == 1 and "settings.py has changed" in result.cause


def test_no_agent_outlives_a_driver_that_is_killed(agent):
    agent.plan.write_text(json.dumps(["describe children clear-environment"]))
    flags = ["--episodes", "builtin:1", "--serial", "--output", agent.folder / "run"]
    with subprocess.Popen([*CLI, "run", "--agent-command", " ".join(agent.command), *flags]) as driver:
        try:
            wait_until(lambda: agent.notes("pids") or driver.poll() is not None)
            pids, folder = agent.notes("pids")[0]["pids"], Path(agent.notes("cwd")[0]["cwd"])
            assert len(running(pids)) == 3
            wait_until(lambda: psutil.Process(pids[0]).name() == "sleep")
        finally:
            driver.kill()
    wait_until(lambda: not running(pids) and not folder.exists(), 60)


def test_the_example_runs_with_a_model_and_further_senses(server, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    flags = {"episodes": "builtin:1", "max_steps": 2, "observe": "depth,proprioception", "camera_size": 32}
    command, model = f"{sys.executable} examples/mcp_agent.py", model_file(tmp_path, server.base_url)
    config = clawfleet.RunConfig(
        output=tmp_path / "run", agent_command=command, model_config=model, serial=True, **flags
    )
    (log,) = logs_in(clawfleet.run(config).output)
    assert [step.decision.visible_state for step in log.steps] == [call.reply.text for call in log.calls]
    assert len(log.moves) == 2 and all("Your pelvis" in step.decision.exchanges[0].prompt for step in log.steps)


async def test_an_agent_that_is_still_loading_does_not_count_as_measured(monkeypatch):
    clock, sizes = SimpleNamespace(monotonic=lambda: now), iter([GB * min(second, 20) for second in range(1, 99)])
    now, services = 0, AgentServices(0)
    state = SimpleNamespace(task=SimpleNamespace(max_steps=1, config=SimpleNamespace(hang_timeout=300)), steps={})
    watcher = controller.OutsideController(OutsideAgent(command=("a",)), 0, state, Mock(), services)
    (run,), episode = services.runs, SimpleNamespace(is_over=False, steps=0, idle_s=lambda since: 0)

    async def pass_a_second(seconds):
        nonlocal now
        now += 1
        process.status = 1 if run.measured else None
        await services.measure()

    monkeypatch.setattr("clawfleet.driver.outside.services._memory_by_session", lambda: {1: next(sizes)})
    monkeypatch.setattr("clawfleet.driver.outside.services.time", clock, raising=False)
    monkeypatch.setattr(controller, "time", clock)
    monkeypatch.setattr(controller, "asyncio", SimpleNamespace(sleep=pass_a_second))
    run.pids, process, watcher._agent_exited = {1}, SimpleNamespace(status=None), AsyncMock()
    await watcher._watch(episode, process)
    assert run.peak_bytes == 20 * GB


async def test_live_agents_are_limited_by_their_measured_memory(monkeypatch):
    monkeypatch.setattr("clawfleet.driver.outside.services.free_memory", lambda: 10 * GB)
    services, run = AgentServices(0), RunAgents(episodes := {"a"}, max_steps=100, pids={os.getsid(0)})
    services.runs.append(run)
    assert services.has_room(run)
    episodes.add("b")
    assert not services.has_room(run)  # until one is measured

    await services.measure()
    assert run.peak_bytes >= psutil.Process().memory_info().rss // 2
    run.measured, run.held_bytes = True, 0
    limits = []
    for run.peak_bytes in GB // 8, GB, 100 * GB:
        limits.append(run.limit(10 * GB))
    assert limits == [12, 3, 1] and not services.has_room(run)
    episodes.clear()
    assert services.has_room(run)
