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
