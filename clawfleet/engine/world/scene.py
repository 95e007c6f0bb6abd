"""A scene as plain geometry, in the world frame (metres, y up), and its parts as arrays for the renderer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from clawfleet.engine.world import quaternions as quat

Vec3 = tuple[float, float, float]

BOX, CYLINDER, ELLIPSOID, CAPSULE = range(4)
PLAIN, PLANKS, TILES = range(3)
_KINDS = {"box": BOX, "cylinder": CYLINDER, "ellipsoid": ELLIPSOID, "capsule": CAPSULE}
_PATTERNS = {"plain": PLAIN, "planks": PLANKS, "tiles": TILES}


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


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """N parts as arrays. Parts that move together, such as those of one object, form a group."""

    group: np.ndarray  # (N,) the index of each part's group
    kind: np.ndarray  # (N,)
    pattern: np.ndarray  # (N,)
    color: np.ndarray  # (N, 3)
    half: np.ndarray  # (N, 3) half extents
    center: np.ndarray  # (N, 3)
    axes: np.ndarray  # (N, 3, 3) each part's axes as columns

    @classmethod
    def of(cls, groups: Sequence[Sequence[Part]]) -> "Shapes":
        parts = [part for group in groups for part in group]
        return cls(
            group=np.repeat(np.arange(len(groups)), [len(group) for group in groups]),
            kind=np.array([_KINDS[part.shape] for part in parts], int),
            pattern=np.array([_PATTERNS[part.pattern] for part in parts], int),
            color=np.reshape([part.color for part in parts], (-1, 3)),
            half=np.reshape([part.size for part in parts], (-1, 3)) / 2,
            center=np.reshape([part.center for part in parts], (-1, 3)),
            axes=quat.to_matrix(quat.from_rotvec(np.reshape([part.rotation for part in parts], (-1, 3)))),
        )

    @classmethod
    def visible(cls, groups: Sequence[Sequence[Part]]) -> "Shapes":
        """As `of`, without the parts that are not drawn."""
        return cls.of([[part for part in group if part.visible] for group in groups])

    @classmethod
    def in_place(cls, stage: Sequence[Part], objects: Sequence[SceneObject]) -> "Shapes":
        """The visible parts of a stage (group 0) and of objects, each object where the scene puts it."""
        positions = np.array([np.zeros(3), *(thing.position for thing in objects)])
        rotations = np.array([np.eye(3), *(thing.rotation for thing in objects)])
        return cls.visible([stage, *(thing.parts for thing in objects)]).placed(positions, rotations)

    def placed(self, positions: np.ndarray, rotations: np.ndarray) -> "Shapes":
        """These shapes with group i moved to `positions[i]` and rotated by the matrix `rotations[i]`."""
        turn = rotations[self.group]
        center = positions[self.group] + np.einsum("nij,nj->ni", turn, self.center)
        return replace(self, center=center, axes=turn @ self.axes)

    def joined(self, other: "Shapes") -> "Shapes":
        """These shapes followed by `other`, whose groups are numbered after these."""
        added = vars(other) | {"group": other.group + self.group.max(initial=-1) + 1}
        return Shapes(**{name: np.concatenate([column, added[name]]) for name, column in vars(self).items()})

    def only(self, chosen: np.ndarray) -> "Shapes":
        return Shapes(**{name: column[chosen] for name, column in vars(self).items()})

    def reach(self) -> np.ndarray:
        """(N, 3): how far each part extends from its centre along x, y and z."""
        x, y, z = np.abs(self.axes * self.half[:, None]).transpose(2, 0, 1)
        radius, kind = self.half[:, :1], self.kind[:, None]
        capsule = radius + np.abs(self.axes[:, :, 1]) * (self.half[:, 1:2] - radius)
        rounded = np.where(kind == ELLIPSOID, np.sqrt(x * x + y * y + z * z), capsule)
        return np.where(kind == BOX, x + y + z, np.where(kind == CYLINDER, np.hypot(x, z) + y, rounded))

    def boxes(self) -> np.ndarray:
        """(groups, 2, 3): the low and high corners of each group that has parts."""
        reach, starts = self.reach(), np.unique(self.group, return_index=True)[1]
        low, high = np.minimum.reduceat(self.center - reach, starts), np.maximum.reduceat(self.center + reach, starts)
        return np.stack([low, high], axis=1)

    def bounds(self, group: int) -> np.ndarray:
        """(2, 3): the low and high corners of one group."""
        mine = self.group == group
        center, reach = self.center[mine], self.reach()[mine]
        return np.array([(center - reach).min(axis=0), (center + reach).max(axis=0)])
