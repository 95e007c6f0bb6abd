import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.release.profile import PAPER_PROFILE, load_profile, profile_path
from clawfleet.errors import InputError
from tests.data import RELEASE, needs_release
from tests.releases import DEFAULTS, SECTIONS, write_profile

KEYS = [f"{section}.{key}" for section in SECTIONS for key in type(getattr(DEFAULTS, section)).model_fields]


@needs_release
def test_the_defaults_are_the_papers_profile():
    paper = load_profile(profile_path(RELEASE, PAPER_PROFILE))
    for section in set(SECTIONS) - {"vlm"}:
        assert getattr(paper, section) == getattr(DEFAULTS, section)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("physics.backend", "other", "expected 'hp'"),
        ("physics.fps", 60, "expected 30"),
        ("physics.friction", "0,4", "valid number"),
        ("physics.friction", True, "expected a number"),
        ("physics.pjsc_lambda_by_link", {"left_wrist": 1}, "left_wrist is always 0.1"),
        ("physics.pjsc_lambda_by_link", {"tail": 1}, "'tail' is not a joint"),
        ("physics.root_linear_xz_command_substeps", [1], "expected 0"),
        ("physics.root_linear_xz_command_substeps", [0, 4], "below pjsc_substeps"),
        ("motion.skills", ["turn"], "expected all of"),
        ("motion.verify_weights", False, "expected True"),
        ("motion.seed_mode", "pkl", "expected 'pt'"),
        ("motion.seed_pkl", "seed.pkl", "expected None"),
        ("agent.prompt_version", "v3", "expected 'v4'"),
        ("benchmark.max_steps", 0, "at least 1"),
        ("rendering.lighting", "dim", "'room-lamps'"),
        ("metrics.jerk_smooth_window", 4, "odd"),
        ("metrics.collision_contact_source", "replay", "post_physics_30hz"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(tmp_path, key, value, cause):
    path = write_profile(tmp_path, {key: value})
    with pytest.raises(InputError, match=f"^profile {path}: {key}: .*{re.escape(cause)}"):
        load_profile(path)


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("extends", "unknown key 'extends'; use schema, profile,"),
        ("physics.frictoin", "physics: unknown key 'frictoin'; did you mean 'friction'"),
        ("physics.FRICTION", "physics: unknown key 'FRICTION'; did you mean 'friction'"),
    ],
)
def test_an_unknown_key_is_refused_with_advice(tmp_path, key, cause):
    path = write_profile(tmp_path, {key: 0.4})
    with pytest.raises(InputError, match=f"^profile {path}: {cause}"):
        load_profile(path)


def test_numbers_may_be_typed_as_the_release_takes_them(tmp_path):
    profile = load_profile(write_profile(tmp_path, {"physics.friction": "0.4", "physics.pjsc_substeps": 4.0}))
    assert profile.physics.model_dump_json() == DEFAULTS.physics.model_dump_json()


def test_space_around_a_name_or_path_is_dropped(tmp_path):
    assert load_profile(write_profile(tmp_path, {"benchmark.split": " val "})).benchmark.split == "val"


def test_a_joint_left_out_of_the_gains_keeps_the_papers(tmp_path):
    gains = load_profile(write_profile(tmp_path, {"physics.pjsc_lambda_by_link": {"left_knee": 2}})).physics
    assert gains.pjsc_lambda_by_link == DEFAULTS.physics.pjsc_lambda_by_link | {"left_knee": 2}


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5)


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from([*KEYS, *SECTIONS]), _SCALARS | st.lists(_SCALARS) | st.dictionaries(st.text(), _SCALARS))
def test_any_value_is_taken_or_refused_under_its_sections_name(tmp_path_factory, key, value):
    path = write_profile(tmp_path_factory.getbasetemp() / "any_value")
    profile, (*section, field) = json.loads(path.read_bytes()), key.split(".")
    (profile[section[0]] if section else profile)[field] = value
    path.write_text(json.dumps(profile))
    try:
        assert load_profile(path).profile == PAPER_PROFILE
    except InputError as error:
        assert str(error).startswith(f"profile {path}: {key.partition('.')[0]}")
