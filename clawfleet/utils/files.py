"""Folders that can be read, and files written so that a crash leaves either all of one or none of it.

Making a folder appear whole or not at all.

Whether a run holds its folder's lock. It is never tried: a run that was starting would find it taken.

Keeping a second writer out of a folder, and the first one in it.
"""

import fcntl
import json
import os
import re
import struct
import sys
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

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


LOCK_FILE = ".lock"


def is_locked(output: Path) -> bool:
    try:
        file = (output / LOCK_FILE).open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return False
    with file:
        return _is_listed(file.fileno()) or _would_conflict(file.fileno())


def _is_listed(descriptor: int) -> bool:
    """Linux lists the locks of the processes that this one can see."""
    locks = Path("/proc/locks")
    if not locks.exists():
        return False
    # It names a file by its mount's device, which on btrfs and overlays is not the one that stat gives.
    (mount,) = re.findall(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_text())
    mounts = Path("/proc/self/mountinfo").read_text(errors="replace")
    devices = re.findall(rf"(?m)^{mount} \d+ (\d+):(\d+) ", mounts)
    inode, listed = os.fstat(descriptor).st_ino, locks.read_text()
    return any(f" {int(major):02x}:{int(minor):02x}:{inode} " in listed for major, minor in devices)


def _would_conflict(descriptor: int) -> bool:
    """NFS and macOS keep the run's kind of lock among those that can be asked about."""
    at = 0 if sys.platform == "linux" else 20  # of l_type in a struct flock; zeros elsewhere mean the whole file
    query = bytearray(64)
    struct.pack_into("h", query, at, fcntl.F_RDLCK)
    try:
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, bytes(query))
    except OSError:  # a filesystem with no such locks
        return False
    return bool(struct.unpack_from("h", answer, at)[0] != fcntl.F_UNLCK)


@contextmanager
def lock_folder(output: Path, refusal: str) -> Iterator[Path]:
    """Yields a path that, on Linux, leads to this folder even if it is renamed and another takes its name."""
    with ExitStack() as stack:
        try:
            output.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(output, os.O_RDONLY))
            link = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
            held = link if link.exists() and link.samefile(output) else output
            stack.enter_context(FileLock(held / LOCK_FILE).acquire(timeout=0))
        except Timeout:
            raise InputError(f"output {output}: {refusal}") from None
        except OSError as error:
            cause = "is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"output {output}: {cause}") from None
        yield held
