"""The worlds that `--world` names. Each one's physics library is imported only when it is chosen."""

from pkgutil import resolve_name
from typing import Protocol

import numpy as np

from clawfleet.engine.world.config import HabitatSetup
from clawfleet.engine.world.observations import Spawn, StepResult
from clawfleet.engine.world.scene import Scene

BULLET, HABITAT = "bullet", "habitat"
HOUSE_WORLDS = {BULLET: "clawfleet.engine.world.embedded:EmbeddedWorld"}  # those that play the generated houses

WorldSetup = HabitatSetup | str  # or the name of a house world


class World(Protocol):
    """One episode's body and scene. Its readings depend on its inputs alone, since a resume plays them again."""

    def reset(self, initial_xb_world_75: np.ndarray) -> Spawn: ...

    def play(self, chunk: np.ndarray, *, render: bool) -> StepResult: ...

    def close(self) -> None: ...


def make_house_world(name: str, scene: Scene, category: str, *, contacts: bool) -> World:
    return resolve_name(HOUSE_WORLDS[name])(scene, category, contacts=contacts)
