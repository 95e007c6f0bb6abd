"""Token counts under the names that providers give them, brought to one form."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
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
    given = count(usage, "input_tokens", "prompt_tokens", "prompt_token_count")
    visible = count(usage, "output_tokens", "visible_output_tokens", "candidates_token_count")
    reasoning = count(usage, "reasoning_tokens", "num_reasoning_tokens", "thoughts_token_count", "thinking_tokens")
    if reasoning is None:
        details = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
        reasoning = count(details, "reasoning_tokens") or 0
    output = count(usage, "completion_tokens") if visible is None else visible + reasoning
    if given is None or output is None:
        return None
    parts = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = min(given, count(parts, "cached_tokens") or count(usage, "cached_content_token_count") or 0)
    written = count(parts, "cache_write_tokens", "cache_creation_tokens") or 0  # the latter is LiteLLM's
    return Usage(
        input_tokens=given,
        visible_output_tokens=max(0, output - reasoning),
        reasoning_tokens=reasoning,
        total_tokens=count(usage, "total_tokens", "total_token_count") or given + output,
        cached_tokens=cached,
        cache_write_tokens=min(given - cached, written),
    )


def billed_usage(usage: Mapping[str, Any] | None) -> Usage | None:
    """As `normalize_usage`, which the paper's metric fixes, but with two habits of gateways put right.

    Some add other providers' names for the counts, set to 0. Some leave thinking out of all but the total.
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
    visible = min(output, count(usage, "completion_tokens") or found.visible_output_tokens)
    return replace(found, visible_output_tokens=visible, reasoning_tokens=output - visible)


def chat_usage(given: int, output: int, *, reasoning: int, cached: int, cache_write: int = 0) -> dict[str, Any]:
    """Counts under OpenAI's names, which have one meaning only: each total takes in its details."""
    return {
        "prompt_tokens": given,
        "completion_tokens": output,
        "total_tokens": given + output,
        "prompt_tokens_details": {"cached_tokens": cached, "cache_write_tokens": cache_write},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }


def count(usage: Any, *keys: str) -> int | None:
    """The first of these fields that holds a count."""
    for key in keys:
        with suppress(KeyError, TypeError, ValueError, OverflowError):
            if 0 <= (number := int(usage[key])) <= _MAX_COUNT:
                return number
    return None
