"""Which faults a chaos run meets, and in what order."""

import random
from collections.abc import Sequence
from typing import NamedTuple

PASSING = {  # the provider's
    **{"server_error": 10, "throttle": 8, "drop": 8, "html": 6, "cut": 6},
    **{"hang": 4, "gateway_timeout": 5, "gave_up": 6},
}
LASTING = {"quota": 1, "unauthorized": 1}  # these stop the run, which is then resumed
WEIGHTS = {  # in a hundred faults
    **PASSING,
    **LASTING,
    "outage": 2,
    "refusal_spell": 3,
    "broken_setup": 1,
    "kill_simulator": 8,
    "kill_motion_server": 6,
    "kill_host": 6,
    "freeze_simulator": 2,
    "freeze_motion_server": 2,
    "freeze_host": 2,
    "kill_driver": 4,
    "kill_driver_starting": 2,
    "sigterm": 2,
    "ctrl_c": 2,
    "sighup": 1,
    "damaged_journal": 1,
    "lost_run_json": 1,
}


class Blow(NamedTuple):
    kind: str
    after: int  # answers, since the one before
    chance: float  # from 0 to 1: picks the victim, and the moment


def draw(count: int, kinds: Sequence[str], concurrency: int, seed: int) -> list[Blow]:
    """Each kind comes once before any comes twice, and the rest by weight."""
    rng = random.Random(f"{seed}/chaos")
    turns = sorted((turn / WEIGHTS[kind], kind) for kind in kinds for turn in range(count))
    chosen = [kind for _, kind in turns[:count]]
    rng.shuffle(chosen)
    # A process is struck only after steps have been made: a run rightly gives up on one that dies time after time.
    gaps = [rng.randint(1, 4) if kind in PASSING else rng.randint(concurrency, 3 * concurrency) for kind in chosen]
    return [Blow(kind, gap, rng.random()) for kind, gap in zip(chosen, gaps, strict=True)]
