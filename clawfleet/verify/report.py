"""The tolerances, and what the comparisons add up to."""

import math
from dataclasses import dataclass, field

from clawfleet.verify.compare import Reading

TOLERANCES = {
    "prompts": 0.0,
    "actions": 0.0,
    "chunks": 1e-3,  # metres or radians, after one solve from the same history
    "poses": 1e-6,  # metres or radians; one build gives the same bits
    "images": 1e-3,  # the share of pixels that differ at all
    "target pixels": 0.0,
    "flags and counts": 0.0,
    "figures": 1e-6,  # the other numbers of metrics.json, each in its own unit
}


@dataclass
class Tally:
    tolerance: float
    compared: int = 0
    beyond: int = 0
    largest_gap: float = 0.0  # of those that are finite


@dataclass
class Report:
    episodes: list[str] = field(default_factory=list)
    stages: dict[str, Tally] = field(default_factory=lambda: {name: Tally(gap) for name, gap in TOLERANCES.items()})
    first_difference: str | None = None
    drift: list[str] = field(default_factory=list)  # both sides use the release's wording, even if it has drifted

    @property
    def passed(self) -> bool:
        return self.first_difference is None

    def add(self, episode_key: str, reading: Reading) -> None:
        tally, gap = self.stages[reading.stage], float(reading.gap)
        tally.compared += 1
        if math.isfinite(gap):
            tally.largest_gap = max(tally.largest_gap, gap)
        if not gap <= tally.tolerance:  # NaN too
            tally.beyond += 1
            where = episode_key if reading.step is None else f"{episode_key}, step {reading.step}"
            size = f" (a gap of {gap:.3g}; the tolerance is {tally.tolerance:g})" if tally.tolerance else ""
            self.first_difference = self.first_difference or f"{where}, {reading.stage}: {reading.detail}{size}"

    def text(self) -> str:
        lines = [f"{'stage':<18}{'compared':>9}{'differ':>8}{'largest gap':>13}{'tolerance':>11}"]
        for name, tally in self.stages.items():
            sizes = f"{tally.largest_gap:>13.2g}{tally.tolerance:>11g}" if tally.tolerance else f"{'equal':>24}"
            lines.append(f"{name:<18}{tally.compared:>9}{tally.beyond:>8}{sizes}")
        lines.append("")
        if self.drift:
            lines.append(f"The release's wording is not the paper's: {', '.join(self.drift)}.")
        if self.passed:
            return "\n".join([*lines, f"Passed: clawfleet agrees with the release on {len(self.episodes)} episodes."])
        return "\n".join([*lines, f"Failed. The first difference: {self.first_difference}"])
