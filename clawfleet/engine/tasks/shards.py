"""Dividing a set of episodes into shards, which separate jobs run (`--shard I/N`)."""

import hashlib
import json
import re
from collections.abc import Sequence

from clawfleet.engine.store.manifest import RunManifest, Shard
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError


def read_shard(text: object) -> tuple[int, int]:
    """Parses "I/N"."""
    found = re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*([0-9]{1,9})\s*", text) if isinstance(text, str) else None
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"--shard: expected I/N, where I counts from 1 to N, such as 1/4; found {text!r}")
    return int(found[1]), int(found[2])


def cut_shard(text: str, episodes: Sequence[Episode]) -> Shard:
    """The shard of `episodes` that `text`, "I/N", names."""
    index, count = read_shard(text)
    if count > len(episodes):
        raise InputError(f"--shard {index}/{count}: more shards than episodes, of which there are {len(episodes)}")
    places = partition([episode.scene_id for episode in episodes], count)[index - 1]
    return Shard(index=index, count=count, digest=set_digest(episodes), places=places)


def recorded_shard(manifest: RunManifest) -> Shard | None:
    """The shard that a run holds, or None. A shard that has been extended is an ordinary run."""
    shard = manifest.shard
    return shard if shard and len(shard.places) == len(manifest.episodes) else None


def set_digest(episodes: Sequence[Episode]) -> str:
    """A digest of the episodes' keys, in order. What the keys stand for is covered by a run's settings."""
    return hashlib.sha256(json.dumps([episode.key for episode in episodes]).encode()).hexdigest()[:16]


def partition(scenes: Sequence[str], count: int) -> list[list[int]]:
    """The indices into `scenes`, each episode's scene, that each shard gets. Their sizes differ by one at most.

    A shard takes the whole scenes that come nearest to filling it, and then a piece of one more.
    """
    by_scene: dict[str, list[int]] = {}
    for place, scene in enumerate(scenes):
        by_scene.setdefault(scene, []).append(place)
    groups, shards = list(by_scene.values()), []
    for index in range(count):
        size = len(scenes) // count + (index < len(scenes) % count)
        groups.sort(key=len, reverse=True)  # the smallest are kept for later shards, which have less choice
        places = [place for at in _largest_subset([*map(len, groups)], size) for place in groups.pop(at)]
        if missing := size - len(places):
            places, groups[0] = places + groups[0][:missing], groups[0][missing:]
        shards.append(sorted(places))
    return shards


def _largest_subset(sizes: list[int], capacity: int) -> list[int]:
    """The indices, highest first, of the sizes with the largest sum that is within `capacity`."""
    sums = [1]  # bit n of sums[k] is set if some of the first k sizes add up to n
    for size in sizes:
        sums.append((sums[-1] | sums[-1] << size) & ((2 << capacity) - 1))
    left, chosen = sums[-1].bit_length() - 1, []
    for at in reversed(range(len(sizes))):
        if not sums[at] >> left & 1:
            chosen.append(at)
            left -= sizes[at]
    return chosen
