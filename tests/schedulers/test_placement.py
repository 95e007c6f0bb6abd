import heapq
import math
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.schedulers.placement import PlacementPolicy, QueuedJob, SceneQueues, scenes_per_simulator


def simulate(entries, seconds, limit, total, simulators, watch=lambda live: None, length=lambda job: 1):
    """When each model's last episode ends, on a virtual clock."""
    policy = PlacementPolicy(entries, dict.fromkeys(seconds, limit), total, simulators)
    now, live, ended, finished = 0, [], {}, []
    while True:
        while taken := policy.take(lambda job: True, lambda model: False):
            heapq.heappush(live, (now + seconds[entries[taken[0]].model] * length(taken[0]), *taken))
            watch(live)
        if not live:
            assert sorted(finished) == list(range(len(entries)))
            return ended
        now, job, _ = heapq.heappop(live)
        policy.release(job)
        finished.append(job)
        ended[entries[job].model] = now


@pytest.mark.parametrize("seed", range(20))
def test_every_job_is_run_once_within_every_limit(seed):
    draw = random.Random(seed)
    seconds = {f"m{n}": draw.uniform(1, 30) for n in range(draw.randint(1, 5))}
    scenes = [(f"s{draw.randrange(9)}", n // 25) for n in range(60)]
    entries = [QueuedJob(model, *scene) for scene in scenes for model in seconds]
    limit, total, simulators = draw.randint(1, 20), draw.randint(1, 60), draw.randint(1, 4)

    def watch(live):
        assert len(live) <= total and max(Counter(entries[job].model for _, job, _ in live).values()) <= limit
        loaded = Counter(simulator for simulator, _ in {(at, entries[job].scene) for _, job, at in live})
        assert max(loaded.values()) <= scenes_per_simulator(len(seconds)) + len(seconds) - 1

    simulate(entries, seconds, limit, total, simulators, watch)


@pytest.mark.parametrize("scenes", [1, 12])
def test_a_slow_model_does_not_hold_up_a_quick_one(scenes):
    def entries(*models):
        return [QueuedJob(model, f"s{n * scenes // 120}") for n in range(120) for model in models]

    alone = simulate(entries("quick"), {"quick": 1}, 16, 16, 2)
    assert simulate(entries("slow", "quick"), {"slow": 1000, "quick": 1}, 16, 32, 2)["quick"] == alone["quick"]
    assert simulate(entries("slow", "quick"), {"slow": 1000, "quick": 1}, 16, 16, 2)["quick"] <= 2 * alone["quick"]


@pytest.mark.parametrize("scenes", [1, 8])
def test_long_episodes_do_not_pile_up_on_one_simulator(scenes):
    entries = [QueuedJob("m", f"s{n * scenes // 160}") for n in range(160)]
    ended = simulate(entries, {"m": 1}, 4, 4, 4, length=lambda job: 1 if job % 4 else 20)["m"]
    assert ended <= (40 * 20 + 120) / 4 + 20  # an even share and one long episode; dealt in turn, they would take 800


@pytest.mark.parametrize("simulators", [35, 41, 46, 50, 56, 64, 128])
@pytest.mark.parametrize("at_a_time", [1, 7, 128])
def test_a_whole_split_starts_at_once_in_even_shares_however_the_simulators_come_up(simulators, at_a_time):
    counts = random.Random(simulators).sample([30] * 35 + [28] * 6, 41)
    entries = [QueuedJob("m", f"s{scene}") for scene, count in enumerate(counts) for _ in range(count)]
    policy, share, placed = PlacementPolicy(entries, {"m": 1218}, 1218, 0), math.ceil(1218 / simulators), {}
    for up in (*range(at_a_time, simulators, at_a_time), simulators):
        policy.resize(dict.fromkeys(range(up), share if up < simulators else 1218))
        while taken := policy.take(lambda job: True, lambda model: False):
            placed[taken[0]] = taken[1]
    assert len(placed) == 1218 and max(Counter(placed.values()).values()) == share
    assert max(Counter(at for at, _ in {(at, entries[job].scene) for job, at in placed.items()}).values()) <= 2


@pytest.mark.parametrize("seed", range(20))
def test_scenes_of_any_sizes_are_all_run_when_every_episode_may_start_at_once(seed):
    draw = random.Random(seed)
    entries = [QueuedJob("m", f"s{scene}") for scene in range(draw.randint(2, 12)) for _ in range(draw.randint(1, 15))]
    simulators = draw.randint(1, 15)

    def watch(live):
        assert max(Counter(at for *_, at in live).values()) <= math.ceil(len(entries) / simulators)
        assert max(Counter(at for at, _ in {(at, entries[job].scene) for _, job, at in live}).values()) <= 2

    simulate(entries, {"m": 1}, len(entries), len(entries), simulators, watch, lambda job: draw.randint(1, 100))


def test_short_room_goes_to_a_throttled_model_last_and_a_refused_job_stays_queued():
    policy = PlacementPolicy([QueuedJob(model, "") for model in "aabb"], {"a": 2, "b": 2}, 4, 1)
    assert policy.take(lambda job: False, lambda model: False) is None
    assert [policy.take(lambda job: True, lambda model: model == "a")[0] for _ in range(4)] == [2, 3, 0, 1]


@pytest.mark.parametrize("seed", range(100))
def test_every_job_finishes_once_while_simulators_come_and_go(seed):
    draw = random.Random(seed)
    entries = [QueuedJob(draw.choice("ab"), f"s{draw.randrange(6)}") for _ in range(50)]
    policy = PlacementPolicy(entries, {"a": 8, "b": 8}, 12, 0)
    slots, live, finished = {}, {}, []
    for turn in range(2000):
        if not slots or draw.random() < 0.1:
            slots[turn] = draw.randint(1, 6)
        elif draw.random() < 0.1:
            del slots[draw.choice(list(slots))]
        policy.resize(slots)
        for job in [job for job, at in live.items() if at not in slots]:
            policy.release(job, again=True)
            del live[job]
        while taken := policy.take(lambda job: True, lambda model: False):
            assert taken[0] not in live
            live[taken[0]] = taken[1]
        assert len(live) <= 12 and all(count <= slots[at] for at, count in Counter(live.values()).items())
        assert live or not slots or not policy.waiting()
        if live:
            job, again = draw.choice(list(live)), draw.random() < 0.2
            policy.release(job, again)
            del live[job]
            finished += [] if again else [job]
        if not (live or policy.waiting()):
            break
    assert sorted(finished) == list(range(50))


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 5), st.lists(st.sampled_from("abcdef"), max_size=60), st.randoms(use_true_random=False))
def test_placement_gives_every_job_once_and_splits_a_scene_only_when_none_is_free(simulators, scenes, rng):
    queues, taken, loaded = SceneQueues(scenes), [], [[] for _ in range(simulators)]
    for _ in scenes:
        simulator = rng.randrange(simulators)
        job = queues.take(simulator)
        if loaded[simulator][-1:] != [scenes[job]]:
            left = {scene for index, scene in enumerate(scenes) if index not in taken}
            untouched = left - {scenes[index] for index in taken}
            assert not left & set(loaded[simulator]) and (scenes[job] in untouched or not untouched)
            loaded[simulator].append(scenes[job])
        taken.append(job)
        queues.release(simulator, job)
    assert queues.take(0) is None
    assert sorted(taken, key=scenes.__getitem__) == sorted(range(len(scenes)), key=scenes.__getitem__)


def test_a_simulator_with_nothing_left_joins_the_longest_queue():
    queues = SceneQueues("abbcccc")
    assert [queues.take(simulator) for simulator in (0, 1, 2, 0, 1, 1)] == [0, 1, 3, 4, 2, 5]


def test_a_simulator_with_two_scenes_live_waits_for_one_to_end():
    queues = SceneQueues("abbc")
    assert [queues.take(0) for _ in range(4)] == [0, 1, 2, None] and not queues.empty
    queues.release(0, 1)
    assert queues.take(0) is None
    queues.release(0, 0)
    assert queues.take(0) == 3 and queues.empty
