"""A run among others on one fleet, and the terms that hold for them all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from clawfleet.analysis.screening import EarlyStop
from clawfleet.engine.store.manifest import NAME
from clawfleet.runs.plan import Plan
from clawfleet.schedulers.budget import Cap


class Cell(NamedTuple):
    plan: Plan
    model: str  # cells of one model share its gate, its budget and its live episodes
    label: str


@dataclass(frozen=True, kw_only=True)
class Terms:
    folder: Path  # for what belongs to no one cell
    caps: Mapping[str, Cap] = field(default_factory=dict)  # by model
    overall: Cap | None = None
    labels: Mapping[Path, str] = field(default_factory=dict)  # of all a sweep's cells, played now or not
    early_stop: EarlyStop | None = None
    pilot: int = 0  # play only so many episodes of each cell

    def absent(self, cells: Sequence[Cell]) -> dict[Path, str]:
        """A sweep's other runs, each with its model. They count toward its budgets, in its file or not."""
        found = {path.parent: path.parents[2].name for path in self.folder.glob(f"*/*/seed-*/{NAME}") if self.labels}
        return {folder: model for folder, model in found.items() if all(folder != cell.plan.output for cell in cells)}
