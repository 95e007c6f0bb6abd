import json

import pytest

from clawfleet.errors import InputError
from tests.react.support import invoke, write_set


def test_check_counts_the_oracle_beside_its_controls_and_fails_a_scene_that_it_cannot_catch(tmp_path):
    scenes = write_set(tmp_path / "set", 1)
    found = json.loads(invoke("react", "check", scenes, "--serial", "--json"))
    assert found["succeeded"]["EXECUTE_CATCH"]["all"] == {"scenes": 1, "oracle": 1, "no-action": 0, "always-dodge": 0}

    path = scenes / "00000-thrown_object/spec.json"
    spec = json.loads(path.read_text())
    spec["ground_truth"]["impact_point_body"] = [0.3, 0.5, 0.3]
    path.write_text(json.dumps(spec))
    text = invoke("react", "check", scenes, "--serial", status=1)
    assert "The oracle failed in 00000-thrown_object" in text
    assert "not comparable with the paper's" in text


def test_act_carries_out_a_plan_from_a_file(tmp_path):
    scenes, plan = write_set(tmp_path / "set", 1), tmp_path / "plan.json"
    act = "react", "act", scenes / "00000-thrown_object", "--plan", plan, "--json"
    plan.write_text('{"walking_cmd": [0, 2, 0],\r\n"walking_duration": 0.6, "keyframes": []}', "utf-8-sig")
    outcome = json.loads(invoke(*act))
    assert (outcome["clear"], outcome["succeeded"]) == (True, False)  # it should have been caught

    plan.write_text('{"walking_cmd": [0, 2, 0]}')
    with pytest.raises(InputError, match=r"plan\.json: walking_duration"):
        invoke(*act)
    with pytest.raises(InputError, match="is a whole set"):
        invoke("react", "act", scenes)


def test_the_demo_generates_scores_acts_out_and_reports(tmp_path):
    text = invoke("react", "demo", "--output", tmp_path, "--count", 1, "--serial")
    assert "| guesser" in text and "not comparable" in text
    text, page = invoke("metrics", tmp_path), (tmp_path / "report/index.html").read_text()
    for expected in "guesser", "always-dodge", "oracle", "Plans acted out", "Safety % by":
        assert expected in text
        assert expected in page
    assert "not comparable" in page.partition('<table id="list">')[2]
    with pytest.raises(InputError, match="already holds a demo"):
        invoke("react", "demo", "--output", tmp_path)
