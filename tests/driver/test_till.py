import asyncio
import random
from types import SimpleNamespace

import pytest

from clawfleet import InputError
from clawfleet.driver.admission import AdmissionController
from clawfleet.driver.costs import CostModel, check_budget
from clawfleet.driver.main_loop import Driver
from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.driver.response_cache import ResponseCache, ServerProbe
from clawfleet.engine.store.cache import CacheStore
from clawfleet.engine.vlm import retry
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, RequestContext, RequestInfo
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.schedulers.budget import Budget, BudgetLimit, Cost
from tests.driver.sweeps import PRICE
from tests.engine.vlm.loopback import FIELDS

MODEL = ModelConfig(**FIELDS, price=PRICE)


def till_of(*purses, freed=None, cache=None):
    return AdmissionController(RateLimiter(MODEL), CostModel(MODEL, 100), purses, cache, freed or asyncio.Event())


@pytest.mark.parametrize("seed", range(10))
async def test_no_cap_is_passed_whatever_is_in_flight_lost_or_cancelled(seed):
    draw, freed = random.Random(seed), asyncio.Event()
    overall, own = Budget("all", BudgetLimit(1.5, True)), Budget("own", BudgetLimit(150_000, False))
    tills = [till_of(own, overall, freed=freed), till_of(overall, freed=freed)]
    billed = [Cost(), Cost()]

    async def episode(which):
        while True:
            ask = RequestInfo.of(("x" * draw.randint(1, 4000), Image(b"")), RequestContext())
            await tills[which].acquire(ask)
            given, output = draw.randint(1, ask.text_bytes) + 256, draw.randint(0, MODEL.max_tokens)
            billed[which] = billed[which].plus(Cost(given + output, (2 * given + 10 * output) / 1e6))
            outcome = None
            try:
                for _ in range(draw.randrange(20)):
                    await asyncio.sleep(0)
                usage = {"prompt_tokens": given, "completion_tokens": output}
                lost = draw.choice([Fault("transient", "cut", unanswered=True), Reply(text="no usage")])
                outcome = lost if draw.random() < 0.05 else Reply(text="", usage=usage)
            finally:
                tills[which].settle(ask, outcome)

    tasks = [asyncio.create_task(episode(number % 2)) for number in range(40)]
    for task in tasks[:10]:
        await asyncio.sleep(0)
        task.cancel()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(end, Fault) and "is reached" in end.message for end in ends[10:])
    assert billed[0].tokens <= own.spent <= 150_000 and billed[0].dollars + billed[1].dollars <= overall.spent <= 1.5
    assert overall.left < 0.03  # about one request's most


async def test_a_refused_request_costs_nothing_and_one_left_in_flight_its_most():
    purse = Budget("", BudgetLimit(10_000, False))
    till, ask = till_of(purse), RequestInfo.of(("x" * 100,), RequestContext())
    await till.acquire(ask)
    till.settle(ask, Fault("transient", "cannot connect"))
    await till.acquire(ask)
    till.close()
    assert (purse.spent, till.unanswered.tokens) == (0, 500 + 100 + 1200)


async def answered(till, tokens, episode="", step=20):
    ask = RequestInfo.of(("a",), RequestContext(episode=episode, step=step))
    await till.acquire(ask)
    till.settle(ask, Reply(text="x", usage={"prompt_tokens": tokens, "completion_tokens": 0}))


async def test_a_new_episode_waits_while_the_live_ones_need_what_is_left():
    till = till_of(Budget("", BudgetLimit(251_000, False)))
    assert till.affords(100)  # the first always may
    till.claim("a", 100)
    assert not till.affords(1)  # until a reply has shown what a step costs
    await answered(till, 1000)
    till.claim("b", 50)
    assert till.affords(100) and not till.affords(101)
    till.release("a")
    assert till.affords(200)


async def test_when_money_runs_short_it_goes_to_the_episode_that_is_nearest_to_its_end():
    till = till_of(Budget("", BudgetLimit(11_000, False)))
    await answered(till, 1000)
    till.claim("far", 8), till.claim("near", 3)
    far = asyncio.create_task(answered(till, 1000, "far"))
    await asyncio.wait_for(answered(till, 1000, "near"), 30)
    assert not far.done()
    till.release("near")
    await asyncio.wait_for(far, 30)


async def test_a_count_beyond_the_bound_raises_the_next_reservation():
    till = till_of(purse := Budget("", BudgetLimit(250_000, False)))
    with pytest.raises(Fault, match="is reached"):
        for _ in range(3):
            await answered(till, 100_000)
    assert purse.spent == 200_000


def test_a_cap_is_refused_where_a_reply_has_no_known_bound():
    with pytest.raises(InputError, match="extra_body of m sets n"):
        check_budget(BudgetLimit(1, False), ModelConfig(**FIELDS, extra_body={"n": 4}), "m")


def test_the_cache_tells_apart_all_that_can_change_an_answer(tmp_path):
    request, reply = ("a", "b", Image(b"c")), Reply(text="\ud800 é", usage={"prompt_tokens": 3})
    cache, ask = CacheStore(tmp_path, {"seed": 0}), RequestInfo.of(request, RequestContext())
    cache.put(ask, reply)
    assert CacheStore(tmp_path, {"seed": 0}).get(RequestInfo.of(request, RequestContext())) == Reply(
        **vars(reply) | {"reused": True}
    )
    assert CacheStore(tmp_path, {"seed": 1}).get(ask) is None
    for other in (("ab", Image(b"c")), ("a", "b", "c"), ("a", "b", Image(b"d"))):
        assert cache.get(RequestInfo.of(other, RequestContext())) is None
    for other in ({"episode": "e"}, {"step": 1}, {"stage": "verifier"}, {"attempt": 1}):
        assert cache.get(RequestInfo.of(request, RequestContext(**other))) is None


def test_a_damaged_entry_is_a_miss_and_a_newer_cache_is_refused(tmp_path):
    cache, ask = CacheStore(tmp_path, {}), RequestInfo.of(("a",), RequestContext())
    cache.put(ask, Reply(text="x"))
    (entry,) = tmp_path.glob("*/*.json")
    for damaged in (entry.read_bytes()[:9], b"", b"[]", b'{"text": 3}'):
        entry.write_bytes(damaged)
        assert cache.get(ask) is None
    (tmp_path / "clawfleet-cache.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match="version: 2 is unknown"):
        CacheStore(tmp_path, {})


@pytest.mark.parametrize("fault", ["hang", "cut", "drop", "gateway_timeout", "gave_up", "server_error"])
async def test_a_request_whose_answer_is_lost_counts_against_the_budget(fault, monkeypatch):
    billed = fault != "server_error"
    monkeypatch.setattr(retry, "FIRST_BACKOFF_S", 0.001)
    till = till_of(purse := Budget("", BudgetLimit(1e6, False)))
    with MockServer(MockSettings()) as server:
        server.script(fault)
        asker = retry.RetryingClient(MODEL.model_copy(update={"base_url": server.base_url, "timeout_s": 1.0}), till)
        await asker.ask(("x" * 100,))
        await asker.close()
    assert till.unanswered.tokens == 1800 * billed == purse.spent - server.counts["total_tokens"]


async def test_cached_replies_teach_what_fresh_ones_will_cost(tmp_path):
    model, ask = MODEL.model_copy(update={"revision": "r"}), RequestInfo.of(("a",), RequestContext(step=20))
    cache = ResponseCache(tmp_path, {"model": model.identity()}, model, ServerProbe(model))
    await cache.keep(ask, Reply(text="", usage={"prompt_tokens": 900, "completion_tokens": 100}))
    till = till_of(purse := Budget("", BudgetLimit(150_000, False)), cache=cache)
    await till.acquire(ask)
    till.claim("a", 50)
    assert purse.spent == 0 and till.affords(100) and not till.affords(101)


async def test_a_stop_reaches_a_request_that_waits_behind_a_reservation_never_settled():
    till = till_of(Budget("", BudgetLimit(2000, False)))
    await till.acquire(RequestInfo.of(("a",), RequestContext()))
    waiting = asyncio.create_task(till.acquire(RequestInfo.of(("b",), RequestContext())))
    await asyncio.sleep(0)
    Driver.stop_model(SimpleNamespace(runs=[SimpleNamespace(admission=till)]), 0, "a host died")
    with pytest.raises(Fault, match="a host died"):
        await asyncio.wait_for(waiting, 30)
