"""`clawfleet train base`, `train skill` and `train export`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, ProgressMeter, print_fields, say
from clawfleet.cli.train_data import NewFolder
from clawfleet.errors import InputError

if TYPE_CHECKING:
    from clawfleet.training.trainer import TrainingStage

Data = Annotated[Path, Option(metavar="DIR", help="The output of `train prepare`.")]
Run = Annotated[Path, Option(metavar="DIR", help="The training run's folder, which a base and its skills share.")]
Steps = Annotated[int | None, Option(help="In place of the config's steps or epochs.")]
Batch = Annotated[int | None, Option(help="Chunks in a step, over all processes.  [default: the config's]")]
Precision = Annotated[str | None, Option(help="float32, or bfloat16 for mixed precision.  [default: the config's]")]
Seed = Annotated[int | None, Option(help="Of the first weights, the batches and the noise.  [default: the config's]")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.  [default: cuda if there is one]")]
Resume = Annotated[bool, Option("--resume", help="Go on from the checkpoint in --output, if there is one.")]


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

    recipe, dataset = read_training_config(config), open_dataset(data)
    schedule = with_flags(recipe.base, steps=steps, batch=batch, precision=precision, seed=seed)
    if recipe.model.prediction == "velocity" and recipe.model.hidden_dim < COLUMNS:
        say(f'warning: a hidden_dim below {COLUMNS} cannot learn a velocity; set prediction = "sample" in [model]')

    from clawfleet.training.pipeline import base_stage, check_base_may_change

    stage = base_stage(output, dataset, recipe.model, schedule)
    check_base_may_change(output, stage.steps)
    _train([stage], device, resume, as_json)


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
    recipe = read_training_config(
        config or ("small" if frozen.network.architecture.prediction == "sample" else "paper")
    )
    schedule = with_flags(recipe.skill, steps=steps, batch=batch, precision=precision, seed=seed)
    _train([skill_stage(output, dataset, frozen, name, declared, schedule) for name in names], device, resume, as_json)


@config_flags("release")
def export(
    run: Annotated[Path, Argument(help="The --output of `train skill`.")],
    output: NewFolder,
    name: Annotated[str | None, Option(help="Of the model, in its manifest.  [default: the run's folder's]")] = None,
    weights: Annotated[
        str | None, Option(help="The weights that the skills were trained on, if they have moved since.")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Write a run's base and skills as weight files, with the manifest that --weights takes."""
    from clawfleet.training import pipeline as work

    result = work.export(run, output, run.resolve().name if name is None else name, weights, flags["release"])
    print_fields(result if as_json else {key: result[key] for key in ("manifest", "skills")}, as_json)
    for warning in result["warnings"]:
        say(f"warning: {warning}")


def _train(stages: Sequence["TrainingStage"], device: str | None, resume: bool, as_json: bool) -> None:
    from clawfleet.training.checkpoint import can_plot
    from clawfleet.training.trainer import TrainingDiverged, fit, join_process_group

    results = {}
    with join_process_group(device) as team:
        if team.leads and not can_plot():
            say("warning: loss.png needs matplotlib, which clawfleet's `train` extra installs")
        try:
            for stage in stages:
                with ProgressMeter("steps", stage.name) as meter:
                    results[stage.name] = fit(stage, team, resume, partial(_show, meter))
        except TrainingDiverged as error:
            say(f"error: {error}")
            raise Exit(1) from None
        except KeyboardInterrupt:
            say("interrupted; the same command with --resume goes on")
            raise Exit(130) from None
    if team.leads:
        line = "loss {loss:.4g} after {steps} steps on {chunks} chunks, in {output}"
        print_fields(results if as_json else {name: line.format(**each) for name, each in results.items()}, as_json)


def _show(meter: ProgressMeter, done: int, steps: int, loss: float) -> None:
    meter(done, steps, f"loss {loss:.4g}")
