"""Helpers that all providers use to build request bodies and to decode responses and errors. They do no I/O."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from http import HTTPStatus
from itertools import takewhile
from typing import Any, NamedTuple

import orjson

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import (
    FILTER_DOWN,
    RETRIED_KINDS,
    ErrorRule,
    Fault,
    classify_error,
    finish_meaning,
    status_of_error_code,
    wait_hint,
)
from clawfleet.engine.vlm.messages import (
    AssistantTurn,
    Image,
    Reply,
    Request,
    Tool,
    ToolCall,
    ToolResult,
    is_conversation,
    join_texts,
    too_deep,
)

SIMULATED_FINGERPRINT = "clawfleet-simulated"
MAX_RESPONSE_BYTES = 4 << 20

Json = dict[str, Any]

_PHRASES = {status.value: status.phrase for status in HTTPStatus}


def too_large(max_bytes: int) -> Fault:
    return Fault("request", f"the response is larger than the limit of {max_bytes >> 20} MiB", unanswered=True)


def parts_to_send(config: ModelConfig, request: Request) -> tuple[tuple[str | Image, ...], bool]:
    """The parts of a request's first message, and whether the first is a prefix to mark for the provider's cache."""
    if is_conversation(request):
        return join_texts(tuple(takewhile(lambda part: not isinstance(part, AssistantTurn), request))), False
    split = config.cache_breakpoint and len(request) > 1 and all(isinstance(part, str) and part for part in request[:2])
    return (join_texts(request[:1]) + join_texts(request[1:]), True) if split else (join_texts(request), False)


def tools_of(request: Request) -> list[Tool]:
    return [part for part in request if isinstance(part, Tool)]


class ToolRound(NamedTuple):
    """An assistant turn, and the result of each of its calls with that result's images."""

    turn: AssistantTurn
    results: list[tuple[ToolResult, list[Image]]]

    @property
    def images(self) -> list[Image]:
        return [image for _, images in self.results for image in images]

    def sent_back(self) -> list[Json]:
        """The turn's blocks, parts or items, in the provider's own format."""
        return orjson.loads(self.turn.reply.turn_json or "[]")


def tool_rounds(request: Request) -> list[ToolRound]:
    """What follows a conversation's first message. Other requests have none."""
    rounds: list[ToolRound] = []
    for part in request:
        if isinstance(part, AssistantTurn):
            rounds.append(ToolRound(part, []))
        elif isinstance(part, ToolResult):
            rounds[-1].results.append((part, []))
        elif isinstance(part, Image) and rounds:
            rounds[-1].results[-1][1].append(part)
    return rounds


def response_format(config: ModelConfig, request: Request) -> Json:
    """The format to ask for. A conversation has none, since JSON mode would prevent tool calls."""
    return {} if is_conversation(request) else config.response_format or {}


def json_schema(wanted: Json) -> Any:
    """The schema in a `response_format` of OpenAI's shape, if it has one."""
    return as_object(wanted.get("json_schema")).get("schema")


def deep_merge(body: Json, extra: Json | None) -> Json:
    """Merges objects at every depth, so that setting one nested option does not drop its siblings."""
    body = dict(body)
    for name, value in (extra or {}).items():
        both = isinstance(value, dict) and isinstance(body.get(name), dict)
        body[name] = deep_merge(body[name], value) if both else value
    return body


def encode_body(config: ModelConfig, body: Json) -> bytes:
    return orjson.dumps(deep_merge(body, config.extra_body))


def decode(
    read: Callable[[Json], Reply | Fault | None], status: int, headers: Mapping[str, str], body: bytes, now: float
) -> Reply | Fault:
    """Turns an HTTP response into a reply or a fault. `read` is the provider's parser of successful responses.

    The caller must still scrub a fault's message of secrets.
    """
    document, succeeded = parse_body(body), 200 <= status < 300
    if succeeded and (outcome := read(document)):
        return outcome
    error = first_object(document.get("choices")).get("error") or document.get("error")
    if succeeded and not error:
        message = f"HTTP {status}, but no reply of a model: {_error_detail(document, body)}"
        return Fault("transient", message, unanswered=True)
    details = as_object(error) or document  # older vLLM and FastAPI put the message at the top
    effective_status = status_of_error_code(details.get("code") or details.get("type")) if succeeded else status
    text = body.decode(errors="replace")
    rule = classify_error(effective_status, text, retry_after="retry-after" in headers)
    throttled = rule.meaning == "throttled"
    wait_s = wait_hint(headers, now, throttled=throttled, body=text) if rule.meaning in RETRIED_KINDS else None
    target = headers.get("location", "").partition("?")[0]  # the query may hold a signature
    detail = f"redirects are not followed; it points to {target}" if 300 <= status < 400 else None
    title = f"HTTP {status} {_PHRASES.get(status, '')}".strip()
    usage = as_object(document.get("usage"))
    return error_outcome(rule, document, usage, title, detail or _error_detail(details, body), wait_s)


def error_outcome(
    rule: ErrorRule, document: Json, usage: Json, title: str, detail: str, wait_s: float | None
) -> Reply | Fault:
    """The fault for an error, or a reply if the error is how the provider reports a refusal or a truncation."""
    match rule.meaning:
        case "answer" | "refusal" | "truncated":
            return make_reply(document, "", "length" if rule.meaning == "truncated" else "content_filter", usage)
        case kind:  # the note comes first, since a long message is clipped
            message = f"{title} ({rule.note}): {detail}" if rule.note else f"{title}: {detail}"
            return Fault(kind, message, wait_s, rule.unanswered, rule.maybe_request_specific)


def finish_fault(reason: Any, choice: Json | None = None) -> Fault | None:
    """The fault that a finish reason indicates, if any. `choice` is that of a chat completion, which can say more."""
    choice = choice or {}
    # OpenRouter may report "stop" although its provider failed. An unlisted native reason is left to its judgement.
    if finish_meaning(native := choice.get("native_finish_reason"), unknown="answer") == "transient":
        reason = native
    match finish_meaning(reason):
        case "refusal" if _filter_failed(as_object(choice.get("content_filter_results"))):
            return Fault("transient", FILTER_DOWN, unanswered=True)
        case "answer" | "refusal" | "truncated":
            return None
        case "auth":
            return Fault("auth", f"the account is limited or disabled (finish reason {reason})")
        case kind:
            return Fault(kind, f"the server gave up on the request (finish reason {reason})", unanswered=True)


def _filter_failed(results: Json) -> bool:
    """Whether Azure's content filter reports an error of its own, without having flagged anything."""
    return bool(results.get("error")) and not any(as_object(each).get("filtered") for each in results.values())


def make_reply(
    document: Json,
    text: Any,
    reason: Any,
    usage: Json | None,
    *,
    refused: bool = False,
    tier: Any = None,
    reasoning: str = "",
) -> Reply:
    """The reasoning is read from the document if that is a chat completion, and must otherwise be given."""
    fingerprint, ending = as_text(document.get("system_fingerprint")), finish_meaning(reason)
    text, message = as_text(text) or "", as_object(first_object(document.get("choices")).get("message"))
    return Reply(
        text=text,
        only_reasoning=not text.strip() and bool(message.get("reasoning_content") or message.get("reasoning")),
        reasoning=reasoning if (reasoning := reasoning or chat_reasoning(message)).strip() else None,
        provider=as_text(document.get("provider")),
        usage=usage or None,
        finish_reason=as_text(reason),
        refused=refused or ending == "refusal",
        truncated=ending == "truncated",
        model=as_text(document.get("model") or document.get("modelVersion")),
        fingerprint=fingerprint,
        tier=(as_text(tier) or "").lower() or None,
        simulated=fingerprint == SIMULATED_FINGERPRINT,
    )


def tool_call(call_id: Any, name: Any, arguments: Any) -> ToolCall:
    """`arguments` is JSON text or, from some providers, the value itself."""
    text = arguments if isinstance(arguments, str) else _json_text(arguments)
    return ToolCall(id=as_text(call_id) or "", name=as_text(name) or "", arguments=as_text(text) or "")


def valid_tool_name(name: str) -> str:
    """A call's name as it can be sent back. OpenAI rejects a conversation with any other character in one."""
    return re.sub(r"[^0-9A-Za-z_-]", "_", name)[:64] or "_"


def with_tool_calls(reply: Reply, calls: list[ToolCall], turn: list[Json]) -> Reply:
    """Adds the calls, and the turn to send back with their results. A reply with no call is never sent back."""
    return replace(reply, tool_calls=calls, turn_json=_json_text(turn)) if calls else reply


def _json_text(value: Any) -> str:
    """Valid JSON in UTF-8, whatever a server sent: NaN and the infinities become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None, parse_int=_integer)
    return as_text(json.dumps(finite, ensure_ascii=False)) or ""


def _integer(digits: str) -> int | None:
    return int(digits) if len(digits) < 19 else None  # orjson cannot write one of over 64 bits


def visible_text(parts: Any) -> str:
    """Joins the text of a list of parts, leaving out thinking, which has its own type or, in Gemini, a flag."""
    visible = (part for part in objects_in(parts) if part.get("type", "text") == "text" and not part.get("thought"))
    return "".join(as_text(part.get("text")) or "" for part in visible)


def chat_reasoning(message: Json) -> str:
    """The reasoning of a chat message. Servers have several names for it, and some fill more than one."""
    details = objects_in(message.get("reasoning_details"))  # OpenRouter's
    thinking = [part for each in objects_in(message.get("content")) for part in objects_in(each.get("thinking"))]
    return (
        as_text(message.get("reasoning_content"))
        or as_text(message.get("reasoning"))
        or paragraphs(each.get("text") or each.get("summary") for each in details)
        or visible_text(thinking)  # Mistral's
    )


def paragraphs(texts: Iterable[Any]) -> str:
    return "\n\n".join(filter(None, map(as_text, texts)))


def objects_in(values: Any) -> list[Json]:
    return [value for value in values if isinstance(value, dict)] if isinstance(values, list) else []


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def first_object(values: Any) -> Json:
    return as_object(values[0]) if isinstance(values, list) and values else {}


def as_text(value: Any) -> str | None:
    """The value if it is a string, with lone surrogates replaced so that UTF-8 can encode it."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def parse_body(body: bytes) -> Json:
    """The JSON object in a response body, or an empty one if there is none."""
    # Not orjson: it rejects a lone surrogate, which would turn a model's odd answer into a fault on every retry.
    try:
        value = json.loads(body.decode(errors="replace"))
    except (ValueError, RecursionError):
        return {}
    document = first_object(value) or as_object(value)  # Gemini wraps errors in a list
    return {} if too_deep(document) else document


def _error_detail(error: Json, body: bytes) -> str:
    detail = error.get("message") or error.get("detail") or error.get("error") or error
    return str(detail or body.decode(errors="replace").strip() or "an empty body")
