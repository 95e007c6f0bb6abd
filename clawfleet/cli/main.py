"""The command line. Each command imports what it needs only when it runs, so that --help is quick."""

import sys
from typing import Annotated

import typer

from clawfleet import __version__
from clawfleet.cli import (
    assets,
    bench,
    compare,
    config,
    demo,
    doctor,
    merge,
    metrics,
    node,
    prepare_hssd,
    react,
    replay,
    report,
    run,
    serve_mock,
    status,
    sweep,
    train,
    verify,
    video,
)
from clawfleet.cli.output import protect_streams, say
from clawfleet.cli.stops import handle_stops
from clawfleet.cli.usage import Commands
from clawfleet.errors import InputError, RunError

# Typer's own tracebacks can show local variables, and a key may be among them.
app = typer.Typer(
    cls=Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for command in (
    *(demo.demo, run.run, sweep.sweep, doctor.doctor, status.status),
    *(metrics.metrics, report.report, compare.compare, merge.merge, replay.replay),
    *(video.render, video.render_batch, video.compose_video, video.compose_video_batch),
    *(verify.verify, run.rollout, run.batch, config.config, assets.assets, prepare_hssd.prepare_hssd),
    *(node.node, serve_mock.serve_mock),
):
    app.command()(command)
app.add_typer(react.app, name="react")
app.add_typer(train.app, name="train")
app.add_typer(bench.app, name="bench")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"clawfleet {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Evaluate vision-language models on the HumanCLAW protocol, many episodes at once.

    Exit status: 0 complete, 1 incomplete and resumable, 2 wrong usage or input, 130 interrupted.
    """


def main() -> None:
    protect_streams()
    handle_stops()
    try:
        app(prog_name="clawfleet")
    except InputError as error:
        print("error:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(2)
    except (RunError, OSError) as error:
        say(f"error: {error}")
        sys.exit(1)
