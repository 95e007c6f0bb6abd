"""The public interface for a user's own agent: what it is told, what it answers, and the two forms that it may take."""

import re
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from clawfleet.engine.agent.actions import NO_ACTION, DeclaredActions, parse_action
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.parsers import read_action
from clawfleet.engine.world.interface import Proprioception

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
_DECLARED: ContextVar[DeclaredActions] = ContextVar("declared", default=())  # runs may share a process
_WITH_ID = re.compile(r"(?:action id ([0-9]{1,9}): *)?(.*)", re.IGNORECASE | re.DOTALL)


class AskFunction(Protocol):
    def __call__(self, *parts: str | bytes) -> Awaitable[str]: ...


@dataclass(frozen=True, kw_only=True)
class Observation:
    """Everything that an agent is told at one step."""

    goal: str
    image: bytes  # the ego view, as a PNG
    step: int  # from 0
    seed: int  # of the episode, for an agent that draws random numbers
    ask: AskFunction  # sends texts and PNGs to the run's model as one message, and returns the reply's text
    skills: tuple[str, ...] = ()  # a line for each skill that the weights declare: its form, meaning and ranges
    episode: str = ""  # tells a policy's episodes apart
    # These three are None unless `--observe` names them.
    depth: np.ndarray | None = None  # (height, width) float32 metres along the line of sight
    proprioception: Proprioception | None = None
    collisions: tuple[str, ...] | None = None  # the parts of the body that touched anything but the ground


@dataclass(frozen=True)
class Choice:
    """An agent's decision. Raises `ValueError` unless the action is one of the eight or a skill of the run."""

    action: str  # such as "Turn<left><30>"; a number out of range is clamped
    visible_state: str = ""  # what the agent says it sees; FindSR reads it
    reasoning: str = ""  # the report shows it

    def __post_init__(self) -> None:
        parse_choice(self.action, _DECLARED.get())
        for name in ("visible_state", "reasoning"):
            if not isinstance(value := getattr(self, name), str):
                raise ValueError(f"{name}: expected a text, found {type(value).__name__}")


class Agent(Protocol):
    """A user's agent. Each episode has an instance of its own.

    An episode is resumed by replaying its observations and replies. If the agent then asks or chooses otherwise, the
    episode starts afresh.
    """

    async def act(self, observation: Observation) -> Choice: ...


class Policy(Protocol):
    """A user's local model. One instance decides for all episodes, in a thread of the process that starts the run."""

    def act_batch(self, observations: list[Observation]) -> Sequence[Choice]:
        """Returns a choice for each observation, in order. They belong to different episodes."""


def parse_choice(text: str, declared: DeclaredActions = ()) -> Action:
    """Reads an action's name, with or without the "action id 4: " of stored files. Raises `ValueError`."""
    found = _WITH_ID.fullmatch(text.strip() if isinstance(text, str) else "")
    assert found
    number, name = found.groups()
    if number is None and name.lower() == NO_ACTION.action_name.lower():
        return NO_ACTION
    if not _ACTION.fullmatch(name) and not any(skill.is_well_formed(name) for skill in declared):
        forms = "; ".join([*_FORMS, *(skill.form for skill in declared)])
        raise ValueError(f"{text!r:.80} is not an action; expected one of: {forms}")
    action = parse_action({"action_name": name}, declared)
    if number is not None and not read_action(action.action_name, int(number), declared):
        raise ValueError(f"{text!r:.80} is not an action: {number} is not the id of {action.action_name}")
    return action


@contextmanager
def allow_declared_actions(declared: DeclaredActions) -> Iterator[None]:
    """Inside this context, a `Choice` may also name one of these declared skills."""
    token = _DECLARED.set(declared)
    try:
        yield
    finally:
        _DECLARED.reset(token)
