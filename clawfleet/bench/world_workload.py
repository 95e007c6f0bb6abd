"""What the world benchmark plays: seeded chunks of the bundled model."""

import asyncio
from dataclasses import dataclass
from typing import cast

import numpy as np

from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.random_agent import RandomAgent
from clawfleet.engine.generator import Generator
from clawfleet.engine.ports import ChunkRequest, EpisodeError, MotionSetup
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.readings import View
from clawfleet.runs.plan import Plan


@dataclass(frozen=True)
class Script:
    episode: Episode
    initial: np.ndarray  # (75,)
    chunks: list[np.ndarray]  # each (15, 75)


def write_scripts(plan: Plan, steps: int) -> list[Script]:
    """The random agent's actions, as the motion model plays them."""
    seed, episodes = plan.config.seed, plan.episodes
    generator = Generator(MotionSetup(manifest=plan.weights, precision="float32", device="cpu", threads=1))
    scripts = []
    for episode in episodes:
        (state, initial), chunks = generator.begin(episode), []
        for step, action in enumerate(asyncio.run(_moves(RandomAgent(seed, episode.key), steps))):
            request = ChunkRequest(seed=seed, episode_key=episode.key, step=step, action=action, state=state)
            (chunk,) = generator.generate([request])
            if isinstance(chunk, EpisodeError):
                raise chunk
            state = chunk.state
            chunks.append(chunk.xb_world_75)
        scripts.append(Script(episode, initial, chunks))
    return scripts


async def _moves(agent: RandomAgent, count: int) -> list[Action]:
    moves: list[Action] = []
    while len(moves) < count:
        action = (await agent.decide(cast(View, None))).action  # it never looks
        if action.skill != "stand":
            moves.append(action)
    return moves
