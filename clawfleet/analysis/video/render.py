"""A rollout's ego and outside videos, from its stored poses.

The outside camera: behind the body where there is room, beside or above it where there is not.

The whole path is known, so the camera moves aside before a wall comes between, and not after.

One video of a rollout: the ego view, the outside view, and the model's reasoning under them.

Frames to a small looping WebP, which a README or a chat shows in place.
"""

import logging
import os
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import av
import numpy as np
import psutil
from PIL import Image, ImageOps
from scipy.ndimage import gaussian_filter1d, minimum_filter1d, uniform_filter1d
from scipy.spatial.transform import Rotation

from clawfleet.analysis.replay import StoredRollout, WorldLoader
from clawfleet.analysis.video import captions as panel
from clawfleet.analysis.video.captions import Caption, read_captions
from clawfleet.engine.release.assets import size_and_sha256
from clawfleet.engine.skeleton import FPS
from clawfleet.engine.store.trajectories import MANIFEST
from clawfleet.engine.world.frames import FRAME_SWAP
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import atomic_file, replace_json
from clawfleet.utils.validation import read_object
from clawfleet.utils.video import Encoding, open_video

Clearance = Callable[[np.ndarray, np.ndarray, float], np.ndarray]  # as `Playback.clearance`

DISTANCE_M = 1.7
_CHEST_M = 0.3  # above the pelvis
_MARGIN_M = 0.15  # kept from whatever is behind the camera
_SPREAD = 0.06  # radians, of the rays around a line of sight
_STRIDE = 8  # frames between choices of a side
_EASE = 13  # frames, odd, over which the distance changes
_BEARINGS, _PITCHES = (
    grid.ravel() for grid in np.meshgrid(np.linspace(0, 2 * np.pi, 16, endpoint=False), np.radians([20, 50]))
)


def chase_camera(roots: np.ndarray, headings: np.ndarray, clearance: Clearance) -> tuple[np.ndarray, np.ndarray]:
    """Each frame's eye and target. No fixed thing lies between the two."""
    targets = roots.astype(float)
    targets[:, 1] = gaussian_filter1d(targets[:, 1], 3, mode="nearest") + _CHEST_M  # without the bob of each stride
    frames = np.arange(len(roots))
    keys = frames[::_STRIDE]
    room = np.array([_room(targets[key], _BEARINGS, _PITCHES, clearance) for key in keys])
    chosen = _cheapest_path(room, headings[keys])
    bearings, pitches = (
        gaussian_filter1d(np.interp(frames, keys, angles), _STRIDE, mode="nearest")
        for angles in (np.unwrap(_BEARINGS[chosen]), _PITCHES[chosen])
    )
    free = np.concatenate([_room(targets[at], bearings[[at]], pitches[[at]], clearance) for at in frames])
    # A mean of minima over the same window is never more than any frame's own room.
    distances = uniform_filter1d(minimum_filter1d(free, _EASE, mode="nearest"), _EASE, mode="nearest")
    return targets + distances[:, None] * _directions(bearings, pitches), targets


def _room(target: np.ndarray, bearings: np.ndarray, pitches: np.ndarray, clearance: Clearance) -> np.ndarray:
    """How far back the camera can stand in each direction."""
    across, up = _SPREAD * np.array([[0, 1, 1, -1, -1], [0, 1, -1, 1, -1]])
    rays = _directions(bearings[:, None] + across, pitches[:, None] + up)
    free = clearance(target, rays.reshape(-1, 3), DISTANCE_M + _MARGIN_M).reshape(len(bearings), -1).min(axis=1)
    return np.maximum(free - _MARGIN_M, np.maximum(free / 2, 1e-3))


def _cheapest_path(room: np.ndarray, headings: np.ndarray) -> np.ndarray:
    """A direction for each row, by Viterbi's rule. Being cramped costs most, then swinging, then not being behind."""
    costs = 12 * (1 - room / DISTANCE_M) ** 2 + 0.5 * (1 + np.cos(_BEARINGS - headings[:, None])) + 1.5 * _PITCHES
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


VIDEOS = ("ego.mp4", "exo.mp4")
RENDER_REPORT, REPORT_VERSION = "render_report.json", 1
Views = Generator[tuple[np.ndarray, ...], None, None]
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RenderJob:
    """A task for a worker."""

    rollout: Path
    output: Path  # a folder
    encoding: Encoding
    trajectory: Path | None = None
    force: bool = False
    of_run: bool = False  # as `run --video` has them: from the reset frame on, and with no report
    progress_every: int = 0

    def is_done(self) -> bool:
        """Raises rather than replace the videos of other poses unasked."""
        if self.force or not has_videos(self.output):
            return False
        if not self.of_run and not _came_from(self.output, StoredRollout(self.rollout, self.trajectory).after.path):
            raise InputError(f"output {self.output}: holds videos of another origin; add --force to replace them")
        return True

    def run(self, venues: WorldLoader) -> int:
        """Returns the number of frames."""
        began, rollout = time.monotonic(), StoredRollout(self.rollout, self.trajectory)
        # Like the release, `render` leaves the reset out. An episode that stopped at once has nothing else to show.
        first = int(not self.of_run and len(rollout.poses.transl) > 1)
        count = len(rollout.poses.transl) - first
        with ExitStack() as stack:
            adders: list[Callable[[np.ndarray], None]] = []
            for done, images in enumerate(stack.enter_context(closing(draw_views(rollout, venues, first))), 1):
                if not adders:  # only now, so that a bad rollout leaves no folder
                    paths = [prepare_output(self.output / name) for name in VIDEOS]
                    adders = [stack.enter_context(open_video(path, FPS, self.encoding)) for path in paths]
                for add, image in zip(adders, images, strict=True):
                    add(image)
                if self.progress_every and done % self.progress_every == 0:
                    _log.info("%d of %d frames", done, count)
            report = {
                "version": REPORT_VERSION,
                "rollout_dir": str(self.rollout.resolve()),
                "trajectory_path": str(rollout.after.path.resolve()),
                "trajectory_sha256": size_and_sha256(rollout.after.path)[1],
                "frames": count,
                "fps": FPS,
                "preset": self.encoding.preset,
                "crf": self.encoding.crf,
                "seconds": round(time.monotonic() - began, 2),
            }
            # Older videos go, then the report comes, then the videos: a crash leaves none under another's report.
            for path in paths:
                path.unlink(missing_ok=True)
            if not self.of_run:
                replace_json(self.output / RENDER_REPORT, report)
        return count


def draw_views(rollout: StoredRollout, venues: WorldLoader, first: int = 0) -> Views:
    """The ego and the outside image of each frame from `first` on. Frame 0 is the reset."""
    setup, changed = venues.setup(rollout)
    for path in changed:
        _log.warning("%s: %s has changed since the run", rollout.folder, path)
    with venues.playback(rollout, setup) as playback:
        x, _, z = (FRAME_SWAP * Rotation.from_rotvec(rollout.poses.global_orient)).apply([0, 0, 1]).T
        eyes, targets = chase_camera(playback.roots, np.arctan2(x, z), playback.clearance)
        for frame in range(first, len(eyes)):
            yield playback.views(frame, eyes[frame], targets[frame])


def _came_from(folder: Path, poses: Path) -> bool:
    """The release's report knows a file by its path, size and time."""
    report = read_report(folder) if (folder / RENDER_REPORT).exists() else {}
    stat = poses.stat()
    theirs = {"path": str(poses.resolve()), "size_bytes": stat.st_size, "mtime_ns": stat.st_mtime_ns}
    return report.get("source_trajectory") == theirs or report.get("trajectory_sha256") == size_and_sha256(poses)[1]


def has_videos(folder: Path) -> bool:
    return all(has_content(folder / name) for name in VIDEOS)


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def read_report(folder: Path) -> dict[str, Any]:
    """The release's own has no version."""
    report = read_object(folder / RENDER_REPORT, "render report")
    if (version := report.get("version", REPORT_VERSION)) != REPORT_VERSION:
        raise InputError(f"render report {folder / RENDER_REPORT}: {unknown_version(version, REPORT_VERSION)}")
    return report


def prepare_output(path: Path) -> Path:
    """Makes its folder, and removes the drafts that killed processes left of it."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = "is a file, not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"output {path.parent}: {cause}") from None
    for other in path.parent.glob(".*.draft"):
        with suppress(ValueError, OverflowError):
            if not psutil.pid_exists(int(other.name.removeprefix(f".{path.name}.").removesuffix(".draft"))):
                other.unlink(missing_ok=True)
    return path


_EVERY, _WIDTH, _QUALITY = 3, 640, 52


def write_animation(path: Path, frames: Iterable[np.ndarray]) -> int:
    """Keeps every third frame, and returns how many that is."""
    with atomic_file(path) as draft, av.open(os.fspath(draft), "w", "webp", options={"loop": "0"}) as container:
        # libwebp_anim would keep blocks from frame to frame, which smears the walls.
        stream = container.add_stream("libwebp", FPS // _EVERY, {"quality": str(_QUALITY)})
        for count, frame in enumerate(islice(frames, 0, None, _EVERY), 1):
            if count == 1:
                height, width = frame.shape[:2]
                stream.width, stream.height, stream.pix_fmt = _WIDTH, height * _WIDTH // width // 2 * 2, "yuv420p"
            image = av.VideoFrame.from_ndarray(frame, "rgb24")
            container.mux(stream.encode(image.reformat(stream.width, stream.height, "yuv420p", interpolation="AREA")))
        container.mux(stream.encode())
    return count


COMPOSED = "full_ego_exo_reasoning.mp4"
_SIDE = panel.WIDTH // 2


@dataclass(frozen=True, kw_only=True)
class ComposeJob:
    """A task for a worker."""

    rollout: Path  # or a folder that `render` wrote
    output: Path  # a file
    encoding: Encoding
    force: bool = False
    hold_s: float = 0.0  # at each decision

    def __post_init__(self) -> None:
        if self.output.suffix.lower() not in (".mp4", ".webp"):
            raise InputError(f"--output: expected a file name that ends in .mp4 or .webp, found {self.output}")

    def is_done(self) -> bool:
        return not self.force and has_content(self.output)

    def run(self, venues: WorldLoader) -> int:
        """Returns the number of frames."""
        rollout, videos = _sources(self.rollout)
        if self.output.is_dir() or any(self.output.resolve() == (videos / name).resolve() for name in VIDEOS):
            raise InputError(f"output {self.output}: is a folder, or one of the two views; name another file")
        captions, total = read_captions(rollout), int(rollout.starts[-1])
        with closing(_decoded(videos, total) if has_videos(videos) else draw_views(rollout, venues)) as views:
            rest = _composed(rollout, captions, views, round(self.hold_s * FPS))
            frames = chain([next(rest)], rest)  # a bad rollout leaves no folder
            if prepare_output(self.output).suffix.lower() == ".webp":
                return write_animation(self.output, frames)
            count = 0
            with open_video(self.output, FPS, self.encoding) as add:
                for frame in frames:
                    add(frame)
                    count += 1
            return count


def _sources(folder: Path) -> tuple[StoredRollout, Path]:
    """The rollout, and where its two videos are if it has any."""
    if (folder / RENDER_REPORT).exists() and not (folder / MANIFEST).exists():
        report = read_report(folder)
        origin = report.get("rollout_dir", report.get("source_rollout_dir"))  # the second is the release's
        if not isinstance(origin, str) or "\0" in origin:
            raise InputError(f"render report {folder / RENDER_REPORT}: rollout_dir: expected a path")
        rollout, videos = StoredRollout(Path(origin)), folder
    else:
        rollout, videos = StoredRollout(folder), folder if has_videos(folder) else folder / "rendered"
    _ = rollout.manifest
    return rollout, videos


def _composed(rollout: StoredRollout, captions: list[Caption], views: Views, hold: int) -> Iterator[np.ndarray]:
    """A decision's text appears with the image that it was made on, and stays while its motion plays."""
    episode, height = rollout.manifest.episode, panel.height_for(captions)
    title = f"{episode.scene_label} · episode {episode.episode_id} · {episode.object_category.replace('_', ' ')}"
    step_at = dict(zip(rollout.starts.tolist(), range(len(captions)), strict=False))
    for frame, images in enumerate(views):
        if (step := step_at.get(frame)) is not None:
            text = panel.draw_panel(captions[step], f"Step {step}", title, height)
        picture = np.vstack([np.hstack([_fitted(image) for image in images]), text])
        yield from [picture] * (1 + hold * (step is not None))
    yield from [picture] * FPS  # or a Stop's reasoning would last one frame


def _fitted(image: np.ndarray) -> np.ndarray:
    if image.shape[:2] == (_SIDE, _SIDE):
        return image
    return np.asarray(ImageOps.pad(Image.fromarray(image), (_SIDE, _SIDE), Image.Resampling.BILINEAR, panel.BACKGROUND))


def _decoded(folder: Path, total: int) -> Views:
    """From the reset on. Where the videos lack that frame, their first stands in for it."""
    with ExitStack() as stack:
        streams = [stack.enter_context(_frames(folder / name, total)) for name in VIDEOS]
        yield from zip(*streams, strict=True)


@contextmanager
def _frames(path: Path, total: int) -> Iterator[Iterator[np.ndarray]]:
    def refusal(cause: object) -> InputError:
        return InputError(f"video {path}: {cause}; delete it, or render it again with --force")

    def decode(count: int) -> Iterator[np.ndarray]:
        done = 0
        try:
            for done, frame in enumerate(container.decode(video=0), 1):
                yield from [frame.to_ndarray(format="rgb24")] * (2 if done == 1 and count == total else 1)
        except av.FFmpegError as error:
            raise refusal(error.strerror) from None
        if done != count:
            raise refusal(f"ends after {done} of its {count} frames")

    try:
        container = av.open(str(path.absolute()), format="mp4")  # another format could name files or hosts to read
    except av.FFmpegError as error:
        raise refusal(error.strerror) from None
    with container:
        count = container.streams.video[0].frames if container.streams.video else 0
        if not count or count - total not in (0, 1):
            raise refusal(f"has {count} frames, but the rollout has {total}")
        yield decode(count)
