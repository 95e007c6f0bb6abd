"""The ego image as it is sent to a model."""

import struct
import zlib

import numpy as np
from isal import isal_zlib

_UP = 2  # the filter that subtracts the row above


def encode_png(image: np.ndarray) -> bytes:
    """(height, width, 3) bytes. Pillow at its quickest takes ten times as long, for 5% less."""
    height, width, _ = image.shape
    rows = np.insert(np.diff(image.reshape(height, -1), axis=0, prepend=np.uint8(0)), 0, _UP, axis=1)
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB, not interlaced
    chunks = b"IHDR" + header, b"IDAT" + isal_zlib.compress(rows.tobytes(), 2), b"IEND"
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"".join([b"\x89PNG\r\n\x1a\n", *framed])
