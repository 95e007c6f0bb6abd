"""The groups in which `--help` lists the commands, and the flags of the commands that start runs."""

from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperGroup

# heading: its members, separated by spaces
COMMAND_GROUPS = {
    "Run evaluations": "demo run sweep doctor status merge",
    "Read the results": "metrics compare report export replay",
    "Make videos": "render render-batch compose-video compose-video-batch",
    "Work with the HumanCLAW release": "verify rollout batch config assets prepare-hssd",
    "Start servers": "serve-env serve-mock node",
    "The second task, training and benchmarks": "react train bench",
}
FLAG_GROUPS = {
    "The run": "--output --resume --extend --from --trust --only --port --compare --json --help",
    "Episodes": "--episodes --scenes --scene-id --episode-id --episode-index --object-category --offset --limit "
    "--shard --n-rollouts --max-steps --seed",
    "The model": "--model --model-config --model-arg --wait-for-endpoint",
    "The agent": "--agent --agent-arg --agent-revision --agent-command --prompts --prompt --parser --history --images "
    "--verifier --mid-level-goal --observe --camera-size --camera-fov --views",
    "Cost": "--budget --cache --batch",
    "Checks before a run": "--dry-run --doctor --estimate --pilot",
    "Scoring and recording": "--metrics --rule --keywords --execute --thumbnails --video --trace",
    "The world and the release": "--world --release --profile --scene-dataset-config --agent-asset",
    "The motion model": "--weights --precision --solver-steps --device",
    "Machines and speed": "--concurrency --serial --gpus --workers-per-gpu --sharing --address --hang-timeout",
}
UNGROUPED = "Other"

_SUMMARY_CHARS = 200  # enough for any command's first sentence, which is wrapped rather than cut


class GroupedCommands(TyperGroup):
    """Lists its commands under the headings of `COMMAND_GROUPS`."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        rows = {name: (name, command.get_short_help_str(_SUMMARY_CHARS)) for name, command in self.commands.items()}
        _write_groups(formatter, COMMAND_GROUPS, rows)


class GroupedFlags(TyperCommand):
    """Lists its flags under the headings of `FLAG_GROUPS`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = {each.opts[0]: row for each in self.get_params(ctx) if (row := each.get_help_record(ctx))}
        arguments = " ".join(name for name in rows if not name.startswith("-"))
        _write_groups(formatter, {"Arguments": arguments, **FLAG_GROUPS}, rows)


def _write_groups(formatter: Any, groups: Mapping[str, str], rows: Mapping[str, tuple[str, str]]) -> None:
    left = dict(rows)
    sections = {title: [left.pop(name) for name in names.split() if name in left] for title, names in groups.items()}
    for title, members in (sections | {UNGROUPED: list(left.values())}).items():
        if members:
            with formatter.section(title):
                formatter.write_dl(members)
