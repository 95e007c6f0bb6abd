"""Joint names in SMPL-X order, and the rest pose of clawfleet's own body."""

import numpy as np

FPS = 30

_FINGERS = [f"{finger}{i}" for finger in ("index", "middle", "pinky", "ring", "thumb") for i in (1, 2, 3)]

# name: (parent, rest position). Metres from the pelvis in a T-pose: Y up, +Z forward, +X to the body's left.
_REST = {
    "pelvis": (-1, (0.0, 0.0, 0.0)),
    "left_hip": (0, (0.09, -0.06, 0.0)),
    "right_hip": (0, (-0.09, -0.06, 0.0)),
    "spine1": (0, (0.0, 0.11, 0.0)),
    "left_knee": (1, (0.09, -0.47, 0.0)),
    "right_knee": (2, (-0.09, -0.47, 0.0)),
    "spine2": (3, (0.0, 0.24, 0.0)),
    "left_ankle": (4, (0.09, -0.87, 0.0)),
    "right_ankle": (5, (-0.09, -0.87, 0.0)),
    "spine3": (6, (0.0, 0.34, 0.0)),
    "left_foot": (7, (0.09, -0.93, 0.13)),
    "right_foot": (8, (-0.09, -0.93, 0.13)),
    "neck": (9, (0.0, 0.52, 0.0)),
    "left_collar": (9, (0.06, 0.43, 0.0)),
    "right_collar": (9, (-0.06, 0.43, 0.0)),
    "head": (12, (0.0, 0.61, 0.02)),
    "left_shoulder": (13, (0.18, 0.45, 0.0)),
    "right_shoulder": (14, (-0.18, 0.45, 0.0)),
    "left_elbow": (16, (0.45, 0.45, 0.0)),
    "right_elbow": (17, (-0.45, 0.45, 0.0)),
    "left_wrist": (18, (0.70, 0.45, 0.0)),
    "right_wrist": (19, (-0.70, 0.45, 0.0)),
    "left_hand": (20, (0.79, 0.45, 0.0)),
    "right_hand": (21, (-0.79, 0.45, 0.0)),
}

JOINTS = tuple(_REST)  # the 24 joints of a motion frame
PARENTS = tuple(parent for parent, _ in _REST.values())
REST_JOINTS = np.array([position for _, position in _REST.values()])

# The 54 entries of a simulator's `body_pose`.
POSE_JOINTS = (
    *JOINTS[1:22],
    "jaw",
    "left_eye_smplhf",
    "right_eye_smplhf",
    *(f"{side}_{finger}" for side in ("left", "right") for finger in _FINGERS),
)

# As in SMPL, a frame's translation is not the pelvis: pelvis = translation + PELVIS_OFFSET, at any orientation.
PELVIS_OFFSET = np.array([0.0, -0.22, 0.0])
# Soles lie this far below the toe joints, which are at y = 0 in a standing motion frame.
SOLE_DEPTH = 0.02

GROUP_STEMS = {  # body group: parts of its links' names; any other link belongs to the torso
    "head": ("head", "jaw", "eye"),
    "hand_arm": ("collar", "shoulder", "elbow", "wrist", "index", "middle", "pinky", "ring", "thumb"),
    "leg": ("hip", "knee", "ankle", "foot"),
}
