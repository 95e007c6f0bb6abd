"""How long a provider asks us to wait."""

import math
import re
from collections.abc import Iterator, Mapping
from datetime import datetime, timezone
from email.utils import parsedate_to_datetime

MAX_WAIT_S = 60.0  # coming back early costs one more refusal, while a wild hint would stall a run

_DURATION_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(ms|s|m|h)")
_RETRY_DELAY = re.compile(r"""retryDelay["']: ?["']([\d.]{1,19}s)""")  # Gemini's, in the details of an error
_UNIT_S = {"ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0}


def wait_hint(headers: Mapping[str, str], now: float, *, throttled: bool, body: str = "") -> float | None:
    """Seconds, from the first usable hint. Headers' names are in lower case; `now` is Unix time."""
    hints = _hints(headers, now, throttled, body)
    return next((min(hint, MAX_WAIT_S) for hint in hints if 0 <= hint < math.inf), None)


def _hints(headers: Mapping[str, str], now: float, throttled: bool, body: str) -> Iterator[float]:
    """NaN stands for a header that is absent or unreadable."""
    yield _number(headers.get("retry-after-ms", "")) / 1000
    yield _number(headers.get("retry-after", ""))
    yield _http_date(headers.get("retry-after", "")) - now
    if delay := _RETRY_DELAY.search(body):
        yield _duration(delay[1])
    if not throttled:
        return  # the reset times come with every response, and say nothing about an outage
    # With requests to spare, the limit that was hit is the one on tokens.
    if not _number(headers.get("x-ratelimit-remaining-requests", "")) > 0:
        yield _duration(headers.get("x-ratelimit-reset-requests", ""))
    yield _duration(headers.get("x-ratelimit-reset-tokens", ""))
    for limit in ("requests", "tokens"):
        yield _rfc3339(headers.get(f"anthropic-ratelimit-{limit}-reset", "")) - now


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _duration(text: str) -> float:
    """Such as `1m30s` or `500ms`."""
    if not text or _DURATION_PART.sub("", text):
        return math.nan
    return sum(float(amount) * _UNIT_S[unit] for amount, unit in _DURATION_PART.findall(text))


def _http_date(text: str) -> float:
    try:
        moment = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return math.nan
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _rfc3339(text: str) -> float:
    try:
        return datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z").timestamp()
    except ValueError:
        return math.nan
