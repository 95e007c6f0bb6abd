"""What calls cost. Spends add up, and a sum with an unknown part is unknown."""

from dataclasses import dataclass, replace
from typing import Any

from clawfleet.engine.metrics.tally import Tally
from clawfleet.engine.records import Call
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.price import Price


@dataclass(frozen=True, kw_only=True)
class Spend:
    """Replies from the response cache count only in the fields that name it. Dollars of None are unknown."""

    dollars: float | None = 0.0
    calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0  # of the input
    cache_write_tokens: int = 0  # of the input
    output_tokens: int = 0
    reasoning_tokens: int = 0  # of the output
    estimated_calls: int = 0  # gave no usage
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
    def of(cls, call: Call, price: Price | None) -> "Spend":
        return cls.of_reply(call.reply, call.prompt_chars, price)

    @classmethod
    def of_reply(cls, reply: Reply, prompt_chars: int, price: Price | None) -> "Spend":
        return cls.of_tally(Tally.of(reply, prompt_chars), price)

    @classmethod
    def of_tally(cls, tally: Tally, price: Price | None) -> "Spend":
        usage, calls = tally.usage, tally.calls
        output = usage.visible_output_tokens + usage.reasoning_tokens
        listed = price.cost(usage, tally.tier, calls) if price else None
        # A gateway that knows no price, or bills elsewhere, states a cost of 0 for tokens that it has counted.
        stated = tally.charged is not None and not (tally.charged == 0 and listed and not tally.estimated)
        dollars = tally.charged if stated else listed
        if tally.reused:
            return cls(reused_calls=calls, reused_tokens=usage.input_tokens + output, saved_by_response_cache=dollars)

        flex, batch = ((tally.tier or "").lower() == tier for tier in ("flex", "batch"))
        uncached = replace(usage, cached_tokens=0, cache_write_tokens=0)
        by_prefix, by_tier = (0.0 if uncached == usage else None), None
        if price and listed is not None:
            undiscounted = price.cost(uncached, tally.tier, calls)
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
            estimated_calls=calls * tally.estimated,
            charged_calls=calls * stated,
            flex_calls=calls * flex,
            batch_calls=calls * batch,
            saved_by_prefix_cache=by_prefix,
            saved_by_flex=by_tier if flex else 0.0,
            saved_by_batch=by_tier if batch else 0.0,
        )
