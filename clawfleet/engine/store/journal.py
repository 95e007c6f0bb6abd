"""Writing and reading journals: JSON Lines, with each line a gzip member of its own, so a torn record spoils no other.

`read`, `decode` and `salvage` parse a whole journal. Steps are most of its bytes, so `read_calls`,
`read_journal_progress` and `checksum_damage` answer narrower questions without parsing them all.
"""

import base64
import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from isal import isal_zlib

from clawfleet.engine.agent.decision import Action, Decision, Exchange
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.records import Call, EpisodeLog, Move, Record, Start, Step
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.world.interface import Contact, Poses, Spawn, StepResult, View
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import sync_folder

VERSION = 5  # each version only adds fields, whose defaults mean what the one before did
ABANDONED_FOLDER = "abandoned"
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0"  # deflate, no flags, no time
_GZIP = 31  # as `wbits`
_MOVE_KEY = b',"move":'
_BLOCK_BYTES = 1 << 16
_PEEK_BYTES = 64  # at the start of a line; they hold its version and kind
_NOT_STORED = ("png", "depth", "senses")  # fields of a view
MAX_RECORD_BYTES = 256 << 20  # unpacked; a step has some 50 KB

Json = dict[str, Any]


def journal_path(output: Path, episode: Episode) -> Path:
    return output / "journal" / f"{episode.key}.jsonl.gz"


def abandon(output: Path, episode: Episode) -> None:
    """Moves an episode's journal away in one step, so that the episode starts afresh and its calls are still billed."""
    path, folder = journal_path(output, episode), output / ABANDONED_FOLDER
    if path.exists():
        folder.mkdir(exist_ok=True)
        places = (folder / f"{episode.key}.{number}.jsonl.gz" for number in count(1))
        path.rename(next(place for place in places if not place.exists()))
        for changed in folder, path.parent, output:
            sync_folder(changed)


def abandoned_journals(output: Path) -> list[Path]:
    """One for each time that an episode was started afresh."""
    return sorted((output / ABANDONED_FOLDER).glob("*.jsonl.gz"))


def encode(record: Record, thumbnails: bool = True) -> bytes:
    """One record, ready to append. Ego images are never stored."""
    row = {"version": VERSION, "record": type(record).__name__.lower(), **vars(record)}
    to_json = partial(_to_json, left_out=_NOT_STORED if thumbnails else (*_NOT_STORED, "thumbnail"))
    # ISA-L's level 2 is as small as zlib's level 1, in a sixth of the time.
    return isal_zlib.compress(_encode_line(row, to_json), 2, _GZIP)


def append(path: Path, data: bytes) -> None:
    """Returns once the data is on disk."""
    with path.open("ab") as file:
        is_new = file.tell() == 0
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if is_new:
        sync_folder(path.parent)


class JournalScan(NamedTuple):
    """What a journal holds up to its first damage. A torn last record is left out, and does not count as damage."""

    log: EpisodeLog | None
    end: int  # the bytes of its intact records
    damage: str | None


class JournalProgress(NamedTuple):
    steps: int
    finished: bool


class _NewerVersion(ValueError):
    pass


def decode(data: bytes) -> tuple[EpisodeLog | None, int]:
    """Returns the log and the length of its whole records. Any damage is a ValueError."""
    log, end, damage = _scan(data)
    if damage:
        raise ValueError(damage)
    return log, end


def is_finished(data: bytes) -> bool:
    log, _ = decode(data)
    return bool(log and log.finished)


def read(path: Path) -> tuple[EpisodeLog | None, bytes]:
    """Returns the log in `path` and the bytes of its whole records. Any damage is an `InputError`."""
    data = read_bytes(path)
    try:
        log, end = decode(data)
    except ValueError as error:
        raise InputError(f"journal {path}: {error}") from None
    return log, data[:end]


def salvage(output: Path, episode: Episode) -> JournalScan:
    """Reads an episode's journal up to its first damage.

    Raises `InputError` if a newer clawfleet wrote it, or if the file cannot be read, which may be temporary.
    """
    path = journal_path(output, episode)
    try:
        found = _scan(path.read_bytes())
    except FileNotFoundError:
        return JournalScan(None, 0, None)
    except OSError as error:
        raise InputError(f"journal {path}: {error.strerror}") from None
    except _NewerVersion as error:
        raise InputError(f"journal {path}: {error}") from None
    if found.log and (other := found.log.start.episode.key) != episode.key:
        return JournalScan(None, 0, f"is of another episode, {other!r:.100}")
    return found


def checksum_damage(path: Path) -> str | None:
    """Describes any damage that gzip's checksums reveal. It is much faster than parsing."""
    data, end = read_bytes(path), 0
    try:
        while member := _member(data, end):
            end = member[1]
    except ValueError as error:
        return str(error)
    return _damage_after(data, end)


def read_calls(path: Path) -> list[Call]:
    return decode_calls(read_bytes(path))


def decode_calls(data: bytes) -> list[Call]:
    """Only the calls. A torn or damaged record is skipped: use `read` to learn whether the journal is intact.

    This is the only way to read the journal of a task that records nothing but calls, such as ReactHuman.
    """
    header, calls = data[: len(_GZIP_HEADER)], []  # every record has the same header
    for rest in data.split(header)[1:] if data else ():
        with suppress(zlib.error, KeyError, TypeError, ValueError):
            row = _unpack_row(header + rest, b'"record":"call"')
            del row["version"], row["record"]
            calls.append(_call(row))
    return calls


def read_journal_progress(path: Path, max_steps: int) -> JournalProgress | None:
    """How far the episode has got, from its last whole record alone. None if the journal has no such record."""
    data = read_bytes(path)
    start, problem = len(data), None
    while start and (start := data.rfind(data[: len(_GZIP_HEADER)], 0, start)) >= 0:
        with suppress(zlib.error, KeyError, TypeError, ValueError):
            row = _unpack_row(data[start:])
            if problem := _version_problem(row["version"]):
                break
            if row["record"] != "step":
                return JournalProgress(int(row.get("step", 0)), False)
            return JournalProgress(row["step"] + 1, row["move"] is None or row["step"] + 1 == max_steps)
    if problem:
        raise InputError(f"journal {path}: {problem}")
    return None


def read_bytes(path: Path) -> bytes:
    """A journal that does not exist yet is empty."""
    return path.read_bytes() if path.exists() else b""


def _unpack_row(data: bytes, marker: bytes = b"") -> Any:
    """The JSON of the record that `data` starts with. Raises if it is torn, or if its first bytes lack `marker`."""
    inflater = zlib.decompressobj(wbits=_GZIP)
    line = inflater.decompress(data, _PEEK_BYTES)
    if marker in line:
        line += inflater.decompress(inflater.unconsumed_tail, MAX_RECORD_BYTES)
        if inflater.eof:
            return json.loads(line)
    raise ValueError("not a whole record of this kind")


def _scan(data: bytes) -> JournalScan:
    log, end = None, 0
    try:
        while member := _member(data, end):
            log, end = _add_record(log, member[0], end), member[1]
    except _NewerVersion:
        raise
    except ValueError as error:
        return JournalScan(log, end, str(error))
    return JournalScan(log, end, _damage_after(data, end))


def _add_record(log: EpisodeLog | None, line: bytes, start: int) -> EpisodeLog | None:
    try:
        record = _record(_row(line))
    except _NewerVersion:
        raise
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise ValueError(f"what starts at byte {start} is not a record") from None
    if log is None and isinstance(record, Start):
        return EpisodeLog(record)
    if log and not log.finished and isinstance(record, Call) and record.step == len(log.steps):
        log.calls.append(record)
    elif log and not log.finished and isinstance(record, Step) and record.step == len(log.steps):
        log.steps.append(record)
    elif log or not isinstance(record, Call) or record.stage in ("planner", "verifier"):
        # Only HumanCLAW's calls need a `start` record before them. Other tasks' journals hold nothing but calls.
        raise ValueError(f"the record at byte {start} is out of order")
    return log


def _damage_after(data: bytes, end: int) -> str | None:
    """The bytes after the last whole record are a torn write, unless another record starts among them."""
    if not end and not _GZIP_HEADER.startswith(data[: len(_GZIP_HEADER)].rstrip(b"\0")):
        return "not a compressed journal"
    return f"the record at byte {end} is damaged" if data.find(_GZIP_HEADER, end + 1) != -1 else None


def _version_problem(version: Any) -> str | None:
    return None if version in range(1, VERSION + 1) else unknown_version(version, VERSION)


def _member(data: bytes, start: int) -> tuple[bytes, int] | None:
    """The unpacked gzip member at `start`, and where it ends. None if it is torn or damaged."""
    inflater, parts = isal_zlib.decompressobj(wbits=_GZIP), []
    for at in range(start, len(data), _BLOCK_BYTES):
        block = data[at : at + _BLOCK_BYTES]
        try:
            parts.append(inflater.decompress(block))
        except isal_zlib.error:  # type: ignore[misc]  # its stub declares an instance
            return None
        if sum(map(len, parts)) > MAX_RECORD_BYTES:
            raise ValueError(f"the record at byte {start} is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB")
        if inflater.eof:
            return b"".join(parts), at + len(block) - len(inflater.unused_data)
    return None


def _encode_line(row: Json, to_json: Callable[[Any], Any]) -> bytes:
    """Only a step's move, which is most of its bytes, goes through the quicker orjson.

    A model's reply may hold NaN, huge integers or lone surrogates, which orjson would reject or change.
    """
    dumps = partial(json.dumps, default=to_json, separators=(",", ":"))
    if row.get("move"):
        with suppress(orjson.JSONEncodeError):
            move = orjson.dumps(row["move"], to_json, orjson.OPT_PASSTHROUGH_DATACLASS)
            if b"null" not in move:  # which is what orjson makes of NaN and infinity
                rest = dumps({name: value for name, value in row.items() if name != "move"}).encode()
                return b"".join([rest[:-1], _MOVE_KEY, move, b"}\n"])
    return dumps(row).encode() + b"\n"


def _row(line: bytes) -> Any:
    """Parses a line, using orjson for a step's move.

    Both parts parse only if the line was split at the record's own last key, and the move holds no NaN.
    """
    rest, found, move = line.partition(_MOVE_KEY)
    if found and move.endswith(b"}\n"):
        with suppress(ValueError):
            return json.loads(rest + b"}") | {"move": orjson.loads(memoryview(move)[:-2])}
    return json.loads(line)


def _to_json(value: Any, left_out: tuple[str, ...]) -> Any:
    if isinstance(value, tuple):  # a NamedTuple, which is stored by position
        return list(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "shape": value.shape, "base64": base64.b64encode(value.tobytes()).decode()}
    if isinstance(value, np.generic):
        return value.item()
    return {name: field for name, field in vars(value).items() if name not in left_out}


def _record(row: Json) -> Record:
    version, kind = row.pop("version"), row.pop("record")
    if problem := _version_problem(version):
        raise (_NewerVersion if isinstance(version, int) and version > VERSION else ValueError)(problem)
    if kind == "call":
        return _call(row)
    if kind == "step":
        return _build(Step, row, decision=_decision, move=lambda r: r and _move(r))
    return _build(
        Start,
        row,
        episode=lambda r: _build(Episode, r, init_offset=tuple),
        initial_xb_world_75=_array,
        state=_state,
        spawn=_spawn,
        scoring=lambda r: ScoringConfig(**r),
    )


def _build(cls: Any, row: Json, **convert: Any) -> Any:
    return cls(**{**row, **{name: function(row[name]) for name, function in convert.items()}})


def _call(row: Json) -> Call:
    return _build(Call, row, reply=lambda r: Reply(**r))


def _array(row: Json) -> np.ndarray:
    return np.frombuffer(base64.b64decode(row["base64"]), row["dtype"]).reshape(row["shape"]).copy()


def _state(row: Json) -> MotionState:
    return _build(MotionState, row, history=_array, rotation=_array, translation=_array)


def _decision(row: Json) -> Decision:
    return _build(
        Decision,
        row,
        action=lambda r: Action(**r),
        proposed=lambda r: Action(**r),
        exchanges=lambda rows: [Exchange(**r) for r in rows],
    )


def _move(row: Json) -> Move:
    return _build(Move, row, chunk=_array, state=_state, played=_step_result)


def _step_result(row: Json) -> StepResult:
    return _build(StepResult, row, poses=_poses, contacts=_contacts, view=_view, pairs=lambda rows: [*map(tuple, rows)])


def _spawn(row: Json) -> Spawn:
    tuples = dict.fromkeys(("object_names", "object_ids", "targets", "floor_hits"), tuple)
    return _build(Spawn, row, poses=_poses, contacts=_contacts, view=_view, **tuples)


def _poses(row: Json) -> Poses:
    return Poses(**{name: _array(value) for name, value in row.items()})


def _contacts(rows: list[list[Any]]) -> list[Contact]:
    return [Contact(*row) for row in rows]


def _view(row: Json) -> View:
    images = {"png": None, "thumbnail": base64.b64decode(text) if (text := row.get("thumbnail")) else None}
    return _build(View, row | images, root=tuple, body_points=_array, target_boxes=_array)
