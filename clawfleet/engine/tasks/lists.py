"""Choosing episodes: `builtin:N`, a list in a file, and the three selectors."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.engine.userfiles import read_object, user_path
from clawfleet.errors import InputError

FIELDS = ("scene_id", "episode_id", "object_category")
_RELEASE_SETS = ("one", "val100", "fullval")


def select_episodes(source: str | Path, **selectors: str | int | None) -> list[Episode]:
    """`selectors` are named as in FIELDS; None matches all."""
    split = builtin_episodes()
    if isinstance(source, str) and source.startswith("builtin"):
        count = re.fullmatch(r"builtin:([0-9]{1,9})", source)
        if count and 1 <= int(count[1]) <= len(split):
            episodes = split[: int(count[1])]
        elif Path(source).is_file():
            episodes = _read_list(Path(source), split)
        else:
            raise InputError(f"episodes {source}: expected builtin:N, with N from 1 to {len(split)}")
    elif source in _RELEASE_SETS:
        raise InputError(f"episodes {source}: this set needs Habitat and HSSD, not supported yet; use builtin:N")
    else:
        episodes = _read_list(user_path(source), split)
    for field, value in selectors.items():
        if value is not None:
            episodes = [episode for episode in episodes if getattr(episode, field) == _tidy(value)]
            if not episodes:
                raise InputError(f"episodes {source}: none is left with {field} {value!r}")
    return episodes


def _read_list(path: Path, split: Sequence[Episode]) -> list[Episode]:
    listing = read_object(path, "episode list")
    where = f"episode list {path}"
    rows = listing.get("episodes")
    if not isinstance(rows, list) or not rows:
        raise InputError(f"{where}: episodes: expected a list of at least one episode")
    if _tidy(listing.get("n_episodes", len(rows))) != str(len(rows)):
        raise InputError(f"{where}: n_episodes: is {listing['n_episodes']!r}, but {len(rows)} episodes are listed")
    known = {(episode.scene_id, episode.episode_id): episode for episode in split}
    chosen: dict[Episode, int] = {}
    for index, row in enumerate(rows):
        at = f"{where}: episodes[{index}]"
        scene_id, episode_id, category = (_field(row, field, at) for field in FIELDS)
        episode = known.get((scene_id, episode_id))
        if episode is None:
            raise InputError(f"{at}: the generated split has no episode {episode_id!r} in scene {scene_id!r}")
        if episode.object_category != category:
            raise InputError(f"{at}.object_category: this episode's is {episode.object_category!r}, not {category!r}")
        if chosen.setdefault(episode, index) != index:
            raise InputError(f"{at}: repeats episodes[{chosen[episode]}]")
    return list(chosen)


def _field(row: Any, field: str, at: str) -> str:
    if not isinstance(row, dict):
        raise InputError(f"{at}: expected an object with {', '.join(FIELDS)}")
    if type(row.get(field)) not in (str, int, float):
        raise InputError(f"{at}.{field}: {'expected text or a number' if field in row else 'missing'}")
    return _tidy(row[field])


def _tidy(value: object) -> str:
    """As the split spells it: 3 and 3.0 are "3", and "Potted Plant" is "potted_plant"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "_".join(str(value).lower().split())
