"""A user's own agent (`--agent MODULE:CLASS`): the public interface, and how its class is imported and run.

`Agent`, `Observation` and `Choice` are public. `CustomAgent` gives the user's class the same guarantees as the planner:
its requests can be replayed, and a fault never becomes an action.
"""

import ast
import asyncio
import hashlib
import inspect
import re
import sys
import traceback
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Protocol, cast

from clawfleet.engine.agent.actions import DeclaredActions, parse_action
from clawfleet.engine.agent.decision import Decision, EpisodeModel, Exchange
from clawfleet.engine.agent.parsers import after_thinking, extract_object
from clawfleet.engine.ports import EpisodeError
from clawfleet.engine.vlm.messages import Image, prompt_of, utf8_safe
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError
from clawfleet.utils.validation import user_path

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
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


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


@dataclass(frozen=True)
class Choice:
    """An agent's decision. Raises `ValueError` unless the action is one of the eight or a skill of the run."""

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
    """A user's agent. It is constructed with no arguments, once for each episode.

    Given the same observations and replies, it must make the same requests and choices, because an episode is resumed
    by replaying them.
    """

    async def act(self, observation: Observation) -> Choice: ...


@contextmanager
def allow_declared_actions(declared: DeclaredActions) -> Iterator[None]:
    """Inside this context, a `Choice` may also name one of these declared skills."""
    token = _DECLARED.set(declared)
    try:
        yield
    finally:
        _DECLARED.reset(token)


@dataclass(frozen=True, kw_only=True)
class AgentSource:
    """Where a user's agent class is. Any process that sees the same files can import it from this."""

    root: Path  # the folder that the module is imported from
    module: str
    attribute: str
    files: tuple[tuple[str, Path], ...]  # (module name, file): the agent's module, then the user's modules it imports
    digest: str

    @property
    def name(self) -> str:
        return f"{self.module}:{self.attribute}"

    def load(self) -> type[Agent]:
        """Imports the class, once in each process. Raises `InputError`."""
        return _load(self)

    def explain(self, error: BaseException) -> str:
        """Describes an exception in one line, with the innermost place in the user's code that it passed through."""
        own = {str(path) for _, path in self.files}
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in own]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        return f"{type(error).__name__}{place}: {' '.join(str(error).split())}".removesuffix(": ")


class CustomAgent:
    """Adapts a user's `Agent` to the episode loop. Of the view, it passes on only the ego image."""

    def __init__(
        self, source: AgentSource, model: EpisodeModel, goal: str, seed: int, declared: DeclaredActions = ()
    ) -> None:
        self._source = source
        with allow_declared_actions(declared):
            self._class = source.load()
        self._declared = declared
        self._agent: Agent | None = None
        self._model = model
        self._goal = goal
        self._seed = seed
        self._step = 0

    async def decide(self, view: View) -> Decision:
        requests, where = _StepRequests(self._model), f"agent {self._source.name}, step {self._step}"
        skills = tuple(f"{skill.form}: {skill.explanation}" for skill in self._declared)
        observation = Observation(
            goal=self._goal, image=view.png or b"", step=self._step, seed=self._seed, ask=requests.ask, skills=skills
        )
        try:
            with allow_declared_actions(self._declared):
                if self._agent is None:
                    self._agent = self._class()
                choice = await self._agent.act(observation)
                if isinstance(choice, Choice):
                    replace(choice)  # validates it again: a module-level constant may predate this run's weights
        except (Exception, SystemExit, _RequestAborted) as error:
            await requests.close()
            raise EpisodeError(f"{where}: {self._source.explain(error)}") from error
        await requests.close()
        if not isinstance(choice, Choice):
            raise EpisodeError(f"{where}: act returned {choice!r:.80}, not a clawfleet.Choice")
        self._step += 1
        action = parse_action({"action_name": choice.action}, self._declared)
        return Decision(
            action=action, proposed=action, visible_state=choice.visible_state, exchanges=requests.exchanges
        )


class _RequestAborted(BaseException):
    """Raised in the user's agent when no reply will come. `except Exception` cannot turn it into an action."""


class _StepRequests:
    """One step's model requests. They are sent one at a time, so that a replay makes them in the journal's order."""

    def __init__(self, model: EpisodeModel) -> None:
        self.exchanges: list[Exchange] = []
        self._model = model
        self._lock = asyncio.Lock()
        self._failure: Exception | None = None
        self._closed = False

    async def ask(self, *parts: str | bytes) -> str:
        images = [part for part in parts if not isinstance(part, str)]
        if not parts or not all(isinstance(image, bytes) and image.startswith(_PNG_SIGNATURE) for image in images):
            raise TypeError("ask takes texts, and images as the bytes of a PNG")
        request = utf8_safe(tuple(part if isinstance(part, str) else Image(part) for part in parts))
        async with self._lock:
            if self._closed or self._failure:
                raise _RequestAborted("asked after its step had ended")
            try:
                await asyncio.sleep(0)  # lets concurrent requests queue up, even when a replay answers at once
                text = (await self._model.ask("planner", request)).text
            except asyncio.CancelledError:
                self._failure = EpisodeError("the agent cancelled a question, so its score would depend on timing")
                raise
            except Exception as error:
                self._failure = error
                raise _RequestAborted from None
        found = extract_object(after_thinking(text))
        response = found.fields if found and not found.inner else text
        self.exchanges.append(Exchange(stage="planner", prompt=prompt_of(request), response=response))
        return text

    async def close(self) -> None:
        """Ends the step, and raises any error that a request met, even if the user's agent caught it."""
        async with self._lock:  # waits for a request in flight, which is billed and belongs to this step
            self._closed = True
        if self._failure:
            raise self._failure


def find_agent(spec: str) -> AgentSource:
    """Locates the class without importing it. The working folder is searched before installed modules."""
    target, _, attribute = (part.strip() for part in spec.rpartition(":"))
    within = ""
    path: Path | None
    if target.endswith(".py"):
        path = user_path(target).absolute()
        root, module = path.parent, path.stem
        if not path.is_file():
            raise InputError(f"--agent {spec}: there is no file {path}")
    elif all(part.isidentifier() for part in target.split(".")):
        root, module = Path.cwd(), target
        if not _module_file(root, module):
            within = module.partition(".")[0]  # follow only this package: those beside it are third-party libraries
            root = _installed_root(within) or root
        if not (path := _module_file(root, module)):
            raise InputError(f"--agent {spec}: there is no module {module} in {Path.cwd()}, or installed")
    else:
        raise InputError(f"--agent: expected MODULE:CLASS or FILE.py:CLASS, found {spec!r}")
    files = tuple(_with_imports(root, {module: path}, module, within).items())
    return AgentSource(root=root, module=module, attribute=attribute, files=files, digest=_digest(files))


def _module_file(root: Path, module: str) -> Path | None:
    stem = root.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()), None)


def _installed_root(package: str) -> Path | None:
    spec = find_spec(package) if package != "__main__" else None
    places = spec and [*(spec.submodule_search_locations or ()), spec.origin]
    return Path(places[0]).parent if places and places[0] else None


def _package(module: str, path: Path) -> str:
    return module if path.name == "__init__.py" else "" if path.stem == module else module.rpartition(".")[0]


def _with_imports(root: Path, found: dict[str, Path], module: str, within: str) -> dict[str, Path]:
    """Adds to `found` the modules under `root` that `module` imports, directly or indirectly."""
    path = found[module]
    try:
        tree = ast.parse(_read(path))
    except (SyntaxError, ValueError) as error:
        raise InputError(f"agent {path}, line {getattr(error, 'lineno', 1)}: {error.args[0]}") from None
    package = _package(module, path).split(".")
    names = [package]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            names += [[*base, *(node.module or "").split("."), alias.name] for alias in node.names]
    for parts in ([part for part in name if part] for name in names):
        if parts and parts[0] not in {*sys.stdlib_module_names, "clawfleet"} and within in ("", parts[0]):
            for name in (".".join(parts[: end + 1]) for end in range(len(parts))):
                if name not in found and (file := _module_file(root, name)):
                    found[name] = file
                    _with_imports(root, found, name, within)
    return found


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
    except OSError as error:
        raise InputError(f"agent {path}: {error.strerror}") from None


def _digest(files: tuple[tuple[str, Path], ...]) -> str:
    return hashlib.sha256(ascii([(name, _read(path)) for name, path in files]).encode()).hexdigest()


@cache
def _load(source: AgentSource) -> type[Agent]:
    if _digest(source.files) != source.digest:
        raise InputError(f"agent {source.name}: its source has changed since the run began")
    try:
        agent_class = getattr(_execute(source), source.attribute, None)
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        raise InputError(f"agent {source.name}: cannot be imported: {source.explain(error)}") from None
    if not inspect.isclass(agent_class):
        raise InputError(f"agent {source.name}: {source.files[0][1]} has no class {source.attribute!r}")
    if not inspect.iscoroutinefunction(getattr(agent_class, "act", None)):
        raise InputError(f"agent {source.name}: needs a method `async def act(self, observation)`")
    try:
        inspect.signature(agent_class).bind()
    except TypeError as error:
        raise InputError(f"agent {source.name}: is made with no arguments ({error})") from None
    return cast(type[Agent], agent_class)


def _execute(source: AgentSource) -> ModuleType:
    """Imports the module afresh under a unique name, as the process may hold an older version or another agent.py."""
    (name, path), *imported = source.files
    sys.path[:] = dict.fromkeys([str(source.root), *sys.path])  # ahead of any other agent's folder
    for stale, _ in imported:
        sys.modules.pop(stale, None)
    invalidate_caches()
    module = ModuleType(f"{name}_{source.digest[:12]}")
    module.__file__, module.__package__ = str(path), _package(name, path)
    if module.__package__:
        import_module(module.__package__)
    sys.modules[module.__name__] = module  # dataclasses and pickle look there
    exec(compile(_read(path), path, "exec"), vars(module))
    return module
