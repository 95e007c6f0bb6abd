from collections import Counter

import numpy as np
import pytest

from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.tasks.houses import house_plan
from clawfleet.engine.tasks.houses.sampling import draw_episodes
from clawfleet.engine.tasks.split import SPLIT_FILE, builtin_episodes, write_split

EPISODES = builtin_episodes()


def bands(episodes):
    return np.bincount(np.searchsorted([3.5, 8, 20], [e.geodesic_distance for e in episodes]), minlength=4)


def of_house(scene_id):
    return sorted((e for e in EPISODES if e.scene_id == scene_id), key=lambda e: int(e.episode_id))


def test_the_split_has_the_real_one_s_counts_and_distances():
    counts = Counter(e.object_category for e in EPISODES)
    assert [counts[category] for category in CATEGORIES] == [218, 231, 148, 231, 205, 185]
    assert bands(EPISODES).tolist() == [492, 419, 307 - 39, 39]
    quantiles = np.percentile([e.geodesic_distance for e in EPISODES], [0, 50, 100])
    assert quantiles == pytest.approx([1.0, 4.4, 29.6], abs=0.1)


@pytest.mark.parametrize("scene_id", ["house00", "house17", "house32"])
def test_the_generator_still_gives_the_stored_episodes(scene_id):
    assert [each.episode for each in draw_episodes(scene_id)] == of_house(scene_id)


def test_writing_what_was_read_gives_the_same_file(tmp_path):
    write_split(EPISODES, tmp_path / "split.csv")
    assert (tmp_path / "split.csv").read_bytes() == SPLIT_FILE.read_bytes()


def test_the_first_dozen_cover_every_category_in_three_houses():
    assert {e.object_category for e in EPISODES[:12]} == set(CATEGORIES)
    assert len({e.scene_id for e in EPISODES[:12]}) == 3


def test_every_prefix_is_a_fair_sample():
    totals = Counter(e.object_category for e in EPISODES)
    for count in range(12, len(EPISODES), 7):
        prefix, share = EPISODES[:count], count / len(EPISODES)
        slack = 2 + 0.01 * count
        assert np.abs(bands(prefix) - share * bands(EPISODES)).max() <= slack
        found = Counter(e.object_category for e in prefix)
        assert max(abs(found[category] - share * totals[category]) for category in CATEGORIES) <= slack


def test_the_first_hundred_visit_many_houses_and_take_stairs_both_ways():
    first = EPISODES[:100]
    houses = {e.scene_id for e in first}
    assert len(houses) == 25
    sampled = [each for scene_id in houses if house_plan(scene_id).stairs for each in draw_episodes(scene_id)]
    climbs = Counter(each.climb for each in sampled if each.episode in first)
    assert climbs[1] >= 3 and climbs[-1] >= 3
