"""Sweeps: models × settings × seeds on one fleet. Each is an ordinary run in OUTPUT/MODEL/SETTING/seed-N."""

import difflib
import os
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from itertools import product
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model

from clawfleet.analysis.early_stopping import EarlyStop
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.driver.config import LaunchOptions, RunSpec, load_task
from clawfleet.engine.agent.loading import read_agent_args
from clawfleet.engine.agent.outside import resolve_command
from clawfleet.engine.tasks.base import TASKS, Task, task_class
from clawfleet.engine.vlm.overrides import read_overrides
from clawfleet.errors import InputError
from clawfleet.schedulers.budget import BudgetLimit
from clawfleet.utils.strict_model import StrictModel, describe_error
from clawfleet.utils.validation import read_toml, user_path


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """A sweep file, and overrides of its values. Each field is the `clawfleet sweep` flag of the same name."""

    file: str | Path
    output: str | Path | None = None
    only: Sequence[str] = ()  # models, by name
    budget: str | float | None = None  # for all models together
    model_budgets: Mapping[str, str | float] = field(default_factory=dict)  # by name
    flags: Mapping[str, Any] = field(default_factory=dict)  # `RunConfig` fields that all runs share


_SET_BY_SWEEP = ("output", "model_config", "model", "seed", "resume", "budget")
_AGENT_KEYS = {"agent", "agent_command"}
# The keys of a model config that a setting may change. A model's settings share its server, key and rate limiter.
_REQUEST_KEYS = (
    *("max_tokens", "max_tokens_parameter", "temperature", "send_temperature", "response_format", "extra_body"),
    *("reasoning_effort", "reasoning_budget_tokens", "reasoning_budget_parameter", "cache_breakpoint", "service_tier"),
)
MAX_RUNS = 500  # each keeps a lock file open

_MISPLACED = "holds for all runs, so it goes above the first table"  # in TOML a key belongs to the table above it
_T = TypeVar("_T", bound=StrictModel)


class _SweepTable(StrictModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class _ModelTable(_SweepTable):
    config: Annotated[str, Field(min_length=1)] | None = None
    model: Annotated[str, Field(min_length=1)] | None = None
    name: str | None = None
    budget: Any = None


class _TopTable(_SweepTable):
    task: str = "humanclaw"
    models: Annotated[list[Any], Field(min_length=1)]
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies its defaults)
    seeds: Annotated[list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1)] = [0]  # noqa: RUF012
    output: str | None = None
    budget: Any = None
    early_stop: dict[str, Any] | None = None


def _shared_flags(task: type[Task]) -> list[str]:
    """The config fields that a sweep file may set for all its runs."""
    return [each.name for each in fields(task.config_type) if each.name not in _SET_BY_SWEEP]


def _table_type(task: type[Task], base: type[_SweepTable], names: Sequence[str]) -> Any:
    """Extends `base` with these fields of the task's config."""
    types = get_type_hints(task.config_type)
    extra: dict[str, Any] = {name: (types[name], None) for name in names}
    return create_model(base.__name__, __base__=base, **extra)


@dataclass(frozen=True, kw_only=True)
class SweepFile:
    """A validated sweep file. Relative paths in it have been resolved from the file's own folder."""

    task: str
    models: dict[str, dict[str, Any]]  # each entry's config fields
    budgets: dict[str, BudgetLimit]
    settings: dict[str, dict[str, Any]]
    seeds: list[int]
    flags: dict[str, Any]
    output: Path | None
    overall_budget: BudgetLimit | None
    early_stop: EarlyStop | None


def read_sweep(path: Path) -> SweepFile:
    table = read_toml(path, "sweep")
    try:
        return _parse_sweep(table, path.parent)
    except InputError as error:
        raise InputError(f"sweep {path}: {error}") from None


def _parse_sweep(table: dict[str, Any], folder: Path) -> SweepFile:
    if (task_name := str(table.get("task", "humanclaw")).strip().lower()) not in TASKS:
        raise InputError(f"task: expected {' or '.join(TASKS)}, found {table['task']!r}")
    task = task_class(task_name)
    top_type = _table_type(task, _TopTable, _shared_flags(task))
    setting_type = _table_type(task, _SweepTable, [*task.sweep_settings, "model_args"])
    entry_type = _table_type(task, _ModelTable, [*task.sweep_settings, "model_args"])
    for key in (key for key in table if key not in top_type.model_fields):
        if other := next((other for other in TASKS if key in _shared_flags(task_class(other))), None):
            raise InputError(f'{key}: is for task = "{other}", but this sweep\'s task is {task_name}')
    validate = partial(_validate_table, above=top_type.model_fields)
    flags_of = partial(_flags, folder=folder, task=task)
    top = validate(top_type, table, "")
    rows = [
        validate(entry_type, _as_table(row, folder, task), f"models, entry {number}: ")
        for number, row in enumerate(top.models, 1)
    ]
    entries = [_entry_flags(row, folder, task, f"models, entry {number}") for number, row in enumerate(rows, 1)]
    names = _folder_names(
        [row.name or _default_name(entry) for row, entry in zip(rows, entries, strict=True)], "models"
    )
    settings = top.settings or {"baseline": {}}
    _folder_names(list(settings), "settings")
    for name, row in settings.items():
        if not isinstance(row, dict) and name in top_type.model_fields and name not in task.sweep_settings:
            raise InputError(f"settings: {name}: {_MISPLACED}")
    _folder_names([*map(str, top.seeds)], "seeds")
    if (runs := len(rows) * len(settings) * len(top.seeds)) > MAX_RUNS:
        raise InputError(f"{runs:,} runs are more than the limit of {MAX_RUNS}")
    settings = {name: flags_of(validate(setting_type, row, f"settings.{name}: ")) for name, row in settings.items()}
    for name, key in ((name, key) for name, row in settings.items() for key in _model_args(row.get("model_args"))):
        if key.partition(".")[0] not in _REQUEST_KEYS:
            cause = f"a setting may change only {', '.join(_REQUEST_KEYS)}; for another key, add an entry to `models`"
            raise InputError(f"settings.{name}: model_args: {key}: {cause}")
    models = dict(zip(names, rows, strict=True))
    early_stop = None
    if top.early_stop is not None:
        metric = TASK_ANALYSES[task_name].stop_metric(top.early_stop.get("metric"))
        early_stop = validate(EarlyStop, top.early_stop | {"metric": metric}, "early_stop: ")
    return SweepFile(
        task=task_name,
        models=dict(zip(names, entries, strict=True)),
        budgets={
            name: BudgetLimit.read(row.budget, f"models: {name}: budget")
            for name, row in models.items()
            if row.budget is not None
        },
        settings=settings,
        seeds=top.seeds,
        flags=flags_of(top),
        output=folder / user_path(top.output) if top.output else None,
        overall_budget=None if top.budget is None else BudgetLimit.read(top.budget, "budget"),
        early_stop=early_stop,
    )


def _as_table(entry: Any, folder: Path, task: type[Task]) -> Any:
    """A text in `models` is a baseline's name, a model's name such as openai/gpt-5.5, or the path of a config."""
    if not isinstance(entry, str):
        return entry
    text = entry.strip()
    if text.lower().endswith(".json") or os.path.exists(folder / user_path(text)):  # noqa: PTH110 (it never raises)
        return {"config": text}
    return {"agent" if "model" in task.unused_fields({"agent": text}) else "model" if "/" in text else "config": text}


def _entry_flags(row: _ModelTable, folder: Path, task: type[Task], where: str) -> dict[str, Any]:
    flags = _flags(row, folder, task)
    if row.config and row.model:
        raise InputError(f"{where}: has both config and model; leave one out")
    if not (row.config or row.model or flags.keys() & _AGENT_KEYS):
        raise InputError(f"{where}: config: missing; give it, or a model's name in `model`, or an `agent`")
    if row.config:
        return flags | {"model_config": folder / user_path(row.config)}
    return flags | ({"model": row.model} if row.model else {})


def _default_name(entry: Mapping[str, Any]) -> str:
    """The config file's stem or the last part of the model's name, joined with the name of the entry's own agent."""
    model = entry["model_config"].stem if "model_config" in entry else entry.get("model", "").rpartition("/")[2]
    agent = "command" if "agent_command" in entry else str(entry.get("agent", "")).rpartition(":")[2]
    return "-".join(filter(None, [model, agent]))


def _validate_table(table_type: type[_T], table: Any, where: str, above: Container[str]) -> _T:
    """`above` are the top-level keys, which are easily put under a table by mistake."""
    if not isinstance(table, dict):
        raise InputError(f"{where}expected a table, found {type(table).__name__}")
    try:
        return table_type.model_validate(table)
    except ValidationError as error:
        misplaced = [key for key in table if key not in table_type.model_fields and key in above]
        problem = f"{misplaced[0]}: {_MISPLACED}" if misplaced else describe_error(error, table_type)
        raise InputError(where + problem) from None


def _folder_names(names: list[str], where: str) -> list[str]:
    """Checks that each name can be that of a folder of its own, even on a filesystem that ignores case."""
    for name in names:
        if not name.isprintable() or not 0 < len(name.encode()) <= 100 or name[0] == "." or {"/", "\\"} & set(name):
            raise InputError(f"{where}: {name!r} cannot name a folder; use up to 100 characters and no slash")
    for name, count in Counter(map(str.lower, names)).items():
        if count > 1:
            advice = "; give each a `name` of its own" if where == "models" else ""
            raise InputError(f"{where}: {name} is given {count} times{advice}")
    return names


def _flags(table: StrictModel, folder: Path, task: type[Task]) -> dict[str, Any]:
    """The config fields that a table sets, with paths resolved from `folder`."""
    given = {name: getattr(table, name) for name in _shared_flags(task) if name in table.model_fields_set}
    if empty := [name for name, value in given.items() if value == ""]:
        raise InputError(f"{empty[0]}: is empty; give a value, or leave it out")
    if "agent_command" in given:
        given["agent_command"] = resolve_command(given["agent_command"], folder)
    return given | {name: str(folder / user_path(value)) for name, value in given.items() if task.is_path(name, value)}


def _model_args(given: Mapping[str, Any] | Sequence[str] | None, prefix: str = "") -> dict[str, Any]:
    """As dotted keys, so that `extra_body.top_k = 3` in TOML keeps the other fields of `extra_body`."""
    if not isinstance(given, Mapping):
        return dict(read_overrides(given))
    found: dict[str, Any] = {}
    for key, value in given.items():
        is_nested = isinstance(value, dict) and value and key != "response_format"
        found |= _model_args(value, f"{prefix}{key}.") if is_nested else {f"{prefix}{key}": value}
    return found


class _Cell(NamedTuple):
    model: str
    setting: str
    flags: dict[str, Any]


def _cells(file: SweepFile, task: type[Task], overrides: Mapping[str, Any]) -> list[_Cell]:
    """Every model with every setting, except that an entry's own agent or a baseline is not run twice alike."""
    cells: list[_Cell] = []
    for model, entry in file.models.items():
        settings, has_agent = file.settings, bool(entry.keys() & _AGENT_KEYS)
        if has_agent:  # a setting that names another agent does not apply to it
            settings = {name: each for name, each in settings.items() if not each.keys() & _AGENT_KEYS}
        for name, setting in (settings or {"baseline": {}}).items():
            chooser = entry if has_agent else setting
            cell = _Cell(model, name, _merged([file.flags, entry, overrides, setting], chooser))
            unused = task.unused_fields(cell.flags) if chooser.keys() & _AGENT_KEYS else set()
            if has_agent or "model" in unused:
                if "model" in unused or not (entry.get("model") or entry.get("model_config")):
                    unused |= {"model", "model_config", "model_args", "cache"}
                flags = {key: value for key, value in cell.flags.items() if key not in unused or key in chooser}
                cell = _Cell(model if has_agent else flags["agent"], name, flags)
                if any(cell.model == each.model and cell.flags == each.flags for each in cells):
                    continue
            cells.append(cell)
    return cells


def _merged(layers: Sequence[Mapping[str, Any]], chooser: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win, and arguments are merged key by key. If `chooser` names an agent, that is the agent."""
    flags = {key: value for layer in layers for key, value in layer.items()}
    flags["model_args"] = {k: v for layer in layers for k, v in _model_args(layer.get("model_args")).items()}
    if "agent_args" in flags:
        flags["agent_args"] = _merged_agent_args(layers)
    if chooser.keys() & _AGENT_KEYS:
        flags = {key: value for key, value in flags.items() if key not in _AGENT_KEYS}
        flags |= {key: chooser[key] for key in chooser.keys() & _AGENT_KEYS}
    return flags


def _merged_agent_args(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A layer that gives both an agent and arguments starts anew, since earlier arguments may be another agent's."""
    merged: dict[str, Any] = {}
    for layer in layers:
        if "agent_args" in layer and layer.keys() & _AGENT_KEYS:
            merged = {}
        merged |= read_agent_args(layer.get("agent_args"))
    return merged


def load_sweep(config: SweepConfig, keyless: bool = False) -> tuple[list[RunSpec], LaunchOptions]:
    """Reads the file and every run's inputs. A `keyless` sweep needs no API keys, and can only be estimated."""
    path = user_path(config.file)
    file = read_sweep(path)
    task = task_class(file.task)
    output = user_path(config.output or file.output or Path("outputs", path.stem))
    for flag in config.flags:
        if flag not in _shared_flags(task):
            raise InputError(f"flags: {flag!r} is not one that a sweep's runs share, where the task is {file.task}")
    cells = _cells(file, task, config.flags)
    settings_of = Counter(cell.model for cell in cells)
    only = _model_names([config.only] if isinstance(config.only, str) else config.only, settings_of, "--only")
    budgeted = _model_names(config.model_budgets, settings_of, "--budget")

    runs: list[RunSpec] = []
    labels: dict[Path, str] = {}
    for (model, setting, flags), seed in product(cells, file.seeds):
        folder, is_alone = output / model / setting / f"seed-{seed}", settings_of[model] == 1
        parts = [model, *[setting] * (not is_alone), *[f"seed {seed}"] * (len(file.seeds) > 1)]
        label = labels[folder] = " ".join(parts)
        if not only or model in only:
            run_config = task.config_type(output=folder, seed=seed, resume=True, **flags)
            try:
                runs.append(RunSpec(load_task(run_config, runs[0].task if runs else None, keyless), model, label))
            except InputError as error:
                raise InputError(f"sweep {path}: {label}: {error}") from None
    try:
        task.check_sweep([run.task for run in runs])
    except InputError as error:
        raise InputError(f"sweep {path}: {error}") from None
    if file.early_stop and runs[0].task.config.shard:
        raise InputError(f"sweep {path}: early_stop: needs the whole set, so it cannot go with shard")
    if file.early_stop and not runs[0].task.has_metrics:
        raise InputError(f"sweep {path}: early_stop: needs metrics, which are off")

    budgets = zip(budgeted, config.model_budgets.values(), strict=True)
    options = LaunchOptions(
        folder=output,
        budgets=file.budgets | {model: BudgetLimit.read(limit, f"--budget {model}") for model, limit in budgets},
        overall_budget=file.overall_budget if config.budget is None else BudgetLimit.read(config.budget, "--budget"),
        labels=labels,
        early_stop=file.early_stop,
    )
    options.check_budgets(runs)
    return runs, options


def _model_names(names: Iterable[str], models: Iterable[str], flag: str) -> list[str]:
    """The sweep's own spelling of each model name that a flag gives."""
    by_lower = {model.lower(): model for model in models}
    for name in names:
        if name.strip().lower() not in by_lower:
            nearest = difflib.get_close_matches(name, by_lower.values(), n=1)
            advice = f"did you mean {nearest[0]!r}?" if nearest else f"it has {', '.join(by_lower.values())}"
            raise InputError(f"{flag} {name}: the sweep has no such model; {advice}")
    return [by_lower[name.strip().lower()] for name in names]
