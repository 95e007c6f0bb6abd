"""Where a model's requests go, and what they bear."""

import re
from urllib.parse import quote

from yarl import URL

from clawfleet import __version__
from clawfleet.engine.vlm.anthropic import api_version
from clawfleet.engine.vlm.backends import BACKENDS
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.environment import how_to_give_a_key
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.network import proxy_for
from clawfleet.engine.vlm.secrets import Redactor, basic_credentials, credentials_in_url, looks_like_key

_VERSION = re.compile(r"v\d+\w*")


class Endpoint:
    """One of the base URLs of a model."""

    def __init__(self, config: ModelConfig, base: URL) -> None:
        backend = BACKENDS[config.backend]
        root = base.raw_path.rstrip("/")
        last = root.rpartition("/")[2]
        if backend.version and last != backend.version and not (config.base_url and _VERSION.fullmatch(last)):
            root += f"/{backend.version}"
        query = base.query.copy()
        if config.backend == "azure_openai":
            query["api-version"] = config.api_version or ""

        self.root, self._base = root, base.with_user(None).with_query(query)
        self.url = self.at(root + backend.path.format(model=quote(config.model.removeprefix("models/"), safe="")))
        self.free_urls = self.at(f"{root}/models"), self.at(root.removesuffix("/v1") + "/health")  # never billed
        self.proxy = proxy_for(self.url)

        known = {*config.secrets, *_keys_in_path(config, base), *_proxy_credentials(self.proxy)}
        known |= {value for value in base.query.values() if looks_like_key(value) and value not in config.model}
        self._config, self._redactor = config, Redactor(known)
        # A message can do without the rest of the query too, whereas a reply has to stay as it was given.
        self.secrets = known | {base.raw_query_string, *(value for value in base.query.values() if len(value) >= 8)}

        key = config.api_key.get_secret_value() if config.api_key else ""
        scheme = "Bearer " if backend.key_header == "Authorization" else ""
        self.headers = {
            backend.key_header: scheme + (key or "EMPTY"),
            "Content-Type": "application/json",
            "User-Agent": f"clawfleet/{__version__}",
        }
        if config.backend == "anthropic":
            self.headers["anthropic-version"] = api_version(config)
        if basic := basic_credentials(base):  # it takes a bearer key's place: there is one Authorization header
            self.headers["Authorization"] = f"Basic {basic}"

    def at(self, path: str) -> URL:
        """Another path on the same server, already encoded."""
        return self._base.with_path(path, encoded=True).with_query(self._base.query)

    def public(self, address: URL | str) -> str:
        """An address on this server as it may be shown or recorded: with no query, and no key in its path."""
        text: str = self._redactor.data(str(address).partition("?")[0])
        return text

    def public_fault(self, fault: Fault, url: URL | None = None) -> Fault:
        """The fault of a request to `url`, or else for a reply, with a message that is fit to be shown."""
        shown = fault.at(self.public(url or self.url), self.secrets)
        if fault.kind == "auth" and not self._config.api_key:
            return shown.saying(f"{shown.message}; no key was sent: {how_to_give_a_key(self._config)}")
        return shown

    def public_reply(self, reply: Reply) -> Reply:
        """With any secret masked that the server has echoed, since the journal and the cache keep replies."""
        return Reply(**{name: self._redactor.data(value) for name, value in vars(reply).items()})


def _keys_in_path(config: ModelConfig, base: URL) -> list[str]:
    """Some gateways take a key as a segment of the path."""
    return [part for part in base.parts if looks_like_key(part) and part not in config.model]


def _proxy_credentials(proxy: str | None) -> list[str]:
    try:
        return credentials_in_url(URL(proxy or ""))
    except ValueError:  # the first request reports it
        return []
