"""`ModelConfig`, the JSON file that `--model-config` names: its fields, validation, API key, and price.

The format is the release's, with further optional keys.
"""

import json
import math
import shlex
import shutil
from datetime import datetime, timezone
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from pydantic import Field, PrivateAttr, SecretStr, ValidationError, field_validator, model_validator
from yarl import URL

from clawfleet.engine.vlm.environment import (
    KEY_PLACEHOLDER,
    changes_answers,
    check_header,
    describe_variable,
    expand_headers,
    fields_from_environment,
    holds_credential,
    is_trusted,
    merge_headers,
    variable_value,
    vendor_headers,
)
from clawfleet.engine.vlm.messages import too_deep
from clawfleet.engine.vlm.providers.registry import BACKENDS, BackendName
from clawfleet.engine.vlm.secrets import (
    Redactor,
    credentials_in_url,
    looks_like_key,
    public_identity,
    split_credentials,
)
from clawfleet.engine.vlm.serve import UNSTARTED_URL, ServeConfig
from clawfleet.engine.vlm.usage import Price, listed_price
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import StrictModel, describe_error
from clawfleet.utils.validation import read_object, user_path

NO_JSON_MODE = "no JSON mode"

_QUEUE_TIMEOUT_S = 900.0
_SHORTEST_REAL_KEY = 20  # a placeholder for a key may well be part of a model's name
_RESERVED = ("model", "messages", "contents", "input", "stream")  # request fields that only the client may set
_NOT_IDENTITY = {
    *("model_env", "base_url", "api_key", "api_key_env", "api_key_command", "cloud_credentials"),
    *("project", "region", "stream"),
    *("azure_endpoint", "azure_endpoint_env", "api_version_env", "queue_dir"),
    *("timeout_s", "retry_deadline_s", "attempt_backoff_s", "poll_interval_s"),
    *("requests_per_minute", "tokens_per_minute", "max_in_flight"),
    *("price", "revision", "batch", "skip_checks"),
    *("serve", "headers"),  # `identity` adds the part of each that matters
}
# These are always in the identity, because stored runs have them. Other fields are only when not at their default.
_ALWAYS_IDENTITY = {"max_tokens_parameter", "send_temperature", "reasoning_effort", "extra_body"}
_EXCLUDES = {
    "serve": ("base_url", "batch", "api_key_command", "cloud_credentials"),
    "api_key_command": ("api_key", "api_key_env", "cloud_credentials"),
    "cloud_credentials": ("api_key", "api_key_env"),
}
_SURCHARGED = ("speed", "inference_geo", "tools", "web_search_options")  # request fields that the table does not price
_CLOUD_LIBRARIES = {  # a module of each, and the package that installs it
    "google": ("google.auth.transport.requests", "google-auth[requests]"),
    "aws": ("botocore", "botocore"),
    "azure": ("azure.identity", "azure-identity"),
}

Name = Annotated[str, Field(min_length=1)]
Seconds = Annotated[float, Field(ge=0, le=1e7)]


class ModelConfig(StrictModel):
    backend: BackendName
    model: Name
    model_env: str | None = None
    base_url: Annotated[str | tuple[str, ...] | None, Field(repr=False)] = None  # it may hold a password
    serve: ServeConfig | None = None  # once its server has started, the driver fills in `base_url` and `api_key`
    api_key: SecretStr | None = None
    api_key_env: Annotated[str | None, Field(repr=False)] = None  # a key may be pasted here by mistake
    api_key_command: Annotated[tuple[Name, ...] | None, Field(repr=False)] = None
    cloud_credentials: Literal["google", "aws", "azure"] | None = None
    headers: Annotated[dict[str, str | None] | None, Field(repr=False)] = None
    stream: bool = False
    project: Annotated[str | None, Field(pattern=r"^[a-z0-9][a-z0-9.:-]{0,99}$", coerce_numbers_to_str=True)] = None
    region: Annotated[str | None, Field(pattern=r"^[a-z][a-z0-9-]{0,38}[a-z0-9]$")] = None  # it goes into a host's name
    azure_endpoint: Annotated[str | None, Field(repr=False)] = None
    azure_endpoint_env: Annotated[str | None, Field(repr=False)] = None
    api_version: Annotated[str | None, Field(pattern=r"^[0-9A-Za-z._-]*$")] = None
    api_version_env: str | None = None
    queue_dir: str | None = None
    poll_interval_s: Annotated[float, Field(gt=0, le=3600)] = 1.0
    max_tokens: Annotated[int, Field(gt=0, lt=2**31)]
    max_tokens_parameter: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    temperature: Annotated[float, Field(ge=0)]
    send_temperature: bool = True
    response_format: dict[str, Any] | None
    reasoning_effort: str | None = None
    reasoning_budget_tokens: Annotated[int | None, Field(ge=-1, lt=2**31)] = None  # 0 is off, -1 the model's choice
    reasoning_budget_parameter: Annotated[str, Field(pattern=r"^\w+(\.\w+){0,3}$")] = "thinking_token_budget"  # vLLM's
    cache_breakpoint: bool = False
    service_tier: Literal["flex"] | None = None
    batch: bool = False  # its calls go through the provider's batch API
    extra_body: Annotated[dict[str, Any] | None, Field(repr=False)] = None
    timeout_s: Annotated[Seconds, Field(gt=0)] = 600.0
    retry_deadline_s: Annotated[Seconds, Field(gt=0)] = 120.0
    attempt_backoff_s: Seconds = 0.0
    requests_per_minute: Annotated[float, Field(gt=0)] | None = None  # these three limits apply to each endpoint
    tokens_per_minute: Annotated[float, Field(gt=0)] | None = None
    max_in_flight: Annotated[int, Field(gt=0)] | None = None
    price: Price | None = None
    revision: Name | None = None
    skip_checks: tuple[Literal["model_name", "prompt_length", "cut_off", "server_version"], ...] = ()

    _header_values: tuple[str, ...] = PrivateAttr(())  # those that came from variables, which may all be secrets

    @property
    def base_urls(self) -> list[URL]:
        """The base URLs, including any credentials in them. A file queue has a single empty URL."""
        default = UNSTARTED_URL if self.serve else BACKENDS[self.backend].url_in(self.region)
        given = self.base_url or self.azure_endpoint or default
        return [URL(url) for url in ((given,) if isinstance(given, str) else given)]

    @property
    def endpoint(self) -> URL:
        """The first of the base URLs."""
        return self.base_urls[0]

    @property
    def endpoint_count(self) -> int:
        return len(self.base_url) if isinstance(self.base_url, tuple) else 1

    @property
    def at_vendor(self) -> bool:
        """Whether all requests go to a vendor's own hosts, which can be trusted to serve the named model."""
        return all(any(backend.is_vendor_host(url) for backend in BACKENDS.values()) for url in self.base_urls)

    @property
    def streaming(self) -> bool:
        """Whether its requests ask for a stream. Those of a batch cannot."""
        return self.stream and not self.batch

    @property
    def renews_tokens(self) -> bool:
        """Whether its requests carry a token from `credentials.py`, instead of a fixed key."""
        return bool(self.api_key_command or self.cloud_credentials)

    @property
    def total_max_in_flight(self) -> float:
        """The limit on concurrent requests, summed over all endpoints."""
        return (self.max_in_flight or math.inf) * self.endpoint_count

    @property
    def secrets(self) -> list[str]:
        """Every credential in the config: the key, and any in its URLs, headers or `extra_body`."""
        key = [self.api_key.get_secret_value()] if self.api_key else []
        in_urls = [secret for url in self.base_urls for secret in credentials_in_url(url)]
        headers = [str(value) for name, value in (self.headers or {}).items() if holds_credential(name, value)]
        in_headers = [*headers, *(value.rpartition(" ")[2] for value in headers), *self._header_values]
        in_serve = self.serve.secrets if self.serve else ()
        return [*key, *in_urls, *in_headers, *in_serve, *split_credentials(self.extra_body or {})[1]]

    def identity(self) -> dict[str, Any]:
        """Every setting that can change an answer. It goes into the cache key, and is compared on a resume.

        A new field is included unless it is listed in `_NOT_IDENTITY`.
        """
        settings = self.model_dump(exclude=_NOT_IDENTITY, exclude_defaults=True)
        settings |= self.model_dump(include=_ALWAYS_IDENTITY)
        if self.serve:
            settings["serve"] = self.serve.identity()
        if headers := self.identity_headers():
            settings["headers"] = headers
        settings = public_identity(settings, self.secrets)
        # Null and empty send the same request.
        return settings | {key: settings[key] or None for key in ("response_format", "reasoning_effort", "extra_body")}

    def identity_headers(self) -> dict[str, str | None]:
        return {name.lower(): value for name, value in (self.headers or {}).items() if changes_answers(name, value)}

    def request_changes(self) -> list[str]:
        """How its requests differ from those that the release would make with the same settings."""
        json_mode = (self.response_format or {}).get("type") == "json_object"
        changes = {
            "prompt split at a cache breakpoint": self.cache_breakpoint,
            f"{self.service_tier} tier": self.service_tier,
            NO_JSON_MODE: json_mode and self.backend.startswith("anthropic"),
        }
        return [change for change, holds in changes.items() if holds]

    @model_validator(mode="before")
    @classmethod
    def _default_queue_timeout(cls, fields: dict[str, Any]) -> dict[str, Any]:
        return {"timeout_s": _QUEUE_TIMEOUT_S} | fields if fields.get("backend") == "filesystem_queue" else fields

    @field_validator("base_url", "azure_endpoint", mode="before")
    @classmethod
    def _validate_urls(cls, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            return None if value is None else _http_url(value)
        urls = tuple(map(_http_url, value))
        if not urls or len({url.rstrip("/") for url in urls}) < len(urls):
            raise ValueError("expected one or more URLs, each given once")
        return urls

    @field_validator("api_key_command", mode="before")
    @classmethod
    def _split_command(cls, value: Any) -> Any:
        if value is None:
            return None
        words = shlex.split(value) if isinstance(value, str) else value
        if not (isinstance(words, list | tuple) and words and all(type(w) is str and "\0" not in w for w in words)):
            raise ValueError('expected a command as a list of words, such as ["gcloud", "auth", "print-access-token"]')
        return [str(user_path(words[0])) if words[0].startswith("~") else words[0], *words[1:]]

    @field_validator("headers", mode="before")
    @classmethod
    def _validate_headers(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        headers = {str(name): json.dumps(each) if type(each) in (int, bool) else each for name, each in value.items()}
        for name, each in headers.items():
            check_header(name, each if isinstance(each, str) else None)
        if len(merge_headers(headers)) < len(headers):
            raise ValueError("gives a header twice, in upper and in lower case")
        return headers

    @field_validator("model", "reasoning_effort", "response_format", "extra_body")
    @classmethod
    def _validate_json(cls, value: Any) -> Any:
        if isinstance(value, dict) and too_deep(value):
            raise ValueError("is nested too deeply")
        try:
            intact = orjson.loads(orjson.dumps(value)) == value  # NaN would come back as null
        except orjson.JSONEncodeError:
            intact = False
        if not intact:
            raise ValueError("holds a value that cannot be sent as JSON")
        return value

    @field_validator("extra_body", "reasoning_budget_parameter")
    @classmethod
    def _reject_reserved_fields(cls, value: Any) -> Any:
        for key in value.split(".")[:1] if isinstance(value, str) else value or ():
            if key in _RESERVED:
                advice = '; give "stream": true beside it' if key == "stream" else ""
                raise ValueError(f"may not set {key!r}{advice}")
        return value


def load_model_config(path: Path, keyless: bool = False) -> ModelConfig:
    """Reads and validates the file, and fills in values from the environment.

    With `keyless`, no API key is required or kept, so the config can be inspected but not used for requests.
    """
    fields = read_object(path, "model config")
    try:
        return resolve_model_config(fields, path.parent, keyless)
    except ValueError as error:
        raise InputError(f"model config {path}: {error}") from None


def resolve_model_config(fields: dict[str, Any], folder: Path, keyless: bool = False) -> ModelConfig:
    """Validates a config's fields, whose paths start at `folder`. Raises `ValueError` in the form "key: cause"."""
    try:
        config = ModelConfig.model_validate(fields | fields_from_environment(fields, folder))
        _check_settings(config)
        if config.serve:
            config = config.model_copy(update={"serve": config.serve.in_folder(folder)})
        config = _with_headers(config, keyless)
        try:
            config = _with_credentials(config)
        except ValueError:
            if not keyless:
                raise
        _check_recorded_fields(config)
        if keyless:  # mask the key in `extra_body` too, so that the identity is the same as with the key
            key = [config.api_key.get_secret_value()] if config.api_key else []
            body, headers = Redactor([*key, *config._header_values]).data(config.extra_body), config.identity_headers()
            config = config.model_copy(update={"api_key": None, "extra_body": body, "headers": headers or None})
            config._header_values = ()
        return config
    except ValidationError as error:
        raise ValueError(describe_error(error, ModelConfig, "options for the server go in extra_body")) from None


def with_batch_api(config: ModelConfig) -> ModelConfig:
    """The config as `--batch` changes it. Such a run should have all its calls live at once, to share batches."""
    config = config.model_copy(update={"batch": True})
    try:
        _check_settings(config)
    except ValueError as error:
        raise InputError(f"model {config.model}: {error}") from None
    return config


def price_of(model: ModelConfig) -> Price | None:
    """The config's price, or else the listed one if requests go to the vendor's own host. None if it is unknown."""
    if model.price:
        return model.price
    body = model.extra_body or {}
    if model.endpoint_count != 1 or any(key in body for key in _SURCHARGED):
        return None
    price = listed_price(model.endpoint.host or "", model.model, datetime.now(timezone.utc).date().isoformat())
    tier = requested_tier(model)
    plain = tier in ("auto", "default", "standard", "standard_only", "flex", "batch")
    return price if plain or (price and price.priority > 1 and tier in ("priority", "fast")) else None


def requested_tier(model: ModelConfig) -> str:
    if model.batch:
        return "batch"
    body = model.extra_body or {}
    return str(body.get("service_tier") or body.get("serviceTier") or model.service_tier or "auto").lower()


def _check_settings(config: ModelConfig) -> None:
    """Raises `ValueError` for a setting that the backend would not send, since that would silently change a score."""
    backend, budget = BACKENDS[config.backend], config.reasoning_budget_tokens
    for key, value in config.model_dump(exclude_defaults=True).items():
        if key not in backend.keys and value not in ("", {}) and any(key in other.keys for other in BACKENDS.values()):
            advice = "; use reasoning_effort" if key == "reasoning_budget_tokens" else ""
            raise ValueError(f"{key}: backend {config.backend} has no such setting{advice}")
    for key, competitors in _EXCLUDES.items():
        for competitor in competitors if getattr(config, key) else ():
            if getattr(config, competitor):
                raise ValueError(f"{competitor}: does not go with {key}; leave one of the two out")
    if config.cloud_credentials and (config.cloud_credentials == "aws") != (backend.cloud == "aws"):
        raise ValueError('cloud_credentials: "aws" goes with the backend anthropic_bedrock, which takes no other')
    if config.backend == "filesystem_queue" and not config.queue_dir:
        raise ValueError("queue_dir: required, but missing")
    if config.backend.startswith(("anthropic", "gemini")) and (wanted := config.response_format):
        schema = wanted.get("json_schema")
        has_schema = isinstance(schema, dict) and schema.get("schema")
        if wanted.get("type") not in ("json_object", "text") and not has_schema:
            raise ValueError("response_format: expected the type json_object, or json_schema with its schema")
    if config.batch:
        _check_batch(config)
    if budget is None:
        return
    if config.endpoint.host == "api.openai.com":
        raise ValueError("reasoning_budget_tokens: OpenAI has no such setting; use reasoning_effort")
    if config.backend.startswith("gemini") and config.reasoning_effort:
        raise ValueError("reasoning_budget_tokens: Gemini takes this or reasoning_effort, not both")
    if config.backend.startswith("anthropic") and budget > 0 and not 1024 <= budget < config.max_tokens:
        raise ValueError("reasoning_budget_tokens: Anthropic takes 0, -1, or from 1,024 to less than max_tokens")


def _check_batch(config: ModelConfig) -> None:
    if not BACKENDS[config.backend].batch_class:
        raise ValueError(f"batch: backend {config.backend} has no batch API")
    if config.endpoint_count > 1:
        raise ValueError("batch: a batch goes to one server, but base_url lists several")
    if config.service_tier:
        raise ValueError(f"batch: does not go with service_tier {config.service_tier}; choose one discount")


def _with_headers(config: ModelConfig, keyless: bool) -> ModelConfig:
    """Fills in the headers' variables, and adds the headers of the vendor's own variables."""
    backend = BACKENDS[config.backend]
    headers, from_variables = expand_headers(config.headers or {}, keyless)
    if not config.serve and is_trusted(config.base_urls, backend):
        headers = merge_headers(vendor_headers(backend), headers)
    config = config.model_copy(update={"headers": headers or None})
    config._header_values = tuple(value for value in from_variables if value not in config.model)
    return config


def _with_credentials(config: ModelConfig) -> ModelConfig:
    """Fills in the key, or else chooses the cloud's credentials. Raises `ValueError` if they cannot be had."""
    backend = BACKENDS[config.backend]
    if config.serve or not backend.module:
        return config.model_copy(update={"api_key": None})
    if config.api_key_command and not shutil.which(program := config.api_key_command[0]):
        shown = "of that name" if looks_like_key(program) else repr(program)
        raise ValueError(f"api_key_command: found no program {shown:.200}")
    if not config.renews_tokens:
        config = _with_key(config)
    if config.cloud_credentials:
        _require_library("cloud_credentials", config.cloud_credentials)
    if config.streaming and backend.cloud == "aws":
        _require_library("stream", "aws")
    return config


def _with_key(config: ModelConfig) -> ModelConfig:
    """Takes the key that the config gives or names, or else the vendor's default if that is safe to send."""
    backend, headers = BACKENDS[config.backend], config.headers or {}
    given, variable = config.api_key.get_secret_value().strip() if config.api_key else "", key_variable(config)
    key = given or variable_value(variable)
    if not (key.isascii() and key.isprintable()):
        source = "it" if given else describe_variable(variable, "api_key_env")
        raise ValueError(f"api_key: {source} holds a character that cannot go in an HTTP header")
    if key and not given and variable == backend.token_variable and backend.key_header != "Authorization":
        headers = merge_headers({backend.key_header: None, "Authorization": f"Bearer {KEY_PLACEHOLDER}"}, headers)
    has_own_header = any(name.lower() in ("authorization", backend.key_header) for name in headers)
    if not key and not has_own_header:
        if backend.cloud and not config.api_key_env and is_trusted(config.base_urls, backend):
            return config.model_copy(update={"api_key": None, "cloud_credentials": backend.cloud})
        if not config.base_url and not any(holds_credential(*header) for header in headers.items()):
            otherwise = ", or give the base_url of another server" if "base_url" in backend.keys else ""
            raise ValueError(f"api_key: {backend.title} needs a key; {how_to_give_a_key(config)}{otherwise}")
    return config.model_copy(update={"api_key": SecretStr(key) if key else None, "headers": headers or None})


def how_to_give_a_key(config: ModelConfig) -> str:
    """Advice on how to supply a key, for a config that has none."""
    backend = BACKENDS[config.backend]
    if variable := key_variable(config):
        entra = ', or for Entra ID set cloud_credentials to "azure"' if config.backend == "azure_openai" else ""
        return f"set {describe_variable(variable, 'api_key_env')}{entra}"
    if backend.cloud:
        return (
            f"name the variable that holds this server's key in api_key_env, or set cloud_credentials to "
            f'"{backend.cloud}", which by default go only to {backend.title} itself or to ${backend.url_variable}'
        )
    return (
        f"name the variable that holds this server's key in api_key_env, since ${backend.key_variables[-1]} goes by "
        f"default only to {backend.title}'s own host or to ${backend.url_variable}"
    )


def key_variable(config: ModelConfig) -> str | None:
    """The variable to read the key from. None if the config names none and some base URL is not the vendor's."""
    backend = BACKENDS[config.backend]
    if config.api_key_env:
        return config.api_key_env
    if backend.key_variables and is_trusted(config.base_urls, backend):
        variables = (*backend.key_variables, backend.token_variable)
        return next(filter(variable_value, variables), backend.key_variables[-1])
    return None


def _require_library(key: str, cloud: str) -> None:
    module, package = _CLOUD_LIBRARIES[cloud]
    try:
        import_module(module)
    except ImportError:
        raise ValueError(f"{key}: needs {module}; install it with: pip install '{package}'") from None


def _check_recorded_fields(config: ModelConfig) -> None:
    """Raises `ValueError` if a credential also appears in a field that is stored verbatim, such as `model`."""
    secrets = [secret for secret in config.secrets if len(secret) >= _SHORTEST_REAL_KEY]
    for name, value in (config.identity() | {"revision": config.revision}).items():
        if name != "extra_body" and any(secret in str(value) for secret in secrets):
            raise ValueError(f"{name}: holds one of the config's keys, and would be written to the run's files")


def _http_url(value: Any) -> str:
    text = value.strip() if isinstance(value, str) else ""
    try:
        url = URL(text)
        host = (url.raw_host or "").encode("idna")  # as the resolver will; this rejects an empty label
        usable = url.scheme in ("http", "https") and bool(host) and url.port != 0 and " " not in text
    except ValueError:  # its message may quote a password, so it is not passed on
        usable = False
    if not usable:
        raise ValueError("expected an http or https URL, such as http://127.0.0.1:8000/v1")
    for ending in ("/chat/completions", "/messages", "/responses"):
        if url.path.rstrip("/").endswith(ending):
            raise ValueError(f"leave {ending} off the end")
    return text
