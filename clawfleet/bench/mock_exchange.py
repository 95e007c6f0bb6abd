"""A question to the simulated model and its answer, whatever the wire format."""

import hashlib
import math
import random
from dataclasses import dataclass, replace
from typing import Any, Literal

import orjson

from clawfleet.bench.mock_replies import PROSE, answer
from clawfleet.engine import workload

_IMAGE_TOKENS = 256  # 448 x 448 pixels in patches of 28
_CHARS_PER_TOKEN = 4
_PUBLISHED_REPLY_CHARS = round(_CHARS_PER_TOKEN * workload.OUTPUT_TOKENS / (1 + workload.VERIFIED_SHARE))


@dataclass(frozen=True, kw_only=True)
class Question:
    model: str
    prompt: str
    images: int
    max_tokens: int | None
    digest: str
    prefix: str  # what is marked for caching
    flex: bool

    @classmethod
    def of(cls, model: Any, parts: list[dict[str, Any]], cap: Any, *, marked: bool, tier: Any = None) -> "Question":
        """`parts` are those of a chat completion. Raises `ValueError`, `LookupError` or `TypeError`."""
        if not (parts and isinstance(model, str) and (cap is None or (isinstance(cap, int) and cap > 0))):
            raise ValueError("not a request")
        prefix = parts[0]["text"] if marked else ""
        if marked and parts[1:] and parts[1]["type"] == "text":  # a breakpoint changes no answer
            parts = [{"type": "text", "text": prefix + parts[1]["text"]}, *parts[2:]]
        return cls(
            model=model,
            prompt="\n".join(part["text"] for part in parts if part["type"] == "text"),
            images=sum(part["type"] == "image_url" for part in parts),
            max_tokens=cap,
            digest=hashlib.sha256(orjson.dumps([model, parts], option=orjson.OPT_SORT_KEYS)).hexdigest(),
            prefix=prefix,
            flex=tier == "flex",
        )

    @property
    def tokens(self) -> int:
        return _tokens(self.prompt) + _IMAGE_TOKENS * self.images


@dataclass(frozen=True, kw_only=True)
class Answer:
    question: Question
    model: str
    text: str
    ending: Literal["stop", "length", "content_filter"]
    cached: int = 0  # tokens of the question
    cache_write: int = 0

    @classmethod
    def to(
        cls, question: Question, model: str, rng: random.Random, oddity: str | None, published: bool = False
    ) -> "Answer":
        text = PROSE if oddity == "prose" else answer(question.prompt, rng, published)
        text = text.ljust(_PUBLISHED_REPLY_CHARS) if published else text
        whole = cls(question=question, model=model, text=text, ending="stop")
        limit = question.max_tokens and question.max_tokens * _CHARS_PER_TOKEN
        if oddity == "refusal":
            return replace(whole, text="", ending="content_filter")
        if oddity == "empty":
            return replace(whole, text="")
        if oddity == "truncated":  # as a model does in JSON mode when it loses its way: spaces up to the cap
            return replace(
                whole, text=text[: len(text) // 2].ljust(min(limit or 4096, 1 << 20))[:limit], ending="length"
            )
        return replace(whole, text=text[:limit], ending="length") if limit and len(text) > limit else whole

    def with_cache(self, hit: bool) -> "Answer":
        tokens = _tokens(self.question.prefix)
        return replace(self, cached=tokens) if hit else replace(self, cache_write=tokens)

    @property
    def tokens(self) -> int:
        return _tokens(self.text)

    @property
    def totals(self) -> dict[str, int]:
        given = self.question.tokens
        return {"prompt_tokens": given, "completion_tokens": self.tokens, "total_tokens": given + self.tokens}

    @property
    def cache_counts(self) -> dict[str, int]:
        return {"cached_tokens": self.cached, "cache_write_tokens": self.cache_write} if self.question.prefix else {}


def _tokens(text: str) -> int:
    return math.ceil(len(text) / _CHARS_PER_TOKEN)
