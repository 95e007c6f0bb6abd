"""The actions of the skills that a weight manifest declares: how each is written, read and explained."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from clawfleet.engine.agent.decision import Action
from clawfleet.engine.motion.declaration import Declaration, Parameter, letters

FIRST_ID = 8  # the paper's actions have 0 to 7

_NUMBER = re.compile(r"(?<![a-z\d.])-?(?:\d+(?:\.\d+)?|\.\d+)(?:e[-+]?\d+)?")
_BRACKETED = re.compile(r"<([^<>]*)>")


@dataclass(frozen=True)
class DeclaredAction:
    action_id: int
    skill: str
    declaration: Declaration

    @property
    def title(self) -> str:
        return self.skill.replace("_", " ").capitalize()

    @property
    def spelling(self) -> str:
        """A pattern for the skill's name in lower case, with or without a separator between its words."""
        return "[ _-]?".join(letters(self.skill))

    @property
    def form(self) -> str:
        """Such as `Crouch<HEIGHT>`."""
        return self.title + "".join(f"<{parameter.name.upper()}>" for parameter in self._parameters)

    @property
    def ranged_form(self) -> str:
        """Such as `Crouch<0.52 to 0.83>`."""
        return self.title + "".join(f"<{_range(parameter)}>" for parameter in self._parameters)

    @property
    def explanation(self) -> str:
        prompt = self.declaration.prompt
        ranges = "; ".join(f"{parameter.name.upper()} is from {_range(parameter)}" for parameter in self._parameters)
        example = self.action([parameter.default for parameter in self._parameters]).action_name
        return f"{prompt}{'.' * prompt[-1].isalnum()} {ranges and f'{ranges}. '}Example: {example}"

    def action(self, values: Sequence[float]) -> Action:
        """Values are clamped. Only the name rounds them."""
        clamped = [(float(min(max(v, p.min), p.max)), p) for v, p in zip(values, self._parameters, strict=True)]
        cond = [value for value, _ in clamped]
        return Action(
            skill=self.skill,
            cond=cond[0] if len(cond) == 1 else cond or None,
            action_name=self.title + "".join(f"<{_rounded(*each)}>" for each in clamped),
            action_id=self.action_id,
        )

    def read(self, name: str) -> Action:
        """Never fails. A number that is missing is the parameter's default."""
        text = re.sub(self.spelling, " ", name.lower().replace("\N{MINUS SIGN}", "-"), count=1)  # it may hold digits
        places = _BRACKETED.findall(text)
        if len(places) < len(self._parameters):
            places = _NUMBER.findall(text)
        found = dict(enumerate(map(_NUMBER.search, places)))
        return self.action(
            [float(m[0]) if (m := found.get(at)) else p.default for at, p in enumerate(self._parameters)]
        )

    def is_named(self, name: str) -> bool:
        """Whether the words before the parameters are the skill's name and no more."""
        return bool(re.match(rf"\W*{self.spelling}[\W_]*?(?:<|\d|$)", name.lower()))

    def is_mentioned(self, name: str) -> bool:
        return bool(re.search(rf"\b{self.spelling}", name.lower()))

    def is_well_formed(self, name: str) -> bool:
        pattern = self.title + rf"<{_NUMBER.pattern}>" * len(self._parameters)
        return bool(re.fullmatch(pattern, name, re.IGNORECASE | re.ASCII))

    @property
    def _parameters(self) -> tuple[Parameter, ...]:
        return self.declaration.parameters


Declared = tuple[DeclaredAction, ...]


def declared_actions(declarations: Mapping[str, Declaration]) -> Declared:
    return tuple(DeclaredAction(number, *each) for number, each in enumerate(declarations.items(), FIRST_ID))


def _rounded(value: float, parameter: Parameter) -> str:
    """As the paper's are: hundredths for a range like that of its lengths, and whole numbers for one of angles."""
    width = parameter.max - parameter.min
    decimals = 0 if width >= 20 else max(2, math.ceil(math.log10(20 / width)))
    return f"{round(value, decimals) + 0.0:.{decimals}f}"  # adding zero drops the sign of -0


def _range(parameter: Parameter) -> str:
    ends = ((_rounded(end, parameter), end) for end in (parameter.min, parameter.max))
    return " to ".join(text if float(text) == end else repr(end) for text, end in ends)
