"""What an agent of the user's own implements. Its classes are public."""

import re
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from clawfleet.engine.agent.actions import DeclaredActions

_NUMBER = r"<\d+(\.\d+)?>"
_FORMS = {
    "Walk<forward><slow, normal or fast>": "Walk<forward><(slow|normal|fast)>",
    "Stop/Stand": "Stop/Stand",
    "Turn<left or right><DEGREES>": f"Turn<(left|right)>{_NUMBER}",
    "Climb upstairs<normal>": "Climb upstairs<normal>",
    "Sit down<METRES>": f"Sit down{_NUMBER}",
    "Step back<METRES>": f"Step back{_NUMBER}",
    "Side step<left or right><METRES>": f"Side step<(left|right)>{_NUMBER}",
    "Walk downstairs<normal>": "Walk downstairs<normal>",
}
_ACTION = re.compile("|".join(_FORMS.values()), re.IGNORECASE | re.ASCII)
_DECLARED: ContextVar[DeclaredActions] = ContextVar("declared", default=())  # runs with other weights share a process


@contextmanager
def allow_declared_actions(declared: DeclaredActions) -> Iterator[None]:
    """Within it, a `Choice` may also name these."""
    token = _DECLARED.set(declared)
    try:
        yield
    finally:
        _DECLARED.reset(token)


class AskFunction(Protocol):
    def __call__(self, *parts: str | bytes) -> Awaitable[str]: ...


@dataclass(frozen=True, kw_only=True)
class Observation:
    """All that an agent is told."""

    goal: str
    image: bytes  # the ego view, as a PNG
    step: int  # from 0
    seed: int  # of the episode, for an agent that draws random numbers
    ask: AskFunction  # sends texts and PNGs to the run's model as one message, and gives the text of its reply
    skills: tuple[str, ...] = ()  # for each that the weights declare, a line with its form, meaning and ranges


@dataclass(frozen=True)
class Choice:
    """An agent's decision. Making one raises `ValueError` if the action is neither one of the eight nor the run's."""

    action: str  # such as "Turn<left><30>"; a number out of range is clamped
    visible_state: str = ""  # what the agent says it sees; FindSR reads it

    def __post_init__(self) -> None:
        name, declared = self.action.strip() if isinstance(self.action, str) else "", _DECLARED.get()
        if not _ACTION.fullmatch(name) and not any(skill.is_well_formed(name) for skill in declared):
            forms = "; ".join([*_FORMS, *(skill.form for skill in declared)])
            raise ValueError(f"{self.action!r:.80} is not an action; expected one of: {forms}")
        if not isinstance(self.visible_state, str):
            raise ValueError(f"visible_state: expected a text, found {type(self.visible_state).__name__}")


class Agent(Protocol):
    """Made with no arguments, once for each episode.

    Given the same observations and replies it must ask and choose the same: that is how an episode is resumed.
    """

    async def act(self, observation: Observation) -> Choice: ...
