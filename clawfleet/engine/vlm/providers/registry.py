"""What sets each backend apart."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal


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
        wire="openai",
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
        wire="openai",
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
