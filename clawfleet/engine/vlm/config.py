"""The model config: the release's JSON, with further optional keys."""

import difflib
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, SecretStr, ValidationError, field_validator
from yarl import URL

from clawfleet.engine.form import Form
from clawfleet.engine.userfiles import read_object
from clawfleet.engine.vlm.price import Price
from clawfleet.errors import InputError

OPENAI_URL = "https://api.openai.com/v1"

_LATER_BACKENDS = ("azure_openai", "filesystem_queue")
_RESERVED = ("model", "messages", "stream")  # the client's own parts of a request
_NOT_IDENTITY = {
    *("model_env", "base_url", "api_key", "api_key_env"),
    *("timeout_s", "retry_deadline_s", "attempt_backoff_s"),
    *("requests_per_minute", "tokens_per_minute", "max_in_flight"),
    *("price", "revision"),
}
# Some gateways take a key in the body.
_CREDENTIAL = re.compile(
    r"key|token|.*(api.?key|secret|password|authorization|(access|auth|api|session).?token).*", re.IGNORECASE
)

Name = Annotated[str, Field(min_length=1)]
Seconds = Annotated[float, Field(ge=0, le=1e7)]


class ModelConfig(Form):
    backend: Literal["openai_compatible"]
    model: Name
    model_env: str | None = None
    base_url: Annotated[str | None, Field(repr=False)] = None  # it may hold a password
    api_key: SecretStr | None = None
    api_key_env: Annotated[str | None, Field(repr=False)] = "OPENAI_API_KEY"  # a key may be pasted here by mistake
    max_tokens: Annotated[int, Field(gt=0, lt=2**31)]
    max_tokens_parameter: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    temperature: Annotated[float, Field(ge=0)]
    send_temperature: bool = True
    response_format: dict[str, Any] | None
    reasoning_effort: str | None = None
    extra_body: Annotated[dict[str, Any] | None, Field(repr=False)] = None
    timeout_s: Annotated[Seconds, Field(gt=0)] = 600.0
    retry_deadline_s: Annotated[Seconds, Field(gt=0)] = 120.0
    attempt_backoff_s: Seconds = 0.0
    requests_per_minute: Annotated[float, Field(gt=0)] | None = None  # these three are for each endpoint
    tokens_per_minute: Annotated[float, Field(gt=0)] | None = None
    max_in_flight: Annotated[int, Field(gt=0)] | None = None
    price: Price | None = None
    revision: Name | None = None

    @property
    def endpoint_count(self) -> int:
        return 1

    @property
    def endpoint(self) -> URL:
        """Where requests go, with any credentials that `base_url` holds."""
        base = URL(self.base_url or OPENAI_URL)
        return base.with_path(base.raw_path.rstrip("/") + "/chat/completions", encoded=True).with_query(base.query)

    @property
    def body_secrets(self) -> list[str]:
        return _split(self.extra_body or {})[1]

    def identity(self) -> dict[str, Any]:
        """Every setting that can change an answer. A new field counts unless it is listed as exempt."""
        settings = self.model_dump(exclude=_NOT_IDENTITY) | {"extra_body": _split(self.extra_body or {})[0]}
        # Null and empty send the same request.
        return settings | {key: settings[key] or None for key in ("response_format", "reasoning_effort", "extra_body")}

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, value: str | None) -> str | None:
        if value is None:
            return None
        value = value.strip()
        try:
            url = URL(value)
            host = (url.raw_host or "").encode("idna")  # as the resolver will, which refuses an empty label
            usable = url.scheme in ("http", "https") and bool(host) and url.port != 0 and " " not in value
        except ValueError:  # its text may quote a password
            usable = False
        if not usable:
            raise ValueError("expected an http or https URL, such as http://127.0.0.1:8000/v1")
        if url.path.rstrip("/").endswith("/chat/completions"):
            raise ValueError("leave /chat/completions off the end")
        return value

    @field_validator("model", "reasoning_effort", "response_format", "extra_body")
    @classmethod
    def _can_be_sent(cls, value: Any) -> Any:
        try:
            intact = orjson.loads(orjson.dumps(value)) == value  # NaN would come back as null
        except orjson.JSONEncodeError:
            intact = False
        if not intact:
            raise ValueError("holds a value that cannot be sent as JSON")
        return value

    @field_validator("extra_body")
    @classmethod
    def _spares_the_request(cls, value: dict[str, Any] | None) -> dict[str, Any] | None:
        for key in _RESERVED:
            if key in (value or {}):
                raise ValueError(f"may not set {key!r}")
        return value


def load_model_config(path: Path) -> ModelConfig:
    """Reads the file, and resolves the model's name and key from the environment."""
    fields = read_object(path, "model config")
    try:
        return _resolve(fields)
    except ValidationError as error:
        raise InputError(f"model config {path}: {_first_problem(error)}") from None
    except ValueError as error:
        raise InputError(f"model config {path}: {error}") from None


def _resolve(fields: dict[str, Any]) -> ModelConfig:
    if fields.get("backend") in _LATER_BACKENDS:
        raise ValueError(f"backend: {fields['backend']} is not supported yet; use openai_compatible")
    if isinstance(fields.get("model_env"), str) and (name := _variable(fields["model_env"])):
        fields = fields | {"model": name}
    config = ModelConfig.model_validate(fields)
    return config.model_copy(update={"api_key": _key(config)})


def _key(config: ModelConfig) -> SecretStr | None:
    variable = config.api_key_env or "OPENAI_API_KEY"
    given = config.api_key.get_secret_value().strip() if config.api_key else ""
    key = given or _variable(variable)
    # A name in another style may be a key in the wrong field, and is not repeated.
    source = f"${variable}" if variable.isidentifier() and variable.isupper() else "the variable that api_key_env names"
    if not key and not config.base_url:
        raise ValueError(f"api_key: OpenAI needs a key; set {source}, or give the base_url of another server")
    if not (key.isascii() and key.isprintable()):
        raise ValueError(f"api_key: {'it' if given else source} holds a character that cannot go in an HTTP header")
    return SecretStr(key) if key else None


def _split(body: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The body without its credentials, and those."""
    plain, secrets = {}, []
    for name, value in body.items():
        if isinstance(value, dict):
            plain[name], inner = _split(value)
            secrets += inner
        elif isinstance(value, str) and _CREDENTIAL.fullmatch(name):
            secrets.append(value)
        else:
            plain[name] = value
    return plain, secrets


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _first_problem(error: ValidationError) -> str:
    # The backend decides what the other keys mean, and a misspelt key explains the missing one.
    problem = min(error.errors(), key=lambda p: (p["type"] == "missing", p["loc"] != ("backend",)))
    key = str(problem["loc"][0]) if problem["loc"] else "a key"
    if problem["type"] == "extra_forbidden":
        nearest = difflib.get_close_matches(key, ModelConfig.model_fields, n=1)
        advice = f"did you mean {nearest[0]!r}?" if nearest else "options for the server go in extra_body"
        return f"unknown key {key!r}; {advice}"
    if problem["type"] == "missing":
        return f"{key}: required, but missing"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{key}: {message[0].lower()}{message[1:]}"
