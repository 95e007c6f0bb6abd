"""One solver for many calls."""

from collections.abc import Sequence

import numpy as np

from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.plain import PlainSolver
from clawfleet.engine.motion.weights import Weights


class BatchedSolver:
    def __init__(self, weights: Weights, precision: str = "float32", device: str = "cpu") -> None:
        self._plain = PlainSolver(weights)

    def solve(self, calls: Sequence[MotionCall]) -> np.ndarray:
        return np.stack([self._plain.solve(call) for call in calls])
