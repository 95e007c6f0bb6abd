"""Gemini, directly or on Vertex AI: the generateContent format, and the Batch API."""

import re
from functools import partial
from typing import IO, Any

import orjson
from yarl import URL

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault, finish_name
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.engine.vlm.providers.batch import CANCELLED, EXPIRED, MISSING_RESULT, BatchApi, BatchStatus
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

_TEXT_RESULTS_ONLY = re.compile(r"gemini-[12][.-]")  # before Gemini 3, a function response with an image gets a 400
_UNFINISHED = ("", "finish_reason_unspecified")
_ENDINGS = {"SUCCEEDED": MISSING_RESULT, "EXPIRED": EXPIRED, "CANCELLED": CANCELLED}
_STATUSES = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 16: 401}  # errors in a batch have gRPC's codes


def encode_request(config: ModelConfig, request: Request) -> bytes:
    parts, _ = parts_to_send(config, request)  # caching is implicit, so no prefix is marked
    generation: Json = {"maxOutputTokens": config.max_tokens}
    if config.send_temperature:
        generation["temperature"] = config.temperature
    if (wanted := response_format(config, request)) and wanted.get("type") != "text":
        generation["responseMimeType"] = "application/json"
    if schema := json_schema(wanted):
        generation["responseJsonSchema"] = schema
    if config.reasoning_budget_tokens is not None:
        generation["thinkingConfig"] = {"thinkingBudget": config.reasoning_budget_tokens}
    elif config.reasoning_effort:
        generation["thinkingConfig"] = {"thinkingLevel": config.reasoning_effort.upper()}
    contents: list[Json] = [{"role": "user", "parts": [*map(_part, parts)]}]
    nests_images = not _TEXT_RESULTS_ONLY.search(config.model)
    contents += [content for each in tool_rounds(request) for content in _contents(each, nests_images)]
    body: Json = {"contents": contents, "generationConfig": generation}
    if tools := tools_of(request):
        declared = [{"name": t.name, "description": t.description, "parametersJsonSchema": t.parameters} for t in tools]
        body["tools"] = [{"functionDeclarations": declared}]
    if config.service_tier:
        body["serviceTier"] = config.service_tier
    return encode_body(config, body)


def _part(part: str | Image) -> Json:
    return {"text": part} if isinstance(part, str) else {"inlineData": {"mimeType": "image/png", "data": part.base64}}


def _contents(tool_round: ToolRound, nests_images: bool) -> list[Json]:
    responses = []
    for result, images in tool_round.results:
        response: Json = {
            "name": result.call["name"],
            "response": {"error" if result.is_error else "output": result.text},
        }
        if result.call["id"]:
            response["id"] = result.call["id"]
        if images and nests_images:
            response["parts"] = [*map(_part, images)]
        responses.append({"functionResponse": response})
    contents = [{"role": "model", "parts": tool_round.sent_back()}, {"role": "user", "parts": responses}]
    if tool_round.images and not nests_images:  # a turn of responses may hold no other part
        contents.append({"role": "user", "parts": [*map(_part, tool_round.images)]})
    return contents


def _read(document: Json) -> Reply | Fault | None:
    candidate, usage = first_object(document.get("candidates")), as_object(document.get("usageMetadata"))
    blocked = as_object(document.get("promptFeedback")).get("blockReason")
    reason, content = blocked or candidate.get("finishReason"), candidate.get("content")
    if document.get("error") or not (reason or content):
        return None
    if not blocked and (fault := finish_fault(reason)):  # a blocked prompt is a refusal, whatever the reason
        return fault
    parts, tier = objects_in(as_object(content).get("parts")), usage.get("serviceTier")
    text, reasoning = visible_text(parts), paragraphs(part.get("text") for part in parts if part.get("thought"))
    reply = make_reply(document, text, reason, _usage(usage), refused=bool(blocked), tier=tier, reasoning=reasoning)
    functions = objects_in([part.get("functionCall") for part in parts])
    calls = [tool_call(each.get("id"), each.get("name"), each.get("args", {})) for each in functions]
    return with_tool_calls(reply, calls, parts)


def _usage(usage: Json) -> Json | None:
    """Converts to OpenAI's names. The candidates' count excludes thoughts, and counts of 0 are omitted."""
    if (given := read_count(usage, "promptTokenCount")) is None:
        return None
    names = ("candidatesTokenCount", "thoughtsTokenCount", "cachedContentTokenCount")
    visible, thoughts, cached = (read_count(usage, name) or 0 for name in names)
    return chat_usage(given, visible + thoughts, reasoning=thoughts, cached=cached)


decode_response = partial(decode, _read)


class GeminiStream(StreamAssembler):
    """Each event is a response with the next parts. The reply is complete at a finish reason or a blocked prompt."""

    def __init__(self, backend: str) -> None:
        super().__init__(backend)
        self._fields: Json = {}
        self._candidate: Json = {}
        self._parts: list[Json] = []

    def add(self, event: Json) -> None:
        self._fields |= {name: value for name, value in event.items() if value and name != "candidates"}
        self._error = self._error or event.get("error")
        candidate = next((each for each in objects_in(event.get("candidates")) if not each.get("index")), {})
        self._candidate |= {name: value for name, value in candidate.items() if value}
        for part in objects_in(as_object(candidate.get("content")).get("parts")):
            self._add_part(part)
        blocked = as_object(event.get("promptFeedback")).get("blockReason")
        self.complete |= bool(blocked or finish_name(candidate.get("finishReason")) not in _UNFINISHED)

    def document(self) -> Json:
        return self._fields | {"candidates": [self._candidate | {"content": {"role": "model", "parts": self._parts}}]}

    def _add_part(self, part: Json) -> None:
        """Joins plain pieces of one kind of text. A part with a signature must be sent back as it came."""
        last = self._parts[-1] if self._parts else {}
        plain = all("text" in each and each.keys() <= {"text", "thought"} for each in (last, part))
        if plain and last.get("thought") == part.get("thought"):
            append_text(last, "text", part["text"])
        elif part != {"text": ""}:
            self._parts.append(part)
        self.started |= bool(part.get("text") or part.get("functionCall"))


class GeminiBatches(BatchApi):
    """Uploads the requests as a file, creates a batch from it, and downloads a file of results."""

    max_requests = 100_000  # our own limit, as Google states none
    max_bytes = 2_000_000_000

    def entry(self, label: str, body: bytes) -> bytes:
        return orjson.dumps({"key": label, "request": orjson.Fragment(body)})

    async def prepare(self, name: str, content: IO[bytes], size: int) -> str:
        url, about = self._media_url("upload", "files"), {"file": {"displayName": f"clawfleet-{name}"}}
        start = {
            "X-Goog-Upload-Protocol": "resumable",
            "X-Goog-Upload-Command": "start",
            "X-Goog-Upload-Header-Content-Length": str(size),
            "X-Goog-Upload-Header-Content-Type": "application/jsonl",
        }
        started = await self._send("POST", url, orjson.dumps(about), headers=start)
        # The query identifies the upload. Use only that, so that the host stays the one that the user named.
        if not (query := started.headers.get("x-goog-upload-url", "").partition("?")[2]):
            raise self._unrecognised(url)
        whole = {"X-Goog-Upload-Command": "upload, finalize", "X-Goog-Upload-Offset": "0"}
        ended = await self._send("POST", url.update_query(query), content, size, whole)
        return self._valid_id(as_object(parse_body(ended.body).get("file")).get("name"), url)

    async def create(self, name: str, token: str, content: IO[bytes], size: int) -> str:
        url = self._endpoint.at(self._endpoint.url.raw_path.removesuffix("generateContent") + "batchGenerateContent")
        body = {"batch": {"displayName": f"clawfleet-{name}", "inputConfig": {"fileName": token}}}
        return self._valid_id((await self._json("POST", url, body)).get("name"), url)

    async def find(self, name: str, token: str, requests: int) -> str | None:
        query = {"pageSize": "100"}
        while True:
            body = (await self._send("GET", url := self._url("batches", **query))).body
            page = parse_body(body)
            batches, next_page = page.get("operations", []), page.get("nextPageToken")
            # Gemini omits an empty list, so an empty page must be distinguished from a body that is not JSON.
            if not isinstance(batches, list) or page.get("error") or not (page or b"".join(body.split()) == b"{}"):
                raise self._unrecognised(url)
            for batch in map(as_object, batches):
                if as_object(batch.get("metadata")).get("displayName") == f"clawfleet-{name}":
                    return self._valid_id(batch.get("name"), url)
            if not next_page:
                return None
            if next_page == query.get("pageToken"):
                raise self._unrecognised(url)
            query["pageToken"] = str(next_page)

    async def status(self, batch: str) -> BatchStatus:
        found = await self._json("GET", url := self._url(batch))
        about = as_object(found.get("metadata"))
        state, stats = self._valid_id(about.get("state"), url).rpartition("_")[2], about.get("batchStats")
        file = as_object(about.get("output") or found.get("response")).get("responsesFile")
        served = read_count(stats, "successfulRequestCount") or 0
        missing = self._failure(found) if state == "FAILED" else _ENDINGS.get(state)
        if missing and served and not file:
            message = f"it is {state.lower()}, and withholds its {served:,} answers"
            missing = Fault(missing.kind, message, unanswered=True)
        results = (self._media_url("download", f"{self._valid_id(file, url)}:download", alt="media"),) if file else ()
        failed = read_count(stats, "failedRequestCount") or 0
        return BatchStatus(done=served + failed, results=results, missing_outcome=missing)

    async def discard(self, token: str) -> None:
        await self._send("DELETE", self._url(token))

    def outcome(self, row: Json) -> tuple[Any, Reply | Fault]:
        if error := row.get("error") or row.get("status"):
            code = read_count(error, "code") or 0
            return row.get("key"), self._decode_row(code if code >= 400 else _STATUSES.get(code, 500), {"error": error})
        return row.get("key"), self._decode_row(200, row.get("response"))

    def _failure(self, batch: Json) -> Fault:
        cause = self.outcome({"error": batch.get("error") or {"message": "no cause is given"}})[1]
        if isinstance(cause, Reply):  # no model has seen the batch yet, so this is not a model's refusal
            return Fault("config", "it failed: the provider's content filter refused it")
        return Fault(cause.kind, f"it failed: {cause.message}")

    def _media_url(self, direction: str, path: str, **query: str) -> URL:
        prefix, _, version = self._endpoint.root.rpartition("/")
        return self._endpoint.at(f"{prefix}/{direction}/{version}/{path}").update_query(query)
