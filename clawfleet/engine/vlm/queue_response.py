"""What a file-queue worker's `response.json` says."""

import re
from typing import Any

from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply

_COUNT = re.compile(r"\b(prompt_tokens|completion_tokens|num_reasoning_tokens|total_tokens)=(\d{1,18})")
_TOP_LEVEL_USAGE = (
    *("prompt_tokens", "completion_tokens", "num_reasoning_tokens", "total_tokens"),
    *("input_tokens", "output_tokens", "visible_output_tokens", "reasoning_tokens"),
    *("thoughts_token_count", "completion_tokens_details"),
)
# A worker that reports `num_reasoning_tokens` leaves them out of its `completion_tokens`.
_RENAMED = {"completion_tokens": "output_tokens", "num_reasoning_tokens": "reasoning_tokens"}


def read_queue_response(response: Any) -> Reply | Fault:
    """`response` is the parsed file. A worker's error is a fault, never an answer."""
    if not isinstance(response, dict):
        return Fault("transient", "the worker's response is not a JSON object")
    if response.get("error"):
        return Fault("transient", "the worker failed: " + " ".join(str(response["error"]).split())[:400])
    return Reply(text=str(response.get("content") or _first_choice(response) or ""), usage=_usage(response) or None)


def _first_choice(response: dict[str, Any]) -> Any:
    try:
        return response["choices"][0]["message"]["content"]
    except (LookupError, TypeError):
        return None


def _usage(response: dict[str, Any]) -> dict[str, Any]:
    usage = response.get("usage")
    if isinstance(usage, str):
        usage = {name: int(count) for name, count in _COUNT.findall(usage)} or None
    if not isinstance(usage, dict):
        return {key: response[key] for key in _TOP_LEVEL_USAGE if key in response}
    if _RENAMED.keys() <= usage.keys() and not {"output_tokens", "visible_output_tokens"} & usage.keys():
        return {_RENAMED.get(key, key): value for key, value in usage.items()}
    return usage
