"""Loading scenes into habitat-sim: for physics (`HabitatScene`), and with lights and cameras (`HabitatRenderer`).

Import `habitat_sim` and its maths library `mn` from here, so that they print nothing and do not load torch.
"""

import json
import os
import sys
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from clawfleet.engine.ports import EpisodeError
from clawfleet.engine.world.camera import EGO_FOV, MAX_DEPTH_M, PAPER_CAMERA, CameraSettings
from clawfleet.engine.world.config import GoalObject, HabitatSetup
from clawfleet.engine.world.habitat.meshes import PhysicsDataset

os.environ.setdefault("MAGNUM_LOG", "quiet")
os.environ.setdefault("HABITAT_SIM_LOG", "quiet")  # errors are still shown


class _NoTorch:
    """An import hook that hides torch. habitat-sim only uses it for images on a GPU, yet it is most of its import cost.

    A `None` in `sys.modules` would hide it too, but SciPy takes any entry there for the real module.
    """

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name == "torch":
            raise ModuleNotFoundError("torch is hidden while habitat-sim loads", name=name)


sys.meta_path.insert(0, _finder := _NoTorch())
try:
    import habitat_sim
    import magnum as mn
finally:
    sys.meta_path.remove(_finder)


NO_SCENE = "NONE"  # Habitat's name for no scene
# Directional lights: the way each shines, and its intensity.
SCENE_LIGHTS = {(0, -1, 0): 0.92, (0, -0.45, -1): 0.69, (0, -0.45, 1): 0.46, (-1, -0.35, 0): 0.37, (1, -0.35, 0): 0.37}
BODY_LIGHTS = {(0, -1, -0.5): 0.4, (0, -0.5, 0.5): 0.2}
LAMP_COLOR = (1.0, 0.96, 0.86)
_FIRST_TARGET_ID = 900_000  # above any id of the scene's own


def read_dataset(setup: HabitatSetup) -> Any:
    """Reads the dataset into a `MetadataMediator`. The simulators that share one must all render, or all not."""
    mediator = habitat_sim.metadata.MetadataMediator()
    mediator.active_dataset = str(setup.dataset)
    return mediator


class TemplateCatalogue:
    """The dataset's object and stage templates, read once for all the scenes that a process loads."""

    def __init__(self, setup: HabitatSetup) -> None:
        self._setup, self._mediator = setup, read_dataset(setup)
        self._objects = sorted(self._mediator.object_template_manager.get_template_handles())
        self._stages = sorted(self._mediator.stage_template_manager.get_template_handles())

    @contextmanager
    def for_renderer(self, scene_id: str) -> Iterator[Any]:
        """Yields the mediator, with the scene's templates registered under the short names that the scene uses.

        Habitat finds such a name at once, whereas its searches among HSSD's 14,537 paths take seconds for each scene.
        """
        templates, (_, objects) = self._mediator.object_template_manager, self._configs(scene_id)
        # Any other name would give the objects different handles.
        names = [
            name for name, path in objects.items() if path.name == f"{name}.object_config.json" and "." not in name
        ]
        for name in names:
            templates.register_template(templates.get_template_by_handle(str(objects[name])), name)
        try:
            yield self._mediator
        finally:
            for name in names:
                templates.remove_template_by_handle(name)

    def for_physics(self, scene_id: str) -> HabitatSetup:
        """The same set-up, with a dataset that holds only what this scene's physics needs."""
        dataset = PhysicsDataset(self._setup.dataset, self._setup.scene_file(scene_id), *self._configs(scene_id))
        return replace(self._setup, dataset=dataset.cached())

    def _configs(self, scene_id: str) -> tuple[Path, dict[str, Path]]:
        """The stage's config file, and the objects' by template name."""
        path = self._setup.scene_file(scene_id)
        scene = json.loads(path.read_bytes())
        stage = scene["stage_instance"]["template_name"]
        objects = [instance["template_name"] for instance in scene.get("object_instances", [])]
        return _find_templates([stage], self._stages, path)[stage], _find_templates(objects, self._objects, path)


def _find_templates(names: list[str], paths: list[str], scene: Path) -> dict[str, Path]:
    """For each name, the first path that contains it in upper or lower case, which is the one Habitat would take."""
    lines = [f"{path.lower()}\n" for path in paths]
    listing, ends, found = "".join(lines), list(accumulate(map(len, lines))), {}
    for name in dict.fromkeys(names):
        if (at := listing.find(name.lower())) < 0:
            raise EpisodeError(f"scene {scene}: the dataset has no template {name}")
        found[name] = Path(paths[bisect_right(ends, at)])
    return found


def new_simulator(setup: HabitatSetup, scene_id: str, sensors: Sequence[Any], mediator: Any = None) -> Any:
    """A habitat-sim simulator. Without sensors it has no renderer, and needs another simulator's GL context.

    `mediator` comes from `read_dataset`. Without one, the simulator reads the dataset itself.
    """
    config = habitat_sim.SimulatorConfiguration()
    config.enable_physics = True
    config.physics_config_file = str(setup.physics_config)
    config.gpu_device_id = setup.device
    config.scene_id = NO_SCENE
    if scene_id != NO_SCENE:
        config.scene_id = str(setup.scene_file(scene_id))
        config.scene_dataset_config_file = str(setup.dataset)
    agent = habitat_sim.AgentConfiguration(sensor_specifications=list(sensors))
    return habitat_sim.Simulator(habitat_sim.Configuration(config, [agent], mediator))


class HabitatScene:
    """One habitat-sim simulator that holds a scene and the body."""

    def __init__(self, setup: HabitatSetup, scene_id: str, mediator: Any, sensors: Sequence[Any] = ()) -> None:
        self.sim = new_simulator(setup, scene_id, sensors, mediator)
        try:
            self.sim.reset()
            self._load(setup)
        except BaseException:
            self.close()
            raise

    def _load(self, setup: HabitatSetup) -> None:
        body = self.body = self.sim.get_articulated_object_manager().add_articulated_object_from_urdf(str(setup.urdf))
        body.auto_clamp_joint_limits = False
        for link in range(body.num_links):
            body.set_link_friction(link, setup.friction)
        self.links = {body.get_link_name(link): body.get_link_scene_node(link) for link in range(body.num_links)}
        manager = self.sim.get_rigid_object_manager()
        self.objects = {handle: manager.get_object_by_handle(handle) for handle in manager.get_object_handles()}
        dynamic = habitat_sim.physics.MotionType.DYNAMIC
        self.loose = {name: thing for name, thing in sorted(self.objects.items()) if thing.motion_type == dynamic}
        self._moving = [body.root_scene_node, *self.links.values(), *(o.root_scene_node for o in self.loose.values())]

    def find_goals(self, goals: Iterable[GoalObject]) -> tuple[str, ...]:
        """The name of each goal's object: of those whose name contains its template, the nearest on the floor plan."""
        found = []
        for goal in goals:
            x, _, z = goal.position
            places = {name: thing.translation for name, thing in self.objects.items() if goal.template in name}
            gaps = {name: (place.x - x) ** 2 + (place.z - z) ** 2 for name, place in places.items()}
            found += sorted(gaps, key=gaps.__getitem__)[:1]
        return tuple(dict.fromkeys(found))

    def copy_poses_from(self, other: "HabitatScene") -> None:
        """Moves the body and the loose objects to where `other` has them. Never step this scene afterwards."""
        for node, source in zip(self._moving, other._moving, strict=True):
            node.rotation, node.translation = source.rotation, source.translation

    def close(self) -> None:
        self.sim.close()


def camera_spec(name: str, resolution: Sequence[int], kind: str = "COLOR") -> Any:
    spec = habitat_sim.CameraSensorSpec()
    spec.uuid, spec.sensor_type, spec.resolution = name, getattr(habitat_sim.SensorType, kind), list(resolution)
    spec.position = spec.orientation = mn.Vector3()
    return spec


class HabitatRenderer(HabitatScene):
    """A scene with lights and cameras. With sharing, it draws all the episodes of that scene in turn."""

    def __init__(self, setup: HabitatSetup, scene_id: str, mediator: Any) -> None:
        cameras = [
            camera_spec("ego", setup.ego_resolution),
            camera_spec("ids", setup.ego_resolution, "SEMANTIC"),
            camera_spec("third_person", setup.third_person_resolution),
        ]
        super().__init__(setup, scene_id, mediator, cameras)
        self._ego_resolution = setup.ego_resolution
        self._lamps = setup.lighting == "room-lamps"
        self.sim.set_light_setup(_directional(BODY_LIGHTS, 1.0), "body")
        self.body.set_light_setup("body")
        if setup.lighting == "ambient":
            self.sim.set_light_setup(_directional(SCENE_LIGHTS, setup.ambient_strength))

    def show(self, episode: HabitatScene, spawn: Sequence[float]) -> None:
        """Takes on one episode's poses and lamps, so that nothing of the previous episode is left in the picture."""
        if episode is not self:
            self.copy_poses_from(episode)
        if self._lamps:
            x, y, z = spawn
            places = [(x + dx, y + 2.8, z + dz, 1) for dz in (-2, 2) for dx in (-2, 2)]
            self.sim.set_light_setup([_light(place, LAMP_COLOR) for place in places])

    def ego_camera(self) -> mn.Matrix4:
        head = self.links["head"].transformation
        up, forward = head[1].xyz, head[2].xyz
        left, right = (self.links[f"{side}_eye_smplhf"].translation for side in ("left", "right"))
        eye = (left + right) * 0.5 + forward * 0.02
        return mn.Matrix4.look_at(eye, eye + (forward * 0.6 - up * 0.4), up)

    def ego(self, camera: CameraSettings = PAPER_CAMERA) -> np.ndarray:
        return self._render(self._sensor("ego", "COLOR", camera), self.ego_camera())[..., :3]

    def depth(self, camera: CameraSettings) -> np.ndarray:
        metres = self._render(self._sensor("depth", "DEPTH", camera), self.ego_camera())
        return np.where(metres > 0, np.minimum(metres, MAX_DEPTH_M), np.float32(MAX_DEPTH_M))  # 0 means nothing

    def target_mask(self, targets: Sequence[str], camera: CameraSettings = PAPER_CAMERA) -> np.ndarray:
        # An object always gets the same id, so the ids given to other episodes' targets may stay.
        for name in targets:
            self.objects[name].semantic_id = _FIRST_TARGET_ID + self.objects[name].object_id
        # The release copies this camera's pose from the colour camera's node, which stores it as a quaternion. That
        # rounds it once more, and can move an edge by a pixel.
        node = self.sim._sensors["ego"]._sensor_object.node
        node.transformation = self.ego_camera()
        ids = self._render(self._sensor("ids", "SEMANTIC", camera), node.transformation)
        return np.isin(ids, [self.objects[name].semantic_id for name in targets])

    def outside(self, eye: Sequence[float], target: Sequence[float]) -> np.ndarray:
        """The third-person image from an upright camera at `eye`."""
        pose = mn.Matrix4.look_at(mn.Vector3(*eye), mn.Vector3(*target), mn.Vector3.y_axis())
        return self._render("third_person", pose)[..., :3]

    def _sensor(self, name: str, kind: str, camera: CameraSettings) -> str:
        """The name of a sensor with these settings. It is added on first use, as episodes' cameras may differ."""
        if camera.size or camera.fov != EGO_FOV:
            name = f"{name} {camera.size} {camera.fov}"
        if name not in self.sim._sensors:
            spec = camera_spec(name, camera.size or self._ego_resolution, kind)
            spec.hfov = camera.fov
            self.sim.add_sensor(spec)
        return name

    def _render(self, camera: str, pose: mn.Matrix4) -> np.ndarray:
        sensor = self.sim._sensors[camera]
        sensor._sensor_object.node.transformation = pose
        sensor.draw_observation()
        return sensor.get_observation()


def _directional(lights: dict[Any, float], strength: float) -> list[Any]:
    return [_light((*direction, 0), (intensity * strength,) * 3) for direction, intensity in lights.items()]


def _light(vector: Sequence[float], color: Sequence[float]) -> Any:
    gfx = habitat_sim.gfx
    return gfx.LightInfo(vector=mn.Vector4(*vector), color=mn.Color3(*color), model=gfx.LightPositionModel.Global)
