"""What the viewer shows of each kind of agent's reasoning."""

from dataclasses import replace

import clawfleet
from clawfleet.analysis.report.humanclaw import humanclaw_report
from clawfleet.analysis.report.humanclaw_viewer import EpisodeFiles, episode_detail
from clawfleet.engine.store import journal
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import logs_in, model_file

FLAGS = {"episodes": "builtin:1", "max_steps": 2, "serial": True}


class Thinker:
    """Asks no model."""

    async def act(self, observation):
        return clawfleet.Choice("Turn<left><30>", "A wall.", reasoning=f"Thought {observation.step}.")


def steps_of(run):
    [entry] = humanclaw_report([run.output]).listing.entries
    return [{passage.title: passage.fields for passage in moment.passages} for moment in entry.detail().moments[:2]]


def test_a_tool_calling_models_reasoning_is_shown_at_each_step(tmp_path):
    with MockServer(MockSettings(reasoning=True)) as server:
        model = model_file(tmp_path, server.base_url)
        run = clawfleet.run(clawfleet.RunConfig(output=tmp_path / "run", model_config=model, agent="tools", **FLAGS))
    [log] = logs_in(run.output)
    for step, shown in zip(log.steps, steps_of(run), strict=True):
        said = [call.reply.reasoning for call in log.calls if call.step == step.step]
        assert all(said) and [text for _, text in shown["Model's reasoning"]] == said
        assert ("Sees", step.decision.visible_state) in shown["Tool call"]


def test_an_agent_with_no_model_is_shown_in_its_own_words(tmp_path):
    run = clawfleet.run(clawfleet.RunConfig(output=tmp_path, agent=Thinker, **FLAGS))
    assert steps_of(run) == [{"Agent": [("Sees", "A wall."), ("Reasoning", f"Thought {n}.")]} for n in (0, 1)]


def test_the_planners_and_the_verifiers_reasoning_are_told_apart(undisturbed, monkeypatch):
    log = logs_in(undisturbed.output)[0]
    planner = log.calls[0]
    inline = replace(planner.reply, text="<think>\nIs it safe?\n</think>{}")
    log.calls = [
        replace(planner, reply=replace(planner.reply, reasoning="Where is it?")),
        replace(planner, stage="verifier", reply=inline),
    ]
    monkeypatch.setattr(journal, "read", lambda path: (log, 0))
    first, second, *_ = episode_detail(EpisodeFiles(*[undisturbed.output] * 3)).moments
    assert first.passages[-1].fields == [("Planner", "Where is it?"), ("Verifier", "Is it safe?")]
    assert "Model's reasoning" not in [passage.title for passage in second.passages]
