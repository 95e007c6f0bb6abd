"""Writing output safely: atomic files and folders, and the lock that keeps a second writer out of a folder.

An atomic write goes to a hidden draft, whose name ends in `.draft`, and which is then renamed into place. After a crash
the file or folder is either complete or as it was before.
"""

import fcntl
import json
import os
import re
import shutil
import struct
import sys
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from clawfleet.errors import InputError

LOCK_FILE = ".lock"
_WRITER_THREADS = 16


@contextmanager
def atomic_file(path: Path, *, sync: bool = True, draft_name: str | None = None) -> Iterator[Path]:
    """Yields the path of a draft, which replaces `path` if the block succeeds and is removed otherwise.

    The draft is `.NAME.PID.draft` unless named. Without `sync`, a power cut may leave the file empty.
    """
    draft = path.absolute().with_name(draft_name or f".{path.name}.{os.getpid()}.draft")
    try:
        yield draft
        if sync:
            with draft.open("rb") as file:
                os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise


@contextmanager
def atomic_dir(destination: Path, *, merge: bool = False, last: str | None = None) -> Iterator[Path]:
    """Yields an empty draft folder, which becomes `destination` if the block succeeds and is removed otherwise.

    It fails if `destination` holds anything by then, so of several processes only one succeeds.

    `merge` is for a caller that is the only writer. It clears the draft that a killed process left. If `destination`
    exists, it keeps its other files, and the draft's are moved into it one by one, the one named `last` at the end.
    """
    in_place = merge and destination.exists()
    if in_place:  # the folder may be a mount point, or have a parent that cannot be written
        draft = destination / ".draft"
    else:
        draft = destination.with_name(f".{destination.name[:64]}{'' if merge else '.' + uuid.uuid4().hex}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        if in_place:
            for path in sorted(draft.iterdir(), key=lambda path: path.name == last):
                path.replace(destination / path.name)
            sync_folder(destination)
        else:
            sync_folder(draft)
            draft.rename(destination)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def replace_json(path: Path, value: Any) -> None:
    """Returns once the new file is on disk. It is for a single writer: the draft is always `.NAME.draft`."""
    with atomic_file(path, draft_name=f".{path.name}.draft") as draft:
        draft.write_bytes(json_bytes(value))
    sync_folder(path.parent)


def replace_unsynced(path: Path, data: bytes) -> None:
    """For a file that can be made again. Other threads, processes or machines may be writing it at the same time."""
    with atomic_file(path, sync=False, draft_name=f".{uuid.uuid4().hex}.draft") as draft:
        draft.write_bytes(data)


def json_bytes(value: Any) -> bytes:
    # backslashreplace writes a lone surrogate as its JSON escape.
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def write_synced(path: Path, data: bytes) -> None:
    """Returns once the data is on disk. It is not atomic, so use it inside `atomic_dir`."""
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def write_all_synced(folder: Path, files: Mapping[str, bytes]) -> None:
    """As `write_synced`, for many files.

    They are written in parallel, so that a local filesystem commits many at once, and the waits for a network
    filesystem overlap.
    """
    names = list(files)

    def write_share(first: int) -> None:
        for name in names[first::_WRITER_THREADS]:
            write_synced(folder / name, files[name])

    with ThreadPoolExecutor(_WRITER_THREADS, "write") as pool:
        list(pool.map(write_share, range(min(len(names), _WRITER_THREADS))))


def sync_folder(path: Path) -> None:
    """Puts the folder's list of names on disk, which syncing a file in it does not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_folder(path: Path, what: str) -> Path:
    """Raises `InputError` unless `path` is a folder that can be read. `what` names its kind in the message."""
    try:
        os.scandir(path).close()
    except OSError as error:
        raise InputError(f"{what} {path}: {error.strerror}") from None
    return path


def make_folder(path: Path, what: str) -> Path:
    """Makes the folder and its parents if they are missing, or raises `InputError`."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"{what} {path}: {cause}") from None
    return path


@contextmanager
def lock_folder(output: Path, busy_message: str) -> Iterator[Path]:
    """Makes the folder and holds its lock, or raises `InputError` with `busy_message` if another process has it.

    Yields a path that, on Linux, still leads to this folder if it is renamed and another takes its name.
    """
    from filelock import FileLock, Timeout  # slow to import, and few users of this module need it

    make_folder(output, "output")
    with ExitStack() as stack:
        try:
            stack.callback(os.close, descriptor := os.open(output, os.O_RDONLY))
            link = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
            held = link if link.exists() and link.samefile(output) else output
            stack.enter_context(FileLock(held / LOCK_FILE).acquire(timeout=0))
        except Timeout:
            raise InputError(f"output {output}: {busy_message}") from None
        except OSError as error:
            raise InputError(f"output {output}: {error.strerror}") from None
        yield held


def is_locked(output: Path) -> bool:
    """Whether a process holds the lock. This never tries to take it, which could turn away a run that is starting."""
    try:
        file = (output / LOCK_FILE).open("rb")
    except (FileNotFoundError, NotADirectoryError):
        return False
    with file:
        return _is_in_proc_locks(file.fileno()) or _would_conflict(file.fileno())


def _is_in_proc_locks(descriptor: int) -> bool:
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
    """On NFS and macOS, `flock` locks can be queried with F_GETLK."""
    at = 0 if sys.platform == "linux" else 20  # of l_type in a struct flock; zeros elsewhere mean the whole file
    query = bytearray(64)
    struct.pack_into("h", query, at, fcntl.F_RDLCK)
    try:
        answer = fcntl.fcntl(descriptor, fcntl.F_GETLK, bytes(query))
    except OSError:  # a filesystem with no such locks
        return False
    return bool(struct.unpack_from("h", answer, at)[0] != fcntl.F_UNLCK)
