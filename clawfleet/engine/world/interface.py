"""What a world offers (`World`, `Playback`), and what it reports after a reset and after each step.

Positions are in the world frame (y up), unless they are said to be in the trajectory frame (z up). The journal stores
these classes field by field, so their field names are part of its format.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from clawfleet.engine.world.camera import PAPER_CAMERA, CameraSettings


class Contact(NamedTuple):
    """One contact point between the body and something else."""

    frame: int  # within the chunk; 0 at reset
    part: str  # link name
    other: str  # "stage", or an object's name
    dynamic: bool  # the other side is a loose object
    height: float  # y of the point on the other side
    distance: float  # negative when the two overlap


@dataclass(frozen=True, kw_only=True)
class Poses:
    """The poses of the body and of the K loose objects, sorted by name, over T frames. float32, trajectory frame."""

    transl: np.ndarray  # (T, 3)
    global_orient: np.ndarray  # (T, 3)
    body_pose: np.ndarray  # (T, 54, 3)
    object_position: np.ndarray  # (T, K, 3), the centre of each bounding box
    object_rotation: np.ndarray  # (T, K, 4) xyzw


@dataclass(frozen=True, kw_only=True)
class Proprioception:
    """The body's state, and how its pelvis moved during the last action, relative to where it faced before that."""

    pelvis_height_m: float  # above the body's lowest joint
    forward_m: float
    left_m: float
    up_m: float
    turned_left_deg: float
    joint_rotations: np.ndarray  # (54, 3) rotation vectors, in SMPL-X's order


@dataclass(frozen=True, kw_only=True)
class Senses:
    """What the episode loop adds to a view before an agent gets it. A sense that `--observe` does not name is None."""

    contacts: Sequence[Contact]  # of the last step. They name objects, so they are not shown to an agent
    proprioception: Proprioception | None
    collisions: tuple[str, ...] | None  # the parts of the body, such as "left arm"


@dataclass(frozen=True, kw_only=True)
class View:
    """What the body sees, and where it is, at one moment."""

    png: bytes | None  # the ego image; None when rendering was not asked for
    target_pixels: int  # 0 when rendering was not asked for
    root: tuple[float, float, float]  # the pelvis
    heading: float  # radians: atan2(x, z) of the direction that the pelvis faces
    body_points: np.ndarray  # (N, 3): the root minus its shift, the root, then every link origin and marker
    target_boxes: np.ndarray  # (targets, 2, 3): low and high corners
    thumbnail: bytes | None = None  # a small JPEG of `png`; the journal keeps this, but not the PNG
    png_sha256: str | None = None  # lets an image that is drawn again be checked against the one that the agent saw
    depth: np.ndarray | None = None  # (height, width) float32 metres along the line of sight; not in the journal
    senses: Senses | None = None  # not in the journal


@dataclass(frozen=True, kw_only=True)
class Spawn:
    """The state of a world just after its reset."""

    poses: Poses  # T = 1
    object_names: tuple[str, ...]  # the K loose objects
    object_ids: tuple[int, ...]
    targets: tuple[str, ...]  # names, in the order of `target_boxes`
    joint_count: int  # spherical joints that the simulator moves
    body_min_y: float  # the lowest point of the body's link boxes
    floor_hits: tuple[float, ...]  # y of each hit of a vertical ray through the root, ignoring the body
    contacts: list[Contact]
    view: View


@dataclass(frozen=True, kw_only=True)
class StepResult:
    """The result of simulating one chunk."""

    poses: Poses  # T = 15
    contacts: list[Contact]
    pairs: list[tuple[int, str, str]]  # (frame, name, name) for loose objects that touch
    view: View


class World(Protocol):
    """One episode's body and scene. Its results must depend only on its inputs, since a resume simulates them again."""

    def reset(self, initial_xb_world_75: np.ndarray, camera: CameraSettings = PAPER_CAMERA) -> Spawn: ...

    def step(self, chunk: np.ndarray, *, render: bool) -> StepResult: ...

    def close(self) -> None: ...


class Playback(Protocol):
    """Renders a rollout's stored poses, without running any physics."""

    roots: np.ndarray  # (T, 3): the pelvis in each frame

    def views(self, frame: int, eye: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ego image, and the image from an upright camera at `eye`."""

    def clearance(self, origin: np.ndarray, directions: np.ndarray, limit: float) -> np.ndarray:
        """The distance along each of (N, 3) unit rays to the building or a fixed object, at most `limit`."""


def fill_missing_poses(poses: Poses) -> Poses:
    """Replaces each NaN pose of an object by that object's last known pose."""
    known = ~(np.isnan(poses.object_position).any(axis=-1) | np.isnan(poses.object_rotation).any(axis=-1))
    last = np.maximum.accumulate(known * np.arange(len(known))[:, None]), np.arange(known.shape[1])
    return replace(poses, object_position=poses.object_position[last], object_rotation=poses.object_rotation[last])
