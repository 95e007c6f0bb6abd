"""Our humanoid, made of capsules on the skeleton's rest joints, and the URDF writer that loads parts into Bullet.

URDF is the only way to give Bullet a compound shape of any size and any mix of primitives.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from clawfleet.engine.skeleton import JOINTS, PARENTS, PELVIS_OFFSET, POSE_JOINTS, REST_JOINTS, SOLE_DEPTH
from clawfleet.engine.world.frames import FRAME_SWAP, MOTION_TO_TRAJ, STILL_JOINTS, swap_frame
from clawfleet.engine.world.interface import Poses
from clawfleet.engine.world.scene import Part, Shapes, Vec3

INERTIA_MARGIN = 0.04  # Habitat takes inertia from the bounding box, grown by this on each side

_Z_TO_Y = np.array([[1.0, 0, 0], [0, 0, 1], [0, -1, 0]])  # URDF's cylinders and capsules stand along z


@dataclass(frozen=True)
class UrdfLink:
    name: str
    parts: Sequence[Part]  # in the link's frame, whose origin is its centre of mass
    mass: float  # 0 is static
    parent: str = ""
    offset: ArrayLike = (0.0, 0.0, 0.0)  # from the parent
    joint: str = "fixed"


def to_urdf(links: Sequence[UrdfLink]) -> str:
    joints = (
        f'<joint name="{link.name}" type="{link.joint}"><parent link="{link.parent}"/><child link="{link.name}"/>'
        f'<origin xyz="{_numbers(link.offset)}"/><axis xyz="1 0 0"/></joint>'  # unused, but Bullet warns without it
        for link in links
        if link.parent
    )
    return "\n".join(['<robot name="clawfleet">', *map(_link_xml, links), *joints, "</robot>"])


@cache
def unit_meshes() -> dict[str, str]:
    """The mesh files that must lie beside a URDF, by name. URDF has no ellipsoid and no oval cylinder."""
    polar = np.linspace(0, np.pi, 7)
    return {
        "ellipsoid.obj": _revolved_mesh(np.sin(polar) / 2, np.cos(polar) / 2),
        "cylinder.obj": _revolved_mesh(np.array([0.5, 0.5]), np.array([0.5, -0.5])),
    }


def _revolved_mesh(radii: np.ndarray, heights: np.ndarray, around: int = 16) -> str:
    """An OBJ file of rings of vertices about y. Only their convex hull is used, so faces need only mention each one."""
    angles = np.arange(around) * 2 * np.pi / around
    points = [(r * np.cos(a), y, r * np.sin(a)) for r, y in zip(radii, heights, strict=True) for a in angles]
    faces = [f"f {i} {i + 1} {i + around}" for i in range(1, len(points) - around + 1)]
    return "\n".join([*(f"v {_numbers(point)}" for point in points), *faces, ""])


def _link_xml(link: UrdfLink) -> str:
    solid = [part for part in link.parts if part.solid]
    shapes = Shapes.of([solid])
    squares = (2 * INERTIA_MARGIN + (np.ptp(shapes.bounds(0), axis=0) if solid else np.zeros(3))) ** 2
    x, y, z = link.mass / 12 * (squares.sum() - squares)
    inertial = f'<mass value="{link.mass}"/><inertia ixx="{x}" iyy="{y}" izz="{z}" ixy="0" ixz="0" iyz="0"/>'
    collisions = "\n".join(map(_collision_xml, solid, shapes.axes))  # Bullet cuts a line at 8 KB
    return f'<link name="{link.name}"><inertial>{inertial}</inertial>{collisions}</link>'


def _collision_xml(part: Part, axes: np.ndarray) -> str:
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


LINK_MASS = 5.0  # kg, as in the paper's body: it sets how hard a limb pushes, since the controller supplies gravity

SKIN, SHIRT, TROUSERS, SHOES, DARK = (224, 172, 138), (38, 178, 184), (52, 72, 110), (240, 240, 236), (58, 44, 38)


@dataclass(frozen=True, kw_only=True)
class BodyModel:
    urdf: str  # the XML text. The root is `pelvis`, and every centre of mass is its link's origin
    shift: np.ndarray  # from a motion's translation to the root, in the trajectory frame
    parts: Mapping[str, tuple[Part, ...]]  # what the ego camera can see of it, in each link's frame
    # Named points fixed to a link, as (link, offset). The eyes must be either markers or links.
    markers: Mapping[str, tuple[str, Vec3]] = field(default_factory=dict)


def _capsule(start: Vec3, end: Vec3, radius: float, color: tuple[int, int, int], solid: bool = True) -> Part:
    """A capsule whose two end spheres are centred on `start` and `end`."""
    along = np.subtract(end, start)
    rotation = Rotation.align_vectors(along, (0, 1, 0))[0].as_rotvec()
    size = 2 * radius, float(np.linalg.norm(along)) + 2 * radius, 2 * radius
    return Part("capsule", tuple(np.add(start, end) / 2), size, color, tuple(rotation), solid)


def _horizontal_capsule(y: float, z: float, half_width: float, radius: float, color: tuple[int, int, int]) -> Part:
    return _capsule((-half_width, y, z), (half_width, y, z), radius, color)


def _limb_parts(x: int) -> dict[str, tuple[Part, ...]]:
    """The limbs of the left side (x = 1) or the right (x = -1)."""
    sole = REST_JOINTS[JOINTS.index("left_foot"), 1] - REST_JOINTS[JOINTS.index("left_ankle"), 1] - SOLE_DEPTH
    return {
        # Set forward, which is up when seated, so that the pelvis reaches a seat before the thighs do.
        "hip": (_capsule((0, -0.03, 0.02), (0, -0.39, 0.01), 0.062, TROUSERS),),
        "knee": (_capsule((0, -0.01, 0.005), (0, -0.36, 0), 0.05, TROUSERS),),
        # Round soles slide over the seam between two floor boxes, where a box's edge would catch.
        "ankle": (_capsule((0, sole + 0.04, -0.025), (0, sole + 0.04, 0.1), 0.04, SHOES),),
        "foot": tuple(
            _capsule((side, 0.026 - SOLE_DEPTH, -0.01), (side * 0.7, 0.026 - SOLE_DEPTH, 0.035), 0.026, SHOES)
            for side in (-0.016, 0.016)
        ),
        "collar": (_capsule((0, 0, -0.01), (0.1 * x, 0.01, 0), 0.052, SHIRT),),
        "shoulder": (_capsule((0, 0, 0), (0.25 * x, 0, 0), 0.043, SHIRT),),
        "elbow": (_capsule((0, 0, 0), (0.23 * x, 0, 0), 0.033, SKIN),),
        "wrist": (
            replace(_capsule((0.03 * x, 0, 0), (0.13 * x, 0, 0), 0.03, SKIN), visible=False),
            Part("ellipsoid", (0.05 * x, 0, 0), (0.13, 0.036, 0.085), SKIN, solid=False),
            _capsule((0.03 * x, -0.005, 0.025), (0.08 * x, -0.015, 0.06), 0.011, SKIN, solid=False),
            *(
                _capsule((0.07 * x, 0, z), ((0.155 - abs(z) * 0.7) * x, -0.012, z * 1.15), 0.0095, SKIN, solid=False)
                for z in (-0.027, -0.009, 0.009, 0.027)
            ),
        ),
    }


LINK_PARTS: dict[str, tuple[Part, ...]] = {
    "pelvis": (_horizontal_capsule(-0.05, -0.015, 0.055, 0.11, TROUSERS),),
    "spine1": (_horizontal_capsule(0.02, -0.005, 0.045, 0.098, SHIRT),),
    "spine2": (_horizontal_capsule(0.0, -0.005, 0.05, 0.098, SHIRT),),
    "spine3": (_horizontal_capsule(0.025, -0.005, 0.06, 0.1, SHIRT),),
    "neck": (_capsule((0, -0.02, 0), (0, 0.07, 0.01), 0.045, SKIN),),
    "head": (
        _capsule((0, 0.02, 0), (0, 0.06, 0), 0.082, SKIN),
        Part("ellipsoid", (0, 0.085, -0.014), (0.178, 0.15, 0.185), DARK, solid=False),
        *(Part("ellipsoid", (x, 0.045, 0.072), (0.018, 0.018, 0.018), DARK, solid=False) for x in (-0.03, 0.03)),
    ),
    **{f"{side}_{name}": parts for side, x in (("left", 1), ("right", -1)) for name, parts in _limb_parts(x).items()},
}

# The eyes carry the camera, and the fingertips count in the distance to a target. As links they would slow each step.
# The eyes lie deep in the head, so that the chest is in view even when the body stands upright.
_MARKERS = {
    "left_eye_smplhf": ("head", (0.03, 0.045, -0.015)),
    "right_eye_smplhf": ("head", (-0.03, 0.045, -0.015)),
    "left_middle3": ("left_wrist", (0.15, 0.0, 0.0)),
    "right_middle3": ("right_wrist", (-0.15, 0.0, 0.0)),
}


def _humanoid_link(index: int) -> UrdfLink:
    name, parent = JOINTS[index], PARENTS[index]
    joint = "fixed" if name in STILL_JOINTS else "spherical"  # a step's cost grows with the square of the joints
    return UrdfLink(name, LINK_PARTS[name], LINK_MASS, JOINTS[parent], REST_JOINTS[index] - REST_JOINTS[parent], joint)


_LINKS = [UrdfLink("pelvis", LINK_PARTS["pelvis"], LINK_MASS), *map(_humanoid_link, range(1, 22))]

HUMANOID = BodyModel(
    urdf=to_urdf(_LINKS),
    shift=MOTION_TO_TRAJ.apply(PELVIS_OFFSET),
    parts={name: parts for name, parts in LINK_PARTS.items() if name not in ("neck", "head")},
    markers=_MARKERS,
)


def link_frames(poses: Poses, frames: int | slice) -> dict[str, tuple[np.ndarray, Rotation]]:
    """Each link's origin and rotation in the world, in one recorded frame or several."""
    root = FRAME_SWAP * Rotation.from_rotvec(poses.global_orient[frames])
    placed = {"pelvis": (swap_frame(poses.transl[frames] + HUMANOID.shift), root)}
    for link in _LINKS[1:]:
        origin, rotation = placed[link.parent]
        joint = Rotation.from_rotvec(poses.body_pose[frames, POSE_JOINTS.index(link.name)])
        placed[link.name] = origin + rotation.apply(link.offset), rotation * joint
    return placed


def posed_parts(poses: Poses, frame: int = -1) -> list[Part]:
    """The humanoid in one recorded frame, as world parts for `draw_scene`."""
    return [
        replace(
            part,
            center=tuple(origin + rotation.apply(part.center)),
            rotation=tuple((rotation * Rotation.from_rotvec(part.rotation)).as_rotvec()),
        )
        for name, (origin, rotation) in link_frames(poses, frame).items()
        for part in LINK_PARTS.get(name, ())
    ]
