"""Motion jerk of the generated motion, before physics, with the body held rigid."""

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.skeleton import FPS

STRIDE = 8  # frames


def motion_jerk(xb_world_75: np.ndarray, rest_joints: np.ndarray) -> float | None:
    """Mean over frames and the (22, 3) pelvis-relative joints, in m/s³; None for too short a motion."""
    if len(xb_world_75) <= 3 * STRIDE:
        return None
    root = xb_world_75[:, :6].astype(np.float64)
    joints = rest_joints @ Rotation.from_rotvec(root[:, 3:]).as_matrix().transpose(0, 2, 1) + root[:, None, :3]
    padded = np.concatenate([joints[:1], joints, joints[-1:]])
    change = (padded[:-2] + padded[1:-1] + padded[2:]) / 3
    for _ in range(3):
        change = change[STRIDE:] - change[:-STRIDE]
    return float(np.linalg.norm(change, axis=-1).mean() / (STRIDE / FPS) ** 3)
