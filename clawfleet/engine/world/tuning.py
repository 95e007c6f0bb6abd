"""The controller's settings. The defaults are the paper's."""

from dataclasses import dataclass, field
from typing import Literal

GravityMode = Literal["midpoint", "substep", "pre"]

SOFT_GAINS = {
    f"{side}_{joint}": gain
    for joint, gain in (("ankle", 0.1), ("shoulder", 0.03), ("wrist", 0.1))
    for side in ("left", "right")
}


@dataclass(frozen=True, kw_only=True)
class Tuning:
    substeps: int = 4
    command_substeps: tuple[int, ...] = (0, 2)  # at these the root's x and z velocity is written again
    gravity_scale: float = 1.0  # of the root alone
    gravity_mode: GravityMode = "midpoint"  # half before and half after a substep; all before it; or all before a frame
    keep_falling: bool = True  # the root's downward velocity carries over to the next frame
    gain: float = 1.0
    gains: dict[str, float] = field(default_factory=SOFT_GAINS.copy)  # joints that have their own
