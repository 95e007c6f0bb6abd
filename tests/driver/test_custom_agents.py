"""Whole runs of a user's own agent."""

import json
import shutil
import sys
from dataclasses import replace

import pytest

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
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
