"""Runs many video jobs in worker processes, so that a renderer's crash fails only one rollout."""

import json
import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from clawfleet.analysis.replay import WorldLoader
from clawfleet.analysis.video.render import ComposeJob, RenderJob
from clawfleet.engine.release.assets import PrintableText
from clawfleet.errors import InputError
from clawfleet.utils.pool import WorkerDied, WorkerPool
from clawfleet.utils.strict_model import validated
from clawfleet.utils.validation import read_with, user_path

VideoJob = RenderJob | ComposeJob
_log = logging.getLogger(__name__)


def run_video_jobs(jobs: Sequence[VideoJob], loader: WorldLoader, workers: int, gpus: Sequence[int]) -> dict[str, Any]:
    """Runs the jobs that are not done yet, and continues past failures. Returns counts, and each error by output."""
    errors: dict[str, str] = {}
    pending, completed = [], 0

    def fail(job: VideoJob, cause: str) -> None:
        errors[str(job.output)] = cause
        _log.warning("%s was not made: %s", job.output, cause)

    for job in jobs:
        try:
            if not job.is_done():
                pending.append(job)
        except (InputError, OSError) as error:
            fail(job, str(error))
    skipped = len(jobs) - len(pending) - len(errors)
    with video_pool(loader, workers, gpus) as pool:
        for job, future in [(job, pool.submit(run_video_job, job)) for job in pending]:
            if failure := future.exception():
                fail(job, _describe(failure))
            else:
                completed += 1
                _log.info("%d of %d: %s", completed, len(pending), job.output)
    return {"selected": len(jobs), "skipped": skipped, "completed": completed, "failed": len(errors), "errors": errors}


def video_pool(loader: WorldLoader, size: int, gpus: Sequence[int], niceness: int = 0) -> WorkerPool:
    """Workers for `run_video_job`. Each gets its own copy of `loader`, and they take the GPUs in turn."""
    return WorkerPool(size, setup=partial(_start_worker, loader, gpus), niceness=niceness)


def run_video_job(loader: WorldLoader, job: VideoJob) -> int:
    return job.run(loader)


def _start_worker(loader: WorldLoader, gpus: Sequence[int], index: int) -> AbstractContextManager[WorldLoader]:
    if gpus:
        loader.device = gpus[index % len(gpus)]
    return closing(loader)


def _describe(error: BaseException) -> str:
    if isinstance(error, WorkerDied):
        return f"the renderer's process ended with status {error.status}"
    return str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"


class _BatchRow(BaseModel, str_strip_whitespace=True, coerce_numbers_to_str=True):
    """A row of the manifest. The release accepts the second name of each pair too."""

    rollout_dir: PrintableText = Field(validation_alias=AliasChoices("rollout_dir", "source_rollout_dir"))
    episode_key: PrintableText | None = Field(None, validation_alias=AliasChoices("episode_key", "output_key"))
    trajectory_path: PrintableText | None = None


def read_batch_manifest(path: Path) -> list[tuple[Path, Path, Path | None]]:
    """Reads `render-batch --manifest`: each row's rollout, path under the output root, and trajectory file if any."""
    found = []
    for number, value in enumerate(read_with(path, "manifest", _parse_rows), 1):
        row = validated(_BatchRow, value, f"manifest {path}: row {number}")
        rollout = _resolve(row.rollout_dir, path)
        key = Path(row.episode_key) if row.episode_key else Path(*rollout.resolve().parts[1:][-2:])
        if key.is_absolute() or ".." in key.parts or not key.parts:
            raise InputError(f"manifest {path}: row {number}: episode_key: {str(key)!r} is not within the output root")
        found.append((rollout, key, _resolve(row.trajectory_path, path) if row.trajectory_path else None))
    for key, count in Counter(key for _, key, _ in found).items():
        if count > 1:
            raise InputError(f"manifest {path}: episode_key: {count} rows would write to {key}; give each its own")
    return found


def _resolve(name: str, manifest: Path) -> Path:
    """A relative path starts at the manifest's folder, or failing that at the working directory."""
    path = user_path(name)
    return path if path.exists() and not (manifest.parent / path).exists() else manifest.parent / path


def _parse_rows(data: bytes) -> list[Any]:
    """Accepts JSON Lines, a JSON list, or an object with the list under `jobs`."""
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
