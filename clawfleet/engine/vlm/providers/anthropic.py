"""Anthropic's Messages wire format.

Anthropic's Message Batches: the requests go in the call that creates the batch.
"""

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
from clawfleet.engine.vlm.providers.wire import (
    Json,
    as_object,
    decode,
    finish_fault,
    first_object,
    json_schema,
    make_reply,
    native_body,
    parse_body,
    parts_to_send,
    visible_text,
)
from clawfleet.engine.vlm.usage import chat_usage, read_count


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
    return make_reply(document, visible_text(content), reason, _usage(usage), tier=usage.get("service_tier"))


def _usage(usage: Json) -> Json | None:
    """`input_tokens` leaves out what was read from the cache or written to it; `output_tokens` takes in thinking."""
    fresh, output = read_count(usage, "input_tokens"), read_count(usage, "output_tokens")
    if fresh is None or output is None:
        return None
    read, written = (
        read_count(usage, "cache_read_input_tokens") or 0,
        read_count(usage, "cache_creation_input_tokens") or 0,
    )
    thinking = read_count(usage.get("output_tokens_details"), "thinking_tokens") or 0
    return chat_usage(fresh + read + written, output, reasoning=thinking, cached=read, cache_write=written)


decode_response = partial(decode, _read)

_PATH = "messages/batches"
_TIME = TypeAdapter(AwareDatetime)
_EVER = "2000-01-01T00:00:00Z"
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


class AnthropicBatches(BatchApi):
    max_requests = 100_000
    max_bytes = 256_000_000
    frame = (b'{"requests":[', b",", b"]}")

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self._first_labels: dict[str, str] = {}  # of the batches that a search has opened

    def entry(self, label: str, body: bytes) -> bytes:
        return orjson.dumps({"custom_id": label, "params": orjson.Fragment(body)})

    async def prepare(self, name: str, content: IO[bytes], size: int) -> str:
        """The token is the newest batch so far and its time: a search ends there, and needs no clock of ours."""
        newest = first_object((await self._json("GET", url := self._url(_PATH, limit="1"))).get("data"))
        return self._name(f"{newest.get('id')}/{self._time(newest.get('created_at', _EVER)).isoformat()}", url)

    async def create(self, name: str, token: str, content: IO[bytes], size: int) -> str:
        response = await self._send("POST", url := self._url(_PATH), content, size)
        return self._name(parse_body(response.body).get("id"), url)

    async def find(self, name: str, token: str, requests: int) -> str | None:
        """A batch has no name here. Only the labels in its results tell it from another of its size."""
        undecided, (newest, _, since) = False, token.partition("/")
        async for batch in self._listed(_PATH, "after_id"):
            if batch.get("id") == newest or self._time(batch.get("created_at")) < self._time(since):  # newest first
                break
            if _total(batch, "processing", *_ENDED) != requests:
                continue
            if batch.get("processing_status") != "ended":
                undecided = True
            elif (await self._first_label(found := self._name(batch.get("id"), self._url(_PATH)))).startswith(name):
                return found
        if undecided:
            raise BatchSearchPending
        return None

    async def look(self, batch: str) -> BatchStatus:
        found = await self._json("GET", url := self._url(f"{_PATH}/{batch}"))
        ended = self._name(found.get("processing_status"), url) == "ended"
        return BatchStatus(
            done=_total(found, *_ENDED), results=(self._results(batch),), rest=MISSING_RESULT if ended else None
        )

    async def discard(self, token: str) -> None:
        """Nothing was uploaded."""

    def outcome(self, row: Json) -> tuple[Any, Reply | Fault]:
        label, result = row.get("custom_id"), as_object(row.get("result"))
        if result.get("type") == "errored":
            kind = as_object(as_object(result.get("error")).get("error")).get("type")
            return label, self._read(_STATUSES.get(str(kind), 500), result.get("error"))
        return label, _UNSERVED.get(str(result.get("type"))) or self._read(200, result.get("message"))

    async def _first_label(self, batch: str) -> str:
        if batch not in self._first_labels:
            if not (label := first_object(await self.rows(url := self._results(batch))).get("custom_id")):
                raise self._foreign(url)
            self._first_labels[batch] = str(label)
        return self._first_labels[batch]

    def _results(self, batch: str) -> URL:
        """Not its `results_url`, which would take a gateway's key past the gateway."""
        return self._url(f"{_PATH}/{batch}/results")

    def _time(self, value: Any) -> datetime:
        try:
            return _TIME.validate_python(value)
        except ValidationError:
            raise self._foreign(self._url(_PATH)) from None


def _total(batch: Json, *states: str) -> int:
    return sum(read_count(batch.get("request_counts"), state) or 0 for state in states)
