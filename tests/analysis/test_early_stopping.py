import random
from collections import Counter

import pytest
from pydantic import ValidationError

from clawfleet.analysis.early_stopping import EarlyStop, EarlyStopper, screening_order
from clawfleet.analysis.humanclaw import HUMANCLAW, SUCCESS
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.errors import InputError

SPLIT = builtin_episodes()
ORDER = screening_order(SPLIT, 0)


def records(rates, count):
    draw = random.Random(0)
    return [
        (run, episode.key, {"success": dict.fromkeys(SUCCESS, draw.random() < rate)})
        for episode in ORDER[:count]
        for run, rate in rates.items()
    ]


def verdicts(rows, **rule):
    runs = sorted({run for run, _, _ in rows})
    stopper = EarlyStopper(EarlyStop(**rule), ORDER, runs)
    for row in rows:
        stopper.record(*row)
    return {run: stopper.verdict(run) for run in runs}


def test_the_order_is_seeded_and_spreads_scenes_and_their_categories():
    assert ORDER == screening_order(SPLIT[::-1], 0) != screening_order(SPLIT, 1)
    assert Counter(ORDER) == Counter(SPLIT)
    for length in 41, 200, 600:
        seen = Counter(episode.scene_id for episode in ORDER[:length])
        for scene, size in Counter(episode.scene_id for episode in SPLIT).items():
            assert abs(seen[scene] - length * size / len(SPLIT)) < 2
    own = [episode.object_category for episode in ORDER if episode.scene_id == ORDER[0].scene_id]
    half = Counter(own[: len(own) // 2])
    assert all(abs(half[category] - size / 2) <= 1.5 for category, size in Counter(own).items())


def test_the_weak_stop_for_being_behind_and_the_strong_for_a_narrow_interval():
    found = verdicts(records({"strong": 0.5, "weak": 0.1}, 700))
    strong, weak = found["strong"], found["weak"]
    assert weak.reason == "NavSR@20cm is behind strong" and weak.length < 100 and weak.low < 10 < weak.high
    assert "known to within" in strong.reason and 9.8 < strong.high - strong.low <= 10
    assert strong.judged == [episode.key for episode in ORDER[: strong.length]]


def test_a_verdict_does_not_depend_on_the_order_of_arrival():
    rows = records({"a": 0.5, "b": 0.45, "c": 0.2, "d": 0.05}, 200)
    expected = verdicts(rows, width=22)
    assert all(expected.values())
    for seed in range(3):
        assert verdicts(random.Random(seed).sample(rows, len(rows)), width=22) == expected
    assert verdicts(sorted(rows, key=lambda row: row[0], reverse=True) + rows, width=22) == expected


def test_nothing_beyond_a_gap_is_judged_and_a_silent_run_holds_up_no_other():
    rows = records({"a": 1, "b": 0, "c": 0}, 100)
    found = verdicts([row for row in rows if row[:2] != ("c", ORDER[0].key)], width=0)
    assert found["b"] and not found["a"] and not found["c"]


def test_each_part_of_the_rule_has_its_effect():
    rows = records({"a": 1, "b": 0}, 100)
    assert verdicts(rows, width=0, behind=False) == {"a": None, "b": None}
    assert verdicts(rows, min_episodes=50)["b"].length == 50
    assert verdicts(rows)["b"].length < verdicts(rows, confidence=0.999)["b"].length
    assert verdicts(records({"a": 0}, len(ORDER))) == {"a": None}  # it has finished


def test_interact_counts_seat_episodes_only():
    rows = [("a", e.key, {"success": {"interact_sr": e.object_category in SEAT_CATEGORIES}}) for e in ORDER[:300]]
    assert verdicts(rows, metric=HUMANCLAW.stop_metric("InteractSR"))["a"].estimate == 100
    with pytest.raises(InputError, match="no episode counts toward interact_sr"):
        EarlyStopper(
            EarlyStop(metric="interact_sr"), [e for e in ORDER if e.object_category not in SEAT_CATEGORIES], ["a"]
        )


@pytest.mark.parametrize("keys", [{"width": -1}, {"width": True}, {"confidence": 95}, {"wide": 1}])
def test_a_wrong_rule_is_refused(keys):
    with pytest.raises(ValidationError, match=next(iter(keys))):
        EarlyStop(**keys)


def test_a_metric_that_is_no_success_rate_is_refused():
    with pytest.raises(InputError, match="early_stop: metric: expected one of find_sr"):
        HUMANCLAW.stop_metric("jerk")
