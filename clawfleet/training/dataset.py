"""The folder that `train prepare` writes. Its chunks are mapped from their file, never loaded whole."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clawfleet.engine.motion.frames import VELOCITIES
from clawfleet.engine.motion.manifest import COLUMNS, HISTORY
from clawfleet.errors import InputError
from clawfleet.training.amass import LENGTH
from clawfleet.utils.strict_model import StrictModel, validated
from clawfleet.utils.validation import read_object

VERSION = 1
INDEX, CHUNKS = "dataset.json", "chunks.npy"
_MAX_INDEX_BYTES = 256 << 20


class SkillRows(StrictModel):
    """One skill's chunks."""

    rows: list[int]  # of the chunks' file
    amounts: dict[str, list[float]]  # by name, one for each row


class DatasetIndex(StrictModel):
    version: int = VERSION
    digest: str  # of the chunks
    clips: dict[str, tuple[int, int]]  # the first row, and how many
    skipped: dict[str, str]  # clip: reason
    skills: dict[str, SkillRows]


@dataclass(frozen=True, eq=False)
class Dataset:
    folder: Path
    index: DatasetIndex
    chunks: np.ndarray  # (N, 20, 219) float32

    def conditions(self, skill: str, names: tuple[str, ...]) -> tuple[np.ndarray, np.ndarray]:
        """A skill's rows (N,), and their conditions (N, len(names))."""
        if skill not in self.index.skills:
            present = ", ".join(self.index.skills) or "none; give `train prepare` --lists or --release"
            raise InputError(f"training data {self.folder}: no chunks of {skill}; its skills are {present}")
        chosen = self.index.skills[skill]
        for name in names:
            if name not in chosen.amounts:
                raise InputError(
                    f"training data {self.folder}: the list of {skill} had no column of numbers named {name}"
                )
        values = np.array([chosen.amounts[name] for name in names]).reshape(len(names), len(chosen.rows))
        return np.array(chosen.rows), values.T

    def list_digest(self, skill: str, names: tuple[str, ...]) -> str:
        return hashlib.sha256(b"".join(part.tobytes() for part in self.conditions(skill, names))).hexdigest()

    def seed_pose(self) -> np.ndarray:
        """The history (5, 219) for an episode to start from: that of the stillest stand, or else the first chunk's."""
        rows = self.index.skills["stand"].rows if "stand" in self.index.skills else [0]
        return np.array(self.chunks[min(rows, key=lambda row: np.abs(self.chunks[row, :, VELOCITIES]).sum()), :HISTORY])


def open_dataset(folder: Path) -> Dataset:
    if not (folder / INDEX).is_file():
        raise InputError(
            f"training data {folder}: no {INDEX}; expected the output of a finished `clawfleet train prepare`"
        )
    stored = read_object(folder / INDEX, "training data", _MAX_INDEX_BYTES)
    if stored.get("version") != VERSION:
        cause = f"version: this clawfleet reads {VERSION}, found {stored.get('version')!r}; upgrade clawfleet"
        raise InputError(f"training data {folder / INDEX}: {cause}")
    index = validated(DatasetIndex, stored, f"training data {folder / INDEX}")
    shape = (sum(count for _, count in index.clips.values()), LENGTH, COLUMNS)
    for skill, chosen in index.skills.items():
        lengths = {len(chosen.rows), *map(len, chosen.amounts.values())}
        if len(lengths) > 1 or not chosen.rows or not 0 <= min(chosen.rows) <= max(chosen.rows) < shape[0]:
            cause = f"skills.{skill}: expected rows below {shape[0]}, and an amount for each"
            raise InputError(f"training data {folder / INDEX}: {cause}")
    try:
        chunks = np.lib.format.open_memmap(folder / CHUNKS, "r")
    except (OSError, ValueError) as error:
        raise InputError(f"training data {folder / CHUNKS}: missing or cut short ({error})") from None
    if chunks.shape != shape or chunks.dtype != np.float32:
        raise InputError(f"training data {folder / CHUNKS}: expected float32 of shape {shape}, as {INDEX} says")
    return Dataset(folder, index, chunks)
