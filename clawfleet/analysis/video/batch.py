"""Video tasks in processes of their own, so that a renderer's crash costs one rollout and no more.

Many rollouts' videos. What is already there is skipped, so the same command continues.
"""

import json
import logging
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from queue import LifoQueue
from threading import Lock
from typing import Any

from pydantic import AliasChoices, BaseModel, Field, TypeAdapter

from clawfleet.analysis.replay import WorldLoader
from clawfleet.analysis.video.render import ComposeJob, RenderJob
from clawfleet.engine.release.assets import PrintableText
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import validated
from clawfleet.utils.validation import read_with, user_path

VideoJob = RenderJob | ComposeJob
_KINDS: dict[str, TypeAdapter] = {kind.__name__: TypeAdapter(kind) for kind in (RenderJob, ComposeJob)}
_GRACE_S = 5


@dataclass(frozen=True, kw_only=True)
class VideoWorkerConfig:
    """Where a worker works."""

    release: str | Path | None = None
    dataset: str | Path | None = None
    device: int | None = None
    sharing: bool = True
    niceness: int = 0


class VideoWorker:
    """One process, started on first use and again after a crash."""

    def __init__(self, site: VideoWorkerConfig) -> None:
        self._site, self._lock, self._closed = site, Lock(), False
        self._process: subprocess.Popen[str] | None = None

    def do(self, task: VideoJob) -> str | None:
        """Why it failed, if it did."""
        with self._lock:
            if self._closed:
                return "stopped"
            if not self._process or self._process.poll() is not None:
                self._process = _start(self._site)
            process = self._process
        assert process.stdin and process.stdout
        with suppress(OSError, ValueError):  # it has died, or been closed
            print(json.dumps([type(task).__name__, asdict(task)], default=str), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())
        return f"the renderer's process ended with status {_reap(process)}"

    def close(self) -> None:
        """From any thread. A task in progress is abandoned, and its drafts removed."""
        with self._lock:
            self._closed = True
        if self._process:
            self._process.terminate()
            _reap(self._process)


@contextmanager
def open_workers(site: VideoWorkerConfig, count: int, devices: Sequence[int]) -> Iterator[list[VideoWorker]]:
    """They take the GPUs in turn."""
    workers = [VideoWorker(replace(site, device=devices[n % len(devices)] if devices else None)) for n in range(count)]
    try:
        yield workers
    finally:
        for worker in workers:
            worker.close()


def do_all(
    tasks: Sequence[VideoJob],
    site: VideoWorkerConfig,
    count: int,
    devices: Sequence[int],
    ended: Callable[[VideoJob, str | None], None],
) -> None:
    """`ended` is told of each task in order, with the cause if it failed."""
    idle: LifoQueue[VideoWorker] = LifoQueue()

    def do(task: VideoJob) -> str | None:
        worker = idle.get()
        try:
            return worker.do(task)
        finally:
            idle.put(worker)

    with ThreadPoolExecutor(count) as pool, open_workers(site, count, devices) as workers:
        for worker in workers:
            idle.put(worker)
        for task, cause in zip(tasks, pool.map(do, tasks), strict=True):
            ended(task, cause)


def _start(site: VideoWorkerConfig) -> "subprocess.Popen[str]":
    # Not multiprocessing, whose children would run the user's script again.
    code = "import sys; sys.path[:] = sys.argv[2:]; from clawfleet.analysis.video.batch import serve; serve()"
    return subprocess.Popen(
        [sys.executable, "-c", code, json.dumps(asdict(site), default=str), *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )


def _reap(process: "subprocess.Popen[str]") -> int:
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)
    process.kill()
    for pipe in (process.stdin, process.stdout):
        with suppress(OSError):
            pipe and pipe.close()
    return process.wait()


def serve() -> None:
    """A line of JSON in for each task, and a line out. It ends with its input, and so with its parent."""
    site = VideoWorkerConfig(**json.loads(sys.argv[1]))
    os.nice(site.niceness)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # native libraries print there
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    logging.basicConfig(format="warning: %(message)s")
    venues = WorldLoader(site.release, site.dataset, site.device, site.sharing)
    with closing(venues), suppress(BrokenPipeError), answers:
        for line in sys.stdin:
            kind, fields = json.loads(line)
            cause = None
            try:
                _KINDS[kind].validate_python(fields).run(venues)
            except (InputError, OSError) as error:
                cause = str(error)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
            print(json.dumps(cause), file=answers, flush=True)


_log = logging.getLogger(__name__)


class _BatchRow(BaseModel, str_strip_whitespace=True, coerce_numbers_to_str=True):
    """The second names are the release's too."""

    rollout_dir: PrintableText = Field(validation_alias=AliasChoices("rollout_dir", "source_rollout_dir"))
    episode_key: PrintableText | None = Field(None, validation_alias=AliasChoices("episode_key", "output_key"))
    trajectory_path: PrintableText | None = None


def run_video_jobs(
    tasks: Sequence[VideoJob], site: VideoWorkerConfig, parallel: int, devices: Sequence[int]
) -> dict[str, Any]:
    failed: dict[str, str] = {}
    pending: list[VideoJob] = []
    completed = 0

    def ended(task: VideoJob, cause: str | None) -> None:
        nonlocal completed
        if cause:
            failed[str(task.output)] = cause
            _log.warning("%s was not made: %s", task.output, cause)
        else:
            completed += 1
            _log.info("%d of %d: %s", completed, len(pending), task.output)

    for task in tasks:
        try:
            pending += [] if task.is_done() else [task]
        except (InputError, OSError) as error:
            ended(task, str(error))
    skipped = len(tasks) - len(pending) - len(failed)
    do_all(pending, site, parallel, devices, ended)
    return {"selected": len(tasks), "skipped": skipped, "completed": completed, "failed": len(failed), "errors": failed}


def read_batch_manifest(path: Path) -> list[tuple[Path, Path, Path | None]]:
    """Each row's rollout, its place under the output root, and its own poses if it names any."""
    found = []
    for number, value in enumerate(read_with(path, "manifest", _rows), 1):
        row = validated(_BatchRow, value, f"manifest {path}: row {number}")
        rollout = _located(row.rollout_dir, path)
        key = Path(row.episode_key) if row.episode_key else Path(*rollout.resolve().parts[1:][-2:])
        if key.is_absolute() or ".." in key.parts or not key.parts:
            raise InputError(f"manifest {path}: row {number}: episode_key: {str(key)!r} is not within the output root")
        found.append((rollout, key, _located(row.trajectory_path, path) if row.trajectory_path else None))
    for key, count in Counter(key for _, key, _ in found).items():
        if count > 1:
            raise InputError(f"manifest {path}: episode_key: {count} rows would write to {key}; give each its own")
    return found


def _located(name: str, listing: Path) -> Path:
    """A relative path starts at the manifest's folder, or failing that at the working one."""
    path = user_path(name)
    return path if path.exists() and not (listing.parent / path).exists() else listing.parent / path


def _rows(data: bytes) -> list[Any]:
    text, rows, decoder = data.decode(json.detect_encoding(data)), [], json.JSONDecoder()
    at = len(text) - len(text.lstrip())
    while at < len(text):  # one list, or one object after another
        value, at = decoder.raw_decode(text, at)
        if isinstance(value, dict):
            value = value.get("jobs", value)
        rows += value if isinstance(value, list) else [value]
        while text[at : at + 1].isspace():
            at += 1
    if not rows:
        raise ValueError("has no rows")
    return rows
