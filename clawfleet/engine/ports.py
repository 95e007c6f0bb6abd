"""What an episode needs from outside. In-process and Ray versions of each must give the same bits."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from clawfleet.engine.agent.decision import Action
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.motion.manifest import Manifest
from clawfleet.engine.records import Record
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.timing import Span
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Occasion, Reply, Request
from clawfleet.engine.world.readings import Played, Spawn
from clawfleet.errors import RunError


class EpisodeError(Exception):
    """This episode cannot go on, and is left unfinished. Its neighbours can."""


class FleetError(RunError):
    """A part that many episodes need is gone for good. The run ends, and can be resumed."""


class ActorLost(Exception):
    """An actor died or is out of reach. Its episodes go on from their journals."""

    def __init__(self, role: str) -> None:
        super().__init__(role)
        self.role = role

    def __str__(self) -> str:
        return f"the {self.role} died"


@dataclass(frozen=True, kw_only=True)
class MotionSetup:
    manifest: Manifest
    precision: str
    device: str
    threads: int
    solver_steps: int | None = None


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
class Trial:
    """What a simulator found at start-up."""

    renderer: str
    world_bytes: int = 0  # for each further live episode
    scene_bytes: int = 0  # for a further scene, at most


@dataclass(frozen=True)
class MotionChecks:
    """What a motion server found at start-up."""

    results: dict[str, Any]
    warnings: list[str]


class Endpoint(Protocol):
    async def ask(self, request: Request, occasion: Occasion) -> Reply: ...


class Motion(Protocol):
    async def begin(self, episode: Episode) -> tuple[MotionState, np.ndarray]:
        """The first motion state, and the pose to spawn in."""

    async def generate(self, request: ChunkRequest) -> Chunk: ...


class Worlds(Protocol):
    """A simulator: one world for each job that it has opened."""

    async def open(self, job_id: int, episode: Episode, initial: np.ndarray, contacts: bool) -> Spawn: ...

    async def play(self, job_id: int, chunk: np.ndarray, render: bool) -> Played: ...

    async def close(self, job_id: int) -> None: ...


class Journal(Protocol):
    async def append(self, record: Record) -> None:
        """Returns once the record is on disk."""

    def drifted(self, metres: float) -> None: ...


class Desk(Protocol):
    """The driver, as the episodes see it: one gate for each run, and the only writer of files."""

    async def acquire(self, run_id: int, ask: Ask) -> int | Reply: ...

    def settle(self, run_id: int, ask: Ask, outcome: Reply | Fault | None) -> None: ...

    async def keep(self, run_id: int, ask: Ask, reply: Reply) -> Reply:
        """Caches a reply that has passed its checks, and gives the one to use."""

    def stop_model(self, run_id: int, cause: str) -> None: ...

    async def relay(self, run_id: int, request: Request, occasion: Occasion) -> Reply | Fault:
        """One exchange with the run's file queue."""

    async def store(self, job_id: int, record: bytes, ends_step: bool) -> None: ...

    def note(self, span: Span) -> None: ...

    def drifted(self, job_id: int, metres: float) -> None:
        """A resumed episode's replayed body was this far from where its journal has it."""
