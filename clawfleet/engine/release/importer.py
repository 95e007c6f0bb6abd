"""Importing a copy of the release's code under a private name, apart from any other copy in the process."""

import builtins
import sys
import uuid
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from clawfleet.engine.release.root import PACKAGE


class PrivateCopy:
    """Its modules are nobody else's, so they may be patched. It is the import system's finder for its own name."""

    def __init__(self, root: Path, package: Path) -> None:
        self.name = f"_{PACKAGE}_{uuid.uuid4().hex}"
        self._root = root
        self._package = package
        sys.meta_path.insert(0, self)

    def module(self, name: str) -> Any:
        # The release would look for its root in the environment, and refuses one that holds only data.
        vars(import_module(f"{self.name}.paths"))["repository_root"] = lambda: self._root
        return import_module(f"{self.name}.{name}")

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.name:
            return None
        spec = (
            PathFinder.find_spec(name, path) if path else spec_from_file_location(name, self._package / "__init__.py")
        )
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """From the source alone: no bytecode is left in the user's folder, and no stale bytecode is read."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        def redirected(name: str, scope: Any = None, local: Any = None, fromlist: Any = (), level: int = 0) -> Any:
            if not level and name.partition(".")[0] == PACKAGE:
                name = self.name.partition(".")[0] + name.removeprefix(PACKAGE)
            return builtins.__import__(name, scope, local, fromlist, level)

        vars(module)["__builtins__"] = vars(builtins) | {"__import__": redirected}
        super().exec_module(module)
