"""pybullet, imported quietly, and a client that owns one private simulation."""

import os
import sys
import weakref
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any


def _import_quietly() -> ModuleType:
    """Imports pybullet with stderr closed off, since it prints its build time there."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            return import_module("pybullet")
    finally:
        os.dup2(saved, 2)
        os.close(saved)


pybullet = _import_quietly()


class BulletClient:
    """pybullet's functions, bound to one simulation. It is freed by `close`, or else when it is collected."""

    def __init__(self) -> None:
        self._id = pybullet.connect(pybullet.DIRECT)
        if self._id < 0:
            raise RuntimeError("pybullet has no room for another world in this process")
        self._disconnect = weakref.finalize(self, pybullet.disconnect, self._id)

    @property
    def id(self) -> int:
        if not self._disconnect.alive:
            raise RuntimeError("the world is closed")
        return self._id

    def __getattr__(self, name: str) -> Callable[..., Any]:
        bound = self.__dict__[name] = partial(getattr(pybullet, name), physicsClientId=self.id)
        return bound

    def close(self) -> None:
        self._disconnect()
        # pybullet gives the id to the next simulation, so nothing may stay bound to it.
        self.__dict__ = {"_disconnect": self._disconnect}
