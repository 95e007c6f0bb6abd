"""`run --from`: rebuilds a run's flags from its `run.json`, and compares the new run's settings with the stored ones.

The folder may be a stranger's. Nothing here imports, starts or sends anything. Whatever is not known to be harmless is
described in `Repeat.requests`, which the user must confirm before the flags are used.
"""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from yarl import URL

from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.driver.resume import changed_settings
from clawfleet.driver.sources import ADDRESS_KEYS, PACING_KEYS, SOURCE_FLAGS, Sources
from clawfleet.driver.status import find_runs
from clawfleet.engine.agent.kinds import COMMAND_AGENT, CONNECTED_AGENT, is_custom
from clawfleet.engine.agent.loading import find_agent, read_agent_args
from clawfleet.engine.agent.outside import resolve_command
from clawfleet.engine.release.profile import find_release, profile_path
from clawfleet.engine.store.manifest import MANIFEST_FILE, RunManifest, read_manifest
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.tasks.split import is_generated_set
from clawfleet.engine.vlm.config import ModelConfig, key_variable
from clawfleet.engine.vlm.environment import fields_from_environment, is_trusted, variable_value, vendor_headers
from clawfleet.engine.vlm.overrides import apply_overrides, parse_overrides
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.usage import listed_price
from clawfleet.engine.world.config import BULLET, HABITAT
from clawfleet.errors import InputError
from clawfleet.utils.markup import printable
from clawfleet.utils.strict_model import describe_error, validated
from clawfleet.utils.validation import user_path

# Settings that are flags of the same name, and can only choose among clawfleet's own behaviours.
_PLAIN_SETTINGS = (
    *("precision", "solver_steps", "device", "seed", "max_steps", "metrics", "history", "images", "verifier"),
    *("mid_level_goal", "parser", "observe", "camera_fov", "agent_revision"),
)
_HARMLESS_FLAGS = {*_PLAIN_SETTINGS, "episodes", "n_rollouts", "camera_size", "world", "gpus"}
_HARMLESS_AGENTS = ("planner", "tools", "bare", "oracle", "random", COMMAND_AGENT)  # a command is confirmed by itself
_HARMLESS_MODEL_KEYS = {
    *("backend", "model", "max_tokens", "max_tokens_parameter", "temperature", "send_temperature", "response_format"),
    *("reasoning_effort", "reasoning_budget_tokens", "reasoning_budget_parameter", "cache_breakpoint", "service_tier"),
    *("api_version", "revision", "stream", *PACING_KEYS),
}
_PURPOSES = {
    "agent": "start, for each episode, the program",
    "agent_args": "give the agent the arguments",
    "agent_command": "run, for each episode, the command",
    "prompts": "run the prompt templates in",
    "weights": "load the motion weights",
    "release": "import the release's Python code from",
    "profile": "read the profile",
    "scene_dataset_config": "load the scenes",
    "api_key_command": "get a key by running the command",
    "headers": "send these headers, with each ${NAME} taken from your environment:",
    "extra_body": "add to each request",
    "price": "count the cost, and any budget, at the price",
    "queue_dir": "write requests into the folder",
}
_DESTINATION_KEYS = (*ADDRESS_KEYS, "api_key_env", "serve")  # described together, as where requests go
_BUNDLED_WEIGHTS = "clawfleet_bundled"
_NAME = re.compile(r"[\w-]{1,100}", re.ASCII)
_MAX_SHOWN_CHARS = 8000  # more would push the first requests off the screen
# The start of a setting's name, and the flag that names the file behind it.
_FLAG_OF_SETTING = {
    "weights.": "weights",
    "prompts.name": "prompts",
    "release.profile": "profile",
    "release.values.": "profile",
    "release.digests.scenes": "scene_dataset_config",
    "release.digests.body": "agent_asset",
}


@dataclass(frozen=True, kw_only=True)
class Repeat:
    folder: Path
    stored: RunManifest
    given: Mapping[str, Any]  # the flags that the user typed
    flags: dict[str, Any]  # for `RunConfig`: the stored ones, and over them the given ones
    requests: list[str] = field(default_factory=list)  # what the stored flags would run, read or send
    omitted: list[str] = field(default_factory=list)  # keys of the model config that were not stored

    def differences(self, task: Task) -> list[str]:
        """How the loaded run differs from the stored one.

        Raises `InputError` if that is because one of the run's files was not found, and no flag chose another.
        """
        changes = [*changed_settings(self.stored.settings.model_dump(), task.settings().model_dump())]
        for start, name in _FLAG_OF_SETTING.items():
            excuses = {name, "episodes", "release", "profile", *(["agent", "agent_command"] * (name == "prompts"))}
            if (found := [each for each in changes if each.startswith(start)]) and not excuses & {*self.given}:
                advice = f"give {_flag(name)}, with the run's own or with the one to use instead"
                raise InputError(f"--from {self.folder}: {printable('; '.join(found))}; {advice}")
        old, new = ({episode.key for episode in run.episodes} for run in (self.stored, task))
        if old != new:
            changes.append(f"episodes were {len(old):,}, now {len(new):,}, of which {len(old & new):,} are the same")
        return changes


def plan_repeat(folder: Path, given: Mapping[str, Any]) -> Repeat:
    """The flags that repeat the run in `folder`. If it says too little, an `InputError` names the flag to give."""
    folder = user_path(folder)
    if (runs := find_runs(folder)) != [folder]:
        raise InputError(f"--from {folder}: is a folder of runs; name one, such as {printable(str(runs[0]))}")
    stored = read_manifest(folder)
    if stored.settings.task != RunConfig.task:
        title = TASK_ANALYSES[stored.settings.task].title
        raise InputError(f"--from {folder}: holds a {printable(title)} run, and only a HumanCLAW run can be repeated")
    if stored.shard and "shard" in given and "episodes" not in given:
        raise InputError(f"--shard: {folder} lists only the episodes of shard {stored.shard.name}; give --episodes too")
    row = next((launch["sources"] for launch in reversed(stored.launches) if "sources" in launch), None)
    sources = None if row is None else validated(Sources, row, f"run {folder / MANIFEST_FILE}: launches: sources")
    flags = _setting_flags(folder, stored) | _source_flags(folder, sources or Sources())
    unused, given_args = _unused_flags(flags, given), read_agent_args(given.get("agent_args"))
    stored_args = {} if "agent_args" in unused else flags.pop("agent_args", {})
    flags = {name: value for name, value in flags.items() if name not in (*given, *unused)}
    if stored_args := {name: value for name, value in stored_args.items() if name not in given_args}:
        flags["agent_args"] = stored_args
    requests, omitted = [*_flag_requests(folder, flags)], []
    if stored.settings.release and "profile" not in {*flags, *given, *unused}:
        flags["profile"] = _named_profile(folder, stored.settings.release, (flags | dict(given)).get("release"))
    if stored.settings.model and not ("model" in unused or given.get("model") or given.get("model_config")):
        overrides = parse_overrides(given.get("model_args") or ())
        flags["model_config"] = model = _model_fields(folder, stored.settings.model, sources, overrides)
        requests += _model_requests(folder, model, overrides)
        omitted = [key for key in (sources.omitted if sources else ()) if not _is_replaced(key, overrides)]
    if sum(map(len, requests)) > _MAX_SHOWN_CHARS:
        raise InputError(f"--from {folder}: asks for too much to show; give your own --agent and --model-config")
    flags |= {**given, "agent_args": stored_args | given_args or None}
    return Repeat(folder=folder, stored=stored, given=given, flags=flags, requests=requests, omitted=omitted)


def _setting_flags(folder: Path, stored: RunManifest) -> dict[str, Any]:
    """The flags that the settings alone give, in a run of any release."""
    settings = stored.settings
    flags = {name: value for name in _PLAIN_SETTINGS if (value := getattr(settings, name)) not in (None, [])}
    flags["episodes"] = (folder / MANIFEST_FILE).absolute()
    flags["n_rollouts"] = 1 + max((episode.rollout for episode in stored.episodes), default=0)
    # What only followed from the episodes is left to do so again, since --episodes may choose others.
    source, prompts = "builtin" if settings.generated else "release", (settings.prompts or {}).get("name")
    if settings.parser == ("release" if prompts == "release" else "strict"):
        del flags["parser"]
    if settings.generated and settings.device == "cpu":
        del flags["device"]
    optional = {
        "agent": settings.agent,
        "agent_args": settings.agent_args,
        "camera_size": "x".join(map(str, settings.camera_size or ())),
        "world": settings.world not in (BULLET, HABITAT) and settings.world,
        "gpus": (settings.renderer, settings.device) == ("default", "cpu") and "none",
        "prompts": prompts in ("builtin", "release") and prompts != source and prompts,
        "weights": settings.weights.get("name") == _BUNDLED_WEIGHTS and not settings.generated and "builtin",
    }
    return flags | {name: value for name, value in optional.items() if value}


def _source_flags(folder: Path, sources: Sources) -> dict[str, Any]:
    """The recorded flags, without paths that this machine lacks. `Repeat.differences` checks what replaces those."""
    flags: dict[str, Any] = {}
    for name, value in sources.flags.items():
        if name not in SOURCE_FLAGS:
            where = f"run {folder / MANIFEST_FILE}: launches: sources: flags"
            raise InputError(f"{where}: {_shown(name):.80} is not a flag that this release records")
        path = value.rpartition(":")[0] if name == "agent" else value
        if not HumanClawTask.is_path(name, value) or os.path.exists(path):  # noqa: PTH110 (never raises)
            flags[name] = value
    if sources.agent_command:
        flags["agent_command"] = resolve_command(sources.agent_command, Path())
    return flags | ({"agent_args": {"env": sources.agent_env}} if sources.agent_env else {})


def _named_profile(folder: Path, described: Mapping[str, Any], release: str | Path | None) -> str:
    """The release's own profile with the stored name, for a run that has no path to its profile."""
    name = str(described.get("profile"))
    if not (_NAME.fullmatch(name) and profile_path(find_release(release), name).is_file()):
        raise InputError(f"--from {folder}: the release has no profile {_shown(name):.80}; give --profile")
    return name


def _unused_flags(flags: Mapping[str, Any], given: Mapping[str, Any]) -> set[str]:
    """The stored flags that make no sense beside the given ones, such as the planner's when another agent is given."""
    unused = {"gpus", "device"} if {"gpus", "device"} & {*given} else set()
    if is_generated_set(given.get("episodes", "")):
        unused |= {"profile", "scene_dataset_config", "agent_asset"}
    if {"agent", "agent_command"} & {*given}:
        unused |= {"agent", "agent_command"}
        if given.get("agent", COMMAND_AGENT).rpartition(":")[2] != flags.get("agent", "").rpartition(":")[2]:
            unused |= {"agent_args", "agent_revision", "images"}
    agent = {name: value for name, value in flags.items() if name not in unused} | dict(given)
    return unused | HumanClawTask.unused_fields(agent)


def _flag_requests(folder: Path, flags: Mapping[str, Any]) -> Iterator[str]:
    if flags.get("agent") == COMMAND_AGENT and "agent_command" not in flags:
        raise InputError(f"--from {folder}: does not record its agent's command; give --agent-command")
    if flags.get("agent") == CONNECTED_AGENT:
        raise InputError(f"--from {folder}: its agent connected to `serve-env`; give --agent or --agent-command")
    for name, value in flags.items():
        if name == "agent_args" and value.get("env") and not is_custom(flags.get("agent", COMMAND_AGENT)):
            yield f"give the agent the values of the environment variables in {_shown(value)}"
        elif name == "agent" and is_custom(value):
            yield f"import and run {_shown(value)}, from the Python code in {_shown(_agent_files(folder, value))}"
        elif not _is_harmless(name, value):
            yield f"{_PURPOSES.get(name, f'use {_flag(name)}')} {_shown(value)}"


def _is_harmless(name: str, value: Any) -> bool:
    if name == "agent":
        return value in _HARMLESS_AGENTS
    if name in ("prompts", "weights"):
        return value in ("builtin", "release")
    if name in ("agent_asset", "profile"):  # a name, rather than a path
        return bool(_NAME.fullmatch(value))
    return name in _HARMLESS_FLAGS and str(value).isprintable()


def _agent_files(folder: Path, agent: str) -> list[str]:
    try:
        return [str(path) for _, path in find_agent(agent).files]  # this reads the files, and imports none
    except InputError:
        raise InputError(f"--from {folder}: its agent {_shown(agent):.200} was not found; give --agent") from None


def _model_fields(
    folder: Path, identity: dict[str, Any], sources: Sources | None, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """The stored model config. Raises `InputError` unless it says, or the user does, which server to ask."""
    fields = identity | (sources.model if sources else {})
    if all(isinstance(each, dict) for each in (identity.get("headers"), fields.get("headers"))):
        fields["headers"] = identity["headers"] | fields["headers"]
    backend = BACKENDS.get(str(fields.get("backend")))
    if backend and "base_url" in backend.keys and not variable_value(backend.url_variable):
        is_given = {key.partition(".")[0] for key in (*fields, *overrides)} & {"base_url", "serve"}
        if sources:
            is_at_vendor = "base_url" not in sources.omitted
        else:  # earlier releases recorded no address
            host = URL(backend.default_url).host or ""
            is_at_vendor = bool(listed_price(host, str(fields.get("model")), date.today().isoformat()))
        if not (is_given or is_at_vendor):
            advice = "give -M base_url=URL, or --model-config"
            raise InputError(f"--from {folder}: does not record the address of its model's server; {advice}")
    return fields


def _model_requests(folder: Path, stored: dict[str, Any], overrides: Mapping[str, Any]) -> Iterator[str]:
    fields = apply_overrides(stored, overrides)
    try:
        model = ModelConfig.model_validate(fields | fields_from_environment(fields, Path()))
    except ValueError as error:
        cause = describe_error(error, ModelConfig) if isinstance(error, ValidationError) else error
        raise InputError(f"--from {folder}: model: {cause}; correct it with -M, or give --model-config") from None
    harmless = [key for key in _HARMLESS_MODEL_KEYS if str(stored.get(key)).isprintable()]  # later messages show them
    doubtful = [
        key
        for key, value in stored.items()
        if key in fields and key not in (*harmless, *overrides) and value not in (None, {})
    ]
    if not doubtful:
        return
    if serve := model.serve:
        words = serve.command_line(
            model.model, port="{port}", gpus=serve.gpus or 1, gpu_share=0.9, key_file="{key_file}"
        )
        variables = f", with the variables {_shown(serve.env)}" * bool(serve.env)
        yield f"start a server with the command {_shown(words)} in {_shown(serve.cwd)}{variables}"
    elif not model.queue_dir:
        yield f"send requests to {_shown([*map(str, model.base_urls)])} with {_credential(model)}"
        backend = BACKENDS[model.backend]
        if is_trusted(model.base_urls, backend) and (names := [*vendor_headers(backend)]):
            yield f"send there the headers {_shown(names)}, which your {backend.title} environment variables set"
    for key in doubtful:
        if key not in _DESTINATION_KEYS:
            yield f"{_PURPOSES.get(key, f'set {_shown(key)} in the model config to')} {_shown(fields[key])}"


def _credential(model: ModelConfig) -> str:
    """Which of the user's credentials would go with each request."""
    if model.api_key or model.api_key_command:
        return "the key from " + ("api_key" if model.api_key else "api_key_command")
    if model.cloud_credentials:
        return f"your {model.cloud_credentials} credentials"
    backend, variable = BACKENDS[model.backend], key_variable(model)
    choices = [f"the value of your environment variable {_shown(variable)}"] if variable else []
    if backend.cloud and not model.api_key_env and is_trusted(model.base_urls, backend):
        choices.append(f"your {backend.cloud} credentials")
    return ", or else ".join(choices) or "no key"


def _is_replaced(key: str, overrides: Mapping[str, Any]) -> bool:
    if key.startswith("api_key"):
        return any(name.startswith("api_key") for name in overrides)
    return any(f"{key}.".startswith(f"{name}.") for name in overrides)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _shown(value: Any) -> str:
    """The exact value, with every character that could deceive a reader or a terminal escaped."""
    return json.dumps(value, default=str).replace("\x7f", r"\u007f")
