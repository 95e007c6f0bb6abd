"""Which model a server serves: whether it is the one that the config names, and what tells its weights apart."""

import asyncio
import re
from collections.abc import Iterator
from typing import Any

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.transport import Transport
from clawfleet.engine.vlm.wire import Json

_TAG = r"[-:]latest|:(free|nitro|floor)|\.gguf"  # says nothing of the weights
_MONTH = "(0[1-9]|1[0-2])"
_SNAPSHOT = rf"[-@_](20\d\d-?\d\d-?\d\d|{_MONTH}-?(0[1-9]|[12]\d|3[01])|2[3-9]{_MONTH}|00\d|preview|v\d:\d)"
_LONGEST_NAME = 500
_WEIGHTS_FIELDS = ("root", "parent", "meta", "digest")  # vLLM's and SGLang's; llama.cpp's; Ollama's


def same_model(named: str, served: str) -> bool:
    """Whether `served` is `named` or a snapshot of it, but for punctuation, and an owner or folder that one lacks."""
    *_, ours = _stems(named, _TAG)
    return any(ours[-len(theirs) :] == theirs[-len(ours) :] for theirs in _stems(served, f"{_TAG}|{_SNAPSHOT}"))


async def listings(model: ModelConfig) -> list[list[Json] | None]:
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
    return all(_entries_of(model, listed or []) for listed in await listings(model))


async def weights_of(model: ModelConfig) -> list[Json] | None:
    """What each endpoint's list of models says of the named model's weights. None if one of them did not answer."""
    entries = await _own_entries(model)
    return entries and [{key: entry[key] for key in _WEIGHTS_FIELDS if entry.get(key)} for entry in entries]


async def creation_times(model: ModelConfig) -> list[Any] | None:
    """Ollama's tell a model from one that has taken its name. vLLM's are the present time, and are left out."""
    if not (first := await _own_entries(model)):
        return first
    if not any(entry.get("created") for entry in first):
        return []
    await asyncio.sleep(1.1)
    if (second := await _own_entries(model)) is None:
        return None
    return [a.get("created") for a, b in zip(first, second, strict=False) if a.get("created") == b.get("created")]


async def _own_entries(model: ModelConfig) -> list[Json] | None:
    if model.at_vendor or model.backend in ("azure_openai", "filesystem_queue"):
        return []
    entries = []
    for listed in await listings(model):
        if listed is None:
            return None
        entries += _entries_of(model, listed) or (listed if len(listed) == 1 else [])
    return entries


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
