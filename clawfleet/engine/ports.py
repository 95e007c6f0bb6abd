"""The interfaces between an episode and the rest of the fleet. In-process and Ray versions must give the same bits."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from clawfleet.engine.agent.decision import Action, Decision
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.motion.manifest import Manifest
from clawfleet.engine.records import Record
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.credentials import AccessToken
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.world.interface import View
from clawfleet.errors import RunError
from clawfleet.utils.timing import Span


class EpisodeError(Exception):
    """This episode cannot go on, and is left unfinished. Other episodes are not affected."""


class ReplayDiverged(EpisodeError):
    """A resumed episode's agent no longer asks or decides as its journal says."""


class FleetError(RunError):
    """A part that many episodes need has failed for good. The run ends, and can be resumed."""


class ActorLost(Exception):
    """An actor died or cannot be reached. Its episodes are run again from their journals."""

    def __init__(self, role: str) -> None:
        super().__init__(role)
        self.role = role

    def __str__(self) -> str:
        return f"the {self.role} died"


@dataclass(frozen=True)
class JobSuccess:
    result: Any  # what the task's `run_episode` returned


@dataclass(frozen=True)
class JobFailure:
    """Why a job was left unfinished."""

    cause: str
    lost: str | None = None  # the role of an actor that died, in which case the job can be run again
    diverged: bool = False  # the cause is a `ReplayDiverged`


JobResult = JobSuccess | JobFailure


@dataclass(frozen=True, kw_only=True)
class MotionSetup:
    """What a motion server loads."""

    manifest: Manifest
    precision: str
    device: str
    threads: int
    solver_steps: int | None = None


@dataclass(frozen=True)
class MotionChecks:
    """The results of a motion server's start-up checks."""

    results: dict[str, Any]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class ChunkRequest:
    seed: int
    episode_key: str
    step: int
    action: Action
    state: MotionState


@dataclass(frozen=True, kw_only=True)
class Chunk:
    xb_world_75: np.ndarray  # (15, 75)
    state: MotionState
    batch_size: int


@dataclass(frozen=True, kw_only=True)
class SimulatorCheck:
    """What a simulator measured at start-up."""

    renderer: str = ""
    world_bytes: int = 0  # the memory for each further live episode
    scene_bytes: int = 0  # the most memory for a further scene


class Simulator:
    """A task's simulator. It holds the worlds of many episodes, and is called from one thread.

    Subclasses define `step(job_id, ...)`, and `open(job_id, ...)` if a world has state. The other arguments and the
    results are the task's own, and must be picklable.
    """

    renderer = ""
    threads: int | None = 1  # that a call keeps busy, or None if that is unknown

    def measure(self, sample: Episode) -> SimulatorCheck:
        """Loads what is slow to load before any model call is paid for. No hang timeout applies to it."""
        return SimulatorCheck(renderer=self.renderer)

    def check(self, job_id: int, sample: Episode) -> None:
        """Called after an unexplained error. If it raises too, the simulator is restarted."""

    def close(self, job_id: int) -> None:
        """Frees the job's world, if it has one."""

    def shut_down(self) -> None:
        """Frees everything."""


class SimulatorPort(Protocol):
    """An episode's access to the methods of its `Simulator` that have these names."""

    async def open(self, job_id: int, *args: Any) -> Any: ...

    async def step(self, job_id: int, *args: Any) -> Any: ...

    async def close(self, job_id: int) -> None: ...


class MotionPort(Protocol):
    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        """Returns the first motion state, and the pose to spawn in."""

    async def generate(self, request: ChunkRequest) -> Chunk: ...


class JournalPort(Protocol):
    async def append(self, record: Record) -> None:
        """Returns once the record is on disk. A `Step` record also ends the step."""

    async def end_step(self) -> None:
        """Ends a step that has no record of its own. Progress and budgets count steps."""

    def replaying(self, step: int | None) -> None:
        """Names the finished step that the agent is about to decide again. None ends the replay."""

    def printed(self, text: str) -> None:
        """Keeps what the agent has printed."""

    def drifted(self, metres: float) -> None:
        """Reports how far a resumed episode's replayed body is from where its journal has it."""


class DriverClient(Protocol):
    """The driver's interface for episodes. It admits their model requests and writes their journals."""

    async def acquire(self, run_id: int, info: RequestInfo) -> int | Reply:
        """Waits for a permit, and returns the index of the endpoint to use, or else a cached reply."""

    def settle(self, run_id: int, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        """Returns the permit. None means that the request was abandoned."""

    async def keep(self, run_id: int, info: RequestInfo, reply: Reply) -> Reply:
        """Caches a reply that has passed its checks, and returns the reply to use."""

    def stop_model(self, run_id: int, cause: str) -> None: ...

    async def relay(self, run_id: int, request: Request, context: RequestContext) -> Reply | Fault:
        """Has the driver send the request, through a file queue or a provider's batch API."""

    async def token(self, run_id: int, rejected: int | None) -> AccessToken:
        """The current token of a model whose tokens expire. `rejected` is the serial number of one to replace."""

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None:
        """Appends an encoded record, which may be empty, to the job's journal, and syncs it."""

    async def decide(self, job_id: int, step: int, view: View) -> Decision:
        """Asks the agent of a `remote` job. A resumed episode asks again from step 0."""

    def log(self, job_id: int, text: str) -> None:
        """Adds what the episode's agent has printed to the episode's log."""

    def note(self, span: Span) -> None:
        """Adds a timed call to the run's timeline."""

    def drifted(self, job_id: int, metres: float) -> None: ...
