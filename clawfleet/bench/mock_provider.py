"""The simulated provider's routes: chat completions, with latency, limits and faults."""

import asyncio
import hashlib
import heapq
import math
import random
import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson
from aiohttp import web

from clawfleet.bench.mock_limit import RateLimit
from clawfleet.bench.mock_replies import PROSE, answer
from clawfleet.bench.mock_settings import FAULTS, ODDITIES, MockSettings
from clawfleet.engine.vlm.chat import SIMULATED_FINGERPRINT

MODEL = "simulated"

_IMAGE_TOKENS = 256  # 448 x 448 pixels in patches of 28
_CHARS_PER_TOKEN = 4
_GATEWAY_PAGE = "<html><head><title>502 Bad Gateway</title></head><body><h1>Bad Gateway</h1></body></html>"
_ERRORS = {
    "server_error": (500, "server_error", "The simulated server failed."),
    "throttle": (429, "rate_limit_exceeded", "The simulated rate limit was reached."),
    "quota": (429, "insufficient_quota", "The simulated quota is used up."),
    "unauthorized": (401, "invalid_api_key", "The simulated provider does not accept this API key."),
    "malformed": (400, "invalid_request_error", "Expected a JSON chat-completions request, without streaming."),
}


@dataclass(frozen=True)
class _Question:
    model: str
    prompt: str
    images: int
    max_tokens: int | None
    digest: str


class Provider:
    def __init__(self, settings: MockSettings) -> None:
        self.settings = settings
        self.script: deque[str] = deque()
        self.counts: Counter[str] = Counter()
        self.in_flight = 0
        self.peak_in_flight = 0
        self._fault_rng = random.Random(f"{settings.seed}/faults")
        self._limit = RateLimit()
        self._slots_free_at: list[float] = []  # a heap

    def application(self) -> web.Application:
        app = web.Application(client_max_size=64 << 20)
        app.router.add_post("/v1/chat/completions", self._complete)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/health", self._health)
        return app

    async def _health(self, request: web.Request) -> web.Response:
        return _json({"status": "ok"})

    async def _models(self, request: web.Request) -> web.Response:
        if not self._authorized(request):
            return _error("unauthorized")
        return _json(
            {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "clawfleet"}]}
        )

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            return await self._respond(request, await request.read())
        finally:
            self.in_flight -= 1

    async def _respond(self, request: web.Request, body: bytes) -> web.StreamResponse:
        settings = self.settings
        self.counts["requests"] += 1
        revoked = settings.revoke_after is not None and self.counts["requests"] > settings.revoke_after
        if revoked or not self._authorized(request):
            return self._refuse("unauthorized")
        if (question := _read_question(body)) is None:
            return self._refuse("malformed")
        if wait_s := self._limit.wait_s(settings.requests_per_s, time.monotonic()):
            return self._refuse("throttle", wait_s)
        event = self.script.popleft() if self.script else _draw(self._fault_rng, settings.faults, FAULTS)
        if event in _ERRORS:
            return self._refuse(event, 1.0 if event == "throttle" else None)

        # One generator for each purpose, so that no setting disturbs what another decides.
        def rng(purpose: str) -> random.Random:
            return random.Random(f"{settings.seed}/{purpose}/{question.digest}")

        oddity = event if event in ODDITIES else _draw(rng("oddity"), settings.oddities, ODDITIES)
        completion = _completion(question, rng("answer"), oddity)
        await self._serve(settings.latency_s * rng("latency").lognormvariate(0, settings.latency_sigma), settings.slots)
        if event in FAULTS:
            self.counts[event] += 1
            return await _break(request, event, orjson.dumps(completion))
        self.counts.update(["replies", oddity] if oddity else ["replies"])
        self.counts.update(completion["usage"])
        return _json(completion)

    def _authorized(self, request: web.Request) -> bool:
        key = self.settings.api_key
        return key is None or request.headers.get("Authorization") == f"Bearer {key.strip()}"

    async def _serve(self, seconds: float, slots: int | None) -> None:
        """With every slot taken, a request waits for the first to come free. It keeps its turn if its client leaves."""
        now = begins = time.monotonic()
        if slots:
            while len(self._slots_free_at) >= slots:
                begins = max(now, heapq.heappop(self._slots_free_at))
            heapq.heappush(self._slots_free_at, begins + seconds)
        await asyncio.sleep(begins - now + seconds)

    def _refuse(self, name: str, wait_s: float | None = None) -> web.Response:
        self.counts[name] += 1
        response = _error(name)
        if wait_s:
            response.headers["Retry-After"] = str(math.ceil(wait_s))
            response.headers["retry-after-ms"] = str(math.ceil(wait_s * 1000))
        return response


def _read_question(body: bytes) -> _Question | None:
    try:
        fields = orjson.loads(body)
        parts: list[dict[str, Any]] = []
        for message in fields["messages"]:
            content = message["content"]
            parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
        prompt = "\n".join(part["text"] for part in parts if part["type"] == "text")
        images = sum(part["type"] == "image_url" for part in parts)
        model, cap = fields["model"], fields.get("max_completion_tokens", fields.get("max_tokens"))
        digest = hashlib.sha256(orjson.dumps([model, parts], option=orjson.OPT_SORT_KEYS)).hexdigest()
    except (ValueError, LookupError, TypeError):
        return None
    sound = parts and isinstance(model, str) and (cap is None or (isinstance(cap, int) and cap > 0))
    return _Question(model, prompt, images, cap, digest) if sound and not fields.get("stream") else None


def _completion(question: _Question, rng: random.Random, oddity: str | None) -> dict[str, Any]:
    text = PROSE if oddity == "prose" else answer(question.prompt, rng)
    limit = question.max_tokens and question.max_tokens * _CHARS_PER_TOKEN
    reason = "stop"
    if oddity == "refusal":
        text, reason = "", "content_filter"
    elif oddity == "truncated":  # as a model does in JSON mode when it loses its way: spaces up to the cap
        text, reason = text[: len(text) // 2].ljust(min(limit or 4096, 1 << 20))[:limit], "length"
    elif limit and len(text) > limit:
        text, reason = text[:limit], "length"
    given = math.ceil(len(question.prompt) / _CHARS_PER_TOKEN) + _IMAGE_TOKENS * question.images
    written = math.ceil(len(text) / _CHARS_PER_TOKEN)
    return {
        "id": f"chatcmpl-{question.digest[:24]}",
        "object": "chat.completion",
        "created": 0,
        "model": question.model,
        "system_fingerprint": SIMULATED_FINGERPRINT,
        "choices": [{"index": 0, "message": {"role": "assistant", "content": text or None}, "finish_reason": reason}],
        "usage": {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written},
    }


async def _break(request: web.Request, fault: str, body: bytes) -> web.StreamResponse:
    """The faults that are no error message."""
    if fault == "html":
        return web.Response(status=502, text=_GATEWAY_PAGE, content_type="text/html")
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


def _error(name: str) -> web.Response:
    status, code, message = _ERRORS[name]
    return _json({"error": {"message": message, "type": code, "param": None, "code": code}}, status)


def _json(value: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(value), content_type="application/json")
