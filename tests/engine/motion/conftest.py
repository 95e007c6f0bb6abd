import shutil
from functools import cache

import pytest
import torch

from clawfleet.bench.motion_measure import save_random_weights
from clawfleet.engine.motion.manifest import Architecture, load_manifest
from clawfleet.engine.motion.weights import load_weights

ARCHITECTURES = {
    "golden": Architecture(hidden_dim=32, num_layers=2, num_heads=4, nfe_steps=1),
    "bundled": Architecture(hidden_dim=64, num_layers=2, num_heads=2, nfe_steps=2, prediction="sample"),
    # No size is a multiple of a vector register.
    "ragged": Architecture(hidden_dim=42, num_layers=2, num_heads=3, mlp_ratio=1.5, nfe_steps=1),
    # Wide enough for the compiled kernels: with one head, and with sizes that only their linear layer takes.
    "one head": Architecture(hidden_dim=128, num_layers=2, num_heads=1, nfe_steps=1),
    "wide and ragged": Architecture(hidden_dim=138, num_layers=2, num_heads=3, mlp_ratio=1.5, nfe_steps=1),
    # Two layers have every product that ten have: a whole one, and the trimmed last.
    "paper": Architecture(num_layers=2, nfe_steps=1),
}


@pytest.fixture(autouse=True)
def one_thread():
    """These networks are too small to gain from more. A test that is about threads sets their number itself."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def random_weights(tmp_path_factory):
    """Weights by the name of their architecture."""
    root = tmp_path_factory.mktemp("weights")
    yield cache(lambda name: load_weights(load_manifest(save_random_weights(root / name, ARCHITECTURES[name]))))
    shutil.rmtree(root)


@pytest.fixture
def manifest_path(random_weights, tmp_path):
    """A small set of weights that a test may damage."""
    return shutil.copytree(random_weights("golden").manifest.path.parent, tmp_path / "copy") / "manifest.json"
