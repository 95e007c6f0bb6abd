"""The worlds that `--world` can name, and the settings of the controller and of Habitat.

This module imports no physics library: each is imported only when its world is chosen.
"""

from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Literal

from clawfleet.engine.world.interface import World
from clawfleet.engine.world.scene import Scene

BULLET, HABITAT = "bullet", "habitat"
HOUSE_WORLDS = {BULLET: "clawfleet.engine.world.embedded:EmbeddedWorld"}  # the worlds that can load a generated house

GRAVITY = 9.8  # m/s²
DEFAULT_DEVICE = -1  # EGL's first device, which on a machine without a GPU is Mesa's software renderer
BUILD_ADVICE = "build habitat-sim as patches/habitat-sim/README.md in the release says"

GravityMode = Literal["midpoint", "substep", "pre"]
Lighting = Literal["ambient", "original", "room-lamps"]

SOFT_GAINS = {
    f"{side}_{joint}": gain
    for joint, gain in (("ankle", 0.1), ("shoulder", 0.03), ("wrist", 0.1))
    for side in ("left", "right")
}


@dataclass(frozen=True, kw_only=True)
class ControllerConfig:
    """The settings of the half-physics controller. The defaults are the paper's."""

    substeps: int = 4
    command_substeps: tuple[int, ...] = (0, 2)  # at these the root's x and z velocity is written again
    gravity_scale: float = 1.0  # applies to the root alone
    gravity_mode: GravityMode = "midpoint"  # half before and half after a substep; all before it; or all before a frame
    keep_falling: bool = True  # the root's downward velocity carries over to the next frame
    gain: float = 1.0
    gains: dict[str, float] = field(default_factory=SOFT_GAINS.copy)  # by joint, in place of `gain`


@dataclass(frozen=True)
class GoalObject:
    template: str  # part of its object's handle
    position: tuple[float, float, float]  # tells apart the objects of one template


@dataclass(frozen=True, kw_only=True)
class HabitatSetup:
    """All that a process needs to open Habitat worlds. The defaults are the paper's."""

    dataset: Path  # the scene dataset config
    physics_config: Path
    urdf: Path
    shift: tuple[float, float, float]  # from a motion's translation to the root, in the trajectory frame
    goals: dict[tuple[str, str], tuple[GoalObject, ...]]  # by scene and category
    controller: ControllerConfig = field(default_factory=ControllerConfig)
    friction: float = 0.4  # of every link but the pelvis
    lighting: Lighting = "ambient"
    ambient_strength: float = 1.2
    ego_resolution: tuple[int, int] = (448, 448)  # height, width
    third_person_resolution: tuple[int, int] = (512, 512)
    floor_ray_m: float = 100.0
    device: int = DEFAULT_DEVICE  # or the index of a visible CUDA device
    sharing: bool = True  # False: one Habitat simulator in the process at a time

    def scene_file(self, scene_id: str) -> Path:
        return self.dataset.parent / "scenes" / f"{scene_id}.scene_instance.json"


WorldSetup = HabitatSetup | str  # a string is a key of HOUSE_WORLDS


def make_house_world(name: str, scene: Scene, category: str, *, contacts: bool) -> World:
    return resolve_name(HOUSE_WORLDS[name])(scene, category, contacts=contacts)
