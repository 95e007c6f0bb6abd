"""The chat-completions wire format: a request as bytes, and a response as a reply or a fault. No I/O."""

import base64
import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import orjson

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.failures import REFUSAL_REASONS, classify, status_within
from clawfleet.engine.vlm.faults import RETRIED, Fault
from clawfleet.engine.vlm.hints import wait_hint
from clawfleet.engine.vlm.messages import Image, Reply, Request, joined
from clawfleet.engine.vlm.nesting import too_deep

SIMULATED_FINGERPRINT = "clawfleet-simulated"

_ABANDONED = ("error", "abort")  # finish reasons of OpenRouter and vLLM when the server, not the model, gave up
_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def encode_request(config: ModelConfig, request: Request) -> bytes:
    body: dict[str, Any] = {
        "model": config.model,
        "messages": [{"role": "user", "content": [_part(part) for part in joined(request)]}],
        config.max_tokens_parameter: config.max_tokens,
    }
    if config.send_temperature:
        body["temperature"] = config.temperature
    if config.response_format:
        body["response_format"] = config.response_format
    if config.reasoning_effort:
        body["reasoning_effort"] = config.reasoning_effort
    return orjson.dumps(body | (config.extra_body or {}))


def decode_response(status: int, headers: Mapping[str, str], body: bytes, now: float) -> Reply | Fault:
    """A fault's message still holds the provider's words in full; the client scrubs and clips it."""
    document = _document(body)
    choices = document.get("choices")
    choice = _object(choices[0]) if isinstance(choices, list) and choices else {}
    error = choice.get("error") or document.get("error")
    reason = _string(choice.get("finish_reason"))

    if 200 <= status < 300:
        if reason in _ABANDONED and not error:
            return Fault("transient", f"the server gave up on the request (finish reason {reason})")
        if (isinstance(choice.get("message"), dict) or reason) and not choice.get("error") and reason not in _ABANDONED:
            return _reply(document, _object(choice.get("message")), reason)
        if blocked := _string(_object(document.get("promptFeedback")).get("blockReason")):
            return _reply(document, {"refusal": blocked}, blocked)
        if not error:
            return Fault("transient", f"HTTP {status}, but no chat completion: {_words(document, body)}")

    said = _object(error) or document  # older vLLM and FastAPI put the message at the top
    meant = status_within(said.get("code")) if 200 <= status < 300 else status
    kind = classify(meant, body.decode(errors="replace"), retry_after="retry-after" in headers)
    if kind == "refusal":
        return _reply(document, {}, "content_filter")
    wait_s = wait_hint(headers, now, throttled=kind == "throttled") if kind in RETRIED else None
    words = f"redirects are not followed; it points to {headers.get('location')}" if 300 <= status < 400 else None
    title = f"HTTP {status} {_PHRASES.get(status, '')}".strip()
    return Fault(kind, f"{title}: {words or _words(said, body)}", wait_s)


def _part(part: str | Image) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": "data:image/png;base64," + base64.b64encode(part.png).decode()}}


def _document(body: bytes) -> dict[str, Any]:
    # orjson refuses half a surrogate pair, which would turn a model's odd answer into an endless fault.
    try:
        value = json.loads(body.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    document = _object(value[0] if isinstance(value, list) and value else value)  # Gemini wraps errors in a list
    return {} if too_deep(document) else document


def _reply(document: dict[str, Any], message: dict[str, Any], reason: str | None) -> Reply:
    content = message.get("content")
    if isinstance(content, list):  # Mistral answers in typed parts, its thinking among them
        content = "".join(
            _string(part.get("text")) or "" for part in map(_object, content) if part.get("type") == "text"
        )
    fingerprint = _string(document.get("system_fingerprint"))
    ending = (reason or "").lower()
    return Reply(
        text=_string(content) or "",
        usage=_object(document.get("usage")) or None,
        finish_reason=reason,
        refused=bool(message.get("refusal")) or ending.startswith(REFUSAL_REASONS),
        truncated=ending in ("length", "max_tokens", "model_length"),
        model=_string(document.get("model")),
        fingerprint=fingerprint,
        simulated=fingerprint == SIMULATED_FINGERPRINT,
    )


def _words(error: dict[str, Any], body: bytes) -> str:
    words = error.get("message") or error.get("detail") or error.get("error") or error
    return str(words or body.decode(errors="replace").strip() or "an empty body")


def _object(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _string(value: Any) -> str | None:
    """Text that UTF-8 can carry."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else None
