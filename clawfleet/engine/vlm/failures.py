"""What a provider's finish reasons and errors mean: the model's own outcome, or a fault of which kind.

Providers agree on little beyond the HTTP status, so their signs are kept here as data, all in lower case.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

from clawfleet.engine.vlm.faults import Kind

Meaning = Kind | Literal["answer", "refusal", "truncated"]  # the last three are the model's outcomes

_FINISH_REASONS: dict[Meaning, tuple[str, ...]] = {
    "answer": (
        *("stop", "tool_calls", "function_call"),  # OpenAI
        *("end_turn", "stop_sequence", "tool_use", "schema_enforcement_failed"),  # Anthropic
        "finish_reason_unspecified",  # Gemini's way to state none
        *("malformed_function_call", "unexpected_tool_call", "too_many_tool_calls", "malformed_response"),  # Gemini
        "function_call_filter",  # Gemini, through its OpenAI-compatible address
        *("eos", "eos_token", "complete", "completed"),  # Together, TGI, and gateways that pass a vendor's word on
        "repetition",  # vLLM has ended a loop of the model's
    ),
    "truncated": (
        *("length", "model_length"),  # OpenAI, Mistral
        *("max_tokens", "model_context_window_exceeded"),  # Anthropic, and Gemini
        *("continuation", "max_output_tokens"),  # Gemini; OpenAI's Responses API, as a worker passes it on
    ),
    "refusal": (
        *("content_filter", "refusal", "sensitive"),  # OpenAI, Anthropic, Z.ai
        *("content_filtered", "guardrail_intervened"),  # Bedrock
        *("safety", "prohibited_content", "recitation", "blocklist", "spii", "language", "escalation"),  # Gemini
        *("image_safety", "image_prohibited_content", "image_recitation", "model_armor"),  # Gemini
    ),
    "auth": ("pup_limited_disabled",),  # Gemini has suspended the account
    # A reason that is not listed is transient too. These count even behind a gateway's "stop".
    "transient": (
        *("error", "abort", "network_error"),  # OpenRouter, vLLM, Z.ai
        *("server_timeout", "insufficient_system_resource", "server_interrupted"),  # Anthropic, DeepSeek, others
    ),
}
FINISH_REASONS = {reason: meaning for meaning, reasons in _FINISH_REASONS.items() for reason in reasons}


@dataclass(frozen=True)
class ErrorSign:
    """An error with one of the statuses, whose body matches the pattern. An empty pattern matches every body."""

    meaning: Meaning
    statuses: tuple[int, ...] | range
    pattern: str = ""
    note: str = ""  # for the user, where the provider's own words do not tell what is wrong or what to change
    unanswered: bool = False  # the model may have done the work, so the request may be billed
    maybe_own: bool = False  # it may concern this request alone, which only another request can show


_REFUSAL_CODES = (
    *("content_filter", "content_policy_violation", "invalid_prompt"),  # OpenAI and Azure
    *("cyber_policy", "bio_policy", "misalignment_policy_violation"),  # OpenAI
    *("data_inspection_failed", "datainspectionfailed"),  # Alibaba
)
_TOO_LONG = (
    "context_length_exceeded|context (length|size|window|limit)|maximum model length|prompt is too long"
    "|exceeds the maximum number of tokens"
)
_SPENT = "insufficient_quota|credit balance|billing_hard_limit|billing_error|api usage limits"
FILTER_DOWN = "the provider's content filter failed"

# The first sign that matches counts.
ERROR_SIGNS = (
    ErrorSign("transient", (499, 504, 524), unanswered=True),  # a gateway, or Gemini, has stopped waiting for the model
    ErrorSign("transient", (408, 409)),
    ErrorSign("transient", range(500, 1000)),
    ErrorSign("quota", (402,)),
    ErrorSign("transient", (400,), r"""code["']: ?["']content_filter_error""", FILTER_DOWN),  # Azure
    ErrorSign("refusal", (400,), "|".join(_REFUSAL_CODES)),
    ErrorSign("refusal", (400,), "content filtering policy"),  # Anthropic gives no code
    ErrorSign("refusal", (403,), "flagged_input|requires moderation"),  # OpenRouter
    ErrorSign("truncated", (400,), "could not finish the message because max_tokens"),  # OpenAI's reasoning models
    ErrorSign("transient", (400,), "image_parse_error"),  # OpenAI; the images that we send are valid PNGs
    # Gemini's shows only in a quotaId with "PerDay", and its text may suggest a wait of seconds.
    ErrorSign("quota", (400, 403, 429), "per[ -]?day", "the quota is daily, so resume once it has renewed"),
    ErrorSign("quota", (400, 403, 429), _SPENT),
    ErrorSign("request", (429,), "request too large"),  # OpenAI's for one request beyond a minute's tokens
    ErrorSign("throttled", (429,)),
    ErrorSign("request", (413,)),
    ErrorSign("request", (400,), _TOO_LONG),
    ErrorSign("auth", (401,)),
    ErrorSign("auth", range(400, 500), "api_key_invalid"),  # Gemini says so with a 400
    ErrorSign("auth", (403,), maybe_own=True),  # a firewall may object to one request's text
    ErrorSign(
        "config",
        (400,),
        r"(unsupported (parameter|value): )\W*temperature|temperature\W*(is deprecated|extra inputs)",
        "if the model takes no temperature, set send_temperature to false",
    ),
    ErrorSign("config", (400, 422), maybe_own=True),
)

_QUEUE_FULL = ("token_limit_exceeded", "request_limit_exceeded", "enqueued")
_NAMED_CODES = {
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "invalid_api_key": 401,
    "model_not_found": 404,
    "context_length_exceeded": 400,
    "rate_limit_error": 429,
    "authentication_error": 401,
    "billing_error": 402,
    **dict.fromkeys(_REFUSAL_CODES, 400),
}


def finish_meaning(reason: Any, unknown: Meaning = "transient") -> Meaning:
    """A reason that is stated, and not known to be the model's outcome, is a fault. An absent one is not."""
    # Gemini's OpenAI-compatible address gives reasons such as "content_filter: SAFETY", and a queue's worker may
    # write an SDK's enum as "FinishReason.STOP".
    name = str(reason or "").lower().partition(":")[0].strip().removeprefix("finishreason.")
    return FINISH_REASONS.get(name, unknown) if name else "answer"


def classify(status: int, body: str, *, retry_after: bool) -> ErrorSign:
    """The sign that an error shows. With none, the config is wrong."""
    if status == 402 and retry_after:  # with a time to come back, it is OpenRouter's cap on spending in flight
        return ErrorSign("throttled", (status,))
    text = body.lower()
    matching = (sign for sign in ERROR_SIGNS if status in sign.statuses and re.search(sign.pattern, text))
    return next(matching, ErrorSign("config", (status,)))


def queue_is_full(body: str) -> bool:
    """Whether a batch was turned away because the account may not have so much waiting."""
    return any(mark in body.lower() for mark in _QUEUE_FULL)


def status_within(code: Any) -> int:
    """The status that an error inside a 200 stands for: an upstream failure, unless its code says otherwise."""
    name = str(code)
    if len(name) == 3 and name.isdecimal() and int(name) >= 400:
        return int(name)
    return _NAMED_CODES.get(name.lower(), 502)
