"""Which model a server serves: whether it is the one that the config names, and what tells its weights apart."""

import asyncio
import re
import time
from collections.abc import Iterator
from typing import Any

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.transport import Transport
from clawfleet.engine.vlm.wire import Json

_TAG = r"[-:]latest|:(free|nitro|floor)|\.gguf"  # says nothing of the weights
_SNAPSHOT = r"[-@_](20\d\d-?\d\d-?\d\d|\d\d-?\d\d|00\d|preview|v\d:\d)"
_LONGEST_NAME = 500
_WEIGHTS_FIELDS = ("root", "parent", "meta", "digest")  # vLLM's and SGLang's; llama.cpp's; Ollama's
_RECENT_S = 3600


def same_model(named: str, served: str) -> bool:
    """Whether `served` is `named` or a snapshot of it, but for punctuation, and an owner or folder that one lacks."""
    *_, ours = _stems(named, _TAG)
    return any(ours[-len(theirs) :] == theirs[-len(ours) :] for theirs in _stems(served, f"{_TAG}|{_SNAPSHOT}"))


async def listings(model: ModelConfig) -> list[list[Json]]:
    """For each endpoint, the entries of its list of models."""
    transport = Transport(model)
    try:
        return await asyncio.gather(*map(transport.listed_models, range(model.endpoint_count)))
    finally:
        await transport.close()


async def is_named_model(model: ModelConfig, served: str) -> bool:
    """`served` is the name in a reply. Another name is accepted if the server lists the config's, as an alias."""
    if model.at_vendor or model.backend in ("azure_openai", "filesystem_queue") or same_model(model.model, served):
        return True
    return all(_entries_of(model, listed) for listed in await listings(model))


async def weights_of(model: ModelConfig) -> list[dict[str, Any]]:
    """What each endpoint's list of models says of the named model's weights."""
    if model.at_vendor or model.backend == "filesystem_queue":
        return []
    found = []
    for listed in await listings(model):
        for entry in _entries_of(model, listed) or listed[:1]:
            created = entry.get("created")  # vLLM and llama.cpp give the present time
            is_old = isinstance(created, int) and abs(int(time.time()) - created) > _RECENT_S
            found.append({key: entry.get(key) for key in _WEIGHTS_FIELDS} | {"created": created if is_old else None})
    return found


def _entries_of(model: ModelConfig, listed: list[Json]) -> list[Json]:
    return [entry for entry in listed if same_model(model.model, str(entry.get("id") or entry.get("name")))]


def _stems(name: str, suffix: str) -> Iterator[list[str]]:
    """The name's parts, and then the same without each such suffix in turn."""
    name = name[-_LONGEST_NAME:].lower().strip().strip("/").removeprefix("models/")
    while True:
        yield [re.sub(r"[\W_]", "", part) for part in name.split("/")]
        if not (found := re.search(f"({suffix})$", name)):
            return
        name = name[: found.start()]
