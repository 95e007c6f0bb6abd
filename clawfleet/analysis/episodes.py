"""A row for each scored HumanCLAW episode, with its difficulty and cause of failure, and the breakdowns of those rows.

The CSV and JSON Lines writers at the end serve every task's rows.
"""

import csv
import json
import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from clawfleet.analysis.base import ExportTable, Json, RunResult, run_label
from clawfleet.analysis.causes import (
    CAUSES,
    PUBLISHED_TIERS,
    RECONSTRUCTION,
    TIERS,
    Difficulty,
    Evidence,
    difficulty,
    failed_stage,
    read_trail,
    root_cause,
)
from clawfleet.analysis.humanclaw import COLLISION, COLUMNS, HUMANCLAW, SUCCESS, validate_metrics
from clawfleet.analysis.maps.build import load_maps
from clawfleet.analysis.maps.scene_map import SceneMap, SceneSource, read_scene_source
from clawfleet.analysis.statistics import Interval, rate_interval
from clawfleet.engine.metrics.score import Trail
from clawfleet.engine.store.journal import journal_path
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.store.trajectories import MANIFEST
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.tasks.split import GENERATED_SPLITS
from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_file
from clawfleet.utils.markup import markdown, markdown_table, printable

_NO_MANIFEST = f"{MANIFEST} is missing or damaged"
UNRATED = "unrated"  # the group of the episodes that have no difficulty
_ORDERS = {"category": CATEGORIES, "difficulty": TIERS, "scene": ()}  # the groups that a breakdown lists first
_KINDS = (*_ORDERS, "cause")
# In locales with a decimal comma, spreadsheets split a line at semicolons, and ignore quotes that open inside a cell.
_CELL_START = re.compile(r"[^;]+")
CELL_CHARS = 16_000  # Excel's cells hold 32,767 UTF-16 units, and the rest of a longer text would start a new cell
_CUT_MARK = " [cut]"


@dataclass(frozen=True, kw_only=True)
class EpisodeLocation:
    """Which episode a score belongs to, and where its files are, in a run of ours or in the release's output."""

    key: str
    folder: str  # below the run's
    journal: Path | None = None
    scene: str
    episode_id: str
    category: str
    rollout: int
    generated: bool  # in a generated house, not in Habitat
    init_offset: tuple[float, float, float]
    geodesic_m: float | None = None  # as the split gives it
    source: SceneSource | None
    no_source: str = _NO_MANIFEST  # the reason, if `source` is None

    @property
    def start(self) -> tuple[float, float, float]:
        """The starting point on the floor, in the world's frame."""
        a, b, c = self.init_offset
        return -a, c, b


def _locate(result: RunResult) -> list[EpisodeLocation]:
    if result.from_release:
        return [_locate_in_release(result, key) for key in result.episodes]
    manifest = read_manifest(result.output)
    generated = manifest.settings.generated
    outdated = generated and manifest.settings.split not in GENERATED_SPLITS
    episodes = [episode for episode in manifest.episodes if episode.key in result.episodes]
    sources: dict[str, SceneSource | None] = {}
    for episode in [] if outdated else episodes:
        scene, folder = episode.scene_id, rollout_path(result.output, episode)
        sources[scene] = sources.get(scene) or (SceneSource.of_house(scene) if generated else read_scene_source(folder))
    return [
        EpisodeLocation(
            key=episode.key,
            folder=rollout_path(Path(), episode).as_posix(),
            journal=journal_path(result.output, episode),
            scene=episode.scene_id,
            episode_id=episode.episode_id,
            category=episode.object_category,
            rollout=episode.rollout,
            generated=generated,
            init_offset=episode.init_offset,
            geodesic_m=episode.geodesic_distance,
            source=sources.get(episode.scene_id),
            no_source="the houses have changed since the run" if outdated else _NO_MANIFEST,
        )
        for episode in episodes
    ]


def _locate_in_release(result: RunResult, key: str) -> EpisodeLocation:
    named, source = result.episodes[key].get("episode") or {}, read_scene_source(result.output / key)
    rollout = named.get("rollout_index")
    return EpisodeLocation(
        key=key,
        folder=key,
        scene=source.scene if source else str(named.get("scene_id", "unknown")),
        episode_id=str(named.get("episode_id", "unknown")),
        category=str(named.get("object_category", "unknown")),
        rollout=rollout if isinstance(rollout, int) else 0,
        generated=bool(source and source.generated),
        init_offset=source.init_offset if source else (0.0, 0.0, 0.0),
        source=source,
    )


@dataclass(frozen=True, kw_only=True)
class EpisodeRow:
    """The field names are the exported columns. None means unknown or not applicable."""

    run: str
    key: str  # in `RunResult.episodes`
    folder: str  # of the rollout, below the run's
    scene: str
    episode_id: str
    category: str
    rollout: int
    simulated: bool
    difficulty: str | None
    route_m: float | None
    choice_points: int | None
    obstacles: float | None
    failed_stage: str | None  # None for a success
    cause: str | None  # a key of `CAUSES`
    find_sr: bool
    geo_find_sr: bool
    nav_sr_20cm: bool
    geo_nav_sr_20cm: bool
    nav_sr_1m: bool
    interact_sr: bool | None
    geo_interact_sr: bool | None
    active_stop: bool | None
    final_distance_m: float | None
    max_target_pixels: int | None
    collision_step_fraction: float | None
    disturbed_objects: int | None
    motion_jerk_m_s3: float | None
    steps: int | None
    input_tokens: int
    output_tokens: int


class RunAnalysis(NamedTuple):
    result: RunResult
    rows: list[EpisodeRow]
    notes: list[str]  # plain text
    maps: dict[str, SceneMap]  # by scene


def analyse(
    results: Sequence[RunResult], release: Path | None = None, dataset: Path | None = None
) -> list[RunAnalysis]:
    """Makes each run's rows. `release` and `dataset` say where Habitat's scenes are, in case one must be mapped."""
    located = [_locate(HUMANCLAW.judged(result)) for result in results]
    scenes = [{location.scene: location.source for location in locations if location.source} for locations in located]
    maps = load_maps([(r.output, sources) for r, sources in zip(results, scenes, strict=True)], release, dataset)
    measure = cache(difficulty)  # the runs of a sweep share their episodes
    return [_run_analysis(*run, measure) for run in zip(results, located, maps, strict=True)]


def _run_analysis(
    result: RunResult,
    locations: list[EpisodeLocation],
    maps: Mapping[str, SceneMap | str],
    measure: Callable[..., Difficulty | None],
) -> RunAnalysis:
    unrated = Counter[str]()
    rows = _rated_rows(result, locations, maps, measure, unrated)
    notes = _notes_on_gaps(result, rows, unrated)
    mapped = {scene: found for scene, found in maps.items() if isinstance(found, SceneMap)}
    if count := sum(bool((scene_map.rooms < 0).all()) for scene_map in mapped.values()):
        notes.append(f"No rooms are annotated in {count} of {len(mapped)} scenes, so each counts as one room.")
    if any(location.source and not location.source.generated for location in locations):
        notes += _compare_tiers(rows)
    return RunAnalysis(result, rows, notes, mapped)


def rate_scene_by_scene(
    result: RunResult, release: Path | None, dataset: Path | None
) -> tuple[list[EpisodeRow], list[str]]:
    """The rows that `analyse` makes, and its notes on missing values. Only one scene's map is in memory at a time."""
    locations, by_scene = _locate(HUMANCLAW.judged(result)), defaultdict(list)
    for location in locations:
        by_scene[location.scene].append(location)
    found: dict[str, EpisodeRow] = {}
    unrated = Counter[str]()
    for scene, members in by_scene.items():
        source = next((location.source for location in members if location.source), None)
        (maps,) = load_maps([(result.output, {scene: source} if source else {})], release, dataset)
        found |= {row.key: row for row in _rated_rows(result, members, maps, difficulty, unrated)}
    rows = [found[location.key] for location in locations]
    return rows, _notes_on_gaps(result, rows, unrated)


def _rated_rows(
    result: RunResult,
    locations: list[EpisodeLocation],
    maps: Mapping[str, SceneMap | str],
    measure: Callable[..., Difficulty | None],
    unrated: Counter[str],
) -> list[EpisodeRow]:
    """Adds the reason to `unrated` for each episode that gets no difficulty."""
    rows = []
    for location in locations:
        found = maps[location.scene] if location.source else location.no_source
        if isinstance(found, SceneMap) and (rated := measure(found, location.category, location.start)):
            rows.append(_episode_row(result, location, found, rated))
        else:
            unrated[found if isinstance(found, str) else "no route leads from the start to a target"] += 1
            rows.append(_episode_row(result, location, None, None))
    return rows


def _notes_on_gaps(result: RunResult, rows: list[EpisodeRow], unrated: Counter[str]) -> list[str]:
    notes = [f"No difficulty for {count} of {len(rows)} episodes: {why}." for why, count in unrated.items()]
    if count := sum(str(row.cause).endswith("undetermined") for row in rows):
        why = "the release records no pixels or contacts by step" if result.from_release else "files are missing"
        notes.append(f"Undetermined causes: {count}, since {why}{', or there is no route' if unrated else ''}.")
    return notes


def _episode_row(
    result: RunResult, location: EpisodeLocation, scene_map: SceneMap | None, rated: Difficulty | None
) -> EpisodeRow:
    folder = result.output / location.folder
    metrics = validate_metrics(result.episodes[location.key], folder / "metrics.json")
    success, cost = metrics["success"], metrics["cost"]
    trail: Callable[[], Trail | None] = cache(partial(read_trail, folder, location.journal, location.generated))
    start_m = rated.route_m if location.geodesic_m is None and rated else location.geodesic_m
    evidence = Evidence(category=location.category, success=success, trail=trail, scene_map=scene_map, start_m=start_m)
    measures: dict[str, Any] = rated._asdict() if rated else dict.fromkeys(Difficulty._fields)
    values = {rate: HUMANCLAW.value(metrics, rate) for rate in SUCCESS}
    passed: dict[str, Any] = {rate: None if value is None else bool(value) for rate, value in values.items()}
    return EpisodeRow(
        run=result.name,
        key=location.key,
        folder=location.folder,
        scene=location.scene,
        episode_id=location.episode_id,
        category=location.category,
        rollout=location.rollout,
        simulated=result.simulated,
        difficulty=rated.tier if rated else None,
        **measures,
        failed_stage=failed_stage(success),
        cause=root_cause(evidence),
        **passed,
        active_stop=success["active_stop"],
        final_distance_m=_finite(success["final_body_target_aabb_distance_m"]),
        max_target_pixels=success["max_target_pixel_count"],
        collision_step_fraction=HUMANCLAW.value(metrics, COLLISION),
        disturbed_objects=metrics["body_scene"]["affected_dynamic_object_count"],
        motion_jerk_m_s3=_finite(metrics["action_quality"]["motion_jerk_m_s3"]),
        steps=cost["decision_steps"],
        input_tokens=cost["input_tokens"],
        output_tokens=cost["visible_output_tokens"],
    )


def _finite(number: Any) -> float | None:
    return number if number is not None and math.isfinite(number) else None


def _compare_tiers(rows: list[EpisodeRow]) -> list[str]:
    """A note that sets our counts of easy, medium and hard episodes beside the authors'."""
    tiers = Counter({(row.scene, row.episode_id): row.difficulty for row in rows if row.difficulty}.values())
    ours, theirs = (" / ".join(str(counts[tier]) for tier in TIERS) for counts in (tiers, PUBLISHED_TIERS))
    total = sum(PUBLISHED_TIERS.values())
    note = f"Easy / medium / hard: {ours} of these {tiers.total():,}; the authors count {theirs} of HSSD's {total:,}."
    return [note] if tiers else []


# Breakdowns


class GroupRates(NamedTuple):
    episodes: int
    rates: dict[str, Interval]  # those that some episode counts toward


def breakdown(rows: Sequence[EpisodeRow], by: str) -> dict[str, GroupRates]:
    """The rates of the rows, grouped by category, difficulty or scene."""
    members = defaultdict(list)
    for row in rows:
        members[getattr(row, by) or UNRATED].append(row)
    names = dict.fromkeys([*_ORDERS[by], *sorted(members)])
    return {name: _group_rates(members[name]) for name in names if name in members}


def cause_counts(rows: Sequence[EpisodeRow]) -> dict[str, int]:
    counts = Counter(row.cause for row in rows)
    return {cause: counts[cause] for cause in CAUSES if counts[cause]}


def _group_rates(rows: list[EpisodeRow]) -> GroupRates:
    rates = {}
    for rate in COLUMNS:
        field = "collision_step_fraction" if rate == COLLISION else rate
        if counted := [row for row in rows if getattr(row, field) is not None]:
            rates[rate] = rate_interval([getattr(row, field) for row in counted], [row.scene for row in counted])
    return GroupRates(len(rows), rates)


def parse_kinds(given: Sequence[str]) -> list[str]:
    """The breakdowns that the values of `--by` ask for."""
    kinds = [word for words in given for word in words.lower().replace(",", " ").split() or [words]]
    for kind in kinds:
        if kind not in (*_KINDS, "all"):
            raise InputError(f"--by: expected {', '.join(_KINDS)} or all, found {kind!r}")
    return list(_KINDS if "all" in kinds else dict.fromkeys(kinds))


def format_breakdowns(analyses: Sequence[RunAnalysis], kinds: Sequence[str]) -> str:
    named = [(run_label(one.result), one) for one in analyses if one.rows]
    if not named:
        return "No episode is scored, so there is nothing to break down."
    blocks = [_cause_table(named) if kind == "cause" else _rate_table(named, kind) for kind in kinds]
    if {"difficulty", "cause"} & set(kinds):
        blocks.append("\n- ".join([RECONSTRUCTION, *analysis_notes(analyses)]))
    return "\n\n".join(blocks)


def analysis_notes(analyses: Sequence[RunAnalysis]) -> list[str]:
    """The notes of all runs. One that holds for every run is given once."""
    counts = Counter(note for one in analyses for note in one.notes)
    shared = [note for note, count in counts.items() if count == len(analyses)]
    own = [f"{markdown(one.result.name)}: {note}" for one in analyses for note in one.notes if note not in shared]
    return [*map(printable, shared + own)]


def breakdowns_as_json(analysis: RunAnalysis, kinds: Sequence[str]) -> Json:
    def groups(kind: str) -> Json:
        return {
            name: {"episodes": episodes, "rates": {rate: interval._asdict() for rate, interval in rates.items()}}
            for name, (episodes, rates) in breakdown(analysis.rows, kind).items()
        }

    found: Json = {kind: cause_counts(analysis.rows) if kind == "cause" else groups(kind) for kind in kinds}
    return found | {"notes": [RECONSTRUCTION, *analysis.notes]}


def _rate_table(named: list[tuple[str, RunAnalysis]], by: str) -> str:
    rows = [["Agent", by.title(), "Episodes", *COLUMNS.values()]]
    for agent, analysis in named:
        for name, (episodes, rates) in breakdown(analysis.rows, by).items():
            cells = [f"{rates[rate].estimate:.1f}" if rate in rates else "n/a" for rate in COLUMNS]
            rows.append([agent, markdown(name), str(episodes), *cells])
    return markdown_table(f"By {by} (%)", rows)


def _cause_table(named: list[tuple[str, RunAnalysis]]) -> str:
    counts = [Counter(row.cause for row in analysis.rows) for _, analysis in named]
    names: dict[str | None, str] = {key: f"{cause.stage.title()}: {cause.name}" for key, cause in CAUSES.items()}
    rows = [
        [name, *(f"{own[key]} ({100 * own[key] / own.total():.1f}%)" for own in counts)]
        for key, name in (names | {None: "No failure"}).items()
        if key is None or any(own[key] for own in counts)
    ]
    return markdown_table("Root causes (episodes)", [["Cause", *(agent for agent, _ in named)], *rows])


# Exports


def spreadsheet_text(text: str) -> str:
    """Puts text on one line, with an apostrophe before anything that a spreadsheet could take for a formula."""
    return _CELL_START.sub(lambda part: "'" * _is_formula(part[0]) + part[0], printable(text))


def episode_table(rows: Iterable[EpisodeRow]) -> ExportTable:
    return ExportTable([field.name for field in fields(EpisodeRow)], [*map(vars, rows)])


def write_csv(path: Path, table: ExportTable) -> None:
    with atomic_file(path) as draft:
        write_csv_rows(draft, *table)


def write_csv_rows(path: Path, columns: Sequence[str], rows: Iterable[Json]) -> Counter[str]:
    """Writes the rows as they come, in a form that is safe to open in a spreadsheet. Counts the cut texts by column."""
    cut = Counter[str]()

    def cell(column: str, value: Any) -> Any:
        if not isinstance(value, str):
            return int(value) if isinstance(value, bool) else value
        if len(text := spreadsheet_text(value)) <= CELL_CHARS:
            return text
        cut[column] += 1
        return text[: CELL_CHARS - len(_CUT_MARK)] + _CUT_MARK

    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel reads UTF-8 only after a byte order mark
        writer = csv.writer(file)
        writer.writerow(cell(name, name) for name in columns)
        writer.writerows([cell(name, row.get(name)) for name in columns] for row in rows)
    return cut


def write_jsonl(path: Path, table: ExportTable) -> None:
    with atomic_file(path) as draft, draft.open("w", encoding="ascii") as file:
        file.writelines(json.dumps({name: row.get(name) for name in table.columns}) + "\n" for row in table.rows)


def _is_formula(text: str) -> bool:
    return unicodedata.normalize("NFKC", text).lstrip(' "').startswith(tuple("=+-@"))
