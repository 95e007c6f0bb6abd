"""The `clawfleet bench` commands. Each checks its flags, calls its module in `clawfleet.bench`, and prints."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Context, Exit, Option, Typer

from clawfleet.bench.harness import FAULT_WEIGHTS
from clawfleet.bench.report import check_plot
from clawfleet.cli.flags import config_flags, not_nan
from clawfleet.cli.output import AsJson, ProgressMeter, say
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.errors import InputError
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.validation import user_path

app = Typer(help="Benchmarks.", no_args_is_help=True, rich_markup_mode=None)

Plot = Annotated[
    Path | None, Option(metavar="FILE", callback=check_plot, help="Also draw the result: .png, .svg or .pdf.")
]
Episodes = Annotated[str, Option(metavar="SET", help="As for `run`.")]
Concurrency = Annotated[int, Option(min=1, max=1024, help="Live episodes.")]
Latency = Annotated[float, Option(min=0, max=60, help="Median seconds of the simulated provider.")]
Seed = Annotated[int, Option(min=0, help="Seeds the faults, the replies and the motion noise.")]
Output = Annotated[Path | None, Option(metavar="DIR", help="A new folder in which to keep the runs and logs.")]
WindowSeconds = Annotated[
    float, Option(min=0, max=3600, callback=not_nan, help="The least length of the warm-up and of each window.")
]
Windows = Annotated[int, Option(min=1, max=100, help="Windows at each concurrency.")]
Trials = Annotated[int, Option(min=1, max=100_000, help="Simulations of each case.")]
SimulationSeed = Annotated[int, Option(min=0, help="Seeds the simulation.")]

_MAX_CHUNKS = 40_000  # their frames take 0.5 GB
_MAX_PANELS = 45
_LEVELS = re.compile(r"[1-9][0-9]{0,3}([ ,]+[1-9][0-9]{0,3}){0,31}")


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
    chains: Annotated[int, Option(min=1, max=256, help="Chains for each skill, each with its own command.")] = 20,
    chunks: Annotated[int, Option(min=1, max=100, help="Chunks in each chain.")] = 5,
    seed: Annotated[int, Option(help="Seeds the motion noise and the order of the commands.")] = 0,
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N.  [default: the profile's with the release, else cpu]")
    ] = None,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """The paper's Table 1: each skill's achieved over commanded amount. Also foot sliding and jumps between chunks."""
    from clawfleet.engine.tasks.humanclaw import HumanClawTask
    from clawfleet.training.evaluation import amounts_of

    # No episode is run, but the episode set decides the default weights and device, as it does for `run`.
    episodes = "fullval" if flags["release"] or flags["profile"] or weights == "release" else "builtin:1"
    task = HumanClawTask(
        RunConfig(output=".", agent="random", episodes=episodes, weights=weights, seed=seed, device=device, **flags)
    )
    manifest = task.named_weights
    names = list(manifest.skills) if only is None else re.findall(r"[^,\s]+", only)
    if not names or set(names) - set(manifest.skills):
        raise InputError(f"--skills: expected some of {', '.join(manifest.skills)}; found {only!r}")

    from clawfleet.bench.skills import SkillWorkload, describe_skills, measure_skills, measured_amounts, plot_skills
    from clawfleet.engine.ports import MotionSetup

    amounts = {name: amounts_of(skill.network) for name, skill in manifest.skills.items() if name in names}
    work = SkillWorkload(amounts=amounts, chains=chains, chunks=chunks, seed=seed)
    if work.size > _MAX_CHUNKS:
        raise InputError(f"--chains and --chunks: make {work.size} chunks in all; expected at most {_MAX_CHUNKS}")
    if plot and (count := len(measured_amounts(amounts))) > _MAX_PANELS:
        raise InputError(f"--plot: draws at most {_MAX_PANELS} amounts, and there are {count}; choose with --skills")
    setup = MotionSetup(
        manifest=manifest,
        precision=flags["precision"],
        device=task.device,
        threads=usable_cpus(),
        solver_steps=flags["solver_steps"],
    )
    with ProgressMeter("chunks") as meter:
        result, tried = measure_skills(setup, work, meter)
    _show(result, as_json, describe_skills)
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
    limit: Annotated[int, Option(min=1, max=256, help="Use only this many episodes.")] = 8,
    max_steps: Annotated[int, Option(min=1, max=1000, help="Chunks in each episode.")] = 8,
    repeats: Annotated[int, Option(min=1, max=1000, help="Times to simulate them all.")] = 3,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """A step's time in physics, contacts, render and PNG; the time to open a world, and its memory."""
    from clawfleet.bench.world import describe, draw, measure

    episodes = episodes or ("fullval" if flags["release"] else "builtin:1218")
    config = RunConfig(
        output=".", agent="random", weights="builtin", device="cpu", episodes=episodes, limit=limit, **flags
    )
    _show(measure(config, max_steps, repeats), as_json, describe, plot, draw)


@config_flags(
    *("model_config", "release", "profile", "weights", "prompts", "precision", "solver_steps", "device", "gpus"),
    *("workers_per_gpu", "seed", "max_steps"),
)
def engine(
    concurrency: Annotated[str, Option(metavar="N,N", help="The numbers of live episodes to try.")] = "1,8,32",
    episodes: Annotated[str, Option(metavar="SET", help="The episodes to draw from, as for `run`.")] = "builtin:1218",
    latency: Annotated[float, Option(help="Median seconds of the simulated provider, if no model is given.")] = 0.5,
    seconds: WindowSeconds = 4.0,
    repeats: Windows = 3,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Steps a second, queueing and the bottleneck of whole runs, at several concurrencies."""
    from clawfleet.bench.engine import describe, draw, measure

    config = RunConfig(output="", episodes=episodes, **flags)
    _show(measure(config, _read_levels(concurrency), latency, seconds, repeats, say), as_json, describe, plot, draw)


@config_flags(
    *("release", "profile", "weights", "precision", "solver_steps", "device", "gpus", "workers_per_gpu", "seed"),
    "max_steps",
)
def pool(
    concurrency: Annotated[str, Option(metavar="N,N", help="The numbers of environments to try.")] = "8,32",
    episodes: Annotated[str, Option(metavar="SET", help="The episodes to draw from, as for `run`.")] = "builtin:1218",
    latency: Latency = 0.5,
    seconds: WindowSeconds = 10.0,
    repeats: Windows = 3,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Steps a second of an EnvPool, against the ceiling of `bench engine` on the same workload."""
    from clawfleet.bench.pool import describe, measure

    config = RunConfig(output="", episodes=episodes, **flags)
    _show(measure(config, _read_levels(concurrency), latency, seconds, repeats, say), as_json, describe)


def _read_levels(text: str) -> list[int]:
    if not _LEVELS.fullmatch(text.strip(" ,")):
        raise InputError(f"--concurrency: expected up to 32 numbers from 1 to 9999, such as 1,8,32; found {text!r}")
    return sorted({int(level) for level in re.findall("[0-9]+", text)})


@config_flags("seed")
def driver(
    episodes: Annotated[int, Option(min=1, max=1218, help="How many to run, each to its end.")] = 192,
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
    _show(measure(config, folder and user_path(folder)), as_json, describe)


@config_flags("model", "model_args", "release")
def endpoint(
    model_config: Annotated[
        Path | None, Option(metavar="FILE", help="The model to load.  [default: the simulated provider]")
    ] = None,
    max_concurrency: Annotated[int, Option(min=1, max=1024, help="The sweep doubles from 1 up to this.")] = 16,
    repeats: Annotated[int, Option(min=1, max=100, help="Timed rounds at each concurrency.")] = 3,
    prompts: Annotated[str, Option(help="builtin, or release for the paper's wording.")] = "builtin",
    seed: Annotated[int, Option(help="Seeds the requests. A server may have cached those of an earlier seed.")] = 0,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Load a model server with the benchmark's requests, and find the concurrency that suits it."""
    from clawfleet.bench.endpoint import describe, draw, load_levels, measure

    result = measure(load_levels(max_concurrency, repeats), say, model_config, seed, prompts=prompts, **flags)
    if as_json or result["levels"]:
        _show(result, as_json, describe, plot if result["levels"] else None, draw)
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
    cores: Annotated[int | None, Option(help="On the machine to predict for.  [default: as measured]")] = None,
    gpu_count: Annotated[int | None, Option(help="On the machine to predict for.  [default: as measured]")] = None,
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
    seed: Annotated[int, Option(help="Seeds the measured sample, the lengths and the latencies.")] = 0,
    plot: Plot = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Predict a run's wall time from measured costs, and name what limits it."""
    from clawfleet.bench.plan.predict import PredictionTarget, describe, draw, predict_run

    if world_ratio is not None and (episodes or costs):
        raise InputError(
            f"{'--costs' if costs else '--episodes'}: --world-ratio already determines it; leave one of the two out"
        )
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
    # The random agent needs no model config.
    config = RunConfig(output="", agent="random", episodes=episodes or "builtin:1218", seed=seed, **flags)
    result = predict_run(config, target, say, like=like, costs=costs, save_costs=save_costs, sweep=bool(plot))
    _show(result, as_json, describe, plot, draw)


def sweep(
    models: Annotated[int, Option(min=2, max=50, help="Simulated models, over an eightfold range of latency.")] = 9,
    latency: Annotated[float, Option(min=0.001, max=600, help="The slowest one's median, in seconds.")] = 4.0,
    episodes: Annotated[str, Option(metavar="SET", help="For each model, as for `run`.")] = "builtin:4",
    max_steps: Annotated[int, Option(help="Decisions in an episode, at most.")] = 8,
    as_json: AsJson = False,
) -> None:
    """The time of a sweep over models of unequal latency, against that of the slowest alone."""
    from clawfleet.bench.engine import describe_sweep, measure_sweep

    _show(measure_sweep(models, latency, {"episodes": episodes, "max_steps": max_steps}, say), as_json, describe_sweep)


def chaos(
    faults: Annotated[int, Option(min=1, max=10_000, help="How many faults to inject.")] = 200,
    kinds: Annotated[str, Option(metavar="KIND,KIND", help=f"Among {', '.join(FAULT_WEIGHTS)}.")] = "all",
    episodes: Episodes = "builtin:24",
    max_steps: Annotated[int, Option(help="Decisions in an episode, at most.")] = 30,
    concurrency: Concurrency = 8,
    latency: Latency = 0.5,
    hang_timeout: Annotated[
        float, Option(min=1, max=600, metavar="SECONDS", help="Also the model's timeout_s.")
    ] = 15.0,
    seed: Seed = 0,
    output: Output = None,
    as_json: AsJson = False,
) -> None:
    """Inject provider errors, kills and freezes into a run, and compare it with an undisturbed twin."""
    from clawfleet.bench.chaos import ChaosWorkload, describe, measure

    chosen = list(FAULT_WEIGHTS if kinds == "all" else dict.fromkeys(re.findall(r"[^,\s]+", kinds)))
    if not chosen or set(chosen) - set(FAULT_WEIGHTS):
        raise InputError(f"--kinds: expected all, or some of {', '.join(FAULT_WEIGHTS)}; found {kinds!r}")
    if not 4 * latency <= hang_timeout:
        raise InputError(
            f"--hang-timeout: expected at least 4 times --latency, {4 * latency:g}; found {hang_timeout:g}"
        )
    work = ChaosWorkload(
        faults=faults,
        kinds=chosen,
        episodes=episodes,
        max_steps=max_steps,
        concurrency=concurrency,
        latency_s=latency,
        patience_s=hang_timeout,
        seed=seed,
    )
    with _output_folder(output) as folder:
        result = measure(work, folder, say)
    _show(result, as_json, describe)
    _exit_if_broken(result)


def soak(
    steps: Annotated[int, Option(min=1, help="Steps of all episodes together.")] = 20_000,
    episodes: Episodes = "builtin:1218",
    concurrency: Concurrency = 16,
    latency: Latency = 0.05,
    seed: Seed = 0,
    output: Output = None,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Memory, open files and threads of each process of one long run."""
    from clawfleet.bench.soak import SoakWorkload, describe, draw, measure

    work = SoakWorkload(steps=steps, episodes=episodes, concurrency=concurrency, latency_s=latency, seed=seed)
    with _output_folder(output) as folder:
        result = measure(work, folder, say)
    _show(result, as_json, describe, plot, draw)
    _exit_if_broken(result)


def intervals(trials: Trials = 2000, seed: SimulationSeed = 0, as_json: AsJson = False) -> None:
    """How often the 95% intervals hold the true rate, by simulation."""
    from clawfleet.bench.statistics import describe_intervals, measure_intervals

    _show(measure_intervals(trials, seed), as_json, describe_intervals)


def stopping(trials: Trials = 100, seed: SimulationSeed = 0, as_json: AsJson = False) -> None:
    """Early stopping's error rate, and the tokens that it saves, by simulation."""
    from clawfleet.bench.statistics import describe_stopping, measure_stopping

    _show(measure_stopping(trials, seed), as_json, describe_stopping)


for command in skills, world, engine, pool, driver, endpoint, plan, sweep, chaos, soak, intervals, stopping:
    app.command()(command)


# The benchmark has a parser of its own, since it also runs where only torch and numpy are installed.
@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)
def motion(context: Context) -> None:
    """Chunks a second of the batched solver against the plain one."""
    from clawfleet.bench.motion import main

    raise Exit(main(context.args))


def _show(
    result: Any,
    as_json: bool,
    describe: Callable[[Any], str],
    plot: Path | None = None,
    draw: Callable[[Any, Path], None] | None = None,
) -> None:
    """Prints a result as JSON or as text, and draws it if `plot` names a file."""
    print(json.dumps(result, indent=2) if as_json else describe(result))
    if plot and draw:
        draw(result, plot)


def _exit_if_broken(result: dict[str, Any]) -> None:
    for violation in result["broken"]:
        say(f"error: {violation}")
    if result["broken"]:
        raise Exit(1)


@contextmanager
def _output_folder(output: Path | None) -> Iterator[Path]:
    """The new folder that the user named, or else a temporary one."""
    if output is None:
        with TemporaryDirectory(prefix="clawfleet-bench-") as folder:
            yield Path(folder)
        return
    try:
        user_path(output).mkdir(parents=True)
    except OSError as error:
        raise InputError(f"output {output}: {error.strerror}; name a new folder") from None
    yield user_path(output)
