"""Commands that start runs or look after them.

`run`, `sweep` and `demo` start runs, as do the release's `rollout` and `batch`. `doctor` checks a run beforehand,
`status` says where one stands, and `merge` joins its shards.
"""

import json
import shlex
import shutil
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

from typer import Argument, Context, Exit, Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, print_fields, print_json, print_results, reserve_stdout, say
from clawfleet.cli.results import write_report
from clawfleet.engine.agent.kinds import CONNECTED_AGENT
from clawfleet.engine.tasks.config import RunConfig, TaskConfig
from clawfleet.errors import InputError
from clawfleet.mock.settings import MockSettings
from clawfleet.utils.markup import printable
from clawfleet.utils.validation import user_path

if TYPE_CHECKING:
    from clawfleet.analysis.base import RunResult
    from clawfleet.driver.config import LaunchOptions, RunSpec
    from clawfleet.driver.doctor import Finding


DryRun = Annotated[bool, Option("--dry-run", help="Check files and settings, say what would run, and stop.")]
Estimate = Annotated[bool, Option("--estimate", help="Say what it would take in tokens, dollars and hours, and stop.")]
Pilot = Annotated[
    int, Option(min=0, metavar="N", help="Run N episodes or scenes, which are kept; then estimate, and stop.")
]
RunLoader = Callable[[bool], tuple[list["RunSpec"], "LaunchOptions"]]  # its argument: whether API keys may be missing

_RESUME = "the same command with --resume continues the run"
_DEMO_STEPS = 20  # of the simulated model's episodes
DEMO_PROVIDER = MockSettings(latency_s=0.3)


@config_flags()
def run(
    context: Context,
    output: Annotated[Path | None, Option(metavar="DIR", help="The run's folder.  [required]")] = None,
    stored: Annotated[
        Path | None, Option("--from", metavar="RUN", help="Repeat this run's settings. Other flags replace its values.")
    ] = None,
    trust: Annotated[
        bool, Option("--trust", help="With --from: run its stored code and use its stored hosts without asking.")
    ] = False,
    estimate: Estimate = False,
    pilot: Pilot = 0,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Evaluate a model or an agent, and print its scores."""
    given = _given_flags(context, flags)
    if trust and not stored:
        raise InputError("--trust: needs --from")
    if not stored and "episodes" not in given:
        _require_release(flags["release"], is_bare=not given)
    if output is None:
        raise InputError("--output: missing; name a folder for the run, such as outputs/my-run")
    if stored:
        from clawfleet.cli.repeat import load_repeat

        if as_json:
            reserve_stdout()
        _evaluate_runs(partial(load_repeat, stored, output, given, trust), _RESUME, estimate, pilot, dry_run, as_json)
    else:
        evaluate_config(RunConfig(output=output, **flags), dry_run, as_json, estimate, pilot)


def _given_flags(context: Context, flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were typed, even if with their default values."""
    sources = {name: context.get_parameter_source(name) for name in flags}
    return {name: flags[name] for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def _require_release(given: Path | None, is_bare: bool) -> None:
    """The default episode is one of the release's. Without a release, this says what to type instead."""
    from clawfleet.engine.release.profile import HOME_VARIABLE, ReleaseNotFound, find_release

    try:
        find_release(given)
    except ReleaseNotFound:
        example = "type `clawfleet run --episodes builtin:12 --agent oracle --output outputs/oracle`"
        raise InputError(
            "--episodes: missing, and no HumanCLAW release was found. For generated houses, which need none, "
            f"{example if is_bare else 'add `--episodes builtin:12`'}. "
            f"For the real benchmark, give --release DIR or set ${HOME_VARIABLE}"
        ) from None


@config_flags(but=("episodes", "scene_id", "offset", "limit", "world", "gpus", "extend"))
def rollout(
    scene_id: Annotated[str, Option(help="The episode's scene.")],
    episode_index: Annotated[int, Option(min=0, help="Its index among the matching episodes; --episode-id wins.")] = 0,
    output_root: Annotated[
        Path | None,
        Option("--output", "--output-root", metavar="DIR", help="A run to add to.  [default: outputs/SCENE-DATE-TIME]"),
    ] = None,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Run one of the release's episodes."""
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
    evaluate_config(config, dry_run, as_json)


@config_flags(but=("episodes", "world", "gpus", "extend"))
def batch(
    output_root: Annotated[Path, Option("--output", "--output-root", metavar="DIR", help="A run to add to.")],
    episodes: Annotated[str, Option("--episodes", "--episode-list", metavar="SET", help="As for `run`.")] = "fullval",
    devices: Annotated[str, Option("--gpus", "--devices", help="auto, first, none, or ids such as 0,1.")] = "first",
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Run a slice of the release's episodes."""
    config = RunConfig(
        output=output_root, episodes=episodes or "fullval", gpus=devices or "first", extend=True, **flags
    )
    evaluate_config(config, dry_run, as_json)


def evaluate_config(config: TaskConfig, dry_run: bool, as_json: bool, estimate: bool = False, pilot: int = 0) -> None:
    """Checks, estimates or launches one run of any task."""
    from clawfleet.driver.config import load_runs

    if as_json and getattr(config, "agent", None) != CONNECTED_AGENT:  # that one's episodes are announced on stdout
        reserve_stdout()
    _evaluate_runs(partial(load_runs, [config]), _RESUME, estimate, pilot, dry_run, as_json)


def demo(
    output: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder.  [default: outputs/demo-DATE-TIME]")
    ] = None,
    episodes: Annotated[str, Option(metavar="SET", help="builtin:N, or an episode list.")] = "builtin:12",
    as_json: AsJson = False,
) -> None:
    """Run the oracle and a simulated model on one fleet, with no key or download, and write their report."""
    from clawfleet.mock.server import simulated_model

    output = user_path(output or time.strftime("outputs/demo-%Y%m%d-%H%M%S"))
    with simulated_model(DEMO_PROVIDER) as model:
        oracle = RunConfig(output=output / "oracle", episodes=episodes, agent="oracle")
        planner = RunConfig(output=output / "simulated", episodes=episodes, model_config=model, max_steps=_DEMO_STEPS)
        results = run_demo([oracle, planner])
    report_demo(results, [output], output, as_json)


def run_demo(configs: list[TaskConfig]) -> list["RunResult"]:
    from clawfleet.driver.config import load_runs

    return _run_with_progress(*load_runs(configs), "a demo is not resumed: run it again, into a new folder")


def report_demo(results: list["RunResult"], folders: list[Path], output: Path, as_json: bool) -> None:
    """Prints a demo's scores, and writes the report of the runs in `folders` under `output`."""
    _print_summary(results, as_json)
    address = write_report(folders, output / "report").as_uri()
    ending = f"\nAll tables: clawfleet metrics {shlex.quote(str(output))}\nOpen the report: {address}"
    print(ending, file=sys.stderr if as_json else sys.stdout)


@config_flags()
def doctor(
    output: Annotated[Path, Option(metavar="DIR", help="Where the run would go.")] = Path("outputs/new-run"),
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Check all that a run with these flags needs. Makes two requests to each endpoint; exit 1 if a check fails."""
    from clawfleet.driver.doctor import check_run

    _print_findings(check_run(RunConfig(output=output, **flags)), as_json)


def _print_findings(found: Iterable["Finding"], as_json: bool) -> NoReturn:
    findings = []
    for finding in found:
        findings.append(finding)
        if not as_json:
            print(f"{finding.status:<8}{finding.check:<14}{finding.detail}", flush=True)
    passed = all(finding.status != "failed" for finding in findings)
    if as_json:
        print_json({"ok": passed, "checks": list(map(asdict, findings))})
    raise Exit(0 if passed else 1)


@config_flags(
    *("episodes", "limit", "shard", "max_steps", "extend", "cache", "wait_for_endpoint", "trace", "thumbnails"),
    *("release", "scene_dataset_config", "weights", "precision"),
    *("device", "gpus", "workers_per_gpu", "sharing", "concurrency", "serial", "video", "hang_timeout", "address"),
)
def sweep(
    context: Context,
    file: Annotated[Path, Argument(metavar="FILE", help="A TOML file of models, agent settings and seeds.")],
    output: Annotated[
        Path | None,
        Option(metavar="DIR", help="Gets a folder for each run.  [default: the file's, or outputs/ITS-NAME]"),
    ] = None,
    only: Annotated[list[str] | None, Option(metavar="MODEL", help="Run this model alone; may be repeated.")] = None,
    budget: Annotated[
        list[str] | None,
        Option(
            metavar="[MODEL=]LIMIT", help="For all models or one, such as 200usd or qwen=5Mtokens; may be repeated."
        ),
    ] = None,
    estimate: Estimate = False,
    pilot: Pilot = 0,
    dry_run: DryRun = False,
    doctor: Annotated[
        bool, Option("--doctor", help="Make `doctor`'s checks for every model and setting, and stop.")
    ] = False,
    compare: Annotated[bool, Option("--compare", help="When all runs have ended, print `compare`'s tables.")] = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Evaluate models × agent settings × seeds on one fleet. The same command again continues.

    A flag that is given takes the place of the file's value.
    """
    from clawfleet.driver.sweep import SweepConfig, load_sweep

    limits = dict(limit.rpartition("=")[::2] for limit in budget or ())
    if len(limits) < len(budget or ()):
        raise InputError("--budget: is given twice for the same model, or twice for all")
    if compare and as_json:
        raise InputError("--compare: cannot go with --json; run `clawfleet compare DIR --json` afterwards")
    config = SweepConfig(
        file=file,
        output=output,
        only=only or (),
        budget=limits.pop("", None),
        model_budgets=limits,
        flags=_given_flags(context, flags),
    )
    if as_json:
        reserve_stdout()
    if doctor:
        from clawfleet.driver.doctor import check_sweep

        _print_findings(check_sweep(load_sweep(config)[0]), as_json)
    _evaluate_runs(
        partial(load_sweep, config), "the same command continues the sweep", estimate, pilot, dry_run, as_json, compare
    )


def status(
    folder: Annotated[Path, Argument(metavar="DIR", help="A run's folder, or a folder of runs such as a sweep's.")],
    as_json: AsJson = False,
) -> None:
    """Say where a live or stopped run stands, and what to do next."""
    from clawfleet.driver.status import combine_statuses, find_runs, read_status, status_text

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


def _evaluate_runs(
    load: RunLoader, advice: str, estimate: bool, pilot: int, dry_run: bool, as_json: bool, compare: bool = False
) -> None:
    """Loads runs, and then checks, estimates or launches them as the flags say.

    `advice` tells the user how to continue if they stop before their end.
    """
    from clawfleet.cli.summary import next_commands
    from clawfleet.driver.launch import exports_videos

    if dry_run and (estimate or pilot):
        raise InputError("--dry-run: cannot go with --estimate or --pilot; leave one out")
    began = time.monotonic()
    runs, options = load(estimate and not pilot)
    if dry_run:
        _dry_run(runs, bool(options.labels), as_json)
    elif estimate or pilot:
        _estimate(runs, replace(options, pilot=pilot), advice, as_json)
    else:
        results = _run_with_progress(runs, options, advice, began)
        _print_summary(results if options.labels else results[0], as_json, advice)
        if compare:
            from clawfleet.cli.results import compare as print_comparison

            print()
            print_comparison([options.folder], paper=len(runs) == 1)
        if not as_json and (commands := next_commands(results, options.folder, bool(runs[0].task.config.shard))):
            print(f"\n{commands}")
        if exports_videos(runs[0].task):
            from clawfleet.driver.video_export import count_missing

            if missing := sum(count_missing(run.task) for run in runs):
                say(f"error: {missing} episodes have their scores but no videos; {advice}")
                raise Exit(1)


def _print_summary(found: "RunResult | list[RunResult]", as_json: bool, advice: str = "") -> None:
    """Prints how a launch ended, and exits with 1 if a run is incomplete."""
    from clawfleet.cli.summary import format_summary

    if as_json:
        return print_results(found, as_json)
    results = found if isinstance(found, list) else [found]
    print(format_summary(results, shutil.get_terminal_size().columns if sys.stdout.isatty() else None))
    if _failed(results):
        if advice:
            print(f"\nNext: {advice}.")
        raise Exit(1)


def _run_with_progress(
    runs: list["RunSpec"], options: "LaunchOptions", advice: str, began: float | None = None
) -> list["RunResult"]:
    """Launches runs under the progress display, and prints the cause for each one that is left incomplete."""
    from clawfleet.analysis.results import TASK_ANALYSES
    from clawfleet.cli.progress import progress_display
    from clawfleet.driver.launch import launch

    try:
        # What an agent prints from a thread of its own is not captured, and must not get into the result.
        with redirect_stdout(sys.stderr), progress_display() as display:
            results = launch(runs, options, display, began=began)
    except KeyboardInterrupt:
        say(f"interrupted; {advice}")
        raise Exit(130) from None
    if failed := _failed(results):
        for result in failed:
            say("error: " + printable(f"{result.name}: " * (len(results) > 1) + str(result.cause)))
        left, planned = sum(len(result.unfinished) for result in failed), sum(result.planned or 0 for result in results)
        say(f"{left} of {planned} {TASK_ANALYSES[failed[0].task].unit} are unfinished; {advice}")
    return results


def _dry_run(runs: list["RunSpec"], several: bool, as_json: bool) -> None:
    from clawfleet.driver.estimate import dry_run_rows

    rows = dry_run_rows(runs)
    if as_json:
        return print_json({"runs": rows} if several else rows[0])
    shared = {key: value for key, value in rows[0].items() if all(row.get(key) == value for row in rows)}
    print_fields(shared, False)
    for row in rows if len(rows) > 1 else ():  # each run gets only what sets it apart
        print()
        print_fields({key: value for key, value in row.items() if key not in shared}, False)


def _estimate(runs: list["RunSpec"], options: "LaunchOptions", advice: str, as_json: bool) -> None:
    from clawfleet.driver.estimate import estimates, estimates_json, estimates_text

    failed = _failed(_run_with_progress(runs, options, advice)) if options.pilot else []
    found = estimates(runs)
    print(json.dumps(estimates_json(found), indent=2) if as_json else estimates_text(found))
    if failed:
        raise Exit(1)
    if options.pilot:
        say(f"the pilot is kept; without --pilot and --estimate, {advice}")


def _failed(results: list["RunResult"]) -> list["RunResult"]:
    from clawfleet.analysis.base import recorded_verdict
    from clawfleet.driver.launch import PILOT

    return [each for each in results if not (each.complete or each.cause == PILOT or recorded_verdict(each))]
