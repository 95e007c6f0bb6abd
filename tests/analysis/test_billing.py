import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import clawfleet
from clawfleet.analysis import billing
from clawfleet.engine.metrics.score import episode_health
from clawfleet.engine.metrics.spend import Spend, group_calls
from clawfleet.engine.records import Call
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import rollout_path, write_rollout
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.usage import Price
from clawfleet.errors import InputError
from tests.driver.support import logs_in, record_ends

PRICE = Price(input=2, output=10, cached_input=0.5, cache_write=3, flex=0.5, long_context=50_000, long_input=2)
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100}  # $0.003


def call(usage=USAGE, **reply):
    reply = Reply(text="x" * 40, usage=usage, **reply)
    return Call(step=0, stage="planner", attempt=0, prompt_chars=400, prompt_sha256="", reply=reply)


def spend_of(one, price):
    return Spend.of_reply(one.reply, one.prompt_chars, price)


def priced_copy(source, folder, price=PRICE):
    output = shutil.copytree(source, folder / "run")
    manifest = read_manifest(output)
    manifest.launches[-1]["price"] = price and price.model_dump()
    manifest.write(output)
    return output


def rewrite_first_episode(output, **reply):
    log = logs_in(output)[0]
    log.calls = [replace(call, reply=replace(call.reply, **reply)) for call in log.calls]
    write_rollout(output, log)
    return log


def test_calls_cost_the_same_one_by_one_as_in_tallies():
    long = {"prompt_tokens": 60_000, "completion_tokens": 0}
    odd = [call(tier="flex"), call(reused=True), call(None), call(USAGE | {"cost": 0.5}), call(long), call(long)]
    calls = [call()] * 60 + odd
    spend = sum((spend_of(one, PRICE) for one in calls), Spend())
    assert (
        vars(billing.price_tallies(group_calls(calls), PRICE)) == pytest.approx(vars(spend))
        and len(group_calls(calls)) == 7
    )
    assert spend.dollars == pytest.approx(0.18 + 0.0015 + 0.0003 + 0.5 + 2 * 0.24)
    assert (spend.calls, spend.estimated_calls, spend.reused_tokens) == (65, 1, 1100)
    assert spend.tokens == 62 * 1100 + 110 + 120_000
    assert [spend.saved_by_flex, spend.saved_by_response_cache] == pytest.approx([0.0015, 0.003])


@pytest.mark.parametrize(("read", "written", "saved"), [(800, 0, 0.0012), (0, 1000, -0.001)])
def test_the_savings_and_the_bill_add_up_to_the_plain_price(read, written, saved):
    [row] = group_calls([call(tier="flex")])
    row = replace(row, usage=replace(row.usage, cached_tokens=read, cache_write_tokens=written))
    spend = Spend.of_group(row, PRICE)
    assert spend.saved_by_prefix_cache == pytest.approx(saved / 2)
    assert spend.dollars + spend.saved_by_prefix_cache + spend.saved_by_flex == pytest.approx(0.003)
    assert Spend.of_group(row, None).saved_by_prefix_cache is None


@pytest.mark.parametrize(
    ("stated", "dollars"),
    [
        ({"cost": 0.25}, 0.25),
        ({"cost": 0}, 0),
        ({"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}, 5.25),
        ({"cost": 0.25, "is_byok": True}, None),
        *(({"cost": odd}, None) for odd in (None, -1, True, "1", float("nan"), 10**400, {"total": 1})),
    ],
)
def test_without_a_price_only_the_providers_own_figure_is_known(stated, dollars):
    assert (Spend() + spend_of(call(USAGE | stated), None)).dollars == dollars


def test_the_bill_is_what_the_provider_counted_with_or_without_finished_episodes(undisturbed, tmp_path):
    output, counts = priced_copy(undisturbed.output, tmp_path), undisturbed.counts
    whole = clawfleet.load_run(output)
    assert whole.bill["dollars"] == pytest.approx(
        (2 * counts["prompt_tokens"] + 10 * counts["completion_tokens"]) / 1e6
    )
    assert whole.bill["calls"] == counts["replies"] and not whole.mixed
    assert billing.bill_sentences(whole)[0].startswith(f"Bill: {billing.format_dollars(whole.bill['dollars'])} for ")

    first, second = read_manifest(output).episodes
    shutil.rmtree(rollout_path(output, first))
    path = journal.journal_path(output, first)
    path.write_bytes(path.read_bytes()[: record_ends(path.read_bytes())[-2] + 9])  # its last step is torn
    journal.journal_path(output, second).unlink()
    partial = clawfleet.load_run(output)
    assert not partial.complete and partial.bill == whole.bill


def test_an_unknown_price_is_not_zero_and_a_damaged_one_is_named(undisturbed, tmp_path):
    assert undisturbed.result.bill["dollars"] is None
    [line] = billing.bill_sentences(undisturbed.result)
    assert "unknown" in line and "$" not in line
    with pytest.raises(InputError, match=r"run\.json: launches: price: input"):
        clawfleet.load_run(priced_copy(undisturbed.output, tmp_path, PRICE.model_copy(update={"input": -1})))


def test_a_first_version_folder_is_billed_from_its_journal_or_else_from_its_metrics(tmp_path):
    output = priced_copy(Path(__file__).parents[1] / "stored" / "v1", tmp_path)
    exact = clawfleet.load_run(output)
    [cost] = [metrics["cost"] for metrics in exact.episodes.values()]
    assert exact.bill["dollars"] == pytest.approx((2 * cost["input_tokens"] + 10 * cost["visible_output_tokens"]) / 1e6)
    assert exact.bill["estimated_calls"] == 0
    shutil.rmtree(output / "journal")
    rough = clawfleet.load_run(output)
    assert rough.bill == exact.bill | {"estimated_calls": cost["vlm_calls"]}
    assert "estimated" in billing.bill_sentences(rough)[1]


def test_reused_replies_keep_their_tokens_in_the_metric_and_leave_the_bill(undisturbed, tmp_path):
    output = priced_copy(undisturbed.output, tmp_path)
    before = clawfleet.load_run(output)
    log = rewrite_first_episode(output, reused=True)
    after = clawfleet.load_run(output)
    assert after.summary == before.summary and after.bill["reused_calls"] == len(log.calls)
    assert 0 < after.bill["dollars"] == pytest.approx(before.bill["dollars"] - after.bill["saved_by_response_cache"])
    assert after.bill["dollars"] < before.bill["dollars"] and "Response cache" in billing.bill_sentences(after)[1]


@pytest.mark.parametrize(
    ("change", "mixed"),
    [
        ({"model": "m2 \x1b[2J\n|"}, True),
        ({"fingerprint": "other"}, False),
        ({"revision": "b"}, True),
        ({"model": None, "fingerprint": None}, False),
    ],
)
def test_a_change_of_model_makes_a_run_mixed_and_not_comparable(undisturbed, tmp_path, change, mixed):
    output = priced_copy(undisturbed.output, tmp_path)
    manifest = read_manifest(output)
    manifest.model_copy(update={"comparable": True, "differences": []}).write(output)
    log = rewrite_first_episode(output, **change)
    for path in output.glob("*/rollout_00/health.json"):
        row = json.loads(path.read_bytes())
        path.write_text(json.dumps(row | {"counts": row["counts"] | {"simulated_calls": 0}}))
    result = clawfleet.load_run(output)
    assert (result.mixed, result.comparable, bool(result.differences)) == (mixed, not mixed, mixed)
    [changed] = [server for server in result.served_by if change.items() <= server.items()]
    assert changed["calls"] == len(log.calls)
    last = billing.bill_sentences(result)[-1]
    assert last.startswith("Mixed") == mixed and last.isprintable()


def test_timeouts_are_counted(undisturbed):
    log = logs_in(undisturbed.output)[0]
    log.calls = [call(faults=["timeout", "transient", "timeout"]), call(faults=["throttled"])]
    assert episode_health(log)["timeouts"] == 2


@pytest.mark.parametrize(
    ("usage", "dollars"),
    [
        (USAGE | {"input_tokens": 0, "output_tokens": 0}, 0.003),
        (USAGE | {"total_tokens": 2000}, 0.012),
        (USAGE | {"total_tokens": 2000, "completion_tokens_details": {"reasoning_tokens": 900}}, 0.012),
        ({"prompt_tokens": 0, "completion_tokens": 0}, 0.0003),  # estimated
    ],
)
def test_a_gateways_odd_usage_is_billed_in_full(usage, dollars):
    assert spend_of(call(usage), PRICE).dollars == pytest.approx(dollars)


def test_a_refusal_that_came_as_an_error_costs_nothing_and_leaves_the_bill_known():
    assert (spend_of(call(None, refused=True), None) + spend_of(call(USAGE | {"cost": 0.5}), None)).dollars == 0.5
