"""`OutsideEpisode`: one live episode as an outside agent sees it, and the rules for when it is scored.

The episode loop awaits `decide`, while the agent calls tools and asks its model. One of the agent's calls is served at
a time, and a tool call lasts until the next view has come. So each reply goes into the journal under the right step.
"""

import asyncio
import hashlib
import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import NamedTuple

from clawfleet.driver.outside.proxy import ModelProxy
from clawfleet.driver.outside.requests import ImageLimit, rewrite_request
from clawfleet.engine.agent.decision import Decision, EarlyEnd
from clawfleet.engine.agent.senses import observation_images, observation_text
from clawfleet.engine.agent.tools import EPISODE_OVER, AcceptedCall, ToolSession, decision_of, early_end, first_message
from clawfleet.engine.episode_config import EpisodeConfig
from clawfleet.engine.ports import EpisodeError, JobResult, JobSuccess
from clawfleet.engine.records import Call
from clawfleet.engine.runner import Job
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, RequestContext, ToolCall, parse_arguments
from clawfleet.engine.vlm.transport import HttpResponse
from clawfleet.engine.world.interface import View

# An agent that reaches either number with no action in between is looping, and its episode ends early.
MAX_REJECTED_CALLS, MAX_REQUESTS = 50, 25
_MAX_CLOSING_REQUESTS = 3  # after the last step
_INTERRUPTED = "The episode was interrupted, and will be played again from its start. Call nothing more."
_MISSED_REPLY = "the agent did not wait for the reply; raise its timeout"
_MISSED_RESULT = "the agent did not wait for its action's result; raise its timeout"

RecordCall = Callable[[Call, bool], Awaitable[None]]  # the flag says that the episode's last step has been taken


class ToolOutput(NamedTuple):
    text: str
    images: list[Image]
    is_error: bool


class ModelRequest(NamedTuple):
    """An agent's HTTP request to its model."""

    wire_format: str
    body: bytes
    headers: Mapping[str, str]
    stream_url: bool  # the URL asks for a stream, as Gemini's does
    is_awaited: Callable[[], bool]  # whether the agent is still connected


class OutsideEpisode:
    def __init__(self, job: Job, proxy: ModelProxy | None, record: RecordCall, is_preset: bool) -> None:
        config: EpisodeConfig = job.input
        self.key, self.token = job.episode.key, secrets.token_hex(24)
        self.session = ToolSession(config.declared, config.max_steps)
        self.proxy = proxy
        self.steps = 0
        self.started = False  # whether clawfleet has started an agent for it
        self.contacted = False  # by a request of any kind
        self.listed_tools = False
        self.cancelled: set[str] = set()  # the JSON-RPC ids of the calls that the agent has stopped waiting for
        self.left = False  # the agent has said that its turn is over
        self.failure: str | None = None  # why the episode is left unfinished
        self.cut_short = False  # it was ended early for the agent
        self.last_reply: Reply | None = None  # in this step

        self._record, self._is_preset = record, is_preset
        self._max_images = config.variant.images
        self._text = first_message(config.goal(job.episode.object_category), config.max_steps)  # the latest
        self._images: list[Image] = []
        self._outputs: dict[str, ToolOutput] = {}  # of the executed calls, by their result
        self._replies: list[Reply] = []
        self._rejections: list[str] = []
        self._requests = 0  # in this step
        self._fault: str | None = None  # of the latest request, if the agent got no reply to it
        self._missed_reply: tuple[ModelRequest, HttpResponse] | None = None  # kept for a retry of that request
        self._missed_call: ToolCall | None = None  # an action whose result the agent did not wait for
        self._views: asyncio.Queue[View | None] = asyncio.Queue()  # None once the job has failed
        self._views_given = 0
        # By step, and kept for a replay. None ends the episode unfinished.
        self._decisions: dict[int, asyncio.Future[Decision | None]] = defaultdict(asyncio.Future)
        self._serving = asyncio.Lock()
        self._served_at = time.monotonic()

    @property
    def is_over(self) -> bool:
        return bool(self.session.ended or self.cut_short or self.failure)

    def idle_s(self, since: float) -> float:
        """How long the agent has neither called a tool nor asked its model, and has had no answer to wait for."""
        return 0.0 if self._serving.locked() else time.monotonic() - max(since, self._served_at)

    # The episode loop's side.

    async def decide(self, step: int, view: View) -> Decision:
        """After an actor is lost, the earlier steps come again. The agent notices only a wait."""
        if step == self._views_given:
            self._views_given += 1
            self._views.put_nowait(view)
        if decision := await asyncio.shield(self._decisions[step]):
            return decision
        raise EpisodeError(self.failure)

    def job_ended(self, result: JobResult) -> None:
        if not isinstance(result, JobSuccess):
            self.failure = self.failure or result.cause
        self._views.put_nowait(result.result if isinstance(result, JobSuccess) else None)

    # The controller's side.

    async def first_observation(self) -> tuple[str, list[Image]] | None:
        """The first message and its images, or None if the job ended without a view."""
        return (self._text, self._images) if await self._next_view(self._text) else None

    def fail(self, cause: str) -> None:
        """Leaves the episode unfinished, unless its last action has been taken: nothing after that changes a score."""
        if not self.is_over:
            self.failure = cause
            self._decisions[self.steps].set_result(None)

    async def end_turn(self) -> None:
        """The agent has finished. If the episode has not, it ends early."""
        async with self._serving:
            self._end_early("turn_ended", "The agent ended its turn, which ends the episode.")

    async def settle(self) -> None:
        """Waits until the reply to any request in flight, which has been paid for, is recorded."""
        async with self._serving:
            self.cut_short = True

    # The agent's side.

    async def call_tool(self, call: ToolCall, is_awaited: Callable[[], bool]) -> ToolOutput:
        async with self._served():
            if self._fault:
                self.fail(f"the agent called a tool after its request to the model had failed: {self._fault}")
            missed = self._missed_call
            if missed and (missed["name"], parse_arguments(missed)) != (call["name"], parse_arguments(call)):
                self.fail(_MISSED_RESULT)  # or a slow simulator would make the agent act without the new image
            if self.failure or self.cut_short:
                return ToolOutput(_INTERRUPTED if self.failure else EPISODE_OVER, [], True)
            checked = self.session.call(call)
            if isinstance(checked, AcceptedCall):
                output = await self._act(call, checked)
                self._missed_call = None if is_awaited() else call
                return output
            if not self.is_over:
                self._rejections.append(checked.result)
            if len(self._rejections) >= MAX_REJECTED_CALLS:
                self._end_early("attempts_used", f"{MAX_REJECTED_CALLS} calls in a row were rejected.")
            if is_awaited():
                self._missed_call = None
            return ToolOutput(checked.result, [], True) if checked.is_error else self._outputs[checked.result]

    async def ask_model(self, request: ModelRequest) -> HttpResponse:
        """Raises a `Fault` for the agent to see. Unless a later request succeeds, the episode is then not scored."""
        async with self._served():
            if self._requests >= MAX_REQUESTS:
                self._end_early("attempts_used", f"{MAX_REQUESTS} requests to the model in a row led to no action.")
            if self._is_preset and not self.listed_tools:
                self.fail("the agent asked its model before it had the episode's tools")
            if self.failure or self.cut_short or (self.session.ended and self._requests >= _MAX_CLOSING_REQUESTS):
                raise Fault("stopped", _INTERRUPTED if self.failure else EPISODE_OVER)
            self._requests += 1
            try:
                response = self._paid_response(request) or await self._forward(request)
            except Fault as fault:
                self._fault = fault.message
                if fault.kind != "request":  # an agent may mend its own request, but must not play through an outage
                    self.fail(fault.message)
                raise
            except Exception as error:  # such as a full disk
                self.fail(str(error) or type(error).__name__)
                raise Fault("stopped", _INTERRUPTED) from None
            self._fault, self._missed_reply = (
                (None, None) if request.is_awaited() else (_MISSED_REPLY, (request, response))
            )
            return response

    async def refuse_request(self, cause: str) -> None:
        async with self._serving:
            self._fault = cause

    @asynccontextmanager
    async def _served(self) -> AsyncIterator[None]:
        async with self._serving:
            try:
                yield
            finally:
                self._served_at = time.monotonic()

    async def _act(self, call: ToolCall, accepted: AcceptedCall) -> ToolOutput:
        said = self.last_reply.text if self.last_reply else ""
        self._decisions[self.steps].set_result(decision_of(call, accepted, self._text, said, self._rejections))
        self.steps += 1
        self._rejections, self._requests, self.last_reply = [], 0, None
        # The job has no view to give if its host was lost just after it had recorded the last step.
        if not await self._next_view(accepted.result) and self.failure:
            return ToolOutput(_INTERRUPTED, [], True)
        output = self._outputs[accepted.result] = ToolOutput(self._text, self._images, False)
        return output

    async def _next_view(self, text: str) -> bool:
        self._text = text
        if view := await self._views.get():
            self._text, self._images = text + observation_text(view), observation_images(view)
        return view is not None

    def _paid_response(self, request: ModelRequest) -> HttpResponse | None:
        """The reply that came too late for the agent, if this is its client's retry of that request."""
        if not self._missed_reply:
            return None
        earlier, response = self._missed_reply
        return response if (earlier.body, earlier.stream_url) == (request.body, request.stream_url) else None

    async def _forward(self, request: ModelRequest) -> HttpResponse:
        if not request.is_awaited():  # it timed out behind another request
            raise Fault("request", _MISSED_REPLY)
        if not self.proxy:
            raise Fault("config", "the agent asked a model, but the run has none; give --model or --model-config")
        config, size = self.proxy.config_for(request.wire_format), len(self._images)
        limit = ImageLimit(observations=max(1, self._max_images // size), images_each=size) if self._is_preset else None
        rewritten = await asyncio.to_thread(
            rewrite_request, config, request.body, request.headers, request.stream_url, limit
        )
        closing = self.session.ended
        context = RequestContext(episode=self.key, step=self.steps, stage="planner", attempt=self._requests - 1)
        reply, response = await self.proxy.send(request.wire_format, rewritten, context, self._replies, not closing)
        call = Call(
            step=context.step,
            stage=context.stage,
            attempt=context.attempt,
            prompt_chars=len(rewritten.text),
            prompt_sha256=hashlib.sha256(rewritten.text.encode()).hexdigest(),
            reply=replace(reply, turn_json=None),  # it is kept only to be sent back, which the agent does itself
        )
        await self._record(call, closing)
        self._replies.append(call.reply)
        self.last_reply = reply
        return response

    def _end_early(self, cause: EarlyEnd, explanation: str) -> None:
        if self._fault:
            self.fail(f"the agent gave up after its request to the model had failed: {self._fault}")
        if self._missed_call:
            self.fail(_MISSED_RESULT)
        if not self.is_over:
            self.cut_short, said = True, self.last_reply.text if self.last_reply else ""
            self._decisions[self.steps].set_result(early_end(cause, explanation, self._text, said, self._rejections))
