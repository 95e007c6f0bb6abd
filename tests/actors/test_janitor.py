import multiprocessing
import os
import signal
import subprocess
import sys

import psutil

from clawfleet.actors.janitor import kill, marker_environment, start_janitor
from tests.driver.support import alive

# It leaves an orphan in a session of its own, which takes a title as Ray's workers do.
PARENT = """
import subprocess, sys
code = "import ray, time; ray._raylet.setproctitle('ray::Worker' + 'x' * 4000); print(flush=True); time.sleep(600)"
child = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, start_new_session=True)
assert child.stdout.readline()
print(child.pid)
"""


def orphan(mark):
    started = subprocess.run(
        [sys.executable, "-c", PARENT], env=os.environ | marker_environment(mark), stdout=-1, check=True
    )
    return psutil.Process(int(started.stdout))


def test_it_ends_the_orphans_of_its_own_run_and_no_others(tmp_path):
    with start_janitor(f"{tmp_path}/ours"):
        ours, theirs = orphan(f"{tmp_path}/ours"), orphan(f"{tmp_path}/theirs")
        assert alive([ours, theirs]) == [ours, theirs]
    try:
        psutil.wait_procs([ours], timeout=1)
        assert alive([ours, theirs]) == [theirs]
    finally:
        kill([ours, theirs])


def test_it_does_not_wait_for_a_forked_child(tmp_path):
    (folder := tmp_path / "private").mkdir()
    with start_janitor(str(tmp_path), [folder]) as janitor:
        (child := multiprocessing.get_context("fork").Process(target=signal.pause)).start()
        try:
            janitor.communicate(timeout=60)
            assert child.is_alive() and not folder.exists()
        finally:
            child.kill()
            child.join()
