"""What a model config leaves to its surroundings: variables, and the folder that it is in."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import SecretStr
from yarl import URL

from clawfleet.engine.userfiles import user_path
from clawfleet.engine.vlm.backends import BACKENDS, Backend
from clawfleet.engine.vlm.secrets import looks_like_key

if TYPE_CHECKING:
    from clawfleet.engine.vlm.config import ModelConfig

_AZURE_VARIABLES = {"azure_endpoint": "AZURE_OPENAI_ENDPOINT", "api_version": "AZURE_OPENAI_API_VERSION"}


def from_environment(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The fields to put in place of the file's own, which have yet to be checked. Raises `ValueError`."""
    found = {}
    if name := _variable(fields.get("model_env")):
        found["model"] = name
    backend = BACKENDS.get(str(fields.get("backend")))
    lacks_url = backend and "base_url" in backend.keys and fields.get("base_url") is None
    if backend and lacks_url and (url := _variable(backend.url_variable)):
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
    """The key that the config gives or names, or else the vendor's default, if it may go there. Raises `ValueError`."""
    backend = BACKENDS[config.backend]
    if not backend.key_variables:
        return None
    given, variable = config.api_key.get_secret_value().strip() if config.api_key else "", _key_variable(config)
    key = given or _variable(variable)
    if not key and not config.base_url:
        otherwise = ", or give the base_url of another server" if "base_url" in backend.keys else ""
        raise ValueError(f"api_key: {backend.title} needs a key; {how_to_give_a_key(config)}{otherwise}")
    if not (key.isascii() and key.isprintable()):
        source = "it" if given else _named(variable, "api_key_env")
        raise ValueError(f"api_key: {source} holds a character that cannot go in an HTTP header")
    return SecretStr(key) if key else None


def how_to_give_a_key(config: "ModelConfig") -> str:
    """Advice for a config that has none."""
    if variable := _key_variable(config):
        return f"set {_named(variable, 'api_key_env')}"
    backend = BACKENDS[config.backend]
    return (
        f"name the variable that holds this server's key in api_key_env, since ${backend.key_variables[-1]} goes by "
        f"default only to {backend.title}'s own host or to ${backend.url_variable}"
    )


def _key_variable(config: "ModelConfig") -> str | None:
    """None if the config names no variable, and one of its base URLs is not the vendor's."""
    backend = BACKENDS[config.backend]
    if config.api_key_env:
        return config.api_key_env
    if all(_is_vendors(url, backend) for url in config.base_urls):
        return next(filter(_variable, backend.key_variables), backend.key_variables[-1])
    return None


def _is_vendors(url: URL, backend: Backend) -> bool:
    """Whether it is the vendor's own host, or the base URL that the vendor's variable names."""
    if (url.scheme, url.port) == ("https", 443) and any(f".{url.host}".endswith(f".{own}") for own in backend.hosts):
        return True
    try:
        return _place(url, backend) == _place(URL(_variable(backend.url_variable)), backend)
    except ValueError:
        return False


def _place(url: URL, backend: Backend) -> tuple[Any, ...]:
    """The path counts, since a gateway may route each of its paths to another provider."""
    return url.scheme, url.host, url.port, url.path.rstrip("/").removesuffix(f"/{backend.version}")


def _variable(name: Any) -> str:
    return os.environ.get(name, "").strip() if isinstance(name, str) else ""


def _named(variable: Any, field: str) -> str:
    """A name in another style may be a key in the wrong field, and is not repeated."""
    plain = (
        isinstance(variable, str) and variable.isidentifier() and variable.isupper() and not looks_like_key(variable)
    )
    return f"${variable}" if plain else f"the variable that {field} names"
