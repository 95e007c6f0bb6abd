"""How long a batch API's faults are put up with.

Takes batches to the provider and brings their results back, so that a crash at any point repeats nothing.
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
from clawfleet.schedulers.budget import Cost

_log = logging.getLogger(__name__)
_DEADLINES = 30  # a run that may wait a day should outlast more than a short outage


class BatchRetryPolicy:
    def __init__(self, model: ModelConfig) -> None:
        self._name, self._most_s = model.model, _DEADLINES * model.retry_deadline_s
        self._failing_since: dict[str, float] = {}
        self._hint_s = 0.0

    def gives_up(self, errand: str, fault: Fault) -> str | None:
        """The cause, if there is no use in trying again."""
        if fault.kind not in RETRIED_KINDS:
            return fault.message
        if errand not in self._failing_since:
            _log.warning("%s: %s; retrying for up to %g s", self._name, fault.message, self._most_s)
        if time.monotonic() - self._failing_since.setdefault(errand, time.monotonic()) >= self._most_s:
            return f"{fault.message}; still failing after {self._most_s:g} s ({_DEADLINES} times retry_deadline_s)"
        self._hint_s = min(max(self._hint_s, fault.wait_s or 0), self._most_s)
        return None

    def mended(self, errand: str) -> None:
        self._failing_since.pop(errand, None)

    async def heed_hints(self) -> None:
        wait_s, self._hint_s = self._hint_s, 0.0
        await asyncio.sleep(wait_s)


_READINGS = 3  # of results that leave a request out, before they are believed
_NEVER_CREATED = Fault("transient", "the provider never created it")


class PendingRequest(NamedTuple):
    key: str
    request: Request
    most: Cost


class BatchTooLarge(Fault):
    """The first of the parcels fits in no batch."""


def total_of(parcels: Sequence[PendingRequest]) -> Cost:
    return Cost(*map(sum, zip(*(parcel.most for parcel in parcels), strict=True)))


class BatchSubmitter:
    """Its methods raise a `Fault` for the provider, and an `OSError` for the disk."""

    def __init__(self, model: ModelConfig, output: Path, pending: Sequence[BatchRecord]) -> None:
        self.api = batch_api(model.backend)(model)
        self.pending = {batch.name: batch for batch in pending}
        self.done: dict[str, int] = {}  # requests of each, as the provider last said
        self._model, self._output = model, output
        self._files = ThreadPoolExecutor(1, "batches")  # one thread, so a write that outlives its task keeps its turn
        self._sought_since: dict[str, float] = {}
        self._readings: Counter[str] = Counter()

    async def submit(self, parcels: Sequence[PendingRequest]) -> BatchRecord:
        """Makes one batch of as many as fit. It is in `pending` from the moment that it may exist."""
        name, folder = secrets.token_hex(BATCH_NAME_DIGITS // 2), self._output / BATCH_FOLDER
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as content:
            taken, size = await asyncio.to_thread(self._pack, name, parcels, content)
            batch = BatchRecord(
                name=name,
                token=await self.api.prepare(name, content, size),
                submitted=datetime.now(timezone.utc).isoformat(timespec="seconds"),
                address=self.api.address,
                model=self._model.identity(),
                most=total_of(taken),
                requests=[parcel.key for parcel in taken],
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

    async def follow(self, batch: BatchRecord) -> Mapping[str, Reply | Fault] | None:
        """Once it has ended, the outcome of each of its requests. The replies are on disk by then."""
        if not batch.id and not await self._identify(batch):
            return None if batch.name in self.pending else dict.fromkeys(batch.requests, _NEVER_CREATED)
        assert batch.id
        standing = await self.api.look(batch.id)
        self.done[batch.name] = standing.done
        if not standing.rest:
            return None
        found, rest = await self._download(batch, standing), standing.rest
        # Any request that is missing from short results may have been answered, and billed.
        if len(found) < (len(batch.requests) if rest is MISSING_RESULT else standing.done if standing.results else 0):
            if not found:
                raise Fault("transient", f"batch {batch.id} has ended, but its results hold none of its requests")
            self._readings[batch.name] += 1
            if self._readings[batch.name] < _READINGS:
                return None
            rest = MISSING_RESULT
        outcomes = {key: found.get(key, rest) for key in batch.requests}
        replies = {key: outcome for key, outcome in outcomes.items() if isinstance(outcome, Reply)}
        await self._write(batch.model_copy(update={"replies": replies}))
        await self._forget(batch)
        hidden = self.api.transport.endpoints[0].secrets
        return {
            key: outcome if isinstance(outcome, Reply) else outcome.at(f"batch {batch.id}", hidden)
            for key, outcome in outcomes.items()
        }

    async def _download(self, batch: BatchRecord, standing: BatchStatus) -> dict[str, Reply | Fault]:
        keys = {f"{batch.name}-{key}": key for key in batch.requests}
        found: dict[str, Reply | Fault] = {}
        for url in standing.results:
            for label, outcome in map(self.api.outcome, await self.api.rows(url)):
                if (key := keys.get(str(label))) and not isinstance(found.get(key), Reply):
                    found[key] = outcome
        return found

    async def _identify(self, batch: BatchRecord) -> bool:
        """A provider may be slow to list what it has just been sent, so one search is no proof that it has not."""
        since = self._sought_since.setdefault(batch.name, time.monotonic())
        is_last = time.monotonic() - since >= self._model.retry_deadline_s
        with suppress(BatchSearchPending):
            batch.id = await self.api.find(batch.name, batch.token, len(batch.requests))
            if batch.id:
                await self._write(batch)
            elif is_last:
                await self._withdraw(batch)
        return bool(batch.id)

    def _pack(
        self, name: str, parcels: Sequence[PendingRequest], content: IO[bytes]
    ) -> tuple[list[PendingRequest], int]:
        api, taken = self.api, []
        joint, between, after = api.frame
        for parcel in parcels[: api.max_requests]:
            entry = joint + api.entry(f"{name}-{parcel.key}", api.transport.encode(parcel.request))
            if content.tell() + len(entry) + len(after) > api.max_bytes:
                break
            content.write(entry)
            taken.append(parcel)
            joint = between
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
