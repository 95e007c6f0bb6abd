"""HumanCLAW's episode loop: observe, decide, generate motion, simulate, record."""

from dataclasses import replace
from time import perf_counter

import numpy as np

from clawfleet.engine.agent.decision import EpisodeAgent
from clawfleet.engine.episode_config import EpisodeConfig
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.ports import ChunkRequest, EpisodeError
from clawfleet.engine.records import EpisodeLog, Move, Start, Step
from clawfleet.engine.runner import EpisodeContext, Job
from clawfleet.engine.world.interface import StepResult, View


async def run_episode(job: Job, context: EpisodeContext, agent: EpisodeAgent | None = None) -> None:
    """Returns when the journal holds the whole episode. `agent` replaces the one that the job's config names."""
    config: EpisodeConfig = job.input
    past, journal = context.past, context.journal
    if past and past.finished:  # an actor died just after the last record
        return
    agent = agent or config.make_agent(job.episode, context.model, split_prefix=True)
    state, view = await (_resume(job, context, past, agent) if past else _begin(job, context))
    for step in range(len(past.steps) if past else 0, config.max_steps):
        began = perf_counter()
        decision = await agent.decide(view)
        decided = perf_counter()
        if decision.action.is_stop:
            await journal.append(Step(step=step, decision=decision, agent_s=decided - began, move=None))
            return
        chunk = await context.motion.generate(
            ChunkRequest(seed=config.seed, episode_key=job.episode.key, step=step, action=decision.action, state=state)
        )
        generated = perf_counter()
        result: StepResult = await context.simulator.step(job.job_id, chunk.xb_world_75, True)
        state, view = chunk.state, result.view
        move = Move(
            chunk=chunk.xb_world_75,
            state=state,
            played=result,
            batch_size=chunk.batch_size,
            motion_s=generated - decided,
            world_s=perf_counter() - generated,
        )
        await journal.append(Step(step=step, decision=decision, agent_s=decided - began, move=move))


async def _begin(job: Job, context: EpisodeContext) -> tuple[MotionState, View]:
    config: EpisodeConfig = job.input
    state, initial = await context.motion.begin(job.episode)
    spawn = await context.simulator.open(job.job_id, job.episode, initial, config.metrics)
    await context.journal.append(
        Start(
            episode=job.episode,
            max_steps=config.max_steps,
            metrics=config.metrics,
            scoring=config.scoring,
            replay=config.replay,
            initial_xb_world_75=initial,
            state=state,
            spawn=spawn,
        )
    )
    return state, spawn.view


async def _resume(job: Job, context: EpisodeContext, past: EpisodeLog, agent: EpisodeAgent) -> tuple[MotionState, View]:
    """Brings a new agent and a new world to the end of the journal, which also answers the agent's requests."""
    config: EpisodeConfig = job.input
    spawn = await context.simulator.open(job.job_id, job.episode, past.start.initial_xb_world_75, past.start.metrics)
    state, view, drift = past.start.state, spawn.view, 0.0
    for step, seen, move in zip(past.steps, past.views, past.moves, strict=False):
        if (await agent.decide(replace(seen, png=view.png or b""))).action != step.decision.action:
            raise EpisodeError(f"step {step.step}: the agent no longer decides as the journal says")
        # An image is rendered again only if a future request can still include it.
        render = len(past.steps) - step.step <= config.views_needed
        result: StepResult = await context.simulator.step(job.job_id, move.chunk, render)
        drift = max(drift, float(np.linalg.norm(result.view.body_points - move.played.view.body_points, axis=-1).max()))
        state, view = move.state, result.view
    if drift:  # the hardware or a library has changed
        context.journal.drifted(drift)
    return state, view
