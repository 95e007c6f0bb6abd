"""Many calls to an actor in one Ray call, which costs each end over a millisecond of CPU.

A lot and its answers travel as bytes: Ray's own pickler runs Python code for every object.
"""

import asyncio
import math
import pickle
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

from clawfleet.actors.plumbing import result
from clawfleet.engine.timing import Service, served

Answer = tuple[Any, Service] | Exception
_Call = tuple[Any, asyncio.Future[Answer]]
_FADING = 0.8  # for each lot, so that one of quick calls does not make the next too long


class Lots:
    """Calls leave in order: those of one turn of the loop together, and those that find `ahead` lots under way later.

    A call's answer waits for the rest of its lot, so a lot holds about `seconds` of work at most.
    """

    def __init__(
        self,
        send: Callable[[bytes], Awaitable[bytes]],
        actor: str,
        ahead: float = math.inf,
        seconds: float = math.inf,
        clock_ahead_s: float = 0.0,
    ) -> None:
        self.pace_s: Callable[[], float] = lambda: 0.0  # gives the least time between two lots
        self._resting = False
        self._send, self._actor, self._clock_ahead_s = send, actor, clock_ahead_s
        self._ahead, self._seconds = ahead, seconds
        self._waiting: deque[_Call] = deque()
        self._under_way: set[asyncio.Task[None]] = set()
        self._call_s = 1.0  # of the slowest recent call

    async def call(self, request: Any) -> Any:
        answer = await self.post(request)
        if isinstance(answer, Exception):
            raise answer
        value, service = answer
        shift = self._clock_ahead_s
        return served(value, service._replace(began=service.began - shift, ended=service.ended - shift))

    def post(self, request: Any) -> asyncio.Future[Answer]:
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        self._waiting.append((request, answer))
        loop.call_soon(self._dispatch)
        return answer

    def _dispatch(self) -> None:
        while self._waiting and len(self._under_way) < self._ahead and not self._resting:
            size = int(min(len(self._waiting), max(1, self._seconds / self._call_s)))
            self._start([self._waiting.popleft() for _ in range(size)])
            if seconds := self.pace_s():
                self._resting = True
                asyncio.get_running_loop().call_later(seconds, self._rested)

    def _rested(self) -> None:
        self._resting = False
        self._dispatch()

    def _start(self, lot: list[_Call]) -> None:
        task = asyncio.create_task(self._deliver(lot))
        self._under_way.add(task)
        task.add_done_callback(self._delivered)

    async def _deliver(self, lot: list[_Call]) -> None:
        try:
            sent = self._send(pickle.dumps([request for request, _ in lot]))
            answers = pickle.loads(await result(sent, self._actor))
        except Exception as error:  # raised again in each episode
            answers = [error] * len(lot)
        if services := [answer[1] for answer in answers if not isinstance(answer, Exception)]:
            self._call_s = max(1e-3, _FADING * self._call_s, *(each.ended - each.began for each in services))
        for (_, future), answer in zip(lot, answers, strict=True):
            if not future.cancelled():
                future.set_result(answer)

    def _delivered(self, task: asyncio.Task[None]) -> None:
        self._under_way.discard(task)
        self._dispatch()
