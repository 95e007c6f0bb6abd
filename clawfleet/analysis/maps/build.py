"""The ground of every scene that some runs were played in. Each is made once, however many runs share it.

The ground of a generated house, from the grid on which its split was drawn.

Finds what a Habitat scene's survey needs on this machine, or says what is lacking.

A navmesh's triangles as lattice points, storey above storey.

HSSD's rooms. The release's dataset links their files but never names them, so Habitat knows of no room.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from pydantic import BaseModel, FiniteFloat

from clawfleet.analysis.maps.scene_map import SceneMap, SceneSource, build_map, read_map, write_map
from clawfleet.engine.release.assets import size_and_sha256
from clawfleet.engine.release.dataset import read_scenes
from clawfleet.engine.release.profile import is_release
from clawfleet.engine.release.release import Release
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.tasks.houses import SCENE_IDS, house, house_plan
from clawfleet.engine.tasks.houses.geometry import footprint, top
from clawfleet.engine.tasks.houses.occupancy import CELL, RADIUS, REACH, OccupancyMap
from clawfleet.engine.world.config import HabitatSetup
from clawfleet.engine.world.scene import SceneObject
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import read_model


def build_house_map(scene_id: str) -> SceneMap:
    grid = OccupancyMap(house_plan(scene_id), house(scene_id))
    free = grid.clearance >= RADIUS
    rows, columns = np.nonzero(free)
    x, z = grid.x[rows], grid.z[columns]
    rooms = np.argmin([room.rect.distance(x, z) for room in grid.plan.rooms], axis=0)
    targets = {category: grid.targets(category) for category in CATEGORIES}
    goals = {
        category: (_boxes(things), np.where(grid.near(things, REACH)[free], 0, np.inf))
        for category, things in targets.items()
    }
    return build_map(np.c_[x, grid.floor[free], z], rooms, _boxes(list(grid.scene.objects)), goals)


def _boxes(things: list[SceneObject]) -> np.ndarray:
    boxes = []
    for thing in things:
        rect, base = footprint(thing), thing.position[1]
        low, high = min(top(part) - part.size[1] for part in thing.parts), max(map(top, thing.parts))
        boxes.append([(rect.x0, base + low, rect.z0), (rect.x1, base + high, rect.z1)])
    return np.reshape(boxes, (-1, 2, 3))


_NO_HABITAT = (
    "the run has no maps/ of its scenes; run `clawfleet metrics DIR --by difficulty` once where Habitat is installed"
)


def build_habitat_maps(
    sources: Sequence[SceneSource], release: Path | None, dataset: Path | None
) -> Iterator[tuple[SceneSource, SceneMap | str]]:
    if not sources or not find_spec("habitat_sim"):
        yield from ((source, _NO_HABITAT) for source in sources)
        return
    from clawfleet.analysis.maps import navmesh

    setups, started = cache(_setup), False
    with ExitStack() as stack:
        for number, source in enumerate(sources, 1):
            try:
                setup = setups(release or _recorded_release(source), source.profile, dataset or _recorded(source))
                _check(setup, source)
                if not started:
                    stack.enter_context(navmesh.graphics(setup))
                    started = True
                print(f"mapping scene {source.scene} ({number} of {len(sources)})", file=sys.stderr)
                yield source, navmesh.survey_scene(setup, source.scene)
            except InputError as error:
                if release or dataset:  # the user said where to look
                    raise
                yield source, str(error)


def _setup(root: Path | None, profile: str, dataset: Path | None) -> HabitatSetup:
    release = Release.open(root, profile)
    return release.habitat(release.split(), dataset, None)


def _recorded_release(source: SceneSource) -> Path | None:
    folders = Path(source.physics_config or "").parents
    return next((folder for folder in folders if folder.is_absolute() and is_release(folder)), None)


def _recorded(source: SceneSource) -> Path | None:
    return Path(source.dataset) if source.dataset and os.path.isfile(source.dataset) else None  # noqa: PTH113 (never raises)


def _check(setup: HabitatSetup, source: SceneSource) -> None:
    """Habitat would end the process at a missing file."""
    read_scenes(setup, [source.scene], [source.scene])
    if source.digest and size_and_sha256(path := setup.scene_file(source.scene))[1] != source.digest:
        raise InputError(f"scene {path}: it is not the file that was played; give --scene-dataset-config")


MAPS_FOLDER = "maps"

Key = tuple[str, str]  # a scene, and the digest of its file


def load_maps(
    runs: Sequence[tuple[Path, Mapping[str, SceneSource]]], release: Path | None, dataset: Path | None
) -> list[dict[str, SceneMap | str]]:
    """For each run's folder and scenes: the ground of each, or why there is none.

    A house is quick to survey again. A Habitat scene's ground is kept with the run, which then needs Habitat no more.
    """
    found: dict[Key, SceneMap | str] = {}
    wanted = {_key(source): source for _, sources in runs for source in sources.values()}
    unsaved = []
    for output, sources in runs:
        for source in sources.values():
            if not source.generated:
                path = output / MAPS_FOLDER / f"{source.scene}.npz"
                if ground := read_map(path, source.digest):
                    found[_key(source)] = ground
                else:
                    unsaved.append((path, source))
    for key, source in wanted.items():
        if source.generated:
            found[key] = build_house_map(source.scene) if source.scene in SCENE_IDS else "it is not a generated house"
    missing = [source for key, source in wanted.items() if key not in found]
    for source, surveyed in build_habitat_maps(missing, release, dataset):
        found[_key(source)] = surveyed
        _save([entry for entry in unsaved if _key(entry[1]) == _key(source)], found)  # so an interruption loses little
    _save([entry for entry in unsaved if _key(entry[1]) not in map(_key, missing)], found)
    return [{scene: found[_key(source)] for scene, source in sources.items()} for _, sources in runs]


def _key(source: SceneSource) -> Key:
    return source.scene, "generated" if source.generated else source.digest


def _save(places: list[tuple[Path, SceneSource]], found: dict[Key, SceneMap | str]) -> None:
    for path, source in places:
        if isinstance(ground := found[_key(source)], SceneMap):
            with suppress(OSError):  # someone else's run, or a full disk: the next analysis surveys again
                write_map(path, ground, source.digest)


_LAYER_M = 0.3  # points nearer than this, one over the other, are one


def lattice_points(triangles: np.ndarray) -> np.ndarray:
    """(N, 3), from (T, 3, 3). Every cell that a triangle enters gets a point, so the narrowest passage stays open."""
    samples = np.concatenate([np.empty((0, 3)), *map(_cells, triangles)])
    samples = samples[np.lexsort((samples[:, 1], samples[:, 2], samples[:, 0]))]
    steps = np.diff(samples, axis=0, prepend=np.full((1, 3), np.inf))
    return samples[steps[:, ::2].any(axis=1) | (steps[:, 1] > _LAYER_M)] * (CELL, 1, CELL)


def _cells(corners: np.ndarray) -> np.ndarray:
    """Rows of (x index, height, z index)."""
    count = int(np.linalg.norm(corners - np.roll(corners, 1, axis=0), axis=1).max() / (CELL / 2)) + 1
    first, second = np.tril_indices(count + 1)
    samples = np.c_[count - first, first - second, second] @ corners / count
    samples[:, ::2] = np.rint(samples[:, ::2] / CELL)
    return samples[np.unique(samples[:, 0] + 1j * samples[:, 2], return_index=True)[1]]


_PROBE_M = 1.0  # over the floor, which may lie a little below the one that a room declares


class _RoomAnnotation(BaseModel):
    poly_loop: list[tuple[FiniteFloat, FiniteFloat, FiniteFloat]]
    floor_height: FiniteFloat
    extrusion_height: FiniteFloat

    def holds(self, points: np.ndarray) -> np.ndarray:
        """By the parity of the edges that a ray along x crosses."""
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
    """For each of (N, 3) points on the floor, the first room that holds it, or -1. `dataset` is the config's path."""
    path = dataset.parent / "semantics" / "scenes" / f"{scene_id}.semantic_config.json"
    found = np.full(len(points), -1)
    if path.exists():
        for number, room in enumerate(read_model(_RoomAnnotations, path, "room list").region_annotations):
            found[(found < 0) & room.holds(points)] = number
    return found
