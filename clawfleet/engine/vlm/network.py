"""How a connection is made: TCP keep-alive, and the proxy and certificate authorities that the environment names."""

import ipaddress
import os
import socket
import ssl
import urllib.request
from contextlib import suppress
from pathlib import Path
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from clawfleet.engine.vlm.faults import Fault

_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL itself reads SSL_CERT_FILE and SSL_CERT_DIR
# Seconds, seconds and probes. The system's default is two hours of silence; Azure's NAT forgets after four minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}  # the second is macOS's


class KeepAliveConnector(aiohttp.TCPConnector):
    """Probes a connection while a model thinks, so that a NAT keeps it open, and a lost one is noticed."""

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
    """aiohttp's `trust_env` would also read .netrc and skip https proxies."""
    if _is_loopback(url.host or "") or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def tls_context() -> ssl.SSLContext:
    """Trusts the authorities of all the variables together. Reads files; raises a `config` fault."""
    context = ssl.create_default_context()
    for variable in _CA_VARIABLES:
        if path := os.environ.get(variable, "").strip():
            try:
                context.load_verify_locations(*((None, path) if Path(path).is_dir() else (path,)))
            except OSError as error:
                raise Fault("config", f"${variable}: no certificates in {path}: {error.strerror}") from None
    return context


def _is_loopback(host: str) -> bool:
    """To a proxy, such a name would mean its own machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
