"""The ground of a Habitat scene, from a navmesh with its static objects in place."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from clawfleet.analysis.maps.build import lattice_points, rooms_at
from clawfleet.analysis.maps.scene_map import SceneMap, build_map
from clawfleet.engine.tasks.houses.occupancy import REACH
from clawfleet.engine.world.config import HabitatSetup
from clawfleet.engine.world.habitat.scene import NO_SCENE, HabitatScene, camera_spec, habitat_sim, mn, new_simulator
from clawfleet.engine.world.habitat.world import world_bounds
from clawfleet.errors import InputError

_AGENT = {"agent_radius": 0.2, "agent_height": 1.5, "agent_max_climb": 0.25, "cell_size": 0.05, "cell_height": 0.05}
_LAST_LEG_M = 1.5  # where furniture is in the way, a route may end this far from its target
_DETOUR = 1.1  # that last leg costs this much more than walking, so that it is as short as can be
_STOREY_M = (-0.3, 2.0)  # a target's underside, over the floor of those who can reach it
_EYE_M = 1.0


@contextmanager
def graphics(setup: HabitatSetup) -> Iterator[None]:
    """Habitat loads a scene only while some simulator's GL context is current."""
    with closing(new_simulator(setup, NO_SCENE, [camera_spec("unused", (1, 1), "DEPTH")])):
        yield


def survey_scene(setup: HabitatSetup, scene_id: str) -> SceneMap:
    with closing(HabitatScene(setup, scene_id, None)) as stage:
        settings, finder = habitat_sim.NavMeshSettings(), habitat_sim.PathFinder()
        for name, setting in (_AGENT | {"include_static_objects": True}).items():
            setattr(settings, name, setting)
        if not stage.sim.recompute_navmesh(finder, settings):
            raise InputError(f"scene {setup.scene_file(scene_id)}: Habitat could not build its navmesh")
        points = lattice_points(np.array(finder.build_navmesh_vertices(), float).reshape(-1, 3, 3))
        boxes = {name: world_bounds(thing.root_scene_node) for name, thing in stage.objects.items()}
        goals = {}
        for (scene, category), wanted in setup.goals.items():
            if scene == scene_id:
                targets = np.reshape([boxes[name] for name in stage.find(wanted)], (-1, 2, 3))
                goals[category] = targets, _last_legs(stage.sim, points, targets)
        rooms = rooms_at(setup.dataset, scene_id, points)
        ground = build_map(points, rooms, np.reshape([*boxes.values()], (-1, 2, 3)), goals)
        return replace(ground, loose=tuple(at for at, name in enumerate(boxes) if name in stage.loose))


def _last_legs(sim: Any, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    left = np.full(len(points), np.inf)
    for low, high in targets:
        gaps = np.linalg.norm((points.clip(low, high) - points)[:, ::2], axis=1)
        over = low[1] - points[:, 1]
        for node in np.flatnonzero((gaps <= _LAST_LEG_M) & (over >= _STOREY_M[0]) & (over <= _STOREY_M[1])):
            leg = _DETOUR * max(gaps[node] - REACH, 0)
            if leg < left[node] and not _walled_off(sim, points[node] + (0, _EYE_M, 0), low, high):
                left[node] = leg
    return left


def _walled_off(sim: Any, eye: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether the stage hides the box's middle, which unlike its edges is never inside a wall."""
    line = (low + high) / 2 - eye
    length = max(float(np.linalg.norm(line)), 1e-6)
    ray = habitat_sim.geo.Ray(mn.Vector3(*eye), mn.Vector3(*line / length))
    return any(hit.object_id == habitat_sim.stage_id for hit in sim.cast_ray(ray, length).hits)
