"""An asynchronous batched inference engine for the HumanCLAW benchmark. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from clawfleet.envs.registration import register_with_gymnasium
from clawfleet.errors import InputError, RunError
from clawfleet.version import __version__ as __version__

if TYPE_CHECKING:
    from clawfleet.analysis.base import RunResult
    from clawfleet.analysis.results import load_run
    from clawfleet.api import run, sweep
    from clawfleet.driver.sweep import SweepConfig
    from clawfleet.engine.agent.custom import Planner, Verifier
    from clawfleet.engine.agent.interface import Agent, Choice, Observation, Policy
    from clawfleet.engine.tasks.config import RunConfig
    from clawfleet.envs.pool import EnvPool

__all__ = [
    "Agent",
    "Choice",
    "EnvPool",
    "InputError",
    "Observation",
    "Planner",
    "Policy",
    "RunConfig",
    "RunError",
    "RunResult",
    "SweepConfig",
    "Verifier",
    "load_run",
    "run",
    "sweep",
]

# Imported on first use, so that `clawfleet --help` is quick and the motion benchmark needs only torch and numpy.
_MODULES = {
    **dict.fromkeys(("Agent", "Choice", "Observation", "Policy"), "engine.agent.interface"),
    **dict.fromkeys(("Planner", "Verifier"), "engine.agent.custom"),
    "EnvPool": "envs.pool",
    "RunConfig": "engine.tasks.config",
    "run": "api",
    "SweepConfig": "driver.sweep",
    "sweep": "api",
    "RunResult": "analysis.results",
    "load_run": "analysis.results",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'clawfleet' has no attribute {name!r}")
    return getattr(import_module(f"clawfleet.{_MODULES[name]}"), name)


register_with_gymnasium()
