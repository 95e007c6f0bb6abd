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


def admission_with(*budgets, freed=None, cache=None):
    return AdmissionController(RateLimiter(MODEL), CostModel(MODEL, 100), budgets, cache, freed or asyncio.Event())


@pytest.mark.parametrize("seed", range(10))
async def test_no_budget_is_exceeded_whatever_is_in_flight_lost_or_cancelled(seed):
    draw, freed = random.Random(seed), asyncio.Event()
    overall, own = Budget("all", BudgetLimit(1.5, True)), Budget("own", BudgetLimit(150_000, False))
    admissions = [admission_with(own, overall, freed=freed), admission_with(overall, freed=freed)]
    billed = [Cost(), Cost()]

    async def episode(which):
        while True:
            info = RequestInfo.of(("x" * draw.randint(1, 4000), Image(b"")), RequestContext())
            await admissions[which].acquire(info)
            given, output = draw.randint(1, info.text_bytes) + 256, draw.randint(0, MODEL.max_tokens)
            billed[which] = billed[which].plus(Cost(given + output, (2 * given + 10 * output) / 1e6))
            outcome = None
            try:
                for _ in range(draw.randrange(20)):
                    await asyncio.sleep(0)
                usage = {"prompt_tokens": given, "completion_tokens": output}
                lost = draw.choice([Fault("transient", "cut", unanswered=True), Reply(text="no usage")])
                outcome = lost if draw.random() < 0.05 else Reply(text="", usage=usage)
            finally:
                admissions[which].settle(info, outcome)

    tasks = [asyncio.create_task(episode(number % 2)) for number in range(40)]
    for task in tasks[:10]:
        await asyncio.sleep(0)
        task.cancel()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(end, Fault) and "is reached" in end.message for end in ends[10:])
    assert billed[0].tokens <= own.spent <= 150_000 and billed[0].dollars + billed[1].dollars <= overall.spent <= 1.5
    assert overall.left < 0.03  # about one request's worst case


async def test_a_refused_request_costs_nothing_and_one_left_in_flight_its_worst_case():
    budget = Budget("", BudgetLimit(10_000, False))
    admission, info = admission_with(budget), RequestInfo.of(("x" * 100,), RequestContext())
    await admission.acquire(info)
    admission.settle(info, Fault("transient", "cannot connect"))
    await admission.acquire(info)
    admission.close()
    assert (budget.spent, admission.unanswered.tokens) == (0, 500 + 100 + 1200)


async def answered(admission, tokens, episode="", step=20):
    info = RequestInfo.of(("a",), RequestContext(episode=episode, step=step))
    await admission.acquire(info)
    admission.settle(info, Reply(text="x", usage={"prompt_tokens": tokens, "completion_tokens": 0}))


async def test_a_new_episode_waits_while_the_live_ones_need_what_is_left():
    admission = admission_with(Budget("", BudgetLimit(251_000, False)))
    assert admission.affords(100)  # the first always may
    admission.claim("a", 100)
    assert not admission.affords(1)  # until a reply has shown what a step costs
    await answered(admission, 1000)
    admission.claim("b", 50)
    assert admission.affords(100) and not admission.affords(101)
    admission.release("a")
    assert admission.affords(200)


async def test_when_money_runs_short_it_goes_to_the_episode_that_is_nearest_to_its_end():
    admission = admission_with(Budget("", BudgetLimit(11_000, False)))
    await answered(admission, 1000)
    admission.claim("far", 8), admission.claim("near", 3)
    far = asyncio.create_task(answered(admission, 1000, "far"))
    await asyncio.wait_for(answered(admission, 1000, "near"), 30)
    assert not far.done()
    admission.release("near")
    await asyncio.wait_for(far, 30)


async def test_a_count_beyond_the_bound_raises_the_next_reservation():
    admission = admission_with(budget := Budget("", BudgetLimit(250_000, False)))
    with pytest.raises(Fault, match="is reached"):
        for _ in range(3):
            await answered(admission, 100_000)
    assert budget.spent == 200_000


def test_a_budget_is_refused_where_a_reply_has_no_known_bound():
    with pytest.raises(InputError, match="extra_body of m sets n"):
        check_budget(BudgetLimit(1, False), ModelConfig(**FIELDS, extra_body={"n": 4}), "m")


@pytest.mark.parametrize("fault", ["hang", "cut", "drop", "gateway_timeout", "gave_up", "server_error"])
async def test_a_request_whose_answer_is_lost_counts_against_the_budget(fault, monkeypatch):
    billed = fault != "server_error"
    monkeypatch.setattr(retry, "FIRST_BACKOFF_S", 0.001)
    admission = admission_with(budget := Budget("", BudgetLimit(1e6, False)))
    with MockServer(MockSettings()) as server:
        server.script(fault)
        client = retry.RetryingClient(
            MODEL.model_copy(update={"base_url": server.base_url, "timeout_s": 1.0}), admission
        )
        await client.ask(("x" * 100,))
        await client.close()
    assert admission.unanswered.tokens == 1800 * billed == budget.spent - server.counts["total_tokens"]


async def test_cached_replies_teach_what_fresh_ones_will_cost(tmp_path):
    model, info = MODEL.model_copy(update={"revision": "r"}), RequestInfo.of(("a",), RequestContext(step=20))
    cache = ResponseCache(tmp_path, {"model": model.identity()}, model, ServerProbe(model))
    await cache.keep(info, Reply(text="", usage={"prompt_tokens": 900, "completion_tokens": 100}))
    admission = admission_with(budget := Budget("", BudgetLimit(150_000, False)), cache=cache)
    await admission.acquire(info)
    admission.claim("a", 50)
    assert budget.spent == 0 and admission.affords(100) and not admission.affords(101)


async def test_a_stop_reaches_a_request_that_waits_behind_a_reservation_never_settled():
    admission = admission_with(Budget("", BudgetLimit(2000, False)))
    await admission.acquire(RequestInfo.of(("a",), RequestContext()))
    waiting = asyncio.create_task(admission.acquire(RequestInfo.of(("b",), RequestContext())))
    await asyncio.sleep(0)
    Driver.stop_model(SimpleNamespace(runs=[SimpleNamespace(admission=admission)]), 0, "a host died")
    with pytest.raises(Fault, match="a host died"):
        await asyncio.wait_for(waiting, 30)
