"""What a run's requests cost: the worst case of one, the expected cost of a step, and the total so far."""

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
from clawfleet.schedulers.budget import BudgetLimit, Cost, total_cost

_IMAGE_TOKENS = 9000  # above any provider's count for an ego image; gpt-4o-mini's is 8,500
_TEMPLATE_TOKENS = 500  # a chat template, and a default system prompt
_OUTPUT_KEYS = ("max_tokens", "max_completion_tokens", "maxOutputTokens", "n", "best_of", "candidateCount")
_PAPER_STEP = Usage(input_tokens=5000, visible_output_tokens=400, reasoning_tokens=0, total_tokens=5400)
_PAPER_PROMPT_BYTES = 10_000
_FULL_HISTORY = 10  # prompts grow until this step
_DECAY = 0.9  # of the running mean of each stage's cost


class CostModel:
    """Bounds and estimates for one run, which it corrects from the usage that replies report."""

    def __init__(
        self,
        model: ModelConfig,
        max_steps: int,
        ego_images: bool = True,
        image_tokens: int = 0,
        mean_step: Usage | None = None,
    ) -> None:
        """`ego_images` means that all images have the same size, which a custom agent's may not.

        `image_tokens` is the most that an image may take, if that is more than an ego image does. `mean_step` is for
        requests that grow through the whole episode, where the steps so far are no guide to those that are left.
        """
        self._mean_step = mean_step
        self._ego_images, self._batch = ego_images, model.batch
        self.price = price_of(model)
        self._typical_step = min(_FULL_HISTORY, max_steps - 1)
        self._prompts_are_full = False
        self._image_tokens = max(_IMAGE_TOKENS, image_tokens)
        # A queue's worker may count reasoning tokens on top of max_tokens.
        reasoning = max(0, model.reasoning_budget_tokens or 0) if model.backend == "filesystem_queue" else 0
        self._output_tokens = model.max_tokens + reasoning
        self._input_tokens = 0  # the largest count that exceeded its bound, as when a gateway adds a prompt of its own
        self._stages: dict[str, Cost] = {}
        self._calls_in_a_step = 2 if max_steps > 1 else 1

    def learn(self, earlier: Spend) -> None:
        """Raises the bounds if the mean call of earlier launches exceeded them."""
        if earlier.calls:
            self._input_tokens = earlier.input_tokens // earlier.calls
            self._output_tokens = max(self._output_tokens, earlier.output_tokens // earlier.calls)

    def worst_case(self, info: RequestInfo) -> Cost:
        return self._worst_case(info.text_bytes + info.earlier_output_tokens, info.images)

    def record(self, info: RequestInfo, reply: Reply) -> Cost:
        """Returns what the reply cost, and updates the bounds and estimates from it."""
        spend = Spend.of_reply(reply, info.text_bytes, self.price)
        if spend.calls and not spend.estimated_calls:
            self._output_tokens = max(self._output_tokens, spend.output_tokens)  # a provider may exceed max_tokens
            if spend.input_tokens > self._max_input_tokens(info.text_bytes + info.earlier_output_tokens, info.images):
                self._input_tokens = spend.input_tokens
            if info.images and self._ego_images:
                self._image_tokens = min(self._image_tokens, spend.input_tokens // info.images)
        if info.context.stage == CHECK_STAGE:
            return cost_of(spend)
        # A cached reply counts at its full price here, since later steps may miss the cache.
        fresh = cost_of(Spend.of_reply(replace(reply, reused=False), info.text_bytes, self.price))
        mean = self._stages.get(info.context.stage, fresh)
        self._stages[info.context.stage] = mean.times(_DECAY).plus(fresh.times(1 - _DECAY))
        self._prompts_are_full |= info.context.step >= self._typical_step
        return cost_of(spend)

    def step_cost(self) -> Cost:
        """The expected cost of a step. Until there has been a reply, it is the worst case of a typical step.

        It errs on the high side, since every stage is counted though the verifier sees only some steps.
        """
        usage = self._mean_step or _PAPER_STEP
        typical = Cost(usage.total_tokens, self.price.cost(usage) if self.price else 0.0)
        if not self._stages:
            return self._worst_case(_PAPER_PROMPT_BYTES, 1).times(self._calls_in_a_step).at_least(typical)
        seen = total_cost(self._stages.values())
        return seen if self._prompts_are_full and not self._mean_step else seen.at_least(typical)

    def _max_input_tokens(self, text_bytes: int, images: int) -> int:
        """No tokeniser makes more tokens of a text than it has bytes."""
        return max(self._input_tokens, _TEMPLATE_TOKENS + text_bytes + images * self._image_tokens)

    def _worst_case(self, text_bytes: int, images: int) -> Cost:
        input_tokens = self._max_input_tokens(text_bytes, images)
        dollars = self.price.max_cost(input_tokens, self._output_tokens, self._batch) if self.price else 0.0
        return Cost(input_tokens + self._output_tokens, dollars)


def check_budget(limit: BudgetLimit, model: ModelConfig, name: str) -> None:
    """Raises `InputError` if the budget could not be enforced for this model."""
    if limit.in_dollars and not price_of(model):
        raise InputError(f"--budget: the price of {name} is unknown; add `price` to its model config, or cap tokens")
    body = model.extra_body or {}
    inner = body.get("generationConfig")
    for key in _OUTPUT_KEYS:
        if key in body or (isinstance(inner, dict) and key in inner):
            raise InputError(f"--budget: extra_body of {name} sets {key}, so max_tokens is no bound on a reply")


def charged(manifest: RunManifest, answered: Spend) -> Cost:
    """The cost of the `answered` calls, plus the worst case of the requests that got no reply or no usage."""
    cost = cost_of(answered)
    for launch in manifest.launches:
        cost = cost.plus(Cost(**launch.get("unanswered", {})))
    return cost


def unaccounted(output: Path, manifest: RunManifest, answered: Spend) -> Cost:
    """The part of `spending.json` that the journals and `run.json` do not explain, after a kill or a loss of files.

    `answered` must be priced at the last launch's price.
    """
    rest = Cost(*read_spending(output)).minus(charged(manifest, answered))
    return Cost(round(rest.tokens), max(rest.dollars, 0.0)) if rest.tokens >= 1 else Cost()


def charged_in(output: Path, limit: BudgetLimit) -> Cost:
    """All that the run in `output` may have been charged, including its pending batches."""
    manifest = read_manifest(output)
    answered = run_spend(output, manifest, read_outcomes(output, manifest), recorded_price(output, manifest))
    if limit.in_dollars and answered.dollars is None:
        raise InputError(f"--budget: {output} counts toward it, but its price is unknown; move it away, or cap tokens")
    known = charged(manifest, answered).plus(unaccounted(output, manifest, answered))
    return known.plus(pending_cost(read_batches(output)))


def pending_cost(batches: Iterable[BatchRecord]) -> Cost:
    """The worst-case cost of the batches that have no results yet."""
    return total_cost(batch.most for batch in batches if batch.replies is None)


def cost_of(spend: Spend) -> Cost:
    return Cost(spend.tokens, spend.dollars or 0.0)
