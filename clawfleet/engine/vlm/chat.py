"""The chat-completions wire format, of OpenAI, Azure and the servers that follow them."""

from functools import partial, reduce

import orjson

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.engine.vlm.wire import (
    Json,
    as_object,
    as_text,
    decode,
    finish_fault,
    first_object,
    merged,
    parts_to_send,
    reply,
    text_of,
)


def encode_request(config: ModelConfig, request: Request) -> bytes:
    parts, marked = parts_to_send(config, request)
    content = [chat_part(part) for part in parts]
    body: Json = {
        "model": config.model,
        "messages": [{"role": "user", "content": content}],
        config.max_tokens_parameter: config.max_tokens,
    }
    if config.send_temperature:
        body["temperature"] = config.temperature
    if config.response_format:
        body["response_format"] = config.response_format
    if config.reasoning_effort:
        body["reasoning_effort"] = config.reasoning_effort
    if config.service_tier:
        body["service_tier"] = config.service_tier
    if config.cache_breakpoint:  # the implicit breakpoint would pay to write a prompt that never comes again
        body["prompt_cache_options"] = {"mode": "explicit"}
    if marked:
        content[0]["prompt_cache_breakpoint"] = {"mode": "explicit"}
    body |= config.extra_body or {}  # key by key, as in OpenAI's SDK
    if config.reasoning_budget_tokens is not None:
        *groups, name = config.reasoning_budget_parameter.split(".")
        budget: Json = {name: config.reasoning_budget_tokens}
        body = merged(body, reduce(lambda inner, group: {group: inner}, reversed(groups), budget))
    return orjson.dumps(body)


def chat_part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{part.base64}"}}


def _read(document: Json) -> Reply | Fault | None:
    choice = first_object(document.get("choices"))
    message, reason = choice.get("message"), as_text(choice.get("finish_reason"))
    usage = as_object(document.get("usage"))
    fault = finish_fault(choice.get("finish_reason"), choice)
    if choice.get("error") or (fault and document.get("error")):  # the error's code tells more
        return None
    if fault:
        return fault
    if isinstance(message, dict) or reason:
        content, refused = as_object(message).get("content"), bool(as_object(message).get("refusal"))
        text = text_of(content) or content  # Mistral answers in typed parts, its thinking among them
        return reply(document, text, reason, usage, refused=refused, tier=document.get("service_tier"))
    blocked = as_text(as_object(document.get("promptFeedback")).get("blockReason"))  # Gemini's, through a gateway
    return reply(document, "", blocked, usage, refused=True) if blocked else None


decode_response = partial(decode, _read)
