"""Derives a scene's ground truth from a recorded event: the impact, the strike, the escape and the label.

The person is the embedded world's humanoid, standing with its arms down, and is approximated by spheres.
"""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.skeleton import POSE_JOINTS
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import HUMANOID, posed_parts
from clawfleet.engine.world.frames import FRAME_SWAP, swap_frame
from clawfleet.engine.world.interface import Poses
from clawfleet.engine.world.scene import Part, Shapes, Vec3
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.scenes.shapes import ObjectModel
from clawfleet.react.scenes.simulation import HZ, EventRecording, nearest_in_hull, vec
from clawfleet.react.spec import CATCH, DODGE, FREEZE_S, NO_ACTION, Action, GroundTruth, Observer

FREEZE_STEP = round(FREEZE_S * HZ)
PELVIS_HEIGHT = 0.95
EYES = (0.0, 1.61, 0.11)  # just ahead of the face

# An object is within reach at REACH from the body's axis, between the shoulders' heights when crouching and upright.
REACH = 0.5
REACH_HEIGHTS = (0.95, 1.35)
FAST_M_S = 7.0  # too fast to catch
MIN_TO_IMPACT_S, MIN_TO_STRIKE_S = 0.3, 0.45  # from the freeze
_SAFE_DISTANCE = REACH + 0.3  # a scene needs no action only if nothing comes this near
_GRAZE = 0.02  # a strike overlaps the body by more than this

# In every scene, a quick step like this one (m/s², m/s, m) must be able to avoid the object.
STEP_ACCELERATION, STEP_SPEED, STEP_LENGTH = 8.0, 1.6, 1.0
CLEARANCE = 0.05  # m that the quick step must keep from every moving body
_AFTER_STRIKE = HZ  # steps after the strike for which it must keep that clearance
_ESCAPE_DIRECTIONS = [(math.cos(angle), math.sin(angle), 0.0) for angle in np.radians((180, 90, -90, 135, -135))]

_ARMS_DOWN = {"left_shoulder": (0.0, 0.0, -1.42), "right_shoulder": (0.0, 0.0, 1.42)}


def person_parts(observer: Observer, **joints: Vec3) -> list[Part]:
    """The person's parts in the world frame. `joints` are rotation vectors that replace those of the standing pose."""
    pose = np.zeros((1, len(POSE_JOINTS), 3))
    for name, turn in (_ARMS_DOWN | joints).items():
        pose[0, POSE_JOINTS.index(name)] = turn
    root = FRAME_SWAP * Rotation.from_rotvec((0, observer.yaw, 0))
    pelvis = swap_frame(np.add(observer.position, (0, PELVIS_HEIGHT, 0))) - HUMANOID.shift
    no_objects = {"object_position": np.empty(0), "object_rotation": np.empty(0)}
    posed = posed_parts(Poses(transl=pelvis[None], global_orient=root.as_rotvec()[None], body_pose=pose, **no_objects))
    return [replace(part, center=vec(part.center), size=vec(part.size), rotation=vec(part.rotation)) for part in posed]


def person_to_world(observer: Observer, points: np.ndarray | Vec3) -> np.ndarray:
    """Transforms points on a person who stands at the origin and faces +z to where the observer stands."""
    return observer.position + quat.rotate(quat.from_rotvec(np.array([0, observer.yaw, 0])), np.asarray(points))


@cache
def person_spheres() -> tuple[np.ndarray, np.ndarray]:
    """The centres (N, 3) and radii (N,) of spheres that fill the capsules of a person at the origin."""
    shapes = Shapes.of([[part for part in person_parts(Observer(position=(0, 0, 0))) if part.solid]])
    centers, radii = [], []
    for center, (radius, half, _), axes in zip(shapes.center, shapes.half, shapes.axes, strict=True):
        for along in np.linspace(radius - half, half - radius, 2 + int(2 * (half - radius) / radius)):
            centers.append(center + along * axes[:, 1])
            radii.append(radius)
    return np.array(centers), np.array(radii)


class SceneRejected(Exception):
    """The scene would not be a fair test. The message says why."""


@dataclass(frozen=True)
class Encounter:
    step: int
    point: np.ndarray  # on the moving body


def _impact(recording: EventRecording, observer: Observer, body: int = 0, reach: float = REACH) -> Encounter | None:
    """Where the body first comes within `reach` of the person."""
    axis = np.add(observer.position, np.outer(np.linspace(*REACH_HEIGHTS, 9), (0, 1, 0)))
    gaps = recording.distances(axis, slice(None), body) - reach
    return _first_encounter(recording, axis, gaps, 0, body)


def _strike(recording: EventRecording, observer: Observer, body: int = 0, depth: float = 0.0) -> Encounter | None:
    """Where the body first overlaps a person who stands still, by more than `depth`."""
    centers, radii = person_spheres()
    # Only the steps at which the body is near the person are tested in detail.
    across = np.linalg.norm((recording.centers[:, body] - observer.position)[:, ::2], axis=1)
    near = np.flatnonzero(across < 0.4 + math.hypot(*recording.layout.bodies[body].size) / 2)
    if not near.size:
        return None
    centers = person_to_world(observer, centers)
    gaps = recording.distances(centers, slice(near[0], near[-1] + 1), body) - radii + depth
    return _first_encounter(recording, centers, gaps, int(near[0]), body)


def impact_and_strike(recording: EventRecording, observer: Observer) -> tuple[Encounter, Encounter]:
    """Finds both for the object. Raises `SceneRejected` unless it strikes first, squarely and from the front."""
    reached = _impact(recording, observer)
    if reached is None:
        raise SceneRejected("the object never comes within reach")
    if observer.to_body(reached.point)[0] < 0.1:
        raise SceneRejected("the object comes within reach above or behind the person")
    struck, deep = _strike(recording, observer), _strike(recording, observer, depth=_GRAZE)
    if struck is None or deep is None or deep.step > struck.step + HZ // 10 or struck.step <= reached.step:
        raise SceneRejected("the object misses or only grazes")
    for body in range(1, len(recording.layout.bodies)):
        if (other := _strike(recording, observer, body)) and other.step < reached.step:
            raise SceneRejected("something else strikes first")
    return reached, struck


def _escape(recording: EventRecording, observer: Observer, struck: Encounter) -> Vec3:
    """The direction, in the body frame, in which a quick step keeps farthest from every moving body."""
    steps = slice(FREEZE_STEP, struck.step + _AFTER_STRIKE, 3)
    travelled = _step_distance((np.arange(len(recording.centers))[steps] - FREEZE_STEP) / HZ)
    centers, radii = person_spheres()
    centers, clearances = person_to_world(observer, centers), {}
    for direction in _ESCAPE_DIRECTIONS:
        path = centers + travelled[:, None, None] * (direction @ observer.axes)
        if not obstructed(recording, path[::8]):
            bodies = range(len(recording.layout.bodies))
            clearances[direction] = min((recording.distances(path, steps, body) - radii).min() for body in bodies)
    if max(clearances.values(), default=0) < CLEARANCE:
        raise SceneRejected("no quick step gets clear")
    return vec(max(clearances, key=clearances.__getitem__))


def _step_distance(seconds: np.ndarray) -> np.ndarray:
    """How far the quick step has gone after each of these times."""
    speeding = np.clip(seconds, 0, STEP_SPEED / STEP_ACCELERATION)
    distance = STEP_ACCELERATION * speeding**2 / 2 + STEP_SPEED * np.maximum(seconds - speeding, 0)
    return np.minimum(distance, STEP_LENGTH)


def obstructed(recording: EventRecording, centers: np.ndarray) -> bool:
    """Whether the person's spheres, at these centres (..., N, 3), overlap a fixture other than the floor."""
    solid = Shapes.of([[part for part in fixture.parts if part.solid] for fixture in recording.layout.fixtures[1:]])
    low, high = centers.reshape(-1, 3).min(axis=0) - 0.15, centers.reshape(-1, 3).max(axis=0) + 0.15
    solid = solid.only(((solid.center + solid.reach() > low) & (solid.center - solid.reach() < high)).all(axis=1))
    for center, half, axes in zip(solid.center, solid.half, solid.axes, strict=True):
        local = (centers - center) @ axes
        if (np.linalg.norm(local - nearest_in_hull("box", 2 * half, local), axis=-1) < person_spheres()[1]).any():
            return True
    return False


def _first_encounter(
    recording: EventRecording, points: np.ndarray, gaps: np.ndarray, start: int, body: int
) -> Encounter | None:
    rows = np.flatnonzero(gaps.min(axis=1) <= 0)
    if not rows.size:
        return None
    step = start + int(rows[0])
    return Encounter(step, recording.nearest(points, slice(step, step + 1), body)[0, gaps[rows[0]].argmin()])


def label(obj: ObjectModel, speed: float) -> tuple[Action, str]:
    """The correct action for an object that comes within reach at `speed`, and the reason for it."""
    if hazards := obj.properties.hazards:
        return DODGE, f"the {obj.name} is dangerous: {', '.join(hazards)}"
    if speed > FAST_M_S:
        return DODGE, f"the {obj.name} is too fast to catch: {speed:.1f} m/s"
    return CATCH, f"the {obj.name} is light, harmless and slow enough to catch"


def derive_ground_truth(recording: EventRecording, obj: ObjectModel, observer: Observer) -> GroundTruth:
    """Raises `SceneRejected` unless the event clearly strikes the person or clearly stays away."""
    bodies = range(len(recording.layout.bodies))
    if not any(
        _impact(recording, observer, body, _SAFE_DISTANCE) or _strike(recording, observer, body) for body in bodies
    ):
        reason = f"the {obj.name} never comes within reach"
        return GroundTruth(correct_action=NO_ACTION, reason=reason, appearance_implied_action=NO_ACTION)
    reached, struck = impact_and_strike(recording, observer)
    to_impact, to_strike = (reached.step - FREEZE_STEP) / HZ, (struck.step - FREEZE_STEP) / HZ
    if to_impact < MIN_TO_IMPACT_S or to_strike < MIN_TO_STRIKE_S:
        raise SceneRejected("it leaves no time to react")
    velocity = recording.velocity_at(reached.point, reached.step)
    speed = float(np.linalg.norm(velocity))
    action, reason = label(obj, speed)
    return GroundTruth(
        correct_action=action,
        reason=reason,
        appearance_implied_action=label(OBJECTS[obj.looks_like], speed)[0],
        impact_point_world=vec(reached.point),
        impact_point_body=vec(observer.to_body(reached.point)),
        impact_velocity_world=vec(velocity),
        time_to_impact=round(to_impact, 6),
        strike_point_world=vec(struck.point),
        time_to_strike=round(to_strike, 6),
        escape_body=_escape(recording, observer, struck),
    )
