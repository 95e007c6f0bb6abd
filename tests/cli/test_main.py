"""What all commands have in common: flag spellings, error messages, a quick --help, and signals."""

import re
import signal
import subprocess
import sys
import time

import pytest
import typer

from clawfleet.cli.help import COMMAND_GROUPS, FLAG_GROUPS, UNGROUPED, GroupedFlags
from clawfleet.cli.main import app
from clawfleet.errors import InputError
from tests.commands import invoke
from tests.driver.support import CLI


def leaves(group):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from ((f"{name} {inner}", leaf) for inner, leaf in leaves(command))
        else:
            yield name, command


COMMANDS = dict(leaves(typer.main.get_command(app)))
OPTIONS = [
    (name, option)
    for name, command in COMMANDS.items()
    for option in command.params
    if option.param_type_name == "option"
]
# The release's spelling, ours, and the commands that must take both.
SYNONYMS = {
    "--output-root": ("--output", "rollout, batch, render-batch, compose-video-batch"),
    "--output-dir": ("--output", "render"),
    "--max-parallel": ("--concurrency", "run, rollout, batch, render-batch, compose-video-batch"),
    "--devices": ("--gpus", "batch, render-batch"),
    "--episode-list": ("--episodes", "batch"),
    "--save-video": ("--video", "run, rollout, batch"),
    "--compute-metrics": ("--metrics", "run, rollout, batch"),
}


def test_help_imports_nothing_heavy():
    done = subprocess.run([sys.executable, "-X", "importtime", *CLI[1:], "--help"], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "serve-mock" in done.stdout and "typer" in imported
    assert not imported & {"torch", "ray", "numpy", "aiohttp", "pybullet"}


def test_help_lists_every_command_in_a_group_with_its_whole_first_sentence():
    shown = invoke("--help").stdout
    assert re.findall(r"^(\S.*):$", shown, re.MULTILINE) == ["Options", *COMMAND_GROUPS]
    assert {name.split()[0] for name in COMMANDS} == set(re.findall(r"^  ([a-z][a-z-]+)  ", shown, re.MULTILINE))
    assert "...\n" not in shown.partition("Options")[2]


@pytest.mark.parametrize("name", [name for name, command in COMMANDS.items() if isinstance(command, GroupedFlags)])
def test_help_leaves_no_flag_of_a_run_out_of_a_group(name):
    shown = invoke(*name.split(), "--help").stdout
    assert shown.partition(f"\n{UNGROUPED}:\n")[2] == "", "add these to FLAG_GROUPS"
    flags = [option.opts[0] for command, option in OPTIONS if command == name]
    assert [flag for flag in flags if not re.search(f"^  (-\\w, )?{flag}[ ,\n]", shown, re.MULTILINE)] == []
    assert set(re.findall(r"^(\S.*):$", shown, re.MULTILINE)) <= {"Arguments", *FLAG_GROUPS}


def test_a_flag_has_one_first_spelling_and_keeps_the_others():
    first = {(name, spelling): option.opts[0] for name, option in OPTIONS for spelling in option.opts}
    assert [place for place, flag in first.items() if flag in SYNONYMS] == []
    for other, (flag, names) in SYNONYMS.items():
        assert [first[name, other] for name in names.split(", ")] == [flag] * len(names.split(", "))


def test_every_flag_has_a_sentence_of_help():
    unhelpful = r"$|\[|.*Default:|.*repeatable"
    assert [(name, option.opts) for name, option in OPTIONS if re.match(unhelpful, option.help or "")] == []


@pytest.mark.parametrize("flag", ["--release", "--scene-dataset-config", "--json", "--serial", "--sharing", "--plot"])
def test_a_flag_with_one_meaning_has_one_help(flag):
    assert len({option.help for _, option in OPTIONS if flag in option.opts}) == 1


def test_every_command_that_prints_a_result_has_json():
    without = set(COMMANDS) - {name for name, option in OPTIONS if "--json" in option.opts}
    assert without == {"node", "bench motion"}  # the last has a parser of its own


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("run --episodes builtin:1", "--output: missing"),
        ("status", "DIR: missing"),
        ("run --output o --seed 1.5", "--seed: "),
        ("run --output o --pilot -1", "--pilot: "),
        ("run --episodes builtin:1 --output o --images 0", "--images: expected a whole number from 1 to 100, found 0"),
        ("verify --limit 0", "--limit: "),
        ("compose-video --rollout-dir r --hold nan", "--hold: "),
        ("replay r --tolerance-m nan", "--tolerance-m: "),
        ("bench soak --latency 0,5", "--latency: "),
        ("serve-mock --rate-limit 0", "--rate-limit: expected a number above 0, found 0.0"),
    ],
)
def test_a_bad_value_is_reported_under_its_flags_name(line, error):
    with pytest.raises(InputError) as raised:
        invoke(*line.split())
    assert str(raised.value).startswith(error) and "Input should" not in str(raised.value)


@pytest.mark.parametrize(("folder", "cause"), [("none", "No such file or directory"), ("file", "Not a directory")])
@pytest.mark.parametrize(
    "line",
    [
        *("status", "metrics", "report --output o", "compare", "merge --output o", "replay"),
        *("render --output o --rollout-dir", "compose-video --output o.mp4 --rollout-dir"),
        *("render-batch --output o --input-root", "compose-video-batch --output o --input-root"),
        *("react act", "react check", "react run --agent oracle --output o --scenes"),
    ],
)
def test_every_command_reports_a_missing_folder_alike(tmp_path, monkeypatch, line, folder, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=f"^[a-z ]+ {folder}: {cause}$"):
        invoke(*line.split(), folder)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


SLOW_TO_STOP = """
import sys
from clawfleet.cli.main import handle_stops
handle_stops()
try:
    print("up", flush=True)
    sys.stdin.readline()
except KeyboardInterrupt:
    print("stopping", flush=True)
    sys.stdin.readline()
    print("stopped")
"""


def stopped_twice(second):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SLOW_TO_STOP], **pipes) as process:
        assert process.stdout.readline() == "up\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "stopping\n"
        time.sleep(0.2)
        process.send_signal(second)
        return process.communicate("\n")[0], process.returncode


def test_a_second_ctrl_c_does_not_wait_for_the_clean_stop():
    assert stopped_twice(signal.SIGINT) == ("", 130)


def test_a_repeated_sigterm_does_not_cut_short_the_clean_stop():
    assert stopped_twice(signal.SIGTERM) == ("stopped\n", 0)
