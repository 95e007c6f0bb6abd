"""What `--episodes` and the selectors pick, and so which world a run is in."""

import filecmp
import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from clawfleet.engine.release.root import find_release
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.lists import FIELDS, listed_rows, matching, read_list
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.engine.userfiles import user_path
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.shards import cut_shard

_RELEASE_SETS = ("one", "val100", "fullval")
_VAL100 = "resources/benchmark/val100.json"


def is_generated(config: RunConfig) -> bool:
    """Whether the episodes are in the generated houses. A list is taken to be where its first row is."""
    if _set_name(config):
        return _set_name(config) not in _RELEASE_SETS
    scene_id = listed_rows(_list_path(config))[0][0]
    return any(episode.scene_id == scene_id for episode in builtin_episodes())


def select(config: RunConfig, split: list[Episode], split_name: str) -> list[Episode]:
    whole = whole_set(config, split, split_name)
    return [whole[place] for place in cut_shard(config.shard, whole).places] if config.shard else whole


def whole_set(config: RunConfig, split: list[Episode], split_name: str) -> list[Episode]:
    """Of all shards together."""
    name, episodes = _set_name(config), split
    if name == "val100":
        episodes = read_list(find_release(config.release) / _VAL100, split, split_name)
    elif name is None:
        episodes = read_list(_list_path(config), split, split_name)
    elif name not in _RELEASE_SETS:
        count = re.fullmatch(r"builtin:([0-9]{1,9})", name)
        if not count or not 1 <= int(count[1]) <= len(split):
            raise InputError(f"episodes {config.episodes}: expected builtin:N, with N from 1 to {len(split)}")
        episodes = split[: int(count[1])]

    selectors = {field: value for field in FIELDS if (value := getattr(config, field)) is not None}
    episodes = matching(episodes, config.episodes, selectors)
    if name == "one":
        if selectors and len(episodes) > 1:
            raise InputError(f"episodes one: {len(episodes)} match; add --episode-id, or give --episodes fullval")
        episodes = episodes[:1]
    if config.offset >= len(episodes):
        raise InputError(f"episodes {config.episodes}: cannot skip {config.offset} of the {len(episodes)} that match")
    episodes = episodes[config.offset :][: config.limit or None]
    return [replace(episode, rollout=index) for episode in episodes for index in range(config.n_rollouts)]


def is_set_name(episodes: str) -> bool:
    """Or else it is the path of a list."""
    return episodes.lower() in _RELEASE_SETS or bool(re.fullmatch(r"builtin(:.*|\W?[0-9]*)", episodes.lower()))


def _set_name(config: RunConfig) -> str | None:
    return config.episodes.lower() if isinstance(config.episodes, str) and is_set_name(config.episodes) else None


def _list_path(config: RunConfig) -> Path:
    """The release reads a relative path from its root, and everything else from the working folder. Both work."""
    here = there = user_path(config.episodes)
    with suppress(InputError):
        there = find_release(config.release) / here
    found = list(filter(os.path.isfile, (here, there)))
    if len(found) == 2 and not filecmp.cmp(here, there, shallow=False):
        raise InputError(f"episode list {here}: {here.absolute()} and {there} differ; give the full path of one")
    return found[0] if found else here
