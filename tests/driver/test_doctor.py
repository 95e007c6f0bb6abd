import asyncio
import base64
import io
import json
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import pytest
from aiohttp import web
from PIL import Image

from clawfleet import RunConfig
from clawfleet.driver import doctor, launch
from clawfleet.driver.doctor import COLORS
from clawfleet.engine.tasks import humanclaw
from clawfleet.engine.vlm.faults import FaultKind
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import invoke
from tests.data import needs_habitat
from tests.driver.support import model_file
from tests.engine.vlm.loopback import FIELDS, completion, serving
from tests.releases import made_up_release, room_release, write_profile


def findings(config):
    return {finding.check: finding for finding in doctor.check_run(config)}


def check_model(model, **flags):
    task = humanclaw.HumanClawTask(
        RunConfig(output=model.parent / "run", episodes="builtin:1", model_config=model, **flags)
    )
    return {name: check(task) for name, check in doctor.model_checks(task.model).items()}


def test_a_sound_set_up_passes_with_two_requests_and_writes_nothing(tmp_path):
    with MockServer(MockSettings()) as server:
        model = model_file(tmp_path, server.base_url)
        flags = ["--episodes", "builtin:2", "--model-config", model, "--output", tmp_path / "run"]
        dry = invoke("run", "--dry-run", "--json", *flags)
        assert (dry.exit_code, json.loads(dry.stdout)["episodes"], server.counts["requests"]) == (0, 2, 0)
        done = invoke("doctor", "--json", *flags)
    statuses = {row["check"]: row["status"] for row in json.loads(done.stdout)["checks"]}
    assert statuses.pop("model") == "warning" and set(statuses.values()) == {"ok"} and "frame" in statuses
    assert (done.exit_code, server.counts["requests"], (tmp_path / "run").exists()) == (0, 2, False)
    (detail,) = (row["detail"] for row in json.loads(done.stdout)["checks"] if row["check"] == "frame")
    with Image.open(detail.partition("the frame is ")[2]) as frame:
        assert frame.size == (448, 448) and len(frame.getcolors(448 * 448)) > 1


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
        (answering("slow down", status=429), "failed", "a higher limit"),
        (answering("insufficient_quota", status=429), "failed", "add credit"),
        (answering("down", status=503), "failed", "that the server is up"),
    ],
)
async def test_the_model_must_answer_and_see(tmp_path, handler, status, words):
    async with serving(handler) as url:
        model = model_file(tmp_path, url, api_key="sk-hidden-0123456789", retry_deadline_s=0.05)
        found = (await asyncio.to_thread(check_model, model))["model"]
    assert found[0] == status and words in found[1] and "sk-hidden" not in found[1]


def test_every_kind_of_fault_has_advice():
    assert set(doctor._ADVICE) == set(get_args(FaultKind)) - {"stopped"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_largest_request_of_each_setting_must_fit(tmp_path, backend):
    with MockServer(MockSettings(context_tokens=9000), queue_dir=tmp_path / "queue") as server:
        path = tmp_path / "model.json"
        key = {} if backend == "filesystem_queue" else {"api_key": "sk-hidden"}
        path.write_text(json.dumps(FIELDS | key | server.model_fields(backend)))
        fits, too_long = check_model(path)["largest"], check_model(path, history=100, images=2)["largest"]
    assert fits[0] == "ok" and "1 image " in fits[1]
    assert too_long[0] == "failed" and "2 images" in too_long[1] and "lower --history" in too_long[1]


@pytest.mark.parametrize(
    ("body", "expected", "words"),
    [
        (completion() | {"usage": {"prompt_tokens": 512, "completion_tokens": 9}}, "failed", "shortens prompts"),
        (completion("{", finish_reason="length"), "warning", "raise max_tokens"),
    ],
)
async def test_a_cut_prompt_fails_and_a_cut_answer_is_a_warning(tmp_path, body, expected, words):
    async def handler(request):
        return web.json_response(body)

    async with serving(handler) as url:
        status, detail = (await asyncio.to_thread(check_model, model_file(tmp_path, url)))["largest"]
    assert status == expected and words in detail


def test_each_endpoint_is_tried_and_a_hung_one_only_once(tmp_path):
    with MockServer(MockSettings(faults={"hang": 1})) as hung, MockServer(MockSettings()) as sound:
        found = check_model(model_file(tmp_path, [hung.base_url, sound.base_url], timeout_s=0.5))
    statuses = {name: status for name, (status, _) in found.items()}
    assert statuses == {"model 1": "failed", "largest 1": "skipped", "model 2": "warning", "largest 2": "ok"}
    assert "raise timeout_s" in found["model 1"][1] and (hung.counts["requests"], sound.counts["requests"]) == (1, 2)


def test_a_custom_agents_model_is_asked_but_not_the_planners_request(tmp_path):
    agent = f"{Path(__file__).parents[2]}/examples/note_taker.py:NoteTaker"
    with MockServer(MockSettings()) as server:
        found = check_model(model_file(tmp_path, server.base_url), agent=agent)
    assert (found["largest"][0], server.counts["requests"]) == ("skipped", 1)


def test_a_queue_without_a_worker_says_so(tmp_path):
    path = tmp_path / "model.json"
    path.write_text(json.dumps(FIELDS | {"backend": "filesystem_queue", "queue_dir": str(tmp_path), "timeout_s": 0.05}))
    assert "start a worker" in check_model(path)["model"][1]


def test_every_failure_is_found_in_one_go_and_says_what_to_do(tmp_path, monkeypatch):
    root = made_up_release(tmp_path / "release")
    write_profile(root, {"benchmark.scene_dataset_config": "absent.json", "motion.weights_root": "absent"})
    monkeypatch.setattr(humanclaw, "find_spec", lambda name: None)
    monkeypatch.setattr(launch.shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    found = findings(RunConfig(output=tmp_path / "run", release=root, agent="random", gpus="none"))
    advice = {"habitat": "build habitat-sim", "scenes": "prepare-hssd", "weights": "--weights", "disk": "make room"}
    assert {name for name, finding in found.items() if finding.status == "failed"} == set(advice)
    assert all(words in found[name].detail for name, words in advice.items())
    assert (found["episodes"].status, found["frame"].status) == ("ok", "skipped")


@needs_habitat
def test_habitat_draws_a_frame_and_its_exit_on_a_missing_device_is_survived(tmp_path):
    config = RunConfig(output=tmp_path / "run", release=room_release(tmp_path / "r"), agent="random", gpus="none")
    assert {finding.status for finding in findings(config).values()} == {"ok"}
    task = humanclaw.HumanClawTask(config)
    task.gpus = (99,)
    with pytest.raises(doctor.FleetError, match=r"the simulator ended with status.*NVIDIA's EGL"):
        doctor._frame(0, task)
