"""Finds, identifies and constructs a user's own agent, which is given by name (`MODULE:NAME`) or as an object."""

import ast
import hashlib
import inspect
import json
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from clawfleet.engine.agent.interface import Policy
from clawfleet.engine.vlm.overrides import parse_value
from clawfleet.errors import InputError
from clawfleet.utils.validation import user_path

_MAX_PICKLED_BYTES = 16 << 20  # it is sent with every episode
_CREDENTIAL = re.compile(r"api_?key$|secret$|password$|(^|_)(access|auth|api|hf)_token$", re.IGNORECASE)
_NEEDS_METHOD = "needs a method `async def act(self, observation)` or `def act_batch(self, observations)`"

Files = tuple[tuple[str, Path], ...]  # (module name, file): the agent's module, then the user's modules it imports


class _Named(NamedTuple):
    """Where an agent that was given by name is. Any process that sees the same files can import it from this."""

    root: Path  # the folder that the module is imported from
    attribute: str
    files: Files
    digest: str


@dataclass(kw_only=True)
class AgentSource:
    """A class or factory with its arguments, or a policy that is already loaded."""

    name: str
    digest: str  # of its code
    files: Files
    args: dict[str, Any] = field(default_factory=dict)
    named: _Named | None = None
    given: Any = None  # the caller's own object, which does not leave the caller's process
    pickled: tuple[tuple[str, ...], bytes] | None = None  # the caller's import path, and a copy of `given`
    echo: bool = False  # whether what it prints also goes to stderr, where a debugger can be used

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "policy"} | {"given": None}

    def load(self) -> Any:
        """The class, factory or policy. One given by name is imported once in each process. Raises `InputError`."""
        if self.given is not None:
            return self.given
        try:
            with redirect_stdout(sys.stderr):
                if self.named:
                    return _import(self.name, self.named)
                assert self.pickled
                return _unpickle(*self.pickled)
        except InputError:
            raise
        except (Exception, SystemExit) as error:  # the user's code may raise anything
            raise InputError(f"agent {self.name}: cannot be imported: {self.explain(error)}") from None

    def check(self) -> None:
        """Raises `InputError` for what can be found wrong without calling it."""
        target = self.load()
        is_loaded = not inspect.isclass(target) and _is_policy(target)
        if inspect.isclass(target) or not (callable(target) or is_loaded) or hasattr(target, "act"):
            self._check_methods(target)
            if not (inspect.isclass(target) or is_loaded):
                raise InputError(f"agent {self.name}: each episode needs an agent of its own, so give its class")
        if is_loaded and self.args:
            raise InputError(f"--agent-arg: the policy {self.name} is already made, so it takes no arguments")
        try:
            if not is_loaded:
                inspect.signature(target).bind(**self.args)
        except TypeError as error:
            given = f"the arguments {', '.join(self.args)}" if self.args else "no arguments"
            raise InputError(f"agent {self.name}: is made with {given} ({error}); see --agent-arg") from None

    @cached_property
    def policy(self) -> Policy | None:
        """The policy, which is loaded here, or None for an `Agent`. A factory is called to see which it makes."""
        target = self.load()
        if _is_policy(target) and not inspect.isclass(target):
            return target
        if inspect.isclass(target) and not _is_policy(target):
            return None
        try:
            with redirect_stdout(sys.stderr):
                made = self.make()
        except (Exception, SystemExit) as error:
            raise InputError(f"agent {self.name}: cannot be made: {self.explain(error)}") from None
        self._check_methods(made)
        return made if _is_policy(made) else None

    def make(self) -> Any:
        """A new instance. It gets its own copy of the arguments, so that no episode can change another's."""
        return self.load()(**json.loads(json.dumps(self.args)))

    def prepare_for_hosts(self) -> None:
        """Pickles the caller's own object for the episode hosts, which are other processes."""
        if self.given is None:
            return
        advice = "run serially, or make it a policy with `act_batch`, which stays in this process"
        try:
            self.pickled = tuple(str(Path(folder).absolute()) for folder in sys.path), cloudpickle.dumps(self.given)
        except Exception as error:
            raise InputError(f"agent {self.name}: cannot be sent to the fleet: {error}; {advice}") from None
        if len(self.pickled[1]) > _MAX_PICKLED_BYTES:
            raise InputError(f"agent {self.name}: holds more than {_MAX_PICKLED_BYTES >> 20} MiB of data; {advice}")

    def explain(self, error: BaseException) -> str:
        """Describes an exception in one line, with the innermost place in the user's code that it passed through."""
        own, frames = {str(path) for _, path in self.files}, [*traceback.extract_tb(error.__traceback__)]
        frames = [frame for frame in frames if frame.filename in own] if own else frames[-1:]
        place = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        return f"{type(error).__name__}{place}: {' '.join(str(error).split())}".removesuffix(": ")

    def _check_methods(self, target: Any) -> None:
        if not (_is_policy(target) or inspect.iscoroutinefunction(getattr(target, "act", None))):
            raise InputError(f"agent {self.name}: {_NEEDS_METHOD}")


def _is_policy(target: Any) -> bool:
    method = getattr(target, "act_batch", None)
    return callable(method) and not inspect.iscoroutinefunction(method)


def read_agent_args(given: Mapping[str, Any] | Sequence[str] | None) -> dict[str, Any]:
    """In a text `KEY=VALUE` the value is JSON if it can be. All must be JSON values, since `run.json` records them."""
    args = dict(given) if isinstance(given, Mapping) else {}
    for text in () if isinstance(given, Mapping | None) else [given] if isinstance(given, str) else given:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError("--agent-arg: expected KEY=VALUE, such as temperature=0.5")
        args[key.strip()] = parse_value(f"--agent-arg {key:.80}", value)
    for key, value in args.items():
        if not (isinstance(key, str) and key.isidentifier()):
            raise InputError(f"--agent-arg: {key!r:.80} cannot be the name of an argument")
        if _CREDENTIAL.search(key):
            raise InputError(f"--agent-arg {key}: arguments are stored in run.json; read a key from the environment")
        try:
            args[key] = json.loads(json.dumps(value, allow_nan=False, default=os.fspath))
        except (TypeError, ValueError, RecursionError):
            cause = f"is stored in run.json, so it must be a JSON value, not {type(value).__name__}"
            raise InputError(f"--agent-arg {key}: {cause}") from None
    return args


def find_agent(agent: Any) -> AgentSource:
    return _find_named(agent) if isinstance(agent, str) else _describe_object(agent)


def _describe_object(given: Any) -> AgentSource:
    """A class or function at the top of a module is identified as it would be by name. Anything else is by its code."""
    target = given
    while isinstance(target, partial):
        target = target.func
    target = target if inspect.isclass(target) or inspect.isroutine(target) else type(target)
    module, name = target.__module__, f"{target.__module__}:{target.__qualname__}"
    path = Path(file) if (file := getattr(sys.modules.get(module), "__file__", None)) else None
    files: Files = ((module, path),) if path else ()
    digest = ""
    if path and path.suffix == ".py" and module != "__main__":
        root = path.parents[min(module.count(".") + (path.name == "__init__.py"), len(path.parents) - 1)]
        within = "" if root == Path.cwd() else module.partition(".")[0]
        files = tuple(_with_imports(root, {module: path}, module, within).items())
        digest = _digest(files)
    if not digest or "<" in target.__qualname__ or isinstance(given, partial):
        digest = hashlib.sha256(ascii([digest, *_code_parts(given, module, set())]).encode()).hexdigest()
    return AgentSource(name=name, digest=digest, files=files, given=given)


def _code_parts(value: Any, module: str, seen: set[int]) -> Iterator[Any]:
    """The bytecode of an object in `module`, with the constants, functions and classes there that it refers to.

    A script's file cannot identify its agent, since adding `resume=True` to the script changes the file.
    """
    inner: list[Any] = []
    if isinstance(value, str | bytes | int | float | None):
        yield value
    elif isinstance(value, tuple | frozenset):
        inner = sorted(value, key=repr) if isinstance(value, frozenset) else [*value]
    elif id(value) in seen:
        return
    elif isinstance(value, CodeType):
        inner = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, partial):
        inner = [value.func, _as_constant(value.args), _as_constant(value.keywords)]
    elif isinstance(value, property):
        inner = [value.fget, value.fset]
    elif isinstance(value, staticmethod | classmethod):
        inner = [value.__func__]
    elif inspect.isfunction(value) and value.__module__ == module:
        inner = [value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        names = (name for name in _names_in(value.__code__) if not name.startswith("__"))
        inner += [_named_value(name, value.__globals__.get(name)) for name in names]
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty cell
                inner.append(cell.cell_contents)
    elif inspect.isclass(value) and value.__module__ == module:
        members = ((name, each) for name, each in vars(value).items() if callable(each) or not name.startswith("__"))
        inner = [*value.__bases__, *(_named_value(name, each) for name, each in members)]
    elif type(value).__module__ == module:
        inner = [type(value)]
    if not isinstance(value, tuple):
        seen.add(id(value))
    for each in inner:
        yield from _code_parts(each, module, seen)


def _named_value(name: str, value: Any) -> Any:
    """A list, set or dict counts as a constant only if its name is in capitals. Others may fill up during a run."""
    return _as_constant(value) if name.isupper() else value


def _as_constant(value: Any) -> Any:
    """Converts containers and paths to the types that `_code_parts` reads."""
    if isinstance(value, dict | list | tuple):
        return tuple(map(_as_constant, value.items() if isinstance(value, dict) else value))
    return frozenset(value) if isinstance(value, set) else str(value) if isinstance(value, Path) else value


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _find_named(spec: str) -> AgentSource:
    """Locates the agent without importing it. The working folder is searched before installed modules."""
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
    named = _Named(root, attribute, files, _digest(files))
    return AgentSource(name=f"{module}:{attribute}", digest=named.digest, files=files, named=named)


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


def _digest(files: Files) -> str:
    return hashlib.sha256(ascii([(name, _read(path)) for name, path in files]).encode()).hexdigest()


@cache
def _unpickle(import_path: tuple[str, ...], data: bytes) -> Any:
    sys.path[:] = dict.fromkeys([*sys.path, *import_path])
    return cloudpickle.loads(data)


@cache
def _import(name: str, source: _Named) -> Any:
    if _digest(source.files) != source.digest:
        raise InputError(f"agent {name}: its source has changed since the run began")
    if (found := getattr(_execute(source), source.attribute, None)) is None:
        raise InputError(f"agent {name}: {source.files[0][1]} has no class or function {source.attribute!r}")
    return found


def _execute(source: _Named) -> ModuleType:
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
