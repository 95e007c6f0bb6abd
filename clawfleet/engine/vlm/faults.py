"""`Fault`, a failed model request, and the rules that classify providers' errors and finish reasons.

A refusal or a truncation is the model's own answer. Everything else that goes wrong is a fault, which never reaches an
agent; its kind decides whether `retry.py` retries it. Providers agree on little beyond the HTTP status, so their codes
and phrases are kept here as data, in lower case.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from clawfleet.engine.vlm.secrets import scrub_message

FaultKind = Literal[
    "transient",  # a network error, a 5xx, or a cut-off or unrecognised body: retry
    "timeout",  # sent, but not answered in time: retry
    "throttled",  # rate limit: wait, then retry
    "auth",  # the key is rejected: stop the model
    "quota",  # out of money or daily quota: stop the model
    "config",  # wrong URL, model name or parameter: stop the model
    "request",  # this request alone cannot be served: leave its episode unfinished
    "stopped",  # raised by the rate limiter once the model has been stopped
]
RETRIED_KINDS: frozenset[FaultKind] = frozenset({"transient", "timeout", "throttled"})
FATAL_KINDS: frozenset[FaultKind] = frozenset({"auth", "quota", "config"})


class Fault(Exception):
    """A failure of the infrastructure or of the set-up.

    `message` is one line, with no keys in it. `wait_s` is how long the provider asks us to wait. `unanswered` means
    that the model may have done the work, so the request may be billed. `maybe_request_specific` means that the error
    does not show whether the provider would reject every request or only this one.
    """

    def __init__(
        self,
        kind: FaultKind,
        message: str,
        wait_s: float | None = None,
        unanswered: bool = False,
        maybe_request_specific: bool = False,
    ) -> None:
        super().__init__(kind, message, wait_s, unanswered, maybe_request_specific)
        self.maybe_request_specific = maybe_request_specific
        self.kind = kind
        self.message = message
        self.wait_s = wait_s
        self.unanswered = unanswered or kind == "timeout"

    def __str__(self) -> str:
        return self.message

    def at(self, place: str, secrets: Iterable[str]) -> "Fault":
        """A copy that is safe to show: its message starts with `place`, and has the secrets masked."""
        return self.with_message(f"{place}: {scrub_message(self.message, secrets)}")

    def with_message(self, message: str) -> "Fault":
        return Fault(self.kind, message, self.wait_s, self.unanswered, self.maybe_request_specific)


Meaning = FaultKind | Literal["answer", "refusal", "truncated"]  # the last three are the model's own outcomes

_FINISH_REASONS: dict[Meaning, tuple[str, ...]] = {
    "answer": (
        *("stop", "tool_calls", "function_call"),  # OpenAI
        *("end_turn", "stop_sequence", "tool_use", "schema_enforcement_failed"),  # Anthropic
        "finish_reason_unspecified",  # Gemini, when it has no reason to give
        *("malformed_function_call", "unexpected_tool_call", "too_many_tool_calls", "malformed_response"),  # Gemini
        "function_call_filter",  # Gemini, through its OpenAI-compatible address
        *("eos", "eos_token", "complete", "completed"),  # Together, TGI, and gateways that forward a vendor's reason
        "repetition",  # vLLM stopped a model that was repeating itself
    ),
    "truncated": (
        *("length", "model_length"),  # OpenAI, Mistral
        *("max_tokens", "model_context_window_exceeded"),  # Anthropic, and Gemini
        *("continuation", "max_output_tokens"),  # Gemini; OpenAI's Responses API
    ),
    "refusal": (
        *("content_filter", "refusal", "sensitive"),  # OpenAI, Anthropic, Z.ai
        *("content_filtered", "guardrail_intervened"),  # Bedrock
        *("safety", "prohibited_content", "recitation", "blocklist", "spii", "language", "escalation"),  # Gemini
        *("image_safety", "image_prohibited_content", "image_recitation", "model_armor"),  # Gemini
    ),
    "auth": ("pup_limited_disabled",),  # Gemini has suspended the account
    # Unlisted reasons are transient too. These are listed because they override a gateway's "stop".
    "transient": (
        *("error", "abort", "network_error"),  # OpenRouter, vLLM, Z.ai
        *("server_timeout", "insufficient_system_resource", "server_interrupted"),  # Anthropic, DeepSeek, others
    ),
}
CONTEXT_FULL_REASONS = ("model_length", "model_context_window_exceeded")  # the prompt left no room for the reply
BROKEN_CALL_REASONS = ("malformed_function_call", "unexpected_tool_call", "too_many_tool_calls", "function_call_filter")
FINISH_REASONS = {reason: meaning for meaning, reasons in _FINISH_REASONS.items() for reason in reasons}


@dataclass(frozen=True)
class ErrorRule:
    """Classifies errors that have one of `statuses` and a body that matches `pattern`. An empty pattern always does."""

    meaning: Meaning
    statuses: tuple[int, ...] | range
    pattern: str = ""
    note: str = ""  # advice for the user, if the provider's message does not say what to change
    unanswered: bool = False  # the model may have done the work, so the request may be billed
    maybe_request_specific: bool = False  # only another request can show whether all would be rejected


_REFUSAL_CODES = (
    *("content_filter", "content_policy_violation", "invalid_prompt"),  # OpenAI and Azure
    *("cyber_policy", "bio_policy", "misalignment_policy_violation"),  # OpenAI
    *("data_inspection_failed", "datainspectionfailed"),  # Alibaba
)
_TOO_LONG = (
    "context_length_exceeded|context (length|size|window|limit)|maximum model length|prompt is too long"
    "|exceeds the maximum number of tokens|input is too long"
)
_OUT_OF_CREDIT = "insufficient_quota|credit balance|billing_hard_limit|billing_error|api usage limits"
FILTER_DOWN = "the provider's content filter failed"

# The first rule that matches applies.
ERROR_RULES = (
    ErrorRule("transient", (499, 504, 524), unanswered=True),  # a gateway or Gemini gave up waiting for the model
    ErrorRule("transient", (408, 409, 424)),  # Bedrock answers 424 when the model behind it fails
    ErrorRule("transient", range(500, 1000)),
    ErrorRule("quota", (402,)),
    ErrorRule("transient", (400,), r"""code["']: ?["']content_filter_error""", FILTER_DOWN),  # Azure
    ErrorRule("refusal", (400,), "|".join(_REFUSAL_CODES)),
    ErrorRule("refusal", (400,), "content filtering policy"),  # Anthropic gives no code
    ErrorRule("refusal", (403,), "flagged_input|requires moderation"),  # OpenRouter
    ErrorRule("truncated", (400,), "could not finish the message because max_tokens"),  # OpenAI's reasoning models
    ErrorRule("transient", (400,), "image_parse_error"),  # OpenAI; the images that we send are valid PNGs
    # Gemini marks a daily quota only by "PerDay" in a quotaId, and its message may suggest waiting a few seconds.
    ErrorRule("quota", (400, 403, 429), "per[ -]?day", "the quota is daily, so resume once it has renewed"),
    ErrorRule("quota", (400, 403, 429), _OUT_OF_CREDIT),
    ErrorRule("request", (429,), "request too large"),  # OpenAI: one request exceeds the tokens per minute
    ErrorRule("throttled", (429,)),
    ErrorRule("request", (413,)),
    ErrorRule("request", (400,), _TOO_LONG),
    ErrorRule("auth", (401,)),
    ErrorRule("auth", range(400, 500), "api_key_invalid"),  # Gemini says so with a 400
    ErrorRule("auth", (403,), "token.{0,40} (expired|invalid)"),  # AWS's answer to bad credentials
    ErrorRule("auth", (403,), maybe_request_specific=True),  # a firewall may object to one request's text
    ErrorRule(
        "config",
        (400,),
        r"(unsupported (parameter|value): )\W*temperature|temperature\W*(is deprecated|extra inputs)",
        "if the model takes no temperature, set send_temperature to false",
    ),
    ErrorRule("config", (400, 422), maybe_request_specific=True),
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
    """What a finish reason means. A missing reason is an answer, and an unlisted one means `unknown`."""
    name = finish_name(reason)
    return FINISH_REASONS.get(name, unknown) if name else "answer"


def finish_name(reason: Any) -> str:
    """A finish reason as the tables above spell it."""
    # Gemini's OpenAI-compatible address gives reasons such as "content_filter: SAFETY", and a queue's worker may
    # write an SDK's enum as "FinishReason.STOP".
    return str(reason or "").lower().partition(":")[0].strip().removeprefix("finishreason.")


def classify_error(status: int, body: str, *, retry_after: bool) -> ErrorRule:
    """The first rule that matches an error. An error that matches none is taken for a wrong config."""
    if status == 402 and retry_after:  # with Retry-After, this is OpenRouter's limit on spending in flight
        return ErrorRule("throttled", (status,))
    text = body.lower()
    matching = (rule for rule in ERROR_RULES if status in rule.statuses and re.search(rule.pattern, text))
    return next(matching, ErrorRule("config", (status,)))


def queue_is_full(body: str) -> bool:
    """Whether a batch was rejected because the account already has too much work queued."""
    return any(mark in body.lower() for mark in _QUEUE_FULL)


def status_of_error_code(code: Any) -> int:
    """The HTTP status that the code of an error inside a 200 response stands for. The default is 502."""
    name = str(code)
    if len(name) == 3 and name.isdecimal() and int(name) >= 400:
        return int(name)
    return _NAMED_CODES.get(name.lower(), 502)


MAX_WAIT_S = 60.0  # an early retry costs only one more 429, while an absurd hint would stall a run

_DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h)")
_RETRY_DELAY = re.compile(r"""retryDelay["']: ?["']([\d.]{1,19}s)""")  # in the details of a Gemini error
_UNIT_S = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}


def wait_hint(headers: Mapping[str, str], now: float, *, throttled: bool, body: str = "") -> float | None:
    """The seconds that the provider asks us to wait, if any. Header names are in lower case; `now` is Unix time."""
    hints = _hints(headers, now, throttled, body)
    return next((min(hint, MAX_WAIT_S) for hint in hints if 0 <= hint < math.inf), None)


def _hints(headers: Mapping[str, str], now: float, throttled: bool, body: str) -> Iterator[float]:
    """Yields the hints in order of preference, with NaN for a header that is missing or unreadable."""
    yield _number(headers.get("retry-after-ms", "")) / 1000
    yield _number(headers.get("retry-after", ""))
    yield _http_date(headers.get("retry-after", "")) - now
    if delay := _RETRY_DELAY.search(body):
        yield _duration(delay[1])
    if not throttled:
        return  # the reset times come with every response, and say nothing about an outage
    # If requests remain, the limit that was hit is the one on tokens.
    if not _number(headers.get("x-ratelimit-remaining-requests", "")) > 0:
        yield _duration(headers.get("x-ratelimit-reset-requests", ""))
    yield _duration(headers.get("x-ratelimit-reset-tokens", ""))
    for limit in ("requests", "tokens"):
        yield _rfc3339(headers.get(f"anthropic-ratelimit-{limit}-reset", "")) - now


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _duration(text: str) -> float:
    """The seconds in a text such as `1m30s` or `500ms`."""
    if not text or _DURATION_PART.sub("", text):
        return math.nan
    return sum(float(amount) * _UNIT_S[unit] for amount, unit in _DURATION_PART.findall(text))


def _http_date(text: str) -> float:
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _rfc3339(text: str) -> float:
    try:
        return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z").timestamp()
    except ValueError:
        return math.nan
