"""A disturbed run's files against its twin's, and its journals against what the provider answered.

One run from its start to its end, through as many faults as it lasts for.

Runs that meet a seeded series of faults, against a serial twin that meets none.
"""

import shutil
import signal
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from clawfleet.api import run
from clawfleet.bench import report
from clawfleet.bench.harness import (
    FATAL_FAULTS,
    FAULT_WEIGHTS,
    POLL_S,
    TRANSIENT_FAULTS,
    RunProcess,
    ScheduledFault,
    alive,
    draw_schedule,
)
from clawfleet.engine.ports import FleetError
from clawfleet.engine.store.journal import read_calls
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer, Receipt, write_model_config
from clawfleet.mock.settings import MockSettings
from clawfleet.utils.machine import versions


class KillWindow(NamedTuple):
    """A time, by the monotonic clock, in which an answer could not reach the journal."""

    kind: str
    began: float
    ended: float


def results_in(output: Path) -> dict[str, Any]:
    """Every bit of every result. Only the health files are left out, since they hold timings."""
    found: dict[str, Any] = {}
    for path in sorted([*output.glob("*/rollout_00/*"), *output.glob("metrics_summary.json")]):
        name = str(path.relative_to(output))
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                found |= {f"{name}:{key}": (value.shape, value.tobytes()) for key, value in arrays.items()}
        elif path.name != "health.json":
            found[name] = path.read_bytes()
    return found


def differing_results(ours: Mapping[str, Any], twins: Mapping[str, Any]) -> list[str]:
    """The episodes, and the summary, in which any bit differs or any file is missing."""
    return sorted({Path(name).parts[0] for name in {*ours, *twins} if ours.get(name) != twins.get(name)})


def journalled_receipts(output: Path) -> dict[int, str]:
    """The episode of each receipt that is on disk."""
    paths = output.glob("journal/*.jsonl.gz")
    usages = [(call.reply.usage, path.name.split(".")[0]) for path in paths for call in read_calls(path)]
    return {usage["receipt"]: episode for usage, episode in usages if usage}


def repeated_calls(
    receipts: Sequence[Receipt],
    kept: Mapping[int, str],
    once_kept: Collection[int],
    kills: Sequence[KillWindow],
    destroyed: Collection[int] = (),
) -> list[dict[str, Any]]:
    """Each answer that is in no journal, with the kind of fault that excuses that, or None.

    It was in flight at a kill if it was never seen on disk, and its episode asked nothing else between it and the kill.
    """
    episodes = {receipts[number].digest: episode for number, episode in kept.items()}
    checks = _checks(receipts, {*kept, *once_kept, *destroyed}, episodes.keys())
    answers = [(n, each) for n, each in enumerate(receipts) if n in kept or not (each.flawed or n in checks)]
    found = []
    for at, (number, receipt) in enumerate(answers):
        if number in kept:
            continue
        episode, excuse = episodes.get(receipt.digest), "damaged_journal" if number in destroyed else None
        following = next((each for _, each in answers[at + 1 :] if episodes.get(each.digest) == episode), None)
        if not excuse and following and following.digest == receipt.digest and number not in once_kept:
            excuse = next((k.kind for k in kills if receipt.at <= k.ended and k.began <= following.at), None)
        found.append({"episode": episode, "receipt": number, "in_flight_at": excuse})
    return found


def _checks(receipts: Sequence[Receipt], recorded: Collection[int], of_episodes: Collection[str]) -> set[int]:
    """Each flawed reply allows one check: a repeat of a request that is on disk, or one that no episode makes."""
    checks, seen, allowed = set(), set(), 0
    for number, (digest, _, flawed) in enumerate(receipts):
        if flawed:
            allowed += 1
        elif number in recorded:
            seen.add(digest)
        elif allowed and (digest in seen or digest not in of_episodes):
            checks.add(number)
            allowed -= 1
    return checks


_STOPS = {"sigterm": signal.SIGTERM, "ctrl_c": signal.SIGINT, "sighup": signal.SIGHUP}
_OUTAGE_S = 3.0
_ARRIVAL_S = 0.5  # a request that was sent just before a kill reaches the provider after it
_STALL_S = 300.0


class ChaosRunError(Exception):
    """The run did what no fault excuses, and cannot go on."""


class ChaosRun:
    def __init__(self, server: MockServer, flags: Sequence[object], output: Path, patience_s: float) -> None:
        self.dealt: list[str] = []
        self.kills: list[KillWindow] = []
        self.once_kept: set[int] = set()
        self.destroyed: set[int] = set()  # answers that were in a journal when it was damaged
        self.left: list[str] = []
        self.launches = 0
        self._server, self._output = server, output
        self._flags = [*flags, "--output", output, "--hang-timeout", patience_s, "--resume"]
        self._stall_s = max(_STALL_S, 10 * patience_s)

    def undergo(self, blows: deque[ScheduledFault]) -> Iterator[ScheduledFault]:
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

    def _deal(self, blow: ScheduledFault) -> bool:
        """False if the run ended first."""
        kind, server = blow.kind, self._server
        if kind in TRANSIENT_FAULTS or kind in FATAL_FAULTS:
            before = server.counts[kind]
            server.script(kind)
            self._until(lambda: server.counts[kind] > before, "a request")
            if (met := server.counts[kind] > before) and kind in FATAL_FAULTS:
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

    def _strike(self, blow: ScheduledFault) -> bool:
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
        self.destroyed |= {number for number, episode in journalled_receipts(self._output).items() if episode == key}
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
        self.once_kept |= journalled_receipts(self._output).keys()
        self._launch()

    def _launch(self) -> None:
        self.launches += 1
        self._run = RunProcess(self._flags, self._output.with_name(f"{self._output.name}-{self.launches:02d}.log"))

    def _bury(self, *statuses: int) -> None:
        self._until(lambda: False, "the driver's exit")
        self.left += self._run.left_behind()
        if (status := self._run.process.returncode) not in statuses:
            raise ChaosRunError(f"launch {self.launches} exited with {status}: {self._run.last_words}")

    def _note_kill(self, kind: str, began: float) -> None:
        self.kills.append(KillWindow(kind, began, time.monotonic() + _ARRIVAL_S))
        self.once_kept |= journalled_receipts(self._output).keys()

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
                raise ChaosRunError(f"launch {self.launches} stalled: {awaited} did not come in {self._stall_s:g} s")
            time.sleep(POLL_S)
        return False


_ODDITIES = {"prose": 0.01, "truncated": 0.005, "refusal": 0.005}  # so that kills also fall between attempts

Say = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class ChaosWorkload:
    faults: int
    kinds: list[str]
    episodes: str
    max_steps: int
    concurrency: int
    latency_s: float
    patience_s: float
    seed: int

    @property
    def provider(self) -> MockSettings:
        return MockSettings(seed=self.seed, latency_s=self.latency_s, receipts=True, oddities=_ODDITIES)


def measure(work: ChaosWorkload, folder: Path, say: Say) -> dict[str, Any]:
    """If a run ends with faults still to deal, another round of the same episodes takes them."""
    say("the undisturbed twin")
    with MockServer(replace(work.provider, latency_s=0)) as server:
        flags: dict[str, Any] = {"episodes": work.episodes, "max_steps": work.max_steps, "seed": work.seed}
        twin = run(
            RunConfig(output=folder / "twin", model_config=write_model_config(server, folder), serial=True, **flags)
        )
    if not twin.complete:
        raise FleetError(f"the twin: {twin.cause}")
    blows, rounds = deque(draw_schedule(work.faults, work.kinds, work.concurrency, work.seed)), list[dict[str, Any]]()
    while blows and not (rounds and rounds[-1]["stopped"]):
        rounds.append(_round(work, blows, folder / f"round{len(rounds) + 1}", twin.output, say))
        if not (rounds[-1]["faults"] or rounds[-1]["stopped"]):
            raise InputError(f"episodes {work.episodes}: ended before the next fault; give more, or more --max-steps")
    result: dict[str, Any] = {key: [item for each in rounds for item in each[key]] for key in rounds[0]}
    dealt = Counter(result["faults"])
    result |= {
        "faults": {kind: dealt[kind] for kind in FAULT_WEIGHTS if dealt[kind]},
        "rounds": len(rounds),
        "launches": sum(result["launches"]),
        "answers": sum(result["answers"]),
        "twin": {"episodes": twin.planned, "steps": twin.health["steps"], "calls": twin.health["calls"]},
        "workload": asdict(work),
        "hardware": report.hardware(),
        "versions": versions("torch", "ray"),
    }
    return result | {"broken": violations(result)}


def _round(
    work: ChaosWorkload, blows: deque[ScheduledFault], output: Path, twin: Path, say: Say
) -> dict[str, list[Any]]:
    stopped = []
    with MockServer(work.provider) as server:
        model = write_model_config(server, output.parent, timeout_s=work.patience_s)
        flags = ["--episodes", work.episodes, "--max-steps", work.max_steps, "--seed", work.seed]
        flags += ["--concurrency", work.concurrency, "--model-config", model]
        ordeal = ChaosRun(server, flags, output, work.patience_s)
        try:
            for blow in ordeal.undergo(blows):
                say(f"fault {work.faults - len(blows)} of {work.faults}: {blow.kind}")
        except ChaosRunError as error:
            stopped.append(str(error))
    ours, twins = results_in(output), results_in(twin)
    repeated = repeated_calls(
        server.receipts, journalled_receipts(output), ordeal.once_kept, ordeal.kills, ordeal.destroyed
    )
    if stopped:  # what it had yet to play neither differs nor was repeated
        twins = {name: bits for name, bits in twins.items() if name in ours}
        repeated = [row for row in repeated if row["episode"]]
    return {
        "faults": ordeal.dealt,
        "launches": [ordeal.launches],
        "answers": [len(server.receipts)],
        "differing": differing_results(ours, twins),
        "repeated": repeated,
        "processes_left": ordeal.left,
        "stopped": stopped,
    }


def violations(result: dict[str, Any]) -> list[str]:
    unexcused = [f"{row['episode']} (answer {row['receipt']})" for row in result["repeated"] if not row["in_flight_at"]]
    found = {
        "the run did not finish": result["stopped"],
        "results differ from the twin's": result["differing"],
        "calls were repeated that were not in flight at a kill": unexcused,
        "processes were left": result["processes_left"],
    }
    return [f"{what}: {', '.join(cases[:5])}{', ...' * (len(cases) > 5)}" for what, cases in found.items() if cases]


def describe(result: dict[str, Any]) -> str:
    excuses = Counter(row["in_flight_at"] for row in result["repeated"])
    rows = [["fault", "dealt", "calls repeated"]]
    rows += [[kind, str(count), str(excuses[kind])] for kind, count in result["faults"].items()]
    rows += [["all", str(sum(result["faults"].values())), str(excuses.total() - excuses[None])]]
    twin, rounds = result["twin"], result["rounds"]
    figures = [
        f"twin: {twin['episodes']} episodes, {twin['steps']} steps, {twin['calls']} calls",
        f"disturbed: {rounds} × those, in {result['launches']} launches, with {result['answers']} answers",
        f"episodes that differ: {sum(not name.endswith('.json') for name in result['differing'])}",
        f"answered calls repeated: {excuses.total()}, of which not in flight at a kill: {excuses[None]}",
        f"processes left: {len(result['processes_left'])}",
    ]
    return "\n\n".join([report.heading(result), report.table(rows), "\n".join(figures)])
