"""One HTTP exchange with a chat-completions endpoint."""

import asyncio
import base64
import io
import ipaddress
import math
import re
import time
import urllib.request
from dataclasses import replace

import aiohttp
from yarl import URL

from clawfleet import __version__
from clawfleet.engine.vlm.chat import decode_response
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault, Kind
from clawfleet.engine.vlm.messages import Reply

MAX_RESPONSE_BYTES = 4 << 20

_CONNECT_S = 30.0
_KEEPALIVE_S = 4.0  # vLLM closes an idle connection at 5 s, and aiohttp does not repeat a POST on a stale one
_MESSAGE_CHARS = 400
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]{0,1000}@")


class Transport:
    def __init__(self, config: ModelConfig) -> None:
        endpoint = config.endpoint
        key = config.api_key.get_secret_value() if config.api_key else ""
        # Credentials in the URL take the key's place: there is one Authorization header.
        login = f"{endpoint.user or ''}:{endpoint.password or ''}" if endpoint.user or endpoint.password else ""
        basic = base64.b64encode(login.encode()).decode()
        self._headers = {
            "Authorization": f"Basic {basic}" if basic else f"Bearer {key or 'EMPTY'}",
            "Content-Type": "application/json",
            "User-Agent": f"clawfleet/{__version__}",
        }
        self._url = endpoint.with_user(None)
        self._shown_url = self._url.with_query(None)
        secrets = {
            key,
            basic,
            endpoint.password or endpoint.user or "",
            endpoint.raw_query_string,
            *config.body_secrets,
        }
        secrets |= {value for value in endpoint.query.values() if len(value) >= 8}
        self._secrets = [_pattern(secret) for secret in sorted(filter(None, secrets), key=len, reverse=True)]
        self._timeout_s = config.timeout_s
        self._proxy = proxy_for(self._url)
        self._session: aiohttp.ClientSession | None = None

    async def send(self, body: bytes) -> Reply | Fault:
        started = time.monotonic()
        try:
            outcome = await self._post(body)
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            outcome = self._network_fault(error)
        if isinstance(outcome, Fault):
            return Fault(outcome.kind, f"{self._shown_url}: {self._scrubbed(outcome.message)}", outcome.wait_s)
        return replace(outcome, latency_s=time.monotonic() - started)

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    async def _post(self, body: bytes) -> Reply | Fault:
        if self._proxy and not self._proxy.lower().startswith(("http://", "https://")):
            return Fault("config", "the proxy variable for this URL must name an http or https proxy")
        # Opened here, since a session belongs to the loop that is running.
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S),  # the gate is the only limit
            timeout=aiohttp.ClientTimeout(total=self._timeout_s, sock_connect=_CONNECT_S, ceil_threshold=math.inf),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        # A redirect would take the request to a host that the user did not name. A stream may pass 1 MiB unwarned.
        async with self._session.post(
            self._url, data=io.BytesIO(body), headers=self._headers, proxy=self._proxy, allow_redirects=False
        ) as response:
            received = bytearray()
            async for piece in response.content.iter_any():
                received += piece
                if len(received) > MAX_RESPONSE_BYTES:
                    return Fault("request", f"the response is larger than the limit of {MAX_RESPONSE_BYTES >> 20} MiB")
            headers = {name.lower(): value for name, value in response.headers.items()}
            return decode_response(response.status, headers, bytes(received), time.time())

    def _network_fault(self, error: Exception) -> Fault:
        if isinstance(error, aiohttp.InvalidURL):
            return Fault("config", f"{'the proxy variable' if self._proxy else 'base_url'} does not hold a valid URL")
        if isinstance(error, aiohttp.ClientSSLError):
            return Fault("config", f"TLS failed: {error}")
        if isinstance(error, aiohttp.ClientHttpProxyError):
            kind: Kind = "config" if error.status in (401, 403, 407) else "transient"
            return Fault(kind, f"the proxy answered HTTP {error.status} {error.message}")
        if isinstance(error, aiohttp.ClientConnectorError):
            proxy = "the proxy at " if self._proxy else ""
            return Fault("transient", f"cannot connect to {proxy}{error.host}:{error.port}: {error.os_error}")
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return Fault("transient", f"cannot connect within {_CONNECT_S:g} s")
        if isinstance(error, asyncio.TimeoutError):
            return Fault("timeout", f"no answer within {self._timeout_s:g} s (timeout_s)")
        return Fault("transient", f"the connection failed: {type(error).__name__}: {error}")

    def _scrubbed(self, message: str) -> str:
        """One printable line. Secrets go before it is clipped, or the cut could leave half of one."""
        for secret in self._secrets:
            message = secret.sub("***", message)
        message = _URL_CREDENTIALS.sub("", " ".join(message.split()))
        line = "".join(char if char.isprintable() else "?" for char in message[:_MESSAGE_CHARS])
        return f"{line}..." if len(message) > _MESSAGE_CHARS else line


def proxy_for(url: URL) -> str | None:
    """The proxy that the environment names. aiohttp's `trust_env` would also read .netrc and skip https proxies."""
    if _is_loopback(url.host or "") or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _pattern(secret: str) -> re.Pattern[str]:
    """A placeholder such as "x" is hidden only as a whole word, or it would eat into every message."""
    escaped = re.escape(secret)
    return re.compile(escaped if len(secret) >= 8 else rf"(?<!\w){escaped}(?!\w)")


def _is_loopback(host: str) -> bool:
    """To a proxy, such a name would mean its own machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
