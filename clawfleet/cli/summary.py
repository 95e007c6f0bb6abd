"""What a run prints when it ends: one table of scores, the cost, and the next command.

`clawfleet metrics` prints the other tables, the intervals and the full notes.
"""

import shlex
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from clawfleet.analysis import billing
from clawfleet.analysis.base import (
    EpisodeMetrics,
    RunResult,
    TaskAnalysis,
    damage_sentence,
    recorded_verdict,
    run_label,
)
from clawfleet.analysis.profiling import prefix_cache_sentences, time_sentence
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.utils.markup import markdown, markdown_table, printable

_FALLBACKS = ("planner_fallbacks", "verifier_fallbacks")
_NARROWEST_LABEL = 8


def format_summary(results: Sequence[RunResult], width: int | None = None) -> str:
    """The table and the notes, in Markdown. The runs are of one task, and come from one launch.

    Given a terminal's `width`, long names are wrapped so that the table fits.
    """
    notes = [*_comparability(results), *_cautions(results), _cost(results)]
    if timing := max((result.timing for result in results if result.timing), key=_recency, default=None):
        notes += [time_sentence(timing)] + ([f"Trace: {timing['trace']}"] if "trace" in timing else [])
    for result in results:
        notes += [_whose(result, results) + line for line in prefix_cache_sentences(result.timing or {})]
    return "\n\n".join([*_score_table(results, width), "\n".join(map(printable, notes))])


def next_commands(results: Sequence[RunResult], folder: Path, is_shard: bool) -> str:
    """The commands that read these finished runs. `folder` holds them all."""
    where = shlex.quote(str(folder.absolute() if str(folder).startswith("-") else folder))
    scored = any(result.episodes for result in results)
    commands = {
        f"merge {where} OTHER_SHARDS --output DIR": is_shard and "join the shards, once all have finished",
        f"compare {where}": scored and len(results) > 1 and "paired differences between the runs",
        f"metrics {where}": scored and "all tables, with intervals",
        f"report {where}": results[0].task in TASK_ANALYSES and "every episode, in a browser",
    }
    lines = [printable(f"  clawfleet {command}  # {purpose}") for command, purpose in commands.items() if purpose]
    return "\n".join(["Next:", *lines]) if lines else ""


def _recency(timing: Mapping[str, Any]) -> tuple[str, float]:
    """Puts the latest launch last, and of its runs the one that has been going for longest."""
    return timing.get("started", ""), timing.get("earlier", {}).get("wall_s", 0)


def _score_table(results: Sequence[RunResult], width: int | None) -> list[str]:
    analysis = TASK_ANALYSES[results[0].task]
    if not analysis.running:  # a task that names no main rates has only one table
        return analysis.tables(results)
    scored = [list(analysis.judged(result).episodes.values()) for result in results]
    if not any(scored):
        return []
    headings = {key: name for key, name in analysis.columns([]).items() if key in analysis.running}
    extra = _extra_columns(results)
    rows = [["Agent", analysis.unit.capitalize(), *headings.values(), *extra]]
    for index, (result, episodes) in enumerate(zip(results, scored, strict=True)):
        count = f"{len(episodes)}" if result.complete else f"{len(episodes)} of {result.planned}"
        rates = [_rate(analysis, episodes, key) for key in headings]
        rows.append([run_label(result), count, *rates, *(column[index] for column in extra.values())])
    fullest = max(scored, key=len)
    for name in (name for name in analysis.baselines if all(name != result.name for result in results)):
        episodes = [analysis.as_baseline(metrics, name) for metrics in fullest]
        rates = [_rate(analysis, episodes, key) for key in headings]
        rows.append([f"{name} (baseline)", str(len(episodes)), *rates, *[""] * len(extra)])
    return [markdown_table(f"{analysis.title} scores (%)", _with_wrapped_labels(rows, width) if width else rows)]


def _with_wrapped_labels(rows: list[list[str]], width: int) -> list[list[str]]:
    others = len(markdown_table("", [["", *row[1:]] for row in rows]).splitlines()[-1]) - len("---")
    wrapped = []
    for label, *cells in rows:
        first, *rest = textwrap.wrap(label, max(_NARROWEST_LABEL, width - others)) or [""]
        wrapped += [[first, *cells], *([line, *[""] * len(cells)] for line in rest)]
    return wrapped


def _rate(analysis: TaskAnalysis, episodes: Sequence[EpisodeMetrics], key: str) -> str:
    values = [value for value, _ in analysis.values(episodes, key)]
    return f"{100 * sum(values) / len(values):.1f}" if values else "n/a"


def _extra_columns(results: Sequence[RunResult]) -> dict[str, list[str]]:
    """The columns that are shown only where they say something: each run's fallbacks, and each run's cost."""
    columns = {}
    fallbacks = [int(sum(result.health.get(key, 0) for key in _FALLBACKS)) for result in results]
    if any(fallbacks):
        columns["Fallbacks"] = [f"{count:,}" for count in fallbacks]
    dollars = [result.bill["dollars"] if result.bill else 0 for result in results]
    if len(results) > 1 and any(dollars):
        columns["Cost"] = ["no price" if each is None else billing.format_dollars(each) for each in dollars]
    return columns


def _comparability(results: Sequence[RunResult]) -> Iterator[str]:
    """Whether the scores may stand beside the paper's. Of several runs it gives only the reasons that all share."""
    reasons = [[*result.differences, *["simulated replies"] * result.simulated] for result in results]
    if disclaimer := TASK_ANALYSES[results[0].task].disclaimer:
        yield f"{disclaimer}."
    elif shared := [reason for reason in reasons[0] if all(reason in others for others in reasons)]:
        yield f"Not comparable with the paper: {', '.join(shared)}."
    elif others := [markdown(result.name) for result in results if not result.comparable]:
        yield f"Not comparable with the paper, for reasons that `clawfleet metrics` gives: {', '.join(others)}."
    elif all(result.complete for result in results):
        yield "Comparable with the paper."


def _cautions(results: Sequence[RunResult]) -> Iterator[str]:
    """What a reader must know before quoting a score."""
    is_biased = False
    for result in results:
        whose = _whose(result, results)
        if verdict := recorded_verdict(result):
            yield f"{whose}Stopped early: {markdown(verdict.reason)}."
        elif result.unfinished and result.episodes:
            is_biased = True
        if result.mixed:
            yield f"{whose}Mixed: the model changed during the run."
        if starts := result.health.get("fresh_starts"):
            yield f"{whose}Fresh starts: {starts}. Each gave an unfinished episode a further try."
        if result.drift_m:
            yield f"{whose}Replays ended up to {max(result.drift_m.values()):.2g} m from their journals."
        if result.damaged:
            yield f"{whose}Files {markdown(damage_sentence(result.damaged))}."
    if lost := max(len(result.restarts) for result in results):  # the runs share their actors
        afresh = ", or started afresh" * any(result.health.get("fresh_starts") for result in results)
        yield f"Actors lost: {lost}; their episodes went on from the journal{afresh}."
    if is_biased:
        yield "Short episodes finish first, so a partial score is biased."


def _whose(result: RunResult, results: Sequence[RunResult]) -> str:
    return f"{markdown(result.name)}: " * (len(results) > 1)


def _cost(results: Sequence[RunResult]) -> str:
    bill = billing.total_bill(results)
    if not bill["calls"]:
        return "Cost: nothing, since no call reached a model."
    used = f"{bill['input_tokens']:,} input and {bill['output_tokens']:,} output tokens in {bill['calls']:,} calls"
    if not bill["unpriced"]:
        return f"Cost: {billing.format_dollars(bill['dollars'])} for {used}."
    known = f"at least {billing.format_dollars(bill['known_dollars'])} for " * bool(bill["known_dollars"])
    return f"Cost: {known}{used}; `price` in a model's config gives its cost in dollars."
