"""`clawfleet train`: generate, prepare, base, skill and export.

Each command imports what it needs itself, and torch only after the quick checks of its input.
"""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option, Typer

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, ProgressMeter, print_fields, say
from clawfleet.errors import InputError
from clawfleet.utils.machine import usable_cpus

if TYPE_CHECKING:
    from clawfleet.training.trainer import TrainingStage

app = Typer(help="Train the motion model, or a further skill for it.", no_args_is_help=True, rich_markup_mode=None)

NewFolder = Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")]
Data = Annotated[Path, Option(metavar="DIR", help="The output of `train prepare`.")]
Run = Annotated[Path, Option(metavar="DIR", help="The training run's folder, which a base and its skills share.")]
Steps = Annotated[int | None, Option(help="Overrides the config's steps or epochs.")]
Batch = Annotated[int | None, Option(help="Chunks in a step, over all processes.  [default: the config's]")]
Precision = Annotated[str | None, Option(help="float32, or bfloat16 for mixed precision.  [default: the config's]")]
Seed = Annotated[int | None, Option(help="Seeds the weights, the batches and the noise.  [default: the config's]")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.  [default: cuda if there is one]")]
Resume = Annotated[bool, Option("--resume", help="Continue from the checkpoint in --output, if there is one.")]


@app.command()
def generate(
    output: NewFolder,
    clips: Annotated[int, Option(min=1, max=10_000, help="Each is six seconds long.")] = 400,
    seed: Annotated[int, Option(min=0, help="Seeds the clips.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Write procedural gaits as AMASS clips, with a body model and skill lists: all that `train prepare` reads."""
    from clawfleet.training.synthetic import write_clips

    print_fields(write_clips(output, clips, seed), as_json)


@app.command()
@config_flags("release")
def prepare(
    amass: Annotated[Path, Option(metavar="DIR", help="Holds the *_poses.npz clips, at any depth.")],
    smpl: Annotated[Path, Option(metavar="FILE", help="The neutral SMPL model, as .npz.")],
    output: NewFolder,
    lists: Annotated[
        Path | None, Option(metavar="DIR", help="A CSV file of chunks for each skill.  [default: the release's]")
    ] = None,
    workers: Annotated[int | None, Option(min=1, max=256, help="Processes.  [default: one for each core]")] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Cut AMASS clips into the chunks that training reads, and select each skill's."""
    from clawfleet.engine.release.profile import HOME_VARIABLE, find_release, installed_package
    from clawfleet.training import dataset

    if not lists and (flags["release"] or os.environ.get(HOME_VARIABLE) or installed_package()):
        lists = find_release(flags["release"]) / dataset.IN_RELEASE
    with ProgressMeter("clips") as meter:
        result = dataset.prepare(amass, smpl, lists, output, workers or usable_cpus(), meter)
    print_fields(result if as_json else _describe_dataset(result), as_json)
    if not lists:
        say("warning: with no --lists or --release, these chunks can train a base but no skill")


def _describe_dataset(result: dict[str, Any]) -> dict[str, Any]:
    fields = {key: result[key] for key in ("output", "clips", "chunks")}
    fields["skipped"] = f"{sum(result['skipped'].values())}" + "".join(
        f"\n  {count}: {reason}" for reason, count in result["skipped"].items()
    )
    for skill, found in result["skills"].items():
        parts = [f"{found['chunks']} of {found['listed']} listed chunks"]
        if absent := found["in_absent_clips"]:
            parts.append(f"{sum(absent.values())} in absent or skipped clips of {', '.join(absent)}")
        if found["past_a_clips_end"]:
            parts.append(f"{found['past_a_clips_end']} past a clip's end")
        fields[f"skill {skill}"] = "; ".join(parts)
    return fields


@app.command()
def base(
    data: Data,
    output: Run,
    config: Annotated[str, Option(help="paper, small, or a TOML file of changes to one.")] = "paper",
    steps: Steps = None,
    batch: Batch = None,
    precision: Precision = None,
    seed: Seed = None,
    device: Device = None,
    resume: Resume = False,
    as_json: AsJson = False,
) -> None:
    """Train the base network, which every skill shares, on all chunks."""
    from clawfleet.engine.motion.manifest import COLUMNS
    from clawfleet.training.config import read_training_config, with_flags
    from clawfleet.training.dataset import open_dataset

    settings, dataset = read_training_config(config), open_dataset(data)
    schedule = with_flags(settings.base, steps=steps, batch=batch, precision=precision, seed=seed)
    if settings.model.prediction == "velocity" and settings.model.hidden_dim < COLUMNS:
        say(f'warning: a hidden_dim below {COLUMNS} cannot learn a velocity; set prediction = "sample" in [model]')

    from clawfleet.training.pipeline import base_stage, check_base_may_change

    stage = base_stage(output, dataset, settings.model, schedule)
    check_base_may_change(output, stage.steps)
    _train([stage], device, resume, as_json)


@app.command()
@config_flags("release")
def skill(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Skills, or all: the paper's eight.")],
    data: Data,
    output: Run,
    weights: Annotated[
        str | None, Option(help="Whose base to train on: builtin, release, or a weight manifest.  [default: the run's]")
    ] = None,
    declaration: Annotated[Path | None, Option(metavar="FILE", help="Declares a skill beyond the paper's.")] = None,
    config: Annotated[
        str | None,
        Option(help="paper, small, or a TOML file of changes to one.  [default: paper; small on a small base]"),
    ] = None,
    steps: Steps = None,
    batch: Batch = None,
    precision: Precision = None,
    seed: Seed = None,
    device: Device = None,
    resume: Resume = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Train a skill's adapter on a frozen base. Several are trained in turn."""
    from clawfleet.engine.motion.skills import PAPER_SKILLS, read_declaration
    from clawfleet.training.config import read_training_config, with_flags
    from clawfleet.training.dataset import open_dataset

    names = list(dict.fromkeys(each for name in names for each in (PAPER_SKILLS if name == "all" else [name])))
    if declaration and len(names) > 1:
        raise InputError(f"--declaration {declaration}: declares one skill, but {len(names)} are named")
    declared, dataset = read_declaration(declaration) if declaration else None, open_dataset(data)

    from clawfleet.training.pipeline import check_one_base, find_base, skill_stage

    frozen = find_base(output, weights, flags["release"])
    if frozen.steps[0] < frozen.steps[1]:
        cause = "its base has had {} of its {} steps".format(*frozen.steps)
        raise InputError(f"training run {output}: {cause}; finish it with `train base --resume`")
    check_one_base(output, frozen)
    config = config or ("small" if frozen.network.architecture.prediction == "sample" else "paper")
    schedule = with_flags(read_training_config(config).skill, steps=steps, batch=batch, precision=precision, seed=seed)
    _train([skill_stage(output, dataset, frozen, name, declared, schedule) for name in names], device, resume, as_json)


@app.command()
@config_flags("release")
def export(
    run: Annotated[Path, Argument(help="The --output of `train skill`.")],
    output: NewFolder,
    name: Annotated[str | None, Option(help="The model's name in its manifest.  [default: the run's]")] = None,
    weights: Annotated[
        str | None, Option(help="The weights that the skills were trained on, if they have moved since.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Write a run's base and skills as weight files, with the manifest that --weights takes."""
    from clawfleet.training import pipeline

    result = pipeline.export(run, output, run.resolve().name if name is None else name, weights, flags["release"])
    print_fields(result if as_json else {key: result[key] for key in ("manifest", "skills")}, as_json)
    for warning in result["warnings"]:
        say(f"warning: {warning}")


def _train(stages: Sequence["TrainingStage"], device: str | None, resume: bool, as_json: bool) -> None:
    from clawfleet.training.checkpoint import can_plot
    from clawfleet.training.trainer import TrainingDiverged, join_process_group, train_stage

    results = {}
    with join_process_group(device) as group:
        if group.is_leader and not can_plot():
            say("warning: loss.png needs matplotlib; install it with: pip install matplotlib")
        try:
            for stage in stages:
                with ProgressMeter("steps", stage.name) as meter:
                    results[stage.name] = train_stage(stage, group, resume, partial(_show_loss, meter))
        except TrainingDiverged as error:
            say(f"error: {stage.name}: {error}; lower the rate in --config, and give --resume")
            raise Exit(1) from None
        except KeyboardInterrupt:
            say("interrupted; the same command with --resume continues")
            raise Exit(130) from None
    if group.is_leader:
        line = "loss {loss:.4g} after {steps} steps on {chunks} chunks, in {output}"
        print_fields(results if as_json else {name: line.format(**each) for name, each in results.items()}, as_json)


def _show_loss(meter: ProgressMeter, done: int, steps: int, loss: float) -> None:
    meter(done, steps, f"loss {loss:.4g}")
