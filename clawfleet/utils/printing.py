"""Sends what one piece of code prints to a log, while other coroutines and threads print as before."""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

_target: ContextVar[tuple[Callable[[str], object], bool] | None] = ContextVar("print_target", default=None)
_lock = threading.Lock()


class _RoutedStdout:
    """Stands in for `sys.stdout` while any capture lasts."""

    def __init__(self, original: TextIO) -> None:
        self.original, self.captures = original, 0

    def write(self, text: str) -> int:
        if (target := _target.get()) is None:
            return self.original.write(text)
        log, echo = target
        log(text)
        return sys.stderr.write(text) if echo else len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr if _target.get() else self.original, name)


@contextmanager
def capture_prints(log: Callable[[str], object], echo: bool = False) -> Iterator[None]:
    """Gives `log` what this context writes to stdout, and what the tasks that it starts do. `echo` copies it to stderr.

    `contextlib.redirect_stdout` cannot do this, since many episodes share one event loop.
    """
    with _lock:
        routed = sys.stdout = sys.stdout if isinstance(sys.stdout, _RoutedStdout) else _RoutedStdout(sys.stdout)
        routed.captures += 1
    token = _target.set((log, echo))
    try:
        yield
    finally:
        _target.reset(token)
        with _lock:
            routed.captures -= 1
            if not routed.captures and sys.stdout is routed:
                sys.stdout = routed.original
