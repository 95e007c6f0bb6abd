"""An output folder that is written whole or not at all.

The folder that `train prepare` writes. Its chunks are mapped from their file, never loaded whole.

The conditions of the paper's skills, as they are read off a chunk.

The lists that give each skill its chunks: one CSV file a skill, in the release's format.

From a tree of AMASS clips to a dataset. Clips are first checked and counted, then each is cut into its own rows.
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
    count_chunks,
    cut_chunks,
    find_clips,
    read_clip,
    read_rest_joints,
)
from clawfleet.utils.files import write_synced
from clawfleet.utils.pool import process_map
from clawfleet.utils.strict_model import StrictModel, validated
from clawfleet.utils.validation import MAX_BYTES, read_object, read_text


@contextmanager
def new_folder(path: Path) -> Iterator[None]:
    """Refuses a folder that holds anything. After an exception the folder is empty again."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--output {path}: {error.strerror}") from None
    if any(path.iterdir()):
        raise InputError(f"--output {path}: is not empty; remove it, or choose another folder")
    try:
        yield
    except BaseException:
        for entry in path.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        raise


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


# Each skill's condition, in order. A list's column of the same name takes the place of a reading.
PARAMETERS = {
    "walk_forward": ("x", "z", "yaw"),
    "side_walk": ("x",),
    "step_back": ("x", "z"),
    "turn": ("yaw",),
    "step_climb_up": ("rise", "run"),
    "step_climb_down": ("rise", "run"),
    "stand": (),
    "sit": ("height",),  # the lowest of a whole sit, which one chunk does not show
}


def read_amounts(chunks: np.ndarray) -> dict[str, np.ndarray]:
    """From chunks (N, 20, 219): where the pelvis ends and faces, and the toes' widest gaps. Metres and degrees."""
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


CLIP, CHUNK = "rel_pkl", "source_chunk_idx"
IN_RELEASE = "resources/motion/training/manifests"
_SKILLS = {"stop": "stand"}  # the release's names, and ours
_COLUMNS = {"target_side_x_m": "x", "target_h_raw": "height"}
_AMOUNTS = {name for names in PARAMETERS.values() for name in names}  # never taken for notes


@dataclass(frozen=True)
class SkillList:
    path: Path
    clips: list[str]  # as `amass.find_clips` names them
    chunks: list[int]  # counted from each clip's start
    columns: dict[str, np.ndarray]  # every further column of numbers


def read_lists(folder: Path) -> dict[str, SkillList]:
    """By skill, which is the file's name."""
    lists: dict[str, SkillList] = {}
    for path in sorted(folder.glob("[!.]*.[cC][sS][vV]")):
        skill = _SKILLS.get(path.stem.lower(), path.stem.lower())
        if skill in lists:
            raise InputError(f"skill list {path}: {lists[skill].path.name} also lists the chunks of {skill}")
        lists[skill] = read_list(path)
    if not lists:
        raise InputError(f"skill lists {folder}: expected a folder with a .csv file for each skill")
    return lists


def read_list(path: Path) -> SkillList:
    cells, lines = _table(path)

    def number(column: str, row: int, whole: bool = False) -> float:
        value = _number(cells[column][row])
        if not math.isfinite(value) or (whole and (value < 0 or value % 1)):
            expected = "a whole number from 0" if whole else "a number"
            found = cells[column][row][:40]
            raise InputError(f"skill list {path}: line {lines[row]}: {column}: expected {expected}, found {found!r}")
        return value

    rows = range(len(lines))
    numeric = [name for name in cells.keys() - {CLIP, CHUNK} if name in _AMOUNTS or _has_number(cells[name])]
    return SkillList(
        path,
        [name.replace("\\", "/").removeprefix("./").removesuffix(".pkl").removesuffix(SUFFIX) for name in cells[CLIP]],
        [int(number(CHUNK, row, whole=True)) for row in rows],
        {name: np.array([number(name, row) for row in rows]) for name in sorted(numeric)},
    )


def _table(path: Path) -> tuple[dict[str, list[str]], list[int]]:
    """Each named column's cells, and each row's line in the file."""
    text = read_text(path, "skill list", MAX_BYTES)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)  # a spreadsheet's depends on its language
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = {}
    try:
        for row in reader:
            if "".join(row).strip():
                rows[reader.line_num] = [cell.strip() for cell in row]
    except csv.Error as error:
        raise InputError(f"skill list {path}: line {reader.line_num}: {error}") from None
    header = [_COLUMNS.get(name.lower(), name.lower()) for name in rows.pop(min(rows, default=0), [])]
    for name in CLIP, CHUNK, *filter(None, header):
        if header.count(name) != 1:
            cause = "given twice" if name in header else "missing; the first line must name the columns"
            raise InputError(f"skill list {path}: column {name}: {cause}")
    for line, row in rows.items():
        if len(row) != len(header):
            raise InputError(f"skill list {path}: line {line}: expected {len(header)} cells, found {len(row)}")
    cells = {name: [row[i] for row in rows.values()] for i, name in enumerate(header) if name}
    for name in cells.keys() - {CLIP, CHUNK} if delimiter == ";" else ():  # semicolons go with decimal commas
        cells[name] = [cell.replace(",", ".") for cell in cells[name]]
    return cells, list(rows)


def _has_number(cells: list[str]) -> bool:
    return any(math.isfinite(_number(cell)) for cell in cells)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


_CHUNK_BYTES = LENGTH * COLUMNS * 4
_BLOCK = 1024  # chunks read at once


def prepare(
    amass: Path, smpl: Path, lists: Path | None, output: Path, workers: int, progress: Callable[[int, int], None]
) -> dict[str, Any]:
    """Returns what was made and what was left out. `progress` gets the clips cut so far, and their number."""
    names, rest, listed = find_clips(amass), read_rest_joints(smpl), read_lists(lists) if lists else {}
    with new_folder(output), process_map(min(workers, len(names))) as each:
        checked = dict(zip(names, each(partial(_count, amass), names), strict=True))
        skipped = {name: reason for name, reason in checked.items() if isinstance(reason, str)}
        counts = {name: count for name, count in checked.items() if isinstance(count, int)}
        if not counts:
            raise InputError(f"--amass {amass}: no clip can be used; {names[0]}{SUFFIX}: {skipped[names[0]]}")
        *firsts, total = accumulate(counts.values(), initial=0)
        if total * _CHUNK_BYTES > shutil.disk_usage(output).free:
            raise InputError(
                f"--output {output}: {total:,} chunks need {total * _CHUNK_BYTES / 1e9:.1f} GB, more than is free"
            )

        chunks = np.lib.format.open_memmap(output / CHUNKS, "w+", np.float32, (total, LENGTH, COLUMNS))
        places, digest = [chunks.offset + first * _CHUNK_BYTES for first in firsts], hashlib.sha256()
        for done, part in enumerate(each(partial(_write, amass, rest, output / CHUNKS), counts, places), 1):
            digest.update(part)
            progress(done, len(counts))
        chunks.flush()

        clips = {name: (first, count) for (name, count), first in zip(counts.items(), firsts, strict=True)}
        chosen = {skill: _select(skill, entries, clips, chunks) for skill, entries in listed.items()}
        skills = {skill: selection for skill, selection in chosen.items() if selection.rows}
        index = DatasetIndex(digest=digest.hexdigest(), clips=clips, skipped=skipped, skills=skills)
        write_synced(output / INDEX, index.model_dump_json().encode())
    return {
        "output": str(output),
        "clips": len(clips),
        "chunks": total,
        "skipped": dict(Counter(skipped.values()).most_common()),
        "skills": {skill: _coverage(entries, chosen[skill], clips) for skill, entries in listed.items()},
    }


def _count(amass: Path, name: str) -> int | str:
    """A clip's chunks, or the reason why it has none."""
    try:
        return count_chunks(read_clip(amass / f"{name}{SUFFIX}")) or "shorter than one chunk"
    except UnusableArchive as error:
        return str(error)


def _write(amass: Path, rest: np.ndarray, path: Path, name: str, place: int) -> bytes:
    digest = hashlib.sha256()
    with path.open("r+b") as file:  # not through the map, where a full disk would kill the process
        file.seek(place)
        for block in cut_chunks(read_clip(amass / f"{name}{SUFFIX}"), rest):
            file.write(data := block.tobytes())
            digest.update(data)
    return digest.digest()


def _select(skill: str, entries: SkillList, clips: dict[str, tuple[int, int]], chunks: np.ndarray) -> SkillRows:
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
    absent = [name for name in entries.clips if name not in clips]
    return {
        "listed": len(entries.clips),
        "chunks": len(selection.rows),
        "in_absent_clips": dict(Counter(name.partition("/")[0] for name in absent)),  # by AMASS's top folders
        "past_a_clips_end": len(entries.clips) - len(absent) - len(selection.rows),
    }
