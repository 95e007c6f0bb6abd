"""The way of one run's requests: the cache, then its budgets, then its model's limiter. It counts what they cost.

Builds each run's admission, with what has been spent already.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path

from clawfleet.analysis import billing
from clawfleet.driver.config import LaunchOptions, RunSpec
from clawfleet.driver.costs import CostModel, charged, charged_in, cost_of, unaccounted
from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.driver.response_cache import ResponseCache, ServerProbe
from clawfleet.driver.run_state import RunState
from clawfleet.engine.metrics.spend import CallGroup
from clawfleet.engine.store.cache import request_key
from clawfleet.engine.store.manifest import write_spending
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import CHECK_STAGE, Reply, RequestInfo
from clawfleet.engine.vlm.usage import billed_usage
from clawfleet.schedulers.budget import Budget, Cost
from clawfleet.utils.validation import user_path


class AdmissionController:
    def __init__(
        self,
        limiter: RateLimiter,
        costs: CostModel | None,
        budgets: Sequence[Budget],
        cache: ResponseCache | None,
        freed: asyncio.Event,
        folder: Path | None = None,
    ) -> None:
        """`costs` is None for an agent with no model. All admissions that share a budget share `freed`.

        `folder` is the run's, where the most that it may have been charged is recorded.
        """
        self.limiter, self.costs, self.budgets = limiter, costs, budgets
        self.billed = Cost()  # to the run, in all its launches
        self.charged = Cost()  # that, and the most that requests with no answer or usage may have cost
        self.unanswered = Cost()  # the part of the difference that this launch accounts for
        self.unscored: list[CallGroup] = []  # this launch's replies that are in no journal
        self.fingerprints: set[str] = set()  # of this launch's replies
        self.simulated = False
        self.cause: str | None = None  # why this run alone was stopped
        self.collected: dict[str, Reply] = {}  # from batches that ended before the reply was asked for
        self._cache, self._freed, self._folder = cache, freed, folder
        self._sent: dict[str, Cost] = {}
        self._unrecorded: dict[str, CallGroup] = {}  # by episode: its latest reply, until that is in its journal
        self._writing = asyncio.Lock()
        self._reservations = self._reservations_on_disk = 0

    @property
    def stopped(self) -> str | None:
        return self.cause or self.limiter.stopped

    @property
    def open_calls(self) -> int:
        """Those in flight, and those whose reply is on its way to the journal."""
        return len(self._sent) + len(self._unrecorded)

    async def acquire(self, ask: RequestInfo) -> int | Reply:
        self._refuse_if_stopped()
        permitted = False
        try:
            if reply := await self.recall(ask):
                return reply
            most = await self._reserve(ask)
            endpoint = await self.limiter.acquire(ask)
            self._sent[ask.request_id], permitted = most, True
            await self._record_reservations()
            self._refuse_if_stopped()
        except BaseException:
            if permitted:
                del self._sent[ask.request_id]
                self.limiter.settle(ask, None)
            self.abandon(ask)
            self.pay(Cost(), ask.request_id)
            raise
        return endpoint

    async def recall(self, ask: RequestInfo) -> Reply | None:
        """A reply that is paid for already. After None, the request must be booked or abandoned."""
        if ask.context.stage == CHECK_STAGE:
            return None
        if self.collected and (reply := self.collected.get(request_key(ask))):
            self.book(ask, reply, Cost())
            return reply
        if self._cache and (reply := await self._cache.get(ask)):
            self._count(ask, reply)
            return reply
        return None

    def abandon(self, ask: RequestInfo) -> None:
        if self._cache:
            self._cache.observe(ask, None)

    def settle(self, ask: RequestInfo, outcome: Reply | Fault | None) -> None:
        self.book(ask, outcome, self._sent.pop(ask.request_id))
        self.limiter.settle(ask, None if isinstance(outcome, Fault) and awaits_check(ask, outcome) else outcome)

    def book(self, ask: RequestInfo, outcome: Reply | Fault | None, most: Cost) -> None:
        if isinstance(outcome, Reply):
            billed, unsure = self._count(ask, outcome), not billed_usage(outcome.usage)
            self.fingerprints.update(filter(None, [outcome.fingerprint]))
            if ask.context.stage == CHECK_STAGE:
                self.unscored.append(CallGroup.of(outcome, ask.text_bytes))
            else:
                self._discard(ask.context.episode)
                self._unrecorded[ask.context.episode] = CallGroup.of(outcome, ask.text_bytes)
        else:
            billed, unsure = Cost(), outcome is None or outcome.unanswered
        if self._cache:
            self._cache.observe(ask, outcome if isinstance(outcome, Reply) else None)
        cost = Cost(*map(max, billed, most)) if unsure else billed
        self.unanswered = self.unanswered.plus(cost.minus(billed))
        self.billed, self.charged = self.billed.plus(billed), self.charged.plus(cost)
        self.pay(cost, ask.request_id)

    async def keep(self, ask: RequestInfo, reply: Reply) -> Reply:
        """Caches a reply that has passed its checks, and gives the one to use."""
        if self._cache and (reply := await self._cache.keep(ask, reply)).reused:
            self._discard(ask.context.episode)
        return reply

    def affords(self, steps: int) -> bool:
        """Whether an episode with so many steps left may start."""
        return not self.costs or all(budget.affords(steps, self.costs.step) for budget in self.budgets)

    def claim(self, episode: str, steps: int) -> None:
        """A live episode has so many steps left."""
        if self.costs and self.budgets:
            for budget in self.budgets:
                budget.claim((self, episode), steps, self.costs.step)
            self.wake()

    def recorded(self, episode: str) -> None:
        """The episode's journal has all that it was answered."""
        self._unrecorded.pop(episode, None)

    def release(self, episode: str) -> None:
        """The episode is no longer live."""
        self._discard(episode)
        for budget in self.budgets:
            budget.release((self, episode))
        self.wake()

    def pay(self, cost: Cost, request: str = "") -> None:
        for budget in self.budgets:
            budget.pay(cost, request)
        self.wake()

    def wake(self) -> None:
        """Has all who wait for money look again."""
        self._freed.set()
        self._freed.clear()

    def close(self) -> None:
        """Requests still in flight may be billed too."""
        while self._sent:
            most = self._sent.popitem()[1]
            self.unanswered, self.charged = self.unanswered.plus(most), self.charged.plus(most)
        for episode in list(self._unrecorded):
            self._discard(episode)
        if self._folder and self.charged.tokens:
            with suppress(OSError):  # under a budget, the file already has at least as much
                write_spending(self._folder, *self.charged)
        if self._cache:
            self._cache.close()

    async def _reserve(self, ask: RequestInfo) -> Cost:
        assert self.costs
        # Other episodes wait for these two kinds, so they cannot wait for those episodes to end.
        urgent = ask.context.stage == CHECK_STAGE or (self._cache and self._cache.is_probe(ask))
        while True:
            self._refuse_if_stopped()
            most = self.costs.most(ask)
            if urgent or all(budget.funds((self, ask.context.episode)) for budget in self.budgets):
                if all(budget.can_pay_now(most) for budget in self.budgets):
                    for budget in self.budgets:
                        budget.reserve(ask.request_id, most)
                    return most
                if empty := [budget for budget in self.budgets if not budget.can_ever_pay(most)]:
                    self.limiter.stop(empty[0].exhausted_message(most))
                    continue
            await self._freed.wait()

    async def _record_reservations(self) -> None:
        """One write covers all the requests that have gathered during the one before."""
        if not (self._folder and self.budgets):
            return
        number = self._reservations = self._reservations + 1
        async with self._writing:
            if self._reservations_on_disk < number and not self.stopped:
                latest, most = self._reservations, reduce(Cost.plus, self._sent.values(), self.charged)
                try:
                    await _finished(asyncio.create_task(asyncio.to_thread(write_spending, self._folder, *most)))
                    self._reservations_on_disk = latest
                except OSError as error:
                    self.limiter.stop(f"cannot write to {self._folder.resolve()}: {error.strerror or error}")

    def _discard(self, episode: str) -> None:
        if row := self._unrecorded.pop(episode, None):
            self.unscored.append(row)

    def _count(self, ask: RequestInfo, reply: Reply) -> Cost:
        assert self.costs
        self.simulated |= reply.simulated
        return self.costs.of(ask, reply)

    def _refuse_if_stopped(self) -> None:
        if self.stopped:
            raise Fault("stopped", self.stopped)


def awaits_check(ask: RequestInfo, fault: Fault) -> bool:
    """Whether the fault stops the model only if a check meets it too."""
    return fault.maybe_request_specific and ask.context.stage != CHECK_STAGE


async def _finished(writing: asyncio.Task[None]) -> None:
    """Waits for it even when cancelled, so that no second write begins beside it."""
    try:
        await asyncio.shield(writing)
    finally:
        await asyncio.wait([writing])


def open_admission(
    runs: Sequence[RunSpec], states: Sequence[RunState], options: LaunchOptions
) -> list[AdmissionController]:
    models = {run.model: run.task.model for run in runs}
    limiters, freed = {name: RateLimiter(model) for name, model in models.items()}, asyncio.Event()
    overall = [Budget("the overall budget", options.overall_budget)] if options.overall_budget else []
    own = {name: [Budget("the budget", cap)] for name, cap in options.budgets.items() if name in models}
    for folder, name in options.other_runs(runs).items():
        for budget in own.get(name, []) + overall:
            budget.pay(charged_in(folder, budget.limit))

    admissions, probes = [], {name: ServerProbe(model) for name, model in models.items() if model}
    for run, state in zip(runs, states, strict=True):
        task = run.task
        costs = (
            CostModel(task.model, task.max_steps, task.has_known_requests, task.image_tokens) if task.model else None
        )
        budgets = own.get(run.model, []) + overall if costs else []
        admission = AdmissionController(
            limiters[run.model], costs, budgets, _cache(state, probes.get(run.model)), freed, task.folder
        )
        if costs:
            _count_earlier_launches(admission, costs, state)
        admissions.append(admission)
    return admissions


def _count_earlier_launches(admission: AdmissionController, costs: CostModel, state: RunState) -> None:
    output, manifest = state.task.output, state.manifest
    tallies = [*billing.episode_tallies(output, manifest, state.outcomes), *billing.unscored_tallies(output, manifest)]
    answered, earlier_price = (
        billing.price_tallies(tallies, costs.price),
        billing.recorded_price(output, manifest) or costs.price,
    )
    costs.learn(answered)
    admission.billed = cost_of(answered)
    admission.unanswered = unaccounted(output, manifest, billing.price_tallies(tallies, earlier_price))
    admission.charged = charged(manifest, answered).plus(admission.unanswered)
    admission.pay(admission.charged)


def _cache(state: RunState, probe: ServerProbe | None) -> ResponseCache | None:
    task = state.task
    if not (task.config.cache and task.model and probe):
        return None
    settings = state.manifest.settings.model_dump(exclude={*task.uncached_settings}, exclude_defaults=True)
    return ResponseCache(user_path(task.config.cache), settings, task.model, probe)
