"""Sends one HTTP request to one of a model's endpoints, and turns any failure into a `Fault`. It never retries one.

This module also sets up connections: URLs, headers, proxies, TLS and TCP keep-alive.
"""

import asyncio
import io
import ipaddress
import math
import os
import re
import socket
import ssl
import time
import urllib.request
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from clawfleet.engine.vlm.config import ModelConfig, how_to_give_a_key
from clawfleet.engine.vlm.faults import Fault, FaultKind
from clawfleet.engine.vlm.messages import Reply, Request
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.providers.wire import MAX_RESPONSE_BYTES, Json, as_object, parse_body, too_large
from clawfleet.engine.vlm.secrets import Redactor, basic_credentials, credentials_in_url, looks_like_key
from clawfleet.version import __version__

_CONNECT_S = 30.0
_KEEPALIVE_S = 4.0  # vLLM closes idle connections after 5 s, and aiohttp does not repeat a POST on a closed one
_STARTING = (502, 503, 504)  # a server that is loading its model, or the gateway in front of one
_MAX_REDIRECTS = 100
_LIST_TRIES, _LIST_S = 3, 10.0
_FAILURES = (Fault, aiohttp.ClientError, OSError, asyncio.TimeoutError)
_VERSION = re.compile(r"v\d+\w*")
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR
# Idle seconds, seconds between probes, and probes. The system default is two idle hours, but Azure's NAT drops a
# connection after four minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}  # the second is macOS's


class HttpResponse(NamedTuple):
    status: int
    headers: dict[str, str]  # with names in lower case
    body: bytes


class HttpEndpoint:
    """One base URL of a model: the URL and headers of its requests, and the secrets to mask in its responses."""

    def __init__(self, config: ModelConfig, base: URL) -> None:
        backend = BACKENDS[config.backend]
        root = base.raw_path.rstrip("/")
        last = root.rpartition("/")[2]
        if backend.version and last != backend.version and not (config.base_url and _VERSION.fullmatch(last)):
            root += f"/{backend.version}"
        query = base.query.copy()
        if config.backend == "azure_openai":
            query["api-version"] = config.api_version or ""

        self.root, self._base = root, base.with_user(None).with_query(query)
        self.url = self.at(root + backend.path.format(model=quote(config.model.removeprefix("models/"), safe="")))
        self.health_urls = self.at(f"{root}/models"), self.at(root.removesuffix("/v1") + "/health")  # never billed
        self.proxy = proxy_for(self.url)

        known = {*config.secrets, *_proxy_credentials(self.proxy)}
        # Some gateways take a key as a segment of the path, or under any name in the query.
        url_parts = (*base.parts, *base.query.values())
        known |= {part for part in url_parts if looks_like_key(part) and part not in config.model}
        self._config, self._redactor = config, Redactor(known)
        # Error messages also lose the rest of the query. Replies do not, since they must otherwise stay unchanged.
        self.secrets = known | {base.raw_query_string, *(value for value in base.query.values() if len(value) >= 8)}

        key = config.api_key.get_secret_value() if config.api_key else ""
        scheme = "Bearer " if backend.key_header == "Authorization" else ""
        self.headers = {
            backend.key_header: scheme + (key or "EMPTY"),
            "Content-Type": "application/json",
            "User-Agent": f"clawfleet/{__version__}",
        }
        if extra_headers := getattr(backend.load_module(), "extra_headers", None):
            self.headers |= extra_headers(config)
        if basic := basic_credentials(base):  # replaces a bearer key, as there is only one Authorization header
            self.headers["Authorization"] = f"Basic {basic}"

    def at(self, path: str) -> URL:
        """The URL of another path on the same server. `path` is already percent-encoded."""
        return self._base.with_path(path, encoded=True).with_query(self._base.query)

    def public(self, address: URL | str) -> str:
        """An address on this server that is safe to show or store: it has no query, and no key in its path."""
        return self._redactor.data(str(address).partition("?")[0])

    def public_fault(self, fault: Fault, url: URL | None = None) -> Fault:
        """The fault with a message that is safe to show, and names `url` or else the endpoint's own."""
        shown = fault.at(self.public(url or self.url), self.secrets)
        if fault.kind == "auth" and not self._config.api_key:
            return shown.with_message(f"{shown.message}; no key was sent: {how_to_give_a_key(self._config)}")
        return shown

    def public_reply(self, reply: Reply) -> Reply:
        """The reply with any echoed secret masked, since the journal and the cache store replies."""
        return Reply(**{name: self._redactor.data(value) for name, value in vars(reply).items()})


class Transport:
    """The HTTP session for one model's endpoints, which its methods select by index."""

    def __init__(self, config: ModelConfig) -> None:
        self.endpoints = [HttpEndpoint(config, base) for base in config.base_urls]
        self._config = config
        self.provider = BACKENDS[config.backend].load_module()
        self._session: aiohttp.ClientSession | None = None
        self._opening = asyncio.Lock()

    async def __aenter__(self) -> "Transport":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()

    def encode(self, request: Request) -> bytes:
        return self.provider.encode_request(self._config, request)

    def headers_for(self, request: Request) -> dict[str, str]:
        """The headers that this request needs beyond its endpoint's."""
        return self.provider.request_headers(request) if hasattr(self.provider, "request_headers") else {}

    async def send(self, body: bytes, index: int = 0, headers: dict[str, str] | None = None) -> Reply | Fault:
        endpoint, started = self.endpoints[index], time.monotonic()
        try:
            reply = await asyncio.wait_for(self._post(endpoint, body, headers or {}), self._config.timeout_s)
            return replace(reply, latency_s=time.monotonic() - started)
        except _FAILURES as error:
            return self._fault(endpoint, error)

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
                found = await self._request(endpoint, "GET", url, headers=endpoint.headers, timeout=timeout)
                if found.status not in (429, *_STARTING):
                    document = parse_body(found.body)
                    entries = document.get("data") or document.get("models")
                    return [*map(as_object, entries)] if isinstance(entries, list) else []
        return None

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _post(self, endpoint: HttpEndpoint, body: bytes, extra_headers: dict[str, str]) -> Reply:
        headers = endpoint.headers | extra_headers
        # aiohttp warns about a body of bytes over 1 MiB, but not about a stream.
        response = await self._request(endpoint, "POST", endpoint.url, data=io.BytesIO(body), headers=headers)
        for _ in range(_MAX_REDIRECTS):
            if not (url := _result_url(endpoint, response)):
                break
            response = await self._request(endpoint, "GET", url, headers=endpoint.headers)
        if isinstance(outcome := self.provider.decode_response(*response, time.time()), Fault):
            raise outcome
        return endpoint.public_reply(outcome)

    async def _request(
        self, endpoint: HttpEndpoint, method: str, url: URL, max_bytes: int = MAX_RESPONSE_BYTES, **options: Any
    ) -> HttpResponse:
        session = await self._open(endpoint)
        # A redirect could send the request to a host that the user did not name.
        async with session.request(method, url, proxy=endpoint.proxy, allow_redirects=False, **options) as response:
            received = bytearray()
            async for piece in response.content.iter_any():
                received += piece
                if len(received) > max_bytes:
                    raise too_large(max_bytes)
            headers = {name.lower(): value for name, value in response.headers.items()}
        return HttpResponse(response.status, headers, bytes(received))

    async def _check_health(self, endpoint: HttpEndpoint) -> None:
        session = await self._open(endpoint)
        for url in endpoint.health_urls:
            async with session.get(url, headers=endpoint.headers, proxy=endpoint.proxy, allow_redirects=False) as seen:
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


def proxy_for(url: URL) -> str | None:
    """The environment's proxy for a URL. aiohttp's `trust_env` would also read .netrc, and skip https proxies."""
    if _is_loopback(url.host or "") or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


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


def _is_loopback(host: str) -> bool:
    """Whether the host is this machine. A proxy would take such a name to mean its own machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _proxy_credentials(proxy: str | None) -> list[str]:
    try:
        return credentials_in_url(URL(proxy or ""))
    except ValueError:  # the first request reports it
        return []
