"""Where a rollout was played, from its `replay_manifest.json`.

A scene's walkable points, with the shortest route from each to each category. The same in both worlds.
"""

import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from pydantic import AliasPath, BaseModel, Field, FiniteFloat, ValidationError
from scipy import sparse
from scipy.sparse import csgraph
from scipy.spatial import KDTree

from clawfleet.engine.release.dataset import FolderName
from clawfleet.engine.store.trajectories import MANIFEST
from clawfleet.engine.tasks.houses.occupancy import CELL
from clawfleet.engine.world.config import BULLET, HOUSE_WORLDS
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import atomic_file
from clawfleet.utils.validation import read_object


class SceneSource(BaseModel, frozen=True):
    scene: FolderName = Field(validation_alias=AliasPath("episode", "scene_label"))
    init_offset: tuple[FiniteFloat, FiniteFloat, FiniteFloat] = Field(
        validation_alias=AliasPath("episode", "init_offset")
    )
    profile: str
    backend: str = Field(validation_alias=AliasPath("physics", "backend"))
    digest: str = Field("", validation_alias=AliasPath("assets", "scene_instance", "sha256"))
    dataset: str | None = Field(None, validation_alias=AliasPath("assets", "scene_dataset_config", "path"))
    physics_config: str | None = Field(None, validation_alias=AliasPath("assets", "physics_config", "path"))

    @classmethod
    def of_house(cls, scene: str) -> "SceneSource":
        return cls.model_construct(scene=scene, init_offset=(0, 0, 0), profile="", backend=BULLET)

    @property
    def generated(self) -> bool:
        return self.backend in HOUSE_WORLDS


def read_scene_source(folder: Path) -> SceneSource | None:
    try:
        return SceneSource.model_validate(read_object(folder / MANIFEST, "rollout"))
    except (InputError, ValidationError):
        return None


VERSION = 1
_HOP_M = 2.25 * CELL  # joins a point to its neighbours in 16 directions
_RISE_M = 0.35  # the most that one hop climbs
_SNAP_M = 0.45  # a start may be this far from a walkable point
_PELVIS_M = 0.9  # above the floor
_FLATTEN = (1.0, 0.5, 1.0)  # in finding the nearest point, height serves only to tell the storeys apart


class Routes(NamedTuple):
    """To one category."""

    targets: np.ndarray  # (T, 2, 3) boxes, where the objects start
    metres: np.ndarray  # (N,) on the level; infinite where there is no route
    onward: np.ndarray  # (N,) the next point's index less this one's; 0 where a route ends


@dataclass(frozen=True, eq=False)
class SceneMap:
    points: np.ndarray  # (N, 3) on a lattice of `CELL`, at the floor's height
    rooms: np.ndarray  # (N,) a number for each room; -1 in none
    obstacles: np.ndarray  # (K, 2, 3) the boxes of the objects
    ways: dict[str, Routes]
    loose: tuple[int, ...] = ()  # those obstacles that routes pass through, as a navmesh's do
    _finders: dict[str, tuple[KDTree, np.ndarray]] = field(default_factory=dict)

    def route(self, category: str, start: ArrayLike) -> np.ndarray | None:
        """(M, 3) from a point on the floor."""
        nodes = self.route_nodes(category, start)
        return self.points[nodes] if nodes else None

    def route_nodes(self, category: str, start: ArrayLike) -> list[int]:
        """Empty where there is no route."""
        if category not in self.ways or not np.isfinite(self.ways[category].metres).any():
            return []
        (gap,), (node,) = self._nearest(category, np.reshape(start, (1, 3)))
        nodes, onward = [int(node)], self.ways[category].onward
        while onward[nodes[-1]]:
            nodes.append(nodes[-1] + int(onward[nodes[-1]]))
        return nodes if gap <= _SNAP_M else []

    def geodesics(self, category: str, pelvis: ArrayLike) -> np.ndarray:
        """The walk that is left from each of (T, 3) places. The category must have a route."""
        feet = np.asarray(pelvis, float) - (0, _PELVIS_M, 0)
        nodes = self._nearest(category, feet)[1]
        return self.ways[category].metres[nodes] + np.linalg.norm((feet - self.points[nodes])[:, ::2], axis=1)

    def _nearest(self, category: str, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if category not in self._finders:
            nodes = np.flatnonzero(np.isfinite(self.ways[category].metres))
            self._finders[category] = KDTree(self.points[nodes] * _FLATTEN, balanced_tree=False), nodes
        tree, nodes = self._finders[category]
        gaps, found = tree.query(places * _FLATTEN)
        return gaps, nodes[found]


def build_map(
    points: np.ndarray, rooms: np.ndarray, obstacles: np.ndarray, goals: dict[str, tuple[np.ndarray, np.ndarray]]
) -> SceneMap:
    """`goals` has each category's boxes, and for each point the metres left if a route may end there, else infinity."""
    count = len(points)
    pairs = KDTree(points[:, ::2]).query_pairs(_HOP_M, output_type="ndarray")
    hops = points[pairs[:, 0]] - points[pairs[:, 1]]
    level = abs(hops[:, 1]) <= _RISE_M
    tails, heads = pairs[level].T
    lengths = np.maximum(np.hypot(hops[level, 0], hops[level, 2]), 1e-3)  # a zero would be no edge
    both = (np.r_[lengths, lengths], (np.r_[tails, heads], np.r_[heads, tails]))
    graph, ways = sparse.csr_array(both, shape=(count, count + 1)), {}
    for category, (targets, left) in goals.items():
        # One more node stands for the targets, a metre further on.
        source = sparse.csr_array(np.append(np.where(np.isfinite(left), left + 1, 0), 0)[None])
        metres, before = csgraph.dijkstra(sparse.vstack([graph, source]), indices=count, return_predecessors=True)
        onward = np.where((before >= 0) & (before < count), before - np.arange(count + 1), 0)
        ways[category] = Routes(targets, (metres[:count] - 1).astype(np.float32), onward[:count].astype(np.int32))
    return SceneMap(points.astype(np.float32), rooms.astype(np.int16), obstacles, ways)


def write_map(path: Path, ground: SceneMap, digest: str) -> None:
    """`digest` tells which scene it was made from."""
    arrays: dict[str, Any] = {"version": VERSION, "digest": digest, "categories": np.array(list(ground.ways), str)}
    arrays |= {"points": ground.points, "rooms": ground.rooms, "obstacles": ground.obstacles}
    arrays["loose"] = np.array(ground.loose, int)
    for index, way in enumerate(ground.ways.values()):
        arrays |= {f"{name}_{index}": array for name, array in way._asdict().items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_map(path: Path, digest: str) -> SceneMap | None:
    """None if it is absent, damaged or of another scene, and so has to be made again."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            if (version := int(arrays["version"])) <= VERSION:
                ways = {
                    str(category): Routes(*(arrays[f"{name}_{index}"] for name in Routes._fields))
                    for index, category in enumerate(arrays["categories"])
                }
                loose = tuple(map(int, arrays.get("loose", ())))
                ground = SceneMap(arrays["points"], arrays["rooms"], arrays["obstacles"], ways, loose)
                return ground if arrays["digest"] == digest and _is_sound(ground) else None
    except (OSError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        return None
    raise InputError(f"map {path}: {unknown_version(version, VERSION)}")


def _is_sound(ground: SceneMap) -> bool:
    """Above all, every route ends."""
    count = len(ground.rooms)
    return ground.points.shape == (count, 3) and all(
        ((way.metres[np.arange(count) + way.onward] < way.metres) | (way.onward == 0)).all()
        for way in ground.ways.values()
    )
