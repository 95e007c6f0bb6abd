"""What model calls cost: the paper's token metric, and the bill in dollars.

Calls are first summed into `CallGroup`s, which need no price and are stored with each episode. A `Spend` is a group
with a price applied.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from clawfleet.engine.records import Call
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.usage import SHORT_TOKENS, Price, Usage, billed_usage, normalize_usage

CHARS_PER_TOKEN = 4  # used to estimate the tokens of a reply that reports no usage


def cost_scores(calls: Sequence[tuple[int, Reply]], decision_steps: int) -> dict[str, Any]:
    """The `cost` section of `metrics.json`. `calls` holds (prompt characters, reply) for every answered attempt."""
    exact = sent = visible = reasoning = 0
    for prompt_chars, reply in calls:
        if usage := normalize_usage(reply.usage):
            exact += 1
            sent += usage.input_tokens
            visible += usage.visible_output_tokens
            reasoning += usage.reasoning_tokens
        else:
            sent += math.ceil(prompt_chars / CHARS_PER_TOKEN)
            visible += math.ceil(len(reply.output) / CHARS_PER_TOKEN)
    if not calls:
        source = "unavailable_no_calls"
    elif exact == len(calls):
        source = "provider_exact"
    else:
        source = "mixed_exact_and_estimated" if exact else "estimated_chars_div_4"
    return {
        "decision_steps": decision_steps,
        "vlm_calls": len(calls),
        "token_source": source,
        "input_tokens": sent,
        "visible_output_tokens": visible,
        "reasoning_tokens": reasoning,
        "input_tokens_per_step": sent / max(1, decision_steps),
        "visible_output_tokens_per_step": visible / max(1, decision_steps),
    }


@dataclass(frozen=True, kw_only=True)
class CallGroup:
    """The summed usage of calls that came from the same server and are priced at the same rates."""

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
    def of(cls, reply: Reply, prompt_chars: int) -> "CallGroup":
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
            usage=usage or usage_from_cost(cost_scores([(prompt_chars, replace(reply, usage=None))], 1)),
            # A refusal with no usage came as an error, which is not billed.
            charged=0.0 if reply.refused and not reply.usage else _charged(reply.usage or {}),
        )


def group_calls(calls: Iterable[Call]) -> list[CallGroup]:
    return merge_groups(CallGroup.of(call.reply, call.prompt_chars) for call in calls)


def merge_groups(single_calls: Iterable[CallGroup]) -> list[CallGroup]:
    """Sums groups of one call each. A call with a long prompt stays separate, since it may bear a surcharge."""
    sums: dict[object, CallGroup] = {}
    for index, new in enumerate(single_calls):
        server = (new.model, new.provider, new.fingerprint, new.revision)
        kind = (*server, new.tier, new.reused, new.estimated, new.charged is None, new.charged == 0)
        key = kind if new.usage.input_tokens <= SHORT_TOKENS else index
        sums[key] = _sum(sums[key], new) if key in sums else new
    return list(sums.values())


def usage_from_cost(cost: dict[str, Any]) -> Usage:
    """The token counts in the `cost` section of an episode's metrics."""
    counts = {key: cost[key] for key in ("input_tokens", "visible_output_tokens", "reasoning_tokens")}
    return Usage(**counts, total_tokens=sum(counts.values()))


def _sum(a: CallGroup, b: CallGroup) -> CallGroup:
    usage = Usage(**{key: count + getattr(b.usage, key) for key, count in vars(a.usage).items()})
    charged = None if a.charged is None or b.charged is None else a.charged + b.charged
    return replace(a, calls=a.calls + b.calls, usage=usage, charged=charged)


def _charged(usage: dict[str, Any]) -> float | None:
    """The cost that OpenRouter reports. With the user's own vendor key, `cost` is only OpenRouter's fee."""
    parts = [usage.get("cost")]
    if usage.get("is_byok"):
        details = usage.get("cost_details")
        parts.append(details.get("upstream_inference_cost") if isinstance(details, dict) else None)
    valid = [part for part in parts if isinstance(part, int | float) and not isinstance(part, bool) and 0 <= part < 1e6]
    return float(sum(valid)) if len(valid) == len(parts) else None


@dataclass(frozen=True, kw_only=True)
class Spend:
    """Tokens and dollars spent. A dollar amount of None is unknown, and so is any sum that includes one.

    Replies from the response cache count only in `reused_calls`, `reused_tokens` and `saved_by_response_cache`.
    """

    dollars: float | None = 0.0
    calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0  # of the input
    cache_write_tokens: int = 0  # of the input
    output_tokens: int = 0
    reasoning_tokens: int = 0  # of the output
    estimated_calls: int = 0  # the provider reported no usage
    charged_calls: int = 0  # the provider stated their cost
    flex_calls: int = 0
    batch_calls: int = 0
    reused_calls: int = 0
    reused_tokens: int = 0
    saved_by_prefix_cache: float | None = 0.0  # below 0 when writes cost more than reads saved
    saved_by_flex: float | None = 0.0
    saved_by_batch: float | None = 0.0
    saved_by_response_cache: float | None = 0.0

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Spend") -> "Spend":
        pairs = ((key, mine, getattr(other, key)) for key, mine in vars(self).items())
        sums: dict[str, Any] = {key: None if a is None or b is None else a + b for key, a, b in pairs}
        return Spend(**sums)

    @classmethod
    def of_reply(cls, reply: Reply, prompt_chars: int, price: Price | None) -> "Spend":
        return cls.of_group(CallGroup.of(reply, prompt_chars), price)

    @classmethod
    def of_group(cls, group: CallGroup, price: Price | None) -> "Spend":
        usage, calls = group.usage, group.calls
        output = usage.visible_output_tokens + usage.reasoning_tokens
        listed = price.cost(usage, group.tier, calls) if price else None
        # A gateway that does not know the price, or bills elsewhere, reports a cost of 0 for tokens that it counted.
        stated = group.charged is not None and not (group.charged == 0 and listed and not group.estimated)
        dollars = group.charged if stated else listed
        if group.reused:
            return cls(reused_calls=calls, reused_tokens=usage.input_tokens + output, saved_by_response_cache=dollars)

        flex, batch = ((group.tier or "").lower() == tier for tier in ("flex", "batch"))
        uncached = replace(usage, cached_tokens=0, cache_write_tokens=0)
        by_prefix, by_tier = (0.0 if uncached == usage else None), None
        if price and listed is not None:
            undiscounted = price.cost(uncached, group.tier, calls)
            by_prefix = undiscounted - listed
            by_tier = price.cost(uncached, None, calls) - undiscounted
        return cls(
            dollars=dollars,
            calls=calls,
            input_tokens=usage.input_tokens,
            cached_tokens=usage.cached_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            output_tokens=output,
            reasoning_tokens=usage.reasoning_tokens,
            estimated_calls=calls * group.estimated,
            charged_calls=calls * stated,
            flex_calls=calls * flex,
            batch_calls=calls * batch,
            saved_by_prefix_cache=by_prefix,
            saved_by_flex=by_tier if flex else 0.0,
            saved_by_batch=by_tier if batch else 0.0,
        )
