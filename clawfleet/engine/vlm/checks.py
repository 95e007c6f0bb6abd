"""Checks a model's set-up: that its server is up, that it serves the named model, and that bad replies are genuine.

A refusal, or an empty or truncated reply, may come from the model, but also from a broken set-up or an outage.
`CheckedClient` holds such a reply back until one more request, a check, shows that the model answers others. If none
does, the model is stopped before the reply is recorded, cached or scored.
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
from clawfleet.engine.vlm.faults import CONTEXT_FULL_REASONS, RETRIED_KINDS, Fault, finish_name
from clawfleet.engine.vlm.messages import (
    CHECK_STAGE,
    Image,
    Reply,
    Request,
    RequestContext,
    RequestInfo,
    is_conversation,
    prompt_of,
)
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.providers.wire import Json, as_object, parse_body
from clawfleet.engine.vlm.retry import RetryingClient, retry_wait
from clawfleet.engine.vlm.secrets import Redactor
from clawfleet.engine.vlm.transport import HttpResponse, Transport
from clawfleet.engine.vlm.usage import billed_usage, read_count
from clawfleet.engine.world.camera import EGO_SIZE, encode_png

Flaw = Literal["refused", "cut_off", "only_reasoning", "empty", "no_tool_call"]
SampleRequest = Callable[[int, Image], Request]  # builds the run's nth sample request around an image

_MAX_BYTES_PER_TOKEN = 10  # English averages about 4
_SHORT_TEXT_BYTES = 2000  # a shorter prompt's token count is too noisy to judge
_FIRST_CHECKS = 4  # failed checks after which a model that has never answered is stopped
_FIRST_REQUESTS, _FIRST_WAIT_S = 32, 60.0  # before the first answer, send this many; the rest wait this long

_NEUTRAL_TEXT = "Name the two colours of the image, in JSON."

_ADVICE: dict[Flaw, str] = {
    "refused": "was a refusal; check the provider's content filter and the account",
    "cut_off": "was cut off; raise max_tokens, or lower the reasoning budget",
    "only_reasoning": "had its text in the reasoning field and no content; check the server's reasoning parser",
    "empty": "was empty; check the server's chat template and reasoning parser, and max_tokens",
    "no_tool_call": "called no tool; check that the model takes tools, and the server's tool-call parser",
}

POLL_S = 1.0
_PROBE_S = 5.0

_TAG = r"[-:]latest|:(free|nitro|floor)|\.gguf"  # suffixes that do not change the weights
_MONTH = "(0[1-9]|1[0-2])"
_SNAPSHOT = rf"[-@_](20\d\d-?\d\d-?\d\d|{_MONTH}-?(0[1-9]|[12]\d|3[01])|2[3-9]{_MONTH}|00\d|preview|v\d:\d)"
_MAX_NAME_CHARS = 500
_WEIGHTS_FIELDS = ("root", "parent", "meta", "digest")  # root and parent: vLLM, SGLang; llama.cpp; Ollama
# Where vLLM, llama.cpp, SGLang and older SGLang give their version.
_VERSIONS = {"/version": "version", "/props": "build_info", "/server_info": "version", "/get_server_info": "version"}


class RunHooks(Protocol):
    """What `CheckedClient` needs from the driver."""

    async def keep(self, info: RequestInfo, reply: Reply) -> Reply:
        """Caches an accepted reply, and returns the reply to use."""

    def stop(self, cause: str) -> None: ...


def flaw_of(model: ModelConfig, reply: Reply, request: Request = ()) -> Flaw | None:
    """What in a reply could point to a broken set-up, or None.

    Prose passes unless the request offers tools, and so does a whole object before a cut.
    """
    if reply.refused:
        return "refused"
    if reply.truncated:
        whole = "cut_off" in model.skip_checks or begins_with_object(reply.text)
        return None if whole else "cut_off"
    if reply.tool_calls:
        return None
    if not reply.text.strip():
        return "only_reasoning" if reply.only_reasoning else "empty"
    return "no_tool_call" if is_conversation(request) else None


def truncated_prompt_tokens(model: ModelConfig, text_bytes: int, reply: Reply) -> int | None:
    """The input tokens that the server counted, if so few that it must have truncated the prompt."""
    usage = billed_usage(reply.usage)
    if not usage or text_bytes < _SHORT_TEXT_BYTES or "prompt_length" in model.skip_checks:
        return None
    # Some gateways do not include cached tokens in the input count.
    details = (reply.usage or {}).get("prompt_tokens_details")
    cached = [read_count(reply.usage, key) for key in ("cache_read_input_tokens", "cache_creation_input_tokens")]
    tokens = usage.input_tokens + sum(filter(None, [*cached, read_count(details, "cached_tokens")]))
    return usage.input_tokens if tokens * _MAX_BYTES_PER_TOKEN < text_bytes else None


class CheckedClient:
    """Wraps a `RetryingClient`, and passes on only replies that are the model's own. One per run and process."""

    def __init__(
        self, client: RetryingClient, model: ModelConfig, run: RunHooks, sample: SampleRequest | None, caching: bool
    ) -> None:
        """Without `sample`, a check that cannot repeat an answered request is built from the suspect request."""
        self._client, self._model, self._run, self._sample, self._caching = client, model, run, sample, caching
        self._answered: Request | None = None  # the latest request whose reply had no flaw
        self._answered_at = -np.inf
        self._names: dict[str, asyncio.Task[bool]] = {}  # for each model name in a reply: is it the right model?
        self._checking = asyncio.Lock()
        self._passed_at = self._outage_ended_at = -np.inf  # when the last check with each result was sent
        self._asked = self._waiting = 0
        self._first_answer = asyncio.Event()  # set by the first answer, or when there is no point in waiting for one
        self._idle = asyncio.Event()

    async def ask(self, request: Request, context: RequestContext) -> Reply:
        await self._wait_for_first_answer()
        faults: list[str] = []
        try:
            while True:
                asked_at = time.monotonic()
                reply = await self._ask_once(request, context, asked_at)
                flaw = None if reply.reused else flaw_of(self._model, reply, request)
                if not flaw or await self._is_genuine(flaw, request, context, asked_at):
                    break
                faults += [*reply.faults, "transient"]
        finally:
            self._first_answer.set()
        if self._caching and not reply.reused:
            reply = await self._run.keep(RequestInfo.of(request, context), reply)
        return replace(reply, faults=[*faults, *reply.faults]) if faults else reply

    async def close(self) -> None:
        await self._client.close()

    async def _wait_for_first_answer(self) -> None:
        """Limits requests until one is answered, so that a broken set-up costs a few calls, not one per episode."""
        self._asked += 1
        if self._asked > _FIRST_REQUESTS and not (self._first_answer.is_set() or self._model.batch):
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._first_answer.wait(), _FIRST_WAIT_S)
            self._first_answer.set()

    async def _ask_once(self, request: Request, context: RequestContext, asked_at: float) -> Reply:
        """Sends the request. After an unexplained rejection, a check shows whether all requests are rejected."""
        try:
            return await self._send(request, context)
        except Fault as fault:
            if not fault.maybe_request_specific:
                raise
            received_at = time.monotonic()
            await self._wait_for_batch(asked_at)
            async with self._checking:
                if self._needs_check(asked_at, received_at):  # if this is rejected too, the model is stopped
                    neutral: Request = (_NEUTRAL_TEXT, *(part for part in request if isinstance(part, Image)))
                    await self._send_check(neutral, context, 0, new_image=True)
            raise Fault("request", f"{fault.message}; other requests are accepted") from None

    async def _is_genuine(self, flaw: Flaw, request: Request, context: RequestContext, asked_at: float) -> bool:
        """Whether a flawed reply is the model's own. False if it came during an outage, and must be asked for again."""
        received_at = time.monotonic()
        await self._wait_for_batch(asked_at)
        async with self._checking:
            if not self._answered or (flaw != "cut_off" and self._needs_check(asked_at, received_at)):
                await self._check_until_answered(flaw, request, context)
        return flaw == "cut_off" or self._outage_ended_at < asked_at

    def _needs_check(self, asked_at: float, received_at: float) -> bool:
        """Whether a new check is needed to show that the model was answering when a flawed reply arrived.

        Requests sent before then prove nothing, since answers take longer than refusals. In a batch, which has no
        order, any answer since the request will do.
        """
        return self._answered_at < asked_at if self._model.batch else self._passed_at < received_at

    async def _check_until_answered(self, flaw: Flaw, request: Request, context: RequestContext) -> None:
        model, began, outage = self._model, time.monotonic(), False
        # A plain image makes a model think less, which could hide a cut-off.
        new_image = flaw != "cut_off" or not self._sample
        for tries in count():
            sent_at = time.monotonic()
            found = flaw_of(model, await self._send_check(request, context, tries, new_image), request)
            if self._answered and found in (None, "cut_off"):
                self._passed_at = sent_at
                self._outage_ended_at = sent_at if outage else self._outage_ended_at
                return
            # A model may answer a check in prose by chance, so that counts as an outage only if it goes on.
            outage |= tries + 1 >= _FIRST_CHECKS if found == "no_tool_call" else found != "cut_off"
            if not self._answered:
                if model.batch or tries + 1 == _FIRST_CHECKS:
                    await self._wait_for_others(began, _FIRST_WAIT_S)
                    if not self._answered:
                        raise self._stop(f"every reply so far {_ADVICE[flaw]}")
            elif (left_s := began + model.retry_deadline_s - time.monotonic()) <= 0:
                period = f"for {model.retry_deadline_s:g} s (retry_deadline_s)"
                raise self._stop(f"{period}, even to requests that it had answered, every reply {_ADVICE[flaw]}")
            else:
                await asyncio.sleep(min(retry_wait(tries, None), left_s))

    async def _send_check(self, request: Request, context: RequestContext, tries: int, new_image: bool) -> Reply:
        """Alternates between an answered request and a synthetic one, in case the former succeeded by chance."""
        if self._answered and tries % 2 == 0:
            check = self._answered
        else:
            check = tuple(_plain_image(tries) if new_image and isinstance(part, Image) else part for part in request)
            if self._sample and (images := [part for part in check if isinstance(part, Image)]):
                check = self._sample(tries, images[-1])
        return await self._send(check, replace(context, stage=CHECK_STAGE, attempt=tries))

    async def _send(self, request: Request, context: RequestContext) -> Reply:
        self._waiting += 1
        self._idle.clear()
        try:
            reply = await self._client.ask(request, context)
            if is_conversation(request) and finish_name(reply.finish_reason) in CONTEXT_FULL_REASONS:
                raise Fault("request", "the conversation has filled the model's context; raise that, or lower --images")
            if not reply.reused:
                await self._check_server(request, reply)
                if not flaw_of(self._model, reply, request):
                    self._answered, self._answered_at = request, time.monotonic()
            return reply
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._idle.set()

    async def _wait_for_batch(self, asked_at: float) -> None:
        """Waits for the batch's other replies, which are free evidence, whereas a check may take a day."""
        if self._model.batch:
            await self._wait_for_others(asked_at, np.inf)

    async def _wait_for_others(self, since: float, max_s: float) -> None:
        """Waits until all other requests have ended, or one has been answered after `since`."""
        deadline = time.monotonic() + max_s
        while self._waiting and self._answered_at < since and time.monotonic() < deadline:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._idle.wait(), 1.0)

    async def _check_server(self, request: Request, reply: Reply) -> None:
        """Stops the model if this one reply shows that the server truncates prompts or serves another model."""
        model, name = self._model, reply.model
        text_bytes = len(prompt_of(request).encode(errors="replace"))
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
    """A synthetic view: a wall above a floor, each in one pale colour."""
    colours = np.random.default_rng(seed).integers(120, 230, (2, 1, 3), np.uint8)
    return Image(encode_png(colours.repeat(EGO_SIZE // 2, axis=0).repeat(EGO_SIZE, axis=1)))


class OtherModelServed(Fault):
    """A server is up but does not list the config's model, though it may yet be replaced by one that does."""


def each_endpoint(model: ModelConfig) -> list[ModelConfig]:
    """A config for each of the model's base URLs."""
    urls = model.base_url if isinstance(model.base_url, tuple) else (model.base_url,)
    return [model.model_copy(update={"base_url": url}) for url in urls]


async def get_from_root(transport: Transport, path: str) -> HttpResponse:
    """Gets a path beside the first endpoint's `/v1`. May raise a `Fault`."""
    endpoint = transport.endpoints[0]
    url = endpoint.at(endpoint.root.removesuffix("/v1") + path)
    return await transport.exchange("GET", url, 0)


async def probe_model(model: ModelConfig, transport: Transport) -> Fault | None:
    """Returns None if the model's one endpoint is up, and either lists the model or has no list to check."""
    if (fault := await transport.probe(0, _PROBE_S)) or is_vendor_service(model) or "model_name" in model.skip_checks:
        return fault
    endpoint = transport.endpoints[0]
    try:
        response = await transport.exchange("GET", endpoint.health_urls[0], 0)
    except Fault as failure:
        return failure
    document = parse_body(response.body)
    if not isinstance(listed := document.get("data", document.get("models")), list) or document.get("has_more"):
        return None
    entries = [*map(as_object, listed)]
    # The simulated provider answers to any name.
    if _entries_of(model, entries) or any(entry.get("owned_by") == "clawfleet" for entry in entries):
        return None
    names = ", ".join(str(entry.get("id") or entry.get("name")) for entry in entries[:3])
    advice = 'if it answers to that name anyway, set "skip_checks": ["model_name"]'
    message = endpoint.public_fault(
        Fault("transient", f"it lists {names[:200] or 'no model'}"), endpoint.health_urls[0]
    )
    kind = OtherModelServed if entries else Fault
    return kind("transient", f"{message}, and not {model.model}; {advice}")


async def wait_until_ready(config: ModelConfig, seconds: float, say: Callable[[str], None]) -> Fault | None:
    """Waits up to about `seconds` for every base URL to serve the model. Returns a fault if none did."""
    if config.backend == "filesystem_queue":
        return None  # queued requests simply wait for a worker
    deadline = time.monotonic() + seconds

    async def wait(endpoint: ModelConfig) -> Fault | None:
        announced = set()
        async with Transport(endpoint) as transport:
            while (fault := await probe_model(endpoint, transport)) and fault.kind in RETRIED_KINDS:
                if (left_s := deadline - time.monotonic()) <= 0:
                    return Fault(fault.kind, f"{fault.message}; still not ready after {seconds:g} s")
                if type(fault) not in announced:
                    say(f"Waiting up to {seconds:g} s for {fault.message}")
                    announced.add(type(fault))
                await asyncio.sleep(min(POLL_S, left_s))
        return fault

    faults = await asyncio.gather(*map(wait, each_endpoint(config)))
    if all(faults):
        return faults[0]
    for fault in filter(None, faults):
        say(f"Not waiting any longer for {fault.message}")
    return None


def same_model(named: str, served: str) -> bool:
    """Whether `served` is `named` or a snapshot of it, ignoring punctuation and an owner or folder that one lacks."""
    *_, ours = _stems(named, _TAG)
    return any(ours[-len(theirs) :] == theirs[-len(ours) :] for theirs in _stems(served, f"{_TAG}|{_SNAPSHOT}"))


async def listings(model: ModelConfig) -> list[list[Json] | None]:
    """The `/models` list of each endpoint."""
    async with Transport(model) as transport:
        return await asyncio.gather(*map(transport.listed_models, range(model.endpoint_count)))


async def is_named_model(model: ModelConfig, served: str) -> bool:
    """Whether the model name in a reply is the configured one. An alias passes if the server lists the latter."""
    if is_vendor_service(model) or same_model(model.model, served):
        return True
    judge = any if model.serve else all  # a served model's replicas are alike, but some may not be running
    return judge(_entries_of(model, listed or []) for listed in await listings(model))


async def served_weights(model: ModelConfig) -> list[Json] | None:
    """What each endpoint's `/models` says about the model's weights. None if an endpoint did not answer."""
    entries = await _own_entries(model)
    return entries and [{key: entry[key] for key in _WEIGHTS_FIELDS if entry.get(key)} for entry in entries]


async def describe_server(model: ModelConfig) -> Json:
    """The version and weights of a server that clawfleet runs, from the first replica that is up. Raises `Fault`.

    Neither depends on its port, key or start time.
    """
    assert model.serve
    fault = Fault("transient", "it does not list its models")
    for endpoint in each_endpoint(model):
        try:
            async with Transport(endpoint) as transport:
                version = await _server_version(transport)
        except Fault as failure:
            fault = failure
            continue
        revisions = await asyncio.to_thread(model.serve.weights_revisions, model.model)
        if (weights := revisions or await served_weights(endpoint)) is not None:
            return Redactor(model.secrets).data({"version": version, "weights": [each for each in weights if each]})
    raise fault


async def _server_version(transport: Transport) -> str | None:
    for path, field in _VERSIONS.items():
        response = await get_from_root(transport, path)
        if response.status in (502, 503, 504):
            raise Fault("transient", f"{path}: HTTP {response.status}")
        if isinstance(version := parse_body(response.body).get(field), str):
            return version[:_MAX_NAME_CHARS]
    return None


async def creation_times(model: ModelConfig) -> list[Any] | None:
    """The `created` times in `/models`, by which Ollama distinguishes two models that have had the same name.

    vLLM reports the current time instead, so the list is read twice and times that change are left out.
    """
    if not (first := await _own_entries(model)):
        return first
    if not any(entry.get("created") for entry in first):
        return []
    await asyncio.sleep(1.1)
    if (second := await _own_entries(model)) is None:
        return None
    return [a.get("created") for a, b in zip(first, second, strict=False) if a.get("created") == b.get("created")]


def is_vendor_service(model: ModelConfig) -> bool:
    """A vendor serves the model that is named. Clouds and the file queue have no list of models to check."""
    return (
        model.at_vendor or model.backend in ("azure_openai", "filesystem_queue") or bool(BACKENDS[model.backend].cloud)
    )


async def _own_entries(model: ModelConfig) -> list[Json] | None:
    if is_vendor_service(model):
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
    """Yields the name's path segments, and then the same with each trailing `suffix` removed in turn."""
    name = name[-_MAX_NAME_CHARS:].lower().strip().strip("/").removeprefix("models/")
    while True:
        yield [re.sub(r"[\W_]", "", part) for part in name.split("/")]
        if not (found := re.search(f"({suffix})$", name)):
            return
        name = name[: found.start()]
