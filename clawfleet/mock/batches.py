"""The simulated provider's batch APIs: a store of files and batches, and each provider's routes over it."""

import itertools
import re
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from typing import Any, ClassVar, Protocol

import orjson
from aiohttp import web

from clawfleet.engine.vlm.providers.wire import Json
from clawfleet.mock.replies import MockRequest
from clawfleet.mock.settings import MockSettings
from clawfleet.mock.wires import MockAnthropicWire, MockAzureWire, MockChatWire, MockGeminiWire, MockWire


class RouteError(Exception):
    """Makes a route answer with the named error of its wire format, or hang, or drop the connection."""

    def __init__(self, name: str, wait_s: float | None = None) -> None:
        self.name, self.wait_s = name, wait_s


class BatchProvider(Protocol):
    """What the batch APIs need from `MockProvider`."""

    settings: MockSettings

    def serve_batched(self, wire: MockWire, question: MockRequest) -> tuple[int, Json]: ...

    def batch_event(self) -> str | None: ...


@dataclass(kw_only=True)
class MockBatch:
    id: str
    questions: dict[str, MockRequest]  # by custom id
    metadata: Json  # the fields that its API echoes back
    end_state: str  # completed, expired, cancelled, failed, incomplete, or crowded (the queue was full)
    began: float = field(default_factory=time.monotonic)
    created: datetime = field(default_factory=lambda: datetime.now(timezone.utc))
    results: dict[str, tuple[int, Json] | None] | None = None  # set when it ends; None if a request was not served

    def count(self, answered: bool) -> int:
        return sum((result[0] == 200) == answered for result in (self.results or {}).values() if result)


class MockBatchStore:
    """The files and batches of one account. It adds to the provider's `counts`."""

    def __init__(self, provider: BatchProvider, counts: Counter[str]) -> None:
        self._provider, self._counts = provider, counts
        self._files: dict[str, bytes] = {}
        self._batches: dict[str, tuple[MockWire, MockBatch]] = {}
        self._numbers = itertools.count(1)

    def put(self, content: bytes, name: str | None = None) -> str:
        self._files[name := name or f"file-{next(self._numbers)}"] = content
        return name

    def file(self, name: str) -> bytes:
        if name not in self._files:
            raise RouteError("not_found")
        return self._files[name]

    def delete(self, name: str) -> None:
        self.file(name)
        del self._files[name]
        self._counts["files_deleted"] += 1

    def create(
        self, wire: MockWire, entries: list[tuple[str, MockRequest]], metadata: Json, fails_late: bool = False
    ) -> MockBatch:
        """With `fails_late`, a batch that does not fit in the queue is created and then fails, as at OpenAI."""
        if not entries or len(dict(entries)) < len(entries):
            raise ValueError("no requests, or a repeated custom id")
        waiting = sum(len(batch.questions) for batch in self.batches() if batch.results is None)
        crowded = waiting + len(entries) > (self._provider.settings.batch_queue or waiting + len(entries))
        if crowded and not fails_late:
            raise RouteError("throttle")
        event = "crowded" if crowded else self._provider.batch_event()
        if event in ("server_error", "throttle", "quota"):
            raise RouteError(event, 1.0 if event == "throttle" else None)
        end_state = "completed" if event in (None, "ok", "hang", "drop") else str(event)
        name = f"batch-{next(self._numbers)}"
        batch = MockBatch(id=name, questions=dict(entries), metadata=metadata, end_state=end_state)
        self._batches[name] = wire, batch
        self._counts.update({"crowded": 1} if crowded else {"batches": 1, "batched": len(entries)})
        if event in ("hang", "drop"):  # the batch is created, but its client gets no response
            raise RouteError(event)
        return batch

    def batch(self, name: str) -> MockBatch:
        """Looks up a batch. Its requests are served at the first look-up after `batch_s` has passed."""
        if name not in self._batches:
            raise RouteError("not_found")
        wire, batch = self._batches[name]
        if batch.results is None and batch.end_state in ("failed", "crowded"):
            batch.results = {}
        elif batch.results is None and time.monotonic() - batch.began >= self._provider.settings.batch_s:
            served = len(batch.questions) // 2 if batch.end_state in ("expired", "cancelled") else len(batch.questions)
            results = [
                (custom_id, self._provider.serve_batched(wire, question) if index < served else None)
                for index, (custom_id, question) in enumerate(batch.questions.items())
            ]
            batch.results = dict(reversed(results[batch.end_state == "incomplete" :]))  # no provider keeps the order
        return batch

    def batches(self) -> list[MockBatch]:
        return [*map(self.batch, self._batches)][::-1]

    def page(self, after: str | None) -> tuple[list[MockBatch], bool]:
        """A page of batches, newest first, and whether more follow. Pages are short, to exercise pagination."""
        batches = self.batches()
        start = [batch.id for batch in batches].index(after) + 1 if after else 0
        return batches[start : start + 2], start + 2 < len(batches)


# A handler raises `RouteError`, or whatever `MockWire.parse` raises.
Handler = Callable[[web.Request], Awaitable[Json | web.Response]]
Routes = list[tuple[str, str, Handler]]


class BatchRoutes(ABC):
    """The routes of one provider's batch API, over a store of its own."""

    wire: ClassVar[MockWire]

    def __init__(self, store: MockBatchStore) -> None:
        self._store = store

    @abstractmethod
    def routes(self) -> Routes: ...


class ChatRoutes(BatchRoutes):
    wire: ClassVar[MockWire] = MockChatWire()
    _root: ClassVar = "/v1"
    _endpoint: ClassVar = "/v1/chat/completions"
    _upload_status: ClassVar = "processed"
    _causes: ClassVar = {"failed": "invalid_request", "crowded": "token_limit_exceeded"}

    def __init__(self, store: MockBatchStore) -> None:
        super().__init__(store)
        self._unprocessed: set[str] = set()  # uploads that count as processed only once the client has polled them

    def routes(self) -> Routes:
        return [
            ("POST", f"{self._root}/files", self._upload),
            ("GET", f"{self._root}/files/{{id}}", self._file),
            ("GET", f"{self._root}/files/{{id}}/content", self._content),
            ("DELETE", f"{self._root}/files/{{id}}", self._delete),
            ("POST", f"{self._root}/batches", self._create),
            ("GET", f"{self._root}/batches", self._list),
            ("GET", f"{self._root}/batches/{{id}}", self._retrieve),
        ]

    async def _upload(self, request: web.Request) -> Json:
        form: Any = await request.post()
        with form["file"].file as file:
            if form["purpose"] != "batch" or not form["file"].filename.endswith(".jsonl"):
                raise ValueError("not a batch's file")
            name = self._store.put(file.read())
        if self._upload_status != "processed":
            self._unprocessed.add(name)
        return self._file_info(name) | {"status": self._upload_status}

    async def _file(self, request: web.Request) -> Json:
        self._unprocessed.discard(request.match_info["id"])
        return self._file_info(request.match_info["id"])

    def _file_info(self, name: str) -> Json:
        fixed = {"object": "file", "created_at": 0, "purpose": "batch", "status": "processed"}
        return fixed | {"id": name, "filename": f"{name}.jsonl", "bytes": len(self._store.file(name))}

    async def _content(self, request: web.Request) -> web.Response:
        return web.Response(body=self._store.file(request.match_info["id"]))

    async def _delete(self, request: web.Request) -> Json:
        self._store.delete(request.match_info["id"])
        return {"id": request.match_info["id"], "object": "file", "deleted": True}

    async def _create(self, request: web.Request) -> Json:
        metadata = await request.json()
        rows = [*map(orjson.loads, self._store.file(metadata["input_file_id"]).splitlines())]
        targets = {(row["method"], row["url"]) for row in rows} | {("POST", metadata["endpoint"])}
        if targets != {("POST", self._endpoint)} or metadata["input_file_id"] in self._unprocessed:
            raise ValueError("another endpoint, or a file that is not processed")
        entries = [(row["custom_id"], MockChatWire().parse(request, row["body"])) for row in rows]
        return self._describe(self._store.create(self.wire, entries, metadata, fails_late=True))

    async def _list(self, request: web.Request) -> Json:
        batches, more = self._store.page(request.query.get("after"))
        return {"object": "list", "data": [*map(self._describe, batches)], "has_more": more}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._describe(self._store.batch(request.match_info["id"]))

    def _describe(self, batch: MockBatch) -> Json:
        counts = {"total": len(batch.questions), "completed": batch.count(True), "failed": batch.count(False)}
        fields = batch.metadata | {"id": batch.id, "object": "batch", "created_at": int(batch.created.timestamp())}
        fields |= {"status": "in_progress", "request_counts": counts}
        if batch.results is None:
            return fields
        if code := self._causes.get(batch.end_state):
            error = {"code": code, "message": "The simulated batch was not accepted."}
            return fields | {"status": "failed", "errors": {"object": "list", "data": [error]}}
        files: dict[str, list[Json]] = {}
        for custom_id, result in batch.results.items():
            response = result and {"status_code": result[0], "body": result[1]}
            unserved = None if result else {"code": f"batch_{batch.end_state}", "message": "It was not served."}
            row = {"custom_id": custom_id, "response": response, "error": unserved}
            files.setdefault("output" if result and result[0] == 200 else "error", []).append(row)
        for kind, rows in files.items():
            fields[f"{kind}_file_id"] = self._store.put(_json_lines(rows), f"file-{batch.id}-{kind}")
        return fields | {"status": "completed" if batch.end_state == "incomplete" else batch.end_state}


class AzureRoutes(ChatRoutes):
    wire: ClassVar[MockWire] = MockAzureWire()
    _root = "/openai"
    _endpoint = "/chat/completions"
    _upload_status = "pending"


class AnthropicRoutes(BatchRoutes):
    wire: ClassVar[MockWire] = MockAnthropicWire()

    def routes(self) -> Routes:
        return [
            ("POST", "/v1/messages/batches", self._create),
            ("GET", "/v1/messages/batches", self._list),
            ("GET", "/v1/messages/batches/{id}", self._retrieve),
            ("GET", "/v1/messages/batches/{id}/results", self._results),
        ]

    async def _create(self, request: web.Request) -> Json:
        rows = (await request.json())["requests"]
        if not all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", row["custom_id"]) for row in rows):
            raise ValueError("not a custom_id")
        entries = [(row["custom_id"], self.wire.parse(request, row["params"])) for row in rows]
        return self._describe(request, self._store.create(self.wire, entries, {}))

    async def _list(self, request: web.Request) -> Json:
        batches, more = self._store.page(request.query.get("after_id"))
        rows = [self._describe(request, batch) for batch in batches]
        return {"data": rows, "has_more": more, "last_id": batches[-1].id if batches else None}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._describe(request, self._store.batch(request.match_info["id"]))

    async def _results(self, request: web.Request) -> web.Response:
        if (batch := self._store.batch(request.match_info["id"])).results is None:
            raise RouteError("not_found")
        rows = ({"custom_id": custom_id, "result": result} for custom_id, result in self._rows(batch).items())
        return web.Response(body=_json_lines(rows))

    def _rows(self, batch: MockBatch) -> Json:
        """In this API a batch never fails as a whole: each of its requests fails instead."""
        results = batch.results or {}
        if batch.end_state == "failed" and batch.results is not None:
            results = dict.fromkeys(batch.questions, self.wire.error("malformed", None))
        rows: Json = {}
        for custom_id, result in results.items():
            if not result:
                rows[custom_id] = {"type": "expired" if batch.end_state == "expired" else "canceled"}
            elif result[0] == 200:
                rows[custom_id] = {"type": "succeeded", "message": result[1]}
            else:
                rows[custom_id] = {"type": "errored", "error": result[1]}
        return rows

    def _describe(self, request: web.Request, batch: MockBatch) -> Json:
        kinds, ended = [row["type"] for row in self._rows(batch).values()], batch.results is not None
        counts = {kind: kinds.count(kind) for kind in ("succeeded", "errored", "canceled", "expired")}
        return {
            "id": batch.id,
            "type": "message_batch",
            "created_at": batch.created,
            "expires_at": batch.created + timedelta(days=1),
            "processing_status": "ended" if ended else "in_progress",
            "request_counts": counts | {"processing": len(batch.questions) - len(kinds)},
            "results_url": f"{request.url.origin()}/v1/messages/batches/{batch.id}/results" if ended else None,
        }


class GeminiRoutes(BatchRoutes):
    wire: ClassVar[MockWire] = MockGeminiWire()
    _codes: ClassVar = {400: 3, 429: 8, 500: 13}  # gRPC's codes, by HTTP status

    def routes(self) -> Routes:
        return [
            ("POST", "/upload/v1beta/files", self._upload),
            ("GET", "/download/v1beta/files/{id}:download", self._download),
            ("GET", "/v1beta/files/{id}:download", self._download),
            ("DELETE", "/v1beta/files/{id}", self._delete),
            ("POST", "/v1beta/models/{model}:batchGenerateContent", self._create),
            ("GET", "/v1beta/batches", self._list),
            ("GET", "/v1beta/batches/{id}", self._retrieve),
        ]

    async def _upload(self, request: web.Request) -> web.Response:
        if request.headers["X-Goog-Upload-Command"] == "start":
            url = request.url.with_query(upload_id=self._store.put(b""), upload_protocol="resumable")
            return web.Response(headers={"X-Goog-Upload-URL": str(url), "X-Goog-Upload-Status": "active"})
        name, last = request.query["upload_id"], "finalize" in request.headers["X-Goog-Upload-Command"]
        if int(request.headers["X-Goog-Upload-Offset"]) != len(self._store.file(name)):
            raise ValueError("the upload has a gap")
        self._store.put(self._store.file(name) + await request.read(), name)
        status = {"X-Goog-Upload-Status": "final" if last else "active"}
        return web.json_response({"file": {"name": f"files/{name}", "state": "ACTIVE"}}, headers=status)

    async def _download(self, request: web.Request) -> web.Response:
        if request.query["alt"] != "media":
            raise ValueError("expected alt=media")
        return web.Response(body=self._store.file(request.match_info["id"]))

    async def _delete(self, request: web.Request) -> Json:
        self._store.delete(request.match_info["id"])
        return {}

    async def _create(self, request: web.Request) -> Json:
        fields = (await request.json())["batch"]
        lines = self._store.file(fields["inputConfig"]["fileName"].removeprefix("files/")).splitlines()
        entries = [(row["key"], self.wire.parse(request, row["request"])) for row in map(orjson.loads, lines)]
        return self._describe(self._store.create(self.wire, entries, {"displayName": fields["displayName"]}))

    async def _list(self, request: web.Request) -> Json:
        batches, more = self._store.page(request.query.get("pageToken"))
        page = {"operations": [*map(self._describe, batches)], "nextPageToken": more and batches[-1].id}
        return {name: value for name, value in page.items() if value}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._describe(self._store.batch(request.match_info["id"]))

    def _describe(self, batch: MockBatch) -> Json:
        stats = {"successfulRequestCount": str(batch.count(True)), "failedRequestCount": str(batch.count(False))}
        metadata = batch.metadata | {"createTime": batch.created, "batchStats": stats, "state": "BATCH_STATE_RUNNING"}
        fields: Json = {"name": f"batches/{batch.id}", "metadata": metadata}
        if batch.results is None:
            return fields
        state = "succeeded" if batch.end_state in ("completed", "incomplete") else batch.end_state
        metadata["state"] = f"BATCH_STATE_{state.upper()}"
        if batch.end_state == "failed":
            return fields | {"done": True, "error": {"code": 3, "message": "The simulated batch was not accepted."}}
        rows = [{"key": custom_id} | self._row(*result) for custom_id, result in batch.results.items() if result]
        metadata["output"] = {"responsesFile": f"files/{self._store.put(_json_lines(rows), f'{batch.id}-output')}"}
        return fields | {"done": True, "response": metadata["output"]}

    def _row(self, status: int, body: Json) -> Json:
        return {"response": body} if status == 200 else {"error": body["error"] | {"code": self._codes[status]}}


BATCH_APIS: tuple[type[BatchRoutes], ...] = (ChatRoutes, AzureRoutes, AnthropicRoutes, GeminiRoutes)


def _json_lines(rows: Iterable[Json]) -> bytes:
    return b"".join(orjson.dumps(row) + b"\n" for row in rows)
