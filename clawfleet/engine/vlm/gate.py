"""The port through which every request is permitted and accounted for."""

import hashlib
import uuid
from dataclasses import dataclass
from typing import Protocol

from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Occasion, Reply, Request


@dataclass(frozen=True, kw_only=True)
class Ask:
    """What a gate is told of a request. All its tries share one, and they never overlap."""

    request_id: str
    occasion: Occasion
    digest: str  # of its parts
    text_bytes: int
    images: int

    @classmethod
    def of(cls, request: Request, occasion: Occasion) -> "Ask":
        parts = [part.png if isinstance(part, Image) else part.encode(errors="replace") for part in request]
        pictured = [isinstance(part, Image) for part in request]
        digest = hashlib.sha256(repr([pictured, [*map(len, parts)]]).encode() + b"".join(parts))
        return cls(
            request_id=uuid.uuid4().hex,
            occasion=occasion,
            digest=digest.hexdigest(),
            text_bytes=sum(len(part) for part, is_image in zip(parts, pictured, strict=True) if not is_image),
            images=sum(pictured),
        )


class Gate(Protocol):
    async def acquire(self, ask: Ask) -> int | Reply:
        """Waits for a permit to send once, and gives the index of the endpoint; or gives the cache's reply instead.

        Raises a `stopped` fault once the model has been stopped.
        """

    def settle(self, ask: Ask, outcome: Reply | Fault | None) -> None:
        """Returns the permit, exactly once. None means that the request was abandoned."""
