"""Early stopping in a live sweep: the order of its episodes, and the cells that may stop."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from clawfleet.analysis.results import load_run
from clawfleet.analysis.screening import EarlyStop, Screen
from clawfleet.analysis.screening_order import screening_order
from clawfleet.runs.cell import Cell, Terms
from clawfleet.runs.ledger import Ledger
from clawfleet.runs.till import Till

_WAVE_PER_SCENE = 4  # episodes; a scene is loaded once for them
_LIVE_SHARE, _LEAST_LIVE = 0.1, 8  # of a cell's episodes: those that are live at a stop were paid for in vain


class Screener:
    def __init__(
        self, rule: EarlyStop, terms: Terms, cells: Sequence[Cell], ledgers: Sequence[Ledger], tills: Sequence[Till]
    ) -> None:
        order = screening_order(cells[0].plan.episodes, rule.seed)
        self.places = {episode.key: place for place, episode in enumerate(order)}
        self.wave_size = _WAVE_PER_SCENE * len({episode.scene_id for episode in order})
        self.live_episodes = max(_LEAST_LIVE, math.ceil(_LIVE_SHARE * len(order)))
        self._screen = Screen(rule, order, list(terms.labels.values()))
        self._tills = {cell.label: till for cell, till in zip(cells, tills, strict=True)}
        for folder in terms.absent(cells).keys() & terms.labels.keys():
            for key, metrics in load_run(folder).episodes.items():
                self.record(terms.labels[folder], key, metrics)
        for cell, ledger in zip(cells, ledgers, strict=True):
            for key, outcome in ledger.outcomes.items():
                self.record(cell.label, key, outcome.metrics)

    def record(self, label: str, key: str, metrics: dict[str, Any] | None) -> None:
        assert metrics
        self._screen.record(label, key, metrics)
        for name, till in self._tills.items():
            if not till.cause and (verdict := self._screen.verdict(name)):
                till.cause = f"stopped early: {verdict.reason}"

    def verdict(self, label: str) -> dict[str, Any] | None:
        verdict = self._screen.verdict(label)
        return asdict(verdict) if verdict else None
