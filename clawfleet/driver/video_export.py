"""`--video`: finished episodes are drawn beside the run, by processes that no episode ever waits for."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event, Lock, Thread

from clawfleet.analysis.video.batch import VideoWorker, VideoWorkerConfig, open_workers, run_video_jobs
from clawfleet.analysis.video.render import RenderJob, has_videos
from clawfleet.driver.run_state import RunState
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.utils.machine import usable_cpus
from clawfleet.utils.video import Encoding

_ENCODING = Encoding(preset="medium", crf=18, threads=1)  # the release's
_NICENESS = 10
_POLL_S = 0.5
_CORES_EACH = 4  # while episodes play
_log = logging.getLogger(__name__)


@contextmanager
def exporting_videos(states: Sequence[RunState]) -> Iterator[None]:
    """On leaving without an exception, draws whatever videos finished episodes still lack, old ones included."""
    task, cores = states[0].task, usable_cpus()
    assert isinstance(task, HumanClawTask)
    site = VideoWorkerConfig()
    if task.habitat:
        site = VideoWorkerConfig(release=task.release.root, dataset=task.habitat.dataset, sharing=task.habitat.sharing)
    devices = task.gpus if task.habitat else ()
    over, lock = Event(), Lock()
    taken: set[Path] = set()

    def attend(worker: VideoWorker) -> None:
        while not over.is_set():
            # Not before the first step: until then the run measures free memory, and takes new processes for Ray's.
            with lock:
                video = next(_lacking(states, taken), None) if any(each.steps_made for each in states) else None
            if video:
                worker.do(video)  # a failure is tried again at the end, and reported then
            else:
                over.wait(_POLL_S)

    # In Habitat each holds a scene, out of the memory that the run leaves free.
    beside = max(1, len(devices) if task.habitat else cores // _CORES_EACH)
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
    if videos := list(_lacking(states, set())):
        _log.info("the scores are written; episodes whose videos are still to be drawn: %d", len(videos))
        run_video_jobs(videos, site, max(1, 2 * len(devices)) if task.habitat else cores, devices)


def count_missing(task: Task) -> int:
    """The finished episodes that have no videos."""
    folders = (rollout_path(task.output, episode) for episode in task.episodes)
    return sum(folder.exists() and not has_videos(folder) for folder in folders)


def _lacking(states: Sequence[RunState], taken: set[Path]) -> Iterator[RenderJob]:
    """Adds each folder that it looks at to `taken`."""
    for state in states:
        output = state.location
        for episode in state.manifest.episodes:
            if episode.key in state.outcomes and (folder := rollout_path(output, episode)) not in taken:
                taken.add(folder)
                if not (video := RenderJob(rollout=folder, output=folder, encoding=_ENCODING, of_run=True)).is_done():
                    yield video
