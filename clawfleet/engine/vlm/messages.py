"""The requests that go to a model and the replies that come back, independent of the provider."""

import base64
import hashlib
import uuid
from dataclasses import dataclass, field
from typing import Any

import orjson
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from clawfleet.engine.vlm.usage import billed_usage

CHECK_STAGE = "check"  # the stage of a request that only tests the model; it is never cached or scored
MAX_DEPTH = 64  # of the JSON that a model may send

# The ids of batches and files that are accepted from a provider. They are put into URLs.
_WORD = "[0-9A-Za-z][0-9A-Za-z_.:+-]{0,199}"
BATCH_ID_PATTERN = f"^{_WORD}(/{_WORD})?$"


@dataclass(frozen=True)
class Image:
    png: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.png).decode()


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema


class ToolCall(TypedDict):
    id: str  # empty if the provider gave none
    name: str
    arguments: str  # JSON as the model wrote it, which may be invalid


@dataclass(frozen=True)
class AssistantTurn:
    """An earlier reply that called tools, as it is sent back to the model."""

    reply: "Reply"
    prefix_changed: bool = False  # an image that came before it has been dropped since the model wrote it


@dataclass(frozen=True)
class ToolResult:
    """The answer to a tool call. An `Image` that follows it in a request is part of it."""

    call: ToolCall
    text: str
    is_error: bool = False


Part = str | Image | Tool | AssistantTurn | ToolResult
# Usually the texts and images of one user message; if two texts lead, the first is a fixed prefix. A conversation
# instead has its tools, then the first user message, and then each assistant turn followed by its results.
Request = tuple[Part, ...]


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    """Where in a run a request is made."""

    episode: str = ""  # the episode's key
    step: int = 0
    stage: str = "unknown"
    attempt: int = 0


@dataclass(frozen=True, kw_only=True)
class RequestInfo:
    """The identity and size of a request, for the cache, budget and rate limiter. All its retries share one."""

    request_id: str
    context: RequestContext
    digest: str  # of its parts
    text_bytes: int
    images: int
    earlier_output_tokens: int = 0  # of the replies that it sends back, whose reasoning may be billed again as input

    @classmethod
    def of(cls, request: Request, context: RequestContext) -> "RequestInfo":
        parts = [part.png if isinstance(part, Image) else text_of(part).encode(errors="replace") for part in request]
        image_flags = [isinstance(part, Image) for part in request]
        digest = hashlib.sha256(repr([image_flags, [*map(len, parts)]]).encode())
        replies = [part.reply for part in request if isinstance(part, AssistantTurn)]
        for data in *parts, *((reply.turn_json or "").encode() for reply in replies):
            digest.update(data)
        usages = filter(None, (billed_usage(reply.usage) for reply in replies))
        return cls(
            request_id=uuid.uuid4().hex,
            context=context,
            digest=digest.hexdigest(),
            text_bytes=sum(len(part) for part, is_image in zip(parts, image_flags, strict=True) if not is_image),
            images=sum(image_flags),
            earlier_output_tokens=sum(usage.visible_output_tokens + usage.reasoning_tokens for usage in usages),
        )


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A model's answer, usable or not. The journal and the cache store its fields as JSON, under these names."""

    text: str
    usage: dict[str, Any] | None = None  # as the provider gave it; Anthropic's and Gemini's under OpenAI's names
    finish_reason: str | None = None
    refused: bool = False
    truncated: bool = False
    only_reasoning: bool = False  # the text is empty, but the reasoning field is not
    reasoning: str | None = None  # the reasoning, or the summary of it, that the provider returned beside the text
    model: str | None = None
    provider: str | None = None  # the one that a router such as OpenRouter chose
    fingerprint: str | None = None
    revision: str | None = None  # from the model config
    tier: str | None = None  # the service tier that the provider says it used
    reused: bool = False  # it came from the response cache, and cost nothing
    simulated: bool = False  # it came from the simulated provider
    latency_s: float = 0.0  # of the request that was answered
    faults: list[str] = field(default_factory=list)  # the kind of each fault that was retried before this reply
    tool_calls: list[ToolCall] = field(default_factory=list)
    # With tool calls: the provider's own JSON for this turn, with the reasoning and signatures that it wants back.
    turn_json: str | None = None

    @property
    def output(self) -> str:
        """All that the model visibly wrote: its text and its calls."""
        return self.text + "".join(call["name"] + call["arguments"] for call in self.tool_calls)


def is_conversation(request: Request) -> bool:
    return any(isinstance(part, Tool) for part in request[:1])


def join_texts(request: Request) -> tuple[str | Image, ...]:
    """The texts and images, with adjacent texts joined. They are sent this way, unless they have a cache breakpoint."""
    parts: list[str | Image] = []
    for part in (part for part in request if isinstance(part, str | Image)):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return tuple(parts)


def utf8_safe(request: Request) -> Request:
    """Replaces lone surrogates, which UTF-8 cannot encode. A prompt may quote one from an earlier reply."""
    return tuple(part.encode(errors="replace").decode() if isinstance(part, str) else part for part in request)


def prompt_of(request: Request) -> str:
    return "".join(map(text_of, request))


def text_of(part: Part) -> str:
    """The text that the model reads in a part. Reasoning and signatures are left out, as they may not be tokens."""
    if isinstance(part, Tool):
        return orjson.dumps(part).decode()
    if isinstance(part, AssistantTurn):
        return part.reply.output
    return "" if isinstance(part, Image) else part if isinstance(part, str) else part.text


def parse_arguments(call: ToolCall) -> dict[str, Any] | None:
    """A call's arguments, or None unless they are one JSON object."""
    try:
        arguments = orjson.loads(call["arguments"])
    except orjson.JSONDecodeError:
        return None
    return arguments if isinstance(arguments, dict) and not too_deep(arguments) else None


def too_deep(value: dict[str, Any]) -> bool:
    """Whether JSON from a model nests deeper than `MAX_DEPTH`. Such a value might be impossible to write out again."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True
