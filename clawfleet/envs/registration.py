"""Registers `HumanCLAW-v0` with Gymnasium, without importing Gymnasium.

`gymnasium.make("clawfleet:HumanCLAW-v0")` imports clawfleet and then looks the name up. If clawfleet was imported
first, that import does nothing, so the name has to be registered when Gymnasium itself is imported.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

ENV_ID = "HumanCLAW-v0"


def register_with_gymnasium() -> None:
    if gymnasium := sys.modules.get("gymnasium"):
        _register(gymnasium)
    else:
        sys.meta_path.insert(0, _GymnasiumFinder())


def _register(gymnasium: ModuleType) -> None:
    if ENV_ID not in gymnasium.registry:
        module = "clawfleet.envs.gym"
        gymnasium.register(ENV_ID, f"{module}:HumanClawEnv", vector_entry_point=f"{module}:HumanClawVectorEnv")


class _GymnasiumFinder:
    """An import hook. It leaves the search to the other finders, and registers once the module has been executed."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "gymnasium":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:  # a folder of that name has none
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                _register(module)

            loader.exec_module = execute_and_register
        return spec
