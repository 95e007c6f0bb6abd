"""Pacing by a server's metrics, against the simulated inference server on a virtual clock."""

import math
from dataclasses import replace

import pytest

from clawfleet.schedulers.load import LoadLimiter, ServerLoad
from clawfleet.schedulers.rate import RateLimits, RatePolicy
from tests.schedulers.measure_load import WORKLOADS, best_fixed_limit, simulate


@pytest.mark.parametrize("name", ["long replies, small cache", "long replies, slow prefill", "four slots on a CPU"])
def test_it_reaches_the_best_throughput_with_no_timeout_where_timeouts_alone_do_not(name):
    work = replace(WORKLOADS[name], seconds=2400)
    _, best = best_fixed_limit(work, shares=(0.8, 1, 1.2))
    paced, unpaced = simulate(work, metrics=True), simulate(work)
    assert paced.per_minute >= 0.9 * best.per_minute and not paced.timeouts
    assert unpaced.timeouts > 100 and paced.per_minute > unpaced.per_minute


def test_it_avoids_most_preemptions():
    work = replace(WORKLOADS["short replies"], seconds=600)
    assert 3 * simulate(work, metrics=True).preemptions < simulate(work).preemptions


def test_the_limit_doubles_while_the_server_has_no_queue_and_is_lifted_without_readings():
    limiter, limits = LoadLimiter(), []
    limiter.observe(ServerLoad(0, 0, 0), 0)
    for _ in range(7):
        limits.append(limiter.limit)
        limiter.observe(ServerLoad(limiter.limit, 0, limiter.limit / 10_000), limiter.limit)
    assert limits == [8, 16, 32, 64, 128, 256, 512]
    limiter.observe(None, 512)
    assert limiter.limit == math.inf


def test_it_does_not_yield_to_other_clients_of_a_shared_server():
    limiter = LoadLimiter()
    for _ in range(10):
        limiter.observe(ServerLoad(30, 200, 0.99), 8)
    assert limiter.limit == math.inf
    for _ in range(10):
        limiter.observe(ServerLoad(30, 200, 0.99), 230)
    assert 20 < limiter.limit < 40


def test_a_declared_limit_replaces_it():
    policy = RatePolicy(RateLimits(max_in_flight=50), lambda: 0.0)
    policy.observe(0, ServerLoad(0, 0))
    assert policy.report()["endpoints"][0]["max_in_flight"] == 50


def test_a_closed_endpoint_gets_no_request_and_is_not_given_up_on():
    now = 0.0
    policy = RatePolicy(RateLimits(retry_deadline_s=10), lambda: now, endpoints=2)
    policy.set_open(0, False)
    for name in "abcd":
        assert policy.send(name) == 1
        now += 6
        policy.end(name, "transient")
    assert policy.is_unavailable and policy.delay("a") == 0
    policy.set_open(1, False)
    assert not policy.is_unavailable and policy.delay("a") == math.inf
    policy.set_open(1, True)
    assert not policy.is_unavailable and policy.delay("a") == 0
