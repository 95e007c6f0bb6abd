"""What each provider's errors, finish reasons and wait hints mean."""

from typing import get_args

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.vlm import retry
from clawfleet.engine.vlm.faults import FINISH_REASONS, MAX_WAIT_S, Fault, wait_hint
from clawfleet.engine.vlm.providers import anthropic, gemini, openai
from clawfleet.engine.vlm.providers.file_queue import read_queue_response
from tests.engine.vlm.loopback import QUESTION, completion, connected, serving
from tests.engine.vlm.providers.test_wire import candidate, decode, message

FILTER_ERROR = {"error": {"code": "content_filter_error", "message": "The contents are not filtered"}}


def meaning(outcome):
    if isinstance(outcome, Fault):
        return outcome.kind
    return "refusal" if outcome.refused else "truncated" if outcome.truncated else "answer"


def choice(content, reason, **fields):
    return {"choices": [completion(content, reason)["choices"][0] | fields]}


@pytest.mark.parametrize(
    ("reason", "expected"),
    [
        *[(reason, "answer") for reason in (None, "", "stop", "STOP", "eos_token", "FinishReason.STOP")],
        *[(reason, "transient") for reason in ("network_error", "server_interrupted", "OTHER", "brand_new", 7)],
        ("content_filter_error", "transient"),
        ("MAX_TOKENS", "truncated"),
        ("content_filter: SAFETY", "refusal"),
        ("PUP_LIMITED_DISABLED", "auth"),
    ],
)
def test_a_finish_reason_means_the_same_on_every_wire(reason, expected):
    outcomes = [
        decode(openai, 200, completion("{", reason)),
        decode(anthropic, 200, message([{"text": "{"}], reason)),
        decode(gemini, 200, candidate([{"text": "{"}], reason)),
        read_queue_response({"content": "{", "finish_reason": reason}),
    ]
    assert {*map(meaning, outcomes)} == {expected}
    assert expected != "transient" or all(each.unanswered and str(reason) in each.message for each in outcomes)


def test_every_finish_reason_of_the_sdks_is_listed_or_is_a_fault_on_purpose():
    from anthropic.types import StopReason
    from openai.types.chat.chat_completion import Choice

    genai = pytest.importorskip("google.genai", reason="it needs Python 3.11")
    reasons = [*get_args(Choice.model_fields["finish_reason"].annotation), *get_args(StopReason)]
    reasons += [reason.value for reason in genai.types.FinishReason]
    unlisted = {reason.lower() for reason in reasons} - FINISH_REASONS.keys()
    assert unlisted == {"pause_turn", "other", "image_other", "no_image", "missing_thought_signature"}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (choice(None, "content_filter", content_filter_results=FILTER_ERROR), "transient"),
        (choice(None, "content_filter", content_filter_results=FILTER_ERROR | {"hate": {"filtered": True}}), "refusal"),
        (choice("{}", "stop", content_filter_results=FILTER_ERROR), "answer"),
        (choice(None, "stop", native_finish_reason="network_error"), "transient"),
        (choice("{}", "stop", native_finish_reason="a_providers_own_word"), "answer"),
    ],
)
def test_a_failure_behind_an_ordinary_finish_reason_is_a_fault(body, expected):
    assert meaning(decode(openai, 200, body)) == meaning(read_queue_response(body)) == expected


@pytest.mark.parametrize(
    ("status", "error", "expected", "words"),
    [
        *[(400, {"code": code}, "refusal", "") for code in ("data_inspection_failed", "cyber_policy", "bio_policy")],
        (400, {"code": "content_filter", "innererror": {"content_filter_result": FILTER_ERROR}}, "transient", "filter"),
        (400, {"message": "Could not finish the message because max_tokens or model output limit"}, "truncated", ""),
        (400, {"code": "image_parse_error"}, "transient", "image_parse_error"),
        (499, {"message": "The operation was cancelled."}, "transient", "cancelled"),
        (429, {"message": "retry in 1s", "quotaId": "GenerateRequestsPerDayPerProject"}, "quota", "quota is daily"),
        (400, {"message": "`temperature` is deprecated for this model."}, "config", "send_temperature"),
        (400, {"message": "Unsupported value: 'temperature' does not support 0"}, "config", "send_temperature"),
    ],
)
def test_an_error_means_the_same_from_a_server_and_through_a_worker(status, error, expected, words):
    passed_on = read_queue_response({"error": f"Error code: {status} - {error}"})
    for outcome in (decode(openai, status, {"error": error}), passed_on):
        assert meaning(outcome) == expected
        assert words in outcome.message if words else outcome.text == ""


async def test_the_agent_gets_only_the_answer_that_follows_such_faults(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF_S", 0.001)
    script = [
        (200, completion('{"action', "network_error")),
        (200, choice(None, "content_filter", content_filter_results=FILTER_ERROR)),
        (400, {"error": {"code": "image_parse_error"}}),
        (499, {}),
        (200, completion("whole")),
    ]

    async def follow_script(request):
        status, body = script.pop(0)
        return web.json_response(body, status=status)

    async with serving(follow_script) as url, connected(url) as client:
        reply = await client.ask(QUESTION)
    assert (reply.text, reply.faults) == ("whole", ["transient"] * 4)


NOW = 784111777.0  # 1994-11-06 08:49:37 UTC
RESETS = {"x-ratelimit-reset-requests": "0m30.5s", "x-ratelimit-reset-tokens": "500ms"}


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"retry-after-ms": "soon", "retry-after": "1.5"} | RESETS, 1.5),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:47 GMT"}, 10),
        ({"retry-after": "Sun Nov  6 08:49:47 1994"}, 10),
        ({"retry-after": "Sun, 06 Nov 1994 08:00:00 GMT"}, None),
        ({"retry-after": "86400"}, MAX_WAIT_S),
        *[({"retry-after": bad}, None) for bad in ("-1", "nan", "inf", "1e999", "")],
        (RESETS, 30.5),
        (RESETS | {"x-ratelimit-remaining-requests": "99"}, 0.5),
        ({"x-ratelimit-reset-tokens": "-5s"}, None),
        ({"anthropic-ratelimit-tokens-reset": "1994-11-06T08:49:40Z"}, 3),
    ],
)
def test_the_first_usable_hint_is_taken(headers, seconds):
    assert wait_hint(headers, NOW, throttled=True) == seconds


def test_reset_times_are_no_hint_in_an_outage():
    assert wait_hint(RESETS, NOW, throttled=False) is None


PIECES = [
    "Sun,",
    " 06",
    " Nov",
    " 1994",
    " 99999999999999999999",
    " 08:49:47",
    " +9999",
    " GMT",
    "-",
    "1",
    ".",
    "s",
    "²",
]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=8))
def test_any_header_gives_a_bounded_wait_or_none(text):
    hint = wait_hint(dict.fromkeys(("retry-after", *RESETS), text), NOW, throttled=True)
    assert hint is None or 0 <= hint <= MAX_WAIT_S
