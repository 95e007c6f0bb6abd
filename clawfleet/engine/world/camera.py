"""Pinhole cameras, the body's ego camera, and the encoding of its images."""

import hashlib
import io
import math
import struct
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
from isal import isal_zlib
from numpy.typing import ArrayLike
from PIL import Image

EGO_SIZE = 448  # pixels on a side
EGO_FOV = 90.0  # horizontal, degrees
MAX_DEPTH_M = 100.0  # the depth of a pixel that shows nothing

_PNG_UP_FILTER = 2  # subtracts the row above
_THUMBNAIL_SIZE, _THUMBNAIL_QUALITY = 224, 60


@dataclass(frozen=True, kw_only=True)
class CameraSettings:
    """How an episode's ego camera differs from the paper's."""

    size: tuple[int, int] | None = None  # height and width; None is the world's own
    fov: float = EGO_FOV
    depth: bool = False  # whether a depth map is rendered too
    thumbnail: bool = True

    def paper_pixels(self, count: int, paper_width: int) -> int:
        """Converts a count of pixels to the paper's camera, so that FindSR's threshold means the same apparent size."""
        width = self.size[1] if self.size else paper_width
        scale = math.tan(math.radians(self.fov) / 2) / math.tan(math.radians(EGO_FOV) / 2) * paper_width / width
        return round(count * scale**2)


PAPER_CAMERA = CameraSettings()


@dataclass(frozen=True, kw_only=True)
class Camera:
    eye: ArrayLike
    target: ArrayLike
    up: ArrayLike = (0.0, 1.0, 0.0)  # must not be parallel to the line of sight
    width: int = EGO_SIZE
    height: int = EGO_SIZE
    fov: float = EGO_FOV

    @property
    def matrix(self) -> np.ndarray:
        """(4, 4), camera to world. The camera looks along its -z."""
        back = np.subtract(self.eye, self.target, dtype=float)
        right = np.cross(np.asarray(self.up, float), back)
        if not np.linalg.norm(right) > 0:
            raise ValueError("a camera needs a line of sight that is not parallel to its up vector")
        axes = np.column_stack([right, np.cross(back, right), back])
        matrix = np.eye(4)
        matrix[:3, :3] = axes / np.linalg.norm(axes, axis=0)
        matrix[:3, 3] = self.eye
        return matrix


def ego_camera(
    left_eye: np.ndarray, right_eye: np.ndarray, head_rotation: np.ndarray, settings: CameraSettings = PAPER_CAMERA
) -> Camera:
    """The camera just ahead of the eyes, pitched 33.7° below the head's forward axis."""
    up, forward = head_rotation[:, 1], head_rotation[:, 2]
    eye = (left_eye + right_eye) / 2 + 0.02 * forward
    height, width = settings.size or (EGO_SIZE, EGO_SIZE)
    return Camera(eye=eye, target=eye + 0.6 * forward - 0.4 * up, up=up, width=width, height=height, fov=settings.fov)


def encode_view(image: np.ndarray, camera: CameraSettings) -> dict[str, Any]:
    """The fields of a `View` that hold its ego image."""
    png, thumbnail = encode_png(image), encode_thumbnail(image) if camera.thumbnail else None
    return {"png": png, "png_sha256": hashlib.sha256(png).hexdigest(), "thumbnail": thumbnail}


def encode_png(image: np.ndarray) -> bytes:
    """Encodes (height, width, 3) bytes for a model. Pillow's fastest takes ten times as long, to save 5% in size."""
    height, width, _ = image.shape
    rows = np.insert(np.diff(image.reshape(height, -1), axis=0, prepend=np.uint8(0)), 0, _PNG_UP_FILTER, axis=1)
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB, not interlaced
    chunks = b"IHDR" + header, b"IDAT" + isal_zlib.compress(rows.tobytes(), 2), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])


def encode_thumbnail(image: np.ndarray, side: int = _THUMBNAIL_SIZE) -> bytes:
    """Encodes (height, width, 3) bytes as a small JPEG for the report. No model sees it.

    The image shrinks by a whole factor, which is much cheaper than resampling.
    """
    file = io.BytesIO()
    small = Image.fromarray(image).reduce(math.ceil(max(image.shape[:2]) / side))
    small.save(file, "JPEG", quality=_THUMBNAIL_QUALITY, optimize=True)
    return file.getvalue()
