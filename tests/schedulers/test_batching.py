from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.schedulers.batching import Batcher, message_pace_s, pace_s


@settings(derandomize=True, deadline=None)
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


def test_messages_gather_only_among_many_episodes_or_before_a_queue_and_never_for_long():
    assert pace_s(1, 0) == 0 < pace_s(8, 0) < pace_s(256, 0) < pace_s(8, 0.4) < pace_s(9999, 3600) < 0.2
    assert message_pace_s(0.1) == 0 < 5 * message_pace_s(1) <= 0.1 and message_pace_s(3600) <= 0.1
