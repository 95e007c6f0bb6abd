"""Seeded random replies through the release's agent and ours."""

import base64
import io
import json
import random
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest

from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.release.prompts import IsolatedImporter, ReleasePrompts
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.providers.openai import encode_request
from clawfleet.engine.world.camera import encode_png
from tests.data import RELEASE, RELEASE_CODE, needs_release_code
from tests.engine.agent.scripted import ScriptedModel, described, view
from tests.engine.vlm.loopback import FIELDS

pytestmark = needs_release_code
PAPER = ReleasePrompts(root=RELEASE, package=RELEASE_CODE)
FRAME = np.random.default_rng(0).integers(0, 256, (4, 6, 3), dtype=np.uint8)

ODD = [None, True, False, 0, 0.0, 2.7, -1, 9, "3", " 2 ", "2.0", "", " ", "\n", [], {}, ["a", None], {"k": 1.5}]
ODD += [float("nan"), float("inf"), 10**30]
TEXTS = [
    "A bed ahead.",
    " padded\n",
    "a\nb\r\tc",
    "{reason} {0} }{",
    '床 "q" \\ 😀',
    "§1§",
    "Stop",
    "long " * 70,
    "```",
]
VERBS = ["Walk", "Walk", "Turn", "turn ", "Stop/Stand", "Sit down", "Step back", "back", "Side step", "sidestep"]
VERBS += ["Climb upstairs", "Walk downstairs", "climb down", "Visit", "<final action>", ""]
TOKENS = ["forward", "left", " Right ", "right", "fast", "normal", "left forward", "0.305", "22.5", "-40", "1e2", ".5"]
TOKENS += ["999", "٣٠", "", "<", "9" * 400]
PLAN_TEXTS = ("visible_state", "mid_level_progress_analysis", "mid_level_goal", "low_level_action_reasoning")


def random_reply(rng):
    """It has the fields of both stages, so that either may get it."""

    def mostly(value):
        return value if rng.random() < 0.7 else rng.choice(ODD)

    def name():
        return mostly(rng.choice(VERBS) + "".join(f"<{token}>" for token in rng.sample(TOKENS, rng.randrange(4))))

    flags = {flag: mostly(rng.choice([True, " TRUE "])) for flag in ("turn_for_sit", "stop_after_sit", "other")}
    fields = {key: mostly(rng.choice(TEXTS)) for key in (*PLAN_TEXTS, "reason", "lane_observation")} | {
        "action_id": mostly(rng.choice([0, 1, 2, 2, *range(8)])),
        "action_name": name(),
        "additional_info": mostly(dict(rng.sample(list(flags.items()), rng.randrange(4)))),
        "verdict": mostly(rng.choice(["accept", "replace", " Replace\n", "reject"])),
        "final_action_id": mostly(rng.randrange(8)),
        "final_action_name": name(),
    }
    kept = {key: value for key, value in fields.items() if rng.random() < 0.75}
    text = json.dumps(kept, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 2]))
    cut = rng.randrange(len(text))
    forms = [
        f"```json\n{text}\n```",
        f"<think>{{}}</think>{text}",
        f"<think>{text}",
        f"So {{x}} {text} {{}}",
        f"[{text}]",
    ]
    forms += [text[:cut], text[:cut] + '"' + text[cut:], text[:-1] + ",}", json.dumps(text), "\ufeff" + text, "", "No."]
    forms += ['{"n": ' + "9" * 5000 + ", " + text[1:]]
    return text if rng.random() < 0.6 else rng.choice(forms)


def random_step(rng):
    replies = [random_reply(rng) for _ in range(10)]
    if rng.random() < 0.2:  # enough unusable answers to exhaust a stage
        start = rng.randrange(2)
        replies[start : start + 5] = rng.choices(["", "No."], k=5)
    return replies


def with_pixels(messages):
    """The two PNG encoders compress differently, so an image is compared by what it decodes to."""
    for part in messages[0]["content"]:
        if "image_url" in part:
            head, data = part["image_url"]["url"].split(",")
            image = PIL.Image.open(io.BytesIO(base64.b64decode(data)))
            part["image_url"]["url"] = head, image.format, image.mode, image.size, image.tobytes()
    return messages


class TheirModel:
    def load(self, replies):
        self.left, self.sent = list(replies), []

    def respond(self, messages):
        self.sent.append(messages)
        return self.left.pop(0)


@pytest.fixture(scope="module")
def code():
    code = IsolatedImporter(RELEASE, RELEASE_CODE)
    code.module("agent.planner").time = SimpleNamespace(sleep=lambda seconds: None)
    return code


@pytest.mark.parametrize("seed", range(20))
async def test_both_agents_send_and_do_the_same(code, seed):
    rng = random.Random(seed)
    goal, max_history = PAPER.goal(rng.choice(["bed", "tv"])), (10, 0, 3, 14, 100)[seed % 5]
    their_model, our_model = TheirModel(), ScriptedModel()
    theirs = code.module("agent").PSVEgoAgent(their_model, max_history=max_history)
    theirs.reset(SimpleNamespace(instruction=goal))
    ours = PlannerAgent(our_model, goal, backoff_s=0, wording=PAPER.wording(), max_history=max_history)
    config, history = ModelConfig(**FIELDS), []
    for step in range(40):
        replies = random_step(rng)
        their_model.load(replies)
        our_model.load()
        our_model.left = dict.fromkeys(our_model.left, replies)  # one queue for both stages
        result = theirs.act(PIL.Image.fromarray(FRAME), history, [])
        decision = await ours.decide(view(encode_png(FRAME)))
        history.append(code.module("evaluation.evaluator")._history_item(step, result))

        requests = [*our_model.requests["planner"], *our_model.requests["verifier"]]
        sent = [json.loads(encode_request(config, request))["messages"] for request in requests]
        assert list(map(with_pixels, sent)) == list(map(with_pixels, their_model.sent))
        action = history[-1]["action"] | {"action_text": history[-1]["action_text"]}
        assert described(decision.action) | {"source_index": 0} == action
        assert decision.proposed.action_name == result.verifier["proposed_action"]["action_name"]
        assert (decision.fallback is not None) == bool(result.stage_outputs[-1].error)
