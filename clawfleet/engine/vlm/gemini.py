"""Gemini's generateContent wire format."""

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
    first_object,
    json_schema,
    native_body,
    parts_to_send,
    reply,
    text_of,
)


def encode_request(config: ModelConfig, request: Request) -> bytes:
    parts, _ = parts_to_send(config, request)  # caching is implicit: there is no mark
    generation: Json = {"maxOutputTokens": config.max_tokens}
    if config.send_temperature:
        generation["temperature"] = config.temperature
    if config.response_format and config.response_format.get("type") != "text":
        generation["responseMimeType"] = "application/json"
    if schema := json_schema(config):
        generation["responseJsonSchema"] = schema
    if config.reasoning_budget_tokens is not None:
        generation["thinkingConfig"] = {"thinkingBudget": config.reasoning_budget_tokens}
    elif config.reasoning_effort:
        generation["thinkingConfig"] = {"thinkingLevel": config.reasoning_effort.upper()}
    body: Json = {"contents": [{"role": "user", "parts": [*map(_part, parts)]}], "generationConfig": generation}
    if config.service_tier:
        body["serviceTier"] = config.service_tier
    return native_body(config, body)


def _part(part: str | Image) -> Json:
    return {"text": part} if isinstance(part, str) else {"inlineData": {"mimeType": "image/png", "data": part.base64}}


def _read(document: Json) -> Reply | Fault | None:
    candidate, usage = first_object(document.get("candidates")), as_object(document.get("usageMetadata"))
    blocked = as_object(document.get("promptFeedback")).get("blockReason")
    reason, content = blocked or candidate.get("finishReason"), candidate.get("content")
    if document.get("error") or not (reason or content):
        return None
    if not blocked and (fault := finish_fault(reason)):  # a blocked prompt is a refusal, whatever the reason
        return fault
    text = text_of(as_object(content).get("parts"))
    return reply(document, text, reason, _usage(usage), refused=bool(blocked), tier=usage.get("serviceTier"))


def _usage(usage: Json) -> Json | None:
    """Thoughts are outside the candidates' count, and a count of 0 is left out."""
    if (given := count(usage, "promptTokenCount")) is None:
        return None
    names = ("candidatesTokenCount", "thoughtsTokenCount", "cachedContentTokenCount")
    visible, thoughts, cached = (count(usage, name) or 0 for name in names)
    return chat_usage(given, visible + thoughts, reasoning=thoughts, cached=cached)


decode_response = partial(decode, _read)
