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
    counts: Counter[str]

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
    """The files and batches of one account."""

    def __init__(self, provider: BatchProvider) -> None:
        self._provider = provider
        self._files: dict[str, bytes] = {}
        self._jobs: dict[str, tuple[MockWire, MockBatch]] = {}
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
        self._provider.counts["files_deleted"] += 1

    def create(
        self, wire: MockWire, entries: list[tuple[str, MockRequest]], metadata: Json, fails_late: bool = False
    ) -> MockBatch:
        """With `fails_late`, a batch that does not fit in the queue is created and then fails, as at OpenAI."""
        if not entries or len(dict(entries)) < len(entries):
            raise ValueError("no requests, or a repeated custom id")
        waiting = sum(len(job.questions) for job in self.jobs() if job.results is None)
        crowded = waiting + len(entries) > (self._provider.settings.batch_queue or waiting + len(entries))
        if crowded and not fails_late:
            raise RouteError("throttle")
        event = "crowded" if crowded else self._provider.batch_event()
        if event in ("server_error", "throttle", "quota"):
            raise RouteError(event, 1.0 if event == "throttle" else None)
        end_state = "completed" if event in (None, "ok", "hang", "drop") else str(event)
        job = MockBatch(
            id=f"batch-{next(self._numbers)}", questions=dict(entries), metadata=metadata, end_state=end_state
        )
        self._jobs[job.id] = wire, job
        self._provider.counts.update({"crowded": 1} if crowded else {"batches": 1, "batched": len(entries)})
        if event in ("hang", "drop"):  # the batch is created, but its client gets no response
            raise RouteError(event)
        return job

    def job(self, name: str) -> MockBatch:
        """Looks up a batch. Its requests are served at the first look-up after `batch_s` has passed."""
        if name not in self._jobs:
            raise RouteError("not_found")
        wire, job = self._jobs[name]
        if job.results is None and job.end_state in ("failed", "crowded"):
            job.results = {}
        elif job.results is None and time.monotonic() - job.began >= self._provider.settings.batch_s:
            served = len(job.questions) // 2 if job.end_state in ("expired", "cancelled") else len(job.questions)
            results = [
                (custom_id, self._provider.serve_batched(wire, question) if index < served else None)
                for index, (custom_id, question) in enumerate(job.questions.items())
            ]
            job.results = dict(reversed(results[job.end_state == "incomplete" :]))  # no provider keeps the order
        return job

    def jobs(self) -> list[MockBatch]:
        return [*map(self.job, self._jobs)][::-1]

    def page(self, after: str | None) -> tuple[list[MockBatch], bool]:
        """A page of batches, newest first, and whether more follow. Pages are short, to exercise pagination."""
        jobs = self.jobs()
        start = [job.id for job in jobs].index(after) + 1 if after else 0
        return jobs[start : start + 2], start + 2 < len(jobs)


# A handler raises `RouteError`, or whatever `MockWire.parse` raises.
Handler = Callable[[web.Request], Awaitable[Json | web.Response]]
Routes = list[tuple[str, str, Handler]]


class BatchRoutes(ABC):
    """The routes of one provider's batch API, over a store of its own."""

    wire: ClassVar[MockWire]

    def __init__(self, provider: BatchProvider) -> None:
        self._store = MockBatchStore(provider)

    @abstractmethod
    def routes(self) -> Routes: ...


class ChatRoutes(BatchRoutes):
    wire: ClassVar[MockWire] = MockChatWire()
    _root: ClassVar = "/v1"
    _endpoint: ClassVar = "/v1/chat/completions"
    _upload_status: ClassVar = "processed"
    _causes: ClassVar = {"failed": "invalid_request", "crowded": "token_limit_exceeded"}

    def __init__(self, provider: BatchProvider) -> None:
        super().__init__(provider)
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
        return self._batch(self._store.create(self.wire, entries, metadata, fails_late=True))

    async def _list(self, request: web.Request) -> Json:
        jobs, more = self._store.page(request.query.get("after"))
        return {"object": "list", "data": [*map(self._batch, jobs)], "has_more": more}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._batch(self._store.job(request.match_info["id"]))

    def _batch(self, job: MockBatch) -> Json:
        counts = {"total": len(job.questions), "completed": job.count(True), "failed": job.count(False)}
        batch = job.metadata | {"id": job.id, "object": "batch", "created_at": int(job.created.timestamp())}
        batch |= {"status": "in_progress", "request_counts": counts}
        if job.results is None:
            return batch
        if code := self._causes.get(job.end_state):
            error = {"code": code, "message": "The simulated batch was not accepted."}
            return batch | {"status": "failed", "errors": {"object": "list", "data": [error]}}
        files: dict[str, list[Json]] = {}
        for custom_id, result in job.results.items():
            response = result and {"status_code": result[0], "body": result[1]}
            unserved = None if result else {"code": f"batch_{job.end_state}", "message": "It was not served."}
            row = {"custom_id": custom_id, "response": response, "error": unserved}
            files.setdefault("output" if result and result[0] == 200 else "error", []).append(row)
        for kind, rows in files.items():
            batch[f"{kind}_file_id"] = self._store.put(_json_lines(rows), f"file-{job.id}-{kind}")
        return batch | {"status": "completed" if job.end_state == "incomplete" else job.end_state}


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
        return self._batch(request, self._store.create(self.wire, entries, {}))

    async def _list(self, request: web.Request) -> Json:
        jobs, more = self._store.page(request.query.get("after_id"))
        batches = [self._batch(request, job) for job in jobs]
        return {"data": batches, "has_more": more, "last_id": jobs[-1].id if jobs else None}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._batch(request, self._store.job(request.match_info["id"]))

    async def _results(self, request: web.Request) -> web.Response:
        if (job := self._store.job(request.match_info["id"])).results is None:
            raise RouteError("not_found")
        rows = ({"custom_id": custom_id, "result": result} for custom_id, result in self._rows(job).items())
        return web.Response(body=_json_lines(rows))

    def _rows(self, job: MockBatch) -> Json:
        """In this API a batch never fails as a whole: each of its requests fails instead."""
        results = job.results or {}
        if job.end_state == "failed" and job.results is not None:
            results = dict.fromkeys(job.questions, self.wire.error("malformed", None))
        rows: Json = {}
        for custom_id, result in results.items():
            if not result:
                rows[custom_id] = {"type": "expired" if job.end_state == "expired" else "canceled"}
            elif result[0] == 200:
                rows[custom_id] = {"type": "succeeded", "message": result[1]}
            else:
                rows[custom_id] = {"type": "errored", "error": result[1]}
        return rows

    def _batch(self, request: web.Request, job: MockBatch) -> Json:
        kinds, ended = [row["type"] for row in self._rows(job).values()], job.results is not None
        counts = {kind: kinds.count(kind) for kind in ("succeeded", "errored", "canceled", "expired")}
        return {
            "id": job.id,
            "type": "message_batch",
            "created_at": job.created,
            "expires_at": job.created + timedelta(days=1),
            "processing_status": "ended" if ended else "in_progress",
            "request_counts": counts | {"processing": len(job.questions) - len(kinds)},
            "results_url": f"{request.url.origin()}/v1/messages/batches/{job.id}/results" if ended else None,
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
        batch = (await request.json())["batch"]
        lines = self._store.file(batch["inputConfig"]["fileName"].removeprefix("files/")).splitlines()
        entries = [(row["key"], self.wire.parse(request, row["request"])) for row in map(orjson.loads, lines)]
        return self._batch(self._store.create(self.wire, entries, {"displayName": batch["displayName"]}))

    async def _list(self, request: web.Request) -> Json:
        jobs, more = self._store.page(request.query.get("pageToken"))
        page = {"operations": [*map(self._batch, jobs)], "nextPageToken": more and jobs[-1].id}
        return {name: value for name, value in page.items() if value}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._batch(self._store.job(request.match_info["id"]))

    def _batch(self, job: MockBatch) -> Json:
        stats = {"successfulRequestCount": str(job.count(True)), "failedRequestCount": str(job.count(False))}
        metadata = job.metadata | {"createTime": job.created, "batchStats": stats, "state": "BATCH_STATE_RUNNING"}
        batch: Json = {"name": f"batches/{job.id}", "metadata": metadata}
        if job.results is None:
            return batch
        state = "succeeded" if job.end_state in ("completed", "incomplete") else job.end_state
        metadata["state"] = f"BATCH_STATE_{state.upper()}"
        if job.end_state == "failed":
            return batch | {"done": True, "error": {"code": 3, "message": "The simulated batch was not accepted."}}
        rows = [{"key": custom_id} | self._row(*result) for custom_id, result in job.results.items() if result]
        metadata["output"] = {"responsesFile": f"files/{self._store.put(_json_lines(rows), f'{job.id}-output')}"}
        return batch | {"done": True, "response": metadata["output"]}

    def _row(self, status: int, body: Json) -> Json:
        return {"response": body} if status == 200 else {"error": body["error"] | {"code": self._codes[status]}}


BATCH_APIS: tuple[type[BatchRoutes], ...] = (
    ChatRoutes,
    AzureRoutes,
    AnthropicRoutes,
    GeminiRoutes,
)


def _json_lines(rows: Iterable[Json]) -> bytes:
    return b"".join(orjson.dumps(row) + b"\n" for row in rows)
