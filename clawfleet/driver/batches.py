"""What a run's pending batches take from its budgets.

One run's calls on their way through batches: gathered, paid for, submitted, awaited and retried.

Takes up the batches that a run's earlier launches left.
"""

import asyncio
import logging
import time
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from clawfleet.driver.admission import AdmissionController, awaits_check
from clawfleet.driver.batch_submitter import BatchRetryPolicy, BatchSubmitter, BatchTooLarge, PendingRequest, total_of
from clawfleet.driver.costs import pending_cost
from clawfleet.engine.store.cache import BatchRecord, read_batches, request_key
from clawfleet.engine.vlm.checks import flaw_of
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import FATAL_KINDS, RETRIED_KINDS, Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.vlm.providers.batch import batch_api
from clawfleet.engine.vlm.secrets import public_identity
from clawfleet.errors import InputError
from clawfleet.schedulers.budget import Cost
from clawfleet.schedulers.throttle import BatchQueueLimit

_NOTHING = Cost()


class BatchReservation:
    """Others wait for a reservation to come back. So a batch that nobody is following counts as spent instead."""

    def __init__(self, till: AdmissionController, spent: Cost) -> None:
        self._till, self._id, self._spent = till, uuid.uuid4().hex, _NOTHING
        self.set(spent=spent)

    def set(self, *, reserved: Cost = _NOTHING, spent: Cost = _NOTHING) -> None:
        self._till.pay(spent.minus(self._spent), self._id)
        self._spent = spent
        for purse in self._till.budgets:
            purse.reserve(self._id, reserved)

    def covers(self, more: Cost, first: bool) -> bool:
        """Stops the model if `more` is for the `first` request of a batch, and no wait would pay for it."""
        purses = self._till.budgets
        if first and (empty := [purse for purse in purses if not purse.can_ever_pay(more)]):
            self._till.limiter.stop(empty[0].exhausted_message(more))
        return all(purse.can_pay_now(more) for purse in purses)


_log = logging.getLogger(__name__)
GATHER_S = 1.0  # with no new call, after which those that wait are submitted
POLL_S = (1.0, 60.0)  # between these, a tenth of the time since anything happened
_TRIES = 3  # batches for one request, in one launch


@dataclass
class _Call:
    ask: RequestInfo
    request: Request
    outcome: asyncio.Future[Reply | Fault]
    began: float = field(default_factory=time.monotonic)
    faults: list[str] = field(default_factory=list)


class BatchQueue:
    """It works while anyone waits. Callers that are cancelled leave their batches pending, for the next launch."""

    def __init__(
        self, till: AdmissionController, model: ModelConfig, output: Path, pending: Sequence[BatchRecord]
    ) -> None:
        self._till, self._name, self._output = till, model.model, output
        self._courier, self._intake, self._patience = (
            BatchSubmitter(model, output, pending),
            BatchQueueLimit(),
            BatchRetryPolicy(model),
        )
        self._deposit = BatchReservation(till, pending_cost(pending))
        self._sent = _places(pending)
        self._lost: dict[str, Fault] = {}  # batches that this launch cannot follow
        self._calls: dict[str, _Call] = {}
        self._callers = 0
        self._worker: asyncio.Task[None] | None = None
        self._turn, self._arrived = asyncio.Lock(), asyncio.Event()
        self._changed = time.monotonic()

    @property
    def state(self) -> str:
        """For a progress line."""
        if not (pending := self._courier.pending.values()):
            return "submitting a batch" if self._calls else ""
        done = sum(self._courier.done.get(batch.name, 0) for batch in pending)
        which = "a batch" if len(pending) == 1 else f"{len(pending)} batches"
        return f"waiting for {which}: {done:,} of {sum(len(batch.requests) for batch in pending):,} requests done"

    async def ask(self, request: Request, context: RequestContext) -> Reply | Fault:
        ask = await asyncio.to_thread(RequestInfo.of, request, context)
        try:
            return await self._outcome(ask, request)
        finally:
            self._till.abandon(ask)

    async def _outcome(self, ask: RequestInfo, request: Request) -> Reply | Fault:
        key = request_key(ask)
        if key not in self._sent and (reply := await self._till.recall(ask)):
            return reply
        if lost := self._lost.get(self._sent.get(key, "")):
            return lost
        call = self._calls.setdefault(key, _Call(ask, request, asyncio.get_running_loop().create_future()))
        self._callers += 1
        self._arrived.set()
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await asyncio.shield(call.outcome)
        finally:
            self._callers -= 1
            if not self._callers:
                worker, self._worker = self._worker, None
                self._calls.clear()
                worker.cancel()
                await asyncio.wait([worker])

    async def _work(self) -> None:
        async with self._turn:  # the last worker may still be closing
            self._changed = time.monotonic()
            try:
                while True:
                    await self._round()
            except Exception as error:  # nobody may be left waiting for a worker that is gone
                while self._calls:
                    self._calls.popitem()[1].outcome.set_exception(error)
            finally:
                self._deposit.set(spent=pending_cost(self._courier.pending.values()))
                await self._courier.api.transport.close()

    async def _round(self) -> None:
        self._hold()
        while self._arrived.is_set():
            self._arrived.clear()
            await asyncio.sleep(GATHER_S)
        for batch in self._followed:
            await self._follow(batch)
        while parcels := self._next_parcels():
            if not await self._submit(parcels):
                break
        await self._patience.heed_hints()
        with suppress(asyncio.TimeoutError):
            pause_s = min(max((time.monotonic() - self._changed) / 10, POLL_S[0]), POLL_S[1])
            await asyncio.wait_for(self._arrived.wait(), pause_s)

    @property
    def _followed(self) -> list[BatchRecord]:
        return [batch for batch in self._courier.pending.values() if batch.name not in self._lost]

    def _hold(self, more: Cost = Cost()) -> None:  # noqa: B008 (immutable)
        lost = [self._courier.pending[name] for name in self._lost]
        self._deposit.set(reserved=pending_cost(self._followed).plus(more), spent=pending_cost(lost))

    def _next_parcels(self) -> list[PendingRequest]:
        """As many of the calls that are in no batch as the budgets cover and the provider may take."""
        assert self._till.costs
        waiting, total = [key for key in self._calls if key not in self._sent], Cost()
        parcels: list[PendingRequest] = []
        for key in waiting[: self._intake.room(len(waiting), len(self._followed))]:
            most = self._till.costs.most(self._calls[key].ask)
            if not self._deposit.covers(total := total.plus(most), first=not parcels):
                break
            parcels.append(PendingRequest(key, self._calls[key].request, most))
        if cause := self._till.stopped:
            for key in waiting:
                self._end(key, Fault("stopped", cause))
            return []
        return parcels

    async def _submit(self, parcels: Sequence[PendingRequest]) -> bool:
        """Whether the next may follow at once."""
        self._hold(total_of(parcels))
        try:
            batch = await self._courier.submit(parcels)
        except (Fault, OSError) as error:
            fault = self._as_fault(error)
            if fault.kind == "request" and (isinstance(fault, BatchTooLarge) or len(parcels) == 1):
                self._end(parcels[0].key, fault)
                return True
            if fault.kind == "request" or (fault.kind == "throttled" and not fault.wait_s):
                self._refused(len(parcels), fault)
            elif cause := self._patience.gives_up("submit", fault):
                self._till.limiter.stop(cause)
            return False
        finally:
            self._sent = _places(self._courier.pending.values())
            self._hold()
        self._patience.mended("submit")
        _log.info("%s: batch %s is submitted, with %d requests", self._name, batch.id, len(batch.requests))
        return True

    def _refused(self, requests: int, fault: Fault) -> None:
        self._intake.refused(requests, len(self._followed))
        if not self._followed and (cause := self._patience.gives_up("queue", Fault("throttled", fault.message))):
            self._till.limiter.stop(cause)

    async def _follow(self, batch: BatchRecord) -> None:
        try:
            outcomes = await self._courier.follow(batch)
        except (Fault, OSError) as error:
            if cause := self._patience.gives_up(batch.name, self._as_fault(error)):
                self._lose(batch, cause)
            return
        self._patience.mended(batch.name)
        if outcomes is None:
            return
        faults = [outcome for outcome in outcomes.values() if isinstance(outcome, Fault)]
        turned_away = len(faults) == len(outcomes) and all(f.kind == "throttled" and not f.unanswered for f in faults)
        if len(faults) == len(outcomes) > 1 and all(fault.kind in FATAL_KINDS for fault in faults):  # it needs no check
            self._till.limiter.stop(faults[0].message)
        for key, outcome in outcomes.items():
            del self._sent[key]
            if not turned_away:
                self._receive(key, outcome, Cost(*batch.most).times(1 / len(outcomes)))
        self._hold()
        if turned_away:
            return self._refused(len(outcomes), faults[0])
        self._intake.served()
        self._patience.mended("queue")
        self._changed = time.monotonic()
        if faults:
            _log.warning("%s: no answer to %d of %d requests; %s", self._name, len(faults), len(outcomes), faults[0])

    def _receive(self, key: str, outcome: Reply | Fault, most: Cost) -> None:
        call = self._calls.get(key)
        if isinstance(outcome, Reply):
            if not call:
                self._till.collected[key] = outcome
                return
            outcome = replace(outcome, latency_s=time.monotonic() - call.began, faults=call.faults)
        if call:
            self._till.book(call.ask, outcome, most)
        if isinstance(outcome, Fault) and call:
            call.faults.append(outcome.kind)
            if outcome.kind in FATAL_KINDS and not awaits_check(call.ask, outcome):
                self._till.limiter.stop(outcome.message)
            elif outcome.kind in RETRIED_KINDS and not outcome.unanswered and len(call.faults) < _TRIES:
                return  # it was not billed, and goes into the next batch
        self._end(key, outcome)

    def _lose(self, batch: BatchRecord, cause: str) -> None:
        advice = (
            f"a resumed run looks for the batch again; to pay for another, delete {batch.path(self._output.resolve())}"
        )
        lost = self._lost[batch.name] = Fault("stopped", f"{cause}; {advice}")
        self._till.limiter.stop(lost.message)
        self._hold()
        for key in batch.requests:
            self._end(key, lost)

    def _end(self, key: str, outcome: Reply | Fault) -> None:
        if call := self._calls.pop(key, None):
            call.outcome.set_result(outcome)

    def _as_fault(self, error: Fault | OSError) -> Fault:
        if isinstance(error, Fault):
            return error
        return Fault("config", f"cannot write to {self._output.resolve()}: {error.strerror or error}")


def _places(batches: Iterable[BatchRecord]) -> dict[str, str]:
    """The name of each request's batch."""
    return {key: batch.name for batch in batches for key in batch.requests}


def open_batches(till: AdmissionController, model: ModelConfig | None, output: Path, folder: Path) -> BatchQueue | None:
    """None unless the model's calls go in batches. Either way, the till gets the replies that have come.

    `folder` is the path by which `output` is written.
    """
    pending = []
    for batch in read_batches(output) if model else ():
        assert model
        where = f"batch {batch.path(output)}"
        batch.model = public_identity(batch.model, model.secrets)
        if batch.model != model.identity():
            if batch.replies is not None:  # none of them was scored, or the config could not have been mended
                continue
            raise InputError(f"{where}: model: it was submitted with other settings; give another output folder")
        if batch.replies is not None:
            # A flawed reply that no journal holds has not passed its check, and may be a broken set-up's.
            till.collected |= {key: reply for key, reply in batch.replies.items() if not flaw_of(model, reply)}
            continue
        if not model.batch:
            raise InputError(f"{where}: it is pending; resume with --batch, or its requests would be paid for twice")
        api = batch_api(model.backend)(model)
        batch.address = api.transport.endpoints[0].public(batch.address)
        if batch.address != api.address:
            raise InputError(f"{where}: address: it is pending at {batch.address}; resume with that base URL")
        pending.append(batch)
    return BatchQueue(till, model, folder, pending) if model and model.batch else None
