"""A scene's physical layout, its simulation in Bullet at 240 Hz, and a recording of that simulation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.bullet_client import BulletClient, pybullet
from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.config import GRAVITY
from clawfleet.engine.world.scene import Part, Shapes, Vec3
from clawfleet.react.spec import VersionedModel, read_versioned
from clawfleet.utils.machine import free_memory, usable_cpus
from clawfleet.utils.pool import WorkerPool
from clawfleet.utils.strict_model import StrictModel

HZ = 240
SOLVER_ITERATIONS = 30
OBJECT_GROUP = 1  # pixel groups in a rendering: 0 is the fixtures, then come the bodies, then any extra parts

_WORKER_BYTES = 500 << 20  # the memory of a process that simulates and renders scenes
_Z_TO_Y = (-(0.5**0.5), 0.0, 0.0, 0.5**0.5)  # Bullet's cylinders stand along z

ZERO = (0.0, 0.0, 0.0)
Hull = Literal["box", "cylinder", "sphere"]  # a cylinder stands along y


class Fixture(StrictModel):
    """Something that never moves, in the world frame. Its solid parts collide as boxes."""

    name: str
    parts: tuple[Part, ...]
    friction: float = 0.8  # a contact's friction is the product of its two sides', and so is its restitution
    restitution: float = 0.3


class Tie(StrictModel):
    """A point of a body that is pinned to its starting position. Two ties make a hinge."""

    point: Vec3  # in the body's frame
    until_s: float | None = None  # when the pin breaks


class MovingBody(StrictModel):
    """A rigid body. It collides as one hull of even density, centred on its frame. Its parts are only drawn."""

    name: str
    parts: tuple[Part, ...]
    hull: Hull
    size: Vec3
    mass: Annotated[float, Field(gt=0)]
    friction: float
    restitution: float
    position: Vec3
    rotation: Vec3 = ZERO  # rotation vector
    velocity: Vec3 = ZERO
    spin: Vec3 = ZERO  # rad/s, about the world's axes
    start_s: float = 0.0  # it is held still until then
    ties: tuple[Tie, ...] = ()


class SceneLayout(VersionedModel):
    """`layout.json`: all that is needed to simulate a scene, so that a stored set survives changes to the generator."""

    fixtures: Annotated[tuple[Fixture, ...], Field(min_length=1)]  # the first is the floor
    bodies: Annotated[tuple[MovingBody, ...], Field(min_length=1)]  # the ground truth is about the first
    true_bounces: bool = False  # False in the oldest sets, where resolving an overlap adds to a bounce


def read_layout(folder: Path) -> SceneLayout:
    return read_versioned(folder / "layout.json", SceneLayout, "scene layout")


class SceneSimulation:
    """A layout built in a Bullet world of its own, as a context manager. The same layout always gives the same motion.

    Code that steps `client` itself must call `tick` before each step of 1/HZ seconds.
    """

    def __init__(self, layout: SceneLayout) -> None:
        self.layout, self.steps = layout, 0
        self.client = client = BulletClient()
        client.resetSimulation(pybullet.RESET_USE_DISCRETE_DYNAMICS_WORLD)
        client.setGravity(0, -GRAVITY, 0)
        client.setPhysicsEngineParameter(
            fixedTimeStep=1 / HZ, numSolverIterations=SOLVER_ITERATIONS, deterministicOverlappingPairs=1
        )
        client.setPhysicsEngineParameter(useSplitImpulse=1)
        if layout.true_bounces:  # by default Bullet splits only beyond 4 cm; pybullet ignores a negative threshold
            client.setPhysicsEngineParameter(splitImpulsePenetrationThreshold=0)
        self.names: dict[int, str] = {}  # by Bullet's handle: the name of each solid part's fixture, and of each body
        for fixture in layout.fixtures:
            for part in (part for part in fixture.parts if part.solid):
                handle = self._add(self._collision_shape("box", part.size), 0.0, part.center, part.rotation)
                client.changeDynamics(handle, -1, lateralFriction=fixture.friction, restitution=fixture.restitution)
                self.names[handle] = fixture.name
        self.bodies = [self._add_body(body) for body in layout.bodies]  # handles
        self.object = self.bodies[0]
        self._breaks: dict[int, list[int]] = {}  # the constraints that break at each step
        for handle, body in zip(self.bodies, layout.bodies, strict=True):
            self.names[handle] = body.name
            self._add_ties(handle, body)
        self._starts = [round(body.start_s * HZ) for body in layout.bodies]
        self._last_start = max(self._starts)

    def __enter__(self) -> "SceneSimulation":
        return self

    def __exit__(self, *error: object) -> None:
        self.client.close()

    def tick(self) -> None:
        """Breaks the ties and starts the bodies that are due at this step, and counts the step."""
        for constraint in self._breaks.pop(self.steps, ()):
            self.client.removeConstraint(constraint)
        if self.steps <= self._last_start:
            for handle, body, start in zip(self.bodies, self.layout.bodies, self._starts, strict=True):
                if self.steps < start:  # hold it still by cancelling this step's gravity
                    self.client.resetBaseVelocity(handle, (0, GRAVITY / HZ, 0), ZERO)
                elif self.steps == start:
                    self.client.resetBaseVelocity(handle, body.velocity, body.spin)
        self.steps += 1

    def step(self) -> None:
        self.tick()
        self.client.stepSimulation()

    def run_to(self, seconds: float) -> None:
        while self.steps < round(seconds * HZ):
            self.step()

    def poses(self) -> tuple[np.ndarray, np.ndarray]:
        """The bodies' centres (K, 3) and quaternions (K, 4)."""
        centers, rotations = zip(*map(self.client.getBasePositionAndOrientation, self.bodies), strict=True)
        return np.array(centers), np.array(rotations)

    def draw(self, camera: Camera, extra: Sequence[Part] = ()) -> tuple[np.ndarray, np.ndarray]:
        """The RGB image and each pixel's group, with `extra` parts (in the world frame) such as a posed humanoid."""
        from clawfleet.engine.world.render.draw import draw  # Numba is slow to import

        centers, rotations = self.poses()
        shapes = self._shapes.placed(np.vstack([ZERO, centers]), np.array([np.eye(3), *quat.to_matrix(rotations)]))
        return draw(shapes.joined(Shapes.of([[part for part in extra if part.visible]])), camera)[:2]

    def _collision_shape(self, hull: Hull, size: Vec3) -> int:
        create, (width, height, _) = self.client.createCollisionShape, size
        if hull == "box":
            return create(pybullet.GEOM_BOX, halfExtents=[side / 2 for side in size])
        if hull == "sphere":
            return create(pybullet.GEOM_SPHERE, radius=width / 2)
        return create(pybullet.GEOM_CYLINDER, radius=width / 2, height=height, collisionFrameOrientation=_Z_TO_Y)

    @cached_property
    def _shapes(self) -> Shapes:
        fixed = [part for fixture in self.layout.fixtures for part in fixture.parts]
        groups = [fixed, *(body.parts for body in self.layout.bodies)]
        return Shapes.of([[part for part in group if part.visible] for group in groups])

    def _add(self, shape: int, mass: float, position: Vec3, rotation: Vec3) -> int:
        return self.client.createMultiBody(mass, shape, -1, position, quaternion(rotation), useMaximalCoordinates=True)

    def _add_body(self, body: MovingBody) -> int:
        handle = self._add(self._collision_shape(body.hull, body.size), body.mass, body.position, body.rotation)
        self.client.changeDynamics(
            handle,
            -1,
            lateralFriction=body.friction,
            restitution=body.restitution,
            linearDamping=0,
            angularDamping=0,
            mass=body.mass,  # without it, setting the inertia zeroes the mass
            localInertiaDiagonal=inertia(body),
        )
        return handle

    def _add_ties(self, handle: int, body: MovingBody) -> None:
        for tie in body.ties:
            pin = body.position + quat.rotate(np.array(quaternion(body.rotation)), np.array(tie.point))
            anchor = self._add(-1, 0.0, tuple(pin), ZERO)
            joint = pybullet.JOINT_POINT2POINT
            constraint = self.client.createConstraint(handle, -1, anchor, -1, joint, ZERO, tie.point, ZERO)
            if tie.until_s is not None:
                self._breaks.setdefault(round(tie.until_s * HZ), []).append(constraint)


def quaternion(rotation: Vec3) -> Any:
    return quat.from_rotvec(np.array(rotation, float)).tolist()


def inertia(body: MovingBody) -> Vec3:
    """The diagonal of the inertia tensor, about the hull's own axes."""
    x, y, z = (body.mass * side * side for side in body.size)
    if body.hull == "sphere":
        return x / 10, x / 10, x / 10
    if body.hull == "cylinder":
        return x / 16 + y / 12, x / 8, x / 16 + y / 12
    return (y + z) / 12, (x + z) / 12, (x + y) / 12


def vec(values: Sequence[float] | np.ndarray) -> Vec3:
    """Rounds a vector to a micrometre, which keeps the files short."""
    x, y, z = (round(float(value), 6) + 0.0 for value in values)
    return x, y, z


def nearest_in_hull(hull: Hull, size: Vec3 | np.ndarray, points: np.ndarray) -> np.ndarray:
    """The hull's nearest point to each of `points`, in the hull's frame. A point inside is its own nearest."""
    half = np.divide(size, 2)
    if hull == "box":
        return np.clip(points, -half, half)
    round_part = points * (1, hull == "sphere", 1)
    nearest = round_part * half[0] / np.maximum(quat.length(round_part), half[0])
    return nearest + np.clip(points - round_part, -half, half)


@dataclass(frozen=True)
class EventRecording:
    """A layout's motion with no person in it. Row i holds the state of each of the K bodies after i steps."""

    layout: SceneLayout
    centers: np.ndarray  # (T, K, 3)
    rotations: np.ndarray  # (T, K, 4)
    axes: np.ndarray  # (T, K, 3, 3)
    velocities: np.ndarray  # (T, K, 3)
    spins: np.ndarray  # (T, K, 3)
    touches: dict[str, int]  # the step at which the object first touches each fixture or body, by name

    def nearest(self, points: np.ndarray, steps: slice, body: int = 0) -> np.ndarray:
        """(steps, N, 3): the body's nearest point to each of `points`, (N, 3) or (steps, N, 3)."""
        center, axes, shape = self.centers[steps, body, None], self.axes[steps, body], self.layout.bodies[body]
        return center + nearest_in_hull(shape.hull, shape.size, (points - center) @ axes) @ axes.swapaxes(1, 2)

    def distances(self, points: np.ndarray, steps: slice, body: int = 0) -> np.ndarray:
        """(steps, N): the distance from the body to each of `points`."""
        return np.linalg.norm(self.nearest(points, steps, body) - points, axis=-1)

    def corners(self, steps: slice, body: int = 0) -> np.ndarray:
        """(steps, 8, 3): the corners of the box around the body's hull."""
        signs = np.array([(x, y, z) for x in (-0.5, 0.5) for y in (-0.5, 0.5) for z in (-0.5, 0.5)])
        offsets = signs * self.layout.bodies[body].size @ self.axes[steps, body].swapaxes(1, 2)
        return self.centers[steps, body, None] + offsets

    def velocity_at(self, point: np.ndarray, step: int) -> np.ndarray:
        return self.velocities[step, 0] + np.cross(self.spins[step, 0], point - self.centers[step, 0])

    def starting_at(self, step: int) -> SceneLayout:
        """The layout of the same event from `step` on. For a negative step, every body first waits that long."""
        seconds, bodies = step / HZ, []
        for k, body in enumerate(self.layout.bodies):
            ties = [tie for tie in body.ties if tie.until_s is None or round(tie.until_s * HZ) > step]
            ties = [tie.model_copy(update={"until_s": tie.until_s and tie.until_s - seconds}) for tie in ties]
            state = {"start_s": -seconds} if step <= 0 else self._state(step, k)
            bodies.append(body.model_copy(update={"ties": tuple(ties), **state}))
        return self.layout.model_copy(update={"bodies": tuple(bodies)})

    def _state(self, step: int, body: int) -> dict[str, Vec3]:
        return {
            "position": vec(self.centers[step, body]),
            "rotation": vec(quat.to_rotvec(self.rotations[step, body])),
            "velocity": vec(self.velocities[step, body]),
            "spin": vec(self.spins[step, body]),
        }


def record(layout: SceneLayout, seconds: float) -> EventRecording:
    rows = []
    touches: dict[str, int] = {}
    with SceneSimulation(layout) as sim:
        client = sim.client
        for step in range(round(seconds * HZ) + 1):
            for handle in sim.bodies:
                center, rotation = client.getBasePositionAndOrientation(handle)
                velocity, spin = client.getBaseVelocity(handle)
                rows.append((*center, *rotation, *velocity, *spin))
            sim.step()
            for contact in client.getContactPoints(sim.object):
                if contact[9] > 0:  # the normal force
                    touches.setdefault(sim.names[contact[2]], step)
    states = np.reshape(rows, (-1, len(layout.bodies), 13))
    centers, rotations, velocities, spins = np.split(states, [3, 7, 10], axis=-1)
    return EventRecording(layout, centers, rotations, quat.to_matrix(rotations), velocities, spins, touches)


def scene_workers(scenes: int, serial: bool) -> WorkerPool:
    """A pool for simulating that many scenes, as large as the cores and the free memory allow."""
    return WorkerPool(0 if serial else max(1, min(usable_cpus(), free_memory() // _WORKER_BYTES, scenes)))
