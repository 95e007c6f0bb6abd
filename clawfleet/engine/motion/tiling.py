"""How a batch of any size and mix of skills is cut into tiles of a few fixed sizes. Needs only the standard library."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

TILE = 8  # calls. This size defines a call's bits; another is used only where it gives the same.
LADDER = (4, TILE, 16, 32, 64, 128)


@dataclass(frozen=True)
class Tile:
    skill: str
    size: int
    calls: list[int]  # their places in the batch; the rest of the tile is padding


def cut(skills: Sequence[str], sizes: Sequence[int]) -> list[Tile]:
    """A skill's calls take the smallest size that holds them, if that adds fewer than `TILE` rows of padding.

    Otherwise they fill the largest size that they can, and the rest are cut in the same way.
    Skills take turns in the result, so that every skill's stream has work before any is given more.
    """
    places = defaultdict(list)
    for index, skill in enumerate(skills):
        places[skill].append(index)
    queues = []
    for skill, indices in places.items():
        queue = []
        while count := len(indices):
            close = [size for size in sizes if count <= size < count + TILE]
            size = min(close) if close else max((size for size in sizes if size < count), default=min(sizes))
            queue.append(Tile(skill, size, indices[:size]))
            indices = indices[size:]
        queues.append(queue)
    return [tile for turn in zip_longest(*queues) for tile in turn if tile]


def padding(tiles: Sequence[Tile]) -> float:
    """The share of the tiles' rows that hold no call."""
    return 1 - sum(len(tile.calls) for tile in tiles) / sum(tile.size for tile in tiles)
