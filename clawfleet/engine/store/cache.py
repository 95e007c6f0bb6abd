"""The response cache: a file for each reply, so that processes can share it with no lock, on any filesystem."""

import copy
import hashlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from clawfleet.engine.store.files import json_bytes, replace_unsynced
from clawfleet.engine.userfiles import read_object
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Reply
from clawfleet.errors import InputError, unknown_version

VERSION = 1
_MARK = "clawfleet-cache.json"
_REPLY = TypeAdapter(Reply)


class Cache:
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

    def with_scope(self, scope: dict[str, Any]) -> "Cache":
        other = copy.copy(self)
        other._scope = _text(scope)
        return other

    def get(self, ask: Ask) -> Reply | None:
        """An entry that a crash has damaged is a miss."""
        try:
            reply = _REPLY.validate_python(json.loads(self._path(ask).read_bytes()))
        except (OSError, ValueError):
            return None
        return replace(reply, reused=True, latency_s=0.0)

    def put(self, ask: Ask, reply: Reply) -> None:
        path = self._path(ask)
        path.parent.mkdir(exist_ok=True)
        _write(path, asdict(reply))

    def _path(self, ask: Ask) -> Path:
        # With the occasion in the key, a second attempt is no repeat of the first, and no episode is given a reply
        # that another happened to get sooner.
        at = ask.occasion
        key = json.dumps([self._scope, ask.digest, at.episode, at.step, at.stage, at.attempt])
        name = hashlib.sha256(key.encode()).hexdigest()
        return self.folder / name[:2] / f"{name[2:]}.json"


def _text(scope: dict[str, Any]) -> str:
    return json.dumps(scope, sort_keys=True, default=str)


def _write(path: Path, value: Any) -> None:
    replace_unsynced(path, json_bytes(value))
