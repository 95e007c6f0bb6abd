"""All that a process needs to open Habitat worlds. Imports no Habitat."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from clawfleet.engine.world.tuning import Tuning

Lighting = Literal["ambient", "original", "room-lamps"]

BUILD_ADVICE = "build habitat-sim as patches/habitat-sim/README.md in the release says"
DEFAULT_DEVICE = -1  # EGL's first, which on a machine without a GPU is Mesa's software renderer


@dataclass(frozen=True)
class Goal:
    template: str  # part of its object's handle
    position: tuple[float, float, float]  # tells apart the objects of one template


@dataclass(frozen=True, kw_only=True)
class HabitatSetup:
    """The defaults are the paper's."""

    dataset: Path  # the scene dataset config
    physics_config: Path
    urdf: Path
    shift: tuple[float, float, float]  # from a motion's translation to the root, in the trajectory frame
    goals: dict[tuple[str, str], tuple[Goal, ...]]  # by scene and category
    tuning: Tuning = field(default_factory=Tuning)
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
