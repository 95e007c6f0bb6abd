"""What all analysis builds on: `RunResult`, and `TaskAnalysis`, which says how a task's scores are read and shown."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from clawfleet.analysis.statistics import ONE_SCENE, Interval, mean_interval, rate_interval
from clawfleet.engine.store.manifest import MANIFEST_FILE, RunManifest, read_manifest
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError
from clawfleet.utils.markup import markdown, markdown_table, short_list
from clawfleet.utils.strict_model import describe_error

Json = dict[str, Any]
EpisodeMetrics = Json  # the contents of an episode's metrics.json


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """All that is known of a run, whether clawfleet or the release wrote it. The field names are keys of `--json`."""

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
    task: str = "humanclaw"
    protocol: str | None = None  # how the model was asked to act, for the tools and bare agents
    timing: dict[str, Any] | None = None  # of the last launch that made a step
    bill: dict[str, Any] | None = None  # of every answered call, in unfinished episodes too; None if there is none
    mixed: bool = False  # the replies' model name, provider or revision changed during the run
    served_by: list[dict[str, Any]] = field(default_factory=list)  # calls by model, provider, fingerprint and revision
    restarts: list[dict[str, str]] = field(default_factory=list)  # each lost actor, with its cause and outcome
    drift_m: dict[str, float] = field(default_factory=dict)  # episode key: how far a replay was from its journal
    damaged: dict[str, str] = field(default_factory=dict)  # lost or damaged file within `output`: cause

    @property
    def complete(self) -> bool:
        """Whether every episode is finished. In the release's output, one that never started cannot be detected."""
        return not self.unfinished

    @property
    def from_release(self) -> bool:
        """Whether this is the release's output, which has rollout folders but no `run.json` and no journals."""
        return self.planned is None

    # `results.StoredRunResult` implements these two, since they need the modules that build on this one.

    def episode_rows(self) -> list[Json]:
        """The rows of `clawfleet export --format episodes`, as `pandas.DataFrame` takes them."""
        raise NotImplementedError

    def step_rows(self) -> Iterator[Json]:
        """The rows of `clawfleet export --format steps`, read from the journals one episode at a time."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The decision to stop a run early. `run.json` stores these fields."""

    reason: str
    judged: list[str]  # the keys of the episodes that it rests on: a prefix of the screening order
    estimate: float  # percent
    low: float  # the interval is for the rate over all the planned episodes
    high: float

    @property
    def length(self) -> int:
        return len(self.judged)


def recorded_verdict(result: RunResult) -> Verdict | None:
    """The verdict that stopped the run's last launch, unless the run has been completed since."""
    if result.complete or not (result.output / MANIFEST_FILE).exists():
        return None
    return manifest_verdict(result.output, read_manifest(result.output))


def manifest_verdict(output: Path, manifest: RunManifest) -> Verdict | None:
    """As `recorded_verdict`, from the manifest alone."""
    launches = manifest.launches
    if manifest.status == "complete" or not launches or not (row := launches[-1].get("early_stop")):
        return None
    try:
        return TypeAdapter(Verdict).validate_python(row)
    except ValidationError as error:
        raise InputError(f"run {output / MANIFEST_FILE}: early_stop: {describe_error(error)}") from None


def run_marks(result: RunResult) -> list[str]:
    """What follows a run's name in every table: any protocol other than the paper's, and warnings."""
    stopped, partial = recorded_verdict(result), not result.complete
    marks = {"simulated": result.simulated, "mixed": result.mixed, "stopped early": stopped, "partial": partial}
    marks["not isolated"] = "not isolated" in result.differences
    return [*filter(None, [result.protocol]), *(mark for mark, applies in marks.items() if applies)]


def with_marks(name: str, marks: Sequence[str]) -> str:
    return f"{name} ({', '.join(marks)})" if marks else name


def run_label(result: RunResult) -> str:
    """The run's name and marks, in Markdown."""
    return with_marks(markdown(result.name), run_marks(result))


def damage_sentence(damaged: Mapping[str, str]) -> str:
    """Lists damaged files and says how to repair them, in plain text."""
    listed = short_list([f"{name} ({cause})" for name, cause in damaged.items()])
    return f"lost or damaged: {listed}; --resume rebuilds what the journals hold"


def scene_of(metrics: EpisodeMetrics, default: object = None) -> str:
    return str((metrics.get("episode") or {}).get("scene_id", default))


def metric_named(name: str, columns: Mapping[str, str], where: str) -> str:
    """The key of the metric whose key or column heading the user typed, in any letter case."""
    for key, column in columns.items():
        if name.strip().lower() in (key.lower(), column.lower()):
            return key
    raise InputError(f"{where}: expected one of {', '.join(columns)}")


class RecordedAction(NamedTuple):
    skill: str
    condition: str
    text: str  # for display only, since two texts may name one action


class ExportTable(NamedTuple):
    columns: Sequence[str]
    rows: list[Json]  # a row may lack some columns


class ScoresFile(BaseModel, strict=True):
    """The least that a task's `metrics.json` must hold."""

    episode: Json
    scores: Json


class TaskAnalysis:
    """How one task's scores are summarised, compared, tabulated and exported.

    This base class serves any task whose `metrics.json` is a `ScoresFile`. Every boolean or number in `scores` is a
    metric: a rate if all its values are from 0 to 1, and otherwise a plain mean. Episodes that share an
    `episode.scene_id` are clustered in the intervals. A task that wants more has a subclass in `results.TASK_ANALYSES`.
    """

    unit = "episodes"  # what its episodes are called
    metrics_file: type[BaseModel] = ScoresFile
    scores_key = "scores"  # the section of metrics.json that holds the success flags
    success: Mapping[str, str] = {}  # key: heading, of the flags that early stopping may use; empty allows any
    default_metric = "success"  # the flag that early stopping uses unless another is named
    running: Mapping[str, str] = {}  # key: heading, of the rates in the progress display

    # How `compare` presents the task.
    has_steps = True
    has_actions = False  # whether `actions` can read them
    baselines: Sequence[str] = ()  # agents that are scored on every episode of any run; see `as_baseline`
    optional_metrics: Collection[str] = ()  # left out of the table if no run measured them
    means_name, means_unit = "means", "the metric's own unit"
    disclaimer = ""  # added to each table's title

    def __init__(self, title: str) -> None:
        self.title = title

    def value(self, metrics: EpisodeMetrics, metric: str) -> float | None:
        """What one episode adds to a metric, or None if it does not count toward it."""
        found = metrics["scores"].get(metric)
        return float(found) if isinstance(found, int | float) and abs(found) < 1e100 else None

    def values(self, episodes: Iterable[EpisodeMetrics], metric: str) -> list[tuple[float, str]]:
        """The value and the scene of each episode that counts toward a metric."""
        pairs = ((self.value(row, metric), scene_of(row, index)) for index, row in enumerate(episodes))
        return [(value, scene) for value, scene in pairs if value is not None]

    def columns(self, episodes: Sequence[EpisodeMetrics]) -> dict[str, str]:
        """The metrics that can be compared, as key: heading."""
        return {key: key for row in episodes for key in row["scores"] if self.value(row, key) is not None}

    def means(self, episodes: Sequence[EpisodeMetrics]) -> Collection[str]:
        """The metrics that are means in a unit of their own. All others are rates, shown in percent."""
        return [key for key in self.columns(episodes) if any(not 0 <= x <= 1 for x, _ in self.values(episodes, key))]

    def interval(self, values: Iterable[tuple[float, Any]], is_mean: bool) -> Interval:
        numbers, scenes = zip(*values, strict=True)
        return mean_interval(numbers) if is_mean else rate_interval(numbers, scenes)

    def summarise(self, episodes: Sequence[EpisodeMetrics]) -> Json:
        """The contents of `metrics_summary.json`."""
        means, scores = self.means(episodes), {}
        for key in self.columns(episodes):
            interval = self.interval(self.values(episodes, key), key in means)
            scores[key] = interval.as_json() | {"unit": "" if key in means else "%"}
        return {"schema": "clawfleet_summary_v1", "episodes": len(episodes), "scores": scores}

    def tables(self, results: Sequence[RunResult]) -> list[str]:
        """What `clawfleet metrics` prints above its notes, as Markdown blocks."""
        summaries = [self.judged(result).summary or {"episodes": 0, "scores": {}} for result in results]
        if not (keys := list(dict.fromkeys(key for summary in summaries for key in summary["scores"]))):
            return []
        rows = [["Agent", "Episodes", *map(markdown, keys)]]
        for result, summary in zip(results, summaries, strict=True):
            estimates, ranges = zip(*(_score_cells(summary["scores"].get(key)) for key in keys), strict=True)
            rows += [[run_label(result), str(summary["episodes"]), *estimates], ["", "", *ranges]]
        table = markdown_table(f"{markdown(self.title)} scores, each above its 95% interval.", rows)
        return [table, ONE_SCENE] if any(cell.endswith("^") for row in rows[2::2] for cell in row) else [table]

    def statistics(self, result: RunResult) -> Json:
        """What `--json` shows under `run.statistics`, for a task whose summary lacks intervals."""
        return {}

    def export(self, results: Sequence[RunResult]) -> ExportTable:
        """A row for each scored episode, for `--csv` and `--jsonl`."""
        rows = [
            {"run": result.name, "key": key, "simulated": result.simulated} | metrics["episode"] | metrics["scores"]
            for result in results
            for key, metrics in self.judged(result).episodes.items()
        ]
        return ExportTable(list(dict.fromkeys(name for row in rows for name in row)), rows)

    def report(self, folders: Sequence[Path], release: Path | None, dataset: Path | None) -> Any:
        """The pages that `clawfleet report` writes."""
        raise InputError(f"run {folders[0]}: the {self.title} task has no report; use `clawfleet metrics` or `compare`")

    def actions(self, folder: Path, metrics: EpisodeMetrics) -> list[RecordedAction] | None:
        """The action of each step of the rollout in `folder`, or None if they cannot be read."""
        return None

    def as_baseline(self, metrics: EpisodeMetrics, name: str) -> EpisodeMetrics:
        """The metrics that one of `baselines` gets in the same episode."""
        raise NotImplementedError

    def counts_toward(self, episode: Episode, metric: str) -> bool:
        """Whether an episode that has not run yet will count toward a success flag."""
        return True

    # Subclasses do not override the rest.

    def stop_metric(self, name: str | None) -> str:
        """The key of the success flag that a sweep file names for early stopping."""
        if name is None:
            return self.default_metric
        return metric_named(str(name), self.success, "early_stop: metric") if self.success else name

    def summary(self, episodes: Collection[EpisodeMetrics], simulated: bool) -> Json | None:
        if not episodes:
            return None
        return self.summarise([*episodes]) | ({"simulated": True} if simulated else {})

    def judged(self, result: RunResult) -> RunResult:
        """The result as it is scored: if the run was stopped early, on only the episodes that its verdict judged.

        Any others that had finished by then are the short ones, and would bias the score.
        """
        if not (verdict := recorded_verdict(result)):
            return result
        episodes = {key: result.episodes[key] for key in verdict.judged if key in result.episodes}
        return replace(result, episodes=episodes, summary=self.summary(episodes.values(), result.simulated))


def _score_cells(score: Json | None) -> tuple[str, str]:
    """A score of the default summary as text: its estimate, and its interval."""
    if not score:
        return "n/a", ""
    digits, mark = 1 if score["unit"] else 2, "^" * (score["scenes"] == 1)
    bounds = "" if score["low"] is None else f"{score['low']:.{digits}f} to {score['high']:.{digits}f}{mark}"
    return f"{score['estimate']:.{digits}f}{score['unit']}", bounds
