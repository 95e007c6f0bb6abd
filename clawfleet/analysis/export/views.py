"""Draws an episode's ego images again, since a journal keeps only their digests, and checks each one."""

import hashlib
import io
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image

from clawfleet.analysis.replay import StoredRollout, WorldLoader
from clawfleet.engine.agent.senses import with_senses
from clawfleet.engine.records import EpisodeLog
from clawfleet.engine.store.manifest import Settings
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.world.camera import EGO_FOV, CameraSettings
from clawfleet.engine.world.interface import View
from clawfleet.errors import InputError

# For journals with no digests. Another version of the JPEG library may move a thumbnail's pixels slightly.
_POSE_TOLERANCE_M = 1e-6
_THUMBNAIL_TOLERANCE = 1.0  # the mean difference, out of 255


class ReplayMismatch(InputError):
    """An episode cannot be reproduced here as its journal has it."""


def has_digests(log: EpisodeLog) -> bool:
    return all(view.png_sha256 for view in log.views[: len(log.steps)])


def redraw_views(loader: WorldLoader, output: Path, settings: Settings, log: EpisodeLog) -> Generator[View, None, None]:
    """The view that the agent got at each step, from the journal's motion simulated in a new world.

    Raises `ReplayMismatch` at the first image that is not the one that the agent saw.
    """
    rollout = StoredRollout(rollout_path(output, log.start.episode))
    try:
        _ = rollout.manifest
    except InputError as error:
        raise ReplayMismatch(f"{error.args[0].partition('; ')[0]}; --resume rebuilds the folder") from None
    setup, _ = loader.setup(rollout)  # a file that has changed matters only if an image does
    with closing(loader.world(rollout, setup)) as world:
        drawn = world.reset(log.start.initial_xb_world_75, _camera(settings)).view
        seen = with_senses(settings.observe, log.start.spawn, None)
        for step in log.steps:
            if problem := _difference(seen, drawn):
                raise ReplayMismatch(f"step {step.step}: {problem}")
            yield replace(seen, png=drawn.png, depth=drawn.depth)
            if step.move and step is not log.steps[-1]:
                drawn = world.step(step.move.chunk, render=True).view
                seen = with_senses(settings.observe, step.move.played, seen)


def _camera(settings: Settings) -> CameraSettings:
    size = (settings.camera_size[1], settings.camera_size[0]) if settings.camera_size else None
    return CameraSettings(size=size, fov=settings.camera_fov or EGO_FOV, depth="depth" in settings.observe)


def _difference(seen: View, drawn: View) -> str | None:
    advice = "export it with the processor, renderer and library versions that ran it"
    if seen.png_sha256:
        is_same = hashlib.sha256(drawn.png or b"").hexdigest() == seen.png_sha256
        return None if is_same else f"the image drawn again is not the one that the agent saw; {advice}"
    if not np.allclose(seen.body_points, drawn.body_points, rtol=0, atol=_POSE_TOLERANCE_M):
        return f"the body is not where the journal has it; {advice}"
    if seen.thumbnail and drawn.thumbnail and not _look_alike(seen.thumbnail, drawn.thumbnail):
        return f"the image drawn again does not match the journal's thumbnail; {advice}"
    return None


def _look_alike(*thumbnails: bytes) -> bool:
    try:
        a, b = (np.asarray(PIL.Image.open(io.BytesIO(each), formats=["JPEG"]), float) for each in thumbnails)
    except OSError:
        return False
    return a.shape == b.shape and bool(np.abs(a - b).mean() <= _THUMBNAIL_TOLERANCE)
