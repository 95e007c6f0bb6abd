"""The report on ReactHuman runs: its first page, its list of scenes, and what the viewer shows of each scene."""

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from clawfleet.analysis import react
from clawfleet.analysis.arms import load_arms
from clawfleet.analysis.base import EpisodeMetrics, Json
from clawfleet.analysis.react import ScoreRow
from clawfleet.analysis.report.content import (
    Bar,
    Bars,
    Block,
    Cell,
    Column,
    EpisodeDetail,
    Label,
    Listing,
    ListingEntry,
    Moment,
    Passage,
    ReportContent,
    Section,
    StackedBars,
    Table,
    Value,
)
from clawfleet.analysis.report.meanings import REACT_MEANINGS
from clawfleet.analysis.report.runs import ReportRun, common_sections, report_runs, report_warnings, unfinished_values
from clawfleet.analysis.statistics import Interval
from clawfleet.engine.store.manifest import RunManifest, read_manifest
from clawfleet.engine.store.rollout import ANSWER_FILE, VIDEO_FILE, rollout_path
from clawfleet.engine.world.camera import encode_thumbnail
from clawfleet.errors import InputError
from clawfleet.react.spec import FRAME_TIMES, VIEWS, View, frame_path, read_set
from clawfleet.utils.validation import read_object

_SIDE = 640  # of a frame in the viewer, in pixels
_MOVED = "The scene set is not where the run last read it, so there are no frames. Resume the run with its new place."
_SUCCEEDED = react.EXECUTION["succeeded"]
_NOTE = f"{react.OWN_CHOICES}."
_BY_GROUP = ("saa", "safety", "aia", "d_end_m", "d_min_m")  # the metrics that get a table by group


def react_report(folders: Sequence[Path]) -> ReportContent:
    runs = report_runs(load_arms(folders))
    rows = react.score_rows([run.judged for run in runs])
    saa = {row.run: _interval(row.overall, "saa") for row in rows}
    executed = [row for row in rows if "succeeded" in row.overall["measures"]]
    breakdowns = [*_accuracy_charts(rows), *(_group_table(rows, measure) for measure in _BY_GROUP)]
    sections = [
        Section("Scores", [*_score_tables(rows), _violation_table(rows), _action_chart(rows)] if rows else []),
        Section("Execution", [_table(react.EXECUTION_TITLE, executed, react.EXECUTION)] if executed else []),
        Section("Breakdowns", breakdowns if rows else []),
        *common_sections(runs, [saa.get(index) for index in range(len(runs))], "SAA", "scene"),
    ]
    return ReportContent(
        task="ReactHuman",
        runs=[run.label for run in runs],
        folders=[run.result.output for run in runs],
        warnings=report_warnings(runs),
        sections=sections,
        listing=_listing(runs),
        meanings=REACT_MEANINGS,
    )


def _score_tables(rows: Sequence[ScoreRow]) -> list[Block]:
    catching = _table(react.CATCH_TITLE, rows, react.DISTANCES, "catch")
    return [_table("The five metrics", rows, react.SCORES), *[catching] * bool(catching.rows)]


def _table(title: str, rows: Sequence[ScoreRow], columns: dict[str, str], label: str | None = None) -> Table:
    """A row for each run, over all scenes or those with the given `label`."""
    lines = []
    for row in rows:
        if scores := row.group("label", label) if label else row.overall:
            count = Cell(f"{react.scene_count(scores, columns):,}")
            lines.append((_label(row), [count, *(_cell(scores, measure) for measure in columns)]))
    names = ["Run", "Scenes", *map(react.column_heading, columns)]
    return Table(title, names, lines, f"Each above its 95% interval. {_NOTE}")


def _violation_table(rows: Sequence[ScoreRow]) -> Table:
    def cell(row: ScoreRow, rule: str) -> Cell:
        count = row.overall["violations"][rule]
        return Cell(f"{count:,}", alert=bool(count), filters=_filters(row, Violation=rule) if count else None)

    lines = [(_label(row), [cell(row, rule) for rule in react.VIOLATIONS]) for row in rows]
    return Table("Violations", ["Run", *react.VIOLATIONS], lines, f"{react.VIOLATION_LEGEND}. {_NOTE}")


def _action_chart(rows: Sequence[ScoreRow]) -> StackedBars:
    counts = [(_label(row), [*row.overall["actions"].values(), row.overall["violations"]["R1"]]) for row in rows]
    return StackedBars("Actions chosen", [*react.ACTION_NAMES.values(), "no plan"], counts, _NOTE)


def _accuracy_charts(rows: Sequence[ScoreRow]) -> list[Block]:
    def panel(row: ScoreRow, grouping: str) -> tuple[Label, list[Bar]]:
        rates = {group: _interval(row.group(grouping, group), "saa") for group in react.groups_of(rows, grouping)}
        return _label(row), [Bar.of(g, rate, _filters(row, **{grouping.title(): g})) for g, rate in rates.items()]

    return [Bars(f"SAA by {by}", [panel(row, by) for row in rows], _NOTE) for by in ("speed", "disguise")]


def _group_table(rows: Sequence[ScoreRow], measure: str) -> Table:
    lines: list[tuple[str, list[Cell]]] = []
    for by in react.GROUPINGS:
        lines.append((by.title(), []))
        for group in react.groups_of(rows, by):
            cells = [_cell(row.group(by, group), measure, _filters(row, **{by.title(): group})) for row in rows]
            lines.append((group, cells))
    title = f"{react.column_heading(measure)} by family, speed, disguise and label"
    return Table(title, ["Scenes", *map(_label, rows)], lines, _NOTE, folded=measure != "saa")


def _label(row: ScoreRow) -> Label:
    return Label(row.name, row.run, row.marks)


def _filters(row: ScoreRow, **values: str) -> dict[str, str] | None:
    return None if row.run is None else {"Run": row.name, **values}


def _interval(scores: Json | None, measure: str) -> Interval | None:
    found = scores and scores["measures"].get(measure)
    return Interval(found["estimate"], found["low"], found["high"], found["scenes"], found["scenes"]) if found else None


def _cell(scores: Json | None, measure: str, filters: dict[str, str] | None = None) -> Cell:
    estimate, span = react.format_measure(scores, measure)
    return Cell(estimate, span.replace("-", "\u2013"), filters=filters if scores else None)


# The list of scenes


def _listing(runs: Sequence[ReportRun]) -> Listing:
    sets: dict[str, Path] = {}
    entries = [entry for index, run in enumerate(runs) for entry in _entries(index, run, sets)]
    acted = [name for name in react.EXECUTION.values() if any(name in entry.values for entry in entries)]
    columns = [
        Column("Family", "choice", listed=False),
        Column("Object", "text"),
        Column("Speed", "choice", order=react.ORDER[:4]),
        Column("Disguise", "choice", listed=False),
        Column("Label", "choice"),
        Column("Action", "choice"),
        Column("Status", "choice", listed=any(entry.values["Status"] != "scored" for entry in entries)),
        Column("SAA", "flag"),
        Column("Violation", "choice"),
        Column("AIA", "number", 1),
        Column("d_end (m)", "number", 2),
        # A flag shows "yes" in green, which would be wrong for a hit or a touch, so those are choices.
        *(Column(name, "flag") if name == _SUCCEEDED else Column(name, "choice", listed=False) for name in acted),
        Column("Unfinished because", "text", listed=False),
    ]
    return Listing(columns, entries, noun="Scene", note=_NOTE, csv_columns=[*react.REACT.export([]).columns, "status"])


def _entries(index: int, run: ReportRun, sets: dict[str, Path]) -> Iterator[ListingEntry]:
    result = run.result
    manifest = read_manifest(result.output)
    scenes = _find_scene_set(result.output, manifest, sets)
    views = [view for view in VIEWS if view in (manifest.settings.views or VIEWS)]
    for episode in manifest.episodes:
        key, folder = episode.key, rollout_path(result.output, episode)
        if metrics := result.episodes.get(key):
            scene = scenes and scenes / key
            detail, sources = partial(_scene_detail, folder, scene, views), [folder, scene or folder]
            row = react.scene_row(result, metrics) | {"status": "scored"}
            yield ListingEntry(
                run=index, key=key, values=_values(metrics), exported=row, detail=detail, sources=sources
            )
        else:
            values = {"Family": episode.object_category, **unfinished_values(result.unfinished.get(key))}
            row = {"run": result.name, "scene_id": key, "family": episode.object_category, "status": "unfinished"}
            yield ListingEntry(run=index, key=key, values=values, exported=row)


def _find_scene_set(output: Path, manifest: RunManifest, known: dict[str, Path]) -> Path | None:
    """The folder that now holds the scene set that was scored. `known` caches folders by the set's digest."""
    digest = manifest.settings.split
    for place in manifest.scene_set:
        with suppress(InputError):
            if digest not in known and digest in read_set(output / place).digests():
                known[digest] = output / place
    return known.get(digest)


def _values(metrics: EpisodeMetrics) -> dict[str, Value]:
    scene, scores, execution = metrics["episode"], metrics["scores"], metrics["execution"]
    return {
        **{grouping.title(): group_of(scene) for grouping, group_of in react.GROUPINGS.items()},
        "Object": scene["object"],
        "Action": react.ACTION_NAMES.get(scores["action"], "no plan"),
        "Status": "scored",
        "SAA": scores["saa"],
        "Violation": scores["violation"] or "none",
        "AIA": scores["aia"],
        "d_end (m)": scores["d_end_m"],
        **{name: "yes" if execution[key] else "no" for key, name in react.EXECUTION.items() if execution},
        **({_SUCCEEDED: execution["succeeded"]} if execution else {}),
    }


# The viewer


def _scene_detail(folder: Path, scene: Path | None, views: Sequence[View]) -> EpisodeDetail:
    """A scene's frames, with the model's plan, the ground truth, and the result of executing the plan."""
    try:
        paths = [[frame_path(scene, view, index) for view in views if scene] for index in range(len(FRAME_TIMES))]
        images = [[*map(_jpeg, frame)] for frame in paths]
        passages = _passages(folder)
    except (InputError, OSError, KeyError, TypeError, AttributeError) as error:
        return EpisodeDetail(moments=[], note=f"Its files cannot be read: {error}")
    moments = [
        Moment(title=f"{seconds:.2f} s: {', '.join(views)}", images=own)
        for seconds, own in zip(FRAME_TIMES, images, strict=True)
    ]
    note = _NOTE if scene else f"{_MOVED} {_NOTE}"
    return EpisodeDetail(moments=moments, passages=passages, note=note, unit="Frame")


def _jpeg(path: Path) -> bytes:
    with Image.open(io.BytesIO(path.read_bytes())) as image:
        return encode_thumbnail(np.asarray(image.convert("RGB")), _SIDE)


def _passages(folder: Path) -> list[Passage]:
    answer = read_object(folder / ANSWER_FILE, "rollout")
    execution = read_object(folder / "metrics.json", "rollout")["execution"]
    truth, plan = answer["ground_truth"], answer["plan"]
    shown = ("correct_action", "reason", "time_to_impact", "impact_point_body")
    passages = []
    if plan:
        keyframes = [("keyframe", "; ".join(map(" ".join, _fields(row.items())))) for row in plan.pop("keyframes")]
        passages.append(Passage("Plan", [*_fields(plan.items()), *keyframes]))
    else:
        passages.append(Passage("No plan", [("why", answer["flaw"]), ("reply", answer["response"])], alert=True))
    passages.append(Passage("Truth", _fields([*answer["object"].items(), *((key, truth[key]) for key in shown)])))
    if execution:
        video = [("video", str(folder / VIDEO_FILE))] if (folder / VIDEO_FILE).is_file() else []
        passages.append(Passage("Acted out", [*_fields(execution.items()), *video], alert=execution["hit"]))
    return passages


def _fields(items: Iterable[tuple[str, Any]]) -> list[tuple[str, str]]:
    return [(name.replace("_", " "), _text(value)) for name, value in items if value is not None]


def _text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_text, value)) or "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{round(value, 3):g}" if isinstance(value, float) else str(value)
