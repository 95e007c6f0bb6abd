"""From configs to results: checks, folders, a fleet, and a clean end whatever happens."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import datetime, timezone
from typing import Any

from clawfleet.analysis.results import RunResult
from clawfleet.analysis.trace import write_trace
from clawfleet.engine.metrics.tally import summed
from clawfleet.engine.ports import FleetError
from clawfleet.engine.store.locking import locked
from clawfleet.runs.attend import Display, Watch, attend
from clawfleet.runs.cell import Cell, Terms
from clawfleet.runs.config import RunConfig
from clawfleet.runs.driver import Driver
from clawfleet.runs.ledger import open_ledger
from clawfleet.runs.machine import environment, usable_cpus
from clawfleet.runs.plan import Prepare, prepare
from clawfleet.runs.tills import check_caps
from clawfleet.runs.timing import between, with_advice
from clawfleet.runs.warnings import warn
from clawfleet.schedulers.budget import Cap

PILOT = "only a pilot has been played"
_log = logging.getLogger(__name__)


def run(config: RunConfig) -> RunResult:
    """Plays every episode, or as many as can be played: see the result's `complete` and `cause`.

    Raises `InputError` for a bad setting or file, before anything starts. Ctrl-C leaves the run resumable.
    """
    return run_together([config])[0]


def run_together(configs: Sequence[RunConfig], watch: Watch | None = None) -> list[RunResult]:
    """Several runs on one fleet. They share the first one's world, weights, precision and devices."""
    began = time.monotonic()
    return launch(*as_cells(configs), watch=watch, began=began)


def as_cells(
    configs: Sequence[RunConfig], keyless: bool = False, prepare: Prepare = prepare
) -> tuple[list[Cell], Terms]:
    """Runs that share no gate or budget."""
    cells: list[Cell] = []
    caps = {}
    for config in configs:
        plan = prepare(config, None, keyless)
        name = plan.model.model if plan.model else plan.custom.name if plan.custom else config.agent
        cells.append(Cell(plan, f"{name} {len(cells)}" if cells else name, name))
        if config.budget is not None:
            caps[cells[-1].model] = Cap.read(config.budget, "--budget")
    terms = Terms(folder=cells[0].plan.output, caps=caps)
    check_caps(cells, terms)
    return cells, terms


def launch(
    cells: Sequence[Cell],
    terms: Terms,
    display: Display | None = None,
    watch: Watch | None = None,
    began: float | None = None,
) -> list[RunResult]:
    began, interrupted = began or time.monotonic(), False
    with ExitStack() as folders:
        if terms.overall:
            refusal = "another job holds its overall budget; to run jobs side by side, give each model a budget instead"
            folders.enter_context(locked(terms.folder, refusal))
        driver = Driver(cells, [folders.enter_context(open_ledger(cell.plan)) for cell in cells], terms)
        if filmed := [ledger for ledger in driver.ledgers if ledger.plan.films]:
            from clawfleet.runs.filming import filming

            folders.enter_context(filming(filmed))
        entry = _begin(driver)
        try:
            if driver.jobs:
                attend(driver, display, watch)
        except FleetError as error:
            driver.stop(str(error))
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            results = _end(driver, terms, entry, began, interrupted)
    return results


def _begin(driver: Driver) -> dict[str, Any]:
    """Gives each run's `run.json` an entry for this launch, and returns the part that they have in common."""
    first, sizes = driver.cells[0].plan, driver.sizes
    entry = {
        "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "environment": environment(),
        "serial": first.config.serial,
        "cores": usable_cpus(),
        "gpus": first.gpus,
        "episodes": len(driver.jobs),
        "wanted_concurrency": sizes.concurrency,
        **asdict(sizes),
    }
    for ledger, till in zip(driver.ledgers, driver.gates, strict=True):
        price = till.costs and till.costs.price
        ledger.begin(entry | {"price": price and price.model_dump()})
    warn([(ledger.plan, ledger.pending) for ledger in driver.ledgers], sizes)
    return entry


def _end(driver: Driver, terms: Terms, entry: dict[str, Any], began: float, interrupted: bool) -> list[RunResult]:
    entry.update(driver.fleet_report, concurrency=driver.concurrency)
    entry.update(wall_s=round(time.monotonic() - began, 2))
    timing = _timing(driver, terms, entry | {"steps": driver.steps}, began) if driver.steps else None
    results = []
    for cell, ledger, till in zip(driver.cells, driver.ledgers, driver.gates, strict=True):
        till.close()
        own = {
            "timing": ledger.steps_made and timing,
            "requests": till.costs and till.gate.report(),
            "unanswered": till.unanswered.tokens and till.unanswered._asdict(),
            "unscored": [*map(asdict, summed(till.unscored))],
            "fingerprints": cell.plan.model and not cell.plan.model.at_vendor and sorted(till.fingerprints),
            "early_stop": driver.screener and driver.screener.verdict(cell.label),
        }
        ledger.manifest.launches[-1] |= entry | {"steps": ledger.steps_made} | {k: v for k, v in own.items() if v}
        cause = till.stopped or (PILOT if terms.pilot and not ledger.causes else None)
        results.append(replace(ledger.close("interrupted" if interrupted else cause, interrupted), name=cell.label))
    return results


def _timing(driver: Driver, terms: Terms, entry: dict[str, Any], began: float) -> dict[str, Any]:
    (ready, done), plan = driver.marks, driver.cells[0].plan
    timing = with_advice(between(driver.timeline, ready, done, entry), ready.at - began, entry, plan)
    if plan.config.trace:
        try:
            folder = plan.folder / os.path.relpath(terms.folder, plan.output)
            timing["trace"] = write_trace(folder, driver.timeline, driver.seats, began, ready.at).name
        except OSError as error:  # the scores are still to be written
            _log.warning("the trace could not be written: %s", error)
    return timing
