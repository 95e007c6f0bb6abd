import pytest

from clawfleet.engine.vlm.usage import Usage, normalize_usage
from tests.data import protocol_cases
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
