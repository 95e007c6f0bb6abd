"""Builds each cell's till, with what has been spent already, and says whether the money allows another episode."""

import asyncio
from collections.abc import Sequence

from clawfleet.analysis.bill import spent
from clawfleet.engine.store.cache import Cache
from clawfleet.engine.userfiles import user_path
from clawfleet.runs.cache_scope import open_cache
from clawfleet.runs.cell import Cell, Terms
from clawfleet.runs.costs import Costs, charged, charged_in, check_cap, cost_of
from clawfleet.runs.gate import RunGate
from clawfleet.runs.ledger import Ledger
from clawfleet.runs.till import Till
from clawfleet.schedulers.budget import Purse


def check_caps(cells: Sequence[Cell], terms: Terms) -> None:
    for cell in cells:
        for cap in filter(None, (terms.caps.get(cell.model), terms.overall)):
            if cell.plan.model:
                check_cap(cap, cell.plan.model, cell.model)


def open_tills(cells: Sequence[Cell], ledgers: Sequence[Ledger], terms: Terms) -> list[Till]:
    models = {cell.model: cell.plan.model for cell in cells}
    gates, freed = {name: RunGate(model) for name, model in models.items()}, asyncio.Event()
    overall = [Purse("the overall budget", terms.overall)] if terms.overall else []
    own = {name: [Purse("the budget", cap)] for name, cap in terms.caps.items() if name in models}
    for folder, name in terms.absent(cells).items():
        for purse in own.get(name, []) + overall:
            purse.pay(charged_in(folder, purse.cap))

    tills = []
    for cell, ledger in zip(cells, ledgers, strict=True):
        plan = cell.plan
        costs = Costs(plan.model, plan.max_steps, not plan.custom, plan.image_tokens) if plan.model else None
        cache = _cache(ledger)
        till = Till(gates[cell.model], costs, own.get(cell.model, []) + overall if costs else [], cache, freed)
        if costs:
            answered = spent(plan.output, ledger.manifest, ledger.outcomes, costs.price)
            till.billed = cost_of(answered)
            till.pay(charged(ledger.manifest, answered))
        tills.append(till)
    return tills


def affords(new: Till, new_steps: int, live: Sequence[tuple[Till, int]]) -> bool:
    """Whether the live episodes could still reach their step limits beside a new one. Each comes with its steps left.

    One episode may always start when none is live, so that no money is left unused.
    """
    for purse in new.purses:
        if sharing := [(till, steps) for till, steps in live if purse in till.purses]:
            needs = (
                steps * purse.cap.of(till.costs.step) for till, steps in [*sharing, (new, new_steps)] if till.costs
            )
            if sum(needs) > purse.left:
                return False
    return True


def _cache(ledger: Ledger) -> Cache | None:
    plan = ledger.plan
    if not (plan.config.cache and plan.model):
        return None
    settings = ledger.manifest.settings.model_dump(exclude={*plan.uncached}, exclude_defaults=True)
    return open_cache(user_path(plan.config.cache), settings, plan.model)
