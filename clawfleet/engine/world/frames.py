"""The three coordinate frames, and conversions between them.

Motion is generated with y up. Trajectories are saved with z up. The world has y up, and is turned half a turn from the
motion frame. docs/world.md has the table.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.skeleton import POSE_JOINTS
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.interface import Poses

MOTION_TO_TRAJ = Rotation.from_matrix([[1, 0, 0], [0, 0, -1], [0, 1, 0]])
FRAME_SWAP = Rotation.from_matrix([[-1, 0, 0], [0, 0, 1], [0, 1, 0]])  # trajectory to world, and back: a half turn

STILL_JOINTS = ("neck", "head")  # held straight whatever the motion, which steadies the ego camera
_LIMIT = 1e9  # far above any real value, and far enough below float32's limit for differences and squares


def swap_frame(points: np.ndarray) -> np.ndarray:
    """Converts points from the trajectory frame to the world frame, or back: (a, b, c) becomes (-a, c, b)."""
    return np.stack([-points[..., 0], points[..., 2], points[..., 1]], axis=-1)


@dataclass(frozen=True)
class TargetMotion:
    """The T poses that the controller should follow; float32, in the trajectory frame."""

    transl: np.ndarray  # (T, 3)
    global_orient: np.ndarray  # (T, 3)
    body_pose: np.ndarray  # (T, 54, 3)

    @classmethod
    def of(cls, xb_world_75: np.ndarray) -> "TargetMotion":
        """Converts the motion model's rows. Raises ValueError unless they are (T, 75) and finite."""
        rows = np.asarray(xb_world_75)
        if rows.ndim != 2 or rows.shape[1] != 75 or not len(rows):
            raise ValueError(f"motion must be rows of 75 values, not of shape {rows.shape}")
        if not (np.abs(rows) < _LIMIT).all():
            raise ValueError(f"motion holds a value that is not finite, or is beyond {_LIMIT:g}")
        rows = rows.astype(np.float32)
        body_pose = np.zeros((len(rows), len(POSE_JOINTS), 3), np.float32)
        body_pose[:, :21] = rows[:, 6:69].reshape(-1, 21, 3)
        body_pose[:, [POSE_JOINTS.index(name) for name in STILL_JOINTS]] = 0
        orient = MOTION_TO_TRAJ * Rotation.from_rotvec(rows[:, 3:6].astype(float))
        transl = np.stack([rows[:, 0], -rows[:, 2], rows[:, 1]], axis=1)
        return cls(transl, orient.as_rotvec().astype(np.float32), body_pose)


def object_world_poses(poses: Poses) -> tuple[np.ndarray, np.ndarray]:
    """The loose objects' centres and quaternions in the world."""
    rotations = quat.multiply(FRAME_SWAP.as_quat(), quat.unit(poses.object_rotation.astype(float)))
    return swap_frame(poses.object_position), rotations
