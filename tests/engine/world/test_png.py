import zlib
from io import BytesIO

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from clawfleet.engine.world.deflate import compress
from clawfleet.engine.world.png import encode_png
from tests.engine.world.recorded import FOLDER

RANDOM = np.random.default_rng(0)
FIBONACCI = np.round(1.618 ** np.arange(27)).astype(int)  # counts that make Huffman's tree deepest


@settings(deadline=None)
@given(st.lists(st.tuples(st.integers(0, 255), st.integers(1, 4) | st.integers(1, 600)), min_size=1))
def test_zlib_unpacks_any_runs(runs):
    data = np.repeat(*np.transpose(runs)).astype(np.uint8)
    assert zlib.decompress(compress(data)) == data.tobytes()


@pytest.mark.parametrize(
    "data",
    [
        np.repeat(np.arange(600) % 2, np.arange(1, 601)),
        RANDOM.integers(0, 256, 100_000),
        RANDOM.permutation(np.repeat(np.arange(27), FIBONACCI)),
    ],
    ids=["every length of run", "noise", "rare bytes"],
)
def test_zlib_unpacks_extreme_data(data):
    data = data.astype(np.uint8)
    assert zlib.decompress(compress(data)) == data.tobytes()


@pytest.mark.parametrize("shape", [(1, 1), (1, 7), (7, 1), (33, 70)])
@pytest.mark.parametrize("levels", [3, 256])  # few levels make the filter's ties
def test_a_png_is_lossless(shape, levels):
    image = RANDOM.integers(0, levels, (*shape, 4), np.uint8)[::-1, :, :3]  # strided, as Habitat's are
    Image.open(BytesIO(encode_png(image))).verify()
    np.testing.assert_array_equal(Image.open(BytesIO(encode_png(image))), image)


def test_a_png_is_about_as_small_as_pillows_quick_one():
    image, theirs = Image.open(FOLDER / "images" / "walk_ego.png"), BytesIO()
    image.save(theirs, "PNG", compress_level=1, compress_type=zlib.Z_RLE)
    assert len(encode_png(np.asarray(image))) < 1.1 * theirs.tell()
