"""What the benchmark commands share.

`clawfleet bench skills`.

`clawfleet bench world`.

`clawfleet bench engine` and `clawfleet bench driver`.

`clawfleet bench endpoint`.

`clawfleet bench plan`.

`clawfleet bench sweep`.

`clawfleet bench chaos` and `clawfleet bench soak`.

`clawfleet bench intervals` and `clawfleet bench stopping`.

`clawfleet bench`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import typer
from typer import Exit, Option

from clawfleet.bench.harness import FAULT_WEIGHTS
from clawfleet.cli.flags import config_flags, not_nan
from clawfleet.cli.output import AsJson, ProgressMeter, say
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.errors import InputError
from clawfleet.utils.validation import user_path

Plot = Annotated[Path | None, Option(metavar="FILE", help="Also draw the result: .png, .svg or .pdf.")]


def _exit_if_broken(result: dict[str, Any]) -> None:
    for promise in result["broken"]:
        say(f"error: {promise}")
    if result["broken"]:
        raise Exit(1)


_MOST_CHUNKS = 40_000  # their frames take 0.5 GB
_MOST_PANELS = 45


@config_flags("release", "profile", "precision", "solver_steps")
def skills(
    weights: Annotated[
        str | None,
        Option(help="builtin, release, or a weight manifest.  [default: release with --release, else builtin]"),
    ] = None,
    only: Annotated[
        str | None,
        Option("--skills", metavar="NAME,NAME", help="Try only these.  [default: all that the weights have]"),
    ] = None,
    chains: Annotated[int, Option(min=1, max=256, help="For each skill, each with a command from its range.")] = 20,
    chunks: Annotated[int, Option(min=1, max=100, help="In each chain.")] = 5,
    seed: Annotated[int, Option(help="Of the motion noise and the order of the commands.")] = 0,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N.  [default: the profile's with the release, else cpu]")
    ] = None,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """The paper's Table 1: each skill's achieved over commanded amount. Also foot sliding and jumps between chunks."""
    from clawfleet.bench.report import check_plot
    from clawfleet.engine.tasks.humanclaw import HumanClawTask
    from clawfleet.training.evaluation import amounts_of
    from clawfleet.utils.machine import usable_cpus

    check_plot(plot)
    # No episode is played; their set decides the defaults, as it does for `run`.
    episodes = "fullval" if flags["release"] or flags["profile"] or weights == "release" else "builtin:1"
    plan = HumanClawTask(
        RunConfig(output=".", agent="random", episodes=episodes, weights=weights, seed=seed, device=device, **flags)
    )
    manifest = plan.named_weights
    names = list(manifest.skills) if only is None else re.findall(r"[^,\s]+", only)
    if not names or set(names) - set(manifest.skills):
        raise InputError(f"--skills: expected some of {', '.join(manifest.skills)}; found {only!r}")

    from clawfleet.bench.skills import SkillWorkload, describe_skills, measure_skills, measured_amounts, plot_skills
    from clawfleet.engine.ports import MotionSetup

    amounts = {name: amounts_of(skill.network) for name, skill in manifest.skills.items() if name in names}
    work = SkillWorkload(amounts=amounts, chains=chains, chunks=chunks, seed=seed)
    if work.size > _MOST_CHUNKS:
        raise InputError(f"--chains and --chunks: make {work.size} chunks in all; expected at most {_MOST_CHUNKS}")
    if plot and (count := len(measured_amounts(amounts))) > _MOST_PANELS:
        raise InputError(f"--plot: draws at most {_MOST_PANELS} amounts, and there are {count}; choose with --skills")
    setup = MotionSetup(
        manifest=manifest,
        precision=flags["precision"],
        device=plan.device,
        threads=usable_cpus(),
        solver_steps=flags["solver_steps"],
    )
    with ProgressMeter("chunks") as meter:
        result, tried = measure_skills(setup, work, meter)
    print(json.dumps(result, indent=2) if as_json else describe_skills(result))
    if plot:
        plot_skills(result, tried, amounts, plot)
    for warning in result["warnings"]:
        say(f"warning: {warning}")
    _exit_if_broken(result)


@config_flags(
    *("scene_id", "episode_id", "object_category", "offset", "release", "profile", "scene_dataset_config"),
    *("agent_asset", "gpus", "seed", "metrics"),
)
def world(
    episodes: Annotated[
        str | None,
        Option(metavar="SET", help="As for `run`.  [default: fullval with --release, else the generated split]"),
    ] = None,
    limit: Annotated[int, Option(min=1, max=256, help="Play the first so many of them.")] = 8,
    steps: Annotated[int, Option("--max-steps", "--steps", min=1, max=1000, help="Chunks in each episode.")] = 8,
    repeats: Annotated[int, Option(min=1, max=1000, help="Times to play them all.")] = 3,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """A step's time in physics, contacts, render and PNG; the time to open a world, and its memory."""
    from clawfleet.bench import report
    from clawfleet.bench import world as world_report
    from clawfleet.engine.ports import EpisodeError, FleetError
    from clawfleet.engine.tasks.humanclaw import HumanClawTask

    report.check_plot(plot)
    episodes = episodes or ("fullval" if flags["release"] else "builtin:1218")
    plan = HumanClawTask(
        RunConfig(output=".", agent="random", weights="builtin", device="cpu", episodes=episodes, limit=limit, **flags)
    )
    plan.check_inputs()

    from clawfleet.bench.world import measure as measure_2  # imports torch

    try:
        result = measure_2(plan, steps, repeats)
    except (EpisodeError, FleetError) as error:  # a scene without its goals, or a Habitat without the patch
        raise InputError(str(error)) from None
    print(json.dumps(result, indent=2) if as_json else world_report.describe(result))
    if plot:
        world_report.draw(result, plot)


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
    from clawfleet.bench import engine as engine_report
    from clawfleet.bench import report
    from clawfleet.bench.engine import measure as measure_2_2

    if not _LEVELS.fullmatch(concurrency.strip(" ,")):
        raise InputError(
            f"--concurrency: expected up to 32 numbers from 1 to 9999, such as 1,8,32; found {concurrency!r}"
        )
    report.check_plot(plot)
    levels = sorted({int(level) for level in re.findall("[0-9]+", concurrency)})
    config = RunConfig(output="", episodes=episodes, **flags)
    result = measure_2_2(config, levels, latency, seconds, repeats, say)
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
    from clawfleet.bench.driver import describe as describe_2
    from clawfleet.bench.driver import measure as measure_2_2

    config = RunConfig(output="", episodes=f"builtin:{episodes}", concurrency=concurrency or episodes, **flags)
    result = measure_2_2(config, folder and user_path(folder))
    print(json.dumps(result, indent=2) if as_json else describe_2(result))


@config_flags("release")
def endpoint(
    model_config: Annotated[
        Path | None, Option(metavar="FILE", help="The model to load.  [default: the simulated provider]")
    ] = None,
    max_concurrency: Annotated[int, Option(min=1, max=1024, help="The sweep doubles from 1 up to this.")] = 16,
    rounds: Annotated[int, Option("--repeats", "--rounds", min=1, max=100, help="Timed at each concurrency.")] = 3,
    prompts: Annotated[str, Option(help="builtin, or release for the paper's wording.")] = "builtin",
    seed: Annotated[int, Option(help="Of the requests. A server may have cached those of a seed used before.")] = 0,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Load a model server with the benchmark's requests, and find the concurrency that suits it."""
    from clawfleet.bench.endpoint import describe, draw, load_levels, measure
    from clawfleet.bench.report import check_plot

    check_plot(plot)
    result = measure(load_levels(max_concurrency, rounds), say, model_config, seed, prompts=prompts, **flags)
    if as_json or result["levels"]:
        print(json.dumps(result, indent=2) if as_json else describe(result))
    if plot and result["levels"]:
        draw(result, plot)
    if result["stopped"]:
        say(f"error: {result['stopped']}")
        raise Exit(1)


@config_flags(
    *("concurrency", "max_steps"),
    *("weights", "precision", "solver_steps", "device", "release", "scene_dataset_config"),
)
def plan(
    episodes: Annotated[str | None, Option(metavar="SET", help="As for `run`.  [default: builtin:1218]")] = None,
    latency: Annotated[
        float | None, Option(help="The provider's median seconds to a reply.  [default: the published workload's]")
    ] = None,
    rate_limit: Annotated[float | None, Option(help="The provider's requests a second.  [default: no limit]")] = None,
    cores: Annotated[int | None, Option(help="Of the machine to predict for.  [default: as measured]")] = None,
    gpu_count: Annotated[int | None, Option(help="Of the machine to predict for.  [default: as measured]")] = None,
    motion_rate: Annotated[float | None, Option(help="Chunks a second of a GPU that was not measured.")] = None,
    memory: Annotated[float | None, Option(metavar="GIB", help="Free memory.  [default: no limit]")] = None,
    gpu_memory: Annotated[float | None, Option(metavar="GIB", help="Free on each GPU.  [default: no limit]")] = None,
    world_ratio: Annotated[
        float | None,
        Option(help="Measure nothing: the paper's split, at this many times the release's world speed."),
    ] = None,
    within: Annotated[
        float | None, Option(metavar="MINUTES", help="Also find the lowest motion rate that takes no longer.")
    ] = None,
    like: Annotated[Path | None, Option(metavar="DIR", help="A finished run, for its episodes' lengths.")] = None,
    costs: Annotated[Path | None, Option(metavar="FILE", help="Saved costs.  [default: measure this machine]")] = None,
    save_costs: Annotated[Path | None, Option(metavar="FILE", help="Keep the costs for --costs.")] = None,
    seed: Annotated[int, Option(help="Of the sample that is measured, the lengths and the latencies.")] = 0,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Predict a run's wall time from measured costs, and name what limits it."""
    from clawfleet.bench.plan.predict import PredictionTarget, predict_run
    from clawfleet.bench.plan.predict import describe as describe_2_2
    from clawfleet.bench.plan.predict import draw as draw_2
    from clawfleet.bench.report import check_plot

    check_plot(plot)
    if world_ratio is not None and (episodes or costs):
        raise InputError(f"{'--costs' if costs else '--episodes'}: --world-ratio settles it; leave one of the two out")
    target = PredictionTarget(
        latency=PredictionTarget.latency if latency is None else latency,
        rate_limit=rate_limit,
        cores=cores,
        gpu_count=gpu_count,
        motion_rate=motion_rate,
        memory=memory,
        gpu_memory=gpu_memory,
        world_ratio=world_ratio,
        within=within,
    )
    # The random agent has no model to check.
    config = RunConfig(output="", agent="random", episodes=episodes or "builtin:1218", seed=seed, **flags)
    result = predict_run(config, target, say, like=like, costs=costs, save_costs=save_costs, sweep=bool(plot))
    print(json.dumps(result, indent=2) if as_json else describe_2_2(result))
    if plot:
        draw_2(result, plot)


def sweep(
    models: Annotated[int, Option(min=2, max=50, help="Simulated ones, over an eightfold range of latency.")] = 9,
    latency: Annotated[float, Option(min=0.001, max=600, help="The slowest one's median, in seconds.")] = 4.0,
    episodes: Annotated[str, Option(metavar="SET", help="For each model, as for `run`.")] = "builtin:4",
    max_steps: Annotated[int, Option(help="Decisions in an episode, at most.")] = 8,
    as_json: AsJson = False,
) -> None:
    """The time of a sweep over models of unequal latency, against that of the slowest alone."""
    from clawfleet.bench.engine import describe_sweep as describe_2_2
    from clawfleet.bench.engine import measure_sweep as measure_2_2

    result = measure_2_2(models, latency, {"episodes": episodes, "max_steps": max_steps}, say)
    print(json.dumps(result, indent=2) if as_json else describe_2_2(result))


Episodes = Annotated[str, Option(metavar="SET", help="As for `run`.")]
Concurrency = Annotated[int, Option(min=1, max=1024, help="Live episodes.")]
Latency = Annotated[float, Option(min=0, max=60, help="Median seconds of the simulated provider.")]
Seed = Annotated[int, Option(min=0, help="Of the faults, the replies and the motion noise.")]
Keep = Annotated[Path | None, Option("--output", "--keep", metavar="DIR", help="A new folder for the runs and logs.")]


def chaos(
    faults: Annotated[int, Option(min=1, max=10_000, help="How many to deal.")] = 200,
    kinds: Annotated[str, Option(metavar="KIND,KIND", help=f"Among {', '.join(FAULT_WEIGHTS)}.")] = "all",
    episodes: Episodes = "builtin:24",
    max_steps: Annotated[int, Option(help="Decisions in an episode, at most.")] = 30,
    concurrency: Concurrency = 8,
    latency: Latency = 0.5,
    patience: Annotated[
        float,
        Option("--hang-timeout", "--patience", min=1, max=600, metavar="SECONDS", help="Also the model's timeout_s."),
    ] = 15.0,
    seed: Seed = 0,
    keep: Keep = None,
    as_json: AsJson = False,
) -> None:
    """A run among provider errors, killed and frozen actors and a killed driver, against an undisturbed twin."""
    from clawfleet.bench.chaos import ChaosWorkload
    from clawfleet.bench.chaos import describe as describe_2_2
    from clawfleet.bench.chaos import measure as measure_2_2

    chosen = list(FAULT_WEIGHTS if kinds == "all" else dict.fromkeys(re.findall(r"[^,\s]+", kinds)))
    if not chosen or set(chosen) - set(FAULT_WEIGHTS):
        raise InputError(f"--kinds: expected all, or some of {', '.join(FAULT_WEIGHTS)}; found {kinds!r}")
    if not 4 * latency <= patience:
        raise InputError(f"--hang-timeout: expected at least 4 times --latency, {4 * latency:g}; found {patience:g}")
    work = ChaosWorkload(
        faults=faults,
        kinds=chosen,
        episodes=episodes,
        max_steps=max_steps,
        concurrency=concurrency,
        latency_s=latency,
        patience_s=patience,
        seed=seed,
    )
    with _folder(keep) as folder:
        result = measure_2_2(work, folder, say)
    print(json.dumps(result, indent=2) if as_json else describe_2_2(result))
    _exit_if_broken(result)


def soak(
    steps: Annotated[int, Option(min=1, help="Of all episodes together.")] = 20_000,
    episodes: Episodes = "builtin:1218",
    concurrency: Concurrency = 16,
    latency: Latency = 0.05,
    seed: Seed = 0,
    keep: Keep = None,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Memory, open files and threads of each process of one long run."""
    from clawfleet.bench.report import check_plot
    from clawfleet.bench.soak import SoakWorkload
    from clawfleet.bench.soak import describe as describe_2_2
    from clawfleet.bench.soak import draw as draw_2_2
    from clawfleet.bench.soak import measure as measure_2_2

    check_plot(plot)
    work = SoakWorkload(steps=steps, episodes=episodes, concurrency=concurrency, latency_s=latency, seed=seed)
    with _folder(keep) as folder:
        result = measure_2_2(work, folder, say)
    print(json.dumps(result, indent=2) if as_json else describe_2_2(result))
    if plot:
        draw_2_2(result, plot)
    _exit_if_broken(result)


@contextmanager
def _folder(keep: Path | None) -> Iterator[Path]:
    if keep is None:
        with TemporaryDirectory(prefix="clawfleet-bench-") as folder:
            yield Path(folder)
        return
    try:
        user_path(keep).mkdir(parents=True)
    except OSError as error:
        raise InputError(f"output {keep}: {error.strerror}; name a new folder") from None
    yield user_path(keep)


Trials = Annotated[int, Option(min=1, max=100_000, help="Simulations of each case.")]
SimulationSeed = Annotated[int, Option(min=0, help="Of the simulation.")]


def intervals(trials: Trials = 2000, seed: SimulationSeed = 0, as_json: AsJson = False) -> None:
    """How often the 95% intervals hold the true rate, by simulation."""
    from clawfleet.bench.statistics import describe_intervals, measure_intervals

    result = measure_intervals(trials, seed)
    print(json.dumps(result, indent=2) if as_json else describe_intervals(result))


def stopping(trials: Trials = 100, seed: SimulationSeed = 0, as_json: AsJson = False) -> None:
    """Early stopping's error rate, and the tokens that it saves, by simulation."""
    from clawfleet.bench.statistics import describe_stopping, measure_stopping

    result = measure_stopping(trials, seed)
    print(json.dumps(result, indent=2) if as_json else describe_stopping(result))


app = typer.Typer(help="Benchmarks.", no_args_is_help=True, rich_markup_mode=None)
app.command()(skills)
app.command()(world)
app.command()(engine)
app.command()(driver)
app.command()(endpoint)
app.command()(plan)
app.command()(sweep)
app.command()(chaos)
app.command()(soak)
app.command()(intervals)
app.command()(stopping)


# The benchmark has a parser of its own, since it also runs where only torch and numpy are installed.
@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def motion(context: typer.Context) -> None:
    """Chunks a second of the batched solver against the plain one."""
    from clawfleet.bench.motion import main

    raise typer.Exit(main(context.args))
