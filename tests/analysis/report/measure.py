"""Times the report on a sweep of the paper's size, cloned from a real run: python -m tests.analysis.report.measure RUN

Arguments after RUN go to `clawfleet report`.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil

from clawfleet.engine.store.journal import journal_path
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.split import builtin_episodes
from tests.analysis.report.browser import chromium
from tests.driver.support import CLI

RUNS, LOADS = 9, 5


def clone(real, output, name):
    """Every episode of the split gets the files of one that really ran."""
    manifest, rng = read_manifest(real), random.Random(name)
    originals, manifest.episodes = manifest.episodes, list(builtin_episodes())
    manifest.settings = manifest.settings.model_copy(update={"model": {"model": name}})
    (output / "journal").mkdir(parents=True)
    manifest.write(output)
    for episode in manifest.episodes:
        source, folder = rng.choice(originals), rollout_path(output, episode)
        folder.mkdir(parents=True)
        journal_path(output, episode).symlink_to(journal_path(real, source))
        for path in rollout_path(real, source).iterdir():
            if path.name == "metrics.json":
                metrics = json.loads(path.read_bytes())
                metrics["episode"]["scene_id"] = episode.scene_id
                (folder / path.name).write_text(json.dumps(metrics))
            elif not path.name.startswith("step"):
                (folder / path.name).symlink_to(path)


def first_page_s(index):
    """From navigation to a painted list, in a new browser: seconds, and those of its processes' CPU."""
    with chromium() as browser:
        page = browser.new_page()
        while _busy():  # with its own start-up
            pass
        began, cpu = time.monotonic(), _cpu_s()
        page.goto(index.as_uri())
        page.wait_for_selector("#list tbody tr")
        page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
        return time.monotonic() - began, _cpu_s() - cpu


def _cpu_s():
    return sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))


def _busy():
    before = _cpu_s()
    time.sleep(1)
    return _cpu_s() - before > 0.03


def main(real, *flags):
    with tempfile.TemporaryDirectory() as place:
        sweep = Path(place)
        for number in range(RUNS):
            clone(Path(real).resolve(), sweep / str(number), f"model-{number}")
        for which in "first", "second":
            began = time.monotonic()
            subprocess.run([*CLI, "report", sweep, *flags], check=True)
            print(f"written a {which} time in {time.monotonic() - began:.0f} s")
        print(f"{sum(path.stat().st_size for path in (sweep / 'report').rglob('*')) / 1e6:.1f} MB")
        walls, cpus = zip(*(first_page_s(sweep / "report" / "index.html") for _ in range(LOADS)), strict=True)
        print(f"first page: median {median(walls):.2f} s, slowest {max(walls):.2f} s; {median(cpus):.2f} s of CPU")


if __name__ == "__main__":
    main(*sys.argv[1:])
