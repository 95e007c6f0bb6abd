"""Helpers for both ends of an actor call."""

import asyncio
from collections.abc import Awaitable
from typing import Any, Generic, TypeVar

from ray.exceptions import RayError, RayTaskError

from clawfleet.engine.ports import ActorLost, EpisodeError, FleetError

T = TypeVar("T")


class Outbox(Generic[T]):
    """Messages pile up while the last lot travels, and leave together, in order."""

    def __init__(self) -> None:
        self._messages: list[T] = []
        self._due = False
        self._taker: asyncio.Future[None] | None = None

    def put(self, message: T) -> None:
        self._messages.append(message)
        self.wake()

    def enclose(self, message: T) -> None:
        """It leaves with the next lot, and causes no call of its own."""
        self._messages.append(message)

    def wake(self) -> None:
        """Lets `drain` return, even empty-handed."""
        self._due = True
        self._release()

    async def drain(self) -> list[T]:
        """One that is still waiting gives way to this one, and returns nothing."""
        self._release()
        taker = self._taker = asyncio.get_running_loop().create_future()
        await (asyncio.sleep(0) if self._due else taker)
        if taker is not self._taker:
            return []
        messages, self._messages, self._due = self._messages, [], False
        return messages

    def _release(self) -> None:
        if self._taker and not self._taker.done():
            self._taker.set_result(None)


async def result(reference: Awaitable[Any], actor: str) -> Any:
    """The result of a call, with Ray's errors told apart: one call raised, or the actor is gone."""
    try:
        return await reference
    except RayTaskError as error:
        raise blame(actor, error.cause) from None
    except RayError:
        raise ActorLost(actor) from None


def blame(actor: str, error: BaseException) -> EpisodeError:
    """What an episode is told of an error in an actor."""
    if isinstance(error, EpisodeError):
        return error
    if isinstance(error, FleetError):  # worded for the user already
        return EpisodeError(str(error))
    return EpisodeError(f"the {actor} raised {type(error).__name__}: {error}")


def is_unexpected(actor: str, cause: str) -> bool:
    """Whether an episode's failure came from an error in that actor which clawfleet has no explanation for."""
    return cause.startswith(f"the {actor} raised ")
