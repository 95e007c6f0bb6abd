"""The simulated provider's HTTP server on loopback, with its latency, limits and faults.

`MockProvider` handles the requests. `MockServer`, which tests and commands use, serves them from a thread, and
optionally runs a `MockQueueWorker` for the file-queue backend.
"""

import asyncio
import heapq
import json
import math
import os
import random
import socket
import threading
import time
from collections import Counter, deque
from collections.abc import Coroutine, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import aiohttp
import orjson
import uvloop
from aiohttp import web

from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.vlm.providers.openai import chat_part
from clawfleet.engine.vlm.providers.wire import SIMULATED_FINGERPRINT, Json
from clawfleet.errors import InputError
from clawfleet.mock.batches import BATCH_APIS, BatchRoutes, Handler, MockBatchStore, RouteError
from clawfleet.mock.replies import MockReply, MockRequest
from clawfleet.mock.settings import (
    API_ERRORS,
    BATCH_FAULTS,
    FAULTS,
    ODDITIES,
    MockRateLimit,
    MockSettings,
    write_model_config,
)
from clawfleet.mock.wires import WIRES, MockBedrockWire, MockChatWire, MockGeminiWire, MockWire

_GATEWAY_PAGE = "<html><head><title>502 Bad Gateway</title></head><body><h1>Bad Gateway</h1></body></html>"
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError)  # what parsing a bad request raises
_FINISH_KEYS = ("finish_reason", "stop_reason", "finishReason", "status")
_HOST = "127.0.0.1"
_BACKLOG = 4096  # a whole split may connect at once
_POLL_S = 0.02  # of the file queue
_REASONING = "I am a simulated model and cannot see the image, so I draw an action at random."
_STREAMED_SHARE = 0.75  # of a streamed reply's latency, which comes after its first token
_STREAM_WRITES = 4  # after the first token


class Receipt(NamedTuple):
    """Records a request that the model answered, whether or not its client waited for the reply."""

    digest: str
    at: float  # when it arrived, by the monotonic clock
    flawed: bool = False  # its reply was refused, empty or cut off


class MockProvider:
    """The request handlers of every wire format, and the state that they share."""

    def __init__(self, settings: MockSettings) -> None:
        self.settings = settings  # may be replaced while the server runs
        self.receipts: list[Receipt] = []
        self.peak_in_flight = 0
        self._in_flight = 0
        self._counts: Counter[str] = Counter()
        self._script: deque[str] = deque()
        self._batch_script: deque[str] = deque()
        self._fault_rng = random.Random(f"{settings.seed}/faults")
        self._limit = MockRateLimit()
        self._slots_free_at: list[float] = []  # a heap
        self._model_names = {"simulated": None}  # it accepts any model name, and lists those that requests have used
        self._prefixes: set[int] = set()  # the prompt cache
        self._batch_apis = [api(MockBatchStore(self, self._counts)) for api in BATCH_APIS]

    @property
    def counts(self) -> Counter[str]:
        """`requests`, `batches`, `batched`, `replies`, `streams`, each fault and oddity by name, and token totals."""
        return self._counts.copy()

    def script(self, *events: str) -> None:
        """Sets what happens to the next admitted requests, one event each: a fault, an oddity or "ok"."""
        self._script.extend(_checked_events(events, (*FAULTS, *ODDITIES)))

    def script_batches(self, *events: str) -> None:
        """Sets what happens to the next batches, one event each: a batch fault or "ok"."""
        self._batch_script.extend(_checked_events(events, BATCH_FAULTS))

    def application(self) -> web.Application:
        app = web.Application(client_max_size=256 << 20)
        for wire in WIRES:
            app.router.add_post(wire.route, partial(self._complete, wire))
        for api in self._batch_apis:
            for method, path, handle in api.routes():
                app.router.add_route(method, path, partial(self._batch_route, api, handle))
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        return app

    async def _health(self, request: web.Request) -> web.Response:
        return _json({"status": "ok"})

    async def _models(self, request: web.Request) -> web.Response:
        if not self._authorized(MockChatWire(), request):
            return _error(MockChatWire(), "unauthorized", None)
        entries = [{"id": name, "object": "model", "created": 0, "owned_by": "clawfleet"} for name in self._model_names]
        return _json({"object": "list", "data": entries})

    async def _complete(self, wire: MockWire, request: web.Request) -> web.StreamResponse:
        self._in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self._in_flight)
        try:
            return await self._respond(wire, request, await request.read())
        finally:
            self._in_flight -= 1

    async def _respond(self, wire: MockWire, request: web.Request, body: bytes) -> web.StreamResponse:
        settings = self.settings
        self._counts["requests"] += 1
        revoked = settings.revoke_after is not None and self._counts["requests"] > settings.revoke_after
        if revoked or not self._authorized(wire, request):
            return self._reject(wire, "unauthorized")
        try:
            question = wire.parse(request, fields := orjson.loads(body))
            if not isinstance(fields.get("stream"), bool | None):
                raise TypeError("stream")
        except _MALFORMED:
            return self._reject(wire, "malformed")
        self._model_names[question.model] = None
        if settings.context_tokens and question.tokens > settings.context_tokens:
            return self._reject(wire, "too_long")
        if wait_s := self._limit.wait_s(settings.requests_per_s, time.monotonic()):
            return self._reject(wire, "throttle", wait_s)
        event = self._next_event()
        if event in API_ERRORS:
            return self._reject(wire, event, 1.0 if event == "throttle" else None)

        reply, counts = self._answer(wire, question, event)
        spread = self._rng("latency", question).lognormvariate(0, settings.latency_sigma)
        streams = fields.get("stream") or "stream" in request.match_info.get("method", "")
        streaming_s = settings.latency_s * spread * _STREAMED_SHARE if streams else 0.0
        await self._wait_for_latency(settings.latency_s * spread, settings.slots, streaming_s)
        self._counts.update({event: 1} if event in FAULTS else counts)
        reply = _with_network_error(reply) if event == "gave_up" else reply
        if streams and (event not in FAULTS or event in ("cut", "gave_up")):
            self._counts["streams"] += 1
            events = wire.stream(reply, fields)
            return await _send_stream(
                request, wire, events[: len(events) // 2] if event == "cut" else events, streaming_s
            )
        if event in FAULTS and event != "gave_up":
            return await _break_response(request, event, orjson.dumps(reply))
        return _json(reply)

    def _answer(self, wire: MockWire, question: MockRequest, event: str | None) -> tuple[Json, dict[str, int]]:
        """The reply, and what it adds to the counts if it is delivered."""
        settings = self.settings
        oddity = event if event in ODDITIES else _draw_event(self._rng("oddity", question), settings.oddities, ODDITIES)
        model = settings.reported_model or question.model
        answer = MockReply.to(question, model, self._rng("answer", question), oddity, settings.published_workload)
        answer = self._with_prompt_cache(answer, wire)
        reply: Json = wire.reply(answer) | {"system_fingerprint": SIMULATED_FINGERPRINT}
        if settings.reasoning and not oddity:
            wire.add_reasoning(reply, _REASONING)
        if settings.receipts and event not in FAULTS and "usage" in reply:
            reply["usage"]["receipt"] = len(self.receipts)
            self.receipts.append(Receipt(question.digest, time.monotonic(), oddity not in (None, "prose")))
        return reply, {"replies": 1} | ({oddity: 1} if oddity else {}) | answer.totals | answer.cache_counts

    def _with_prompt_cache(self, answer: MockReply, wire: MockWire) -> MockReply:
        """A conversation is cached up to the end of the longest earlier request that it starts with."""
        question = answer.question
        if conversation := question.conversation:
            cached = max((n for digest, n in conversation.prefixes if hash(digest) in self._prefixes), default=0)
            self._prefixes.add(hash(question.digest))
            return replace(answer, cached=cached, cache_write=(question.tokens - cached) * wire.charges_for_writes)
        prefix = hash((question.model, question.prefix))
        if (hit := prefix in self._prefixes) or wire.charges_for_writes:
            answer = answer.with_cache(hit)
        self._prefixes.add(prefix)
        return answer

    def _rng(self, purpose: str, question: MockRequest) -> random.Random:
        """A separate generator for each purpose, so that changing one setting does not change other draws."""
        return random.Random(f"{self.settings.seed}/{purpose}/{question.digest}")

    def serve_batched(self, wire: MockWire, question: MockRequest) -> tuple[int, Json]:
        """Serves one request of a batch. There is no connection to break, so such faults become server errors."""
        event = self._next_event()
        too_long = question.tokens > (self.settings.context_tokens or math.inf)
        if too_long or event in FAULTS:
            name = "too_long" if too_long else event if event in API_ERRORS else "server_error"
            self._counts[name] += 1
            return wire.error(name, None)
        reply, counts = self._answer(wire, question, event)
        self._counts.update(counts)
        return 200, reply

    def _next_event(self) -> str | None:
        return self._script.popleft() if self._script else _draw_event(self._fault_rng, self.settings.faults, FAULTS)

    def batch_event(self) -> str | None:
        script, rates = self._batch_script, self.settings.batch_faults
        return script.popleft() if script else _draw_event(self._fault_rng, rates, BATCH_FAULTS)

    async def _batch_route(self, api: BatchRoutes, handle: Handler, request: web.Request) -> web.StreamResponse:
        if not (self._authorized(api.wire, request) or "upload_id" in request.query):  # Gemini's upload id is a key
            return self._reject(api.wire, "unauthorized")
        try:
            response = await handle(request)
        except RouteError as error:
            if error.name in ("hang", "drop"):
                return await _break_response(request, error.name, b"")
            return self._reject(api.wire, error.name, error.wait_s)
        except _MALFORMED:
            return self._reject(api.wire, "malformed")
        return _json(response) if isinstance(response, dict) else response

    def _authorized(self, wire: MockWire, request: web.Request) -> bool:
        return self.settings.api_key is None or wire.authorized(request, self.settings.api_key.strip())

    async def _wait_for_latency(self, seconds: float, slots: int | None, early_s: float = 0.0) -> None:
        """Waits for a free slot, and until `early_s` before the reply ends. The slot is kept if the client leaves."""
        now = begins = time.monotonic()
        if slots:
            while len(self._slots_free_at) >= slots:
                begins = max(now, heapq.heappop(self._slots_free_at))
            heapq.heappush(self._slots_free_at, begins + seconds)
        await asyncio.sleep(begins - now + seconds - early_s)

    def _reject(self, wire: MockWire, name: str, wait_s: float | None = None) -> web.Response:
        self._counts[name] += 1
        return _error(wire, name, wait_s if self.settings.wait_hints else None)


def _checked_events(events: tuple[str, ...], known: tuple[str, ...]) -> tuple[str, ...]:
    if unknown := set(events) - {"ok", *known}:
        raise InputError(f"simulated provider: unknown event {min(unknown)!r}")
    return events


def _with_network_error(reply: Json) -> Json:
    """Gives a reply, in any wire format, the finish reason of a server that has lost its backend."""
    for part in reply, *reply.get("choices", ()), *reply.get("candidates", ()):
        part.update({key: "network_error" for key in _FINISH_KEYS if key in part})
    return reply


async def _send_stream(request: web.Request, wire: MockWire, events: list[bytes], seconds: float) -> web.StreamResponse:
    """Sends the first events at once, and the others over `seconds`. Even a cut stream ends as valid HTTP."""
    kind = "application/vnd.amazon.eventstream" if isinstance(wire, MockBedrockWire) else "text/event-stream"
    response = web.StreamResponse(headers={"Content-Type": kind})
    size = len(events) // (1 + _STREAM_WRITES) + 1
    with suppress(ConnectionError):  # the client has left
        await response.prepare(request)
        for write in range(1 + _STREAM_WRITES):
            await asyncio.sleep(seconds / _STREAM_WRITES if write else 0)
            await response.write(b"".join(events[write * size : (write + 1) * size]))
    return response


async def _break_response(request: web.Request, fault: str, body: bytes) -> web.StreamResponse:
    """Produces the faults that are not API errors: gateway pages, hangs, and dropped or cut connections."""
    if fault == "html":
        return web.Response(status=502, text=_GATEWAY_PAGE, content_type="text/html")
    if fault == "gateway_timeout":
        return web.Response(status=504, text="upstream request timeout")
    if fault == "hang":
        await asyncio.Event().wait()  # cancelled when the client leaves or the server stops
    response = web.StreamResponse(headers={"Content-Type": "application/json", "Content-Length": str(len(body))})
    if fault == "cut":
        await response.prepare(request)
        await response.write(body[: len(body) // 2])
    if request.transport:
        request.transport.close()
    return response


def _draw_event(rng: random.Random, rates: Mapping[str, float], names: tuple[str, ...]) -> str | None:
    left = rng.random()
    for name in names:
        left -= rates.get(name, 0.0)
        if left < 0:
            return name
    return None


def _error(wire: MockWire, name: str, wait_s: float | None) -> web.Response:
    status, body = wire.error(name, wait_s)
    response = _json(body, status)
    if wait_s and not isinstance(wire, MockGeminiWire):  # Gemini gives the wait in the body
        response.headers["Retry-After"] = str(math.ceil(wait_s))
        response.headers["retry-after-ms"] = str(math.ceil(wait_s * 1000))
    return response


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(value), content_type="application/json")


class MockServer(MockProvider):
    """A context manager that serves from its own thread. Port 0 takes a free one. It also serves `queue_dir`, if given.

    Entering it again after it has stopped brings it back on the same port, with its counts.
    """

    def __init__(self, settings: MockSettings, port: int = 0, queue_dir: Path | None = None) -> None:
        if not 0 <= port <= 65535:
            raise InputError(f"--port: expected a whole number from 0 to 65535, found {port}")
        super().__init__(settings)
        self.port = port
        self.queue_dir = queue_dir
        self._cleanup = ExitStack()

    @property
    def base_url(self) -> str:
        return f"http://{_HOST}:{self.port}/v1"

    def model_fields(self, backend: str) -> dict[str, Any]:
        """The fields of a model config that reach this server through that backend, except the API key."""
        root = self.base_url.removesuffix("/v1")
        locations: dict[str, dict[str, Any]] = {
            "openai_compatible": {"base_url": self.base_url},
            "openai_responses": {"base_url": self.base_url},
            "azure_openai": {"azure_endpoint": root, "api_version": "simulated"},
            "gemini_vertex": {"base_url": root, "project": "simulated", "region": "global"},
            "anthropic_vertex": {"base_url": root, "project": "simulated", "region": "global"},
            "anthropic_bedrock": {"base_url": root, "region": "us-east-1"},
            "filesystem_queue": {"queue_dir": str(self.queue_dir), "poll_interval_s": 0.02},
        }
        return {"backend": backend} | locations.get(backend, {"base_url": root})

    def __enter__(self) -> "MockServer":
        with ExitStack() as stack:
            try:
                if self.queue_dir:
                    (self.queue_dir / "pending").mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"queue {self.queue_dir}: {error.strerror}") from None
            try:
                listener = stack.enter_context(socket.create_server((_HOST, self.port)))
            except OSError as error:
                raise InputError(f"--port {self.port}: {os.strerror(error.errno or 0)}") from None
            self.port = listener.getsockname()[1]
            loop = uvloop.new_event_loop()
            stack.callback(loop.close)
            thread = threading.Thread(target=loop.run_forever, name="simulated-provider", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)

            def wait_for(coroutine: Coroutine[Any, Any, Any]) -> Any:
                return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

            runner = wait_for(self._start(listener))
            stack.callback(lambda: wait_for(runner.cleanup()))
            if self.queue_dir:
                worker = MockQueueWorker(self.queue_dir, self.base_url, self.settings.api_key)
                wait_for(worker.start())
                stack.callback(lambda: wait_for(worker.stop()))
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    async def _start(self, listener: socket.socket) -> web.AppRunner:
        runner = web.AppRunner(self.application(), access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        return runner


@contextmanager
def simulated_model(settings: MockSettings, **keys: object) -> Iterator[Path]:
    """Yields the path of a model config with these `keys`, and serves its provider for as long as the context lasts."""
    with MockServer(settings) as server, TemporaryDirectory() as folder:
        yield write_model_config(server.base_url, Path(folder), **keys)


class MockQueueWorker:
    """Forwards a file queue's requests to the provider. It holds the key, and words errors as OpenAI's SDK does."""

    def __init__(self, folder: Path, base_url: str, key: str | None) -> None:
        self._folder = folder
        self._url = f"{base_url}/chat/completions"
        self._headers = {"Authorization": f"Bearer {(key or 'EMPTY').strip()}"}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        connector, no_limit = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        self._session = aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=no_limit)
        self._tasks.add(asyncio.create_task(self._watch()))

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._session.close()

    async def _watch(self) -> None:
        while True:
            for call in self._claim():
                self._tasks.add(task := asyncio.create_task(self._answer(call)))
                task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(_POLL_S)

    def _claim(self) -> list[Path]:
        claimed = []
        for pending in sorted(self._folder.glob("pending/*")):
            with suppress(OSError):  # another worker claimed it first, or the request was withdrawn
                (self._folder / "in_progress").mkdir(exist_ok=True)
                claimed.append(pending.replace(self._folder / "in_progress" / pending.name))
        return claimed

    async def _answer(self, call: Path) -> None:
        try:
            async with self._session.post(self._url, json=_read_queued_request(call)) as response:
                text = await response.text()
            answer = text if response.ok else json.dumps({"error": f"Error code: {response.status} - {text}"})
        except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError) as error:
            answer = json.dumps({"error": f"{type(error).__name__}: {error}"})
        done = self._folder / "done" / call.name
        done.mkdir(parents=True, exist_ok=True)
        (done / "response.json").write_text(answer, encoding="utf-8")


def _read_queued_request(call: Path) -> Json:
    fields = json.loads((call / "request.json").read_bytes())
    for part in (part for message in fields["messages"] for part in message["content"]):
        if "image_url" in part:
            part |= chat_part(Image((call / Path(part["image_url"]["stored_image_file"]).name).read_bytes()))
    return {name: fields[name] for name in ("model", "messages", "max_tokens")}
