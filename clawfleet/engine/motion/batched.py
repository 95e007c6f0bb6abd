"""The solver for a CPU: the calls of many episodes together, whatever their skills."""

from collections.abc import Sequence
from concurrent.futures import CancelledError, Executor
from contextlib import nullcontext
from itertools import groupby
from threading import Event

import numpy as np
import torch
from torch import Tensor

from clawfleet.engine.motion.calls import MotionCall
from clawfleet.engine.motion.folded import Group, Trunk
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE
from clawfleet.engine.motion.modes import side_by_side, single_threads, using_threads
from clawfleet.engine.motion.solver import Field, Rule, Solver, stack

LARGEST_SHARE = 16  # calls; the activations of more fall out of a core's cache


class BatchedSolver(Solver):
    """A call's result is the same to the bit in any batch.

    No operation is divided among threads, so their number cannot change a sum's order.
    """

    batched = True  # if false, no kernel is given two calls at once, for kernels whose bits depend on that

    def _apply(self, rule: Rule, calls: Sequence[MotionCall]) -> np.ndarray:
        """Threads take shares of the batch, so they meet once; within a share they would meet after every kernel."""
        # Calls go through the base together when they have the same variant of it and the same times.
        skills = [self._manifest.skill(call.skill) for call in calls]
        order = sorted(range(len(calls)), key=lambda i: (skills[i].rounded_base, skills[i].nfe_steps, calls[i].skill))
        with using_threads(1):  # BLAS's bits depend on how it divides a product among several
            conditions = [self._branches[call.skill].encode(call.condition) for call in calls]
        results, over = np.empty((len(calls), FUTURE, COLUMNS), np.float32), Event()

        threads = 1 if self._backend.architecture.narrow else torch.get_num_threads()
        workers = max(1, min(threads, len(calls)))

        def solve_share(share: list[int]) -> None:
            kinds = groupby(share, lambda index: (self._trunks[calls[index].skill], skills[index].nfe_steps))
            with single_threads(1) if threads >= 2 * workers else nullcontext() as spare:
                for (trunk, steps), members in kinds:
                    indices = list(members)
                    batch, vectors = [calls[index] for index in indices], [conditions[index] for index in indices]
                    field = self._field(trunk, batch, torch.stack(vectors), over, spare)
                    results[indices] = rule(field, stack(call.noise for call in batch), steps).numpy()

        try:
            side_by_side(solve_share, self._divide(order, workers), workers)
        finally:
            over.set()  # if this raises, as on Ctrl-C, shares that are under way stop at their next pass
        return results

    def _divide(self, order: list[int], workers: int) -> list[list[int]]:
        """Runs of `order`, which the workers take in turn.

        The compiled kernels are nearly as quick on one call as on many. So their shares shrink towards the end, and
        the workers finish together even if another process has held one of them up.
        """
        if self.batched and self._backend.architecture.narrow and self.kernels == "pytorch":
            return [order]
        largest = LARGEST_SHARE if self.batched else 1
        parts = 2 * workers if self.kernels == "compiled" and workers > 1 else workers
        shares = []
        while order:
            size = min(largest, -(-len(order) // parts))
            taken, order = order[: size * workers], order[size * workers :]
            shares += [taken[start : start + size] for start in range(0, len(taken), size)]
        return shares

    def _field(
        self, trunk: Trunk, batch: list[MotionCall], conditions: Tensor, over: Event, spare: Executor | None
    ) -> Field:
        groups: list[Group] = []
        for name, members in groupby(call.skill for call in batch):
            start = groups[-1][1].stop if groups else 0
            rows = slice(start, start + len(list(members)))
            groups.append((self._branches[name], rows, self._backend.put(conditions[rows])))
        history = trunk.embed(stack(call.history for call in batch))

        def field(x: Tensor, tau: float) -> Tensor:
            if over.is_set():
                raise CancelledError
            return trunk.velocity(history, x, trunk.rows[tau], groups, spare)

        return field
