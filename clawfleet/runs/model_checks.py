"""`doctor`'s two requests to each endpoint of a model: a test image, and the largest that the run could make."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import uvloop

from clawfleet.engine.vlm.checks import shortened_to
from clawfleet.engine.vlm.client import Client
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault, Kind
from clawfleet.engine.vlm.gate import Ask
from clawfleet.engine.vlm.messages import Occasion, Reply, Request
from clawfleet.engine.vlm.served import is_named_model
from clawfleet.engine.vlm.usage import normalize_usage
from clawfleet.runs.eye_test import colors_in, eye_test
from clawfleet.runs.gate import RunGate
from clawfleet.runs.plan import Plan

Status = Literal["ok", "warning", "failed", "skipped"]
Outcome = tuple[Status, str]

_PATIENCE_S = 10.0  # of retries
_QUEUE_S = 120.0  # a run waits far longer for a file queue's worker

_ADVICE: dict[Kind, str] = {
    "transient": "check the URL, and that the server is up",
    "timeout": "check that the server is not overloaded, or raise timeout_s",
    "throttled": "wait, or ask the provider for a higher limit",
    "auth": "check the key",
    "quota": "add credit, or wait for the quota to renew",
    "config": "check the URL, model and the request settings, and that the model takes images",
    "request": "lower max_tokens, and check that the model takes images",
}
_QUEUE_ADVICE: dict[Kind, str] = {
    "transient": "check that queue_dir can be written, and the worker's log",
    "timeout": "start a worker on queue_dir",
    "config": "check that queue_dir can be written, and the worker's log",
}
_SMALLER = "lower --history, --images or max_tokens"
_LARGEST_ADVICE: dict[Kind, str] = {
    "throttled": f"it may be more than the limit on tokens a minute: ask for a higher one, or {_SMALLER}",
    "timeout": f"raise timeout_s, or {_SMALLER}",
    "config": f"let the server take this many images and tokens (vLLM: --limit-mm-per-prompt), or {_SMALLER}",
    "request": f"long episodes would be left unfinished: raise the context (vLLM: --max-model-len) or the limit on "
    f"tokens a minute, or {_SMALLER}",
}


def model_checks(model: ModelConfig) -> dict[str, Callable[[Plan], Outcome]]:
    """By name; those of several endpoints are numbered from 1."""
    checks: dict[str, Callable[[Plan], Outcome]] = {}
    urls = model.base_url if isinstance(model.base_url, tuple) else (model.base_url,)
    for number, url in enumerate(urls, 1):
        trial, suffix = _Trial(model.model_copy(update={"base_url": url})), f" {number}" if len(urls) > 1 else ""
        checks |= {f"model{suffix}": trial.sight, f"largest{suffix}": partial(trial.largest, f"model{suffix}")}
    return checks


class _Trial:
    def __init__(self, model: ModelConfig) -> None:
        queue = model.backend == "filesystem_queue"
        limits = {"retry_deadline_s": min(model.retry_deadline_s, _PATIENCE_S)}
        self._model = model.model_copy(update=limits | ({"timeout_s": min(model.timeout_s, _QUEUE_S)} if queue else {}))
        self._advice = _ADVICE | (_QUEUE_ADVICE if queue else {})
        self._answered = False

    def sight(self, plan: Plan) -> Outcome:
        request, shown = eye_test()
        reply = uvloop.run(self._ask(request))
        if isinstance(reply, Fault):
            return "failed", f"{reply}; {self._advice[reply.kind]}"
        self._answered = True
        checks_name = reply.model and "model_name" not in self._model.skip_checks
        if checks_name and not uvloop.run(is_named_model(self._model, reply.model or "")):
            return "failed", f"the config names {self._model.model}, but the server answers as {reply.model!r:.200}"
        if reply.simulated:
            return "warning", "the simulated provider answered, and it never looks at the image"
        if colors_in(reply.text) == shown:
            return "ok", f"{self._model.model} read a test image in {reply.latency_s:.1f} s"
        blind = "check that the model takes images and that the server sends them"
        advice = "raise max_tokens" if reply.truncated else blind
        return "failed", f"shown {' and '.join(sorted(shown))}, the model said {reply.text[:120]!r}; {advice}"

    def largest(self, first_check: str, plan: Plan) -> Outcome:
        if not self._answered:
            return "skipped", f"needs the {first_check} check to pass"
        if plan.custom:
            return "skipped", "only the planner's requests are known before a run"
        request = plan.largest_request()
        ask, reply = Ask.of(request, Occasion()), uvloop.run(self._ask(request))
        size = f"{ask.text_bytes / 1000:.0f} kB of text and {ask.images} image{'s' * (ask.images != 1)}"
        if isinstance(reply, Fault):
            return "failed", f"{size}: {reply}; {(self._advice | _LARGEST_ADVICE)[reply.kind]}"
        if usage := normalize_usage(reply.usage):
            size = f"{size} ({usage.input_tokens:,} tokens)"
        if shortened_to(self._model, ask.text_bytes, reply):
            return "failed", f"{size}: too few, so the server shortens prompts; raise its context length"
        if reply.truncated:
            return "warning", f"{size}: the answer was cut short; raise max_tokens, or the server's context"
        return "ok", f"{size} answered in {reply.latency_s:.1f} s"

    async def _ask(self, request: Request) -> Reply | Fault:
        gate = _ImpatientGate(self._model)
        client = Client(self._model, gate)
        try:
            return await client.ask(request)
        except Fault as fault:
            return gate.fault or fault
        finally:
            await client.close()


class _ImpatientGate(RunGate):
    """Waits out one timeout at most, and keeps the fault that a stop would hide."""

    fault: Fault | None = None

    def settle(self, ask: Ask, outcome: Reply | Fault | None) -> None:
        if isinstance(outcome, Fault):
            self.fault = outcome
            if outcome.kind == "timeout":
                self.stop(outcome.message)
        super().settle(ask, outcome)
