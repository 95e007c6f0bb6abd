"""The solver for a CPU: the calls of many episodes together, whatever their skills."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from itertools import groupby, pairwise
from threading import Event

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.folded import Group, Trunk
from clawfleet.engine.motion.kernels import can_pack
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE
from clawfleet.engine.motion.modes import side_by_side, using_threads
from clawfleet.engine.motion.solver import Field, Rule, Solver, stack

_MOST_WORKERS = 4  # each reads the weights for itself, and takes turns at Python's lock
_SHARE = 16  # calls for each thread; the activations of more fall out of its cache
_READING = 0.6  # the time to read a base or a branch for one pass, over that of one call's arithmetic


class BatchedSolver(Solver):
    """A call's result is the same to the bit in any batch."""

    def _apply(self, rule: Rule, calls: Sequence[MotionCall]) -> np.ndarray:
        """Threads take shares of the batch, so they meet once; within a share they would meet after every kernel."""
        # Calls go through the base together when they have the same variant of it and the same times.
        skills = [self._manifest.skill(call.skill) for call in calls]
        order = sorted(range(len(calls)), key=lambda i: (skills[i].rounded_base, skills[i].nfe_steps, calls[i].skill))
        with using_threads(1):  # BLAS's bits depend on how it divides a product among several
            conditions = [self._branches[call.skill].encode(call.condition) for call in calls]
        results, over = np.empty((len(calls), FUTURE, COLUMNS), np.float32), Event()

        def solve_share(share: list[int]) -> None:
            kinds = groupby(share, lambda index: (self._trunks[calls[index].skill], skills[index].nfe_steps))
            for (trunk, steps), members in kinds:
                indices = list(members)
                batch = [calls[index] for index in indices]
                field = self._field(trunk, batch, torch.stack([conditions[index] for index in indices]), over)
                results[indices] = rule(field, stack(call.noise for call in batch), steps).numpy()

        threads, workers, shares = (1, 1, 1) if self._backend.narrow else _staff(len(calls), torch.get_num_threads())
        try:
            side_by_side(solve_share, self._divide(calls, order, shares), workers, threads)
        finally:
            over.set()  # if this raises, as on Ctrl-C, shares that are under way stop at their next pass
        return results

    def _divide(self, calls: Sequence[MotionCall], order: list[int], count: int) -> list[list[int]]:
        """Runs of `order` that take about equally long."""
        if count == 1:
            return [order]
        names = [calls[index].skill for index in order]
        costs = np.array([self._manifest.skills[name].nfe_steps for name in names], float)
        costs[1:] *= [1 + _READING * ((a != b) + (self._trunks[a] is not self._trunks[b])) for a, b in pairwise(names)]
        owners = (costs.cumsum() - costs / 2) * count // costs.sum()
        return [np.array(order)[owners == share].tolist() for share in range(count)]

    def _field(self, trunk: Trunk, batch: list[MotionCall], conditions: Tensor, over: Event) -> Field:
        groups: list[Group] = []
        for name, members in groupby(call.skill for call in batch):
            start = groups[-1][1].stop if groups else 0
            rows = slice(start, start + len(list(members)))
            groups.append((self._branches[name], rows, self._backend.put(conditions[rows])))
        history = trunk.embed(stack(call.history for call in batch))

        def field(x: Tensor, tau: float) -> Tensor:
            if over.is_set():
                raise CancelledError
            return trunk.velocity(history, x, trunk.rows[tau], groups)

        return field


def _staff(calls: int, threads: int) -> tuple[int, int, int]:
    """Threads for each worker, workers, and shares. A worker pays for itself from two calls up."""
    if not can_pack():  # BLAS makes the products, so their threads must not vary with the batch
        return threads, 1, 1
    most = max(1, min(_MOST_WORKERS, calls // 2))
    workers = max(count for count in range(1, most + 1) if threads % count == 0)
    return threads // workers, workers, workers * max(1, calls // (_SHARE * threads))
