"""Builds each cell's till, with what has been spent already."""

import asyncio
from collections.abc import Sequence

from clawfleet.analysis import bill
from clawfleet.engine.userfiles import user_path
from clawfleet.runs.cell import Cell, Terms
from clawfleet.runs.costs import Costs, charged, charged_in, check_cap, cost_of, unaccounted
from clawfleet.runs.gate import RunGate
from clawfleet.runs.ledger import Ledger
from clawfleet.runs.response_cache import ResponseCache, ServerProbe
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

    tills, probes = [], {name: ServerProbe(model) for name, model in models.items() if model}
    for cell, ledger in zip(cells, ledgers, strict=True):
        plan = cell.plan
        costs = Costs(plan.model, plan.max_steps, not plan.custom, plan.image_tokens) if plan.model else None
        purses = own.get(cell.model, []) + overall if costs else []
        till = Till(gates[cell.model], costs, purses, _cache(ledger, probes.get(cell.model)), freed, plan.folder)
        if costs:
            _count_earlier_launches(till, costs, ledger)
        tills.append(till)
    return tills


def _count_earlier_launches(till: Till, costs: Costs, ledger: Ledger) -> None:
    output, manifest = ledger.plan.output, ledger.manifest
    tallies = [*bill.answered(output, manifest, ledger.outcomes), *bill.unscored(output, manifest)]
    answered, earlier_price = bill.priced(tallies, costs.price), bill.recorded_price(output, manifest) or costs.price
    costs.learn(answered)
    till.billed = cost_of(answered)
    till.unanswered = unaccounted(output, manifest, bill.priced(tallies, earlier_price))
    till.charged = charged(manifest, answered).plus(till.unanswered)
    till.pay(till.charged)


def _cache(ledger: Ledger, probe: ServerProbe | None) -> ResponseCache | None:
    plan = ledger.plan
    if not (plan.config.cache and plan.model and probe):
        return None
    settings = ledger.manifest.settings.model_dump(exclude={*plan.uncached}, exclude_defaults=True)
    return ResponseCache(user_path(plan.config.cache), settings, plan.model, probe)
