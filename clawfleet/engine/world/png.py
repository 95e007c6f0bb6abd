"""The ego image as it is sent to a model."""

import zlib
from io import BytesIO

import numpy as np
from PIL import Image


def encode_png(image: np.ndarray) -> bytes:
    buffer = BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    return buffer.getvalue()
