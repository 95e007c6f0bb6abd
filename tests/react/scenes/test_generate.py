import io
import json
import shutil

import pytest
from PIL import Image

from clawfleet.errors import InputError
from clawfleet.react.scenes.generate import generate_set, recipe_fields
from clawfleet.react.spec import VIEWS, SetRecipe, read_set
from clawfleet.utils.files import lock_folder
from tests.commands import invoke

RECIPE = SetRecipe(count=3, width=96, families=("thrown_object", "object_drop"))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def command(*args):
    return invoke("react", "generate", *args)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return generate_set(RECIPE, tmp_path_factory.mktemp("sets") / "a set", serial=True).path


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def test_a_set_has_the_families_in_turn_and_frames_that_move(whole):
    scenes = read_set(whole)
    assert [spec.task_family for spec in scenes.specs()] == ["thrown_object", "object_drop", "thrown_object"]
    for view in VIEWS:
        frames = scenes.frames(scenes.ids[1], view)
        assert frames[-2] != frames[-1]
        assert Image.open(io.BytesIO(frames[0])).size == (96, 54)
    assert Image.open(whole / "contact_sheet.png").format == "PNG"


def test_ray_writes_the_same_bytes(whole, tmp_path):
    generate_set(RECIPE, tmp_path)
    assert files_in(tmp_path) == files_in(whole)


def test_an_interrupted_set_is_refused_by_readers_and_then_continued(whole, tmp_path):
    def interrupt(done, count):
        if done == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate_set(RECIPE, tmp_path, serial=True, progress=interrupt)
    with pytest.raises(InputError, match="lacks 1 of 3 scenes"):
        read_set(tmp_path)
    (tmp_path / "00000-thrown_object/closeup_2.png").unlink()
    told = []
    generate_set(RECIPE, tmp_path, serial=True, progress=lambda done, count: told.append(done))
    assert told == [1, 2, 3]
    assert files_in(tmp_path) == files_in(whole)


def test_the_command_grows_a_set_and_counts_its_labels(whole, copy):
    families = "--family", "thrown_object", "--family", "object_drop"
    result = json.loads(command("--output", copy, "--count", 4, "--width", 96, *families, "--serial", "--json").stdout)
    assert result["EXECUTE_CATCH"] + result["TRIGGER_DODGE"] + result["NO_ACTION"] == result["scenes"] == 4
    assert files_in(copy / "00002-thrown_object") == files_in(whole / "00002-thrown_object")


@pytest.mark.parametrize(("change", "why"), [({"seed": 1}, "seed 0, not 1"), ({"count": 2}, "count 3, not 2")])
def test_another_recipe_never_touches_a_set(whole, copy, change, why):
    with pytest.raises(InputError, match=why):
        generate_set(RECIPE.model_copy(update=change), copy, serial=True)
    assert files_in(copy) == files_in(whole)


def test_a_folder_that_is_foreign_or_in_use_is_refused(copy, tmp_path):
    with pytest.raises(InputError, match="holds no scene set"):
        generate_set(RECIPE, tmp_path, serial=True)
    assert list(tmp_path.iterdir()) == [copy]
    with lock_folder(copy, ""), pytest.raises(InputError, match="is writing there"):
        generate_set(RECIPE, copy, serial=True)


def test_a_newer_set_is_refused(copy):
    (copy / "set.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="version: 2 is unknown"):
        read_set(copy)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--count", 0], "--count: "),
        (["--count", 10**9], "--count: "),
        (["--disguised-share", "nan"], "--disguised-share: "),
        (["--family", "drop"], "--family: .*object_drop"),
        (["--object", "knife"], "chef's knife"),
        (["--object", "mug", "--family", "door_swing"], "does not suit door_swing"),
        (["--room", "attic"], "--room: .*kitchen"),
        (["--describe", "a mug falls"], "go together"),
    ],
)
def test_bad_flags_are_named_and_nothing_is_written(tmp_path, flags, why):
    with pytest.raises(InputError, match=why):
        command("--output", tmp_path / "set", *flags)
    assert not list(tmp_path.iterdir())


def test_names_may_differ_in_case_spaces_and_punctuation():
    found = recipe_fields(["Object-Drop"], " Chef\u2019s Knife", "living room")
    assert found == {"families": ["object_drop"], "object": "chef's knife", "room": "living_room"}
