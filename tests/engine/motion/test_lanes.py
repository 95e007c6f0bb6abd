"""The order of a lane's CUDA calls, against a record of them. Real capture is tested in test_tiled.py."""

from unittest.mock import create_autospec

import pytest
import torch

from clawfleet.engine.motion.lanes import Lane


@pytest.fixture
def log(monkeypatch):
    log = []
    graph = create_autospec(torch.cuda.CUDAGraph, instance=True)  # refuses arguments that PyTorch would
    for name in "capture_begin", "capture_end", "replay":
        getattr(graph, name).side_effect = lambda name=name, **options: log.append(name)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "Stream", lambda device: object())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: log.append("synchronize"))
    return log


def test_capture_follows_a_warm_up_and_replay_runs_no_python(log):
    lane = Lane(torch.device("cuda"))
    replay = lane.capture(lambda: log.append("work") or torch.zeros(1))
    assert replay() is replay()
    assert " ".join(log) == "synchronize work synchronize capture_begin work capture_end replay replay"


def test_a_capture_that_fails_is_ended(log):
    def work():
        if "capture_begin" in log:
            raise RuntimeError("not capturable")

    with pytest.raises(RuntimeError, match="not capturable"):
        Lane(torch.device("cuda")).capture(work)
    assert log[-1] == "capture_end"
