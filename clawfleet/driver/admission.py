"""Admits a model request: checks the cache, reserves its cost in the budgets, then waits for the rate limiter.

Each run has an `AdmissionController`, which also counts what the run's requests cost. The arithmetic of a budget is in
`schedulers/budget.py`.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from pathlib import Path

from clawfleet.analysis import billing
from clawfleet.driver.config import LaunchOptions, RunSpec
from clawfleet.driver.costs import CostModel, charged, charged_in, cost_of, unaccounted
from clawfleet.driver.forecast import mean_conversation_step
from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.driver.response_cache import ResponseCache, ServerProbe
from clawfleet.driver.run_state import RunState
from clawfleet.engine.agent.kinds import kind_of
from clawfleet.engine.metrics.spend import CallGroup
from clawfleet.engine.store.cache import request_key
from clawfleet.engine.store.manifest import write_spending
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import CHECK_STAGE, Reply, RequestInfo
from clawfleet.engine.vlm.usage import billed_usage
from clawfleet.schedulers.budget import Budget, Cost
from clawfleet.utils.validation import user_path


class AdmissionController:
    """Decides when each of one run's requests may be sent, and keeps the run's account of their cost."""

    def __init__(
        self,
        limiter: RateLimiter,
        costs: CostModel | None,
        budgets: Sequence[Budget],
        cache: ResponseCache | None,
        freed: asyncio.Event,
        folder: Path | None = None,
    ) -> None:
        """`costs` is None for an agent with no model. Controllers that share a budget must share the event `freed`.

        `folder` is the run's output, where `spending.json` is kept.
        """
        self.limiter, self.costs, self.budgets = limiter, costs, budgets
        self.billed = Cost()  # by the replies' own usage, over all the run's launches
        self.charged = Cost()  # `billed`, plus the worst case of requests with no reply or no usage
        self.unanswered = Cost()  # this launch's part of `charged` minus `billed`
        self.unscored: list[CallGroup] = []  # this launch's replies that are in no journal
        self.fingerprints: set[str] = set()  # of this launch's replies
        self.simulated = False
        self.live_episodes: set[str] = set()  # from their first `claim` to their `release`
        self.stop_cause: str | None = None  # why this run alone was stopped
        self.batch_replies: dict[str, Reply] = {}  # from batches that ended before the reply was asked for
        self._cache, self._freed, self._folder = cache, freed, folder
        self._sent: dict[str, Cost] = {}  # the worst-case cost of each request in flight
        self._unrecorded: dict[str, CallGroup] = {}  # by episode: its latest reply, until that is in its journal
        self._writing = asyncio.Lock()
        self._reservations = self._reservations_on_disk = 0

    @property
    def stopped(self) -> str | None:
        """Why no more requests are sent, if the run or its model has been stopped."""
        return self.stop_cause or self.limiter.stopped

    @property
    def open_calls(self) -> int:
        """The calls in flight, and those whose reply is on its way to the journal."""
        return len(self._sent) + len(self._unrecorded)

    async def acquire(self, info: RequestInfo) -> int | Reply:
        """Returns a stored reply, or else waits for a permit and returns the index of the endpoint to use."""
        self._raise_if_stopped()
        permitted = False
        try:
            if reply := await self.stored_reply(info):
                return reply
            worst_case = await self._wait_for_budgets(info)
            endpoint = await self.limiter.acquire(info)
            self._sent[info.request_id], permitted = worst_case, True
            await self._record_reservations()
            self._raise_if_stopped()
        except BaseException:
            if permitted:
                del self._sent[info.request_id]
                self.limiter.settle(info, None)
            self.abandon(info)
            self.pay(Cost(), info.request_id)
            raise
        return endpoint

    async def stored_reply(self, info: RequestInfo) -> Reply | None:
        """A reply from an ended batch or the cache. After None, the caller must call `account` or `abandon`."""
        if info.context.stage == CHECK_STAGE:
            return None
        if self.batch_replies and (reply := self.batch_replies.get(request_key(info))):
            self.account(info, reply, Cost())
            return reply
        if self._cache and (reply := await self._cache.get(info)):
            self._cost_of(info, reply)
            return reply
        return None

    def abandon(self, info: RequestInfo) -> None:
        """Tells the cache that the request will get no reply."""
        if self._cache:
            self._cache.observe(info, None)

    def settle(self, info: RequestInfo, outcome: Reply | Fault | None) -> None:
        """Ends a request that `acquire` permitted. None means that it was abandoned."""
        self.account(info, outcome, self._sent.pop(info.request_id))
        self.limiter.settle(info, None if isinstance(outcome, Fault) and awaits_check(info, outcome) else outcome)

    def account(self, info: RequestInfo, outcome: Reply | Fault | None, worst_case: Cost) -> None:
        """Charges a request to the run and its budgets. If its real cost is unknown, that is `worst_case`."""
        if isinstance(outcome, Reply):
            billed, may_be_billed = self._cost_of(info, outcome), not billed_usage(outcome.usage)
            self.fingerprints.update(filter(None, [outcome.fingerprint]))
            if info.context.stage == CHECK_STAGE:
                self.unscored.append(CallGroup.of(outcome, info.text_bytes))
            else:
                self._mark_unscored(info.context.episode)
                self._unrecorded[info.context.episode] = CallGroup.of(outcome, info.text_bytes)
        else:
            billed, may_be_billed = Cost(), outcome is None or outcome.unanswered
        if self._cache:
            self._cache.observe(info, outcome if isinstance(outcome, Reply) else None)
        cost = billed.at_least(worst_case) if may_be_billed else billed
        self.unanswered = self.unanswered.plus(cost.minus(billed))
        self.billed, self.charged = self.billed.plus(billed), self.charged.plus(cost)
        self.pay(cost, info.request_id)

    async def keep(self, info: RequestInfo, reply: Reply) -> Reply:
        """Caches a reply that has passed its checks, and returns the reply to use."""
        if self._cache and (reply := await self._cache.keep(info, reply)).reused:
            self._mark_unscored(info.context.episode)
        return reply

    def affords(self, steps: int) -> bool:
        """Whether an episode with so many steps left may start."""
        return not self.costs or all(budget.affords(steps, self.costs.step_cost) for budget in self.budgets)

    def claim(self, episode: str, steps: int) -> None:
        """Tells the budgets how many steps a live episode has left."""
        self.live_episodes.add(episode)
        if self.costs and self.budgets:
            for budget in self.budgets:
                budget.claim((self, episode), steps, self.costs.step_cost)
            self.wake()

    def recorded(self, episode: str) -> None:
        """Notes that all of the episode's replies are in its journal."""
        self._unrecorded.pop(episode, None)

    def release(self, episode: str) -> None:
        """Drops the claims of an episode that is no longer live."""
        self.live_episodes.discard(episode)
        self._mark_unscored(episode)
        for budget in self.budgets:
            budget.release((self, episode))
        self.wake()

    def can_pay_now(self, worst_case: Cost) -> bool:
        return all(budget.can_pay_now(worst_case) for budget in self.budgets)

    def stop_if_exhausted(self, worst_case: Cost) -> bool:
        """Stops the model, and returns True, if one of the budgets can never pay for this."""
        for budget in self.budgets:
            if not budget.can_ever_pay(worst_case):
                self.limiter.stop(budget.exhausted_message(worst_case))
                return True
        return False

    def reserve(self, worst_case: Cost, request: str) -> None:
        for budget in self.budgets:
            budget.reserve(request, worst_case)

    def pay(self, cost: Cost, request: str = "") -> None:
        for budget in self.budgets:
            budget.pay(cost, request)
        self.wake()

    def wake(self) -> None:
        """Makes every request that is waiting for a budget check it again."""
        self._freed.set()
        self._freed.clear()

    def close(self) -> None:
        """Charges the requests still in flight, since they may be billed too, and writes the final total."""
        while self._sent:
            worst_case = self._sent.popitem()[1]
            self.unanswered, self.charged = self.unanswered.plus(worst_case), self.charged.plus(worst_case)
        for episode in list(self._unrecorded):
            self._mark_unscored(episode)
        if self._folder and self.charged.tokens:
            with suppress(OSError):  # under a budget, the file already has at least as much
                write_spending(self._folder, *self.charged)
        if self._cache:
            self._cache.close()

    async def _wait_for_budgets(self, info: RequestInfo) -> Cost:
        """Reserves the request's worst case once every budget can cover it. Stops the model if one never can."""
        assert self.costs
        # Other episodes wait for checks and cache probes, so those must not wait for other episodes to end.
        urgent = info.context.stage == CHECK_STAGE or (self._cache and self._cache.is_probe(info))
        while True:
            self._raise_if_stopped()
            worst_case = self.costs.worst_case(info)
            if urgent or all(budget.may_spend((self, info.context.episode)) for budget in self.budgets):
                if self.can_pay_now(worst_case):
                    self.reserve(worst_case, info.request_id)
                    return worst_case
                if self.stop_if_exhausted(worst_case):
                    continue
            await self._freed.wait()

    async def _record_reservations(self) -> None:
        """Puts the reservations on disk before a request is sent. One write covers all that are waiting for it."""
        if not (self._folder and self.budgets):
            return
        number = self._reservations = self._reservations + 1
        async with self._writing:
            if self._reservations_on_disk < number and not self.stopped:
                latest, worst_case = self._reservations, reduce(Cost.plus, self._sent.values(), self.charged)
                writing = asyncio.create_task(asyncio.to_thread(write_spending, self._folder, *worst_case))
                try:
                    await wait_through_cancel(writing)
                    self._reservations_on_disk = latest
                except OSError as error:
                    self.limiter.stop(f"cannot write to {self._folder.resolve()}: {error.strerror or error}")

    def _mark_unscored(self, episode: str) -> None:
        if row := self._unrecorded.pop(episode, None):
            self.unscored.append(row)

    def _cost_of(self, info: RequestInfo, reply: Reply) -> Cost:
        assert self.costs
        self.simulated |= reply.simulated
        return self.costs.record(info, reply)

    def _raise_if_stopped(self) -> None:
        if self.stopped:
            raise Fault("stopped", self.stopped)


def awaits_check(info: RequestInfo, fault: Fault) -> bool:
    """Whether the fault may be specific to this request, so that it stops the model only if a check fails too."""
    return fault.maybe_request_specific and info.context.stage != CHECK_STAGE


async def wait_through_cancel(task: asyncio.Task[None]) -> None:
    """Waits for the task even when cancelled, so that the caller's next piece of work cannot overlap it."""
    try:
        await asyncio.shield(task)
    finally:
        await asyncio.wait([task])


def open_admission(
    runs: Sequence[RunSpec], states: Sequence[RunState], options: LaunchOptions
) -> list[AdmissionController]:
    """Builds each run's controller, with what earlier launches and a sweep's other runs have spent."""
    models = {run.model: run.task.model for run in runs}
    limiters, freed = {name: RateLimiter(model) for name, model in models.items()}, asyncio.Event()
    overall = [Budget("the overall budget", options.overall_budget)] if options.overall_budget else []
    own = {name: [Budget("the budget", limit)] for name, limit in options.budgets.items() if name in models}
    for folder, name in options.other_runs(runs).items():
        for budget in own.get(name, []) + overall:
            budget.pay(charged_in(folder, budget.limit))

    admissions, probes = [], {name: ServerProbe(model) for name, model in models.items() if model}
    for run, state in zip(runs, states, strict=True):
        task, costs, budgets, cache = run.task, None, [], None
        if task.model:
            budgets = own.get(run.model, []) + overall
            # Only budgets need it, and a conversation's profile takes time that grows with the square of its steps.
            mean_step = mean_conversation_step(task.request_profile()) if budgets and task.has_conversations else None
            costs = CostModel(task.model, task.max_steps, task.has_known_requests, task.image_tokens, mean_step)
            if task.config.cache and not kind_of(state.manifest.settings.agent).outside:
                settings = state.manifest.settings.model_dump(exclude={*task.uncached_settings}, exclude_defaults=True)
                cache = ResponseCache(user_path(task.config.cache), settings, task.model, probes[run.model])
        admission = AdmissionController(limiters[run.model], costs, budgets, cache, freed, task.folder)
        if costs:
            _count_earlier_launches(admission, costs, state)
        admissions.append(admission)
    return admissions


def _count_earlier_launches(admission: AdmissionController, costs: CostModel, state: RunState) -> None:
    output, manifest = state.task.output, state.manifest
    tallies = [*billing.episode_tallies(output, manifest, state.outcomes), *billing.unscored_tallies(output, manifest)]
    answered = billing.price_tallies(tallies, costs.price)
    earlier_price = billing.recorded_price(output, manifest) or costs.price
    costs.learn(answered)
    admission.billed = cost_of(answered)
    admission.unanswered = unaccounted(output, manifest, billing.price_tallies(tallies, earlier_price))
    admission.charged = charged(manifest, answered).plus(admission.unanswered)
    admission.pay(admission.charged)
