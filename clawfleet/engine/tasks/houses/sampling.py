"""Draws the episodes of the generated splits, following the counts and distances of HumanCLAW's validation split."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace
from functools import cache, lru_cache
from random import Random
from typing import NamedTuple

import numpy as np

from clawfleet.engine.tasks.episode import CATEGORIES, Episode
from clawfleet.engine.tasks.houses import SCENE_IDS, house, house_plan
from clawfleet.engine.tasks.houses.occupancy import OccupancyMap

CATEGORY_COUNTS = {"bed": 218, "couch": 231, "toilet": 148, "chair": 231, "potted_plant": 205, "tv": 185}
BANDS = (3.5, 8.0, 20.0)  # upper edges, in metres
START_CLEARANCE = 0.5
START_HEIGHT = 0.03  # above the floor
_TOTAL = sum(CATEGORY_COUNTS.values())
# The distances, as (rank, metres). The points at 13 and 23 m are not the real split's; they make long walks rarer.
_QUANTILES = ((0, 1.0), (491.5, 3.5), (608.5, 4.4), (910.5, 8.0), (1080, 13), (1178.5, 20), (1204, 23), (1217, 29.6))
_SHORT_HOUSES = 6  # these have 28 episodes, and the rest 30
_EPISODES_PER_VISIT = 4  # episodes in a row from one house, so that a short prefix loads few houses


class SampledEpisode(NamedTuple):
    episode: Episode
    climb: int  # +1 if the nearest target is upstairs, -1 if it is downstairs

    @property
    def traits(self) -> tuple[tuple[str, str | int], ...]:
        band = bisect_left(BANDS, self.episode.geodesic_distance or 0.0)
        return ("category", self.episode.object_category), ("band", band), ("climb", self.climb)


def generate_split() -> list[Episode]:
    return _interleave({scene_id: draw_episodes(scene_id) for scene_id in SCENE_IDS})


@cache
def _assign_to_houses() -> dict[str, tuple[list[float], list[str]]]:
    """Each house's distances, longest first, and categories. Only floor plans are read, so houses stay independent."""
    rng = Random("deal")
    short = rng.sample(SCENE_IDS, _SHORT_HOUSES)
    remaining = {scene_id: 28 if scene_id in short else 30 for scene_id in SCENE_IDS}
    # Each category's episodes are spread evenly along one list, which is then cut into houses.
    categories = sorted(((i + 0.5) / count, name) for name, count in CATEGORY_COUNTS.items() for i in range(count))
    assigned: dict[str, tuple[list[float], list[str]]] = {
        scene_id: ([], [categories.pop()[1] for _ in range(count)]) for scene_id, count in remaining.items()
    }
    length = {scene_id: house_plan(scene_id).bounds.size[0] for scene_id in SCENE_IDS}
    longest = max(length, key=length.__getitem__)
    ranks, metres = zip(*_QUANTILES, strict=True)
    for distance in np.interp(range(_TOTAL), ranks, metres)[::-1].tolist():
        fitting = [s for s in SCENE_IDS if remaining[s] and distance <= 0.9 * length[s]] or [longest]
        (scene_id,) = rng.choices(fitting, [remaining[s] ** 2 for s in fitting])
        assigned[scene_id][0].append(distance)
        remaining[scene_id] -= 1
    return assigned


def draw_episodes(scene_id: str) -> list[SampledEpisode]:
    """A house's episodes, in the order of their ids."""
    rng, grid = Random(f"{scene_id} episodes"), OccupancyMap(house_plan(scene_id), house(scene_id))
    fields = {category: grid.geodesic(category).round(3) for category in CATEGORIES}
    starts = _possible_starts(grid, fields)
    distances, categories = _assign_to_houses()[scene_id][0], list(_assign_to_houses()[scene_id][1])
    sampled = []
    for wanted in distances:
        band = np.searchsorted(BANDS, wanted)
        misses = {}
        for category in dict.fromkeys(categories):
            field = fields[category]
            miss = abs(field - wanted) + (np.searchsorted(BANDS, field) != band)
            misses[category] = np.where(starts & (field >= 1), miss, np.inf)
        tolerance = min(miss.min() for miss in misses.values()) + 0.05
        category = rng.choice([name for name in categories if misses[name].min() <= tolerance])
        categories.remove(category)
        row, column = rng.choice(np.argwhere(misses[category] <= tolerance).tolist())
        starts &= np.hypot(grid.x[:, None] - grid.x[row], grid.z - grid.z[column]) > 0.25
        episode = _episode_at(rng, grid, (row, column), category, fields[category])
        goal = _descend(fields[category], row, column)
        sampled.append(SampledEpisode(episode, int(np.sign(grid.floor[goal] - grid.floor[row, column]))))
    rng.shuffle(sampled)
    return [each._replace(episode=replace(each.episode, episode_id=str(index))) for index, each in enumerate(sampled)]


@lru_cache(maxsize=128)
def draw_training_episodes(scene_id: str, rounds: int) -> tuple[Episode, ...]:
    """A training house's episodes, in rounds that each have every category once, and distances from short to long.

    A distance that the house is too small for becomes the nearest that it has.
    """
    rng, grid = Random(f"{scene_id} episodes"), OccupancyMap(house_plan(scene_id), house(scene_id))
    fields = {category: grid.geodesic(category).round(3) for category in CATEGORIES}
    nodes = np.nonzero(_possible_starts(grid, fields))
    # A start that is taken, or that is within a metre of a target, is infinitely far from every wanted distance.
    distances = {category: np.where(field[nodes] >= 1, field[nodes], np.inf) for category, field in fields.items()}
    ranks, metres = zip(*_QUANTILES, strict=True)
    episodes: list[Episode] = []
    for _ in range(rounds):
        categories, drawn = list(CATEGORIES), []
        for stratum in reversed(range(len(CATEGORIES))):  # the longest first, while every category is on offer
            wanted = np.interp((stratum + rng.random()) / len(CATEGORIES) * ranks[-1], ranks, metres)
            misses = {category: abs(distances[category] - wanted) for category in categories}
            tolerance = min(miss.min() for miss in misses.values()) + 0.1
            category = rng.choice([name for name in categories if misses[name].min() <= tolerance])
            categories.remove(category)
            start = rng.choice(np.flatnonzero(misses[category] <= tolerance).tolist())
            distances[category][start] = np.inf
            drawn.append(_episode_at(rng, grid, (nodes[0][start], nodes[1][start]), category, fields[category]))
        episodes += rng.sample(drawn, len(drawn))
    return tuple(replace(episode, episode_id=str(index)) for index, episode in enumerate(episodes))


def _possible_starts(grid: OccupancyMap, fields: dict[str, np.ndarray]) -> np.ndarray:
    """The nodes that are clear of furniture and stairs, and from which every category can be reached."""
    starts = (grid.clearance >= START_CLEARANCE) & np.isfinite(sum(fields.values()))
    if grid.plan.stairs:
        starts &= grid.plan.stairs.rect.distance(grid.x[:, None], grid.z) >= START_CLEARANCE
    return starts


def _episode_at(rng: Random, grid: OccupancyMap, node: tuple[int, int], category: str, field: np.ndarray) -> Episode:
    """An episode that starts at a node and faces a random way. It has no id yet."""
    x, z, floor = float(grid.x[node[0]]), float(grid.z[node[1]]), float(grid.floor[node])
    return Episode(
        scene_id=grid.scene.scene_id,
        episode_id="",
        object_category=category,
        init_offset=(round(-x, 3), round(z, 3), round(floor + START_HEIGHT, 3)),
        init_yaw=round(rng.uniform(-180, 180), 1),
        geodesic_distance=float(field[node]),
    )


def _descend(field: np.ndarray, row: int, column: int) -> tuple[int, int]:
    """The goal at the end of the shortest path from a node."""
    padded = np.pad(field, 2, constant_values=np.inf)
    while field[row, column] > 0:
        down, across = divmod(int(padded[row : row + 5, column : column + 5].argmin()), 5)
        row, column = row + down - 2, column + across - 2
    return row, column


def _interleave(houses: dict[str, list[SampledEpisode]]) -> list[Episode]:
    """Orders the episodes: it visits the houses in turn, and takes those whose traits the order so far most lacks."""
    totals = Counter(trait for sampled in houses.values() for each in sampled for trait in each.traits)
    seen: Counter[tuple[str, str | int]] = Counter()
    order: list[Episode] = []

    def shortfall(each: SampledEpisode) -> float:
        due = (len(order) + 1) / _TOTAL
        return sum((totals[trait] * due - seen[trait] - 0.5) / totals[trait] ** 0.5 for trait in each.traits)

    while any(houses.values()):
        waiting = [sampled for sampled in houses.values() if sampled]
        while waiting:
            sampled = waiting.pop(max(range(len(waiting)), key=lambda i: max(map(shortfall, waiting[i]))))
            for _ in range(min(_EPISODES_PER_VISIT, len(sampled))):
                best = max(sampled, key=shortfall)
                sampled.remove(best)
                seen.update(best.traits)
                order.append(best.episode)
    return order
