"""The Habitat world, on the authors' patched habitat-sim.

A process has one `HabitatRuntime`. It opens a `HabitatWorld` for each episode, which has physics of its own
(`HabitatPhysics`) and shares its scene's renderer. `HabitatPlayback` renders a stored rollout.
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
from clawfleet.engine.world.camera import PAPER_CAMERA, CameraSettings, encode_view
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

_GL_RENDERER = 0x1F01  # OpenGL's constant
_RAY_START_M = 50.0  # above the root
_ZERO = mn.Vector3()
_SWAP = mn.Matrix4.from_(mn.Matrix3(FRAME_SWAP.as_matrix()), _ZERO)


class HabitatWorld:
    """Implements `World`. With `contacts` off it lists none and counts no target pixels."""

    def __init__(
        self,
        setup: HabitatSetup,
        scene: HabitatScene,
        renderer: HabitatRenderer,
        targets: tuple[str, ...],
        *,
        contacts: bool,
        close: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._scene = scene
        self._renderer = renderer
        self._targets = targets
        self._contacts = contacts
        self._physics = HabitatPhysics(scene)
        self._controller = Controller(self._physics, np.array(setup.shift), setup.controller)
        self.timer = self._controller.timer  # where the last chunk's time went
        self.close = close

    def reset(self, initial_xb_world_75: np.ndarray, camera: CameraSettings = PAPER_CAMERA) -> Spawn:
        scene, self._camera = self._scene, camera
        poses = self._controller.reset(TargetMotion.of(np.asarray(initial_xb_world_75)[None]))
        self._spawn = _xyz(scene.body.translation)
        return Spawn(
            poses=poses,
            object_names=self._physics.loose,
            object_ids=tuple(thing.object_id for thing in scene.loose.values()),
            targets=self._targets,
            joint_count=len(scene.links),
            body_min_y=min(world_bounds(node)[0][1] for node in (scene.body.root_scene_node, *scene.links.values())),
            floor_hits=self._floor_hits() if self._contacts else (),
            contacts=self._physics.contacts(0)[0] if self._contacts else [],
            view=self._view(render=True),
        )

    def step(self, chunk: np.ndarray, *, render: bool = True) -> StepResult:
        poses, contacts, pairs = self._controller.step(TargetMotion.of(chunk), contacts=self._contacts)
        return StepResult(poses=poses, contacts=contacts, pairs=pairs, view=self._view(render=render))

    def renderer(self) -> HabitatRenderer:
        """The scene's renderer, which shows this episode until another episode asks for it."""
        self._renderer.show(self._scene, self._spawn)
        return self._renderer

    def _floor_hits(self) -> tuple[float, ...]:
        """The hits of a vertical ray. As in the release, only the pelvis is ignored: each limb has an id of its own."""
        x, y, z = self._spawn
        ray = habitat_sim.geo.Ray(mn.Vector3(x, y + _RAY_START_M, z), mn.Vector3(0, -1, 0))
        hits = self._scene.sim.cast_ray(ray, self._setup.floor_ray_m).hits
        return tuple(hit.point.y for hit in hits if hit.object_id != self._scene.body.object_id)

    def _view(self, *, render: bool) -> View:
        scene, camera, encoded, depth, pixels = self._scene, self._camera, {"png": None}, None, 0
        self.timer.lap("physics")
        if render:
            renderer = self.renderer()
            image = np.ascontiguousarray(renderer.ego(camera))  # or each encoder would make this copy
            pixels = int(renderer.target_mask(self._targets, camera).sum()) if self._contacts else 0
            depth = renderer.depth(camera) if camera.depth else None
            self.timer.lap("render")
            encoded = encode_view(image, camera)
            self.timer.lap("png")
        root, forward = _xyz(scene.body.translation), scene.body.transformation[2]
        links = [_xyz(node.absolute_transformation().translation) for node in scene.links.values()]
        return View(
            **encoded,
            depth=depth,
            target_pixels=camera.paper_pixels(pixels, self._setup.ego_resolution[1]),
            root=root,
            heading=float(np.arctan2(forward.x, forward.z)),
            body_points=np.array([root - FRAME_SWAP.apply(self._setup.shift), root, *links]),
            target_boxes=np.array([world_bounds(scene.objects[name].root_scene_node) for name in self._targets]),
        )


class HabitatRuntime:
    """Habitat in one process: its GL context, a renderer for each live scene, and physics for each episode.

    Use it from one thread, since the GL context is bound to that thread.
    """

    def __init__(self, setup: HabitatSetup) -> None:
        if not habitat_sim.built_with_bullet:
            raise FleetError(f"habitat-sim was built without Bullet; {BUILD_ADVICE}")
        self._setup = setup
        self._renderers: dict[str, HabitatRenderer] = {}
        self._reduced: dict[str, tuple[HabitatSetup, Any]] = {}  # each rendered scene's reduced dataset and mediator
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
        """Opens an episode's world. Without a category it has no targets, which changes nothing in its physics."""
        setup = self._setup
        with ExitStack() as stack:
            renderer = stack.enter_context(self.scene_renderer(scene_id))
            scene: HabitatScene = renderer
            if setup.sharing:
                scene = self._new_physics(scene_id)
                stack.callback(scene.close)
            targets = scene.find_goals(setup.goals[scene_id, category]) if category else ()
            if category and not targets:
                raise EpisodeError(f"scene {setup.scene_file(scene_id)} holds none of the split's {category} goals")
            world = HabitatWorld(setup, scene, renderer, targets, contacts=contacts, close=lambda: owned.close())
            owned = stack.pop_all()
        return world

    @contextmanager
    def scene_renderer(self, scene_id: str) -> Iterator[HabitatRenderer]:
        """Yields the scene's renderer, which stays loaded at least until the block ends."""
        sharing = self._setup.sharing
        if self._renderers and not sharing:
            raise RuntimeError("without sharing, a process holds one world at a time")
        if scene_id not in self._renderers:
            self._drop_idle_renderers()  # kept until now, since the next episode is often in the same scene
            with self._catalogue.for_renderer(scene_id) if sharing else nullcontext() as mediator:
                self._renderers[scene_id] = HabitatRenderer(self._setup, scene_id, mediator)
        self._users[scene_id] += 1
        try:
            yield self._renderers[scene_id]
        finally:
            self._users[scene_id] -= 1
            if not sharing:
                self._drop_idle_renderers()

    def close(self) -> None:
        """Frees the renderers and the GL context. Close the worlds first."""
        self._drop_idle_renderers()
        self._owner.close()

    def _new_physics(self, scene_id: str) -> HabitatScene:
        if scene_id not in self._reduced:
            reduced = self._catalogue.for_physics(scene_id)
            self._reduced[scene_id] = reduced, read_dataset(reduced)
        reduced, mediator = self._reduced[scene_id]
        return HabitatScene(reduced, scene_id, mediator)

    def _drop_idle_renderers(self) -> None:
        for scene_id in [scene_id for scene_id in self._renderers if not self._users[scene_id]]:
            self._renderers.pop(scene_id).close()
            self._reduced.pop(scene_id, None)
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the process would stay as large as its largest scene made it


class HabitatPlayback:
    """Implements `Playback` on a renderer, whose physics is never stepped."""

    def __init__(self, renderer: HabitatRenderer, setup: HabitatSetup, poses: Poses) -> None:
        self._renderer, self._physics = renderer, HabitatPhysics(renderer)
        self.roots = swap_frame(poses.transl + np.array(setup.shift))
        self._root_rotations = (FRAME_SWAP * Rotation.from_rotvec(poses.global_orient)).as_quat()
        self._joints = poses.body_pose[:, [POSE_JOINTS.index(name) for name in self._physics.joints]]
        self._centers, self._object_rotations = object_world_poses(poses)
        fixed = (thing.object_id for name, thing in renderer.objects.items() if name not in renderer.loose)
        self._fixed = {habitat_sim.stage_id, *fixed}
        renderer.show(renderer, self.roots[0].tolist())

    def views(self, frame: int, eye: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        renderer = self._renderer
        joints = quat.from_rotvec(self._joints[frame].astype(float))
        self._physics.place(self.roots[frame], self._root_rotations[frame], joints)
        centers, rotations = self._centers[frame].tolist(), self._object_rotations[frame].tolist()
        for thing, center, (x, y, z, w) in zip(renderer.loose.values(), centers, rotations, strict=True):
            node = thing.root_scene_node
            node.translation, node.rotation = mn.Vector3(*center), mn.Quaternion(mn.Vector3(x, y, z), w)
        return renderer.ego().copy(), renderer.outside(eye.tolist(), target.tolist()).copy()  # sensors reuse buffers

    def clearance(self, origin: np.ndarray, directions: np.ndarray, limit: float) -> np.ndarray:
        start, found = mn.Vector3(*origin.tolist()), []
        for direction in directions.tolist():
            hits = self._renderer.sim.cast_ray(habitat_sim.geo.Ray(start, mn.Vector3(*direction)), limit).hits
            reached = (hit.ray_distance for hit in hits if hit.object_id in self._fixed and hit.ray_distance >= 0)
            found.append(min(reached, default=limit))
        return np.array(found)


class HabitatPhysics:
    """Implements the controller's `Physics`. Every write rounds to float32.

    In a profile of a step, Bullet's walk over pairs of compound shapes, which mostly waits for memory, takes 25%, its
    multibody solver 21%, and the scan for a hull's support point 10%. Huge pages, mimalloc and jemalloc gain nothing,
    and reducing the body's own meshes gains under 2%.
    """

    def __init__(self, scene: HabitatScene) -> None:
        self._sim, self._body = scene.sim, scene.body
        self.joints = tuple(scene.links)
        self.loose = tuple(scene.loose)
        self._objects = list(scene.loose.values())
        self._weights = [mn.Vector3(0, -GRAVITY, 0) * thing.mass for thing in self._objects]
        self._loose_ids = {thing.object_id for thing in self._objects}
        self._names = {thing.object_id: name for name, thing in scene.objects.items()} | {habitat_sim.stage_id: "stage"}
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
        rotation = _xyzw(body.rotation)
        return np.array(_xyz(body.translation)), np.array(rotation), np.reshape(body.joint_positions, (-1, 4))

    def velocity(self) -> Sequence[float]:
        return _xyz(self._body.root_linear_velocity)

    def set_velocity(self, velocity: Sequence[float]) -> None:
        self._body.root_linear_velocity = mn.Vector3(*velocity)

    def root_rotation_to(self, orient: np.ndarray) -> np.ndarray:
        # Both matrices come from Magnum, in float32: their rounding is part of the recorded trajectories.
        vector = mn.Vector3(*orient.tolist())
        angle = vector.length()
        turn = mn.Quaternion.rotation(mn.Rad(angle), vector.normalized()) if angle else mn.Quaternion()
        target = (_SWAP @ mn.Matrix4.from_(turn.to_matrix(), _ZERO)).rotation()
        current = self._body.transformation.rotation()
        return Rotation.from_matrix(np.array(target, float) @ np.array(current, float).T).as_rotvec()

    def begin_frame(self, velocity: Sequence[float], root_angular: np.ndarray, joint_angular: np.ndarray) -> None:
        self._sim.set_gravity(_ZERO)  # also wakes every body, so that nothing ever sleeps
        self.set_velocity(velocity)
        self._body.root_angular_velocity = mn.Vector3(*root_angular.tolist())
        self._body.joint_velocities = joint_angular.ravel().tolist()

    def set_motor_targets(self, targets: Sequence[Sequence[float]], gains: Sequence[float]) -> None:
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


def world_bounds(node: Any) -> tuple[tuple[float, ...], tuple[float, ...]]:
    bounds = habitat_sim.geo.get_transformed_bb(node.cumulative_bb, node.absolute_transformation())
    return _xyz(bounds.min), _xyz(bounds.max)


def _xyz(vector: mn.Vector3) -> tuple[float, float, float]:
    return vector.x, vector.y, vector.z


def _xyzw(rotation: mn.Quaternion) -> tuple[float, ...]:
    return *_xyz(rotation.vector), rotation.scalar


def _gl_renderer() -> str:
    """The name of the current GL context's renderer, which neither Habitat's bindings nor Magnum's can give."""
    find = ctypes.CDLL("libEGL.so.1").eglGetProcAddress
    find.restype = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_uint)
    return (find(b"glGetString")(_GL_RENDERER) or b"an unknown renderer").decode()


def _is_patched(sim: Any, setup: HabitatSetup) -> bool:
    """Whether habitat-sim has the half-physics patch. Its only sign is that a free body ignores gravity."""
    body = sim.get_articulated_object_manager().add_articulated_object_from_urdf(str(setup.urdf))
    sim.set_gravity(mn.Vector3(0, -9.8, 0))
    sim.step_physics(0.1)
    return abs(body.root_linear_velocity.y) < 0.01
