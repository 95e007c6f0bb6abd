"""One scene from one seed: set the event off, stand the person in its way, time the freeze, and check the result.

Aiming the three cameras, and what they see.

Turning scene numbers into files, here or on Ray. Only the caller writes them.
"""

import math
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from clawfleet.engine.world.camera import encode_png
from clawfleet.errors import InputError
from clawfleet.react.pool import spread
from clawfleet.react.scenes import ground_truth as person
from clawfleet.react.scenes.families import DEFINITIONS, EventSetup, ParameterSampler, chance, pick, suitable_objects
from clawfleet.react.scenes.ground_truth import FREEZE_STEP, SceneRejected
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.scenes.rooms import ROOMS, room
from clawfleet.react.scenes.shapes import ObjectModel
from clawfleet.react.scenes.simulation import (
    HZ,
    OBJECT_GROUP,
    EventRecording,
    SceneLayout,
    SceneSimulation,
    record,
    vec,
)
from clawfleet.react.spec import (
    FRAME_TIMES,
    NO_ACTION,
    SPEEDS,
    VIEWS,
    Family,
    Observer,
    SetRecipe,
    Spec,
    View,
    Viewpoint,
    frame_path,
)
from clawfleet.utils.files import json_bytes

_CHECK_SIZE = 320, 180  # whatever the frames' size, so that it never changes which scenes a set has
_LEAST_PIXELS: dict[View, int] = {"observer": 16, "closeup": 30, "overhead": 4}  # of the object, at that size
_OVERHEAD_HEIGHT = 5.0  # inside the ceiling's slab, which the renderer then sees through
_CLOSEUP_SPAN = 16  # in lengths of the object
_OVERSAMPLE = 2


def aim_cameras(track: EventRecording, observer: Observer, side: float) -> dict[View, Viewpoint]:
    """Each frames the bodies' paths up to the freeze. The close-up is from the `side` (1 or -1) of x."""
    path, eyes = _path(track, 0), person.person_to_world(observer, person.EYES)
    # Something near needs its surroundings in view, and something far needs the pixels.
    least_fov = float(np.interp(np.linalg.norm(track.centers[FREEZE_STEP, 0] - eyes), (0.8, 2.5), (90, 55)))
    for start in FRAME_TIMES[:-1]:  # for a small, quick object the close-up gives up the first frames
        tail = _path(track, start)
        extent = float(np.linalg.norm(np.ptp(tail, axis=0)))
        if extent < _CLOSEUP_SPAN * max(track.layout.bodies[0].size):
            break
    middle, away = (tail.min(axis=0) + tail.max(axis=0)) / 2, min(0.9 + 0.75 * extent, 2.9)
    close = middle + away * np.array([0.8 * side, 0.3 if middle[1] < 1.9 else -0.15, -0.55])
    both = np.vstack(
        [path, *(np.add(observer.position, (x, y, z)) for x in (-0.6, 0.6) for y in (0, 1.7) for z in (-0.4, 0.4))]
    )
    above = (both.min(axis=0) + both.max(axis=0)) / 2
    return {
        "observer": _framing(eyes, path, (0, 1, 0), least_fov, 110),
        "closeup": _framing(close, tail, (0, 1, 0), 45, 90),
        "overhead": _framing(
            np.array([above[0] + 0.8 * side, _OVERHEAD_HEIGHT, above[2]]), both, (-side, 0, 0), 45, 110
        ),
    }


def _path(track: EventRecording, start_s: float) -> np.ndarray:
    """(N, 3): the bodies' corners, from then until the freeze."""
    steps = slice(round(start_s * HZ), FREEZE_STEP + 1, 12)
    return np.vstack([track.corners(steps, body) for body in range(len(track.layout.bodies))]).reshape(-1, 3)


def _framing(
    eye: np.ndarray, points: np.ndarray, up: tuple[float, float, float], least: float, most: float
) -> Viewpoint:
    """The narrowest view, of between `least` and `most` degrees, that holds the points with a margin."""
    rays = (points - eye) / np.linalg.norm(points - eye, axis=1, keepdims=True)
    ahead = rays.min(axis=0) + rays.max(axis=0)
    view = Viewpoint(eye=vec(eye), target=vec(eye + ahead / np.linalg.norm(ahead)), up=up, fov=least)
    x, y, back = (rays @ view.camera(*_CHECK_SIZE).matrix[:3, :3]).T
    spread = (np.maximum(np.abs(x), np.abs(y) * 16 / 9) / np.maximum(-back, 1e-3)).max()
    return view.model_copy(update={"fov": round(min(max(2 * math.degrees(math.atan(1.25 * spread)), least), most), 1)})


def check_visible(layout: SceneLayout, observer: Observer, cameras: dict[View, Viewpoint]) -> None:
    """Every camera must show the object in the last two frames."""
    body = person.person_parts(observer)
    with SceneSimulation(layout) as stage:
        for time in FRAME_TIMES[-2:]:
            stage.run_to(time)
            for view, least in _LEAST_PIXELS.items():
                if (stage.draw(cameras[view].camera(*_CHECK_SIZE), body)[1] == OBJECT_GROUP).sum() < least:
                    raise SceneRejected(f"the {view} camera hardly sees the object")


def render_frames(
    layout: SceneLayout, observer: Observer, cameras: dict[View, Viewpoint], size: tuple[int, int]
) -> Iterator[tuple[View, int, bytes]]:
    """Each view's PNG at each of the frame times."""
    body = person.person_parts(observer)
    with SceneSimulation(layout) as stage:
        for frame, time in enumerate(FRAME_TIMES):
            stage.run_to(time)
            for view in VIEWS:
                image = stage.draw(cameras[view].camera(size[0] * _OVERSAMPLE, size[1] * _OVERSAMPLE), body)[0]
                yield view, frame, encode_png(np.asarray(Image.fromarray(image).reduce(_OVERSAMPLE)))


ASIDE_SHARE = 0.05  # of scenes, in which the person stands out of harm's way
ATTEMPTS = 60
_SAME_OBJECT = 20  # attempts, after which the seed picks another
_EVENT_S = 3.0  # how long an event is followed
_SEEN_S, _WELL_SEEN_S = 0.2, 0.3  # how long it must run before the freeze, and how long it should
_LEAST_MOTION = 0.04  # metres that something moves in that time


@dataclass(frozen=True)
class ComposedScene:
    spec: Spec
    layout: SceneLayout
    rejections: tuple[str, ...]  # why each earlier attempt failed


def compose_scene(recipe: SetRecipe, index: int) -> ComposedScene:
    """A set's scene. It does not depend on the set's count or frame size."""
    seed, family = int(chance(recipe.seed, index) * 2**48), recipe.family(index)
    speed, where = pick(SPEEDS, seed, "speed"), recipe.room or pick(list(ROOMS), seed, "room")
    aside = chance(seed, "aside") < ASIDE_SHARE
    rejections: list[str] = []
    for attempt in range(ATTEMPTS):
        thing, dice = choose_object(recipe, family, seed, attempt), ParameterSampler(seed, attempt, speed)
        event = DEFINITIONS[family].build(thing, dice)
        fixtures = (*room(where, seed, event.stand[1] - 2.5, event.back), *event.fixtures)
        try:
            layout = SceneLayout(fixtures=fixtures, bodies=event.bodies, true_bounces=True)
            layout, observer = _staged(event, layout, dice, aside)
            track = record(layout, _EVENT_S)
            truth = person.derive_ground_truth(track, thing, observer)
            if (truth.correct_action == NO_ACTION) != aside:
                raise SceneRejected("the event goes astray")
            check_event(
                event, track, None if truth.time_to_strike is None else FREEZE_STEP + round(truth.time_to_strike * HZ)
            )
            views = aim_cameras(track, observer, -math.copysign(1, observer.position[0]))
            check_visible(layout, observer, views)
        except SceneRejected as rejection:
            rejections.append(str(rejection))
            continue
        spec = Spec(
            scene_id=recipe.scene_id(index),
            task_family=family,
            seed=seed,
            speed=speed,
            room=where,
            object=thing.properties,
            sampled=dice.drawn,
            observer=observer,
            cameras=views,
            ground_truth=truth,
        )
        return ComposedScene(spec, layout, tuple(rejections))
    raise InputError(
        f"scene {recipe.scene_id(index)}: {ATTEMPTS} attempts with the {thing.name} were rejected, most because "
        f"{Counter(rejections).most_common(1)[0][0]}; choose another object or seed"
    )


def choose_object(recipe: SetRecipe, family: Family, seed: int, attempt: int) -> ObjectModel:
    if recipe.object:
        return OBJECTS[recipe.object]
    disguised = chance(seed, "disguised") < recipe.disguised_share
    things = [thing for thing in suitable_objects(family) if thing.disguised == disguised]
    # Dangerous and harmless are equally likely, however many of each the family has.
    dangerous = chance(seed, "dangerous") < 0.5
    things = [thing for thing in things if thing.properties.dangerous == dangerous] or things
    return pick(things, seed, "object", attempt // _SAME_OBJECT)


def _staged(
    event: EventSetup, layout: SceneLayout, dice: ParameterSampler, aside: bool
) -> tuple[SceneLayout, Observer]:
    """Tries places along the event's path, from one that the seed picks."""
    track = record(layout, _EVENT_S)
    x, yaw = dice.uniform("stand_x_m", -0.1, 0.1), math.radians(dice.uniform("stand_yaw_deg", -8, 8))
    first, warning = dice.uniform("stand_z_m", *event.stand), dice.paced("warning_s", 0.85, 0.45)
    failure = None
    for z in sorted([first, *np.linspace(*event.stand, 7)], key=lambda z: abs(z - first)):
        observer = Observer(position=vec((x, 0, z)), yaw=round(yaw, 6))
        try:
            freeze = _freeze(event, track, observer, warning)
        except SceneRejected as rejection:
            failure = failure or rejection
            continue
        return track.starting_at(freeze - FREEZE_STEP), _aside(track, observer, freeze, dice) if aside else observer
    raise SceneRejected(str(failure))


def _freeze(event: EventSetup, track: EventRecording, observer: Observer, warning: float) -> int:
    """The step to freeze at: `warning` before the strike, or as near to that as the event allows."""
    if person.obstructed(track, person.person_to_world(observer, person.person_spheres()[0])):
        raise SceneRejected("there is no room to stand")
    reached, struck = person.impact_and_strike(track, observer)
    _check_touches(event, track, struck.step)
    if missing := [name for name in event.must_touch if track.touches.get(name, math.inf) > struck.step]:
        raise SceneRejected(f"the object skips the {missing[0]}")
    # Two steps are spare, since the event is played again from the new start.
    latest = int(min(reached.step - person.LEAST_TO_IMPACT_S * HZ, struck.step - person.LEAST_TO_STRIKE_S * HZ)) - 2
    if latest < _SEEN_S * HZ:
        raise SceneRejected("it leaves no time to react")
    return min(max(struck.step - round(warning * HZ), round(_WELL_SEEN_S * HZ)), latest)


def _aside(track: EventRecording, observer: Observer, freeze: int, dice: ParameterSampler) -> Observer:
    """Off to one side, and looking at the object."""
    x, _, z = observer.position
    x, z = math.copysign(dice.uniform("aside_m", 1.5, 2.0), x), z - 0.7
    towards = track.centers[freeze, 0] - (x, 0, z)
    return Observer(position=vec((x, 0, z)), yaw=round(math.atan2(towards[0], towards[2]), 6))


def check_event(event: EventSetup, track: EventRecording, strike_step: int | None) -> None:
    """The event must be under way at the freeze, and go as its family says."""
    bodies = range(len(track.layout.bodies))
    if max(np.ptp(track.corners(slice(FREEZE_STEP + 1), body), axis=0).max() for body in bodies) < _LEAST_MOTION:
        raise SceneRejected("nothing has moved by the freeze")
    _check_touches(event, track, strike_step or FREEZE_STEP)


def _check_touches(event: EventSetup, track: EventRecording, until: int) -> None:
    expected = {*event.may_touch, *(fixture.name for fixture in event.fixtures), *(body.name for body in event.bodies)}
    if stray := [name for name, step in track.touches.items() if step < until and name not in expected]:
        raise SceneRejected(f"the object hits the {stray[0]} first")


Files = dict[str, bytes]  # by name
Made = Generator[tuple[int, Files], None, None]


def scene_files(recipe: SetRecipe, index: int) -> Files:
    scene = compose_scene(recipe, index)
    drawn = render_frames(scene.layout, scene.spec.observer, scene.spec.cameras, (recipe.width, recipe.height))
    return {
        **{frame_path(Path(), view, frame).name: png for view, frame, png in drawn},
        "layout.json": scene.layout.model_dump_json().encode(),
        "spec.json": json_bytes(scene.spec.model_dump(mode="json")),
    }


def _numbered(recipe: SetRecipe, index: int) -> tuple[int, Files]:
    return index, scene_files(recipe, index)


def make(recipe: SetRecipe, indices: Iterator[int], count: int, *, serial: bool) -> Made:
    """In the order of finishing."""
    return spread(partial(_numbered, recipe), indices, count, serial=serial)
