"""A scene as plain geometry. World frame, metres, y up."""

from dataclasses import dataclass
from typing import Literal

Vec3 = tuple[float, float, float]


@dataclass(frozen=True)
class Part:
    """One convex piece. A cylinder stands along its own y; `size` is the full extent on each of the part's axes."""

    shape: Literal["box", "cylinder", "ellipsoid"]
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


@dataclass(frozen=True, kw_only=True)
class Scene:
    scene_id: str
    stage: tuple[Part, ...]  # floors, walls, stairs, ceiling
    objects: tuple[SceneObject, ...]
