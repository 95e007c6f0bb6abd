"""The journal's format: JSON Lines, each line a gzip member of its own, so that a torn record spoils no other.

A journal's calls alone. Its steps are most of its bytes, and a run that is interrupted should not wait for them.

The journal of a ReactHuman scene holds one call and nothing else, so this is the only way to read it.

How far a journal has got, from its last whole record alone.
"""

import base64
import json
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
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

VERSION = 4  # each version only adds fields, whose defaults mean what the one before did
_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0"  # deflate, no flags, no time
_GZIP = 31  # as `wbits`
_MOVE_KEY = b',"move":'
_BLOCK = 1 << 16
MAX_RECORD_BYTES = 256 << 20  # unpacked; a step has some 50 KB

Json = dict[str, Any]


def journal_path(output: Path, episode: Episode) -> Path:
    return output / "journal" / f"{episode.key}.jsonl.gz"


def encode(record: Record, thumbnails: bool = True) -> bytes:
    row = {"version": VERSION, "record": type(record).__name__.lower(), **vars(record)}
    plain = partial(_plain, left_out=("png",) if thumbnails else ("png", "thumbnail"))
    return isal_zlib.compress(_line(row, plain), 2, _GZIP)  # as small as zlib's level 1, in a sixth of the time


def append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        is_new = file.tell() == 0
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    if is_new:
        sync_folder(path.parent)


class JournalScan(NamedTuple):
    """What a journal holds, up to its first damage. A torn last record is left out, and is no damage."""

    log: EpisodeLog | None
    end: int  # the bytes of its sound records
    damage: str | None


class _NewerVersion(ValueError):
    pass


def decode(data: bytes) -> tuple[EpisodeLog | None, int]:
    """The log, and how many bytes hold it. Any damage is a ValueError."""
    log, end, damage = _scan(data)
    if damage:
        raise ValueError(damage)
    return log, end


def read(path: Path) -> tuple[EpisodeLog | None, bytes]:
    """The log in `path`, and the bytes of its whole records."""
    data = path.read_bytes() if path.exists() else b""
    try:
        log, end = decode(data)
    except ValueError as error:
        raise InputError(f"journal {path}: {error}") from None
    return log, data[:end]


def salvage(output: Path, episode: Episode) -> JournalScan:
    """Raises `InputError` if a newer clawfleet wrote it, or if it cannot be read, which may pass."""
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
    """Finds damage to the bytes, without the time that parsing them takes."""
    data, end = path.read_bytes() if path.exists() else b"", 0
    try:
        while member := _member(data, end):
            end = member[1]
    except ValueError as error:
        return str(error)
    return _damage_after(data, end)


def _scan(data: bytes) -> JournalScan:
    log, end = None, 0
    try:
        while member := _member(data, end):
            log, end = _extended(log, member[0], end), member[1]
    except _NewerVersion:
        raise
    except ValueError as error:
        return JournalScan(log, end, str(error))
    return JournalScan(log, end, _damage_after(data, end))


def _extended(log: EpisodeLog | None, line: bytes, start: int) -> EpisodeLog | None:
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
    if not end and not _GZIP_HEADER.startswith(data[: len(_GZIP_HEADER)].rstrip(b"\0")):
        return "not a compressed journal"
    return f"the record at byte {end} is damaged" if data.find(_GZIP_HEADER, end + 1) != -1 else None


def version_problem(version: Any) -> str | None:
    return None if version in range(1, VERSION + 1) else unknown_version(version, VERSION)


def _member(data: bytes, start: int) -> tuple[bytes, int] | None:
    inflater, parts = isal_zlib.decompressobj(wbits=_GZIP), []
    for at in range(start, len(data), _BLOCK):
        block = data[at : at + _BLOCK]
        try:
            parts.append(inflater.decompress(block))
        except isal_zlib.error:  # type: ignore[misc]  # its stub declares an instance
            return None
        if sum(map(len, parts)) > MAX_RECORD_BYTES:
            raise ValueError(f"the record at byte {start} is larger than the limit of {MAX_RECORD_BYTES >> 20} MiB")
        if inflater.eof:
            return b"".join(parts), at + len(block) - len(inflater.unused_data)
    return None


def _line(row: Json, plain: Callable[[Any], Any]) -> bytes:
    """Only a step's move, which is most of its bytes, goes through the quicker orjson.

    A model's reply may hold NaN, huge integers or lone surrogates, which orjson would refuse or change.
    """
    dumps = partial(json.dumps, default=plain, separators=(",", ":"))
    if row.get("move"):
        with suppress(orjson.JSONEncodeError):
            move = orjson.dumps(row["move"], plain, orjson.OPT_PASSTHROUGH_DATACLASS)
            if b"null" not in move:  # which is what orjson makes of NaN and infinity
                rest = dumps({name: value for name, value in row.items() if name != "move"}).encode()
                return b"".join([rest[:-1], _MOVE_KEY, move, b"}\n"])
    return dumps(row).encode() + b"\n"


def _row(line: bytes) -> Any:
    """Both parts parse only if the line was split at the record's own last key, and the move holds no NaN."""
    rest, found, move = line.partition(_MOVE_KEY)
    if found and move.endswith(b"}\n"):
        with suppress(ValueError):
            return json.loads(rest + b"}") | {"move": orjson.loads(memoryview(move)[:-2])}
    return json.loads(line)


def _plain(value: Any, left_out: tuple[str, ...]) -> Any:
    if isinstance(value, tuple):  # a named one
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
    if problem := version_problem(version):
        raise (_NewerVersion if isinstance(version, int) and version > VERSION else ValueError)(problem)
    if kind == "call":
        return _build(Call, row, reply=lambda r: Reply(**r))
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
    return _build(Move, row, chunk=_array, state=_state, played=_played)


def _played(row: Json) -> StepResult:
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


_CALL_HEADER_BYTES = 8  # the same for every record
_PEEK_BYTES = 64  # of a line: its version and kind


def read_calls(path: Path) -> list[Call]:
    """A torn or damaged record is passed over. It is for `journal.read` to say whether the journal is sound."""
    return decode_calls(path.read_bytes() if path.exists() else b"")


def decode_calls(data: bytes) -> list[Call]:
    header, calls = data[:_CALL_HEADER_BYTES], []
    for rest in data.split(header)[1:] if data else ():
        inflater = zlib.decompressobj(wbits=31)
        with suppress(zlib.error, KeyError, TypeError, ValueError):
            if b'"record":"call"' in (start := inflater.decompress(header + rest, _PEEK_BYTES)):
                row = json.loads(start + inflater.decompress(inflater.unconsumed_tail, MAX_RECORD_BYTES))
                del row["version"], row["record"]
                if inflater.eof:
                    calls.append(Call(**row | {"reply": Reply(**row["reply"])}))
    return calls


_HEADER_BYTES = 8  # the same for every record


class JournalProgress(NamedTuple):
    steps: int
    finished: bool


def read_journal_progress(path: Path, max_steps: int) -> JournalProgress | None:
    """None if it has no whole record. As in `read_calls`, a torn or damaged one is passed over."""
    data = path.read_bytes() if path.exists() else b""
    end, problem = len(data), None
    while end and (end := data.rfind(data[:_HEADER_BYTES], 0, end)) >= 0:
        inflater = zlib.decompressobj(wbits=31)
        with suppress(zlib.error, KeyError, TypeError, ValueError):
            row = json.loads(inflater.decompress(memoryview(data)[end:], MAX_RECORD_BYTES))
            if not inflater.eof:
                continue
            if problem := version_problem(row["version"]):
                break
            if row["record"] != "step":
                return JournalProgress(int(row.get("step", 0)), False)
            return JournalProgress(row["step"] + 1, row["move"] is None or row["step"] + 1 == max_steps)
    if problem:
        raise InputError(f"journal {path}: {problem}")
    return None
