"""Teaches a linear policy to walk through houses without bumping into things, by policy gradient on an EnvPool.

    python examples/learn_to_walk.py

Success at the benchmark's task is too rare to learn from in minutes, so the reward here is the distance walked, less
a penalty for touching anything. The policy trains in the training houses, and is evaluated in the test houses.
"""

import argparse
import asyncio

import numpy as np
from scipy import stats

import clawfleet

ACTIONS = ["Walk<forward><normal>", "Turn<left><45>", "Turn<right><45>", "Step back<0.25>"]
SETTINGS = {"actions": ACTIONS, "observe": "depth,proprioception,collisions", "camera_size": 48, "max_steps": 20}
GRID = 4  # the depth map is reduced to this many rows and columns
TOUCH_PENALTY, LEARNING_RATE = 0.4, 0.25


def features(observation):
    """How near the nearest thing is in each part of the view, whether the body is touching something, and a bias."""
    side = SETTINGS["camera_size"] // GRID
    nearest = observation["depth"].reshape(GRID, side, GRID, side).min(axis=(1, 3))
    return np.array([*(np.exp(-nearest).ravel() - 0.4) * 3, observation["collisions"].any(), 1])


class Policy:
    """A softmax over linear scores, with a linear estimate of the reward as its baseline. It starts out uniform."""

    def __init__(self):
        self.weights = np.zeros((len(ACTIONS), GRID * GRID + 2))
        self.baseline = np.zeros(GRID * GRID + 2)

    def probabilities(self, x):
        scores = self.weights @ x
        odds = np.exp(scores - scores.max())
        return odds / odds.sum()

    def learn(self, x, action, reward):
        advantage = reward - self.baseline @ x
        self.baseline += 0.05 * advantage * x / (x @ x)
        self.weights += LEARNING_RATE * advantage * np.outer(np.eye(len(ACTIONS))[action] - self.probabilities(x), x)


async def play(env, policy, episode, seed, learn):
    """Plays one episode. Returns the reward a step, the metres walked forward, and the benchmark's collision rate."""
    rng = np.random.default_rng([seed, episode])
    observation, info = await env.reset(options={"episode": episode})
    rewards, walked = [], 0.0
    while "metrics" not in info:
        x = features(observation)
        action = rng.choice(len(ACTIONS), p=policy.probabilities(x))
        observation, _, _, _, info = await env.step(action)
        forward_m = float(observation["proprioception"][1])
        rewards.append(forward_m - TOUCH_PENALTY * observation["collisions"].any())
        walked += forward_m
        if learn:
            policy.learn(x, action, rewards[-1])
    return np.mean(rewards), walked, 100 * info["metrics"]["body_scene"]["collision_step_fraction"]


async def play_all(pool, policy, seed, learn=False):
    """Plays each of the pool's episodes once. An environment takes the next one as soon as it is free."""
    episodes, results = iter(range(len(pool.episodes))), {}

    async def work(env):
        for episode in episodes:
            results[episode] = await play(env, policy, episode, seed, learn)

    await asyncio.gather(*map(work, pool))
    return np.array([results[episode] for episode in sorted(results)])


def interval(values):
    """The mean, with its 95% interval over episodes."""
    return f"{values.mean():.2f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.2f}"


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=int, default=120, help="training episodes")
    parser.add_argument("--test", type=int, default=41, help="test episodes")
    parser.add_argument("--envs", type=int, default=16, help="environments in each pool")
    parser.add_argument("--seed", type=int, default=0, help="seeds the policy's draws")
    parser.add_argument("--serial", action="store_true", help="use one process, without Ray")
    args = parser.parse_args()

    policy, settings = Policy(), SETTINGS | {"serial": args.serial}
    with clawfleet.EnvPool(args.envs, episodes=f"builtin-train:{args.train}", **settings) as pool:
        await play_all(pool, policy, args.seed, learn=True)
    with clawfleet.EnvPool(args.envs, episodes=f"builtin:{args.test}", **settings) as pool:
        before, after = await play_all(pool, Policy(), args.seed), await play_all(pool, policy, args.seed)

    print(f"{'':28}{'before':>16}{'after':>16}{'change':>16}")
    for column, name in enumerate(["reward a step", "metres walked forward", "steps with a collision, %"]):
        cells = (interval(results[:, column]) for results in (before, after, after - before))
        print(f"{name:28}" + "".join(f"{cell:>16}" for cell in cells))


if __name__ == "__main__":
    asyncio.run(main())
