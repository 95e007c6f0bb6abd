"""The entry point: the list of commands, signal handling, and how errors become an exit status.

Each command imports what it needs only when it runs, so that `--help` is quick.
"""

import os
import signal
import sys
import time
from typing import Annotated, Any

import typer
from typer import BadParameter

from clawfleet.cli import bench, export, outside, react, release, results, run, servers, train, video
from clawfleet.cli.help import GroupedCommands, GroupedFlags
from clawfleet.cli.output import protect_streams, say
from clawfleet.errors import InputError, RunError, reworded
from clawfleet.version import __version__

# A wrapper such as `uv run` forwards a signal that the terminal has already sent. A repeat this soon is ignored.
_DUPLICATE_SIGNAL_S = 0.1


class _CommandGroup(GroupedCommands):
    """Reports a value that Typer rejects as clawfleet's own errors do: the flag and the cause, in one line."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except BadParameter as error:
            parameter: Any = error.param
            is_option = parameter.param_type_name == "option"
            name = parameter.opts[0] if is_option else parameter.metavar or parameter.name.upper()
            raise InputError(f"{name}: {reworded(error.message) or 'missing'}") from None


def handle_stops() -> None:
    """Makes the first Ctrl-C, SIGTERM or SIGHUP stop a command cleanly, and a second Ctrl-C stop it at once."""
    first: float | None = None

    def stop(number: int, _frame: object) -> None:
        nonlocal first
        if first is None:
            first = time.monotonic()
            raise KeyboardInterrupt
        if number == signal.SIGINT and time.monotonic() - first > _DUPLICATE_SIGNAL_S:
            os._exit(130)  # this is safe: journals survive a kill, and the janitor ends the actors

    signal.signal(signal.SIGTERM, stop)
    for number in signal.SIGINT, signal.SIGHUP:
        if signal.getsignal(number) != signal.SIG_IGN:  # a shell's background job and nohup ignore them on purpose
            signal.signal(number, stop)


# Typer's own tracebacks can show local variables, and an API key may be among them.
app = typer.Typer(
    cls=_CommandGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)
for starts_runs in run.run, run.sweep, run.doctor, run.rollout, run.batch, outside.serve_env:
    app.command(cls=GroupedFlags)(starts_runs)
for command in (
    *(run.demo, run.status),
    *(results.metrics, results.report, results.compare, export.export, run.merge, video.replay),
    *(video.render, video.render_batch, video.compose_video, video.compose_video_batch),
    *(release.verify, release.config, release.assets, release.prepare_hssd),
    *(servers.node, servers.serve_mock),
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

    Start with `clawfleet demo`. `clawfleet COMMAND --help` lists a command's flags.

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
