import pytest

import clawfleet
from tests.envs.support import SMALL


@pytest.fixture(scope="session")
def serial_pool():
    with clawfleet.EnvPool(2, serial=True, **SMALL) as pool:
        yield pool
