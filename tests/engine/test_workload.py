import random
from collections import Counter

from pytest import approx

from clawfleet.engine import workload


def test_episodes_drawn_from_the_transitions_have_the_published_lengths_and_skill_mix():
    rng = random.Random(0)
    episodes = [workload.draw_episode(rng) for _ in range(2000)]
    skills = Counter(skill for episode in episodes for skill in episode)
    assert skills.total() / 2000 == approx(workload.STEPS / workload.EPISODES, rel=0.04)
    assert 1 - skills[workload.STOP] / 2000 == approx(workload.EPISODES_AT_LIMIT / workload.EPISODES, abs=0.03)
    assert {name: count / skills.total() for name, count in skills.items()} == approx(workload.SKILL_SHARES, abs=0.005)
    assert all(workload.STOP not in episode[:-1] for episode in episodes)


def test_the_two_calls_add_up_to_the_model_time_of_a_step():
    calls_s = workload.PLANNER_CALL_S + workload.VERIFIED_SHARE * workload.VERIFIER_CALL_S
    assert calls_s == approx(workload.MODEL_STEP_S, abs=0.1)
