import asyncio
import io
import json
import shutil

import pytest
from aiohttp import web
from PIL import Image

from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.react.scenes.generate import generate_set, recipe_fields
from clawfleet.react.spec import VIEWS, SetRecipe, read_set
from clawfleet.utils.files import lock_folder
from tests.commands import invoke
from tests.driver.support import model_file
from tests.engine.vlm.loopback import completion, serving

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


def test_worker_processes_write_the_same_bytes(whole, tmp_path):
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


SENTENCE = "a knife slides off the counter"
KNIFE = json.dumps({"family": "object_drop", "object": "Chef's knife", "room": "kitchen", "speed_m_s": 99})


async def described(folder, answers, sentence=SENTENCE):
    """The command's result and the prompts, with a model that gives these answers or statuses in turn."""
    prompts = []

    async def answer(request):
        prompts.append(await request.text())
        reply = answers[len(prompts) - 1]
        return web.json_response({}, status=reply) if isinstance(reply, int) else web.json_response(completion(reply))

    async with serving(answer) as url:
        flags = "--output", folder / "set", "--count", 1, "--width", 64, "--serial", "--describe", sentence
        return await asyncio.to_thread(command, *flags, "--model-config", model_file(folder, url)), prompts


async def test_a_wrong_choice_is_sent_back_and_the_right_one_is_kept(tmp_path):
    result, prompts = await described(tmp_path, [KNIFE.replace("object_drop", "door_swing"), f"```json\n{KNIFE}\n```"])
    assert result.exit_code == 0
    assert SENTENCE in prompts[0] and "does not suit door_swing" in prompts[1]
    (spec,) = read_set(tmp_path / "set").specs()
    assert (spec.task_family, spec.object.name, spec.room) == ("object_drop", "chef's knife", "kitchen")
    assert 99 not in spec.sampled.values()

    result, prompts = await described(tmp_path, [])
    assert (result.exit_code, prompts) == (0, [])
    with pytest.raises(InputError, match="holds a set with sentence"):
        await described(tmp_path, [], "a door slams")


@pytest.mark.parametrize(
    ("answers", "sentence", "why"),
    [
        (["no idea", '{"family": ["x"]}', KNIFE.replace("kitchen", "../attic")], SENTENCE, "no valid choice in 3"),
        (['{"family": null}'], "the sun sets", "no family that fits"),
        ([], " ", "1 to 500"),
        ([], "a" * 501, "1 to 500"),
    ],
)
async def test_without_a_valid_choice_nothing_is_written(tmp_path, answers, sentence, why):
    with pytest.raises(InputError, match=why):
        await described(tmp_path, answers, sentence)
    assert not (tmp_path / "set").exists()


async def test_a_refused_key_is_no_answer(tmp_path):
    result, prompts = await described(tmp_path, [401])
    assert (result.exit_code, len(prompts)) == (1, 1)
    assert "401" in result.output


def test_the_simulated_provider_makes_a_valid_choice(tmp_path):
    with MockServer(MockSettings()) as server:
        flags = "--count", 1, "--width", 64, "--serial", "--model-config", model_file(tmp_path, server.base_url)
        printed = command("--output", tmp_path / "set", "--describe", SENTENCE, *flags).stdout
    assert server.counts["replies"] == 1 and read_set(tmp_path / "set").recipe.sentence == SENTENCE
    assert "\ndodge: " in printed
