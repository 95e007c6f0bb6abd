"""The strict grammar of action names, `humanclaw-action-parser-v2`, extended by the declared skills.

A name is a verb and all its parameters, either all in angle brackets or all after whitespace, in any case. Whatever
does not match is rejected; nothing is guessed.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.declared import Declared

_LONGEST_NAME = 1000  # characters
_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?"
_SIDE = "left|right"
_SIGNS = {"left": 1.0, "right": -1.0}

# By action id: the verbs, the parameters, and what makes the action of them.
_GRAMMAR: dict[int, tuple[str, tuple[str, ...], Callable[..., Action]]] = {
    0: ("walk", ("forward", "slow|normal|fast"), lambda _, speed: actions.walk(speed)),
    1: (r"stop|stand|stop stand|stop\s*/\s*stand", (), actions.stop),
    2: ("turn", (_SIDE, _NUMBER), lambda side, degrees: actions.turn(_SIGNS[side] * degrees)),
    3: ("climb upstairs|climb up", ("normal",), lambda _: actions.climb_up()),
    4: ("sit down|sit", (_NUMBER,), actions.sit),
    5: ("step back|back", (_NUMBER,), actions.step_back),
    6: ("side step|side walk|sidestep", (_SIDE, _NUMBER), lambda side, width: actions.side_step(_SIGNS[side] * width)),
    7: ("walk downstairs|climb downstairs|climb down", ("normal",), lambda _: actions.climb_down()),
}


def read_action(name: Any, action_id: Any = None, declared: Declared = ()) -> Action | None:
    """None if the name is not in the grammar, or if an id is given and is not that action's."""
    if not isinstance(name, str) or len(name) > _LONGEST_NAME:
        return None
    for number, action in _readings(name.strip().lower(), declared):
        if action_id is None or (type(action_id) in (int, str) and action_id in (number, str(number))):
            return action
    return None


def _readings(name: str, declared: Declared) -> Iterator[tuple[int, Action]]:
    for skill in declared:  # their parameters may be zero or negative
        values = _match(name, skill.spelling, (_NUMBER,) * len(skill.declaration.parameters))
        if values is not None:
            yield skill.action_id, skill.action(values)
    for number, (verbs, parameters, make) in _GRAMMAR.items():
        values = _match(name, verbs, parameters)
        if values is not None and all(value > 0 for value in values if isinstance(value, float)):
            action = make(*values)
            yield number, _named_exactly(action) if _NUMBER in parameters else action


def _match(name: str, verbs: str, parameters: tuple[str, ...]) -> list[Any] | None:
    """The parameters' values, as texts and finite numbers."""
    for form in _forms(verbs, parameters):
        if found := form.fullmatch(name):
            pairs = zip(found.groups(), parameters, strict=True)
            values = [float(text) if pattern == _NUMBER else text for text, pattern in pairs]
            return values if all(math.isfinite(value) for value in values if isinstance(value, float)) else None
    return None


@cache
def _forms(verbs: str, parameters: tuple[str, ...]) -> Sequence[re.Pattern[str]]:
    verb = "(?:{})".format(re.sub(r"(?<=[a-z]) (?=[a-z])", r"\\s+", verbs))
    forms = (r"\s*<\s*({})\s*>", r"\s+({})")
    return [re.compile(verb + "".join(map(form.format, parameters)), re.ASCII) for form in forms]


def _named_exactly(action: Action) -> Action:
    """A name keeps its usual format unless that would round its number."""
    assert action.cond is not None
    amount = abs(action.cond[-1] if isinstance(action.cond, list) else action.cond)
    head, _, shown = action.action_name.removesuffix(">").rpartition("<")
    return action if float(shown) == amount else replace(action, action_name=f"{head}<{amount!r}>")
