"""Responses in each provider's own shape come to the same replies and faults."""

import json
from dataclasses import asdict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.providers import anthropic, gemini, openai
from clawfleet.engine.vlm.providers.file_queue import read_queue_response
from clawfleet.engine.vlm.usage import Usage, normalize_usage
from tests.engine.vlm.loopback import completion


def decode(wire, status, body):
    return wire.decode_response(status, {}, body if isinstance(body, bytes) else json.dumps(body).encode(), 0.0)


def message(content, stop_reason="end_turn", **fields):
    return {"content": content, "stop_reason": stop_reason, **fields}


def candidate(parts, reason="STOP", **fields):
    return {"candidates": [{"content": {"parts": parts}, "finishReason": reason}], **fields}


def test_anthropics_thinking_is_no_output_and_its_cache_is_input():
    content = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    counts = {"input_tokens": 500, "cache_read_input_tokens": 1500, "cache_creation_input_tokens": 100}
    counts |= {"output_tokens": 900, "output_tokens_details": {"thinking_tokens": 512}}
    reply = decode(anthropic, 200, message(content, usage=counts))
    split = {"visible_output_tokens": 388, "reasoning_tokens": 512, "cached_tokens": 1500, "cache_write_tokens": 100}
    assert (reply.text, normalize_usage(reply.usage)) == ("ab", Usage(input_tokens=2100, total_tokens=3000, **split))


@pytest.mark.parametrize(("visible", "text"), [({"candidatesTokenCount": 250}, "a"), ({}, "")])
def test_geminis_thoughts_are_outside_its_output_even_when_they_use_up_the_cap(visible, text):
    counts = {"promptTokenCount": 3100, "cachedContentTokenCount": 2048, "thoughtsTokenCount": 400} | visible
    reply = decode(gemini, 200, candidate([{"text": "hm", "thought": True}, {"text": text}], usageMetadata=counts))
    written = sum(visible.values())
    split = {"visible_output_tokens": written, "reasoning_tokens": 400, "cached_tokens": 2048}
    assert reply.text == text
    assert normalize_usage(reply.usage) == Usage(input_tokens=3100, total_tokens=3500 + written, **split)


def test_a_refusal_is_one_outcome_however_it_comes():
    replies = [
        decode(gemini, 200, {"promptFeedback": {"blockReason": "OTHER"}}),
        decode(gemini, 200, {"candidates": [{"finishReason": "PROHIBITED_CONTENT"}]}),
        decode(anthropic, 200, message([], "refusal")),
        decode(anthropic, 400, {"error": {"message": "Output blocked by content filtering policy"}}),
        decode(openai, 400, {"error": {"code": "content_filter"}}),
        read_queue_response({"error": "Error code: 400 - {'code': 'content_filter'}"}),
        read_queue_response({"content": "", "finish_reason": "SAFETY"}),
    ]
    assert {(reply.text, reply.refused, reply.truncated) for reply in replies} == {("", True, False)}


@pytest.mark.parametrize(
    ("wire", "status", "body", "kind"),
    [
        (anthropic, 200, {"type": "error", "error": {"type": "overloaded_error"}}, "transient"),
        (anthropic, 200, {"type": "error", "error": {"type": "rate_limit_error"}}, "throttled"),
        (anthropic, 200, completion(), "transient"),
        (anthropic, 400, {"error": {"message": "input length and `max_tokens` exceed context limit"}}, "request"),
        (gemini, 200, {"usageMetadata": {"promptTokenCount": 9}}, "transient"),
        (gemini, 200, candidate([], "PUP_LIMITED_DISABLED"), "auth"),
        (gemini, 404, {"error": {"code": 404, "status": "NOT_FOUND"}}, "config"),
    ],
)
def test_what_is_no_answer_is_a_fault(wire, status, body, kind):
    assert decode(wire, status, body).kind == kind


KEYS = (
    "choices message content finish_reason error code usage model refusal promptFeedback blockReason type text "
    "candidates parts input_tokens output_tokens output_tokens_details promptTokenCount service_tier serviceTier"
)
DOCUMENTS = st.recursive(
    st.none() | st.integers(0, 600) | st.floats() | st.sampled_from(["", "text", "error", "length", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4),
    max_leaves=8,
)
SHAPED = (
    st.builds(completion, DOCUMENTS, DOCUMENTS, refusal=DOCUMENTS)
    | st.builds(message, DOCUMENTS, DOCUMENTS, usage=DOCUMENTS)
    | st.builds(candidate, DOCUMENTS, DOCUMENTS, usageMetadata=DOCUMENTS)
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.just(200) | st.integers(100, 999), SHAPED | DOCUMENTS | st.binary(max_size=20))
def test_any_response_is_a_fault_or_a_reply_that_can_be_stored(status, body):
    outcomes = [decode(wire, status, body) for wire in (openai, anthropic, gemini)]
    assert 200 <= status < 300 or all(isinstance(outcome, Fault) for outcome in outcomes)
    for outcome in (*outcomes, read_queue_response(body)):
        if not isinstance(outcome, Fault):
            assert json.loads(json.dumps(asdict(outcome)))["text"].encode() == outcome.text.encode()
