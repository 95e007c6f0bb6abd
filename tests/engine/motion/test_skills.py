import json
import pickle

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clawfleet.bench.motion_measure import chain_scripts
from clawfleet.engine.motion.manifest import load_manifest
from clawfleet.engine.motion.network import Control
from clawfleet.engine.motion.selfcheck import start_solver
from clawfleet.engine.motion.skills import (
    PAPER_SKILLS,
    Declaration,
    Parameter,
    check_skill_name,
    encoder_input,
    read_declaration,
)
from clawfleet.engine.motion.solver import BatchedSolver, MotionCall, PlainSolver, draw_noise
from clawfleet.engine.motion.tiled import TiledSolver
from clawfleet.engine.motion.weights import load_weights
from clawfleet.errors import InputError
from tests.engine.motion.cases import refusal
from tests.engine.motion.test_manifest import edited
from tests.skills import CROUCH, DECLARED, VISIT, WAVE, save_with_skills

WALK, TURN, STAND = (PAPER_SKILLS[name][0] for name in ("walk_forward", "turn", "stand"))
HEIGHT = {"name": "height", "min": 0.4, "max": 0.8}


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return load_weights(load_manifest(save_with_skills(tmp_path_factory.mktemp("further"))))


def read(folder, content):
    (folder / "skill.json").write_text(json.dumps(content))
    return read_declaration(folder / "skill.json")


@pytest.mark.parametrize("declaration", DECLARED.values())
def test_a_declaration_survives_json_and_pickling(tmp_path, declaration):
    assert {read(tmp_path, declaration.as_json()), pickle.loads(pickle.dumps(declaration))} == {declaration}


def test_what_is_left_out_gets_a_default(tmp_path):
    found = read(tmp_path, {"parameters": [HEIGHT], "prompt": " Get\r\nlow. "})
    assert found == Declaration("mlp", (Parameter("height", 0.4, 0.8, 0.6),), "Get low.")
    assert read(tmp_path, {"prompt": "Wave a hand."}) == WAVE


def test_a_prompt_keeps_its_script_and_composes_its_accents(tmp_path):
    found = read(tmp_path, {"prompt": "cafe\u0301\u00a0👨\u200d👧 蹲下 don\u2019t"})
    assert found.prompt == "caf\u00e9 👨\u200d👧 蹲下 don\u2019t"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"promt": "x"}, "promt: unknown key; did you mean 'prompt'?"),
        ({"prompt": " "}, "prompt: expected printable text of 1 to 1000 characters"),
        ({"prompt": "x" * 1001}, "prompt: expected printable text"),
        ({"prompt": "\ud800"}, "prompt: expected printable text"),
        ({"prompt": "a\u202eb"}, "prompt: expected printable text of 1 to 1000 characters, found the character U+202E"),
        ({"encoder": "token"}, 'encoder: "token" takes no parameters'),
        ({"encoder": "mlp", "parameters": []}, 'encoder: "mlp" needs parameters'),
        ({"parameters": [HEIGHT] * 2}, "parameters[1].name: 'height' is given twice"),
        ({"parameters": [HEIGHT] * 9}, "parameters: expected a list of at most 8 objects"),
        ({"parameters": [HEIGHT | {"maximum": 1}]}, "parameters[0].maximum: unknown key; did you mean 'max'?"),
        ({"parameters": [HEIGHT | {"max": 0.4}]}, "parameters[0].max: expected at least 0.001 more than min"),
        ({"parameters": [HEIGHT | {"min": float("nan")}]}, "parameters[0].min: expected a number"),
        ({"parameters": [HEIGHT | {"default": 0.9}]}, "parameters[0].default: expected a number from 0.4 to 0.8"),
        ({"parameters": [HEIGHT | {"measure": "down"}]}, 'parameters[0].measure: expected "ahead" or'),
        ({"parameters": [HEIGHT | {"name": "<a>"}]}, "parameters[0].name: expected at most 32 lower-case"),
    ],
)
def test_a_bad_declaration_is_refused_by_its_field(tmp_path, change, message):
    found = refusal(read, tmp_path, {"parameters": [HEIGHT], "prompt": "Get low."} | change)
    assert found.startswith(f"skill declaration {tmp_path / 'skill.json'}: {message}")


_ANY = st.recursive(st.none() | st.booleans() | st.floats() | st.integers() | st.text(), st.lists, max_leaves=2)


@settings(max_examples=60, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["encoder", "parameters", "prompt", "name", "min", "max", "default", "measure"]), _ANY)
def test_any_value_is_refused_or_reads_back_the_same(tmp_path, key, value):
    content = CROUCH.as_json()
    (content if key in content else content["parameters"][0])[key] = value
    try:
        found = read(tmp_path, content)
    except InputError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert read(tmp_path, found.as_json()) == found


@pytest.mark.parametrize("name", [*PAPER_SKILLS, "stop", "sitdown", "side_step", "Crouch", "../x", "a\n", "", "a" * 33])
def test_a_name_that_is_taken_or_no_identifier_is_refused(name):
    assert refusal(check_skill_name, name).startswith("skill name ")


def test_a_condition_may_be_spelled_in_several_ways():
    assert encoder_input(WALK, [0.1, 0.4]) == encoder_input(WALK, np.array([0.1, 0.4, 0.0]))
    assert encoder_input(TURN, 75) == encoder_input(TURN, np.float32(75)) == encoder_input(TURN, [75.0]) == [1.0]
    assert encoder_input(STAND, None) == encoder_input(STAND, []) == []


def test_a_walk_of_no_length_has_finite_features():
    np.testing.assert_allclose(encoder_input(WALK, [0, 0]), np.zeros(8), atol=1e-7)


@pytest.mark.parametrize(("network", "condition"), [(WALK, 0.4), (TURN, None), (TURN, "5"), (STAND, 1.0)])
def test_a_condition_of_the_wrong_form_is_refused(network, condition):
    assert f"the condition of {network} takes" in refusal(encoder_input, network, condition)


def test_the_encoder_sees_each_range_as_minus_one_to_one():
    assert encoder_input(CROUCH, 0.45) == [-1] and encoder_input(CROUCH, [0.8]) == [1]
    assert encoder_input(VISIT, [45, 0]) == [0.5, -1, 0.5, -1] and encoder_input(WAVE, None) == []
    assert "takes 2 numbers" in refusal(encoder_input, VISIT, 1.0)


def test_a_manifest_keeps_its_declarations_in_order_and_in_its_digest(weights):
    manifest = weights.manifest
    assert list(manifest.declared.items()) == list(DECLARED.items())
    assert load_manifest(edited(manifest.path, "skills.wave.declaration.prompt", "Hail.")).digest != manifest.digest


def test_a_manifest_refuses_a_bad_declared_skill(weights):
    path = weights.manifest.path
    wave = json.loads(path.read_bytes())["skills"]["wave"]
    for field, value, message in [
        ("skills.wave.network", "TurnCtrlDiT", "skills.wave.declaration: takes the place of network"),
        ("skills.wave.declaration.prompt", 3, "skills.wave.declaration.prompt: expected"),
        ("skills.turn", wave, "skills.turn.declaration: skill name 'turn': taken"),
        ("skills.visitshelf", wave, "skills.visit_shelf: a model's reply could not tell"),
    ]:
        assert message in refusal(load_manifest, edited(path, field, value))


@pytest.mark.parametrize("kind", [BatchedSolver, TiledSolver])
def test_every_solver_solves_declared_skills(weights, kind):
    script = [("crouch", 0.5), ("crouch", [0.7]), ("visit_shelf", [30, 0.2]), ("wave", None), ("turn", 30)]
    calls = [MotionCall(skill, condition, weights.seed, draw_noise(0, "e", 0)) for skill, condition in script]
    found, plain = kind(weights).solve(calls), PlainSolver(weights)
    np.testing.assert_allclose(found, [plain.solve(call) for call in calls], atol=1e-4)
    assert np.abs(found[0] - found[1]).max() > 1e-4


def test_the_self_check_and_the_benchmark_take_declared_skills(weights):
    assert start_solver(weights.only("visit_shelf"), "float32", "cpu").warnings == []
    assert chain_scripts(weights.manifest, 11, 1)[8:] == [
        [("crouch", [0.6])],
        [("visit_shelf", [0, 0.5])],
        [("wave", [])],
    ]


def test_the_base_alone_is_the_base_with_a_new_control(weights):
    base, control = weights.base(rounded=False), Control(weights.manifest.architecture, CROUCH)
    inputs = torch.tensor(weights.seed)[None], torch.ones(1, 15, 219), torch.tensor([0.5])
    assert torch.equal(base(*inputs), base(*inputs, control, control.encode(torch.ones(1, 1))))
