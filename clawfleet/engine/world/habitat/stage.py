"""One Habitat simulator, holding a scene and the body."""

from collections.abc import Iterable, Sequence
from typing import Any

from clawfleet.engine.world.habitat.library import habitat_sim
from clawfleet.engine.world.habitat.setup import Goal, HabitatSetup

EMPTY = "NONE"  # Habitat's name for no scene


def new_simulator(setup: HabitatSetup, scene_id: str, sensors: Sequence[Any], catalogue: Any = None) -> Any:
    """With no sensors it has no renderer, and then needs another simulator's GL context to be current.

    `catalogue` is a `MetadataMediator`; without one it reads the dataset itself.
    """
    config = habitat_sim.SimulatorConfiguration()
    config.enable_physics = True
    config.physics_config_file = str(setup.physics_config)
    config.gpu_device_id = setup.device
    config.scene_id = EMPTY
    if scene_id != EMPTY:
        config.scene_id = str(setup.scene_file(scene_id))
        config.scene_dataset_config_file = str(setup.dataset)
    agent = habitat_sim.AgentConfiguration(sensor_specifications=list(sensors))
    return habitat_sim.Simulator(habitat_sim.Configuration(config, [agent], catalogue))


class Stage:
    def __init__(self, setup: HabitatSetup, scene_id: str, catalogue: Any, sensors: Sequence[Any] = ()) -> None:
        self.sim = new_simulator(setup, scene_id, sensors, catalogue)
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

    def find(self, goals: Iterable[Goal]) -> tuple[str, ...]:
        """Each goal's object: of those that bear its template's name, the nearest on the floor plan."""
        found = []
        for goal in goals:
            x, _, z = goal.position
            places = {name: thing.translation for name, thing in self.objects.items() if goal.template in name}
            gaps = {name: (place.x - x) ** 2 + (place.z - z) ** 2 for name, place in places.items()}
            found += sorted(gaps, key=gaps.__getitem__)[:1]
        return tuple(dict.fromkeys(found))

    def mirror(self, other: "Stage") -> None:
        """Draw all that can move where `other` has it. Physics here is left behind, and must never be stepped."""
        for node, source in zip(self._moving, other._moving, strict=True):
            node.rotation, node.translation = source.rotation, source.translation

    def close(self) -> None:
        self.sim.close()
