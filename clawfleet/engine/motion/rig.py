"""A simple rig for procedural motion: 17 controls, turned into motion frames by leg IK and forward kinematics."""

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import POSITIONS, VELOCITIES
from clawfleet.engine.motion.manifest import COLUMNS
from clawfleet.engine.skeleton import JOINTS, PARENTS, PELVIS_OFFSET, REST_JOINTS, SOLE_DEPTH

# Columns of a control vector, in metres and radians. X, Y, Z place the pelvis. SWING is positive while the left leg
# is ahead, and drives the arms and the twist of the hips. SEATED, from 0 to 1, brings the hands to the lap.
X, Y, Z, YAW, LEAN, SWING, SEATED = range(7)
# A foot has X, Y, Z (the position of its toe joint if it lay flat), YAW and PITCH (positive lifts the heel).
LEFT, RIGHT = slice(7, 12), slice(12, 17)
PITCH = 4
CONTROLS = 17
SIDES = (("left", 1, LEFT), ("right", -1, RIGHT))

_REST = dict(zip(JOINTS, REST_JOINTS, strict=True))
_THIGH = float(np.linalg.norm(_REST["left_knee"] - _REST["left_hip"]))
_SHIN = float(np.linalg.norm(_REST["left_ankle"] - _REST["left_knee"]))
_REACH = _THIGH + _SHIN - 0.002  # a knee never locks
_ANKLE = _REST["left_ankle"] - _REST["left_foot"]  # from the toe joint
_HEEL = np.array([0.0, -SOLE_DEPTH, _ANKLE[2] - 0.05])
_HIP_TWIST, _HIP_ROLL = -0.22, -0.08  # per radian of SWING
_ARM_DROP = np.radians(84)  # from the T-pose: the hands just clear the thighs


def axis_rotation(axis: int, angle: np.ndarray) -> np.ndarray:
    """Rotation matrices (..., 3, 3) about the X, Y or Z axis."""
    i, j = (axis + 1) % 3, (axis + 2) % 3
    matrix = np.zeros((*np.shape(angle), 3, 3))
    matrix[..., axis, axis] = 1
    matrix[..., i, i] = matrix[..., j, j] = np.cos(angle)
    matrix[..., j, i] = np.sin(angle)
    matrix[..., i, j] = -matrix[..., j, i]
    return matrix


def rotate(matrix: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return np.einsum("...ij,...j->...i", matrix, vector)


def hip_heading(controls: np.ndarray) -> np.ndarray:
    return controls[..., YAW] + _HIP_TWIST * controls[..., SWING]


def highest_pelvis(controls: np.ndarray) -> np.ndarray:
    """The greatest pelvis height from which both legs reach their feet."""
    root = _root(controls)
    slack = []
    for name, _, foot in SIDES:
        leg = controls[..., :3] + root @ _REST[f"{name}_hip"] - _ankle(controls[..., foot])
        slack.append(np.sqrt(np.maximum(_REACH**2 - leg[..., X] ** 2 - leg[..., Z] ** 2, 0.01)) - leg[..., Y])
    return controls[..., Y] + np.minimum(*slack)


def to_frames(controls: np.ndarray) -> np.ndarray:
    """(N, T, 17) controls as (N, T, 219) frames. The last velocity repeats the one before it."""
    root = _root(controls)
    local = {"pelvis": root, **_upper_body(controls)}
    for name, _, foot in SIDES:
        local |= _leg(name, root, controls, controls[..., foot])

    frames = np.zeros((*controls.shape[:2], COLUMNS), np.float32)
    world, joints = [root], [controls[..., :3]]
    for j, parent in enumerate(PARENTS[1:], 1):
        joints.append(joints[parent] + world[parent] @ (REST_JOINTS[j] - REST_JOINTS[parent]))
        world.append(world[parent] @ local[JOINTS[j]] if JOINTS[j] in local else world[parent])
    for name, matrix in local.items():
        column = 3 + 3 * JOINTS.index(name)
        frames[..., column : column + 3] = _rotation_vectors(matrix)
    frames[..., :3] = controls[..., :3] - PELVIS_OFFSET
    frames[..., POSITIONS] = np.concatenate(joints, -1)
    frames[:, :-1, VELOCITIES] = np.diff(frames[..., POSITIONS], axis=1)
    frames[:, -1, VELOCITIES] = frames[:, -2, VELOCITIES]
    return frames


def _rotation_vectors(m: np.ndarray) -> np.ndarray:
    """Converts matrices through quaternions, which is much faster than SciPy's checked `from_matrix`.

    This needs the quaternion's w to be far from zero, as it is for the rig's rotations.
    """
    x, y, z = m[..., 2, 1] - m[..., 1, 2], m[..., 0, 2] - m[..., 2, 0], m[..., 1, 0] - m[..., 0, 1]
    quaternions = np.stack([x, y, z, 1 + np.einsum("...ii", m)], -1)
    return Rotation.from_quat(quaternions.reshape(-1, 4)).as_rotvec().reshape(m.shape[:-1])


def _tilt(controls: np.ndarray) -> np.ndarray:
    """The pelvis's pitch: half of the lean, and a backward roll when seated."""
    return 0.5 * controls[..., LEAN] - 0.15 * controls[..., SEATED]


def _root(controls: np.ndarray) -> np.ndarray:
    # In this order the hip line's heading is exactly `hip_heading`.
    roll = axis_rotation(Z, _HIP_ROLL * controls[..., SWING])
    return axis_rotation(Y, hip_heading(controls)) @ roll @ axis_rotation(X, _tilt(controls))


def _ankle(foot: np.ndarray) -> np.ndarray:
    """The ankle's position. A foot pivots on its toe joint if the heel is up, and on its heel if the toes are."""
    pivot = np.where(foot[..., PITCH, None] < 0, _HEEL, 0)
    pitched = pivot + rotate(axis_rotation(X, foot[..., PITCH]), _ANKLE - pivot)
    return foot[..., :3] + rotate(axis_rotation(Y, foot[..., YAW]), pitched)


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def _leg(name: str, root: np.ndarray, controls: np.ndarray, foot: np.ndarray) -> dict[str, np.ndarray]:
    """Two-bone IK. The knee is a hinge that points between the foot's heading and the body's."""
    leg = controls[..., :3] + root @ _REST[f"{name}_hip"] - _ankle(foot)
    length = np.minimum(np.linalg.norm(leg, axis=-1), _REACH)
    up = _unit(leg)
    hinge = axis_rotation(Y, 0.7 * foot[..., YAW] + 0.3 * controls[..., YAW])[..., X]
    hinge = _unit(hinge - up * np.sum(hinge * up, -1, keepdims=True))
    hip_bend = np.arccos((_THIGH**2 + length**2 - _SHIN**2) / (2 * _THIGH * length))
    knee = axis_rotation(X, np.arccos((length**2 - _THIGH**2 - _SHIN**2) / (2 * _THIGH * _SHIN)))
    thigh = np.stack([hinge, up, np.cross(hinge, up)], -1) @ axis_rotation(X, -hip_bend)
    yaw, pitch = axis_rotation(Y, foot[..., YAW]), axis_rotation(X, foot[..., PITCH])
    return {
        f"{name}_hip": root.swapaxes(-1, -2) @ thigh,
        f"{name}_knee": knee,
        f"{name}_ankle": (thigh @ knee).swapaxes(-1, -2) @ yaw @ pitch,
        f"{name}_foot": axis_rotation(X, -np.maximum(foot[..., PITCH], 0)),  # the toes stay level under a lifted heel
    }


def _upper_body(controls: np.ndarray) -> dict[str, np.ndarray]:
    """Spine and arm rotations. The spine cancels the hips' twist and roll, to keep the head's camera steady."""
    swing, seated, lean = controls[..., SWING], controls[..., SEATED], controls[..., LEAN]
    bend = axis_rotation(X, (lean - _tilt(controls)) / 3)
    spine = bend @ axis_rotation(Z, -_HIP_ROLL * swing / 3) @ axis_rotation(Y, -_HIP_TWIST * swing / 3)
    pose = {"spine1": spine, "spine2": spine, "spine3": spine}
    for name, side, _ in SIDES:
        ahead = -side * swing
        drop = axis_rotation(Z, -side * (_ARM_DROP + 0.03 * seated))
        pitch = axis_rotation(X, 0.06 - ahead - lean - 0.25 * seated)
        pose[f"{name}_shoulder"] = pitch @ axis_rotation(Y, -side * 0.3 * seated) @ drop
        pose[f"{name}_elbow"] = axis_rotation(Y, -side * (0.28 + 0.45 * ahead + 0.85 * seated))
    return pose
