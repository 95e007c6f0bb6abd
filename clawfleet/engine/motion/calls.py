"""What an episode asks of a solver. Needs only numpy."""

import hashlib
import threading
from dataclasses import dataclass

import numpy as np

from clawfleet.engine.motion.conditions import Condition
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY
from clawfleet.errors import InputError

# RandomState's stream is frozen across numpy versions; Generator's is not. Making one takes longer than the draw.
_STREAM, _DRAWING = np.random.RandomState(), threading.Lock()


@dataclass(frozen=True, eq=False)
class MotionCall:
    skill: str
    condition: Condition
    history: np.ndarray  # (5, 219)
    noise: np.ndarray  # (15, 219)

    def __post_init__(self) -> None:
        for name, found, frames in ("history", self.history.shape, HISTORY), ("noise", self.noise.shape, FUTURE):
            if found != (frames, COLUMNS):
                raise InputError(f"motion call: {name}: expected shape {(frames, COLUMNS)}, found {found}")


def draw_noise(seed: int, episode_key: str, step: int) -> np.ndarray:
    """A step's starting noise, (15, 219) float32: a function of its arguments alone."""
    digest = hashlib.sha256(f"{seed}/{step}/{episode_key}".encode()).digest()
    with _DRAWING:
        _STREAM.seed(np.frombuffer(digest, "<u4"))
        return _STREAM.standard_normal((FUTURE, COLUMNS)).astype(np.float32)
