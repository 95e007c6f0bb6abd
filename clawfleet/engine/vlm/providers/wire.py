"""What the wire formats share: how a body is put together, and how a response that holds no reply is read. No I/O."""

import json
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

import orjson

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import (
    FILTER_DOWN,
    RETRIED_KINDS,
    ErrorRule,
    Fault,
    classify_error,
    finish_meaning,
    status_of_error_code,
    wait_hint,
)
from clawfleet.engine.vlm.messages import Reply, Request, join_texts, too_deep

SIMULATED_FINGERPRINT = "clawfleet-simulated"
MAX_RESPONSE_BYTES = 4 << 20

Json = dict[str, Any]

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def parts_to_send(config: ModelConfig, request: Request) -> tuple[Request, bool]:
    """The parts, and whether the first is a prefix to be cached."""
    split = config.cache_breakpoint and len(request) > 1 and all(isinstance(part, str) and part for part in request[:2])
    return ((request[0], *join_texts(request[1:])), True) if split else (join_texts(request), False)


def json_schema(config: ModelConfig) -> Any:
    """The schema in a `response_format` of OpenAI's shape, if it has one."""
    return as_object((config.response_format or {}).get("json_schema")).get("schema")


def deep_merge(body: Json, extra: Json | None) -> Json:
    """Objects are merged at every depth, so that one more option of a group does not drop the others."""
    body = dict(body)
    for name, value in (extra or {}).items():
        both = isinstance(value, dict) and isinstance(body.get(name), dict)
        body[name] = deep_merge(body[name], value) if both else value
    return body


def native_body(config: ModelConfig, body: Json) -> bytes:
    return orjson.dumps(deep_merge(body, config.extra_body))


def decode(
    read: Callable[[Json], Reply | Fault | None], status: int, headers: Mapping[str, str], body: bytes, now: float
) -> Reply | Fault:
    """`read` finds the reply in a successful response. A fault's message is still to be scrubbed and clipped."""
    document, succeeded = parse_body(body), 200 <= status < 300
    if succeeded and (outcome := read(document)):
        return outcome
    error = first_object(document.get("choices")).get("error") or document.get("error")
    if succeeded and not error:
        return Fault("transient", f"HTTP {status}, but no reply of a model: {_words(document, body)}", unanswered=True)
    said = as_object(error) or document  # older vLLM and FastAPI put the message at the top
    meant = status_of_error_code(said.get("code") or said.get("type")) if succeeded else status
    text = body.decode(errors="replace")
    sign = classify_error(meant, text, retry_after="retry-after" in headers)
    throttled = sign.meaning == "throttled"
    wait_s = wait_hint(headers, now, throttled=throttled, body=text) if sign.meaning in RETRIED_KINDS else None
    target = headers.get("location", "").partition("?")[0]  # the query may be signed
    words = f"redirects are not followed; it points to {target}" if 300 <= status < 400 else None
    title = f"HTTP {status} {_PHRASES.get(status, '')}".strip()
    usage = as_object(document.get("usage"))
    return error_outcome(sign, document, usage, title, words or _words(said, body), wait_s)


def error_outcome(
    sign: ErrorRule, document: Json, usage: Json, title: str, words: str, wait_s: float | None
) -> Reply | Fault:
    """A fault, unless the error is the provider's way to report a refusal or a truncation."""
    match sign.meaning:
        case "answer" | "refusal" | "truncated":
            return make_reply(document, "", "length" if sign.meaning == "truncated" else "content_filter", usage)
        case kind:  # the note comes first, since a long message is clipped
            message = f"{title} ({sign.note}): {words}" if sign.note else f"{title}: {words}"
            return Fault(kind, message, wait_s, sign.unanswered, sign.maybe_request_specific)


def finish_fault(reason: Any, choice: Json | None = None) -> Fault | None:
    """The fault that a finish reason shows, with what else the `choice` of a chat completion says of it."""
    choice = choice or {}
    # OpenRouter may report "stop" where its provider gave up. It knows more providers' reasons than we do.
    if finish_meaning(native := choice.get("native_finish_reason"), unknown="answer") == "transient":
        reason = native
    match finish_meaning(reason):
        case "refusal" if _filter_failed(as_object(choice.get("content_filter_results"))):
            return Fault("transient", FILTER_DOWN, unanswered=True)
        case "answer" | "refusal" | "truncated":
            return None
        case "auth":
            return Fault("auth", f"the account is limited or disabled (finish reason {reason})")
        case kind:
            return Fault(kind, f"the server gave up on the request (finish reason {reason})", unanswered=True)


def _filter_failed(results: Json) -> bool:
    """Azure's: its filter reports an error of its own, and has flagged nothing."""
    return bool(results.get("error")) and not any(as_object(each).get("filtered") for each in results.values())


def make_reply(
    document: Json, text: Any, reason: Any, usage: Json | None, *, refused: bool = False, tier: Any = None
) -> Reply:
    fingerprint, ending = as_text(document.get("system_fingerprint")), finish_meaning(reason)
    text, message = as_text(text) or "", as_object(first_object(document.get("choices")).get("message"))
    return Reply(
        text=text,
        only_reasoning=not text.strip() and bool(message.get("reasoning_content") or message.get("reasoning")),
        provider=as_text(document.get("provider")),
        usage=usage or None,
        finish_reason=as_text(reason),
        refused=refused or ending == "refusal",
        truncated=ending == "truncated",
        model=as_text(document.get("model") or document.get("modelVersion")),
        fingerprint=fingerprint,
        tier=(as_text(tier) or "").lower() or None,
        simulated=fingerprint == SIMULATED_FINGERPRINT,
    )


def visible_text(parts: Any) -> str:
    """The visible text of a list of parts. Thinking has a type of its own, or for Gemini a flag."""
    objects = map(as_object, parts if isinstance(parts, list) else ())
    visible = (part for part in objects if part.get("type", "text") == "text" and not part.get("thought"))
    return "".join(as_text(part.get("text")) or "" for part in visible)


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def first_object(values: Any) -> Json:
    return as_object(values[0]) if isinstance(values, list) and values else {}


def as_text(value: Any) -> str | None:
    """Text that UTF-8 can carry."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def parse_body(body: bytes) -> Json:
    # orjson refuses half a surrogate pair, which would turn a model's odd answer into an endless fault.
    try:
        value = json.loads(body.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    document = first_object(value) or as_object(value)  # Gemini wraps errors in a list
    return {} if too_deep(document) else document


def _words(error: Json, body: bytes) -> str:
    words = error.get("message") or error.get("detail") or error.get("error") or error
    return str(words or body.decode(errors="replace").strip() or "an empty body")
