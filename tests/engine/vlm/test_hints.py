import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.vlm.faults import MAX_WAIT_S, wait_hint

NOW = 784111777.0  # 1994-11-06 08:49:37 UTC
RESETS = {"x-ratelimit-reset-requests": "0m30.5s", "x-ratelimit-reset-tokens": "500ms"}


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, None),
        ({"retry-after-ms": "250", "retry-after": "1"}, 0.25),
        ({"retry-after-ms": "soon", "retry-after": "1.5"} | RESETS, 1.5),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:47 GMT"}, 10),
        ({"retry-after": "Sun Nov  6 08:49:47 1994"}, 10),
        ({"retry-after": "Sun, 06 Nov 1994 08:00:00 GMT"}, None),
        ({"retry-after": "86400"}, MAX_WAIT_S),
        *[({"retry-after": bad}, None) for bad in ("-1", "nan", "inf", "1e999", "")],
        (RESETS, 30.5),
        (RESETS | {"x-ratelimit-remaining-requests": "99"}, 0.5),
        ({"x-ratelimit-reset-tokens": "-5s"}, None),
        ({"anthropic-ratelimit-tokens-reset": "1994-11-06T08:49:40Z"}, 3),
    ],
)
def test_the_first_usable_hint_is_taken(headers, seconds):
    assert wait_hint(headers, NOW, throttled=True) == seconds


def test_reset_times_are_no_hint_in_an_outage():
    assert wait_hint(RESETS, NOW, throttled=False) is None


PIECES = [
    "Sun,",
    " 06",
    " Nov",
    " 1994",
    " 99999999999999999999",
    " 08:49:47",
    " +9999",
    " GMT",
    "-",
    "1",
    ".",
    "s",
    "²",
]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join) | st.text(max_size=8))
def test_any_header_gives_a_bounded_wait_or_none(text):
    hint = wait_hint(dict.fromkeys(("retry-after", *RESETS), text), NOW, throttled=True)
    assert hint is None or 0 <= hint <= MAX_WAIT_S
