"""`bench chaos`: injects a seeded series of faults into a run, and compares it with its twin.

The twin is a serial run of the same episodes with no faults. The run must finish with the twin's results bit for bit,
leave no process behind, and repeat only those model calls that were in flight at a kill. To check the last, the
simulated provider numbers each answer with a receipt, which reaches the journal in the reply's usage.
"""

import random
import shutil
import signal
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from clawfleet.api import run
from clawfleet.bench import report
from clawfleet.bench.harness import FATAL_FAULTS, FAULT_WEIGHTS, POLL_S, TRANSIENT_FAULTS, RunProcess, alive
from clawfleet.engine.ports import FleetError
from clawfleet.engine.store.journal import read_calls
from clawfleet.engine.store.trajectories import TrajectoryFile
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer, Receipt
from clawfleet.mock.settings import MockSettings, write_model_config

_STOP_SIGNALS = {"sigterm": signal.SIGTERM, "ctrl_c": signal.SIGINT, "sighup": signal.SIGHUP}
_OUTAGE_S = 3.0
_ARRIVAL_S = 0.5  # a request that was sent just before a kill reaches the provider after it
_STALL_S = 300.0
_ODDITIES = {"prose": 0.01, "truncated": 0.005, "refusal": 0.005}  # so that kills also fall between attempts


@dataclass(frozen=True, kw_only=True)
class ChaosWorkload:
    faults: int
    kinds: list[str]
    episodes: str
    max_steps: int
    concurrency: int
    latency_s: float
    patience_s: float  # the run's --hang-timeout, and the model's timeout_s
    seed: int

    @property
    def provider(self) -> MockSettings:
        return MockSettings(seed=self.seed, latency_s=self.latency_s, receipts=True, oddities=_ODDITIES)


class ScheduledFault(NamedTuple):
    kind: str
    after: int  # how many answers the provider gives between the previous fault and this one
    chance: float  # from 0 to 1: picks the process or journal, and the exact moment


def draw_schedule(count: int, kinds: Sequence[str], concurrency: int, seed: int) -> list[ScheduledFault]:
    """A seeded series of faults. Every kind is chosen once before any is chosen twice, and then by weight."""
    rng = random.Random(f"{seed}/chaos")
    turns = sorted((turn / FAULT_WEIGHTS[kind], kind) for kind in kinds for turn in range(count))
    chosen = [kind for _, kind in turns[:count]]
    rng.shuffle(chosen)
    # Leave time for some steps before each kill, since a run rightly gives up on a process that keeps dying.
    gaps = [
        rng.randint(1, 4) if kind in TRANSIENT_FAULTS else rng.randint(concurrency, 3 * concurrency) for kind in chosen
    ]
    return [ScheduledFault(kind, gap, rng.random()) for kind, gap in zip(chosen, gaps, strict=True)]


def measure(work: ChaosWorkload, folder: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Runs the twin, and then the same episodes under faults, in as many rounds as the schedule lasts for."""
    say("the undisturbed twin")
    with MockServer(replace(work.provider, latency_s=0)) as server:
        flags: dict[str, Any] = {"episodes": work.episodes, "max_steps": work.max_steps, "seed": work.seed}
        model = write_model_config(server.base_url, folder)
        twin = run(RunConfig(output=folder / "twin", model_config=model, serial=True, **flags))
    if not twin.complete:
        raise FleetError(f"the twin: {twin.cause}")
    schedule = deque(draw_schedule(work.faults, work.kinds, work.concurrency, work.seed))
    rounds: list[dict[str, Any]] = []
    while schedule and not (rounds and rounds[-1]["stopped"]):
        rounds.append(_run_round(work, schedule, folder / f"round{len(rounds) + 1}", twin.output, say))
        if not (rounds[-1]["faults"] or rounds[-1]["stopped"]):
            raise InputError(f"episodes {work.episodes}: ended before the next fault; give more, or more --max-steps")
    result: dict[str, Any] = {key: [item for each in rounds for item in each[key]] for key in rounds[0]}
    injected = Counter(result["faults"])
    result |= {
        "faults": {kind: injected[kind] for kind in FAULT_WEIGHTS if injected[kind]},
        "rounds": len(rounds),
        "launches": sum(result["launches"]),
        "answers": sum(result["answers"]),
        "journalled": sum(result["journalled"]),
        "twin": {"episodes": twin.planned, "steps": twin.health["steps"], "calls": twin.health["calls"]},
        "workload": asdict(work),
        **report.machine_info("torch", "ray"),
    }
    return result | {"broken": violations(result)}


def _run_round(
    work: ChaosWorkload, schedule: deque[ScheduledFault], output: Path, twin: Path, say: Callable[[str], None]
) -> dict[str, list[Any]]:
    stopped = []
    with MockServer(work.provider) as server:
        model = write_model_config(server.base_url, output.parent, timeout_s=work.patience_s)
        flags = ["--episodes", work.episodes, "--max-steps", work.max_steps, "--seed", work.seed]
        flags += ["--concurrency", work.concurrency, "--model-config", model]
        chaos = ChaosRun(server, flags, output, work.patience_s)
        try:
            for fault in chaos.run(schedule):
                say(f"fault {work.faults - len(schedule)} of {work.faults}: {fault.kind}")
        except ChaosRunError as error:
            stopped.append(str(error))
    ours, twins = results_in(output), results_in(twin)
    on_disk = journalled_receipts(output)
    repeated = repeated_calls(server.receipts, on_disk, chaos.seen_on_disk, chaos.kills, chaos.destroyed)
    if stopped:  # episodes that it never reached count neither as different nor as repeated
        twins = {name: bits for name, bits in twins.items() if name in ours}
        repeated = [row for row in repeated if row["episode"]]
    return {  # all lists, so that the rounds can be concatenated
        "faults": chaos.injected,
        "launches": [chaos.launches],
        "answers": [len(server.receipts)],  # those to set-up checks included
        "journalled": [len(on_disk)],
        "differing": differing_results(ours, twins),
        "repeated": repeated,
        "processes_left": chaos.processes_left,
        "stopped": stopped,
    }


class KillWindow(NamedTuple):
    """An interval on the monotonic clock in which a fault kept answers from reaching the journal."""

    kind: str
    began: float
    ended: float


class ChaosRunError(Exception):
    """The run stalled or exited in a way that no injected fault explains."""


class ChaosRun:
    """One run from start to end, which is launched again with `--resume` whenever a fault stops it."""

    def __init__(self, server: MockServer, flags: Sequence[object], output: Path, timeout_s: float) -> None:
        self.injected: list[str] = []
        self.kills: list[KillWindow] = []
        self.seen_on_disk: set[int] = set()  # receipts that were found in a journal after some fault
        self.destroyed: set[int] = set()  # receipts that were in a journal when it was damaged
        self.processes_left: list[str] = []
        self.launches = 0
        self._server, self._output = server, output
        self._flags = [*flags, "--output", output, "--hang-timeout", timeout_s, "--resume"]
        self._stall_s = max(_STALL_S, 10 * timeout_s)

    def run(self, schedule: deque[ScheduledFault]) -> Iterator[ScheduledFault]:
        """Injects faults until the run ends. Each is removed from `schedule`, and yielded, once it has happened."""
        self._launch()
        try:
            self._await_answers(1)
            self._startup_s = time.monotonic() - self._command.began
            while schedule and self._await_answers(schedule[0].after) and self._inject(schedule[0]):
                self.injected.append(schedule[0].kind)
                yield schedule.popleft()
            while self._await_answers(1):
                pass
            self._await_exit(0)
        finally:
            self._command.close()

    def _inject(self, fault: ScheduledFault) -> bool:
        """Returns False if the run ended before the fault could happen."""
        kind, server = fault.kind, self._server
        if kind in TRANSIENT_FAULTS or kind in FATAL_FAULTS:
            before = server.counts[kind]
            server.script(kind)
            self._wait_until(lambda: server.counts[kind] > before, "a request")
            if (happened := server.counts[kind] > before) and kind in FATAL_FAULTS:
                self._await_exit(1)
                self.seen_on_disk |= journalled_receipts(self._output).keys()
                self._launch()
            return happened
        time.sleep(fault.chance * server.settings.latency_s)  # otherwise it would always come just after an answer
        if self._command.ended:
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
                if not self._wait_until(lambda: server.counts["refusal"] > before, "a request"):
                    return False
                time.sleep(max(_OUTAGE_S, 10 * server.settings.latency_s))  # or it looks like a single refusal
        elif kind == "broken_setup":
            self._stop_driver(kind, signal.SIGTERM)
            with self._every_reply("empty"):
                self._launch()
                self._await_exit(0, 1)  # 0 if it needs no further call
            self._launch()
        elif kind in ("damaged_journal", "lost_run_json"):
            self._stop_driver(kind, signal.SIGTERM)
            if kind == "damaged_journal":
                self._damage_journal(fault.chance)
            else:
                (self._output / "run.json").unlink()
            self._launch()
        elif kind in _STOP_SIGNALS or kind.startswith("kill_driver"):
            self._stop_driver(kind, _STOP_SIGNALS.get(kind, signal.SIGKILL))
            self._launch()
            if kind == "kill_driver_starting":
                time.sleep(fault.chance * self._startup_s)
                self._stop_driver(kind, signal.SIGKILL)
                self._launch()
        else:
            return self._kill_or_freeze_actor(fault)
        return True

    def _kill_or_freeze_actor(self, fault: ScheduledFault) -> bool:
        verb, _, role = fault.kind.replace("_", " ").partition(" ")
        while self._wait_until(lambda: bool(self._actors(role)), f"a {role}"):
            with suppress(psutil.NoSuchProcess, IndexError):  # the actor has just ended: try again
                actors, began = self._actors(role), time.monotonic()
                victim = actors[int(fault.chance * len(actors))]
                victim.send_signal(signal.SIGKILL if verb == "kill" else signal.SIGSTOP)
                break
        else:
            return False
        self._wait_until(lambda: not alive([victim]), f"the end of a frozen {role}")
        if role == "host":  # only a host holds answers that are not yet in the journal
            self._note_kill(fault.kind, began)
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
        """Overwrites 64 bytes in the middle of a journal, if possible an unfinished episode's."""
        paths = [path for path in sorted(self._output.glob("journal/*")) if path.stat().st_size]
        paths = [path for path in paths if not (self._output / path.name.split(".")[0]).exists()] or paths
        path = paths[int(chance * len(paths))]
        key = path.name.split(".")[0]
        self.destroyed |= {number for number, episode in journalled_receipts(self._output).items() if episode == key}
        shutil.rmtree(self._output / key, ignore_errors=True)  # otherwise the run would not need the journal
        with path.open("r+b") as file:
            file.seek(path.stat().st_size // 2)
            file.write(b"x" * 64)

    def _stop_driver(self, kind: str, how: signal.Signals) -> None:
        """Only SIGKILL explains a repeated call, since after any other signal the driver waits for calls in flight."""
        began = time.monotonic()
        self._command.stop(how)
        complete = (self._output / "metrics_summary.json").exists()  # then the signal may come as Python exits
        self._await_exit(0, -how if how == signal.SIGKILL else 130, *([-how] if complete else []))
        if how == signal.SIGKILL:
            self._note_kill(kind, began)

    def _launch(self) -> None:
        self.launches += 1
        self._command = RunProcess(self._flags, self._output.with_name(f"{self._output.name}-{self.launches:02d}.log"))

    def _await_exit(self, *statuses: int) -> None:
        """Waits for the driver to exit, which it must do with one of these statuses."""
        self._wait_until(lambda: False, "the driver's exit")
        self.processes_left += self._command.left_behind()
        if (status := self._command.process.returncode) not in statuses:
            raise ChaosRunError(f"launch {self.launches} exited with {status}: {self._command.error_text}")

    def _note_kill(self, kind: str, began: float) -> None:
        self.kills.append(KillWindow(kind, began, time.monotonic() + _ARRIVAL_S))
        self.seen_on_disk |= journalled_receipts(self._output).keys()

    def _actors(self, role: str) -> list[psutil.Process]:
        return [process for process in self._command.processes() if self._command.role(process) == role]

    def _await_answers(self, count: int) -> bool:
        goal = len(self._server.receipts) + count
        self._command.processes()  # notes them, so that any orphans are found later
        return self._wait_until(lambda: len(self._server.receipts) >= goal, "a request")

    def _wait_until(self, condition: Callable[[], bool], awaited: str) -> bool:
        """Returns False if the driver ends first."""
        deadline = time.monotonic() + self._stall_s
        while not self._command.ended:
            if condition():
                return True
            if time.monotonic() > deadline:
                raise ChaosRunError(f"launch {self.launches} stalled: {awaited} did not come in {self._stall_s:g} s")
            time.sleep(POLL_S)
        return False


def results_in(output: Path) -> dict[str, Any]:
    """The exact contents of a run's result files, by name. The health files are left out, as they hold timings."""
    found: dict[str, Any] = {}
    for path in sorted([*output.glob("*/rollout_00/*"), *output.glob("metrics_summary.json")]):
        name = str(path.relative_to(output))
        if path.suffix == ".npz":
            arrays = TrajectoryFile(path).arrays
            found |= {f"{name}:{key}": (value.shape, value.tobytes()) for key, value in arrays.items()}
        elif path.name != "health.json":
            found[name] = path.read_bytes()
    return found


def differing_results(ours: Mapping[str, Any], twins: Mapping[str, Any]) -> list[str]:
    """The episodes, and the summary, in which any bit differs or any file is missing."""
    return sorted({Path(name).parts[0] for name in {*ours, *twins} if ours.get(name) != twins.get(name)})


def journalled_receipts(output: Path) -> dict[int, str]:
    """Maps each receipt in a run's journals to its episode."""
    paths = output.glob("journal/*.jsonl.gz")
    usages = [(call.reply.usage, path.name.split(".")[0]) for path in paths for call in read_calls(path)]
    return {usage["receipt"]: episode for usage, episode in usages if usage}


def repeated_calls(
    receipts: Sequence[Receipt],
    on_disk: Mapping[int, str],
    seen_on_disk: Collection[int],
    kills: Sequence[KillWindow],
    destroyed: Collection[int] = (),
) -> list[dict[str, Any]]:
    """Each answer that is in no journal, and so was paid for twice, with the fault that explains it, or None.

    A kill explains an answer that was never seen on disk, if its episode asked nothing else between the two.
    """
    episodes = {receipts[number].digest: episode for number, episode in on_disk.items()}
    checks = _setup_checks(receipts, {*on_disk, *seen_on_disk, *destroyed}, episodes.keys())
    answers = [(n, each) for n, each in enumerate(receipts) if n in on_disk or not (each.flawed or n in checks)]
    found = []
    for at, (number, receipt) in enumerate(answers):
        if number in on_disk:
            continue
        episode, cause = episodes.get(receipt.digest), "damaged_journal" if number in destroyed else None
        following = next((each for _, each in answers[at + 1 :] if episodes.get(each.digest) == episode), None)
        if not cause and following and following.digest == receipt.digest and number not in seen_on_disk:
            cause = next((k.kind for k in kills if receipt.at <= k.ended and k.began <= following.at), None)
        found.append({"episode": episode, "receipt": number, "in_flight_at": cause})
    return found


def _setup_checks(receipts: Sequence[Receipt], recorded: Collection[int], episode_digests: Collection[str]) -> set[int]:
    """The receipts of the requests that a run makes to check its set-up, which are never journalled.

    Each flawed reply allows one: a repeat of a request that is on disk, or a request that no episode makes.
    """
    checks, seen, allowed = set(), set(), 0
    for number, (digest, _, flawed) in enumerate(receipts):
        if flawed:
            allowed += 1
        elif number in recorded:
            seen.add(digest)
        elif allowed and (digest in seen or digest not in episode_digests):
            checks.add(number)
            allowed -= 1
    return checks


def violations(result: dict[str, Any]) -> list[str]:
    unexplained = [
        f"{row['episode']} (answer {row['receipt']})" for row in result["repeated"] if not row["in_flight_at"]
    ]
    found = {
        "the run did not finish": result["stopped"],
        "results differ from the twin's": result["differing"],
        "calls were repeated that were not in flight at a kill": unexplained,
        "processes were left": result["processes_left"],
    }
    return [f"{what}: {', '.join(cases[:5])}{', ...' * (len(cases) > 5)}" for what, cases in found.items() if cases]


def describe(result: dict[str, Any]) -> str:
    causes = Counter(row["in_flight_at"] for row in result["repeated"])
    rows = [["fault", "injected", "calls repeated"]]
    rows += [[kind, str(count), str(causes[kind])] for kind, count in result["faults"].items()]
    rows += [["all", str(sum(result["faults"].values())), str(causes.total() - causes[None])]]
    twin, rounds = result["twin"], result["rounds"]
    figures = [
        f"twin: {twin['episodes']} episodes, {twin['steps']} steps, {twin['calls']} calls",
        f"disturbed: {rounds} × those, in {result['launches']} launches, with {result['answers']} answers",
        f"episodes that differ: {sum(not name.endswith('.json') for name in result['differing'])}",
        f"answered calls repeated: {causes.total()}, of which not in flight at a kill: {causes[None]}",
        f"processes left: {len(result['processes_left'])}",
    ]
    return "\n\n".join([report.heading(result), report.table(rows), "\n".join(figures)])
