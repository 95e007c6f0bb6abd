import json

import pytest

from clawfleet.engine.tasks import humanclaw_inputs
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.split import SELECTOR_FIELDS, builtin_episodes
from clawfleet.errors import InputError

SPLIT = builtin_episodes()
PLANT = next(episode for episode in SPLIT if episode.object_category == "potted_plant")


def select_episodes(source, **selectors):
    return humanclaw_inputs.select_episodes(RunConfig(output="", episodes=source, **selectors), SPLIT, "the split")


def row(episode, **changes):
    return {field: getattr(episode, field) for field in SELECTOR_FIELDS} | changes


def test_builtin_is_a_prefix_of_the_split():
    assert select_episodes("builtin:5") == SPLIT[:5]
    assert select_episodes("builtin:1218") == SPLIT


def test_selectors_filter_any_set():
    chosen = select_episodes(
        "builtin:1218", scene_id=PLANT.scene_id, episode_id=int(PLANT.episode_id), object_category="Potted plant"
    )
    assert chosen == [PLANT]
    assert PLANT in select_episodes("builtin:1218", object_category="potted-plant")
    with pytest.raises(InputError, match="scene_id 'nowhere'"):
        select_episodes("builtin:5", scene_id="nowhere")


@pytest.mark.parametrize("source", ["builtin:0", "builtin:1219", "builtin:-1", "builtin:x", "builtin"])
def test_an_unknown_set_is_refused(source):
    with pytest.raises(InputError, match=f"episodes {source}: .*builtin:N"):
        select_episodes(source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_people_type_it_keeps_its_order(tmp_path, encoding):
    first = next(episode for episode in SPLIT if episode.episode_id == "0" and episode != PLANT)
    rows = [row(PLANT, object_category="Potted Plant ", note="kept out"), row(first, episode_id=0)]
    path = tmp_path / "my list.json"
    path.write_text(json.dumps({"name": "mine", "n_episodes": 2, "episodes": rows}, indent=1), encoding, newline="\r\n")
    assert select_episodes(str(path)) == [PLANT, first]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON at line 1"),
        ("[]", "expected a JSON object"),
        ('{"episodes": [], "episodes": []}', "'episodes' is given 2 times"),
        ("[" * 100_000, "nested too deeply"),
        ({"episodes": []}, "episodes: expected a list"),
        ({"Episodes": [row(PLANT)], "n_episodes": 1}, "episodes: missing; is 'Episodes' a misspelling"),
        ({"episodes": [{"sceneID": "house00"}]}, "scene_id: missing; is 'sceneID' a misspelling"),
        ({"episodes": ["x"]}, r"episodes\[0\]: expected an object"),
        ({"episodes": [{"scene_id": "house00"}]}, r"episodes\[0\].episode_id: missing"),
        ({"episodes": [row(PLANT, episode_id=True)]}, "episode_id: expected text or a number"),
        ({"episodes": [row(PLANT, scene_id="../x")]}, "no episode .* in scene '../x'"),
        ({"episodes": [row(PLANT, object_category="bed")]}, "object_category: .*'potted_plant', not 'bed'"),
        ({"episodes": [row(PLANT), row(PLANT)]}, r"episodes\[1\]: repeats episodes\[0\]"),
        ({"episodes": [row(PLANT)], "n_episodes": 3}, "n_episodes: is 3, but 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_list_is_refused_with_its_file_field_and_cause(tmp_path, content, cause):
    path = tmp_path / "list.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=f"episode list {path}: .*{cause}"):
        select_episodes(path)
