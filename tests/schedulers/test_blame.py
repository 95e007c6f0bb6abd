import random

import pytest

from clawfleet.schedulers.restarts import MAX_ACTOR_DEATHS, MAX_ACTOR_FAILURES, MAX_EPISODE_CRASHES, RestartPolicy


@pytest.mark.parametrize("seed", range(200))
def test_only_deadly_jobs_are_abandoned_and_every_other_one_finishes(seed):
    rng, blame = random.Random(seed), RestartPolicy()
    left = {job: rng.randint(1, 5) for job in range(rng.randint(1, 40))}
    deadly = set(rng.sample(list(left), min(len(left), rng.randint(0, MAX_ACTOR_FAILURES - 1))))
    deaths = 0
    while left:
        batch = rng.sample(list(left), min(len(left), blame.batch_limit("server", 32)))
        if deadly.intersection(batch):
            deaths += 1
            assert blame.died("server", batch, "abort")
        else:
            for job in batch:
                blame.stepped(job, ["server"])
                left[job] -= 1
        left = {job: steps for job, steps in left.items() if steps and job not in blame.abandoned}
    assert set(blame.abandoned) == deadly
    assert deaths <= len(deadly) * (MAX_EPISODE_CRASHES + 6)  # one by chance, and five halvings of 32


def test_deaths_with_steps_between_them_never_add_up():
    blame = RestartPolicy()
    for _ in range(100):
        assert blame.died("simulator", [0], "killed") and blame.died("simulator", [], "killed")
        blame.stepped(0, ["simulator"])
    assert not blame.abandoned


def test_a_post_that_every_job_kills_is_given_up():
    blame = RestartPolicy()
    verdicts = [
        blame.died("simulator", [job], "abort") for job in range(MAX_ACTOR_FAILURES) for _ in range(MAX_EPISODE_CRASHES)
    ]
    assert all(verdicts[:-1]) and not verdicts[-1]


def test_a_post_that_dies_in_every_batch_is_given_up_however_many_jobs_there_are():
    blame = RestartPolicy()
    verdicts = [blame.died("server", [job], "abort") for job in range(MAX_ACTOR_DEATHS)]
    assert all(verdicts[:-1]) and not verdicts[-1]


def step(blame, jobs, rounds):
    for job in [*jobs] * rounds:
        blame.stepped(job, ["server"])


def test_deaths_far_apart_never_cut_the_batches():
    blame = RestartPolicy()
    for _ in range(20):
        assert blame.died("server", [0, 1], "killed") and blame.batch_limit("server", 256) == 256
        step(blame, range(4), rounds=5)


def test_batches_that_were_cut_are_restored_once_every_suspect_has_stepped_or_ended():
    blame = RestartPolicy()
    for _ in range(2):
        blame.died("server", [0, 1, 2], "killed")
    step(blame, [0, 1], rounds=100)
    assert blame.batch_limit("server", 256) == 1
    blame.cleared(2)
    step(blame, [0], rounds=1)
    assert blame.batch_limit("server", 256) == 256


def test_batches_that_are_always_too_large_are_tried_ever_more_rarely():
    blame, deaths, steps = RestartPolicy(), 0, 0
    while steps < 100_000:  # about a whole split
        batch = range(blame.batch_limit("server", 256))
        if len(batch) > 128:
            deaths += 1
            assert blame.died("server", batch, "killed")
            for job in batch:
                blame.cleared(job)
        else:
            step(blame, batch, rounds=1)
            steps += len(batch)
    assert 2 < deaths <= 5
