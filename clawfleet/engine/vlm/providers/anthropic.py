"""Anthropic, directly or on Vertex AI: the Messages format, and the Message Batches API."""

from datetime import datetime
from functools import partial
from typing import IO, Any

import orjson
from pydantic import AwareDatetime, TypeAdapter, ValidationError
from yarl import URL

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.engine.vlm.providers.batch import (
    CANCELLED,
    EXPIRED,
    MISSING_RESULT,
    BatchApi,
    BatchSearchPending,
    BatchStatus,
)
from clawfleet.engine.vlm.providers.streams import StreamAssembler, append_text
from clawfleet.engine.vlm.providers.wire import (
    Json,
    ToolRound,
    as_object,
    decode,
    encode_body,
    finish_fault,
    first_object,
    json_schema,
    make_reply,
    objects_in,
    paragraphs,
    parse_body,
    parts_to_send,
    response_format,
    tool_call,
    tool_rounds,
    tools_of,
    visible_text,
    with_tool_calls,
)
from clawfleet.engine.vlm.usage import chat_usage, read_count

_API_VERSION = "2026-10-21"
_SAMPLING_API_VERSION = "2023-06-01"  # the last version that accepts sampling settings; later ones reject any value
_VERTEX_SAMPLING_API_VERSION = "vertex-2023-10-16"
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_SAMPLING = {"temperature", "top_p", "top_k"}

_PATH = "messages/batches"
_TIME = TypeAdapter(AwareDatetime)
_EARLIEST = "2000-01-01T00:00:00Z"
_ENDED = ("succeeded", "errored", "canceled", "expired")
_UNSERVED = {"expired": EXPIRED, "canceled": CANCELLED}
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
}


def api_version(config: ModelConfig, sampling_version: str) -> str:
    """The config's API version, or else the newest one that accepts its requests."""
    sets_sampling = config.send_temperature or _SAMPLING & (config.extra_body or {}).keys()
    return config.api_version or (sampling_version if sets_sampling else _API_VERSION)


def extra_headers(config: ModelConfig) -> dict[str, str]:
    return {"anthropic-version": api_version(config, _SAMPLING_API_VERSION)} if config.backend == "anthropic" else {}


def betas(config: ModelConfig, request: Request) -> list[str]:
    """Those that the config's headers ask for, and the one that this request may need."""
    given = next((value for name, value in (config.headers or {}).items() if name.lower() == "anthropic-beta"), "")
    names = [*(given or "").split(","), _BINDING_BETA if _has_stale_thinking(request) else ""]
    return list(dict.fromkeys(filter(None, map(str.strip, names))))


def request_headers(config: ModelConfig, request: Request) -> dict[str, str]:
    return {"anthropic-beta": ",".join(names)} if (names := betas(config, request)) else {}


def _has_stale_thinking(request: Request) -> bool:
    """A thinking block may be bound to the messages before it. If those have changed, it is rejected by default."""
    blocks = (block for each in tool_rounds(request) if each.turn.prefix_changed for block in each.sent_back())
    return any(block.get("type") in ("thinking", "redacted_thinking") for block in blocks)


def encode_request(config: ModelConfig, request: Request) -> bytes:
    body = request_body(config, request) | ({"stream": True} if config.streaming else {})
    if config.backend == "anthropic_vertex":  # the model is in the URL
        return encode_body(config, body | {"anthropic_version": api_version(config, _VERTEX_SAMPLING_API_VERSION)})
    return encode_body(config, {"model": config.model} | body)


def request_body(config: ModelConfig, request: Request) -> Json:
    """The fields that are the same at Anthropic, on Vertex AI and on Bedrock."""
    parts, marked = parts_to_send(config, request)
    content = [_block(part) for part in parts]
    if marked:
        content[0]["cache_control"] = {"type": "ephemeral"}
    messages: list[Json] = [{"role": "user", "content": content}]
    messages += [message for each in tool_rounds(request) for message in _messages(each)]
    body: Json = {"max_tokens": config.max_tokens, "messages": messages}
    if tools := tools_of(request):
        body["tools"] = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in tools]
        body["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
        messages[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}  # nothing is cached without a mark
    if config.send_temperature:
        body["temperature"] = config.temperature
    if (budget := config.reasoning_budget_tokens) is not None:
        manual = {"type": "enabled", "budget_tokens": budget}
        body["thinking"] = manual if budget > 0 else {"type": "adaptive" if budget else "disabled"}
    if _has_stale_thinking(request):
        body.setdefault("thinking", {"type": "adaptive"})["block_binding"] = {"prefix_mismatch_behavior": "drop_block"}
    if config.reasoning_effort:
        body["output_config"] = {"effort": config.reasoning_effort}
    if schema := json_schema(response_format(config, request)):  # there is no JSON mode without a schema
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
    return body


def _block(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": part.base64}}


def _messages(tool_round: ToolRound) -> list[Json]:
    # The API may return a text block that is blank, but accepts none.
    blocks = [block for block in tool_round.sent_back() if block.get("type") != "text" or visible_text([block]).strip()]
    results = [
        {
            "type": "tool_result",
            "tool_use_id": result.call["id"],
            "content": [_block(result.text), *map(_block, images)],
            "is_error": result.is_error,
        }
        for result, images in tool_round.results
    ]
    return [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]


def _read(document: Json) -> Reply | Fault | None:
    content, reason = document.get("content"), document.get("stop_reason")
    if document.get("error") or not (isinstance(content, list) or reason):
        return None
    if fault := finish_fault(reason):
        return fault
    usage = as_object(document.get("usage"))
    reasoning, tier = paragraphs(block.get("thinking") for block in objects_in(content)), usage.get("service_tier")
    reply = make_reply(document, visible_text(content), reason, _usage(usage), tier=tier, reasoning=reasoning)
    uses = [block for block in objects_in(content) if block.get("type") == "tool_use"]
    calls = [tool_call(use.get("id"), use.get("name"), use.get("input")) for use in uses]
    return with_tool_calls(reply, calls, objects_in(content))


def _usage(usage: Json) -> Json | None:
    """Converts to OpenAI's names. `input_tokens` excludes cache reads and writes; `output_tokens` includes thinking."""
    fresh, output = read_count(usage, "input_tokens"), read_count(usage, "output_tokens")
    if fresh is None or output is None:
        return None
    read = read_count(usage, "cache_read_input_tokens") or 0
    written = read_count(usage, "cache_creation_input_tokens") or 0
    thinking = read_count(usage.get("output_tokens_details"), "thinking_tokens") or 0
    return chat_usage(fresh + read + written, output, reasoning=thinking, cached=read, cache_write=written)


decode_response = partial(decode, _read)


class MessagesStream(StreamAssembler):
    """The reply is complete at `message_stop`, if a stop reason came before it."""

    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        self._message: Json = {}
        self._blocks: dict[int | None, Json] = {}  # by index
        self._inputs: Json = {}  # the JSON text of each tool call, by its index as a string

    def add(self, event: Json) -> None:
        index, delta = read_count(event, "index"), as_object(event.get("delta"))
        if event.get("error"):
            error = as_object(event["error"]) or {"message": event["error"]}
            self._error = {"code": _STATUSES.get(str(error.get("type")))} | error
        match event.get("type"):
            case "message_start":
                self._message = as_object(event.get("message"))
            case "content_block_start":
                self._blocks[index] = as_object(event.get("content_block"))
            case "content_block_delta":
                block = self._blocks.setdefault(index, {})
                for name in "text", "thinking", "signature":
                    self.started |= append_text(block, name, delta.get(name))
                self.started |= append_text(self._inputs, str(index), delta.get("partial_json"))
            case "message_delta":  # its counts are totals, and it leaves out those that have not changed
                counts = {name: count for name, count in as_object(event.get("usage")).items() if count is not None}
                self._message |= delta | {"usage": as_object(self._message.get("usage")) | counts}
            case "message_stop":
                self.complete, self.ended = bool(self._message.get("stop_reason")), True

    def document(self) -> Json:
        for index, block in self._blocks.items():
            if text := self._inputs.get(str(index)):  # a call that max_tokens cut short has no arguments
                block["input"] = parse_body(str(text).encode(errors="replace"))
        return self._message | {"content": list(self._blocks.values())}


class AnthropicBatches(BatchApi):
    """The requests are sent in the call that creates the batch, so there is no upload."""

    max_requests = 100_000
    max_bytes = 256_000_000
    frame = (b'{"requests":[', b",", b"]}")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._first_labels: dict[str, str] = {}  # by id, for the batches that `find` has opened

    def entry(self, label: str, body: bytes) -> bytes:
        return orjson.dumps({"custom_id": label, "params": orjson.Fragment(body)})

    async def prepare(self, name: str, content: IO[bytes], size: int) -> str:
        """The token holds the id and time of the newest existing batch, so `find` can stop there without our clock."""
        newest = first_object((await self._json("GET", url := self._url(_PATH, limit="1"))).get("data"))
        return self._valid_id(f"{newest.get('id')}/{self._time(newest.get('created_at', _EARLIEST)).isoformat()}", url)

    async def create(self, name: str, token: str, content: IO[bytes], size: int) -> str:
        response = await self._send("POST", url := self._url(_PATH), content, size)
        return self._valid_id(parse_body(response.body).get("id"), url)

    async def find(self, name: str, token: str, requests: int) -> str | None:
        """Anthropic's batches have no names, so only the labels in their results distinguish two of one size."""
        pending, (newest, _, since) = False, token.partition("/")
        async for batch in self._listed(_PATH, "after_id"):
            if batch.get("id") == newest or self._time(batch.get("created_at")) < self._time(since):  # newest first
                break
            if _total(batch, "processing", *_ENDED) != requests:
                continue
            if batch.get("processing_status") != "ended":
                pending = True
            elif (await self._first_label(found := self._valid_id(batch.get("id"), self._url(_PATH)))).startswith(name):
                return found
        if pending:
            raise BatchSearchPending
        return None

    async def status(self, batch: str) -> BatchStatus:
        found = await self._json("GET", url := self._url(f"{_PATH}/{batch}"))
        ended = self._valid_id(found.get("processing_status"), url) == "ended"
        missing = MISSING_RESULT if ended else None
        return BatchStatus(done=_total(found, *_ENDED), results=(self._results(batch),), missing_outcome=missing)

    async def discard(self, token: str) -> None:
        """Nothing was uploaded."""

    def outcome(self, row: Json) -> tuple[Any, Reply | Fault]:
        label, result = row.get("custom_id"), as_object(row.get("result"))
        if result.get("type") == "errored":
            kind = as_object(as_object(result.get("error")).get("error")).get("type")
            return label, self._decode_row(_STATUSES.get(str(kind), 500), result.get("error"))
        return label, _UNSERVED.get(str(result.get("type"))) or self._decode_row(200, result.get("message"))

    async def _first_label(self, batch: str) -> str:
        if batch not in self._first_labels:
            if not (label := first_object(await self.rows(url := self._results(batch))).get("custom_id")):
                raise self._unrecognised(url)
            self._first_labels[batch] = str(label)
        return self._first_labels[batch]

    def _results(self, batch: str) -> URL:
        """Built here because following the batch's `results_url` would send a gateway's key past the gateway."""
        return self._url(f"{_PATH}/{batch}/results")

    def _time(self, value: Any) -> datetime:
        try:
            return _TIME.validate_python(value)
        except ValidationError:
            raise self._unrecognised(self._url(_PATH)) from None


def _total(batch: Json, *states: str) -> int:
    return sum(read_count(batch.get("request_counts"), state) or 0 for state in states)
