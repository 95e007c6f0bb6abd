"""`serve-env`, which serves a run's episodes to outside agents that connect by themselves."""

import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson
from clawfleet.cli.run import DryRun, evaluate_config
from clawfleet.engine.agent.kinds import CONNECTED_AGENT
from clawfleet.engine.tasks.config import RunConfig

_NOT_FOR_CONNECTED_AGENTS = (
    *("agent", "agent_args", "agent_command", "cache"),
    *("images", "parser", "history", "verifier", "mid_level_goal"),
)


@config_flags(but=_NOT_FOR_CONNECTED_AGENTS)
def serve_env(
    output: Annotated[Path, Option(metavar="DIR", help="The run's folder.")],
    port: Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1; 0 takes a free one.")] = 0,
    dry_run: DryRun = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Serve episodes over MCP to agents that connect by themselves.

    Prints a line of JSON for each episode that is ready, with its URL, token and first observation. The scores go to
    stderr, or with --json they follow the last line.
    """
    config = RunConfig(output=output, agent=CONNECTED_AGENT, agent_args={"port": port}, **flags)
    with nullcontext() if as_json or dry_run else redirect_stdout(sys.stderr):
        evaluate_config(config, dry_run, as_json)
