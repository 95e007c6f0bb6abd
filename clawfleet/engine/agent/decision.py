"""What an agent is shown and what it decides."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from clawfleet.engine.vlm.messages import Reply, Request
from clawfleet.engine.world.interface import View

RequestStage = str  # "planner" or "verifier" in HumanCLAW; other tasks choose their own names
# Of the release's parser: it read another action than the one that was written, or guessed at an unclear name.
Misreading = Literal["other_action", "guess"]


@dataclass(frozen=True, kw_only=True)
class Action:
    skill: str
    cond: float | list[float] | None
    action_name: str  # canonical
    action_id: int | None = None  # the stored id

    @property
    def text(self) -> str:
        return self.action_name if self.action_id is None else f"action id {self.action_id}: {self.action_name}"

    @property
    def is_stop(self) -> bool:
        return self.skill == "stand"


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """The last attempt of one stage, as a step file holds it."""

    stage: RequestStage
    prompt: str
    response: dict[str, Any] | str  # the parsed object, or the raw text when every attempt was unusable
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Decision:
    action: Action
    proposed: Action
    visible_state: Any  # the planner's field, unchecked; FindSR reads it
    route: str | None = None  # the verifier's route, if it was asked
    fallback: RequestStage | None = None  # the stage that ran out of attempts
    salvaged: bool = False  # a broken planner reply whose inner object was read as the reply
    misreadings: list[Misreading] = field(default_factory=list)  # at most one for each stage
    exchanges: list[Exchange] = field(default_factory=list)


class EpisodeModel(Protocol):
    """An episode's line to its model. A `Fault` passes through the agent untouched."""

    async def ask(self, stage: RequestStage, request: Request) -> Reply: ...

    async def pause(self, seconds: float) -> None:
        """The protocol's pause before another attempt."""


class EpisodeAgent(Protocol):
    """One per episode. Its decisions are a pure function of the views and replies so far, which is what resumes it."""

    async def decide(self, view: View) -> Decision: ...
