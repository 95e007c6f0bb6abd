"""The solver for a GPU: tiles of one skill and a fixed size, one lane for each skill, one graph for each size."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.folded import Branch, Trunk
from clawfleet.engine.motion.kernels import Backend
from clawfleet.engine.motion.lanes import Lane
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY
from clawfleet.engine.motion.modes import no_tf32, using_threads
from clawfleet.engine.motion.solver import Rule, Solver, stack
from clawfleet.engine.motion.tiling import TILE, cut
from clawfleet.engine.motion.weights import Weights


class _Pass:
    """One pass of the network over a tile, with inputs that stay at the same addresses."""

    def __init__(self, trunk: Trunk, branch: Branch, size: int, width: int, backend: Backend) -> None:
        zeros = partial(torch.zeros, device=backend.device)
        self.history, self.conditions = zeros(size, HISTORY, width), zeros(size, 1, width, dtype=backend.dtype)
        self._x, self._time, self._rows = zeros(size, FUTURE, COLUMNS), zeros(1, dtype=torch.long), trunk.rows
        groups = [(branch, slice(None), self.conditions)]
        self.run: Callable[[], Tensor] = partial(trunk.velocity, self.history, self._x, self._time, groups)

    def __call__(self, x: Tensor, tau: float) -> Tensor:
        self._x.copy_(x)
        self._time.fill_(self._rows[tau])
        return self.run()


class TiledSolver(Solver):
    """A kernel sees only a tile's shape, whatever the batch. It starts with tiles of `TILE` calls and no graphs."""

    def __init__(self, weights: Weights, precision: str = "float32", device: str = "cpu") -> None:
        super().__init__(weights, precision, device)
        self._lanes = {name: Lane(self._backend.device) for name in self._manifest.skills}
        self.use([TILE], graphs=False)

    @torch.inference_mode()
    def use(self, sizes: Sequence[int], *, graphs: bool) -> None:
        """Sets up tiles of these sizes, in place of the present ones. If it raises, call it again."""
        self.sizes = sorted(sizes)
        self._passes: dict[tuple[str, int], _Pass] = {}
        width = self._manifest.architecture.hidden_dim
        for name, lane in self._lanes.items():
            with lane.current(), no_tf32():
                for size in sizes:
                    work = _Pass(self._trunks[name], self._branches[name], size, width, self._backend)
                    if graphs:
                        work.run = lane.capture(work.run)
                    self._passes[name, size] = work

    def _apply(self, rule: Rule, calls: Sequence[MotionCall]) -> np.ndarray:
        """Nothing waits for the device until every tile is queued, so a tile is prepared while others are solved."""
        tiles = cut([call.skill for call in calls], self.sizes)
        results = np.empty((len(calls), FUTURE, COLUMNS), np.float32)
        try:
            with using_threads(1):
                queued = [self._queue(rule, [calls[index] for index in tile.calls], tile.size) for tile in tiles]
        finally:
            for lane in self._lanes.values():
                lane.wait()
        for tile, rows in zip(tiles, queued, strict=True):
            results[tile.calls] = rows.numpy()
        return results

    def _queue(self, rule: Rule, calls: list[MotionCall], size: int) -> Tensor:
        name = calls[0].skill
        steps = self._manifest.skill(name).nfe_steps
        lane, field = self._lanes[name], self._passes[name, size]
        conditions = torch.stack([self._branches[name].encode(call.condition) for call in calls])
        with lane.current():
            field.conditions.copy_(lane.upload(conditions, size))
            field.history.copy_(self._trunks[name].embed(lane.upload(stack(call.history for call in calls), size)))
            noise = lane.upload(stack(call.noise for call in calls), size)
            return lane.download(rule(field, noise, steps)[: len(calls)])
