import signal
import subprocess
import sys
from contextlib import closing

from clawfleet.bench import harness
from tests.driver.support import wait_until


def test_an_orphan_is_found_and_ended(tmp_path, monkeypatch):
    sleeper = [sys.executable, "-c", "import time; time.sleep(600)"]
    script = f"import subprocess, time; subprocess.Popen({sleeper}); time.sleep(600)"
    monkeypatch.setattr(harness, "_RUN", [sys.executable, "-c", script])
    monkeypatch.setattr(harness, "_LINGER_S", 0.1)
    with subprocess.Popen(sleeper) as stranger, closing(harness.RunProcess([], tmp_path / "log")) as run:
        try:
            wait_until(run.process.children)
            run.process.send_signal(signal.SIGKILL)
            run.process.wait()
            assert len(run.left_behind()) == 1
            wait_until(lambda: not run.processes())
            assert stranger.poll() is None
        finally:
            stranger.kill()
