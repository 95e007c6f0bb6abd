"""Watches how a model's server copes: reads its `/metrics` for the rate limiter, and measures its prefix cache."""

import asyncio
import logging
import math
from collections import Counter
from functools import cached_property
from typing import Any

from clawfleet.driver.forecast import TYPICAL_IMAGE_TOKENS
from clawfleet.driver.rate_limiter import RateLimiter
from clawfleet.engine.metrics.spend import CHARS_PER_TOKEN
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.vlm.checks import each_endpoint, get_from_root, is_vendor_service
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import CHECK_STAGE, Reply, RequestInfo
from clawfleet.engine.vlm.server_metrics import parse_metrics
from clawfleet.engine.vlm.transport import Transport
from clawfleet.engine.vlm.usage import billed_usage, read_count
from clawfleet.schedulers.load import ServerLoad

_log = logging.getLogger(__name__)
READING_INTERVAL_S = 1.0
_FIRST_READING_S = 3.0  # episodes wait this long for it
_FAILURES_TO_STOP_PACING, _RETRY_S = 5, 15.0
_CALLS_TO_JUDGE = 200
_LOW_SHARE = 0.5  # of the hit rate that the prompts allow


class ServerMonitor:
    """Reads the metrics of one model's endpoints. It stops asking an endpoint that has none."""

    def __init__(self, model: ModelConfig, limiter: RateLimiter) -> None:
        self.tokens: Counter[str] = Counter()  # `cached_tokens` and `prompt_tokens` since the first readings
        self._limiter = limiter
        self._endpoints = each_endpoint(model)
        self._without = set(range(len(self._endpoints)) if is_vendor_service(model) or model.batch else ())
        self._last: dict[int, dict[str, float]] = {}

    async def read_first(self, index: int) -> None:
        """Takes a reading before the endpoint's first request, so that the first burst is paced too."""
        if index not in self._without:
            self._last.pop(index, None)
            config = self._endpoints[index].model_copy(update={"timeout_s": _FIRST_READING_S})
            async with Transport(config) as transport:
                await self._read(index, transport)

    async def follow(self, index: int) -> None:
        """Takes readings until it is cancelled, or finds that the endpoint has no metrics."""
        if index in self._without:
            return
        failures = 0
        async with Transport(self._endpoints[index]) as transport:
            while index not in self._without:
                await asyncio.sleep(READING_INTERVAL_S if failures < _FAILURES_TO_STOP_PACING else _RETRY_S)
                if self._limiter.is_idle(index):  # llama.cpp logs a line for each reading
                    continue
                failures = 0 if await self._read(index, transport) else failures + 1
                if failures == _FAILURES_TO_STOP_PACING:
                    self._limiter.observe(index, None)

    async def _read(self, index: int, transport: Transport) -> bool:
        try:
            response = await get_from_root(transport, "/metrics")
        except Fault:
            return False
        if not (found := parse_metrics(response.body.decode(errors="replace"))):
            if index not in self._last and response.status not in (429, 502, 503, 504):
                self._without.add(index)
            return False
        last, self._last[index] = self._last.get(index, found), found
        for name in "cached_tokens", "prompt_tokens":
            self.tokens[name] += int(max(0, found.get(name, 0) - last.get(name, 0)))
        self._limiter.observe(index, ServerLoad(**{name: found[name] for name in ServerLoad._fields if name in found}))
        return True


class PrefixCacheMeter:
    """Compares the share of a run's input tokens that came from the prefix cache with the share that could have."""

    def __init__(self, task: Task, label: str, monitor: ServerMonitor) -> None:
        self._task, self._label, self._monitor = task, label, monitor
        self._calls = self._input_tokens = self._cached_tokens = 0
        self._reported = False  # whether any reply has had a count of cached tokens, even 0
        self._repeated_tokens = 0.0  # an estimate of those that an earlier request also began with
        self._latest: dict[str, int] = {}  # the input tokens of each episode's latest request, in a conversation

    def record(self, info: RequestInfo, reply: Reply) -> None:
        if reply.simulated or info.context.stage == CHECK_STAGE or not (usage := billed_usage(reply.usage)):
            return
        details = (reply.usage or {}).get("prompt_tokens_details") or (reply.usage or {}).get("input_tokens_details")
        self._reported |= read_count(details, "cached_tokens") is not None
        if self._task.has_conversations:
            self._repeated_tokens += min(usage.input_tokens, self._latest.get(info.context.episode, 0))
            self._latest[info.context.episode] = usage.input_tokens
        elif self._calls and info.context.stage != "verifier":
            size = info.text_bytes + info.images * TYPICAL_IMAGE_TOKENS * CHARS_PER_TOKEN
            self._repeated_tokens += usage.input_tokens * min(1, self._prefix_chars / max(size, 1))
        self._calls += 1
        self._input_tokens += usage.input_tokens
        self._cached_tokens += usage.cached_tokens
        if self._calls == _CALLS_TO_JUDGE:
            self._warn_if_low()

    def report(self) -> dict[str, Any] | None:
        """Both shares, or None before the first reply. `hit_rate` is None if the server does not say."""
        if not self._calls:
            return None
        counted, hit_rate = self._monitor.tokens, None
        if counted["prompt_tokens"] and not (self._cached_tokens or self._reported):
            hit_rate = round(counted["cached_tokens"] / counted["prompt_tokens"], 4)
        elif self._cached_tokens or self._reported:
            hit_rate = round(self._cached_tokens / self._input_tokens, 4)
        allowed = round(self._repeated_tokens / self._input_tokens, 4) if self._task.has_known_requests else None
        return {"hit_rate": hit_rate, "prompts_allow": allowed, "calls": self._calls}

    @cached_property
    def _prefix_chars(self) -> int:
        return self._task.request_profile().prefix_chars if self._task.has_known_requests else 0

    def _warn_if_low(self) -> None:
        """Warns while there is still time to restart the run with caching turned on."""
        found = self.report() or {}
        hit_rate = math.inf if found["hit_rate"] is None else found["hit_rate"]
        if hit_rate < _LOW_SHARE * (found["prompts_allow"] or 0):
            advice = "turn on the server's prefix caching, or for a hosted model see cache_breakpoint in docs/models.md"
            _log.warning("%s: the prefix cache served %s; %s", self._label, describe_prefix_cache(found), advice)


def describe_prefix_cache(found: dict[str, Any]) -> str:
    allowed = f", where the prompts allow about {found['prompts_allow']:.0%}" if found["prompts_allow"] else ""
    return f"{found['hit_rate']:.1%} of the input tokens{allowed}"
