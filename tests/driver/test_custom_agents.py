"""Whole runs of a user's own agent."""

import asyncio
import io
import json
import shutil
import sys
from dataclasses import replace

import pytest
from PIL import Image

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.engine.store import journal
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import run_main
from tests.data import ROOT
from tests.driver.support import cut, logs_in, model_file

LOOKER = """
import zlib
from clawfleet import Choice

class Looker:
    seen = 0

    async def act(self, observation):
        self.seen = zlib.crc32(observation.image, self.seen)
        return Choice(f"Turn<left><{60 + (self.seen + observation.seed) % 6000 / 100}>", "The target is there.")
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "looker.py").write_text(LOOKER)
    flags = {"episodes": "builtin:1", "max_steps": 3, "serial": True, "resume": True}
    return clawfleet.RunConfig(output=tmp_path / "run", agent="looker:Looker", **flags)


def test_the_example_is_journalled_billed_and_resumed_like_the_planner(config, tmp_path):
    shutil.copy(ROOT / "examples" / "note_taker.py", tmp_path)
    with MockServer(MockSettings(revoke_after=2)) as server:
        config = replace(config, agent="note_taker.py:NoteTaker", model_config=model_file(tmp_path, server.base_url))
        assert not clawfleet.run(config).complete and len(logs_in(config.output)[0].steps) == 2
        server.settings = MockSettings()
        result = clawfleet.run(config)
    assert result.complete and server.counts["replies"] == result.health["calls"] == 3
    [scores] = result.episodes.values()
    assert scores["cost"]["token_source"] == "provider_exact" and scores["cost"]["vlm_calls"] == 3
    files = [json.loads(path.read_bytes()) for path in sorted(config.output.glob("*/*/step*"))]
    assert files[1]["response"]["mid_level_goal"] in files[2]["prompt"]
    decisions = [step.decision for step in logs_in(config.output)[0].steps]
    assert [(d.action.action_name, d.visible_state) for d in decisions] == [
        (file["response"]["action_name"], file["response"]["visible_state"]) for file in files
    ]


def test_an_agent_with_no_model_resumes_on_every_image_unless_it_was_edited(config, tmp_path):
    assert clawfleet.run(config).complete
    files, manifest = results_in(config.output), json.loads((config.output / "run.json").read_bytes())
    assert [d for d in manifest["differences"] if "looker" in d or "prompts" in d] == ["own agent looker:Looker"]
    assert len(cut(config.output, 3).steps) == 2
    assert clawfleet.run(replace(config, agent="./looker.py:Looker")).complete and results_in(config.output) == files
    (tmp_path / "looker.py").write_text(LOOKER.replace("60 +", "50 +"))
    with pytest.raises(clawfleet.InputError, match="agent_digest was"):
        clawfleet.run(config)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("1 / (1 - observation.step)", "looker:Looker, step 1: ZeroDivisionError at"),
        ("await observation.ask('?')", "the run has no model; give --model-config"),
    ],
)
def test_an_error_leaves_the_episode_unfinished(config, tmp_path, line, cause):
    (tmp_path / "looker.py").write_text(LOOKER.replace("return", f"{line}\n        return"))
    result = clawfleet.run(config)
    assert cause in result.cause and len(result.unfinished) == 1 and result.summary is None


def actions_in(output):
    return [[step.decision.action.action_name for step in log.steps] for log in logs_in(output)]


def test_a_serial_run_uses_the_callers_own_factory_and_logs_what_it_prints(config, capsys):
    made = []

    class Turner:
        def __init__(self, degrees):
            self.degrees = degrees
            made.append(self)

        async def act(self, observation):
            await asyncio.to_thread(print, "at step", observation.step)
            return clawfleet.Choice(f"Turn<left><{self.degrees}>", reasoning="Looking round.")

    config = replace(config, agent=lambda degrees: Turner(degrees), agent_args=["degrees=40"], agent_revision="v1")
    assert clawfleet.run(config).complete and made and actions_in(config.output) == [["Turn<left><40>"] * 3]
    assert capsys.readouterr().out == ""
    assert next(config.output.glob("logs/*")).read_text() == "at step 0\nat step 1\nat step 2\n"
    assert "Looking round." in next(config.output.glob("*/*/step000*")).read_text()
    for change, cause in {"agent_args": {"degrees": 50}, "agent_revision": "v2"}.items():
        with pytest.raises(clawfleet.InputError, match=f"{change}.* was "):
            clawfleet.run(replace(config, **{change: cause}))


def test_what_an_agents_own_thread_prints_stays_out_of_the_json(config, tmp_path, capsys):
    printing = "await asyncio.get_running_loop().run_in_executor(None, print, 'From a thread.')"
    printing += "; sys.stdout.writelines(['A ', 'line.'])\n        self.seen ="
    (tmp_path / "looker.py").write_text("import asyncio, sys" + LOOKER.replace("self.seen =", printing))
    flags = "--episodes", "builtin:1", "--max-steps", 1, "--serial", "--output", config.output, "--json"
    status, printed, said = run_main(capsys, "run", "--agent", config.agent, *flags)
    assert not status and json.loads(printed) and "From a thread." in said
    assert next(config.output.glob("logs/*")).read_text() == "A line."


def test_an_agent_that_samples_starts_its_episode_afresh(config):
    angles = iter(range(10, 100, 10))

    class Sampler:
        async def act(self, observation):
            return clawfleet.Choice(f"Turn<left><{next(angles)}>")

    config = replace(config, agent=Sampler)
    clawfleet.run(config)
    cut(config.output, 3)
    assert clawfleet.run(config).complete
    assert actions_in(config.output) == [["Turn<left><50>", "Turn<left><60>", "Turn<left><70>"]]
    [abandoned] = journal.abandoned_journals(config.output)
    assert len(journal.read(abandoned)[0].steps) == 2


@pytest.mark.parametrize(("before", "after"), [({0, 1}, {2}), ({0}, {0, 1})], ids=["fewer", "more"])
def test_so_does_one_that_samples_when_to_ask(config, tmp_path, before, after):
    asks_at = set(before)

    class Asker:
        async def act(self, observation):
            seen = await observation.ask("What is this?", observation.image) if observation.step in asks_at else ""
            return clawfleet.Choice("Turn<left><30>", seen)

    with MockServer(MockSettings()) as server:
        config = replace(config, agent=Asker, model_config=model_file(tmp_path, server.base_url))
        clawfleet.run(config)
        assert len(cut(config.output, 3 + len(before)).steps) == 2
        asks_at ^= before ^ after
        assert clawfleet.run(config).complete
    [log] = logs_in(config.output)
    assert [call.step for call in log.calls] == sorted(after) and len(journal.abandoned_journals(config.output)) == 1


class Wrapper:
    def __init__(self, overrule_at=None):
        self.overrule_at = overrule_at

    async def act(self, observation):
        proposed = await clawfleet.Planner().act(observation)
        respelled = replace(proposed, action=proposed.action.lower())
        reviewed = await clawfleet.Verifier().review(observation, respelled)
        overruled = observation.step == self.overrule_at
        return clawfleet.Choice("Step back<0.33>", reasoning="My arm hit something.") if overruled else reviewed


def test_the_public_planner_and_verifier_ask_and_decide_as_the_built_in_agent_does(config, tmp_path):
    with MockServer(MockSettings()) as server:
        config = replace(config, model_config=model_file(tmp_path, server.base_url), max_steps=5)
        for name, agent, args in (
            ("own", Wrapper, None),
            ("paper", "planner", None),
            ("over", Wrapper, ["overrule_at=0"]),
        ):
            assert clawfleet.run(replace(config, output=tmp_path / name, agent=agent, agent_args=args)).complete
    [own], [paper], [over] = (logs_in(tmp_path / name) for name in ("own", "paper", "over"))
    assert [step.decision for step in own.steps] == [step.decision for step in paper.steps]
    assert any(step.decision.route for step in own.steps)
    first, second = (step.decision for step in over.steps[:2])
    assert first.action == first.proposed and first.action.action_name == "Step back<0.33>"
    assert "My arm hit something." in second.exchanges[0].prompt


@pytest.mark.parametrize("agent", ["planner", "tools", "bare"])
def test_a_built_in_agent_is_given_the_senses_and_resumes_with_them(config, tmp_path, agent):
    with MockServer(MockSettings()) as server:
        senses = {"observe": "Collisions, depth,proprioception", "camera_size": "96x64", "camera_fov": 110}
        config = replace(config, agent=agent, model_config=model_file(tmp_path, server.base_url), **senses)
        result = clawfleet.run(config)
        [log], files = logs_in(config.output), results_in(config.output)
        cut(config.output, 4)
        assert clawfleet.run(config).complete and results_in(config.output) == files
    assert not any(step.decision.fallback for step in log.steps)
    for text in "depth map", "Your pelvis is 0.", "other than the ground":
        assert all(text in step.decision.exchanges[0].prompt for step in log.steps)
    for text in "observes depth, proprioception, collisions", "96×64 camera", "110° field of view":
        assert text in result.differences


def test_a_policy_is_told_its_senses(config):
    class Policy:
        def __init__(self):
            self.seen = []

        def act_batch(self, observations):
            self.seen += observations
            return [
                clawfleet.Choice(["Turn<left><60>", "Walk<forward><normal>"][each.step % 2]) for each in observations
            ]

    policy = Policy()
    assert clawfleet.run(
        replace(config, agent=policy, observe=["depth", "proprioception"], camera_size="96x64")
    ).complete
    start, turned, walked = (each.proprioception for each in policy.seen)
    assert (start.forward_m, start.turned_left_deg) == (0, 0) and 0.8 < start.pelvis_height_m < 1
    assert turned.turned_left_deg == pytest.approx(60, abs=15) and walked.forward_m > 2 * abs(walked.left_m) + 0.1
    assert policy.seen[0].collisions is None and policy.seen[0].depth.shape == (64, 96)
    assert Image.open(io.BytesIO(policy.seen[0].image)).size == (96, 64)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"observe": "depth,smell"}, "--observe: expected any of depth, proprioception, collisions, found 'smell'"),
        ({"observe": "collisions", "metrics": False}, "--observe collisions: needs contacts"),
        ({"camera_size": "4000x10"}, "--camera-size: expected WIDTHxHEIGHT or one number, each from 32 to 2048"),
        ({"camera_fov": float("nan")}, "--camera-fov: expected degrees from 10 to 150"),
        ({"agent_args": ["size=1"]}, "is made with the arguments size"),
        ({"agent": "random", "agent_args": ["size=1"]}, "--agent-arg: is for an agent of your own"),
        ({"agent": Wrapper()}, "each episode needs an agent of its own, so give its class"),
        ({"agent": lambda: 3}, "needs a method `async def act"),
    ],
)
def test_a_mistaken_setting_is_refused(config, flags, cause):
    with pytest.raises(clawfleet.InputError, match=cause):
        clawfleet.run(replace(config, **flags))
