"""Makes a rollout's videos from its stored poses.

`RenderJob` writes the ego view and the outside view as two videos. `ComposeJob` writes one video, with both views above
the model's reasoning.
"""

import logging
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter1d, minimum_filter1d, uniform_filter1d
from scipy.spatial.transform import Rotation

from clawfleet.analysis.replay import StoredRollout, WorldLoader
from clawfleet.analysis.video.captions import BACKGROUND, WIDTH, Caption, draw_panel, panel_height, read_captions
from clawfleet.engine.release.assets import size_and_sha256
from clawfleet.engine.skeleton import FPS
from clawfleet.engine.store.trajectories import MANIFEST
from clawfleet.engine.world.frames import FRAME_SWAP
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import make_folder, replace_json
from clawfleet.utils.validation import read_object
from clawfleet.utils.video import Encoding, open_video, write_animation, write_video

Clearance = Callable[[np.ndarray, np.ndarray, float], np.ndarray]  # as `Playback.clearance`
Views = Generator[tuple[np.ndarray, ...], None, None]  # each frame's ego image and outside image

VIDEOS = ("ego.mp4", "exo.mp4")
COMPOSED = "full_ego_exo_reasoning.mp4"
RENDER_REPORT, _REPORT_VERSION = "render_report.json", 1
_VIEW_SIDE = WIDTH // 2
_log = logging.getLogger(__name__)

DISTANCE_M = 1.7  # from the outside camera to the body, where there is space
_CHEST_M = 0.3  # the camera looks at a point this far above the pelvis
_MARGIN_M = 0.15  # the gap between the camera and an obstacle behind it
_SPREAD = 0.06  # radians between a line of sight and the four rays cast around it
_KEY_INTERVAL = 8  # frames between choices of the camera's direction
_EASE_FRAMES = 13  # the window over which the camera's distance is smoothed; must be odd
_BEARINGS, _PITCHES = (
    grid.ravel() for grid in np.meshgrid(np.linspace(0, 2 * np.pi, 16, endpoint=False), np.radians([20, 50]))
)


@dataclass(frozen=True, kw_only=True)
class RenderJob:
    """Draws `ego.mp4` and `exo.mp4`, and records in a report which poses they show."""

    rollout: Path
    output: Path  # a folder
    encoding: Encoding
    trajectory: Path | None = None  # poses to draw in place of the rollout's own
    force: bool = False
    for_run: bool = False  # as for `run --video`: include the reset frame, and write no report
    progress_every: int = 0  # frames between log lines; 0 for none

    def is_done(self) -> bool:
        """Whether the videos exist. Raises if they show other poses, which only `force` may replace."""
        if self.force or not has_videos(self.output):
            return False
        rollout = StoredRollout(self.rollout, self.trajectory)
        if not self.for_run and not _rendered_from(self.output, rollout.after.path):
            raise InputError(f"output {self.output}: holds videos drawn from other poses; add --force to replace them")
        return True

    def run(self, loader: WorldLoader) -> int:
        """Returns the number of frames."""
        began, rollout = time.monotonic(), StoredRollout(self.rollout, self.trajectory)
        # Like the release, `render` leaves the reset out. An episode that stopped at once has nothing else to show.
        first = int(not self.for_run and len(rollout.poses.transl) > 1)
        count = len(rollout.poses.transl) - first
        with ExitStack() as stack:
            views = stack.enter_context(closing(draw_views(rollout, loader, first)))
            opening = next(views)  # drawn before the folder is made, so that a bad rollout leaves none
            paths = [_prepare_output(self.output / name) for name in VIDEOS]
            adders = [stack.enter_context(open_video(path, FPS, self.encoding)) for path in paths]
            for done, images in enumerate(chain([opening], views), 1):
                for add, image in zip(adders, images, strict=True):
                    add(image)
                if self.progress_every and done % self.progress_every == 0:
                    _log.info("%d of %d frames", done, count)
            report = {
                "version": _REPORT_VERSION,
                "rollout_dir": str(self.rollout.resolve()),
                "trajectory_path": str(rollout.after.path.resolve()),
                "trajectory_sha256": size_and_sha256(rollout.after.path)[1],
                "frames": count,
                "fps": FPS,
                "preset": self.encoding.preset,
                "crf": self.encoding.crf,
                "seconds": round(time.monotonic() - began, 2),
            }
            # Remove the old videos before writing the report. The new ones appear after it, when the stack closes,
            # so a crash never leaves videos beside a report that describes others.
            for path in paths:
                path.unlink(missing_ok=True)
            if not self.for_run:
                replace_json(self.output / RENDER_REPORT, report)
        return count


@dataclass(frozen=True, kw_only=True)
class ComposeJob:
    """Writes the captioned video. It reuses rendered views if there are any, and draws them otherwise."""

    rollout: Path  # a rollout, or a folder that `render` wrote
    output: Path  # a file
    encoding: Encoding
    force: bool = False
    hold_s: float = 0.0  # the pause at each decision

    def __post_init__(self) -> None:
        if self.output.suffix.lower() not in (".mp4", ".webp"):
            raise InputError(f"--output: expected a file name that ends in .mp4 or .webp, found {self.output}")

    def is_done(self) -> bool:
        return not self.force and _has_content(self.output)

    def run(self, loader: WorldLoader) -> int:
        """Returns the number of frames."""
        rollout, videos = _find_sources(self.rollout)
        if self.output.is_dir() or any(self.output.resolve() == (videos / name).resolve() for name in VIDEOS):
            raise InputError(f"output {self.output}: is a folder, or one of the two views; name another file")
        captions, total = read_captions(rollout), int(rollout.starts[-1])
        with closing(_decode_views(videos, total) if has_videos(videos) else draw_views(rollout, loader)) as views:
            rest = _compose_frames(rollout, captions, views, round(self.hold_s * FPS))
            frames = chain([next(rest)], rest)  # drawn before the folder is made, so that a bad rollout leaves none
            if _prepare_output(self.output).suffix.lower() == ".webp":
                return write_animation(self.output, frames, FPS)
            return write_video(self.output, frames, FPS, self.encoding)


def draw_views(rollout: StoredRollout, loader: WorldLoader, first: int = 0) -> Views:
    """The ego and the outside image of each frame from `first` on. Frame 0 is the reset."""
    setup, changed = loader.setup(rollout)
    for path in changed:
        _log.warning("%s: %s has changed since the run", rollout.folder, path)
    with loader.playback(rollout, setup) as playback:
        x, _, z = (FRAME_SWAP * Rotation.from_rotvec(rollout.poses.global_orient)).apply([0, 0, 1]).T
        eyes, targets = chase_camera(playback.roots, np.arctan2(x, z), playback.clearance)
        for frame in range(first, len(eyes)):
            yield playback.views(frame, eyes[frame], targets[frame])


def has_videos(folder: Path) -> bool:
    return all(_has_content(folder / name) for name in VIDEOS)


def _has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _rendered_from(folder: Path, poses: Path) -> bool:
    """Whether the folder's videos show `poses`. The release identifies that file by its path, size and time."""
    report = _read_report(folder) if (folder / RENDER_REPORT).exists() else {}
    stat = poses.stat()
    identity = {"path": str(poses.resolve()), "size_bytes": stat.st_size, "mtime_ns": stat.st_mtime_ns}
    return report.get("source_trajectory") == identity or report.get("trajectory_sha256") == size_and_sha256(poses)[1]


def _read_report(folder: Path) -> dict[str, Any]:
    """A report that the release wrote has no version."""
    report = read_object(folder / RENDER_REPORT, "render report")
    if (version := report.get("version", _REPORT_VERSION)) != _REPORT_VERSION:
        raise InputError(f"render report {folder / RENDER_REPORT}: {unknown_version(version, _REPORT_VERSION)}")
    return report


def _prepare_output(path: Path) -> Path:
    """Creates the file's folder, and removes any drafts of the file that killed processes left."""
    make_folder(path.parent, "output")
    for other in path.parent.glob(".*.draft"):
        with suppress(ValueError, OverflowError):
            if not psutil.pid_exists(int(other.name.removeprefix(f".{path.name}.").removesuffix(".draft"))):
                other.unlink(missing_ok=True)
    return path


def _find_sources(folder: Path) -> tuple[StoredRollout, Path]:
    """The rollout, and the folder that holds its two rendered videos if it has any."""
    if (folder / RENDER_REPORT).exists() and not (folder / MANIFEST).exists():
        report = _read_report(folder)
        origin = report.get("rollout_dir", report.get("source_rollout_dir"))  # the release uses the second key
        if not isinstance(origin, str) or "\0" in origin:
            raise InputError(f"render report {folder / RENDER_REPORT}: rollout_dir: expected a path")
        rollout, videos = StoredRollout(Path(origin)), folder
    else:
        rollout, videos = StoredRollout(folder), folder if has_videos(folder) else folder / "rendered"
    _ = rollout.manifest  # raises if the folder is not a rollout
    return rollout, videos


def _compose_frames(rollout: StoredRollout, captions: list[Caption], views: Views, hold: int) -> Iterator[np.ndarray]:
    """A decision's caption appears with the image that the model saw, and stays while its motion plays."""
    episode, height = rollout.manifest.episode, panel_height(captions)
    title = f"{episode.scene_label} · episode {episode.episode_id} · {episode.object_category.replace('_', ' ')}"
    step_at = dict(zip(rollout.starts.tolist(), range(len(captions)), strict=False))
    for frame, images in enumerate(views):
        if (step := step_at.get(frame)) is not None:
            text = draw_panel(captions[step], f"Step {step}", title, height)
        picture = np.vstack([np.hstack([_fit_view(image) for image in images]), text])
        yield from [picture] * (1 + hold * (step is not None))
    yield from [picture] * FPS  # hold for a second, or a Stop's reasoning would last one frame


def _fit_view(image: np.ndarray) -> np.ndarray:
    size = _VIEW_SIDE, _VIEW_SIDE
    if image.shape[:2] == size:
        return image
    return np.asarray(ImageOps.pad(Image.fromarray(image), size, Image.Resampling.BILINEAR, BACKGROUND))


def _decode_views(folder: Path, total: int) -> Views:
    """Reads the two rendered videos, starting with the reset frame."""
    ego, outside = (_decode(folder / name, total) for name in VIDEOS)
    with closing(ego), closing(outside):
        yield from zip(ego, outside, strict=True)


def _decode(path: Path, total: int) -> Generator[np.ndarray, None, None]:
    """Yields `total` + 1 frames. If the video lacks the reset frame, its first frame is repeated."""

    def error(cause: object) -> InputError:
        return InputError(f"video {path}: {cause}; delete it, or render it again with --force")

    try:
        # The format is fixed, because a file in another one could make FFmpeg read other files or hosts.
        with av.open(str(path.absolute()), format="mp4") as container:
            count, done = container.streams.video[0].frames if container.streams.video else 0, 0
            if not count or count - total not in (0, 1):
                raise error(f"has {count} frames, but the rollout has {total}")
            for done, frame in enumerate(container.decode(video=0), 1):
                yield from [frame.to_ndarray(format="rgb24")] * (2 if done == 1 and count == total else 1)
    except av.FFmpegError as failure:
        raise error(failure.strerror) from None
    if done != count:
        raise error(f"ends after {done} of its {count} frames")


# The outside camera


def chase_camera(roots: np.ndarray, headings: np.ndarray, clearance: Clearance) -> tuple[np.ndarray, np.ndarray]:
    """The outside camera's eye and target for each frame, with no fixed obstacle between them.

    The camera stays behind the body where there is space, and moves beside or above it otherwise. The whole path is
    known in advance, so it moves before a wall hides the body.
    """
    targets = roots.astype(float)
    targets[:, 1] = gaussian_filter1d(targets[:, 1], 3, mode="nearest") + _CHEST_M  # smooths out the strides
    frames = np.arange(len(roots))
    keys = frames[::_KEY_INTERVAL]
    space = np.array([_free_distance(targets[key], _BEARINGS, _PITCHES, clearance) for key in keys])
    chosen = _cheapest_path(space, headings[keys])
    bearings, pitches = (
        gaussian_filter1d(np.interp(frames, keys, angles), _KEY_INTERVAL, mode="nearest")
        for angles in (np.unwrap(_BEARINGS[chosen]), _PITCHES[chosen])
    )
    free = np.concatenate([_free_distance(targets[at], bearings[[at]], pitches[[at]], clearance) for at in frames])
    # The mean of the minima over one window never exceeds a frame's own free distance.
    distances = uniform_filter1d(minimum_filter1d(free, _EASE_FRAMES, mode="nearest"), _EASE_FRAMES, mode="nearest")
    return targets + distances[:, None] * _directions(bearings, pitches), targets


def _free_distance(target: np.ndarray, bearings: np.ndarray, pitches: np.ndarray, clearance: Clearance) -> np.ndarray:
    """How far back the camera can stand in each direction."""
    across, up = _SPREAD * np.array([[0, 1, 1, -1, -1], [0, 1, -1, 1, -1]])
    rays = _directions(bearings[:, None] + across, pitches[:, None] + up)
    free = clearance(target, rays.reshape(-1, 3), DISTANCE_M + _MARGIN_M).reshape(len(bearings), -1).min(axis=1)
    return np.maximum(free - _MARGIN_M, np.maximum(free / 2, 1e-3))


def _cheapest_path(space: np.ndarray, headings: np.ndarray) -> np.ndarray:
    """Chooses a direction for each key frame with the Viterbi algorithm.

    Lack of space costs most, then swinging between directions, then not being behind the body.
    """
    costs = 12 * (1 - space / DISTANCE_M) ** 2 + 0.5 * (1 + np.cos(_BEARINGS - headings[:, None])) + 1.5 * _PITCHES
    swings = 5 * (np.angle(np.exp(1j * (_BEARINGS[:, None] - _BEARINGS))) ** 2 + (_PITCHES[:, None] - _PITCHES) ** 2)
    totals, origins = costs[0], []
    for row in costs[1:]:
        options = totals + swings
        origins.append(options.argmin(axis=1))
        totals = options.min(axis=1) + row
    path = [totals.argmin()]
    for origin in reversed(origins):
        path.append(origin[path[-1]])
    return np.array(path[::-1])


def _directions(bearings: np.ndarray, pitches: np.ndarray) -> np.ndarray:
    return np.stack([np.sin(bearings) * np.cos(pitches), np.sin(pitches), np.cos(bearings) * np.cos(pitches)], axis=-1)
