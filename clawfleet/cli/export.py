"""`clawfleet export`: runs as a table of steps or episodes, or as data for fine-tuning."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, ProgressMeter, print_json, say
from clawfleet.utils.machine import pick_gpus
from clawfleet.utils.markup import printable

_CAUSES_SHOWN = 10


@config_flags("release", "scene_dataset_config")
def export(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Runs, folders of runs, or the release's output.")],
    kind: Annotated[
        str, Option("--format", metavar="KIND", help="steps, episodes, or sft for supervised fine-tuning.")
    ],
    output: Annotated[Path, Option(metavar="FILE", help="A .parquet file; for steps and episodes, also a .csv file.")],
    successful: Annotated[bool, Option("--successful", help="Keep only the episodes that succeeded.")] = False,
    bare: Annotated[bool, Option("--bare", help="For sft: give every agent the prompt of --agent bare.")] = False,
    concurrency: Annotated[
        int | None,
        Option(min=1, max=256, help="For sft: how many episodes to draw at once.  [default: the cores; Habitat: 2]"),
    ] = None,
    gpus: Annotated[
        str | None, Option(help="For sft in Habitat: ids such as 0,1, or auto.  [default: EGL's first]")
    ] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Write runs as a table of steps or episodes, or as a dataset to fine-tune a model on."""
    from clawfleet.analysis.export.exporter import ExportConfig, Exporter

    config = ExportConfig(
        runs=folders,
        format=kind.strip().lower(),
        output=output,
        successful=successful,
        bare=bare,
        concurrency=concurrency,
        gpus=pick_gpus(gpus, "--gpus") if gpus else (),
        **flags,
    )
    with ProgressMeter("episodes", "export") as meter:
        summary = Exporter(config, meter).write()
    if as_json:
        print_json({"complete": summary.complete, **vars(summary)})
    else:
        print(f"{summary.output}: {_count(summary.rows, 'row')} from {_count(summary.episodes, 'episode')}")
    for note in summary.notes:
        say(printable(note))
    if summary.test_splits:
        say(
            f"warning: this holds episodes of a test split ({printable(', '.join(summary.test_splits))}), in the rows "
            "that have test_split true. A model trained on them cannot be fairly scored on that split. "
            "For training data, run --episodes builtin-train:N."
        )
    for episode, cause in list(summary.left_out.items())[:_CAUSES_SHOWN]:
        say(printable(f"warning: episode {episode} was left out: {cause}"))
    if len(summary.left_out) > _CAUSES_SHOWN:
        say(f"warning: {len(summary.left_out):,} episodes were left out in all; --json lists them")
    if summary.unfinished:
        say(
            f"warning: there are no rows for {_count(summary.unfinished, 'episode')} whose files are unfinished or lost"
        )
    if not summary.complete:
        raise Exit(1)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
