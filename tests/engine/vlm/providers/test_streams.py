"""A streamed reply is the same as a whole one, and a stream that ends early is never a reply."""

import asyncio
import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest
from aiohttp import web

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import AssistantTurn, Reply, Tool, ToolResult
from clawfleet.engine.vlm.providers import streams
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.transport import Transport
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.mock.streams import aws_frame, server_sent
from tests.engine.vlm.loopback import FIELDS, QUESTION, completion, serving

HTTP = [name for name, backend in BACKENDS.items() if backend.module]
FORMATS = ["openai_compatible", "openai_responses", "anthropic", "gemini", "anthropic_bedrock"]
CONVERSATION = (Tool("turn", "Rotate.", {"type": "object"}), *QUESTION)


@pytest.fixture(scope="module")
def server():
    with MockServer(MockSettings(reasoning=True)) as server:
        yield server


def transport_of(server, backend, **fields):
    return Transport(ModelConfig(**FIELDS | server.model_fields(backend) | fields))


async def ask(transport, request):
    return await transport.send(transport.encode(request), headers=transport.headers_for(request))


async def recorded_stream(server, backend, request):
    async with transport_of(server, backend, stream=True) as transport:
        reply, response = await transport.forward(transport.encode(request), 0, {}, stream=True)
    return replace(reply, latency_s=0), response.body


def assemble(backend, *pieces):
    stream = streams.stream_assembler(backend)
    try:
        for piece in pieces:
            stream.feed(piece)
        return stream.outcome({}, 0)
    except Fault as fault:
        return fault


def chunk(finish=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def chat(*events):
    return assemble("openai_compatible", *server_sent(events), b"data: [DONE]\n\n")


@pytest.mark.parametrize("backend", HTTP)
async def test_every_kind_of_answer_is_the_same_streamed_and_whole(server, backend):
    def comparable(reply):  # the second of two equal conversations finds more in the prompt cache
        usage = {name: count for name, count in reply.usage.items() if name != "prompt_tokens_details"}
        return replace(reply, latency_s=0, usage=usage, turn_json=json.loads(reply.turn_json or "[]"))

    streamed_before = server.counts["streams"]
    async with transport_of(server, backend) as whole, transport_of(server, backend, stream=True) as streamed:
        call = await ask(streamed, CONVERSATION)
        later = (*CONVERSATION, AssistantTurn(call), ToolResult(call.tool_calls[0], "{}"))
        cases = [(QUESTION, event) for event in ("refusal", "truncated", "empty", "ok")]
        for request, event in *cases, (CONVERSATION, "ok"), (later, "ok"):
            server.script(event, event)
            reply = await ask(streamed, request)
            assert comparable(reply) == comparable(await ask(whole, request))
            assert ("simulated model" in (reply.reasoning or "")) == (event == "ok")
            assert "simulated model" not in reply.text
        server.script("cut", "gave_up")
        faults = [await ask(streamed, QUESTION) for _ in range(2)]
    assert [(fault.kind, fault.unanswered) for fault in faults] == [("transient", True)] * 2
    assert server.counts["streams"] - streamed_before == 9


@pytest.mark.parametrize("backend", FORMATS)
async def test_a_stream_may_arrive_in_any_pieces_and_gives_no_other_reply_wherever_it_is_cut(server, backend):
    rng = random.Random(0)
    for request in QUESTION, CONVERSATION:
        reply, data = await recorded_stream(server, backend, request)
        for ending in (b"\n",) if backend == "anthropic_bedrock" else (b"\n", b"\r\n", b"\r"):
            spelt = data.replace(b"\n", ending)
            cuts = [0, *sorted(rng.sample(range(len(spelt)), 300)), len(spelt)]
            assert assemble(backend, *(spelt[a:b] for a, b in pairwise(cuts))) == reply
        for end in (*rng.sample(range(len(data)), 25), *range(len(data) - 200, len(data), 7)):
            outcome = assemble(backend, data[:end])
            assert outcome == reply or (outcome.kind, outcome.unanswered) == ("transient", True)
        assert isinstance(assemble(backend, data[:-200]), Fault)


@pytest.mark.parametrize("backend", FORMATS[:-1])
async def test_events_of_any_shape_give_a_reply_or_a_fault(server, backend):
    rng, odd = random.Random(0), [None, 1, "x", [], [1], [{}], {}, {"text": {}}, True, float("nan")]

    def spoil(value):
        if rng.random() < 0.02:
            return rng.choice(odd)
        if isinstance(value, dict):
            return {name: spoil(each) for name, each in value.items()}
        return [*map(spoil, value)] if isinstance(value, list) else value

    _, data = await recorded_stream(server, backend, CONVERSATION)
    events = [json.loads(line[5:]) for line in data.splitlines() if line.startswith(b"data: {")]
    outcomes = [assemble(backend, *(f"data: {json.dumps(spoil(e))}\n\n".encode() for e in events)) for _ in range(150)]
    assert {type(outcome) for outcome in outcomes} == {Reply, Fault}


def test_the_ways_in_which_chat_servers_differ():
    assert chat(chunk(content="half")).kind == "transient"  # a gateway added [DONE] to a stream that it lost
    azure = chat({"model": "", "choices": []}, chunk(content="a") | {"model": "m"}, chunk("stop") | {"usage": None})
    assert (azure.text, azure.model, azure.usage) == ("a", "m", None)
    halves = [f"data:{json.dumps(event)}\n\n".encode() for event in (chunk(content="\ud83d"), chunk(content="\ude00"))]
    last = b"data: " + json.dumps(chunk("stop") | {"usage": {"prompt_tokens": 1}}, indent=1).encode().replace(
        b"\n", b"\ndata:"
    )
    assert assemble("openai_compatible", b"\xef\xbb\xbf", *halves, b": keep-alive\n\ndata: ping\n\n", last).text == "😀"
    assert assemble("openai_compatible", b'data: {"choi\n\n', last).kind == "transient"
    only = chat(chunk(reasoning_content="hm"), chunk(reasoning_content="m"), chunk("length"))
    assert (only.reasoning, only.only_reasoning, only.truncated) == ("hmm", True, True)
    mistral = [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "a"}]
    typed = chat(chunk(content=mistral), chunk("stop", content="b"))
    assert (typed.reasoning, typed.text) == ("hm", "ab")

    details = [
        {"type": "reasoning.text", "index": 0} | each for each in ({"text": "h"}, {"text": "m", "signature": "s"})
    ]
    calls = [{"index": 0, "id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    pieces = [*(chunk(reasoning_details=[each]) for each in details), *(chunk(tool_calls=[each]) for each in calls)]
    routed = chat(*pieces, chunk("tool_calls"))
    assert [call["name"] for call in routed.tool_calls] == ["a", "b"]
    assert json.loads(routed.turn_json)[0]["reasoning_details"] == [details[1] | {"text": "hm"}]
    assert routed.reasoning == "hm"


def aws_exception(name, message):
    return aws_frame({":message-type": "exception", ":exception-type": name}, {"message": message})


@pytest.mark.parametrize(
    ("backend", "event", "kind"),
    [
        ("openai_compatible", {"error": {"code": 429, "message": "why"}}, "throttled"),
        ("openai_compatible", {"error": "why"}, "transient"),
        ("openai_compatible", {"object": "error", "code": 400, "message": "why: context length"}, "request"),
        ("openai_responses", {"type": "error", "code": "insufficient_quota", "message": "why"}, "quota"),
        ("openai_responses", {"type": "response.failed", "response": {"error": {"message": "why"}}}, "transient"),
        ("anthropic", {"type": "error", "error": {"type": "overloaded_error", "message": "why"}}, "transient"),
        ("gemini", {"error": {"code": 503, "message": "why"}}, "transient"),
        ("anthropic_bedrock", aws_exception("throttlingException", "why"), "throttled"),
        ("anthropic_bedrock", aws_exception("modelStreamErrorException", "why"), "transient"),
        ("anthropic_bedrock", aws_exception("validationException", "why: Input is too long"), "request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_in_a_stream_is_classified_like_any_other(backend, event, kind):
    fault = assemble(backend, event if isinstance(event, bytes) else server_sent([event])[0])
    assert (fault.kind, "why" in fault.message) == (kind, True)


@pytest.mark.parametrize(("code", "kind"), [(429, "throttled"), (503, "transient")])
def test_an_error_that_follows_the_events_as_plain_json_is_classified_too(code, kind):
    begun = server_sent([{"candidates": [{"content": {"parts": [{"text": "half"}]}}]}])
    fault = assemble("gemini", *begun, json.dumps({"error": {"code": code, "message": "why"}}, indent=2).encode())
    assert (fault.kind, fault.unanswered, "why" in fault.message) == (kind, True, True)


def test_a_refusal_that_comes_as_an_error_is_an_answer_and_a_damaged_frame_is_a_fault():
    error = {"type": "invalid_request_error", "message": "Output blocked by content filtering policy"}
    assert assemble("anthropic", *server_sent([{"type": "error", "error": error}])).refused
    assert "damaged" in assemble("anthropic_bedrock", aws_exception("a", "b")[:-1] + b"?").message


async def test_a_lost_connection_a_whole_body_and_a_stream_without_end(monkeypatch):
    monkeypatch.setattr(streams, "MAX_STREAM_BYTES", 1 << 20)
    events = [*server_sent([chunk(content="a"), chunk("stop")]), b"data: [DONE]\n\n"]
    scripts = iter([events[:1], events, None, [b"x" * (2 << 20)]])

    async def answer(request):
        if (script := next(scripts)) is None:
            return web.json_response(completion("whole"))
        response = web.StreamResponse(headers={"Content-Type": "text/plain"})
        await response.prepare(request)
        await response.write(b"".join(script))
        request.transport.close()
        return response

    first_tokens = []
    async with serving(answer) as url, Transport(ModelConfig(**FIELDS, base_url=url, stream=True)) as transport:
        cut, ended, whole, endless = [await transport.send(b"{}", on_first_token=first_tokens.append) for _ in range(4)]
    assert (cut.kind, ended.text, whole.text, endless.kind) == ("transient", "a", "whole", "request")
    assert len(first_tokens) == 2 and first_tokens[1] <= ended.latency_s


async def test_a_server_that_keeps_the_connection_open_after_the_last_event_delays_no_reply():
    async def answer(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await response.write(server_sent([chunk("stop", content="a")])[0] + b"data: [DONE]\n\n")
        await asyncio.Event().wait()

    async with serving(answer) as url, Transport(ModelConfig(**FIELDS, base_url=url, timeout_s=60)) as transport:
        assert (await transport.send(b"{}")).text == "a"


def test_streaming_is_no_part_of_a_models_identity_nor_of_a_batch():
    plain, streamed = (ModelConfig(**FIELDS, stream=stream) for stream in (False, True))
    assert plain.identity() == streamed.identity()
    batched = streamed.model_copy(update={"batch": True})
    assert Transport(batched).encode(QUESTION) == Transport(plain).encode(QUESTION)
