"""What goes to a model and what comes back, whatever the transport.

A bound on the depth of JSON from a model, so that whatever is kept can be written out again.

What a provider may call a batch or a file. The name goes into URLs.
"""

import base64
import hashlib
import uuid
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Image:
    png: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.png).decode()


Request = tuple[str | Image, ...]  # the parts of one user message; of two leading texts, the first never changes


def join_texts(request: Request) -> Request:
    """Each run of adjacent texts as one text, which is how a request is sent unless it has a cache breakpoint."""
    parts: list[str | Image] = []
    for part in request:
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return tuple(parts)


CHECK_STAGE = "check"  # the stage of a request that only tests whether the model answers; it is never cached or scored


@dataclass(frozen=True, kw_only=True)
class RequestContext:
    """Where in a run a request is made."""

    episode: str = ""  # its key
    step: int = 0
    stage: str = "unknown"
    attempt: int = 0


@dataclass(frozen=True, kw_only=True)
class Reply:
    """An answer, usable or not. Every field is JSON, since the journal keeps it."""

    text: str
    usage: dict[str, Any] | None = None  # as the provider gave it; Anthropic's and Gemini's under OpenAI's names
    finish_reason: str | None = None
    refused: bool = False
    truncated: bool = False
    only_reasoning: bool = False  # the text is empty, but the reasoning field is not
    model: str | None = None
    provider: str | None = None  # the one that a router such as OpenRouter chose
    fingerprint: str | None = None
    revision: str | None = None  # the model config's
    tier: str | None = None  # the service tier that the provider says it used
    reused: bool = False  # it came from the response cache, and cost nothing
    simulated: bool = False  # it came from the simulated provider
    latency_s: float = 0.0  # of the request that was answered
    faults: list[str] = field(default_factory=list)  # the kind of each fault that came before it


def utf8_safe(request: Request) -> Request:
    """A prompt can quote half a surrogate pair from an earlier reply, which UTF-8 cannot carry."""
    return tuple(part.encode(errors="replace").decode() if isinstance(part, str) else part for part in request)


def prompt_of(request: Request) -> str:
    return "".join(part for part in request if isinstance(part, str))


MAX_DEPTH = 64


def too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
        if not level:
            return False
    return True


_WORD = "[0-9A-Za-z][0-9A-Za-z_.:+-]{0,199}"
BATCH_ID_PATTERN = f"^{_WORD}(/{_WORD})?$"


@dataclass(frozen=True, kw_only=True)
class RequestInfo:
    """What a gate is told of a request. All its tries share one, and they never overlap."""

    request_id: str
    context: RequestContext
    digest: str  # of its parts
    text_bytes: int
    images: int

    @classmethod
    def of(cls, request: Request, context: RequestContext) -> "RequestInfo":
        parts = [part.png if isinstance(part, Image) else part.encode(errors="replace") for part in request]
        pictured = [isinstance(part, Image) for part in request]
        digest = hashlib.sha256(repr([pictured, [*map(len, parts)]]).encode() + b"".join(parts))
        return cls(
            request_id=uuid.uuid4().hex,
            context=context,
            digest=digest.hexdigest(),
            text_bytes=sum(len(part) for part, is_image in zip(parts, pictured, strict=True) if not is_image),
            images=sum(pictured),
        )
