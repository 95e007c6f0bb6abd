import asyncio
import json
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

import clawfleet
from clawfleet.bench.coverage import PRICE, coverage, simulate_episodes, simulated_task
from clawfleet.driver.estimate import Forecaster, estimate, estimates_json, estimates_text, total_estimate
from clawfleet.driver.forecast import EpisodeUsage, episodes_at_each_step, pilot_episodes, stop_chances
from clawfleet.driver.launch import log_warnings
from clawfleet.driver.schedule import FleetSizer
from clawfleet.engine import workload
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.store import journal
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.vlm.messages import Image
from clawfleet.errors import InputError
from tests.driver.support import model_file, record_ends


@pytest.fixture
def task(tmp_path):
    def make(model=None, **flags):
        path = model_file(
            tmp_path, **{"base_url": "http://127.0.0.1:1/v1", "price": {"input": 2, "output": 10}} | (model or {})
        )
        flags = {"episodes": "builtin:100", "output": tmp_path / "run"} | flags
        return HumanClawTask(clawfleet.RunConfig(model_config=path, **flags))

    return make


def piloted(task, spend, steps=100, seconds=200.0, concurrency=10):
    """After 20 equal episodes that never stopped."""
    usage = [EpisodeUsage(steps=steps, finished=steps == 100, seconds=seconds, spend=spend)] * 20 + [
        EpisodeUsage()
    ] * 80
    return Forecaster(task, task.model, task.model.price).estimate(usage, concurrency)


@pytest.mark.parametrize("settings", [{}, {"history": 0}], ids=["stops", "never stops"])
def test_the_interval_covers_the_simulated_provider_and_a_pilot_narrows_it(tmp_path, settings):
    task, rng = simulated_task(tmp_path, max_steps=20, **settings), random.Random(0)
    pool = asyncio.run(simulate_episodes(task, 50, rng))
    free, cut, whole = (coverage(task, pool, 60, pilot, 30, rng) for pilot in ((0, 0), (15, 6), (15, 20)))
    assert min(free[0], cut[0], whole[0]) >= 0.8
    assert whole[1] < cut[1] < free[1] / 2


def test_episodes_that_are_still_going_count_against_the_short_ones_that_finished():
    rng = np.random.default_rng(0)
    true = rng.geometric(0.02, 400)
    chances = stop_chances(np.minimum(true, 30), true <= 30, 100, True, 500, rng)
    mean = np.median(episodes_at_each_step([0] * 400, chances, rng).sum(axis=1)) / 400
    assert true[true <= 30].mean() < 15 and mean == pytest.approx(np.minimum(true, 100).mean(), rel=0.15)


def test_the_free_estimate_follows_the_settings_and_writes_nothing(task):
    def middle(what, model=None, **flags):
        return getattr(estimate(task(model, **flags), 10).in_all, what).middle

    usual = middle("input_tokens")
    assert all(middle("input_tokens", **less) < 0.7 * usual for less in ({"history": 0}, {"verifier": False}))
    assert all(middle("input_tokens", **more) > 1.3 * usual for more in ({"history": 50}, {"images": 10}))
    assert middle("input_tokens", max_steps=10) < usual / 8
    assert middle("output_tokens", {"reasoning_effort": "high"}) > 1.5 * middle(
        "output_tokens", {"reasoning_effort": "none"}
    )
    flex = {"price": {"input": 2, "output": 10, "flex": 0.5}, "service_tier": "flex"}
    assert middle("dollars", flex) == pytest.approx(middle("dollars") / 2)
    assert not task().output.exists()


@pytest.mark.parametrize(("agent", "images"), [("planner", [2, 2]), ("bare", [2, 2]), ("tools", [2, 4])])
def test_a_depth_map_and_a_larger_camera_count_in_the_size_of_requests(task, agent, images):
    deep, large = (task(agent=agent, max_steps=2, observe="depth", camera_size=side) for side in (448, 896))
    assert [*deep.request_profile().images] == images == [*large.request_profile().images / 4]
    assert sum(isinstance(part, Image) for part in deep.largest_request()) == images[-1]
    assert large.resources.images == 4 * deep.resources.images > 4


def test_the_free_estimate_of_a_whole_split_covers_the_published_run(task):
    found = estimate(task(episodes="builtin:1218"), 1)
    assert found.in_all.input_tokens.low < workload.STEPS * workload.INPUT_TOKENS < found.in_all.input_tokens.high
    assert found.in_all.output_tokens.low < workload.STEPS * workload.OUTPUT_TOKENS < found.in_all.output_tokens.high
    assert found.hours_left.middle == pytest.approx(workload.STEPS * workload.MODEL_STEP_S / 3600, rel=0.5)


def test_hours_follow_the_concurrency_and_the_rate_limits(task):
    spend = Spend(calls=150, input_tokens=400_000, output_tokens=30_000, dollars=1.1)

    def hours(model=None, **more):
        return piloted(task(model), spend, **more).hours_left.middle

    assert hours(concurrency=1) == pytest.approx(80 * 200 / 3600, rel=0.05)
    assert hours(concurrency=80) == pytest.approx(200 / 3600, rel=0.05)
    assert hours({"max_in_flight": 4}) == hours(concurrency=4)
    assert hours({"requests_per_minute": 10}) == pytest.approx(80 * 150 / 600, rel=0.05)
    assert hours({"tokens_per_minute": 43_000}) == pytest.approx(800 / 60, rel=0.05)


def test_without_a_price_dollars_are_unknown_unless_the_provider_states_them(task):
    unpriced, spend = task({"price": None}), Spend(calls=150, input_tokens=400_000, output_tokens=30_000, dollars=2.0)
    free = estimate(unpriced, 10)
    assert free.in_all.dollars is None and total_estimate([free, estimate(task(), 10)]).in_all.dollars is None
    assert "unknown" in estimates_text([free]) and "$" not in estimates_text([free])
    assert piloted(unpriced, replace(spend, dollars=None)).left.dollars is None
    assert piloted(unpriced, spend).in_all.dollars.middle == pytest.approx(200, rel=0.05)


def test_replies_from_the_response_cache_do_not_make_the_rest_look_free(task):
    found = piloted(task(), Spend(reused_calls=150, reused_tokens=430_000), seconds=1.0)
    assert found.in_all == found.left and found.left.dollars.low > 40 and found.hours_left.low > 0.5


def test_a_folder_counts_toward_its_run(task, undisturbed, tmp_path):
    output = shutil.copytree(undisturbed.output, tmp_path / "run")
    same, counts = task(**undisturbed.flags), undisturbed.counts
    true = (PRICE.input * counts["prompt_tokens"] + PRICE.output * counts["completion_tokens"]) / 1e6
    done = estimate(same, 1)
    assert [*vars(done.in_all.dollars).values()] == pytest.approx([true] * 3)
    assert (done.finished, done.left.dollars.high, done.hours_left.high) == (2, 0, 0)

    shutil.rmtree(rollout_path(output, same.episodes[0]))
    path = journal.journal_path(output, same.episodes[0])
    path.write_bytes(path.read_bytes()[: record_ends(path.read_bytes())[-2]])  # the last step's calls, but not the step
    nearly = estimate(same, 1)
    assert (nearly.finished, nearly.pilot_steps) == (1, 5)
    assert nearly.in_all.dollars.middle - nearly.left.dollars.middle == pytest.approx(true)
    assert nearly.left.dollars.middle < true / 12

    larger = estimate(task(**undisturbed.flags | {"episodes": "builtin:20"}), 1).in_all.dollars
    assert larger.low < 10 * true < larger.high < 2 * larger.low
    with pytest.raises(InputError, match="history"):
        estimate(task(**undisturbed.flags, history=0), 1)


def test_a_total_adds_the_costs_and_the_hours_of_runs_that_share_a_limit(task, tmp_path):
    one = replace(estimate(task({"requests_per_minute": 1}), 10), name="a|b\x1b")
    baseline = estimate(
        HumanClawTask(clawfleet.RunConfig(output=tmp_path / "oracle", agent="oracle", episodes="builtin:3")), 1
    )
    apart, shared = total_estimate([one, replace(one, model="other"), baseline]), total_estimate([one, one])
    assert apart.in_all.dollars.high == 2 * one.in_all.dollars.high and apart.episodes == 203
    assert (apart.hours_left, shared.hours_left.low) == (one.hours_left, 2 * one.hours_left.low)
    assert "| a\\|b " in (text := estimates_text([one, baseline])) and "| Total" in text and "\x1b" not in text
    assert json.loads(json.dumps(estimates_json([one, one]), allow_nan=False))["total"]["left"]["tokens"]["low"] > 0


def test_a_pilot_is_a_fair_sample_that_a_larger_one_continues(task):
    whole = task(episodes="builtin:1218")
    pilot = pilot_episodes(whole, 60)
    assert len({episode.object_category for episode in pilot}) == 6
    assert len({episode.scene_id for episode in pilot}) > 25 and pilot[:10] == pilot_episodes(whole, 10)
    assert pilot != pilot_episodes(task(episodes="builtin:1218", seed=1), 60)
    assert sorted(e.key for e in pilot_episodes(whole, 5000)) == sorted(e.key for e in whole.episodes)


def test_the_free_estimate_allows_for_cache_writes_that_were_not_asked_for(task):
    def dollars(cache_write, **fields):
        price = {"input": 2, "output": 0, "cached_input": 0, "cache_write": cache_write}
        return estimate(task({"price": price, **fields}), 1).in_all.dollars.middle

    assert dollars(2.5) == pytest.approx(1.25 * dollars(2))
    assert dollars(2.5, cache_breakpoint=True) == pytest.approx(dollars(2))


@pytest.mark.parametrize(("name", "priced"), [("gpt-5.5", True), ("gpt-unlisted", False), ("Qwen3.6-27B", False)])
def test_a_model_with_no_price_is_named_before_the_run(task, caplog, name, priced):
    found = task({"model": name, "price": None} | ({"base_url": None} if name.startswith("gpt") else {}))
    log_warnings([(found, [])], FleetSizer(found).size(1, 1))  # it sends nothing
    assert (f"the price of {name} is unknown" in caplog.text) != priced
