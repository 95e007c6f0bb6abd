"""Whether a run holds its folder's lock. It is never tried: a run that was starting would find it taken.

Keeping a second writer out of a folder, and the first one in it.
"""

import fcntl
import os
import re
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from clawfleet.errors import InputError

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
