"""An episode's trail: from its own file, else from its journal, else as far as the release's replay files tell."""

import json
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from clawfleet.engine.metrics.trail import NAME, VERSION, Trail, trail_of
from clawfleet.engine.store import journal
from clawfleet.engine.store.trajectories import AFTER, BEFORE
from clawfleet.engine.world.body import HUMANOID
from clawfleet.engine.world.frames import swap
from clawfleet.errors import InputError, unknown_version

_RELEASE_SHIFT = (0.00312, -0.35141, 0.01204)  # from a saved translation to the pelvis, for both of its bodies


def read_trail(folder: Path, journal_file: Path | None, generated: bool) -> Trail | None:
    shift = HUMANOID.shift if generated else _RELEASE_SHIFT
    return _stored(folder / NAME) or _journalled(journal_file) or _replayed(folder, shift)


def _stored(path: Path) -> Trail | None:
    try:
        row = json.loads(path.read_bytes())
        if (version := row["version"]) <= VERSION:
            return Trail.model_validate(row)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    raise InputError(f"trail {path}: {unknown_version(version, VERSION)}")


def _journalled(path: Path | None) -> Trail | None:
    try:
        log = journal.read(path)[0] if path else None
    except InputError:
        return None
    return trail_of(log) if log and log.finished else None


def _replayed(folder: Path, shift: ArrayLike) -> Trail | None:
    try:
        with (folder / BEFORE).open("rb") as file, np.load(file) as before:
            skills, first = before["step_action_skill"].tolist(), before["initial_human_transl"]
        with (folder / AFTER).open("rb") as file, np.load(file) as after:
            later = after["transl"].reshape(-1, 3)[after["step_starts"] + after["step_lengths"] - 1]
        return Trail(skills=skills, pelvis=swap(np.vstack([first, later]) + np.asarray(shift)).tolist())
    except (OSError, EOFError, ValueError, LookupError, TypeError, zipfile.BadZipFile, zlib.error):
        return None
