"""`BatchApi`, the base class for a provider's batch API. The driver decides when to submit and poll batches."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import IO, Any, ClassVar

import orjson
from yarl import URL

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault, queue_is_full
from clawfleet.engine.vlm.messages import BATCH_ID_PATTERN, Reply
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.providers.wire import Json, as_object, decode, parse_body
from clawfleet.engine.vlm.transport import HttpResponse, Transport

EXPIRED = Fault("transient", "it expired before this request was served")
CANCELLED = Fault("request", "it was cancelled before this request was served")
MISSING_RESULT = Fault("request", "its results leave this request out", unanswered=True)

_MAX_RESULT_BYTES = 1 << 30
_SLOW_BYTES_PER_S = 100_000  # the upload speed that the timeout allows for


@dataclass(frozen=True, kw_only=True)
class BatchStatus:
    """The progress of a batch."""

    done: int = 0  # requests
    results: tuple[URL, ...] = ()
    missing_outcome: Fault | None = None  # set once the batch has ended: the outcome of requests with no result


class BatchSearchPending(Exception):
    """The provider has a batch that may be the one sought, but that cannot be told until the batch has ended."""


class BatchApi(ABC):
    """One provider's batch API. Every method that calls the provider raises a `Fault` on failure."""

    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]
    frame: ClassVar = (b"", b"\n", b"\n")  # the bytes before, between and after the entries

    def __init__(self, config: ModelConfig) -> None:
        self.transport = Transport(config)
        self._config, self._endpoint = config, self.transport.endpoints[0]

    @property
    def address(self) -> str:
        return self._endpoint.public(self._url("")).rstrip("/")

    @abstractmethod
    def entry(self, label: str, body: bytes) -> bytes:
        """Encodes one request of a batch. Its label starts with the batch's name."""

    @abstractmethod
    async def prepare(self, name: str, content: IO[bytes], size: int) -> str:
        """Does the unbilled work before a batch is created, such as an upload. Returns the other methods' `token`."""

    @abstractmethod
    async def create(self, name: str, token: str, content: IO[bytes], size: int) -> str:
        """Creates the batch and returns its id. After a fault that is `unanswered`, the batch may exist anyway."""

    @abstractmethod
    async def find(self, name: str, token: str, requests: int) -> str | None:
        """The id of the batch that an interrupted `create` made, if any. May raise `BatchSearchPending`."""

    @abstractmethod
    async def status(self, batch: str) -> BatchStatus: ...

    @abstractmethod
    async def discard(self, token: str) -> None:
        """Deletes whatever `prepare` uploaded."""

    @abstractmethod
    def outcome(self, row: Json) -> tuple[Any, Reply | Fault]:
        """The label and the outcome in one row of the results."""

    async def rows(self, url: URL) -> list[Json]:
        return [parse_body(line) for line in (await self._send("GET", url)).body.splitlines()]

    def _url(self, path: str, **query: str) -> URL:
        return self._endpoint.at(f"{self._endpoint.root}/{path}").update_query(query)

    async def _send(
        self, method: str, url: URL, data: Any = None, size: int = 0, headers: dict[str, str] | None = None
    ) -> HttpResponse:
        response = await self.transport.exchange(
            method, url, size / _SLOW_BYTES_PER_S, data=data, headers=headers, max_bytes=_MAX_RESULT_BYTES
        )
        if 200 <= response.status < 300:
            return response
        fault = decode(lambda document: None, *response, time.time())
        if isinstance(fault, Reply):  # no model has seen the batch yet, so this is not a model's refusal
            fault = Fault("config", f"HTTP {response.status}: the provider's content filter refused it")
        kind = "throttled" if queue_is_full(response.body.decode(errors="replace")) else fault.kind
        raise self._fault(url, Fault(kind, fault.message, fault.wait_s, unanswered=kind == "transient"))

    async def _json(self, method: str, url: URL, body: Json | None = None) -> Json:
        return parse_body((await self._send(method, url, body and orjson.dumps(body))).body)

    async def _listed(self, path: str, cursor: str) -> AsyncIterator[Json]:
        """Yields every batch of a paginated list, in the format that OpenAI and Anthropic share."""
        query = {"limit": "100"}
        while True:
            page = await self._json("GET", url := self._url(path, **query))
            if not isinstance(batches := page.get("data"), list):
                raise self._unrecognised(url)
            for batch in batches:
                yield as_object(batch)
            if not (batches and page.get("has_more")):
                return
            if query.get(cursor) == (last := self._valid_id(as_object(batches[-1]).get("id"), url)):
                raise self._unrecognised(url)
            query[cursor] = last

    def _valid_id(self, value: Any, url: URL) -> str:
        if isinstance(value, str) and re.fullmatch(BATCH_ID_PATTERN, value):
            return value
        raise self._unrecognised(url)

    def _unrecognised(self, url: URL) -> Fault:
        return self._fault(url, Fault("transient", "the response is not that of a batch API", unanswered=True))

    def _fault(self, url: URL, fault: Fault) -> Fault:
        return self._endpoint.public_fault(fault, url)

    def _decode_row(self, status: int, body: Any) -> Reply | Fault:
        """Decodes a row's response as if the request had been sent on its own."""
        text = json.dumps(body).encode()  # not orjson, which rejects a lone surrogate
        outcome: Reply | Fault = self.transport.provider.decode_response(status, {}, text, time.time())
        if isinstance(outcome, Fault):
            return outcome
        return replace(self._endpoint.public_reply(outcome), tier="batch", revision=self._config.revision)


def batch_api(backend: str) -> type[BatchApi]:
    return getattr(BACKENDS[backend].load_module(), BACKENDS[backend].batch_class)
