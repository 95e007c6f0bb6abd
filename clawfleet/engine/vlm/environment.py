"""What a model config leaves to its surroundings: variables, and the folder that it is in."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import SecretStr

from clawfleet.engine.userfiles import user_path
from clawfleet.engine.vlm.backends import BACKENDS

if TYPE_CHECKING:
    from clawfleet.engine.vlm.config import ModelConfig

_AZURE_VARIABLES = {"azure_endpoint": "AZURE_OPENAI_ENDPOINT", "api_version": "AZURE_OPENAI_API_VERSION"}


def from_environment(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The fields to put in place of the file's own, which have yet to be checked. Raises `ValueError`."""
    found = {}
    if name := _variable(fields.get("model_env")):
        found["model"] = name
    backend = BACKENDS.get(str(fields.get("backend")))
    if backend and fields.get("base_url") is None and (url := _variable(backend.url_variable)):
        found["base_url"] = url
    if isinstance(queue := fields.get("queue_dir"), str) and queue:
        try:
            found["queue_dir"] = str((folder / user_path(queue)).resolve())
        except (ValueError, OSError, RuntimeError):
            raise ValueError("queue_dir: not a usable path") from None
    for key, default in _AZURE_VARIABLES.items() if fields.get("backend") == "azure_openai" else ():
        variable = fields.get(f"{key}_env") or default
        found[key] = fields.get(key) or _variable(variable)
        if not found[key]:
            raise ValueError(f"{key}: Azure needs it; give it, or set {_named(variable, f'{key}_env')}")
    return found


def api_key(config: "ModelConfig") -> SecretStr | None:
    """A backend falls back on its own provider's variables only. Raises `ValueError`."""
    backend = BACKENDS[config.backend]
    if not backend.key_variables:
        return None
    variables = (config.api_key_env,) if config.api_key_env else backend.key_variables
    variable = next(filter(_variable, variables), variables[-1])
    given = config.api_key.get_secret_value().strip() if config.api_key else ""
    key, source = given or _variable(variable), _named(variable, "api_key_env")
    if not key and not config.base_url:
        otherwise = ", or give the base_url of another server" if "base_url" in backend.keys else ""
        raise ValueError(f"api_key: {backend.title} needs a key; set {source}{otherwise}")
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"api_key: {'it' if given else source} holds a character that cannot go in an HTTP header")
    return SecretStr(key) if key else None


def _variable(name: Any) -> str:
    return os.environ.get(name, "").strip() if isinstance(name, str) else ""


def _named(variable: Any, field: str) -> str:
    """A name in another style may be a key in the wrong field, and is not repeated."""
    plain = isinstance(variable, str) and variable.isidentifier() and variable.isupper()
    return f"${variable}" if plain else f"the variable that {field} names"
