"""The paper's prompts, read at run time from the user's release. Only their digests are kept here.

`ReleasePrompts` is the entry point. It imports the release's code under a private name (`IsolatedImporter`), runs its
agent on scripted replies to read off every phrase (`_read_wording`), and checks that our planner then sends the same
requests. `without_mid_level` rewrites the planner's prompt for `--no-mid-level-goal`.
"""

import builtins
import hashlib
import io
import json
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import PIL.Image

from clawfleet.engine.agent.actions import name_tokens
from clawfleet.engine.agent.decision import Action, RequestStage
from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.agent.prompts import (
    MID_LEVEL_FIELDS,
    MID_LEVEL_PATTERN,
    SAMPLE_INPUTS,
    Route,
    Wording,
    asks_to_sit,
    input_json,
)
from clawfleet.engine.release.profile import PACKAGE
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.vlm.messages import Image, Reply, Request
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError

# The first 16 hex digits of each part's SHA-256 in release 0.1.0, commit 13a8b6d.
_PAPER_DIGESTS = {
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
_VERSIONS = {"prompt_version": "v4", "verifier_version": "v3"}  # the only ones that a profile may name
_ADVICE = "use release 0.1.0 (commit 13a8b6d) with its source, or give --prompts builtin"


@dataclass(frozen=True, kw_only=True)
class ReleasePrompts:
    """A small, picklable handle on a release's prompts. Each method raises `InputError` if they cannot be read."""

    root: Path
    package: Path  # the folder of the release's Python package
    instruction_version: str = "v1"

    def wording(self, mid_level_goal: bool = True) -> Wording:
        """The wording, which is loaded once in each process."""
        wording, _ = _load(self)
        return wording if mid_level_goal else _one_level_wording(self)

    def goal(self, category: str) -> str:
        _, goal = _load(self)
        return goal(category)

    def drift(self) -> list[str]:
        """The parts whose wording is not the paper's. Goals are compared under the same instruction version."""
        parts = self.wording().parts() | {"goals": [self.goal(category) for category in CATEGORIES]}
        paper = _PAPER_DIGESTS | {"goals": _PAPER_GOALS[asks_to_sit(self.instruction_version)]}
        return [name for name, texts in parts.items() if _short_digest(texts) != paper[name]]


@cache
def _load(prompts: ReleasePrompts) -> tuple[Wording, Callable[[str], str]]:
    """The release's wording, and its function from a category to a goal."""
    asks_to_sit(prompts.instruction_version)
    if not os.path.isfile(prompts.package / "__init__.py"):  # noqa: PTH113 (never raises)
        raise InputError(f"release prompts: {prompts.package} does not hold the code of {PACKAGE}; {_ADVICE}")
    code = IsolatedImporter(prompts.root, prompts.package)

    @cache
    def goal(category: str) -> str:
        with _as_input_error(code, prompts.package):
            return _goal(code, category, prompts.instruction_version)

    with _as_input_error(code, prompts.package):
        wording = _read_wording(code)
        wording.parts()  # whatever can fail does so now, before a run starts
    for category in CATEGORIES:
        goal(category)
    return wording, goal


@cache
def _one_level_wording(prompts: ReleasePrompts) -> Wording:
    try:
        return without_mid_level(prompts.wording())
    except LayoutError as error:
        problem = f"cannot take it out of the planner prompt in {prompts.package} ({error})"
        raise InputError(f"--no-mid-level-goal: {problem}; {_ADVICE}") from None


class IsolatedImporter:
    """Imports the release's package under a unique name, apart from any other copy in the process.

    Its modules are shared with nobody, so they may be patched. It is the import system's finder for that name.
    """

    def __init__(self, root: Path, package: Path) -> None:
        self.name = f"_{PACKAGE}_{uuid.uuid4().hex}"
        self._root = root
        self._package = package
        sys.meta_path.insert(0, self)

    def module(self, name: str) -> Any:
        # The release would look for its root in the environment, and refuses one that holds only data.
        vars(import_module(f"{self.name}.paths"))["repository_root"] = lambda: self._root
        return import_module(f"{self.name}.{name}")

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.name:
            return None
        init = self._package / "__init__.py"
        spec = PathFinder.find_spec(name, path) if path else spec_from_file_location(name, init)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _RedirectingLoader(name, spec.loader.path)
        return spec


class _RedirectingLoader(SourceFileLoader):
    """Loads a module whose own imports of the release's package go to the isolated copy."""

    def get_code(self, fullname: str) -> CodeType:
        """Compiles the source, so that no bytecode is left in the user's folder and no stale bytecode is read."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        def redirected(name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            if not level and name.partition(".")[0] == PACKAGE:
                name = self.name.partition(".")[0] + name.removeprefix(PACKAGE)
            return builtins.__import__(name, scope, local, fromlist, level)

        vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirected}
        super().exec_module(module)


def _goal(code: IsolatedImporter, category: str, version: str) -> str:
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
def _as_input_error(code: IsolatedImporter, package: Path) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        cause = str(error) if isinstance(error, ProtocolError) else f"{type(error).__name__}: {error}"
        cause = " ".join(cause.replace(code.name, PACKAGE).split())
        raise InputError(f"release prompts: cannot read them from {package} ({cause}); {_ADVICE}") from error


def _short_digest(texts: list[str]) -> str:
    return hashlib.sha256(ascii(texts).encode()).hexdigest()[:16]


Script = Sequence[Sequence[dict[str, Any] | str]]  # each step's replies in turn; its last answers any further call
Transcript = list[tuple[list[Any], str, Any]]  # each step's requests as chat messages, action name and condition

_SCRIPTED_GOAL = "Reach the {goal} é."
_FRAME = PIL.Image.new("RGB", (2, 2), "teal")
_HISTORY_KEYS = ("visual_state_description", "reasoning_and_reflection", "language_plan", "current_subgoal")


def run_release_agent(code: IsolatedImporter, script: Script, **options: Any) -> Transcript:
    """Runs the release's agent on scripted replies, and records what it sends and does."""
    planner = code.module("agent.planner")
    planner.VLM_RETRY_BACKOFF_SECONDS = [0.0] * len(planner.VLM_RETRY_BACKOFF_SECONDS)
    model = _ScriptedModel()
    agent = code.module("agent").PSVEgoAgent(model, **options)
    agent.reset(SimpleNamespace(instruction=_SCRIPTED_GOAL))
    history: list[dict[str, Any]] = []
    transcript = []
    for step, replies in enumerate(script):
        model.load(replies)
        result = agent.act(_FRAME, history, [])
        row = {key: result.raw_plan.get(key, "") for key in _HISTORY_KEYS}
        row |= {"step": step, "planner_skill": result.planner_skill, "verifier": result.verifier}
        text = code.module("agent.skills").skill_to_text(result.action)
        history.append(row | {"action": result.action.to_json(), "action_text": text})
        transcript.append((model.requests, result.action.action_name, result.action.cond))
    return transcript


def run_our_agent(wording: Wording, script: Script, **options: Any) -> Transcript:
    """Runs our planner on scripted replies, and records what it sends and does."""
    model = _ScriptedModel()
    agent = PlannerAgent(model, _SCRIPTED_GOAL, backoff_s=0, wording=wording, **options)
    view = cast(View, SimpleNamespace(depth=None, senses=None, png=_png()))  # all that the planner reads
    transcript = []
    for replies in script:
        model.load(replies)
        # Nothing here suspends, so one send runs the step; the caller may already be inside an event loop.
        try:
            agent.decide(view).send(None)
        except StopIteration as done:
            transcript.append((model.requests, done.value.action.action_name, done.value.action.cond))
    return transcript


class _ScriptedModel:
    """Gives scripted replies and records the requests: `respond` for the release's agent, `ask` for ours."""

    def load(self, replies: Sequence[dict[str, Any] | str]) -> None:
        self._replies = replies
        self.requests: list[Any] = []

    def respond(self, messages: Any) -> str:
        reply = self._replies[min(len(self.requests), len(self._replies) - 1)]
        self.requests.append(messages)
        return reply if isinstance(reply, str) else json.dumps(reply)

    async def ask(self, stage: RequestStage, request: Request) -> Reply:
        text, image = cast(tuple[str, Image], request)
        url = f"data:image/png;base64,{image.base64}"
        content = [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": url}}]
        return Reply(text=self.respond([{"role": "user", "content": content}]))

    async def pause(self, seconds: float) -> None:
        """Scripted replies need no waiting."""


def _png() -> bytes:
    buffer = io.BytesIO()
    _FRAME.save(buffer, format="PNG")
    return buffer.getvalue()


_MARKERS = {"proposed": "Walk<forward><fast>", "final": "Step back<0.33>", "reason": "§1§", "reasoning": "§2§"}
_WALK, _TURN = {"action_name": _MARKERS["proposed"]}, {"action_name": "Turn<right><45>"}
_SIT_TURN = _TURN | {"additional_info": {"turn_for_sit": True}}
_SIT_STOP = {"action_id": 1, "additional_info": {"stop_after_sit": True}}
_OBJECTION = {"verdict": "replace", "final_action_name": _MARKERS["final"]}
_LONG: dict[str, Any] = dict.fromkeys(
    ("visible_state", "mid_level_progress_analysis", "mid_level_goal", "low_level_action_reasoning", "action_name"),
    "long\n" * 80,
)

# The release has no accessor for the phrases of its history, so each of these steps makes it write some into a row.
_PROBE_SCRIPT: Script = (
    [""],
    [_TURN],
    [_WALK, ""],
    [_WALK | {"low_level_action_reasoning": _MARKERS["reasoning"]}, _OBJECTION | {"reason": _MARKERS["reason"]}],
    [_WALK, _OBJECTION],
    [_TURN],
)
# Every action, route, clipped field and fallback, over more steps than the window holds.
_CHECK_SCRIPT: Script = (
    [_SIT_STOP, {}],
    *_PROBE_SCRIPT,
    *[[{"action_id": str(family)}, {"lane_observation": "free"}] for family in range(8)],
    [_LONG, _OBJECTION | {"reason": "long " * 80}],
    [""],
    [_SIT_TURN, {}],
    [_SIT_TURN],
    [_SIT_STOP, {}],
)


class ProtocolError(Exception):
    """The release's agent differs from ours in more than its words."""


def _read_wording(code: IsolatedImporter) -> Wording:
    """Reads the wording off the release's agent, and checks that our planner then sends the same requests."""
    planner = code.module("agent.prompts").resolve_prompt_version(_VERSIONS["prompt_version"])
    verifier = code.module("agent.verifiers").resolve_verifier_version(_VERSIONS["verifier_version"])
    skill_call = code.module("agent.skills").SkillCall

    def verifier_prompt(route: Route, proposed: Action, inputs: dict[str, Any]) -> str:
        name = proposed.action_name
        return verifier.verifier_prompt(  # it finds the route again, from the skill and the flags
            skill_call(**vars(proposed)),
            proposed_action_name=name,
            action_name=name,
            tokens=name_tokens(name),
            input_obj=inputs,
            skiller_plan={"additional_info": inputs.get("additional_info", {})},
        )

    with patch.object(planner, "render", wraps=planner.render) as render:
        run_release_agent(code, _PROBE_SCRIPT, **_VERSIONS)
    with patch.object(verifier, "verifier_prompt", wraps=verifier.verifier_prompt) as verify:
        run_release_agent(code, [[_SIT_STOP, {}]], **_VERSIONS)
    [inputs] = render.call_args.args
    unplanned, unrouted, unverified, rejected, bare = inputs["history"]
    wording = Wording(
        planner_prompt=planner.render,
        verifier_prompt=verifier_prompt,
        image_note=inputs["current_ego_view_image"],
        rejection=_to_template(rejected["verifier_rejection"]),
        bare_rejection=_to_template(bare["verifier_rejection"]),
        reflection=_to_template(rejected["mid_level_progress_analysis"]),
        no_actions=verify.call_args.kwargs["input_obj"]["recent_actions"],
        unrouted_reason=unrouted["visible_state"],
        verifier_fallback_reason=unverified["visible_state"],
        planner_fallback_reason=unplanned["visible_state"],
        fallback_analysis=unplanned["mid_level_progress_analysis"],
        fallback_goal=unplanned["mid_level_goal"],
        fallback_reasoning=unplanned["low_level_action_reasoning"],
    )
    if run_release_agent(code, _CHECK_SCRIPT, **_VERSIONS) != run_our_agent(wording, _CHECK_SCRIPT):
        raise ProtocolError("its agent's requests or actions differ from the paper's protocol in more than wording")
    return wording


def _to_template(text: str) -> str:
    """Turns a phrase that the release filled with `_MARKERS` back into a format string."""
    text = text.replace("{", "{{").replace("}", "}}")
    for name, marker in _MARKERS.items():
        text = text.replace(marker, f"{{{name}}}")
    return text


_SITTING = re.compile(r"\bsit(ting)?\b|_sit\b", re.IGNORECASE)
_SENTENCE_END = re.compile(r"(?<=\.) +")
_MID_LEVEL_GOAL = re.compile(r"mid[-_ ]level[-_ ]goal", re.IGNORECASE)
_TASK = "At each step, choose one action, which lasts half a second."


class LayoutError(Exception):
    """The prompt is not laid out as the paper's is."""


def without_mid_level(wording: Wording) -> Wording:
    """The wording with the mid-level goal taken out of the planner's prompt.

    It relies on the prompt's layout, since the release's sentences may not be copied here.
    """
    frames = {wording.planner_prompt(inputs).partition(input_json(inputs))[::2] for inputs in SAMPLE_INPUTS}
    if len(frames) != 1:
        raise LayoutError("it is not a fixed text around the input JSON")
    [(head, tail)] = frames
    head, tail = _rewrite_head(head), _rewrite_schema(tail)
    if left := MID_LEVEL_PATTERN.search(head + tail):
        raise LayoutError(f"it speaks of {left[0]!r} in an unexpected place")

    def planner_prompt(inputs: dict[str, Any]) -> str:
        return head + input_json(inputs) + tail

    return replace(wording, planner_prompt=planner_prompt)


def _rewrite_head(text: str) -> str:
    paragraphs = text.split("\n\n")
    lists = [
        at for at, part in enumerate(paragraphs) if "\n- " in part and _MID_LEVEL_GOAL.search(part.partition("\n")[0])
    ]
    if len(lists) != 1:
        raise LayoutError("it does not have exactly one list of advice on the mid-level goal")
    [at] = lists
    _, *items = paragraphs[at].split("\n- ")
    sitting = "\n- ".join(["How to sit:", *filter(_SITTING.search, items)])
    if "turn_for_sit" not in sitting or "stop_after_sit" not in sitting:
        raise LayoutError("its advice on the mid-level goal does not hold the two sitting flags")
    # What comes before that list explains the two levels. What follows only refers to the goal.
    role = [_drop_mid_level_sentences(paragraph) for paragraph in paragraphs[:at]]
    rest = [_MID_LEVEL_GOAL.sub("goal", paragraph) for paragraph in paragraphs[at + 1 :]]
    return "\n\n".join([*filter(None, role), _TASK, sitting, *rest])


def _drop_mid_level_sentences(paragraph: str) -> str:
    if not MID_LEVEL_PATTERN.search(paragraph):
        return paragraph
    return " ".join(sentence for sentence in _SENTENCE_END.split(paragraph) if not MID_LEVEL_PATTERN.search(sentence))


def _rewrite_schema(text: str) -> str:
    for field in MID_LEVEL_FIELDS:
        text, count = re.subn(rf'(?m)^ *"{field}": .*,\n', "", text)
        if count != 1:
            raise LayoutError(f"its reply schema does not have one line for {field}")
    return _MID_LEVEL_GOAL.sub("goal", text)
