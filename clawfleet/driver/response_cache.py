"""Decides which cached replies a run may reuse, given the model that is answering now.

Two checkpoints may be served under one name at one address. So unless the config names a `revision`, replies are stored
under the server's identity, and none is reused until a fresh reply has shown which model this launch is talking to.
`engine/store/cache.py` holds the files.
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
from clawfleet.engine.vlm.checks import (
    creation_times,
    describe_server,
    flaw_of,
    served_weights,
    truncated_prompt_tokens,
)
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply, RequestInfo
from clawfleet.engine.vlm.providers.wire import finish_fault
from clawfleet.engine.vlm.secrets import is_credential_parameter
from clawfleet.utils.files import replace_unsynced

T = TypeVar("T")

_log = logging.getLogger(__name__)
_REVISION_ID = "revision"  # the server id that is used when the config names a revision
# In older caches, the key leaves out only these fields of `extra_body`, and includes any other credential.
_NOT_IN_LEGACY_KEYS = re.compile(
    r"key|token|.*(api.?key|secret|password|authorization|(access|auth|api|session).?token).*", re.IGNORECASE
)


class ServerIdentity(NamedTuple):
    model: str | None
    fingerprint: str | None
    weights: list[dict[str, Any]]
    created: list[Any]


class ServerProbe:
    """Identifies a model's server once in each launch. One request is sent for that, while the others wait."""

    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._server: asyncio.Task[ServerIdentity] | None = None
        self._sender: str | None = None  # the key of the request that is being sent
        self._ended = asyncio.Event()

    @property
    def has_reply(self) -> bool:
        return self._server is not None

    async def server(self) -> ServerIdentity | None:
        return await asyncio.shield(self._server) if self._server else None

    async def claim(self, key: str) -> bool:
        """Returns True if this request should be sent as the probe, or else False once the server is known."""
        while not self._server:
            if self._sender in (None, key):
                self._sender = key
                return True
            await self._ended.wait()
        return False

    def observe(self, key: str, reply: Reply | None) -> None:
        """Records how a request ended. A refusal or truncation that came as an HTTP error identifies no server."""
        if reply and not self._server and (reply.model or not (reply.refused or reply.truncated) or reply.text):
            self._server = asyncio.create_task(self._identify(reply))
        if self._sender and (self._server or self._sender == key):
            self._sender = None
            self._ended.set()
            self._ended = asyncio.Event()

    async def _identify(self, reply: Reply) -> ServerIdentity:
        weights, created = None, None
        if self._model.serve:
            with suppress(Fault):
                weights, created = [await describe_server(self._model)], list[Any]()
        else:
            weights, created = await asyncio.gather(served_weights(self._model), creation_times(self._model))
        if weights is None or created is None:  # unknown weights: give the server an identity that matches no other
            weights, created = [], [uuid.uuid4().hex]
        return ServerIdentity(reply.model, reply.fingerprint, [each for each in weights if each], created)


class ResponseCache:
    """One run's access to the cache. All its file operations run in order on one thread."""

    def __init__(self, folder: Path, settings: dict[str, Any], model: ModelConfig, probe: ServerProbe) -> None:
        """`settings` are the run's settings that can change an answer."""
        addresses = ["serve"] if model.serve else sorted(map(_address, model.base_urls))  # a served model's ports vary
        served_by = model.revision or [model.queue_dir, *addresses]
        self._folder, self._model, self._probe = folder, model, probe
        self._scope = {"settings": settings, "served_by": served_by}
        # Older caches have entries whose key has no server id.
        body = _legacy_body(model.extra_body or {}) or None
        legacy = settings | {"model": settings["model"] | {"extra_body": body}}
        self._legacy = CacheStore(folder, self._scope | {"settings": legacy})
        self._caches: dict[str, CacheStore] = {}  # by server id
        # Each (name, fingerprint) that has answered here has a file that holds its server id. Fingerprints that answer
        # in one launch share an id, since a provider may serve one model under several.
        self._ids_folder = folder / "servers" / _digest([served_by, model.model])
        self._ids = {path.name: _read_id(path) for path in self._ids_folder.glob("[!.]*")}
        self._probes: set[str] = set()  # requests that were sent although the cache may hold their reply
        self._files = ThreadPoolExecutor(1, "cache")
        self._failed = False

    async def get(self, info: RequestInfo) -> Reply | None:
        if not (self._model.revision or self._probe.has_reply):
            if not await self._in_thread(self._holds_any, info):
                return None
            if await self._probe.claim(key := request_key(info)):
                self._probes.add(key)
                return None
        return await self._in_thread(self._get, info, await self._probe.server())

    def is_probe(self, info: RequestInfo) -> bool:
        return bool(self._probes) and request_key(info) in self._probes

    def observe(self, info: RequestInfo, reply: Reply | None) -> None:
        if not (self._model.revision or self._probe.has_reply):
            self._probe.observe(request_key(info), reply)

    async def keep(self, info: RequestInfo, reply: Reply) -> Reply:
        """Stores a reply. A probe gets the cached reply instead of its own, so that a rerun repeats the first run."""
        server = await self._probe.server()
        if self.is_probe(info) and (cached := await self._in_thread(self._get, info, server)):
            return cached
        self._files.submit(self._put, info, reply, server)
        return reply

    def close(self) -> None:
        self._files.shutdown()

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self._files.submit(function, *args))

    def _holds_any(self, info: RequestInfo) -> bool:
        return any(cache.get(info) for cache in [self._legacy, *map(self._cache_of, set(self._ids.values()))])

    def _get(self, info: RequestInfo, server: ServerIdentity | None) -> Reply | None:
        if reply := self._cache_of(self._id_of(server)).get(info):
            return reply
        if not (reply := self._legacy.get(info)) or not self._needed_no_check(info, reply):
            return None
        if server and server.weights and not reply.fingerprint:  # nothing shows that these weights gave the reply
            return None
        theirs = server and server._replace(model=reply.model, fingerprint=reply.fingerprint)
        return reply if self._id_of(theirs) == self._id_of(server) else None

    def _needed_no_check(self, info: RequestInfo, reply: Reply) -> bool:
        """Whether a reply has no flaw that needs a check. Entries with no server id were stored without checks."""
        flawed = finish_fault(reply.finish_reason) or flaw_of(self._model, reply)
        return not (flawed or truncated_prompt_tokens(self._model, info.text_bytes, reply))

    def _put(self, info: RequestInfo, reply: Reply, server: ServerIdentity | None) -> None:
        try:
            if server:
                own = server._replace(model=reply.model, fingerprint=reply.fingerprint) if reply.model else server
                server = server if own.model == server.model else own
                for each in server, own:
                    self._register(each, self._id_of(server))
            if server or self._model.revision:
                self._cache_of(self._id_of(server)).put(info, reply)
        except OSError as error:  # the journal has the reply, so the run loses nothing
            if not self._failed:
                _log.warning("cache %s: %s; some replies are not kept there", self._folder, error.strerror)
            self._failed = True

    def _register(self, server: ServerIdentity, server_id: str) -> None:
        if (name := self._digest_of(server)) not in self._ids:
            self._ids_folder.mkdir(parents=True, exist_ok=True)
            replace_unsynced(self._ids_folder / name, server_id.encode())
            self._ids[name] = server_id

    def _id_of(self, server: ServerIdentity | None) -> str:
        return self._ids.get(name := self._digest_of(server), name) if server else _REVISION_ID

    def _digest_of(self, server: ServerIdentity) -> str:
        """The server's digest. A vendor's fingerprint is left out: it changes daily, even when the weights do not.

        So is a served model's, whose version and weights are known.
        """
        return _digest(server._replace(fingerprint=None) if self._model.at_vendor or self._model.serve else server)

    def _cache_of(self, server_id: str) -> CacheStore:
        if server_id not in self._caches:
            self._caches[server_id] = self._legacy.with_scope(self._scope | {"server": server_id})
        return self._caches[server_id]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _read_id(path: Path) -> str:
    """The server id in a file, or the file's name if it is damaged. The two are equal for the first fingerprint."""
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{32}", text := path.read_text(encoding="ascii")):
            return text
    return path.name


def _address(url: URL) -> str:
    """A base URL as the key has it: with the query, which may select a deployment, but with no credentials."""
    query = sorted((name, value) for name, value in url.query.items() if not is_credential_parameter(name, value))
    return f"{url.host}:{url.port}{url.path.rstrip('/')}{URL.build(query=query)}"


def _legacy_body(body: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _legacy_body(value) if isinstance(value, dict) else value
        for name, value in body.items()
        if not (isinstance(value, str) and _NOT_IN_LEGACY_KEYS.fullmatch(name))
    }
