"""`--agent tools`: the model calls the skills as tools, in one conversation that grows with the episode."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from clawfleet.engine.agent.actions import DeclaredActions
from clawfleet.engine.agent.decision import Decision, EarlyEnd, EpisodeModel
from clawfleet.engine.agent.planner import ATTEMPTS
from clawfleet.engine.agent.senses import observation_images, observation_text
from clawfleet.engine.agent.tools import AcceptedCall, ToolSession, decision_of, early_end, first_message
from clawfleet.engine.vlm.faults import BROKEN_CALL_REASONS, finish_name
from clawfleet.engine.vlm.messages import (
    AssistantTurn,
    Image,
    Part,
    Reply,
    Request,
    ToolCall,
    ToolResult,
    utf8_safe,
)
from clawfleet.engine.world.interface import View

DROPPED_IMAGE = "\n(This observation's image has been removed to save space.)"

_DROP_AT_ONCE = 10  # images. Each drop makes the provider read all that follows it again, at the full price
_EARLY_ENDS: dict[EarlyEnd, str] = {
    "turn_ended": "The model replied without calling a tool, which ends the episode.",
    "attempts_used": f"{ATTEMPTS} replies in a row led to no action, which ends the episode.",
}


def dropped_at_once(kept: int) -> int:
    return max(1, min(_DROP_AT_ONCE, (kept - 1) // 2))


class Conversation:
    """The parts that are sent to the model, with at most `max_images` images.

    The newest image is always kept, then the first, and then recent ones. Old ones are dropped several at a time, so
    that between drops each request starts with the whole of the one before, which the provider has cached.
    """

    def __init__(self, opening: Request, max_images: int) -> None:
        self._parts: list[Part] = [*utf8_safe(opening)]
        self._max_images = max_images
        self._images: dict[int, Sequence[Image]] = {}  # by the index of the text or result that they follow

    def request(self) -> Request:
        return tuple(each for index, part in enumerate(self._parts) for each in (part, *self._images.get(index, ())))

    def add(self, part: AssistantTurn | ToolResult) -> None:
        self._parts.append(part)

    def add_observation(self, images: Sequence[Image], text: str = "") -> None:
        """Attaches an observation to the last part. Its depth map, if any, is kept and dropped with its ego image."""
        self._extend_text(len(self._parts) - 1, text)
        self._images[len(self._parts) - 1] = images
        if len(places := [*self._images]) > (kept := max(1, self._max_images // len(images))):
            self._drop(places[1:][: dropped_at_once(kept)] if kept > 1 else places[:1])

    def _drop(self, places: list[int]) -> None:
        for index, part in enumerate(self._parts[places[0] :], places[0]):
            if isinstance(part, AssistantTurn):
                self._parts[index] = replace(part, prefix_changed=True)
        for index in places:
            del self._images[index]
            self._extend_text(index, DROPPED_IMAGE)

    def _extend_text(self, index: int, text: str) -> None:
        part = self._parts[index]
        assert isinstance(part, str | ToolResult)
        self._parts[index] = part + text if isinstance(part, str) else replace(part, text=part.text + text)


class ToolAgent:
    """Asks until a call is accepted. A rejected call is answered with its error, and an unusable reply is discarded.

    If a reply has several calls, they are checked in turn, each after the action of the one before.
    """

    def __init__(
        self,
        model: EpisodeModel,
        goal: str,
        *,
        max_steps: int,
        max_images: int,
        declared: DeclaredActions = (),
        backoff_s: float = 0.0,
    ) -> None:
        self._model, self._backoff_s = model, backoff_s
        self._session = ToolSession(declared)
        self._latest_text = first_message(goal, max_steps)  # what came with the latest image
        self.conversation = Conversation((*self._session.tools(), self._latest_text), max_images)
        self._unanswered: deque[ToolCall] = deque()

    async def decide(self, view: View) -> Decision:
        self.conversation.add_observation(observation_images(view), observed := observation_text(view))
        self._latest_text += observed
        rejections: list[str] = []
        said, attempts = "", 0
        while True:
            if decision := self._take_accepted_call(said, rejections):
                return decision
            if attempts == ATTEMPTS:
                return self._end_early("attempts_used", said, rejections)
            if attempts:
                await self._model.pause(self._backoff_s * 2 ** (attempts - 1))
            reply = await self._model.ask("planner", self.conversation.request())
            said, attempts = reply.text, attempts + 1
            if _is_unusable(reply):
                continue
            if not reply.tool_calls:
                return self._end_early("turn_ended", said, rejections)
            self.conversation.add(AssistantTurn(reply))
            self._unanswered.extend(reply.tool_calls)

    def _take_accepted_call(self, said: str, rejections: list[str]) -> Decision | None:
        """Answers calls up to the first that is accepted, and adds the others' results to `rejections`."""
        while self._unanswered:
            call = self._unanswered.popleft()
            checked = self._session.call(call)
            if isinstance(checked, AcceptedCall):
                self.conversation.add(ToolResult(call, checked.result))
                seen, self._latest_text = self._latest_text, checked.result
                return decision_of(call, checked, seen, said, rejections)
            self.conversation.add(ToolResult(call, checked.result, checked.is_error))
            rejections.append(checked.result)
        return None

    def _end_early(self, cause: EarlyEnd, said: str, rejections: list[str]) -> Decision:
        return early_end(cause, _EARLY_ENDS[cause], self._latest_text, said, rejections)


def _is_unusable(reply: Reply) -> bool:
    """A call in a reply that was cut off may itself be incomplete, so such a reply is unusable too."""
    if reply.refused or reply.truncated:
        return True
    return not reply.tool_calls and (not reply.text.strip() or finish_name(reply.finish_reason) in BROKEN_CALL_REASONS)
