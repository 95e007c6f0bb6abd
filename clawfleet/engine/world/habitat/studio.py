"""A stage with lights and cameras."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from clawfleet.engine.world.habitat.library import habitat_sim, mn
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.engine.world.habitat.stage import Stage

# Directional lights: the way each shines, and its intensity.
SCENE_LIGHTS = {(0, -1, 0): 0.92, (0, -0.45, -1): 0.69, (0, -0.45, 1): 0.46, (-1, -0.35, 0): 0.37, (1, -0.35, 0): 0.37}
BODY_LIGHTS = {(0, -1, -0.5): 0.4, (0, -0.5, 0.5): 0.2}
LAMP_COLOR = (1.0, 0.96, 0.86)
_FIRST_TARGET_ID = 900_000  # above any id of the scene's own


def camera_spec(name: str, resolution: Sequence[int], kind: str = "COLOR") -> Any:
    spec = habitat_sim.CameraSensorSpec()
    spec.uuid, spec.sensor_type, spec.resolution = name, getattr(habitat_sim.SensorType, kind), list(resolution)
    spec.position = spec.orientation = mn.Vector3()
    return spec


class Studio(Stage):
    def __init__(self, setup: HabitatSetup, scene_id: str, catalogue: Any) -> None:
        cameras = [
            camera_spec("ego", setup.ego_resolution),
            camera_spec("ids", setup.ego_resolution, "SEMANTIC"),
            camera_spec("third_person", setup.third_person_resolution),
        ]
        super().__init__(setup, scene_id, catalogue, cameras)
        self._lamps = setup.lighting == "room-lamps"
        self.sim.set_light_setup(_directional(BODY_LIGHTS, 1.0), "body")
        self.body.set_light_setup("body")
        if setup.lighting == "ambient":
            self.sim.set_light_setup(_directional(SCENE_LIGHTS, setup.ambient_strength))

    def show(self, episode: Stage, spawn: Sequence[float]) -> None:
        """Take on all that belongs to one episode, so that nothing of the last one is left in the picture."""
        if episode is not self:
            self.mirror(episode)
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

    def ego(self) -> np.ndarray:
        return self._shoot("ego", self.ego_camera())[..., :3]

    def target_mask(self, targets: Sequence[str]) -> np.ndarray:
        # An object's mark never changes, so the marks of other episodes' targets may stay.
        for name in targets:
            self.objects[name].semantic_id = _FIRST_TARGET_ID + self.objects[name].object_id
        # The release copies this camera's pose from the colour camera's node, which stores it as a quaternion. That
        # rounds it once more, and can move an edge by a pixel.
        node = self.sim._sensors["ego"]._sensor_object.node
        node.transformation = self.ego_camera()
        return np.isin(self._shoot("ids", node.transformation), [self.objects[name].semantic_id for name in targets])

    def third_person(self) -> np.ndarray:
        """From behind and above the body, even if a wall is in the way."""
        root = self.body.root_scene_node.transformation
        eye = root.translation - root[2].xyz * 1.5
        eye.y = root.translation.y + 1.8
        up = mn.Vector3.y_axis()
        return self._shoot("third_person", mn.Matrix4.look_at(eye, root.translation + up, up))[..., :3]

    def outside(self, eye: Sequence[float], target: Sequence[float]) -> np.ndarray:
        pose = mn.Matrix4.look_at(mn.Vector3(*eye), mn.Vector3(*target), mn.Vector3.y_axis())
        return self._shoot("third_person", pose)[..., :3]

    def _shoot(self, camera: str, pose: mn.Matrix4) -> np.ndarray:
        sensor = self.sim._sensors[camera]
        sensor._sensor_object.node.transformation = pose
        sensor.draw_observation()
        return sensor.get_observation()


def _directional(lights: dict[Any, float], strength: float) -> list[Any]:
    return [_light((*direction, 0), (intensity * strength,) * 3) for direction, intensity in lights.items()]


def _light(vector: Sequence[float], color: Sequence[float]) -> Any:
    gfx = habitat_sim.gfx
    return gfx.LightInfo(vector=mn.Vector4(*vector), color=mn.Color3(*color), model=gfx.LightPositionModel.Global)
