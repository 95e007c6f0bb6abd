"""The physics port on patched habitat-sim.

The Habitat world: one episode's physics, and a studio that it may share.

Habitat in one process: its GL context, a studio for each live scene, and physics for each episode.

Use it from one thread, which the GL context is bound to.

Stored poses drawn in a studio, whose physics is never stepped.
"""

import ctypes
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.ports import EpisodeError, FleetError
from clawfleet.engine.skeleton import POSE_JOINTS
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.camera import encode_png, encode_thumbnail
from clawfleet.engine.world.config import BUILD_ADVICE, GRAVITY, HabitatSetup
from clawfleet.engine.world.controller import Controller
from clawfleet.engine.world.frames import FRAME_SWAP, TargetMotion, object_world_poses, swap_frame
from clawfleet.engine.world.habitat.scene import (
    NO_SCENE,
    HabitatRenderer,
    HabitatScene,
    TemplateCatalogue,
    camera_spec,
    habitat_sim,
    mn,
    new_simulator,
    read_dataset,
)
from clawfleet.engine.world.interface import Contact, Poses, Spawn, StepResult, View

_ZERO = mn.Vector3()
_SWAP = mn.Matrix4.from_(mn.Matrix3(FRAME_SWAP.as_matrix()), _ZERO)


class HabitatPhysics:
    """Implements `Physics`. Every write rounds to float32."""

    def __init__(self, stage: HabitatScene) -> None:
        self._sim, self._body = stage.sim, stage.body
        self.joints = tuple(stage.links)
        self.loose = tuple(stage.loose)
        self._objects = list(stage.loose.values())
        self._weights = [mn.Vector3(0, -GRAVITY, 0) * thing.mass for thing in self._objects]
        self._loose_ids = {thing.object_id for thing in self._objects}
        self._names = {thing.object_id: name for name, thing in stage.objects.items()} | {habitat_sim.stage_id: "stage"}
        self._parts = {link: self._body.get_link_name(link) for link in range(-1, len(self.joints))}
        self._motors = {link: motor for motor, link in self._body.existing_joint_motor_ids.items()}
        self._settings = habitat_sim.physics.JointMotorSettings(
            spherical_position_target=mn.Quaternion(),
            position_gain=0.0,
            spherical_velocity_target=_ZERO,
            velocity_gain=0.0,
            max_impulse=np.inf,
        )

    def place(self, position: np.ndarray, rotation: np.ndarray, joints: np.ndarray) -> None:
        *axis, scalar = rotation.tolist()
        self._body.translation = mn.Vector3(*position.tolist())
        self._body.rotation = mn.Quaternion(mn.Vector3(*axis), scalar)
        self._body.joint_positions = joints.ravel().tolist()

    def pose(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        body = self._body
        return (
            np.array(xyz(body.translation)),
            np.array(_xyzw(body.rotation)),
            np.reshape(body.joint_positions, (-1, 4)),
        )

    def velocity(self) -> Sequence[float]:
        return xyz(self._body.root_linear_velocity)

    def set_velocity(self, velocity: Sequence[float]) -> None:
        self._body.root_linear_velocity = mn.Vector3(*velocity)

    def root_turn(self, orient: np.ndarray) -> np.ndarray:
        # Both matrices come from Magnum, in float32: their rounding is part of the recorded trajectories.
        vector = mn.Vector3(*orient.tolist())
        angle = vector.length()
        turn = mn.Quaternion.rotation(mn.Rad(angle), vector.normalized()) if angle else mn.Quaternion()
        wanted = (_SWAP @ mn.Matrix4.from_(turn.to_matrix(), _ZERO)).rotation()
        present = self._body.transformation.rotation()
        return Rotation.from_matrix(np.array(wanted, float) @ np.array(present, float).T).as_rotvec()

    def begin_frame(self, velocity: Sequence[float], root_spin: np.ndarray, joint_spins: np.ndarray) -> None:
        self._sim.set_gravity(_ZERO)  # also wakes every body, so that nothing ever sleeps
        self.set_velocity(velocity)
        self._body.root_angular_velocity = mn.Vector3(*root_spin.tolist())
        self._body.joint_velocities = joint_spins.ravel().tolist()

    def drive(self, targets: Sequence[Sequence[float]], gains: Sequence[float]) -> None:
        settings, update = self._settings, self._body.update_joint_motor
        target = settings.spherical_position_target  # a view, which is quicker to change than to replace
        for link, ((x, y, z, w), gain) in enumerate(zip(targets, gains, strict=True)):
            if gain > 0:
                target.vector, target.scalar = mn.Vector3(x, y, z), w
                settings.position_gain = gain
                update(self._motors[link], settings)
            elif link in self._motors:  # even with no gain a motor would resist contacts
                self._body.remove_joint_motor(self._motors.pop(link))

    def step(self, seconds: float) -> None:
        for thing, weight in zip(self._objects, self._weights, strict=True):
            thing.apply_force(weight, _ZERO)  # lasts one step
        self._sim.step_physics(seconds)

    def object_poses(self) -> tuple[np.ndarray, np.ndarray]:
        floats = b"".join([vector for thing in self._objects for vector in (thing.translation, thing.rotation.xyzw)])
        poses = np.frombuffer(floats, np.float32).reshape(-1, 7).astype(float)
        return poses[:, :3], poses[:, 3:]

    def contacts(self, frame: int) -> tuple[list[Contact], list[tuple[int, str, str]]]:
        self._sim.perform_discrete_collision_detection()
        body, loose, rows, pairs = self._body.object_id, self._loose_ids, [], []
        for point in self._sim.get_physics_contact_points():
            a, b = point.object_id_a, point.object_id_b
            if body in (a, b) and point.is_active:
                link, other = (point.link_id_a, b) if a == body else (point.link_id_b, a)
                height = (point.position_on_b_in_ws if a == body else point.position_on_a_in_ws).y
                name = self._names.get(other, str(other))
                rows.append(Contact(frame, self._parts[link], name, other in loose, height, point.contact_distance))
            elif a in loose and b in loose and point.is_active:
                pairs.append((frame, self._names[a], self._names[b]))
        return rows, list(dict.fromkeys(pairs))


def xyz(vector: mn.Vector3) -> tuple[float, float, float]:
    return vector.x, vector.y, vector.z


def _xyzw(rotation: mn.Quaternion) -> tuple[float, ...]:
    return *xyz(rotation.vector), rotation.scalar


_RAY_START_M = 50.0  # above the root


class HabitatWorld:
    """Used as `EmbeddedWorld` is. With `contacts` off it lists none and counts no target pixels."""

    def __init__(
        self,
        setup: HabitatSetup,
        stage: HabitatScene,
        scene_renderer: HabitatRenderer,
        targets: tuple[str, ...],
        *,
        contacts: bool,
        close: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._stage = stage
        self._studio = scene_renderer
        self._targets = targets
        self._contacts = contacts
        self._physics = HabitatPhysics(stage)
        self._controller = Controller(self._physics, np.array(setup.shift), setup.tuning)
        self.watch = self._controller.watch  # the stages of the last chunk
        self.close = close

    def reset(self, initial_xb_world_75: np.ndarray) -> Spawn:
        stage = self._stage
        poses = self._controller.reset(TargetMotion.of(np.asarray(initial_xb_world_75)[None]))
        self._spawn = xyz(stage.body.translation)
        return Spawn(
            poses=poses,
            object_names=self._physics.loose,
            object_ids=tuple(thing.object_id for thing in stage.loose.values()),
            targets=self._targets,
            joint_count=len(stage.links),
            body_min_y=min(world_bounds(node)[0][1] for node in (stage.body.root_scene_node, *stage.links.values())),
            floor_hits=self._floor_hits() if self._contacts else (),
            contacts=self._physics.contacts(0)[0] if self._contacts else [],
            view=self._view(render=True),
        )

    def step(self, chunk: np.ndarray, *, render: bool = True) -> StepResult:
        poses, contacts, pairs = self._controller.step(TargetMotion.of(chunk), contacts=self._contacts)
        return StepResult(poses=poses, contacts=contacts, pairs=pairs, view=self._view(render=render))

    def scene_renderer(self) -> HabitatRenderer:
        """The studio, showing this episode until another asks for it."""
        self._studio.show(self._stage, self._spawn)
        return self._studio

    def _floor_hits(self) -> tuple[float, ...]:
        """As in the release, only the pelvis is left out: a hit on a limb has that limb's own id."""
        x, y, z = self._spawn
        ray = habitat_sim.geo.Ray(mn.Vector3(x, y + _RAY_START_M, z), mn.Vector3(0, -1, 0))
        hits = self._stage.sim.cast_ray(ray, self._setup.floor_ray_m).hits
        return tuple(hit.point.y for hit in hits if hit.object_id != self._stage.body.object_id)

    def _view(self, *, render: bool) -> View:
        stage, png, thumbnail, pixels = self._stage, None, None, 0
        self.watch.lap("physics")
        if render:
            scene_renderer = self.scene_renderer()
            image = np.ascontiguousarray(scene_renderer.ego())  # or each encoder would make this copy
            pixels = int(scene_renderer.target_mask(self._targets).sum()) if self._contacts else 0
            self.watch.lap("render")
            png, thumbnail = encode_png(image), encode_thumbnail(image)
            self.watch.lap("png")
        root, forward = xyz(stage.body.translation), stage.body.transformation[2]
        links = [xyz(node.absolute_transformation().translation) for node in stage.links.values()]
        return View(
            png=png,
            thumbnail=thumbnail,
            target_pixels=pixels,
            root=root,
            heading=float(np.arctan2(forward.x, forward.z)),
            body_points=np.array([root - FRAME_SWAP.apply(self._setup.shift), root, *links]),
            target_boxes=np.array([world_bounds(stage.objects[name].root_scene_node) for name in self._targets]),
        )


def world_bounds(node: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    bounds = habitat_sim.geo.get_transformed_bb(node.cumulative_bb, node.absolute_transformation())
    return xyz(bounds.min), xyz(bounds.max)


_GL_RENDERER = 0x1F01


class HabitatRuntime:
    def __init__(self, setup: HabitatSetup) -> None:
        if not habitat_sim.built_with_bullet:
            raise FleetError(f"habitat-sim was built without Bullet; {BUILD_ADVICE}")
        self._setup = setup
        self._studios: dict[str, HabitatRenderer] = {}
        self._physics: dict[str, tuple[HabitatSetup, Any]] = {}  # for a studio's scene, the reduced dataset
        self._users: Counter[str] = Counter()
        # The first simulator owns the GL context and must outlive the others, so it holds no scene.
        # A colour camera would make it prepare light maps, which takes many seconds in software.
        self._owner = new_simulator(setup, NO_SCENE, [camera_spec("unused", (1, 1), "DEPTH")])
        self.renderer = f"{_gl_renderer()}, habitat-sim {habitat_sim.__version__}"
        with ExitStack() as stack:
            stack.callback(self._owner.close)
            if not _is_patched(self._owner, setup):
                raise FleetError(f"habitat-sim lacks the half-physics patch; {BUILD_ADVICE}")
            if setup.sharing:
                self._catalogue = TemplateCatalogue(setup)
                stack.pop_all()

    def open(self, scene_id: str, category: str | None, *, contacts: bool) -> HabitatWorld:
        """With no category the world has no targets, which changes nothing in its physics."""
        setup = self._setup
        with ExitStack() as stack:
            scene_renderer = self._borrow(scene_id)
            stack.callback(self._give_back, scene_id)
            stage: HabitatScene = scene_renderer
            if setup.sharing:
                stage = self._new_physics(scene_id)
                stack.callback(stage.close)
            targets = stage.find(setup.goals[scene_id, category]) if category else ()
            if category and not targets:
                raise EpisodeError(f"scene {setup.scene_file(scene_id)} holds none of the split's {category} goals")
            world = HabitatWorld(setup, stage, scene_renderer, targets, contacts=contacts, close=lambda: owned.close())
            owned = stack.pop_all()
        return world

    @contextmanager
    def scene_renderer(self, scene_id: str) -> Iterator[HabitatRenderer]:
        """For drawing stored poses."""
        scene_renderer = self._borrow(scene_id)
        try:
            yield scene_renderer
        finally:
            self._give_back(scene_id)

    def close(self) -> None:
        """Close the worlds first."""
        self._drop_idle_studios()
        self._owner.close()

    def _new_physics(self, scene_id: str) -> HabitatScene:
        if scene_id not in self._physics:
            reduced = self._catalogue.for_physics(scene_id)
            self._physics[scene_id] = reduced, read_dataset(reduced)
        reduced, mediator = self._physics[scene_id]
        return HabitatScene(reduced, scene_id, mediator)

    def _borrow(self, scene_id: str) -> HabitatRenderer:
        if self._studios and not self._setup.sharing:
            raise RuntimeError("without sharing, a process holds one world at a time")
        if scene_id not in self._studios:
            self._drop_idle_studios()  # kept until now, since the next episode is often in the same scene
            with self._catalogue.for_renderer(scene_id) if self._setup.sharing else nullcontext() as mediator:
                self._studios[scene_id] = HabitatRenderer(self._setup, scene_id, mediator)
        self._users[scene_id] += 1
        return self._studios[scene_id]

    def _give_back(self, scene_id: str) -> None:
        self._users[scene_id] -= 1
        if not self._setup.sharing:
            self._drop_idle_studios()

    def _drop_idle_studios(self) -> None:
        for scene_id in [scene_id for scene_id in self._studios if not self._users[scene_id]]:
            self._studios.pop(scene_id).close()
            self._physics.pop(scene_id, None)
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the process would stay as large as its largest scene made it


def _gl_renderer() -> str:
    """Of the current context, which neither Habitat's bindings nor Magnum's can name."""
    find = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    find.restype = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_uint)
    return (find(b"glGetString")(_GL_RENDERER) or b"an unknown renderer").decode()


def _is_patched(sim: Any, setup: HabitatSetup) -> bool:
    """The patch leaves no mark, but with it a free body ignores gravity."""
    body = sim.get_articulated_object_manager().add_articulated_object_from_urdf(str(setup.urdf))
    sim.set_gravity(mn.Vector3(0, -9.8, 0))
    sim.step_physics(0.1)
    return abs(body.root_linear_velocity.y) < 0.01


class HabitatPlayback:
    """Implements `Playback`."""

    def __init__(self, scene_renderer: HabitatRenderer, setup: HabitatSetup, poses: Poses) -> None:
        self._studio, self._physics = scene_renderer, HabitatPhysics(scene_renderer)
        self.roots = swap_frame(poses.transl + np.array(setup.shift))
        self._turns = (FRAME_SWAP * Rotation.from_rotvec(poses.global_orient)).as_quat()
        self._joints = poses.body_pose[:, [POSE_JOINTS.index(name) for name in self._physics.joints]]
        self._centers, self._spins = object_world_poses(poses)
        fixed = (thing.object_id for name, thing in scene_renderer.objects.items() if name not in scene_renderer.loose)
        self._fixed = {habitat_sim.stage_id, *fixed}
        scene_renderer.show(scene_renderer, self.roots[0].tolist())

    def views(self, frame: int, eye: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scene_renderer = self._studio
        self._physics.place(self.roots[frame], self._turns[frame], quat.from_rotvec(self._joints[frame].astype(float)))
        placed = zip(
            scene_renderer.loose.values(), self._centers[frame].tolist(), self._spins[frame].tolist(), strict=True
        )
        for thing, center, (x, y, z, w) in placed:
            node = thing.root_scene_node
            node.translation, node.rotation = mn.Vector3(*center), mn.Quaternion(mn.Vector3(x, y, z), w)
        return scene_renderer.ego().copy(), scene_renderer.outside(
            eye.tolist(), target.tolist()
        ).copy()  # a sensor reuses its buffer

    def clearance(self, origin: np.ndarray, directions: np.ndarray, most: float) -> np.ndarray:
        start, found = mn.Vector3(*origin.tolist()), []
        for direction in directions.tolist():
            hits = self._studio.sim.cast_ray(habitat_sim.geo.Ray(start, mn.Vector3(*direction)), most).hits
            reached = (hit.ray_distance for hit in hits if hit.object_id in self._fixed and hit.ray_distance >= 0)
            found.append(min(reached, default=most))
        return np.array(found)
