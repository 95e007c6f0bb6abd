"""Helpers for tests that put a client in front of a loopback server."""

import asyncio
from contextlib import asynccontextmanager

from aiohttp import web

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.vlm.providers.batch import batch_api
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.retry import RetryingClient

QUESTION = ("Give a mid_level_goal.", Image(b"ego image"))
KEY = "sk-test-0123456789abcdef"
APIS = {name: batch_api(name) for name, backend in BACKENDS.items() if backend.batch_class}
FIELDS = {"backend": "openai_compatible", "model": "m", "max_tokens": 1200, "temperature": 0, "response_format": None}


def completion(content="{}", finish_reason="stop", **message):
    return {"choices": [{"message": {"content": content, **message}, "finish_reason": finish_reason}]}


def as_recorded(usage):
    """The counts that the release has too."""
    names = ("input_tokens", "visible_output_tokens", "reasoning_tokens", "total_tokens")
    return usage and {name: getattr(usage, name) for name in names}


class RecordingPermits:
    """Permits `limit` requests, then stops the model."""

    def __init__(self, limit=10_000):
        self.limit = limit
        self.acquired = 0
        self.outcomes = []

    async def acquire(self, ask):
        if self.acquired == self.limit:
            raise Fault("stopped", "no permits are left")
        self.acquired += 1
        return 0

    def settle(self, ask, outcome):
        self.outcomes.append(outcome)


@asynccontextmanager
async def connected(base_url=None, permits=None, relay=None, **fields):
    """A client, whose every permit must have come back by the end."""
    permits = permits or RecordingPermits()
    client = RetryingClient(ModelConfig(**FIELDS | fields, base_url=base_url), permits, relay)
    try:
        yield client
    finally:
        await client.close()
        assert len(permits.outcomes) == permits.acquired


@asynccontextmanager
async def serving(handler, tls=None):
    """The base URL of a server that gives every request to `handler`."""
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True), shutdown_timeout=0.05)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
    try:
        yield f"http{'s' if tls else ''}://127.0.0.1:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


async def until(condition):
    while not condition():  # noqa: ASYNC110 (the server runs on another thread)
        await asyncio.sleep(0.005)


class ClientModel:
    """An agent's port to a client, keeping the replies."""

    def __init__(self, client):
        self.client = client
        self.replies = []

    async def ask(self, stage, request):
        self.replies.append(await self.client.ask(request))
        return self.replies[-1]

    async def pause(self, seconds):
        await asyncio.sleep(seconds)
