import asyncio
import math
import random
import statistics
import threading
from collections import Counter
from itertools import pairwise

import aiohttp
import pytest

from clawfleet.engine import workload
from clawfleet.engine.agent.planner import PlannerAgent, Variant
from clawfleet.engine.agent.prompts import builtin_wording, goal_text
from clawfleet.engine.vlm import retry as client_module
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image
from clawfleet.errors import InputError
from clawfleet.mock.replies import answer
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.agent.scripted import view
from tests.engine.vlm.loopback import FIELDS, QUESTION, ClientModel, RecordingPermits, connected, until

QUESTIONS = [(QUESTION[0], Image(bytes([number]))) for number in range(60)]


async def replies(settings, questions=QUESTIONS, **fields):
    with MockServer(settings) as server:
        async with connected(server.base_url, **fields) as client:
            return await asyncio.gather(*map(client.ask, questions)), server


async def texts(settings, questions=QUESTIONS):
    return [reply.text for reply in (await replies(settings, questions))[0]]


def test_it_stops_only_after_three_steps():
    def stops(rows):
        prompt = "mid_level_goal " + '{"step": 0}' * rows
        return sum("Stop/Stand" in answer(prompt, random.Random(seed)) for seed in range(500))

    assert stops(0) == stops(2) == 0 < stops(3)


async def test_the_real_agent_meets_the_published_workload_when_that_is_asked_for():
    async def episode(client, number):
        agent = PlannerAgent(
            ClientModel(client), f"{goal_text('bed')} {number}", wording=builtin_wording(True), backoff_s=0
        )
        decisions = [await agent.decide(view())]
        while len(decisions) < 100 and not decisions[-1].action.is_stop:
            decisions.append(await agent.decide(view()))
        return decisions

    with MockServer(MockSettings(published_workload=True)) as server:
        async with connected(server.base_url, RecordingPermits(limit=10**6)) as client:
            episodes = await asyncio.gather(*(episode(client, number) for number in range(25)))
    steps = [decision for decisions in episodes for decision in decisions]
    skills, verified = Counter(step.action.skill for step in steps), [step for step in steps if step.route]
    assert {skill: skills[skill] / len(steps) for skill in workload.SKILLS} == pytest.approx(
        workload.SKILL_SHARES, abs=0.04
    )
    assert len(verified) / len(steps) == pytest.approx(workload.VERIFIED_SHARE, abs=0.04)
    assert statistics.fmean(step.action != step.proposed for step in verified) == pytest.approx(
        workload.OVERRIDE_SHARE, abs=0.03
    )
    assert sum(decisions[0].action.skill == "turn" for decisions in episodes) > 16  # 89% of first steps, 27% of all
    after_side_step = [b.action.skill for each in episodes for a, b in pairwise(each) if a.action.skill == "side_walk"]
    assert after_side_step.count("side_walk") > 0.3 * len(after_side_step)
    assert server.counts["completion_tokens"] / len(steps) == pytest.approx(workload.OUTPUT_TOKENS, rel=0.05)


async def test_it_answers_a_planner_that_has_no_mid_level_goal():
    with MockServer(MockSettings()) as server:
        async with connected(server.base_url) as client:
            model, variant = ClientModel(client), Variant(mid_level_goal=False)
            agent = PlannerAgent(model, goal_text("bed"), wording=builtin_wording(False), variant=variant, backoff_s=0)
            assert (await agent.decide(view())).fallback is None
    assert "mid_level" not in model.replies[0].text


async def test_it_leads_the_planner_through_every_skill_and_route_at_a_realistic_cost():
    steps = 800
    with MockServer(MockSettings()) as server:
        async with connected(server.base_url) as client:
            agent = PlannerAgent(ClientModel(client), goal_text("potted_plant"), backoff_s=0)
            decisions = [await agent.decide(view()) for _ in range(steps)]
    skills = Counter(decision.action.skill for decision in decisions)
    assert len(skills) == 8
    assert {d.route for d in decisions} == {None, "walk", "stop", "climb_up", "turn_for_sit", "stop_after_sit"}
    assert skills["walk_forward"] + skills["turn"] > 0.7 * steps
    assert skills["stand"] < 0.02 * steps
    assert any(d.action != d.proposed for d in decisions)
    assert not any(d.fallback or d.salvaged for d in decisions)
    assert all("potted plant" in d.visible_state for d in decisions)
    assert 300 <= server.counts["completion_tokens"] / steps <= 400


async def test_a_reply_depends_on_the_seed_and_the_request_alone():
    first = await texts(MockSettings())
    assert len(set(first)) == len(first)
    assert (await texts(MockSettings(latency_s=0.001), QUESTIONS[::-1]))[::-1] == first
    assert all(a != b for a, b in zip(await texts(MockSettings(seed=1)), first, strict=True))


async def test_faults_are_drawn_apart_from_replies_and_oddities(monkeypatch):
    monkeypatch.setattr(client_module, "FIRST_BACKOFF_S", 0.001)
    oddities = {"prose": 0.2, "truncated": 0.2, "refusal": 0.2}
    faults = {"server_error": 0.1, "drop": 0.1, "html": 0.1, "cut": 0.1}
    troubled, server = await replies(MockSettings(faults=faults, oddities=oddities))
    assert [reply.text for reply in troubled] == await texts(MockSettings(oddities=oddities))
    assert all(server.counts[name] for name in faults | oddities)
    assert sum(len(reply.faults) for reply in troubled) == sum(server.counts[name] for name in faults)
    assert sum(reply.refused for reply in troubled) == server.counts["refusal"]
    assert sum(reply.usage["total_tokens"] for reply in troubled) == server.counts["total_tokens"]
    assert all(reply.simulated for reply in troubled)


async def test_it_is_marked_simulated_under_any_name_and_keeps_to_the_token_cap():
    [reply], _ = await replies(MockSettings(), [QUESTION], model="gpt-5.5", max_tokens=10)
    assert (reply.simulated, reply.truncated, reply.usage["completion_tokens"]) == (True, True, 10)


async def test_latency_is_seeded_and_log_normal_about_its_median(monkeypatch):
    sleep, waits = asyncio.sleep, []

    async def note(seconds):
        if seconds:
            waits.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    for _ in range(2):
        await replies(MockSettings(latency_s=3, latency_sigma=0.5))
    assert sorted(waits[:60]) == sorted(waits[60:])
    assert statistics.median(waits) == pytest.approx(3, rel=0.2)
    assert statistics.stdev(map(math.log, waits)) == pytest.approx(0.5, rel=0.25)


async def test_beyond_its_rate_it_says_when_to_come_back():
    gate = RecordingPermits(limit=2)
    with MockServer(MockSettings(requests_per_s=0.02)) as server:
        async with connected(server.base_url, gate, retry_deadline_s=0.01) as client:
            await client.ask(QUESTION)
            with pytest.raises(Fault):
                await client.ask(QUESTION)
    assert gate.outcomes[1].kind == "throttled"
    assert 10 < gate.outcomes[1].wait_s <= 50


async def test_throttled_requests_all_get_through_in_the_end():
    answered, server = await replies(MockSettings(requests_per_s=20), QUESTIONS[:30])
    assert sum(len(reply.faults) for reply in answered) == server.counts["throttle"]
    assert server.counts["replies"] == 30


@pytest.mark.parametrize(("settings", "kind"), [({"api_key": "other"}, "auth"), ({"faults": {"quota": 1}}, "quota")])
async def test_it_can_refuse_for_good(settings, kind):
    with pytest.raises(Fault) as caught:
        await replies(MockSettings(**settings), [QUESTION], api_key="mine")
    assert caught.value.kind == kind


async def test_its_other_routes_and_bad_requests():
    with MockServer(MockSettings(api_key="mine")) as server:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as http:
            key = {"Authorization": "Bearer mine"}
            assert (await http.get("/health")).status == 200
            assert (await http.get("/v1/models")).status == 401
            assert (await (await http.get("/v1/models", headers=key)).json())["data"][0]["id"] == "simulated"
            good = {"model": "m", "messages": [{"role": "user", "content": "x" * 900_000}]}
            bad = [[], {}, *(good | wrong for wrong in ({"messages": [1]}, {"max_tokens": "9"}, {"stream": "1"}))]
            statuses = [(await http.post("/v1/chat/completions", json=b, headers=key)).status for b in [good, *bad]]
    assert statuses == [200, 400, 400, 400, 400, 400]


async def test_it_stops_cleanly_while_requests_hang():
    threads = threading.active_count()
    server = MockServer(MockSettings(faults={"hang": 1}))
    with server:
        url = server.base_url
        client = client_module.RetryingClient(ModelConfig(**FIELDS, base_url=url), RecordingPermits(limit=3))
        asking = asyncio.gather(*map(client.ask, QUESTIONS[:3]), return_exceptions=True)
        await until(lambda: server.counts["hang"] == 3)
    assert [fault.kind for fault in await asking] == ["stopped"] * 3
    await client.close()
    assert server.peak_in_flight == 3
    assert threading.active_count() <= threads


def test_a_queue_that_cannot_be_made_is_an_input_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="file: Not a directory"):
        MockServer(MockSettings(), queue_dir=tmp_path / "file").__enter__()


def test_a_port_that_is_taken_or_impossible_is_an_input_error():
    with MockServer(MockSettings()) as server:
        with pytest.raises(InputError, match=f"port {server.port}: Address already in use"):
            MockServer(MockSettings(), server.port).__enter__()
        with pytest.raises(InputError, match="unknown event 'hung'"):
            server.script("hung")
    with pytest.raises(InputError, match="70000"):
        MockServer(MockSettings(), 70000)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"latency_s": -1}, "--latency:"),
        ({"latency_s": math.nan}, "--latency:"),
        ({"latency_sigma": 99}, "--latency-sigma"),
        ({"requests_per_s": 0}, "--rate-limit"),
        ({"context_tokens": 0}, "--context-tokens"),
        ({"revoke_after": -1}, "--revoke-after"),
        ({"api_key": ""}, "--require-key"),
        ({"faults": {"hung": 0.1}}, "one of server_error.*'hung'"),
        ({"faults": {"hang": 0.6, "cut": 0.6}}, "1 or less in all"),
        ({"oddities": {"prose": 2}}, "--oddity prose"),
    ],
)
def test_bad_settings_are_named(settings, words):
    with pytest.raises(InputError, match=words):
        MockSettings(**settings)
