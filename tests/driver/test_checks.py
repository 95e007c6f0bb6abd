"""Whole runs that must tell the model's doing from the set-up's, and one request's problem from the model's."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from clawfleet.analysis import tables
from clawfleet.bench.chaos import results_in
from clawfleet.engine.vlm import retry
from clawfleet.engine.vlm.checks import CheckedClient, same_model
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import CHECK_STAGE, Reply, RequestContext
from tests.driver.scripted_server import REFUSAL, TURN, ScriptedServer, completion
from tests.driver.support import logs_in
from tests.engine.vlm.loopback import FIELDS


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF_S", 0.001)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    with ScriptedServer() as server:
        return results_in(server.run(tmp_path_factory.mktemp("clean")).output)


def one_request(number, outcome):
    """Gives `outcome` to that request and to every repeat of it."""
    bodies = {}

    def answer(count, body):
        bodies[count] = body
        return outcome if bodies.get(number) == body else completion()

    return answer


def cached(folder):
    return [json.loads(path.read_bytes()) for path in folder.glob("*/*.json")]


# Each reply, and words of the message that it must lead to.
BROKEN_SET_UPS = [
    (completion("", "length"), ["max_tokens"]),
    (completion(TURN[:30], "length"), ["max_tokens"]),
    ((400, {"error": {"message": "Could not finish the message because max_tokens was reached"}}), ["max_tokens"]),
    (completion(None, message={"reasoning_content": TURN}), ["reasoning field", "reasoning parser"]),
    (completion(" \n"), ["empty"]),
    (REFUSAL, ["content filter"]),
    (completion(usage={"prompt_tokens": 512, "completion_tokens": 50}), ["512", "context length"]),
    (completion(model="org/other-b"), ["names m,", "org/other-b"]),
    ((400, {"error": {"message": "unknown parameter"}}), ["unknown parameter"]),
]


def test_a_broken_set_up_scores_and_caches_nothing_and_resumes_once_mended(tmp_path, clean):
    with ScriptedServer(models=[{"id": "org/other-b"}]) as server:
        for reply, words in BROKEN_SET_UPS:
            server.answer, server.bodies = lambda *_, reply=reply: reply, []
            result = server.run(tmp_path, cache=tmp_path / "cache", model={"max_tokens": 9})
            assert len(result.unfinished) == 2 and all(word in result.cause for word in words), (words, result.cause)
            assert len(server.bodies) <= 5 and not cached(tmp_path / "cache"), words
            assert not any(log.calls or log.steps for log in logs_in(result.output)), words
        server.answer = lambda *_: completion()
        assert server.run(tmp_path, cache=tmp_path / "cache").complete
    assert results_in(result.output) == clean


@pytest.mark.parametrize(
    ("answer", "model", "health"),
    [
        (lambda *_: completion("I see a wall."), {}, {"planner_fallbacks": 2}),
        (one_request(1, completion("", "length")), {}, {"truncations": 5, "planner_fallbacks": 1}),
        (lambda *_: completion(TURN + " " * 99, "length"), {}, {"truncations": 2, "planner_fallbacks": 0}),
        (lambda *_: completion("I see", "length"), {"skip_checks": ["cut_off"]}, {"truncations": 10}),
        (lambda *_: completion(model="m-2026-03-01"), {}, {"calls": 2}),
        (lambda *_: completion(model="behind-an-alias"), {}, {"calls": 2}),
        (one_request(1, (400, {"error": {"code": "data_inspection_failed"}})), {}, {"refusals": 5}),
        (one_request(2, (400, {"error": {"code": "cyber_policy"}})), {}, {"refusals": 5}),
        (one_request(2, REFUSAL), {}, {"refusals": 5, "planner_fallbacks": 1}),
    ],
)
def test_a_model_that_only_answers_badly_is_scored_and_every_reply_is_billed(tmp_path, answer, model, health):
    with ScriptedServer(answer) as server:
        result = server.run(tmp_path, model=model, episodes="builtin:1")
    assert result.complete and {key: result.health[key] for key in health} == health, result.cause
    assert result.bill["calls"] == len(server.bodies) == result.health["calls"] + result.bill["unscored_calls"]


@pytest.mark.parametrize("flawed", [REFUSAL, completion("")])
@pytest.mark.parametrize("last", [6, 10**6])
def test_nothing_is_kept_of_a_spell_in_which_every_request_is_refused(tmp_path, clean, flawed, last):
    with ScriptedServer(lambda number, _: flawed if 3 <= number <= last else completion()) as server:
        result = server.run(tmp_path, cache=tmp_path / "cache", model={"retry_deadline_s": 0.2 if last > 6 else 60})
        assert result.complete == (last == 6) and "not scored: checks" in tables.format_results([result])
        server.answer = lambda *_: completion()
        server.run(tmp_path, cache=tmp_path / "cache")
    assert results_in(result.output) == clean and {entry["text"] for entry in cached(tmp_path / "cache")} == {TURN}


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize(
    "error",
    [(400, {"error": "odd input"}), (403, {"error": "blocked"}), (400, {"error": "image_parse_error"}), (499, {})],
)
def test_a_request_that_keeps_failing_leaves_only_its_own_episode_unfinished(tmp_path, number, error):
    with ScriptedServer(one_request(number, error)) as server:
        result = server.run(tmp_path, model={"retry_deadline_s": 0.1})
    assert len(result.episodes) == len(result.unfinished) == 1 and f"HTTP {error[0]}" in result.cause


@pytest.mark.parametrize(
    ("fields", "values", "mixed"),
    [("provider", ["A", "B"], True), ("system_fingerprint", ["a", "b", "c"], False)],
)
def test_a_change_of_provider_mixes_a_run_and_one_of_fingerprint_is_only_recorded(tmp_path, fields, values, mixed):
    with ScriptedServer(lambda number, _: completion(**{fields: values[number % len(values)]})) as server:
        result = server.run(tmp_path)
    assert result.mixed == mixed == ("the model changed during the run" in result.differences)
    assert sorted(row[fields.removeprefix("system_")] for row in result.served_by) == values


@pytest.mark.parametrize(
    ("named", "served", "same"),
    [
        ("gpt-4o", "gpt-4o-2024-08-06", True),
        ("claude-opus-4-latest", "anthropic/claude-opus-4-20260101", True),
        ("models/gemini-2.5-pro", "gemini-2.5-pro-preview-05-06", True),
        ("qwen3", "Qwen3:latest", True),
        ("SmolVLM-256M", "/models/SmolVLM-256M.gguf", True),
        ("gpt-4o", "gpt-4o-mini", False),
        ("gpt-4o-2024-05-13", "gpt-4o-2024-08-06", False),
        ("checkpoint-1000", "checkpoint-2000", False),
        ("org/policy", "org/policy-1000", False),
        ("run1/final", "run2/final", False),
    ],
)
def test_a_snapshot_is_the_named_model_and_a_relative_is_not(named, served, same):
    assert same_model(named, served) == same


def test_a_resume_does_not_go_on_with_another_checkpoint_under_the_same_name(tmp_path):
    def two_answers(number, _):
        return completion(system_fingerprint="a") if number <= 2 else (401, {})

    with ScriptedServer(two_answers, [{"id": "m", "root": "/step-1000"}]) as server:
        assert len(server.run(tmp_path).episodes) == 1
        server.answer, server.models = (
            lambda *_: completion(system_fingerprint="b"),
            [{"id": "m", "root": "/step-2000"}],
        )
        cause = server.run(tmp_path).cause
        assert "/step-1000" in cause and "/step-2000" in cause and len(server.bodies) == 3
        assert server.run(tmp_path, model={"skip_checks": ["model_name"]}).mixed


def test_a_model_that_is_cut_off_on_every_real_image_is_not_let_through_by_a_plain_one(tmp_path):
    with ScriptedServer(lambda _, body: completion("", "length") if len(body) > 16_000 else completion()) as server:
        assert "max_tokens" in server.run(tmp_path).cause


async def test_a_broken_set_up_costs_a_few_calls_however_many_episodes_are_live():
    sent, causes = [], []

    async def ask(request, context):
        if causes:
            raise Fault("stopped", causes[0])
        sent.append(context.stage)
        await asyncio.sleep(0)
        return Reply(text="", truncated=True)

    checked = CheckedClient(
        SimpleNamespace(ask=ask), ModelConfig(**FIELDS), SimpleNamespace(stop=causes.append), None, False
    )
    ends = await asyncio.gather(*(checked.ask(("x",), RequestContext()) for _ in range(1218)), return_exceptions=True)
    assert all(isinstance(end, Fault) for end in ends) and (len(sent), sent.count(CHECK_STAGE)) == (36, 4)
