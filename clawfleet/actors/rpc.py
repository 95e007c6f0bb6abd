"""Helpers for both ends of an actor call.

Putting an actor on a given node, and running a function there.

Many calls to an actor in one Ray call, which costs each end over a millisecond of CPU.

A lot and its answers travel as bytes: Ray's own pickler runs Python code for every object.
"""

import asyncio
import math
import pickle
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from clawfleet.engine.ports import ActorLost, EpisodeError, FleetError
from clawfleet.utils.timing import ServiceTime, report_service

T = TypeVar("T")


async def call_result(reference: Awaitable[Any], actor: str) -> Any:
    """The result of a call, with Ray's errors told apart: one call raised, or the actor is gone."""
    try:
        return await reference
    except RayTaskError as error:
        raise as_episode_error(actor, error.cause) from None
    except RayError:
        raise ActorLost(actor) from None


def as_episode_error(actor: str, error: BaseException) -> EpisodeError:
    """What an episode is told of an error in an actor."""
    if isinstance(error, EpisodeError):
        return error
    if isinstance(error, FleetError):  # worded for the user already
        return EpisodeError(str(error))
    return EpisodeError(f"the {actor} raised {type(error).__name__}: {error}")


def is_unexpected(actor: str, cause: str) -> bool:
    """Whether an episode's failure came from an error in that actor which clawfleet has no explanation for."""
    return cause.startswith(f"the {actor} raised ")


RunOnNode = Callable[..., Awaitable[Any]]  # takes a function and its arguments


def this_node() -> str:
    return ray.get_runtime_context().get_node_id()


def live_nodes() -> dict[str, dict[str, Any]]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def scratch_folder() -> Path:
    """On the caller's node, among the files of its Ray."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "clawfleet")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def spawn(cls: type, node: str, *args: Any, **options: int) -> Any:
    """No CPU is reserved: on a small machine some actors would never be scheduled."""
    declare: Any = ray.remote
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return declare(num_cpus=0, enable_task_events=False, scheduling_strategy=place, **options)(cls).remote(*args)


class NodeExecutor:
    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(*args)


@contextmanager
def node_executor(node: str) -> Iterator[RunOnNode]:
    """A process of its own there, which takes with it whatever the errands import."""
    visitor = spawn(NodeExecutor, node)
    try:
        yield lambda *call: call_result(visitor.run.remote(*call), "node")
    finally:
        ray.kill(visitor)


RpcResult = tuple[Any, ServiceTime] | Exception
_Call = tuple[Any, asyncio.Future[RpcResult]]
_FADING = 0.8  # for each lot, so that one of quick calls does not make the next too long


class RpcBatcher:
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
        return report_service(value, service._replace(began=service.began - shift, ended=service.ended - shift))

    def post(self, request: Any) -> asyncio.Future[RpcResult]:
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
            answers = pickle.loads(await call_result(sent, self._actor))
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


HOST, SERVER, SIMULATOR = "episode host", "motion server", "simulator"


@dataclass(frozen=True)
class ActorAddress:
    post: str
    actor: Any
    clock_offset_s: float  # its node's clock, of the driver's and the hosts'
