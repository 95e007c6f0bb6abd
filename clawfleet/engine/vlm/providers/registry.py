"""The table of backends that a model config can name. To add a provider, write its module and add an entry here.

A provider's module has `encode_request(config, request)` and `decode_response`. It may also have
`extra_headers(config)`, `request_headers(request)`, and a subclass of `BatchApi`.
"""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from yarl import URL


@dataclass(frozen=True, kw_only=True)
class Backend:
    title: str
    keys: tuple[str, ...]  # the backend-specific config keys that it accepts
    module: str = ""  # the provider's module in this package; empty if the backend does not use HTTP
    batch_class: str = ""  # the name of its `BatchApi` in that module, if it has one
    key_variables: tuple[str, ...] = ()  # environment variables for the API key; the first that is set is used
    key_header: str = "Authorization"
    hosts: tuple[str, ...] = ()  # the vendor's domains, which may be sent the key from `key_variables`
    default_url: str = ""
    url_variable: str = ""  # overrides `default_url`, as in the vendor's SDK, where the key may be a gateway's
    version: str = ""  # a path segment that is appended to a base URL that lacks it
    path: str = ""

    def is_vendor_host(self, url: URL) -> bool:
        """Whether the URL's host is one of the vendor's domains, or a subdomain of one."""
        return any(f".{url.host}".endswith(f".{host}") for host in self.hosts)

    def load_module(self) -> ModuleType:
        """Imports the provider's module. That is done on demand, since it needs aiohttp and a config does not."""
        return import_module(f"{__package__}.{self.module}")


_HTTP = ("api_key", "api_key_env", "send_temperature", "reasoning_effort", "extra_body", "cache_breakpoint")
_CHAT = (*_HTTP, "max_tokens_parameter", "service_tier")

BACKENDS: dict[str, Backend] = {
    "openai_compatible": Backend(
        title="OpenAI",
        module="openai",
        batch_class="OpenAiBatches",
        keys=(*_CHAT, "base_url", "serve", "reasoning_budget_tokens", "reasoning_budget_parameter"),
        key_variables=("OPENAI_API_KEY",),
        hosts=("api.openai.com",),
        default_url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        path="/chat/completions",
    ),
    "openai_responses": Backend(
        title="OpenAI",
        module="openai_responses",
        keys=(*_HTTP, "base_url", "serve", "service_tier"),
        key_variables=("OPENAI_API_KEY",),
        hosts=("api.openai.com",),
        default_url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        path="/responses",
    ),
    "azure_openai": Backend(
        title="Azure",
        module="openai",
        batch_class="AzureBatches",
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
        module="anthropic",
        batch_class="AnthropicBatches",
        keys=(*_HTTP, "base_url", "serve", "reasoning_budget_tokens", "api_version"),
        key_variables=("ANTHROPIC_API_KEY",),
        hosts=("api.anthropic.com",),
        default_url="https://api.anthropic.com",
        url_variable="ANTHROPIC_BASE_URL",
        version="v1",
        path="/messages",
    ),
    "gemini": Backend(
        title="Gemini",
        module="gemini",
        batch_class="GeminiBatches",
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
