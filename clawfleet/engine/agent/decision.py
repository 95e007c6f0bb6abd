"""The types that the episode loop and the agents share: an action, a decision, and the agent and model interfaces."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from clawfleet.engine.vlm.messages import Reply, Request
from clawfleet.engine.world.interface import View

RequestStage = str  # "planner" or "verifier" in HumanCLAW; other tasks choose their own names
# How the release's parser misread a reply: it took another action than the written one, or guessed at an unclear name.
Misreading = Literal["other_action", "guess"]
# Why a tool agent's episode ended with no action: it replied without a call, or too many replies led to no action.
EarlyEnd = Literal["turn_ended", "attempts_used"]


@dataclass(frozen=True, kw_only=True)
class Action:
    """A motion skill with its parameters, or a Stop."""

    skill: str
    cond: float | list[float] | None  # the skill's parameters, as the motion model takes them
    action_name: str  # in its canonical spelling, such as "Turn<left><30>"
    action_id: int | None = None  # as the release records it: None for the actions with ids 0 to 3

    @property
    def text(self) -> str:
        return self.action_name if self.action_id is None else f"action id {self.action_id}: {self.action_name}"

    @property
    def is_stop(self) -> bool:
        return self.skill == "stand"


@dataclass(frozen=True, kw_only=True)
class Exchange:
    """The prompt and response of a stage's last attempt, as they are written to the step file."""

    stage: RequestStage
    prompt: str
    response: dict[str, Any] | str  # the parsed object, or the raw text when every attempt was unusable
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Decision:
    """What an agent decided in one step. It is stored in the journal, so its field names are a file format."""

    action: Action
    proposed: Action
    visible_state: Any  # what the planner says it sees, unvalidated; FindSR reads it
    route: str | None = None  # the verifier's route, if it was asked
    fallback: RequestStage | None = None  # the stage that ran out of attempts
    salvaged: bool = False  # the planner's JSON was broken, and an object nested in it was read as the reply
    misreadings: list[Misreading] = field(default_factory=list)  # at most one for each stage
    exchanges: list[Exchange] = field(default_factory=list)
    rejections: list[str] | None = None  # a tool agent's: the error for each call that was rejected in this step
    early_end: EarlyEnd | None = None  # then `action` is a Stop that the agent did not choose

    @property
    def is_active_stop(self) -> bool:
        """Whether the agent itself declared the task done, which Nav and Interact require."""
        return self.action.is_stop and not self.early_end


class EpisodeModel(Protocol):
    """The model as one episode's agent calls it. The agent must let a `Fault` propagate."""

    async def ask(self, stage: RequestStage, request: Request) -> Reply: ...

    async def pause(self, seconds: float) -> None:
        """Waits before the next attempt after an unusable answer."""


class EpisodeAgent(Protocol):
    """What the episode loop calls at each step. Each episode has its own instance.

    Decisions must depend only on the views and replies so far, because an episode is resumed by replaying them.
    """

    async def decide(self, view: View) -> Decision: ...
