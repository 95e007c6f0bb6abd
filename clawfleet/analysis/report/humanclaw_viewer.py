"""Where the viewer's material on one episode lies.

An episode step by step, from its journal.

An episode from its rollout folder alone, which is all that the release writes.

A model's replies as passages of text.

What a map shows besides the path. Seen from above, the world's x runs right and its z down the page.
"""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from clawfleet.analysis.causes import read_trail
from clawfleet.analysis.humanclaw import PLANNER_LABELS, read_actions
from clawfleet.analysis.maps.build import MAPS_FOLDER
from clawfleet.analysis.maps.scene_map import SceneMap, read_map, read_scene_source
from clawfleet.analysis.report.content import XY, EpisodeDetail, MapShape, Moment, Passage
from clawfleet.engine.metrics.score import BODY_GROUPS, colliding_groups, ends_seated, select_floor
from clawfleet.engine.records import Call, EpisodeLog, Move, Step
from clawfleet.engine.store import journal
from clawfleet.engine.tasks.houses import SCENE_IDS, house, house_plan
from clawfleet.engine.tasks.houses.building import TREAD
from clawfleet.engine.tasks.houses.geometry import Rect, outline, to_world, top, union
from clawfleet.engine.tasks.houses.occupancy import CELL
from clawfleet.engine.world.frames import swap_frame
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError
from clawfleet.utils.validation import read_object

BODY_PARTS = dict(zip(BODY_GROUPS, ("Hand or arm", "Torso", "Leg", "Head"), strict=True))


class EpisodeFiles(NamedTuple):
    run: Path
    folder: Path  # the rollout's, which an unfinished episode lacks
    journal: Path | None = None
    scene: str = ""
    category: str = ""
    generated: bool = False  # in a house as this version builds it

    @property
    def map_file(self) -> Path:
        return self.run / MAPS_FOLDER / f"{self.scene}.npz"

    @property
    def files(self) -> list[Path]:
        return [self.folder, self.map_file, *filter(None, [self.journal])]


_NAMES = PLANNER_LABELS | {
    "action_name": "Proposes",
    "verdict": "Verdict",
    "reason": "Reason",
    "final_action_name": "Final action",
}


def reply_passage(stage: str, response: Any, error: Any = None) -> Passage:
    """`response` is the parsed object, or the raw text of an unusable one."""
    fields = [("Fallback", text_of(error))] if error else []
    if isinstance(response, dict) and response:
        fields += [(name, text_of(response[key])) for key, name in _NAMES.items() if key in response]
        if rest := [f"{key}: {text_of(value)}" for key, value in response.items() if key not in _NAMES and value != {}]:
            fields.append(("Other fields", "\n".join(rest)))
    else:
        fields.append(("Reply", text_of(response)))
    return Passage(stage.capitalize(), fields, alert=bool(error))


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


_WALL_M = 2.0  # a solid part of the building that is taller than this is a wall
_PELVIS_M = 0.9  # above the floor
_LEVEL_M = 0.75  # floors this far above or below those that the body was on are drawn too
_ATOP_M = 0.3  # this far over an object's underside, one is on it and no longer on a rug or a step


def from_above(points: ArrayLike) -> list[XY]:
    """To the centimetre."""
    return [(x, z) for x, z in np.asarray(points, float).reshape(-1, 3)[:, ::2].round(2).tolist()]


def map_shapes(origin: EpisodeFiles, pelvis: ArrayLike, targets: np.ndarray | None) -> list[MapShape]:
    """As things stood at the start. `pelvis` is the way that the body went, and `targets` their boxes, if known."""
    shapes: list[MapShape] = []
    if origin.generated and origin.scene in SCENE_IDS:
        shapes = _house(origin.scene)
    elif origin.map_file.exists() and (digest := _digest(origin)) and (ground := _ground(origin.map_file, digest)):
        floors = np.asarray(pelvis, float).reshape(-1, 3)[:, 1] - _PELVIS_M
        shapes = _surveyed(ground, round(floors.min() * 2) / 2 - _LEVEL_M, round(floors.max() * 2) / 2 + _LEVEL_M)
        if targets is None and origin.category in ground.ways:
            targets = ground.ways[origin.category].targets
    return [*shapes, *(MapShape("target", _box(box), origin.category) for box in (() if targets is None else targets))]


@lru_cache(maxsize=len(SCENE_IDS))
def _house(scene_id: str) -> list[MapShape]:
    plan, scene = house_plan(scene_id), house(scene_id)
    shapes = [MapShape("floor", _corners(room.rect), room.kind) for room in plan.rooms]
    if stairs := plan.stairs:
        edges = (stairs.rect.x0 + step * TREAD for step in range(stairs.risers - 1))
        shapes += [MapShape("fixed", _corners(stairs.rect._replace(x0=x, x1=x + TREAD)), "stairs") for x in edges]
    for thing in sorted(scene.objects, key=lambda thing: thing.position[1] + max(map(top, thing.parts))):
        turned = (to_world(thing, *corner) for corner in _corners(union(map(outline, thing.parts))))
        corners = [(round(x, 2), round(z, 2)) for x, z in turned]
        shapes.append(MapShape("fixed" if thing.mass is None else "loose", corners, thing.name))
    walls = (part for part in scene.stage if part.solid and part.visible and part.size[1] > _WALL_M)
    return [*shapes, *(MapShape("wall", _corners(outline(part))) for part in walls)]


def _digest(origin: EpisodeFiles) -> str | None:
    """Of the scene's file. An unfinished episode has no folder to name it, but another in its scene may."""
    siblings = (path / "rollout_00" for path in origin.run.iterdir() if path.name.startswith(f"{origin.scene}_ep"))
    source = read_scene_source(origin.folder) or next(filter(None, map(read_scene_source, siblings)), None)
    return source.digest if source else None


_ground = lru_cache(maxsize=64)(read_map)


@lru_cache(maxsize=256)
def _surveyed(ground: SceneMap, low: float, high: float) -> list[MapShape]:
    """What stands on the floors between two heights, and where one can walk there."""
    points, boxes = ground.points[(low <= ground.points[:, 1]) & (ground.points[:, 1] <= high)], ground.obstacles
    shown = (boxes[:, 1, 1] > low + _LEVEL_M) & (boxes[:, 0, 1] < high)
    loose = np.isin(np.arange(len(boxes)), ground.loose)
    for bottom, peak in np.add(boxes[shown & ~loose], (0, _ATOP_M, 0)):  # a navmesh covers beds and tables too
        points = points[~((bottom < points) & (points < peak)).all(axis=1)]
    return [
        *(MapShape("fixed", _box(box)) for box in boxes[shown & ~loose]),
        *(MapShape("floor", _corners(rect)) for rect in _patches(points[:, ::2].astype(float))),
        *(MapShape("loose", _box(box)) for box in boxes[shown & loose]),
    ]


def _patches(points: np.ndarray) -> Iterator[Rect]:
    """Points of a lattice, joined along x."""
    if not len(points):
        return
    origin = points.min(axis=0)
    cells = np.unique(np.rint((points - origin) / CELL).astype(int)[:, ::-1], axis=0)[:, ::-1]
    for row in np.split(cells, np.flatnonzero((np.diff(cells, axis=0) != (1, 0)).any(axis=1)) + 1):
        yield Rect(*(origin + row[0] * CELL).tolist(), *(origin + row[-1] * CELL).tolist()).grown(CELL / 2)


def _box(box: np.ndarray) -> list[XY]:
    low, high = from_above(box)
    return _corners(Rect(*low, *high))


def _corners(rect: Rect) -> list[XY]:
    return [(round(x, 2), round(z, 2)) for x, z in (rect[:2], (rect.x1, rect.z0), rect[2:], (rect.x0, rect.z1))]


_STEP_FILE = re.compile(r"step(\d{3,4})_(percept_mid_low|verifier)\.json")


def from_step_files(origin: EpisodeFiles, why: str) -> EpisodeDetail:
    said: dict[int, list[Passage]] = {}
    for path in sorted(origin.folder.glob("step*.json")):
        if match := _STEP_FILE.fullmatch(path.name):
            said.setdefault(int(match[1]), []).append(_passage(path))
    moves, trail = read_actions(origin.folder) or [], read_trail(origin.folder, None, origin.generated)
    places = from_above(trail.pelvis) if trail else []
    moments = [
        Moment(
            title=moves[step].text if step < len(moves) else "No motion is recorded",
            passages=said.get(step, []),
            bad=["fallback or damage"] if any(passage.alert for passage in said.get(step, [])) else [],
            place=places[step] if step < len(places) else None,
            path=places[step + 1 : step + 2],
        )
        for step in range(max(len(moves), max(said, default=-1) + 1))
    ]
    shapes = map_shapes(origin, trail.pelvis, None) if trail else []
    return EpisodeDetail(moments=moments, shapes=shapes, note=f"{why} So images and collisions cannot be shown.")


def _passage(path: Path) -> Passage:
    stage = "verifier" if path.stem.endswith("verifier") else "planner"
    try:
        row = read_object(path, "step file")
    except InputError as error:
        return Passage(stage.capitalize(), [("", str(error))], alert=True)
    return reply_passage(stage, row.get("response"), row.get("error"))


_STRIDE = 3  # frames between the points of a path


def episode_detail(origin: EpisodeFiles) -> EpisodeDetail:
    try:
        log = journal.read(origin.journal)[0] if origin.journal else None
    except InputError as error:
        return from_step_files(origin, f"Damaged: {error}.")
    if not log:
        return from_step_files(origin, "There is no journal.")
    views = log.views
    moments = [_step(log, step, _seen(log, view)) for step, view in zip(log.steps, views, strict=False)]
    if len(views) > len(log.steps):
        moments.append(replace(_seen(log, views[-1]), title="Out of steps" if log.finished else "Not decided yet"))
    return EpisodeDetail(
        moments=moments, shapes=map_shapes(origin, [view.root for view in views], views[0].target_boxes)
    )


def _seen(log: EpisodeLog, view: View) -> Moment:
    in_view = view.target_pixels >= log.start.scoring.find_pixel_threshold
    return Moment(
        title="",
        images=[view.thumbnail] if view.thumbnail else [],
        good=[f"target in view, {view.target_pixels:,} px"] if in_view else [],
        place=from_above(view.root)[0],
        facing=(round(math.sin(view.heading), 3), round(math.cos(view.heading), 3)),
    )


def _step(log: EpisodeLog, step: Step, seen: Moment) -> Moment:
    decision, calls = step.decision, [call for call in log.calls if call.step == step.step]
    passages = [reply_passage(said.stage, said.response, said.error) for said in decision.exchanges]
    if not passages and decision.visible_state:
        passages = [Passage("Agent", [("Sees", text_of(decision.visible_state))])]
    if decision.action != decision.proposed:
        replaced = f"Verifier replaced {decision.proposed.action_name}"
        passages[-1:] = [replace(last, title=replaced, alert=True) for last in passages[-1:]]
    flaws = {
        f"{decision.fallback} fallback": decision.fallback,
        "overridden": decision.action != decision.proposed,
        "broken reply": decision.salvaged,
        "action misread": "other_action" in decision.misreadings,
        "action guessed": "guess" in decision.misreadings,
        "truncated": any(call.reply.truncated for call in calls),
        "refused": any(call.reply.refused for call in calls),
    }
    moment = replace(
        seen,
        title=decision.action.action_name,
        passages=[*passages, *_unusable(calls, decision.salvaged)],
        bad=[flaw for flaw, held in flaws.items() if held],
    )
    return _moved(log, moment, step.move) if step.move else moment


def _unusable(calls: Sequence[Call], salvaged: bool) -> list[Passage]:
    """The raw replies that the parsed ones do not show."""
    last = {call.stage: call.attempt for call in calls}
    fields = [
        (f"{call.stage.capitalize()}, attempt {call.attempt + 1}", call.reply.text)
        for call in calls
        if call.attempt < last[call.stage] or (salvaged and call.stage == "planner")
    ]
    return [Passage("Raw replies", fields, alert=True)] if fields else []


def _moved(log: EpisodeLog, moment: Moment, move: Move) -> Moment:
    spawn, rules, played = log.start.spawn, log.start.scoring, move.played
    floor = select_floor(spawn.body_min_y, spawn.floor_hits, rules.floor_select_epsilon_m)[0]
    clearance = rules.fixed_contact_min_height_m
    hits = [contact for contact in played.contacts if colliding_groups([contact], floor, clearance)]
    groups = colliding_groups(hits, floor, clearance)
    parts = ", ".join(name.lower() for group, name in BODY_PARTS.items() if group in groups)
    # A pose's translation is not quite the pelvis, which the views give.
    way = swap_frame(played.poses.transl)
    path = from_above(way + (played.view.root - way[-1]))
    return replace(
        moment,
        good=[*moment.good, *["ends seated"] * ends_seated(played.contacts, spawn.targets, len(move.chunk))],
        bad=[*moment.bad, *[f"collision: {parts}"] * bool(hits)],
        path=path[_STRIDE - 1 :: _STRIDE],
        hits=[path[hits[0].frame]] if hits else [],
    )
