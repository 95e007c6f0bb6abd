"""`sweep.json`, which keeps the order of a sweep file's runs, since the first one is the baseline of a comparison."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import json_bytes, replace_unsynced
from clawfleet.utils.strict_model import validated
from clawfleet.utils.validation import read_object

VERSION = 1
SWEEP_FILE = "sweep.json"


class _SweepOrder(BaseModel):
    runs: list[str]  # relative to the sweep's folder


def write_sweep_order(folder: Path, runs: Iterable[Path]) -> None:
    row = {"version": VERSION, "runs": [run.relative_to(folder).as_posix() for run in runs]}
    replace_unsynced(folder / SWEEP_FILE, json_bytes(row))


def read_sweep_order(folder: Path) -> list[Path] | None:
    """The runs' folders, some of which may not exist yet. None if the folder has no such file."""
    if not (path := folder / SWEEP_FILE).exists():
        return None
    row = read_object(path, "sweep")
    if row.get("version") != VERSION:
        raise InputError(f"sweep {path}: {unknown_version(row.get('version'), VERSION)}")
    runs = validated(_SweepOrder, row, f"sweep {path}").runs
    if outside := [run for run in runs if Path(run).is_absolute()]:
        raise InputError(f"sweep {path}: runs: {outside[0]!r:.100} is not inside the sweep's folder")
    return [folder / run for run in runs]
