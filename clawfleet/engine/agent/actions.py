"""The actions that an agent can take: the paper's eight, and those of skills that a weight manifest declares.

`parse_action` maps a reply to an action by the release's lenient rules, and never fails. The strict grammar is in
`parsers.py`.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from clawfleet.engine.agent.decision import Action
from clawfleet.engine.motion.skills import Declaration, Parameter, skill_name_key

WALK_METRES = {"slow": 0.2, "normal": 0.4, "fast": 0.6}
FIRST_DECLARED_ID = 8  # the paper's actions have 0 to 7

_UNSIGNED = re.compile(r"\d+(?:\.\d+)?")
_SIGNED = re.compile(r"-?\d+(?:\.\d+)?")
_TOKEN = re.compile(r"<([^>]+)>")
_NUMBER = re.compile(r"(?<![a-z\d.])-?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?")
_BRACKETED = re.compile(r"<([^<>]*)>")


def walk(speed: str = "slow") -> Action:
    """A step forward. An unknown speed is treated as slow."""
    speed = speed if speed in WALK_METRES else "slow"
    return Action(skill="walk_forward", cond=[0.0, WALK_METRES[speed], 0.0], action_name=f"Walk<forward><{speed}>")


def stop() -> Action:
    return Action(skill="stand", cond=None, action_name="Stop/Stand")


NO_ACTION = replace(stop(), action_name="No action")  # ends an episode that the agent has not declared done


def turn(degrees: float) -> Action:
    """A turn on the spot. Positive angles turn left."""
    side, sign = _side(degrees)
    angle = _clamp(abs(degrees), 10.0, 120.0)
    return Action(skill="turn", cond=sign * angle, action_name=f"Turn<{side}><{round(angle)}>")


def climb_up() -> Action:
    return Action(skill="step_climb_up", cond=[0.28, 0.30], action_name="Climb upstairs<normal>")


def climb_down() -> Action:
    return Action(skill="step_climb_down", cond=[0.20, 0.40], action_name="Walk downstairs<normal>", action_id=7)


def sit(height: float) -> Action:
    height = _clamp(height, 0.15, 0.85)
    return Action(skill="sit", cond=height, action_name=f"Sit down<{height:.2f}>", action_id=4)


def step_back(metres: float) -> Action:
    metres = _clamp(metres, 0.10, 0.60)
    return Action(skill="step_back", cond=[0.0, -metres], action_name=f"Step back<{metres:.2f}>", action_id=5)


def side_step(metres: float) -> Action:
    """A step sideways. Positive distances go left."""
    side, sign = _side(metres)
    width = _clamp(abs(metres), 0.10, 0.50)
    return Action(skill="side_walk", cond=sign * width, action_name=f"Side step<{side}><{width:.2f}>", action_id=6)


@dataclass(frozen=True)
class DeclaredAction:
    """The action of a declared skill: how its name is written, parsed, and explained in a prompt."""

    action_id: int
    skill: str
    declaration: Declaration

    @property
    def title(self) -> str:
        return self.skill.replace("_", " ").capitalize()

    @property
    def spelling(self) -> str:
        """A regular expression for the skill's name in lower case, with optional separators."""
        return "[ _-]?".join(skill_name_key(self.skill))

    @property
    def form(self) -> str:
        """The name with placeholders, such as `Crouch<HEIGHT>`."""
        return self.title + "".join(f"<{parameter.name.upper()}>" for parameter in self._parameters)

    @property
    def ranged_form(self) -> str:
        """The name with each parameter's range, such as `Crouch<0.52 to 0.83>`."""
        return self.title + "".join(f"<{_range(parameter)}>" for parameter in self._parameters)

    @property
    def explanation(self) -> str:
        prompt = self.declaration.prompt
        ranges = "; ".join(f"{parameter.name.upper()} is from {_range(parameter)}" for parameter in self._parameters)
        example = self.action([parameter.default for parameter in self._parameters]).action_name
        return f"{prompt}{'.' * prompt[-1].isalnum()} {ranges and f'{ranges}. '}Example: {example}"

    def action(self, values: Sequence[float]) -> Action:
        """The action with `values` clamped to their ranges. They are rounded in its name, but not in `cond`."""
        clamped = [(float(min(max(v, p.min), p.max)), p) for v, p in zip(values, self._parameters, strict=True)]
        cond = [value for value, _ in clamped]
        return Action(
            skill=self.skill,
            cond=cond[0] if len(cond) == 1 else cond or None,
            action_name=self.title + "".join(f"<{_rounded(*each)}>" for each in clamped),
            action_id=self.action_id,
        )

    def read(self, name: str) -> Action:
        """Parses the parameters in `name` leniently. A missing number takes the parameter's default."""
        # Remove the skill's name first, since it may contain digits.
        text = re.sub(self.spelling, " ", name.lower().replace("\N{MINUS SIGN}", "-"), count=1)
        places = _BRACKETED.findall(text)
        if len(places) < len(self._parameters):
            places = _NUMBER.findall(text)
        found = dict(enumerate(map(_NUMBER.search, places)))
        return self.action(
            [float(m[0]) if (m := found.get(at)) else p.default for at, p in enumerate(self._parameters)]
        )

    def is_named(self, name: str) -> bool:
        """Whether the text before the parameters is exactly the skill's name."""
        return bool(re.match(rf"\W*{self.spelling}[\W_]*?(?:<|\d|$)", name.lower()))

    def is_mentioned(self, name: str) -> bool:
        return bool(re.search(rf"\b{self.spelling}", name.lower()))

    def is_well_formed(self, name: str) -> bool:
        pattern = self.title + rf"<{_NUMBER.pattern}>" * len(self._parameters)
        return bool(re.fullmatch(pattern, name, re.IGNORECASE | re.ASCII))

    @property
    def _parameters(self) -> tuple[Parameter, ...]:
        return self.declaration.parameters


DeclaredActions = tuple[DeclaredAction, ...]


def declared_actions(declarations: Mapping[str, Declaration]) -> DeclaredActions:
    return tuple(DeclaredAction(number, *each) for number, each in enumerate(declarations.items(), FIRST_DECLARED_ID))


def _rounded(value: float, parameter: Parameter) -> str:
    """Formats a value as the paper's actions do: two or more decimals for a narrow range, and none for a wide one."""
    width = parameter.max - parameter.min
    decimals = 0 if width >= 20 else max(2, math.ceil(math.log10(20 / width)))
    return f"{round(value, decimals) + 0.0:.{decimals}f}"  # adding zero drops the sign of -0


def _range(parameter: Parameter) -> str:
    ends = ((_rounded(end, parameter), end) for end in (parameter.min, parameter.max))
    return " to ".join(text if float(text) == end else repr(end) for text, end in ends)


def field_text(value: Any) -> str:
    """A reply's field of any JSON type as text. As in the release, null, false and 0 become the empty string."""
    return str(value or "").strip()


def parse_action(reply: Mapping[str, Any], declared: DeclaredActions = ()) -> Action:
    """Reads an action as the release does: the id overrides the name; nonsense becomes a default value or a Stop."""
    name = field_text(reply.get("action_name"))
    try:
        action_id = int(reply["action_id"])
    except (KeyError, TypeError, ValueError, OverflowError):
        action_id = _id_from_name(name, declared)
    for skill in declared:
        if skill.action_id == action_id:
            return skill.read(name)
    return _READERS[action_id](name) if action_id in _READERS else stop()


def name_tokens(name: str) -> list[str]:
    """The parameters in `Name<a><b>`."""
    closed = name[: name.rfind(">") + 1]  # trailing unclosed brackets would make the search quadratic
    return [token.strip().lower().replace(" ", "_") for token in _TOKEN.findall(closed)]


def _id_from_name(name: str, declared: DeclaredActions) -> int:
    """The id of the action that `name` refers to, or that of Stop.

    A declared skill's exact name is tried before the paper's loose rules, which would read "Visit shelf" as a Sit.
    """
    longest_first = sorted(declared, key=lambda skill: -len(skill_name_key(skill.skill)))
    ids = (
        *(skill.action_id for skill in longest_first if skill.is_named(name)),
        *_paper_ids(name.lower()),
        *(skill.action_id for skill in longest_first if skill.is_mentioned(name)),
    )
    return ids[0] if ids else 1


def _paper_ids(name: str) -> list[int]:
    matches = (
        (7, "downstairs" in name or "climb down" in name),
        (0, name.startswith("walk")),
        (1, "stop" in name or "stand" in name),
        (2, name.startswith("turn")),
        (3, "climb" in name),
        (4, "sit" in name),
        (5, "step back" in name or name.startswith("back")),
        (6, "side step" in name or "sidestep" in name or "side walk" in name),
    )
    return [action_id for action_id, matched in matches if matched]


def _read_walk(name: str) -> Action:
    tokens = name_tokens(name)
    return walk(tokens[1]) if len(tokens) > 1 else walk()


def _read_turn(name: str) -> Action:
    tokens = name_tokens(name)
    angle = max(_number(tokens[1] if len(tokens) > 1 else name, 10.0, _SIGNED), 10.0)
    return turn(-angle if tokens[:1] == ["right"] else angle)


def _read_side_step(name: str) -> Action:
    tokens = name_tokens(name)
    width = max(_number(" ".join(tokens[1:]) if len(tokens) > 1 else name, 0.25), 0.10)
    return side_step(-width if "right" in name.lower() else width)


_READERS: dict[int, Callable[[str], Action]] = {
    0: _read_walk,
    2: _read_turn,
    3: lambda name: climb_up(),
    4: lambda name: sit(_number(name, 0.50)),
    5: lambda name: step_back(_number(name, 0.25)),
    6: _read_side_step,
    7: lambda name: climb_down(),
}


def _number(text: str, default: float, pattern: re.Pattern[str] = _UNSIGNED) -> float:
    match = pattern.search(text)
    return float(match[0]) if match else default


def _side(value: float) -> tuple[str, float]:
    return ("right", -1.0) if value < 0 else ("left", 1.0)


def _clamp(value: float, low: float, high: float) -> float:
    return float(min(max(value, low), high))
