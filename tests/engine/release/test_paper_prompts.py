"""Against the release's own code. Its words are read from it, and never written here."""

import hashlib
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from clawfleet.engine.agent.planner import PlannerAgent
from clawfleet.engine.release.prompts import IsolatedImporter, ReleasePrompts
from clawfleet.errors import InputError
from tests.data import RELEASE, RELEASE_CODE, needs_release, needs_release_code, protocol_cases
from tests.engine.agent.scripted import ScriptedModel, view
from tests.engine.release.made_up_agent import digest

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
