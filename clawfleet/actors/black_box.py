"""What an actor leaves on its node for after its death: whom it was working for, since when, and its last words."""

import os
import tempfile
import time
from collections.abc import Coroutine, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import coroutine
from typing import Any, NamedTuple, TypeVar

from clawfleet.engine.vlm.secrets import scrubbed

T = TypeVar("T")

_TAIL_BYTES = 1 << 16
_LAST_LINES = 3
_CRASH_REPORTS = ("*** SIG", "Fatal Python error")  # what follows is a stack, not the library's message


class Findings(NamedTuple):
    attempts: tuple[int, ...] = ()
    silent_s: float = float("inf")  # since it last began or ended a piece of work
    last_words: str = ""


class BlackBox:
    """Does nothing until it is opened."""

    def __init__(self) -> None:
        self._marker: int | None = None

    def open(self, parent: Path) -> Path:
        """Takes over this process's standard error."""
        folder = Path(tempfile.mkdtemp(prefix="actor-", dir=parent))
        self._marker = os.open(folder / "work", os.O_WRONLY | os.O_CREAT)
        with (folder / "stderr").open("ab") as file:
            os.dup2(file.fileno(), 2)
        return folder

    @contextmanager
    def working_for(self, attempts: Iterable[int]) -> Iterator[None]:
        self._mark(attempts)
        try:
            yield
        finally:
            self._mark(())

    def seal(self, last_words: str) -> None:
        """For an actor that can do no more work: the record of whom it is working for now stays as it is."""
        if self._marker is not None:
            os.write(2, f"\n{' '.join(last_words.split())}\n".encode())
            os.close(self._marker)
            self._marker = None

    @coroutine
    def follow(self, attempt: int, work: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """Awaits `work`, and marks each stretch in which it holds the event loop."""
        thrown: BaseException | None = None
        while True:
            try:
                with self.working_for([attempt]):
                    awaited = work.throw(thrown) if thrown else work.send(None)
            except StopIteration as end:
                return end.value
            try:
                thrown = yield awaited
            except BaseException as error:
                thrown = error

    def _mark(self, attempts: Iterable[int]) -> None:
        if self._marker is not None:
            os.pwrite(self._marker, f"{' '.join(map(str, attempts))}\n".encode(), 0)


def read_box(folder: Path) -> Findings:
    marker = folder / "work"
    with (folder / "stderr").open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        text = file.read().decode(errors="replace")
    for report in _CRASH_REPORTS:
        text = text.partition(report)[0]
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith(":")]  # Ray's own tags
    attempts = tuple(map(int, marker.read_text().partition("\n")[0].split()))
    return Findings(attempts, time.time() - marker.stat().st_mtime, scrubbed(" ".join(lines[-_LAST_LINES:])))
