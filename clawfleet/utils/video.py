"""Frames to an H.264 MP4 that appears whole or not at all."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import numpy as np

from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_file

PRESETS = ("ultrafast", "superfast", "veryfast", "faster", "fast", "medium", "slow", "slower", "veryslow", "placebo")


@dataclass(frozen=True, kw_only=True)
class Encoding:
    preset: str = "veryfast"
    crf: int = 20
    threads: int = 2

    def __post_init__(self) -> None:
        if self.preset not in PRESETS:
            raise InputError(f"--preset: expected one of {', '.join(PRESETS)}; found {self.preset!r}")
        if not 0 <= self.crf <= 51:
            raise InputError(f"--crf: expected a whole number from 0 to 51, found {self.crf}")


QUICK = Encoding()


def write_video(path: Path, frames: Iterable[np.ndarray], fps: float, encoding: Encoding = QUICK) -> None:
    """Frames are (height, width, 3) bytes, all of one size. An odd side grows by a pixel, as yuv420p requires."""
    with open_video(path, fps, encoding) as add:
        for frame in frames:
            add(frame)


@contextmanager
def open_video(path: Path, fps: float, encoding: Encoding = QUICK) -> Iterator[Callable[[np.ndarray], None]]:
    """Yields the function that adds a frame. After any exception, `path` is as it was."""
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
