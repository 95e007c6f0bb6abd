"""Whole runs through real Ray."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.driver.config import load_runs
from clawfleet.driver.launch import launch
from clawfleet.engine.motion.manifest import BUNDLED
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import run_main
from tests.driver.support import CLI, alive, logs_in, model_file, wait_until


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_concurrency_32_gives_the_serial_bits_and_leaves_nothing_behind(tmp_path):
    environment, children = dict(os.environ), psutil.Process().children()
    # With its few solver steps the bundled model is too quick for calls to gather behind it.
    weights = shutil.copytree(BUNDLED.parent, tmp_path / "weights") / BUNDLED.name
    weights.write_text(re.sub(r'"nfe_steps": \d+', '"nfe_steps": 30', weights.read_text()))
    with MockServer(MockSettings()) as server:
        model = model_file(tmp_path, server.base_url)
        config = clawfleet.RunConfig(
            output=tmp_path / "ray", episodes="builtin:32", max_steps=3, model_config=model, weights=weights
        )
        serial = clawfleet.run(replace(config, output=tmp_path / "serial", serial=True))
        # Replies depend on every pixel of the image, and now come back out of order and among faults.
        server.settings = MockSettings(latency_s=0.2, latency_sigma=1.0, faults={"server_error": 0.1, "drop": 0.05})
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as callers_own:
            fleet = clawfleet.run(replace(config, concurrency=32))
            assert callers_own.poll() is None
            callers_own.communicate(b"\n")
    assert serial.complete and fleet.complete and fleet.health["faults_retried"] > 0
    assert results_in(fleet.output) == results_in(serial.output)
    assert json.loads((fleet.output / "run.json").read_bytes())["launches"][0]["concurrency"] == 32
    assert serial.motion["mean_batch_size"] == 1 < fleet.motion["mean_batch_size"]
    assert os.environ == environment and alive(psutil.Process().children(recursive=True)) == children


def test_each_device_gets_a_motion_server_that_checks_itself(undisturbed, tmp_path, monkeypatch):
    monkeypatch.setattr(HumanClawTask, "devices", ["cpu", "cpu"])
    with MockServer(MockSettings()) as server:
        flags = {**undisturbed.flags, "serial": False, "workers_per_gpu": 2, "trace": True}
        config = clawfleet.RunConfig(output=tmp_path, model_config=model_file(tmp_path, server.base_url), **flags)
        launch(*load_runs([config]), watch=lambda driver: False)  # a watched run waits for all its actors
    checks = json.loads((tmp_path / "run.json").read_bytes())["launches"][0]["motion_checks"]
    assert [(check["matches_plain"], check["batch_invariant"]) for check in checks] == [(True, True)] * 2
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    assert len({event["tid"] for event in events if event["name"] == "batch"}) == 2
    assert results_in(tmp_path) == undisturbed.files


@contextmanager
def command_in_mid_run(tmp_path, server, *, answers, timeout_s):
    """The twin of the undisturbed run, held up after some answers; gives its process, family and command line."""
    server.script(*["ok"] * answers, "hang", "hang")
    command = ["run", "--episodes", "builtin:2", "--max-steps", "3", "--output", tmp_path / "run"]
    command += ["--model-config", model_file(tmp_path, server.base_url, timeout_s=timeout_s)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*CLI, *map(str, command)], start_new_session=True, **pipes) as process:
        try:
            wait_until(lambda: server.counts["hang"] == 2 or process.poll() is not None)
            yield process, psutil.Process(process.pid).children(recursive=True), command
        finally:
            process.kill()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_a_stopped_command_leaves_no_process_and_resumes_without_paying_twice(undisturbed, tmp_path, capsys, stop):
    with MockServer(MockSettings()) as server:
        with command_in_mid_run(tmp_path, server, answers=4, timeout_s=600) as (process, family, command):
            sockets = [s for p in [psutil.Process(process.pid), *family] for s in p.net_connections()]
            assert sum(s.status == psutil.CONN_LISTEN for s in sockets) >= 5
            assert all(is_loopback(end) for s in sockets for end in (s.laddr, s.raddr) if end)
            # The one that would look for a cloud's metadata service.
            assert not any("dashboard.py" in " ".join(member.cmdline()) for member in family)
            # Ctrl-C reaches the terminal's whole group.
            os.killpg(process.pid, stop) if stop == signal.SIGINT else process.send_signal(stop)
            _, errors = process.communicate()
            wait_until(lambda: not alive(family), seconds=30)
        if stop != signal.SIGKILL:
            assert process.returncode == 130 and "--resume" in errors and "Traceback" not in errors
            assert json.loads((tmp_path / "run" / "run.json").read_bytes())["status"] == "interrupted"
        assert sum(len(log.calls) for log in logs_in(tmp_path / "run")) == 4
        fleet = ["--concurrency", "1"] if stop == signal.SIGKILL else ["--serial"]
        status, _, errors = run_main(capsys, *command, "--resume", *fleet)
    assert not status, errors
    assert results_in(tmp_path / "run") == undisturbed.files
    assert server.counts["replies"] == undisturbed.counts["replies"]
