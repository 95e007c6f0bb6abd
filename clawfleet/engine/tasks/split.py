"""The two generated splits, and the choice of episodes from any split by a list or by selectors.

The test split, `builtin:N`, ships as a CSV file. The training split, `builtin-train:N`, is drawn as it is read.
`python -m clawfleet.engine.tasks.split` writes the CSV file again.
"""

import csv
import difflib
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, overload

from clawfleet.engine.tasks.episode import CATEGORIES, Episode
from clawfleet.engine.tasks.houses import TRAINING_SCENE_IDS
from clawfleet.errors import InputError
from clawfleet.utils.validation import read_object

SELECTOR_FIELDS = ("scene_id", "episode_id", "object_category")

# The number goes up whenever a house or an episode changes, since scores then stop being comparable.
SPLIT_FILE = Path(__file__).with_name("split_v1.csv")
TEST_SPLIT, TRAINING_SPLIT = SPLIT_FILE.stem, "train_v1"  # as a run's settings name them
GENERATED_SPLITS = (TEST_SPLIT, TRAINING_SPLIT)
_COLUMNS = ("scene_id", "episode_id", "category", "offset_0", "offset_1", "offset_2", "yaw", "geodesic")

# The training split takes its houses in blocks. It goes through a block several times, and at each visit to a house it
# takes one round of episodes, which has every category once. So a short prefix has many houses, and is quick to draw.
_BLOCK_HOUSES, _ROUNDS = 50, 4
TRAINING_EPISODES = len(TRAINING_SCENE_IDS) * _ROUNDS * len(CATEGORIES)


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


class TrainingEpisodes(Sequence[Episode]):
    """The training split, or a slice of it. It shares no house with the test split.

    An episode depends only on its index. It is drawn when it is read, together with the others of its house.
    """

    def __init__(self, indices: range = range(TRAINING_EPISODES)) -> None:
        self._indices = indices

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Episode: ...

    @overload
    def __getitem__(self, index: slice) -> "TrainingEpisodes": ...

    def __getitem__(self, index: int | slice) -> "Episode | TrainingEpisodes":
        if isinstance(index, slice):
            return TrainingEpisodes(self._indices[index])
        visit, place = divmod(self._indices[index], len(CATEGORIES))
        block, visit = divmod(visit, _BLOCK_HOUSES * _ROUNDS)
        round_, house = divmod(visit, _BLOCK_HOUSES)
        return _training_house(TRAINING_SCENE_IDS[block * _BLOCK_HOUSES + house])[round_ * len(CATEGORIES) + place]


def _training_house(scene_id: str) -> Sequence[Episode]:
    from clawfleet.engine.tasks.houses.sampling import draw_training_episodes  # needs SciPy, which is slow to import

    return draw_training_episodes(scene_id, _ROUNDS)


def is_generated_set(name: str) -> bool:
    """Whether `--episodes` is meant for a generated split, even if `generated_set` would refuse its spelling."""
    return bool(re.fullmatch(r"builtin([-_]?train)?(:.*|\W?[0-9]*)", name.lower()))


def generated_set(name: str) -> Sequence[Episode]:
    """The episodes of `builtin:N` or `builtin-train:N`."""
    is_training = "train" in name.lower()
    prefix = "builtin-train" if is_training else "builtin"
    split: Sequence[Episode] = TrainingEpisodes() if is_training else builtin_episodes()
    count = re.fullmatch(prefix + r":([0-9]{1,9})", name.lower())
    if not count or not 1 <= int(count[1]) <= len(split):
        raise InputError(f"episodes {name}: expected {prefix}:N, with N from 1 to {len(split)}")
    return split[: int(count[1])]


def generated_list(path: Path) -> list[Episode]:
    """The episodes that a list names in the generated houses. Its first row decides which split they must be in."""
    scene_ids = dict.fromkeys(row[0] for row in read_list_rows(path))
    if split_of(next(iter(scene_ids))) == TEST_SPLIT:
        return read_episode_list(path, builtin_episodes(), "the generated split")
    houses = (scene_id for scene_id in scene_ids if split_of(scene_id) == TRAINING_SPLIT)
    return read_episode_list(path, [each for house in houses for each in _training_house(house)], "the training split")


def split_of(scene_id: str) -> str:
    """The name of the generated split that a house belongs to."""
    return TRAINING_SPLIT if scene_id in TRAINING_SCENE_IDS else TEST_SPLIT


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
    if "settings" in listing:  # a run.json, which lists an episode once for each of its rollouts
        rows = [row for row in rows if not (isinstance(row, dict) and row.get("rollout"))] or rows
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


def filter_episodes(episodes: Sequence[Episode], source: str | Path, selectors: dict[str, Any]) -> Sequence[Episode]:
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
