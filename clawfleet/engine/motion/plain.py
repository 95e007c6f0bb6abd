"""The solver as the paper states it, one call at a time: the oracle and baseline for the batched one."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.conditions import encoder_input
from clawfleet.engine.motion.modes import no_tf32
from clawfleet.engine.motion.weights import Weights


class PlainSolver:
    """In float32, with PyTorch's ordinary modules."""

    def __init__(self, weights: Weights, device: str = "cpu") -> None:
        self._manifest = weights.manifest
        self._tensor = partial(torch.tensor, dtype=torch.float32, device=device)
        variants = {skill.rounded_base for skill in self._manifest.skills.values()}
        self._bases = {rounded: weights.base(rounded=rounded).to(device) for rounded in variants}
        self._controls = {name: weights.control(name).to(device) for name in self._manifest.skills}

    @torch.inference_mode()
    @no_tf32()
    def solve(self, call: MotionCall) -> np.ndarray:
        """The 15 future frames, (15, 219) float32."""
        steps = self._manifest.skill(call.skill).nfe_steps
        velocity, h = self._field(call), 1 / steps
        x = self._tensor(call.noise)
        for step in range(steps):
            x = x + h * velocity(x + h / 2 * velocity(x, step * h), (step + 0.5) * h)
        return x.cpu().numpy()

    @torch.inference_mode()
    @no_tf32()
    def velocity(self, call: MotionCall, tau: float) -> np.ndarray:
        """One pass over the call's history and noise, (15, 219) float32."""
        return self._field(call)(self._tensor(call.noise), tau).cpu().numpy()

    def _field(self, call: MotionCall) -> Callable[[Tensor, float], Tensor]:
        skill = self._manifest.skill(call.skill)
        base, control = self._bases[skill.rounded_base], self._controls[call.skill]
        history = self._tensor(call.history)[None]
        condition = control.encode(self._tensor([encoder_input(skill.network, call.condition)]))

        def velocity(x: Tensor, tau: float) -> Tensor:
            prediction = base(history, x[None], self._tensor([tau]), control, condition)[0]
            return (prediction - x) / (1 - tau) if base.architecture.prediction == "sample" else prediction

        return velocity
