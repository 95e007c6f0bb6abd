"""The requests that load a model server: what the real agent asks as it walks through the generated houses."""

import random
from collections.abc import AsyncGenerator

from clawfleet.bench.mock_replies import answer
from clawfleet.engine.agent.decision import Stage
from clawfleet.engine.generator import Generator
from clawfleet.engine.player import make_agent
from clawfleet.engine.ports import Chunk, ChunkRequest, MotionSetup
from clawfleet.engine.simulator import Simulator
from clawfleet.engine.vlm.messages import Reply, Request, joined
from clawfleet.runs.plan import Plan

_STEPS = 6  # from each episode, so that even a small sweep sees many houses and goals


class _Notebook:
    """A model that answers as the simulated provider does, and keeps the questions."""

    def __init__(self, rng: random.Random) -> None:
        self.asked: list[Request] = []
        self._rng = rng

    async def ask(self, stage: Stage, request: Request) -> Reply:
        self.asked.append(request)
        return Reply(text=answer(str(joined(request)[0]), self._rng))

    async def pause(self, seconds: float) -> None:
        """Nobody is waited for."""


async def agent_requests(plan: Plan) -> AsyncGenerator[Request, None]:
    """Endless, and never the same twice. Two of them share no more of a prefix than two of a run would."""
    seed = plan.config.seed
    rng = random.Random(f"{seed}/requests")
    generator = Generator(MotionSetup(manifest=plan.weights, precision="float32", device="cpu", threads=1))
    simulator = Simulator()
    try:
        while True:
            episode, model = rng.choice(plan.episodes), _Notebook(rng)
            job = plan.job(0, 0, episode, b"")
            agent = make_agent(job, model)
            state, initial = generator.begin(episode)
            view = simulator.open(0, episode, initial, False).view
            # Most steps of a run have a full history. Filling it takes no world, and its requests are not sent.
            for _ in range(job.rules.max_history):
                await agent.decide(view)
            for step in range(_STEPS):
                model.asked.clear()
                action = (await agent.decide(view)).action
                if step:  # the view at the spawn is the same whatever the seed, so a server may have cached it
                    for request in model.asked:
                        yield request
                if action.is_stop:
                    break
                call = ChunkRequest(
                    seed=rng.getrandbits(32), episode_key=episode.key, step=step, action=action, state=state
                )
                (chunk,) = generator.generate([call])
                if not isinstance(chunk, Chunk):
                    raise chunk
                state, view = chunk.state, simulator.play(0, chunk.xb_world_75, True).view
            simulator.close(0)
    finally:
        simulator.shut_down()
