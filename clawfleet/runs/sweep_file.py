"""A sweep file: models × agent settings × seeds, and the `run` flags that all cells share."""

import os
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model

from clawfleet.analysis.screening import EarlyStop
from clawfleet.analysis.tasks import TASKS
from clawfleet.engine.form import Form, first_problem
from clawfleet.engine.userfiles import read_toml, user_path
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.plan import Prepare, prepare
from clawfleet.runs.selection import is_set_name
from clawfleet.schedulers.budget import Cap

CELL_FLAGS = ("output", "model_config", "seed", "resume", "budget")  # the sweep sets these itself
MOST_CELLS = 500  # each holds a lock open

_PATHS = ("episodes", "release", "scene_dataset_config", "cache", "weights", "prompts")
_MISPLACED = "holds for all cells, so it goes above the first table"  # in TOML a key belongs to the table above it
_F = TypeVar("_F", bound=Form)


class _Table(Form):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class _Model(_Table):
    config: Annotated[str, Field(min_length=1)]
    name: str | None = None
    budget: Any = None


class _Axes(_Table):
    task: str = "humanclaw"
    models: Annotated[list[Any], Field(min_length=1)]
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies its defaults)
    seeds: Annotated[list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1)] = [0]  # noqa: RUF012
    output: str | None = None
    budget: Any = None
    early_stop: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class Kind:
    """A task, as a sweep sees it."""

    config: type[RunConfig]
    prepare: Prepare
    flags: tuple[str, ...]  # that all cells share
    setting_flags: tuple[str, ...]
    is_path: Callable[[str, Any], bool]  # from a flag's name and value

    def form(self, base: type[_Table], names: Sequence[str]) -> Any:
        kinds = get_type_hints(self.config)
        fields: dict[str, Any] = {name: (kinds[name], None) for name in names}
        return create_model(base.__name__, __base__=base, **fields)


def _is_path(name: str, value: Any) -> bool:
    if name == "episodes":
        return not is_set_name(value)
    if name in ("weights", "prompts") and value in ("builtin", "release"):
        return False
    if name == "profile":
        return value.endswith(".json") or os.sep in value
    return name in _PATHS or (name == "agent" and ".py:" in value)


HUMANCLAW = Kind(
    config=RunConfig,
    prepare=prepare,
    flags=tuple(name for name in get_type_hints(RunConfig) if name not in CELL_FLAGS),
    setting_flags=("history", "images", "verifier", "mid_level_goal", "prompts", "parser", "agent"),
    is_path=_is_path,
)
KINDS = {"humanclaw": HUMANCLAW}


@dataclass(frozen=True, kw_only=True)
class SweepFile:
    """Its paths are taken from its own folder."""

    task: str
    models: dict[str, Path]
    caps: dict[str, Cap]
    settings: dict[str, dict[str, Any]]
    seeds: list[int]
    flags: dict[str, Any]
    output: Path | None
    overall: Cap | None
    early_stop: EarlyStop | None


def read_sweep(path: Path, kinds: Mapping[str, Kind] = KINDS) -> SweepFile:
    table = read_toml(path, "sweep")
    try:
        return _read(table, path.parent, kinds)
    except InputError as error:
        raise InputError(f"sweep {path}: {error}") from None


def _read(table: dict[str, Any], folder: Path, kinds: Mapping[str, Kind]) -> SweepFile:
    if (task := str(table.get("task", "humanclaw")).strip().lower()) not in kinds:
        raise InputError(f"task: expected {' or '.join(kinds)}, found {table['task']!r}")
    kind = kinds[task]
    for other, theirs in kinds.items():
        if foreign := [key for key in table if key in theirs.flags and key not in kind.flags]:
            raise InputError(f'{foreign[0]}: is for task = "{other}", but this sweep\'s task is {task}')
    top_form, setting_form = kind.form(_Axes, kind.flags), kind.form(_Table, kind.setting_flags)
    checked, flags_of = partial(_checked, above=top_form.model_fields), partial(_flags, folder=folder, kind=kind)
    top = checked(top_form, table, "")
    rows = [
        checked(_Model, {"config": row} if isinstance(row, str) else row, f"models, entry {number}: ")
        for number, row in enumerate(top.models, 1)
    ]
    names = _names([row.name or Path(row.config).stem for row in rows], "models")
    settings = top.settings or {"baseline": {}}
    _names(list(settings), "settings")
    for name, row in settings.items():
        if not isinstance(row, dict) and name in top_form.model_fields and name not in kind.setting_flags:
            raise InputError(f"settings: {name}: {_MISPLACED}")
    _names([*map(str, top.seeds)], "seeds")
    if (cells := len(rows) * len(settings) * len(top.seeds)) > MOST_CELLS:
        raise InputError(f"{cells:,} cells are more than the limit of {MOST_CELLS}")
    models = dict(zip(names, rows, strict=True))
    stop = None if top.early_stop is None else {"metric": TASKS[task].chief} | top.early_stop
    early_stop = None if stop is None else checked(EarlyStop, stop, "early_stop: ")
    if early_stop and early_stop.metric not in TASKS[task].success:
        raise InputError(f"early_stop: metric: expected one of {', '.join(TASKS[task].success)}")
    return SweepFile(
        task=task,
        models={name: folder / user_path(row.config) for name, row in models.items()},
        caps={
            name: Cap.read(row.budget, f"models: {name}: budget")
            for name, row in models.items()
            if row.budget is not None
        },
        settings={name: flags_of(checked(setting_form, row, f"settings.{name}: ")) for name, row in settings.items()},
        seeds=top.seeds,
        flags=flags_of(top),
        output=folder / user_path(top.output) if top.output else None,
        overall=None if top.budget is None else Cap.read(top.budget, "budget"),
        early_stop=early_stop,
    )


def _checked(form: type[_F], table: Any, where: str, above: Container[str]) -> _F:
    if not isinstance(table, dict):
        raise InputError(f"{where}expected a table, found {type(table).__name__}")
    try:
        return form.model_validate(table)
    except ValidationError as error:
        misplaced = [key for key in table if key not in form.model_fields and key in above]
        problem = f"{misplaced[0]}: {_MISPLACED}" if misplaced else None
        raise InputError(where + (problem or first_problem(error, form))) from None


def _names(names: list[str], where: str) -> list[str]:
    """They name folders, perhaps on a filesystem that ignores case."""
    for name in names:
        if not name.isprintable() or not 0 < len(name.encode()) <= 100 or name[0] == "." or {"/", "\\"} & set(name):
            raise InputError(f"{where}: {name!r} cannot name a folder; use up to 100 characters and no slash")
    for name, count in Counter(map(str.lower, names)).items():
        if count > 1:
            advice = "; give each a `name` of its own" if where == "models" else ""
            raise InputError(f"{where}: {name} is given {count} times{advice}")
    return names


def _flags(form: Form, folder: Path, kind: Kind) -> dict[str, Any]:
    given = {name: getattr(form, name) for name in kind.flags if name in form.model_fields_set}
    if empty := [name for name, value in given.items() if value == ""]:
        raise InputError(f"{empty[0]}: is empty; give a value, or leave it out")
    return given | {name: str(folder / user_path(value)) for name, value in given.items() if kind.is_path(name, value)}
