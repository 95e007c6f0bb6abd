"""Motion jerk of the generated motion, before physics, with the body held rigid."""

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.spatial.transform import Rotation

from clawfleet.engine.metrics.rules import Scoring
from clawfleet.engine.skeleton import FPS


def motion_jerk(xb_world_75: np.ndarray, rules: Scoring) -> float | None:
    """Mean over frames and the (22, 3) pelvis-relative joints, in m/s³; None for too short a motion."""
    stride = rules.jerk_stride
    if len(xb_world_75) <= 3 * stride:
        return None
    root = xb_world_75[:, :6].astype(np.float64)
    joints = rules.rest_joints @ Rotation.from_rotvec(root[:, 3:]).as_matrix().transpose(0, 2, 1) + root[:, None, :3]
    change = uniform_filter1d(joints, rules.jerk_smooth_window, axis=0, mode="nearest")
    for _ in range(3):
        change = change[stride:] - change[:-stride]
    return float(np.linalg.norm(change, axis=-1).mean() / (stride / FPS) ** 3)
