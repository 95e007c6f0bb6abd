import heapq
import math
import random
from collections import Counter

import pytest

from clawfleet.schedulers.placement import PlacementPolicy, QueuedJob, scenes_per_simulator


def play(entries, seconds, limit, total, simulators, watch=lambda live: None, length=lambda job: 1):
    """When each model's last episode ends, on a virtual clock."""
    dispatch = PlacementPolicy(entries, dict.fromkeys(seconds, limit), total, simulators)
    now, live, ended, played = 0, [], {}, []
    while True:
        while taken := dispatch.take(lambda job: True, lambda model: False):
            heapq.heappush(live, (now + seconds[entries[taken[0]].model] * length(taken[0]), *taken))
            watch(live)
        if not live:
            assert sorted(played) == list(range(len(entries)))
            return ended
        now, job, _ = heapq.heappop(live)
        dispatch.release(job)
        played.append(job)
        ended[entries[job].model] = now


@pytest.mark.parametrize("seed", range(20))
def test_every_job_is_played_once_within_every_limit(seed):
    draw = random.Random(seed)
    seconds = {f"m{n}": draw.uniform(1, 30) for n in range(draw.randint(1, 5))}
    scenes = [(f"s{draw.randrange(9)}", n // 25) for n in range(60)]
    entries = [QueuedJob(model, *scene) for scene in scenes for model in seconds]
    limit, total, simulators = draw.randint(1, 20), draw.randint(1, 60), draw.randint(1, 4)

    def watch(live):
        assert len(live) <= total and max(Counter(entries[job].model for _, job, _ in live).values()) <= limit
        loaded = Counter(simulator for simulator, _ in {(at, entries[job].scene) for _, job, at in live})
        assert max(loaded.values()) <= scenes_per_simulator(len(seconds)) + len(seconds) - 1

    play(entries, seconds, limit, total, simulators, watch)


@pytest.mark.parametrize("scenes", [1, 12])
def test_a_slow_model_does_not_hold_up_a_quick_one(scenes):
    def entries(*models):
        return [QueuedJob(model, f"s{n * scenes // 120}") for n in range(120) for model in models]

    alone = play(entries("quick"), {"quick": 1}, 16, 16, 2)
    assert play(entries("slow", "quick"), {"slow": 1000, "quick": 1}, 16, 32, 2)["quick"] == alone["quick"]
    assert play(entries("slow", "quick"), {"slow": 1000, "quick": 1}, 16, 16, 2)["quick"] <= 2 * alone["quick"]


@pytest.mark.parametrize("scenes", [1, 8])
def test_long_episodes_do_not_pile_up_on_one_simulator(scenes):
    entries = [QueuedJob("m", f"s{n * scenes // 160}") for n in range(160)]
    ended = play(entries, {"m": 1}, 4, 4, 4, length=lambda job: 1 if job % 4 else 20)["m"]
    assert ended <= (40 * 20 + 120) / 4 + 20  # an even share and one long episode; dealt in turn, they would take 800


@pytest.mark.parametrize("simulators", [35, 41, 46, 50, 56, 64, 128])
@pytest.mark.parametrize("at_a_time", [1, 7, 128])
def test_a_whole_split_starts_at_once_in_even_shares_however_the_simulators_come_up(simulators, at_a_time):
    counts = random.Random(simulators).sample([30] * 35 + [28] * 6, 41)
    entries = [QueuedJob("m", f"s{scene}") for scene, count in enumerate(counts) for _ in range(count)]
    dispatch, share, placed = PlacementPolicy(entries, {"m": 1218}, 1218, 0), math.ceil(1218 / simulators), {}
    for up in (*range(at_a_time, simulators, at_a_time), simulators):
        dispatch.resize(dict.fromkeys(range(up), share if up < simulators else 1218))
        while taken := dispatch.take(lambda job: True, lambda model: False):
            placed[taken[0]] = taken[1]
    assert len(placed) == 1218 and max(Counter(placed.values()).values()) == share
    assert max(Counter(at for at, _ in {(at, entries[job].scene) for job, at in placed.items()}).values()) <= 2


@pytest.mark.parametrize("seed", range(20))
def test_scenes_of_any_sizes_are_all_played_when_every_episode_may_start_at_once(seed):
    draw = random.Random(seed)
    entries = [QueuedJob("m", f"s{scene}") for scene in range(draw.randint(2, 12)) for _ in range(draw.randint(1, 15))]
    simulators = draw.randint(1, 15)

    def watch(live):
        assert max(Counter(at for *_, at in live).values()) <= math.ceil(len(entries) / simulators)
        assert max(Counter(at for at, _ in {(at, entries[job].scene) for _, job, at in live}).values()) <= 2

    play(entries, {"m": 1}, len(entries), len(entries), simulators, watch, lambda job: draw.randint(1, 100))


def test_short_room_goes_to_a_throttled_model_last_and_a_refused_job_stays_queued():
    dispatch = PlacementPolicy([QueuedJob(model, "") for model in "aabb"], {"a": 2, "b": 2}, 4, 1)
    assert dispatch.take(lambda job: False, lambda model: False) is None
    assert [dispatch.take(lambda job: True, lambda model: model == "a")[0] for _ in range(4)] == [2, 3, 0, 1]


@pytest.mark.parametrize("seed", range(100))
def test_every_job_finishes_once_while_simulators_come_and_go(seed):
    draw = random.Random(seed)
    entries = [QueuedJob(draw.choice("ab"), f"s{draw.randrange(6)}") for _ in range(50)]
    dispatch = PlacementPolicy(entries, {"a": 8, "b": 8}, 12, 0)
    seats, live, finished = {}, {}, []
    for turn in range(2000):
        if not seats or draw.random() < 0.1:
            seats[turn] = draw.randint(1, 6)
        elif draw.random() < 0.1:
            del seats[draw.choice(list(seats))]
        dispatch.resize(seats)
        for job in [job for job, at in live.items() if at not in seats]:
            dispatch.release(job, again=True)
            del live[job]
        while taken := dispatch.take(lambda job: True, lambda model: False):
            assert taken[0] not in live
            live[taken[0]] = taken[1]
        assert len(live) <= 12 and all(count <= seats[at] for at, count in Counter(live.values()).items())
        assert live or not seats or not dispatch.waiting()
        if live:
            job, again = draw.choice(list(live)), draw.random() < 0.2
            dispatch.release(job, again)
            del live[job]
            finished += [] if again else [job]
        if not (live or dispatch.waiting()):
            break
    assert sorted(finished) == list(range(50))
