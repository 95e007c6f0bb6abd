"""The solver as the paper states it, one call at a time: the oracle and baseline for the batched one."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.conditions import encoder_input
from clawfleet.engine.motion.weights import Weights


class PlainSolver:
    """Float32 on the CPU."""

    def __init__(self, weights: Weights) -> None:
        self._manifest = weights.manifest
        variants = {skill.rounded_base for skill in self._manifest.skills.values()}
        self._bases = {rounded: weights.base(rounded=rounded) for rounded in variants}
        self._controls = {name: weights.control(name) for name in self._manifest.skills}

    @torch.inference_mode()
    def solve(self, call: MotionCall) -> np.ndarray:
        """The 15 future frames, (15, 219) float32."""
        steps = self._manifest.skill(call.skill).nfe_steps
        velocity, h = self._field(call), 1 / steps
        x = torch.tensor(call.noise, dtype=torch.float32)
        for step in range(steps):
            x = x + h * velocity(x + h / 2 * velocity(x, step * h), (step + 0.5) * h)
        return x.numpy()

    @torch.inference_mode()
    def velocity(self, call: MotionCall, tau: float) -> np.ndarray:
        """One pass over the call's history and noise, (15, 219) float32."""
        return self._field(call)(torch.tensor(call.noise, dtype=torch.float32), tau).numpy()

    def _field(self, call: MotionCall) -> Callable[[Tensor, float], Tensor]:
        skill = self._manifest.skill(call.skill)
        base, control = self._bases[skill.rounded_base], self._controls[call.skill]
        history = torch.tensor(call.history, dtype=torch.float32)[None]
        condition = control.encode(torch.tensor([encoder_input(skill.network, call.condition)]))

        def velocity(x: Tensor, tau: float) -> Tensor:
            prediction = base(history, x[None], torch.tensor([tau]), control, condition)[0]
            return (prediction - x) / (1 - tau) if base.architecture.prediction == "sample" else prediction

        return velocity
