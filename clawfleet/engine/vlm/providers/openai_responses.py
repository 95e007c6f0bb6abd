"""OpenAI's Responses API, which its newest models need for tools. Nothing is stored at the provider."""

from functools import partial
from typing import Any

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.engine.vlm.providers.openai import shared_options
from clawfleet.engine.vlm.providers.streams import StreamAssembler
from clawfleet.engine.vlm.providers.wire import (
    Json,
    ToolRound,
    as_object,
    as_text,
    decode,
    encode_body,
    finish_fault,
    make_reply,
    objects_in,
    paragraphs,
    parts_to_send,
    response_format,
    tool_call,
    tool_rounds,
    tools_of,
    valid_tool_name,
    with_tool_calls,
)
from clawfleet.engine.vlm.usage import chat_usage, read_count


def encode_request(config: ModelConfig, request: Request) -> bytes:
    parts, marked = parts_to_send(config, request)
    content = [_content(part) for part in parts]
    later = [item for each in tool_rounds(request) for item in _items(each)]
    body: Json = {
        "model": config.model,
        "input": [{"role": "user", "content": content}, *later],
        "max_output_tokens": config.max_tokens,
        "store": False,
        **shared_options(config, request),
    }
    if tools := tools_of(request):
        # Strict decoding is this API's default, but no other's, and would change how often calls are rejected.
        body["tools"] = [{"type": "function", **vars(tool), "strict": False} for tool in tools]
    if wanted := response_format(config, request):
        body["text"] = {"format": {"type": wanted.get("type"), **as_object(wanted.get("json_schema"))}}
    if config.reasoning_effort:
        body["reasoning"] = {"effort": config.reasoning_effort}
    if marked:
        content[0]["prompt_cache_breakpoint"] = {"mode": "explicit"}
    return encode_body(config, body)


def _content(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    return {"type": "input_image", "image_url": f"data:image/png;base64,{part.base64}", "detail": "auto"}


def _items(tool_round: ToolRound) -> list[Json]:
    outputs = [
        {
            "type": "function_call_output",
            "call_id": result.call["id"],
            "output": [_content(result.text), *map(_content, images)],
        }
        for result, images in tool_round.results
    ]
    return [*tool_round.sent_back(), *outputs]


def _read(document: Json) -> Reply | Fault | None:
    if document.get("error") or not isinstance(document.get("output"), list):
        return None
    reason = as_object(document.get("incomplete_details")).get("reason") or document.get("status")
    if fault := finish_fault(reason):
        return fault
    items = objects_in(document["output"])
    contents = [part for item in items if item.get("type") == "message" for part in objects_in(item.get("content"))]
    text = "".join(as_text(part.get("text")) or "" for part in contents if part.get("type") == "output_text")
    refused = any(part.get("type") == "refusal" for part in contents)
    usage = _usage(as_object(document.get("usage")))
    thoughts = [item.get("content") or item.get("summary") for item in items if item.get("type") == "reasoning"]
    reasoning = paragraphs(part.get("text") for parts in thoughts for part in objects_in(parts))
    tier = document.get("service_tier")
    reply = make_reply(document, text, reason, usage, refused=refused, tier=tier, reasoning=reasoning)
    functions = [item for item in items if item.get("type") == "function_call"]
    calls = [tool_call(each.get("call_id"), each.get("name"), each.get("arguments")) for each in functions]
    for function, call in zip(functions, calls, strict=True):
        function["name"] = valid_tool_name(call["name"])
    return with_tool_calls(reply, calls, items)


def _usage(usage: Json) -> Json | None:
    """Converts to the names of chat completions. Here `output_tokens` includes reasoning."""
    given, output = read_count(usage, "input_tokens"), read_count(usage, "output_tokens")
    if given is None or output is None:
        return None
    details = usage.get("input_tokens_details")
    cached, written = (read_count(details, name) or 0 for name in ("cached_tokens", "cache_write_tokens"))
    reasoning = read_count(usage.get("output_tokens_details"), "reasoning_tokens") or 0
    return chat_usage(given, output, reasoning=reasoning, cached=cached, cache_write=written)


decode_response = partial(decode, _read)


class ResponsesStream(StreamAssembler):
    """The last event holds the whole response, though some gateways leave its output to the events before it."""

    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        self._response: Json = {}
        self._items: list[Any] = []

    def add(self, event: Json) -> None:
        kind = str(event.get("type"))
        self.started |= kind.endswith(".delta") and bool(event.get("delta"))
        if kind == "error" or event.get("error"):
            self._error = event.get("error") or event
        elif kind == "response.output_item.done":
            self._items.append(event.get("item"))
        elif kind in ("response.completed", "response.incomplete", "response.failed"):
            self._response = as_object(event.get("response"))
            self.complete, self.ended = bool(self._response), True

    def document(self) -> Json:
        return self._response | {"output": self._response.get("output") or self._items}
