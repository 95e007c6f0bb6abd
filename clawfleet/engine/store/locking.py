"""Keeping a second writer out of a folder, and the first one in it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from clawfleet.engine.store.liveness import LOCK
from clawfleet.errors import InputError


@contextmanager
def locked(output: Path, refusal: str) -> Iterator[Path]:
    """Yields a path that, on Linux, leads to this folder even if it is renamed and another takes its name."""
    with ExitStack() as stack:
        try:
            output.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(output, os.O_RDONLY))
            link = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
            held = link if link.exists() and link.samefile(output) else output
            stack.enter_context(FileLock(held / LOCK).acquire(timeout=0))
        except Timeout:
            raise InputError(f"output {output}: {refusal}") from None
        except OSError as error:
            cause = "is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"output {output}: {cause}") from None
        yield held
