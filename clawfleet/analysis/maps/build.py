"""Builds scene maps: from the occupancy grid of a generated house, or from the navmesh of a Habitat scene.

Habitat is imported only where it is used, since runs with saved maps are analysed without it.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, FiniteFloat

from clawfleet.analysis.maps.scene_map import SceneMap, SceneSource, build_map, read_map, write_map
from clawfleet.engine.release.assets import size_and_sha256
from clawfleet.engine.release.dataset import read_scenes
from clawfleet.engine.release.profile import is_release
from clawfleet.engine.release.release import Release
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.tasks.houses import house, house_plan, is_house
from clawfleet.engine.tasks.houses.geometry import footprint, top
from clawfleet.engine.tasks.houses.occupancy import CELL, RADIUS, REACH, OccupancyMap
from clawfleet.engine.world.config import HabitatSetup
from clawfleet.engine.world.scene import SceneObject
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import read_model

MAPS_FOLDER = "maps"  # in a run's folder
_NO_HABITAT = (
    "the run has no maps/ of its scenes; run `clawfleet metrics DIR --by difficulty` once where Habitat is installed"
)
_AGENT = {"agent_radius": 0.2, "agent_height": 1.5, "agent_max_climb": 0.25, "cell_size": 0.05, "cell_height": 0.05}
_LAST_LEG_M = 1.5  # where furniture is in the way, a route may end this far from its target
_LAST_LEG_COST = 1.1  # relative to walking, so that the last leg is as short as possible
_STOREY_M = (-0.3, 2.0)  # the range of heights of a target's underside, above a floor from which it can be reached
_EYE_M = 1.0  # the height above the floor from which a target must be visible
_LAYER_M = 0.3  # points of one cell that are closer in height than this are merged
_PROBE_M = 1.0  # rooms are tested this far above the floor, which may lie a little below a room's declared one


def load_maps(
    runs: Sequence[tuple[Path, Mapping[str, SceneSource]]], release: Path | None, dataset: Path | None
) -> list[dict[str, SceneMap | str]]:
    """Takes each run's folder and scenes, and returns each scene's map, or the reason why it has none.

    A map is built once, however many runs share the scene. A house is quick to map again. The map of a Habitat scene
    is saved with each run, which can then be analysed without Habitat.
    """

    def key(source: SceneSource) -> tuple[str, str]:
        return source.scene, "generated" if source.generated else source.digest

    def save(source: SceneSource) -> None:
        if isinstance(scene_map := maps[key(source)], SceneMap):
            for path in unsaved.pop(key(source), ()):
                with suppress(OSError):  # a read-only run or a full disk: the next analysis builds it again
                    write_map(path, scene_map, source.digest)

    maps: dict[tuple[str, str], SceneMap | str] = {}
    unsaved: dict[tuple[str, str], list[Path]] = {}
    for output, sources in runs:
        for source in (source for source in sources.values() if not source.generated):
            if scene_map := read_map(path := output / MAPS_FOLDER / f"{source.scene}.npz", source.digest):
                maps[key(source)] = scene_map
            else:
                unsaved.setdefault(key(source), []).append(path)
    missing = []
    for name, source in {key(source): source for _, sources in runs for source in sources.values()}.items():
        if source.generated:
            maps[name] = build_house_map(source.scene) if is_house(source.scene) else "it is not a generated house"
        elif name in maps:
            save(source)
        else:
            missing.append(source)
    for source, built in _build_habitat_maps(missing, release, dataset):
        maps[key(source)] = built
        save(source)  # at once, so that an interruption loses little
    return [{scene: maps[key(source)] for scene, source in sources.items()} for _, sources in runs]


def build_house_map(scene_id: str) -> SceneMap:
    """Maps a generated house, from the same occupancy grid that its episodes were sampled on."""
    grid = OccupancyMap(house_plan(scene_id), house(scene_id))
    free = grid.clearance >= RADIUS
    rows, columns = np.nonzero(free)
    x, z = grid.x[rows], grid.z[columns]
    rooms = np.argmin([room.rect.distance(x, z) for room in grid.plan.rooms], axis=0)
    targets = {category: grid.targets(category) for category in CATEGORIES}
    goals = {
        category: (_bounding_boxes(objects), np.where(grid.near(objects, REACH)[free], 0, np.inf))
        for category, objects in targets.items()
    }
    return build_map(np.c_[x, grid.floor[free], z], rooms, _bounding_boxes(list(grid.scene.objects)), goals)


def _bounding_boxes(objects: list[SceneObject]) -> np.ndarray:
    boxes = []
    for item in objects:
        rect, base = footprint(item), item.position[1]
        low, high = min(top(part) - part.size[1] for part in item.parts), max(map(top, item.parts))
        boxes.append([(rect.x0, base + low, rect.z0), (rect.x1, base + high, rect.z1)])
    return np.reshape(boxes, (-1, 2, 3))


def _build_habitat_maps(
    sources: Sequence[SceneSource], release: Path | None, dataset: Path | None
) -> Iterator[tuple[SceneSource, SceneMap | str]]:
    """Yields each scene's map, or the reason why it cannot be built on this machine."""
    if not sources or not find_spec("habitat_sim"):
        yield from ((source, _NO_HABITAT) for source in sources)
        return
    from clawfleet.engine.world.habitat.scene import NO_SCENE, camera_spec, new_simulator

    setups, context = cache(_habitat_setup), None
    with ExitStack() as stack:
        for number, source in enumerate(sources, 1):
            try:
                # Unlike Path.is_file, os.path.isfile never raises.
                recorded = Path(source.dataset) if source.dataset and os.path.isfile(source.dataset) else None  # noqa: PTH113
                setup = setups(release or _recorded_release(source), source.profile, dataset or recorded)
                _check_scene_files(setup, source)
                if context is None:  # Habitat loads a scene only while some simulator's GL context is current
                    context = new_simulator(setup, NO_SCENE, [camera_spec("unused", (1, 1), "DEPTH")])
                    stack.callback(context.close)
                print(f"mapping scene {source.scene} ({number} of {len(sources)})", file=sys.stderr)
                yield source, _map_from_navmesh(setup, source.scene)
            except InputError as error:
                if release or dataset:  # the user gave the location, so report that it is wrong
                    raise
                yield source, str(error)


def _habitat_setup(root: Path | None, profile: str, dataset: Path | None) -> HabitatSetup:
    release = Release.open(root, profile)
    return release.habitat(release.split(), dataset, None)


def _recorded_release(source: SceneSource) -> Path | None:
    """The release that the run used, if it is still at the recorded path."""
    folders = Path(source.physics_config or "").parents
    return next((folder for folder in folders if folder.is_absolute() and is_release(folder)), None)


def _check_scene_files(setup: HabitatSetup, source: SceneSource) -> None:
    """Checks them before loading, because Habitat ends the process when a file is missing."""
    read_scenes(setup, [source.scene], [source.scene])
    if source.digest and size_and_sha256(path := setup.scene_file(source.scene))[1] != source.digest:
        raise InputError(f"scene {path}: it is not the file that the run used; give --scene-dataset-config")


def _map_from_navmesh(setup: HabitatSetup, scene_id: str) -> SceneMap:
    """Maps a Habitat scene, from a navmesh that includes its static objects."""
    from clawfleet.engine.world.habitat.scene import HabitatScene, habitat_sim
    from clawfleet.engine.world.habitat.world import world_bounds

    with closing(HabitatScene(setup, scene_id, None)) as stage:
        settings, pathfinder = habitat_sim.NavMeshSettings(), habitat_sim.PathFinder()
        for name, setting in (_AGENT | {"include_static_objects": True}).items():
            setattr(settings, name, setting)
        if not stage.sim.recompute_navmesh(pathfinder, settings):
            raise InputError(f"scene {setup.scene_file(scene_id)}: Habitat could not build its navmesh")
        points = lattice_points(np.array(pathfinder.build_navmesh_vertices(), float).reshape(-1, 3, 3))
        boxes = {name: world_bounds(item.root_scene_node) for name, item in stage.objects.items()}
        goals = {}
        for (scene, category), wanted in setup.goals.items():
            if scene == scene_id:
                targets = np.reshape([boxes[name] for name in stage.find_goals(wanted)], (-1, 2, 3))
                goals[category] = targets, _last_legs(stage.sim, points, targets)
        rooms = rooms_at(setup.dataset, scene_id, points)
        scene_map = build_map(points, rooms, np.reshape([*boxes.values()], (-1, 2, 3)), goals)
        return replace(scene_map, loose=tuple(at for at, name in enumerate(boxes) if name in stage.loose))


def _last_legs(sim: Any, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """For each point, the cost of ending a route there, or infinity if no target is near and visible."""
    costs = np.full(len(points), np.inf)
    for low, high in targets:
        distances = np.linalg.norm((points.clip(low, high) - points)[:, ::2], axis=1)
        heights = low[1] - points[:, 1]
        for node in np.flatnonzero((distances <= _LAST_LEG_M) & (heights >= _STOREY_M[0]) & (heights <= _STOREY_M[1])):
            leg = _LAST_LEG_COST * max(distances[node] - REACH, 0)
            if leg < costs[node] and not _is_behind_wall(sim, points[node] + (0, _EYE_M, 0), low, high):
                costs[node] = leg
    return costs


def _is_behind_wall(sim: Any, eye: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """Whether the building hides the box's centre. The centre is used because the edges may lie inside a wall."""
    from clawfleet.engine.world.habitat.scene import habitat_sim, mn

    line = (low + high) / 2 - eye
    length = max(float(np.linalg.norm(line)), 1e-6)
    ray = habitat_sim.geo.Ray(mn.Vector3(*eye), mn.Vector3(*line / length))
    return any(hit.object_id == habitat_sim.stage_id for hit in sim.cast_ray(ray, length).hits)


def lattice_points(triangles: np.ndarray) -> np.ndarray:
    """Turns (T, 3, 3) navmesh triangles into (N, 3) lattice points, with one layer for each storey.

    Every cell that a triangle touches gets a point, so the narrowest passage stays open.
    """
    samples = np.concatenate([np.empty((0, 3)), *map(_triangle_cells, triangles)])
    samples = samples[np.lexsort((samples[:, 1], samples[:, 2], samples[:, 0]))]
    steps = np.diff(samples, axis=0, prepend=np.full((1, 3), np.inf))
    return samples[steps[:, ::2].any(axis=1) | (steps[:, 1] > _LAYER_M)] * (CELL, 1, CELL)


def _triangle_cells(corners: np.ndarray) -> np.ndarray:
    """One row of (x index, height, z index) for each cell that the triangle touches."""
    count = int(np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1).max() / (CELL / 2)) + 1
    first, second = np.tril_indices(count + 1)
    samples = np.c_[count - first, first - second, second] @ corners / count
    samples[:, ::2] = np.rint(samples[:, ::2] / CELL)
    return samples[np.unique(samples[:, 0] + 1j * samples[:, 2], return_index=True)[1]]


class _RoomAnnotation(BaseModel):
    poly_loop: list[tuple[FiniteFloat, FiniteFloat, FiniteFloat]]
    floor_height: FiniteFloat
    extrusion_height: FiniteFloat

    def contains(self, points: np.ndarray) -> np.ndarray:
        """A point is inside if a ray from it along x crosses an odd number of edges."""
        x, y, z = points.T
        inside = np.zeros(len(points), bool)
        for (x0, _, z0), (x1, _, z1) in zip(self.poly_loop, self.poly_loop[1:] + self.poly_loop[:1], strict=True):
            if z0 != z1:
                inside ^= ((z < z0) != (z < z1)) & (x < x0 + (z - z0) / (z1 - z0) * (x1 - x0))
        height = y + _PROBE_M - self.floor_height
        return inside & (height >= 0) & (height <= self.extrusion_height)


class _RoomAnnotations(BaseModel):
    region_annotations: list[_RoomAnnotation] = []


def rooms_at(dataset: Path, scene_id: str, points: np.ndarray) -> np.ndarray:
    """For each of (N, 3) points on the floor, the number of the first HSSD room that contains it, or -1.

    `dataset` is the path of the dataset config. The release links the room files but its config does not list them, so
    Habitat cannot be asked.
    """
    path = dataset.parent / "semantics" / "scenes" / f"{scene_id}.semantic_config.json"
    found = np.full(len(points), -1)
    if path.exists():
        for number, room in enumerate(read_model(_RoomAnnotations, path, "room list").region_annotations):
            found[(found < 0) & room.contains(points)] = number
    return found
