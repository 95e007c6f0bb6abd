"""Sends one HTTP request to one of a model's endpoints, and turns any failure into a `Fault`.

A request is sent again here only with a renewed token. This module also sets up connections: TLS and TCP keep-alive.
"""

import asyncio
import io
import math
import os
import socket
import ssl
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.credentials import AccessToken, FetchToken, TokenCache, issue_token
from clawfleet.engine.vlm.endpoint import HttpEndpoint
from clawfleet.engine.vlm.environment import Headers
from clawfleet.engine.vlm.faults import Fault, FaultKind
from clawfleet.engine.vlm.messages import Reply, Request
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.providers.streams import is_stream, stream_assembler
from clawfleet.engine.vlm.providers.wire import MAX_RESPONSE_BYTES, Json, as_object, parse_body, too_large

_CONNECT_S = 30.0
_KEEPALIVE_S = 4.0  # vLLM closes idle connections after 5 s, and aiohttp does not repeat a POST on a closed one
_STARTING = (502, 503, 504)  # a server that is loading its model, or the gateway in front of one
_MAX_REDIRECTS = 100
_STREAM_END_S = 0.1
_LIST_TRIES, _LIST_S = 3, 10.0
_FAILURES = (Fault, aiohttp.ClientError, OSError, asyncio.TimeoutError)
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR
# Idle seconds, seconds between probes, and probes. The system default is two idle hours, but Azure's NAT drops a
# connection after four minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}  # the second is macOS's


class HttpResponse(NamedTuple):
    status: int
    headers: dict[str, str]  # with names in lower case
    body: bytes


@dataclass
class _ModelCall:
    """One try of a request to the model."""

    body: bytes
    headers: Headers | None
    stream: bool
    on_first_token: Callable[[float], None] | None = None
    keeps_stream: bool = False  # whether `response` is to hold a stream's bytes too
    started: float = 0.0
    response: HttpResponse | None = None


class Transport:
    """The HTTP session for one model's endpoints, which its methods select by index."""

    def __init__(self, config: ModelConfig, tokens: FetchToken | None = None) -> None:
        """`tokens` gives the tokens of a config that renews them. By default this process gets them itself."""
        self.endpoints = [HttpEndpoint(config, base) for base in config.base_urls]
        self._config = config
        self.provider = BACKENDS[config.backend].load_module()
        self._tokens = TokenCache(tokens or partial(issue_token, config)) if config.renews_tokens else None
        self._session: aiohttp.ClientSession | None = None
        self._opening = asyncio.Lock()

    async def __aenter__(self) -> "Transport":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def encode(self, request: Request) -> bytes:
        return self.provider.encode_request(self._config, request)

    def headers_for(self, request: Request) -> Headers:
        """The headers that this request needs beyond its endpoint's."""
        has_any = hasattr(self.provider, "request_headers")
        return self.provider.request_headers(self._config, request) if has_any else {}

    async def send(
        self,
        body: bytes,
        index: int = 0,
        headers: Headers | None = None,
        on_first_token: Callable[[float], None] | None = None,
    ) -> Reply | Fault:
        """If the reply is streamed, `on_first_token` is given the seconds until its first text, reasoning or call."""
        return await self._ask(index, _ModelCall(body, headers, self._config.streaming, on_first_token))

    async def forward(
        self, body: bytes, index: int, headers: Headers, stream: bool
    ) -> tuple[Reply | Fault, HttpResponse | None]:
        """As `send`, for a body that someone else wrote. It also returns the raw response, with no secret masked.

        `stream` says whether this body asks for a stream, whatever the config says.
        """
        call = _ModelCall(body, headers, stream, keeps_stream=True)
        return await self._ask(index, call), call.response

    async def exchange(self, method: str, url: URL, extra_s: float, **options: Any) -> HttpResponse:
        """Sends any other request to the first endpoint, allowing `timeout_s` plus `extra_s`. May raise a `Fault`."""
        endpoint = self.endpoints[0]
        timeout = aiohttp.ClientTimeout(total=self._config.timeout_s + extra_s, sock_connect=_CONNECT_S)
        try:
            return await self._request(endpoint, method, url, timeout=timeout, **options)
        except _FAILURES as error:
            raise self._fault(endpoint, error, url) from None

    async def probe(self, index: int, timeout_s: float) -> Fault | None:
        """Returns None if the server is up, even if it rejects the key. Nothing is billed."""
        endpoint = self.endpoints[index]
        try:
            await asyncio.wait_for(self._check_health(endpoint), timeout_s)
        except asyncio.TimeoutError:
            return self._fault(endpoint, Fault("transient", "it does not answer"))
        except _FAILURES as error:
            return self._fault(endpoint, error)
        return None

    async def listed_models(self, index: int) -> list[Json] | None:
        """The entries of the server's `/models` list, or None if it did not answer. Nothing is billed."""
        endpoint, timeout = self.endpoints[index], aiohttp.ClientTimeout(total=_LIST_S)
        url, _ = endpoint.health_urls
        for tries in range(_LIST_TRIES):
            await asyncio.sleep(0.2 * tries)
            with suppress(*_FAILURES):
                found = await self._request(endpoint, "GET", url, timeout=timeout)
                if found.status not in (429, *_STARTING):
                    document = parse_body(found.body)
                    entries = document.get("data") or document.get("models")
                    return [*map(as_object, entries)] if isinstance(entries, list) else []
        return None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _ask(self, index: int, call: _ModelCall) -> Reply | Fault:
        endpoint = self.endpoints[index]
        try:
            if self._tokens:  # the wait for a token is not the model's latency
                await self._tokens.get()
            call.started = time.monotonic()
            reply = await asyncio.wait_for(self._post(endpoint, call), self._config.timeout_s)
            return replace(reply, latency_s=time.monotonic() - call.started)
        except _FAILURES as error:
            return self._fault(endpoint, error)

    async def _post(self, endpoint: HttpEndpoint, call: _ModelCall) -> Reply:
        own_url = endpoint.url if call.stream == self._config.streaming else endpoint.model_url(call.stream)
        url = None
        for _ in range(1 + _MAX_REDIRECTS):
            request = ("GET", url, None, None) if url else ("POST", own_url, call.body, call.headers)
            async with self._response(endpoint, *request) as response:
                if is_stream(response.status, response.content_type, call.stream):
                    outcome = await self._read_stream(response, call)
                    break
                call.response = await _read_whole(response, MAX_RESPONSE_BYTES)
            outcome = self.provider.decode_response(*call.response, time.time())
            if not (url := _result_url(endpoint, call.response)):
                break
        if isinstance(outcome, Fault):
            raise outcome
        return endpoint.public_reply(outcome)

    async def _read_stream(self, response: aiohttp.ClientResponse, call: _ModelCall) -> Reply | Fault:
        stream, kept, on_first_token = stream_assembler(self._config.backend), [], call.on_first_token
        # The assembler knows whether the reply was whole, however the connection ended.
        with suppress(aiohttp.ClientPayloadError, aiohttp.ClientOSError, aiohttp.ServerDisconnectedError):
            while piece := await _next_piece(response, stream.ended):
                stream.feed(piece)
                if call.keeps_stream:
                    kept.append(piece)
                if on_first_token and stream.started:
                    on_first_token(time.monotonic() - call.started)
                    on_first_token = None
        call.response = HttpResponse(response.status, _headers_of(response), b"".join(kept))
        return stream.outcome(call.response.headers, time.time())

    async def _request(
        self,
        endpoint: HttpEndpoint,
        method: str,
        url: URL,
        max_bytes: int = MAX_RESPONSE_BYTES,
        data: Any = None,
        headers: Headers | None = None,
        **options: Any,
    ) -> HttpResponse:
        async with self._response(endpoint, method, url, data, headers, **options) as response:
            return await _read_whole(response, max_bytes)

    @asynccontextmanager
    async def _response(
        self, endpoint: HttpEndpoint, method: str, url: URL, data: Any, headers: Headers | None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yields the response with its body unread. If a token is rejected, it is renewed and sent once more."""
        session, tokens = await self._open(endpoint), self._tokens
        is_bytes = isinstance(data, bytes)

        def send_with(token: AccessToken | None) -> Any:
            return session.request(
                method,
                url,
                data=io.BytesIO(data) if is_bytes else data,  # aiohttp warns about over 1 MiB of bytes, but no stream
                headers=endpoint.request_headers(token, method, url, data if is_bytes else b"", headers or {}),
                proxy=endpoint.proxy,
                allow_redirects=False,  # a redirect could send the request to a host that the user did not name
                **options,
            )

        token = await tokens.get() if tokens else None
        async with AsyncExitStack() as stack:
            response = await stack.enter_async_context(send_with(token))
            # AWS, and some gateways, answer an expired token with 403.
            if tokens and response.status in (401, 403) and (renewed := await tokens.get(token)) != token:
                if not (is_bytes or data is None):  # an upload cannot be read again
                    raise Fault("transient", f"HTTP {response.status}; the token has been renewed")
                response.release()
                response = await stack.enter_async_context(send_with(renewed))
                if response.status == 401 and tokens.may_have_expired(renewed):
                    raise Fault("transient", "HTTP 401 for a token that had just been renewed")
            if tokens and response.status < 300:
                tokens.note_success()
            yield response

    async def _check_health(self, endpoint: HttpEndpoint) -> None:
        for url in endpoint.health_urls:
            async with self._response(endpoint, "GET", url, None, None) as seen:
                if seen.status in _STARTING:
                    raise Fault("transient", f"HTTP {seen.status} {seen.reason}")

    async def _open(self, endpoint: HttpEndpoint) -> aiohttp.ClientSession:
        """Creates the session on first use, because a session belongs to the running event loop."""
        if endpoint.proxy and not endpoint.proxy.lower().startswith(("http://", "https://")):
            raise Fault("config", "the proxy variable for this URL must name an http or https proxy")
        async with self._opening:
            if not self._session:
                hops = [hop for each in self.endpoints for hop in (str(each.url), each.proxy or "")]
                secure = any(hop.lower().startswith("https:") for hop in hops)
                tls = await asyncio.to_thread(_tls_context) if secure else True
                self._session = aiohttp.ClientSession(
                    # No limit on connections: the rate limiter is the only one.
                    connector=KeepAliveConnector(limit=0, keepalive_timeout=_KEEPALIVE_S, ssl=tls),
                    timeout=aiohttp.ClientTimeout(
                        total=self._config.timeout_s, sock_connect=_CONNECT_S, ceil_threshold=math.inf
                    ),
                    cookie_jar=aiohttp.DummyCookieJar(),
                )
            return self._session

    def _fault(self, endpoint: HttpEndpoint, error: Exception, url: URL | None = None) -> Fault:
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
            kind: FaultKind = "config" if error.status in (401, 403, 407) else "transient"
            return Fault(kind, f"the proxy answered HTTP {error.status} {error.message}")
        if isinstance(error, aiohttp.ClientConnectorError):
            proxy = "the proxy at " if proxied else ""
            return Fault("transient", f"cannot connect to {proxy}{error.host}:{error.port}: {error.os_error}")
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return Fault("transient", f"cannot connect within {_CONNECT_S:g} s")
        if isinstance(error, asyncio.TimeoutError):
            return Fault("timeout", f"no answer within {self._config.timeout_s:g} s (timeout_s)")
        return Fault("transient", f"the connection failed: {type(error).__name__}: {error}", unanswered=True)


async def _read_whole(response: aiohttp.ClientResponse, max_bytes: int) -> HttpResponse:
    received = bytearray()
    async for piece in response.content.iter_any():
        received += piece
        if len(received) > max_bytes:
            raise too_large(max_bytes)
    return HttpResponse(response.status, _headers_of(response), bytes(received))


async def _next_piece(response: aiohttp.ClientResponse, has_ended: bool) -> bytes:
    """After its last event a stream is read to its end, so that the connection is reused, unless it is held open."""
    if not has_ended or response.content.at_eof():
        return await response.content.readany()
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(response.content.readany(), _STREAM_END_S)
    return b""


def _headers_of(response: aiohttp.ClientResponse) -> dict[str, str]:
    return {name.lower(): value for name, value in response.headers.items()}


def _result_url(endpoint: HttpEndpoint, response: HttpResponse) -> URL | None:
    """The URL to follow after a 303, if it is on the same server. Modal keeps long requests waiting this way."""
    with suppress(ValueError):
        if response.status == 303 and (location := response.headers.get("location")):
            url = endpoint.url.join(URL(location, encoded=True))
            own = endpoint.url
            if (url.scheme, url.host, url.port, url.user) == (own.scheme, own.host, own.port, None):
                return url
    return None


class KeepAliveConnector(aiohttp.TCPConnector):
    """Turns on TCP keep-alive, so that a NAT keeps an idle connection open and a lost one is noticed."""

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        if connection.transport and (sock := connection.transport.get_extra_info("socket")):
            with suppress(OSError):  # the request itself reports a socket that has just closed
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for name, value in _KEEP_ALIVE.items():
                    if hasattr(socket, name):
                        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return connection


def _tls_context() -> ssl.SSLContext:
    """Trusts the certificate authorities in all the usual variables. Reads files, and may raise a `config` fault."""
    context = ssl.create_default_context()
    for variable in _CA_VARIABLES:
        if path := os.environ.get(variable, "").strip():
            try:
                context.load_verify_locations(*((None, path) if Path(path).is_dir() else (path,)))
            except OSError as error:
                raise Fault("config", f"${variable}: no certificates in {path}: {error.strerror}") from None
    return context
