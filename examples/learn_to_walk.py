"""Teaches a linear policy to walk through houses without bumping into things, on an EnvPool.

    python examples/learn_to_walk.py

Success at the benchmark's task is too rare to learn from in minutes, so the reward here is the distance walked
forward. Touching anything costs a penalty, and ends the episode. The policy trains in the training houses, and is
evaluated in the test houses.
"""

import argparse
import asyncio

import numpy as np
from scipy import stats

import clawfleet

ACTIONS = ["Walk<forward><normal>", "Turn<left><45>"]
SETTINGS = {"actions": ACTIONS, "observe": "depth,proprioception,collisions", "camera_size": 48, "max_steps": 20}
GRID = 6  # the depth map is reduced to this many rows and columns
FEATURES = GRID * GRID + 1
TOUCH_PENALTY, EXPLORATION = 2.0, 0.15


def features(observation):
    """How near the nearest thing is in each part of the view, from 0 at 1.5 m to 1 at the eyes, and a constant."""
    side = SETTINGS["camera_size"] // GRID
    nearest = observation["depth"].reshape(GRID, side, GRID, side).min(axis=(1, 3))
    return np.append(1 - np.minimum(nearest / 1.5, 1), 1)


class Policy:
    """Predicts each action's reward by ridge regression, and takes the best. Untrained, it chooses at random."""

    def __init__(self):
        self.gram = np.stack([np.eye(FEATURES)] * len(ACTIONS))
        self.moments = np.zeros((len(ACTIONS), FEATURES, 1))

    def choose(self, x, rng):
        predicted = np.linalg.solve(self.gram, self.moments)[..., 0] @ x
        return rng.choice(np.flatnonzero(predicted == predicted.max()))

    def learn(self, x, action, reward):
        self.gram[action] += np.outer(x, x)
        self.moments[action, :, 0] += reward * x


async def play(env, policy, episode, seed, training):
    """Plays one episode. Returns its total reward, the metres walked, and 100 if it ended in a touch, or else 0."""
    rng = np.random.default_rng([seed, episode])
    observation, _ = await env.reset(options={"episode": episode})
    walked, touched, truncated = 0.0, False, False
    while not (touched or truncated):
        x = features(observation)
        action = rng.integers(len(ACTIONS)) if training and rng.random() < EXPLORATION else policy.choose(x, rng)
        observation, _, _, truncated, _ = await env.step(action)
        forward_m, touched = float(observation["proprioception"][1]), observation["collisions"].any()
        walked += forward_m
        if training:
            policy.learn(x, action, forward_m - TOUCH_PENALTY * touched)
    return walked - TOUCH_PENALTY * touched, walked, 100 * touched


async def play_all(pool, policy, seed, training=False):
    """Plays each of the pool's episodes once. An environment takes the next one as soon as it is free."""
    episodes, results = iter(range(len(pool.episodes))), {}

    async def work(env):
        for episode in episodes:
            results[episode] = await play(env, policy, episode, seed, training)

    await asyncio.gather(*map(work, pool))
    return np.array([results[episode] for episode in sorted(results)])


def interval(values):
    """The mean, with its 95% interval over episodes."""
    return f"{values.mean():.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


async def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--train", type=int, default=96, help="training episodes")
    parser.add_argument("--test", type=int, default=41, help="test episodes")
    parser.add_argument("--envs", type=int, default=8, help="environments in each pool")
    parser.add_argument("--seed", type=int, default=0, help="seeds the policy's draws")
    parser.add_argument("--serial", action="store_true", help="use one process, without Ray")
    args = parser.parse_args()

    policy, settings = Policy(), SETTINGS | {"serial": args.serial}
    with clawfleet.EnvPool(args.envs, episodes=f"builtin-train:{args.train}", **settings) as pool:
        await play_all(pool, policy, args.seed, training=True)
    with clawfleet.EnvPool(args.envs, episodes=f"builtin:{args.test}", **settings) as pool:
        before, after = await play_all(pool, Policy(), args.seed), await play_all(pool, policy, args.seed)

    print(f"{'':24}{'before':>16}{'after':>16}{'change':>16}")
    for column, name in enumerate(["reward", "metres walked", "ended in a touch, %"]):
        cells = (interval(results[:, column]) for results in (before, after, after - before))
        print(f"{name:24}" + "".join(f"{cell:>16}" for cell in cells))


if __name__ == "__main__":
    asyncio.run(main())
