"""Writes frames to a video file, atomically. Frames are (height, width, 3) arrays of bytes, all of one size."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path

import av
import numpy as np

from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_file

PRESETS = ("ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower", "veryslow", "placebo")
_WEBP_STRIDE, _WEBP_WIDTH, _WEBP_QUALITY = 3, 640, 52


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """The settings of x264."""

    preset: str = "veryfast"
    crf: int = 20
    threads: int = 2

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise InputError(f"--preset: expected one of {', '.join(PRESETS)}; found {self.preset!r}")
        if not 0 <= self.crf <= 51:
            raise InputError(f"--crf: expected a whole number from 0 to 51, found {self.crf}")


_DEFAULT = Encoding()


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float, encoding: Encoding = _DEFAULT) -> int:
    """Writes an H.264 MP4, and returns the number of frames."""
    with open_video(path, fps, encoding) as add:
        return len([*map(add, frames)])


@contextmanager
def open_video(path: Path, fps: float, encoding: Encoding = _DEFAULT) -> Iterator[Callable[[np.ndarray], None]]:
    """Opens an H.264 MP4, and yields the function that adds a frame. After an exception, `path` is unchanged.

    An odd width or height grows by one pixel, as yuv420p requires.
    """
    shape: tuple[int, ...] = ()

    def add(frame: np.ndarray) -> None:
        nonlocal shape
        height, width = frame.shape[:2]
        if not shape:
            shape, stream.height, stream.width = (height, width, 3), height + height % 2, width + width % 2
        if frame.shape != shape or frame.dtype != np.uint8:
            raise ValueError(f"expected a frame of {shape} bytes, found {frame.shape} {frame.dtype}")
        if height % 2 or width % 2:
            frame = np.pad(frame, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))

    with (
        atomic_file(path) as draft,
        av.open(os.fspath(draft), "w", "mp4", options={"movflags": "+faststart"}) as container,
    ):
        options = {"preset": encoding.preset, "crf": str(encoding.crf), "threads": str(encoding.threads)}
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        stream.pix_fmt = "yuv420p"
        yield add
        if not shape:
            raise ValueError(f"video {path}: there are no frames")
        container.mux(stream.encode())


def write_animation(path: Path, frames: Iterable[np.ndarray], fps: int) -> int:
    """Writes every third frame to a small looping WebP, as a README can show inline. Returns the number written."""
    with atomic_file(path) as draft, av.open(os.fspath(draft), "w", "webp", options={"loop": "0"}) as container:
        # libwebp_anim would reuse blocks from frame to frame, which smears the walls.
        stream = container.add_stream("libwebp", fps // _WEBP_STRIDE, {"quality": str(_WEBP_QUALITY)})
        for count, frame in enumerate(islice(frames, 0, None, _WEBP_STRIDE), 1):
            if count == 1:
                height = frame.shape[0] * _WEBP_WIDTH // frame.shape[1] // 2 * 2
                stream.width, stream.height, stream.pix_fmt = _WEBP_WIDTH, height, "yuv420p"
            image = av.VideoFrame.from_ndarray(frame, "rgb24")
            container.mux(stream.encode(image.reformat(stream.width, stream.height, "yuv420p", interpolation="AREA")))
        container.mux(stream.encode())
    return count
