"""The requests that go to a model and the replies that come back, independent of the provider."""

import base64
import hashlib
import uuid
from dataclasses import dataclass, field
from typing import Any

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


Request = tuple[str | Image, ...]  # the parts of one user message; if two texts lead, the first is a fixed prefix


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

    @classmethod
    def of(cls, request: Request, context: RequestContext) -> "RequestInfo":
        parts = [part.png if isinstance(part, Image) else part.encode(errors="replace") for part in request]
        image_flags = [isinstance(part, Image) for part in request]
        digest = hashlib.sha256(repr([image_flags, [*map(len, parts)]]).encode() + b"".join(parts))
        return cls(
            request_id=uuid.uuid4().hex,
            context=context,
            digest=digest.hexdigest(),
            text_bytes=sum(len(part) for part, is_image in zip(parts, image_flags, strict=True) if not is_image),
            images=sum(image_flags),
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
    model: str | None = None
    provider: str | None = None  # the one that a router such as OpenRouter chose
    fingerprint: str | None = None
    revision: str | None = None  # from the model config
    tier: str | None = None  # the service tier that the provider says it used
    reused: bool = False  # it came from the response cache, and cost nothing
    simulated: bool = False  # it came from the simulated provider
    latency_s: float = 0.0  # of the request that was answered
    faults: list[str] = field(default_factory=list)  # the kind of each fault that was retried before this reply


def join_texts(request: Request) -> Request:
    """Joins adjacent texts into one. Requests are sent this way, unless they have a cache breakpoint."""
    parts: list[str | Image] = []
    for part in request:
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return tuple(parts)


def utf8_safe(request: Request) -> Request:
    """Replaces lone surrogates, which UTF-8 cannot encode. A prompt may quote one from an earlier reply."""
    return tuple(part.encode(errors="replace").decode() if isinstance(part, str) else part for part in request)


def prompt_of(request: Request) -> str:
    return "".join(part for part in request if isinstance(part, str))


def too_deep(value: dict[str, Any]) -> bool:
    """Whether JSON from a model nests deeper than `MAX_DEPTH`. Such a value might be impossible to write out again."""
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True
