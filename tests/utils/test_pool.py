import itertools
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial

import psutil
import pytest

from clawfleet.errors import InputError
from clawfleet.utils.pool import WorkerDied, WorkerPool

# A script with no `__main__` guard, whose worker is busy when it is killed.
UNGUARDED = """
import os, time
from clawfleet.utils.pool import WorkerPool
pool = WorkerPool(1)
print(pool.call(os.getpid), flush=True)
pool.call(time.sleep, 600)
"""


def reject(text):
    raise InputError(text)


@contextmanager
def marked(folder, index):
    (path := folder / str(index)).touch()
    try:
        yield path
    finally:
        path.unlink()


def hang(path):
    path.write_text("busy")
    time.sleep(600)


@pytest.mark.parametrize("options", [{"size": 0}, {"size": 2}, {"size": 2, "threads": True}], ids=str)
def test_results_and_errors_come_back_as_they_are(options):
    with WorkerPool(**options) as pool:
        assert list(pool.map(pow, range(7), itertools.repeat(2), chunksize=3)) == [0, 1, 4, 9, 16, 25, 36]
        assert sorted(pool.map_unordered(abs, range(-9, 0))) == list(range(1, 10))
        with pytest.raises(InputError, match=r"^bad$"):
            pool.call(reject, "bad")
        endless = itertools.count()
        assert len(set(itertools.islice(pool.map_unordered(abs, endless), 5))) == 5 and next(endless) < 15


def test_a_crash_fails_only_its_own_call_and_ctrl_c_is_left_to_the_parent(capfd):
    with WorkerPool(1, niceness=1) as pool:
        calls = [pool.submit(abs, -1), pool.submit(os._exit, 3), pool.submit(os.write, 1, b"noise")]
        assert (calls[0].result(), calls[1].exception().status, calls[2].result()) == (1, 3, 5)
        os.kill(pid := pool.call(os.getpid), signal.SIGINT)
        assert pool.call(os.getpid) == pid and pool.call(os.nice, 0) == min(19, os.nice(0) + 1)
    assert capfd.readouterr() == ("", "noise")


def test_closing_abandons_a_call_and_closes_the_workers_state(tmp_path):
    with WorkerPool(1, setup=partial(marked, tmp_path)) as pool:
        assert pool.call(str) == str(tmp_path / "0")
        running, queued = pool.submit(hang), pool.submit(hang)
        while not (tmp_path / "0").read_text():
            time.sleep(0.01)
    assert isinstance(running.exception(), WorkerDied) and queued.cancelled() and not list(tmp_path.iterdir())
    with pytest.raises(WorkerDied, match="stopped"):
        pool.call(str)


def test_a_worker_does_not_run_the_script_again_and_ends_with_its_parent(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=-1, stderr=-1) as script:
        worker = psutil.Process(int(script.stdout.readline()))
        assert worker.ppid() == script.pid
        script.kill()
        assert script.communicate(timeout=30) == (b"", b"")  # the worker holds these pipes until it ends
