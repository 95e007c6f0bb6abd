"""The first Ctrl-C, SIGTERM or SIGHUP stops a command cleanly, and a second Ctrl-C stops it at once."""

import os
import signal
import time

_ECHO_S = 0.1  # a wrapper such as `uv run` passes on a signal that the terminal has already sent


def handle_stops() -> None:
    first: float | None = None

    def stop(number: int, _frame: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            raise KeyboardInterrupt
        if number == signal.SIGINT and time.monotonic() - first > _ECHO_S:
            os._exit(130)  # as safe as a kill: journals are whole, and the janitor ends the actors

    signal.signal(signal.SIGTERM, stop)
    for number in signal.SIGINT, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # as in a shell's background job, or under nohup
            signal.signal(number, stop)
