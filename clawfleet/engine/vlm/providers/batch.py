"""What the providers' batch APIs have in common."""

import json
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from pkgutil import resolve_name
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

_MOST_RESPONSE_BYTES = 1 << 30
_SLOW_BYTES_PER_S = 100_000  # an upload is given time for this rate


@dataclass(frozen=True, kw_only=True)
class BatchStatus:
    """How far a batch has come."""

    done: int = 0  # requests
    results: tuple[URL, ...] = ()
    rest: Fault | None = None  # set once it has ended: the outcome of a request that the results leave out


class BatchSearchPending(Exception):
    """The provider has a batch that may be the one sought, and will tell when that has ended."""


class BatchApi(ABC):
    """Every method that asks the provider raises a `Fault` if that fails."""

    max_requests: ClassVar[int]
    max_bytes: ClassVar[int]
    frame: ClassVar = (b"", b"\n", b"\n")  # before, between and after the entries

    def __init__(self, config: ModelConfig) -> None:
        self.transport = Transport(config)
        self._config, self._endpoint = config, self.transport.endpoints[0]

    @property
    def address(self) -> str:
        return self._endpoint.public(self._url("")).rstrip("/")

    @abstractmethod
    def entry(self, label: str, body: bytes) -> bytes:
        """One request. Its label begins with the name of its batch."""

    @abstractmethod
    async def prepare(self, name: str, content: IO[bytes], size: int) -> str:
        """All that comes before a batch is created, none of it billed. Gives the token that the others take."""

    @abstractmethod
    async def create(self, name: str, token: str, content: IO[bytes], size: int) -> str:
        """Gives the batch's id. After a fault that is `unanswered`, the batch may exist."""

    @abstractmethod
    async def find(self, name: str, token: str, requests: int) -> str | None:
        """The id that `create` gave, if it created anything. May raise `Undecided`."""

    @abstractmethod
    async def look(self, batch: str) -> BatchStatus: ...

    @abstractmethod
    async def discard(self, token: str) -> None:
        """Deletes what `prepare` left with the provider."""

    @abstractmethod
    def outcome(self, row: Json) -> tuple[Any, Reply | Fault]:
        """The label and outcome in one line of the results."""

    async def rows(self, url: URL) -> list[Json]:
        return [parse_body(line) for line in (await self._send("GET", url)).body.splitlines()]

    def _url(self, path: str, **query: str) -> URL:
        return self._endpoint.at(f"{self._endpoint.root}/{path}").update_query(query)

    async def _send(
        self, method: str, url: URL, data: Any = None, size: int = 0, headers: dict[str, str] | None = None
    ) -> HttpResponse:
        given = self._endpoint.headers | (headers or {})
        response = await self.transport.exchange(
            method, url, size / _SLOW_BYTES_PER_S, data=data, headers=given, max_bytes=_MOST_RESPONSE_BYTES
        )
        if 200 <= response.status < 300:
            return response
        fault = decode(lambda document: None, *response, time.time())
        if isinstance(fault, Reply):  # no model has seen the batch, so this is no model's refusal
            fault = Fault("config", f"HTTP {response.status}: the provider's content filter refused it")
        kind = "throttled" if queue_is_full(response.body.decode(errors="replace")) else fault.kind
        raise self._fault(url, Fault(kind, fault.message, fault.wait_s, unanswered=kind == "transient"))

    async def _json(self, method: str, url: URL, body: Json | None = None) -> Json:
        return parse_body((await self._send(method, url, body and orjson.dumps(body))).body)

    async def _listed(self, path: str, cursor: str) -> AsyncIterator[Json]:
        """Every batch of a list in OpenAI's and Anthropic's form."""
        query = {"limit": "100"}
        while True:
            page = await self._json("GET", url := self._url(path, **query))
            if not isinstance(batches := page.get("data"), list):
                raise self._foreign(url)
            for batch in batches:
                yield as_object(batch)
            if not (batches and page.get("has_more")):
                return
            if query.get(cursor) == (last := self._name(as_object(batches[-1]).get("id"), url)):
                raise self._foreign(url)
            query[cursor] = last

    def _name(self, value: Any, url: URL) -> str:
        if isinstance(value, str) and re.fullmatch(BATCH_ID_PATTERN, value):
            return value
        raise self._foreign(url)

    def _foreign(self, url: URL) -> Fault:
        return self._fault(url, Fault("transient", "the response is not that of a batch API", unanswered=True))

    def _fault(self, url: URL, fault: Fault) -> Fault:
        return self._endpoint.public_fault(fault, url)

    def _read(self, status: int, body: Any) -> Reply | Fault:
        """As if the request had been sent alone."""
        text = json.dumps(body).encode()  # orjson refuses half a surrogate pair
        outcome: Reply | Fault = self.transport.wire.decode_response(status, {}, text, time.time())
        if isinstance(outcome, Fault):
            return outcome
        return replace(self._endpoint.public_reply(outcome), tier="batch", revision=self._config.revision)


def batch_api(backend: str) -> type[BatchApi]:
    return resolve_name(f"clawfleet.engine.vlm.providers.{BACKENDS[backend].batches}")
