"""Tokens that expire during a run: those of `api_key_command`, and those of Google's, AWS's and Azure's libraries.

Only the driver's process gets them, in one `TokenIssuer` for each source. Every `Transport` keeps the current token in
a `TokenCache`, and an episode host's cache asks the driver. So one renewal serves all hosts, and the other machines of
a cluster need no login.
"""

import asyncio
import math
import subprocess
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timezone
from functools import cache, partial

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.secrets import scrub_message

COMMAND_TIMEOUT_S = 60.0
FAILURE_S = 2.0  # for so long, a failure is given to further callers, instead of trying again for each of them

_MARGIN_S = 240.0  # before a token expires; Azure's library renews one in its last five minutes
_RECHECK_S = 30.0  # the least time between renewals that no rejection calls for
_MAX_TOKEN_CHARS = 16_384
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_LOGINS = {"google": "gcloud auth application-default login", "aws": "aws configure", "azure": "az login"}


@dataclass(frozen=True, kw_only=True)
class AccessToken:
    value: str = field(repr=False)  # for AWS, the secret key, which signs requests and is never sent
    aws_key_id: str = field(default="", repr=False)
    aws_session_token: str = field(default="", repr=False)
    quota_project: str = ""  # the Google project that a user's login is billed to
    serial: int = field(default=0, compare=False)  # counts the issuer's renewals
    renew_in_s: float = field(default=math.inf, compare=False)  # relative, since machines' clocks differ

    @property
    def secrets(self) -> list[str]:
        return [*filter(None, (self.value, self.aws_key_id, self.aws_session_token))]


# Returns the current token. Given the serial of one that a server has rejected, it returns a later one.
FetchToken = Callable[[int | None], Awaitable[AccessToken]]


async def issue_token(config: ModelConfig, rejected: int | None) -> AccessToken:
    """The `FetchToken` of this process. Raises a `Fault` if no token can be had."""
    host = config.endpoint.host or ""
    azure_domain = host[-2:] if host.endswith((".azure.us", ".azure.cn")) else "com"
    issuer = issuer_for(config.api_key_command or (), config.cloud_credentials, azure_domain)
    return await asyncio.to_thread(issuer.get, rejected)


@cache
def issuer_for(command: tuple[str, ...], cloud: str | None, azure_domain: str) -> "TokenIssuer":
    if not cloud:
        return TokenIssuer("api_key_command", partial(_command_tokens, command))
    source = {"google": _google_tokens, "aws": _aws_tokens}.get(cloud, partial(_azure_tokens, azure_domain))
    return TokenIssuer(f"cloud_credentials {cloud} (`{_LOGINS[cloud]}` sets them up)", source)


class TokenIssuer:
    """Holds the current token of one source, for any number of threads. `get` may block."""

    def __init__(self, title: str, source: Callable[[], Iterator[AccessToken]]) -> None:
        """`source` looks for credentials afresh, and yields a current token from them whenever it is asked."""
        self._title, self._source = title, source
        self._tokens = source()
        self._lock = threading.Lock()
        self._token: AccessToken | None = None
        self._renew_at = self._failed_at = -math.inf
        self._failure = ""

    def get(self, rejected: int | None) -> AccessToken:
        with self._lock:
            is_rejected = self._token is not None and self._token.serial == rejected
            is_due = is_rejected or time.monotonic() >= self._renew_at
            failed = is_due and (time.monotonic() < self._failed_at + FAILURE_S or not self._renew(is_rejected))
            if not self._token or (failed and is_rejected):
                # A source that has worked before may only be unreachable for a moment.
                raise Fault("transient" if self._token else "auth", f"{self._title}: {self._failure}")
            if failed:  # the token is due but may still be valid, and the server will say if it is not
                self._renew_at = time.monotonic() + _RECHECK_S
            return replace(self._token, renew_in_s=self._renew_at - time.monotonic())

    def _renew(self, is_rejected: bool) -> bool:
        old = self._token
        if is_rejected:  # a library would return the token that it has cached, and the user may have logged in again
            self._tokens = self._source()
        try:
            new = next(self._tokens)
        except Exception as error:  # each library, and each of its HTTP clients, has exceptions of its own
            self._failure = scrub_message(str(error) or type(error).__name__, old.secrets if old else ())
            self._failed_at, self._tokens = time.monotonic(), self._source()
            return False
        self._token = replace(new, serial=old.serial + (is_rejected or new != old) if old else 0)
        self._renew_at = time.monotonic() + max(new.renew_in_s, _RECHECK_S)
        return True


class TokenCache:
    """One event loop's copy of the current token. Requests that need a new one at the same time share one fetch."""

    def __init__(self, fetch: FetchToken) -> None:
        self._fetch = fetch
        self._lock = asyncio.Lock()
        self._token: AccessToken | None = None
        self._renew_at = -math.inf
        self._has_worked = False
        self._doubted: int | None = None  # the first renewed token that was rejected since a request last succeeded

    async def get(self, rejected: AccessToken | None = None) -> AccessToken:
        async with self._lock:
            serial = rejected.serial if rejected else None
            if not self._token or self._token.serial == serial or time.monotonic() >= self._renew_at:
                self._token = await self._fetch(serial)
                self._renew_at = time.monotonic() + self._token.renew_in_s
            return self._token

    def note_success(self) -> None:
        self._has_worked, self._doubted = True, None

    def may_have_expired(self, renewed: AccessToken) -> bool:
        """Whether a renewed token that was rejected too may only be stale. The next one that is rejected is not."""
        if self._doubted is None:
            self._doubted = renewed.serial
        return self._has_worked and self._doubted == renewed.serial


def _command_tokens(command: tuple[str, ...]) -> Iterator[AccessToken]:
    """Messages show neither the command's arguments nor its output, since either may hold a secret."""
    while True:
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=COMMAND_TIMEOUT_S)
        except subprocess.TimeoutExpired:
            raise ValueError(f"{command[0]} did not finish within {COMMAND_TIMEOUT_S:g} s") from None
        except OSError as error:
            raise ValueError(f"cannot run {command[0]}: {error.strerror}") from None
        token = done.stdout.decode("utf-8-sig", "replace").strip().removeprefix("Bearer ")
        if done.returncode:
            last_lines = "\n".join(done.stderr.decode(errors="replace").strip().splitlines()[-3:])
            cause = scrub_message(last_lines, [token, *(word for word in command[1:] if len(word) >= 16)])
            raise ValueError(f"{command[0]} ended with status {done.returncode}: {cause}".removesuffix(": "))
        if not (0 < len(token) <= _MAX_TOKEN_CHARS and token.isascii() and token.isprintable() and " " not in token):
            found = "more than a token" if token else "nothing"
            raise ValueError(f"{command[0]} printed {found}; it must print the token alone, on one line")
        yield AccessToken(value=token)


def _google_tokens() -> Iterator[AccessToken]:
    import google.auth
    from google.auth.transport.requests import Request

    credentials, _ = google.auth.default(scopes=[_GOOGLE_SCOPE])
    while True:
        credentials.refresh(Request())
        expires = credentials.expiry.replace(tzinfo=timezone.utc).timestamp() if credentials.expiry else math.inf
        project = credentials.quota_project_id or ""
        yield AccessToken(value=credentials.token, quota_project=project, renew_in_s=expires - time.time() - _MARGIN_S)


def _azure_tokens(domain: str) -> Iterator[AccessToken]:
    from azure.identity import DefaultAzureCredential

    credential = DefaultAzureCredential()
    while True:
        token = credential.get_token(f"https://cognitiveservices.azure.{domain}/.default")
        yield AccessToken(value=token.token, renew_in_s=token.expires_on - time.time() - _MARGIN_S)


def _aws_tokens() -> Iterator[AccessToken]:
    from botocore.session import Session

    if not (credentials := Session().get_credentials()):
        raise ValueError("found none in the environment, in ~/.aws or from the machine's role")
    while True:
        keys = credentials.get_frozen_credentials()  # this renews them well before they expire, so it is called often
        yield AccessToken(
            value=keys.secret_key, aws_key_id=keys.access_key, aws_session_token=keys.token or "", renew_in_s=_RECHECK_S
        )


def aws_signature(
    token: AccessToken, region: str, method: str, url: str, headers: Mapping[str, str], body: bytes
) -> dict[str, str]:
    """The headers of a request's Signature Version 4. It leaves out those that a proxy on the way may change."""
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    signed = {name: value for name, value in headers.items() if name.lower().startswith(("x-amz", "content-type"))}
    request = AWSRequest(method, url, signed, body)
    keys = Credentials(token.aws_key_id, token.value, token.aws_session_token or None)
    SigV4Auth(keys, "bedrock", region).add_auth(request)
    return dict(request.headers)
