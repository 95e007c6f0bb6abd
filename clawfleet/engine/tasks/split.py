"""The generated split, as package data. `python -m clawfleet.engine.tasks.split` writes it again."""

import csv
from collections.abc import Iterable
from pathlib import Path

from clawfleet.engine.tasks.episode import Episode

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
            writer.writerow(
                (e.scene_id, e.episode_id, e.object_category, *e.init_offset, e.init_yaw, e.geodesic_distance)
            )


if __name__ == "__main__":
    from clawfleet.engine.tasks.sampling import generate_split  # needs SciPy, which reading the split does not

    write_split(generate_split(), SPLIT_FILE)
    print(SPLIT_FILE)
