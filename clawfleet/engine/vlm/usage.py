"""Token usage and its price: normalises the counts that providers report, and converts them to dollars."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import orjson
from pydantic import Field, model_validator

from clawfleet.utils.strict_model import StrictModel

SHORT_TOKENS = 32_000  # no price has a surcharge up to this prompt length, so such calls are priced as a sum

_MAX_COUNT = 2**53  # a larger value is not a real count, and would overflow the sums

_TABLE = Path(__file__).with_name("prices.json")  # written by tools/price_table.py
_SNAPSHOT = re.compile(r"-20\d\d-?\d\d-?\d\d$")

PerMillion = Annotated[float, Field(ge=0, le=1e6)]
OptionalPerMillion = Annotated[float | None, Field(ge=0, le=1e6)]
Factor = Annotated[float, Field(ge=1, le=100)]


@dataclass(frozen=True, kw_only=True)
class Usage:
    input_tokens: int
    visible_output_tokens: int
    reasoning_tokens: int
    total_tokens: int
    cached_tokens: int = 0  # of the input, read from the provider's prefix cache
    cache_write_tokens: int = 0  # of the input, written to it


def normalize_usage(usage: Mapping[str, Any] | None) -> Usage | None:
    """Reads a provider's usage object, whatever its field names. None unless it counts both input and output."""
    if not usage:
        return None
    prompt = read_count(usage, "input_tokens", "prompt_tokens", "prompt_token_count")
    visible = read_count(usage, "output_tokens", "visible_output_tokens", "candidates_token_count")
    reasoning = read_count(usage, "reasoning_tokens", "num_reasoning_tokens", "thoughts_token_count", "thinking_tokens")
    if reasoning is None:
        details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        reasoning = read_count(details, "reasoning_tokens") or 0
    output = read_count(usage, "completion_tokens") if visible is None else visible + reasoning
    if prompt is None or output is None:
        return None
    parts = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = min(prompt, read_count(parts, "cached_tokens") or read_count(usage, "cached_content_token_count") or 0)
    written = read_count(parts, "cache_write_tokens", "cache_creation_tokens") or 0  # the latter is LiteLLM's
    return Usage(
        input_tokens=prompt,
        visible_output_tokens=max(0, output - reasoning),
        reasoning_tokens=reasoning,
        total_tokens=read_count(usage, "total_tokens", "total_token_count") or prompt + output,
        cached_tokens=cached,
        cache_write_tokens=min(prompt - cached, written),
    )


def billed_usage(usage: Mapping[str, Any] | None) -> Usage | None:
    """The usage to bill. `normalize_usage` must follow the paper's metric; this also corrects two gateway quirks.

    Some gateways add other providers' names for the counts, set to 0. Some include thinking only in the total.
    """
    found = normalize_usage(usage)
    if usage and found and not found.input_tokens:
        kept = {key: value for key, value in usage.items() if value != 0}
        found = normalize_usage({"completion_tokens": 0} | kept)
    if not found or not found.input_tokens:
        return None
    output = found.total_tokens - found.input_tokens
    if output <= found.visible_output_tokens + found.reasoning_tokens:
        return found
    visible = min(output, read_count(usage, "completion_tokens") or found.visible_output_tokens)
    return replace(found, visible_output_tokens=visible, reasoning_tokens=output - visible)


def chat_usage(prompt: int, output: int, *, reasoning: int, cached: int, cache_write: int = 0) -> dict[str, Any]:
    """A usage object with OpenAI's field names, which are unambiguous: each total includes its details."""
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": cache_write},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def read_count(usage: Any, *keys: str) -> int | None:
    """The value of the first of these fields that holds a valid count."""
    for key in keys:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if 0 <= (number := int(usage[key])) <= _MAX_COUNT:
                return number
    return None


class Price(StrictModel):
    """US dollars for a million tokens, and the factors that multiply them."""

    input: PerMillion
    output: PerMillion  # reasoning included
    cached_input: OptionalPerMillion = None  # for this and the next, None is the price of input
    cache_write: OptionalPerMillion = None
    flex: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch: Annotated[float, Field(gt=0, le=1)] = 0.5
    priority: Factor = 1.0
    long_context: Annotated[int, Field(ge=SHORT_TOKENS)] | None = None  # a longer prompt takes the next two factors
    long_input: Factor = 1.0
    long_output: Factor = 1.0
    source: str = "the model config"
    date: str | None = None

    def cost(self, usage: Usage, tier: str | None = None, calls: int = 1) -> float:
        """The cost in dollars. `usage` may be the sum over several `calls` of similar size."""
        read = min(usage.cached_tokens, usage.input_tokens)
        written = min(usage.cache_write_tokens, usage.input_tokens - read)
        input_cost = self.input * (usage.input_tokens - read - written) + self._read * read + self._write * written
        output_cost = self.output * (usage.visible_output_tokens + usage.reasoning_tokens)
        factors = {"flex": self.flex, "batch": self.batch, "priority": self.priority, "fast": self.priority}
        factor = factors.get((tier or "").lower(), 1.0)
        return factor * self._dollars(input_cost, output_cost, usage.input_tokens / calls)

    def max_cost(self, input_tokens: int, output_tokens: int, batch: bool = False) -> float:
        """An upper bound on the cost of a call of this size, on any tier (or in a batch) and with any caching."""
        input_cost = max(self.input, self._read, self._write) * input_tokens
        factor = self.batch if batch else self.priority
        return factor * self._dollars(input_cost, self.output * output_tokens, input_tokens)

    @model_validator(mode="before")
    @classmethod
    def _is_an_object(cls, value: Any) -> Any:
        if not isinstance(value, dict | Price):
            raise ValueError('expected dollars for a million tokens, such as {"input": 2, "output": 10}')
        return value

    @property
    def _read(self) -> float:
        return self.input if self.cached_input is None else self.cached_input

    @property
    def _write(self) -> float:
        return self.input if self.cache_write is None else self.cache_write

    def _dollars(self, input_cost: float, output_cost: float, prompt_tokens: float) -> float:
        if self.long_context and prompt_tokens > self.long_context:
            input_cost, output_cost = input_cost * self.long_input, output_cost * self.long_output
        return (input_cost + output_cost) / 1e6


def listed_price(host: str, name: str, day: str) -> Price | None:
    """The price in `prices.json` on `day`. A dated snapshot with no row of its own gets its base model's price."""
    table = orjson.loads(_TABLE.read_bytes())
    rows = [row for row in table["models"] if row["host"] == host and row.get("since", "") <= day]
    name = name.removeprefix("models/")
    for wanted in (name, _SNAPSHOT.sub("", name)):
        if found := [row for row in rows if wanted in row["names"]]:
            return Price(**found[-1]["price"], source=table["source"], date=table["date"])
    return None
