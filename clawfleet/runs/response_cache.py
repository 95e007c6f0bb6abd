"""Which replies in a response cache a run may reuse."""

import re
from pathlib import Path
from typing import Any

from yarl import URL

from clawfleet.engine.store.cache import Cache
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.secrets import is_credential_parameter
from clawfleet.engine.vlm.wire import finish_fault

# Stored caches have entries whose key leaves out only these fields of `extra_body`, and hashes any other credential.
_LEFT_OUT_OF_STORED_KEYS = re.compile(
    r"key|token|.*(api.?key|secret|password|authorization|(access|auth|api|session).?token).*", re.IGNORECASE
)


def open_cache(folder: Path, settings: dict[str, Any], model: ModelConfig) -> Cache:
    """`settings` are those of the run that can change an answer.

    Two servers may give one name to different weights, so the address counts unless a revision says which.
    """
    served_by = model.revision or [model.queue_dir, *sorted(map(_address, model.base_urls))]
    scope = {"settings": settings, "served_by": served_by}
    stored = settings["model"] | {"extra_body": _as_in_stored_keys(model.extra_body or {}) or None}
    fallback = (
        Cache(folder, scope | {"settings": settings | {"model": stored}}) if stored != settings["model"] else None
    )
    return _RunCache(folder, scope, fallback)


class _RunCache(Cache):
    """Also finds the replies that were stored under a second scope, and passes over a fault that was stored as one."""

    def __init__(self, folder: Path, scope: dict[str, Any], fallback: Cache | None) -> None:
        super().__init__(folder, scope)
        self._fallback = fallback

    def get(self, ask: Ask) -> Reply | None:
        reply = super().get(ask) or (self._fallback.get(ask) if self._fallback else None)
        return None if reply and not reply.refused and finish_fault(reply.finish_reason) else reply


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
