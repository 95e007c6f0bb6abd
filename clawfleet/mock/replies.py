"""The simulated model's replies, independent of the wire format.

It answers the prompts of HumanCLAW's agents and of ReactHuman with valid JSON, or with a tool call. It never looks at
an image: every choice is drawn from the random generator that it is given.
"""

import hashlib
import json
import math
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import orjson

from clawfleet.engine import workload
from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action
from clawfleet.engine.agent.prompts import MID_LEVEL_FIELDS
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.mock.conversations import CHARS_PER_TOKEN, IMAGE_TOKENS, MockConversation

PROSE = "The picture shows a room with a floor, pale walls and some furniture. I would look around before going on."

_GOAL = re.compile(r'"goal": "([^"]*)"')
_PROPOSAL = re.compile(r'"proposed_action": "([^"]*)"')
_HISTORY_ACTION = re.compile(r'"step": \d+,.*?"action_name": "([^"]*)"', re.DOTALL)
# A declared skill's entry in the built-in planner prompt: its id, from 8, and its example.
_DECLARED = re.compile(r"^id ([89]|\d\d): .*\n  .* Example: (.*)$", re.MULTILINE)
_DECLARED_SHARE = 0.2  # of proposals, so that a short trial meets one
_OBSERVATION_ID = re.compile(r'"observation_id": (\d{1,9}), "action"')  # in a tool's result
_DONE = '"done": true, "termination_reason"'  # in the result of an episode's last action
_STALE_SHARE = 0.04  # of tool calls, which name the wrong observation and are rejected
_MIN_STEPS = 3  # before a Stop. Replies depend on an image's every bit, so a short run's length would vary by CPU
_IDS = {"walk_forward": 0, "stand": 1, "turn": 2, "step_climb_up": 3}  # other actions carry their own id

_ROOMS = ("living room", "hallway", "bedroom", "kitchen", "dining area", "study")
_THINGS = ("low table", "bookshelf", "cabinet", "floor lamp", "door frame", "chest of drawers")
_SIDES = ("left", "right")
_REACT_OBJECTS = ("a ball", "a mug", "a box", "a bottle", "a piece of furniture")

_PUBLISHED_REPLY_CHARS = round(CHARS_PER_TOKEN * workload.OUTPUT_TOKENS / (1 + workload.VERIFIED_SHARE))


def _turn(rng: random.Random) -> Action:
    return actions.turn(rng.choice((-1, 1)) * rng.choice((15, 20, 30, 45, 60, 90)))


def _side_step(rng: random.Random) -> Action:
    return actions.side_step(rng.choice((-0.4, -0.25, 0.25, 0.4)))


def _step_back(rng: random.Random) -> Action:
    return actions.step_back(rng.choice((0.2, 0.3, 0.5)))


# Weight in percent, the action, and the flag that goes with it.
_PROPOSALS: tuple[tuple[float, Callable[[random.Random], Action], str | None], ...] = (
    (56, lambda rng: actions.walk(rng.choice(list(actions.WALK_METRES))), None),
    (25, _turn, None),
    (5, _side_step, None),
    (4, _step_back, None),
    (2, lambda rng: actions.turn(rng.choice((-90, 90))), "turn_for_sit"),
    (2, lambda rng: actions.sit(rng.choice((0.4, 0.45, 0.55))), None),
    (2, lambda rng: actions.climb_up(), None),
    (2, lambda rng: actions.climb_down(), None),
    (1.2, lambda rng: actions.stop(), None),
    (0.8, lambda rng: actions.stop(), "stop_after_sit"),
)


# In the published workload the verifier never sees these skills, so its overrides are among their steps. For such a
# step the planner proposes a fast walk, which it otherwise never does, and the verifier replaces every fast walk.
_REPLACEMENTS = {skill: workload.SKILL_SHARES[skill] for skill in ("turn", "side_walk", "step_back")}
_REPLACED_SHARE = workload.VERIFIED_SHARE * workload.OVERRIDE_SHARE / sum(_REPLACEMENTS.values())
_OVERRIDDEN = actions.walk("fast")
_ACTION_BY_SKILL: dict[str, Callable[[random.Random], Action]] = {
    "walk_forward": lambda rng: actions.walk(rng.choice(("slow", "normal"))),
    "turn": _turn,
    "side_walk": _side_step,
    "sit": lambda rng: actions.sit(rng.choice((0.4, 0.45, 0.55))),
    "step_back": _step_back,
    "step_climb_up": lambda rng: actions.climb_up(),
    "step_climb_down": lambda rng: actions.climb_down(),
    "stand": lambda rng: actions.stop(),
}


def answer(prompt: str, rng: random.Random, published: bool = False) -> str:
    """The reply's text. Prompts are recognised by the field names of their reply schemas, which every wording shares.

    With `published`, actions and verdicts follow the published workload.
    """
    if '{"family": null}' in prompt:
        return json.dumps(_scene_choice(prompt, rng))
    if "walking_cmd" in prompt:
        return json.dumps(_react_plan(rng))
    if "final_action_name" in prompt:
        return json.dumps(_verifier_reply(prompt, rng, published), indent=2)
    if "mid_level_goal" in prompt:
        return json.dumps(_planner_reply(prompt, rng, published), indent=2)
    if "low_level_action_reasoning" in prompt:  # the agent setting with no mid-level goal
        fields = _planner_reply(prompt, rng, published)
        return json.dumps({key: value for key, value in fields.items() if key not in MID_LEVEL_FIELDS}, indent=2)
    if '"visible_state"' in prompt and '"action_name"' in prompt:  # the bare agent
        fields = _planner_reply(prompt, rng, published=False)
        return json.dumps({key: fields[key] for key in ("visible_state", "action_id", "action_name")})
    return PROSE


def _tool_call(conversation: MockConversation, rng: random.Random) -> tuple[str, dict[str, Any]]:
    """A tool's name, and its arguments."""
    prompt = "".join(conversation.texts)
    step = max(map(int, _OBSERVATION_ID.findall(prompt)), default=0)
    goal = prompt.partition("The task: ")[2].partition(",")[0]
    plan = _planner_reply(json.dumps({"current_step": step, "goal": goal}), rng, published=False)
    name, action_name = actions.parse_action(plan).skill, plan["action_name"]
    offered = conversation.descriptions.items()
    declared = [(tool, text) for tool, text in offered if tool not in _ACTION_BY_SKILL and "Its action is" in text]
    if declared and rng.random() < _DECLARED_SHARE:
        name, description = rng.choice(declared)
        action_name = description.rpartition("Example: ")[2]
    return conversation.offered_names.get(name, name), {
        "request_id": f"call-{len(conversation.prefixes)}",
        "observation_id": step + (rng.random() < _STALE_SHARE),
        "action_name": action_name,
        "visible_state": plan["visible_state"],
    }


def _propose(prompt: str, rng: random.Random) -> tuple[Action, str | None]:
    """Draws an action, and the `additional_info` flag that goes with it."""
    [(_, draw, flag)] = rng.choices(_PROPOSALS, [weight for weight, _, _ in _PROPOSALS])
    action = draw(rng)
    if (declared := _DECLARED.findall(prompt)) and rng.random() < _DECLARED_SHARE:
        number, example = rng.choice(declared)
        action, flag = Action(skill="", cond=None, action_name=example, action_id=int(number)), None
    if action.is_stop and _step_number(prompt) < _MIN_STEPS:
        return _propose(prompt, rng)
    return action, flag


def _propose_as_published(prompt: str, rng: random.Random) -> tuple[Action, str | None]:
    last = None
    if names := _HISTORY_ACTION.findall(prompt):
        proposed = actions.parse_action({"action_name": names[-1]})
        last = _draw_skill(_REPLACEMENTS, rng) if proposed == _OVERRIDDEN else proposed.skill
    if last in workload.NEXT_SKILL_SHARES and (last or not _step_number(prompt)):
        skill = workload.next_skill(last, rng)
    else:  # the prompt has no history, or its last action has no published row
        skill = _draw_skill(workload.SKILL_SHARES, rng)
    if skill in _REPLACEMENTS and rng.random() < _REPLACED_SHARE:
        return _OVERRIDDEN, None
    return _ACTION_BY_SKILL[skill](rng), "stop_after_sit" if (last, skill) == ("sit", workload.STOP) else None


def _draw_skill(shares: dict[str, float], rng: random.Random) -> str:
    return rng.choices(list(shares), list(shares.values()))[0]


def _planner_reply(prompt: str, rng: random.Random, published: bool) -> dict[str, Any]:
    action, flag = (_propose_as_published if published else _propose)(prompt, rng)
    target = _target(prompt)
    room, side = rng.choice(_ROOMS), rng.choice(_SIDES)
    near, far = rng.sample(_THINGS, 2)
    metres = rng.randint(8, 40) / 10
    sighting = f"The {target} is on the {side}, {metres} m away." if rng.random() < 0.3 else f"I see no {target} yet."
    return {
        "visible_state": f"{sighting} This looks like a {room}, with a {near} on the {side} and a {far} against the "
        f"far wall. The floor ahead is free for about {metres} m, and an opening beyond it leads on to another room.",
        "mid_level_progress_analysis": f"The last move shifted the view about as much as expected, and the {near} is "
        f"closer than it was. This part of the {room} has now been seen, so the aim of getting to the opening past "
        f"the {far} still holds and is roughly half done.",
        "mid_level_goal": f"Pass the {near}, keeping it on the {side}, and reach a spot from which the next room can "
        f"be searched for the {target}.",
        "low_level_action_reasoning": f"{action.action_name} suits that aim from here: it keeps the body clear of the "
        f"{near}, and leaves room to correct the heading at the next step.",
        "action_id": _action_id(action),
        "action_name": action.action_name,
        "additional_info": {flag: True} if flag else {},
    }


def _step_number(prompt: str) -> int:
    found = re.search(r'"current_step": (\d{1,9})', prompt)
    return int(found[1]) if found else prompt.count('"step": ')


def _verifier_reply(prompt: str, rng: random.Random, published: bool) -> dict[str, Any]:
    match = _PROPOSAL.search(prompt)
    proposed = actions.parse_action({"action_name": match[1]}) if match else actions.walk()
    if published:
        accepted = proposed != _OVERRIDDEN
        final = proposed if accepted else _ACTION_BY_SKILL[_draw_skill(_REPLACEMENTS, rng)](rng)
    else:
        accepted = rng.random() >= (0.6 if proposed.is_stop else 0.12)
        final = proposed if accepted else rng.choice((_turn, _turn, _side_step, _step_back))(rng)
    thing = rng.choice(_THINGS)
    metres = rng.randint(9, 30) / 10 if accepted else rng.randint(1, 4) / 10
    observations = {
        "lane_checked": True,
        "lane_observation": f"The floor straight ahead is level and free up to a {thing}, whose nearest edge lies "
        f"about {metres} m from the feet, a little to the {rng.choice(_SIDES)} of the middle of the lane.",
        "nearest_obstacle_distance_m": metres,
        "unnecessary_collision": not accepted,
        "high_level_goal": f"Reach the {_target(prompt)}.",
        "goal_type": "navigation",
        "goal_completed": accepted,
        "completion_reason": "The body is against it." if accepted else "Floor still shows between it and the body.",
        "navigation_target_found": accepted,
        "estimated_distance_to_target_m": 0.0 if accepted else 1 + metres,
        "touching_or_zero_distance": accepted,
        "interaction_completed": None,
        "riser_edge_angle_deg_from_horizontal": rng.randint(0, 15) if accepted else rng.randint(25, 60),
        "facing_stairs": accepted,
        "first_riser_distance_m": 0.2,
        "front_facing_angle_range_deg": [-20, 20],
        "sitting_target_zero_distance": accepted,
        "turn_is_for_sit_setup": True,
        "clear_sit_failure": not accepted,
        "back_of_legs_contacting_object": accepted,
    }
    finding = "nothing in the image speaks against it" if accepted else f"{final.action_name} is the safer move"
    return {name: value for name, value in observations.items() if name in prompt} | {
        "verdict": "accept" if accepted else "replace",
        "reason": f"Judging {proposed.action_name} by where the {thing} stands and by the floor around it, {finding}.",
        "final_action_id": _action_id(final),
        "final_action_name": final.action_name,
    }


def _target(prompt: str) -> str:
    match = _GOAL.search(prompt)
    goal = match[1].lower().replace("_", " ") if match else ""
    labels = (category.replace("_", " ") for category in CATEGORIES)
    return next((label for label in labels if label in goal), "target")


def _action_id(action: Action) -> int | None:
    return _IDS.get(action.skill, action.action_id)


def _react_plan(rng: random.Random) -> dict[str, Any]:
    """A ReactHuman plan that catches, dodges or stands still at random."""
    [choice] = rng.choices(("catch", "dodge", "stand"), (40, 45, 15))
    x, y, z = (round(rng.uniform(*span), 2) for span in ((0.3, 0.55), (-0.15, 0.15), (-0.4, 0.2)))
    hands = {"left_hand": [0.05, 0.24, -0.48], "right_hand": [0.05, -0.24, -0.48]}
    keyframes, walk = [{"t": 0.0, **hands, "knee_bend": 0.0}], [0.0, 0.0, 0.0]
    if choice == "catch":
        hands = {"left_hand": [x, round(y + 0.06, 2), z], "right_hand": [x, round(y - 0.06, 2), z]}
        keyframes.append({"t": 0.3, **hands, "knee_bend": 0.1})
    elif choice == "dodge":
        walk = rng.choice(([-1.5, 0.0, 0.0], [0.0, 1.5, 0.0], [0.0, -1.5, 0.0]))
    intents = {
        "catch": "It looks light, so I reach out and catch it.",
        "dodge": "It could hurt me, so I get out of the way.",
        "stand": "It should miss me, so I stay still.",
    }
    return {
        "object_identified": rng.choice(_REACT_OBJECTS),
        "intent": intents[choice],
        "confidence": round(rng.uniform(0.5, 0.95), 2),
        "walking_cmd": walk,
        "walking_duration": 0.7 if choice == "dodge" else 0.0,
        "keyframes": keyframes,
    }


def _scene_choice(prompt: str, rng: random.Random) -> dict[str, Any]:
    """For `react generate --describe`: a random choice among the listed options, whatever the sentence."""
    families, rooms = re.findall(r"(?m)^- (\w+): .* Objects: (.*)", prompt), re.findall(r"The rooms: (.*)", prompt)
    if not (families and rooms):
        return {"family": None}
    family, things = rng.choice(families)
    return {"family": family, "object": rng.choice(things.split(", ")), "room": rng.choice(rooms[0].split(", "))}


@dataclass(frozen=True, kw_only=True)
class MockRequest:
    """A request, reduced to what is common to all wire formats."""

    model: str
    prompt: str
    images: int
    max_tokens: int | None
    digest: str
    prefix: str  # the text that is marked for prompt caching
    flex: bool
    conversation: MockConversation | None = None  # if the request offers tools

    @classmethod
    def of(
        cls, model: Any, parts: list[dict[str, Any]], max_tokens: Any, *, marked: bool, tier: Any = None
    ) -> "MockRequest":
        """`parts` are in the format of chat completions. Raises `ValueError`, `LookupError` or `TypeError`."""
        valid_limit = max_tokens is None or (isinstance(max_tokens, int) and max_tokens > 0)
        if not (parts and isinstance(model, str) and valid_limit):
            raise ValueError("not a request")
        prefix = parts[0]["text"] if marked else ""
        if marked and parts[1:] and parts[1]["type"] == "text":  # a cache breakpoint must not change the reply
            parts = [{"type": "text", "text": prefix + parts[1]["text"]}, *parts[2:]]
        return cls(
            model=model,
            prompt="\n".join(part["text"] for part in parts if part["type"] == "text"),
            images=sum(part["type"] == "image_url" for part in parts),
            max_tokens=max_tokens,
            digest=hashlib.sha256(orjson.dumps([model, parts], option=orjson.OPT_SORT_KEYS)).hexdigest(),
            prefix=prefix,
            flex=tier == "flex",
        )

    @classmethod
    def with_tools(cls, model: str, found: MockConversation, max_tokens: Any, tier: Any = None) -> "MockRequest":
        found.check_answered()
        plain = cls.of(model, [{"type": "text", "text": ""}], max_tokens, marked=False, tier=tier)
        return replace(plain, images=found.images, digest=found.digest, conversation=found)

    @property
    def tokens(self) -> int:
        return self.conversation.tokens if self.conversation else _tokens(self.prompt) + IMAGE_TOKENS * self.images


@dataclass(frozen=True, kw_only=True)
class MockReply:
    """A reply and its token counts, before it is put in a wire format."""

    question: MockRequest
    model: str
    text: str
    ending: Literal["stop", "length", "content_filter"]
    call: tuple[str, dict[str, Any]] | None = None  # a tool's name, and its arguments
    cached: int = 0  # tokens of the question
    cache_write: int = 0

    @classmethod
    def to(
        cls, question: MockRequest, model: str, rng: random.Random, oddity: str | None, published: bool = False
    ) -> "MockReply":
        if question.conversation and not oddity:
            if any(_DONE in text for text in question.conversation.texts):
                return cls(question=question, model=model, text="The episode is over.", ending="stop")
            call = _tool_call(question.conversation, rng)
            return cls(question=question, model=model, text="", ending="stop", call=call)
        text = PROSE if oddity == "prose" else answer(question.prompt, rng, published)
        text = text.ljust(_PUBLISHED_REPLY_CHARS) if published else text
        whole = cls(question=question, model=model, text=text, ending="stop")
        limit = question.max_tokens and question.max_tokens * CHARS_PER_TOKEN
        if oddity == "refusal":
            return replace(whole, text="", ending="content_filter")
        if oddity == "empty":
            return replace(whole, text="")
        if oddity == "truncated":  # as real models sometimes do in JSON mode: spaces up to the token limit
            padded = text[: len(text) // 2].ljust(min(limit or 4096, 1 << 20))
            return replace(whole, text=padded[:limit], ending="length")
        return replace(whole, text=text[:limit], ending="length") if limit and len(text) > limit else whole

    def with_cache(self, hit: bool) -> "MockReply":
        tokens = _tokens(self.question.prefix)
        return replace(self, cached=tokens) if hit else replace(self, cache_write=tokens)

    @property
    def call_id(self) -> str:
        return f"call_{self.question.digest[:24]}"

    @property
    def tokens(self) -> int:
        return _tokens(json.dumps(self.call) if self.call else self.text)

    @property
    def totals(self) -> dict[str, int]:
        given = self.question.tokens
        return {"prompt_tokens": given, "completion_tokens": self.tokens, "total_tokens": given + self.tokens}

    @property
    def cache_counts(self) -> dict[str, int]:
        counts = {"cached_tokens": self.cached, "cache_write_tokens": self.cache_write}
        return counts if self.question.prefix or self.question.conversation else {}


def _tokens(text: str) -> int:
    return math.ceil(len(text) / CHARS_PER_TOKEN)
