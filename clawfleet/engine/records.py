"""The records that an episode writes to its journal, and `EpisodeLog`, which is a whole journal in memory.

These classes are the stored format: their lowercased names, and the field names of every class nested in them, are
written as they are.
"""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from clawfleet.engine.agent.decision import Decision, RequestStage
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.world.interface import Poses, Spawn, StepResult, View


@dataclass(frozen=True, kw_only=True)
class Start:
    """The first record: the episode, its settings and its initial state."""

    episode: Episode
    max_steps: int
    metrics: bool  # contact queries can change a trajectory, so a replay must make the same ones
    scoring: ScoringConfig
    replay: dict[str, Any] | None  # the sections of a replay manifest that describe the world; None for bullet
    initial_xb_world_75: np.ndarray
    state: MotionState
    spawn: Spawn
    settings_digest: str | None = None


@dataclass(frozen=True, kw_only=True)
class Call:
    """One model request that got a reply."""

    step: int
    stage: RequestStage
    attempt: int  # from 0
    prompt_chars: int
    prompt_sha256: str
    reply: Reply
    settings_digest: str | None = None  # a model config may be corrected between the start and the first call


@dataclass(frozen=True, kw_only=True)
class Move:
    """The motion that a step generated, and what came of simulating it."""

    chunk: np.ndarray  # (15, 75) xb_world_75
    state: MotionState  # after the chunk
    played: StepResult
    batch_size: int
    motion_s: float  # times include queueing
    world_s: float


@dataclass(frozen=True, kw_only=True)
class Step:
    """The agent's decision, and its result."""

    step: int
    decision: Decision
    agent_s: float
    move: Move | None  # None for a Stop


Record = Start | Call | Step


@dataclass
class EpisodeLog:
    start: Start
    calls: list[Call] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.steps) == self.start.max_steps or (bool(self.steps) and self.steps[-1].move is None)

    @property
    def profile(self) -> str:
        """The profile name for the release's file formats. Its suffix marks files made from simulated replies."""
        simulated = any(call.reply.simulated for call in self.calls)
        return self.start.scoring.profile + ("_simulated" if simulated else "")

    @property
    def moves(self) -> list[Move]:
        return [step.move for step in self.steps if step.move]

    @property
    def views(self) -> list[View]:
        """At the reset, then after each move: decision n saw view n."""
        return [self.start.spawn.view, *(move.played.view for move in self.moves)]

    @property
    def generated(self) -> np.ndarray:
        """(T, 75): every chunk, joined."""
        return np.concatenate([np.empty((0, 75), np.float32), *(move.chunk for move in self.moves)])

    @property
    def poses(self) -> Poses:
        """Every simulated frame, without the reset."""
        parts = [self.start.spawn.poses, *(move.played.poses for move in self.moves)]
        return Poses(**{f.name: np.concatenate([getattr(p, f.name) for p in parts])[1:] for f in fields(Poses)})
