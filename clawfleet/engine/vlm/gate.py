"""The port through which every request is permitted and accounted for."""

from typing import Protocol

from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply


class Gate(Protocol):
    async def acquire(self) -> None:
        """Wait for a permit to send one request. Raises a `stopped` fault once the model has been stopped."""

    def settle(self, outcome: Reply | Fault | None) -> None:
        """Return the permit, exactly once. None means that the request was abandoned."""
