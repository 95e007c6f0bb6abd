"""A user's own prompt templates."""

import json
import pickle
import shutil
from dataclasses import replace

import pytest

import clawfleet
from clawfleet.driver.config import load_task
from clawfleet.engine.agent.actions import stop, walk
from clawfleet.engine.agent.prompts import BUILTIN_WORDING, goal_text
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.data import ROOT
from tests.driver.support import model_file


@pytest.fixture
def planned(tmp_path):
    def plan(files, **flags):
        folder = tmp_path / "my prompts"
        folder.mkdir(exist_ok=True)
        for name, text in files.items():
            (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        model = model_file(tmp_path, "http://127.0.0.1:9/v1")  # never asked
        return load_task(
            clawfleet.RunConfig(
                output=tmp_path / "run", model_config=model, episodes="builtin:1", prompts=folder, **flags
            )
        )

    return plan


def test_the_example_runs_and_cannot_be_edited_midway(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "prompts", tmp_path / "prompts")
    with MockServer(MockSettings()) as server:
        flags = {"episodes": "builtin:1", "max_steps": 3, "serial": True, "prompts": folder, "resume": True}
        config = clawfleet.RunConfig(
            output=tmp_path / "run", model_config=model_file(tmp_path, server.base_url), **flags
        )
        result = clawfleet.run(config)
    assert result.complete and result.health["planner_fallbacks"] == result.health["verifier_fallbacks"] == 0
    [last] = config.output.glob("*/*/step002_percept_mid_low.json")
    assert json.loads(last.read_bytes())["prompt"].endswith("Steps used so far: 2.\n")
    manifest = json.loads((config.output / "run.json").read_bytes())
    assert manifest["settings"]["prompts"]["name"] == "templates" and "own prompt templates" in manifest["differences"]

    moved = folder.rename(tmp_path / "moved")
    assert clawfleet.run(replace(config, prompts=moved)).complete
    with (moved / "planner.jinja").open("a") as file:
        file.write("{% if step == 77 %}Hurry.{% endif %}")
    with pytest.raises(clawfleet.InputError, match=r"prompts\.digest was"):
        clawfleet.run(replace(config, prompts=moved))


def test_the_text_travels_with_the_job_and_the_rest_is_built_in(planned):
    plan = planned(
        {
            "verifier.jinja": "{% include '_ask.jinja' %} ({{ route }})",
            "verifier_stop.jinja": "{% if goal %}{% set word = 'Done' %}{% endif %}{{ word }}?",
            "_ask.jinja": "{{ proposed_action }}?",
            "goal.jinja": "\ufeffFind\r\na {{ target }}{{ ' and sit' if sit }}.\r\n",
            "README.md": "{{",
        }
    )
    sent = pickle.dumps(plan.job(0, 0, plan.episodes[0], b""))
    shutil.rmtree(plan.config.prompts)
    rules = pickle.loads(sent).input
    assert (rules.goal("potted_plant"), rules.goal("bed")) == ("Find\na potted plant.", "Find\na bed and sit.")
    assert rules.wording().verifier_prompt("walk", walk(), {"goal": "g"}) == "Walk<forward><slow>? (walk)"
    assert rules.wording().verifier_prompt("stop", stop(), {"goal": "g"}) == "Done?"
    assert rules.wording().parts()["planner"] == BUILTIN_WORDING.parts()["planner"]


def test_a_template_follows_the_settings_and_keeps_a_fixed_prefix(planned):
    text = "Plan{{ ' a mid_level_goal' if mid_level_goal }}.\n{{ goal }} {{ step }} {{ history | length }}"
    plan = planned({"planner.jinja": text}, mid_level_goal=False, history=2)
    assert plan.sample_requests().planner(5)[:2] == ("Plan.\n", f"{goal_text('toilet')} 5 2")
    with pytest.raises(clawfleet.InputError, match=r"--no-mid-level-goal: planner\.jinja still says 'mid-level'"):
        planned({"planner.jinja": "Set a mid-level goal."}, mid_level_goal=False)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"planner.jinja": "a\n{% if step %}\n{{ goal }\n"}, r"planner.jinja, line 3: unexpected '}'"),
        ({"planner.jinja": "a\n{% if step == 77 %}\n{{ gaol }}{% endif %}"}, "line 3: 'gaol' is not a variable"),
        (
            {"planner.jinja": "a\n{% for r in history %}{{ r.verifier_rejection }}{% endfor %}"},
            "line 2: .*no attribute",
        ),
        ({"planner.jinja": "a\n\n{{ history[-1].step }}"}, "line 3: .* no element -1"),
        ({"planner.jinja": "a\n{{ history.append(1) }}"}, "line 2: .*'append'.* unsafe"),
        ({"planner.jinja": "a\n{{ goal | shout }}"}, "line 2: No filter named 'shout'"),
        ({"planner.jinja": "a\n{% if step == 77 %}{% include 'x' %}{% endif %}"}, "line 2: there is no 'x'"),
        (
            {"planner.jinja": "{% include '_a.jinja' %}", "_a.jinja": "\n{{ route }}"},
            "_a.jinja, line 2: 'route' is und",
        ),
        ({"verifier_climb_up.jinja": "{{ 1 / 0 }}"}, "verifier_climb_up.jinja, line 1: division by zero"),
        ({"goal.jinja": "{{ target if sit }}"}, "goal.jinja: gives an empty text"),
        ({"planner.jinja": "é".encode("utf-16")}, "planner.jinja: is not UTF-8"),
        ({"planer.jinja": "a"}, "planer.jinja: expected goal.jinja, planner.jinja"),
        ({"goal.jinja": "a", "planner.j2": "a"}, "planner.j2: expected goal.jinja"),
        ({}, "my prompts: holds none of"),
    ],
)
def test_a_mistake_is_reported_before_the_run(planned, files, cause):
    with pytest.raises(clawfleet.InputError, match=cause) as raised:
        planned(files)
    assert "my prompts" in str(raised.value) and "\n" not in str(raised.value)


def test_a_misspelt_source_is_refused(planned):
    with pytest.raises(clawfleet.InputError, match="builtin or release, or a folder of templates, found 'relase'"):
        load_task(replace(planned({"goal.jinja": "a"}).config, prompts="relase"))
