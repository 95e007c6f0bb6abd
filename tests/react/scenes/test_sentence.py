import asyncio
import json

import pytest
from aiohttp import web

from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.react.spec import read_set
from tests.driver.support import model_file
from tests.engine.vlm.loopback import completion, serving
from tests.react.scenes.test_generate import command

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
