"""Submits batches to a provider and downloads their results.

Each step is written to the batch's file first, so that after a crash at any point no request is paid for twice.
"""

import asyncio
import logging
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, NamedTuple

from clawfleet.engine.store.cache import BATCH_FOLDER, BATCH_NAME_DIGITS, BatchRecord
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import RETRIED_KINDS, Fault
from clawfleet.engine.vlm.messages import Reply, Request
from clawfleet.engine.vlm.providers.batch import MISSING_RESULT, BatchSearchPending, BatchStatus, batch_api
from clawfleet.schedulers.budget import Cost, total_cost

_log = logging.getLogger(__name__)
_DEADLINES = 30  # times retry_deadline_s: a run that may wait a day should outlast a longer outage
_MAX_DOWNLOADS = 3  # how often results that omit a request are downloaded before they are accepted
_NEVER_CREATED = Fault("transient", "the provider never created it")


class PendingRequest(NamedTuple):
    key: str
    request: Request
    worst_case: Cost


class BatchTooLarge(Fault):
    """The first request is too large for any batch."""


class BatchSubmitter:
    """Its methods raise `Fault` if the provider fails, and `OSError` if the disk does."""

    def __init__(self, model: ModelConfig, output: Path, pending: Sequence[BatchRecord]) -> None:
        self.api = batch_api(model.backend)(model)
        self.pending = {batch.name: batch for batch in pending}
        self.done: dict[str, int] = {}  # finished requests in each batch, as the provider last reported
        self._model, self._output = model, output
        self._files = ThreadPoolExecutor(1, "batches")  # one thread keeps writes in order, even if cancelled
        self._searching_since: dict[str, float] = {}
        self._downloads: Counter[str] = Counter()

    async def submit(self, requests: Sequence[PendingRequest]) -> BatchRecord:
        """Creates one batch from as many requests as fit. It is in `pending` from the moment that it may exist."""
        name, folder = secrets.token_hex(BATCH_NAME_DIGITS // 2), self._output / BATCH_FOLDER
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as content:
            taken, size = await asyncio.to_thread(self._pack, name, requests, content)
            batch = BatchRecord(
                name=name,
                token=await self.api.prepare(name, content, size),
                submitted=datetime.now(timezone.utc).isoformat(timespec="seconds"),
                address=self.api.address,
                model=self._model.identity(),
                most=total_cost(item.worst_case for item in taken),
                requests=[item.key for item in taken],
            )
            await self._write(batch)
            self.pending[name] = batch
            try:
                batch.id = await self.api.create(name, batch.token, content, size)
            except Fault as fault:
                if not fault.unanswered:
                    await self._withdraw(batch)
                raise
        await self._write(batch)
        return batch

    async def poll(self, batch: BatchRecord) -> Mapping[str, Reply | Fault] | None:
        """Each request's outcome if the batch has ended, or else None. The replies are on disk by then."""
        if not batch.id and not await self._find_id(batch):
            return None if batch.name in self.pending else dict.fromkeys(batch.requests, _NEVER_CREATED)
        assert batch.id
        status = await self.api.status(batch.id)
        self.done[batch.name] = status.done
        if not status.missing_outcome:
            return None
        found, missing_outcome = await self._download(batch, status), status.missing_outcome
        # If the results are incomplete, a request that they omit may have been answered and billed.
        reported = status.done if status.results else 0
        if len(found) < (len(batch.requests) if missing_outcome is MISSING_RESULT else reported):
            if not found:
                raise Fault("transient", f"batch {batch.id} has ended, but its results hold none of its requests")
            self._downloads[batch.name] += 1
            if self._downloads[batch.name] < _MAX_DOWNLOADS:
                return None
            missing_outcome = MISSING_RESULT
        outcomes = {key: found.get(key, missing_outcome) for key in batch.requests}
        replies = {key: outcome for key, outcome in outcomes.items() if isinstance(outcome, Reply)}
        await self._write(batch.model_copy(update={"replies": replies}))
        await self._forget(batch)
        known_secrets = self.api.transport.endpoints[0].secrets
        return {
            key: outcome if isinstance(outcome, Reply) else outcome.at(f"batch {batch.id}", known_secrets)
            for key, outcome in outcomes.items()
        }

    async def _download(self, batch: BatchRecord, status: BatchStatus) -> dict[str, Reply | Fault]:
        keys = {f"{batch.name}-{key}": key for key in batch.requests}
        found: dict[str, Reply | Fault] = {}
        for url in status.results:
            for label, outcome in map(self.api.outcome, await self.api.rows(url)):
                if (key := keys.get(str(label))) and not isinstance(found.get(key), Reply):
                    found[key] = outcome
        return found

    async def _find_id(self, batch: BatchRecord) -> bool:
        """Looks for a batch whose id was never recorded. Listings may lag, so it tries for `retry_deadline_s`."""
        since = self._searching_since.setdefault(batch.name, time.monotonic())
        is_last = time.monotonic() - since >= self._model.retry_deadline_s
        with suppress(BatchSearchPending):
            batch.id = await self.api.find(batch.name, batch.token, len(batch.requests))
            if batch.id:
                await self._write(batch)
            elif is_last:
                await self._withdraw(batch)
        return bool(batch.id)

    def _pack(
        self, name: str, requests: Sequence[PendingRequest], content: IO[bytes]
    ) -> tuple[list[PendingRequest], int]:
        api, taken = self.api, []
        separator, between, after = api.frame
        for item in requests[: api.max_requests]:
            entry = separator + api.entry(f"{name}-{item.key}", api.transport.encode(item.request))
            if content.tell() + len(entry) + len(after) > api.max_bytes:
                break
            content.write(entry)
            taken.append(item)
            separator = between
        if not taken:
            raise BatchTooLarge(
                "request", f"the request is larger than the {api.max_bytes:,} bytes that a batch may hold"
            )
        size = content.tell() + content.write(after)
        content.seek(0)
        return taken, size

    async def _write(self, batch: BatchRecord) -> None:
        await asyncio.wrap_future(self._files.submit(batch.write, self._output))

    async def _withdraw(self, batch: BatchRecord) -> None:
        await asyncio.wrap_future(self._files.submit(batch.path(self._output).unlink, missing_ok=True))
        await self._forget(batch)

    async def _forget(self, batch: BatchRecord) -> None:
        with suppress(Fault):  # a file left behind costs nothing
            await self.api.discard(batch.token)
        del self.pending[batch.name]


class BatchRetryPolicy:
    """How long the faults of each operation on a batch API are retried."""

    def __init__(self, model: ModelConfig) -> None:
        self._name, self._max_s = model.model, _DEADLINES * model.retry_deadline_s
        self._failing_since: dict[str, float] = {}
        self._hint_s = 0.0

    def gives_up(self, operation: str, fault: Fault) -> str | None:
        """Records a fault, and returns the reason to give up if another try is pointless."""
        if fault.kind not in RETRIED_KINDS:
            return fault.message
        if operation not in self._failing_since:
            _log.warning("%s: %s; retrying for up to %g s", self._name, fault.message, self._max_s)
        if time.monotonic() - self._failing_since.setdefault(operation, time.monotonic()) >= self._max_s:
            return f"{fault.message}; still failing after {self._max_s:g} s ({_DEADLINES} times retry_deadline_s)"
        self._hint_s = min(max(self._hint_s, fault.wait_s or 0), self._max_s)
        return None

    def succeeded(self, operation: str) -> None:
        self._failing_since.pop(operation, None)

    async def wait_as_hinted(self) -> None:
        wait_s, self._hint_s = self._hint_s, 0.0
        await asyncio.sleep(wait_s)
