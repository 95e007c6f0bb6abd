"""Replies that are stored outside the journals, so that none is paid for twice.

`CacheStore` is the response cache, which runs can share. A `BatchRecord` holds one of a run's batches at a provider.
"""

import copy
import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from clawfleet.engine.vlm.messages import BATCH_ID_PATTERN, Reply, RequestInfo
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import json_bytes, make_folder, replace_json, replace_unsynced, sync_folder
from clawfleet.utils.strict_model import describe_error
from clawfleet.utils.validation import read_object

VERSION = 1
_MARKER_FILE = "clawfleet-cache.json"
_REPLY = TypeAdapter(Reply)

BATCH_VERSION = 1
BATCH_FOLDER = "batches"
BATCH_NAME_DIGITS = 16
_DELETE_ADVICE = "if you delete the file, those of its requests that are in no journal are paid for again"

_Name = Annotated[str, Field(pattern=BATCH_ID_PATTERN)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class CacheStore:
    """A file for each reply, so that processes can share the folder with no lock, on any filesystem."""

    def __init__(self, folder: Path, scope: dict[str, Any]) -> None:
        """`scope` is everything that can change a reply, besides the request and its place in the run."""
        self.folder = folder
        self._scope = _text(scope)
        make_folder(folder, "cache")
        try:
            if not (folder / _MARKER_FILE).exists():
                replace_unsynced(folder / _MARKER_FILE, json_bytes({"version": VERSION}))
        except OSError as error:
            raise InputError(f"cache {folder}: {error.strerror}") from None
        if (version := read_object(folder / _MARKER_FILE, "cache").get("version")) != VERSION:
            raise InputError(f"cache {folder}: {unknown_version(version, VERSION)}")

    def with_scope(self, scope: dict[str, Any]) -> "CacheStore":
        other = copy.copy(self)
        other._scope = _text(scope)
        return other

    def get(self, info: RequestInfo) -> Reply | None:
        """An entry that a crash has damaged is a miss."""
        try:
            reply = _REPLY.validate_python(json.loads(self._path(info).read_bytes()))
        except (OSError, ValueError):
            return None
        return replace(reply, reused=True, latency_s=0.0)

    def put(self, info: RequestInfo, reply: Reply) -> None:
        path = self._path(info)
        path.parent.mkdir(exist_ok=True)
        replace_unsynced(path, json_bytes(asdict(reply)))

    def _path(self, info: RequestInfo) -> Path:
        name = _request_digest(info, self._scope)
        return self.folder / name[:2] / f"{name[2:]}.json"


def _text(scope: dict[str, Any]) -> str:
    return json.dumps(scope, sort_keys=True, default=str)


class BatchRecord(BaseModel):
    """A batch's file. It is written before the provider is asked to create the batch, and again as that progresses."""

    version: int = BATCH_VERSION
    name: Annotated[str, Field(pattern=rf"^[0-9a-f]{{{BATCH_NAME_DIGITS}}}$")]  # our own name for it
    id: _Name | None = None  # the provider's; None until it is known to have created the batch
    token: _Name  # finds it in the provider's list while `id` is unknown
    submitted: str  # ISO 8601, UTC
    address: str
    model: dict[str, Any]  # the model config's identity
    most: tuple[_Amount, _Amount]  # its worst-case cost, in tokens and dollars
    requests: Annotated[list[str], Field(min_length=1)]  # their keys
    replies: dict[str, Reply] | None = None  # None until it has ended

    def path(self, output: Path) -> Path:
        return output / BATCH_FOLDER / f"{self.name}.json"

    def write(self, output: Path) -> None:
        replace_json(self.path(output), self.model_dump())
        sync_folder(output)


def request_key(info: RequestInfo) -> str:
    """Identifies a request in a batch. It is the same in every launch."""
    return _request_digest(info)[:32]


def _request_digest(info: RequestInfo, *scope: str) -> str:
    """It covers the request's context too, so that another attempt or episode never gets this one's reply."""
    at = info.context
    key = json.dumps([*scope, info.digest, at.episode, at.step, at.stage, at.attempt])
    return hashlib.sha256(key.encode()).hexdigest()


def read_batches(output: Path) -> list[BatchRecord]:
    """All of a run's batches. An unreadable file is an error, since skipping it would pay for its requests again."""
    batches = []
    for path in sorted((output / BATCH_FOLDER).glob("[0-9a-f]" * BATCH_NAME_DIGITS + ".json")):
        try:
            fields = json.loads(path.read_bytes())
            if isinstance(fields, dict) and (version := fields.get("version")) != BATCH_VERSION:
                raise ValueError(unknown_version(version, BATCH_VERSION))
            batches.append(BatchRecord.model_validate(fields))
            if batches[-1].name != path.stem:
                raise ValueError("name: is not that of the file")
        except FileNotFoundError:  # a live run has withdrawn it
            continue
        except ValidationError as error:
            raise InputError(f"batch {path}: {describe_error(error, BatchRecord)}; {_DELETE_ADVICE}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"batch {path}: {getattr(error, 'strerror', error)}; {_DELETE_ADVICE}") from None
    return batches
