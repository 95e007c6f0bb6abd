"""Parts written as URDF, the one way to give Bullet a compound of any size and any mix of shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from clawfleet.engine.world.render.shapes import Shapes
from clawfleet.engine.world.scene import Part

INERTIA_MARGIN = 0.04  # Habitat takes inertia from the bounding box, grown by this on each side

_Z_TO_Y = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # URDF's cylinders and capsules stand along z


@dataclass(frozen=True)
class Link:
    name: str
    parts: Sequence[Part]  # in the link's frame, whose origin is its centre of mass
    mass: float  # 0 is static
    parent: str = ""
    offset: ArrayLike = (0.0, 0.0, 0.0)  # from the parent
    joint: str = "fixed"


def to_urdf(links: Sequence[Link]) -> str:
    joints = (
        f'<joint name="{link.name}" type="{link.joint}"><parent link="{link.parent}"/><child link="{link.name}"/>'
        f'<origin xyz="{_numbers(link.offset)}"/><axis xyz="1 0 0"/></joint>'  # unused, but Bullet warns without it
        for link in links
        if link.parent
    )
    return "\n".join(['<robot name="clawfleet">', *map(_link, links), *joints, "</robot>"])


@cache
def unit_meshes() -> dict[str, str]:
    """By file name, the meshes that a URDF needs beside it. URDF has no ellipsoid and no oval cylinder."""
    polar = np.linspace(0, np.pi, 7)
    return {
        "ellipsoid.obj": _lathe(np.sin(polar) / 2, np.cos(polar) / 2),
        "cylinder.obj": _lathe(np.array([0.5, 0.5]), np.array([0.5, -0.5])),
    }


def _lathe(radii: np.ndarray, heights: np.ndarray, around: int = 16) -> str:
    """Rings of vertices about y. Only their convex hull is used, so the faces need only mention each one."""
    angles = np.arange(around) * 2 * np.pi / around
    points = [(r * np.cos(a), y, r * np.sin(a)) for r, y in zip(radii, heights, strict=True) for a in angles]
    faces = [f"f {i} {i + 1} {i + around}" for i in range(1, len(points) - around + 1)]
    return "\n".join([*(f"v {_numbers(point)}" for point in points), *faces, ""])


def _link(link: Link) -> str:
    solid = [part for part in link.parts if part.solid]
    shapes = Shapes.of([solid])
    squares = (2 * INERTIA_MARGIN + (np.ptp(shapes.bounds(0), axis=0) if solid else np.zeros(3))) ** 2
    x, y, z = link.mass / 12 * (squares.sum() - squares)
    inertial = f'<mass value="{link.mass}"/><inertia ixx="{x}" iyy="{y}" izz="{z}" ixy="0" ixz="0" iyz="0"/>'
    collisions = "\n".join(map(_collision, solid, shapes.axes))  # Bullet cuts a line at 8 KB
    return f'<link name="{link.name}"><inertial>{inertial}</inertial>{collisions}</link>'


def _collision(part: Part, axes: np.ndarray) -> str:
    width, height, depth = part.size
    if part.shape == "box":
        geometry = f'<box size="{_numbers(part.size)}"/>'
    elif part.shape == "capsule":
        geometry, axes = f'<capsule radius="{width / 2}" length="{height - width}"/>', axes @ _Z_TO_Y
    elif part.shape == "cylinder" and width == depth:
        geometry, axes = f'<cylinder radius="{width / 2}" length="{height}"/>', axes @ _Z_TO_Y
    else:
        geometry = f'<mesh filename="{part.shape}.obj" scale="{_numbers(part.size)}"/>'
    origin = f'<origin xyz="{_numbers(part.center)}" rpy="{_numbers(_rpy(axes))}"/>'
    return f"<collision>{origin}<geometry>{geometry}</geometry></collision>"


def _rpy(m: np.ndarray) -> tuple[float, float, float]:
    """Roll, pitch and yaw. SciPy's would print a warning at a pitch of 90°, which furniture often has."""
    yaw = np.arctan2(m[1, 0], m[0, 0])
    cos, sin = np.cos(yaw), np.sin(yaw)
    roll = np.arctan2(sin * m[0, 2] - cos * m[1, 2], cos * m[1, 1] - sin * m[0, 1])
    return roll, np.arctan2(-m[2, 0], cos * m[0, 0] + sin * m[1, 0]), yaw


def _numbers(values: ArrayLike) -> str:
    return " ".join(f"{value:.9f}" for value in np.asarray(values, float).tolist())
