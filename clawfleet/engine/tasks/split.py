"""The generated split, which ships as a CSV file, and the choice of episodes from any split by a list or by selectors.

`python -m clawfleet.engine.tasks.split` writes the CSV file again.
"""

import csv
import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from clawfleet.engine.tasks.episode import CATEGORIES, Episode
from clawfleet.errors import InputError
from clawfleet.utils.validation import read_object

SELECTOR_FIELDS = ("scene_id", "episode_id", "object_category")

# The number goes up whenever a house or an episode changes, since scores then stop being comparable.
SPLIT_FILE = Path(__file__).with_name("split_v1.csv")
_COLUMNS = ("scene_id", "episode_id", "category", "offset_0", "offset_1", "offset_2", "yaw", "geodesic")


def builtin_episodes() -> list[Episode]:
    """All 1,218 episodes, in an order whose every prefix is a fair sample."""
    with SPLIT_FILE.open(encoding="utf-8", newline="") as file:
        _, *rows = csv.reader(file)
    return [
        Episode(
            scene_id=scene_id,
            episode_id=episode_id,
            object_category=category,
            init_offset=(float(a), float(b), float(c)),
            init_yaw=float(yaw),
            geodesic_distance=float(geodesic),
        )
        for scene_id, episode_id, category, a, b, c, yaw, geodesic in rows
    ]


def write_split(episodes: Iterable[Episode], path: Path) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(_COLUMNS)
        for e in episodes:
            row = e.scene_id, e.episode_id, e.object_category, *e.init_offset, e.init_yaw, e.geodesic_distance
            writer.writerow(row)


def read_list_rows(path: Path) -> list[tuple[str, ...]]:
    """The `SELECTOR_FIELDS` of each row of an episode list."""
    listing = read_object(path, "episode list")
    where = f"episode list {path}"
    if "episodes" not in listing:
        raise InputError(f"{where}: episodes: {_missing_key('episodes', listing)}")
    rows = listing["episodes"]
    if not isinstance(rows, list) or not rows:
        raise InputError(f"{where}: episodes: expected a list of at least one episode")
    if (count := listing.get("n_episodes")) is not None and _normalise(count) != str(len(rows)):
        raise InputError(f"{where}: n_episodes: is {count!r}, but {len(rows)} episodes are listed")
    return [
        tuple(_read_field(row, f, f"{where}: episodes[{index}]") for f in SELECTOR_FIELDS)
        for index, row in enumerate(rows)
    ]


def read_episode_list(path: Path, split: Sequence[Episode], split_name: str) -> list[Episode]:
    """The episodes of `split` that a list names, in the list's order."""
    known = {(_normalise(episode.scene_id), _normalise(episode.episode_id)): episode for episode in split}
    chosen: dict[Episode, int] = {}
    for index, (scene_id, episode_id, category) in enumerate(read_list_rows(path)):
        at = f"episode list {path}: episodes[{index}]"
        episode = known.get((scene_id, episode_id))
        if episode is None:
            raise InputError(f"{at}: {split_name} has no episode {episode_id!r} in scene {scene_id!r}")
        if _normalise(episode.object_category) != category:
            raise InputError(f"{at}.object_category: this episode's is {episode.object_category!r}, not {category!r}")
        if chosen.setdefault(episode, index) != index:
            raise InputError(f"{at}: repeats episodes[{chosen[episode]}]")
    return list(chosen)


def filter_episodes(episodes: list[Episode], source: str | Path, selectors: dict[str, Any]) -> list[Episode]:
    """The episodes that match every selector. Its keys are among `SELECTOR_FIELDS`."""
    for field, value in selectors.items():
        episodes = [episode for episode in episodes if _normalise(getattr(episode, field)) == _normalise(value)]
        if not episodes:
            raise InputError(f"episodes {source}: none is left with {field} {value!r}")
    return episodes


def _read_field(row: Any, field: str, at: str) -> str:
    if not isinstance(row, dict):
        raise InputError(f"{at}: expected an object with {', '.join(SELECTOR_FIELDS)}")
    if type(row.get(field)) not in (str, int, float):
        raise InputError(f"{at}.{field}: {'expected text or a number' if field in row else _missing_key(field, row)}")
    return _normalise(row[field])


def _missing_key(key: str, holder: dict[str, Any]) -> str:
    """The cause for a missing key. Other keys are allowed, so this is the only place to point out a misspelling."""
    others = {name.lower(): name for name in holder if name not in (*SELECTOR_FIELDS, "n_episodes")}
    nearest = difflib.get_close_matches(key, others, n=1, cutoff=0.7)
    return "missing" + (f"; is {others[nearest[0]]!r} a misspelling of it?" if nearest else "")


def _normalise(value: object) -> str:
    """A value as the split spells it: 3.0 is "3", and "Potted Plant" and "potted-plant" are "potted_plant"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = "_".join(str(value).lower().split())
    return category if (category := text.replace("-", "_")) in CATEGORIES else text


if __name__ == "__main__":
    from clawfleet.engine.tasks.houses.sampling import generate_split  # needs SciPy, which reading the split does not

    write_split(generate_split(), SPLIT_FILE)
    print(SPLIT_FILE)
