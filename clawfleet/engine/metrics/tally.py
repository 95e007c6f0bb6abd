"""Answered calls, summed as far as they can be while any price can still be put on them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from clawfleet.engine.metrics.cost import cost_scores
from clawfleet.engine.records import Call
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.price import SHORT_TOKENS
from clawfleet.engine.vlm.usage import Usage, billed_usage


@dataclass(frozen=True, kw_only=True)
class Tally:
    """Calls that were served and are priced alike."""

    model: str | None = None
    provider: str | None = None
    fingerprint: str | None = None
    revision: str | None = None
    tier: str | None = None
    reused: bool = False
    estimated: bool = False  # the provider gave no usage
    calls: int
    usage: Usage
    charged: float | None = None  # dollars, where the provider states them

    @classmethod
    def of(cls, reply: Reply, prompt_chars: int) -> "Tally":
        usage = billed_usage(reply.usage)
        return cls(
            model=reply.model,
            provider=reply.provider,
            fingerprint=reply.fingerprint,
            revision=reply.revision,
            tier=reply.tier,
            reused=reply.reused,
            estimated=usage is None,
            calls=1,
            usage=usage or usage_in(cost_scores([(prompt_chars, replace(reply, usage=None))], 1)),
            charged=0.0 if reply.refused and not reply.usage else _charged(reply.usage or {}),  # it came as an error
        )


def tally(calls: Iterable[Call]) -> list[Tally]:
    return summed(Tally.of(call.reply, call.prompt_chars) for call in calls)


def summed(single_calls: Iterable[Tally]) -> list[Tally]:
    sums: dict[object, Tally] = {}
    for index, new in enumerate(single_calls):
        server = (new.model, new.provider, new.fingerprint, new.revision)
        kind = (*server, new.tier, new.reused, new.estimated, new.charged is None, new.charged == 0)
        key = kind if new.usage.input_tokens <= SHORT_TOKENS else index
        sums[key] = _sum(sums[key], new) if key in sums else new
    return list(sums.values())


def usage_in(cost: dict[str, Any]) -> Usage:
    """From the `cost` section of an episode's metrics."""
    counts = {key: cost[key] for key in ("input_tokens", "visible_output_tokens", "reasoning_tokens")}
    return Usage(**counts, total_tokens=sum(counts.values()))


def _sum(a: Tally, b: Tally) -> Tally:
    usage = Usage(**{key: count + getattr(b.usage, key) for key, count in vars(a.usage).items()})
    charged = None if a.charged is None or b.charged is None else a.charged + b.charged
    return replace(a, calls=a.calls + b.calls, usage=usage, charged=charged)


def _charged(usage: dict[str, Any]) -> float | None:
    """OpenRouter's. With the user's own vendor key, `cost` is only its fee."""
    parts = [usage.get("cost")]
    if usage.get("is_byok"):
        details = usage.get("cost_details")
        parts.append(details.get("upstream_inference_cost") if isinstance(details, dict) else None)
    sound = [part for part in parts if isinstance(part, int | float) and not isinstance(part, bool) and 0 <= part < 1e6]
    return float(sum(sound)) if len(sound) == len(parts) else None
