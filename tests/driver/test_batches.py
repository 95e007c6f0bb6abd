"""Requests go through a `BatchQueue` to the simulated provider. Each `Launch` is a process's worth of state."""

import asyncio
import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from clawfleet.driver import batches
from clawfleet.driver.admission import AdmissionController
from clawfleet.driver.batches import open_batches
from clawfleet.driver.costs import CostModel
from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.driver.response_cache import ResponseCache, ServerProbe
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.store.cache import BatchRecord, read_batches
from clawfleet.engine.vlm.checks import CheckedClient
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image, Reply, RequestContext, RequestInfo
from clawfleet.engine.vlm.providers.batch import BatchApi
from clawfleet.engine.vlm.retry import RetryingClient
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.schedulers.budget import Budget, BudgetLimit
from tests.engine.vlm.loopback import APIS, FIELDS, KEY, until

SCENES = 6
every_api = pytest.mark.parametrize("backend", APIS)


def question(scene):
    return (f"Scene {scene}: give a mid_level_goal.", Image(b"frame %d" % scene)), RequestContext(episode=f"s{scene}")


class Launch:
    def __init__(self, server, output, backend="openai_compatible", budgets=(), cache=None, **fields):
        given = {"api_key": KEY, "batch": True, "retry_deadline_s": 0.1, "price": {"input": 2, "output": 10}}
        self.model = ModelConfig(**FIELDS | server.model_fields(backend) | given | fields)
        cache = cache and ResponseCache(cache, {"model": self.model.identity()}, self.model, ServerProbe(self.model))
        self.admission = AdmissionController(
            RateLimiter(self.model), CostModel(self.model, 1), budgets, cache, asyncio.Event()
        )
        self.batches = open_batches(self.admission, self.model, output, output)

    async def ask(self, scenes=range(SCENES)):
        client = RetryingClient(self.model, self.admission, self.batches and self.batches.ask)
        try:
            asking = asyncio.gather(*(client.ask(*question(scene)) for scene in scenes), return_exceptions=True)
            return await asyncio.wait_for(asking, 30)
        finally:
            await client.close()
            self.admission.close()

    async def ask_checked(self, scenes):
        """As a run does."""
        run = SimpleNamespace(keep=self.admission.keep, stop=self.admission.limiter.stop)
        client = CheckedClient(
            RetryingClient(self.model, self.admission, self.batches.ask), self.model, run, None, True
        )
        try:
            return await asyncio.gather(*(client.ask(*question(scene)) for scene in scenes), return_exceptions=True)
        finally:
            await client.close()
            self.admission.close()

    async def leave_when(self, condition):
        asking = asyncio.create_task(self.ask())
        await until(lambda: condition() or asking.done())
        asking.cancel()
        await asyncio.wait([asking])
        assert asking.cancelled()


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(batches, "GATHER_S", 0.05)
    monkeypatch.setattr(batches, "POLL_S", (0.02, 0.02))
    with MockServer(MockSettings(api_key=KEY)) as server:
        yield server


def change(server, **settings):
    server.settings = replace(server.settings, **settings)


def answered(outcomes):
    assert all(isinstance(outcome, Reply | Fault) for outcome in outcomes), outcomes
    return sum(isinstance(outcome, Reply) for outcome in outcomes)


def faults(outcomes):
    return [outcome.message for outcome in outcomes if isinstance(outcome, Fault)]


async def leave_pending(server, output, backend="openai_compatible", **options):
    change(server, batch_s=3600)
    launch = Launch(server, output, backend, **options)
    await launch.leave_when(lambda: any(batch.id for batch in read_batches(output)))
    return launch


@every_api
async def test_a_batch_gives_each_scene_the_reply_it_would_get_alone_at_half_the_price(server, tmp_path, backend):
    change(server, oddities={"refusal": 0.3, "truncated": 0.3})
    alone, together = Launch(server, tmp_path, backend, batch=False), Launch(server, tmp_path, backend)
    expected, replies = await alone.ask(), await together.ask()
    assert [replace(r, tier=None, latency_s=0) for r in replies] == [
        replace(r, tier=None, latency_s=0) for r in expected
    ]
    assert len({reply.text for reply in replies}) > 2
    assert (server.counts["requests"], server.counts["batches"], server.counts["batched"]) == (SCENES, 1, SCENES)
    assert server.counts["files_deleted"] == (backend != "anthropic")
    assert together.admission.billed.dollars == pytest.approx(alone.admission.billed.dollars / 2)
    spend = sum((Spend.of_reply(reply, 0, together.model.price) for reply in replies), Spend())
    assert (spend.batch_calls, spend.saved_by_batch) == (SCENES, pytest.approx(spend.dollars))


@every_api
async def test_a_pending_batch_is_taken_up_and_only_new_scenes_are_submitted(server, tmp_path, backend):
    first = await leave_pending(server, tmp_path, backend)
    assert first.batches.state == "waiting for a batch: 0 of 6 requests done"
    assert first.admission.unanswered.tokens == 0
    change(server, batch_s=0)
    assert answered(await Launch(server, tmp_path, backend).ask(range(SCENES + 2))) == SCENES + 2
    assert (server.counts["batches"], server.counts["batched"]) == (2, SCENES + 2)


@every_api
async def test_a_batch_whose_id_was_never_recorded_is_found_among_others_like_it(server, tmp_path, backend):
    ours, others = tmp_path / "ours", [tmp_path / str(index) for index in range(4)]
    for folder in (ours, *others):
        folder.mkdir()
    await leave_pending(server, others[0], backend)
    server.script_batches("hang")
    await Launch(server, ours, backend).leave_when(lambda: server.counts["batches"] == 2)
    for folder in others[1:]:
        await leave_pending(server, folder, backend)
    assert [batch.id for batch in read_batches(ours)] == [None]

    asking = asyncio.create_task(Launch(server, ours, backend).ask())
    await asyncio.sleep(0.3)  # past retry_deadline_s, while Anthropic cannot tell whose batch is whose
    change(server, batch_s=0)
    assert answered(await asking) == SCENES
    assert server.counts["batches"] == 5


@every_api
@pytest.mark.parametrize("event", ["drop", "server_error"])
async def test_a_submission_with_no_clear_answer_ends_in_one_batch(server, tmp_path, backend, event):
    server.script_batches(event)
    assert answered(await Launch(server, tmp_path, backend).ask()) == SCENES
    assert (server.counts["batched"], len(read_batches(tmp_path))) == (SCENES, 1)


async def test_a_batch_that_is_listed_late_is_not_submitted_again(server, tmp_path, monkeypatch):
    find, searches = APIS["openai_compatible"].find, []

    async def lagging(*arguments):
        searches.append(await find(*arguments))
        return searches[-1] if len(searches) > 3 else None

    monkeypatch.setattr(APIS["openai_compatible"], "find", lagging)
    server.script_batches("drop")
    assert answered(await Launch(server, tmp_path, retry_deadline_s=20).ask()) == SCENES
    assert (server.counts["batches"], len(searches)) == (1, 4)


@pytest.mark.parametrize("batch", [True, False])
async def test_replies_that_never_reached_a_journal_are_billed_without_the_provider(server, tmp_path, batch):
    first = Launch(server, tmp_path)
    replies, second = await first.ask(), Launch(server, tmp_path, batch=batch, api_key="revoked")
    assert [reply.text for reply in await second.ask()] == [reply.text for reply in replies]
    assert second.admission.billed == pytest.approx(first.admission.billed)


@every_api
async def test_only_what_expired_or_failed_goes_into_another_batch(server, tmp_path, backend):
    server.script_batches("expired")
    server.script("ok", "server_error", "ok")
    replies = await Launch(server, tmp_path, backend).ask()
    assert (answered(replies), server.counts["replies"], server.counts["batched"]) == (SCENES, SCENES, SCENES + 4)
    assert sorted(reply.faults for reply in replies) == [[]] * 2 + [["transient"]] * 4


async def test_a_request_gets_three_batches_in_a_launch(server, tmp_path):
    change(server, faults={"server_error": 1})
    assert answered(await Launch(server, tmp_path).ask()) == 0
    assert server.counts["batches"] == 3


@every_api
@pytest.mark.parametrize(
    ("event", "got", "words"), [("cancelled", 3, "cancelled"), ("incomplete", 5, "leave"), ("failed", 0, "batch")]
)
async def test_what_a_batch_left_unanswered_waits_for_a_resume(server, tmp_path, backend, event, got, words):
    server.script_batches(event)
    outcomes = await (first := Launch(server, tmp_path, backend)).ask()
    assert (answered(outcomes), server.counts["batches"]) == (got, 1)
    assert all(words in message for message in faults(outcomes))
    assert (bool(first.admission.stopped), bool(first.admission.unanswered.dollars)) == (
        event == "failed",
        event == "incomplete",
    )
    assert answered(await Launch(server, tmp_path, backend).ask()) == SCENES
    assert server.counts["batched"] == 2 * SCENES - got


@every_api
async def test_a_request_that_is_too_long_fails_alone(server, tmp_path, backend):
    change(server, context_tokens=300)
    outcomes = await (launch := Launch(server, tmp_path, backend)).ask([1, 10**200, 2])
    assert [isinstance(outcome, Reply) for outcome in outcomes] == [True, False, True]
    assert (launch.admission.stopped, server.counts["batches"]) == (None, 1)


@every_api
async def test_batches_keep_to_the_limits_on_size(server, tmp_path, backend, monkeypatch):
    sizes, api = [], APIS[backend]

    async def measured(self, name, content, size, prepare=api.prepare):
        sizes.append(len(content.read()))
        content.seek(0)
        return await prepare(self, name, content, size)

    monkeypatch.setattr(api, "prepare", measured)
    monkeypatch.setattr(api, "max_requests", 4)
    await Launch(server, tmp_path, backend).ask()
    assert sorted(len(batch.requests) for batch in read_batches(tmp_path)) == [2, 4]
    monkeypatch.setattr(api, "max_bytes", sizes[1])
    outcomes = await Launch(server, tmp_path, backend).ask([10**1000, 6, 7, 8, 9])
    assert (answered(outcomes), max(sizes[2:])) == (4, sizes[1])
    assert "larger than" in outcomes[0].message


@every_api
async def test_a_small_queue_is_fed_in_parts(server, tmp_path, backend):
    change(server, batch_queue=2, batch_s=0.03)
    assert answered(await Launch(server, tmp_path, backend, retry_deadline_s=1).ask()) == SCENES
    assert server.counts["batched"] == SCENES


async def test_a_queue_that_stays_full_stops_the_model(server, tmp_path):
    (other := tmp_path / "other").mkdir()
    await leave_pending(server, other)
    change(server, batch_queue=SCENES)
    outcomes = await Launch(server, tmp_path, retry_deadline_s=0.005).ask()
    assert ["token_limit_exceeded" in message for message in faults(outcomes)] == [True] * SCENES


@every_api
async def test_a_spent_quota_stops_the_model_and_leaves_nothing_pending(server, tmp_path, backend):
    server.script_batches("quota")
    assert answered(await (launch := Launch(server, tmp_path, backend)).ask()) == 0
    assert launch.admission.stopped
    assert read_batches(tmp_path) == []


async def test_an_outage_is_waited_out(server, tmp_path, caplog):
    await leave_pending(server, tmp_path)
    server.__exit__()
    asking = asyncio.create_task(Launch(server, tmp_path, retry_deadline_s=1).ask())
    await until(lambda: "cannot connect" in caplog.text)
    change(server, batch_s=0)
    server.__enter__()
    assert (answered(await asking), server.counts["batches"]) == (SCENES, 1)


@every_api
async def test_a_batch_that_cannot_be_reached_stays_pending(server, tmp_path, backend):
    await leave_pending(server, tmp_path, backend)
    change(server, batch_s=0)
    [path] = tmp_path.glob("batches/*")
    outcomes = await Launch(server, tmp_path, backend, api_key="another-key").ask()
    assert [f"delete {path}" in message for message in faults(outcomes)] == [True] * SCENES
    assert answered(await Launch(server, tmp_path, backend).ask()) == SCENES
    assert server.counts["batches"] == 1
    assert KEY not in path.read_text()


async def test_a_page_in_place_of_the_results_does_not_close_the_batch(server, tmp_path, monkeypatch):
    async def page(self, url):
        return [{}]

    with monkeypatch.context() as patch:
        patch.setattr(BatchApi, "rows", page)
        assert answered(await Launch(server, tmp_path, retry_deadline_s=0.005).ask()) == 0
    assert (answered(await Launch(server, tmp_path).ask()), server.counts["batches"]) == (SCENES, 1)


async def test_an_answer_lost_from_an_expired_batch_is_not_taken_for_expired(server, tmp_path, monkeypatch):
    async def short(self, url, rows=BatchApi.rows):
        return (await rows(self, url))[1:]

    monkeypatch.setattr(BatchApi, "rows", short)
    server.script_batches("expired")
    assert (answered(await Launch(server, tmp_path, "gemini").ask()), server.counts["batches"]) == (2, 1)


async def test_nothing_is_submitted_that_could_not_be_recorded(server, tmp_path, monkeypatch):
    def full(self, output):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(BatchRecord, "write", full)
    assert set(faults(await Launch(server, tmp_path).ask())) == {f"cannot write to {tmp_path}: No space left on device"}
    assert server.counts["batches"] == 0


async def test_a_budget_counts_pending_batches_and_is_never_passed(server, tmp_path):
    most = Launch(server, tmp_path).admission.costs.worst_case(RequestInfo.of(*question(0))).dollars
    cap = BudgetLimit(2.5 * most, in_dollars=True)
    await leave_pending(server, tmp_path, budgets=[Budget("the budget", cap)])
    assert server.counts["batched"] == 2

    launch = Launch(server, tmp_path, budgets=[budget := Budget("the budget", cap)])
    asking = asyncio.create_task(launch.ask(range(60)))
    await asyncio.sleep(0.2)
    assert server.counts["batched"] == 2
    change(server, batch_s=0)
    outcomes = await asking
    assert 2 < answered(outcomes) == server.counts["batched"] < 60
    assert "the budget" in launch.admission.stopped
    assert cap.amount >= budget.spent == pytest.approx(launch.admission.billed.dollars)


@pytest.mark.parametrize(("revision", "probes"), [("r", 0), (None, 1)])
async def test_the_cache_is_filled_and_spares_a_batch(server, tmp_path, revision, probes):
    (other := tmp_path / "other").mkdir()
    await Launch(server, other, cache=tmp_path / "cache", revision=revision).ask_checked(range(4))
    replies = await Launch(server, tmp_path, cache=tmp_path / "cache", revision=revision).ask_checked(range(SCENES))
    assert [reply.reused for reply in replies] == [True] * 4 + [False] * 2
    assert server.counts["batched"] == SCENES + probes


@pytest.mark.parametrize("refused", [2, SCENES + 1])
async def test_refusals_in_a_batch_count_only_if_another_request_is_answered(server, tmp_path, refused):
    server.script(*["refusal"] * refused)
    outcomes = await Launch(server, tmp_path).ask_checked(range(SCENES))
    if refused < SCENES:
        assert sum(outcome.refused for outcome in outcomes) == 2 and server.counts["batched"] == SCENES
    else:
        assert all("content filter" in outcome.message for outcome in outcomes)
        assert all(reply.text for reply in await Launch(server, tmp_path).ask_checked(range(SCENES)))


async def test_a_stored_batch_that_holds_a_credential_is_collected_and_rid_of_it(server, tmp_path):
    await leave_pending(server, tmp_path)
    [path] = tmp_path.glob("batches/*")
    record, body = json.loads(path.read_text()), {"hf_token": "made-up-token"}
    path.write_text(json.dumps(record | {"model": record["model"] | {"extra_body": body}}))
    change(server, batch_s=0)
    replies = await Launch(server, tmp_path, extra_body=body).ask()
    assert all(reply.text for reply in replies) and server.counts["batched"] == SCENES
    assert "made-up" not in path.read_text()


async def test_a_resume_that_would_lose_a_pending_batch_is_refused(server, tmp_path):
    await leave_pending(server, tmp_path)
    for fields, words in [
        ({"batch": False}, "resume with --batch"),
        ({"base_url": f"{server.base_url}/other"}, f"pending at {server.base_url};"),
        ({"temperature": 1}, "other settings"),
    ]:
        with pytest.raises(InputError, match=words):
            Launch(server, tmp_path, **fields)
    [path] = tmp_path.glob("batches/*")
    record = json.loads(path.read_text())
    for text, words in [
        (json.dumps(record | {"version": 2}), "version: 2 is unknown"),
        (json.dumps(record | {"id": "../files"}), "id: string should match"),
        (json.dumps(record | {"name": "0" * 16}), "name: is not"),
        ("{", "Expecting"),
    ]:
        path.write_text(text)
        with pytest.raises(InputError, match=f"{path.name}: {words}"):
            Launch(server, tmp_path)
