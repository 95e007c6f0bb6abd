"""The ego image as it is sent to a model."""

import struct
import zlib

import numpy as np
from numba import njit

from clawfleet.engine.world.deflate import compress

_PAETH = 4


def encode_png(image: np.ndarray) -> bytes:
    """(height, width, 3) bytes. Pillow spends as long choosing a filter for each row as compressing, and gains 1%."""
    height, width, _ = image.shape
    padded = np.zeros((height + 1, width + 1, 3), np.uint8)
    padded[1:, 1:] = image
    rows = np.empty((height, 1 + 3 * width), np.uint8)
    _filter(padded.reshape(height + 1, -1), rows)
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB, not interlaced
    chunks = b"IHDR" + header, b"IDAT" + compress(rows.ravel()), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])


@njit(cache=True)
def _filter(padded: np.ndarray, rows: np.ndarray) -> None:
    """Each byte less the neighbour that best predicts it. `padded` has a black border above and to the left."""
    for y in range(len(rows)):
        above, here, out = padded[y], padded[y + 1], rows[y]
        out[0] = _PAETH
        for x in range(len(out) - 1):
            left, up, corner = np.int16(here[x]), np.int16(above[x + 3]), np.int16(above[x])
            to_left, to_up, to_corner = abs(up - corner), abs(left - corner), abs(left + up - 2 * corner)
            guess = left if to_left <= min(to_up, to_corner) else up if to_up <= to_corner else corner
            out[x + 1] = here[x + 3] - guess
