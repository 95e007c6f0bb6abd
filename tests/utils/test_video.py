import av
import numpy as np
import pytest

from clawfleet.errors import InputError
from clawfleet.utils.video import Encoding, write_video

RED, BLUE = np.full((33, 47, 3), (200, 0, 0), np.uint8), np.full((33, 47, 3), (0, 0, 200), np.uint8)


def test_frames_come_back_whatever_the_name_and_size(tmp_path):
    path = tmp_path / "-a: 50%d '窓'.mp4"
    write_video(path, [RED, BLUE, RED], 30)
    with av.open(str(path)) as video:
        stream = video.streams.video[0]
        assert (stream.width, stream.height, stream.average_rate, stream.codec.name) == (48, 34, 30, "h264")
        corners = [frame.to_ndarray(format="rgb24")[0, 0] for frame in video.decode(stream)]
    np.testing.assert_allclose(corners, [RED[0, 0], BLUE[0, 0], RED[0, 0]], atol=6)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("frames", [[], [RED, RED[1:]], [RED / 255]], ids=["none", "two sizes", "floats"])
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, frames):
    path = tmp_path / "a.mp4"
    path.write_bytes(b"old")
    with pytest.raises(ValueError):
        write_video(path, frames, 30)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"


@pytest.mark.parametrize("count", [1, 500])
def test_a_file_that_cannot_be_written_is_an_os_error(tmp_path, count):
    with pytest.raises(OSError):
        write_video(tmp_path / "absent" / "a.mp4", [RED] * count, 30)


@pytest.mark.parametrize("flags", [{"preset": "quick"}, {"crf": 52}])
def test_a_wrong_setting_is_refused(flags):
    with pytest.raises(InputError, match=f"--{next(iter(flags))}"):
        Encoding(**flags)
