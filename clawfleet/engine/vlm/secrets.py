"""Finds the credentials in a model config, and keeps them out of stored files and messages.

A credential is recognised by the name of its field or by the shape of its value. Such a field is left out of the
model's identity and no longer distinguishes two runs, so ordinary settings such as `eos_token` must not match.
"""

import base64
import html
import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from yarl import URL

MASK = "***"

_MESSAGE_CHARS = 400
_SHORTEST_KEY = 8  # anything shorter may be a placeholder, such as "x" or "EMPTY"

# These three are matched against a whole name, in lower case with underscores between its words.
_CREDENTIAL_NAME = re.compile(
    r".*(api.?key|secret|passw(or)?d|pass.?phrase|authori[sz]ation|credential|connection.?string|(access|private).?key"
    r"|(access|auth|api|session).?token).*|(.*_)?(auth|authentication|bearer|jwt|cookies?|creds|pwd|signature|sig)"
)
_POSSIBLE_CREDENTIAL_NAME = re.compile(r".*(key|token)")
_SETTING_NAME = re.compile(
    r"(.*_)?((cache|routing|sort|partition)_key|(bos|eos|pad|unk|sep|cls|mask|start|stop|end|image|think)_token)"
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|[-. ]")

_KEY_SHAPE = re.compile(
    r"\b(?:sk-|AIza|hf_|gsk_|xai-|nvapi-|gh[pousr]_|ya29\.)[\w.-]{16,}"  # vendors' prefixes
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b"  # AWS
    r"|\beyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*"  # a JSON web token
    r"|(?<=[Bb]earer )[\w.~+/=-]{16,}"
    r"|(?<=Basic )(?=[A-Za-z]*[0-9+/=])[A-Za-z0-9+/=]{16,}"
    r"|-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*(?:-----END [A-Z ]{0,20}PRIVATE KEY-----)?"
)
_RANDOM = re.compile(
    r"(?=[a-z]{0,64}\d)(?=\d{0,64}[a-z])[a-z\d]{16}|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE
)
_URL_USER = re.compile(r"(?<=://)([^/\s]{0,1000})@")
_PARAMETER = re.compile(r"(?<![\w.-])([\w.-]{1,64})=([^?&\s\"'#;,<>]+)")
_HEADER_LINE = re.compile(r"([\w-]{1,64}): *(\S.*)")
_WORDS_OR_NUMBER = re.compile(r"[A-Za-z_ ]{0,15}|[\d.]{0,15}")
_FRAGMENT = re.compile(r"[\w+/=-]{12,}")


def names_credential(name: str, value: Any) -> bool:
    """Whether a field, header or query parameter of this name and value holds a credential."""
    words = _WORD_BOUNDARY.sub("_", name).lower()
    if not isinstance(value, str):
        is_long_number = isinstance(value, int) and len(str(value)) >= _SHORTEST_KEY
        return (is_long_number or isinstance(value, dict | list)) and bool(_CREDENTIAL_NAME.fullmatch(words))
    if words in ("key", "token") or _CREDENTIAL_NAME.fullmatch(words):
        return True
    is_plausible = len(value) >= _SHORTEST_KEY and not value.startswith(("<", "["))  # not a tokeniser's special token
    return is_plausible and bool(_POSSIBLE_CREDENTIAL_NAME.fullmatch(words)) and not _SETTING_NAME.fullmatch(words)


def looks_like_key(text: str) -> bool:
    """Whether the text contains a vendor's key, or a long run of random characters."""
    return bool(_KEY_SHAPE.search(text) or _RANDOM.search(text))


def is_distinctive(secret: str) -> bool:
    """Whether a secret could not occur in ordinary text by chance, unlike a placeholder such as "anything"."""
    return len(secret) >= _SHORTEST_KEY and not _WORDS_OR_NUMBER.fullmatch(secret)


def is_credential_parameter(name: str, value: str) -> bool:
    """Whether a query parameter of a base URL is a credential. Azure Functions call their key `code`."""
    return names_credential(name, value) or bool(_KEY_SHAPE.search(value)) or (name == "code" and looks_like_key(value))


def basic_credentials(url: URL) -> str:
    """The user and password of a URL as Basic authentication sends them, or "" if it has none."""
    pair = f"{url.user or ''}:{url.password or ''}"
    return base64.b64encode(pair.encode()).decode() if url.user or url.password else ""


def credentials_in_url(url: URL) -> list[str]:
    """The credentials in a URL's user information and query."""
    in_query = [value for name, value in url.query.items() if is_credential_parameter(name, value)]
    return [*filter(None, (url.password or url.user, basic_credentials(url), *in_query))]


def split_credentials(body: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Returns the body with the credentials at any depth removed, and the list of those credentials."""
    found: list[str] = []
    return _without_credentials(body, found), found


def public_identity(identity: dict[str, Any], secrets: Iterable[str] = ()) -> dict[str, Any]:
    """A model's identity with credentials removed, safe to store. Stored identities are also cleaned on reading."""
    if not isinstance(body := identity.get("extra_body"), dict):
        return identity
    plain, found = split_credentials(body)
    return identity | {"extra_body": Redactor([*secrets, *found]).data(plain) or None}


class Redactor:
    """Masks known secrets, both verbatim and in the escaped forms in which a server may echo them."""

    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = _spellings(filter(is_distinctive, secrets))

    def data(self, value: Any) -> Any:
        """A JSON value with the secrets masked, and otherwise unchanged."""
        if isinstance(value, dict):
            return {self.data(name): self.data(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        for form in self._forms if isinstance(value, str) else ():
            value = value.replace(form, MASK)
        return value


def scrub_message(message: str, secrets: Iterable[str] = ()) -> str:
    """Makes one short printable line. Secrets are masked before it is clipped, or the cut could leave half of one."""
    forms = _spellings(secrets)
    for form in forms:
        # A short placeholder such as "x" is masked only as a whole word, or it would garble every message.
        escaped = re.escape(form)
        message = re.sub(escaped if len(form) >= _SHORTEST_KEY else rf"(?<!\w){escaped}(?!\w)", MASK, message)
    message = " ".join(message.split())
    is_long, message = len(message) > 20 * _MESSAGE_CHARS, message[: 20 * _MESSAGE_CHARS]
    # A server may quote only the start or the end of a key, or one that we were never given.
    message = _FRAGMENT.sub(lambda part: MASK if any(part[0] in form for form in forms) else part[0], message)
    message = _text_without_credentials(message, [])
    line = "".join(char if char.isprintable() else "?" for char in message[:_MESSAGE_CHARS])
    return f"{line}..." if is_long or len(message) > _MESSAGE_CHARS else line


def _spellings(secrets: Iterable[str]) -> list[str]:
    """Each secret and its escaped forms, longest first, so that a secret that contains another is masked whole."""
    forms: set[str] = set()
    for secret in filter(None, secrets):
        in_json, data = json.dumps(secret)[1:-1], secret.encode(errors="replace")
        forms |= {secret, in_json, in_json.replace("/", r"\/"), repr(secret)[1:-1], html.escape(secret)}
        forms |= {quote(data), quote(data, safe=""), quote_plus(data)}
    return sorted(forms, key=lambda form: (-len(form), form))


def _without_credentials(value: Any, found: list[str], parent: str = "") -> Any:
    if isinstance(value, str):
        return _string_without_credentials(value, found)
    if isinstance(value, list):
        if len(value) == 2 and parent.lower().endswith("headers") and _is_credential_pair(*value):
            found += _texts_in(value[1])
            return [value[0], MASK]
        return [_without_credentials(item, found, parent) for item in value]
    if not isinstance(value, dict):
        return value
    plain = {}
    is_pair = _is_credential_pair(value.get("name", value.get("key")), value.get("value"))
    for name, item in value.items():
        is_schema = parent == "properties" and isinstance(item, dict)  # a JSON schema may describe a password
        if (is_pair and name == "value") or (not is_schema and names_credential(name, item)):
            found += _texts_in(item)
        else:
            plain[name] = _without_credentials(item, found, name)
    return plain


def _is_credential_pair(name: Any, value: Any) -> bool:
    return isinstance(name, str) and isinstance(value, str) and names_credential(name, value)


def _string_without_credentials(text: str, found: list[str]) -> str:
    """Removes credentials from a string, which may itself be a JSON document or a header line."""
    if (document := _json_in(text)) is not None:
        plain = _without_credentials(document, found)
        return text if plain == document else json.dumps(plain)
    if (header := _HEADER_LINE.fullmatch(text)) and "-" in header[1] and names_credential(header[1], header[2]):
        found += _texts_in(header[2])
        return f"{header[1]}: {MASK}"
    return _text_without_credentials(text, found)


def _text_without_credentials(text: str, found: list[str]) -> str:
    def user(match: re.Match[str]) -> str:
        name, _, password = match[1].partition(":")
        found.append(unquote(password or name))
        return ""

    def parameter(match: re.Match[str]) -> str:
        # Outside a URL's query, as in a chat template, `name=value` is more often code than a credential.
        text_before = match.string[max(match.start() - 1, 0) : match.start()]
        is_query = text_before in ("?", "&")
        if names_credential(match[1], match[2]) and (is_query or len(match[2]) >= 2 * _SHORTEST_KEY):
            found.append(unquote(match[2]))
            return f"{match[1]}={MASK}"
        return match[0]

    def key(match: re.Match[str]) -> str:
        found.append(match[0])
        return MASK

    return _KEY_SHAPE.sub(key, _PARAMETER.sub(parameter, _URL_USER.sub(user, text)))


def _json_in(text: str) -> Any:
    try:
        return json.loads(text) if text.lstrip().startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _texts_in(value: Any) -> list[str]:
    """The strings within a credential's value that a server might quote."""
    if isinstance(value, dict | list):
        return [text for item in (value.values() if isinstance(value, dict) else value) for text in _texts_in(item)]
    if not isinstance(value, str):
        return [str(value)] if isinstance(value, int) and not isinstance(value, bool) else []
    scheme, _, token = value.partition(" ")
    return [value, *([token] if scheme.lower() in ("bearer", "basic", "token") else _texts_in(_json_in(value)))]
