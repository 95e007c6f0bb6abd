"""A simulated model provider on loopback, for tests and benchmarks. Its scores mean nothing."""

import asyncio
import os
import socket
import threading
from collections import Counter
from contextlib import ExitStack

import uvloop
from aiohttp import web

from clawfleet.bench.mock_provider import Provider
from clawfleet.bench.mock_settings import FAULTS, ODDITIES, MockSettings
from clawfleet.errors import InputError

__all__ = ["MockServer", "MockSettings"]

_HOST = "127.0.0.1"
_BACKLOG = 4096  # a whole split may connect at once


class MockServer:
    """A context manager that serves from its own thread. Port 0 takes a free one.

    Entering it again after it has stopped brings it back on the same port, with its counts.
    """

    def __init__(self, settings: MockSettings, port: int = 0) -> None:
        if not 0 <= port <= 65535:
            raise InputError(f"simulated provider: port must be from 0 to 65535, not {port}")
        self.port = port
        self._provider = Provider(settings)
        self._cleanup = ExitStack()

    @property
    def base_url(self) -> str:
        return f"http://{_HOST}:{self.port}/v1"

    @property
    def settings(self) -> MockSettings:
        """May be replaced while the server runs."""
        return self._provider.settings

    @settings.setter
    def settings(self, settings: MockSettings) -> None:
        self._provider.settings = settings

    @property
    def counts(self) -> Counter[str]:
        """`requests`, `replies`, each fault and oddity by name, and the three token totals of the replies."""
        return self._provider.counts.copy()

    @property
    def peak_in_flight(self) -> int:
        return self._provider.peak_in_flight

    def script(self, *events: str) -> None:
        """Decides the next admitted requests, one event each: a fault, an oddity or "ok"."""
        if unknown := set(events) - {"ok", *FAULTS, *ODDITIES}:
            raise InputError(f"simulated provider: unknown event {min(unknown)!r}")
        self._provider.script.extend(events)

    def __enter__(self) -> "MockServer":
        with ExitStack() as stack:
            try:
                listener = stack.enter_context(socket.create_server((_HOST, self.port)))
            except OSError as error:
                cause = os.strerror(error.errno or 0)
                raise InputError(f"simulated provider: cannot listen on port {self.port}: {cause}") from None
            self.port = listener.getsockname()[1]
            loop = uvloop.new_event_loop()
            stack.callback(loop.close)
            thread = threading.Thread(target=loop.run_forever, name="simulated-provider", daemon=True)
            thread.start()
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)
            runner = asyncio.run_coroutine_threadsafe(self._start(listener), loop).result()
            stack.callback(lambda: asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result())
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    async def _start(self, listener: socket.socket) -> web.AppRunner:
        app = self._provider.application()
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        return runner
