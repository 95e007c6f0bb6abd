"""The paper's prompts, read at run time from the user's release. Only their digests are kept here."""

import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

from clawfleet.engine.agent.prompts import asks_to_sit
from clawfleet.engine.agent.wording import Wording
from clawfleet.engine.release.importer import PrivateCopy
from clawfleet.engine.release.one_level import LayoutError, without_mid_level
from clawfleet.engine.release.probe import ProtocolError, read_wording
from clawfleet.engine.release.root import PACKAGE
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.errors import InputError

# Of release 0.1.0, commit 13a8b6d: the first 16 hex digits of each part's SHA-256.
_PAPER = {
    "planner": "1f507479191edc29",
    "turn_for_sit verifier": "b0576a99ec517b6a",
    "stop_after_sit verifier": "ac0ad63efaf99ed9",
    "walk verifier": "de7f672a440df705",
    "stop verifier": "7ca469a703926ca2",
    "climb_up verifier": "0211b27468ad3f81",
    "image note": "967125a5e44fdc7c",
    "history phrases": "8625c80bd84f8d36",
}
_PAPER_GOALS = {False: "f9a7c6b49f3da532", True: "96aca54718579ac1"}  # by whether they ask to sit
_ADVICE = "use release 0.1.0 (commit 13a8b6d) with its source, or give --prompts builtin"


@dataclass(frozen=True, kw_only=True)
class ReleasePrompts:
    """Small and picklable. Every method raises `InputError` if the release's code cannot give its prompts."""

    root: Path
    package: Path  # the folder of the release's Python package
    prompt_version: str = "v4"
    verifier_version: str = "v3"
    instruction_version: str = "v1"

    def wording(self, mid_level_goal: bool = True) -> Wording:
        """Loaded once in each process."""
        return _load(self).wording if mid_level_goal else _one_level(self)

    def goal(self, category: str) -> str:
        return _load(self).goal(category)

    def drift(self) -> list[str]:
        """The parts whose wording is not the paper's. Goals are held against those of the same instruction version."""
        parts = self.wording().parts() | {"goals": [self.goal(category) for category in CATEGORIES]}
        paper = _PAPER | {"goals": _PAPER_GOALS[asks_to_sit(self.instruction_version)]}
        return [name for name, texts in parts.items() if _short_digest(texts) != paper[name]]


@dataclass(frozen=True)
class _Loaded:
    wording: Wording
    goal: Callable[[str], str]


@cache
def _load(prompts: ReleasePrompts) -> _Loaded:
    asks_to_sit(prompts.instruction_version)
    if not os.path.isfile(prompts.package / "__init__.py"):  # noqa: PTH113 (never raises)
        raise InputError(f"release prompts: {prompts.package} does not hold the code of {PACKAGE}; {_ADVICE}")
    code = PrivateCopy(prompts.root, prompts.package)

    @cache
    def goal(category: str) -> str:
        with _explained(code, prompts.package):
            return _goal(code, category, prompts.instruction_version)

    with _explained(code, prompts.package):
        wording = read_wording(code, prompts.prompt_version, prompts.verifier_version)
        wording.parts()  # whatever can fail does so now, before a run starts
    for category in CATEGORIES:
        goal(category)
    return _Loaded(wording, goal)


@cache
def _one_level(prompts: ReleasePrompts) -> Wording:
    try:
        return without_mid_level(prompts.wording())
    except LayoutError as error:
        raise InputError(
            f"--no-mid-level-goal: cannot take it out of the planner prompt in {prompts.package} ({error}); {_ADVICE}"
        ) from None


def _goal(code: PrivateCopy, category: str, version: str) -> str:
    episodes = code.module("benchmark.episodes")
    known = {
        "instruction": episodes.find_nav_interact_instruction(category),
        "object_category": category,
        "object_label": episodes.category_label(category),
    }
    kind = episodes.HCFindNavInteractEpisode
    episode = kind(**{field.name: known.get(field.name) for field in fields(kind)})
    goal = episodes.apply_instruction_version(episode, version).instruction
    if not isinstance(goal, str):
        raise TypeError(f"the goal for {category} is {type(goal).__name__}, not text")
    return goal


@contextmanager
def _explained(code: PrivateCopy, package: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        cause = str(error) if isinstance(error, ProtocolError) else f"{type(error).__name__}: {error}"
        cause = " ".join(cause.replace(code.name, PACKAGE).split())
        raise InputError(f"release prompts: cannot read them from {package} ({cause}); {_ADVICE}") from error


def _short_digest(texts: list[str]) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]
