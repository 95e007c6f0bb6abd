"""One run from its start to its end, through as many faults as it lasts for."""

import shutil
import signal
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import psutil

from clawfleet.bench.chaos.audit import Kill, journalled
from clawfleet.bench.chaos.schedule import LASTING, PASSING, Blow
from clawfleet.bench.command import POLL_S, Command, alive
from clawfleet.bench.mock import MockServer

_STOPS = {"sigterm": signal.SIGTERM, "ctrl_c": signal.SIGINT, "sighup": signal.SIGHUP}
_OUTAGE_S = 3.0
_ARRIVAL_S = 0.5  # a request that was sent just before a kill reaches the provider after it
_STALL_S = 300.0


class Broken(Exception):
    """The run did what no fault excuses, and cannot go on."""


class Ordeal:
    def __init__(self, server: MockServer, flags: Sequence[object], output: Path, patience_s: float) -> None:
        self.dealt: list[str] = []
        self.kills: list[Kill] = []
        self.once_kept: set[int] = set()
        self.destroyed: set[int] = set()  # answers that were in a journal when it was damaged
        self.left: list[str] = []
        self.launches = 0
        self._server, self._output = server, output
        self._flags = [*flags, "--output", output, "--hang-timeout", patience_s, "--resume"]
        self._stall_s = max(_STALL_S, 10 * patience_s)

    def undergo(self, blows: deque[Blow]) -> Iterator[Blow]:
        """Takes each blow off `blows`, and yields it, once it has been dealt."""
        self._launch()
        try:
            self._await_answers(1)
            self._startup_s = time.monotonic() - self._run.began
            while blows and self._await_answers(blows[0].after) and self._deal(blows[0]):
                self.dealt.append(blows[0].kind)
                yield blows.popleft()
            while self._await_answers(1):
                pass
            self._bury(0)
        finally:
            self._run.close()

    def _deal(self, blow: Blow) -> bool:
        """False if the run ended first."""
        kind, server = blow.kind, self._server
        if kind in PASSING or kind in LASTING:
            before = server.counts[kind]
            server.script(kind)
            self._until(lambda: server.counts[kind] > before, "a request")
            if (met := server.counts[kind] > before) and kind in LASTING:
                self._resume(1)
            return met
        time.sleep(blow.chance * server.settings.latency_s)  # or it would always come just after an answer
        if self._run.ended:
            return False
        if kind == "outage":
            began = time.monotonic()
            server.__exit__()
            self._note_kill(kind, began)
            time.sleep(_OUTAGE_S)
            server.__enter__()
        elif kind == "refusal_spell":
            with self._every_reply("refusal"):
                before = server.counts["refusal"]
                if not self._until(lambda: server.counts["refusal"] > before, "a request"):
                    return False
                time.sleep(max(_OUTAGE_S, 10 * server.settings.latency_s))  # a shorter one looks like a lone refusal
        elif kind == "broken_setup":
            self._end_driver(kind, signal.SIGTERM)
            with self._every_reply("empty"):
                self._launch()
                self._bury(0, 1)  # it may need no further call
            self._launch()
        elif kind in ("damaged_journal", "lost_run_json"):
            self._end_driver(kind, signal.SIGTERM)
            if kind == "damaged_journal":
                self._damage_journal(blow.chance)
            else:
                (self._output / "run.json").unlink()
            self._launch()
        elif kind in _STOPS or kind.startswith("kill_driver"):
            self._stop_driver(kind, _STOPS.get(kind, signal.SIGKILL))
            if kind == "kill_driver_starting":
                time.sleep(blow.chance * self._startup_s)
                self._stop_driver(kind, signal.SIGKILL)
        else:
            return self._strike(blow)
        return True

    def _strike(self, blow: Blow) -> bool:
        verb, _, role = blow.kind.replace("_", " ").partition(" ")
        while self._until(lambda: bool(self._actors(role)), f"a {role}"):
            with suppress(psutil.NoSuchProcess, IndexError):  # it has just ended
                actors, began = self._actors(role), time.monotonic()
                victim = actors[int(blow.chance * len(actors))]
                victim.send_signal(signal.SIGKILL if verb == "kill" else signal.SIGSTOP)
                break
        else:
            return False
        self._until(lambda: not alive([victim]), f"the end of a frozen {role}")
        if role == "host":  # no other actor holds an answer
            self._note_kill(blow.kind, began)
        return True

    @contextmanager
    def _every_reply(self, oddity: str) -> Iterator[None]:
        usual = self._server.settings
        self._server.settings = replace(usual, oddities={oddity: 1})
        try:
            yield
        finally:
            self._server.settings = usual

    def _damage_journal(self, chance: float) -> None:
        """Overwrites 64 bytes in the middle of one, if possible an unfinished episode's."""
        paths = [path for path in sorted(self._output.glob("journal/*")) if path.stat().st_size]
        paths = [path for path in paths if not (self._output / path.name.split(".")[0]).exists()] or paths
        path = paths[int(chance * len(paths))]
        key = path.name.split(".")[0]
        self.destroyed |= {number for number, episode in journalled(self._output).items() if episode == key}
        shutil.rmtree(self._output / key, ignore_errors=True)  # or the run would not need the journal
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"x" * 64)

    def _stop_driver(self, kind: str, how: signal.Signals) -> None:
        self._end_driver(kind, how)
        self._launch()

    def _end_driver(self, kind: str, how: signal.Signals) -> None:
        """Only SIGKILL excuses a repeated call: the other signals wait for those in flight."""
        began = time.monotonic()
        self._run.stop(how)
        self._bury(0, -how if how == signal.SIGKILL else 130, *([-how] if self._is_complete() else []))
        if how == signal.SIGKILL:
            self._note_kill(kind, began)

    def _is_complete(self) -> bool:
        return (self._output / "metrics_summary.json").exists()

    def _resume(self, status: int) -> None:
        self._bury(status)
        self.once_kept |= journalled(self._output).keys()
        self._launch()

    def _launch(self) -> None:
        self.launches += 1
        self._run = Command(self._flags, self._output.with_name(f"{self._output.name}-{self.launches:02d}.log"))

    def _bury(self, *statuses: int) -> None:
        self._until(lambda: False, "the driver's exit")
        self.left += self._run.left_behind()
        if (status := self._run.process.returncode) not in statuses:
            raise Broken(f"launch {self.launches} exited with {status}: {self._run.last_words}")

    def _note_kill(self, kind: str, began: float) -> None:
        self.kills.append(Kill(kind, began, time.monotonic() + _ARRIVAL_S))
        self.once_kept |= journalled(self._output).keys()

    def _actors(self, role: str) -> list[psutil.Process]:
        return [process for process in self._run.family() if self._run.role(process) == role]

    def _await_answers(self, count: int) -> bool:
        goal = len(self._server.receipts) + count
        self._run.family()
        return self._until(lambda: len(self._server.receipts) >= goal, "a request")

    def _until(self, holds: Callable[[], bool], awaited: str) -> bool:
        """False if the driver ends first."""
        deadline = time.monotonic() + self._stall_s
        while not self._run.ended:
            if holds():
                return True
            if time.monotonic() > deadline:
                raise Broken(f"launch {self.launches} stalled: {awaited} did not come in {self._stall_s:g} s")
            time.sleep(POLL_S)
        return False
