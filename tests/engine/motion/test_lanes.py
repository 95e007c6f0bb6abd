"""The order of a lane's CUDA calls, against a record of them. Real capture is tested in test_tiled.py."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import pytest
import torch

from clawfleet.engine.motion.tiled import DeviceStream, describe_gpu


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
    lane = DeviceStream(torch.device("cuda"))
    replay = lane.capture(lambda: log.append("work") or torch.zeros(1))
    assert replay() is replay()
    assert " ".join(log) == "synchronize work synchronize capture_begin work capture_end replay replay"


def test_a_capture_that_fails_is_ended(log):
    def work():
        if "capture_begin" in log:
            raise RuntimeError("not capturable")

    with pytest.raises(RuntimeError, match="not capturable"):
        DeviceStream(torch.device("cuda")).capture(work)
    assert log[-1] == "capture_end"


@pytest.mark.parametrize(
    ("script", "driver"), [("echo 550.54.15; echo 550.54.15", "550.54.15"), ("echo Failed; exit 9", None), (None, None)]
)
def test_a_gpu_is_described_with_its_driver_if_nvidia_smi_gives_it(monkeypatch, tmp_path, script, driver):
    card = SimpleNamespace(name="NVIDIA A40", total_memory=2**35, major=8, minor=6)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {"cuda:1": card}.get)
    monkeypatch.setattr(torch.version, "cuda", "12.4")
    monkeypatch.setenv("PATH", str(tmp_path))
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    known = {"gpu": "NVIDIA A40", "gpu_memory_bytes": 2**35, "compute_capability": "8.6", "cuda": "12.4"}
    assert describe_gpu("cuda:1") == known | {"driver": driver}
