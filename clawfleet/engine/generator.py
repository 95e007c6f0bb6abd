"""Turns a batch of chunk requests into motion in the world frame."""

from collections.abc import Sequence

import numpy as np
import torch

from clawfleet.engine.motion import frames
from clawfleet.engine.motion.selfcheck import start_solver
from clawfleet.engine.motion.solver import MotionCall, draw_noise
from clawfleet.engine.motion.weights import open_weights
from clawfleet.engine.ports import Chunk, ChunkRequest, EpisodeError, FleetError, MotionChecks, MotionSetup
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import RunError


class MotionGenerator:
    """Runs the motion model. It keeps no episode's state, so any server can repeat a call. Not thread-safe."""

    def __init__(self, setup: MotionSetup) -> None:
        torch.set_num_threads(setup.threads)
        weights = open_weights(setup.manifest).with_steps(setup.solver_steps)
        self._seed = weights.seed
        try:
            checked = start_solver(weights, setup.precision, setup.device)
        except RunError as error:
            raise FleetError(str(error)) from None
        self._solver = checked.solver
        self.checks = MotionChecks({"device": setup.device, **checked.checks}, checked.warnings)

    def begin(self, episode: Episode) -> tuple[frames.MotionState, np.ndarray]:
        """An episode's first motion state, and its first pose in the world."""
        return frames.initial_state(self._seed, episode.init_offset, episode.init_yaw)

    def generate(self, requests: Sequence[ChunkRequest]) -> list[Chunk | EpisodeError]:
        """Solves the requests as one batch. A request whose motion is not finite gets an error."""
        calls = [
            MotionCall(
                skill=request.action.skill,
                condition=request.action.cond,
                history=request.state.history,
                noise=draw_noise(request.seed, request.episode_key, request.step),
            )
            for request in requests
        ]
        futures = self._solver.solve(calls)
        finite = np.isfinite(futures).all((1, 2))
        futures[~finite] = 0
        placed = frames.advance_all([request.state for request in requests], futures)
        return [
            Chunk(xb_world_75=poses, state=state, batch_size=len(calls))
            if good
            else EpisodeError(f"step {request.step}: the motion for {request.action.action_name} is not finite")
            for request, good, (state, poses) in zip(requests, finite, placed, strict=True)
        ]
