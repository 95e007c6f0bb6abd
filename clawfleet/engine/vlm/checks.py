"""Waiting for a model server that is still starting.

Which model a server serves: whether it is the one that the config names, and what tells its weights apart.

Tells a model's own bad answers from those of a broken set-up or an outage, before any is recorded or cached.

A refusal, or an empty or cut-off reply, proves nothing by itself. It is held back until a further request, a check,
shows that the model answers others. If none does, the model is stopped, and nothing of it has been scored.
"""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, Literal, Protocol

import numpy as np

from clawfleet.engine.agent.parsers import begins_with_object
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import RETRIED_KINDS, Fault
from clawfleet.engine.vlm.messages import CHECK_STAGE, Image, Reply, Request, RequestContext, RequestInfo
from clawfleet.engine.vlm.providers.wire import Json
from clawfleet.engine.vlm.retry import RetryingClient, retry_wait
from clawfleet.engine.vlm.transport import Transport
from clawfleet.engine.vlm.usage import billed_usage
from clawfleet.engine.vlm.usage import read_count as count_in
from clawfleet.engine.world.camera import EGO_SIZE, encode_png

POLL_S = 1.0
_PROBE_S = 5.0


async def wait_until_ready(config: ModelConfig, seconds: float, say: Callable[[str], None]) -> Fault | None:
    """Waits for every base URL, for about `seconds` at most. The fault says why none is ready."""
    if config.backend == "filesystem_queue":
        return None  # its requests wait for their worker
    transport, deadline = Transport(config), time.monotonic() + seconds

    async def wait(index: int) -> Fault | None:
        said = False
        while (fault := await transport.probe(index, _PROBE_S)) and fault.kind in RETRIED_KINDS:
            if (left_s := deadline - time.monotonic()) <= 0:
                return Fault(fault.kind, f"{fault.message}; still not ready after {seconds:g} s")
            if not said:
                say(f"Waiting up to {seconds:g} s for {fault.message}")
                said = True
            await asyncio.sleep(min(POLL_S, left_s))
        return fault

    try:
        faults = await asyncio.gather(*map(wait, range(config.endpoint_count)))
    finally:
        await transport.close()
    if all(faults):
        return faults[0]
    for fault in filter(None, faults):
        say(f"Not waiting any longer for {fault.message}")
    return None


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


async def served_weights(model: ModelConfig) -> list[Json] | None:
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


Flaw = Literal["refused", "cut_off", "only_reasoning", "empty"]
SampleRequest = Callable[[int, Image], Request]  # a typical request of the run, by its number and with that image

_MOST_BYTES_PER_TOKEN = 10  # English has about 4
_SHORT_TEXT_BYTES = 2000  # the count of a shorter text says too little
_FIRST_CHECKS = 4  # that must all fail before a model that has not answered yet is stopped
_FIRST_REQUESTS, _FIRST_WAIT_S = 32, 60.0  # so many are sent before the first answer; the others wait for that long

_NEUTRAL_TEXT = "Name the two colours of the image, in JSON."

_BROKEN: dict[Flaw, str] = {
    "refused": "was a refusal; check the provider's content filter and the account",
    "cut_off": "was cut off; raise max_tokens, or lower the reasoning budget",
    "only_reasoning": "had its text in the reasoning field and no content; check the server's reasoning parser",
    "empty": "was empty; check the server's chat template and reasoning parser, and max_tokens",
}


class RunHooks(Protocol):
    """What the checks need of the driver."""

    async def keep(self, ask: RequestInfo, reply: Reply) -> Reply:
        """Caches an accepted reply, and gives the one to use."""

    def stop(self, cause: str) -> None: ...


def flaw_of(model: ModelConfig, reply: Reply) -> Flaw | None:
    """Why the reply does not show that the set-up works. Prose does, and so does a whole object before a cut."""
    if reply.refused:
        return "refused"
    if reply.truncated:
        whole = "cut_off" in model.skip_checks or begins_with_object(reply.text)
        return None if whole else "cut_off"
    return None if reply.text.strip() else "only_reasoning" if reply.only_reasoning else "empty"


def truncated_prompt_tokens(model: ModelConfig, text_bytes: int, reply: Reply) -> int | None:
    """The tokens that the server counted, if they are too few for the prompt's text."""
    usage = billed_usage(reply.usage)
    if not usage or text_bytes < _SHORT_TEXT_BYTES or "prompt_length" in model.skip_checks:
        return None
    # Some gateways count the cached tokens apart from the others.
    details = (reply.usage or {}).get("prompt_tokens_details")
    apart = [count_in(reply.usage, key) for key in ("cache_read_input_tokens", "cache_creation_input_tokens")]
    tokens = usage.input_tokens + sum(filter(None, [*apart, count_in(details, "cached_tokens")]))
    return usage.input_tokens if tokens * _MOST_BYTES_PER_TOKEN < text_bytes else None


class CheckedClient:
    """Serves one run's episodes in one process."""

    def __init__(
        self, client: RetryingClient, model: ModelConfig, run: RunHooks, sample: SampleRequest | None, caching: bool
    ) -> None:
        """With no `sample`, a check that cannot repeat an answered request is made from the doubted one."""
        self._client, self._model, self._run, self._sample, self._caching = client, model, run, sample, caching
        self._answered: Request | None = None  # the latest request whose reply had no flaw
        self._answered_at = -np.inf
        self._names: dict[str, asyncio.Task[bool]] = {}  # that replies gave: whether each is the named model's
        self._checking = asyncio.Lock()
        self._passed_at = self._outage_ended_at = -np.inf  # when the latest such check was sent
        self._asked = self._waiting = 0
        self._proved = asyncio.Event()  # there has been an answer, or a reason not to wait for one
        self._idle = asyncio.Event()

    async def ask(self, request: Request, context: RequestContext) -> Reply:
        await self._wait_for_first_answer()
        faults: list[str] = []
        try:
            while True:
                asked_at = time.monotonic()
                reply = await self._ask_once(request, context, asked_at)
                flaw = None if reply.reused else flaw_of(self._model, reply)
                if not flaw or await self._is_models_doing(flaw, request, context, asked_at):
                    break
                faults += [*reply.faults, "transient"]
        finally:
            self._proved.set()
        if self._caching and not reply.reused:
            reply = await self._run.keep(RequestInfo.of(request, context), reply)
        return replace(reply, faults=[*faults, *reply.faults]) if faults else reply

    async def close(self) -> None:
        await self._client.close()

    async def _wait_for_first_answer(self) -> None:
        """A broken set-up then costs a few calls, and not one for each live episode."""
        self._asked += 1
        if self._asked > _FIRST_REQUESTS and not (self._proved.is_set() or self._model.batch):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._proved.wait(), _FIRST_WAIT_S)
            self._proved.set()

    async def _ask_once(self, request: Request, context: RequestContext, asked_at: float) -> Reply:
        """If the provider rejects the request without saying why, a check shows whether it rejects all."""
        try:
            return await self._send(request, context)
        except Fault as fault:
            if not fault.maybe_request_specific:
                raise
            received_at = time.monotonic()
            await self._rest_of_batch(asked_at)
            async with self._checking:
                if self._needs_check(asked_at, received_at):  # if this is rejected too, the gate stops the model
                    neutral: Request = (_NEUTRAL_TEXT, *(part for part in request if isinstance(part, Image)))
                    await self._send_check(neutral, context, 0, new_image=True)
            raise Fault("request", f"{fault.message}; other requests are accepted") from None

    async def _is_models_doing(self, flaw: Flaw, request: Request, context: RequestContext, asked_at: float) -> bool:
        """False if the reply came during an outage that has passed, so that the request must be sent again."""
        received_at = time.monotonic()
        await self._rest_of_batch(asked_at)
        async with self._checking:
            if not self._answered or (flaw != "cut_off" and self._needs_check(asked_at, received_at)):
                await self._check_until_answered(flaw, request, context)
        return flaw == "cut_off" or self._outage_ended_at < asked_at

    def _needs_check(self, asked_at: float, received_at: float) -> bool:
        """Requests that were sent earlier show nothing, as answers are slower than refusals. A batch has no order."""
        return self._answered_at < asked_at if self._model.batch else self._passed_at < received_at

    async def _check_until_answered(self, flaw: Flaw, request: Request, context: RequestContext) -> None:
        model, began, outage = self._model, time.monotonic(), False
        new_image = flaw != "cut_off" or not self._sample  # a model thinks for less long about a plain one
        for tries in count():
            sent_at = time.monotonic()
            found = flaw_of(model, await self._send_check(request, context, tries, new_image))
            if self._answered and found in (None, "cut_off"):
                self._passed_at = sent_at
                self._outage_ended_at = sent_at if outage else self._outage_ended_at
                return
            outage |= found != "cut_off"
            if not self._answered:
                if model.batch or tries + 1 == _FIRST_CHECKS:
                    await self._others(began, _FIRST_WAIT_S)
                    if not self._answered:
                        raise self._stop(f"every reply so far {_BROKEN[flaw]}")
            elif (left_s := began + model.retry_deadline_s - time.monotonic()) <= 0:
                period = f"for {model.retry_deadline_s:g} s (retry_deadline_s)"
                raise self._stop(f"{period}, even to requests that it had answered, every reply {_BROKEN[flaw]}")
            else:
                await asyncio.sleep(min(retry_wait(tries, None), left_s))

    async def _send_check(self, request: Request, context: RequestContext, tries: int, new_image: bool) -> Reply:
        """An answered request and a made-up one take turns, in case the former was answered only by chance."""
        if self._answered and tries % 2 == 0:
            check = self._answered
        else:
            check = tuple(_plain_image(tries) if new_image and isinstance(part, Image) else part for part in request)
            if self._sample and isinstance(image := check[-1], Image):
                check = self._sample(tries, image)
        return await self._send(check, replace(context, stage=CHECK_STAGE, attempt=tries))

    async def _send(self, request: Request, context: RequestContext) -> Reply:
        self._waiting += 1
        self._idle.clear()
        try:
            reply = await self._client.ask(request, context)
            if not reply.reused:
                await self._check_server(request, reply)
                if not flaw_of(self._model, reply):
                    self._answered, self._answered_at = request, time.monotonic()
            return reply
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._idle.set()

    async def _rest_of_batch(self, asked_at: float) -> None:
        """Its other replies are evidence that costs nothing, whereas a check may take a day."""
        if self._model.batch:
            await self._others(asked_at, np.inf)

    async def _others(self, since: float, most_s: float) -> None:
        """Waits until the other requests have ended, or one of them has been answered since that time."""
        deadline = time.monotonic() + most_s
        while self._waiting and self._answered_at < since and time.monotonic() < deadline:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._idle.wait(), 1.0)

    async def _check_server(self, request: Request, reply: Reply) -> None:
        """Stops the model for the faults that one reply is enough to show."""
        model, name = self._model, reply.model
        text_bytes = sum(len(part.encode(errors="replace")) for part in request if isinstance(part, str))
        if tokens := truncated_prompt_tokens(model, text_bytes, reply):
            raise self._stop(
                f"the server counted {tokens:,} tokens for a prompt of {text_bytes:,} bytes, so it has shortened it; "
                'raise its context length, or if it only counts wrongly, set "skip_checks": ["prompt_length"]'
            )
        if name and "model_name" not in model.skip_checks:
            if name not in self._names:
                self._names[name] = asyncio.create_task(is_named_model(model, name))
            if not await asyncio.shield(self._names[name]):
                raise self._stop(
                    f"the model config names {model.model}, but the server answers as {name[:200]}; serve the former "
                    'or name the latter, or if they are one model, set "skip_checks": ["model_name"]'
                )

    def _stop(self, cause: str) -> Fault:
        self._run.stop(cause)
        return Fault("config", cause)


def _plain_image(seed: int) -> Image:
    """A wall above a floor, each of one pale colour."""
    colours = np.random.default_rng(seed).integers(120, 230, (2, 1, 3), np.uint8)
    return Image(encode_png(colours.repeat(EGO_SIZE // 2, axis=0).repeat(EGO_SIZE, axis=1)))
