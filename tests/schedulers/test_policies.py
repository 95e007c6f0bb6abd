from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.schedulers.batching import Batcher, message_pace_s, pace_s
from clawfleet.schedulers.placement import SceneQueues

seeded = settings(derandomize=True, deadline=None)


@seeded
@given(st.integers(1, 6), st.lists(st.lists(st.sampled_from(["walk"] * 4 + ["turn", "sit"]), max_size=10), max_size=20))
def test_a_batch_is_as_full_as_it_can_be_and_holds_the_oldest_call(size, arrivals):
    batcher, waiting, count = Batcher(size), [], 0
    for skills in arrivals:
        for skill in skills:
            batcher.add(skill, count)
            waiting.append(count)
            count += 1
        batch = batcher.take()
        assert len(set(batch)) == len(batch) == min(size, len(waiting))
        assert set(waiting[:1]) <= set(batch) <= set(waiting)
        waiting = [call for call in waiting if call not in batch]
        assert len(batcher) == len(waiting)


def test_an_overfull_queue_is_served_in_batches_of_few_skills():
    batcher = Batcher(3)
    for skill in ["walk", "turn"] * 3:
        batcher.add(skill, skill)
    assert [batcher.take(), batcher.take(), batcher.take()] == [["walk"] * 3, ["turn"] * 3, []]


@seeded
@given(st.integers(1, 5), st.lists(st.sampled_from("abcdef"), max_size=60), st.randoms(use_true_random=False))
def test_placement_gives_every_job_once_and_splits_a_scene_only_when_none_is_free(simulators, scenes, rng):
    placement, taken, loaded = SceneQueues(scenes), [], [[] for _ in range(simulators)]
    for _ in scenes:
        simulator = rng.randrange(simulators)
        job = placement.take(simulator)
        if loaded[simulator][-1:] != [scenes[job]]:
            left = {scene for index, scene in enumerate(scenes) if index not in taken}
            untouched = left - {scenes[index] for index in taken}
            assert not left & set(loaded[simulator]) and (scenes[job] in untouched or not untouched)
            loaded[simulator].append(scenes[job])
        taken.append(job)
        placement.release(simulator, job)
    assert placement.take(0) is None
    assert sorted(taken, key=scenes.__getitem__) == sorted(range(len(scenes)), key=scenes.__getitem__)


def test_a_simulator_with_nothing_left_joins_the_longest_queue():
    placement = SceneQueues("abbcccc")
    assert [placement.take(simulator) for simulator in (0, 1, 2, 0, 1, 1)] == [0, 1, 3, 4, 2, 5]


def test_a_simulator_with_two_scenes_live_waits_for_one_to_end():
    placement = SceneQueues("abbc")
    assert [placement.take(0) for _ in range(4)] == [0, 1, 2, None] and not placement.empty
    placement.release(0, 1)
    assert placement.take(0) is None
    placement.release(0, 0)
    assert placement.take(0) == 3 and placement.empty


def test_messages_gather_only_among_many_episodes_or_before_a_queue_and_never_for_long():
    assert pace_s(1, 0) == 0 < pace_s(8, 0) < pace_s(256, 0) < pace_s(8, 0.4) < pace_s(9999, 3600) < 0.2
    assert message_pace_s(0.1) == 0 < 5 * message_pace_s(1) <= 0.1 and message_pace_s(3600) <= 0.1
