"""The embedded world, on pybullet.

`EmbeddedWorld` is one episode's world, and `EmbeddedPlayback` renders a stored rollout. `BulletPhysics` is the physics
under the controller; it loads the scene, and puts loose objects to sleep while they lie still.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import HUMANOID, LINK_PARTS, BodyModel, UrdfLink, link_frames, to_urdf, unit_meshes
from clawfleet.engine.world.bullet_client import BulletClient, pybullet
from clawfleet.engine.world.camera import (
    EGO_SIZE,
    MAX_DEPTH_M,
    PAPER_CAMERA,
    Camera,
    CameraSettings,
    ego_camera,
    encode_view,
)
from clawfleet.engine.world.config import GRAVITY
from clawfleet.engine.world.controller import Controller, rotation_between
from clawfleet.engine.world.frames import FRAME_SWAP, TargetMotion, object_world_poses, swap_frame
from clawfleet.engine.world.interface import Contact, Poses, Spawn, StepResult, View
from clawfleet.engine.world.render.draw import draw
from clawfleet.engine.world.scene import Scene, SceneObject, Shapes

# The paper's values. The friction of a contact is the product of its two sides'.
STAGE_FRICTION, OBJECT_FRICTION, PELVIS_FRICTION, LINK_FRICTION = 0.8, 1.0, 0.5, 0.4
OBJECT_DAMPING = 0.2

SOLVER_ITERATIONS = 10  # as in Habitat
RAY_REACH = 50.0  # metres above and below the root
OUTSIDE_SIZE = 512  # pixels on a side of a playback's third-person image

# A loose object falls asleep once it has been still for this many checks in a row.
STILL_CHECKS, STEPS_PER_CHECK = 6, 4
STILL_DRIFT = (2e-4,) * 3 + (5e-4,) * 4  # the most that a still pose drifts: metres, then quaternion components

_ZERO, _UNLIMITED = (0.0, 0.0, 0.0), (1e12, 1e12, 1e12)
_ROUNDING = 1e-14  # m/s
_SWAP = tuple(FRAME_SWAP.as_quat().tolist())
_FLAGS = pybullet.URDF_USE_INERTIA_FROM_FILE | pybullet.URDF_USE_IMPLICIT_CYLINDER | pybullet.URDF_IGNORE_VISUAL_SHAPES
_CACHED_OBJECTS = 512  # enough for several houses, since a simulator opens a house's episodes one after another
_BODY_GROUP = 1 << 6  # the first collision group that Bullet leaves free

_Pose = tuple[Sequence[float], Sequence[float], Sequence[Sequence[float]]]


class EmbeddedWorld:
    """Implements `World`: reset it once, step it through chunks, and close it.

    With `contacts` off it lists none. Querying contacts can move a trajectory by millimetres; rendering cannot.
    """

    def __init__(self, scene: Scene, category: str, *, contacts: bool = True, body: BodyModel = HUMANOID) -> None:
        things = scene.objects
        # Groups of parts: the stage, then the objects, then the body's links.
        self._targets = {thing.name: group for group, thing in enumerate(things, 1) if thing.category == category}
        if not self._targets:
            raise ValueError(f"scene {scene.scene_id} has no {category}")
        self._contacts = contacts
        self._shift = swap_frame(body.shift)
        self._physics = BulletPhysics(scene, body.urdf)
        self._controller = Controller(self._physics, body.shift)
        self.timer = self._controller.timer  # where the last chunk's time went
        self._is_reset = False
        self._camera_settings = PAPER_CAMERA

        links = self._physics.links
        self._point_names = (*links, *body.markers)
        self._marker_links = [links.index(link) for link, _ in body.markers.values()]
        self._marker_offsets = np.reshape([offset for _, offset in body.markers.values()], (-1, 3))
        groups = [scene.stage, *(thing.parts for thing in things), *(body.parts.get(link, ()) for link in links)]
        self._shapes = Shapes.visible(groups)
        self._target_shapes = Shapes.of([groups[group] for group in self._targets.values()])
        self._positions = np.array([np.zeros(3), *(thing.position for thing in things), *np.zeros((len(links), 3))])
        self._rotations = np.array([np.eye(3), *(thing.rotation for thing in things), *[np.eye(3)] * len(links)])
        group_of = {thing.name: group for group, thing in enumerate(things, 1)}
        self._loose = [group_of[name] for name in self._physics.loose]
        self._centers = np.reshape([_center_of_mass(things[group - 1]) for group in self._loose], (-1, 3))

    def reset(self, initial_xb_world_75: np.ndarray, camera: CameraSettings = PAPER_CAMERA) -> Spawn:
        if self._is_reset:
            raise RuntimeError("a world is reset once; make a new one for each episode")
        physics, self._camera_settings = self._physics, camera
        poses = self._controller.reset(TargetMotion.of(np.asarray(initial_xb_world_75)[None]))
        self._is_reset = True
        return Spawn(
            poses=poses,
            object_names=physics.loose,
            object_ids=physics.loose_ids,
            targets=tuple(self._targets),
            joint_count=len(physics.joints),
            body_min_y=physics.lowest_point(),
            floor_hits=physics.floor_hits(),
            contacts=physics.contacts(0)[0] if self._contacts else [],
            view=self._view(render=True),
        )

    def step(self, chunk: np.ndarray, *, render: bool = True) -> StepResult:
        """Simulates (15, 75) generated frames. A chunk that is not finite raises ValueError and changes nothing."""
        if not self._is_reset:
            raise RuntimeError("the world has not been reset")
        poses, contacts, pairs = self._controller.step(TargetMotion.of(chunk), contacts=self._contacts)
        return StepResult(poses=poses, contacts=contacts, pairs=pairs, view=self._view(render=render))

    def camera(self) -> Camera:
        """The ego camera as it is now."""
        return self._camera(*self._body_points())

    def close(self) -> None:
        self._physics.close()

    def _body_points(self) -> tuple[np.ndarray, np.ndarray]:
        """The links' origins followed by the markers, and the links' rotations."""
        origins, link_rotations = self._physics.link_poses()
        links = self._marker_links
        markers = origins[links] + quat.rotate(link_rotations[links], self._marker_offsets)
        return np.vstack([origins, markers]), link_rotations

    def _camera(self, points: np.ndarray, link_rotations: np.ndarray) -> Camera:
        left, right, head = map(self._point_names.index, ("left_eye_smplhf", "right_eye_smplhf", "head"))
        return ego_camera(points[left], points[right], quat.to_matrix(link_rotations[head]), self._camera_settings)

    def _view(self, *, render: bool) -> View:
        points, link_rotations = self._body_points()
        origins = points[: len(link_rotations)]
        centers, object_rotations = self._physics.object_poses()
        moving = [*self._loose, *range(-len(origins), 0)]
        self._rotations[moving] = quat.to_matrix(np.vstack([object_rotations, link_rotations]))
        placements = centers - np.einsum("kij,kj->ki", self._rotations[self._loose], self._centers)
        self._positions[moving] = np.vstack([placements, origins])

        encoded, depth, pixels, targets = {"png": None}, None, 0, list(self._targets.values())
        target_boxes = self._target_shapes.placed(self._positions[targets], self._rotations[targets]).boxes()
        self.timer.lap("physics")
        if render:
            shapes = self._shapes.placed(self._positions, self._rotations)
            image, groups, depth = draw(shapes, self._camera(points, link_rotations), self._camera_settings.depth)
            pixels = sum(int(np.count_nonzero(groups == target)) for target in targets)
            self.timer.lap("render")
            encoded = encode_view(image, self._camera_settings)
            self.timer.lap("png")
        forward = self._rotations[-len(origins)][:, 2]
        return View(
            **encoded,
            depth=None if depth is None else np.minimum(depth, MAX_DEPTH_M),
            target_pixels=self._camera_settings.paper_pixels(pixels, EGO_SIZE),
            root=tuple(origins[0].tolist()),
            heading=float(np.arctan2(forward[0], forward[2])),
            body_points=np.vstack([origins[0] - self._shift, points]),
            target_boxes=target_boxes,
        )


class EmbeddedPlayback:
    """Implements `Playback` for a generated house."""

    def __init__(self, scene: Scene, poses: Poses) -> None:
        fixed = [thing for thing in scene.objects if thing.mass is None]
        loose = sorted((thing for thing in scene.objects if thing.mass is not None), key=lambda thing: thing.name)
        links = link_frames(poses, slice(None))
        self.roots = links["pelvis"][0]
        self._head = links["head"][0], links["head"][1].as_matrix()

        self._fixed = Shapes.in_place(scene.stage, fixed)
        groups = [*(thing.parts for thing in loose), *(LINK_PARTS[name] for name in links)]
        self._moving = Shapes.visible(groups)
        unseen = [group for group, name in enumerate(links, len(loose)) if name not in HUMANOID.parts]
        self._seen_by_ego = ~np.isin(self._moving.group, unseen)
        centers, object_rotations = object_world_poses(poses)
        offsets = np.reshape([_center_of_mass(thing) for thing in loose], (-1, 3))
        link_origins = np.stack([origin for origin, _ in links.values()], axis=1)
        link_rotations = np.stack([rotation.as_quat() for _, rotation in links.values()], axis=1)
        self._positions = np.hstack([centers - quat.rotate(object_rotations, offsets), link_origins])
        self._quaternions = np.hstack([object_rotations, link_rotations])

    def views(self, frame: int, eye: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moving = self._moving.placed(self._positions[frame], quat.to_matrix(self._quaternions[frame]))
        origin, turn = (column[frame] for column in self._head)
        left, right = (origin + turn @ HUMANOID.markers[f"{side}_eye_smplhf"][1] for side in ("left", "right"))
        ego = draw(self._fixed.joined(moving.only(self._seen_by_ego)), ego_camera(left, right, turn)).image
        camera = Camera(eye=eye, target=target, width=OUTSIDE_SIZE, height=OUTSIDE_SIZE)
        return ego, draw(self._fixed.joined(moving), camera).image

    def clearance(self, origin: np.ndarray, directions: np.ndarray, limit: float) -> np.ndarray:
        """Treats each part as its box. As in the renderer, a part that contains the origin is ignored."""
        fixed = self._fixed
        starts = np.einsum("nij,ni->nj", fixed.axes, origin - fixed.center)
        gaps = np.linalg.norm(np.maximum(np.abs(starts) - fixed.half, 0), axis=1)
        near = (gaps > 0) & (gaps < limit)
        starts, half, along = starts[near, None], fixed.half[near, None], directions @ fixed.axes[near]
        along = np.copysign(np.maximum(np.abs(along), 1e-12), along)
        middle, reach = -starts / along, half / np.abs(along)
        enter, leave = (middle - reach).max(axis=-1), (middle + reach).min(axis=-1)
        return np.where((enter <= leave) & (enter > 0), enter, limit).min(axis=0, initial=limit)


class BulletPhysics:
    """Implements the controller's `Physics`, and answers the embedded world's questions about the body's links."""

    def __init__(self, scene: Scene, body_urdf: str, client: BulletClient | None = None) -> None:
        """Given a `client`, it loads into that client's simulation and keeps its settings. Otherwise it starts one."""
        if client is None:
            client = BulletClient()
            client.resetSimulation(pybullet.RESET_USE_DISCRETE_DYNAMICS_WORLD)  # the default also steps soft bodies
            client.setPhysicsEngineParameter(numSolverIterations=SOLVER_ITERATIONS, deterministicOverlappingPairs=1)
            client.setGravity(0, -GRAVITY, 0)
        self._client = client
        self._body, self._names, loose = _load_scene(client, scene, body_urdf)
        self._objects = _LooseObjects(client, loose)
        infos = [client.getJointInfo(self._body, link) for link in range(client.getNumJoints(self._body))]
        self._spherical = [info[0] for info in infos if info[2] == pybullet.JOINT_SPHERICAL]
        self.links = ("pelvis", *(info[12].decode() for info in infos))  # Bullet's index of a link is one less
        self.joints = tuple(self.links[link + 1] for link in self._spherical)
        self.loose = tuple(self._names[handle] for handle in loose)
        self.loose_ids = tuple(loose)
        # Any read or write of the body makes Bullet go through all its links, so each is done once a step at most.
        self._pose: _Pose | None = None
        self._velocity: Sequence[float] = _ZERO
        self._bullet_velocity: Sequence[float] = _ZERO  # the velocity as Bullet has it
        self._root_angular: Sequence[float] | None = None  # waiting to be written by the next step
        self._seconds: float | None = None

    def place(self, position: np.ndarray, rotation: np.ndarray, joints: np.ndarray) -> None:
        self._client.resetBasePositionAndOrientation(self._body, position.tolist(), rotation.tolist())
        self._client.resetJointStatesMultiDof(self._body, self._spherical, joints.tolist(), [_ZERO] * len(joints))
        self._pose, self._velocity, self._bullet_velocity = None, _ZERO, _ZERO

    def pose(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        position, rotation, joints = self._current_pose()
        return np.array(position), np.array(rotation), np.array(joints)

    def velocity(self) -> Sequence[float]:
        return self._velocity

    def set_velocity(self, velocity: Sequence[float]) -> None:
        self._velocity = velocity

    def root_rotation_to(self, orient: np.ndarray) -> np.ndarray:
        x, y, z, w = rotation_between(self._current_pose()[1], _SWAP, tuple(orient.tolist()))
        sine = max(math.sqrt(x * x + y * y + z * z), 1e-30)
        scale = math.copysign(2 * np.arctan2(sine, abs(w)) / sine, w)  # by the shorter arc
        return np.array((x * scale, y * scale, z * scale))

    def begin_frame(self, velocity: Sequence[float], root_angular: np.ndarray, joint_angular: np.ndarray) -> None:
        self.set_velocity(velocity)
        self._root_angular = root_angular.tolist()
        joints = self._current_pose()[2]
        self._client.resetJointStatesMultiDof(self._body, self._spherical, joints, joint_angular.tolist())

    def set_motor_targets(self, targets: Sequence[Sequence[float]], gains: Sequence[float]) -> None:
        # With no damping a motor changes its joint's velocity instead of setting it. Only the one-joint call has that.
        # Keywords are slow to parse. After the target: target velocity, force, the two gains, speed limit, damping.
        motor, mode = pybullet.setJointMotorControlMultiDof, pybullet.POSITION_CONTROL
        body, client = self._body, self._client.id
        for link, target, gain in zip(self._spherical, targets, gains, strict=True):
            motor(body, link, mode, target, (), _UNLIMITED, (gain, gain, gain), _ZERO, -1.0, _ZERO, client)

    def step(self, seconds: float) -> None:
        # Gravity cannot be turned off for one body. It pulls every link alike, so a lift of the root cancels it.
        client, (x, y, z) = self._client, self._velocity
        lifted = x, y + GRAVITY * seconds, z
        if self._root_angular is not None:
            client.resetBaseVelocity(self._body, lifted, self._root_angular)
        # Between commands the lift usually just undoes the controller's gravity, and then no write is needed.
        elif math.dist(lifted, self._bullet_velocity) > _ROUNDING:
            client.resetBaseVelocity(self._body, lifted)
        if seconds != self._seconds:
            client.setTimeStep(seconds)
        client.stepSimulation()  # most of its time goes to the body's 57 motor constraints
        self._velocity = self._bullet_velocity = client.getBaseVelocity(self._body)[0]
        self._pose, self._root_angular, self._seconds = None, None, seconds
        self._objects.after_step()

    def object_poses(self) -> tuple[np.ndarray, np.ndarray]:
        return self._objects.poses[:, :3], self._objects.poses[:, 3:]

    def contacts(self, frame: int) -> tuple[list[Contact], list[tuple[int, str, str]]]:
        self._client.performCollisionDetection()
        names = self._names
        rows = [
            Contact(frame, self.links[point[3] + 1], names[point[2]], point[2] in self.loose_ids, point[6][1], point[8])
            for point in self._client.getContactPoints(self._body)
        ]
        return rows, [(frame, names[a], names[b]) for a, b in self._objects.pairs()]

    def link_poses(self) -> tuple[np.ndarray, np.ndarray]:
        """The links' origins and rotations, in the order of `links`."""
        states = self._client.getLinkStates(self._body, range(len(self.links) - 1), computeForwardKinematics=True)
        poses = [self._client.getBasePositionAndOrientation(self._body), *states]
        return np.array([pose[0] for pose in poses]), np.array([pose[1] for pose in poses])

    def lowest_point(self) -> float:
        """The lowest y of the bounding boxes of the body's links."""
        return min(self._client.getAABB(self._body, link - 1)[0][1] for link in range(len(self.links)))

    def floor_hits(self) -> tuple[float, ...]:
        """The height of each upward face on the vertical line through the root, from the top down."""
        x, y, z = self._client.getBasePositionAndOrientation(self._body)[0]
        top = y + RAY_REACH
        hits: list[float] = []
        while True:
            other, _, fraction, point, _ = self._client.rayTest((x, top, z), (x, y - RAY_REACH, z))[0]
            if other < 0:
                return tuple(hits)
            if other != self._body and fraction > 0:  # a ray that starts inside a part may hit it there
                hits.append(point[1])
            top = min(top, point[1]) - 0.002

    def close(self) -> None:
        self._client.close()

    def _current_pose(self) -> _Pose:
        if self._pose is None:
            joints = [state[0] for state in self._client.getJointStatesMultiDof(self._body, self._spherical)]
            position, rotation = self._client.getBasePositionAndOrientation(self._body)
            self._pose = position, rotation, joints
        return self._pose


class _LooseObjects:
    """Tracks the poses of the loose objects, and puts each to sleep while it lies still.

    A sleeping object costs nothing and cannot creep, and Bullet wakes it when something awake comes near. Bullet's own
    rule for falling asleep (under 0.8 m/s for two seconds) would freeze a chair in mid-topple.
    """

    def __init__(self, client: BulletClient, handles: list[int]) -> None:
        self._client = client
        self._handles = handles
        self._steps = 0
        self._rows = self._checked = self._read()
        self._poses = np.reshape(self._rows, (-1, 7))
        self._stale = False
        self._anchors = list(self._rows)  # where each was when it last moved
        self._still_checks = [0] * len(handles)
        self._paired_at = np.empty((0, 7))
        self._pairs: list[tuple[int, int]] = []

    @property
    def poses(self) -> np.ndarray:
        """(K, 7): positions and quaternions. It stays the same array while nothing moves."""
        self._refresh()
        return self._poses

    def after_step(self) -> None:
        self._stale = True
        self._steps += 1
        if self._steps % STEPS_PER_CHECK == 0:
            self._update_sleep()

    def pairs(self) -> list[tuple[int, int]]:
        """The pairs of handles that touch each other. Call it after collision detection."""
        if self.poses is not self._paired_at:
            self._paired_at = self.poses
            touching = {point[1:3] for point in self._client.getContactPoints()}
            self._pairs = sorted({(min(pair), max(pair)) for pair in touching if set(pair).issubset(self._handles)})
        return self._pairs

    def _refresh(self) -> None:
        if self._stale and (rows := self._read()) != self._rows:
            self._rows, self._poses = rows, np.array(rows)
        self._stale = False

    def _update_sleep(self) -> None:
        self._refresh()
        for index, (row, anchor) in enumerate(zip(self._rows, self._anchors, strict=True)):
            checks = self._still_checks[index]
            moved = row != self._checked[index] and any(map(_differ, row, anchor, STILL_DRIFT))
            self._still_checks[index] = 0 if moved else checks + 1
            if moved:
                self._anchors[index] = row
                if checks >= STILL_CHECKS:
                    self._set_activation(index, pybullet.ACTIVATION_STATE_DISABLE_SLEEPING)
            elif checks + 1 == STILL_CHECKS:
                self._set_activation(index, pybullet.ACTIVATION_STATE_ENABLE_SLEEPING)
                self._set_activation(index, pybullet.ACTIVATION_STATE_SLEEP)
        self._checked = self._rows

    def _read(self) -> list[tuple[float, ...]]:
        read, client = pybullet.getBasePositionAndOrientation, self._client.id
        return [operator.add(*read(handle, client)) for handle in self._handles]

    def _set_activation(self, index: int, state: int) -> None:
        self._client.changeDynamics(self._handles[index], -1, activationState=state)


def _differ(a: float, b: float, limit: float) -> bool:
    return abs(a - b) > limit


def _load_scene(client: BulletClient, scene: Scene, body_urdf: str) -> tuple[int, dict[int, str], list[int]]:
    """Returns Bullet's handles: the body's, those of all that can collide with their names, and the loose objects'."""
    client.setPhysicsEngineParameter(enableFileCaching=0)  # the cache is shared by every simulation in the process
    stage = SceneObject(name="stage", category=None, parts=scene.stage, position=(0.0, 0.0, 0.0))
    names, loose = {}, []
    with TemporaryDirectory(prefix="clawfleet-") as temporary:
        folder = Path(temporary)
        for name, text in unit_meshes().items():
            (folder / name).write_text(text)
        for number, thing in enumerate([stage, *sorted(scene.objects, key=lambda thing: thing.name)]):
            if thing.mass is None and not any(part.solid for part in thing.parts):
                continue
            (urdf, position, rotation), path = _object_urdf(thing), folder / f"{number}.urdf"
            path.write_text(urdf)
            # Maximal coordinates make a plain rigid body, which is far cheaper than a multibody of one link.
            handle = client.loadURDF(str(path), position, rotation, useMaximalCoordinates=True, flags=_FLAGS)
            client.changeDynamics(handle, -1, lateralFriction=STAGE_FRICTION if thing is stage else OBJECT_FRICTION)
            names[handle] = thing.name
            if thing.mass is not None:
                client.changeDynamics(handle, -1, linearDamping=OBJECT_DAMPING, angularDamping=OBJECT_DAMPING)
                loose.append(handle)
        (folder / "body.urdf").write_text(body_urdf)
        body = client.loadURDF(str(folder / "body.urdf"), flags=_FLAGS)
    client.changeDynamics(body, -1, lateralFriction=PELVIS_FRICTION, linearDamping=0, angularDamping=0)
    for link in range(client.getNumJoints(body)):
        client.changeDynamics(body, link, lateralFriction=LINK_FRICTION)
    for link in range(-1, client.getNumJoints(body)):  # links never collide with each other, so need not be paired
        client.setCollisionFilterGroupMask(body, link, _BODY_GROUP, ~_BODY_GROUP)
    return body, names, loose


@lru_cache(maxsize=_CACHED_OBJECTS)
def _object_urdf(thing: SceneObject) -> tuple[str, list[float], list[float]]:
    """An object's URDF, with the position and the quaternion at which to load it."""
    center = np.zeros(3) if thing.mass is None else _center_of_mass(thing)
    parts = [replace(part, center=tuple(part.center - center)) for part in thing.parts if part.solid]
    position, rotation = thing.position + thing.rotation @ center, quat.from_rotvec(np.array([0.0, thing.yaw, 0.0]))
    return to_urdf([UrdfLink("base", parts, thing.mass or 0.0)]), position.tolist(), rotation.tolist()


@lru_cache(maxsize=_CACHED_OBJECTS)
def _center_of_mass(thing: SceneObject) -> np.ndarray:
    """The centre of the box around a loose object's solid parts, in the object's frame. Its mass is centred there."""
    solid = [part for part in thing.parts if part.solid]
    if not solid:
        raise ValueError(f"loose object {thing.name!r} has no solid part")
    return Shapes.of([solid]).bounds(0).mean(axis=0)
