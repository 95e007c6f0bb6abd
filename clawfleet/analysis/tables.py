"""The paper's tables in Markdown, a row for each run, with their intervals and notes."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

from clawfleet.analysis.arms import Arm
from clawfleet.analysis.bill_report import total_sentence
from clawfleet.analysis.differences import differing_settings, settings_table
from clawfleet.analysis.intervals import Interval
from clawfleet.analysis.markup import markdown, markdown_table
from clawfleet.analysis.notes import label, notes
from clawfleet.analysis.plays import read_run
from clawfleet.analysis.rates import ONE_SCENE, SUCCESS, extremes, intervals
from clawfleet.analysis.react.tables import tables as react_tables
from clawfleet.analysis.run_result import RunResult
from clawfleet.analysis.stopped import as_judged, recorded_verdict

_SUCCESS, _GROUP = "high_level_success_percent.", "body_scene.collision_by_body_group_percent."
# title: {column: (place in the summary, decimals)}
TABLES = {
    "Success (%)": {
        "Episodes": ("counts.episodes", 0),
        **{column: (_SUCCESS + rate, 1) for rate, column in SUCCESS.items()},
    },
    "Body and scene": {
        "Coll. %": ("body_scene.collision_step_percent", 1),
        "Hand/arm %": (_GROUP + "hand_arm", 1),
        "Torso %": (_GROUP + "torso", 1),
        "Leg %": (_GROUP + "leg", 1),
        "Head %": (_GROUP + "head", 1),
        "#Dtb": ("body_scene.disturbed_objects_per_episode", 2),
        "dDtb (m)": ("body_scene.disturbed_object_path_length_mean_m", 2),
    },
    "Motion and cost": {
        "Jerk (m/s^3)": ("action_quality.motion_jerk_m_s3", 1),
        "Steps": ("cost.average_steps", 1),
        "Input tokens/step": ("cost.input_tokens_per_step", 0),
        "Output tokens/step": ("cost.visible_output_tokens_per_step", 0),
    },
}
# title: {rate: column}
_INTERVAL_TABLES = {
    "Success (%), 95% interval": SUCCESS,
    "Collisions (%), 95% interval": {
        place.rpartition(".")[2]: column for column, (place, _) in TABLES["Body and scene"].items() if "%" in column
    },
}


def render(results: Sequence[RunResult]) -> str:
    blocks = [block for task, tables in _BY_TASK.items() for block in tables([r for r in results if r.task == task])]
    bills = [total_sentence(results)] if sum(bool(result.bill) for result in results) > 1 else []
    return "\n\n".join([*blocks, *_differences(results), *notes(results, [*map(recorded_verdict, results)]), *bills])


def _differences(results: Sequence[RunResult]) -> list[str]:
    if len(results) < 2 or len({result.task for result in results}) > 1:
        return []
    names = [result.name for result in results]
    names = names if len(set(names)) == len(names) else [str(result.output) for result in results]
    settings = differing_settings([Arm(name, [read_run(result)]) for name, result in zip(names, results, strict=True)])
    title, rows = settings_table(settings, names)
    return [markdown_table(title, [[*map(markdown, row)] for row in rows])] if settings else []


def _tables(results: Sequence[RunResult]) -> list[str]:
    verdicts = [recorded_verdict(result) for result in results]
    judged = [*map(as_judged, results, verdicts)]
    labels = [*map(label, results, verdicts)]
    blocks = []

    def add(title: str, columns: Iterable[str], rows: Iterable[list[str] | None]) -> None:
        if named := [[name, *row] for name, row in zip(labels, rows, strict=True) if row]:
            blocks.append(markdown_table(title, [["Agent", *columns], *named]))

    if any(result.summary for result in judged):
        for title, places in TABLES.items():
            add(title, places, ([figure(result.summary, *place) for place in places.values()] for result in judged))
        found = [intervals(result) for result in judged]
        for title, rates in _INTERVAL_TABLES.items():
            add(title, rates.values(), ([_interval(own.get(rate)) for rate in rates] for own in found))
        if any(interval.scenes == 1 for own in found for interval in own.values()):
            blocks.append(ONE_SCENE)
        cases = (None if verdict else _cases(result) for result, verdict in zip(results, verdicts, strict=True))
        add(
            "Success (%), worst and best case: the unfinished episodes all fail, or all succeed",
            SUCCESS.values(),
            cases,
        )
    return blocks


_BY_TASK = {"humanclaw": _tables, "react": react_tables}


def as_json(result: RunResult) -> dict[str, Any]:
    """The summary's keys, if any episode is scored, and all else under `run`."""
    verdict = recorded_verdict(result)
    judged = as_judged(result, verdict)
    rest = {key: value for key, value in vars(result).items() if key not in ("summary", "episodes")}
    statistics: dict[str, Any] = {}
    if result.task == "humanclaw":  # another task's summary has its intervals
        statistics["intervals"] = {rate: interval._asdict() for rate, interval in intervals(judged).items()}
        statistics["extremes"] = {rate: {"worst": low, "best": high} for rate, (low, high) in extremes(result).items()}
    statistics["early_stop"] = verdict and vars(verdict)
    run = {"complete": result.complete, **rest, "output": str(result.output), "statistics": statistics}
    return {**(judged.summary or {}), "run": run}


def figure(summary: Any, place: str, decimals: int) -> str:
    if not summary:
        return "0" if place == "counts.episodes" else "n/a"
    value = reduce(dict.__getitem__, place.split("."), summary)
    return "n/a" if value is None else f"{value:.{decimals}f}"


def _interval(interval: Interval | None) -> str:
    return f"{interval.low:.1f}-{interval.high:.1f}{'^' * (interval.scenes == 1)}" if interval else "n/a"


def _cases(result: RunResult) -> list[str] | None:
    found = extremes(result)
    return ["{:.1f}-{:.1f}".format(*found[rate]) if rate in found else "n/a" for rate in SUCCESS] if found else None
