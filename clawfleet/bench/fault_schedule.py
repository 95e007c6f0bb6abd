"""Which faults a chaos run meets, and in what order."""

import random
from collections.abc import Sequence
from typing import NamedTuple

TRANSIENT_FAULTS = {  # the provider's
    **{"server_error": 10, "throttle": 8, "drop": 8, "html": 6, "cut": 6},
    **{"hang": 4, "gateway_timeout": 5, "gave_up": 6},
}
FATAL_FAULTS = {"quota": 1, "unauthorized": 1}  # these stop the run, which is then resumed
FAULT_WEIGHTS = {  # in a hundred faults
    **TRANSIENT_FAULTS,
    **FATAL_FAULTS,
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


class ScheduledFault(NamedTuple):
    kind: str
    after: int  # answers, since the one before
    chance: float  # from 0 to 1: picks the victim, and the moment


def draw_schedule(count: int, kinds: Sequence[str], concurrency: int, seed: int) -> list[ScheduledFault]:
    """Each kind comes once before any comes twice, and the rest by weight."""
    rng = random.Random(f"{seed}/chaos")
    turns = sorted((turn / FAULT_WEIGHTS[kind], kind) for kind in kinds for turn in range(count))
    chosen = [kind for _, kind in turns[:count]]
    rng.shuffle(chosen)
    # A process is struck only after steps have been made: a run rightly gives up on one that dies time after time.
    gaps = [
        rng.randint(1, 4) if kind in TRANSIENT_FAULTS else rng.randint(concurrency, 3 * concurrency) for kind in chosen
    ]
    return [ScheduledFault(kind, gap, rng.random()) for kind, gap in zip(chosen, gaps, strict=True)]
