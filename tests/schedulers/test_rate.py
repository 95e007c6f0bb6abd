import json
import math
import random
from types import SimpleNamespace
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.schedulers.rate import RateLimits, RatePolicy, RequestStatus
from tests.schedulers.providers import TOKENS, Provider, Run, hidden_limit

TOKEN_LIMIT = {"by_tokens": True, "burst_s": 10}


def limits(policy):
    """The first endpoint's: requests in flight, and a minute."""
    endpoint = policy.report()["endpoints"][0]
    return endpoint["max_in_flight"] or math.inf, endpoint["requests_per_minute"] or math.inf


@pytest.mark.parametrize(
    ("episodes", "provider"),
    [
        (16, {"latency_s": 0.05, "per_s": 1}),
        (16, {"latency_s": 10, "per_s": 1, "hints": "exact"}),
        (64, {"latency_s": 1, "per_s": 30, "hints": "seconds"}),
        (256, {"latency_s": 0.05, "per_s": 200}),
        (16, {"latency_s": 1, "per_s": 5, "hints": "exact", **TOKEN_LIMIT}),
        (64, {"latency_s": 10, "per_s": 1, **TOKEN_LIMIT}),
        (16, {"latency_s": 1, "cap": 1}),
        (16, {"latency_s": 0.05, "cap": 4}),
        (64, {"latency_s": 1, "cap": 50, "hints": "seconds"}),
        (64, {"latency_s": 10, "cap": 12, "hints": "seconds"}),
    ],
    ids=str,
)
def test_an_undisclosed_limit_is_held_with_few_rejections(episodes, provider):
    used, refused = hidden_limit(Provider(**provider), episodes)
    assert used >= 0.9 and refused < 0.03


@pytest.mark.parametrize("hints", ["none", "exact"])
def test_a_short_run_is_not_refused_its_whole_first_burst(hints):
    run = Run(Provider(latency_s=0.2, per_s=10, hints=hints), episodes=128, calls=1200)
    assert run.per_s >= 9 and run.refused < 0.03


@pytest.mark.parametrize(("before", "after"), [(20, 5), (5, 20)])
def test_a_limit_that_changes_is_followed(before, after):
    class Changing(Provider):
        def refusal(self, tokens, now, rng):
            self.per_s = before if now < 100 else after
            return super().refusal(tokens, now, rng)

    run = Run(Changing(), episodes=32, calls=100 * before + 300 * after)
    late = [ending for at, _, ending, _ in run.log if 200 <= at < 350]
    assert late.count("answered") >= 0.9 * 150 * after and late.count("throttled") < 0.03 * len(late)


def test_the_pace_comes_back_after_a_minute_of_rejections():
    class Stormy(Provider):
        def refusal(self, tokens, now, rng):
            return 0 if 100 < now < 160 else super().refusal(tokens, now, rng)

    run = Run(Stormy(per_s=10), episodes=32, calls=4000)
    assert sum(ending == "answered" and 300 <= at < 400 for at, _, ending, _ in run.log) >= 900


@pytest.mark.parametrize(("share", "hints", "least"), [(0.01, "exact", 0.95), (0.05, "none", 0.85)])
def test_random_rejections_cost_little(share, hints, least):
    provider = Provider(strays=share, hints=hints)
    assert Run(provider, episodes=32, calls=3200).per_s >= least * 32 / provider.mean_s


@pytest.mark.parametrize("shared", [False, True])
def test_a_server_that_only_queues_is_kept_busy_and_within_the_deadline(shared):
    provider = Provider(latency_s=20, slots=4, shared=shared)
    run = Run(provider, episodes=256, calls=3000)
    timeouts = [at for at, _, ending, _ in run.log if ending == "timeout"]
    assert timeouts and max(timeouts) < 2 * 600  # the first burst's alone
    assert run.endings["answered"] == 3000 and run.per_s >= 0.9 * 4 / provider.mean_s


@pytest.mark.parametrize(("latency_s", "sigma"), [(200, 0.3), (400, 0.1), (50, 0.8)])
def test_a_slow_provider_gets_its_requests_back(latency_s, sigma):
    provider = Provider(latency_s=latency_s, sigma=sigma)
    run = Run(provider, episodes=32, calls=3200)
    assert run.per_s >= 0.96 * 32 / provider.mean_s and limits(run.policy)[0] >= 32


@pytest.mark.parametrize("provider", [{}, {"latency_s": 5, "sigma": 2}, {"slots": 8}], ids=str)
def test_nothing_is_held_back_while_most_answers_are_far_from_the_deadline(provider):
    run = Run(Provider(**provider), episodes=128, calls=1500)
    assert sum(at <= 1.26 for at, *_ in run.log) >= 128 and limits(run.policy) == (math.inf, math.inf)


def test_declared_limits_are_met_without_a_rejection():
    by_requests = Run(Provider(per_s=5), episodes=32, calls=600, requests_per_minute=300)
    by_tokens = Run(Provider(per_s=5, **TOKEN_LIMIT), episodes=32, calls=1500, tokens_per_minute=300 * TOKENS)
    assert all(run.refused == 0 and run.per_s == pytest.approx(5, rel=0.04) for run in (by_requests, by_tokens))
    assert limits(by_requests.policy)[1] == 300
    capped = Run(Provider(cap=3), episodes=32, calls=200, max_in_flight=3)
    assert (capped.refused, limits(capped.policy)[0]) == (0, 3)


def test_each_endpoint_finds_its_own_limit():
    run = Run(Provider(per_s=3), Provider(per_s=12), episodes=64, calls=6400)
    assert run.per_s >= 0.9 * 15 and run.refused < 0.03


def test_load_goes_to_the_quicker_endpoint():
    run = Run(Provider(slots=2), Provider(slots=6), episodes=32, calls=2000)
    assert sum(index for _, index, _, _ in run.log) / 2000 == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize("latency_s", [1, 150])
def test_a_dead_replica_is_avoided_and_then_used_again(latency_s):
    dead_s = 300 + 5 * latency_s
    replicas = Provider(latency_s=latency_s, down=(0, dead_s)), Provider(latency_s=latency_s)
    run = Run(*replicas, episodes=4, calls=round(8 * dead_s / latency_s) + 40)
    assert not run.stopped and run.endings["transient"] < 10 + dead_s / 20
    later = [index for at, index, _, _ in run.log if at > dead_s + 30 + 2 * latency_s]
    assert 0.35 < later.count(0) / len(later) < 0.65


@pytest.mark.parametrize("dead", [{"down": (0, math.inf)}, {"strays": 1}], ids=str)
def test_the_model_is_unavailable_once_every_endpoint_has_failed_for_the_deadline(dead):
    run = Run(Provider(**dead), Provider(**dead), episodes=4, calls=50)
    assert run.stopped and 120 <= run.log[-1][0] < 160


def test_rejections_are_no_outage_while_a_slow_answer_is_on_its_way():
    assert not Run(Provider(latency_s=200, cap=2), episodes=16, calls=40).stopped


def policy_with(in_flight, endpoints=1):
    clock = SimpleNamespace(now=0.0)
    policy = RatePolicy(RateLimits(timeout_s=30, retry_deadline_s=60), lambda: clock.now, endpoints)
    for number in range(in_flight):
        policy.send(str(number))
    return policy, clock


@pytest.mark.parametrize(("hint_s", "held_s"), [(3, 3), (3600, 60)])
def test_a_hint_holds_every_request_up_to_the_deadline(hint_s, held_s):
    policy, _ = policy_with(4)
    policy.end("0", "throttled", wait_s=hint_s)
    assert policy.delay("next") == held_s


def test_transient_faults_cut_nothing():
    policy, clock = policy_with(8)
    for number in range(4):
        policy.end(str(number), "transient", wait_s=3)
    clock.now = 0.1
    assert (*limits(policy), policy.delay("next")) == (math.inf, math.inf, 0)


def test_a_retry_goes_elsewhere_though_that_is_busier():
    policy, _ = policy_with(2, endpoints=2)
    policy.end("0", "timeout")
    assert policy.send("0") == 1


def test_an_outage_is_timed_from_the_first_failure_since_an_answer():
    policy, clock = policy_with(0)

    def request_at(now, ending="transient"):
        clock.now = now
        policy.send(str(now))
        policy.end(str(now), ending)
        return policy.is_unavailable

    assert not any([request_at(0), request_at(59), request_at(70, "answered"), request_at(100), request_at(159)])
    assert request_at(160)


def test_one_request_that_always_fails_is_no_outage_until_another_does():
    policy, clock = policy_with(0)
    for clock.now, request, out in [(0, "a", False), (100, "a", False), (101, "b", True)]:
        policy.send(request)
        policy.end(request, "transient")
        assert policy.is_unavailable == out


def test_two_failures_among_many_slow_requests_are_no_outage():
    policy, clock = policy_with(30)
    for clock.now, request in [(0, "0"), (200, "1")]:
        policy.end(request, "transient")
    assert not policy.is_unavailable


def test_the_timeouts_of_a_backlog_are_no_outage_until_a_later_request_fails():
    policy, clock = policy_with(3)
    for clock.now, request in [(30, "0"), (60, "1"), (100, "2")]:
        policy.end(request, "timeout")
    assert not policy.is_unavailable
    policy.send("3")
    policy.end("3", "timeout")
    assert policy.is_unavailable


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 3), st.integers(0, 2**32))
def test_with_nothing_in_flight_a_request_can_always_go_soon(endpoints, seed):
    rng = random.Random(seed)
    (policy, clock), flying = policy_with(0, endpoints), []
    endings = rng.choices(get_args(RequestStatus), k=6)
    for number in range(300):
        clock.now += rng.choice([0, 0, 0.01, 1, 20])
        if rng.random() < 0.6 and not policy.delay(str(number)):
            assert policy.send(str(number)) in range(endpoints)
            flying.append(str(number))
        elif flying:
            policy.end(flying.pop(rng.randrange(len(flying))), rng.choice(endings), wait_s=rng.choice([None, 1]))
        assert flying or policy.delay("next") <= 60
    json.dumps(policy.report(), allow_nan=False)


def test_a_whole_split_at_once_times_nothing_out_on_a_small_server_and_soon_fills_a_large_one():
    small = Run(Provider(latency_s=4, slots=4), episodes=1218, calls=1500)
    assert small.endings == {"answered": 1500}
    large = Run(Provider(latency_s=11), episodes=1218, calls=3000)
    assert large.took_s < 60  # with 256 in flight it would take 130 s
    declared = Run(Provider(latency_s=100), episodes=600, calls=600, max_in_flight=600)
    assert max(sent for sent, *_ in declared.log) < 5
