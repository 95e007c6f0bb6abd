"""Reads an outside agent's model request in any wire format, and rewrites it to follow the model config.

The conversation and the tools stay the agent's own. Nothing here does I/O.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson

from clawfleet.engine.agent.tool_agent import DROPPED_IMAGE, dropped_at_once
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import AssistantTurn, Reply, Request, Tool, ToolCall, ToolResult, too_deep
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.providers.wire import Json, as_object, deep_merge, objects_in, parse_body

# The fields that the agent alone decides. Any other that the config would send replaces the agent's.
_AGENTS_OWN = ("messages", "input", "contents", "tools", "tool_choice", "parallel_tool_calls", "store", "include")
# Fields that could change the model, the price or the most that a reply can cost. They come from the config or nowhere.
_CONFIGS_OWN = (
    *("model", "models", "service_tier", "serviceTier", "speed", "inference_geo"),
    *("max_tokens", "max_completion_tokens", "max_output_tokens", "n_predict", "n", "best_of"),
)
_GEMINI_LIMITS = ("maxOutputTokens", "max_output_tokens", "candidateCount", "candidate_count")
_STORED_INPUT = ("previous_response_id", "conversation", "background", "cachedContent", "cached_content")
_HOSTED_TOOL = re.compile(
    r"web_(search|fetch)|file_search|code_?(interp|exec)|image_gen|google_?search|url_?context", re.I
)
_OPAQUE = ("encrypted_content", "signature", "thoughtSignature", "thought_signature", "data")  # these are not text
_TEXT_TYPES = {"image_url": "text", "input_image": "input_text", "image": "text"}  # by the type of an image part
_PLACEHOLDER_TOOL = Tool("tool", "", {})
_PLACEHOLDER_CALL = ToolCall(id="call", name="tool", arguments="{}")
# A turn after which Anthropic's encoder adds the setting that lets the messages before a thinking block change.
_STALE_THINKING = (
    AssistantTurn(Reply(text="", turn_json='[{"type": "thinking"}]'), prefix_changed=True),
    ToolResult(_PLACEHOLDER_CALL, ""),
)


@dataclass(frozen=True, kw_only=True)
class ImageLimit:
    observations: int  # the most to keep in a request
    images_each: int  # 2 with a depth map


@dataclass(frozen=True, kw_only=True)
class RewrittenRequest:
    body: bytes
    headers: dict[str, str | None]
    stream: bool
    text: str  # all that the model reads but images, for the bound on its cost and the journal's digest
    images: int
    has_tools: bool
    hides_usage: bool  # a stream's token counts were asked for by clawfleet alone


def rewrite_request(
    config: ModelConfig, data: bytes, headers: Mapping[str, str], stream_url: bool, limit: ImageLimit | None
) -> RewrittenRequest:
    """`headers` are the agent's, and `stream_url` says that its URL asks for a stream. May raise a `Fault`."""
    provider, fields = BACKENDS[config.backend].load_module(), _parse(data)
    _refuse_unbounded(fields)
    images = [*_image_parts(fields)]
    dropped = _drop_images(images, limit) if limit else 0
    blocks = (block for message in objects_in(fields.get("messages")) for block in objects_in(message.get("content")))
    stale = dropped and any(block.get("type") in ("thinking", "redacted_thinking") for block in blocks)
    sample: Request = (_PLACEHOLDER_TOOL, "text", *(_STALE_THINKING if stale else ()))
    body = _with_config(fields, orjson.loads(provider.encode_request(config, sample)))

    stream = stream_url or body.get("stream") is True
    options = as_object(body.get("stream_options"))
    hides_usage = stream and BACKENDS[config.backend].module == "openai" and not options.get("include_usage")
    if hides_usage:
        body["stream_options"] = options | {"include_usage": True}
    own = provider.request_headers(config, sample) if hasattr(provider, "request_headers") else {}
    if betas := ",".join(filter(None, (own.get("anthropic-beta"), headers.get("anthropic-beta")))):
        own["anthropic-beta"] = betas
    return RewrittenRequest(
        body=orjson.dumps(body),
        headers=own,
        stream=stream,
        text=orjson.dumps(_readable(fields)).decode(),
        images=len(images) - dropped,
        has_tools=bool(fields.get("tools")),
        hides_usage=hides_usage,
    )


def without_usage_event(stream: bytes) -> bytes:
    """Removes the event with no choices that holds a chat stream's usage. An agent that did not ask may trip on it."""
    events = re.findall(rb".*?(?:\r?\n\r?\n|\Z)", stream, re.DOTALL)
    last = ((event, parse_body(event.partition(b"data:")[2])) for event in events[-4:])
    return b"".join([*events[:-4], *(event for event, row in last if row.get("choices") or not row.get("usage"))])


def _parse(data: bytes) -> Json:
    try:
        fields = orjson.loads(data)
    except orjson.JSONDecodeError:
        fields = None
    if not isinstance(fields, dict) or too_deep(fields):
        raise Fault("request", "the agent's request is cut off, too large, or not a JSON object in UTF-8")
    return fields


def _refuse_unbounded(fields: Json) -> None:
    """What the provider keeps or does for a request is missing from its body, so no budget could bound its cost."""
    for name in filter(fields.get, _STORED_INPUT):
        raise Fault("request", f"the proxy refuses {name}; send the whole conversation in each request")
    kinds = [kind for tool in objects_in(fields.get("tools")) for kind in (str(tool.get("type")), *tool)]
    for kind in filter(_HOSTED_TOOL.match, [*kinds, *fields]):
        raise Fault("request", f"the proxy refuses the provider's own tool {kind:.80}, whose cost it cannot bound")


def _with_config(fields: Json, sample: Json) -> Json:
    """`sample` is the body that clawfleet itself would send under this config."""
    ours = {name: value for name, value in sample.items() if name not in (*_AGENTS_OWN, "stream", "stream_options")}
    theirs = {name: value for name, value in fields.items() if name not in _CONFIGS_OWN}
    if "generationConfig" in ours:
        generation = as_object(theirs.pop("generation_config", None)) | as_object(theirs.get("generationConfig"))
        thinking = ("thinkingConfig", "thinking_config") if "thinkingConfig" in ours["generationConfig"] else ()
        theirs["generationConfig"] = {k: v for k, v in generation.items() if k not in (*_GEMINI_LIMITS, *thinking)}
    if "thinking" in ours:  # merging two kinds of thinking would give neither
        theirs.pop("thinking", None)
    return deep_merge(theirs, ours)


def _is_image(part: Json) -> bool:
    kind = part.get("type")
    if isinstance(kind, str) and kind in _TEXT_TYPES:
        return "image_url" in part or "source" in part or "file_id" in part
    return any(isinstance(part.get(name), dict) for name in ("inlineData", "inline_data", "fileData", "file_data"))


class _ImagePart(NamedTuple):
    part: Json
    holder: list[Any]
    in_function_response: bool  # Gemini allows no text there


def _image_parts(value: Any, in_function_response: bool = False) -> Iterator[_ImagePart]:
    for name, child in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(value, list) and isinstance(child, dict) and _is_image(child):
            yield _ImagePart(child, value, in_function_response)
        elif isinstance(child, dict | list):
            yield from _image_parts(child, in_function_response or name == "functionResponse")


def _drop_images(images: list[_ImagePart], limit: ImageLimit) -> int:
    """Drops the images that the tools agent would, which keeps the provider's prefix cache warm. Returns how many."""
    kept, size = limit.observations, limit.images_each
    block = dropped_at_once(kept)
    count = size * block * math.ceil(max(0, len(images) // size - kept) / block)
    first = size if kept > 1 else 0
    for part, holder, in_function_response in images[first : first + count]:
        at = next(at for at, each in enumerate(holder) if each is part)
        note = {"text": DROPPED_IMAGE} | ({"type": _TEXT_TYPES[part["type"]]} if "type" in part else {})
        holder[at : at + 1] = [] if in_function_response else [note]
    return count


def _readable(value: Any) -> Any:
    if isinstance(value, list):
        return [_readable(each) for each in value]
    if isinstance(value, dict):
        texts = {name: each for name, each in value.items() if not (name in _OPAQUE and isinstance(each, str))}
        return None if _is_image(value) else {name: _readable(each) for name, each in texts.items()}
    return value
