"""The terminal's side of `run --from`: asks for confirmation, and names what differs from the stored run."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from clawfleet.cli.output import say
from clawfleet.driver.config import LaunchOptions, RunSpec, load_runs
from clawfleet.driver.repeat import Repeat, plan_repeat
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.errors import InputError
from clawfleet.utils.markup import printable


def load_repeat(
    folder: Path, output: Path, given: Mapping[str, Any], trust: bool, keyless: bool
) -> tuple[list[RunSpec], LaunchOptions]:
    """Loads a run with the settings of the one in `folder`, and over them the `given` flags."""
    repeat = plan_repeat(folder, given)
    _confirm(repeat, trust)  # loading a run imports its agent, so this comes first
    if repeat.omitted:
        names = printable(", ".join(repeat.omitted))
        say(f"warning: the stored model config lacks what may be secret in: {names}. Give it with -M or --model-config")
    runs, options = load_runs([RunConfig(output=output, **repeat.flags)], keyless)
    differences = repeat.differences(runs[0].task)
    say(printable(f"the settings {'differ from' if differences else 'are the same as'} those of {folder}"))
    for difference in differences:
        say(f"  {printable(difference)}")
    return runs, options


def _confirm(repeat: Repeat, trust: bool) -> None:
    if not repeat.requests:
        return
    say(printable(f"To repeat {repeat.folder}, clawfleet would:"))
    for request in repeat.requests:
        say(f"  - {request}")
    if trust:
        return
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError(f"--from {repeat.folder}: if you trust all of the above, add --trust")
    if not typer.confirm("Agree only if you trust whoever made that folder. Go on?", err=True):
        raise InputError(f"--from {repeat.folder}: not confirmed, so nothing was run or sent")
