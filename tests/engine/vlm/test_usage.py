"""Token counts and prices."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.vlm import usage as prices
from clawfleet.engine.vlm.config import load_model_config, price_of
from clawfleet.engine.vlm.usage import Price, Usage, listed_price, normalize_usage
from clawfleet.errors import InputError
from tests.data import protocol_cases
from tests.driver.support import model_file
from tests.engine.vlm.loopback import as_recorded


@protocol_cases("usage")
def test_usage_is_normalised_as_recorded(case):
    normalized = [normalize_usage(call["usage"]) for call in case["calls"]]
    assert [*map(as_recorded, normalized)] == case["expected"]["normalized"]


@pytest.mark.parametrize("junk", [-1, None, "many", float("nan"), float("inf"), 10**400, [3], {}])
def test_a_value_that_is_no_count_gives_way_to_the_next_name(junk):
    usage = {"input_tokens": junk, "prompt_tokens": "7", "completion_tokens": 3, "completion_tokens_details": junk}
    assert normalize_usage(usage) == Usage(input_tokens=7, visible_output_tokens=3, reasoning_tokens=0, total_tokens=10)


@pytest.mark.parametrize(
    ("extra", "counts"),
    [
        ({"prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}}, (60, 30)),
        ({"prompt_tokens_details": {"cached_tokens": 80, "cache_write_tokens": 90}}, (80, 20)),
        ({"cached_content_token_count": 500}, (100, 0)),
        ({"prompt_tokens_details": "none"}, (0, 0)),
    ],
)
def test_cached_tokens_are_a_part_of_the_input(extra, counts):
    usage = normalize_usage({"prompt_tokens": 100, "completion_tokens": 3} | extra)
    assert (usage.input_tokens, usage.cached_tokens, usage.cache_write_tokens) == (100, *counts)


FULL = Price(
    input=4,
    output=20,
    cached_input=1,
    cache_write=5,
    flex=0.5,
    priority=2,
    long_context=50_000,
    long_input=2,
    long_output=1.5,
)


def usage(given, visible, reasoning=0, read=0, written=0):
    counts = {"visible_output_tokens": visible, "reasoning_tokens": reasoning, "total_tokens": 0}
    return Usage(input_tokens=given, cached_tokens=read, cache_write_tokens=written, **counts)


def test_each_kind_of_token_has_its_rate_and_each_tier_its_factor():
    mixed = usage(10_000, 300, 200, read=6000, written=1000)
    assert FULL.cost(mixed, None) == pytest.approx(0.012 + 0.006 + 0.005 + 0.010)
    assert [FULL.cost(mixed, tier) for tier in ("FLEX", "priority", "new")] == pytest.approx([0.0165, 0.066, 0.033])
    assert Price(input=4, output=20).cost(mixed, "flex") == pytest.approx(0.05)
    assert FULL.cost(usage(100_000, 1000), None) == pytest.approx(0.8 + 0.03)
    assert FULL.cost(usage(100_000, 1000), None, calls=10) == pytest.approx(0.4 + 0.02)


@settings(derandomize=True, deadline=None, max_examples=100, database=None)
@given(st.lists(st.integers(0, 100_000), min_size=7, max_size=7), st.sampled_from([None, "flex", "priority"]))
def test_no_call_costs_more_than_the_most(counts, tier):
    *call, more_in, more_out = counts
    assert 0 <= FULL.cost(usage(*call), tier) <= FULL.max_cost(call[0] + more_in, call[1] + call[2] + more_out)


@pytest.mark.parametrize(
    ("base_url", "keys", "listed"),
    [
        (None, {}, True),
        ("https://API.openai.com/v1/", {}, True),
        (None, {"model": "gpt-5.5-2031-01-31"}, True),
        (None, {"extra_body": {"service_tier": "flex"}}, True),
        (None, {"model": "gpt-5.5-turbo"}, False),
        (None, {"extra_body": {"service_tier": "ultrafast"}}, False),
        (None, {"extra_body": {"speed": "fast"}}, False),
        ("http://127.0.0.1:8000/v1", {}, False),
        ("https://api.openai.com.example/v1", {}, False),
        ("https://api.anthropic.com/v1", {}, False),
    ],
)
def test_the_table_speaks_only_for_the_vendors_own_host(tmp_path, base_url, keys, listed):
    price = price_of(load_model_config(model_file(tmp_path, base_url, **{"model": "gpt-5.5"} | keys)))
    assert (price is not None) == listed
    assert not listed or (price.output > price.input > 0 and price.date and "genai-prices" in price.source)


def test_the_configs_price_comes_first_even_at_zero(tmp_path):
    model = load_model_config(model_file(tmp_path, None, model="gpt-5.5", price={"input": 0, "output": "0"}))
    assert price_of(model) == Price(input=0, output=0)


@pytest.mark.parametrize("odd", [{"input": -1}, {"flex": 2}, {"cached_input": True}, {"output": None}, {"cached": 1}])
def test_a_bad_price_is_refused(tmp_path, odd):
    with pytest.raises(InputError, match=f"price(: unknown key '|[.]){next(iter(odd))}"):
        load_model_config(model_file(tmp_path, None, price={"input": 1, "output": 2} | odd))


def test_every_row_is_a_price_and_an_announced_change_waits_for_its_day(tmp_path, monkeypatch):
    table = json.loads(prices._TABLE.read_bytes())
    assert all(Price(**row["price"]).input > 0 for row in table["models"])
    old = {"host": "h", "names": ["m"], "price": {"input": 1, "output": 1}}
    new = old | {"since": "2030-01-01", "price": {"input": 2, "output": 2}}
    monkeypatch.setattr(prices, "_TABLE", tmp_path / "prices.json")
    prices._TABLE.write_text(json.dumps(table | {"models": [old, new]}))
    assert [listed_price("h", "m", day).input for day in ("2029-12-31", "2030-01-01")] == [1, 2]
