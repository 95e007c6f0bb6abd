"""The table of backends that a model config can name. To add a provider, write its module and add an entry here.

A provider's module has `encode_request(config, request)`, `decode_response` and a subclass of `StreamAssembler`. It may
also have `extra_headers(config)`, `request_headers(config, request)`, and a subclass of `BatchApi`.
"""

import re
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Literal

from yarl import URL

AZURE_V1 = "v1"  # the `api_version` that selects the address /openai/v1, which has no dated versions


@dataclass(frozen=True, kw_only=True)
class Backend:
    title: str
    keys: tuple[str, ...]  # the backend-specific config keys that it accepts
    module: str = ""  # the provider's module in this package; empty if the backend does not use HTTP
    batch_class: str = ""  # the name of its `BatchApi` in that module, if it has one
    stream_class: str = ""  # the name of its `StreamAssembler` in that module
    key_variables: tuple[str, ...] = ()  # environment variables for the API key; the first that is set is used
    key_header: str = "Authorization"
    token_variable: str = ""  # read if no key is set; its value is always sent as a bearer token
    header_variables: dict[str, str] = field(default_factory=dict)  # by the header that each one sets
    headers_variable: str = ""  # holds further headers, as lines of "Name: value"
    cloud: Literal["google", "aws"] | None = None  # whose credentials it uses if it has no key
    place_variables: dict[str, tuple[str, ...]] = field(default_factory=dict)  # for `project` and `region`
    default_region: str = ""
    host_pattern: str = ""  # matches the vendor's hosts, where their names hold a region
    hosts: tuple[str, ...] = ()  # the vendor's domains, which may be sent the key from `key_variables`
    default_url: str = ""
    url_variable: str = ""  # overrides `default_url`, as in the vendor's SDK, where the key may be a gateway's
    version: str = ""  # a path segment that is appended to a base URL that lacks it
    path: str = ""
    stream_path: str = ""  # if a stream has a path of its own

    def url_in(self, region: str | None) -> str:
        """The vendor's own URL."""
        if self.cloud == "google" and region in _VERTEX_URLS:
            return _VERTEX_URLS[region]
        return self.default_url.format(region=region)

    def is_vendor_host(self, url: URL) -> bool:
        """Whether the URL's host is one of the vendor's domains, or a subdomain of one."""
        if self.host_pattern:
            return bool(re.fullmatch(self.host_pattern, url.host or ""))
        return any(f".{url.host}".endswith(f".{host}") for host in self.hosts)

    def load_module(self) -> ModuleType:
        """Imports the provider's module. That is done on demand, since it needs aiohttp and a config does not."""
        return import_module(f"{__package__}.{self.module}")


_HTTP = (
    *("api_key", "api_key_env", "api_key_command", "cloud_credentials", "headers", "stream"),
    *("send_temperature", "reasoning_effort", "extra_body", "cache_breakpoint"),
)
_OPENAI_HEADERS = {"OpenAI-Organization": "OPENAI_ORG_ID", "OpenAI-Project": "OPENAI_PROJECT_ID"}
_VERTEX_HOSTS = r"([a-z0-9-]+-)?aiplatform(\.(us|eu)\.rep)?\.googleapis\.com"
_VERTEX_URLS = {  # the locations that are not one region
    "global": "https://aiplatform.googleapis.com",
    "us": "https://aiplatform.us.rep.googleapis.com",
    "eu": "https://aiplatform.eu.rep.googleapis.com",
}
_VERTEX_MODELS = "/projects/{project}/locations/{region}/publishers"
_CHAT = (*_HTTP, "max_tokens_parameter", "service_tier")

BACKENDS: dict[str, Backend] = {
    "openai_compatible": Backend(
        title="OpenAI",
        module="openai",
        batch_class="OpenAiBatches",
        stream_class="ChatStream",
        keys=(*_CHAT, "base_url", "serve", "reasoning_budget_tokens", "reasoning_budget_parameter"),
        key_variables=("OPENAI_API_KEY",),
        hosts=("api.openai.com",),
        default_url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        header_variables=_OPENAI_HEADERS,
        headers_variable="OPENAI_CUSTOM_HEADERS",
        path="/chat/completions",
    ),
    "openai_responses": Backend(
        title="OpenAI",
        module="openai_responses",
        stream_class="ResponsesStream",
        keys=(*_HTTP, "base_url", "serve", "service_tier"),
        key_variables=("OPENAI_API_KEY",),
        hosts=("api.openai.com",),
        default_url="https://api.openai.com/v1",
        url_variable="OPENAI_BASE_URL",
        header_variables=_OPENAI_HEADERS,
        headers_variable="OPENAI_CUSTOM_HEADERS",
        path="/responses",
    ),
    "azure_openai": Backend(
        title="Azure",
        module="openai",
        batch_class="AzureBatches",
        stream_class="ChatStream",
        keys=(*_CHAT, "azure_endpoint", "azure_endpoint_env", "api_version", "api_version_env"),
        key_variables=("AZURE_OPENAI_API_KEY",),
        key_header="api-key",
        token_variable="AZURE_OPENAI_AD_TOKEN",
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
        stream_class="MessagesStream",
        keys=(*_HTTP, "base_url", "serve", "reasoning_budget_tokens", "api_version"),
        key_variables=("ANTHROPIC_API_KEY",),
        token_variable="ANTHROPIC_AUTH_TOKEN",
        headers_variable="ANTHROPIC_CUSTOM_HEADERS",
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
        stream_class="GeminiStream",
        keys=(*_HTTP, "base_url", "reasoning_budget_tokens", "service_tier"),
        key_variables=("GOOGLE_API_KEY", "GEMINI_API_KEY"),
        key_header="x-goog-api-key",
        hosts=("generativelanguage.googleapis.com",),
        default_url="https://generativelanguage.googleapis.com",
        url_variable="GOOGLE_GEMINI_BASE_URL",
        version="v1beta",  # v1 lacks some models
        path="/models/{model}:generateContent",
        stream_path="/models/{model}:streamGenerateContent?alt=sse",
    ),
    "gemini_vertex": Backend(
        title="Vertex AI",
        module="gemini",
        stream_class="GeminiStream",
        keys=(*_HTTP, "base_url", "reasoning_budget_tokens", "project", "region"),
        cloud="google",
        place_variables={"project": ("GOOGLE_CLOUD_PROJECT",), "region": ("GOOGLE_CLOUD_LOCATION",)},
        default_region="global",
        host_pattern=_VERTEX_HOSTS,
        default_url="https://{region}-aiplatform.googleapis.com",
        url_variable="GOOGLE_VERTEX_BASE_URL",
        version="v1beta1",
        path=_VERTEX_MODELS + "/google/models/{model}:generateContent",
        stream_path=_VERTEX_MODELS + "/google/models/{model}:streamGenerateContent?alt=sse",
    ),
    "anthropic_vertex": Backend(
        title="Vertex AI",
        module="anthropic",
        stream_class="MessagesStream",
        keys=(*_HTTP, "base_url", "reasoning_budget_tokens", "api_version", "project", "region"),
        headers_variable="ANTHROPIC_CUSTOM_HEADERS",
        cloud="google",
        place_variables={
            "project": ("ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"),
            "region": ("CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION"),
        },
        default_region="global",
        host_pattern=_VERTEX_HOSTS,
        default_url="https://{region}-aiplatform.googleapis.com",
        url_variable="ANTHROPIC_VERTEX_BASE_URL",
        version="v1",
        path=_VERTEX_MODELS + "/anthropic/models/{model}:rawPredict",
        stream_path=_VERTEX_MODELS + "/anthropic/models/{model}:streamRawPredict",
    ),
    "anthropic_bedrock": Backend(
        title="Bedrock",
        module="bedrock",
        stream_class="BedrockStream",
        keys=(*_HTTP, "base_url", "reasoning_budget_tokens", "api_version", "region"),
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        headers_variable="ANTHROPIC_CUSTOM_HEADERS",
        cloud="aws",
        place_variables={"region": ("AWS_REGION", "AWS_DEFAULT_REGION")},
        host_pattern=r"bedrock-runtime(-fips)?\.[a-z]{2}(-[a-z]+)+-\d\.amazonaws\.com",
        default_url="https://bedrock-runtime.{region}.amazonaws.com",
        url_variable="ANTHROPIC_BEDROCK_BASE_URL",
        path="/model/{model}/invoke",
        stream_path="/model/{model}/invoke-with-response-stream",
    ),
    "filesystem_queue": Backend(
        title="The file queue", keys=("queue_dir", "poll_interval_s", "reasoning_budget_tokens")
    ),
}
if TYPE_CHECKING:
    BackendName = str
else:
    BackendName = Literal[tuple(BACKENDS)]
