"""Scene maps: where a body can walk, and the shortest route from each point to each target category.

The format is the same for generated houses and Habitat scenes. `maps.build` makes them.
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

VERSION = 1
_EDGE_M = 2.25 * CELL  # the longest edge, which joins a point to its neighbours in 16 directions
_MAX_RISE_M = 0.35  # the greatest height difference along an edge
_SNAP_M = 0.45  # a start may be this far from a walkable point
PELVIS_HEIGHT_M = 0.9  # above the floor, when standing
_NEAREST_SCALE = (1.0, 0.5, 1.0)  # in a nearest-point search, height only has to tell the storeys apart


class SceneSource(BaseModel, frozen=True):
    """The scene that a rollout ran in and the files it came from, as its `replay_manifest.json` records them."""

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
    """Returns None if the rollout's replay manifest is missing or invalid."""
    try:
        return SceneSource.model_validate(read_object(folder / MANIFEST, "rollout"))
    except (InputError, ValidationError):
        return None


class Routes(NamedTuple):
    """The shortest routes from every point to one target category. The field names are keys in the map file."""

    targets: np.ndarray  # (T, 2, 3) the targets' bounding boxes at the start of an episode
    metres: np.ndarray  # (N,) horizontal length of the route from each point; infinite where there is no route
    onward: np.ndarray  # (N,) the next point's index minus this one's; 0 where a route ends


@dataclass(frozen=True, eq=False)
class SceneMap:
    """A scene's N walkable points, with its rooms, obstacles and routes."""

    points: np.ndarray  # (N, 3) on a lattice of `CELL`, at the floor's height
    rooms: np.ndarray  # (N,) each point's room number; -1 outside all rooms
    obstacles: np.ndarray  # (K, 2, 3) the objects' bounding boxes
    routes: dict[str, Routes]  # by target category
    loose: tuple[int, ...] = ()  # indices of the movable obstacles, which a navmesh ignores
    _trees: dict[str, tuple[KDTree, np.ndarray]] = field(default_factory=dict)

    def route_nodes(self, category: str, start: ArrayLike) -> list[int]:
        """The indices of the points on the shortest route from a position on the floor. Empty if there is none."""
        if category not in self.routes or not np.isfinite(self.routes[category].metres).any():
            return []
        (distance,), (node,) = self._nearest(category, np.reshape(start, (1, 3)))
        nodes, onward = [int(node)], self.routes[category].onward
        while onward[nodes[-1]]:
            nodes.append(nodes[-1] + int(onward[nodes[-1]]))
        return nodes if distance <= _SNAP_M else []

    def geodesics(self, category: str, pelvis: ArrayLike) -> np.ndarray:
        """The remaining walking distance from each of (T, 3) pelvis positions. The category must have a route."""
        feet = np.asarray(pelvis, float) - (0, PELVIS_HEIGHT_M, 0)
        nodes = self._nearest(category, feet)[1]
        return self.routes[category].metres[nodes] + np.linalg.norm((feet - self.points[nodes])[:, ::2], axis=1)

    def _nearest(self, category: str, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, the distance to the nearest point that has a route, and that point's index."""
        if category not in self._trees:
            nodes = np.flatnonzero(np.isfinite(self.routes[category].metres))
            self._trees[category] = KDTree(self.points[nodes] * _NEAREST_SCALE, balanced_tree=False), nodes
        tree, nodes = self._trees[category]
        distances, found = tree.query(positions * _NEAREST_SCALE)
        return distances, nodes[found]


def build_map(
    points: np.ndarray, rooms: np.ndarray, obstacles: np.ndarray, goals: dict[str, tuple[np.ndarray, np.ndarray]]
) -> SceneMap:
    """Connects neighbouring points, and finds the shortest routes.

    For each category, `goals` has the targets' boxes and an array over the points: the distance that remains if a route
    may end at that point, and infinity otherwise.
    """
    count = len(points)
    pairs = KDTree(points[:, ::2]).query_pairs(_EDGE_M, output_type="ndarray")
    edges = points[pairs[:, 0]] - points[pairs[:, 1]]
    level = abs(edges[:, 1]) <= _MAX_RISE_M
    tails, heads = pairs[level].T
    lengths = np.maximum(np.hypot(edges[level, 0], edges[level, 2]), 1e-3)  # a weight of zero would mean no edge
    both = (np.r_[lengths, lengths], (np.r_[tails, heads], np.r_[heads, tails]))
    graph, routes = sparse.csr_array(both, shape=(count, count + 1)), {}
    for category, (targets, remaining) in goals.items():
        # One extra node stands for all the targets. Its edges are a metre too long, so that none has weight zero.
        source = sparse.csr_array(np.append(np.where(np.isfinite(remaining), remaining + 1, 0), 0)[None])
        metres, previous = csgraph.dijkstra(sparse.vstack([graph, source]), indices=count, return_predecessors=True)
        onward = np.where((previous >= 0) & (previous < count), previous - np.arange(count + 1), 0)
        routes[category] = Routes(targets, (metres[:count] - 1).astype(np.float32), onward[:count].astype(np.int32))
    return SceneMap(points.astype(np.float32), rooms.astype(np.int16), obstacles, routes)


def write_map(path: Path, scene_map: SceneMap, digest: str) -> None:
    """`digest` identifies the scene file that the map was built from."""
    arrays: dict[str, Any] = {"version": VERSION, "digest": digest, "categories": np.array(list(scene_map.routes), str)}
    arrays |= {"points": scene_map.points, "rooms": scene_map.rooms, "obstacles": scene_map.obstacles}
    arrays["loose"] = np.array(scene_map.loose, int)
    for index, routes in enumerate(scene_map.routes.values()):
        arrays |= {f"{name}_{index}": array for name, array in routes._asdict().items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, **arrays)


def read_map(path: Path, digest: str) -> SceneMap | None:
    """Returns None if the file is missing, damaged or built from another scene file, and so must be rebuilt."""
    try:
        with path.open("rb") as file, np.load(file) as arrays:
            if (version := int(arrays["version"])) <= VERSION:
                routes = {
                    str(category): Routes(*(arrays[f"{name}_{index}"] for name in Routes._fields))
                    for index, category in enumerate(arrays["categories"])
                }
                loose = tuple(map(int, arrays.get("loose", ())))
                scene_map = SceneMap(arrays["points"], arrays["rooms"], arrays["obstacles"], routes, loose)
                return scene_map if arrays["digest"] == digest and _is_valid(scene_map) else None
    except (OSError, EOFError, LookupError, TypeError, ValueError, zipfile.BadZipFile, zlib.error):
        return None
    raise InputError(f"map {path}: {unknown_version(version, VERSION)}")


def _is_valid(scene_map: SceneMap) -> bool:
    """Checks the shapes, and that the distance falls along every route, so that no route loops."""
    count = len(scene_map.rooms)
    return scene_map.points.shape == (count, 3) and all(
        ((routes.metres[np.arange(count) + routes.onward] < routes.metres) | (routes.onward == 0)).all()
        for routes in scene_map.routes.values()
    )
