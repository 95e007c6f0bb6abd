"""`HttpEndpoint`: where one server's requests go, the headers and credentials that they carry, and their proxy."""

import ipaddress
import re
import urllib.request
from collections import deque
from urllib.parse import quote

from yarl import URL

from clawfleet.engine.vlm.config import ModelConfig, how_to_give_a_key
from clawfleet.engine.vlm.credentials import AccessToken, aws_signature
from clawfleet.engine.vlm.environment import KEY_PLACEHOLDER, Headers, holds_credential, merge_headers
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.providers.registry import AZURE_V1, BACKENDS
from clawfleet.engine.vlm.secrets import Redactor, basic_credentials, credentials_in_url, looks_like_key
from clawfleet.version import __version__

_VERSION = re.compile(r"v\d+\w*")
_MASKED_TOKENS = 8  # a slow request may still echo a token that has since been renewed


class HttpEndpoint:
    """One base URL of a model: the URL and headers of its requests, and the secrets to mask in its responses."""

    def __init__(self, config: ModelConfig, base: URL) -> None:
        self._config, self._backend = config, (backend := BACKENDS[config.backend])
        self._azure_v1 = config.backend == "azure_openai" and config.api_version == AZURE_V1
        root = base.raw_path.rstrip("/").removesuffix(f"/{AZURE_V1}" if self._azure_v1 else "")
        last = root.rpartition("/")[2]
        if backend.version and last != backend.version and not (config.base_url and _VERSION.fullmatch(last)):
            root += f"/{backend.version}"
        query = base.query.copy()
        if self._azure_v1:
            root += f"/{AZURE_V1}"
        elif config.backend == "azure_openai":
            query["api-version"] = config.api_version or ""

        self.root, self._base = root, base.with_user(None).with_query(query)
        self.url = self.model_url(config.streaming)
        self.health_urls = self.at(f"{root}/models"), self.at(root.removesuffix("/v1") + "/health")  # never billed
        self.proxy = proxy_for(self.url)

        self._known = {*config.secrets, *_proxy_credentials(self.proxy)}
        # Some gateways take a key as a segment of the path, or under any name in the query.
        url_parts = (*base.parts, *base.query.values())
        self._known |= {part for part in url_parts if looks_like_key(part) and part not in config.model}
        self._in_query = {base.raw_query_string, *(value for value in base.query.values() if len(value) >= 8)}
        self._tokens: deque[AccessToken] = deque(maxlen=_MASKED_TOKENS)
        self._mask(self._known)

        self._templates = self._header_templates(base)
        key = config.api_key.get_secret_value() if config.api_key else ""
        self.headers = _filled(self._templates, None if config.renews_tokens else key or "EMPTY")  # never a token

    def at(self, path: str) -> URL:
        """The URL of another path on the same server. `path` is already percent-encoded."""
        return self._base.with_path(path, encoded=True).with_query(self._base.query)

    def model_url(self, stream: bool) -> URL:
        """Where to ask the model. Some providers stream at another URL."""
        config, backend = self._config, self._backend
        template = "/chat/completions" if self._azure_v1 else (stream and backend.stream_path) or backend.path
        model = quote(config.model.removeprefix("models/"), safe=":@" if backend.cloud else "")
        path, _, query = template.format(model=model, project=config.project, region=config.region).partition("?")
        return self.at(self.root + path).update_query(query) if query else self.at(self.root + path)

    def request_headers(
        self, token: AccessToken | None, method: str, url: URL, body: bytes, extra: Headers
    ) -> dict[str, str]:
        """All the headers of one request. From now on, the token is masked like any other secret."""
        headers: Headers = self.headers
        if token and token not in self._tokens:
            self._tokens.append(token)
            self._mask(self._known | {secret for each in self._tokens for secret in each.secrets})
        if token and not token.aws_key_id:
            billed = token.quota_project if self._config.backend == "gemini_vertex" else ""  # as Google's SDK does
            headers = merge_headers({"x-goog-user-project": billed or None}, _filled(self._templates, token.value))
        sent = {name: value for name, value in merge_headers(headers, extra).items() if value is not None}
        if token and token.aws_key_id:
            signature = aws_signature(token, self._config.region or "", method, str(url), sent, body)
            return {name: str(value) for name, value in merge_headers(sent, signature).items()}
        return sent

    def public(self, address: URL | str) -> str:
        """An address on this server that is safe to show or store: it has no query, and no key in its path."""
        return self.redactor.data(str(address).partition("?")[0])

    def public_fault(self, fault: Fault, url: URL | None = None) -> Fault:
        """The fault with a message that is safe to show, and names `url` or else the endpoint's own."""
        config, shown = self._config, fault.at(self.public(url or self.url), self.secrets)
        in_headers = any(holds_credential(*header) for header in (config.headers or {}).items())
        if fault.kind == "auth" and not (config.api_key or config.renews_tokens or in_headers):
            return shown.with_message(f"{shown.message}; no key was sent: {how_to_give_a_key(config)}")
        return shown

    def public_reply(self, reply: Reply) -> Reply:
        """The reply with any echoed secret masked, since the journal and the cache store replies."""
        return Reply(**{name: self.redactor.data(value) for name, value in vars(reply).items()})

    def _mask(self, secrets: set[str]) -> None:
        self.redactor = Redactor(secrets)
        # Error messages also lose the rest of the query. Replies do not, since they must otherwise stay unchanged.
        self.secrets = secrets | self._in_query

    def _header_templates(self, base: URL) -> Headers:
        """The headers, with a placeholder for the key. The config's own come last, and may put the key elsewhere."""
        config, backend = self._config, self._backend
        given, headers = config.headers or {}, {}
        # Azure's `api-key` takes no token, and on the v1 address OpenAI's SDK sends a key as a bearer token too.
        bearer = config.cloud_credentials or self._azure_v1 or (config.azure_endpoint and config.renews_tokens)
        if not any(KEY_PLACEHOLDER in (value or "") for value in given.values()):
            name = "Authorization" if bearer else backend.key_header
            headers[name] = f"Bearer {KEY_PLACEHOLDER}" if name == "Authorization" else KEY_PLACEHOLDER
        if not (config.api_key or config.renews_tokens) and any(holds_credential(*each) for each in given.items()):
            headers.clear()  # a placeholder beside the real credential could be rejected
        headers |= {"Content-Type": "application/json", "User-Agent": f"clawfleet/{__version__}"}
        if extra_headers := getattr(backend.load_module(), "extra_headers", None):
            headers |= extra_headers(config)
        if basic := basic_credentials(base):  # replaces a bearer key, as there is only one Authorization header
            headers["Authorization"] = f"Basic {basic}"
        return merge_headers(headers, given)


def _filled(templates: Headers, key: str | None) -> dict[str, str]:
    """The headers with the key filled in. With no key, those that need one are left out."""
    return {
        name: value.replace(KEY_PLACEHOLDER, key or "")
        for name, value in templates.items()
        if value is not None and (key or KEY_PLACEHOLDER not in value)
    }


def proxy_for(url: URL) -> str | None:
    """The environment's proxy for a URL. aiohttp's `trust_env` would also read .netrc, and skip https proxies."""
    if _is_loopback(url.host or "") or urllib.request.proxy_bypass(f"{url.host}:{url.port}"):
        return None
    proxies = urllib.request.getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _is_loopback(host: str) -> bool:
    """Whether the host is this machine. A proxy would take such a name to mean its own machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def _proxy_credentials(proxy: str | None) -> list[str]:
    try:
        return credentials_in_url(URL(proxy or ""))
    except ValueError:  # the first request reports it
        return []
