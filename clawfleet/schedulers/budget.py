"""The budget check: a limit in dollars or tokens, and what has been spent and reserved under it."""

import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from clawfleet.errors import InputError

_LIMIT_PATTERN = re.compile(
    r"(\$?) ?(\d{1,3}(?:,\d{3}){1,5}|\d{0,16})(\.\d{1,16})? ?([kmb]?) ?(usd|dollars?|\$|tokens?|)"
)
_BARE_DOLLARS = 100_000  # a larger number with no unit was probably meant as tokens
_SCALES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9}


class Cost(NamedTuple):
    tokens: float = 0
    dollars: float = 0.0  # 0 if the model has no price, in which case a budget in dollars is not accepted

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.tokens + other.tokens, self.dollars + other.dollars)

    def minus(self, other: "Cost") -> "Cost":
        return self.plus(other.times(-1))

    def times(self, factor: float) -> "Cost":
        return Cost(self.tokens * factor, self.dollars * factor)

    def at_least(self, other: "Cost") -> "Cost":
        return Cost(max(self.tokens, other.tokens), max(self.dollars, other.dollars))


def total_cost(costs: Iterable[tuple[float, float]]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


@dataclass(frozen=True)
class BudgetLimit:
    amount: float
    in_dollars: bool

    @classmethod
    def read(cls, given: object, where: str) -> "BudgetLimit":
        """Parses what the user typed. A bare number is dollars. `5M` or 5000000 could be either, and is rejected."""
        text = f"{given:.10f}" if isinstance(given, float) else " ".join(str(given).lower().replace("_", "").split())
        if (found := _LIMIT_PATTERN.fullmatch(text)) and (found[2] or found[3]):
            sign, whole, fraction, scale, unit = found.groups("")
            amount, tokens = float(whole.replace(",", "") + fraction) * _SCALES[scale], unit.startswith("token")
            if amount and not (sign and tokens) and (sign or unit or (not scale and amount < _BARE_DOLLARS)):
                return cls(amount, in_dollars=not tokens)
        raise InputError(f"{where}: expected an amount above 0, such as 20usd or 5Mtokens, found {given!r}")

    def of(self, cost: Cost) -> float:
        """The part of `cost` that is in this limit's unit."""
        return cost.dollars if self.in_dollars else cost.tokens

    def format(self, amount: float) -> str:
        return f"${amount:,.{2 if amount >= 1 else 4}f}" if self.in_dollars else f"{amount:,.0f} tokens"


StepCost = Callable[[], Cost]  # what a step of one run is expected to cost, as of now


class Budget:
    """Each request first reserves its worst-case cost, so spent plus reserved never exceeds the limit.

    Each live episode also claims the expected cost of its remaining steps. When what is left does not cover all claims,
    it goes to the episodes nearest to their end, so that what is paid for also gets scored.
    """

    def __init__(self, name: str, limit: BudgetLimit) -> None:
        self.name, self.limit = name, limit
        self.spent = 0.0
        self._reserved: dict[str, float] = {}
        self._claims: dict[Hashable, tuple[int, StepCost]] = {}  # by episode, the oldest first
        self._steps: Counter[StepCost] = Counter()  # the claimed steps of each run
        self._funded: set[Hashable] | None = None  # the episodes that may spend; cached until something changes

    @property
    def left(self) -> float:
        return self.limit.amount - self.spent

    def can_ever_pay(self, worst_case: Cost) -> bool:
        """Whether the request would fit if those in flight cost nothing."""
        return self.limit.of(worst_case) <= self.left

    def can_pay_now(self, worst_case: Cost) -> bool:
        """Whether the request fits beside the reservations of those in flight."""
        return self.limit.of(worst_case) <= self.left - math.fsum(self._reserved.values())

    def reserve(self, request: str, worst_case: Cost) -> None:
        self._reserved[request] = self.limit.of(worst_case)

    def pay(self, cost: Cost, request: str = "") -> None:
        """Records an actual cost, and frees the request's reservation."""
        self._reserved.pop(request, None)
        self.spent += self.limit.of(cost)
        self._funded = None

    def claim(self, episode: Hashable, steps: int, step_cost: StepCost) -> None:
        """Sets the steps that an episode has left, replacing its earlier claim."""
        self._steps[step_cost] += steps - self._claims.get(episode, (0,))[0]
        self._claims[episode], self._funded = (steps, step_cost), None

    def release(self, episode: Hashable) -> None:
        steps, step_cost = self._claims.pop(episode)
        self._steps[step_cost] -= steps
        self._funded = None

    def affords(self, steps: int, step_cost: StepCost) -> bool:
        """Whether a new episode could reach its step limit beside the live ones. A first one may always start."""
        return not self._claims or self._claimed() + steps * self.limit.of(step_cost()) <= self.left

    def may_spend(self, episode: Hashable) -> bool:
        """Whether what is left covers the episode's claim. The episode nearest to its end may always spend."""
        if episode not in self._claims or self._claimed() <= self.left:
            return True
        if self._funded is None:
            self._funded, left = set(), self.left
            costs = {step_cost: self.limit.of(step_cost()) for step_cost in self._steps}
            for each, (steps, step_cost) in sorted(self._claims.items(), key=lambda claim: claim[1][0]):
                if (left := left - steps * costs[step_cost]) < 0 and self._funded:
                    break
                self._funded.add(each)
        return episode in self._funded

    def exhausted_message(self, worst_case: Cost) -> str:
        """The message for a request that can never be paid."""
        show = self.limit.format
        return (
            f"{self.name} of {show(self.limit.amount)} is reached: {show(self.spent)} spent, and the next request "
            f"may cost up to {show(self.limit.of(worst_case))}; raise it to go on"
        )

    def _claimed(self) -> float:
        return sum(steps * self.limit.of(step_cost()) for step_cost, steps in self._steps.items() if steps)
