"""A run's use of a response cache: which replies it may reuse, given the model that answers now.

Two checkpoints may be served under one name at one address. So unless the config names a `revision`, replies are kept
apart by what the server said of itself, and none is reused until a fresh reply has shown who answers in this launch.
"""

import asyncio
import hashlib
import json
import logging
import re
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from yarl import URL

from clawfleet.engine.store.cache import CacheStore, request_key
from clawfleet.engine.vlm.checks import creation_times, flaw_of, served_weights, truncated_prompt_tokens
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Reply, RequestInfo
from clawfleet.engine.vlm.providers.wire import finish_fault
from clawfleet.engine.vlm.secrets import is_credential_parameter
from clawfleet.utils.files import replace_unsynced

T = TypeVar("T")

_log = logging.getLogger(__name__)
_NAMED = "revision"  # stands for the server's id when the config names its weights
# Stored caches have entries whose key leaves out only these fields of `extra_body`, and hashes any other credential.
_LEFT_OUT_OF_STORED_KEYS = re.compile(
    r"key|token|.*(api.?key|secret|password|authorization|(access|auth|api|session).?token).*", re.IGNORECASE
)


class ServerIdentity(NamedTuple):
    model: str | None
    fingerprint: str | None
    weights: list[dict[str, Any]]
    created: list[Any]


class ServerProbe:
    """Finds out once in a launch who answers for a model. One request is sent for that, while the others wait."""

    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._server: asyncio.Task[ServerIdentity] | None = None
        self._sender: str | None = None  # the request that is being sent
        self._ended = asyncio.Event()

    @property
    def has_reply(self) -> bool:
        return self._server is not None

    async def server(self) -> ServerIdentity | None:
        return await asyncio.shield(self._server) if self._server else None

    async def takes(self, key: str) -> bool:
        """True if this request is the one to be sent. Otherwise it returns once the server is known."""
        while not self._server:
            if self._sender in (None, key):
                self._sender = key
                return True
            await self._ended.wait()
        return False

    def observe(self, key: str, reply: Reply | None) -> None:
        """Is told how each request ended. A refusal or a truncation that came as an error names no server."""
        if reply and not self._server and (reply.model or not (reply.refused or reply.truncated) or reply.text):
            self._server = asyncio.create_task(self._identify(reply))
        if self._sender and (self._server or self._sender == key):
            self._sender = None
            self._ended.set()
            self._ended = asyncio.Event()

    async def _identify(self, reply: Reply) -> ServerIdentity:
        weights, created = await asyncio.gather(served_weights(self._model), creation_times(self._model))
        if weights is None or created is None:  # then it is like no other
            weights, created = [], [uuid.uuid4().hex]
        return ServerIdentity(reply.model, reply.fingerprint, [each for each in weights if each], created)


class ResponseCache:
    def __init__(self, folder: Path, settings: dict[str, Any], model: ModelConfig, probe: ServerProbe) -> None:
        """`settings` are those of the run that can change an answer."""
        served_by = model.revision or [model.queue_dir, *sorted(map(_address, model.base_urls))]
        self._folder, self._model, self._probe = folder, model, probe
        self._scope = {"settings": settings, "served_by": served_by}
        # Stored caches have entries whose key has no server's id.
        body = _as_in_stored_keys(model.extra_body or {}) or None
        stored = settings | {"model": settings["model"] | {"extra_body": body}}
        self._stored = CacheStore(folder, self._scope | {"settings": stored})
        self._caches: dict[str, CacheStore] = {}  # by server id
        # A file for each name and fingerprint that has answered here holds its server's id. Fingerprints that answer
        # in one launch share an id, since a provider may serve one model under several.
        self._ids_folder = folder / "servers" / _digest([served_by, model.model])
        self._ids = {path.name: _read_id(path) for path in self._ids_folder.glob("[!.]*")}
        self._probes: set[str] = set()  # requests that were sent although the cache may hold their reply
        self._files = ThreadPoolExecutor(1, "cache")
        self._failed = False

    async def get(self, ask: RequestInfo) -> Reply | None:
        if not (self._model.revision or self._probe.has_reply):
            if not await self._in_thread(self._holds_any, ask):
                return None
            if await self._probe.takes(key := request_key(ask)):
                self._probes.add(key)
                return None
        return await self._in_thread(self._get, ask, await self._probe.server())

    def is_probe(self, ask: RequestInfo) -> bool:
        return bool(self._probes) and request_key(ask) in self._probes

    def observe(self, ask: RequestInfo, reply: Reply | None) -> None:
        if not (self._model.revision or self._probe.has_reply):
            self._probe.observe(request_key(ask), reply)

    async def keep(self, ask: RequestInfo, reply: Reply) -> Reply:
        """Gives the cached reply in place of a probe's own, so that a rerun repeats the first run."""
        server = await self._probe.server()
        if self.is_probe(ask) and (cached := await self._in_thread(self._get, ask, server)):
            return cached
        self._files.submit(self._put, ask, reply, server)
        return reply

    def close(self) -> None:
        self._files.shutdown()

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._files.submit(function, *args))

    def _holds_any(self, ask: RequestInfo) -> bool:
        return any(cache.get(ask) for cache in [self._stored, *map(self._cache_of, set(self._ids.values()))])

    def _get(self, ask: RequestInfo, server: ServerIdentity | None) -> Reply | None:
        if reply := self._cache_of(self._id_of(server)).get(ask):
            return reply
        if not (reply := self._stored.get(ask)) or not self._needed_no_check(ask, reply):
            return None
        if server and server.weights and not reply.fingerprint:  # the entry cannot show that it is of these weights
            return None
        theirs = server and server._replace(model=reply.model, fingerprint=reply.fingerprint)
        return reply if self._id_of(theirs) == self._id_of(server) else None

    def _needed_no_check(self, ask: RequestInfo, reply: Reply) -> bool:
        """Entries with no server's id were kept unchecked."""
        model = self._model
        return not (
            finish_fault(reply.finish_reason)
            or flaw_of(model, reply)
            or truncated_prompt_tokens(model, ask.text_bytes, reply)
        )

    def _put(self, ask: RequestInfo, reply: Reply, server: ServerIdentity | None) -> None:
        try:
            if server:
                own = server._replace(model=reply.model, fingerprint=reply.fingerprint) if reply.model else server
                server = server if own.model == server.model else own
                for each in server, own:
                    self._register(each, self._id_of(server))
            if server or self._model.revision:
                self._cache_of(self._id_of(server)).put(ask, reply)
        except OSError as error:  # the journal has the reply, so the run loses nothing
            if not self._failed:
                _log.warning("cache %s: %s; some replies are not kept there", self._folder, error.strerror)
            self._failed = True

    def _register(self, server: ServerIdentity, server_id: str) -> None:
        if (name := self._name_of(server)) not in self._ids:
            self._ids_folder.mkdir(parents=True, exist_ok=True)
            replace_unsynced(self._ids_folder / name, server_id.encode())
            self._ids[name] = server_id

    def _id_of(self, server: ServerIdentity | None) -> str:
        return self._ids.get(name := self._name_of(server), name) if server else _NAMED

    def _name_of(self, server: ServerIdentity) -> str:
        """A vendor changes its fingerprints from day to day, and its model's name with the weights."""
        return _digest(server._replace(fingerprint=None) if self._model.at_vendor else server)

    def _cache_of(self, server_id: str) -> CacheStore:
        if server_id not in self._caches:
            self._caches[server_id] = self._stored.with_scope(self._scope | {"server": server_id})
        return self._caches[server_id]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _read_id(path: Path) -> str:
    """If the file is damaged, its name is the id, as it is for the first fingerprint that answered."""
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{32}", text := path.read_text(encoding="ascii")):
            return text
    return path.name


def _address(url: URL) -> str:
    """The query may choose a deployment, so it counts. A credential does not: a new key keeps the old replies."""
    query = sorted((name, value) for name, value in url.query.items() if not is_credential_parameter(name, value))
    return f"{url.host}:{url.port}{url.path.rstrip('/')}{URL.build(query=query)}"


def _as_in_stored_keys(body: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _as_in_stored_keys(value) if isinstance(value, dict) else value
        for name, value in body.items()
        if not (isinstance(value, str) and _LEFT_OUT_OF_STORED_KEYS.fullmatch(name))
    }
