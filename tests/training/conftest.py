from functools import partial

import pytest
import torch

from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.motion.solver import BatchedSolver
from clawfleet.engine.motion.weights import load_weights
from clawfleet.training.evaluation import roll_out
from tests.training.support import train


@pytest.fixture(scope="session")
def weights():
    return load_weights(load_manifest(BUNDLED))


@pytest.fixture(scope="session")
def perform(weights):
    """Scripts -> the bundled model's world frames."""
    return partial(roll_out, BatchedSolver(weights), weights.seed)


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    train("generate", "--output", folder := tmp_path_factory.mktemp("generated"), "--clips", 10)
    return folder


@pytest.fixture(scope="session")
def data(generated, tmp_path_factory):
    sources = "--amass", generated / "amass", "--smpl", generated / "smpl.npz", "--lists", generated / "lists"
    train("prepare", *sources, "--output", folder := tmp_path_factory.mktemp("data"), "--workers", 1)
    return folder


@pytest.fixture(scope="module", autouse=True)
def no_loss_plots():
    """Drawing a loss curve takes longer than these tests' trainings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clawfleet.training.checkpoint.can_plot", lambda: False)
        yield


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
    torch.set_num_threads(threads)
