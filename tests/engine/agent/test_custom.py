"""Loading a user's agent, and the rules that it is held to."""

import asyncio
import sys
from dataclasses import fields
from pathlib import Path
from textwrap import indent

import pytest

import clawfleet
from clawfleet.engine.agent import actions
from clawfleet.engine.agent.custom import CustomAgent, EpisodeBrief
from clawfleet.engine.agent.loading import find_agent, read_agent_args
from clawfleet.engine.ports import EpisodeError
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image
from clawfleet.errors import InputError
from tests.engine.agent.scripted import ScriptedModel, view
from tests.releases import write

PNG = b"\x89PNG\r\n\x1a\n..."
HEAD = "import asyncio\nfrom clawfleet import Choice\nclass Mine:\n    async def act(self, seen):\n"


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def step(tmp_path):
    """Runs one step of an agent whose `act` has that body, which starts at line 5."""

    async def decide(body, model=None):
        write(tmp_path / "mine.py", HEAD + indent(body, " " * 8))
        brief = EpisodeBrief(key="e", goal="Find a bed.", seed=7)
        return await CustomAgent(find_agent("mine:Mine"), model, brief, None, [].append).decide(view(PNG))

    return decide


def scripted(*replies):
    model = ScriptedModel()
    model.load(replies)
    return model


async def test_it_is_told_nothing_privileged_and_its_calls_are_kept(step):
    assert [field.name for field in fields(clawfleet.Observation)] == [
        "goal",
        "image",
        "step",
        "seed",
        "ask",
        "skills",
        "episode",
        "depth",
        "proprioception",
        "collisions",
    ]
    model = scripted("A bed.", {"a": 1})
    body = "said = await seen.ask(seen.goal, seen.image)\nawait seen.ask('So?')\n"
    decision = await step(body + "return Choice(f'turn<Right><{seen.seed}00>', f'{said} {seen.step}')", model)
    assert (decision.action, decision.visible_state) == (actions.turn(-120), "A bed. 0")
    assert model.requests["planner"] == [("Find a bed.", Image(PNG)), ("So?",)]
    assert [(e.prompt, e.response) for e in decision.exchanges] == [("Find a bed.", "A bed."), ("So?", {"a": 1})]


@pytest.mark.parametrize(
    "action",
    [
        *(actions.walk("fast"), actions.stop(), actions.turn(-45), actions.climb_up(), actions.climb_down()),
        *(actions.sit(0.4), actions.step_back(0.3), actions.side_step(-0.2)),
    ],
)
async def test_each_action_can_be_chosen_by_its_name(step, action):
    assert (await step(f"return Choice({action.action_name!r})")).action == action


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("x = 1\nx / 0", r"^agent mine:Mine, step 0: ZeroDivisionError at .*mine.py, line 6: division by zero$"),
        ("(task := asyncio.create_task(asyncio.sleep(9))).cancel()\nawait task", r"CancelledError at .*line 6$"),
        ("raise SystemExit", r"SystemExit at .*line 5$"),
        ("return Choice('Jump')", r"line 5: 'Jump' is not an action; expected one of: Walk<forward>"),
        ("return Choice('Turn<left><-30>')", "is not an action"),
        ("return Choice('Stop/Stand', None)", "visible_state: expected a text"),
        ("return 'Stop/Stand'", "act returned 'Stop/Stand', not a clawfleet.Choice"),
        ("await seen.ask(b'JFIF')", "line 5: ask takes texts, and images"),
    ],
)
async def test_a_mistake_in_the_agent_is_explained(step, body, cause):
    with pytest.raises(EpisodeError, match=cause):
        await step(body)


@pytest.mark.parametrize("caught", ["Exception", "BaseException"])
async def test_a_fault_never_becomes_an_action(step, caught):
    model = scripted(Fault("auth", "dead key"), "fine")
    body = f"for _ in range(2):\n  try: await seen.ask('?')\n  except {caught}: pass\nreturn Choice('Stop/Stand')"
    with pytest.raises(Fault, match="dead key"):
        await step(body, model)
    assert model.left["planner"] == ["fine"]


class SlowModel(ScriptedModel):
    async def ask(self, stage, request):
        await asyncio.sleep(0.01)
        return await super().ask(stage, request)


async def test_nor_does_the_agents_own_timeout(step):
    body = "try: await asyncio.wait_for(seen.ask('?'), 0.001)\nexcept Exception: pass\nreturn Choice('Stop/Stand')"
    with pytest.raises(EpisodeError, match="cancelled a question"):
        await step(body, SlowModel())


@pytest.mark.parametrize("waiting", ["asyncio.sleep(9)", "seen.ask('?')"])
async def test_an_agent_cannot_swallow_the_cancellation_of_its_episode(step, waiting):
    body = f"try: await {waiting}\nexcept BaseException: pass\nreturn Choice('Stop/Stand')"
    episode = asyncio.create_task(step(body, SlowModel()))
    for _ in range(5):
        await asyncio.sleep(0)
    episode.cancel()
    with pytest.raises(asyncio.CancelledError):
        await episode


async def test_questions_asked_together_come_in_one_order_live_and_replayed(step):
    body = "async def twice(q):\n  await seen.ask(q)\n  await seen.ask(q * 2)\n"
    body += "await asyncio.gather(twice('a'), twice('b'))\nreturn Choice('Stop/Stand')"
    for model in (SlowModel(), ScriptedModel()):
        model.load([""] * 4)
        await step(body, model)
        assert model.requests["planner"] == [("a",), ("b",), ("aa",), ("bb",)]


def test_the_digest_covers_the_users_imports_and_an_edit_is_loaded(tmp_path):
    write(tmp_path / "lab" / "__init__.py", "")
    write(tmp_path / "lab" / "mine.py", f"from . import words\n{HEAD}        pass\nMine.word = words.WORD")
    write(tmp_path / "lab" / "words.py", "from lab_words import WORD")
    write(tmp_path / "lab_words.py", "WORD = 'one'")
    first = find_agent("lab.mine:Mine")
    assert first.load().word == "one"
    write(tmp_path / "lab" / "unused.py", "")
    assert find_agent("lab.mine:Mine") == first
    write(tmp_path / "lab_words.py", "WORD = 'another'")
    second = find_agent("lab.mine:Mine")
    assert second.digest != first.digest and second.load().word == "another"


def test_a_file_is_the_same_agent_wherever_and_however_it_is_saved(tmp_path):
    text = f"{HEAD}        pass\n"
    write(tmp_path / "json.py", text)
    (tmp_path / "my agents").mkdir()
    (tmp_path / "my agents" / "json.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    one, two = find_agent("json:Mine"), find_agent("my agents/json.py:Mine")
    assert (one.name, one.digest) == (two.name, two.digest) and two.load().__name__ == "Mine"
    write(tmp_path / "json.py", f"{text}# edited")
    with pytest.raises(InputError, match="changed since the run began"):
        one.load()


def test_an_installed_agent_is_found_and_other_libraries_are_not_digested(tmp_path):
    write(tmp_path / "site" / "shipped" / "__init__.py", "")
    write(tmp_path / "site" / "shipped" / "mine.py", f"import shipped_library\n{HEAD}        pass")
    write(tmp_path / "site" / "shipped_library.py", "")
    sys.path.append(str(tmp_path / "site"))
    source = find_agent("shipped.mine:Mine")
    assert list(dict(source.files)) == ["shipped.mine", "shipped"] and source.load().__name__ == "Mine"


@pytest.mark.parametrize(
    ("spec", "text", "cause"),
    [
        ("nowhere:Mine", "", "there is no module nowhere in"),
        ("nowhere.py:Mine", "", "there is no file"),
        ("a/b:Mine", "", "expected MODULE:CLASS or FILE.py:CLASS"),
        ("mine:Other", "", "has no class or function 'Other'"),
        ("mine:Mine", "\ndef (", r"mine.py, line 2: invalid syntax"),
        ("mine:Mine", "\nimport absent_library", r"ModuleNotFoundError at .*mine.py, line 2: No module named"),
        ("mine:Mine", "class Mine:\n def act(self, seen): ...", "needs a method `async def act"),
        ("mine:Mine", f"{HEAD}        pass\n    def __init__(self, size): ...", "with no arguments .*'size'"),
    ],
)
def test_what_cannot_be_loaded_is_refused(tmp_path, spec, text, cause):
    write(tmp_path / "mine.py", text)
    with pytest.raises(InputError, match=cause):
        find_agent(spec).check()


async def test_a_request_outlives_the_agents_timeout_so_that_shared_work_is_not_cancelled(step):
    model = SlowModel()
    model.load(["paid for"])
    with pytest.raises(EpisodeError, match="cancelled a question"):
        await step("await asyncio.wait_for(seen.ask('?'), 0.001)", model)
    assert model.left["planner"] == []


@pytest.mark.parametrize(
    "action", [actions.sit(0.45), actions.climb_down(), actions.side_step(-0.2), actions.turn(30), actions.NO_ACTION]
)
async def test_an_action_can_be_chosen_as_a_stored_file_names_it(step, action):
    decision = await step(f"return Choice({action.text!r})")
    assert decision.action == action and not decision.is_active_stop


def test_an_id_must_be_that_of_the_name():
    with pytest.raises(ValueError, match="5 is not the id of Sit down"):
        clawfleet.Choice("action id 5: Sit down<0.45>")


def test_arguments_are_json_if_they_can_be():
    found = read_agent_args(["rate=0.5", "path=a=b.pt", "layers=[1, 2]", "greedy=True"])
    assert found == {"rate": 0.5, "path": "a=b.pt", "layers": [1, 2], "greedy": True}
    assert read_agent_args({"path": Path("w.pt"), "shape": (1, 2)}) == {"path": "w.pt", "shape": [1, 2]}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (["rate"], "expected KEY=VALUE"),
        (["a b=1"], "cannot be the name of an argument"),
        (["openai_api_key=sk-123"], "read a key from the environment$"),
        ({"model": object()}, "model: is stored in run.json, so it must be a JSON value, not object"),
    ],
)
def test_a_bad_argument_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        read_agent_args(given)


def test_a_class_in_a_script_is_identified_by_its_own_code_and_constants():
    def digest(prompt, rest=""):
        script = {"__name__": "__main__"}
        exec(f"PROMPT = {prompt!r}\ndef words(): return PROMPT\n{HEAD}        return words()\n{rest}", script)
        return find_agent(script["Mine"]).digest

    assert digest("Look.") == digest("Look.", "resume = True") != digest("Listen.")


@pytest.mark.parametrize(
    "text",
    [
        "class Mine:\n @staticmethod\n def degrees(): return {}",
        "class Mine:\n @classmethod\n def degrees(cls): return {}",
        "class Mine:\n @property\n def degrees(self): return {}",
        "class Mine:\n DEGREES = [{}]",
        "PROMPTS = dict(look=['Turn by {}.'])\ndef Mine(): return PROMPTS",
        "from functools import partial\nMine = partial(lambda sizes: 0, sizes=[{}])",
        "from functools import partial\nfrom pathlib import Path\nMine = partial(lambda file: 0, Path('{}.pt'))",
    ],
)
def test_an_edit_to_any_part_of_a_scripts_agent_changes_its_digest(text):
    def digest(number):
        exec(text.format(number), script := {"__name__": "__main__"})
        return find_agent(script["Mine"]).digest

    assert digest(30) == digest(30) != digest(60)


def test_an_agent_that_holds_too_much_to_send_is_refused():
    weights = bytes(17 << 20)
    with pytest.raises(InputError, match="holds more than 16 MiB of data; run serially, or make it a policy"):
        find_agent(lambda: len(weights)).prepare_for_hosts()
