"""Putting a scene and a body into a simulation.

The loose objects of a simulation, put to sleep while they lie still.

The physics port on pybullet.

The embedded world: one episode's body and scene, on pybullet.

Drawing stored poses, with no physics.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.body import HUMANOID, LINK_PARTS, BodyModel, UrdfLink, link_frames, to_urdf, unit_meshes
from clawfleet.engine.world.bullet_client import BulletClient, pybullet
from clawfleet.engine.world.camera import Camera, ego_camera, encode_png, encode_thumbnail
from clawfleet.engine.world.config import GRAVITY
from clawfleet.engine.world.controller import Controller, rotation_between
from clawfleet.engine.world.frames import FRAME_SWAP, TargetMotion, object_world_poses, swap_frame
from clawfleet.engine.world.interface import Contact, Poses, Spawn, StepResult, View
from clawfleet.engine.world.render.draw import draw
from clawfleet.engine.world.scene import Scene, SceneObject, Shapes

# The paper's values. The friction of a contact is the product of its two sides'.
STAGE_FRICTION, OBJECT_FRICTION, PELVIS_FRICTION, LINK_FRICTION = 0.8, 1.0, 0.5, 0.4
OBJECT_DAMPING = 0.2

_FLAGS = pybullet.URDF_USE_INERTIA_FROM_FILE | pybullet.URDF_USE_IMPLICIT_CYLINDER | pybullet.URDF_IGNORE_VISUAL_SHAPES
_KEPT_OBJECTS = 512  # those of several houses, since a simulator opens a house's episodes one after another
_BODY_GROUP = 1 << 6  # the first that Bullet leaves free


@dataclass(frozen=True)
class _LoadedScene:
    body: int
    names: dict[int, str]  # of the stage and of every object that has a solid part
    loose: list[int]  # in the order of their names


@lru_cache(maxsize=_KEPT_OBJECTS)
def center_of_mass(thing: SceneObject) -> np.ndarray:
    """The centre of the box around a loose object's solid parts, in the object's frame. Its mass is centred there."""
    solid = [part for part in thing.parts if part.solid]
    if not solid:
        raise ValueError(f"loose object {thing.name!r} has no solid part")
    return Shapes.of([solid]).bounds(0).mean(axis=0)


def _load_scene(client: BulletClient, scene: Scene, body_urdf: str) -> _LoadedScene:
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
            handle = _load_object(client, thing, folder / f"{number}.urdf")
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
    return _LoadedScene(body, names, loose)


def _load_object(client: BulletClient, thing: SceneObject, path: Path) -> int:
    urdf, position, rotation = _describe(thing)
    path.write_text(urdf)
    # Maximal coordinates make a plain rigid body, which is far cheaper than a multibody of one link.
    return client.loadURDF(str(path), position, rotation, useMaximalCoordinates=True, flags=_FLAGS)


@lru_cache(maxsize=_KEPT_OBJECTS)
def _describe(thing: SceneObject) -> tuple[str, list[float], list[float]]:
    """Its URDF, and where that is placed."""
    center = np.zeros(3) if thing.mass is None else center_of_mass(thing)
    parts = [replace(part, center=tuple(part.center - center)) for part in thing.parts if part.solid]
    position, rotation = thing.position + thing.rotation @ center, quat.from_rotvec(np.array([0.0, thing.yaw, 0.0]))
    return to_urdf([UrdfLink("base", parts, thing.mass or 0.0)]), position.tolist(), rotation.tolist()


STILL = (2e-4,) * 3 + (5e-4,) * 4  # the most that a still pose drifts: metres, then quaternion components
STEPS_PER_CHECK = 4
STILL_CHECKS = 6


class LooseObjects:
    """A sleeping object costs nothing and cannot creep. Bullet wakes it when something awake comes near.

    Bullet's own rule for falling asleep (under 0.8 m/s for two seconds) would freeze a chair in mid-topple.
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

    def stepped(self) -> None:
        """Call after each step."""
        self._stale = True
        self._steps += 1
        if self._steps % STEPS_PER_CHECK == 0:
            self._check()

    def pairs(self) -> list[tuple[int, int]]:
        """The handles of those that touch each other, after a collision pass."""
        if self.poses is not self._paired_at:
            self._paired_at = self.poses
            touching = {point[1:3] for point in self._client.getContactPoints()}
            self._pairs = sorted({(min(pair), max(pair)) for pair in touching if set(pair).issubset(self._handles)})
        return self._pairs

    def _refresh(self) -> None:
        if self._stale and (rows := self._read()) != self._rows:
            self._rows, self._poses = rows, np.array(rows)
        self._stale = False

    def _check(self) -> None:
        self._refresh()
        for index, (row, anchor) in enumerate(zip(self._rows, self._anchors, strict=True)):
            checks = self._still_checks[index]
            moved = row != self._checked[index] and any(map(_apart, row, anchor, STILL))
            self._still_checks[index] = 0 if moved else checks + 1
            if moved:
                self._anchors[index] = row
                if checks >= STILL_CHECKS:
                    self._set(index, pybullet.ACTIVATION_STATE_DISABLE_SLEEPING)
            elif checks + 1 == STILL_CHECKS:
                self._set(index, pybullet.ACTIVATION_STATE_ENABLE_SLEEPING)
                self._set(index, pybullet.ACTIVATION_STATE_SLEEP)
        self._checked = self._rows

    def _read(self) -> list[tuple[float, ...]]:
        read, client = pybullet.getBasePositionAndOrientation, self._client.id
        return [operator.add(*read(handle, client)) for handle in self._handles]

    def _set(self, index: int, state: int) -> None:
        self._client.changeDynamics(self._handles[index], -1, activationState=state)


def _apart(a: float, b: float, limit: float) -> bool:
    return abs(a - b) > limit


SOLVER_ITERATIONS = 10  # Habitat's
RAY_REACH = 50.0  # metres above and below the root

_NONE = (0.0, 0.0, 0.0)
_ROUNDING = 1e-14  # m/s
_UNLIMITED = (1e12, 1e12, 1e12)
_SWAP = tuple(FRAME_SWAP.as_quat().tolist())

_Pose = tuple[Sequence[float], Sequence[float], Sequence[Sequence[float]]]


class BulletPhysics:
    """Implements `Physics`, and answers the embedded world's questions about the body's links."""

    def __init__(self, scene: Scene, body_urdf: str, client: BulletClient | None = None) -> None:
        """Given a `client`, it joins the simulation that is under way there, and keeps that one's settings."""
        if client is None:
            client = BulletClient()
            client.resetSimulation(pybullet.RESET_USE_DISCRETE_DYNAMICS_WORLD)  # the default also steps soft bodies
            client.setPhysicsEngineParameter(numSolverIterations=SOLVER_ITERATIONS, deterministicOverlappingPairs=1)
            client.setGravity(0, -GRAVITY, 0)
        self._client = client
        self._loaded = _load_scene(client, scene, body_urdf)
        self._body = self._loaded.body
        self._objects = LooseObjects(client, self._loaded.loose)
        infos = [client.getJointInfo(self._body, link) for link in range(client.getNumJoints(self._body))]
        self._spherical = [info[0] for info in infos if info[2] == pybullet.JOINT_SPHERICAL]
        self.links = ("pelvis", *(info[12].decode() for info in infos))  # Bullet's index of a link is one less
        self.joints = tuple(self.links[link + 1] for link in self._spherical)
        self.loose = tuple(self._loaded.names[handle] for handle in self._loaded.loose)
        self.loose_ids = tuple(self._loaded.loose)
        # Any read or write of the body makes Bullet go through all its links, so each is done once a step at most.
        self._pose: _Pose | None = None
        self._velocity: Sequence[float] = _NONE
        self._held: Sequence[float] = _NONE  # the velocity as Bullet has it
        self._root_spin: Sequence[float] | None = None  # until it is written
        self._seconds: float | None = None

    def place(self, position: np.ndarray, rotation: np.ndarray, joints: np.ndarray) -> None:
        self._client.resetBasePositionAndOrientation(self._body, position.tolist(), rotation.tolist())
        self._client.resetJointStatesMultiDof(self._body, self._spherical, joints.tolist(), [_NONE] * len(joints))
        self._pose, self._velocity, self._held = None, _NONE, _NONE

    def pose(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        position, rotation, joints = self._present()
        return np.array(position), np.array(rotation), np.array(joints)

    def velocity(self) -> Sequence[float]:
        return self._velocity

    def set_velocity(self, velocity: Sequence[float]) -> None:
        self._velocity = velocity

    def root_turn(self, orient: np.ndarray) -> np.ndarray:
        x, y, z, w = rotation_between(self._present()[1], _SWAP, tuple(orient.tolist()))
        sine = max(math.sqrt(x * x + y * y + z * z), 1e-30)
        scale = math.copysign(2 * np.arctan2(sine, abs(w)) / sine, w)  # by the shorter arc
        return np.array((x * scale, y * scale, z * scale))

    def begin_frame(self, velocity: Sequence[float], root_spin: np.ndarray, joint_spins: np.ndarray) -> None:
        self.set_velocity(velocity)
        self._root_spin = root_spin.tolist()
        self._client.resetJointStatesMultiDof(self._body, self._spherical, self._present()[2], joint_spins.tolist())

    def drive(self, targets: Sequence[Sequence[float]], gains: Sequence[float]) -> None:
        # With no damping a motor changes its joint's velocity instead of setting it. Only the one-joint call has that.
        # Keywords are slow to parse. After the target: target velocity, force, the two gains, speed limit, damping.
        motor, mode = pybullet.setJointMotorControlMultiDof, pybullet.POSITION_CONTROL
        body, client = self._body, self._client.id
        for link, target, gain in zip(self._spherical, targets, gains, strict=True):
            motor(body, link, mode, target, (), _UNLIMITED, (gain, gain, gain), _NONE, -1.0, _NONE, client)

    def step(self, seconds: float) -> None:
        # Gravity cannot be turned off for one body. It pulls every link alike, so a lift of the root cancels it.
        client, (x, y, z) = self._client, self._velocity
        lifted = x, y + GRAVITY * seconds, z
        if self._root_spin is not None:
            client.resetBaseVelocity(self._body, lifted, self._root_spin)
        elif math.dist(lifted, self._held) > _ROUNDING:  # between commands, the lift only undoes the controller's pull
            client.resetBaseVelocity(self._body, lifted)
        if seconds != self._seconds:
            client.setTimeStep(seconds)
        client.stepSimulation()
        self._velocity = self._held = client.getBaseVelocity(self._body)[0]
        self._pose, self._root_spin, self._seconds = None, None, seconds
        self._objects.stepped()

    def object_poses(self) -> tuple[np.ndarray, np.ndarray]:
        return self._objects.poses[:, :3], self._objects.poses[:, 3:]

    def contacts(self, frame: int) -> tuple[list[Contact], list[tuple[int, str, str]]]:
        self._client.performCollisionDetection()
        names = self._loaded.names
        rows = [
            Contact(frame, self.links[point[3] + 1], names[point[2]], point[2] in self.loose_ids, point[6][1], point[8])
            for point in self._client.getContactPoints(self._body)
        ]
        return rows, [(frame, names[a], names[b]) for a, b in self._objects.pairs()]

    def link_poses(self) -> tuple[np.ndarray, np.ndarray]:
        """Origins and rotations, in the order of `links`."""
        states = self._client.getLinkStates(self._body, range(len(self.links) - 1), computeForwardKinematics=True)
        poses = [self._client.getBasePositionAndOrientation(self._body), *states]
        return np.array([pose[0] for pose in poses]), np.array([pose[1] for pose in poses])

    def lowest_point(self) -> float:
        """Of the boxes around the body's links."""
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

    def _present(self) -> _Pose:
        if self._pose is None:
            joints = [state[0] for state in self._client.getJointStatesMultiDof(self._body, self._spherical)]
            position, rotation = self._client.getBasePositionAndOrientation(self._body)
            self._pose = position, rotation, joints
        return self._pose


class EmbeddedWorld:
    """Reset it once, play chunks, and close it. Its readings depend on its inputs alone.

    With `contacts` off it lists none. Looking for them can move a trajectory by millimetres; rendering cannot.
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
        self.watch = self._controller.watch  # the stages of the last chunk
        self._placed = False

        links = self._physics.links
        self._point_names = (*links, *body.markers)
        self._carriers = [links.index(link) for link, _ in body.markers.values()]
        self._offsets = np.reshape([offset for _, offset in body.markers.values()], (-1, 3))
        groups = [scene.stage, *(thing.parts for thing in things), *(body.parts.get(link, ()) for link in links)]
        self._shapes = Shapes.of([[part for part in group if part.visible] for group in groups])
        self._target_shapes = Shapes.of([groups[group] for group in self._targets.values()])
        self._positions = np.array([np.zeros(3), *(thing.position for thing in things), *np.zeros((len(links), 3))])
        self._rotations = np.array([np.eye(3), *(thing.rotation for thing in things), *[np.eye(3)] * len(links)])
        group_of = {thing.name: group for group, thing in enumerate(things, 1)}
        self._loose = [group_of[name] for name in self._physics.loose]
        self._centers = np.reshape([center_of_mass(things[group - 1]) for group in self._loose], (-1, 3))

    def reset(self, initial_xb_world_75: np.ndarray) -> Spawn:
        if self._placed:
            raise RuntimeError("a world is reset once; make a new one for each episode")
        physics = self._physics
        poses = self._controller.reset(TargetMotion.of(np.asarray(initial_xb_world_75)[None]))
        self._placed = True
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
        """Follow (15, 75) generated frames. A chunk that is not finite raises ValueError and changes nothing."""
        if not self._placed:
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
        origins, turns = self._physics.link_poses()
        return np.vstack([origins, origins[self._carriers] + quat.rotate(turns[self._carriers], self._offsets)]), turns

    def _camera(self, points: np.ndarray, turns: np.ndarray) -> Camera:
        left, right, head = map(self._point_names.index, ("left_eye_smplhf", "right_eye_smplhf", "head"))
        return ego_camera(points[left], points[right], quat.to_matrix(turns[head]))

    def _view(self, *, render: bool) -> View:
        points, turns = self._body_points()
        origins = points[: len(turns)]
        centers, spins = self._physics.object_poses()
        moving = [*self._loose, *range(-len(origins), 0)]
        self._rotations[moving] = quat.to_matrix(np.vstack([spins, turns]))
        placements = centers - np.einsum("kij,kj->ki", self._rotations[self._loose], self._centers)
        self._positions[moving] = np.vstack([placements, origins])

        png, thumbnail, pixels, targets = None, None, 0, list(self._targets.values())
        target_boxes = self._target_shapes.placed(self._positions[targets], self._rotations[targets]).boxes()
        self.watch.lap("physics")
        if render:
            image, groups = draw(self._shapes.placed(self._positions, self._rotations), self._camera(points, turns))
            pixels = sum(int(np.count_nonzero(groups == target)) for target in targets)
            self.watch.lap("render")
            png, thumbnail = encode_png(image), encode_thumbnail(image)
            self.watch.lap("png")
        forward = self._rotations[-len(origins)][:, 2]
        return View(
            png=png,
            thumbnail=thumbnail,
            target_pixels=pixels,
            root=tuple(origins[0].tolist()),
            heading=float(np.arctan2(forward[0], forward[2])),
            body_points=np.vstack([origins[0] - self._shift, points]),
            target_boxes=target_boxes,
        )


OUTSIDE_SIZE = 512


class EmbeddedPlayback:
    def __init__(self, scene: Scene, poses: Poses) -> None:
        fixed = [thing for thing in scene.objects if thing.mass is None]
        loose = sorted((thing for thing in scene.objects if thing.mass is not None), key=lambda thing: thing.name)
        links = link_frames(poses, slice(None))
        self.roots = links["pelvis"][0]
        self._head = links["head"][0], links["head"][1].as_matrix()

        groups = [scene.stage, *(thing.parts for thing in fixed)]
        self._fixed = Shapes.of([[part for part in group if part.visible] for group in groups]).placed(
            np.array([np.zeros(3), *(thing.position for thing in fixed)]),
            np.array([np.eye(3), *(thing.rotation for thing in fixed)]),
        )
        groups = [*(thing.parts for thing in loose), *(LINK_PARTS[name] for name in links)]
        self._moving = Shapes.of([[part for part in group if part.visible] for group in groups])
        unseen = [group for group, name in enumerate(links, len(loose)) if name not in HUMANOID.parts]
        self._seen_by_ego = ~np.isin(self._moving.group, unseen)
        centers, spins = object_world_poses(poses)
        origins = centers - quat.rotate(spins, np.reshape([center_of_mass(thing) for thing in loose], (-1, 3)))
        self._positions = np.hstack([origins, np.stack([origin for origin, _ in links.values()], axis=1)])
        self._spins = np.hstack([spins, np.stack([turn.as_quat() for _, turn in links.values()], axis=1)])

    def views(self, frame: int, eye: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        moving = self._moving.placed(self._positions[frame], quat.to_matrix(self._spins[frame]))
        origin, turn = (column[frame] for column in self._head)
        left, right = (origin + turn @ HUMANOID.markers[f"{side}_eye_smplhf"][1] for side in ("left", "right"))
        ego, _ = draw(self._fixed.joined(moving.only(self._seen_by_ego)), ego_camera(left, right, turn))
        camera = Camera(eye=eye, target=target, width=OUTSIDE_SIZE, height=OUTSIDE_SIZE)
        return ego, draw(self._fixed.joined(moving), camera)[0]

    def clearance(self, origin: np.ndarray, directions: np.ndarray, most: float) -> np.ndarray:
        """Each part counts as its box. One that holds the origin is passed through, as it is by the renderer."""
        fixed = self._fixed
        starts = np.einsum("nij,ni->nj", fixed.axes, origin - fixed.center)
        gaps = np.linalg.norm(np.maximum(np.abs(starts) - fixed.half, 0), axis=1)
        near = (gaps > 0) & (gaps < most)
        starts, half, along = starts[near, None], fixed.half[near, None], directions @ fixed.axes[near]
        along = np.copysign(np.maximum(np.abs(along), 1e-12), along)
        middle, reach = -starts / along, half / np.abs(along)
        enter, leave = (middle - reach).max(axis=-1), (middle + reach).min(axis=-1)
        return np.where((enter <= leave) & (enter > 0), enter, most).min(axis=0, initial=most)
