"""Where a launch's inputs came from, which `run.json` records so that `run --from` can find them again.

A run's settings hold only names and digests, since its files and its server may move. The sources hold the paths and
addresses, but never a credential: only keys that are listed here are recorded.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from yarl import URL

from clawfleet.engine.agent.outside import resolve_command
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.secrets import (
    credentials_in_url,
    is_distinctive,
    looks_like_key,
    names_credential,
    split_credentials,
)
from clawfleet.errors import InputError
from clawfleet.utils.validation import user_path

_FILE_FLAGS = ("prompts", "weights", "release", "profile", "scene_dataset_config", "agent_asset")
SOURCE_FLAGS = ("agent", *_FILE_FLAGS)
ADDRESS_KEYS = ("base_url", "azure_endpoint")
PACING_KEYS = (
    *("timeout_s", "retry_deadline_s", "attempt_backoff_s", "poll_interval_s"),
    *("requests_per_minute", "tokens_per_minute", "max_in_flight"),
)
_PLAIN_KEYS = (
    *(*PACING_KEYS, "price", "revision", "skip_checks", "stream"),
    *("queue_dir", "cloud_credentials", "project", "region"),
)
_HEADER_TEMPLATE = re.compile(r"((Bearer|Basic|Token) )?(\$\{\w+\}|\{key\})", re.ASCII)


class Sources(BaseModel):
    flags: dict[str, str] = {}  # by the config's field
    agent_command: list[str] = []  # empty if it may hold a key
    agent_env: list[str] = []  # the names of the variables that the command inherits
    model: dict[str, Any] = {}  # the keys of the model config that are not in the settings
    omitted: list[str] = []  # those of its keys that were left out or cut, since they may hold a credential


def record_sources(task: Task) -> Sources | None:
    """None for a task that `run --from` does not repeat."""
    if not isinstance(task, HumanClawTask):
        return None
    sources = Sources(flags=_flags(task))
    if task.outside and task.config.agent_command:
        command = resolve_command(task.config.agent_command, Path())
        sources.agent_command = [] if _may_hold_a_key(command) else command
        sources.agent_env = [*task.outside.variables]
    if task.model:
        _record_model(sources, task.model, _header_templates(task))
    return sources


def _flags(task: HumanClawTask) -> dict[str, str]:
    flags = {"agent": spelling} if (spelling := _agent_spelling(task)) else {}
    for name in _FILE_FLAGS:
        if value := getattr(task.config, name):
            is_path = isinstance(value, Path) or task.is_path(name, value)
            flags[name] = str(user_path(value).absolute() if is_path else value)
    return flags


def _agent_spelling(task: HumanClawTask) -> str | None:
    """How to name the user's own agent from any working folder, where that is possible."""
    if not (task.custom and isinstance(spelling := task.config.agent, str)):
        return None
    module, path = task.custom.files[0]
    is_file = ".py:" in spelling or path == Path.cwd() / f"{module}.py"
    return f"{path}:{spelling.rpartition(':')[2].strip()}" if is_file else spelling


def _may_hold_a_key(command: list[str]) -> bool:
    """Whether a word looks like a key, or follows a flag or a variable that is named like one."""
    parts = re.findall(r"[^\s=:'\"]+", " ".join(word for word in command if not os.path.exists(word)))  # noqa: PTH110
    is_named = any(names_credential(name.lstrip("-"), value) for name, value in pairwise(parts))
    return is_named or any(map(looks_like_key, parts)) or any(re.search(r"://[^/\s]*@", word) for word in command)


def _header_templates(task: Task) -> Mapping[str, Any]:
    """The config's headers as they were written, before variables were filled in."""
    source = task.model_source
    if source and task.model and task.model.headers:
        with suppress(InputError):
            if not isinstance(source.file, str | Path) or user_path(source.file).is_file():  # a pipe is read only once
                return source.fields().get("headers") or {}
    return {}


def _record_model(sources: Sources, model: ModelConfig, headers: Mapping[str, Any]) -> None:
    recorded, omitted = sources.model, sources.omitted
    recorded |= model.model_dump(mode="json", include={*_PLAIN_KEYS}, exclude_defaults=True)
    for key in () if model.serve else ADDRESS_KEYS:
        if given := getattr(model, key):
            urls = [*map(URL, [given] if isinstance(given, str) else given)]
            if not any(looks_like_key(url.path) for url in urls):
                public = [_without_credentials(url) for url in urls]
                recorded[key] = public[0] if isinstance(given, str) else public
            omitted += [key] * (key not in recorded or any(map(_has_credentials, urls)))
    if model.serve:
        placeholders = {name: value for name, value in model.serve.env.items() if value in ("{key}", "{key_file}")}
        env = model.serve.identity().get("env", {}) | placeholders
        recorded["serve"] = model.serve.model_dump(mode="json", exclude={"env"}, exclude_defaults=True)
        recorded["serve"] |= {"env": env} if env else {}
        omitted += [f"serve.env.{name}" for name in model.serve.env if name not in env]
    if (variable := model.api_key_env) and variable.isidentifier() and not looks_like_key(variable):
        recorded["api_key_env"] = variable
    in_settings = {name.lower() for name in model.identity().get("headers") or ()}
    for name, value in headers.items():
        if name.lower() in in_settings:
            continue
        if value is None or _HEADER_TEMPLATE.fullmatch(str(value)):
            recorded.setdefault("headers", {})[name] = value
        else:
            omitted.append(f"headers.{name}")
    key = model.api_key.get_secret_value() if model.api_key and not model.serve else ""
    omitted += ["api_key"] * (is_distinctive(key) and key not in map(str.strip, os.environ.values()))
    omitted += ["api_key_command"] * bool(model.api_key_command)  # one of its words may be the key
    omitted += ["extra_body"] * bool(split_credentials(model.extra_body or {})[1])
    secrets = [*filter(is_distinctive, model.secrets)]
    for name in [name for name, value in recorded.items() if any(secret in str(value) for secret in secrets)]:
        del recorded[name]
        omitted.append(name)


def _has_credentials(url: URL) -> bool:
    """Some gateways take a key under any name in the query."""
    return bool(credentials_in_url(url)) or looks_like_key(url.query_string)


def _without_credentials(url: URL) -> str:
    plain = url.with_user(None).with_fragment(None)
    return str(plain.with_query(None) if _has_credentials(plain) else plain)
