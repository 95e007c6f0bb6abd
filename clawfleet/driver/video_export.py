"""`run --video`: draws the videos of finished episodes in background processes, so that no episode waits."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, Lock, Thread

from clawfleet.analysis.replay import WorldLoader
from clawfleet.analysis.video.batch import run_video_job, run_video_jobs, video_pool
from clawfleet.analysis.video.render import RenderJob, has_videos
from clawfleet.driver.run_state import RunState
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.video import Encoding

_ENCODING = Encoding(preset="medium", crf=18, threads=1)  # as in the release
_NICENESS = 10
_POLL_S = 0.5
_CORES_PER_WORKER = 4  # while episodes are running
_log = logging.getLogger(__name__)


@contextmanager
def exporting_videos(states: Sequence[RunState]) -> Iterator[None]:
    """Draws videos at low priority while the block runs.

    If the block ends without an exception, draws all the videos that are still missing, those of earlier launches too.
    """
    task, cores = states[0].task, usable_cpus()
    assert isinstance(task, HumanClawTask)
    if habitat := task.habitat:
        loader, gpus = WorldLoader(task.release.root, habitat.dataset, habitat.sharing), task.gpus
        # Each worker holds a scene, in the memory that the run leaves free.
        workers_during, workers_after = max(1, len(gpus)), max(1, 2 * len(gpus))
    else:
        loader, gpus = WorldLoader(), ()
        workers_during, workers_after = max(1, cores // _CORES_PER_WORKER), cores
    stopped, lock = Event(), Lock()
    seen: set[Path] = set()

    def feed_worker() -> None:
        while not stopped.is_set():
            # Wait for the first step: until then the run measures free memory, and takes new processes for Ray's.
            with lock:
                job = next(_pending_jobs(states, seen), None) if any(each.steps_made for each in states) else None
            if job:
                with suppress(Exception):  # it is tried again at the end, and reported then
                    pool.call(run_video_job, job)
            else:
                stopped.wait(_POLL_S)

    threads = [Thread(target=feed_worker, name="video", daemon=True) for _ in range(workers_during)]
    with video_pool(loader, workers_during, gpus, _NICENESS) as pool:
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stopped.set()
    for thread in threads:
        thread.join()
    if jobs := list(_pending_jobs(states, set())):
        _log.info("the scores are written; episodes whose videos are still to be drawn: %d", len(jobs))
        run_video_jobs(jobs, loader, workers_after, gpus)


def count_missing(task: Task) -> int:
    """The number of finished episodes that have no videos."""
    folders = (rollout_path(task.output, episode) for episode in task.episodes)
    return sum(folder.exists() and not has_videos(folder) for folder in folders)


def _pending_jobs(states: Sequence[RunState], seen: set[Path]) -> Iterator[RenderJob]:
    """A job for each finished episode that lacks videos. Skips the folders in `seen`, and adds those it checks."""
    for state in states:
        output = state.location
        for episode in state.manifest.episodes:
            if episode.key in state.outcomes and (folder := rollout_path(output, episode)) not in seen:
                seen.add(folder)
                if not (job := RenderJob(rollout=folder, output=folder, encoding=_ENCODING, for_run=True)).is_done():
                    yield job
