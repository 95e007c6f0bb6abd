from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binomtest

from clawfleet.analysis.statistics import (
    LeadTest,
    difference_interval,
    rate_bounds,
    rate_interval,
    ratio_difference_interval,
    ratio_interval,
)


def scenes_of(*sizes):
    return np.repeat(np.arange(len(sizes)), sizes)


@pytest.mark.parametrize("hits", [0, 1, 13, 30])
def test_one_scene_gives_the_exact_binomial_interval(hits):
    found, exact = rate_interval(np.arange(30) < hits, scenes_of(30)), binomtest(hits, 30).proportion_ci()
    assert (found.low, found.high, found.scenes) == pytest.approx((100 * exact.low, 100 * exact.high, 1), abs=1e-5)


def test_scenes_that_succeed_or_fail_whole_count_as_one_episode_each():
    scenes = scenes_of(*[20] * 5)
    found, exact = rate_interval(scenes < 2, scenes), binomtest(2, 5).proportion_ci()
    assert (found.low, found.high) == pytest.approx((100 * exact.low, 100 * exact.high))


def test_no_successes_and_no_disagreement_leave_more_room_in_five_scenes_than_in_a_hundred():
    few, many = scenes_of(*[20] * 5), np.arange(100)
    assert rate_interval(np.zeros(100), few).high > 15 > 4 > rate_interval(np.zeros(100), many).high > 3
    assert difference_interval(np.zeros(100), few).high > 10 > 3 > difference_interval(np.zeros(100), many).high > 2


def test_one_slight_collision_does_not_narrow_the_interval():
    scenes, shares = scenes_of(*[20] * 5), np.zeros(100)
    none = rate_interval(shares, scenes).high
    shares[0] = 0.01
    assert rate_interval(shares, scenes).high > 0.75 * none


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from([-1, 0, 1, 0.5, 1e-9]), st.sampled_from("abc")), min_size=1, max_size=30))
def test_an_interval_holds_its_estimate_whatever_the_order_and_mirrors(rows):
    values, scenes = np.array([x for x, _ in rows]), [scene for _, scene in rows]
    rate, difference = rate_interval(abs(values), scenes), difference_interval(values, scenes)
    assert 0 <= rate.low <= rate.estimate <= rate.high <= 100 and rate.low < rate.high
    assert -100 <= difference.low <= difference.estimate <= difference.high <= 100 and difference.low < difference.high
    assert rate_interval(abs(values)[::-1], scenes[::-1]) == pytest.approx(rate)
    assert difference_interval(-values, scenes).low == pytest.approx(-difference.high)


@pytest.mark.parametrize("total", [0, 2, 6])
def test_over_every_order_the_bounds_ever_miss_at_most_as_often_as_allowed(total):
    bounds = {(hits, seen): rate_bounds(hits, seen, 12, 0.2) for seen in range(1, 13) for hits in range(seen + 1)}
    missed = []
    for places in combinations(range(12), total):
        path = [bounds[sum(place < seen for place in places), seen] for seen in range(1, 13)]
        missed.append(any(not low <= 100 * total / 12 <= high for low, high in path))
        assert path[-1] == (100 * total / 12,) * 2
    assert sum(missed) / len(missed) <= 0.2 and any(missed) == bool(total)


def test_over_every_order_a_tie_is_called_a_lead_at_most_as_often_as_allowed():
    called = []
    for wins in combinations(range(12), 6):
        lead = LeadTest(12)
        called.append(any(lead.add(1 if place in wins else -1) >= 2 for place in range(12)))
    assert 0.1 < sum(called) / len(called) <= 0.5


def skewed_counts(rng, scenes, episodes):
    """Counts with a mean of 1.5, as of disturbed objects. Scenes differ greatly, and so do their episodes."""
    scene = np.repeat(np.arange(scenes), episodes)
    return rng.poisson(1.5 * rng.gamma(4, 1 / 4, scenes)[scene] * rng.exponential(size=len(scene))), scene


@pytest.mark.parametrize(("scenes", "episodes"), [(41, 30), (5, 20)])
def test_the_intervals_of_amounts_cover_their_true_values(scenes, episodes):
    rng, draws, hits = np.random.default_rng(5), 400, np.zeros(3)
    for _ in range(draws):
        (counts, scene), (others, _) = (skewed_counts(rng, scenes, episodes) for _ in range(2))
        lengths, ones = rng.gamma(0.5 * counts, 4), np.ones(len(counts))  # a mean of 2 for each object
        gap = ratio_difference_interval(np.c_[counts + 1, ones], np.c_[others, ones], scene)
        found = ratio_interval(counts, ones, scene), ratio_interval(lengths, counts, scene), gap
        hits += [each.low <= true <= each.high for each, true in zip(found, (1.5, 2, 1), strict=True)]
    assert (hits / draws > 0.92).all() and (hits / draws < 0.995).all()


def test_an_amount_that_never_varies_or_is_seen_once_has_no_bounds():
    for values, weights in ([0, 0, 0], [1, 1, 1]), ([0.1, 0.2, 0.3], [1, 2, 3]), ([0, 5, 0], [0, 2, 0]):
        assert ratio_interval(values, weights, [*"abc"]).as_json()["high"] is None
    assert ratio_difference_interval([(5, 2), (0, 0)], [(1, 1), (9, 1)], [*"ab"]).high == np.inf
