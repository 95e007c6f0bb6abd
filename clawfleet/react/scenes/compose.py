"""Composes one scene from a seed, and renders its frames.

It builds the event, places the person in its path, chooses when to freeze, derives the ground truth and aims the three
cameras. If any check rejects the result, it tries again with new parameters.
"""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from clawfleet.engine.world.camera import encode_png
from clawfleet.errors import InputError
from clawfleet.react.scenes.families import (
    DEFINITIONS,
    EventSetup,
    ParameterSampler,
    seeded_choice,
    seeded_random,
    suitable_objects,
)
from clawfleet.react.scenes.ground_truth import (
    EYES,
    FREEZE_STEP,
    MIN_TO_IMPACT_S,
    MIN_TO_STRIKE_S,
    SceneRejected,
    derive_ground_truth,
    impact_and_strike,
    obstructed,
    person_parts,
    person_spheres,
    person_to_world,
)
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

ASIDE_SHARE = 0.05  # of scenes, in which the person stands away from the event's path
ATTEMPTS = 60
_ATTEMPTS_PER_OBJECT = 20  # after which the seed picks another object
_EVENT_S = 3.0  # how long an event is simulated
_MIN_SHOWN_S, _PREFERRED_SHOWN_S = 0.2, 0.3  # how long an event runs before the freeze
_MIN_MOTION = 0.04  # metres that some body must move before the freeze

_CHECK_SIZE = 320, 180  # fixed, so that the frame size never changes which scenes are accepted
_MIN_PIXELS: dict[View, int] = {"observer": 16, "closeup": 30, "overhead": 4}  # of the object, at that size
_OVERHEAD_HEIGHT = 5.0  # inside the ceiling's slab, which the renderer then sees through
_CLOSEUP_SPAN = 16  # in lengths of the object
_OVERSAMPLE = 2


@dataclass(frozen=True)
class ComposedScene:
    spec: Spec
    layout: SceneLayout


def compose_scene(recipe: SetRecipe, index: int) -> ComposedScene:
    """The scene at this index of a set. It does not depend on the set's count or frame size."""
    seed, family = int(seeded_random(recipe.seed, index) * 2**48), recipe.family(index)
    speed, where = seeded_choice(SPEEDS, seed, "speed"), recipe.room or seeded_choice(list(ROOMS), seed, "room")
    aside = seeded_random(seed, "aside") < ASIDE_SHARE
    rejections: list[str] = []
    for attempt in range(ATTEMPTS):
        obj, sampler = choose_object(recipe, family, seed, attempt), ParameterSampler(seed, attempt, speed)
        event = DEFINITIONS[family].build(obj, sampler)
        fixtures = (*room(where, seed, event.stand[1] - 2.5, event.back), *event.fixtures)
        try:
            layout = SceneLayout(fixtures=fixtures, bodies=event.bodies, true_bounces=True)
            layout, observer = _place_person(event, layout, sampler, aside)
            recording = record(layout, _EVENT_S)
            truth = derive_ground_truth(recording, obj, observer)
            if (truth.correct_action == NO_ACTION) != aside:
                raise SceneRejected("the event misses the person, or reaches one who stands aside")
            strike_step = None if truth.time_to_strike is None else FREEZE_STEP + round(truth.time_to_strike * HZ)
            check_event(event, recording, strike_step)
            views = aim_cameras(recording, observer, -math.copysign(1, observer.position[0]))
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
            object=obj.properties,
            sampled=sampler.drawn,
            observer=observer,
            cameras=views,
            ground_truth=truth,
        )
        return ComposedScene(spec, layout)
    raise InputError(
        f"scene {recipe.scene_id(index)}: {ATTEMPTS} attempts with the {obj.name} were rejected, most because "
        f"{Counter(rejections).most_common(1)[0][0]}; choose another object or seed"
    )


def choose_object(recipe: SetRecipe, family: Family, seed: int, attempt: int) -> ObjectModel:
    if recipe.object:
        return OBJECTS[recipe.object]
    disguised = seeded_random(seed, "disguised") < recipe.disguised_share
    objects = [obj for obj in suitable_objects(family) if obj.disguised == disguised]
    # Dangerous and harmless are equally likely, however many of each the family has.
    dangerous = seeded_random(seed, "dangerous") < 0.5
    objects = [obj for obj in objects if obj.properties.dangerous == dangerous] or objects
    return seeded_choice(objects, seed, "object", attempt // _ATTEMPTS_PER_OBJECT)


def _place_person(
    event: EventSetup, layout: SceneLayout, sampler: ParameterSampler, aside: bool
) -> tuple[SceneLayout, Observer]:
    """Tries positions along the event's path, starting from a seeded one. Returns the layout timed for the freeze."""
    recording = record(layout, _EVENT_S)
    x, yaw = sampler.uniform("stand_x_m", -0.1, 0.1), math.radians(sampler.uniform("stand_yaw_deg", -8, 8))
    first, warning = sampler.uniform("stand_z_m", *event.stand), sampler.by_speed("warning_s", 0.85, 0.45)
    failure = None
    for z in sorted([first, *np.linspace(*event.stand, 7)], key=lambda z: abs(z - first)):
        observer = Observer(position=vec((x, 0, z)), yaw=round(yaw, 6))
        try:
            freeze = _freeze_step(event, recording, observer, warning)
        except SceneRejected as rejection:
            failure = failure or rejection
            continue
        if aside:
            observer = _stand_aside(recording, observer, freeze, sampler)
        return recording.starting_at(freeze - FREEZE_STEP), observer
    raise SceneRejected(str(failure))


def _freeze_step(event: EventSetup, recording: EventRecording, observer: Observer, warning: float) -> int:
    """The step to freeze at: `warning` seconds before the strike, or as near to that as the event allows."""
    if obstructed(recording, person_to_world(observer, person_spheres()[0])):
        raise SceneRejected("there is no room to stand")
    reached, struck = impact_and_strike(recording, observer)
    _check_touches(event, recording, struck.step)
    if missing := [name for name in event.must_touch if recording.touches.get(name, math.inf) > struck.step]:
        raise SceneRejected(f"the object skips the {missing[0]}")
    # Two steps of margin, since the event is simulated again from its new start.
    latest = int(min(reached.step - MIN_TO_IMPACT_S * HZ, struck.step - MIN_TO_STRIKE_S * HZ)) - 2
    if latest < _MIN_SHOWN_S * HZ:
        raise SceneRejected("it leaves no time to react")
    return min(max(struck.step - round(warning * HZ), round(_PREFERRED_SHOWN_S * HZ)), latest)


def _stand_aside(recording: EventRecording, observer: Observer, freeze: int, sampler: ParameterSampler) -> Observer:
    """Moves the person off to one side, facing the object."""
    x, _, z = observer.position
    x, z = math.copysign(sampler.uniform("aside_m", 1.5, 2.0), x), z - 0.7
    towards = recording.centers[freeze, 0] - (x, 0, z)
    return Observer(position=vec((x, 0, z)), yaw=round(math.atan2(towards[0], towards[2]), 6))


def check_event(event: EventSetup, recording: EventRecording, strike_step: int | None) -> None:
    """Rejects an event that has not begun by the freeze, or whose object touches something unexpected."""
    bodies = range(len(recording.layout.bodies))
    if max(np.ptp(recording.corners(slice(FREEZE_STEP + 1), body), axis=0).max() for body in bodies) < _MIN_MOTION:
        raise SceneRejected("nothing has moved by the freeze")
    _check_touches(event, recording, strike_step or FREEZE_STEP)


def _check_touches(event: EventSetup, recording: EventRecording, until: int) -> None:
    expected = {*event.may_touch, *(fixture.name for fixture in event.fixtures), *(body.name for body in event.bodies)}
    if stray := [name for name, step in recording.touches.items() if step < until and name not in expected]:
        raise SceneRejected(f"the object hits the {stray[0]} first")


def aim_cameras(recording: EventRecording, observer: Observer, side: float) -> dict[View, Viewpoint]:
    """Aims each camera at the bodies' paths up to the freeze. `side` is the sign of the close-up camera's x."""
    path, eyes = _corner_path(recording, 0), person_to_world(observer, EYES)
    # A near object gets a wide view that shows its surroundings, and a far one a narrow view with more pixels.
    least_fov = float(np.interp(np.linalg.norm(recording.centers[FREEZE_STEP, 0] - eyes), (0.8, 2.5), (90, 55)))
    for start in FRAME_TIMES[:-1]:  # for a small, quick object the close-up leaves the first frames out
        tail = _corner_path(recording, start)
        extent = float(np.linalg.norm(np.ptp(tail, axis=0)))
        if extent < _CLOSEUP_SPAN * max(recording.layout.bodies[0].size):
            break
    middle, away = (tail.min(axis=0) + tail.max(axis=0)) / 2, min(0.9 + 0.75 * extent, 2.9)
    close = middle + away * np.array([0.8 * side, 0.3 if middle[1] < 1.9 else -0.15, -0.55])
    both = np.vstack(
        [path, *(np.add(observer.position, (x, y, z)) for x in (-0.6, 0.6) for y in (0, 1.7) for z in (-0.4, 0.4))]
    )
    center = (both.min(axis=0) + both.max(axis=0)) / 2
    above = np.array([center[0] + 0.8 * side, _OVERHEAD_HEIGHT, center[2]])
    return {
        "observer": _framing(eyes, path, (0, 1, 0), least_fov, 110),
        "closeup": _framing(close, tail, (0, 1, 0), 45, 90),
        "overhead": _framing(above, both, (-side, 0, 0), 45, 110),
    }


def _corner_path(recording: EventRecording, start_s: float) -> np.ndarray:
    """(N, 3): the bodies' corners from `start_s` until the freeze."""
    steps = slice(round(start_s * HZ), FREEZE_STEP + 1, 12)
    return np.vstack([recording.corners(steps, body) for body in range(len(recording.layout.bodies))]).reshape(-1, 3)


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
    """Rejects the scene unless every camera shows the object in the last two frames."""
    body = person_parts(observer)
    with SceneSimulation(layout) as sim:
        for time in FRAME_TIMES[-2:]:
            sim.run_to(time)
            for view, least in _MIN_PIXELS.items():
                if (sim.draw(cameras[view].camera(*_CHECK_SIZE), body)[1] == OBJECT_GROUP).sum() < least:
                    raise SceneRejected(f"the {view} camera hardly sees the object")


def scene_files(recipe: SetRecipe, index: int) -> tuple[str, dict[str, bytes]]:
    """Composes and renders a scene. Returns its id and its files by name, for the caller to write."""
    scene = compose_scene(recipe, index)
    spec, person, files = scene.spec, person_parts(scene.spec.observer), {}
    with SceneSimulation(scene.layout) as sim:
        for frame, time in enumerate(FRAME_TIMES):
            sim.run_to(time)
            for view in VIEWS:
                camera = spec.cameras[view].camera(recipe.width * _OVERSAMPLE, recipe.height * _OVERSAMPLE)
                image = Image.fromarray(sim.draw(camera, person)[0]).reduce(_OVERSAMPLE)
                files[frame_path(Path(), view, frame).name] = encode_png(np.asarray(image))
    files["layout.json"] = scene.layout.model_dump_json().encode()
    files["spec.json"] = json_bytes(spec.model_dump(mode="json"))
    return spec.scene_id, files
