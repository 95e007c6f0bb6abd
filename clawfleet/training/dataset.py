"""The training dataset: its folder, the CSV lists that give each skill its chunks, and `prepare`, which builds it.

A dataset's chunks are memory-mapped, and never loaded whole. This module does not import torch.
"""

import csv
import hashlib
import io
import math
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import ORIENTATION, TOES, VELOCITIES, stated_joints
from clawfleet.engine.motion.manifest import COLUMNS, HISTORY
from clawfleet.errors import InputError
from clawfleet.training.amass import (
    LENGTH,
    SUFFIX,
    UnusableArchive,
    cut_chunks,
    find_clips,
    read_clip,
    read_rest_joints,
)
from clawfleet.utils.files import atomic_dir, make_folder, write_synced
from clawfleet.utils.pool import WorkerPool
from clawfleet.utils.strict_model import StrictModel, validated
from clawfleet.utils.validation import MAX_BYTES, read_object, read_text

VERSION = 1
INDEX, CHUNKS = "dataset.json", "chunks.npy"
_MAX_INDEX_BYTES = 256 << 20
_CHUNK_BYTES = LENGTH * COLUMNS * 4
_BLOCK = 1024  # chunks read at once

# The names of the numbers in each skill's condition. Those that a skill's list lacks come from `read_amounts`.
PARAMETERS = {
    "walk_forward": ("x", "z", "yaw"),
    "side_walk": ("x",),
    "step_back": ("x", "z"),
    "turn": ("yaw",),
    "step_climb_up": ("rise", "run"),
    "step_climb_down": ("rise", "run"),
    "stand": (),
    "sit": ("height",),  # the lowest point of a whole sit, which cannot be read from one chunk
}

CLIP, CHUNK = "rel_pkl", "source_chunk_idx"
IN_RELEASE = "resources/motion/training/manifests"
_SKILL_NAMES = {"stop": "stand"}  # from the release's names to ours
_COLUMN_NAMES = {"target_side_x_m": "x", "target_h_raw": "height"}
_AMOUNTS = {name for names in PARAMETERS.values() for name in names}  # columns that must hold numbers


class SkillRows(StrictModel):
    """One skill's chunks."""

    rows: list[int]  # indices into chunks.npy
    amounts: dict[str, list[float]]  # by name, one for each row


class DatasetIndex(StrictModel):
    """The content of dataset.json."""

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
        """An episode's starting history (5, 219): that of the stillest stand, or else the first chunk's."""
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


def read_amounts(chunks: np.ndarray) -> dict[str, np.ndarray]:
    """Measures chunks (N, 20, 219), in metres and degrees: the pelvis's last place and yaw, the toes' widest gaps."""
    places = stated_joints(chunks)
    ahead = Rotation.from_rotvec(chunks[:, -1, ORIENTATION]).apply([0, 0, 1])
    gap = places[:, :, TOES[0]] - places[:, :, TOES[1]]
    return {
        "x": places[:, -1, 0, 0],
        "z": places[:, -1, 0, 2],
        "yaw": np.degrees(np.arctan2(ahead[:, 0], ahead[:, 2])),
        "rise": np.abs(gap[..., 1]).max(1),
        "run": np.linalg.norm(gap[..., ::2], axis=-1).max(1),
    }


@dataclass(frozen=True)
class SkillList:
    """One skill's CSV file, in the release's format. Each row names a chunk of a clip."""

    path: Path
    clips: list[str]  # as `amass.find_clips` names them
    chunks: list[int]  # counted from each clip's start
    columns: dict[str, np.ndarray]  # every further column of numbers


def read_lists(folder: Path) -> dict[str, SkillList]:
    """Reads a folder's lists, by skill. A file is named after its skill."""
    lists: dict[str, SkillList] = {}
    for path in sorted(folder.glob("[!.]*.[cC][sS][vV]")):
        skill = _SKILL_NAMES.get(path.stem.lower(), path.stem.lower())
        if skill in lists:
            raise InputError(f"skill list {path}: {lists[skill].path.name} also lists the chunks of {skill}")
        lists[skill] = read_list(path)
    if not lists:
        raise InputError(f"skill lists {folder}: expected a folder with a .csv file for each skill")
    return lists


def read_list(path: Path) -> SkillList:
    cells, lines = _read_table(path)

    def number(column: str, row: int, whole: bool = False) -> float:
        value = _number(cells[column][row])
        if not math.isfinite(value) or (whole and (value < 0 or value % 1)):
            expected = "a whole number from 0" if whole else "a number"
            found = cells[column][row][:40]
            raise InputError(f"skill list {path}: line {lines[row]}: {column}: expected {expected}, found {found!r}")
        return value

    rows = range(len(lines))
    further = cells.keys() - {CLIP, CHUNK}
    numeric = [name for name in further if name in _AMOUNTS or any(math.isfinite(_number(c)) for c in cells[name])]
    return SkillList(
        path,
        [name.replace("\\", "/").removeprefix("./").removesuffix(".pkl").removesuffix(SUFFIX) for name in cells[CLIP]],
        [int(number(CHUNK, row, whole=True)) for row in rows],
        {name: np.array([number(name, row) for row in rows]) for name in sorted(numeric)},
    )


def _read_table(path: Path) -> tuple[dict[str, list[str]], list[int]]:
    """Returns the cells of each named column, and each row's line number."""
    text = read_text(path, "skill list", MAX_BYTES)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)  # spreadsheets choose it by locale
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            if "".join(row).strip():
                rows[reader.line_num] = [cell.strip() for cell in row]
    except csv.Error as error:
        raise InputError(f"skill list {path}: line {reader.line_num}: {error}") from None
    header = [_COLUMN_NAMES.get(name.lower(), name.lower()) for name in rows.pop(min(rows, default=0), [])]
    for name in CLIP, CHUNK, *filter(None, header):
        if header.count(name) != 1:
            cause = "given twice" if name in header else "missing; the first line must name the columns"
            raise InputError(f"skill list {path}: column {name}: {cause}")
    for line, row in rows.items():
        if len(row) != len(header):
            raise InputError(f"skill list {path}: line {line}: expected {len(header)} cells, found {len(row)}")
    cells = {name: [row[i] for row in rows.values()] for i, name in enumerate(header) if name}
    if delimiter == ";":  # semicolons go with decimal commas
        for name in cells.keys() - {CLIP, CHUNK}:
            cells[name] = [cell.replace(",", ".") for cell in cells[name]]
    return cells, list(rows)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


@contextmanager
def new_folder(output: Path, last: str | None = None) -> Iterator[Path]:
    """Yields a draft folder for `--output`, which must be new or empty. After an exception it is still empty.

    The file named `last` appears after all the others.
    """
    if any(make_folder(output, "--output").iterdir()):
        raise InputError(f"--output {output}: is not empty; remove it, or choose another folder")
    with atomic_dir(output, merge=True, last=last) as draft:
        yield draft


def prepare(
    amass: Path, smpl: Path, lists: Path | None, output: Path, workers: int, progress: Callable[[int, int], None]
) -> dict[str, Any]:
    """Builds a dataset from a tree of AMASS clips, and returns counts of what was used and what was left out.

    All clips are checked and counted first, so that each can then be written to its own rows of the file. `progress`
    gets the number of clips written, and the total.
    """
    names, rest, listed = find_clips(amass), read_rest_joints(smpl), read_lists(lists) if lists else {}
    workers = min(workers, len(names))
    with new_folder(output, last=INDEX) as draft, WorkerPool(workers if workers > 1 else 0) as pool:
        checked = dict(zip(names, pool.map(partial(_count_or_reason, amass), names), strict=True))
        skipped = {name: reason for name, reason in checked.items() if isinstance(reason, str)}
        counts = {name: count for name, count in checked.items() if isinstance(count, int)}
        if not counts:
            raise InputError(f"--amass {amass}: no clip can be used; {names[0]}{SUFFIX}: {skipped[names[0]]}")
        *firsts, total = accumulate(counts.values(), initial=0)
        if total * _CHUNK_BYTES > shutil.disk_usage(output).free:
            raise InputError(
                f"--output {output}: {total:,} chunks need {total * _CHUNK_BYTES / 1e9:.1f} GB, more than is free"
            )

        chunks = np.lib.format.open_memmap(draft / CHUNKS, "w+", np.float32, (total, LENGTH, COLUMNS))
        offsets, digest = [chunks.offset + first * _CHUNK_BYTES for first in firsts], hashlib.sha256()
        for done, part in enumerate(pool.map(partial(_write_chunks, amass, rest, draft / CHUNKS), counts, offsets), 1):
            digest.update(part)
            progress(done, len(counts))
        chunks.flush()

        clips = {name: (first, count) for (name, count), first in zip(counts.items(), firsts, strict=True)}
        chosen = {skill: _select(skill, entries, clips, chunks) for skill, entries in listed.items()}
        skills = {skill: selection for skill, selection in chosen.items() if selection.rows}
        index = DatasetIndex(digest=digest.hexdigest(), clips=clips, skipped=skipped, skills=skills)
        write_synced(draft / INDEX, index.model_dump_json().encode())
    return {
        "output": str(output),
        "clips": len(clips),
        "chunks": total,
        "skipped": dict(Counter(skipped.values()).most_common()),
        "skills": {skill: _coverage(entries, chosen[skill], clips) for skill, entries in listed.items()},
    }


def _count_or_reason(amass: Path, name: str) -> int | str:
    """The number of chunks in a clip, or the reason why it has none."""
    try:
        return len(read_clip(amass / f"{name}{SUFFIX}").chunk_starts) or "shorter than one chunk"
    except UnusableArchive as error:
        return str(error)


def _write_chunks(amass: Path, rest: np.ndarray, path: Path, name: str, offset: int) -> bytes:
    """Writes a clip's chunks at a byte offset of the file, and returns their hash."""
    digest = hashlib.sha256()
    with path.open("r+b") as file:  # not the memory map, through which a full disk would kill the process
        file.seek(offset)
        for block in cut_chunks(read_clip(amass / f"{name}{SUFFIX}"), rest):
            file.write(data := block.tobytes())
            digest.update(data)
    return digest.digest()


def _select(skill: str, entries: SkillList, clips: dict[str, tuple[int, int]], chunks: np.ndarray) -> SkillRows:
    """Finds a list's chunks in the dataset, and measures any amounts for which it has no column."""
    places = zip(entries.clips, entries.chunks, strict=True)
    rows = {i: clips[name][0] + chunk for i, (name, chunk) in enumerate(places) if chunk < clips.get(name, (0, 0))[1]}
    amounts = {name: column[list(rows)].tolist() for name, column in entries.columns.items()}
    unlisted, found = [name for name in PARAMETERS.get(skill, ()) if name not in amounts], list(rows.values())
    for first in range(0, len(found) if unlisted else 0, _BLOCK):
        for name, values in read_amounts(chunks[found[first : first + _BLOCK]]).items():
            if name in unlisted:
                amounts.setdefault(name, []).extend(values.tolist())
    return SkillRows(rows=found, amounts=amounts)


def _coverage(entries: SkillList, selection: SkillRows, clips: dict[str, tuple[int, int]]) -> dict[str, Any]:
    """Counts how many of a list's chunks were found, and why the others were not."""
    absent = [name for name in entries.clips if name not in clips]
    return {
        "listed": len(entries.clips),
        "chunks": len(selection.rows),
        "in_absent_clips": dict(Counter(name.partition("/")[0] for name in absent)),  # by AMASS's top folders
        "past_a_clips_end": len(entries.clips) - len(absent) - len(selection.rows),
    }
