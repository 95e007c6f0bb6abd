"""A grid map of a house: floor heights, the clearance around each point, and shortest paths."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph

from clawfleet.engine.tasks.houses.building import RISER, TREAD, FloorPlan
from clawfleet.engine.tasks.houses.geometry import Rect, footprint, outline, rotate_xz
from clawfleet.engine.world.scene import Scene, SceneObject

CELL = 0.1
RADIUS = 0.25  # of the disc whose shortest path is the geodesic
REACH = 0.45  # a geodesic ends this near a target
_FAR = 1.0  # clearances are measured up to here
# With their opposites, 16 directions: a path on the grid is at most 2.8% longer than the straight line.
_MOVES = ((1, 0), (0, 1), (1, 1), (1, -1), (2, 1), (2, -1), (1, 2), (1, -2))


class OccupancyMap:
    """Grids indexed [x, z]. Distances are exact at the nodes, so they interpolate well between them."""

    def __init__(self, plan: FloorPlan, scene: Scene) -> None:
        self.plan = plan
        self.scene = scene
        bounds = plan.bounds
        self.x = np.arange(bounds.x0, bounds.x1 + CELL, CELL)
        self.z = np.arange(bounds.z0, bounds.z1 + CELL, CELL)
        self.floor = np.full((self.x.size, self.z.size), np.nan)  # height; NaN outdoors
        for room in plan.rooms:
            self.floor[self._window(room.rect.grown(1e-6))] = room.floor
        if plan.stairs:
            rows, columns = self._window(plan.stairs.rect)
            self.floor[rows, columns] = RISER * (1 + (self.x[rows, None] - plan.stairs.rect.x0) // TREAD)
        # The distance to the nearest wall or solid part of an object, where the objects start.
        self.clearance = np.where(np.isnan(self.floor), 0.0, _FAR)
        for part in scene.stage:
            if part.solid and part.size[1] > 2:  # a wall, not a floor or a step
                rows, columns = window = self._window(outline(part).grown(_FAR))
                gap = outline(part).distance(self.x[rows, None], self.z[columns])
                self.clearance[window] = np.minimum(self.clearance[window], gap)
        for thing in scene.objects:
            rows, columns = window = self._window(footprint(thing).grown(_FAR))
            gap = _solid_distance(thing, self.x[rows, None], self.z[columns])
            self.clearance[window] = np.minimum(self.clearance[window], gap)

    def targets(self, category: str) -> list[SceneObject]:
        return [thing for thing in self.scene.objects if thing.category == category]

    def node(self, x: Any, z: Any) -> tuple[Any, Any]:
        """The indices of the nodes nearest to points."""
        rows = np.clip(np.rint((x - self.x[0]) / CELL), 0, self.x.size - 1)
        columns = np.clip(np.rint((z - self.z[0]) / CELL), 0, self.z.size - 1)
        return rows.astype(int), columns.astype(int)

    def sample(self, grid: np.ndarray, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """A grid interpolated at points."""
        return ndimage.map_coordinates(grid, [(x - self.x[0]) / CELL, (z - self.z[0]) / CELL], order=1, mode="nearest")

    def near(self, things: Iterable[SceneObject], reach: float) -> np.ndarray:
        """The nodes within `reach` of a solid part of any of the objects, and on its side of the walls."""
        nodes = np.zeros(self.floor.shape, bool)
        for thing in things:
            x, _, z = thing.position
            room = next(room for room in self.plan.rooms if room.rect.contains(Rect(x, z, x, z)))
            rows, columns = self._window(room.inside)
            nodes[rows, columns] |= _solid_distance(thing, self.x[rows, None], self.z[columns]) <= reach
        return nodes

    def geodesic(self, category: str) -> np.ndarray:
        """The length in metres of the shortest level path to a target, from each node; infinite where there is none."""
        goals = self.near(self.targets(category), REACH)
        return self.cost_to_goals(goals, np.where(self.clearance >= RADIUS, 1.0, np.inf))

    def cost_to_goals(self, goals: np.ndarray, cost: np.ndarray) -> np.ndarray:
        """The least cost from each node to any goal. `cost` is per metre, and infinite at closed nodes."""
        is_open = np.isfinite(cost)
        rows, columns = np.nonzero(is_open)
        number = np.full((cost.shape[0] + 4, cost.shape[1] + 4), -1)  # with a margin for the longest move
        number[rows + 2, columns + 2] = np.arange(rows.size)
        node_cost, edges = cost[is_open], []
        for down, across in _MOVES:
            neighbour = number[rows + 2 + down, columns + 2 + across]
            (tails,) = np.nonzero(neighbour >= 0)
            heads = neighbour[tails]
            edges.append(((node_cost[tails] + node_cost[heads]) / 2 * CELL * math.hypot(down, across), tails, heads))
        weights, tails, heads = (np.concatenate(column) for column in zip(*edges, strict=True))
        graph = sparse.csr_matrix((weights, (tails, heads)), shape=(rows.size, rows.size))
        result = np.full(cost.shape, np.inf)
        result[is_open] = csgraph.dijkstra(graph, directed=False, indices=np.flatnonzero(goals[is_open]), min_only=True)
        return result

    def _window(self, rect: Rect) -> tuple[slice, slice]:
        return slice(*self.x.searchsorted([rect.x0, rect.x1])), slice(*self.z.searchsorted([rect.z0, rect.z1]))


def _solid_distance(thing: SceneObject, x: Any, z: Any) -> np.ndarray:
    """The distance from points to the object's solid parts, seen from above."""
    x, z = rotate_xz(x - thing.position[0], z - thing.position[2], -thing.yaw)
    return np.min([outline(part).distance(x, z) for part in thing.parts if part.solid], axis=0)
