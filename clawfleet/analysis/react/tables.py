"""The rows of every ReactHuman table: the runs, then the baselines on the same scenes.

A flat row for each scored ReactHuman scene, for export.

The ReactHuman tables in Markdown.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields

from clawfleet.analysis.base import RunResult, recorded_verdict, run_marks
from clawfleet.analysis.react.results import (
    ACTION_NAMES,
    DISTANCES,
    EXECUTION,
    GROUPINGS,
    OWN_CHOICES,
    SCORES,
    SUCCESS,
    VIOLATIONS,
    Json,
    in_order,
)
from clawfleet.analysis.results import as_judged
from clawfleet.utils.markup import TitledTable, markdown, markdown_table


@dataclass(frozen=True)
class ScoreRow:
    name: str
    marks: list[str]
    run: int | None  # its place among the results; None for a baseline
    summary: Json

    @property
    def label(self) -> str:
        return self.name + (f" ({', '.join(self.marks)})" if self.marks else "")

    @property
    def overall(self) -> Json:
        return self.summary["overall"]

    def group(self, grouping: str, group: str) -> Json | None:
        return self.summary["by"][grouping].get(group)


def score_rows(results: Sequence[RunResult]) -> list[ScoreRow]:
    """A baseline is given once for each set of scored scenes, unless it is one of the runs."""
    runs = []
    for place, result in enumerate(results):
        verdict = recorded_verdict(result)
        if summary := as_judged(result, verdict).summary:
            runs.append(ScoreRow(result.name, run_marks(result, verdict), place, summary))
    firsts: list[ScoreRow] = []
    for run in runs:
        if all(run.summary["baselines"] != first.summary["baselines"] for first in firsts):
            firsts.append(run)
    baselines = [
        ScoreRow(name, ["baseline", *[f"scenes of {first.name}"] * (len(firsts) > 1)], None, summary)
        for first in firsts
        for name, summary in first.summary["baselines"].items()
        if not any(run.name == name and _unexecuted(run.summary) == _unexecuted(summary) for run in runs)
    ]
    return runs + baselines


def groups_of(rows: Sequence[ScoreRow], grouping: str) -> list[str]:
    return in_order([group for row in rows for group in row.summary["by"][grouping]])


def format_measure(scores: Json | None, measure: str) -> tuple[str, str]:
    """Its estimate, and its interval if it has one."""
    if not (found := scores and scores["measures"].get(measure)):
        return "n/a", ""
    digits = 2 if measure in DISTANCES else 1
    span = "" if found["low"] is None else f"{found['low']:.{digits}f}-{found['high']:.{digits}f}"
    return f"{found['estimate']:.{digits}f}", span


def scene_count(scores: Json, columns: dict[str, str]) -> int:
    """The scenes behind a table's first column."""
    return int(scores["measures"].get(next(iter(columns)), scores)["scenes"])


def column_heading(measure: str, columns: dict[str, str]) -> str:
    return columns[measure] + " %" * (measure not in DISTANCES)


def _unexecuted(summary: Json) -> list[Json | None]:
    return [summary["overall"]["measures"].get(measure) for measure in SCORES]


@dataclass(frozen=True, kw_only=True)
class SceneRow:
    run: str
    simulated: bool
    scene_id: str
    family: str
    speed: str
    object: str
    looks_like: str
    disguised: bool
    label: str
    action: str | None
    violation: str | None
    saa: bool
    safety: bool
    aia: float
    d_end_m: float | None
    d_min_m: float | None
    approach_m: float | None
    succeeded: bool | None
    touched: bool | None
    caught: bool | None
    hit: bool | None
    clear: bool | None


def scene_rows(results: Sequence[RunResult]) -> list[SceneRow]:
    rows = []
    for result in results:
        for metrics in as_judged(result, recorded_verdict(result)).episodes.values():
            found = metrics["episode"] | metrics["scores"] | (metrics["execution"] or dict.fromkeys(EXECUTION))
            found |= {"run": result.name, "simulated": result.simulated}
            rows.append(SceneRow(**{field.name: found[field.name] for field in fields(SceneRow)}))
    return rows


CATCH_TITLE = "Distances in the Catch scenes alone, where nearer is better"
EXECUTION_TITLE = "Plans acted out: one succeeds if it catches where it should, and elsewhere stays clear"
VIOLATION_LEGEND = "; ".join(f"{rule}: {meaning}" for rule, meaning in VIOLATIONS.items())


def react_tables(results: Sequence[RunResult]) -> list[str]:
    if not (rows := score_rows(results)):
        return []
    return [
        markdown_table(f"{title}\n{OWN_CHOICES}.", [[*map(markdown, line)] for line in lines])
        for title, lines in _tables(rows)
    ]


def _tables(rows: list[ScoreRow]) -> Iterator[TitledTable]:
    yield "ReactHuman scores, each above its 95% interval.", _measured([(row, row.overall) for row in rows], SCORES)
    if catching := [(row, scores) for row in rows if (scores := row.group("label", "catch"))]:
        yield f"{CATCH_TITLE}.", _measured(catching, DISTANCES)
    counts = [["Agent", *VIOLATIONS, *map(str.capitalize, ACTION_NAMES.values())]]
    for row in rows:
        counts.append([row.label, *map(str, [*row.overall["violations"].values(), *row.overall["actions"].values()])])
    yield f"Violations and actions, in scenes.\n{VIOLATION_LEGEND}.", counts
    if executed := [(row, row.overall) for row in rows if "succeeded" in row.overall["measures"]]:
        yield f"{EXECUTION_TITLE}.", _measured(executed, EXECUTION)
    for measure, column in SUCCESS.items():
        lines = [["Scenes", *(row.label for row in rows)]]
        for grouping in GROUPINGS:
            for group in groups_of(rows, grouping):
                found = [row.group(grouping, group) for row in rows]
                count = max(scores["scenes"] for scores in found if scores)
                lines.append([f"{grouping}: {group} ({count})", *(_inline(scores, measure) for scores in found)])
        yield f"{column} % by group, with 95% intervals; --json has every metric.", lines


def _measured(rows: Sequence[tuple[ScoreRow, Json]], columns: dict[str, str]) -> list[list[str]]:
    lines = [["Agent", "Scenes", *(column_heading(measure, columns) for measure in columns)]]
    for row, scores in rows:
        estimates, spans = zip(*(format_measure(scores, measure) for measure in columns), strict=True)
        lines += [[row.label, str(scene_count(scores, columns)), *estimates], ["", "", *spans]]
    return lines


def _inline(scores: Json | None, measure: str) -> str:
    estimate, span = format_measure(scores, measure)
    return f"{estimate} ({span})" if span else estimate
