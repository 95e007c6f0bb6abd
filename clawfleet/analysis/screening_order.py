"""An order of episodes whose every prefix is a fair sample."""

import random
from collections import defaultdict
from collections.abc import Sequence

from clawfleet.engine.tasks.episode import Episode


def screening_order(episodes: Sequence[Episode], seed: int) -> list[Episode]:
    """Scenes take turns in proportion to their size, and within a scene so do categories.

    It depends on the set of episodes and not on their order.
    """
    draw = random.Random(f"screening {seed}")
    scenes: dict[str, dict[str, list[Episode]]] = defaultdict(lambda: defaultdict(list))
    for episode in sorted(episodes, key=lambda episode: episode.key):
        scenes[episode.scene_id][episode.object_category].append(episode)

    def shuffled(group: list[Episode]) -> list[Episode]:
        return sorted(group, key=lambda _: draw.random())  # only random() is promised to stay across Python versions

    def interleaved(groups: list[list[Episode]]) -> list[Episode]:
        places = [((turn + draw.random()) / len(group), e) for group in groups for turn, e in enumerate(group)]
        return [episode for _, episode in sorted(places, key=lambda place: place[0])]

    return interleaved([interleaved([*map(shuffled, scene.values())]) for scene in scenes.values()])
