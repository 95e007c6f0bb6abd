import os
import pickle
import sys
from types import ModuleType

import pytest

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.prompts import BUILTIN_WORDING
from clawfleet.engine.release.prompts import _VERSIONS, ReleasePrompts
from clawfleet.errors import InputError
from tests.engine.release.made_up_agent import digest, made_up_prompts


def test_every_word_comes_from_the_package(tmp_path):
    prompts = made_up_prompts(tmp_path / "home", instruction_version="v0")
    wording = prompts.wording()
    assert prompts.goal("tv") == "Seek tv in home. (v0)"
    assert wording.planner_prompt({}) == "Plan {}"
    assert wording.verifier_prompt("stop", actions.stop(), {}) == "Check stand {}"
    phrases = {name: text for name, text in vars(BUILTIN_WORDING).items() if isinstance(text, str)}
    phrases["rejection"] = "{{No}} to {proposed}, yes to {final}: {reason}"
    assert {name: getattr(wording, name) for name in phrases} == phrases
    assert prompts.drift() == [*wording.parts(), "goals"]


def test_a_pickled_copy_is_small_and_shares_the_loaded_wording(tmp_path):
    prompts = made_up_prompts(tmp_path)
    wording = prompts.wording()
    sent = pickle.dumps(prompts)
    assert len(sent) < 1000 and pickle.loads(sent).wording() is wording


def test_copies_stay_apart_and_leave_no_trace(tmp_path, monkeypatch):
    installed = ModuleType("humanclaw_bench")
    monkeypatch.setitem(sys.modules, "humanclaw_bench", installed)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    one, two = made_up_prompts(tmp_path / "1" / "a"), made_up_prompts(tmp_path / "2" / "a", "'Plan'", "'Think'")
    before = list(sys.path), dict(os.environ), sorted(tmp_path.rglob("*"))
    assert digest(one) != digest(two)
    assert [prompts.wording().planner_prompt({}) for prompts in (one, two)] == ["Plan {}", "Think {}"]
    assert (sys.path, os.environ, sorted(tmp_path.rglob("*"))) == before
    assert sys.modules["humanclaw_bench"] is installed and not hasattr(installed, "agent")


def error_of(prompts):
    with pytest.raises(InputError) as raised:
        digest(prompts)
    [line] = str(raised.value).splitlines()
    assert str(prompts.package) in line and line.endswith("--prompts builtin")
    return line


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import asyncio", "import an_absent_library", "No module named 'an_absent_library'"),
        ("import asyncio", "import (", "SyntaxError"),
        ("import asyncio", "raise SystemExit('two\\nlines')", "SystemExit: two lines"),
        ("class PSVEgoAgent", "class Renamed", "'humanclaw_bench.agent' has no attribute 'PSVEgoAgent'"),
        (", **rest", "", "unexpected keyword argument"),
        ("category_label =", "label =", "category_label"),
        ('f"{episode.instruction} ({version})"', "None", "not text"),
        ("max_history=10", "max_history=11", "in more than wording"),
    ],
)
def test_code_that_cannot_be_followed_gives_one_line(tmp_path, old, new, cause):
    assert cause in error_of(made_up_prompts(tmp_path, old, new))


def test_absent_code_and_unknown_versions_give_one_line(tmp_path, monkeypatch):
    assert "does not hold the code" in error_of(ReleasePrompts(root=tmp_path, package=tmp_path))
    monkeypatch.setitem(_VERSIONS, "prompt_version", "v9")
    assert "v9" in error_of(made_up_prompts(tmp_path))
    with pytest.raises(InputError, match="use v0 or v1"):
        made_up_prompts(tmp_path, instruction_version="v9").goal("bed")
