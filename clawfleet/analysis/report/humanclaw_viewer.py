"""What the report's viewer shows of a HumanCLAW episode: each step's image, replies and path, on a map.

The map is seen from above, with the world's x to the right and its z down the page.
"""

import json
import math
import re
from collections import Counter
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
from clawfleet.analysis.maps.scene_map import PELVIS_HEIGHT_M, SceneMap, read_map, read_scene_source
from clawfleet.analysis.report.content import XY, EpisodeDetail, EventKind, MapShape, Moment, Passage
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.metrics.score import BODY_GROUPS, colliding_groups, ends_seated, select_floor
from clawfleet.engine.records import Call, EpisodeLog, Move, Step
from clawfleet.engine.store import journal
from clawfleet.engine.tasks.houses import SCENE_IDS, house, house_plan, is_house
from clawfleet.engine.tasks.houses.building import TREAD
from clawfleet.engine.tasks.houses.geometry import Rect, outline, to_world, top, union
from clawfleet.engine.tasks.houses.occupancy import CELL
from clawfleet.engine.world.frames import swap_frame
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError
from clawfleet.utils.validation import read_object

BODY_PARTS = dict(zip(BODY_GROUPS, ("Hand or arm", "Torso", "Leg", "Head"), strict=True))
_FIELD_LABELS = PLANNER_LABELS | {
    "action_name": "Proposes",
    "text": "Says",
    "verdict": "Verdict",
    "reason": "Reason",
    "final_action_name": "Final action",
}
_WALL_M = 2.0  # a solid part of the building that is taller than this is a wall
_LEVEL_M = 0.75  # floors this far above or below those that the body was on are drawn too
_ON_TOP_M = 0.3  # points this far above an object's underside are on top of it; lower ones are on a rug or step
_STEP_FILE = re.compile(r"step(\d{3,4})_(percept_mid_low|verifier)\.json")
_PATH_STRIDE = 3  # frames between the points of a path
_read_map = lru_cache(maxsize=64)(read_map)


class EpisodeFiles(NamedTuple):
    """Where an episode's files are."""

    run: Path
    folder: Path  # the rollout's folder, which does not exist until the episode has finished
    journal: Path | None = None
    scene: str = ""
    category: str = ""
    generated: bool = False  # whether it ran in a house that this version can rebuild

    @property
    def map_file(self) -> Path:
        return self.run / MAPS_FOLDER / f"{self.scene}.npz"

    @property
    def paths(self) -> list[Path]:
        return [self.folder, self.map_file, *filter(None, [self.journal])]


def episode_detail(files: EpisodeFiles) -> EpisodeDetail:
    """Built from the journal, or from the rollout's folder if the journal is missing or damaged."""
    try:
        log = journal.read(files.journal)[0] if files.journal else None
    except InputError as error:
        return _detail_from_step_files(files, f"Damaged: {error}.")
    if not log:
        return _detail_from_step_files(files, "There is no journal.")
    views = log.views
    moments = [_step_moment(log, step, _view_moment(log, view)) for step, view in zip(log.steps, views, strict=False)]
    if len(views) > len(log.steps):
        title = "Out of steps" if log.finished else "Not decided yet"
        moments.append(replace(_view_moment(log, views[-1]), title=title))
    shapes = map_shapes(files, [view.root for view in views], views[0].target_boxes)
    recorded: list[EventKind] = ["view", "collision"] if log.start.metrics else []
    return EpisodeDetail(moments=moments, shapes=shapes, recorded=recorded)


def _view_moment(log: EpisodeLog, view: View) -> Moment:
    in_view = view.target_pixels >= log.start.scoring.find_pixel_threshold
    return Moment(
        title="",
        images=[view.thumbnail] if view.thumbnail else [],
        events={"view": f"target in view, {view.target_pixels:,} px"} if in_view else {},
        place=_from_above(view.root)[0],
        facing=(round(math.sin(view.heading), 3), round(math.cos(view.heading), 3)),
    )


def _step_moment(log: EpisodeLog, step: Step, seen: Moment) -> Moment:
    decision, calls = step.decision, [call for call in log.calls if call.step == step.step]
    problems = {
        f"{decision.fallback} fallback": decision.fallback,
        "call rejected": decision.rejections,
        "ended early": decision.early_end,
        "broken reply": decision.salvaged,
        "action misread": "other_action" in decision.misreadings,
        "action guessed": "guess" in decision.misreadings,
        "truncated": any(call.reply.truncated for call in calls),
        "refused": any(call.reply.refused for call in calls),
    }
    moment = replace(
        seen,
        title=decision.action.action_name,
        passages=[*_decision_passages(decision), *_other_replies(decision, calls), *_reasoning(calls)],
        events={**seen.events, "override": "overridden"} if decision.action != decision.proposed else seen.events,
        bad=[problem for problem, occurred in problems.items() if occurred],
    )
    return _add_motion(log, moment, step.move) if step.move else moment


def _decision_passages(decision: Decision) -> list[Passage]:
    """What the agent said in a step, whichever kind of agent it is."""
    # An exchange without a prompt holds an agent's own words, and not a model's.
    passages = [_reply_passage(x.stage if x.prompt else "agent", x.response, x.error) for x in decision.exchanges]
    if decision.rejections is not None:
        passages = [replace(passage, title="Early end" if decision.early_end else "Tool call") for passage in passages]
    if decision.action != decision.proposed:
        replaced = f"Verifier replaced {decision.proposed.action_name}"
        passages[-1:] = [replace(last, title=replaced) for last in passages[-1:]]
    sees = ("Sees", _text(decision.visible_state))
    if decision.visible_state and not decision.fallback and not any(sees in passage.fields for passage in passages):
        passages.insert(0, Passage("Agent", [sees]))
    if decision.rejections:
        passages.append(Passage("Rejected calls", [("Result", text) for text in decision.rejections], alert=True))
    return passages


def _other_replies(decision: Decision, calls: Sequence[Call]) -> list[Passage]:
    """The text of the replies that the decision does not hold: those that were unusable, or only partly parsed."""
    kept = Counter(each.stage for each in decision.exchanges if each.prompt)  # these are each stage's last replies
    made = Counter(call.stage for call in calls)
    others = [
        call
        for call in calls
        if call.attempt < made[call.stage] - kept[call.stage] or (decision.salvaged and call.stage == "planner")
    ]
    if not others:
        return []
    if decision.rejections is not None:  # an agent with tools may well need several replies for one step
        return [Passage("Earlier replies", [(f"Call {call.attempt + 1}", call.reply.output) for call in others])]
    fields = [(f"{call.stage.capitalize()}, attempt {call.attempt + 1}", call.reply.output) for call in others]
    return [Passage("Raw replies", fields, alert=True)]


def _reasoning(calls: Sequence[Call]) -> list[Passage]:
    """Each reply's reasoning. A server with no reasoning parser leaves it in the text, before the answer."""
    made, fields = Counter(call.stage for call in calls), []
    for call in calls:
        inline = call.reply.text.rpartition("</think>")[0].strip().removeprefix("<think>").strip()
        if text := call.reply.reasoning or inline:
            name = [call.stage] * (len(made) > 1) + [f"call {call.attempt + 1}"] * (made[call.stage] > 1)
            fields.append((", ".join(name).capitalize(), text))
    return [Passage("Model's reasoning", fields)] if fields else []


def _add_motion(log: EpisodeLog, moment: Moment, move: Move) -> Moment:
    """Adds the step's path, its collisions, and whether it ends seated."""
    spawn, rules, result = log.start.spawn, log.start.scoring, move.played
    floor = select_floor(spawn.body_min_y, spawn.floor_hits, rules.floor_select_epsilon_m)[0]
    clearance = rules.fixed_contact_min_height_m
    hits = [contact for contact in result.contacts if colliding_groups([contact], floor, clearance)]
    groups = colliding_groups(hits, floor, clearance)
    parts = ", ".join(name.lower() for group, name in BODY_PARTS.items() if group in groups)
    # A pose's translation is offset from the pelvis, so the path is shifted to end at the view's pelvis.
    roots = swap_frame(result.poses.transl)
    path = _from_above(roots + (result.view.root - roots[-1]))
    events = dict(moment.events)
    if ends_seated(result.contacts, spawn.targets, len(move.chunk)):
        events["seated"] = "ends seated"
    if hits:
        events["collision"] = f"collision: {parts}"
    return replace(
        moment,
        events=events,
        path=path[_PATH_STRIDE - 1 :: _PATH_STRIDE],
        hits=[path[hits[0].frame]] if hits else [],
    )


def _detail_from_step_files(files: EpisodeFiles, reason: str) -> EpisodeDetail:
    """Built from the rollout's folder alone, which is all that the release writes."""
    replies: dict[int, list[Passage]] = {}
    for path in sorted(files.folder.glob("step*.json")):
        if match := _STEP_FILE.fullmatch(path.name):
            replies.setdefault(int(match[1]), []).append(_step_file_passage(path))
    moves, trail = read_actions(files.folder) or [], read_trail(files.folder, None, files.generated)
    places = _from_above(trail.pelvis) if trail else []
    moments = [
        Moment(
            title=moves[step].text if step < len(moves) else "No motion is recorded",
            passages=replies.get(step, []),
            events={"override": "overridden"} if any(map(_is_override, replies.get(step, []))) else {},
            bad=["fallback or damage"] if any(passage.alert for passage in replies.get(step, [])) else [],
            place=places[step] if step < len(places) else None,
            path=places[step + 1 : step + 2],
        )
        for step in range(max(len(moves), max(replies, default=-1) + 1))
    ]
    shapes = map_shapes(files, trail.pelvis, None) if trail else []
    return EpisodeDetail(
        moments=moments, shapes=shapes, note=f"{reason} Without it, images and collisions cannot be shown."
    )


def _is_override(passage: Passage) -> bool:
    """Step files do not hold the parsed actions, so the verifier's verdict has to tell."""
    return passage.title == "Verifier" and dict(passage.fields).get("Verdict", "").strip().lower() == "replace"


def _step_file_passage(path: Path) -> Passage:
    stage = "verifier" if path.stem.endswith("verifier") else "planner"
    try:
        row = read_object(path, "step file")
    except InputError as error:
        return Passage(stage.capitalize(), [("", str(error))], alert=True)
    return _reply_passage(stage, row.get("response"), row.get("error"))


def _reply_passage(stage: str, response: Any, error: Any = None) -> Passage:
    """`response` is the parsed object, or the raw text of an unusable reply."""
    fields = [("Fallback", _text(error))] if error else []
    if isinstance(response, dict) and response:
        fields += [(name, _text(response[key])) for key, name in _FIELD_LABELS.items() if key in response]
        others = {key: value for key, value in response.items() if key not in _FIELD_LABELS and value != {}}
        if others:
            fields.append(("Other fields", "\n".join(f"{key}: {_text(value)}" for key, value in others.items())))
    else:
        fields.append(("Reply", _text(response)))
    return Passage(stage.capitalize(), fields, alert=bool(error))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# The map


def map_shapes(files: EpisodeFiles, pelvis: ArrayLike, targets: np.ndarray | None) -> list[MapShape]:
    """The scene at the start of the episode. `pelvis` is the body's path, and `targets` the targets' boxes if known."""
    shapes: list[MapShape] = []
    if files.generated and is_house(files.scene):
        shapes = _house_shapes(files.scene)
    elif scene_map := _saved_map(files):
        floors = np.asarray(pelvis, float).reshape(-1, 3)[:, 1] - PELVIS_HEIGHT_M
        low, high = (round(height * 2) / 2 for height in (floors.min(), floors.max()))  # so that episodes share shapes
        shapes = _habitat_shapes(scene_map, low - _LEVEL_M, high + _LEVEL_M)
        if targets is None and files.category in scene_map.routes:
            targets = scene_map.routes[files.category].targets
    if targets is None:
        return shapes
    return [*shapes, *(MapShape("target", _box_corners(box), files.category) for box in targets)]


@lru_cache(maxsize=len(SCENE_IDS))
def _house_shapes(scene_id: str) -> list[MapShape]:
    plan, scene = house_plan(scene_id), house(scene_id)
    shapes = [MapShape("floor", _corners(room.rect), room.kind) for room in plan.rooms]
    if stairs := plan.stairs:
        edges = (stairs.rect.x0 + step * TREAD for step in range(stairs.risers - 1))
        shapes += [MapShape("fixed", _corners(stairs.rect._replace(x0=x, x1=x + TREAD)), "stairs") for x in edges]
    for item in sorted(scene.objects, key=lambda item: item.position[1] + max(map(top, item.parts))):
        placed = (to_world(item, *corner) for corner in _corners(union(map(outline, item.parts))))
        corners = [(round(x, 2), round(z, 2)) for x, z in placed]
        shapes.append(MapShape("fixed" if item.mass is None else "loose", corners, item.name))
    walls = (part for part in scene.stage if part.solid and part.visible and part.size[1] > _WALL_M)
    return [*shapes, *(MapShape("wall", _corners(outline(part))) for part in walls)]


def _saved_map(files: EpisodeFiles) -> SceneMap | None:
    """The run's map of a Habitat scene. An unfinished episode has no folder, so another names the scene's digest."""
    if not files.map_file.exists():
        return None
    siblings = (path / "rollout_00" for path in files.run.iterdir() if path.name.startswith(f"{files.scene}_ep"))
    source = read_scene_source(files.folder) or next(filter(None, map(read_scene_source, siblings)), None)
    return _read_map(files.map_file, source.digest) if source and source.digest else None


@lru_cache(maxsize=256)
def _habitat_shapes(scene_map: SceneMap, low: float, high: float) -> list[MapShape]:
    """The walkable floor between two heights, and the objects that stand on it."""
    heights, boxes = scene_map.points[:, 1], scene_map.obstacles
    points = scene_map.points[(low <= heights) & (heights <= high)]
    shown = (boxes[:, 1, 1] > low + _LEVEL_M) & (boxes[:, 0, 1] < high)
    loose = np.isin(np.arange(len(boxes)), scene_map.loose)
    for bottom, peak in np.add(boxes[shown & ~loose], (0, _ON_TOP_M, 0)):  # a navmesh covers beds and tables too
        points = points[~((bottom < points) & (points < peak)).all(axis=1)]
    return [
        *(MapShape("fixed", _box_corners(box)) for box in boxes[shown & ~loose]),
        *(MapShape("floor", _corners(rect)) for rect in _floor_strips(points[:, ::2].astype(float))),
        *(MapShape("loose", _box_corners(box)) for box in boxes[shown & loose]),
    ]


def _floor_strips(points: np.ndarray) -> Iterator[Rect]:
    """Joins lattice points that are adjacent along x into rectangles."""
    if not len(points):
        return
    start = points.min(axis=0)
    cells = np.unique(np.rint((points - start) / CELL).astype(int)[:, ::-1], axis=0)[:, ::-1]
    for row in np.split(cells, np.flatnonzero((np.diff(cells, axis=0) != (1, 0)).any(axis=1)) + 1):
        yield Rect(*(start + row[0] * CELL).tolist(), *(start + row[-1] * CELL).tolist()).grown(CELL / 2)


def _from_above(points: ArrayLike) -> list[XY]:
    """The (x, z) of each point, rounded to the centimetre."""
    return [(x, z) for x, z in np.asarray(points, float).reshape(-1, 3)[:, ::2].round(2).tolist()]


def _box_corners(box: np.ndarray) -> list[XY]:
    low, high = _from_above(box)
    return _corners(Rect(*low, *high))


def _corners(rect: Rect) -> list[XY]:
    return [(round(x, 2), round(z, 2)) for x, z in (rect[:2], (rect.x1, rect.z0), rect[2:], (rect.x0, rect.z1))]
