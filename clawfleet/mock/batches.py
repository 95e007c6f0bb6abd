"""The simulated provider's batches and files, whatever the API.

The provider's side of each batch API.
"""

import itertools
import re
import time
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
    """Ends a route with one of the wire's errors, or with a broken connection."""

    def __init__(self, name: str, wait_s: float | None = None) -> None:
        self.name, self.wait_s = name, wait_s


class BatchProvider(Protocol):
    settings: MockSettings
    counts: Counter[str]

    def work(self, wire: MockWire, question: MockRequest) -> tuple[int, Json]: ...

    def batch_event(self) -> str | None: ...


@dataclass(kw_only=True)
class MockBatch:
    id: str
    questions: dict[str, MockRequest]  # by label
    about: Json  # what its API wants to remember
    fate: str  # completed, expired, cancelled, failed, incomplete, or crowded out of the queue
    began: float = field(default_factory=time.monotonic)
    created: datetime = field(default_factory=lambda: datetime.now(timezone.utc))
    results: dict[str, tuple[int, Json] | None] | None = None  # once it has ended; None for one that was not served

    def count(self, answered: bool) -> int:
        return sum((result[0] == 200) == answered for result in (self.results or {}).values() if result)


class MockBatchStore:
    """One account's."""

    def __init__(self, host: BatchProvider) -> None:
        self._host = host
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
        self._host.counts["files_deleted"] += 1

    def create(
        self, wire: MockWire, entries: list[tuple[str, MockRequest]], about: Json, fails_late: bool = False
    ) -> MockBatch:
        """With `fails_late`, a batch that the queue has no room for is created, and fails."""
        if not entries or len(dict(entries)) < len(entries):
            raise ValueError("no requests, or a label twice")
        waiting = sum(len(job.questions) for job in self.jobs() if job.results is None)
        crowded = waiting + len(entries) > (self._host.settings.batch_queue or waiting + len(entries))
        if crowded and not fails_late:
            raise RouteError("throttle")
        event = "crowded" if crowded else self._host.batch_event()
        if event in ("server_error", "throttle", "quota"):
            raise RouteError(event, 1.0 if event == "throttle" else None)
        fate = "completed" if event in (None, "ok", "hang", "drop") else str(event)
        job = MockBatch(id=f"batch-{next(self._numbers)}", questions=dict(entries), about=about, fate=fate)
        self._jobs[job.id] = wire, job
        self._host.counts.update({"crowded": 1} if crowded else {"batches": 1, "batched": len(entries)})
        if event in ("hang", "drop"):  # the batch stands, but its client never hears of it
            raise RouteError(event)
        return job

    def job(self, name: str) -> MockBatch:
        """A batch is worked when it is first looked at after its time."""
        if name not in self._jobs:
            raise RouteError("not_found")
        wire, job = self._jobs[name]
        if job.results is None and job.fate in ("failed", "crowded"):
            job.results = {}
        elif job.results is None and time.monotonic() - job.began >= self._host.settings.batch_s:
            served = len(job.questions) // 2 if job.fate in ("expired", "cancelled") else len(job.questions)
            results = [
                (label, self._host.work(wire, question) if index < served else None)
                for index, (label, question) in enumerate(job.questions.items())
            ]
            job.results = dict(reversed(results[job.fate == "incomplete" :]))  # no provider keeps the order
        return job

    def jobs(self) -> list[MockBatch]:
        return [*map(self.job, self._jobs)][::-1]

    def page(self, after: str | None) -> tuple[list[MockBatch], bool]:
        """The newest first, and whether there are more. Pages are short, so that a client has to turn them."""
        jobs = self.jobs()
        start = [job.id for job in jobs].index(after) + 1 if after else 0
        return jobs[start : start + 2], start + 2 < len(jobs)


Handler = Callable[[web.Request], Awaitable[Json | web.Response]]  # raises `Mishap`, or what `Wire.question` does
Routes = list[tuple[str, str, Handler]]


class BatchRoutes(Protocol):
    @property
    def wire(self) -> MockWire: ...

    def routes(self) -> Routes: ...


class ChatRoutes:
    wire: ClassVar[MockWire] = MockChatWire()
    _root: ClassVar = "/v1"
    _endpoint: ClassVar = "/v1/chat/completions"
    _upload_status: ClassVar = "processed"
    _causes: ClassVar = {"failed": "invalid_request", "crowded": "token_limit_exceeded"}

    def __init__(self, yard: MockBatchStore) -> None:
        self._yard, self._unread = yard, set[str]()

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
            name = self._yard.put(file.read())
        if self._upload_status != "processed":
            self._unread.add(name)
        return self._about(name) | {"status": self._upload_status}

    async def _file(self, request: web.Request) -> Json:
        self._unread.discard(request.match_info["id"])
        return self._about(request.match_info["id"])

    def _about(self, name: str) -> Json:
        fixed = {"object": "file", "created_at": 0, "purpose": "batch", "status": "processed"}
        return fixed | {"id": name, "filename": f"{name}.jsonl", "bytes": len(self._yard.file(name))}

    async def _content(self, request: web.Request) -> web.Response:
        return web.Response(body=self._yard.file(request.match_info["id"]))

    async def _delete(self, request: web.Request) -> Json:
        self._yard.delete(request.match_info["id"])
        return {"id": request.match_info["id"], "object": "file", "deleted": True}

    async def _create(self, request: web.Request) -> Json:
        about = await request.json()
        rows = [*map(orjson.loads, self._yard.file(about["input_file_id"]).splitlines())]
        targets = {(row["method"], row["url"]) for row in rows} | {("POST", about["endpoint"])}
        if targets != {("POST", self._endpoint)} or about["input_file_id"] in self._unread:
            raise ValueError("another endpoint, or a file that is not processed")
        entries = [(row["custom_id"], MockChatWire().question(request, row["body"])) for row in rows]
        return self._batch(self._yard.create(self.wire, entries, about, fails_late=True))

    async def _list(self, request: web.Request) -> Json:
        jobs, more = self._yard.page(request.query.get("after"))
        return {"object": "list", "data": [*map(self._batch, jobs)], "has_more": more}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._batch(self._yard.job(request.match_info["id"]))

    def _batch(self, job: MockBatch) -> Json:
        counts = {"total": len(job.questions), "completed": job.count(True), "failed": job.count(False)}
        batch = job.about | {"id": job.id, "object": "batch", "created_at": int(job.created.timestamp())}
        batch |= {"status": "in_progress", "request_counts": counts}
        if job.results is None:
            return batch
        if code := self._causes.get(job.fate):
            error = {"code": code, "message": "The simulated batch was not accepted."}
            return batch | {"status": "failed", "errors": {"object": "list", "data": [error]}}
        files: dict[str, list[Json]] = {}
        for label, result in job.results.items():
            response = result and {"status_code": result[0], "body": result[1]}
            unserved = None if result else {"code": f"batch_{job.fate}", "message": "It was not served."}
            row = {"custom_id": label, "response": response, "error": unserved}
            files.setdefault("output" if result and result[0] == 200 else "error", []).append(row)
        for kind, rows in files.items():
            batch[f"{kind}_file_id"] = self._yard.put(_lines(rows), f"file-{job.id}-{kind}")
        return batch | {"status": "completed" if job.fate == "incomplete" else job.fate}


class AzureRoutes(ChatRoutes):
    wire: ClassVar[MockWire] = MockAzureWire()
    _root = "/openai"
    _endpoint = "/chat/completions"
    _upload_status = "pending"


class AnthropicRoutes:
    wire: ClassVar[MockWire] = MockAnthropicWire()

    def __init__(self, yard: MockBatchStore) -> None:
        self._yard = yard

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
        entries = [(row["custom_id"], self.wire.question(request, row["params"])) for row in rows]
        return self._batch(request, self._yard.create(self.wire, entries, {}))

    async def _list(self, request: web.Request) -> Json:
        jobs, more = self._yard.page(request.query.get("after_id"))
        batches = [self._batch(request, job) for job in jobs]
        return {"data": batches, "has_more": more, "last_id": jobs[-1].id if jobs else None}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._batch(request, self._yard.job(request.match_info["id"]))

    async def _results(self, request: web.Request) -> web.Response:
        if (job := self._yard.job(request.match_info["id"])).results is None:
            raise RouteError("not_found")
        return web.Response(body=_lines({"custom_id": label, "result": r} for label, r in self._rows(job).items()))

    def _rows(self, job: MockBatch) -> Json:
        """A batch never fails as a whole here: each of its requests does."""
        results = job.results or {}
        if job.fate == "failed" and job.results is not None:
            results = dict.fromkeys(job.questions, self.wire.error("malformed", None))
        rows: Json = {}
        for label, result in results.items():
            if not result:
                rows[label] = {"type": "expired" if job.fate == "expired" else "canceled"}
            elif result[0] == 200:
                rows[label] = {"type": "succeeded", "message": result[1]}
            else:
                rows[label] = {"type": "errored", "error": result[1]}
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


class GeminiRoutes:
    wire: ClassVar[MockWire] = MockGeminiWire()
    _codes: ClassVar = {400: 3, 429: 8, 500: 13}  # gRPC's

    def __init__(self, yard: MockBatchStore) -> None:
        self._yard = yard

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
            url = request.url.with_query(upload_id=self._yard.put(b""), upload_protocol="resumable")
            return web.Response(headers={"X-Goog-Upload-URL": str(url), "X-Goog-Upload-Status": "active"})
        name, last = request.query["upload_id"], "finalize" in request.headers["X-Goog-Upload-Command"]
        if int(request.headers["X-Goog-Upload-Offset"]) != len(self._yard.file(name)):
            raise ValueError("a gap")
        self._yard.put(self._yard.file(name) + await request.read(), name)
        status = {"X-Goog-Upload-Status": "final" if last else "active"}
        return web.json_response({"file": {"name": f"files/{name}", "state": "ACTIVE"}}, headers=status)

    async def _download(self, request: web.Request) -> web.Response:
        if request.query["alt"] != "media":
            raise ValueError("not its content")
        return web.Response(body=self._yard.file(request.match_info["id"]))

    async def _delete(self, request: web.Request) -> Json:
        self._yard.delete(request.match_info["id"])
        return {}

    async def _create(self, request: web.Request) -> Json:
        batch = (await request.json())["batch"]
        lines = self._yard.file(batch["inputConfig"]["fileName"].removeprefix("files/")).splitlines()
        entries = [(row["key"], self.wire.question(request, row["request"])) for row in map(orjson.loads, lines)]
        return self._batch(self._yard.create(self.wire, entries, {"displayName": batch["displayName"]}))

    async def _list(self, request: web.Request) -> Json:
        jobs, more = self._yard.page(request.query.get("pageToken"))
        page = {"operations": [*map(self._batch, jobs)], "nextPageToken": more and jobs[-1].id}
        return {name: value for name, value in page.items() if value}

    async def _retrieve(self, request: web.Request) -> Json:
        return self._batch(self._yard.job(request.match_info["id"]))

    def _batch(self, job: MockBatch) -> Json:
        stats = {"successfulRequestCount": str(job.count(True)), "failedRequestCount": str(job.count(False))}
        about = job.about | {"createTime": job.created, "batchStats": stats, "state": "BATCH_STATE_RUNNING"}
        batch: Json = {"name": f"batches/{job.id}", "metadata": about}
        if job.results is None:
            return batch
        about["state"] = f"BATCH_STATE_{'SUCCEEDED' if job.fate in ('completed', 'incomplete') else job.fate.upper()}"
        if job.fate == "failed":
            return batch | {"done": True, "error": {"code": 3, "message": "The simulated batch was not accepted."}}
        rows = [{"key": label} | self._row(*result) for label, result in job.results.items() if result]
        about["output"] = {"responsesFile": f"files/{self._yard.put(_lines(rows), f'{job.id}-output')}"}
        return batch | {"done": True, "response": about["output"]}

    def _row(self, status: int, body: Json) -> Json:
        return {"response": body} if status == 200 else {"error": body["error"] | {"code": self._codes[status]}}


BATCH_APIS: tuple[Callable[[MockBatchStore], BatchRoutes], ...] = (
    ChatRoutes,
    AzureRoutes,
    AnthropicRoutes,
    GeminiRoutes,
)


def _lines(rows: Iterable[Json]) -> bytes:
    return b"".join(orjson.dumps(row) + b"\n" for row in rows)
