"""What `run` and `sweep` do with their cells: rehearse, estimate or play them.

`clawfleet demo`.

`clawfleet run`, and the release's two other ways to ask for a run: `rollout` and `batch`.

`clawfleet doctor`.

`clawfleet sweep`.

`clawfleet status`.

`clawfleet merge`.

The first run: the oracle, and the full planner and verifier against the simulated provider.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Context, Exit, Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, print_fields, print_results, say
from clawfleet.cli.results import write_report
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer, simulated_model, write_model_config
from clawfleet.mock.settings import MockSettings
from clawfleet.react.config import ReactConfig
from clawfleet.react.spec import BASELINES
from clawfleet.utils.validation import user_path

if TYPE_CHECKING:
    from clawfleet.analysis.base import RunResult
    from clawfleet.driver.config import LaunchOptions, RunSpec
    from clawfleet.driver.doctor import Finding


DryRun = Annotated[bool, Option("--dry-run", help="Check files and settings, say what would run, and stop.")]
Estimate = Annotated[bool, Option("--estimate", help="Say what it would take in tokens, dollars and hours, and stop.")]
Pilot = Annotated[
    int, Option(min=0, metavar="N", help="Play N episodes or scenes, which are kept; then estimate, and stop.")
]
Planning = Callable[[bool], tuple[list["RunSpec"], "LaunchOptions"]]  # told whether it can do without keys


def evaluate(planning: Planning, advice: str, estimate: bool, pilot: int, dry_run: bool, as_json: bool) -> None:
    """`advice` says how to go on after a stop."""
    from clawfleet.driver.launch import exports_videos

    if dry_run and (estimate or pilot):
        raise InputError("--dry-run: cannot go with --estimate or --pilot; leave one out")
    began = time.monotonic()
    cells, terms = planning(estimate and not pilot)
    if dry_run:
        _dry_run(cells, bool(terms.labels), as_json)
    elif estimate or pilot:
        _estimate(cells, replace(terms, pilot=pilot), advice, as_json)
    else:
        results = run_with_progress(cells, terms, advice, began)
        print_results(results if terms.labels else results[0], as_json)
        if exports_videos(cells[0].task):
            _check_videos(cells, advice)


def run_with_progress(
    cells: list["RunSpec"], terms: "LaunchOptions", advice: str, began: float | None = None
) -> list["RunResult"]:
    from clawfleet.analysis.results import TASK_ANALYSES
    from clawfleet.cli.output import progress_display
    from clawfleet.driver.launch import launch
    from clawfleet.utils.markup import printable

    try:
        with progress_display() as display:
            results = launch(cells, terms, display, began=began)
    except KeyboardInterrupt:
        say(f"interrupted; {advice}")
        raise Exit(130) from None
    if failed := _failed(results):
        for result in failed:
            print("error:", printable(f"{result.name}: " * (len(results) > 1) + str(result.cause)), file=sys.stderr)
        left, planned = sum(len(result.unfinished) for result in failed), sum(result.planned or 0 for result in results)
        say(f"{left} of {planned} {TASK_ANALYSES[failed[0].task].unit} are unfinished; {advice}")
    return results


def _check_videos(cells: list["RunSpec"], advice: str) -> None:
    from clawfleet.driver.video_export import count_missing

    if missing := sum(count_missing(cell.task) for cell in cells):
        say(f"error: {missing} episodes have their scores but no videos; {advice}")
        raise Exit(1)


def _dry_run(cells: list["RunSpec"], several: bool, as_json: bool) -> None:
    from clawfleet.driver.estimate import dry_run_rows

    rows = dry_run_rows(cells)
    if as_json:
        print(json.dumps({"runs": rows} if several else rows[0], indent=2))
        return
    for number, row in enumerate(rows):
        print("\n" * bool(number), end="")
        print_fields(row, False)


def _estimate(cells: list["RunSpec"], terms: "LaunchOptions", advice: str, as_json: bool) -> None:
    from clawfleet.driver import estimate as report
    from clawfleet.driver.estimate import estimates

    failed = _failed(run_with_progress(cells, terms, advice)) if terms.pilot else []
    found = estimates(cells)
    print(json.dumps(report.estimates_json(found), indent=2) if as_json else report.estimates_text(found))
    if failed:
        raise Exit(1)
    if terms.pilot:
        say(f"the pilot is kept; without --pilot and --estimate, {advice}")


def _failed(results: list["RunResult"]) -> list["RunResult"]:
    from clawfleet.analysis.base import recorded_verdict
    from clawfleet.driver.launch import PILOT

    return [each for each in results if not (each.complete or each.cause == PILOT or recorded_verdict(each))]


def demo(
    output: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder.  [default: outputs/demo-DATE-TIME]")
    ] = None,
    episodes: Annotated[str, Option(metavar="SET", help="builtin:N, or an episode list.")] = "builtin:12",
    as_json: AsJson = False,
) -> None:
    """Play the oracle and a simulated model on one fleet, with no key or download, and write their report."""
    pass
    from clawfleet.driver.config import load_runs

    output = user_path(output or time.strftime("outputs/demo-%Y%m%d-%H%M%S"))
    with demo_runs(output, episodes) as configs:
        results = run_with_progress(
            *load_runs(configs), advice="a demo is not resumed: run it again, into a new folder"
        )
    print_results(results, as_json)
    print(f"\nOpen the report: {write_report([output]).as_uri()}", file=sys.stderr if as_json else sys.stdout)


@config_flags()
def run(
    output: Annotated[Path, Option(metavar="DIR", help="The run's folder.")],
    estimate: Estimate = False,
    pilot: Pilot = 0,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Evaluate an agent and print the paper's tables."""
    _evaluate(RunConfig(output=output, **flags), dry_run, as_json, estimate, pilot)


@config_flags(but=("episodes", "scene_id", "offset", "limit", "world", "gpus", "extend"))
def rollout(
    scene_id: Annotated[str, Option(help="The episode's scene.")],
    episode_index: Annotated[int, Option(min=0, help="Its place among those that match; --episode-id wins.")] = 0,
    output_root: Annotated[
        Path | None,
        Option("--output", "--output-root", metavar="DIR", help="A run to add to.  [default: outputs/SCENE-DATE-TIME]"),
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Play one of the release's episodes."""
    if flags["resume"] and not output_root:
        raise InputError("--resume: give the run's folder as --output")
    config = RunConfig(
        output=output_root or Path("outputs", f"{Path(scene_id).name}-{time.strftime('%Y%m%d-%H%M%S')}"),
        episodes="fullval",
        scene_id=scene_id,
        offset=episode_index if flags["episode_id"] is None else 0,
        limit=1,
        gpus="first",
        extend=True,
        **flags,
    )
    _evaluate(config, dry_run, as_json)


@config_flags(but=("episodes", "world", "gpus", "extend"))
def batch(
    output_root: Annotated[Path, Option("--output", "--output-root", metavar="DIR", help="A run to add to.")],
    episodes: Annotated[str, Option("--episodes", "--episode-list", metavar="SET", help="As for `run`.")] = "fullval",
    devices: Annotated[str, Option("--gpus", "--devices", help="auto, first, none, or ids such as 0,1.")] = "first",
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Play a slice of the release's episodes."""
    config = RunConfig(
        output=output_root, episodes=episodes or "fullval", gpus=devices or "first", extend=True, **flags
    )
    _evaluate(config, dry_run, as_json)


def _evaluate(config: RunConfig, dry_run: bool, as_json: bool, estimate: bool = False, pilot: int = 0) -> None:
    from clawfleet.driver.config import load_runs

    advice = "the same command with --resume continues the run"
    evaluate(partial(load_runs, [config]), advice, estimate, pilot, dry_run, as_json)


@config_flags()
def doctor(
    output: Annotated[Path, Option(metavar="DIR", help="Where the run would go.")] = Path("outputs/new-run"),
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Check all that a run with these flags needs. Makes two requests to each endpoint; exit 1 if a check fails."""
    from clawfleet.driver.doctor import check_run

    print_findings(check_run(RunConfig(output=output, **flags)), as_json)


def print_findings(found: Iterable["Finding"], as_json: bool) -> NoReturn:
    findings = []
    for finding in found:
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<8}{finding.check:<14}{finding.detail}", flush=True)
    passed = all(finding.status != "failed" for finding in findings)
    if as_json:
        print(json.dumps({"ok": passed, "checks": list(map(asdict, findings))}, indent=2))
    raise Exit(0 if passed else 1)


_FLAGS = (
    *("episodes", "limit", "shard", "max_steps", "extend", "cache", "wait_for_endpoint", "trace", "thumbnails"),
    *("release", "scene_dataset_config", "weights", "precision"),
    *("device", "gpus", "workers_per_gpu", "sharing", "concurrency", "serial", "video", "hang_timeout", "address"),
)


@config_flags(*_FLAGS)
def sweep(
    context: Context,
    file: Annotated[Path, Argument(metavar="FILE", help="A TOML file of models, agent settings and seeds.")],
    output: Annotated[
        Path | None,
        Option(metavar="DIR", help="Gets a folder for each run.  [default: the file's, or outputs/ITS-NAME]"),
    ] = None,
    only: Annotated[list[str] | None, Option(metavar="MODEL", help="Play this model alone; may be repeated.")] = None,
    budget: Annotated[
        list[str] | None,
        Option(metavar="[MODEL=]CAP", help="For all models or one, such as 200usd or qwen=5Mtokens; may be repeated."),
    ] = None,
    estimate: Estimate = False,
    pilot: Pilot = 0,
    dry_run: DryRun = False,
    doctor: Annotated[
        bool, Option("--doctor", help="Make `doctor`'s checks for every model and setting, and stop.")
    ] = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Evaluate models × agent settings × seeds on one fleet. The same command again continues.

    A flag that is given takes the place of the file's value.
    """
    from clawfleet.driver.sweep import SweepConfig, load_sweep

    caps = dict(cap.rpartition("=")[::2] for cap in budget or ())
    if len(caps) < len(budget or ()):
        raise InputError("--budget: is given twice for the same model, or twice for all")
    config = SweepConfig(
        file=file,
        output=output,
        only=only or (),
        budget=caps.pop("", None),
        model_budgets=caps,
        flags={name: value for name, value in flags.items() if _is_given(context, name)},
    )
    if doctor:
        from clawfleet.driver.doctor import check_sweep

        print_findings(check_sweep(load_sweep(config)[0]), as_json)
    evaluate(partial(load_sweep, config), "the same command continues the sweep", estimate, pilot, dry_run, as_json)


def _is_given(context: Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's folder, or a folder of runs such as a sweep's.")],
    as_json: AsJson = False,
) -> None:
    """Say where a live or stopped run stands, and what to do next."""
    from clawfleet.driver.status import combine_statuses, find_runs, read_status, status_text
    from clawfleet.utils.validation import user_path

    folder = user_path(folder)
    outputs = find_runs(folder)
    runs = [*map(read_status, outputs)]
    found = asdict(runs[0]) if outputs == [folder] else combine_statuses(folder, runs)
    print(json.dumps(found, indent=2) if as_json else status_text(found))
    if not all(run.state == "complete" or run.stopped_early for run in runs):
        raise Exit(1)


def merge(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Each shard's folder, of a run or of a sweep.")],
    output: Annotated[Path, Option(metavar="DIR", help="A folder that does not exist yet.")],
    as_json: AsJson = False,
) -> None:
    """Join the shards that --shard made into one run, and print its tables."""
    from clawfleet.analysis.results import load_all
    from clawfleet.driver.merge import merge_shards

    merge_shards(folders, output)
    print_results(load_all(output), as_json)


PLANNER_STEPS = 20
LATENCY_S = 0.3


@contextmanager
def demo_runs(output: Path, episodes: str) -> Iterator[list[RunConfig]]:
    with simulated_model(MockSettings(latency_s=LATENCY_S)) as path:
        yield [
            RunConfig(output=output / "oracle", episodes=episodes, agent="oracle"),
            RunConfig(output=output / "simulated", episodes=episodes, model_config=path, max_steps=PLANNER_STEPS),
        ]


@contextmanager
def react_demo_runs(output: Path, scenes: Path, serial: bool) -> Iterator[list[ReactConfig]]:
    each = partial(ReactConfig, scenes=scenes, execute=True, serial=serial)
    with MockServer(MockSettings(latency_s=LATENCY_S)) as server, TemporaryDirectory() as folder:
        model = write_model_config(server, Path(folder), model="guesser")
        yield [
            each(output=output / "simulated", model_config=model, views="all"),
            *(each(output=output / agent, agent=agent) for agent in BASELINES),
        ]
