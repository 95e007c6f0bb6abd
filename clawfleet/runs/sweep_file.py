"""A sweep file: models × agent settings × seeds, and the `run` flags that all cells share."""

import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import ConfigDict, Field, ValidationError, create_model

from clawfleet.analysis.screening import EarlyStop
from clawfleet.engine.form import Form, first_problem
from clawfleet.engine.userfiles import read_toml, user_path
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.selection import is_set_name
from clawfleet.schedulers.budget import Cap

SETTING_FLAGS = ("history", "images", "verifier", "mid_level_goal", "prompts", "agent")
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
    models: Annotated[list[Any], Field(min_length=1)]
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies its defaults)
    seeds: Annotated[list[Annotated[int, Field(strict=True, ge=0)]], Field(min_length=1)] = [0]  # noqa: RUF012
    output: str | None = None
    budget: Any = None
    early_stop: dict[str, Any] | None = None


def _with_flags(base: type[_Table], names: Any) -> Any:
    kinds = get_type_hints(RunConfig)
    fields: dict[str, Any] = {name: (kinds[name], None) for name in names}
    return create_model(base.__name__, __base__=base, **fields)


_SHARED = [name for name in get_type_hints(RunConfig) if name not in CELL_FLAGS]
_Top, _Setting = _with_flags(_Axes, _SHARED), _with_flags(_Table, SETTING_FLAGS)


@dataclass(frozen=True, kw_only=True)
class SweepFile:
    """Its paths are taken from its own folder."""

    models: dict[str, Path]
    caps: dict[str, Cap]
    settings: dict[str, dict[str, Any]]
    seeds: list[int]
    flags: dict[str, Any]
    output: Path | None
    overall: Cap | None
    early_stop: EarlyStop | None


def read_sweep(path: Path) -> SweepFile:
    table = read_toml(path, "sweep")
    try:
        return _read(table, path.parent)
    except InputError as error:
        raise InputError(f"sweep {path}: {error}") from None


def _read(table: dict[str, Any], folder: Path) -> SweepFile:
    top = _checked(_Top, table, "")
    rows = [
        _checked(_Model, {"config": row} if isinstance(row, str) else row, f"models, entry {number}: ")
        for number, row in enumerate(top.models, 1)
    ]
    names = _names([row.name or Path(row.config).stem for row in rows], "models")
    settings = top.settings or {"baseline": {}}
    _names(list(settings), "settings")
    for name, row in settings.items():
        if not isinstance(row, dict) and name in _Top.model_fields and name not in SETTING_FLAGS:
            raise InputError(f"settings: {name}: {_MISPLACED}")
    _names([*map(str, top.seeds)], "seeds")
    if (cells := len(rows) * len(settings) * len(top.seeds)) > MOST_CELLS:
        raise InputError(f"{cells:,} cells are more than the limit of {MOST_CELLS}")
    models = dict(zip(names, rows, strict=True))
    return SweepFile(
        models={name: folder / user_path(row.config) for name, row in models.items()},
        caps={
            name: Cap.read(row.budget, f"models: {name}: budget")
            for name, row in models.items()
            if row.budget is not None
        },
        settings={
            name: _flags(_checked(_Setting, row, f"settings.{name}: "), folder) for name, row in settings.items()
        },
        seeds=top.seeds,
        flags=_flags(top, folder),
        output=folder / user_path(top.output) if top.output else None,
        overall=None if top.budget is None else Cap.read(top.budget, "budget"),
        early_stop=None if top.early_stop is None else _checked(EarlyStop, top.early_stop, "early_stop: "),
    )


def _checked(form: type[_F], table: Any, where: str) -> _F:
    if not isinstance(table, dict):
        raise InputError(f"{where}expected a table, found {type(table).__name__}")
    try:
        return form.model_validate(table)
    except ValidationError as error:
        misplaced = [key for key in table if key not in form.model_fields and key in _Top.model_fields]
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


def _flags(form: Form, folder: Path) -> dict[str, Any]:
    given = {name: getattr(form, name) for name in _SHARED if name in form.model_fields_set}
    if empty := [name for name, value in given.items() if value == ""]:
        raise InputError(f"{empty[0]}: is empty; give a value, or leave it out")
    return {name: str(folder / user_path(value)) if _is_path(name, value) else value for name, value in given.items()}


def _is_path(name: str, value: Any) -> bool:
    if name == "episodes":
        return not is_set_name(value)
    if name in ("weights", "prompts") and value in ("builtin", "release"):
        return False
    if name == "profile":
        return value.endswith(".json") or os.sep in value
    return name in _PATHS or (name == "agent" and ".py:" in value)
