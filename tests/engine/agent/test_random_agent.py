from collections import Counter

from clawfleet.engine.agent.baselines import RandomAgent
from tests.engine.agent.scripted import view


async def play(seed, key, steps=20):
    agent = RandomAgent(seed, key)
    return [(await agent.decide(view(png=None))).action for _ in range(steps)]


async def test_the_seed_and_the_episode_decide_the_actions():
    first = await play(0, "a")
    assert first == await play(0, "a")
    assert first != await play(1, "a")
    assert first != await play(0, "b")


async def test_it_uses_all_eight_skills_and_stops_rarely():
    skills = Counter(action.skill for action in await play(0, "a", 3000))
    assert len(skills) == 8
    assert skills["stand"] < 60
