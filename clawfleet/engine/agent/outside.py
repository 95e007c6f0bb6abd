"""Describes an outside agent: the command or preset that starts it, its options, and what identifies it in a resume.

`driver/outside/` starts and serves such agents.
"""

import hashlib
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from clawfleet.engine.agent.harnesses import HARNESSES, Harness
from clawfleet.engine.agent.kinds import COMMAND_AGENT, CONNECTED_AGENT
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.secrets import is_distinctive
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import StrictModel, validated

WIRE_FORMATS = ("openai", "openai_responses", "anthropic", "gemini")  # those that the proxy passes on

# The only variables of ours that an agent gets, unless the user names others.
_INHERITED = ("PATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "LANG", "LC_ALL", "LC_CTYPE", "TZ")
_SOURCE_SUFFIXES = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh")
_VERSION_TIMEOUT_S = 60


class _CommandOptions(StrictModel):
    env: Annotated[list[str], BeforeValidator(lambda v: v.replace(",", " ").split() if isinstance(v, str) else v)] = []  # noqa: RUF012


class _PresetOptions(StrictModel):
    context_window: Annotated[int, Field(ge=1000)] = 200_000  # tokens; the harness compacts its history near it


class _ConnectedOptions(StrictModel):
    port: Annotated[int, Field(ge=0, le=65535)] = 0


@dataclass(frozen=True, kw_only=True)
class OutsideAgent:
    command: tuple[str, ...] = ()  # empty for agents that connect by themselves
    harness: Harness | None = None  # for a preset
    variables: tuple[str, ...] = ()  # the names of further environment variables that it inherits
    context_window: int = 0
    port: int = 0  # of the server; 0 takes a free one
    args: dict[str, Any] = field(default_factory=dict)  # the options that can change a score
    digest: str | None = None  # of a command and its source files, or else the harness's version
    sources: dict[str, bytes] = field(default_factory=dict, repr=False)  # the content of those files, by path

    def edited_source(self) -> str | None:
        """A source file that has changed since the digest was made. May raise `OSError`."""
        return next((path for path, content in self.sources.items() if _read_source(path) != content), None)

    def environment(self, home: Path) -> dict[str, str]:
        """A clean environment, in which the agent finds no key and none of the user's own configuration."""
        inherited = {name: os.environ[name] for name in (*_INHERITED, *self.variables) if name in os.environ}
        return {"HOME": str(home), "TMPDIR": str(home), **inherited}


def find_outside_agent(
    name: str, command: str | Sequence[str] | None, args: Mapping[str, Any], model: ModelConfig | None
) -> OutsideAgent:
    """`name` is that of an outside `AgentKind`, and `args` are the `--agent-arg`s. Raises `InputError`."""
    if model and BACKENDS[model.backend].module not in WIRE_FORMATS:
        raise InputError(f"backend {model.backend}: an outside agent's requests cannot be passed on to it")
    if name == COMMAND_AGENT:
        return _own_command(command, validated(_CommandOptions, args, "--agent-arg"), model)
    if name == CONNECTED_AGENT:
        return OutsideAgent(port=validated(_ConnectedOptions, args, "--agent-arg").port)
    assert model
    return _preset(name, validated(_PresetOptions, args, "--agent-arg"), model)


def resolve_command(command: str | Sequence[str] | None, folder: Path) -> list[str]:
    """A command's words. An agent starts in an empty folder, so those that name a file in `folder` become absolute."""
    try:
        words = shlex.split(command) if isinstance(command, str) else [*map(os.fspath, command or ())]
    except (ValueError, TypeError) as error:
        raise InputError(f"--agent-command: cannot be split into words: {error}") from None
    if not words or any("\0" in word for word in words):
        raise InputError("--agent-command: expected a program and its arguments, such as 'python agent.py'")
    # As in a shell, a program's name with no slash in it is looked for on the PATH alone.
    return [word if not at and os.sep not in word else _absolute(word, folder) for at, word in enumerate(words)]


def _absolute(word: str, folder: Path) -> str:
    flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
    with suppress(OSError, RuntimeError):  # a word may be too long for a path, or name no user's home
        path = folder.absolute() / Path(value).expanduser()
        if path.is_file() or (os.sep in value and path.is_dir()):
            return f"{flag}{equals}{path}"
    return word


def _own_command(
    given: str | Sequence[str] | None, options: _CommandOptions, model: ModelConfig | None
) -> OutsideAgent:
    words = resolve_command(given, Path())
    keys = [*filter(is_distinctive, model.secrets if model else ())]
    if any(key in word for key in keys for word in words):
        raise InputError("--agent-command: holds the model's key, which the agent does not need; leave it out")
    if not (program := shutil.which(words[0])):
        raise InputError(f"--agent-command: {words[0]!r:.200} is not a program on the PATH, or cannot be executed")
    for name in options.env:
        if name not in os.environ:
            raise InputError(f"--agent-arg env: ${name.partition('=')[0]:.80} is not set; give only variables' names")
        if any(key in os.environ[name] for key in keys):
            raise InputError(f"--agent-arg env: ${name} holds the model's key, which the agent does not need")
    # The program and its source files may move to another folder or machine. Any other path is all that identifies
    # its file, and checkpoints often differ only in their folders.
    names = [Path(words[0]).name, *(Path(word).name if _is_source(word) else word for word in words[1:])]
    digest, sources = hashlib.sha256(json.dumps(names).encode()), {}
    for path in filter(_is_source, words):
        try:
            sources[path] = _read_source(path)
        except OSError as error:
            raise InputError(f"--agent-command: {path}: {error.strerror}") from None
        digest.update(sources[path])
    return OutsideAgent(
        command=(str(Path(program).absolute()), *words[1:]),
        variables=tuple(options.env),
        digest=digest.hexdigest()[:16],
        sources=sources,
    )


def _read_source(path: str) -> bytes:
    return Path(path).read_bytes().replace(b"\r\n", b"\n")


def _is_source(word: str) -> bool:
    return word.endswith(_SOURCE_SUFFIXES) and os.path.isfile(word)  # noqa: PTH113 (it never raises)


def _preset(name: str, options: _PresetOptions, model: ModelConfig) -> OutsideAgent:
    harness = HARNESSES[name]
    if harness.backend not in (None, model.backend):
        raise InputError(f"--agent {name}: needs a model with the backend {harness.backend}, not {model.backend}")
    if not (program := shutil.which(name)):
        raise InputError(f"--agent {name}: {name} is not on the PATH; `npm install -g {harness.package}` installs it")
    command = (str(Path(program).absolute()),)
    return OutsideAgent(
        command=command,
        harness=harness,
        context_window=options.context_window,
        args=options.model_dump(),
        digest=f"version {_version(name, command)}",
    )


def _version(name: str, command: Sequence[str]) -> str:
    with TemporaryDirectory(prefix="clawfleet-") as home:
        environment = OutsideAgent().environment(Path(home)) | HARNESSES[name].offline
        try:
            found = subprocess.run(
                [*command, "--version"],
                cwd=home,
                env=environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=_VERSION_TIMEOUT_S,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise InputError(f"--agent {name}: `{name} --version` failed: {error}") from None
    if found.returncode or not found.stdout.split():
        cause = " ".join(found.stderr.split())[-200:]
        raise InputError(f"--agent {name}: `{name} --version` failed (Pi needs Node.js 22 or later): {cause}")
    return found.stdout.split()[-1][:80]
