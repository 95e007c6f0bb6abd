"""Sends a run's requests through a provider's batch API: gathers them, reserves their cost, polls, and retries.

This module decides when things happen. `batch_submitter.py` talks to the provider and keeps the files from which a
later launch resumes pending batches.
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
from clawfleet.driver.batch_submitter import BatchRetryPolicy, BatchSubmitter, BatchTooLarge, PendingRequest
from clawfleet.driver.costs import pending_cost
from clawfleet.engine.store.cache import BatchRecord, read_batches, request_key
from clawfleet.engine.vlm.checks import flaw_of
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import FATAL_KINDS, RETRIED_KINDS, Fault
from clawfleet.engine.vlm.messages import Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.vlm.providers.batch import batch_api
from clawfleet.engine.vlm.secrets import public_identity
from clawfleet.errors import InputError
from clawfleet.schedulers.budget import Cost, total_cost
from clawfleet.schedulers.throttle import BatchQueueLimit

_log = logging.getLogger(__name__)
GATHER_S = 1.0  # waiting calls are submitted once no new one has arrived for this long
POLL_S = (1.0, 60.0)  # bounds on the poll interval, which is a tenth of the time since anything happened
_MAX_TRIES = 3  # the most batches that one request goes into in one launch


@dataclass
class _Call:
    info: RequestInfo
    request: Request
    outcome: asyncio.Future[Reply | Fault]
    began: float = field(default_factory=time.monotonic)
    faults: list[str] = field(default_factory=list)


class BatchQueue:
    """Runs a worker while any caller waits. If all are cancelled, their batches stay pending for the next launch."""

    def __init__(
        self, admission: AdmissionController, model: ModelConfig, output: Path, pending: Sequence[BatchRecord]
    ) -> None:
        self._admission, self._name, self._output = admission, model.model, output
        self._submitter = BatchSubmitter(model, output, pending)
        self._queue_limit, self._retries = BatchQueueLimit(), BatchRetryPolicy(model)
        self._reservation_id, self._counted_as_spent = uuid.uuid4().hex, Cost()
        self._update_budgets(reserved=Cost(), spent=pending_cost(pending))
        self._sent = _batch_names(pending)
        self._lost: dict[str, Fault] = {}  # by name, the batches that this launch cannot poll
        self._calls: dict[str, _Call] = {}
        self._callers = 0
        self._worker: asyncio.Task[None] | None = None
        self._lock, self._arrived = asyncio.Lock(), asyncio.Event()
        self._changed_at = time.monotonic()

    @property
    def state(self) -> str:
        """What the queue is doing, for the progress line."""
        if not (pending := self._submitter.pending.values()):
            return "submitting a batch" if self._calls else ""
        done = sum(self._submitter.done.get(batch.name, 0) for batch in pending)
        which = "a batch" if len(pending) == 1 else f"{len(pending)} batches"
        return f"waiting for {which}: {done:,} of {sum(len(batch.requests) for batch in pending):,} requests done"

    async def ask(self, request: Request, context: RequestContext) -> Reply | Fault:
        info = await asyncio.to_thread(RequestInfo.of, request, context)
        try:
            return await self._outcome(info, request)
        finally:
            self._admission.abandon(info)

    async def _outcome(self, info: RequestInfo, request: Request) -> Reply | Fault:
        key = request_key(info)
        if key not in self._sent and (reply := await self._admission.stored_reply(info)):
            return reply
        if lost := self._lost.get(self._sent.get(key, "")):
            return lost
        call = self._calls.setdefault(key, _Call(info, request, asyncio.get_running_loop().create_future()))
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
        async with self._lock:  # the last worker may still be closing
            self._changed_at = time.monotonic()
            try:
                while True:
                    await self._run_once()
            except Exception as error:  # no caller may be left waiting for a worker that has died
                while self._calls:
                    self._calls.popitem()[1].outcome.set_exception(error)
            finally:
                self._update_budgets(reserved=Cost(), spent=pending_cost(self._submitter.pending.values()))
                await self._submitter.api.transport.close()

    async def _run_once(self) -> None:
        self._reserve()
        while self._arrived.is_set():
            self._arrived.clear()
            await asyncio.sleep(GATHER_S)
        for batch in self._polled:
            await self._poll(batch)
        while requests := self._next_requests():
            if not await self._submit(requests):
                break
        await self._retries.wait_as_hinted()
        with suppress(asyncio.TimeoutError):
            pause_s = min(max((time.monotonic() - self._changed_at) / 10, POLL_S[0]), POLL_S[1])
            await asyncio.wait_for(self._arrived.wait(), pause_s)

    @property
    def _polled(self) -> list[BatchRecord]:
        return [batch for batch in self._submitter.pending.values() if batch.name not in self._lost]

    def _reserve(self, submitting: Sequence[PendingRequest] = ()) -> None:
        """Reserves the worst case of the batches that are being polled, and of the requests being submitted."""
        reserved = pending_cost(self._polled).plus(total_cost(item.worst_case for item in submitting))
        self._update_budgets(reserved, spent=pending_cost(self._submitter.pending[name] for name in self._lost))

    def _update_budgets(self, reserved: Cost, spent: Cost) -> None:
        """Sets what the pending batches hold of the budgets.

        Other requests wait for a reservation to be released. So a batch that nobody is polling counts as spent instead.
        """
        self._admission.pay(spent.minus(self._counted_as_spent), self._reservation_id)
        self._counted_as_spent = spent
        self._admission.reserve(reserved, self._reservation_id)

    def _next_requests(self) -> list[PendingRequest]:
        """As many of the unsubmitted calls as the budgets cover and the provider's queue may accept."""
        assert self._admission.costs
        waiting, total = [key for key in self._calls if key not in self._sent], Cost()
        requests: list[PendingRequest] = []
        for key in waiting[: self._queue_limit.room(len(waiting), len(self._polled))]:
            worst_case = self._admission.costs.worst_case(self._calls[key].info)
            if not requests:
                self._admission.stop_if_exhausted(worst_case)
            if not self._admission.can_pay_now(total := total.plus(worst_case)):
                break
            requests.append(PendingRequest(key, self._calls[key].request, worst_case))
        if cause := self._admission.stopped:
            for key in waiting:
                self._end(key, Fault("stopped", cause))
            return []
        return requests

    async def _submit(self, requests: Sequence[PendingRequest]) -> bool:
        """Submits one batch, and returns whether another may follow at once."""
        self._reserve(requests)
        try:
            batch = await self._submitter.submit(requests)
        except (Fault, OSError) as error:
            fault = self._as_fault(error)
            if fault.kind == "request" and (isinstance(fault, BatchTooLarge) or len(requests) == 1):
                self._end(requests[0].key, fault)
                return True
            if fault.kind == "request" or (fault.kind == "throttled" and not fault.wait_s):
                self._rejected(len(requests), fault)
            elif cause := self._retries.gives_up("submit", fault):
                self._admission.limiter.stop(cause)
            return False
        finally:
            self._sent = _batch_names(self._submitter.pending.values())
            self._reserve()
        self._retries.succeeded("submit")
        _log.info("%s: batch %s is submitted, with %d requests", self._name, batch.id, len(batch.requests))
        return True

    def _rejected(self, size: int, fault: Fault) -> None:
        self._queue_limit.rejected(size, len(self._polled))
        if not self._polled and (cause := self._retries.gives_up("queue", Fault("throttled", fault.message))):
            self._admission.limiter.stop(cause)

    async def _poll(self, batch: BatchRecord) -> None:
        try:
            outcomes = await self._submitter.poll(batch)
        except (Fault, OSError) as error:
            if cause := self._retries.gives_up(batch.name, self._as_fault(error)):
                self._give_up(batch, cause)
            return
        self._retries.succeeded(batch.name)
        if outcomes is None:
            return
        faults = [outcome for outcome in outcomes.values() if isinstance(outcome, Fault)]
        rejected = len(faults) == len(outcomes) and all(f.kind == "throttled" and not f.unanswered for f in faults)
        # If a whole batch fails this way, no further check is needed.
        if len(faults) == len(outcomes) > 1 and all(fault.kind in FATAL_KINDS for fault in faults):
            self._admission.limiter.stop(faults[0].message)
        for key, outcome in outcomes.items():
            del self._sent[key]
            if not rejected:
                self._receive(key, outcome, Cost(*batch.most).times(1 / len(outcomes)))
        self._reserve()
        if rejected:
            return self._rejected(len(outcomes), faults[0])
        self._queue_limit.succeeded()
        self._retries.succeeded("queue")
        self._changed_at = time.monotonic()
        if faults:
            _log.warning("%s: no answer to %d of %d requests; %s", self._name, len(faults), len(outcomes), faults[0])

    def _receive(self, key: str, outcome: Reply | Fault, worst_case: Cost) -> None:
        call = self._calls.get(key)
        if isinstance(outcome, Reply):
            if not call:
                self._admission.batch_replies[key] = outcome
                return
            outcome = replace(outcome, latency_s=time.monotonic() - call.began, faults=call.faults)
        if call:
            self._admission.account(call.info, outcome, worst_case)
        if isinstance(outcome, Fault) and call:
            call.faults.append(outcome.kind)
            if outcome.kind in FATAL_KINDS and not awaits_check(call.info, outcome):
                self._admission.limiter.stop(outcome.message)
            elif outcome.kind in RETRIED_KINDS and not outcome.unanswered and len(call.faults) < _MAX_TRIES:
                return  # it was not billed, and goes into the next batch
        self._end(key, outcome)

    def _give_up(self, batch: BatchRecord, cause: str) -> None:
        path = batch.path(self._output.resolve())
        advice = f"a resumed run looks for the batch again; to pay for another, delete {path}"
        lost = self._lost[batch.name] = Fault("stopped", f"{cause}; {advice}")
        self._admission.limiter.stop(lost.message)
        self._reserve()
        for key in batch.requests:
            self._end(key, lost)

    def _end(self, key: str, outcome: Reply | Fault) -> None:
        if call := self._calls.pop(key, None):
            call.outcome.set_result(outcome)

    def _as_fault(self, error: Fault | OSError) -> Fault:
        if isinstance(error, Fault):
            return error
        return Fault("config", f"cannot write to {self._output.resolve()}: {error.strerror or error}")


def _batch_names(batches: Iterable[BatchRecord]) -> dict[str, str]:
    """The name of the batch that holds each request, by the request's key."""
    return {key: batch.name for batch in batches for key in batch.requests}


def open_batches(
    admission: AdmissionController, model: ModelConfig | None, output: Path, folder: Path
) -> BatchQueue | None:
    """Loads the batches of earlier launches, and gives `admission` the replies in those that have ended.

    Returns the run's queue, or None if its model does not use batches. `folder` is the path through which `output` is
    written.
    """
    if not model:
        return None
    pending = []
    for batch in read_batches(output):
        where = f"batch {batch.path(output)}"
        batch.model = public_identity(batch.model, model.secrets)
        if batch.model != model.identity():
            if batch.replies is not None:  # none of them was scored, or the config could not have been changed
                continue
            raise InputError(f"{where}: model: it was submitted with other settings; give another output folder")
        if batch.replies is not None:
            # A flawed reply that is in no journal has not passed its check, and may come from a broken set-up.
            admission.batch_replies |= {key: reply for key, reply in batch.replies.items() if not flaw_of(model, reply)}
            continue
        if not model.batch:
            raise InputError(f"{where}: it is pending; resume with --batch, or its requests would be paid for twice")
        api = batch_api(model.backend)(model)
        batch.address = api.transport.endpoints[0].public(batch.address)
        if batch.address != api.address:
            raise InputError(f"{where}: address: it is pending at {batch.address}; resume with that base URL")
        pending.append(batch)
    return BatchQueue(admission, model, folder, pending) if model.batch else None
