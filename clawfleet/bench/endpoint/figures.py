"""From the endings of requests to a level's figures, and from the levels to the knee. No clock and no I/O."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clawfleet.bench.endpoint.load import Ending, Level
from clawfleet.bench.report import spread
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.usage import normalize_usage

KNEE_SHARE = 0.8  # of the best rate. The level below a knee gives about half, so noise seldom crosses this
MOST_FAILED = 0.1
RULE = (
    f"the lowest concurrency that gives {KNEE_SHARE:.0%} of the best rate, "
    f"among those where at most {MOST_FAILED:.0%} of the requests failed"
)


def figures(level: Level, endings: Sequence[Ending]) -> dict[str, Any]:
    """Rates count answers only, and have one value for each round. Errors are counted over all of the requests."""
    size, first = level.round_size, level.concurrency
    starts = range(first, first + level.rounds * size, size)
    rounds = [(_replies(endings[at : at + size]), endings[at + size - 1].at - endings[at - 1].at) for at in starts]
    timed = [reply for replies, _ in rounds for reply in replies]
    counted = bool(timed) and all(normalize_usage(reply.usage) for reply in timed)

    def rate(amount: Callable[[Reply], int]) -> dict[str, float]:
        return spread([sum(map(amount, replies)) / max(seconds, 1e-9) for replies, seconds in rounds])

    faults = [ending.outcome for ending in endings if isinstance(ending.outcome, Fault)]
    latencies = [reply.latency_s for reply in timed]
    return {
        "concurrency": level.concurrency,
        "requests": len(endings),
        "timed_answers": len(timed),
        "latency_s": {f"p{rank}": float(np.percentile(latencies, rank)) for rank in (50, 95, 99)} if timed else None,
        "requests_per_s": rate(lambda reply: 1),
        "input_tokens_per_s": rate(lambda reply: _tokens(reply)[0]) if counted else None,
        "output_tokens_per_s": rate(lambda reply: _tokens(reply)[1]) if counted else None,
        "truncated": sum(reply.truncated for reply in _replies(endings)),
        "errors": dict(Counter(fault.kind for fault in faults).most_common()),
        "error_examples": {fault.kind: fault.message for fault in faults},
    }


def failed_share(row: dict[str, Any]) -> float:
    return sum(row["errors"].values()) / row["requests"]


def knee(rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """By RULE. It is not `reached` if it is the highest concurrency tried, since a higher one may give more."""
    rates = {row["concurrency"]: row["requests_per_s"]["median"] for row in rows if failed_share(row) <= MOST_FAILED}
    if not rates:
        return None
    found = min(concurrency for concurrency, rate in rates.items() if rate >= KNEE_SHARE * max(rates.values()))
    return {"concurrency": found, "reached": found < rows[-1]["concurrency"], "rule": RULE}


def _replies(endings: Sequence[Ending]) -> list[Reply]:
    return [ending.outcome for ending in endings if isinstance(ending.outcome, Reply)]


def _tokens(reply: Reply) -> tuple[int, int]:
    """In and out. Reasoning is output, since the server had to write it."""
    usage = normalize_usage(reply.usage)
    return (usage.input_tokens, usage.visible_output_tokens + usage.reasoning_tokens) if usage else (0, 0)
