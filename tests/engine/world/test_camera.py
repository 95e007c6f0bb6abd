from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from clawfleet.engine.world.camera import encode_png


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (7, 1), (33, 70)])
def test_a_png_is_lossless(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 4), np.uint8)[::-1, :, :3]  # strided, as Habitat's are
    Image.open(BytesIO(encode_png(image))).verify()
    np.testing.assert_array_equal(Image.open(BytesIO(encode_png(image))), image)
