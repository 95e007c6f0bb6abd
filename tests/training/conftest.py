from functools import partial

import pytest

from clawfleet.engine.motion.batched import BatchedSolver
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.motion.weights import load_weights
from clawfleet.training.rollout import roll_out


@pytest.fixture(scope="session")
def weights():
    return load_weights(load_manifest(BUNDLED))


@pytest.fixture(scope="session")
def perform(weights):
    """Scripts -> the bundled model's world frames."""
    return partial(roll_out, BatchedSolver(weights), weights.seed)
