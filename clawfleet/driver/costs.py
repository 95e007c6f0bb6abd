"""What one run's requests cost: at most, as a rule, and so far."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from clawfleet.analysis.billing import recorded_price, run_spend
from clawfleet.analysis.results import read_outcomes
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.store.cache import BatchRecord, read_batches
from clawfleet.engine.store.manifest import RunManifest, read_manifest, read_spending
from clawfleet.engine.vlm.config import ModelConfig, price_of
from clawfleet.engine.vlm.messages import CHECK_STAGE, Reply, RequestInfo
from clawfleet.engine.vlm.usage import Usage
from clawfleet.errors import InputError
from clawfleet.schedulers.budget import BudgetLimit, Cost

_IMAGE_TOKENS = 9000  # above any provider's count for an ego image; gpt-4o-mini's is 8,500
_TEMPLATE_TOKENS = 500  # a chat template, and a default system prompt
_OUTPUT_KEYS = ("max_tokens", "max_completion_tokens", "maxOutputTokens", "n", "best_of", "candidateCount")
_PAPER_STEP = Usage(input_tokens=5000, visible_output_tokens=400, reasoning_tokens=0, total_tokens=5400)
_PAPER_PROMPT_BYTES = 10_000
_FULL_HISTORY = 10  # prompts grow until this step
_MEMORY = 0.9  # of the running mean of each stage's cost


class CostModel:
    def __init__(self, model: ModelConfig, max_steps: int, ego_images: bool = True, image_tokens: int = 0) -> None:
        """`ego_images` means that all images have one size, as an own agent's may not.

        `image_tokens` is the most that one may take, if it is larger than an ego image.
        """
        self._ego_images, self._batch = ego_images, model.batch
        self.price = price_of(model)
        self._typical_step = min(_FULL_HISTORY, max_steps - 1)
        self._settled = False
        self._image_tokens = max(_IMAGE_TOKENS, image_tokens)
        # A queue's worker may count its reasoning apart.
        apart = max(0, model.reasoning_budget_tokens or 0) if model.backend == "filesystem_queue" else 0
        self._output_tokens = model.max_tokens + apart
        self._input_tokens = 0  # the largest count that passed its bound, as when a gateway adds a prompt of its own
        self._stages: dict[str, Cost] = {}
        self._calls_in_a_step = 2 if max_steps > 1 else 1

    def learn(self, earlier: Spend) -> None:
        """From the calls of earlier launches, in case their provider passed the bounds."""
        if counted := earlier.calls:
            self._input_tokens = earlier.input_tokens // counted
            self._output_tokens = max(self._output_tokens, earlier.output_tokens // counted)

    def most(self, ask: RequestInfo) -> Cost:
        return self._most(ask.text_bytes, ask.images)

    def _most_input(self, text_bytes: int, images: int) -> int:
        """No tokeniser makes more tokens of a text than it has bytes."""
        return max(self._input_tokens, _TEMPLATE_TOKENS + text_bytes + images * self._image_tokens)

    def _most(self, text_bytes: int, images: int) -> Cost:
        given = self._most_input(text_bytes, images)
        dollars = self.price.most(given, self._output_tokens, self._batch) if self.price else 0.0
        return Cost(given + self._output_tokens, dollars)

    def of(self, ask: RequestInfo, reply: Reply) -> Cost:
        """Also learns from it."""
        spend = Spend.of_reply(reply, ask.text_bytes, self.price)
        if spend.calls and not spend.estimated_calls:
            self._output_tokens = max(self._output_tokens, spend.output_tokens)  # a provider may overrun its cap
            if spend.input_tokens > self._most_input(ask.text_bytes, ask.images):
                self._input_tokens = spend.input_tokens
            if ask.images and self._ego_images:
                self._image_tokens = min(self._image_tokens, spend.input_tokens // ask.images)
        if ask.context.stage == CHECK_STAGE:
            return cost_of(spend)
        fresh = cost_of(Spend.of_reply(replace(reply, reused=False), ask.text_bytes, self.price))  # a cache runs out
        mean = self._stages.get(ask.context.stage, fresh)
        self._stages[ask.context.stage] = mean.times(_MEMORY).plus(fresh.times(1 - _MEMORY))
        self._settled |= ask.context.step >= self._typical_step
        return cost_of(spend)

    def step(self) -> Cost:
        """On the high side: every stage is counted, though the verifier sees only some steps.

        Until there has been a reply, it is the most that a typical step can cost.
        """
        if not self._stages:
            return self._most(_PAPER_PROMPT_BYTES, 1).times(self._calls_in_a_step)
        seen = Cost(*map(sum, zip(*self._stages.values(), strict=True)))
        paper = Cost(_PAPER_STEP.total_tokens, self.price.cost(_PAPER_STEP) if self.price else 0.0)
        return seen if self._settled else Cost(*map(max, seen, paper))


def check_budget(cap: BudgetLimit, model: ModelConfig, name: str) -> None:
    if cap.in_dollars and not price_of(model):
        raise InputError(f"--budget: the price of {name} is unknown; add `price` to its model config, or cap tokens")
    body = model.extra_body or {}
    inner = body.get("generationConfig")
    for key in _OUTPUT_KEYS:
        if key in body or (isinstance(inner, dict) and key in inner):
            raise InputError(f"--budget: extra_body of {name} sets {key}, so max_tokens is no bound on a reply")


def charged(manifest: RunManifest, answered: Spend) -> Cost:
    """With the most that requests which got no answer, or no usage, may have cost."""
    cost = cost_of(answered)
    for launch in manifest.launches:
        cost = cost.plus(Cost(**launch.get("unanswered", {})))
    return cost


def unaccounted(output: Path, manifest: RunManifest, answered: Spend) -> Cost:
    """What was charged beyond the journals and `run.json`: a launch was killed, or files have been lost since.

    `answered` is at the last launch's price.
    """
    rest = Cost(*read_spending(output)).minus(charged(manifest, answered))
    return Cost(round(rest.tokens), max(rest.dollars, 0.0)) if rest.tokens >= 1 else Cost()


def charged_in(output: Path, cap: BudgetLimit) -> Cost:
    manifest = read_manifest(output)
    answered = run_spend(output, manifest, read_outcomes(output, manifest), recorded_price(output, manifest))
    if cap.in_dollars and answered.dollars is None:
        raise InputError(f"--budget: {output} counts toward it, but its price is unknown; move it away, or cap tokens")
    known = charged(manifest, answered).plus(unaccounted(output, manifest, answered))
    return known.plus(pending_cost(read_batches(output)))


def pending_cost(batches: Iterable[BatchRecord]) -> Cost:
    """The most that those with no results yet may cost."""
    return Cost(*map(sum, zip(*(batch.most for batch in batches if batch.replies is None), strict=True)))


def cost_of(spend: Spend) -> Cost:
    return Cost(spend.tokens, spend.dollars or 0.0)
