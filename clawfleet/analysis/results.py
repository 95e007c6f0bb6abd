"""A run's result, from its folder."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clawfleet.engine.metrics.summary import summarise
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import NAME, RunManifest, read_manifest
from clawfleet.engine.store.rollout import Outcome, read_rollout
from clawfleet.engine.userfiles import user_path


@dataclass(frozen=True, kw_only=True)
class RunResult:
    output: Path
    name: str  # the model, or the baseline agent
    planned: int
    unfinished: dict[str, str]  # episode key: cause
    cause: str | None  # why the run is not complete
    summary: dict[str, Any] | None  # as metrics_summary.json, over the finished episodes; None if none is scored
    episodes: dict[str, dict[str, Any]]  # episode key: its metrics.json
    health: dict[str, float]
    motion: dict[str, float | None]
    simulated: bool  # some reply came from the simulated provider
    comparable: bool  # with the paper's tables
    differences: list[str]  # from the paper's set-up

    @property
    def complete(self) -> bool:
        return not self.unfinished


def load_run(output: str | Path) -> RunResult:
    """The result of a run, finished or not, or still going. Raises `InputError` if `output` holds no run."""
    output = user_path(output)
    manifest = read_manifest(output)
    outcomes = {}
    for episode in manifest.episodes:
        if outcome := read_rollout(output, episode, manifest.settings.metrics):
            outcomes[episode.key] = outcome
        elif (log := journal.read(journal.journal_path(output, episode))[0]) and log.finished:
            outcomes[episode.key] = Outcome.of(log)
    return gather_result(output, manifest, outcomes)


def runs_below(folder: Path) -> list[Path]:
    """The runs directly inside `folder`; none if it is a run itself."""
    folder = user_path(folder)
    return [] if (folder / NAME).exists() else sorted(path.parent for path in folder.glob(f"*/{NAME}"))


def gather_result(output: Path, manifest: RunManifest, outcomes: Mapping[str, Outcome]) -> RunResult:
    keys = [episode.key for episode in manifest.episodes]
    episodes = {key: metrics for key in keys if key in outcomes and (metrics := outcomes[key].metrics)}
    unfinished = {key: manifest.unfinished.get(key, "its files are missing") for key in keys if key not in outcomes}
    health = _totals([outcome.health for outcome in outcomes.values()])
    chunks, batches = health.pop("chunks", 0), health.pop("batches", 0)
    simulated = bool(health.pop("simulated_calls", 0))
    summary = summarise(list(episodes.values())) if episodes else None
    if summary and simulated:
        summary["simulated"] = True
    return RunResult(
        output=output,
        name=manifest.settings.name,
        planned=len(keys),
        unfinished=unfinished,
        cause=(manifest.cause or "the run is still going, was killed or has lost files") if unfinished else None,
        summary=summary,
        episodes=episodes,
        health=health,
        motion={"chunks": chunks, "batches": batches, "mean_batch_size": chunks / batches if batches else None},
        simulated=simulated,
        comparable=manifest.comparable,
        differences=manifest.differences,
    )


def _totals(rows: list[dict[str, float]]) -> dict[str, float]:
    totals = {key: round(math.fsum(row.get(key, 0) for row in rows), 6) for key in (rows[0] if rows else ())}
    return {key: int(total) if total.is_integer() else total for key, total in totals.items()}
