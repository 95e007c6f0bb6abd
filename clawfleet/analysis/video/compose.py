"""One video of a rollout: the ego view, the outside view, and the model's reasoning under them.

Frames to a small looping WebP, which a README or a chat shows in place.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

from clawfleet.analysis.replay import StoredRollout, WorldLoader
from clawfleet.analysis.video import captions as panel
from clawfleet.analysis.video.captions import Caption, read_captions
from clawfleet.analysis.video.render import (
    RENDER_REPORT,
    VIDEOS,
    Views,
    draw_views,
    has_content,
    has_videos,
    prepare_output,
    read_report,
)
from clawfleet.engine.skeleton import FPS
from clawfleet.engine.store.trajectories import MANIFEST
from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_file
from clawfleet.utils.video import Encoding, open_video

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
