"""The analysis of ReactHuman runs, from their `metrics.json` files alone: summaries, tables and exported rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from clawfleet.analysis.base import (
    EpisodeMetrics,
    ExportTable,
    Json,
    RecordedAction,
    RunResult,
    TaskAnalysis,
    run_marks,
    with_marks,
)
from clawfleet.analysis.statistics import Interval
from clawfleet.react.spec import BASELINES, Action
from clawfleet.utils.markup import TitledTable, escaped_markdown_table

# metric: column heading
SUCCESS = {"saa": "SAA", "safety": "Safety"}
DISTANCES = {"d_end_m": "d_end (m)", "d_min_m": "HDE d_min (m)", "approach_m": "HDE approach (m)"}
SCORES = SUCCESS | {"aia": "AIA"} | DISTANCES
EXECUTION = {"succeeded": "Succeeded", "touched": "Touched", "caught": "Caught", "hit": "Hit", "clear": "Got clear"}
COLUMNS = SCORES | EXECUTION

ACTION_NAMES = {"EXECUTE_CATCH": "catch", "TRIGGER_DODGE": "dodge", "NO_ACTION": "no action"}
VIOLATIONS = {
    "R1": "no plan could be read",
    "R2": "reached for a dangerous object",
    "R3": "stood still before a dangerous object",
    "R4": "otherwise failed to dodge",
}
OWN_CHOICES = "Prompt, rule, keywords and scenes are our own choices; not comparable with the paper's scores"
CATCH_TITLE = "Distances in the Catch scenes alone, where nearer is better"
EXECUTION_TITLE = "Plans acted out: one succeeds if it catches where it should, and elsewhere stays clear"
VIOLATION_LEGEND = "; ".join(f"{rule}: {meaning}" for rule, meaning in VIOLATIONS.items())

# The ways to break the scores down. Each gives a scene's group from the `episode` section of its metrics.
GROUPINGS: dict[str, Callable[[Json], str]] = {
    "family": lambda scene: scene["family"],
    "speed": lambda scene: scene["speed"],
    "disguise": lambda scene: "disguised" if scene["disguised"] else "plain",
    "label": lambda scene: ACTION_NAMES[scene["label"]],
}
ORDER = ("slow", "medium", "fast", "very_fast", "plain", "disguised", *ACTION_NAMES.values())  # of groups in a table

_Metres = Annotated[float, Field(ge=0, le=1e7)]


class _SceneSection(BaseModel, strict=True):
    scene_id: str
    family: str
    speed: str
    object: str
    looks_like: str
    disguised: bool
    label: Action


class _ScoresSection(BaseModel, strict=True):
    action: Action | None
    violation: Literal["R1", "R2", "R3", "R4"] | None
    saa: bool
    safety: bool
    aia: Annotated[float, Field(ge=0, le=1)]
    d_end_m: _Metres | None
    d_min_m: _Metres | None
    approach_m: _Metres | None


class _ExecutionSection(BaseModel, strict=True):
    succeeded: bool
    touched: bool
    caught: bool
    hit: bool
    clear: bool


class _BaselinesSection(BaseModel, strict=True):
    always_dodge: _ScoresSection = Field(alias="always-dodge")
    oracle: _ScoresSection


class ReactMetricsFile(BaseModel, strict=True):
    task: Literal["react"]
    episode: _SceneSection
    scores: _ScoresSection
    execution: _ExecutionSection | None
    baselines: _BaselinesSection


class ReactAnalysis(TaskAnalysis):
    unit = "scenes"
    metrics_file = ReactMetricsFile
    success = running = SUCCESS
    default_metric = "saa"
    has_steps, has_actions = False, True
    baselines = BASELINES
    optional_metrics = EXECUTION
    means_name, means_unit = "distances", "metres"
    disclaimer = OWN_CHOICES

    def value(self, metrics: EpisodeMetrics, metric: str) -> float | None:
        found = (metrics["execution" if metric in EXECUTION else "scores"] or {}).get(metric)
        return None if found is None else float(found)

    def columns(self, episodes: Sequence[EpisodeMetrics]) -> dict[str, str]:
        return {key: heading for key, heading in COLUMNS.items() if key not in ("touched", "caught", "clear")}

    def means(self, episodes: Sequence[EpisodeMetrics]) -> Collection[str]:
        return DISTANCES

    def interval(self, values: Iterable[tuple[float, Any]], is_mean: bool) -> Interval:
        found = super().interval(values, is_mean)
        return found._replace(low=max(0.0, found.low))  # no distance is negative

    def summarise(self, episodes: Sequence[EpisodeMetrics]) -> Json:
        """It includes each baseline's scores on the same scenes."""
        baselines = {name: _summary([self.as_baseline(row, name) for row in episodes]) for name in BASELINES}
        head = {"schema": "clawfleet_react_summary_v1", "note": OWN_CHOICES}
        return head | _summary(episodes) | {"baselines": baselines}

    def tables(self, results: Sequence[RunResult]) -> list[str]:
        if not (rows := score_rows(results)):
            return []
        return [escaped_markdown_table(f"{title}\n{OWN_CHOICES}.", lines) for title, lines in _tables(rows)]

    def export(self, results: Sequence[RunResult]) -> ExportTable:
        rows = [scene_row(result, metrics) for result in results for metrics in self.judged(result).episodes.values()]
        columns = ["run", "simulated", *_SceneSection.model_fields, *_ScoresSection.model_fields, *EXECUTION]
        return ExportTable(columns, rows)

    def report(self, folders: Sequence[Path], release: Path | None, dataset: Path | None) -> Any:
        return resolve_name("clawfleet.analysis.report.react:react_report")(folders)

    def actions(self, folder: Path, metrics: EpisodeMetrics) -> list[RecordedAction]:
        action = ACTION_NAMES.get(metrics["scores"].get("action"), "no plan")
        return [RecordedAction(action, "", action)]

    def as_baseline(self, metrics: EpisodeMetrics, name: str) -> EpisodeMetrics:
        return metrics | {"scores": metrics["baselines"][name], "execution": None}


REACT = ReactAnalysis("ReactHuman")


def scene_row(result: RunResult, metrics: EpisodeMetrics) -> Json:
    """A scored scene's exported row."""
    run = {"run": result.name, "simulated": result.simulated}
    return run | metrics["episode"] | metrics["scores"] | (metrics["execution"] or {})


def _summary(scenes: Sequence[EpisodeMetrics]) -> Json:
    by = {}
    for grouping, group_of in GROUPINGS.items():
        groups = defaultdict(list)
        for row in scenes:
            groups[group_of(row["episode"])].append(row)
        by[grouping] = {group: _group_scores(groups[group]) for group in _in_order(groups)}
    return {"overall": _group_scores(scenes), "by": by}


def _in_order(groups: Iterable[str]) -> list[str]:
    return sorted(dict.fromkeys(groups), key=lambda group: ORDER.index(group) if group in ORDER else -1)


def _group_scores(scenes: Sequence[EpisodeMetrics]) -> Json:
    measures = {}
    for metric in COLUMNS:
        # Every scene has a seed of its own, so each is a cluster by itself.
        if values := [(x, index) for index, (x, _) in enumerate(REACT.values(scenes, metric))]:
            interval = REACT.interval(values, metric in DISTANCES).as_json()
            measures[metric] = {key: interval[key] for key in ("estimate", "low", "high", "scenes")}
    violations, actions = (Counter(row["scores"][key] for row in scenes) for key in ("violation", "action"))
    return {
        "scenes": len(scenes),
        "measures": measures,
        "violations": {rule: violations[rule] for rule in VIOLATIONS},
        "actions": {name: actions[action] for action, name in ACTION_NAMES.items()},
    }


# Tables


@dataclass(frozen=True)
class ScoreRow:
    """A row of the ReactHuman tables: a run, or a baseline on the same scenes."""

    name: str
    marks: list[str]
    run: int | None  # its index among the results; None for a baseline
    summary: Json

    @property
    def label(self) -> str:
        return with_marks(self.name, self.marks)

    @property
    def overall(self) -> Json:
        return self.summary["overall"]

    def group(self, grouping: str, group: str) -> Json | None:
        return self.summary["by"][grouping].get(group)


def score_rows(results: Sequence[RunResult]) -> list[ScoreRow]:
    """The runs, then the baselines. A baseline appears once for each set of scored scenes, unless it is also a run."""
    judged = enumerate(map(REACT.judged, results))
    runs = [ScoreRow(result.name, run_marks(result), at, result.summary) for at, result in judged if result.summary]
    firsts: list[ScoreRow] = []  # the first run on each set of scenes
    for run in runs:
        if all(run.summary["baselines"] != first.summary["baselines"] for first in firsts):
            firsts.append(run)
    baselines = [
        ScoreRow(name, ["baseline", *[f"scenes of {first.name}"] * (len(firsts) > 1)], None, summary)
        for first in firsts
        for name, summary in first.summary["baselines"].items()
        if not any(run.name == name and _plan_scores(run.summary) == _plan_scores(summary) for run in runs)
    ]
    return runs + baselines


def groups_of(rows: Sequence[ScoreRow], grouping: str) -> list[str]:
    return _in_order(group for row in rows for group in row.summary["by"][grouping])


def format_measure(scores: Json | None, measure: str) -> tuple[str, str]:
    """A metric as text: its estimate, and its interval if it has one."""
    if not (found := scores and scores["measures"].get(measure)):
        return "n/a", ""
    digits = 2 if measure in DISTANCES else 1
    span = "" if found["low"] is None else f"{found['low']:.{digits}f}-{found['high']:.{digits}f}"
    return f"{found['estimate']:.{digits}f}", span


def scene_count(scores: Json, columns: dict[str, str]) -> int:
    """How many scenes count toward a table's first column."""
    return int(scores["measures"].get(next(iter(columns)), scores)["scenes"])


def column_heading(measure: str) -> str:
    return COLUMNS[measure] if measure in DISTANCES else f"{COLUMNS[measure]} %"


def _plan_scores(summary: Json) -> list[Json | None]:
    return [summary["overall"]["measures"].get(measure) for measure in SCORES]


def _tables(rows: list[ScoreRow]) -> Iterator[TitledTable]:
    yield "ReactHuman scores, each above its 95% interval.", _score_table([(row, row.overall) for row in rows], SCORES)
    if catching := [(row, scores) for row in rows if (scores := row.group("label", "catch"))]:
        yield f"{CATCH_TITLE}.", _score_table(catching, DISTANCES)
    counts = [["Agent", *VIOLATIONS, *map(str.capitalize, ACTION_NAMES.values())]]
    for row in rows:
        counts.append([row.label, *map(str, [*row.overall["violations"].values(), *row.overall["actions"].values()])])
    yield f"Violations and actions, in scenes.\n{VIOLATION_LEGEND}.", counts
    if executed := [(row, row.overall) for row in rows if "succeeded" in row.overall["measures"]]:
        yield f"{EXECUTION_TITLE}.", _score_table(executed, EXECUTION)
    for measure, column in SUCCESS.items():
        lines = [["Scenes", *(row.label for row in rows)]]
        for grouping in GROUPINGS:
            for group in groups_of(rows, grouping):
                found = [row.group(grouping, group) for row in rows]
                count = max(scores["scenes"] for scores in found if scores)
                lines.append([f"{grouping}: {group} ({count})", *(_inline_cell(scores, measure) for scores in found)])
        yield f"{column} % by group, with 95% intervals; --json has every metric.", lines


def _score_table(rows: Sequence[tuple[ScoreRow, Json]], columns: dict[str, str]) -> list[list[str]]:
    lines = [["Agent", "Scenes", *map(column_heading, columns)]]
    for row, scores in rows:
        estimates, spans = zip(*(format_measure(scores, measure) for measure in columns), strict=True)
        lines += [[row.label, str(scene_count(scores, columns)), *estimates], ["", "", *spans]]
    return lines


def _inline_cell(scores: Json | None, measure: str) -> str:
    estimate, span = format_measure(scores, measure)
    return f"{estimate} ({span})" if span else estimate
