"""A scene as plain geometry. World frame, metres, y up."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

Vec3 = tuple[float, float, float]


@dataclass(frozen=True)
class Part:
    """One convex piece. `size` is the full extent on each of the part's axes.

    A cylinder or a capsule stands along its own y. A capsule is round, so its size is (diameter, length, diameter).
    """

    shape: Literal["box", "cylinder", "ellipsoid", "capsule"]
    center: Vec3
    size: Vec3
    color: tuple[int, int, int]
    rotation: Vec3 = (0.0, 0.0, 0.0)  # rotation vector, radians
    solid: bool = True  # False: drawn but never collides
    visible: bool = True  # False: collides but is not drawn
    pattern: Literal["plain", "planks", "tiles"] = "plain"


@dataclass(frozen=True, kw_only=True)
class SceneObject:
    """A rigid object. Its parts are given in its own frame, placed at `position` and turned by `yaw` about +y."""

    name: str  # unique in the scene
    category: str | None  # one of the target categories, or None
    parts: tuple[Part, ...]
    position: Vec3
    yaw: float = 0.0  # radians
    mass: float | None = None  # kg; None is static

    @property
    def rotation(self) -> np.ndarray:
        """The yaw as a matrix."""
        cos, sin = np.cos(self.yaw), np.sin(self.yaw)
        return np.array([[cos, 0.0, sin], [0.0, 1.0, 0.0], [-sin, 0.0, cos]])


@dataclass(frozen=True, kw_only=True)
class Scene:
    scene_id: str
    stage: tuple[Part, ...]  # floors, walls, stairs, ceiling
    objects: tuple[SceneObject, ...]
