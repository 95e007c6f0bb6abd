"""The simulated provider's routes, with latency, limits and faults."""

import asyncio
import heapq
import math
import random
import time
from collections import Counter, deque
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from clawfleet.bench.mock_batch_routes import BATCH_APIS, BatchRoutes, Handler
from clawfleet.bench.mock_batches import Mishap, Yard
from clawfleet.bench.mock_exchange import Answer, Question
from clawfleet.bench.mock_limit import RateLimit
from clawfleet.bench.mock_settings import BATCH_FAULTS, FAULTS, ODDITIES, MockSettings
from clawfleet.bench.mock_wires import WIRES, Chat, Gemini, Wire
from clawfleet.engine.vlm.wire import SIMULATED_FINGERPRINT, Json

MODEL = "simulated"

_GATEWAY_PAGE = "<html><head><title>502 Bad Gateway</title></head><body><h1>Bad Gateway</h1></body></html>"
_ERRORS = ("server_error", "throttle", "quota", "unauthorized")


class Receipt(NamedTuple):
    """A request that the model worked on, whether or not its client stayed for the reply."""

    digest: str
    at: float  # when it arrived, by the monotonic clock
    flawed: bool = False  # its reply was refused, empty or cut off


class Provider:
    def __init__(self, settings: MockSettings) -> None:
        self.settings = settings
        self.script: deque[str] = deque()
        self.batch_script: deque[str] = deque()
        self.counts: Counter[str] = Counter()
        self.receipts: list[Receipt] = []
        self.in_flight = 0
        self.peak_in_flight = 0
        self._fault_rng = random.Random(f"{settings.seed}/faults")
        self._limit = RateLimit()
        self._slots_free_at: list[float] = []  # a heap
        self._served = {MODEL: None}  # it answers to any name, and lists those that it has been asked by
        self._prefixes: set[int] = set()
        self._batch_apis = [api(Yard(self)) for api in BATCH_APIS]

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
        if not self._authorized(Chat(), request):
            return _error(Chat(), "unauthorized", None)
        entries = [{"id": name, "object": "model", "created": 0, "owned_by": "clawfleet"} for name in self._served]
        return _json({"object": "list", "data": entries})

    async def _complete(self, wire: Wire, request: web.Request) -> web.StreamResponse:
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            return await self._respond(wire, request, await request.read())
        finally:
            self.in_flight -= 1

    async def _respond(self, wire: Wire, request: web.Request, body: bytes) -> web.StreamResponse:
        settings = self.settings
        self.counts["requests"] += 1
        revoked = settings.revoke_after is not None and self.counts["requests"] > settings.revoke_after
        if revoked or not self._authorized(wire, request):
            return self._refuse(wire, "unauthorized")
        try:
            question = wire.question(request, orjson.loads(body))
        except (ValueError, LookupError, TypeError, AttributeError):
            return self._refuse(wire, "malformed")
        self._served[question.model] = None
        if settings.context_tokens and question.tokens > settings.context_tokens:
            return self._refuse(wire, "too_long")
        if wait_s := self._limit.wait_s(settings.requests_per_s, time.monotonic()):
            return self._refuse(wire, "throttle", wait_s)
        event = self.script.popleft() if self.script else _draw(self._fault_rng, settings.faults, FAULTS)
        if event in _ERRORS:
            return self._refuse(wire, event, 1.0 if event == "throttle" else None)

        reply, counts = self._answer(wire, question, event)
        spread = self._rng("latency", question).lognormvariate(0, settings.latency_sigma)
        await self._serve(settings.latency_s * spread, settings.slots)
        if event in FAULTS:
            self.counts[event] += 1
            if event == "gave_up":
                return _json(_given_up(reply))
            return await _break(request, event, orjson.dumps(reply))
        self.counts.update(counts)
        return _json(reply)

    def _answer(self, wire: Wire, question: Question, event: str | None) -> tuple[Json, dict[str, int]]:
        """The reply, and what it adds to the counts if it is delivered."""
        settings = self.settings
        oddity = event if event in ODDITIES else _draw(self._rng("oddity", question), settings.oddities, ODDITIES)
        model = settings.reported_model or question.model
        answer = Answer.to(question, model, self._rng("answer", question), oddity, settings.published_workload)
        if (hit := self._seen_before(question)) or wire.charges_for_writes:
            answer = answer.with_cache(hit)
        reply: Json = wire.reply(answer) | {"system_fingerprint": SIMULATED_FINGERPRINT}
        if settings.receipts and event not in FAULTS and "usage" in reply:
            reply["usage"]["receipt"] = len(self.receipts)
            self.receipts.append(Receipt(question.digest, time.monotonic(), oddity not in (None, "prose")))
        return reply, {"replies": 1} | ({oddity: 1} if oddity else {}) | answer.totals | answer.cache_counts

    def _rng(self, purpose: str, question: Question) -> random.Random:
        """One generator for each purpose, so that no setting disturbs what another decides."""
        return random.Random(f"{self.settings.seed}/{purpose}/{question.digest}")

    def work(self, wire: Wire, question: Question) -> tuple[int, Json]:
        """One request of a batch. It has no connection to break, so such a fault is the server's error."""
        event = self.script.popleft() if self.script else _draw(self._fault_rng, self.settings.faults, FAULTS)
        too_long = question.tokens > (self.settings.context_tokens or math.inf)
        if too_long or event in FAULTS:
            name = "too_long" if too_long else event if event in _ERRORS else "server_error"
            self.counts[name] += 1
            return wire.error(name, None)
        reply, counts = self._answer(wire, question, event)
        self.counts.update(counts)
        return 200, reply

    def batch_event(self) -> str | None:
        script, rates = self.batch_script, self.settings.batch_faults
        return script.popleft() if script else _draw(self._fault_rng, rates, BATCH_FAULTS)

    async def _batch_route(self, api: BatchRoutes, handle: Handler, request: web.Request) -> web.StreamResponse:
        if not (self._authorized(api.wire, request) or "upload_id" in request.query):  # Gemini's stands for the key
            return self._refuse(api.wire, "unauthorized")
        try:
            outcome = await handle(request)
        except Mishap as mishap:
            if mishap.name in ("hang", "drop"):
                return await _break(request, mishap.name, b"")
            return self._refuse(api.wire, mishap.name, mishap.wait_s)
        except (ValueError, LookupError, TypeError, AttributeError):
            return self._refuse(api.wire, "malformed")
        return _json(outcome) if isinstance(outcome, dict) else outcome

    def _authorized(self, wire: Wire, request: web.Request) -> bool:
        return self.settings.api_key is None or wire.authorized(request, self.settings.api_key.strip())

    def _seen_before(self, question: Question) -> bool:
        prefix = hash((question.model, question.prefix))
        seen = prefix in self._prefixes
        self._prefixes.add(prefix)
        return seen

    async def _serve(self, seconds: float, slots: int | None) -> None:
        """With every slot taken, a request waits for the first to come free. It keeps its turn if its client leaves."""
        now = begins = time.monotonic()
        if slots:
            while len(self._slots_free_at) >= slots:
                begins = max(now, heapq.heappop(self._slots_free_at))
            heapq.heappush(self._slots_free_at, begins + seconds)
        await asyncio.sleep(begins - now + seconds)

    def _refuse(self, wire: Wire, name: str, wait_s: float | None = None) -> web.Response:
        self.counts[name] += 1
        return _error(wire, name, wait_s if self.settings.wait_hints else None)


def _given_up(reply: Json) -> Json:
    """The reply, in any wire format, with the finish reason of a server that has lost its backend."""
    for part in reply, *reply.get("choices", ()), *reply.get("candidates", ()):
        part.update({key: "network_error" for key in ("finish_reason", "stop_reason", "finishReason") if key in part})
    return reply


async def _break(request: web.Request, fault: str, body: bytes) -> web.StreamResponse:
    """The faults that are no error message."""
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


def _draw(rng: random.Random, rates: Mapping[str, float], names: tuple[str, ...]) -> str | None:
    left = rng.random()
    for name in names:
        left -= rates.get(name, 0.0)
        if left < 0:
            return name
    return None


def _error(wire: Wire, name: str, wait_s: float | None) -> web.Response:
    status, body = wire.error(name, wait_s)
    response = _json(body, status)
    if wait_s and not isinstance(wire, Gemini):  # whose hint is in the body
        response.headers["Retry-After"] = str(math.ceil(wait_s))
        response.headers["retry-after-ms"] = str(math.ceil(wait_s * 1000))
    return response


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(value), content_type="application/json")
