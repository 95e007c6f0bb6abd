"""What sets each backend apart."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from clawfleet.engine.vlm.config import ModelConfig


@dataclass(frozen=True, kw_only=True)
class Backend:
    title: str
    keys: tuple[str, ...]  # those of the model config that not every backend has a use for
    wire: str = ""  # its module in this package, with `encode_request` and `decode_response`
    batches: str = ""  # "module:class" of its batch API, if it has one, in the `batch` package
    key_variables: tuple[str, ...] = ()  # the first that is set counts
    key_header: str = "Authorization"
    hosts: tuple[str, ...] = ()  # the vendor's own; they and their subdomains may be sent a key from those variables
    default_url: str = ""
    url_variable: str = ""  # takes its place, as in the provider's SDK: the key may be a gateway's
    version: str = ""  # added to a base URL that lacks it
    path: str = ""


_HTTP = ("api_key", "api_key_env", "send_temperature", "reasoning_effort", "extra_body", "cache_breakpoint")
_CHAT = (*_HTTP, "max_tokens_parameter", "service_tier")

BACKENDS: dict[str, Backend] = {
    "openai_compatible": Backend(
        title="OpenAI",
        wire="chat",
        batches="openai:OpenAiBatches",
        keys=(*_CHAT, "base_url", "reasoning_budget_tokens", "reasoning_budget_parameter"),
        key_variables=("OPENAI_API_KEY",),
        hosts=("api.openai.com",),
        default_url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        path="/chat/completions",
    ),
    "azure_openai": Backend(
        title="Azure",
        wire="chat",
        batches="openai:AzureBatches",
        keys=(*_CHAT, "azure_endpoint", "azure_endpoint_env", "api_version", "api_version_env"),
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_header="api-key",
        hosts=(
            *("openai.azure.com", "cognitiveservices.azure.com", "services.ai.azure.com"),
            *("api.cognitive.microsoft.com", "openai.azure.us", "openai.azure.cn"),
        ),
        url_variable="AZURE_OPENAI_ENDPOINT",
        version="openai",
        path="/deployments/{model}/chat/completions",
    ),
    "anthropic": Backend(
        title="Anthropic",
        wire="anthropic",
        batches="anthropic:AnthropicBatches",
        keys=(*_HTTP, "base_url", "reasoning_budget_tokens", "api_version"),
        key_variables=("ANTHROPIC_API_KEY",),
        hosts=("api.anthropic.com",),
        default_url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        version="v1",
        path="/messages",
    ),
    "gemini": Backend(
        title="Gemini",
        wire="gemini",
        batches="gemini:GeminiBatches",
        keys=(*_HTTP, "base_url", "reasoning_budget_tokens", "service_tier"),
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        key_header="x-goog-api-key",
        hosts=("generativelanguage.googleapis.com",),
        default_url="https://generativelanguage.googleapis.com",
        url_variable="GOOGLE_GEMINI_BASE_URL",
        version="v1beta",  # v1 lacks some models
        path="/models/{model}:generateContent",
    ),
    "filesystem_queue": Backend(
        title="The file queue", keys=("queue_dir", "poll_interval_s", "reasoning_budget_tokens")
    ),
}
if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[tuple(BACKENDS)]


def check_settings(config: "ModelConfig") -> None:
    """Raises `ValueError` for a setting that would not be sent, since that would change a score unseen."""
    backend, budget = BACKENDS[config.backend], config.reasoning_budget_tokens
    for key, value in config.model_dump(exclude_defaults=True).items():
        if key not in backend.keys and value not in ("", {}) and any(key in other.keys for other in BACKENDS.values()):
            advice = "; use reasoning_effort" if key == "reasoning_budget_tokens" else ""
            raise ValueError(f"{key}: backend {config.backend} has no such setting{advice}")
    if config.backend == "filesystem_queue" and not config.queue_dir:
        raise ValueError("queue_dir: required, but missing")
    if config.backend in ("anthropic", "gemini") and (wanted := config.response_format):
        schema = wanted.get("json_schema")
        if wanted.get("type") not in ("json_object", "text") and not (
            isinstance(schema, dict) and schema.get("schema")
        ):
            raise ValueError("response_format: expected the type json_object, or json_schema with its schema")
    if config.batch:
        _check_batch(config)
    if budget is None:
        return
    if config.endpoint.host == "api.openai.com":
        raise ValueError("reasoning_budget_tokens: OpenAI has no such setting; use reasoning_effort")
    if config.backend == "gemini" and config.reasoning_effort:
        raise ValueError("reasoning_budget_tokens: Gemini takes this or reasoning_effort, not both")
    if config.backend == "anthropic" and budget > 0 and not 1024 <= budget < config.max_tokens:
        raise ValueError("reasoning_budget_tokens: Anthropic takes 0, -1, or from 1,024 to less than max_tokens")


def _check_batch(config: "ModelConfig") -> None:
    if not BACKENDS[config.backend].batches:
        raise ValueError(f"batch: backend {config.backend} has no batch API")
    if config.endpoint_count > 1:
        raise ValueError("batch: a batch goes to one server, but base_url lists several")
    if config.service_tier:
        raise ValueError(f"batch: does not go with service_tier {config.service_tier}; choose one discount")
