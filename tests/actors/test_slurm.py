"""The Slurm script, with stand-ins for `srun` and `clawfleet` on its PATH."""

import os
import re
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from clawfleet.actors.janitor import kill
from tests.driver.support import alive, wait_until
from tests.test_docs import parse

SCRIPT = Path(__file__).parents[2] / "examples" / "slurm.sh"
FLAGS = ["--episodes", "builtin:2", "--output", "a folder"]

# One process stands for all the tasks of a step.
SRUN = """#!/bin/bash
printf '%s\\n' "$@" > "$CALLS/srun"
while [[ $1 == --* ]]; do
    [[ $1 == --ntasks=* ]] && export TASKS=${1#*=}
    shift
done
exec "$@"
"""
# It notes each call, and behaves as the variable HEAD, OTHERS or RUN says.
CLAWFLEET = """#!/bin/bash
role=RUN
[[ $1 == node ]] && role=HEAD
[[ $1 == node && $2 == --address ]] && role=OTHERS
env > "$CALLS/$role.env"
echo $$ > "$CALLS/$role.pid"
printf '%s\\n' "$@" > "$CALLS/$role"
case ${!role} in
    up) for _ in $(seq "${TASKS:-1}"); do
            echo "Node 127.0.0.1 is up with 8 cores. Its cluster is --address 127.0.0.1:40123"
        done ;;
    exit*) echo "last words of $role" >&2; ${!role} ;;
esac
exec sleep 600
"""


@pytest.fixture
def job(tmp_path):
    calls, programs, scratch = (tmp_path / name for name in ("calls", "bin", "tmp"))
    for folder in calls, programs, scratch:
        folder.mkdir()
    for name, text in ("srun", SRUN), ("clawfleet", CLAWFLEET):
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)

    def process(role):
        return psutil.Process(int((calls / f"{role}.pid").read_text()))

    def left_running():
        found = []
        for path in calls.glob("*.pid"):
            with suppress(psutil.NoSuchProcess):
                found += alive([process(path.stem)])
        return found

    @contextmanager
    def submit(nodes=3, **variables):
        environment = {
            "PATH": f"{programs}:{os.environ['PATH']}",
            "CALLS": str(calls),
            "TMPDIR": str(scratch),
            "SLURM_JOB_NUM_NODES": str(nodes),
            "SLURM_CPUS_PER_TASK": "8",
            "SLURMD_NODENAME": "n1",
        } | {"HEAD": "up", "OTHERS": "up", "RUN": "exit 0", **variables}
        with subprocess.Popen([SCRIPT, *FLAGS], env=environment, stdout=-1, stderr=-1, text=True) as script:
            try:
                yield script
                assert not left_running() and not list(scratch.iterdir())
            finally:
                script.kill()
                kill(left_running())

    def arguments(role):
        return (calls / role).read_text().splitlines() if (calls / role).exists() else None

    def variables(role):
        return dict(line.split("=", 1) for line in (calls / f"{role}.env").read_text().splitlines())

    return SimpleNamespace(submit=submit, process=process, arguments=arguments, variables=variables)


def outcome(script):
    _, errors = script.communicate(timeout=60)
    return script.returncode, errors


def test_it_asks_for_memory_before_its_first_command():
    preamble = SCRIPT.read_text().partition("\nset ")[0]
    assert re.search(r"^#SBATCH .*--mem=\d+G", preamble, re.MULTILINE)


@pytest.mark.parametrize("status", [0, 1, 2])
def test_a_cluster_is_made_and_ended_and_the_job_has_the_status_of_the_run(job, status):
    with job.submit(RUN=f"exit {status}", CUDA_VISIBLE_DEVICES="GPU-1b2c", NO_PROXY=".example") as script:
        assert outcome(script) == (status, "last words of RUN\n")
    assert job.arguments("RUN") == ["run", *FLAGS, "--resume", "--address", "127.0.0.1:40123"]
    assert {"--exclude=n1", "--nodes=2", "--ntasks=2", "--cpus-per-task=8"} <= set(job.arguments("srun"))
    token = job.variables("HEAD")["RAY_AUTH_TOKEN"]
    assert re.fullmatch("[0-9a-f]{64}", token) and token not in "".join(job.arguments("srun"))
    for role in "HEAD", "OTHERS", "RUN":
        parse(job.arguments(role))
        found = job.variables(role)
        assert found["RAY_AUTH_TOKEN"] == token and found["CUDA_VISIBLE_DEVICES"] == "GPU-1b2c"
        assert found["no_proxy"] == found["NO_PROXY"] == "localhost,127.0.0.1,::1,.example"


def test_one_node_needs_no_cluster(job):
    with job.submit(nodes=1) as script:
        assert outcome(script)[0] == 0
    assert job.arguments("RUN") == ["run", *FLAGS, "--resume"] and not job.arguments("HEAD")


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"HEAD": "exit 1"}, "last words of HEAD\nerror: the head node ended"),
        ({"HEAD": "silent", "CLAWFLEET_START_SECONDS": "1"}, "not up after 1 s"),
    ],
)
def test_a_head_that_never_comes_up_ends_the_job(job, variables, cause):
    with job.submit(**variables) as script:
        status, errors = outcome(script)
    assert status == 1 and cause in errors and not job.arguments("RUN")


@pytest.mark.parametrize(("waiting_for", "others"), [("OTHERS", "silent"), ("RUN", "up")])
def test_a_head_that_dies_later_ends_the_job(job, waiting_for, others):
    with job.submit(OTHERS=others, RUN="silent") as script:
        wait_until(lambda: job.arguments(waiting_for), seconds=60)
        job.process("HEAD").kill()
        status, errors = outcome(script)
    assert status == 1 and "the head node has ended" in errors


def test_the_run_starts_without_nodes_that_fail(job):
    with job.submit(OTHERS="exit 1") as script:
        status, errors = outcome(script)
    assert status == 0 and "only 0 of the 2 other nodes" in errors


def test_a_cancelled_job_ends_its_processes(job):
    with job.submit(RUN="silent") as script:
        wait_until(lambda: job.arguments("RUN"), seconds=60)
        script.terminate()
        assert outcome(script)[0] == 130
