import random

import pytest

from clawfleet.schedulers.restarts import MAX_ACTOR_DEATHS, MAX_ACTOR_FAILURES, MAX_EPISODE_CRASHES, RestartPolicy


@pytest.mark.parametrize("seed", range(200))
def test_only_fatal_jobs_are_abandoned_and_every_other_one_finishes(seed):
    rng, policy = random.Random(seed), RestartPolicy()
    left = {job: rng.randint(1, 5) for job in range(rng.randint(1, 40))}
    fatal = set(rng.sample(list(left), min(len(left), rng.randint(0, MAX_ACTOR_FAILURES - 1))))
    deaths = 0
    while left:
        batch = rng.sample(list(left), min(len(left), policy.batch_limit("server", 32)))
        if fatal.intersection(batch):
            deaths += 1
            assert policy.died("server", batch, "abort")
        else:
            for job in batch:
                policy.stepped(job, ["server"])
                left[job] -= 1
        left = {job: steps for job, steps in left.items() if steps and job not in policy.abandoned}
    assert set(policy.abandoned) == fatal
    assert deaths <= len(fatal) * (MAX_EPISODE_CRASHES + 6)  # one by chance, and five halvings of 32


def test_deaths_with_steps_between_them_never_add_up():
    policy = RestartPolicy()
    for _ in range(100):
        assert policy.died("simulator", [0], "killed") and policy.died("simulator", [], "killed")
        policy.stepped(0, ["simulator"])
    assert not policy.abandoned


def test_an_actor_that_every_job_kills_is_given_up():
    policy = RestartPolicy()
    verdicts = [
        policy.died("simulator", [job], "abort")
        for job in range(MAX_ACTOR_FAILURES)
        for _ in range(MAX_EPISODE_CRASHES)
    ]
    assert all(verdicts[:-1]) and not verdicts[-1]


def test_an_actor_that_dies_in_every_batch_is_given_up_however_many_jobs_there_are():
    policy = RestartPolicy()
    verdicts = [policy.died("server", [job], "abort") for job in range(MAX_ACTOR_DEATHS)]
    assert all(verdicts[:-1]) and not verdicts[-1]


def step(policy, jobs, rounds):
    for job in [*jobs] * rounds:
        policy.stepped(job, ["server"])


def test_deaths_far_apart_never_cut_the_batches():
    policy = RestartPolicy()
    for _ in range(20):
        assert policy.died("server", [0, 1], "killed") and policy.batch_limit("server", 256) == 256
        step(policy, range(4), rounds=5)


def test_batches_that_were_cut_are_restored_once_every_suspect_has_stepped_or_ended():
    policy = RestartPolicy()
    for _ in range(2):
        policy.died("server", [0, 1, 2], "killed")
    step(policy, [0, 1], rounds=100)
    assert policy.batch_limit("server", 256) == 1
    policy.cleared(2)
    step(policy, [0], rounds=1)
    assert policy.batch_limit("server", 256) == 256


def test_batches_that_are_always_too_large_are_tried_ever_more_rarely():
    policy, deaths, steps = RestartPolicy(), 0, 0
    while steps < 100_000:  # about a whole split
        batch = range(policy.batch_limit("server", 256))
        if len(batch) > 128:
            deaths += 1
            assert policy.died("server", batch, "killed")
            for job in batch:
                policy.cleared(job)
        else:
            step(policy, batch, rounds=1)
            steps += len(batch)
    assert 2 < deaths <= 5
