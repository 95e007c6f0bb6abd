"""The response cache: a file for each reply, so that processes can share it with no lock, on any filesystem.

A run's batches: a file for each, written before the provider is asked to create it.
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
from clawfleet.utils.files import json_bytes, replace_json, replace_unsynced, sync_folder
from clawfleet.utils.strict_model import describe_error
from clawfleet.utils.validation import read_object

VERSION = 1
_MARK = "clawfleet-cache.json"
_REPLY = TypeAdapter(Reply)


class CacheStore:
    def __init__(self, folder: Path, scope: dict[str, Any]) -> None:
        """`scope` is all that can change an answer, besides the request and where in the run it is made."""
        self.folder = folder
        self._scope = _text(scope)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not (folder / _MARK).exists():
                _write(folder / _MARK, {"version": VERSION})
        except OSError as error:
            cause = "is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"cache {folder}: {cause}") from None
        if (version := read_object(folder / _MARK, "cache").get("version")) != VERSION:
            raise InputError(f"cache {folder}: {unknown_version(version, VERSION)}")

    def with_scope(self, scope: dict[str, Any]) -> "CacheStore":
        other = copy.copy(self)
        other._scope = _text(scope)
        return other

    def get(self, ask: RequestInfo) -> Reply | None:
        """An entry that a crash has damaged is a miss."""
        try:
            reply = _REPLY.validate_python(json.loads(self._path(ask).read_bytes()))
        except (OSError, ValueError):
            return None
        return replace(reply, reused=True, latency_s=0.0)

    def put(self, ask: RequestInfo, reply: Reply) -> None:
        path = self._path(ask)
        path.parent.mkdir(exist_ok=True)
        _write(path, asdict(reply))

    def _path(self, ask: RequestInfo) -> Path:
        # With the occasion in the key, a second attempt is no repeat of the first, and no episode is given a reply
        # that another happened to get sooner.
        at = ask.context
        key = json.dumps([self._scope, ask.digest, at.episode, at.step, at.stage, at.attempt])
        name = hashlib.sha256(key.encode()).hexdigest()
        return self.folder / name[:2] / f"{name[2:]}.json"


def _text(scope: dict[str, Any]) -> str:
    return json.dumps(scope, sort_keys=True, default=str)


def _write(path: Path, value: Any) -> None:
    replace_unsynced(path, json_bytes(value))


BATCH_VERSION = 1
BATCH_FOLDER = "batches"
BATCH_NAME_DIGITS = 16
_ADVICE = "if you delete the file, those of its requests that are in no journal are paid for again"

_Name = Annotated[str, Field(pattern=BATCH_ID_PATTERN)]
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class BatchRecord(BaseModel):
    version: int = BATCH_VERSION
    name: Annotated[str, Field(pattern=rf"^[0-9a-f]{{{BATCH_NAME_DIGITS}}}$")]  # ours
    id: _Name | None = None  # the provider's; None until it is known to have created the batch
    token: _Name  # by which it is found until then
    submitted: str  # ISO 8601, UTC
    address: str
    model: dict[str, Any]  # its identity
    most: tuple[_Amount, _Amount]  # tokens and dollars
    requests: Annotated[list[str], Field(min_length=1)]  # their keys
    replies: dict[str, Reply] | None = None  # None until it has ended

    def path(self, output: Path) -> Path:
        return output / BATCH_FOLDER / f"{self.name}.json"

    def write(self, output: Path) -> None:
        replace_json(self.path(output), self.model_dump())
        sync_folder(output)


def request_key(ask: RequestInfo) -> str:
    """The same in every launch."""
    at = ask.context
    return hashlib.sha256(json.dumps([ask.digest, at.episode, at.step, at.stage, at.attempt]).encode()).hexdigest()[:32]


def read_batches(output: Path) -> list[BatchRecord]:
    """A file that cannot be read is an error: to pass over it would be to pay for its requests again."""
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
            raise InputError(f"batch {path}: {describe_error(error, BatchRecord)}; {_ADVICE}") from None
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"batch {path}: {getattr(error, 'strerror', error)}; {_ADVICE}") from None
    return batches
