"""Model configs, command lines, and ways to compare and damage a run's folder."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from clawfleet.engine.store import journal

CLI = [sys.executable, "-m", "clawfleet"]


def model_file(folder, base_url, **keys):
    path = folder / "model.json"
    model = {"backend": "openai_compatible", "model": "m", "base_url": base_url, "api_key": "EMPTY"}
    path.write_text(json.dumps({**model, "max_tokens": 1200, "temperature": 0, "response_format": None, **keys}))
    return path


def cli(*args):
    return subprocess.run([*CLI, *map(str, args)], capture_output=True, text=True)


def logs_in(output):
    return [log for path in sorted(output.glob("journal/*")) if (log := journal.read(path)[0])]


def record_ends(data):
    """The offset just past each record of a journal."""
    ends = [len(data)]
    while end := journal.decode(data[: ends[0] - 1])[1]:
        ends.insert(0, end)
    return ends


def cut(output, records):
    """Leaves the first episode as a kill would after so many records, and returns its log."""
    path = min(output.glob("journal/*"))
    shutil.rmtree(output / path.name.removesuffix(".jsonl.gz"))
    path.write_bytes(path.read_bytes()[: record_ends(path.read_bytes())[records - 1]])
    return journal.read(path)[0]


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return found
