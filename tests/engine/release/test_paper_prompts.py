"""Our prompts and planner against the release's own code. Its words are read from it, and never written here."""

import base64
import hashlib
import io
import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest

from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.release.prompts import IsolatedImporter, ReleasePrompts
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.providers.openai import encode_request
from clawfleet.engine.world.camera import encode_png
from clawfleet.errors import InputError
from tests.data import RELEASE, RELEASE_CODE, needs_release, needs_release_code, protocol_cases
from tests.engine.agent.scripted import ScriptedModel, described, view
from tests.engine.release.made_up_agent import digest
from tests.engine.vlm.loopback import FIELDS

pytestmark = needs_release_code
PAPER = ReleasePrompts(root=RELEASE, package=RELEASE_CODE)


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@protocol_cases("verifier_routes")
async def test_prompts_and_history_have_the_recorded_digests(case):
    model = ScriptedModel()
    agent = PlannerAgent(model, case["goal"], backoff_s=0, wording=PAPER.wording())
    for step, expected in zip(case["steps"], case["expected"], strict=True):
        model.load(step["planner"], step["verifier"])
        sent = {exchange.stage: sha256(exchange.prompt) for exchange in (await agent.decide(view())).exchanges}
        for stage in "planner", "verifier":
            assert sent.get(stage) == expected[f"{stage}_prompt_sha256"]
        for key, value in expected["history_row"].items():
            shown = agent.history.rows[-1][key]
            assert value == ({"$sha256": sha256(shown), "chars": len(shown)} if isinstance(value, dict) else shown)


@needs_release
@pytest.mark.parametrize("version", ["v0", "v1"])
def test_goals_are_those_of_loaded_episodes_and_nothing_drifts(version):
    prompts = replace(PAPER, instruction_version=version)
    episodes = IsolatedImporter(RELEASE, RELEASE_CODE).module("benchmark.episodes")
    for category in "bed", "couch", "toilet", "chair", "potted_plant", "tv":
        episode = episodes.load_episode(scene_id="102344094", object_category=category)
        assert prompts.goal(category) == episodes.apply_instruction_version(episode, version).instruction
    assert prompts.drift() == [] and (digest(prompts) == digest(PAPER)) == (version == "v1")


def test_loading_imports_nothing_heavy():
    script = f"""
import sys
from pathlib import PosixPath
from clawfleet.engine.release.prompts import ReleasePrompts
print({PAPER!r}.wording().digest([]), *{{"torch", "habitat_sim", "openai", "humanclaw_bench"}} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == [PAPER.wording().digest([])]


def altered(root, file, old, new):
    package = root / "package"
    shutil.copytree(RELEASE_CODE, package, ignore=shutil.ignore_patterns("__pycache__"), copy_function=shutil.copyfile)
    source = (package / file).read_text()
    assert old in source
    (package / file).write_text(source.replace(old, new))
    return ReleasePrompts(root=root, package=package)


@pytest.mark.parametrize(
    ("file", "name", "parts"),
    [
        ("prompts/v4.py", "LOW_LEVEL_GUIDANCE", ["planner"]),
        ("verifiers/v3.py", "TURN_FOR_SIT_GUIDELINE", ["turn_for_sit verifier"]),
        ("verifiers/v3.py", "STOP_AFTER_SIT_GUIDELINE", ["stop_after_sit verifier"]),
        ("verifiers/v3.py", "WALK_GUIDELINE", ["walk verifier"]),
        ("verifiers/v3.py", "STOP_RETURN_SCHEMA", ["stop verifier"]),
        ("verifiers/v3.py", "CLIMB_UP_GUIDELINE", ["climb_up verifier"]),
        ("verifiers/v3.py", "SITTING_ACTION_SPACE", ["turn_for_sit verifier", "stop_after_sit verifier"]),
    ],
)
def test_an_altered_prompt_drifts(tmp_path, file, name, parts):
    prompts = altered(tmp_path, f"agent/{file}", f"\n{name} = ", f"\n{name} = '!' ")
    assert prompts.drift() == parts and digest(prompts) != digest(PAPER)


@pytest.mark.parametrize(
    "field",
    [
        *("image_note", "no_actions", "rejection", "reflection", "unrouted_reason", "verifier_fallback_reason"),
        *("planner_fallback_reason", "fallback_analysis", "fallback_goal", "fallback_reasoning"),
    ],
)
def test_an_altered_phrase_is_followed_and_drifts(tmp_path, field):
    phrase = getattr(PAPER.wording(), field)
    start = phrase.partition("{")[0].partition("|")[0].strip()[:20]
    prompts = altered(tmp_path, "agent/planner.py", f'"{start}', f'"!{start}')
    assert getattr(prompts.wording(), field) == f"!{phrase}"
    assert prompts.drift() == ["image note" if field == "image_note" else "history phrases"]
    assert digest(prompts) != digest(PAPER)


@pytest.mark.parametrize(("old", "new", "v0"), [('"TV"', '"telly"', ["goals"]), ("suffix = f", "suffix = '!' f", [])])
def test_an_altered_goal_drifts_where_it_is_used(tmp_path, old, new, v0):
    prompts = altered(tmp_path, "benchmark/episodes.py", old, new)
    assert prompts.drift() == ["goals"] and digest(prompts) != digest(PAPER)
    assert replace(prompts, instruction_version="v0").drift() == v0


@pytest.mark.parametrize(("old", "new"), [("220,", "221,"), ("240)", "300)"), ('"user"', '"system"'), ('"; "', '", "')])
def test_an_altered_protocol_is_refused(tmp_path, old, new):
    with pytest.raises(InputError, match="in more than wording"):
        altered(tmp_path, "agent/planner.py", old, new).wording()


# The rest of this file gives seeded random replies to the release's agent and to ours.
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
