import os
import signal
from types import SimpleNamespace

import pytest

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import model_file

# Tests share the cores, and PyTorch's threads would otherwise spin while they wait for each other.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
for backend in BACKENDS.values():
    for variable in (
        backend.url_variable,
        backend.token_variable,
        backend.headers_variable,
        *backend.header_variables.values(),
    ):
        os.environ.pop(variable or "", None)
# No credential library may look up a cloud's metadata address.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", AZURE_TOKEN_CREDENTIALS="EnvironmentCredential"
)
# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A small serial run that met no fault, for disturbed twins to be compared with. Do not change its folder."""
    folder = tmp_path_factory.mktemp("undisturbed")
    flags = {"episodes": "builtin:2", "max_steps": 3, "serial": True}
    with MockServer(MockSettings()) as server:
        config = clawfleet.RunConfig(output=folder / "run", model_config=model_file(folder, server.base_url), **flags)
        result = clawfleet.run(config)
    assert result.complete, result.cause
    return SimpleNamespace(
        flags=flags, output=result.output, result=result, files=results_in(result.output), counts=server.counts
    )


@pytest.fixture
def server():
    with MockServer(MockSettings()) as server:
        yield server
