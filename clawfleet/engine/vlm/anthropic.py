"""Anthropic's Messages wire format."""

from functools import partial

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.engine.vlm.usage import chat_usage, count
from clawfleet.engine.vlm.wire import (
    Json,
    as_object,
    decode,
    finish_fault,
    json_schema,
    native_body,
    parts_to_send,
    reply,
    text_of,
)

_API_VERSION = "2026-10-21"
_SAMPLING_API_VERSION = "2023-06-01"  # the last that takes these settings; the next refuses them at any value
_SAMPLING = {"temperature", "top_p", "top_k"}


def api_version(config: ModelConfig) -> str:
    """The config's, or else the newest that accepts its requests."""
    sets_sampling = config.send_temperature or _SAMPLING & (config.extra_body or {}).keys()
    return config.api_version or (_SAMPLING_API_VERSION if sets_sampling else _API_VERSION)


def encode_request(config: ModelConfig, request: Request) -> bytes:
    parts, marked = parts_to_send(config, request)
    content = [_block(part) for part in parts]
    if marked:
        content[0]["cache_control"] = {"type": "ephemeral"}
    body: Json = {
        "model": config.model,
        "max_tokens": config.max_tokens,
        "messages": [{"role": "user", "content": content}],
    }
    if config.send_temperature:
        body["temperature"] = config.temperature
    if (budget := config.reasoning_budget_tokens) is not None:
        manual = {"type": "enabled", "budget_tokens": budget}
        body["thinking"] = manual if budget > 0 else {"type": "adaptive" if budget else "disabled"}
    if config.reasoning_effort:
        body["output_config"] = {"effort": config.reasoning_effort}
    if schema := json_schema(config):  # there is no JSON mode without a schema
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
    return native_body(config, body)


def _block(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": part.base64}}


def _read(document: Json) -> Reply | Fault | None:
    content, reason = document.get("content"), document.get("stop_reason")
    if document.get("error") or not (isinstance(content, list) or reason):
        return None
    if fault := finish_fault(reason):
        return fault
    usage = as_object(document.get("usage"))
    return reply(document, text_of(content), reason, _usage(usage), tier=usage.get("service_tier"))


def _usage(usage: Json) -> Json | None:
    """`input_tokens` leaves out what was read from the cache or written to it; `output_tokens` takes in thinking."""
    fresh, output = count(usage, "input_tokens"), count(usage, "output_tokens")
    if fresh is None or output is None:
        return None
    read, written = count(usage, "cache_read_input_tokens") or 0, count(usage, "cache_creation_input_tokens") or 0
    thinking = count(usage.get("output_tokens_details"), "thinking_tokens") or 0
    return chat_usage(fresh + read + written, output, reasoning=thinking, cached=read, cache_write=written)


decode_response = partial(decode, _read)
