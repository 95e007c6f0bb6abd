"""Helpers for both ends of an actor call."""

import asyncio
from collections.abc import Awaitable
from typing import Any, Generic, TypeVar

from ray.exceptions import RayError, RayTaskError

from clawfleet.engine.ports import EpisodeError, FleetError

T = TypeVar("T")


class Outbox(Generic[T]):
    """Messages pile up while the last lot travels, and leave together, in order."""

    def __init__(self) -> None:
        self._messages: list[T] = []
        self._filled = asyncio.Event()

    def put(self, message: T) -> None:
        self._messages.append(message)
        self._filled.set()

    def enclose(self, message: T) -> None:
        """It leaves with the next lot, and causes no call of its own."""
        self._messages.append(message)

    def wake(self) -> None:
        """Lets a waiting `drain` return empty-handed."""
        self._filled.set()

    async def drain(self) -> list[T]:
        await self._filled.wait()
        self._filled.clear()
        messages, self._messages = self._messages, []
        return messages


async def result(reference: Awaitable[Any], actor: str) -> Any:
    """The result of a call, with Ray's errors told apart: one call raised, or the actor is gone."""
    try:
        return await reference
    except RayTaskError as error:
        if isinstance(error.cause, EpisodeError | FleetError):
            raise error.cause from None
        raise EpisodeError(f"the {actor} raised {type(error.cause).__name__}: {error.cause}") from None
    except RayError as error:
        raise FleetError(f"the {actor} died: {str(error).strip().splitlines()[-1]}") from None
