"""Choosing episodes of a split: by a list in a file, and by the three selectors."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from clawfleet.engine.tasks.episode import CATEGORIES, Episode
from clawfleet.engine.userfiles import read_object
from clawfleet.errors import InputError

FIELDS = ("scene_id", "episode_id", "object_category")


def listed_rows(path: Path) -> list[tuple[str, ...]]:
    """Each row's FIELDS."""
    listing = read_object(path, "episode list")
    where = f"episode list {path}"
    if "episodes" not in listing:
        raise InputError(f"{where}: episodes: {_missing('episodes', listing)}")
    rows = listing["episodes"]
    if not isinstance(rows, list) or not rows:
        raise InputError(f"{where}: episodes: expected a list of at least one episode")
    if (count := listing.get("n_episodes")) is not None and _tidy(count) != str(len(rows)):
        raise InputError(f"{where}: n_episodes: is {count!r}, but {len(rows)} episodes are listed")
    return [tuple(_field(row, f, f"{where}: episodes[{index}]") for f in FIELDS) for index, row in enumerate(rows)]


def read_list(path: Path, split: Sequence[Episode], split_name: str) -> list[Episode]:
    known = {(_tidy(episode.scene_id), _tidy(episode.episode_id)): episode for episode in split}
    chosen: dict[Episode, int] = {}
    for index, (scene_id, episode_id, category) in enumerate(listed_rows(path)):
        at = f"episode list {path}: episodes[{index}]"
        episode = known.get((scene_id, episode_id))
        if episode is None:
            raise InputError(f"{at}: {split_name} has no episode {episode_id!r} in scene {scene_id!r}")
        if _tidy(episode.object_category) != category:
            raise InputError(f"{at}.object_category: this episode's is {episode.object_category!r}, not {category!r}")
        if chosen.setdefault(episode, index) != index:
            raise InputError(f"{at}: repeats episodes[{chosen[episode]}]")
    return list(chosen)


def matching(episodes: list[Episode], source: str | Path, selectors: dict[str, Any]) -> list[Episode]:
    """`selectors` are named as in FIELDS."""
    for field, value in selectors.items():
        episodes = [episode for episode in episodes if _tidy(getattr(episode, field)) == _tidy(value)]
        if not episodes:
            raise InputError(f"episodes {source}: none is left with {field} {value!r}")
    return episodes


def _field(row: Any, field: str, at: str) -> str:
    if not isinstance(row, dict):
        raise InputError(f"{at}: expected an object with {', '.join(FIELDS)}")
    if type(row.get(field)) not in (str, int, float):
        raise InputError(f"{at}.{field}: {'expected text or a number' if field in row else _missing(field, row)}")
    return _tidy(row[field])


def _missing(key: str, holder: dict[str, Any]) -> str:
    """Other keys are allowed, so a misspelt one shows only by the right one's absence."""
    others = {name.lower(): name for name in holder if name not in (*FIELDS, "n_episodes")}
    nearest = difflib.get_close_matches(key, others, n=1, cutoff=0.7)
    return "missing" + (f"; is {others[nearest[0]]!r} a misspelling of it?" if nearest else "")


def _tidy(value: object) -> str:
    """As the split spells it: 3 and 3.0 are "3", and "Potted Plant" and "potted-plant" are "potted_plant"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "_".join(str(value).lower().split())
    return category if (category := text.replace("-", "_")) in CATEGORIES else text
