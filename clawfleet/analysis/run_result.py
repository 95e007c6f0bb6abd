"""What is known of a run, whoever wrote it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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
