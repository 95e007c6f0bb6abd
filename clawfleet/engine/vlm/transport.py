"""One HTTP exchange with one of a model's endpoints."""

import asyncio
import io
import math
import time
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple

import aiohttp
from yarl import URL

from clawfleet.engine.vlm.backends import BACKENDS
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.endpoints import Endpoint
from clawfleet.engine.vlm.faults import Fault, Kind
from clawfleet.engine.vlm.messages import Reply, Request
from clawfleet.engine.vlm.network import KeepAliveConnector, tls_context
from clawfleet.engine.vlm.wire import MAX_RESPONSE_BYTES, Json, as_object, document_in

_CONNECT_S = 30.0
_KEEPALIVE_S = 4.0  # vLLM closes an idle connection at 5 s, and aiohttp does not repeat a POST on a stale one
_STARTING = (502, 503, 504)  # a server that is loading its model, or the gateway in front of one
_MOST_REDIRECTS = 100
_LIST_TRIES, _LIST_S = 3, 10.0
_FAILURES = (Fault, aiohttp.ClientError, OSError, asyncio.TimeoutError)


class Response(NamedTuple):
    status: int
    headers: dict[str, str]  # with names in lower case
    body: bytes


class Transport:
    def __init__(self, config: ModelConfig) -> None:
        self.endpoints = [Endpoint(config, base) for base in config.base_urls]
        self._config = config
        self.wire = import_module(f"clawfleet.engine.vlm.{BACKENDS[config.backend].wire}")
        self._session: aiohttp.ClientSession | None = None
        self._opening = asyncio.Lock()

    def encode(self, request: Request) -> bytes:
        return self.wire.encode_request(self._config, request)

    async def send(self, body: bytes, index: int = 0) -> Reply | Fault:
        endpoint, started = self.endpoints[index], time.monotonic()
        try:
            reply = await asyncio.wait_for(self._post(endpoint, body), self._config.timeout_s)
            return replace(reply, latency_s=time.monotonic() - started)
        except _FAILURES as error:
            return self._fault(endpoint, error)

    async def exchange(self, method: str, url: URL, spare_s: float, **options: Any) -> Response:
        """Any other request to the first endpoint, with `spare_s` beyond `timeout_s`. Raises if no response comes."""
        endpoint = self.endpoints[0]
        timeout = aiohttp.ClientTimeout(total=self._config.timeout_s + spare_s, sock_connect=_CONNECT_S)
        try:
            return await self._request(endpoint, method, url, timeout=timeout, **options)
        except _FAILURES as error:
            raise self._fault(endpoint, error, url) from None

    async def probe(self, index: int, timeout_s: float) -> Fault | None:
        """None if the server is up, whatever it thinks of the key. Nothing is billed."""
        endpoint = self.endpoints[index]
        try:
            await asyncio.wait_for(self._look(endpoint), timeout_s)
        except asyncio.TimeoutError:
            return self._fault(endpoint, Fault("transient", "it does not answer"))
        except _FAILURES as error:
            return self._fault(endpoint, error)
        return None

    async def listed_models(self, index: int) -> list[Json] | None:
        """The entries of the server's list of models, if it has one. None if it did not answer. Nothing is billed."""
        endpoint, timeout = self.endpoints[index], aiohttp.ClientTimeout(total=_LIST_S)
        for tries in range(_LIST_TRIES):
            await asyncio.sleep(0.2 * tries)
            with suppress(*_FAILURES):
                found = await self._request(
                    endpoint, "GET", endpoint.free_urls[0], headers=endpoint.headers, timeout=timeout
                )
                if found.status not in (429, *_STARTING):
                    document = document_in(found.body)
                    entries = document.get("data") or document.get("models")
                    return [*map(as_object, entries)] if isinstance(entries, list) else []
        return None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _post(self, endpoint: Endpoint, body: bytes) -> Reply:
        # A stream may pass 1 MiB unwarned.
        response = await self._request(endpoint, "POST", endpoint.url, data=io.BytesIO(body), headers=endpoint.headers)
        for _ in range(_MOST_REDIRECTS):
            if not (url := _result_url(endpoint, response)):
                break
            response = await self._request(endpoint, "GET", url, headers=endpoint.headers)
        if isinstance(outcome := self.wire.decode_response(*response, time.time()), Fault):
            raise outcome
        return endpoint.public_reply(outcome)

    async def _request(
        self, endpoint: Endpoint, method: str, url: URL, most_bytes: int = MAX_RESPONSE_BYTES, **options: Any
    ) -> Response:
        session = await self._open(endpoint)
        # A redirect would take the request to a host that the user did not name.
        async with session.request(method, url, proxy=endpoint.proxy, allow_redirects=False, **options) as response:
            received = bytearray()
            async for piece in response.content.iter_any():
                received += piece
                if len(received) > most_bytes:
                    words = f"the response is larger than the limit of {most_bytes >> 20} MiB"
                    raise Fault("request", words, unanswered=True)
            headers = {name.lower(): value for name, value in response.headers.items()}
        return Response(response.status, headers, bytes(received))

    async def _look(self, endpoint: Endpoint) -> None:
        session = await self._open(endpoint)
        for url in endpoint.free_urls:
            async with session.get(url, headers=endpoint.headers, proxy=endpoint.proxy, allow_redirects=False) as seen:
                if seen.status in _STARTING:
                    raise Fault("transient", f"HTTP {seen.status} {seen.reason}")

    async def _open(self, endpoint: Endpoint) -> aiohttp.ClientSession:
        """Not in the constructor, since a session belongs to the loop that is running."""
        if endpoint.proxy and not endpoint.proxy.lower().startswith(("http://", "https://")):
            raise Fault("config", "the proxy variable for this URL must name an http or https proxy")
        async with self._opening:
            if not self._session:
                hops = [hop for each in self.endpoints for hop in (str(each.url), each.proxy or "")]
                secure = any(hop.lower().startswith("https:") for hop in hops)
                tls = await asyncio.to_thread(tls_context) if secure else True
                self._session = aiohttp.ClientSession(
                    # The gate is the only limit.
                    connector=KeepAliveConnector(limit=0, keepalive_timeout=_KEEPALIVE_S, ssl=tls),
                    timeout=aiohttp.ClientTimeout(
                        total=self._config.timeout_s, sock_connect=_CONNECT_S, ceil_threshold=math.inf
                    ),
                    cookie_jar=aiohttp.DummyCookieJar(),
                )
            return self._session

    def _fault(self, endpoint: Endpoint, error: Exception, url: URL | None = None) -> Fault:
        fault = error if isinstance(error, Fault) else self._network_fault(error, bool(endpoint.proxy))
        return endpoint.public_fault(fault, url)

    def _network_fault(self, error: Exception, proxied: bool) -> Fault:
        if isinstance(error, aiohttp.InvalidURL):
            return Fault("config", f"{'the proxy variable' if proxied else 'base_url'} does not hold a valid URL")
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            return Fault("config", f"TLS failed: {error.certificate_error}; a private authority goes in $SSL_CERT_FILE")
        if isinstance(error, aiohttp.ClientSSLError):
            return Fault("config", f"TLS failed: {error}")
        if isinstance(error, aiohttp.ClientHttpProxyError):
            kind: Kind = "config" if error.status in (401, 403, 407) else "transient"
            return Fault(kind, f"the proxy answered HTTP {error.status} {error.message}")
        if isinstance(error, aiohttp.ClientConnectorError):
            proxy = "the proxy at " if proxied else ""
            return Fault("transient", f"cannot connect to {proxy}{error.host}:{error.port}: {error.os_error}")
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return Fault("transient", f"cannot connect within {_CONNECT_S:g} s")
        if isinstance(error, asyncio.TimeoutError):
            return Fault("timeout", f"no answer within {self._config.timeout_s:g} s (timeout_s)")
        return Fault("transient", f"the connection failed: {type(error).__name__}: {error}", unanswered=True)


def _result_url(endpoint: Endpoint, response: Response) -> URL | None:
    """Modal answers a long request with 303, and an address on the same server at which to wait for the result."""
    with suppress(ValueError):
        if response.status == 303 and (location := response.headers.get("location")):
            url = endpoint.url.join(URL(location, encoded=True))
            if (url.scheme, url.host, url.port, url.user) == (*_origin(endpoint.url), None):
                return url
    return None


def _origin(url: URL) -> tuple[str, str | None, int | None]:
    return url.scheme, url.host, url.port
