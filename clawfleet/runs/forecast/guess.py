"""What steps take before any has been played: from the run's own requests, the paper's models and a published run."""

import re
from collections.abc import Callable

import numpy as np

from clawfleet.engine import workload
from clawfleet.engine.metrics.cost import CHARS_PER_TOKEN
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.price import Price, requested_tier
from clawfleet.engine.vlm.usage import Usage
from clawfleet.runs.plan import Plan

Amounts = dict[str, np.ndarray]  # calls, input_tokens, output_tokens, dollars, seconds
Unknown = Callable[[float, float], np.ndarray]  # from a median, and the standard deviation of the logarithm

_OUTPUT_TOKENS = 400  # visible, in a step: Table 2's geometric mean
_WITHOUT_VERIFIER, _WITHOUT_GOAL = 247 / 322, 264 / 322  # of that, as in Table 3
CALL_S = workload.MODEL_STEP_S / (1 + workload.VERIFIED_SHARE)
TIME_SPREAD = 0.7  # the standard deviation of the logarithm: a factor of three at the ends of the interval
_HABITAT_STEP_S = workload.WORLD_STEP_S / 2  # clawfleet's step takes at most half of the release's
_OTHER_STEP_S = 1.0
_STAND_IN = Price(input=1, output=5)  # gives dollars their course over an episode, where only a pilot has their level
# Each server has its own name for this, often inside extra_body, so these search the repr of all the settings.
_NO_REASONING = re.compile(r"(effort|thinking|budget\w*)': (0|False|'none'|'disabled'|\{'type': 'disabled')", re.I)
_REASONING = re.compile(r"(effort|thinking|budget|level)\w*': (?!None)", re.I)


class Guess:
    def __init__(self, plan: Plan, model: ModelConfig, price: Price | None) -> None:
        self._chars, self._images, self._verifier_chars, self._prefix_chars = plan.request_sizes()
        self._variant, self._model, self._price = plan.variant, model, price or _STAND_IN
        self.world_step_s = _OTHER_STEP_S if plan.generated else _HABITAT_STEP_S

    def typical(self) -> Amounts:
        """Each of shape (max_steps,): what that step takes."""
        return self._amounts(np.eye(len(self._chars)), lambda median, spread: np.array(median), lambda: np.array(0))

    def drawn(self, playing: np.ndarray, rng: np.random.Generator) -> Amounts:
        """Each of shape (draws,): what the steps in `playing` take, with a model drawn for each row."""
        draws = len(playing)
        return self._amounts(
            playing, lambda median, spread: median * rng.lognormal(0, spread, draws), lambda: rng.integers(0, 2, draws)
        )

    def _amounts(self, playing: np.ndarray, unknown: Unknown, coin: Callable[[], np.ndarray]) -> Amounts:
        variant, steps = self._variant, playing.sum(axis=1)
        verified = np.minimum(unknown(workload.VERIFIED_SHARE, 0.25), 1) * variant.verifier  # share of steps
        calls = steps * (1 + verified)
        tokens_per_char = unknown(1 / CHARS_PER_TOKEN, 0.17)
        text = (playing @ self._chars + steps * verified * self._verifier_chars) * tokens_per_char
        given = text + playing @ self._images * (1 + verified) * unknown(300, 0.6)
        cached = coin() * steps * self._prefix_chars * tokens_per_char

        shorter = (1 if variant.verifier else _WITHOUT_VERIFIER) * (1 if variant.mid_level_goal else _WITHOUT_GOAL)
        settings = repr(self._model.identity())
        reasons = 0 if _NO_REASONING.search(settings) else 1 if _REASONING.search(settings) else coin()
        budget = self._model.reasoning_budget_tokens or 0
        reasoning = reasons * np.minimum(unknown(300, 0.9), budget if budget > 0 else np.inf)  # in a call
        output = steps * unknown(_OUTPUT_TOKENS * shorter, 0.3) + calls * reasoning
        output = np.minimum(output, calls * self._model.max_tokens)
        # From GPT-5.6 on, OpenAI writes each prompt to its cache, at a surcharge, unless it has a breakpoint.
        written = int(self._model.backend in ("openai_compatible", "azure_openai") and not self._model.cache_breakpoint)
        fresh = (given - cached) * self._rate(1, 0, 0, written)
        dollars = fresh + cached * self._rate(1, 1, 0) + output * self._rate(0, 0, 1)
        return {
            "calls": calls,
            "input_tokens": given,
            "output_tokens": output,
            "dollars": dollars,
            "seconds": steps * unknown(self.world_step_s, TIME_SPREAD) + calls * unknown(CALL_S, TIME_SPREAD),
        }

    def _rate(self, given: int, cached: int, output: int, written: int = 0) -> float:
        counts = {"input_tokens": given, "cached_tokens": cached, "visible_output_tokens": output}
        usage = Usage(**counts, cache_write_tokens=written, reasoning_tokens=0, total_tokens=0)
        return self._price.cost(usage, requested_tier(self._model))
