"""What a user asks of a sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class SweepConfig:
    """A sweep file, and what takes the place of its values. Each field is the `clawfleet sweep` flag of that name."""

    file: str | Path
    output: str | Path | None = None
    only: Sequence[str] = ()  # models, by name
    budget: str | float | None = None  # for all models together
    model_budgets: Mapping[str, str | float] = field(default_factory=dict)  # by name
    flags: Mapping[str, Any] = field(default_factory=dict)  # `RunConfig` fields that all cells share
