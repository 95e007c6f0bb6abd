"""What is known of a run, whoever wrote it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from clawfleet.engine.store.manifest import MANIFEST_FILE, read_manifest
from clawfleet.errors import InputError
from clawfleet.utils.markup import markdown, short_list
from clawfleet.utils.strict_model import describe_error


@dataclass(frozen=True, kw_only=True)
class RunResult:
    output: Path
    name: str  # the model, or the baseline agent
    planned: int | None  # None for the release's output, which does not record it
    unfinished: dict[str, str]  # episode key: cause
    cause: str | None  # why the run is not complete
    summary: dict[str, Any] | None  # as metrics_summary.json, over the finished episodes; None if none is scored
    episodes: dict[str, dict[str, Any]]  # episode key (for the release's output, rollout folder): its metrics.json
    health: dict[str, float]
    motion: dict[str, float | None]
    simulated: bool  # some reply came from the simulated provider
    comparable: bool  # with the paper's tables
    differences: list[str]  # from the paper's set-up
    task: str = "humanclaw"  # or "react"
    timing: dict[str, Any] | None = None  # of the last launch that made a step
    bill: dict[str, Any] | None = None  # of every answered call, in unfinished episodes too; None if there is none
    mixed: bool = False  # the replies' model name, provider or revision changed
    served_by: list[dict[str, Any]] = field(default_factory=list)  # each of those and fingerprint, with its calls
    restarts: list[dict[str, str]] = field(default_factory=list)  # each lost actor, with its cause and outcome
    drift_m: dict[str, float] = field(default_factory=dict)  # episode key: how far a replay was from its journal
    damaged: dict[str, str] = field(default_factory=dict)  # the cause, by lost or damaged file within `output`

    @property
    def complete(self) -> bool:
        """Where `planned` is None, an episode that never started cannot be missed."""
        return not self.unfinished


EpisodeMetrics = dict[str, Any]


def scene_of(metrics: EpisodeMetrics) -> str:
    return str((metrics.get("episode") or {}).get("scene_id"))


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Its fields are what `run.json` records. The interval is for the rate over all the planned episodes."""

    reason: str
    judged: list[str]  # episode keys: a prefix of the order
    estimate: float  # percent
    low: float
    high: float

    @property
    def length(self) -> int:
        return len(self.judged)


def recorded_verdict(result: RunResult) -> Verdict | None:
    if result.complete or not (result.output / MANIFEST_FILE).exists():
        return None
    launches = read_manifest(result.output).launches
    if not launches or not (row := launches[-1].get("early_stop")):
        return None
    try:
        return TypeAdapter(Verdict).validate_python(row)
    except ValidationError as error:
        raise InputError(f"run {result.output / MANIFEST_FILE}: early_stop: {describe_error(error)}") from None


def run_marks(result: RunResult, verdict: Verdict | None) -> list[str]:
    held = {
        "simulated": result.simulated,
        "mixed": result.mixed,
        "stopped early": verdict,
        "partial": not result.complete,
    }
    return [mark for mark, holds in held.items() if holds]


def run_label(result: RunResult, verdict: Verdict | None) -> str:
    found = run_marks(result, verdict)
    return markdown(result.name) + (f" ({', '.join(found)})" if found else "")


def damage_sentence(damaged: Mapping[str, str]) -> str:
    """Plain text."""
    listed = short_list([f"{name} ({cause})" for name, cause in damaged.items()])
    return f"lost or damaged: {listed}; --resume rebuilds what the journals hold"
