"""Cost in tokens. Every answered attempt is a call; a request that met a fault is not."""

import math
from collections.abc import Sequence
from typing import Any

from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.usage import normalize_usage

CHARS_PER_TOKEN = 4  # the estimate for a reply that gives no usage


def cost_scores(calls: Sequence[tuple[int, Reply]], decision_steps: int) -> dict[str, Any]:
    """`calls` holds (characters in the prompt, reply)."""
    exact = sent = visible = reasoning = 0
    for prompt_chars, reply in calls:
        if usage := normalize_usage(reply.usage):
            exact += 1
            sent += usage.input_tokens
            visible += usage.visible_output_tokens
            reasoning += usage.reasoning_tokens
        else:
            sent += math.ceil(prompt_chars / CHARS_PER_TOKEN)
            visible += math.ceil(len(reply.text) / CHARS_PER_TOKEN)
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
