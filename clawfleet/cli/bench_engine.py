"""`clawfleet bench engine` and `clawfleet bench driver`."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from clawfleet.cli.bench_shared import Plot
from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, say
from clawfleet.cli.usage import not_nan
from clawfleet.engine.userfiles import user_path
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig

_LEVELS = re.compile(r"[1-9][0-9]{0,3}([ ,]+[1-9][0-9]{0,3}){0,31}")


@config_flags(
    *("model_config", "release", "profile", "weights", "prompts", "precision", "solver_steps", "device", "gpus"),
    *("workers_per_gpu", "seed", "max_steps"),
)
def engine(
    concurrency: Annotated[str, Option(metavar="N,N", help="The numbers of live episodes to try.")] = "1,8,32",
    episodes: Annotated[str, Option(metavar="SET", help="To draw from, as for `run`.")] = "builtin:1218",
    latency: Annotated[float, Option(help="Median seconds of the simulated provider, if no model is given.")] = 0.5,
    seconds: Annotated[
        float, Option(min=0, max=3600, callback=not_nan, help="Of the warm-up and of each window, at least.")
    ] = 4.0,
    repeats: Annotated[int, Option(min=1, max=100, help="Windows at each concurrency.")] = 3,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Steps a second, queueing and the bottleneck of whole runs, at several concurrencies."""
    from clawfleet.bench import engine_report, report
    from clawfleet.bench.engine import sweep

    if not _LEVELS.fullmatch(concurrency.strip(" ,")):
        raise InputError(
            f"--concurrency: expected up to 32 numbers from 1 to 9999, such as 1,8,32; found {concurrency!r}"
        )
    report.check_plot(plot)
    levels = sorted({int(level) for level in re.findall("[0-9]+", concurrency)})
    config = RunConfig(output="", episodes=episodes, **flags)
    result = sweep(config, levels, latency, seconds, repeats, say)
    print(json.dumps(result, indent=2) if as_json else engine_report.describe(result))
    if plot:
        engine_report.draw(result, plot)


@config_flags("seed")
def driver(
    episodes: Annotated[int, Option(min=1, max=1218, help="To play, each to its end.")] = 192,
    concurrency: Annotated[int | None, Option(min=1, help="Live episodes.  [default: all of them]")] = None,
    folder: Annotated[
        Path | None, Option(metavar="DIR", help="Write on this folder's filesystem.  [default: the temporary folder]")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """The most steps a second that the driver can serve, when the model, motion and worlds take no time."""
    from clawfleet.bench.driver import describe, measure

    config = RunConfig(output="", episodes=f"builtin:{episodes}", concurrency=concurrency or episodes, **flags)
    result = measure(config, folder and user_path(folder))
    print(json.dumps(result, indent=2) if as_json else describe(result))
