"""`--video`: finished episodes are drawn beside the run, by processes that no episode ever waits for."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event, Lock, Thread

from clawfleet.analysis.video.batch import run_batch
from clawfleet.analysis.video.render import Render, has_videos
from clawfleet.analysis.video.workers import Site, Worker, open_workers
from clawfleet.analysis.video.writer import Encoding
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.runs.ledger import Ledger
from clawfleet.runs.machine import usable_cpus
from clawfleet.runs.plan import Plan

_ENCODING = Encoding(preset="medium", crf=18, threads=1)  # the release's
_NICENESS = 10
_POLL_S = 0.5
_CORES_EACH = 4  # while episodes play
_log = logging.getLogger(__name__)


@contextmanager
def filming(ledgers: Sequence[Ledger]) -> Iterator[None]:
    """On leaving without an exception, draws whatever videos finished episodes still lack, old ones included."""
    plan, cores = ledgers[0].plan, usable_cpus()
    site = Site()
    if plan.habitat:
        site = Site(release=plan.release.root, dataset=plan.habitat.dataset, sharing=plan.habitat.sharing)
    devices = plan.gpus if plan.habitat else ()
    over, lock = Event(), Lock()
    taken: set[Path] = set()

    def attend(worker: Worker) -> None:
        while not over.is_set():
            # Not before the first step: until then the run measures free memory, and takes new processes for Ray's.
            with lock:
                task = next(_lacking(ledgers, taken), None) if any(each.steps_made for each in ledgers) else None
            if task:
                worker.do(task)  # a failure is tried again at the end, and reported then
            else:
                over.wait(_POLL_S)

    # In Habitat each holds a scene, out of the memory that the run leaves free.
    beside = max(1, len(devices) if plan.habitat else cores // _CORES_EACH)
    with open_workers(replace(site, niceness=_NICENESS), beside, devices) as workers:
        threads = [Thread(target=attend, args=[worker], name="video", daemon=True) for worker in workers]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            over.set()
    for thread in threads:
        thread.join()
    if tasks := list(_lacking(ledgers, set())):
        _log.info("the scores are written; episodes whose videos are still to be drawn: %d", len(tasks))
        run_batch(tasks, site, max(1, 2 * len(devices)) if plan.habitat else cores, devices)


def count_missing(plan: Plan) -> int:
    """The finished episodes that have no videos."""
    folders = (rollout_path(plan.output, episode) for episode in plan.episodes)
    return sum(folder.exists() and not has_videos(folder) for folder in folders)


def _lacking(ledgers: Sequence[Ledger], taken: set[Path]) -> Iterator[Render]:
    """Adds each folder that it looks at to `taken`."""
    for ledger in ledgers:
        output = ledger.location
        for episode in ledger.manifest.episodes:
            if episode.key in ledger.outcomes and (folder := rollout_path(output, episode)) not in taken:
                taken.add(folder)
                if not (task := Render(rollout=folder, output=folder, encoding=_ENCODING, of_run=True)).is_done():
                    yield task
