"""Running the video commands, and reading what they write."""

import json

import av
import numpy as np

from tests.commands import invoke

QUICK = ("--preset", "ultrafast", "--json")


def frames(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24").astype(np.int16) for frame in container.decode(video=0)]


def result(*args):
    return json.loads(invoke(*args, *QUICK).stdout)
