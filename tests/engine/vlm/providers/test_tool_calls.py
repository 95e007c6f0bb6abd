"""Odd tool calls: each is read, and whatever a server sent can be sent back."""

import json

import pytest

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import AssistantTurn, Image, Tool, ToolResult
from clawfleet.engine.vlm.providers.registry import BACKENDS
from tests.engine.vlm.loopback import FIELDS, completion

FIRST = (Tool("turn", "Rotate.", {"type": "object"}), "Go.", Image(b"ego"))
ODD = {"huge": 10**30, "nan": float("nan"), "text": "\ud800"}


def read(backend, document):
    return BACKENDS[backend].load_module().decode_response(200, {}, json.dumps(document).encode(), 0)


def next_body(backend, reply, prefix_changed=False):
    results = [ToolResult(call, "No.", is_error=True) for call in reply.tool_calls]
    request = (*FIRST, AssistantTurn(reply, prefix_changed), *results)
    return json.loads(
        BACKENDS[backend].load_module().encode_request(ModelConfig(**FIELDS | {"backend": backend}), request)
    )


def test_chat_sends_back_reasoning_and_signatures_but_no_invalid_arguments():
    signature = {"extra_content": {"google": {"thought_signature": "c2ln"}}}
    calls = [
        {"function": {"name": "turn", "arguments": '{"a": '}, **signature},
        {"id": "x", "function": {"arguments": {"a": 1}}},
    ]
    reply = read("openai_compatible", completion(None, "tool_calls", tool_calls=calls, reasoning_content="Hm."))
    assert [tuple(call.values()) for call in reply.tool_calls] == [("call_0", "turn", '{"a": '), ("x", "", '{"a": 1}')]
    _, turn, *results = next_body("openai_compatible", reply)["messages"]
    assert [call["function"]["arguments"] for call in turn["tool_calls"]] == ["{}", '{"a": 1}']
    assert turn["reasoning_content"] == "Hm." and turn["tool_calls"][0]["extra_content"] == signature["extra_content"]
    assert [(result["role"], result["tool_call_id"]) for result in results] == [("tool", "call_0"), ("tool", "x")]


@pytest.mark.parametrize("prefix_changed", [False, True])
def test_anthropic_sends_back_thinking_in_order_and_lets_the_provider_drop_it_if_it_is_stale(prefix_changed):
    thoughts = [
        {"type": "redacted_thinking", "data": "ZA=="},
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
    ]
    rest = [{"type": "text", "text": "Left."}, {"type": "tool_use", "id": "t", "name": "turn", "input": {}}]
    reply = read(
        "anthropic", {"content": [*thoughts, {"type": "text", "text": "\n\n"}, *rest], "stop_reason": "tool_use"}
    )
    body = next_body("anthropic", reply, prefix_changed)
    _, turn, results = body["messages"]
    assert reply.text.strip() == "Left." and turn["content"] == thoughts + rest
    dropping = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert body.get("thinking") == (dropping if prefix_changed else None)
    assert results["content"][0]["is_error"]


@pytest.mark.parametrize(
    ("backend", "document"),
    [
        ("openai_compatible", completion("\ud800", tool_calls=[7, {"function": {"name": "turn", "arguments": ODD}}])),
        ("openai_responses", {"output": [7, {"type": "function_call", "name": "turn", "arguments": ODD}]}),
        ("anthropic", {"content": [7, {"type": "tool_use", "name": "turn", "input": ODD}]}),
        ("gemini", {"candidates": [{"content": {"parts": [7, {"functionCall": {"name": "turn", "args": ODD}}]}}]}),
    ],
)
def test_values_that_json_cannot_carry_do_not_break_the_next_request(backend, document):
    reply = read(backend, document)
    assert [json.loads(call["arguments"]) for call in reply.tool_calls] == [{"huge": None, "nan": None, "text": "?"}]
    assert "No." in json.dumps(next_body(backend, reply))


def test_a_reply_with_no_call_keeps_no_reasoning():
    reply = read("anthropic", {"content": [{"type": "thinking", "thinking": "Hm.", "signature": "s"}]})
    assert (reply.tool_calls, reply.turn_json) == ([], None)


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"status": "completed", "output": [{"type": "message", "content": [{"type": "refusal"}]}]}, "refused"),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "refused"),
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "truncated"),
        ({"status": "incomplete", "incomplete_details": {"reason": "reasoning_deadline_exceeded"}}, "transient"),
        ({"status": "in_progress"}, "transient"),
        ({"status": "failed", "error": {"code": "server_error", "message": "Oops."}}, "transient"),
        ({"status": "failed", "error": {"code": "rate_limit_exceeded", "message": "Wait."}}, "throttled"),
        ({"status": "failed", "error": {"code": "invalid_prompt", "message": "No."}}, "refused"),
    ],
)
def test_each_ending_of_a_response_is_an_answer_or_a_fault(fields, outcome):
    found = read("openai_responses", {"output": []} | fields)
    assert found.kind == outcome if isinstance(found, Fault) else getattr(found, outcome)


@pytest.mark.parametrize(
    ("backend", "document"),
    [
        ("openai_compatible", completion(None, tool_calls=[{"function": {"name": "functions.turn"}}])),
        ("openai_responses", {"output": [{"type": "function_call", "name": "functions.turn"}]}),
    ],
)
def test_a_name_that_openai_would_reject_is_checked_as_written_but_sent_back_valid(backend, document):
    reply = read(backend, document)
    assert reply.tool_calls[0]["name"] == "functions.turn" and "functions_turn" in json.dumps(next_body(backend, reply))
