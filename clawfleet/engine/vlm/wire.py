"""What the wire formats share: how a body is put together, and how a response that holds no reply is read. No I/O."""

import json
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

import orjson

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.failures import REFUSAL_REASONS, TRUNCATION_REASONS, classify, status_within
from clawfleet.engine.vlm.faults import RETRIED, Fault
from clawfleet.engine.vlm.hints import wait_hint
from clawfleet.engine.vlm.messages import Reply, Request, joined
from clawfleet.engine.vlm.nesting import too_deep

SIMULATED_FINGERPRINT = "clawfleet-simulated"
MAX_RESPONSE_BYTES = 4 << 20

Json = dict[str, Any]

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def parts_to_send(config: ModelConfig, request: Request) -> tuple[Request, bool]:
    """The parts, and whether the first is a prefix to be cached."""
    split = config.cache_breakpoint and len(request) > 1 and all(isinstance(part, str) and part for part in request[:2])
    return ((request[0], *joined(request[1:])), True) if split else (joined(request), False)


def json_schema(config: ModelConfig) -> Any:
    """The schema in a `response_format` of OpenAI's shape, if it has one."""
    return as_object((config.response_format or {}).get("json_schema")).get("schema")


def merged(body: Json, extra: Json | None) -> Json:
    """Objects are merged at every depth, so that one more option of a group does not drop the others."""
    body = dict(body)
    for name, value in (extra or {}).items():
        both = isinstance(value, dict) and isinstance(body.get(name), dict)
        body[name] = merged(body[name], value) if both else value
    return body


def native_body(config: ModelConfig, body: Json) -> bytes:
    return orjson.dumps(merged(body, config.extra_body))


def decode(
    read: Callable[[Json], Reply | Fault | None], status: int, headers: Mapping[str, str], body: bytes, now: float
) -> Reply | Fault:
    """`read` finds the reply in a successful response. A fault's message is still to be scrubbed and clipped."""
    document, succeeded = document_in(body), 200 <= status < 300
    if succeeded and (outcome := read(document)):
        return outcome
    error = first_object(document.get("choices")).get("error") or document.get("error")
    if succeeded and not error:
        return Fault("transient", f"HTTP {status}, but no reply of a model: {_words(document, body)}", unanswered=True)
    said = as_object(error) or document  # older vLLM and FastAPI put the message at the top
    meant = status_within(said.get("code") or said.get("type")) if succeeded else status
    text = body.decode(errors="replace")
    kind = classify(meant, text, retry_after="retry-after" in headers)
    if kind == "refusal":
        return reply(document, "", "content_filter", as_object(document.get("usage")))
    wait_s = wait_hint(headers, now, throttled=kind == "throttled", body=text) if kind in RETRIED else None
    target = headers.get("location", "").partition("?")[0]  # the query may be signed
    words = f"redirects are not followed; it points to {target}" if 300 <= status < 400 else None
    title = f"HTTP {status} {_PHRASES.get(status, '')}".strip()
    return Fault(kind, f"{title}: {words or _words(said, body)}", wait_s)


def reply(
    document: Json, text: Any, reason: Any, usage: Json | None, *, refused: bool = False, tier: Any = None
) -> Reply:
    fingerprint, ending = as_text(document.get("system_fingerprint")), (as_text(reason) or "").lower()
    return Reply(
        text=as_text(text) or "",
        usage=usage or None,
        finish_reason=as_text(reason),
        refused=refused or ending.startswith(REFUSAL_REASONS),
        truncated=ending in TRUNCATION_REASONS,
        model=as_text(document.get("model") or document.get("modelVersion")),
        fingerprint=fingerprint,
        tier=(as_text(tier) or "").lower() or None,
        simulated=fingerprint == SIMULATED_FINGERPRINT,
    )


def text_of(parts: Any) -> str:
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


def document_in(body: bytes) -> Json:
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
