"""One sweep of every kind of agent, killed and resumed."""

import json
import subprocess
import sys

import psutil

from clawfleet.analysis.report.humanclaw_viewer import EpisodeFiles, episode_detail
from clawfleet.engine.store import journal
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.data import ROOT
from tests.driver.support import CLI, alive, cli, wait_until
from tests.driver.sweeps import write_model

SWEEP = f"""
episodes = "builtin:1"
max_steps = 3
output = "out"
models = ["m.json", {{ agent = "{ROOT}/examples/depth_policy.py:DepthPolicy", observe = "depth" }}]
[settings]
planner = {{}}
tools = {{ agent = "tools" }}
outside = {{ agent_command = ["{sys.executable}", "{ROOT}/examples/mcp_agent.py"] }}
"""


def test_it_finishes_and_the_report_has_each_agents_reasoning_at_each_step(tmp_path):
    (file := tmp_path / "agents.toml").write_text(SWEEP)
    outside = tmp_path / "out/m/outside/seed-0"

    def is_under_way():
        return any((log := journal.read(path)[0]) and log.steps for path in outside.glob("journal/*"))

    with MockServer(MockSettings(latency_s=0.2)) as server:
        write_model(tmp_path, "m", server)
        with subprocess.Popen([*CLI, "sweep", file, "--serial"], stderr=subprocess.DEVNULL) as driver:
            try:
                wait_until(lambda: driver.poll() is not None or is_under_way())
                children = psutil.Process(driver.pid).children(recursive=True)
            finally:
                driver.kill()
        wait_until(lambda: not alive(children))
        done = cli("sweep", file, "--json")
    assert done.returncode == 0, done.stderr
    assert [row["run"]["complete"] for row in json.loads(done.stdout)["runs"]] == [True] * 4

    for path in tmp_path.glob("out/*/*/seed-0/journal/*"):
        run, steps = path.parents[1], journal.read(path)[0].steps
        files = EpisodeFiles(run=run, folder=next(run.glob("*/rollout_00")), journal=path, scene="house00")
        for step, moment in zip(steps, episode_detail(files).moments, strict=False):
            assert step.decision.visible_state in [text for each in moment.passages for _, text in each.fields]
