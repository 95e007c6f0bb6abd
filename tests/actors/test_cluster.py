"""A run on a cluster of real Ray nodes, all on loopback."""

import json
import os
import secrets
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

import clawfleet
from clawfleet.actors.janitor import kill, with_descendants
from clawfleet.bench.chaos import results_in
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import CLI, alive, model_file, wait_until

KEY = "sk-for-the-hosts-alone"
ACTORS = ("EpisodeHost", "MotionServer", "SimulatorActor", "NodeExecutor")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def started(log, environment, *args):
    with (
        log.open("w") as file,
        subprocess.Popen([*CLI, *map(str, args)], env=environment, stdout=file, stderr=file) as p,
    ):
        try:
            yield p
        finally:
            with suppress(psutil.Error):
                kill(with_descendants([psutil.Process(p.pid)]))


def actors(node):
    found = {}
    for member in psutil.Process(node.pid).children(recursive=True):
        with suppress(psutil.Error):
            found[" ".join(member.cmdline()).split(".")[0].strip()] = member
    return {kind: found[f"ray::{kind}"] for kind in ACTORS if f"ray::{kind}" in found}


def test_a_node_joins_and_the_first_is_lost_and_the_run_equals_its_twin(undisturbed, tmp_path):
    port, output = free_port(), tmp_path / "run"
    address = f"127.0.0.1:{port}"
    shared = os.environ | {"RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    shared |= {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}

    with ExitStack() as stack:

        def node(name, *flags):
            log = tmp_path / f"{name}.log"
            process = stack.enter_context(started(log, shared, "node", "--temp-dir", tmp_path, *flags))
            wait_until(lambda: " is up" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            return process

        server = stack.enter_context(MockServer(MockSettings(faults={"hang": 1})))
        head = node("head", "--port", port, "--cores", 0)
        stranger = subprocess.run(
            [*CLI, "node", "--address", address], env=shared | {"RAY_AUTH_TOKEN": "wrong"}, capture_output=True
        )
        assert stranger.returncode == 1 and b"token" in stranger.stderr and b"again" not in stranger.stderr
        first = node("first", "--address", address, "--cores", 1)
        server.script("ok", "ok", "ok")
        model = model_file(tmp_path, server.base_url, api_key=None, api_key_env="KEY", retry_deadline_s=600)
        command = ["run", "--episodes", "builtin:2", "--max-steps", 3, "--output", output, "--model-config", model]
        log = tmp_path / "run.log"
        run = stack.enter_context(started(log, shared | {"KEY": KEY}, *command, "--address", address))
        wait_until(lambda: server.counts["hang"] or run.poll() is not None)
        assert run.poll() is None, log.read_text()
        assert "EpisodeHost" in actors(head) and not {"MotionServer", "SimulatorActor"} & set(actors(head))
        assert {"MotionServer", "SimulatorActor"} <= set(actors(first)) and "EpisodeHost" not in actors(first)
        second = node("second", "--address", address, "--cores", 1)
        wait_until(lambda: {"MotionServer", "SimulatorActor"} <= set(actors(second)) or run.poll() is not None)
        kill(with_descendants([psutil.Process(first.pid)]))
        server.__exit__()  # drops the calls that hang
        server.settings = MockSettings()
        server.__enter__()
        assert run.wait() == 0, log.read_text()
        wait_until(lambda: not alive((actors(head) | actors(second)).values()))
        assert head.poll() is None and second.poll() is None
    assert results_in(output) == undisturbed.files and server.counts["replies"] == undisturbed.counts["replies"]
    (launch,) = json.loads((output / "run.json").read_bytes())["launches"]
    assert [(node["cores"], node["simulators"]) for node in launch["nodes"]] == [(1, 1), (1, 1)]
    timing = launch["timing"]
    worked_s = sum(timing["stages"][stage]["cpu_s"] for stage in ("motion", "world", "open"))
    assert worked_s and timing["use"]["cores"] == pytest.approx(worked_s / 2 / timing["playing_s"], abs=2e-4)
    lost = {(restart["actor"], restart["cause"]) for restart in launch["restarts"] if restart["outcome"] == "given up"}
    assert lost <= {("simulator 0", "its node was lost"), ("motion server 0", "its node was lost")} and lost
    assert KEY not in log.read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"address": "node1"}, "HOST:PORT"),
        ({"address": "ray://node1:10001"}, "HOST:PORT"),
        ({"address": "node1:http"}, "HOST:PORT"),
        ({"serial": True}, "one process"),
        ({"gpus": "0,1"}, "CUDA_VISIBLE_DEVICES"),
        ({"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_a_cluster_cannot_do_is_refused(tmp_path, flags, cause):
    config = clawfleet.RunConfig(output=tmp_path, episodes="builtin:1", agent="oracle", **{"address": "a:1"} | flags)
    with pytest.raises(InputError, match=cause):
        clawfleet.run(config)


def test_a_head_that_is_not_there_ends_the_run_with_its_address(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        result = clawfleet.run(
            clawfleet.RunConfig(output=tmp_path, episodes="builtin:1", agent="oracle", address=address)
        )
    assert f"--address {address}: no head answers" in result.cause
