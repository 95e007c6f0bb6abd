"""Agents that live in the driver's process or beyond it, such as a local policy or an outside program.

Their episodes run on the fleet like any other. At each step the episode sends its view to the driver, and awaits the
decision of the run's `AgentController`.
"""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.ports import DriverClient, JobResult
from clawfleet.engine.runner import Job
from clawfleet.engine.world.interface import View


class AgentController(ABC):
    """Decides for the episodes of one or more runs. Its methods are called on the driver's event loop."""

    # Whether a resumed episode can be replayed to it from step 0. If not, an unfinished episode starts afresh.
    resumable = True

    async def start(self, driver: DriverClient) -> None:  # noqa: B027
        """Called once, while the fleet starts. An `EpisodeError` or `FleetError` stops the launch."""

    def may_start(self) -> bool:
        """Whether there is room for one more live episode, as there must be if it has none."""
        return True

    async def run_job(self, job: Job, run_on_fleet: Callable[[Job], Awaitable[JobResult]]) -> JobResult:
        """Surrounds one attempt at an episode. A `JobSuccess` holds the last view, and is scored once this returns."""
        return await run_on_fleet(job)

    @abstractmethod
    async def decide(self, job_id: int, step: int, view: View) -> Decision:
        """Raising `EpisodeError` leaves the episode unfinished."""

    async def close(self) -> None:  # noqa: B027
        """Called once, however the launch ends, and even if `start` was not."""
