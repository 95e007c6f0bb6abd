"""The files that a training writes: its checkpoint and its loss curve."""

import math
from dataclasses import dataclass, fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_file

VERSION = 1
CHECKPOINT = "checkpoint.pt"
BASE, SKILLS = "base", "skills"  # the subfolders of a training run
_CURVE_POINTS = 500


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that a resume or `train export` needs. The field names are the keys of the file."""

    settings: dict[str, Any]  # everything that affects the result; a resume must match it
    extras: dict[str, Any]  # for the export: the seed pose of a base or of stand, and where a skill's base came from
    steps: int  # planned
    losses: Tensor  # one for each step taken
    trained: dict[str, Tensor]
    optimiser: dict[str, Any]
    network: dict[str, Tensor]  # as a weight file holds it; tensors shared with `trained` are stored once

    def write(self, folder: Path) -> None:
        with atomic_file(folder / CHECKPOINT) as draft, draft.open("wb") as file:
            torch.save({"version": VERSION, **vars(self)}, file)

    def check_settings(self, folder: Path, now: dict[str, Any]) -> None:
        for key, value in now.items():
            before = self.settings.get(key)
            lowered = key in ("rate", "muon_rate") and 0 < value < (before or 0)  # allowed, to get past a divergence
            if before != value and not lowered:
                change = "is not the same" if isinstance(value, dict) else f"was {before!r}, and is now {value!r}"
                raise InputError(f"--resume {folder}: {key} {change}; restore it, or choose another --output")


def read_checkpoint(folder: Path, mapped: bool = False) -> Checkpoint:
    """With `mapped`, tensors are read from the file only when used, so it must stay in place."""
    path = folder / CHECKPOINT
    try:
        stored = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
        version = stored["version"]
        if version == VERSION:
            return Checkpoint(**{field.name: stored[field.name] for field in fields(Checkpoint)})
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"checkpoint {path}: {error.strerror}") from None
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        raise InputError(f"checkpoint {path}: damaged, or not clawfleet's ({type(error).__name__})") from error
    raise InputError(
        f"checkpoint {path}: version: this clawfleet reads {VERSION}, found {version!r}; upgrade clawfleet"
    )


def read_skills(run: Path) -> dict[Path, Checkpoint]:
    """The memory-mapped checkpoint of each skill of a run, by folder, in order of name."""
    folders = sorted(path.parent for path in run.glob(f"{SKILLS}/*/{CHECKPOINT}"))
    return {folder: read_checkpoint(folder, mapped=True) for folder in folders}


def write_curve(folder: Path, losses: np.ndarray, title: str) -> None:
    """Writes loss.csv, and loss.png if matplotlib is installed. A point is the mean since the point before."""
    starts = np.arange(0, len(losses), math.ceil(len(losses) / _CURVE_POINTS))
    ends = np.append(starts[1:], len(losses))
    means = np.add.reduceat(losses.astype(float), starts) / (ends - starts)
    with atomic_file(folder / "loss.csv") as draft:
        np.savetxt(draft, np.c_[ends, means], ("%d", "%.6g"), ",", header="step,loss", comments="")
    if can_plot():
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.6), layout="constrained")
        axes = figure.add_subplot(title=title, xlabel="step", ylabel="loss", yscale="log")
        axes.plot(ends, means, marker="." if len(ends) == 1 else "")
        axes.grid(which="both", alpha=0.3)
        with atomic_file(folder / "loss.png") as draft:
            figure.savefig(draft, format="png", dpi=110)


def can_plot() -> bool:
    return find_spec("matplotlib") is not None
