"""`-M KEY=VALUE`, which sets one key of a model config. The command line imports this module, so it stays light."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from clawfleet.errors import InputError

_KEY = re.compile(r"[a-z_][a-z0-9_]{0,63}(\.[\w-]{1,64}){0,15}", re.ASCII)
# Setting one of these keys removes the others that would compete with it.
_REPLACES = {
    "model": ("model_env",),
    "temperature": ("send_temperature",),  # or it would be recorded, but not sent
    "base_url": ("serve",),
    "serve": ("base_url",),
    "api_key_env": ("api_key", "api_key_command", "cloud_credentials"),
    "api_key_command": ("api_key", "api_key_env", "cloud_credentials"),
    "cloud_credentials": ("api_key", "api_key_env", "api_key_command"),
}


def read_overrides(given: Mapping[str, Any] | Sequence[str] | None) -> Mapping[str, Any]:
    """A config's `model_args`, which is a mapping already, or else one or more `KEY=VALUE` texts."""
    return given if isinstance(given, Mapping) else parse_overrides([given] if isinstance(given, str) else given or ())


def parse_overrides(arguments: Iterable[str]) -> dict[str, Any]:
    """Turns `KEY=VALUE` texts into a mapping. A value is JSON if it can be, and otherwise text. The last one wins."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals:  # the argument is not shown, since it may be a key that was pasted by mistake
            raise InputError("-M: expected KEY=VALUE, such as max_tokens=2048")
        _check_key(key := key.strip())
        overrides.pop(key, None)
        overrides[key] = parse_value(f"-M {key}", text)
    return overrides


def apply_overrides(fields: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a config's fields with the overrides set, in order. A dotted key sets a field of a nested object."""
    result = dict(fields)
    for key, value in overrides.items():
        _check_key(key)
        for competitor in _REPLACES.get(key.partition(".")[0], ()) if value is not None else ():
            if competitor not in {each.partition(".")[0] for each in overrides}:  # else validation decides
                result.pop(competitor, None)
        *parents, name = key.split(".")
        place = result
        for parent in parents:
            if not isinstance(inner := place.get(parent), dict | None):
                raise InputError(f"-M {key}: {parent} is not an object, so it has no keys to set")
            place[parent] = dict(inner or {})
            place = place[parent]
        place[name] = value
    return result


def _check_key(key: Any) -> None:
    if not (isinstance(key, str) and _KEY.fullmatch(key)):
        raise InputError("-M: expected a key of the model config before the =, such as max_tokens or extra_body.top_k")


def parse_value(flag: str, text: str) -> Any:
    """The value of a flag's `KEY=VALUE`: JSON if it can be, and otherwise text."""
    try:
        return json.loads(text, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        # As text, a list or an object with a slip in it would be sent to the server, which may ignore it.
        if re.match(r"\s*(\[|\{(?![{%]))", text):
            raise InputError(f"{flag}: not valid JSON; put single quotes around it, as in 'KEY=[\"a\"]'") from None
        # For the same reason, Python's spellings are not left as text: a server would take "False" for true.
        return {"True": True, "False": False, "None": None}.get(text, text)


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number
