"""Calling Ray actors: placing them on a node, translating Ray's errors, and batching calls.

A Ray call costs each end over a millisecond of CPU, so `RpcBatcher` sends many calls in one.
"""

import asyncio
import math
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clawfleet.engine.ports import ActorLost, EpisodeError, FleetError
from clawfleet.utils.timing import ServiceTime, report_service

RunOnNode = Callable[..., Awaitable[Any]]  # runs a function, with its arguments, on some node

RpcResult = tuple[Any, ServiceTime] | Exception
_Call = tuple[Any, asyncio.Future[RpcResult]]
_DECAY = 0.8  # of the slowest call time, per batch, so that one quick batch does not make the next too long

HOST, SERVER, SIMULATOR = "episode host", "motion server", "simulator"


@dataclass(frozen=True)
class ActorAddress:
    """What a host needs to call one actor instance."""

    name: str  # its supervisor's name, which stays the same across restarts
    actor: Any
    clock_offset_s: float  # how far its node's clock is ahead of the driver's and the hosts'


async def call_result(reference: Awaitable[Any], role: str) -> Any:
    """Awaits a Ray call. Raises `EpisodeError` if the call raised, and `ActorLost` if the actor is gone."""
    try:
        return await reference
    except RayTaskError as error:
        raise as_episode_error(role, error.cause) from None
    except RayError:
        raise ActorLost(role) from None


def as_episode_error(role: str, error: BaseException) -> EpisodeError:
    """Converts an error in an actor into one for the episode whose call caused it."""
    if isinstance(error, EpisodeError):
        return error
    if isinstance(error, FleetError):  # its message is already meant for the user
        return EpisodeError(str(error))
    return EpisodeError(f"the {role} raised {type(error).__name__}: {error}")


def is_unexpected(role: str, cause: str) -> bool:
    """Whether an episode's failure came from an error that clawfleet does not recognise, in such an actor."""
    return cause.startswith(f"the {role} raised ")


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def scratch_folder() -> Path:
    """A private folder on the caller's node, which is removed with Ray's files."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "clawfleet")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def spawn(cls: type, node: str, *args: Any, **options: Any) -> Any:
    """Starts an actor on a node. It reserves no CPU, or on a small machine some actors would never be scheduled."""
    declare: Any = ray.remote
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return declare(num_cpus=0, enable_task_events=False, scheduling_strategy=place, **options)(cls).remote(*args)


class NodeExecutor:
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


@contextmanager
def node_executor(node: str) -> Iterator[RunOnNode]:
    """Runs functions on a node, in a temporary process, so that what they import does not stay in memory."""
    executor = spawn(NodeExecutor, node)
    try:
        yield lambda *call: call_result(executor.run.remote(*call), "node")
    finally:
        ray.kill(executor)


class RpcBatcher:
    """Sends the calls of one event-loop iteration as one RPC, in order, with at most `max_in_flight` RPCs under way.

    A call's result waits for the rest of its batch, so a batch holds about `batch_s` of work at most. Batches and their
    results travel as bytes, because Ray's own pickler runs Python code for every object.
    """

    def __init__(
        self,
        send: Callable[[bytes], Awaitable[bytes]],
        role: str,
        max_in_flight: float = math.inf,
        batch_s: float = math.inf,
        clock_offset_s: float = 0.0,
    ) -> None:
        self.pace_s: Callable[[], float] = lambda: 0.0  # gives the minimum time between two RPCs
        self._paused = False
        self._send, self._role, self._clock_offset_s = send, role, clock_offset_s
        self._max_in_flight, self._batch_s = max_in_flight, batch_s
        self._waiting: deque[_Call] = deque()
        self._in_flight: set[asyncio.Task[None]] = set()
        self._call_s = 1.0  # of the slowest recent call

    async def call(self, request: Any) -> Any:
        answer = await self.submit(request)
        if isinstance(answer, Exception):
            raise answer
        value, service = answer
        shift = self._clock_offset_s
        return report_service(value, service._replace(began=service.began - shift, ended=service.ended - shift))

    def submit(self, request: Any) -> asyncio.Future[RpcResult]:
        """Queues a call without waiting for it."""
        loop = asyncio.get_running_loop()
        answer = loop.create_future()
        self._waiting.append((request, answer))
        loop.call_soon(self._dispatch)
        return answer

    def _dispatch(self) -> None:
        while self._waiting and len(self._in_flight) < self._max_in_flight and not self._paused:
            size = int(min(len(self._waiting), max(1, self._batch_s / self._call_s)))
            self._start([self._waiting.popleft() for _ in range(size)])
            if seconds := self.pace_s():
                self._paused = True
                asyncio.get_running_loop().call_later(seconds, self._resume)

    def _resume(self) -> None:
        self._paused = False
        self._dispatch()

    def _start(self, batch: list[_Call]) -> None:
        task = asyncio.create_task(self._send_batch(batch))
        self._in_flight.add(task)
        task.add_done_callback(self._batch_done)

    async def _send_batch(self, batch: list[_Call]) -> None:
        try:
            sent = self._send(pickle.dumps([request for request, _ in batch]))
            answers = pickle.loads(await call_result(sent, self._role))
        except Exception as error:  # raised again in each episode
            answers = [error] * len(batch)
        if services := [answer[1] for answer in answers if not isinstance(answer, Exception)]:
            self._call_s = max(1e-3, _DECAY * self._call_s, *(each.ended - each.began for each in services))
        for (_, future), answer in zip(batch, answers, strict=True):
            if not future.cancelled():
                future.set_result(answer)

    def _batch_done(self, task: asyncio.Task[None]) -> None:
        self._in_flight.discard(task)
        self._dispatch()
