"""`--agent bare`: the baseline that sees only the task and the present image, with no history, tools or verifier."""

from clawfleet.engine.agent.actions import DeclaredActions, walk
from clawfleet.engine.agent.decision import Decision, EpisodeModel
from clawfleet.engine.agent.planner import ask_until_usable
from clawfleet.engine.agent.prompts import IDENTITY, action_menu
from clawfleet.engine.agent.senses import observation_images, observation_text
from clawfleet.engine.vlm.messages import Image, Request
from clawfleet.engine.world.interface import View

_REPLY_FORMAT = """\
Choose the one action that best serves the task now. Reply with one JSON object and nothing else:
{"visible_state": "what the image shows, and whether the target is in it", "action_id": the action's id, \
"action_name": "the action, written exactly as above"}"""


def bare_request(goal: str, declared: DeclaredActions, *images: Image, observed: str = "") -> Request:
    """The first part is the same in every episode, so a provider can cache it."""
    return f"{IDENTITY}\n\n{action_menu(declared)}\n\n{_REPLY_FORMAT}\n\n", f"The task: {goal}{observed}", *images


class BareAgent:
    """An action outside the strict grammar is an unusable answer, and gets the planner's attempts and fallback."""

    def __init__(self, model: EpisodeModel, goal: str, declared: DeclaredActions, backoff_s: float) -> None:
        self._model, self._goal, self._declared, self._backoff_s = model, goal, declared, backoff_s

    async def decide(self, view: View) -> Decision:
        request = bare_request(self._goal, self._declared, *observation_images(view), observed=observation_text(view))
        answer = await ask_until_usable(self._model, "planner", request, "strict", self._declared, self._backoff_s)
        if answer.parsed and (action := answer.parsed.action):
            seen = answer.parsed.fields.get("visible_state")
            return Decision(action=action, proposed=action, visible_state=seen, exchanges=[answer.exchange])
        action = walk("slow")
        return Decision(
            action=action, proposed=action, visible_state="", fallback="planner", exchanges=[answer.exchange]
        )
