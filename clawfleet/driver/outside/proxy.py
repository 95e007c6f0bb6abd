"""Sends outside agents' model requests with the run's key, under its budgets, rate limiter, retries and checks.

A response is read whole, a stream too, before the agent gets any of it. So a stream that breaks can be retried without
the agent's knowledge, and every reply is in the journal before the agent acts on it.
"""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from clawfleet.driver.outside.requests import RewrittenRequest, without_usage_event
from clawfleet.engine.ports import DriverClient
from clawfleet.engine.runner import RunPermits
from clawfleet.engine.vlm.checks import CheckedClient
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import CHECK_STAGE, AssistantTurn, Image, Reply, Request, RequestContext, Tool
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.retry import RetryingClient
from clawfleet.engine.vlm.transport import HttpResponse, Transport

# A server with one of OpenAI's formats usually has the other, and an agent's SDK may choose either.
_SIBLING_BACKENDS = {"openai_compatible": "openai_responses", "openai_responses": "openai_compatible"}


class ProxiedReply(NamedTuple):
    reply: Reply
    response: HttpResponse  # what the agent gets


class _ForwardedText(str):
    """The text of an agent's request, as a part of a `Request`. It carries the body to send, and gets the response."""

    request: RewrittenRequest
    response: HttpResponse


class _ForwardingClient(RetryingClient):
    """Sends an agent's own body in place of the encoded request. The checks of the set-up are encoded as usual."""

    def _sender(self, request: Request, context: RequestContext) -> Callable[[int], Awaitable[Reply | Fault]]:
        text = next((part for part in request if isinstance(part, _ForwardedText)), None)
        return super()._sender(request, context) if text is None else partial(self._forward, text, context)

    async def _forward(self, text: _ForwardedText, context: RequestContext, index: int) -> Reply | Fault:
        assert isinstance(self._channel, Transport)
        request = text.request
        outcome, response = await self._channel.forward(request.body, index, request.headers, request.stream)
        if response and context.stage != CHECK_STAGE:
            redactor = self._channel.endpoints[index].redactor  # a server may echo the key
            masked = redactor.data(response.body.decode(errors="replace"))
            text.response = response._replace(body=masked.encode())
        return outcome


class ModelProxy:
    """Serves all the episodes of one run."""

    def __init__(self, model: ModelConfig, driver: DriverClient, run_id: int, expects_tool_calls: bool) -> None:
        """With `expects_tool_calls`, a model that has never called a tool is taken to be set up wrongly."""
        self.model, self._expects_tool_calls = model, expects_tool_calls
        self._configs = {BACKENDS[model.backend].module: model}  # by wire format
        if sibling := _SIBLING_BACKENDS.get(model.backend):
            self._configs[BACKENDS[sibling].module] = model.model_copy(update={"backend": sibling})
        permits = RunPermits(driver, run_id)
        self._clients = {name: _ForwardingClient(each, permits) for name, each in self._configs.items()}
        self._checked = {
            name: CheckedClient(self._clients[name], config, permits, None, caching=False)
            for name, config in self._configs.items()
        }

    def config_for(self, wire_format: str) -> ModelConfig:
        if wire_format not in self._configs:
            raise Fault(
                "request", f"the agent sent a request in the {wire_format} format to a {self.model.backend} model"
            )
        return self._configs[wire_format]

    async def send(
        self,
        wire_format: str,
        request: RewrittenRequest,
        context: RequestContext,
        earlier: Sequence[Reply],
        scored: bool,
    ) -> ProxiedReply:
        """`earlier` are the episode's replies so far, whose reasoning may be billed again. May raise a `Fault`."""
        text = _ForwardedText(request.text)
        text.request = request
        tools = [Tool("", "", {})] if request.has_tools and self._expects_tool_calls else []
        turns = [AssistantTurn(Reply(text="", usage=reply.usage)) for reply in earlier]
        parts: Request = (*tools, text, *[Image(b"")] * request.images, *turns)
        reply = await (self._checked if scored else self._clients)[wire_format].ask(parts, context)
        body = without_usage_event(text.response.body) if request.hides_usage else text.response.body
        return ProxiedReply(reply, text.response._replace(body=body))

    async def close(self) -> None:
        for client in self._clients.values():
            await client.close()
