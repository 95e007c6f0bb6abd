"""What a file-queue worker's `response.json` says."""

import re
from typing import Any

from clawfleet.engine.vlm.failures import classify, status_within
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.hints import wait_hint
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.nesting import too_deep
from clawfleet.engine.vlm.wire import as_object, error_outcome, finish_fault, first_object, reply

# As the providers' SDKs begin an exception's text: "Error code: 429 - ..." or "429 RESOURCE_EXHAUSTED. ...".
_STATUS = re.compile(r"(?:[\w.]{1,60}: )?(?:Error code: |HTTP )?([45]\d\d)\b")
_COUNT = re.compile(r"\b(prompt_tokens|completion_tokens|num_reasoning_tokens|total_tokens)=(\d{1,18})")
_TOP_LEVEL_USAGE = (
    *("prompt_tokens", "completion_tokens", "num_reasoning_tokens", "total_tokens"),
    *("input_tokens", "output_tokens", "visible_output_tokens", "reasoning_tokens"),
    *("thoughts_token_count", "completion_tokens_details"),
)
# A worker that reports `num_reasoning_tokens` leaves them out of its `completion_tokens`.
_RENAMED = {"completion_tokens": "output_tokens", "num_reasoning_tokens": "reasoning_tokens"}


def read_queue_response(response: Any) -> Reply | Fault:
    """`response` is the parsed file. A worker's error is a fault, unless it passes on the provider's refusal."""
    if not isinstance(response, dict) or too_deep(response):
        return Fault("transient", "the worker's response is not a JSON object", unanswered=True)
    choice = first_object(response.get("choices"))
    if error := response.get("error") or choice.get("error") or (response.get("object") == "error" and response):
        sign = classify(_status(error), str(error), retry_after=False)
        words, wait_s = as_object(error).get("message") or error, wait_hint({}, 0.0, throttled=False, body=str(error))
        return error_outcome(sign, response, _usage(response), "the worker failed", str(words), wait_s)
    message = as_object(choice.get("message"))
    text = str(response.get("content") or message.get("content") or "")
    blocked = as_object(response.get("promptFeedback")).get("blockReason")
    reason = response.get("finish_reason") or choice.get("finish_reason") or blocked
    if not blocked and (fault := finish_fault(reason, choice)):
        return fault
    refused = bool(message.get("refusal") or blocked)
    return reply(response, text, reason, _usage(response), refused=refused, tier=response.get("service_tier"))


def _status(error: Any) -> int:
    if isinstance(error, dict):
        return status_within(error.get("code") or error.get("type"))
    match = _STATUS.match(str(error))
    return status_within(match and match[1])


def _usage(response: dict[str, Any]) -> dict[str, Any]:
    usage = response.get("usage")
    if isinstance(usage, str):
        usage = {name: int(count) for name, count in _COUNT.findall(usage)} or None
    if not isinstance(usage, dict):
        return {key: response[key] for key in _TOP_LEVEL_USAGE if key in response}
    if _RENAMED.keys() <= usage.keys() and not {"output_tokens", "visible_output_tokens"} & usage.keys():
        return {_RENAMED.get(key, key): value for key, value in usage.items()}
    return usage
