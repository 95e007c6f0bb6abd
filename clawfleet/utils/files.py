"""Folders that can be read, and files written so that a crash leaves either all of one or none of it.

Making a folder appear whole or not at all.
"""

import json
import os
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from clawfleet.errors import InputError

_WRITERS = 16


def require_folder(path: Path, what: str) -> Path:
    try:
        os.scandir(path).close()
    except OSError as error:
        raise InputError(f"{what} {path}: {error.strerror}") from None
    return path


def json_bytes(value: Any) -> bytes:
    # backslashreplace writes a lone surrogate as its JSON escape.
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_synced(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_all_synced(folder: Path, files: Mapping[str, bytes]) -> None:
    """Returns once every file's contents are on disk.

    The files are written side by side, so that a local filesystem commits many at once, and the waits for a network
    filesystem overlap.
    """
    names = list(files)

    def write_share(first: int) -> None:
        for name in names[first::_WRITERS]:
            write_synced(folder / name, files[name])

    with ThreadPoolExecutor(_WRITERS, "write") as pool:
        list(pool.map(write_share, range(min(len(names), _WRITERS))))


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_json(path: Path, value: Any) -> None:
    draft = path.with_name(f".{path.name}.draft")
    write_synced(draft, json_bytes(value))
    draft.replace(path)
    sync_folder(path.parent)


def replace_unsynced(path: Path, data: bytes) -> None:
    """For what can be made again. Another process may be writing the same file."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    draft.write_bytes(data)
    draft.replace(path)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yields where to write what will replace `path`. After an exception, nothing is left of it."""
    draft = path.absolute().with_name(f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_dir(destination: Path) -> Iterator[Path]:
    """An empty folder, which becomes `destination` if the block succeeds and is removed otherwise."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{destination.name[:64]}.", dir=destination.parent) as holder:
        draft = Path(holder) / "draft"  # the holder is private to its owner; this follows the umask
        draft.mkdir()
        yield draft
        draft.rename(destination)  # fails if another process has filled it meanwhile
