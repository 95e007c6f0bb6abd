"""The file queue's folders, and the responses of its workers."""

import asyncio
import json
import re
import threading

import pytest

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, RequestContext
from clawfleet.engine.vlm.providers import file_queue
from clawfleet.engine.vlm.providers.file_queue import FileQueue, read_queue_response
from clawfleet.engine.vlm.usage import normalize_usage
from tests.data import protocol_cases
from tests.engine.vlm.loopback import FIELDS, QUESTION, as_recorded, connected, until

PLANNING = RequestContext(step=7, stage="planner")


def queue_in(folder, **fields):
    place = {"backend": "filesystem_queue", "queue_dir": str(folder), "poll_interval_s": 0.005}
    return FileQueue(ModelConfig(**FIELDS | place | fields))


async def pending(folder, count=1):
    await until(lambda: len(list(folder.glob("pending/*"))) >= count)
    return calls_in(folder)


def calls_in(folder):
    return sorted(folder.glob("*/*"))


def respond(call, text):
    done = call.parents[1] / "done" / call.name
    done.mkdir(exist_ok=True)
    (done / "response.json").write_text(text, encoding="utf-8")


async def test_a_request_has_the_releases_layout_and_leaves_nothing_behind(tmp_path):
    options = {"reasoning_budget_tokens": 512, "response_format": {"type": "json_object"}}
    sending = asyncio.create_task(queue_in(tmp_path, **options).send(("床", "?", Image(b"1"), Image(b"22")), PLANNING))
    [call] = await pending(tmp_path)
    assert re.fullmatch("000000_step0007_planner_skill_[0-9a-f]{10}", call.name)
    request, names = json.loads((call / "request.json").read_bytes()), ["image_01.png", "image_02.png"]
    assert request.pop("created_time") > 1e9 and request.pop("pid")
    png = {"media_type": "image/png"}
    stored = [{"type": "image_url", "image_url": {"stored_image_file": name} | png} for name in names]
    assert request == options | {
        "schema": "humanclaw_vlm_queue_request_v1",
        "call_id": call.name,
        "model": "m",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "床?"}, *stored]}],
        "images": [{"image_file": name, "bytes": size} | png for size, name in enumerate(names, 1)],
        "max_tokens": 1200,
        "temperature": 0.0,
        "stage": "planner_skill",
        "episode_step": 7,
    }
    assert [(call / name).read_bytes() for name in names] == [b"1", b"22"]
    respond(call, '{"content": "ha')
    assert not (await asyncio.wait([sending], timeout=0.05))[0]
    respond(call, '\ufeff{"content": "half \\ud83d"}\r\n')
    assert (await sending).text == "half ?"
    assert not calls_in(tmp_path)


async def test_many_calls_share_one_look_off_the_loop_and_each_gets_its_own_answer(tmp_path, monkeypatch):
    collect, looks = file_queue.collect, []

    def noted(folder, call_ids):
        looks.append((threading.current_thread(), len(call_ids)))
        return collect(folder, call_ids)

    monkeypatch.setattr(file_queue, "collect", noted)
    queue = queue_in(tmp_path)
    sending = asyncio.gather(*(queue.send((str(number),), PLANNING) for number in range(200)))
    for call in reversed(await pending(tmp_path, 200)):
        [message] = json.loads((call / "request.json").read_bytes())["messages"]
        respond(call, json.dumps({"content": message["content"][0]["text"]}))
    assert [reply.text for reply in await sending] == [*map(str, range(200))]
    assert max(size for _, size in looks) == 200
    assert threading.current_thread() not in dict(looks)
    await until(lambda: len(asyncio.all_tasks()) == 1)


async def test_a_request_that_times_out_is_withdrawn(tmp_path):
    fault = await queue_in(tmp_path, timeout_s=0.05).send(QUESTION, PLANNING)
    assert fault.kind == "timeout" and "no worker answered within 0.05 s" in fault.message
    await until(lambda: not calls_in(tmp_path))


async def test_a_late_answer_is_cleared_away_and_anothers_is_left(tmp_path):
    queue = queue_in(tmp_path)
    abandoned = asyncio.create_task(queue.send(QUESTION, PLANNING))
    [call] = await pending(tmp_path)
    (tmp_path / "in_progress").mkdir()
    claimed = call.rename(tmp_path / "in_progress" / call.name)
    abandoned.cancel()
    sending = asyncio.create_task(queue.send(QUESTION, PLANNING))
    second = (await pending(tmp_path))[-1]
    for each, text in ((claimed, "late"), (call.with_name("anothers"), "theirs"), (second, "mine")):
        respond(each, json.dumps({"content": text}))
    assert (await sending).text == "mine"
    await until(lambda: calls_in(tmp_path) == [tmp_path / "done" / "anothers"])


@pytest.mark.parametrize(
    ("response", "kind"),
    [("[]", "transient"), ('{"error": "a\\n\\u001b[2J"}', "transient"), (" " * (5 << 20), "request")],
    ids=["list", "error", "huge"],
)
async def test_a_response_that_is_no_answer_is_a_fault_of_one_line(tmp_path, response, kind):
    sending = asyncio.create_task(queue_in(tmp_path).send(QUESTION, PLANNING))
    respond(*await pending(tmp_path), response)
    fault = await sending
    assert fault.kind == kind and fault.message.isprintable()


async def test_a_key_that_the_worker_quotes_is_hidden(tmp_path):
    sending = asyncio.create_task(queue_in(tmp_path).send(QUESTION, PLANNING))
    leaks = [start + "0123456789abcdef" for start in ("sk-ant-", "AIza", "Bearer ", "/v1?key=")]
    respond(*await pending(tmp_path), json.dumps({"error": ", ".join(leaks)}))
    assert (await sending).message.endswith("the worker failed: ***, ***, Bearer ***, /v1?key=***")


async def test_a_queue_that_cannot_be_made_is_a_wrong_configuration(tmp_path):
    (tmp_path / "file").touch()
    assert (await queue_in(tmp_path / "file").send(QUESTION, PLANNING)).kind == "config"


async def test_a_client_with_a_relay_leaves_the_folder_alone(tmp_path):
    async def relay(request, context):
        return Reply(text=context.stage)

    async with connected(relay=relay, backend="filesystem_queue", queue_dir=str(tmp_path / "queue")) as client:
        assert (await client.ask(QUESTION, PLANNING)).text == "planner"
    assert not (tmp_path / "queue").exists()


@protocol_cases("queue_responses")
def test_responses_are_read_as_recorded(case):
    outcome = read_queue_response(case["response"])
    if isinstance(outcome, Fault):
        assert case["expected"] == {"ok": False}
    else:
        usage = normalize_usage(outcome.usage)
        assert case["expected"] == {"ok": True, "text": outcome.text, "normalized": as_recorded(usage)}


def test_counts_at_the_top_level_are_not_renamed():
    reply = read_queue_response({"prompt_tokens": 9, "completion_tokens": 7, "num_reasoning_tokens": 5, "usage": "?"})
    assert normalize_usage(reply.usage).visible_output_tokens == 2


@pytest.mark.parametrize("choices", [None, [], [None], "text", {"0": 1}, [{"message": []}]])
def test_malformed_choices_give_an_empty_reply(choices):
    assert read_queue_response({"choices": choices}).text == ""


def test_a_response_that_is_no_object_is_a_fault():
    assert read_queue_response(["{}"]).kind == "transient"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ("AuthenticationError: Error code: 401 - {'error': 'no'}", "auth"),
        ("429 RESOURCE_EXHAUSTED. {'quotaId': 'RequestsPerDay'}", "quota"),
        ({"code": 429, "message": "Slow down."}, "throttled"),
        ("the upload failed after 401 bytes", "transient"),
        (True, "transient"),
    ],
)
def test_a_workers_error_has_the_kind_of_the_status_that_it_passes_on(error, kind):
    assert read_queue_response({"error": error}).kind == kind


@pytest.mark.parametrize(
    ("response", "kind"),
    [
        ({"choices": [{"message": {"content": ""}, "finish_reason": "error", "error": {"code": 502}}]}, "transient"),
        ({"choices": [{"message": {"content": "{"}, "finish_reason": "abort"}]}, "transient"),
        ({"object": "error", "code": 401, "message": "No."}, "auth"),
    ],
)
def test_a_servers_failure_that_a_worker_passes_on_whole_is_no_answer(response, kind):
    assert read_queue_response(response).kind == kind


def test_a_block_reason_is_a_refusal():
    assert read_queue_response({"promptFeedback": {"blockReason": "OTHER"}}).refused
