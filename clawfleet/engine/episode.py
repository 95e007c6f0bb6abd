"""HumanCLAW's episode loop: observe, decide, generate motion, simulate, record."""

from dataclasses import replace
from time import perf_counter

import numpy as np

from clawfleet.engine.agent.decision import EpisodeAgent
from clawfleet.engine.agent.senses import with_senses
from clawfleet.engine.episode_config import EpisodeConfig
from clawfleet.engine.motion.frames import MotionState
from clawfleet.engine.ports import ChunkRequest, ReplayDiverged
from clawfleet.engine.records import EpisodeLog, Move, Start, Step
from clawfleet.engine.runner import EpisodeContext, Job
from clawfleet.engine.world.interface import StepResult, View


async def run_episode(job: Job, context: EpisodeContext, agent: EpisodeAgent | None = None) -> View | None:
    """Returns when the journal holds the whole episode. `agent` replaces the one that the job's config names.

    A remote agent has not yet seen the view after the last step, so for one that view is returned.
    """
    config: EpisodeConfig = job.input
    past, journal = context.past, context.journal
    if past and past.finished:  # an actor died just after the last record
        return None
    agent = agent or context.remote_agent or config.make_agent(job.episode, context.model, True, journal.printed)
    state, view = await (_resume(job, context, past, agent) if past else _begin(job, context))
    for step in range(len(past.steps) if past else 0, config.max_steps):
        began = perf_counter()
        # Generating the proposal's chunk while the verifier thinks would need an idle device, and on a CPU motion is
        # the bottleneck. With the bundled model it could save only 6 ms a step.
        decision = await agent.decide(view)
        decided = perf_counter()
        if decision.action.is_stop:
            await journal.append(Step(step=step, decision=decision, agent_s=decided - began, move=None))
            break
        chunk = await context.motion.generate(
            ChunkRequest(seed=config.seed, episode_key=job.episode.key, step=step, action=decision.action, state=state)
        )
        generated = perf_counter()
        result: StepResult = await context.simulator.step(job.job_id, chunk.xb_world_75, True)
        state, view = chunk.state, with_senses(config.observe, result, view)
        move = Move(
            chunk=chunk.xb_world_75,
            state=state,
            played=result,
            batch_size=chunk.batch_size,
            motion_s=generated - decided,
            world_s=perf_counter() - generated,
        )
        await journal.append(Step(step=step, decision=decision, agent_s=decided - began, move=move))
    return view if job.remote else None


async def _begin(job: Job, context: EpisodeContext) -> tuple[MotionState, View]:
    config: EpisodeConfig = job.input
    state, initial = await context.motion.begin(job.episode)
    spawn = await context.simulator.open(job.job_id, job.episode, initial, config.metrics, config.camera)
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
    return state, with_senses(config.observe, spawn, None)


async def _resume(job: Job, context: EpisodeContext, past: EpisodeLog, agent: EpisodeAgent) -> tuple[MotionState, View]:
    """Brings a new agent and a new world to the end of the journal, which also answers the agent's requests."""
    config: EpisodeConfig = job.input
    start = past.start
    spawn = await context.simulator.open(
        job.job_id, job.episode, start.initial_xb_world_75, start.metrics, config.camera
    )
    state, view, drift = start.state, with_senses(config.observe, spawn, None), 0.0
    seen = with_senses(config.observe, start.spawn, None)  # as the journal has it, with no image
    for step, move in zip(past.steps, past.moves, strict=False):
        context.journal.replaying(step.step)
        if (await agent.decide(replace(seen, png=view.png or b"", depth=view.depth))).action != step.decision.action:
            raise ReplayDiverged(f"step {step.step}: the agent no longer decides as the journal says")
        # An image is rendered again only if a future request can still include it.
        render = job.remote or len(past.steps) - step.step <= config.views_needed
        result: StepResult = await context.simulator.step(job.job_id, move.chunk, render)
        drift = max(drift, float(np.linalg.norm(result.view.body_points - move.played.view.body_points, axis=-1).max()))
        state, view, seen = move.state, result.view, with_senses(config.observe, move.played, seen)
    context.journal.replaying(None)
    if drift:  # the hardware or a library has changed
        context.journal.drifted(drift)
    return state, replace(view, senses=seen.senses)
