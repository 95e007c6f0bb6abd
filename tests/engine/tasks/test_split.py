import hashlib
import json
from collections import Counter

import numpy as np
import pytest

from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.tasks.houses import SCENE_IDS, TRAINING_SCENE_IDS, house_plan
from clawfleet.engine.tasks.houses.sampling import draw_episodes, draw_training_episodes
from clawfleet.engine.tasks.split import (
    SELECTOR_FIELDS,
    SPLIT_FILE,
    TrainingEpisodes,
    builtin_episodes,
    generated_list,
    generated_set,
    is_generated_set,
    write_split,
)
from clawfleet.errors import InputError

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


def test_the_training_split_shares_no_house_with_the_test_split():
    assert not set(TRAINING_SCENE_IDS) & set(SCENE_IDS)
    ours = {house_plan(scene_id) for scene_id in TRAINING_SCENE_IDS[:200]}
    assert len(ours) == 200 and not ours & {house_plan(scene_id) for scene_id in SCENE_IDS}


def test_training_episodes_are_balanced_and_stay_the_same():
    first = list(generated_set("builtin-train:36"))
    assert set(Counter(e.object_category for e in first).values()) == {6}
    assert len({e.scene_id for e in first}) == 6 and len({e.key for e in first}) == 36
    assert np.abs(bands(first) - bands(EPISODES) * 36 / len(EPISODES)).max() <= 4
    # If this changes, so must the number in the split's name.
    assert hashlib.sha256(repr(first).encode()).hexdigest()[:12] == "98d0ab31477b"


def test_any_part_of_the_training_split_is_drawn_without_the_rest():
    draw_training_episodes.cache_clear()
    split = generated_set("Builtin-Train:120000")
    assert (split[-1].scene_id, split[-1].episode_id) == ("train4999", "23")
    assert list(split[299:][1:3]) == [split[300], split[301]]
    assert [(e.scene_id, e.episode_id) for e in split[300:302]] == [("train0000", "6"), ("train0000", "7")]
    assert draw_training_episodes.cache_info().misses == 2


@pytest.mark.parametrize("name", ["builtin-train", "builtin-train:0", "builtin-train:120001", "builtin_train:4"])
def test_a_wrong_training_set_gets_the_right_form(name):
    assert is_generated_set(name)
    with pytest.raises(InputError, match="expected builtin-train:N, with N from 1 to 120000"):
        generated_set(name)


def test_a_list_may_name_training_episodes_but_not_mix_the_splits(tmp_path):
    def listed(*episodes):
        rows = [{field: getattr(e, field) for field in SELECTOR_FIELDS} for e in episodes]
        (tmp_path / "list.json").write_text(json.dumps({"episodes": rows}))
        return generated_list(tmp_path / "list.json")

    split = TrainingEpisodes()
    assert listed(split[7], split[0]) == [split[7], split[0]]
    with pytest.raises(InputError, match=r"episodes\[1\]: the training split has no episode"):
        listed(split[0], EPISODES[0])


def test_a_training_house_that_is_hard_to_furnish_has_its_episodes():
    assert {e.object_category for e in draw_training_episodes("train1042", 1)} == set(CATEGORIES)


def test_a_run_s_manifest_lists_each_episode_once_however_many_rollouts_it_had(tmp_path):
    rows = [vars(e) | {"rollout": rollout} for e in EPISODES[:2] for rollout in (0, 1)]
    (tmp_path / "run.json").write_text(json.dumps({"settings": {}, "episodes": rows}))
    assert generated_list(tmp_path / "run.json") == EPISODES[:2]
