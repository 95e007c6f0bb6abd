"""OpenAI, Azure and compatible servers: the chat-completions format, and the Batch API."""

import asyncio
import time
from functools import partial, reduce
from typing import IO, Any, ClassVar

import aiohttp
import orjson

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault, queue_is_full
from clawfleet.engine.vlm.messages import Image, Reply, Request, is_conversation, parse_arguments
from clawfleet.engine.vlm.providers.batch import CANCELLED, EXPIRED, MISSING_RESULT, BatchApi, BatchStatus
from clawfleet.engine.vlm.providers.streams import StreamAssembler, append_text
from clawfleet.engine.vlm.providers.wire import (
    Json,
    ToolRound,
    as_object,
    as_text,
    chat_reasoning,
    decode,
    deep_merge,
    finish_fault,
    first_object,
    make_reply,
    objects_in,
    parse_body,
    parts_to_send,
    response_format,
    tool_call,
    tool_rounds,
    tools_of,
    valid_tool_name,
    visible_text,
    with_tool_calls,
)
from clawfleet.engine.vlm.usage import read_count

_ENDINGS = {"completed": MISSING_RESULT, "expired": EXPIRED, "cancelled": CANCELLED, "canceled": CANCELLED}
_UNSERVED_CODES = {"batch_expired": EXPIRED, "batch_cancelled": CANCELLED}
_REASONING_FIELDS = ("reasoning_content", "reasoning", "reasoning_details")  # DeepSeek; vLLM; OpenRouter
_FILE_POLL_S = (0.1, 5.0)  # the first wait, and the longest


def encode_request(config: ModelConfig, request: Request) -> bytes:
    parts, marked = parts_to_send(config, request)
    content = [chat_part(part) for part in parts]
    later = [message for each in tool_rounds(request) for message in _messages(each)]
    body: Json = {
        "model": config.model,
        "messages": [{"role": "user", "content": content}, *later],
        config.max_tokens_parameter: config.max_tokens,
        **shared_options(config, request),
    }
    if tools := tools_of(request):
        body["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if wanted := response_format(config, request):
        body["response_format"] = wanted
    if config.reasoning_effort:
        body["reasoning_effort"] = config.reasoning_effort
    if marked:
        content[0]["prompt_cache_breakpoint"] = {"mode": "explicit"}
    if config.streaming:
        body["stream_options"] = {"include_usage": True}  # a stream has no token counts otherwise
    body |= config.extra_body or {}  # a shallow merge, as in OpenAI's SDK
    if config.reasoning_budget_tokens is not None:
        *groups, name = config.reasoning_budget_parameter.split(".")
        budget: Json = {name: config.reasoning_budget_tokens}
        body = deep_merge(body, reduce(lambda inner, group: {group: inner}, reversed(groups), budget))
    return orjson.dumps(body)


def shared_options(config: ModelConfig, request: Request) -> Json:
    """The request fields that are the same in chat completions and in the Responses API."""
    options: Json = {"stream": True} if config.streaming else {}
    if config.send_temperature:
        options["temperature"] = config.temperature
    if config.service_tier:
        options["service_tier"] = config.service_tier
    if is_conversation(request):
        options["parallel_tool_calls"] = False
    elif config.cache_breakpoint:  # the default breakpoint would pay to cache a prompt that never recurs
        options["prompt_cache_options"] = {"mode": "explicit"}
    return options


def chat_part(part: str | Image) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{part.base64}"}}


def _messages(tool_round: ToolRound) -> list[Json]:
    """A tool's result cannot hold an image here, so images follow all the results, in a user message."""
    results = [
        {"role": "tool", "tool_call_id": result.call["id"], "content": result.text} for result, _ in tool_round.results
    ]
    images = [chat_part(image) for image in tool_round.images]
    return [*tool_round.sent_back(), *results, *([{"role": "user", "content": images}] if images else [])]


def _with_calls(reply: Reply, message: Json) -> Reply:
    calls, sent_back = [], []
    for index, given in enumerate(objects_in(message.get("tool_calls"))):
        function = as_object(given.get("function"))
        call = tool_call(given.get("id") or f"call_{index}", function.get("name"), function.get("arguments"))
        calls.append(call)
        # vLLM parses the arguments of earlier turns, and would reject every later request if they were invalid.
        arguments = call["arguments"] if parse_arguments(call) is not None else "{}"
        function = {"name": valid_tool_name(call["name"]), "arguments": arguments}
        signature = {key: given[key] for key in ("extra_content",) if key in given}  # Gemini's
        sent_back.append({"id": call["id"], "type": "function", "function": function, **signature})
    reasoning = {key: message[key] for key in _REASONING_FIELDS if message.get(key)}
    turn = {"role": "assistant", "content": message.get("content") or None, "tool_calls": sent_back, **reasoning}
    return with_tool_calls(reply, calls, [turn])


def _read(document: Json) -> Reply | Fault | None:
    choice = first_object(document.get("choices"))
    message, reason = choice.get("message"), as_text(choice.get("finish_reason"))
    usage = as_object(document.get("usage"))
    fault = finish_fault(choice.get("finish_reason"), choice)
    if choice.get("error") or (fault and document.get("error")):  # let `decode` classify it by the error's code
        return None
    if fault:
        return fault
    if isinstance(message, dict) or reason:
        content, refused = as_object(message).get("content"), bool(as_object(message).get("refusal"))
        text = visible_text(content) or content  # Mistral answers in typed parts, its thinking among them
        reply = make_reply(document, text, reason, usage, refused=refused, tier=document.get("service_tier"))
        return _with_calls(reply, as_object(message))
    blocked = as_text(as_object(document.get("promptFeedback")).get("blockReason"))  # Gemini, through a gateway
    return make_reply(document, "", blocked, usage, refused=True) if blocked else None


decode_response = partial(decode, _read)


class ChatStream(StreamAssembler):
    """The reply is complete once it has a finish reason, and after that either its token counts or `[DONE]`.

    `[DONE]` alone is not enough, since a gateway may add it to a stream that was cut on its way there.
    """

    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        self._fields: Json = {}
        self._choice: Json = {}
        self._message: Json = {"role": "assistant", "content": None}
        self._calls: list[Json] = []
        self._calls_by_index: dict[int | None, Json] = {}

    def add(self, event: Json) -> None:
        # Azure's first event has an empty model's name, and most events have null for what comes in the last.
        self._fields |= {name: value for name, value in event.items() if value and name != "choices"}
        self._error = self._error or event.get("error") or (event.get("object") == "error" and event)
        for choice in objects_in(event.get("choices")):
            if not choice.get("index"):  # only the first choice is read, as in a whole response
                self._choice |= {name: value for name, value in choice.items() if value and name != "delta"}
                self._error = self._error or choice.get("error")
                self._add_delta(as_object(choice.get("delta")))
        self.complete |= bool(self._choice.get("finish_reason") and event.get("usage"))

    def on_done(self) -> None:
        blocked = as_object(self._fields.get("promptFeedback")).get("blockReason")  # Gemini, through a gateway
        self.complete |= bool(self._choice.get("finish_reason") or blocked)

    def document(self) -> Json:
        message = self._message | ({"tool_calls": self._calls} if self._calls else {})
        return self._fields | {"choices": [self._choice | {"message": message}] if self._choice else []}

    def _add_delta(self, delta: Json) -> None:
        if isinstance(parts := delta.get("content"), list):  # Mistral's typed parts
            delta = delta | {"content": visible_text(parts), "reasoning_content": chat_reasoning(delta)}
        for name in "content", "refusal", "reasoning_content", "reasoning":
            self.started |= append_text(self._message, name, delta.get(name))
        for detail in objects_in(delta.get("reasoning_details")):
            self._add_detail(detail)
        for piece in objects_in(delta.get("tool_calls")):
            self._add_call(piece)

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter sends a block of reasoning in pieces, and wants it back whole, with its signature."""
        details = self._message.setdefault("reasoning_details", [])
        same = details and all(details[-1].get(name) == detail.get(name) for name in ("type", "index"))
        if not same or "data" in detail or details[-1].get("signature"):
            details.append({})
        for name, value in detail.items():
            if name in ("text", "summary"):
                self.started |= append_text(details[-1], name, value)
            elif value is not None:
                details[-1][name] = value

    def _add_call(self, piece: Json) -> None:
        """Gemini gives every call the same index, or none, so a new id with a name also starts a new call."""
        call, function = self._calls_by_index.get(index := read_count(piece, "index")), as_object(piece.get("function"))
        if call is None or (function.get("name") and piece.get("id") and call.get("id") not in (None, piece["id"])):
            self._calls.append(call := {"function": {"arguments": ""}})
            self._calls_by_index[index] = call
        for name, value in piece.items():
            if value and name not in ("index", "function"):
                call.setdefault(name, value)
        if name := function.get("name", ""):
            call["function"]["name"] = name
        if isinstance(arguments := function.get("arguments"), dict):
            call["function"]["arguments"] = arguments
        append_text(call["function"], "arguments", arguments)
        self.started = True


class OpenAiBatches(BatchApi):
    """Uploads the requests as a file, creates a batch from it, and downloads a file each of results and errors."""

    max_requests = 50_000
    max_bytes = 200_000_000
    route: ClassVar = "/v1/chat/completions"

    def entry(self, label: str, body: bytes) -> bytes:
        return orjson.dumps({"custom_id": label, "method": "POST", "url": self.route, "body": orjson.Fragment(body)})

    async def prepare(self, name: str, content: IO[bytes], size: int) -> str:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", content, filename=f"clawfleet-{name}.jsonl", content_type="application/octet-stream")
        body, url = form(), self._url("files")
        file = parse_body((await self._send("POST", url, body, size, {"Content-Type": body.content_type})).body)
        token, deadline = self._valid_id(file.get("id"), url), time.monotonic() + self._config.timeout_s
        wait_s, longest_s = _FILE_POLL_S
        while file.get("status") in ("pending", "running"):  # Azure accepts no batch until it has processed the file
            if time.monotonic() > deadline:
                raise self._fault(url, Fault("timeout", f"{token} is still not processed (timeout_s)"))
            await asyncio.sleep(wait_s := min(2 * wait_s, longest_s))
            file = await self._json("GET", self._url(f"files/{token}"))
        if file.get("status") == "error":
            raise self._fault(url, Fault("config", f"the file was refused: {file.get('status_details')}"))
        return token

    async def create(self, name: str, token: str, content: IO[bytes], size: int) -> str:
        body = {"input_file_id": token, "endpoint": self.route, "completion_window": "24h"}
        return self._valid_id((await self._json("POST", url := self._url("batches"), body)).get("id"), url)

    async def find(self, name: str, token: str, requests: int) -> str | None:
        async for batch in self._listed("batches", "after"):
            if batch.get("input_file_id") == token:
                return self._valid_id(batch.get("id"), self._url("batches"))
        return None

    async def status(self, batch: str) -> BatchStatus:
        found = await self._json("GET", url := self._url(f"batches/{batch}"))
        status, counts = self._valid_id(found.get("status"), url).lower(), found.get("request_counts")
        files = filter(None, (found.get("output_file_id"), found.get("error_file_id")))
        return BatchStatus(
            done=(read_count(counts, "completed") or 0) + (read_count(counts, "failed") or 0),
            results=tuple(self._url(f"files/{self._valid_id(file, url)}/content") for file in files),
            missing_outcome=_failure(found) if status == "failed" else _ENDINGS.get(status),
        )

    async def discard(self, token: str) -> None:
        await self._send("DELETE", self._url(f"files/{token}"))

    def outcome(self, row: Json) -> tuple[Any, Reply | Fault]:
        response, error = as_object(row.get("response")), as_object(row.get("error"))
        error = as_object(error.get("message")).get("error") or error  # Azure may put a whole response there
        body = response.get("body") or {"error": error}
        unserved = _UNSERVED_CODES.get(str(as_object(as_object(body).get("error")).get("code")))
        return row.get("custom_id"), unserved or self._decode_row(read_count(response, "status_code") or 200, body)


class AzureBatches(OpenAiBatches):
    max_requests = 100_000
    route = "/chat/completions"


def _failure(batch: Json) -> Fault:
    error = first_object(as_object(batch.get("errors")).get("data"))
    words = f"it failed: {error.get('code')}: {error.get('message')}" if error else "it failed, and no cause is given"
    return Fault("throttled" if queue_is_full(words) else "config", words)
