"""What goes to a model and what comes back, whatever the transport."""

import base64
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Image:
    png: bytes

    @property
    def base64(self) -> str:
        return base64.b64encode(self.png).decode()


Request = tuple[str | Image, ...]  # the parts of one user message; of two leading texts, the first never changes


def joined(request: Request) -> Request:
    """Each run of adjacent texts as one text, which is how a request is sent unless it has a cache breakpoint."""
    parts: list[str | Image] = []
    for part in request:
        if isinstance(part, str) and parts and isinstance(parts[-1], str):
            parts[-1] += part
        else:
            parts.append(part)
    return tuple(parts)


CHECK = "check"  # the stage of a request that only tests whether the model answers; it is never cached or scored


@dataclass(frozen=True, kw_only=True)
class Occasion:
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
