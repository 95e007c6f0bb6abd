"""A run scored again from its journals, under other thresholds. Nothing is written."""

from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import repeat
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from clawfleet.analysis.run_result import RunResult
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.metrics.score import score, summarise
from clawfleet.engine.release.profile import MetricsSection
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.errors import InputError
from clawfleet.utils.pool import process_map
from clawfleet.utils.strict_model import describe_error

THRESHOLDS = tuple(field.name for field in fields(ScoringConfig) if field.name in MetricsSection.model_fields)
_BYTES_PER_PROCESS = 32 << 20  # of journals; fewer are read sooner than a process starts

Thresholds = dict[str, float]
Rescored = tuple[dict[str, Any], Thresholds]  # the scores, and those thresholds that are not the episode's own


def parse_thresholds(settings: Sequence[str]) -> Thresholds:
    """Each is NAME=VALUE, within a profile's limits."""
    typed: dict[str, str] = {}
    for setting in settings:
        name, equals, value = map(str.strip, setting.partition("="))
        if not equals or name not in THRESHOLDS:
            raise InputError(f"--threshold {setting!r}: expected NAME=VALUE, with one of {', '.join(THRESHOLDS)}")
        if name in typed:
            raise InputError(f"--threshold {name}: it is given twice")
        typed[name] = value
    try:
        return MetricsSection.model_validate(typed).model_dump(include=set(typed))
    except ValidationError as error:
        raise InputError(f"--threshold {describe_error(error, MetricsSection)}") from None


def recompute(results: Sequence[RunResult], thresholds: Thresholds, cores: int = 1) -> list[RunResult]:
    journals = [*map(_journals, results)]
    paths = [path for own in journals for path in own.values()]
    processes = min(cores, sum(path.stat().st_size for path in paths if path.exists()) // _BYTES_PER_PROCESS)
    with process_map(processes, chunksize=8) as each:
        found = dict(zip(paths, each(_rescore, paths, repeat(thresholds)), strict=True))
    return [
        _with_scores(result, own, {key: found[path] for key, path in own.items()})
        for result, own in zip(results, journals, strict=True)
    ]


def _journals(result: RunResult) -> dict[str, Path]:
    if result.planned is None:
        raise InputError(f"--recompute: {result.output} holds rollouts without journals, as the release writes them")
    manifest = read_manifest(result.output)
    if not manifest.settings.metrics:
        raise InputError(f"--recompute: {result.output} was run with --no-metrics, so its journals hold no contacts")
    return {e.key: journal.journal_path(result.output, e) for e in manifest.episodes if e.key in result.episodes}


def _rescore(path: Path, thresholds: Any) -> Rescored | str:
    """A text says why the journal gives no scores."""
    try:
        log = journal.decode(path.read_bytes())[0]
    except (OSError, ValueError) as error:
        return getattr(error, "strerror", str(error))
    if not log or not log.finished:
        return "it ends before its episode does"
    if journal.journal_path(path.parents[1], log.start.episode) != path:
        return f"it is that of {log.start.episode.key}"
    changed = {name: value for name, value in thresholds.items() if value != getattr(log.start.scoring, name)}
    log.start = replace(log.start, scoring=replace(log.start.scoring, **thresholds))
    return score(log), changed


def _with_scores(result: RunResult, paths: dict[str, Path], found: dict[str, Rescored | str]) -> RunResult:
    """An episode whose journal is lost or damaged is left without a score."""
    scored = {key: each for key, each in found.items() if not isinstance(each, str)}
    if lost := {key: each for key, each in found.items() if isinstance(each, str)}:
        cause = "a journal is lost or damaged, so its episode cannot be scored again"
        result = replace(
            result,
            unfinished=result.unfinished | dict.fromkeys(lost, cause),
            cause=result.cause or cause,
            damaged=result.damaged | {paths[key].relative_to(result.output).as_posix(): lost[key] for key in lost},
        )
    if not scored:
        return replace(result, episodes={}, summary=None)
    changes = list(dict.fromkeys(f"{name}={value}" for _, own in scored.values() for name, value in own.items()))
    episodes = {key: metrics for key, (metrics, _) in scored.items()}
    return replace(
        result,
        name=f"{result.name} ({', '.join(changes)})" if changes else result.name,
        episodes=episodes,
        summary=summarise([*episodes.values()]) | ({"simulated": True} if result.simulated else {}),
        comparable=result.comparable and not changes,
        differences=[*result.differences, *(f"scored again with {change}" for change in changes)],
    )
