import asyncio
import base64
import io
import json
from types import SimpleNamespace

import pytest
from aiohttp import web
from PIL import Image
from typer.testing import CliRunner

from clawfleet import RunConfig
from clawfleet.bench.mock import MockServer, MockSettings
from clawfleet.cli import main
from clawfleet.runs import doctor, plan, warnings
from clawfleet.runs.eye_test import COLORS
from tests.data import needs_habitat
from tests.engine.vlm.loopback import completion, serving
from tests.releases import made_up_release, room_release, write_profile
from tests.runs.support import model_file


def findings(config):
    return {finding.check: finding for finding in doctor.examine(config)}


def test_a_sound_set_up_passes_with_one_request_and_writes_nothing(tmp_path):
    with MockServer(MockSettings()) as server:
        flags = [
            "--episodes",
            "builtin:2",
            "--model-config",
            model_file(tmp_path, server.base_url),
            "--output",
            tmp_path / "run",
        ]
        dry = CliRunner().invoke(main.app, ["run", "--dry-run", "--json", *map(str, flags)])
        assert (dry.exit_code, json.loads(dry.stdout)["episodes"], server.counts["requests"]) == (0, 2, 0)
        done = CliRunner().invoke(main.app, ["doctor", "--json", *map(str, flags)])
    statuses = {row["check"]: row["status"] for row in json.loads(done.stdout)["checks"]}
    assert statuses.pop("model") == "warning" and set(statuses.values()) == {"ok"} and "frame" in statuses
    assert (done.exit_code, server.counts["requests"], (tmp_path / "run").exists()) == (0, 1, False)


async def sighted(request):
    url = (await request.json())["messages"][0]["content"][1]["image_url"]["url"]
    image = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    names = {color: name for name, color in COLORS.items()}
    return web.json_response(completion(f"{names[image.getpixel((9, 9))]}, {names[image.getpixel((400, 9))]}".title()))


def answering(*args, status=200, **kwargs):
    async def handler(request):
        return web.json_response(
            completion(*args, **kwargs) if status == 200 else {"error": {"message": args[0]}}, status=status
        )

    return handler


@pytest.mark.parametrize(
    ("handler", "status", "words"),
    [
        (sighted, "ok", "read a test image"),
        (answering("I cannot see any image."), "failed", "check that the model takes images"),
        (answering("red, green, blue or yellow"), "failed", "check that the model takes images"),
        (answering("", finish_reason="length"), "failed", "raise max_tokens"),
        (answering("image input is not supported", status=400), "failed", "takes images"),
        (answering("bad key sk-hidden-0123456789", status=401), "failed", "check the key"),
        (answering("down", status=503), "failed", "that the server is up"),
    ],
)
async def test_the_model_must_answer_and_see(tmp_path, handler, status, words):
    async with serving(handler) as url:
        model = model_file(tmp_path, url, api_key="sk-hidden-0123456789", retry_deadline_s=0.05)
        found = await asyncio.to_thread(
            doctor._model, plan.Plan(RunConfig(output=tmp_path, episodes="builtin:1", model_config=model))
        )
    assert found[0] == status and words in found[1] and "sk-hidden" not in found[1]


def test_every_failure_is_found_in_one_go_and_says_what_to_do(tmp_path, monkeypatch):
    root = made_up_release(tmp_path / "release")
    write_profile(root, {"benchmark.scene_dataset_config": "absent.json", "motion.weights_root": "absent"})
    monkeypatch.setattr(plan, "find_spec", lambda name: None)
    monkeypatch.setattr(warnings.shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    found = findings(RunConfig(output=tmp_path / "run", release=root, agent="random", gpus="none"))
    advice = {"habitat": "build habitat-sim", "scenes": "prepare-hssd", "weights": "--weights", "disk": "make room"}
    assert {name for name, finding in found.items() if finding.status == "failed"} == set(advice)
    assert all(words in found[name].detail for name, words in advice.items())
    assert (found["episodes"].status, found["frame"].status) == ("ok", "skipped")


@needs_habitat
def test_habitat_draws_a_frame_and_its_exit_on_a_missing_device_is_survived(tmp_path):
    config = RunConfig(output=tmp_path / "run", release=room_release(tmp_path / "r"), agent="random", gpus="none")
    assert {finding.status for finding in findings(config).values()} == {"ok"}
    planned = plan.Plan(config)
    planned.gpus = (99,)
    with pytest.raises(doctor.FleetError, match=r"the simulator ended with status.*NVIDIA's EGL"):
        doctor._frame(0, planned)
