"""Whole runs on weights that declare further skills, and the commands that read them."""

import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest

import clawfleet
from clawfleet.analysis.replay import StoredRollout
from clawfleet.analysis.video.captions import read_captions
from clawfleet.bench.chaos import results_in
from clawfleet.cli.results import write_report
from clawfleet.driver.launch import log_warnings
from clawfleet.driver.schedule import FleetSizer
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.analysis.rollouts import edit_json
from tests.commands import invoke
from tests.data import ROOT
from tests.driver.support import cut, logs_in, model_file
from tests.engine.release.made_up_agent import made_up_prompts
from tests.skills import save_with_skills

STORED = ROOT / "tests" / "stored_skills" / "v4"
NAMES = ["Crouch<0.80>", "Visit shelf<-30><0.25>", "Wave", "Crouch<0.50>", "Stop/Stand"]
AGENT = """
from clawfleet import Choice

FIRST = Choice("crouch<9>")

class Mine:
    async def act(self, observation):
        if not observation.step:
            return FIRST
        later = ["Visit shelf<-30><0.25>", "Wave", "Crouch<0.5>", "Stop/Stand"]
        return Choice(later[observation.step - 1], observation.skills[-1])
"""


@pytest.fixture(autouse=True)
def import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The config of a finished run. Do not change its folder."""
    folder = tmp_path_factory.mktemp("declared")
    (folder / "mine.py").write_text(AGENT)
    flags = {"episodes": "builtin:1", "serial": True, "resume": True, "weights": save_with_skills(folder / "weights")}
    config = clawfleet.RunConfig(output=folder / "run", agent=f"{folder}/mine.py:Mine", **flags)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        assert clawfleet.run(config).complete
    return config


@pytest.fixture
def config(finished, tmp_path):
    return replace(finished, output=shutil.copytree(finished.output, tmp_path / "run"))


def test_its_steps_are_stored_scored_and_labelled(finished):
    [log], result = logs_in(finished.output), clawfleet.load_run(finished.output)
    assert [step.decision.action.action_name for step in log.steps] == NAMES
    assert log.steps[1].decision.visible_state == "Wave: Wave a hand. Example: Wave"
    [scores] = result.episodes.values()
    assert scores["success"]["n_sit"] == 0 and scores["cost"]["decision_steps"] == 5
    assert "declared skills (crouch, visit_shelf, wave)" in result.differences and not result.comparable
    with np.load(next(finished.output.glob("*/*/trajectory_before.npz"))) as arrays:
        assert arrays["step_action_cond_json"].tolist() == ["0.8", "[-30.0,0.25]", "null", "0.5"]


def test_it_replays_and_is_captioned(finished):
    assert json.loads(invoke("replay", finished.output, "--json").stdout)["ok"]
    assert [
        caption.action for caption in read_captions(StoredRollout(next(finished.output.glob("*/rollout_00"))))
    ] == NAMES


def test_it_resumes_to_the_same_bits(config):
    files = results_in(config.output)
    assert len(cut(config.output, 4).steps) == 3
    assert clawfleet.run(config).complete and results_in(config.output) == files


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda skills: skills["wave"]["declaration"].update(prompt="Hail."), "wave.declaration.prompt was 'Wave a"),
        (lambda skills: skills["crouch"]["declaration"]["parameters"][0].update(max=0.9), "crouch.declaration.param"),
        (lambda skills: skills.update(crouch=skills.pop("crouch")), "crouch.id was 8, now 10"),
        (lambda skills: skills.pop("wave"), "wave was .*, now None"),
    ],
)
def test_it_does_not_resume_with_other_declarations(config, edit, cause):
    other = shutil.copy(config.weights, config.weights.with_name("other.json"))
    edit_json(other, lambda row: edit(row["skills"]))
    with pytest.raises(clawfleet.InputError, match=f"cannot resume with other settings: .* skills.{cause}"):
        clawfleet.run(replace(config, weights=other))


def test_an_agent_that_names_one_fails_on_weights_without_it(finished, tmp_path):
    """Its module is loaded already, so its constant was made while the skill was on offer."""
    result = clawfleet.run(replace(finished, output=tmp_path, weights=None))
    assert "'crouch<9>' is not an action" in result.cause and not logs_in(tmp_path)[0].steps


def test_the_planner_uses_one_when_the_simulated_provider_proposes_it(finished, tmp_path, monkeypatch):
    monkeypatch.setattr("clawfleet.mock.replies._DECLARED_SHARE", 1)
    with MockServer(MockSettings()) as server:
        model = model_file(tmp_path, server.base_url)
        config = replace(finished, output=tmp_path / "run", agent="planner", model_config=model, max_steps=2)
        assert clawfleet.run(config).complete
    for step in logs_in(config.output)[0].steps:
        assert step.move and step.decision.action.action_id in (8, 9, 10)
    assert invoke("compare", finished.output, config.output).exit_code == 0


def test_the_releases_prompts_offer_none_and_say_so(finished, tmp_path, caplog):
    task = HumanClawTask(replace(finished, agent="planner", model_config=model_file(tmp_path, "http://127.0.0.1:1/v1")))
    task.prompts = made_up_prompts(tmp_path / "release")
    log_warnings([(task, task.episodes)], FleetSizer(task).size(1, 1))
    assert task.episode_config().declared == () and "(crouch, visit_shelf, wave); give --prompts builtin" in caplog.text


def test_a_run_without_any_has_the_prompts_of_stored_runs(undisturbed):
    now, before = (
        json.loads((run / "run.json").read_bytes()) for run in (undisturbed.output, ROOT / "tests/stored/v3")
    )
    assert not now["settings"]["skills"]
    assert now["settings"]["prompts"] == before["settings"]["prompts"]


def test_the_report_of_a_stored_run_counts_uses_and_shows_the_declaration_as_text(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    assert invoke("report", run).exit_code == 0
    page = " ".join((run / "report" / "index.html").read_text().split())
    row = page.partition("Crouch&lt;HEIGHT&gt; <small>Lower the body. {goal} ${x} &lt;b&gt; stay")[2].partition(
        "</tr>"
    )[0]
    assert [cell.partition("<")[0].strip() for cell in row.split("<td>")[1:]] == ["8", "2", "1 of 1"]
    assert "<b> stay" not in page and "declared skills (crouch, visit_shelf, wave)" in page


def test_a_damaged_declaration_in_a_run_is_refused_by_its_field(tmp_path):
    run = shutil.copytree(STORED, tmp_path / "run")
    edit_json(run / "run.json", lambda row: row["settings"]["skills"]["wave"]["declaration"].pop("prompt"))
    with pytest.raises(clawfleet.InputError, match=r"run.json: settings.skills.wave.declaration.prompt: missing"):
        write_report([run])
