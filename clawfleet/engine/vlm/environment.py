"""What a model config takes from environment variables: its address, its headers and its key.

The vendors' own variables are read as their SDKs read them. What those hold goes only to the vendor's own hosts, or to
the address that the vendor's variable names. Functions here raise `ValueError` in the form "key: cause".
"""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yarl import URL

from clawfleet.engine.vlm.providers.registry import AZURE_V1, BACKENDS, Backend
from clawfleet.engine.vlm.secrets import looks_like_key, names_credential
from clawfleet.utils.validation import user_path

KEY_PLACEHOLDER = "{key}"  # in a header's value, it stands for the current key or token

Headers = Mapping[str, str | None]  # None leaves a header out

_AZURE_VARIABLES = {"azure_endpoint": "AZURE_OPENAI_ENDPOINT", "api_version": "AZURE_OPENAI_API_VERSION"}
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]{1,128}", re.ASCII)
_CLIENT_HEADERS = ("content-length", "content-type", "content-encoding", "transfer-encoding", "connection")
_CHANGES_ANSWERS = re.compile(r"beta|model|provider|deployment|guardrail|anthropic-version", re.IGNORECASE)


def variable_value(name: Any) -> str:
    return os.environ.get(name, "").strip() if isinstance(name, str) else ""


def describe_variable(variable: Any, field: str) -> str:
    """Names a variable in a message. An unusual name may be a key pasted into the wrong field, so it is not shown."""
    if isinstance(variable, str) and variable.isidentifier() and variable.isupper() and not looks_like_key(variable):
        return f"${variable}"
    return f"the variable that {field} names"


def fields_from_environment(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The unvalidated fields that environment variables and the file's folder supply."""
    found = {}
    if name := variable_value(fields.get("model_env")):
        found["model"] = name
    if isinstance(queue := fields.get("queue_dir"), str) and queue:
        try:
            found["queue_dir"] = str((folder / user_path(queue)).resolve())
        except (ValueError, OSError, RuntimeError):
            raise ValueError("queue_dir: not a usable path") from None
    if not (backend := BACKENDS.get(str(fields.get("backend")))):
        return found
    lacks_url = "base_url" in backend.keys and fields.get("base_url") is None and not fields.get("serve")
    if lacks_url and (url := variable_value(backend.url_variable)):
        found["base_url"] = url
    for key, variables in backend.place_variables.items():
        default = backend.default_region if key == "region" else ""
        found[key] = fields.get(key) or next(filter(None, map(variable_value, variables)), default)
        if not found[key]:
            raise ValueError(f"{key}: {backend.title} needs it; give it, or set ${variables[0]}")
    return found | (_azure_fields(fields) if fields["backend"] == "azure_openai" else {})


def _azure_fields(fields: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, default in _AZURE_VARIABLES.items():
        variable = fields.get(f"{key}_env") or default
        at_v1 = re.search(rf"/openai/{AZURE_V1}/?(\?|$)", str(found.get("azure_endpoint")))
        found[key] = AZURE_V1 if at_v1 else fields.get(key) or variable_value(variable)
        if not found[key]:
            example = f' (such as "{AZURE_V1}")' if key == "api_version" else ""
            otherwise = describe_variable(variable, f"{key}_env")
            raise ValueError(f"{key}: Azure needs it; give it{example}, or set {otherwise}")
    return found


def is_trusted(urls: Sequence[URL], backend: Backend) -> bool:
    """Whether the vendor's credentials may go to every URL: its own host over https, or the one in its variable."""
    return all(_is_trusted(url, backend) for url in urls)


def _is_trusted(url: URL, backend: Backend) -> bool:
    if (url.scheme, url.port) == ("https", 443) and backend.is_vendor_host(url):
        return True
    try:
        return _server_of(url, backend) == _server_of(URL(variable_value(backend.url_variable)), backend)
    except ValueError:
        return False


def _server_of(url: URL, backend: Backend) -> tuple[Any, ...]:
    """What identifies a server. The path counts, since a gateway may route each path to a different provider."""
    return url.scheme, url.host, url.port, url.path.rstrip("/").removesuffix(f"/{backend.version}")


def merge_headers(*layers: Headers) -> dict[str, str | None]:
    """A later layer replaces a header of the same name, in whatever case it is written."""
    return dict({name.lower(): (name, value) for layer in layers for name, value in layer.items()}.values())


def check_header(name: str, value: str | None) -> None:
    """Its messages show no value, and no name that is malformed, since either may be a credential."""
    if not _HEADER_NAME.fullmatch(name):
        raise ValueError("has a name that cannot be that of an HTTP header")
    if name.lower() in _CLIENT_HEADERS:
        raise ValueError(f"may not set {name}")
    if value and not (value.isascii() and value.isprintable()):
        raise ValueError(f"the value of {name} holds a character that cannot go in an HTTP header")


def changes_answers(name: str, value: str | None) -> bool:
    """Whether a header selects a model or a feature. Any other only says who asks, and may change on a resume."""
    return bool(value and _CHANGES_ANSWERS.search(name) and not holds_credential(name, value))


def holds_credential(name: str, value: str | None) -> bool:
    return bool(value and KEY_PLACEHOLDER not in value and (names_credential(name, value) or looks_like_key(value)))


def expand_headers(headers: Headers, keyless: bool) -> tuple[dict[str, str | None], list[str]]:
    """Fills in each `${NAME}`, and returns the headers and the values that came from variables.

    With `keyless`, a header whose variable is not set is left out, unless it changes answers.
    """
    expanded: dict[str, str | None] = {}
    values = []
    for name, template in headers.items():
        variables = _VARIABLE.findall(template or "")
        if "${" in _VARIABLE.sub("", template or "") or re.fullmatch(r"(\w+ )?\$[A-Z_][A-Z0-9_]*", template or ""):
            raise ValueError(f"headers.{name}: write a variable as ${{NAME}}")
        if missing := [variable for variable in variables if not variable_value(variable)]:
            if keyless and not changes_answers(name, template):
                continue
            raise ValueError(f"headers.{name}: {describe_variable(missing[0], 'it')} is not set")
        expanded[name] = template and _VARIABLE.sub(lambda match: variable_value(match[1]), template)
        _check_in(f"headers.{name}", name, expanded[name])
        values += [] if changes_answers(name, expanded[name]) else [*map(variable_value, variables)]
    return expanded, values


def vendor_headers(backend: Backend) -> dict[str, str | None]:
    """The headers that the vendor's SDK would take from the environment."""
    headers: dict[str, str | None] = {}
    for name, variable in backend.header_variables.items():
        if value := variable_value(variable):
            _check_in(f"${variable}", name, value)
            headers[name] = value
    for line in variable_value(backend.headers_variable).splitlines():
        name, colon, value = map(str.strip, line.partition(":"))
        if colon:
            _check_in(f"${backend.headers_variable}", name, value)
            headers[name] = value
    return headers


def _check_in(place: str, name: str, value: str | None) -> None:
    try:
        check_header(name, value)
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None
