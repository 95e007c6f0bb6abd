"""Keeping credentials out of records and messages."""

import re
from collections.abc import Iterable
from typing import Any

_MESSAGE_CHARS = 400
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/\s]{0,1000}@")
# A queue's worker or a gateway may quote a key that we were never given.
_FOREIGN_KEY = re.compile(r"(\bsk-|\bAIza|(?<=Bearer )|(?<=key=))[\w.-]{16,}")
# Some gateways take a key in the body.
_CREDENTIAL = re.compile(
    r"key|token|.*(api.?key|secret|password|authorization|(access|auth|api|session).?token).*", re.IGNORECASE
)


def split_credentials(body: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The body without its credentials, and those."""
    plain, secrets = {}, []
    for name, value in body.items():
        if isinstance(value, dict):
            plain[name], inner = split_credentials(value)
            secrets += inner
        elif isinstance(value, str) and _CREDENTIAL.fullmatch(name):
            secrets.append(value)
        else:
            plain[name] = value
    return plain, secrets


def scrubbed(message: str, secrets: Iterable[str] = ()) -> str:
    """One printable line. Secrets go before it is clipped, or the cut could leave half of one."""
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        # A placeholder such as "x" is hidden only as a whole word, or it would eat into every message.
        escaped = re.escape(secret)
        message = re.sub(escaped if len(secret) >= 8 else rf"(?<!\w){escaped}(?!\w)", "***", message)
    message = _URL_CREDENTIALS.sub("", _FOREIGN_KEY.sub("***", " ".join(message.split())))
    line = "".join(char if char.isprintable() else "?" for char in message[:_MESSAGE_CHARS])
    return f"{line}..." if len(message) > _MESSAGE_CHARS else line
