import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.motion.solver import using_threads
from clawfleet.engine.motion.weights import open_weights
from clawfleet.training.checkpoint import can_plot, read_checkpoint
from clawfleet.training.config import read_training_config
from clawfleet.training.dataset import open_dataset
from clawfleet.training.models import along_path, base_digest, skill_learner
from clawfleet.training.pipeline import base_stage
from clawfleet.training.trainer import Optimiser, ProcessGroup, batch_indices, orthogonalise, train_stage
from tests.training.support import assert_same_training, invoke, refusal, train, write_config

KINDS = {
    "paper's base": ("paper", "base", ["base"]),
    "small base": ("small", "base", ["base"]),
    "paper's skill, in bfloat16": ("paper", "skills/turn", ["skill", "turn", "--weights", "builtin"]),
    "small skill": ("small", "skills/sit", ["skill", "sit", "--weights", "builtin"]),
}


@pytest.fixture
def base(data, tmp_path):
    return "base", "--data", data, "--config", write_config(tmp_path), "--output", tmp_path / "run"


def before_step(monkeypatch, number, act):
    step = Optimiser.step
    monkeypatch.setattr(Optimiser, "step", lambda self, n: (n == number and act(), step(self, n)))


def test_the_target_is_the_paths_velocity():
    future, noise = torch.randn(2, 1, 15, 219, dtype=torch.float64)
    (start, velocity), (end, _) = (along_path(future, noise, torch.tensor([t]).double(), "velocity") for t in (0, 1))
    torch.testing.assert_close((start, end, velocity), (noise, future + 1e-6 * noise, end - start), rtol=0, atol=1e-12)
    assert along_path(future, noise, torch.tensor([0.5]), "sample")[1] is future


@settings(max_examples=50, deadline=None, derandomize=True)
@given(count=st.integers(1, 20), batch=st.integers(1, 50), seed=st.integers(0, 9))
def test_each_epoch_takes_every_example_once(count, batch, seed):
    epochs = np.concatenate([batch_indices(count, batch, seed, step) for step in range(count)]).reshape(batch, count)
    assert (np.sort(epochs) == np.arange(count)).all()


@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 24, 8)])
def test_orthogonalising_evens_out_singular_values(shape):
    values = torch.linalg.svdvals(orthogonalise(100 * torch.randn(shape)))
    assert values.min() > 0.6 and values.max() < 1.25


def test_an_adapter_starts_as_no_change_and_only_it_learns():
    base = open_weights(load_manifest(BUNDLED)).base(rounded=False)
    digest, learner = base_digest(base), skill_learner(base, "SitCtrlDiT", 6)
    given = torch.randn(2, 5, 219), torch.randn(2, 15, 219), torch.rand(2)
    torch.testing.assert_close(learner.trained.ctrl_blocks.state_dict(), base.blocks.state_dict(), rtol=0, atol=0)
    predicted = learner.predict(*given, torch.ones(2, 1))
    assert torch.equal(predicted, base(*given))
    predicted.sum().backward()
    Optimiser(learner.trained, read_training_config("paper").skill, 9).step(0)
    assert not torch.equal(learner.predict(*given, torch.ones(2, 1)), predicted) and base_digest(base) == digest


@pytest.mark.parametrize(
    ("like", "change"), [("paper", {"rate": 3e-3}), ("small", {"warmup": 0, "decay": 0, "rate": 0.01})]
)
def test_the_loss_falls_and_is_written_as_a_curve(data, tmp_path, monkeypatch, like, change):
    monkeypatch.setattr("clawfleet.training.checkpoint.can_plot", can_plot)
    config, told = read_training_config(str(write_config(tmp_path, like))), []
    schedule = config.base.model_copy(update=change | {"steps": 100, "batch": 16, "checkpoint_every": 100})
    stage = base_stage(tmp_path, open_dataset(data), config.model, schedule)
    train_stage(stage, ProcessGroup(torch.device("cpu")), False, lambda done, steps, loss: told.append([done, loss]))
    curve = np.loadtxt(tmp_path / "base/loss.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(curve, told, rtol=1e-5)
    assert curve[-20:, 1].mean() < 0.95 * curve[:20, 1].mean()
    assert (tmp_path / "base/loss.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("like", "part", "command"), KINDS.values(), ids=KINDS)
def test_a_resume_after_ctrl_c_and_after_a_crash_gives_the_same_bits(data, tmp_path, monkeypatch, like, part, command):
    command = *command, "--data", data, "--config", write_config(tmp_path, like), "--output"
    train(*command, tmp_path / "whole")
    with monkeypatch.context() as patch:
        before_step(patch, 0, lambda: os.kill(os.getpid(), signal.SIGINT))
        assert invoke(*command, tmp_path / "cut").exit_code == 130
    assert len(read_checkpoint(tmp_path / "cut" / part).losses) == 2
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        before_step(patch, 7, lambda: 1 / 0)
        invoke(*command, tmp_path / "cut", "--resume")
    assert len(read_checkpoint(tmp_path / "cut" / part).losses) == 6
    train(*command, tmp_path / "cut", "--resume")
    assert_same_training(tmp_path / "whole" / part, tmp_path / "cut" / part)


def test_a_narrow_network_trains_on_one_thread_and_gives_the_rest_back(base, monkeypatch):
    seen = []
    before_step(monkeypatch, 0, lambda: seen.append(torch.get_num_threads()))
    with using_threads(2):
        train(*base, "--steps", 1)
        assert (seen, torch.get_num_threads()) == ([1], 2)


def test_at_a_constant_rate_a_finished_training_can_be_extended(base, tmp_path):
    train(*base, "--steps", 1)
    train(*base, "--steps", 2, "--resume")
    train(*base[:-1], tmp_path / "whole", "--steps", 2)
    assert_same_training(tmp_path / "whole/base", tmp_path / "run/base")
    assert "has had 2 steps" in refusal(*base, "--steps", 1, "--resume")


def test_at_a_constant_rate_a_stopped_base_can_be_ended_where_it_stands(base, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        before_step(patch, 0, lambda: os.kill(os.getpid(), signal.SIGINT))
        assert invoke(*base).exit_code == 130
    skill = "skill", "sit", *base[1:], "--steps", 1
    assert "has had 2 of its 8 steps" in refusal(*skill)
    train(*base, "--steps", 2, "--resume")
    assert train(*skill)["sit"]["steps"] == 1


@pytest.mark.parametrize("like", ["paper", "small"])
def test_a_network_too_narrow_for_a_velocity_gets_a_warning(base, tmp_path, like):
    done = invoke(*base, "--config", write_config(tmp_path, like), "--steps", 1)
    assert done.exit_code == 0 and ("cannot learn a velocity" in done.stderr) == (like == "paper")


def test_mixed_precision_is_near_float32_and_keeps_float32_weights(base, tmp_path):
    for precision in "float32", "bfloat16":
        train(*base[:-1], tmp_path / precision, "--precision", precision, "--steps", 3)
    full, mixed = (read_checkpoint(tmp_path / precision / "base") for precision in ("float32", "bfloat16"))
    assert {tensor.dtype for tensor in mixed.network.values()} == {torch.float32}
    assert not torch.equal(full.network["in_fc.weight"], mixed.network["in_fc.weight"])
    torch.testing.assert_close(full.losses, mixed.losses, rtol=0.01, atol=0)


def test_a_checkpoint_is_never_overwritten_by_another_training(base, tmp_path):
    train(*base, "--steps", 1)
    stored = (path := tmp_path / "run/base/checkpoint.pt").read_bytes()
    assert "give --resume" in refusal(*base)
    assert "batch was 6, and is now 4" in refusal(*base, "--resume", "--batch", 4)
    assert "model is not the same" in refusal(*base, "--resume", "--config", "small")
    with FileLock(tmp_path / "run/base/.lock"):
        assert "another process is training there" in refusal(*base, "--resume")
    assert path.read_bytes() == stored
    path.write_bytes(stored[:-99])
    assert "checkpoint.pt: damaged" in refusal(*base, "--resume")
    torch.save({"version": 2}, path)
    assert "this clawfleet reads 1, found 2" in refusal(*base, "--resume")


def test_a_training_that_diverges_keeps_its_last_good_checkpoint(base, tmp_path, monkeypatch):
    step = Optimiser.step

    def spoil(self, number):
        self._schedule = self._schedule.model_copy(update={"rate": 1e30 if number == 3 else 1e-4})
        step(self, number)

    monkeypatch.setattr(Optimiser, "step", spoil)
    done = invoke(*base)
    assert done.exit_code == 1 and "not finite at step 5; lower the rate" in done.output
    assert len(read_checkpoint(tmp_path / "run/base").losses) == 3

    monkeypatch.undo()
    config = (path := tmp_path / "paper.toml").read_text()
    path.write_text(config.replace("[base]", "[base]\nrate = 2e-4"))
    assert "rate was 0.0001, and is now 0.0002" in refusal(*base, "--resume")
    path.write_text(config.replace("[base]", "[base]\nrate = 5e-5"))
    assert train(*base, "--resume")["base"]["steps"] == 8
    assert read_checkpoint(tmp_path / "run/base").optimiser["adam"]["param_groups"][0]["lr"] == 5e-5


def test_two_processes_train_what_one_does(base, tmp_path):
    flags = "--batch", "5", "--device", "cpu"  # shared unevenly
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = *torchrun, "--nproc-per-node=2", "-m", "clawfleet", "train", *base, *flags
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count("after 8 steps") == 1, done.stderr
    train(*base[:-1], tmp_path / "alone", *flags)
    assert_same_training(tmp_path / "alone/base", tmp_path / "run/base", tolerance=1e-5)

    again = subprocess.run(command, capture_output=True, text=True)
    assert again.returncode == 1 and "holds a checkpoint" in again.stderr
    assert "trainer.py" not in again.stderr  # the traceback of a process that the leader left waiting
