"""Token counts under the names that providers give them, brought to one form."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

_MAX_COUNT = 2**53  # anything larger is no count, and would overflow the sums that are made of it


@dataclass(frozen=True, kw_only=True)
class Usage:
    input_tokens: int
    visible_output_tokens: int
    reasoning_tokens: int
    total_tokens: int
    cached_tokens: int = 0  # of the input, read from the provider's prefix cache
    cache_write_tokens: int = 0  # of the input, written to it


def normalize_usage(usage: Mapping[str, Any] | None) -> Usage | None:
    """None unless the provider counted both input and output."""
    if not usage:
        return None
    given = _count(usage, "input_tokens", "prompt_tokens", "prompt_token_count")
    visible = _count(usage, "output_tokens", "visible_output_tokens", "candidates_token_count")
    reasoning = _count(usage, "reasoning_tokens", "num_reasoning_tokens", "thoughts_token_count", "thinking_tokens")
    if reasoning is None:
        details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        reasoning = (_count(details, "reasoning_tokens") if isinstance(details, Mapping) else None) or 0
    output = _count(usage, "completion_tokens") if visible is None else visible + reasoning
    if given is None or output is None:
        return None
    return Usage(
        input_tokens=given,
        visible_output_tokens=max(0, output - reasoning),
        reasoning_tokens=reasoning,
        total_tokens=_count(usage, "total_tokens", "total_token_count") or given + output,
    )


def _count(usage: Mapping[str, Any], *keys: str) -> int | None:
    for key in keys:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if 0 <= (count := int(usage[key])) <= _MAX_COUNT:
                return count
    return None
