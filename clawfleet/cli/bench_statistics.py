"""`clawfleet bench intervals` and `clawfleet bench stopping`."""

import json
from typing import Annotated

from typer import Option

from clawfleet.cli.output import AsJson

Trials = Annotated[int, Option(min=1, max=100_000, help="Simulations of each case.")]
Seed = Annotated[int, Option(min=0, help="Of the simulation.")]


def intervals(trials: Trials = 2000, seed: Seed = 0, as_json: AsJson = False) -> None:
    """How often the 95% intervals hold the true rate, by simulation."""
    from clawfleet.bench.statistics.coverage import describe, measure

    result = measure(trials, seed)
    print(json.dumps(result, indent=2) if as_json else describe(result))


def stopping(trials: Trials = 100, seed: Seed = 0, as_json: AsJson = False) -> None:
    """Early stopping's error rate, and the tokens that it saves, by simulation."""
    from clawfleet.bench.statistics.stopping import describe, measure

    result = measure(trials, seed)
    print(json.dumps(result, indent=2) if as_json else describe(result))
