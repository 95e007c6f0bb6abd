"""Starts jobs as the fleet has room and the budgets allow, until none is left that can be played."""

import asyncio
import heapq
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from clawfleet.analysis.trace import Seat
from clawfleet.engine.ports import FleetError
from clawfleet.schedulers.dispatch import Dispatch, Entry

if TYPE_CHECKING:
    from clawfleet.runs.driver import Driver, Fleet

_REVIEW_S = 1.0  # what a budget affords changes with every reply, not only when an episode ends


class Dispatcher:
    def __init__(self, driver: "Driver", entries: Sequence[Entry], limits: Mapping[str, int]) -> None:
        self.changed = asyncio.Event()
        self._driver, self._entries = driver, entries
        self._dispatch = Dispatch(entries, limits, driver.sizes.concurrency, 0)
        self._slots: list[int] = []  # a heap of the trace's free tracks
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended: list[asyncio.Task[None]] = []  # since the last review
        self._room: Mapping[int, int] = {}

    async def run(self, fleet: "Fleet") -> None:
        try:
            while self._review(fleet):
                with suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self.changed.wait(), _REVIEW_S)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    def _review(self, fleet: "Fleet") -> bool:
        """False when there is nothing more to wait for."""
        driver, dispatch = self._driver, self._dispatch
        self.changed.clear()
        while self._ended:
            self._tasks.remove(task := self._ended.pop())
            task.result()
        try:
            self._fit(fleet.room())
        except FleetError as error:  # calls in flight are still answered and recorded
            driver.stop(str(error))
        while taken := dispatch.take(self._admits, lambda model: driver.gate_of[model].held > 0):
            if driver.till_of(taken[0]).stopped:
                dispatch.release(taken[0])
            else:
                self._start(fleet, *taken)
        if any(dispatch.live.values()) or any(not driver.gate_of[model].stopped for model in driver.unchecked):
            return True
        return not dispatch.room and any(not driver.gate_of[model].stopped for model in dispatch.waiting())

    def _fit(self, room: Mapping[int, int]) -> None:
        if room != self._room:
            self._room = room
            self._dispatch.resize(room)
            self._driver.concurrency = max(self._driver.concurrency, self._dispatch.room)

    def _start(self, fleet: "Fleet", job_id: int, simulator: int) -> None:
        driver, dispatch = self._driver, self._dispatch
        slot = heapq.heappop(self._slots) if self._slots else sum(map(len, dispatch.live.values())) - 1
        driver.seats[job_id] = Seat(driver.jobs[job_id][1].key, slot, simulator, fleet.server_of(simulator))
        till, key = driver.till_of(job_id), driver.jobs[job_id][1].key
        till.claim(key, self._steps_left(job_id))

        async def work() -> None:
            again = False
            try:
                again = await driver.play(fleet, job_id, simulator)
            finally:
                till.release(key)
                heapq.heappush(self._slots, slot)
                dispatch.release(job_id, again)
                self._ended.append(task)
                self.changed.set()

        self._tasks.add(task := asyncio.create_task(work()))

    def _admits(self, job_id: int) -> bool:
        """A stopped run's jobs are let through to be dropped."""
        driver, till = self._driver, self._driver.till_of(job_id)
        if self._entries[job_id].model in driver.unchecked:
            return False
        model = driver.cells[driver.jobs[job_id][0]].plan.model
        if till.stopped or (model and model.batch):  # a batch holds only what the budget covers
            return True
        return till.affords(self._steps_left(job_id))

    def _steps_left(self, job_id: int) -> int:
        run_id, episode = self._driver.jobs[job_id]
        ledger = self._driver.ledgers[run_id]
        return ledger.plan.max_steps - ledger.steps.get(episode.key, ledger.plan.max_steps)
