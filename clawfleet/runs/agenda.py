"""A launch's jobs in the order that they are due, and the fleet that suits them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import NamedTuple

from clawfleet.engine.tasks.episode import Episode
from clawfleet.runs.cell import Cell
from clawfleet.runs.forecast.pilot import pilot_episodes
from clawfleet.runs.ledger import Ledger
from clawfleet.runs.screener import Screener
from clawfleet.schedulers.dispatch import Entry
from clawfleet.schedulers.sizing import Sizes


class Agenda(NamedTuple):
    jobs: list[tuple[int, Episode]]  # with its cell's place; a job's id is its own place here
    entries: list[Entry]
    limits: dict[str, int]  # each model's live episodes
    sizes: Sizes


def draw_up(cells: Sequence[Cell], ledgers: Sequence[Ledger], screener: Screener | None, pilot: int) -> Agenda:
    queues = [
        [(run_id, episode) for episode in _due(ledger, screener, pilot)]
        for run_id, (cell, ledger) in enumerate(zip(cells, ledgers, strict=True))
        if not (screener and screener.verdict(cell.label))
    ]
    jobs = [job for turn in zip_longest(*queues) for job in turn if job]  # cells take turns, so that each advances
    first = cells[0].plan
    # A generated house costs nothing to load, so those jobs keep their order, whose prefixes are fair samples.
    entries = [
        Entry(cells[run_id].model, "")
        if first.generated
        else Entry(cells[run_id].model, e.scene_id, screener.places[e.key] // screener.wave_size if screener else 0)
        for run_id, e in jobs
    ]
    counts = Counter(entry.model for entry in entries)
    if screener and not first.config.concurrency:
        counts &= Counter(cell.model for cell in cells for _ in range(screener.live_episodes))
    return Agenda(jobs, entries, *fleet_for(cells, counts))


def fleet_for(cells: Sequence[Cell], episodes: Mapping[str, int]) -> tuple[dict[str, int], Sizes]:
    """Each model gets as many live episodes as it would alone: a slow one would otherwise come to hold them all."""
    plan = cells[0].plan
    config = plan.config
    asked = 1 if config.serial else config.concurrency
    limits = {model: plan.sizes(count, asked).concurrency for model, count in episodes.items()}
    together = sum(limits.values()) if config.sharing and not config.serial else asked
    if batched := _batched(cells) & episodes.keys():  # their calls wait together
        limits |= {model: episodes[model] for model in batched}
        together = sum(limits.values())
    return limits, plan.sizes(sum(episodes.values()), together, len(episodes))


def _batched(cells: Sequence[Cell]) -> set[str]:
    return {cell.model for cell in cells if cell.plan.model and cell.plan.model.batch}


def _due(ledger: Ledger, screener: Screener | None, pilot: int) -> list[Episode]:
    """Episodes that have begun go first: their money is spent, and earns nothing until they end."""
    episodes = ledger.pending
    if pilot:
        keys = list(screener.places)[:pilot] if screener else [e.key for e in pilot_episodes(ledger.plan, pilot)]
        episodes = [episode for episode in episodes if episode.key in keys]
    if screener:
        return sorted(episodes, key=lambda episode: screener.places[episode.key])
    return sorted(episodes, key=lambda episode: not ledger.steps[episode.key])
