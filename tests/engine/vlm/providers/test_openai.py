"""The chat-completions format."""

import json

import pytest

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Image, Reply
from clawfleet.engine.vlm.providers.openai import decode_response, encode_request
from tests.engine.vlm.loopback import FIELDS, completion


def decode(status, body, headers=None):
    return decode_response(status, headers or {}, body if isinstance(body, bytes) else json.dumps(body).encode(), 0.0)


def error(message="No.", **fields):
    return {"error": {"message": message, **fields}}


def test_a_request_is_one_user_message_of_any_parts():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}
    assert json.loads(encode_request(ModelConfig(**FIELDS), ("床", Image(b"png"), Image(b"png")))) == {
        "model": "m",
        "messages": [{"role": "user", "content": [{"type": "text", "text": "床"}, image, image]}],
        "max_tokens": 1200,
        "temperature": 0.0,
    }


def test_adjacent_texts_are_sent_as_one():
    config, image = ModelConfig(**FIELDS), Image(b"png")
    assert encode_request(config, ("a", "b", image, "c", "d")) == encode_request(config, ("ab", image, "cd"))


def test_a_request_carries_only_what_is_configured():
    options = {"response_format": {"type": "json_object"}, "reasoning_effort": "low"}
    switches = {"send_temperature": False, "max_tokens_parameter": "max_completion_tokens", "extra_body": {"top_k": 1}}
    body = json.loads(encode_request(ModelConfig(**FIELDS | options | switches), ("hello",)))
    del body["messages"]
    assert body == {"model": "m", "max_completion_tokens": 1200, "top_k": 1} | options


@pytest.mark.parametrize(
    ("named", "sent"),
    [
        ({}, {"thinking_token_budget": 0}),
        ({"reasoning_budget_parameter": "reasoning.max_tokens"}, {"reasoning": {"max_tokens": 0}}),
    ],
)
def test_a_reasoning_budget_goes_under_the_servers_own_name(named, sent):
    plain = json.loads(encode_request(ModelConfig(**FIELDS), ("hi",)))
    assert (
        json.loads(encode_request(ModelConfig(**FIELDS, reasoning_budget_tokens=0, **named), ("hi",))) == plain | sent
    )


def test_a_reply_keeps_what_the_provider_said_about_it():
    body = completion("{", "length") | {"usage": {"prompt_tokens": 3}, "model": "m-1", "system_fingerprint": "fp"}
    assert decode(200, body) == Reply(
        text="{", usage={"prompt_tokens": 3}, finish_reason="length", truncated=True, model="m-1", fingerprint="fp"
    )


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (completion(None, reasoning_content='{"action_id": 1}'), ""),
        (completion("hi", "eos"), "hi"),
        (completion("hi", None), "hi"),
        (completion("half \ud83d"), "half ?"),
        (completion([{"type": "thinking", "text": "hm"}, {"type": "text", "text": "hi"}]), "hi"),
        (completion("insufficient_quota content_filter"), "insufficient_quota content_filter"),
        ({"choices": [{"finish_reason": "length"}]}, ""),
    ],
)
def test_odd_answers_are_replies(body, text):
    reply = decode(200, body)
    assert (reply.text, reply.refused) == (text, False)


@pytest.mark.parametrize(
    ("status", "body", "kind"),
    [
        *[(status, error(), "transient") for status in (408, 409, 500, 503, 529)],
        (429, error(code="rate_limit_exceeded"), "throttled"),
        (429, b"<html>Slow down</html>", "throttled"),
        (429, error(code="insufficient_quota"), "quota"),
        (400, error("Your credit balance is too low."), "quota"),
        (402, error(), "quota"),
        (401, error(), "auth"),
        (403, error(), "auth"),
        (404, b"<html>Not here</html>", "config"),
        (400, error("Unsupported parameter: temperature"), "config"),
        (422, {"detail": [{"msg": "Unexpected keys"}]}, "config"),
        (400, error(code="context_length_exceeded"), "request"),
        (400, {"object": "error", "message": "This model's maximum context length is 4096 tokens."}, "request"),
        (413, b"", "request"),
        (200, error(code=429), "throttled"),
        (200, error(code="401"), "auth"),
        (200, error(code="insufficient_quota"), "quota"),
        (200, {"error": "upstream failed"}, "transient"),
        (200, {"choices": [{"message": {"content": "{"}, "error": {"code": 502}}]}, "transient"),
        (200, completion("{", "abort"), "transient"),
        (200, completion("{", "error") | error(code=429), "throttled"),
        (200, b"<html>Please sign in</html>", "transient"),
        (200, b'{"choices": [{"mess', "transient"),
        (200, b"[" * 3000, "transient"),
        (200, {"choices": []}, "transient"),
        (200, {"choices": [{}]}, "transient"),
        (204, b"", "transient"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_failures_are_classified(status, body, kind):
    assert decode(status, body).kind == kind


def test_a_402_with_a_time_to_return_is_throttling():
    fault = decode(402, error(), {"retry-after": "3"})
    assert (fault.kind, fault.wait_s) == ("throttled", 3)


@pytest.mark.parametrize("body", [error("why"), [error("why")], {"detail": "why"}, {"error": "why"}, b"why\n"])
def test_the_providers_message_is_found_in_each_shape(body):
    assert decode(404, body).message == "HTTP 404 Not Found: why"


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Request too large for m on tokens per min", "request"),
        ("Limit on requests per day (RPD); try in 34s", "quota"),
    ],
)
def test_a_429_that_no_short_wait_mends_is_not_retried(message, kind):
    assert decode(429, error(message)).kind == kind


def test_a_reasoning_budget_survives_other_options_of_its_group():
    budget = {"reasoning_budget_tokens": 512, "reasoning_budget_parameter": "reasoning.max_tokens"}
    config = ModelConfig(**FIELDS, **budget, extra_body={"reasoning": {"exclude": True}})
    assert json.loads(encode_request(config, ("a",)))["reasoning"] == {"exclude": True, "max_tokens": 512}
