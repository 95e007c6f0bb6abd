"""Runs that meet a seeded series of faults, against a serial twin that meets none."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from clawfleet.bench import report
from clawfleet.bench.chaos import audit
from clawfleet.bench.chaos.ordeal import Broken, Ordeal
from clawfleet.bench.chaos.schedule import WEIGHTS, Blow, draw
from clawfleet.bench.demo import write_model
from clawfleet.bench.mock import MockServer, MockSettings
from clawfleet.engine.ports import FleetError
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.launch import run
from clawfleet.runs.machine import versions

_ODDITIES = {"prose": 0.01, "truncated": 0.005, "refusal": 0.005}  # so that kills also fall between attempts

Say = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class Workload:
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


def measure(work: Workload, folder: Path, say: Say) -> dict[str, Any]:
    """If a run ends with faults still to deal, another round of the same episodes takes them."""
    say("the undisturbed twin")
    with MockServer(replace(work.provider, latency_s=0)) as server:
        flags: dict[str, Any] = {"episodes": work.episodes, "max_steps": work.max_steps, "seed": work.seed}
        twin = run(RunConfig(output=folder / "twin", model_config=write_model(server, folder), serial=True, **flags))
    if not twin.complete:
        raise FleetError(f"the twin: {twin.cause}")
    blows, rounds = deque(draw(work.faults, work.kinds, work.concurrency, work.seed)), list[dict[str, Any]]()
    while blows and not (rounds and rounds[-1]["stopped"]):
        rounds.append(_round(work, blows, folder / f"round{len(rounds) + 1}", twin.output, say))
        if not (rounds[-1]["faults"] or rounds[-1]["stopped"]):
            raise InputError(f"episodes {work.episodes}: ended before the next fault; give more, or more --max-steps")
    result: dict[str, Any] = {key: [item for each in rounds for item in each[key]] for key in rounds[0]}
    dealt = Counter(result["faults"])
    result |= {
        "faults": {kind: dealt[kind] for kind in WEIGHTS if dealt[kind]},
        "rounds": len(rounds),
        "launches": sum(result["launches"]),
        "answers": sum(result["answers"]),
        "twin": {"episodes": twin.planned, "steps": twin.health["steps"], "calls": twin.health["calls"]},
        "workload": asdict(work),
        "hardware": report.hardware(),
        "versions": versions("torch", "ray"),
    }
    return result | {"broken": broken_promises(result)}


def _round(work: Workload, blows: deque[Blow], output: Path, twin: Path, say: Say) -> dict[str, list[Any]]:
    stopped = []
    with MockServer(work.provider) as server:
        model = write_model(server, output.parent, timeout_s=work.patience_s)
        flags = ["--episodes", work.episodes, "--max-steps", work.max_steps, "--seed", work.seed]
        flags += ["--concurrency", work.concurrency, "--model-config", model]
        ordeal = Ordeal(server, flags, output, work.patience_s)
        try:
            for blow in ordeal.undergo(blows):
                say(f"fault {work.faults - len(blows)} of {work.faults}: {blow.kind}")
        except Broken as error:
            stopped.append(str(error))
    ours, twins = audit.results_in(output), audit.results_in(twin)
    repeated = audit.repeats(
        server.receipts, audit.journalled(output), ordeal.once_kept, ordeal.kills, ordeal.destroyed
    )
    if stopped:  # what it had yet to play neither differs nor was repeated
        twins = {name: bits for name, bits in twins.items() if name in ours}
        repeated = [row for row in repeated if row["episode"]]
    return {
        "faults": ordeal.dealt,
        "launches": [ordeal.launches],
        "answers": [len(server.receipts)],
        "differing": audit.differing(ours, twins),
        "repeated": repeated,
        "processes_left": ordeal.left,
        "stopped": stopped,
    }


def broken_promises(result: dict[str, Any]) -> list[str]:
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
