"""How a batch of any size and mix of skills is cut into tiles of a few fixed sizes. Needs only the standard library."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

TILE = 32  # calls. This size defines a call's bits; another is used only where it gives the same.
LADDER = (8, 16, TILE, 64, 128)


@dataclass(frozen=True)
class Tile:
    skill: str
    size: int
    calls: list[int]  # their places in the batch; the rest of the tile is padding


def cut(skills: Sequence[str], sizes: Sequence[int]) -> list[Tile]:
    """Each skill fills the largest size, and its remainder takes the smallest that holds it.

    Skills take turns in the result, so that every skill's stream has work before any is given more.
    """
    places = defaultdict(list)
    for index, skill in enumerate(skills):
        places[skill].append(index)
    largest, queues = max(sizes), []
    for skill, indices in places.items():
        parts = [indices[start : start + largest] for start in range(0, len(indices), largest)]
        queues.append([Tile(skill, min(size for size in sizes if size >= len(part)), part) for part in parts])
    return [tile for turn in zip_longest(*queues) for tile in turn if tile]


def padding(tiles: Sequence[Tile]) -> float:
    """The share of the tiles' rows that hold no call."""
    return 1 - sum(len(tile.calls) for tile in tiles) / sum(tile.size for tile in tiles)
