"""The half-physics controller: it turns wanted frames into velocities, and lets contacts decide what comes of them.

Rotations are absolute and translation is relative, so a blocked body walks on the spot and never catches up.
"""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.skeleton import FPS, POSE_JOINTS
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.frames import SWAP, Motion, swap
from clawfleet.engine.world.physics import GRAVITY, Physics
from clawfleet.engine.world.readings import Contact, Poses

DT = 1 / FPS
SUBSTEPS = 4
H = DT / SUBSTEPS
MAX_SPIN = np.pi / 6 / DT  # rad/s
SOFT_GAINS = {"shoulder": 0.03, "wrist": 0.1, "ankle": 0.1}  # every other joint has 1

_Snapshot = tuple[np.ndarray, ...]  # the port's pose, then its object poses


class Controller:
    def __init__(self, physics: Physics, shift: np.ndarray) -> None:
        """`shift` goes from a motion's translation to the body's root, in the trajectory frame."""
        self._physics = physics
        self._shift = shift
        self._entries = [POSE_JOINTS.index(name) for name in physics.joints]
        self._gains = np.array([SOFT_GAINS.get(name.rpartition("_")[2], 1.0) for name in physics.joints])

    def reset(self, motion: Motion) -> Poses:
        """Place the body in the first frame. It is not settled: it falls during the first chunk."""
        roots, joints = self._rotations(motion)
        self._physics.place(swap(self._shift + motion.transl[0]), roots[0], joints[0])
        return self._poses([(*self._physics.pose(), *self._physics.object_poses())])

    def play(self, motion: Motion, *, contacts: bool) -> tuple[Poses, list[Contact], list[tuple[int, str, str]]]:
        """Follow one chunk. Returns what each frame left: poses, the body's contacts, and touching loose objects."""
        physics, snapshots, touches, pairs = self._physics, [], [], []
        moves = swap(np.diff(motion.transl, axis=0, prepend=motion.transl[:1]))  # so the first frame stands still
        pose = physics.pose()
        for frame, wanted in enumerate(zip(moves, *self._rotations(motion), strict=True)):
            self._frame(pose, *wanted)
            if contacts:
                touching, paired = physics.contacts(frame)
                touches += touching
                pairs += paired
            pose = physics.pose()
            snapshots.append((*pose, *physics.object_poses()))
        return self._poses(snapshots), touches, pairs

    def _frame(self, pose: _Snapshot, move: np.ndarray, root: np.ndarray, joints: np.ndarray) -> None:
        physics, (_, present_root, targets) = self._physics, pose
        command = move.astype(float) / DT
        command[1] += min(0.0, physics.velocity()[1])  # a fall carries over; a rise does not
        spin = quat.to_rotvec(quat.multiply(quat.invert(targets), joints)) / DT
        physics.set_spin(_cap(quat.to_rotvec(quat.multiply(root, quat.invert(present_root))) / DT), _cap(spin))

        turn = quat.from_rotvec(spin * H)  # not capped: the motors make up what the cap took
        velocity = command.copy()
        for substep in range(SUBSTEPS):
            if substep % 2 == 0:
                velocity[::2] = command[::2]  # friction has eaten into x and z
            velocity[1] -= GRAVITY * H / 2
            physics.set_velocity(velocity)
            physics.drive(targets, self._gains)
            physics.step(H)
            velocity = physics.velocity()
            velocity[1] -= GRAVITY * H / 2
            targets = quat.multiply(targets, turn)
        physics.set_velocity(velocity)

    def _rotations(self, motion: Motion) -> tuple[np.ndarray, np.ndarray]:
        """(T, 4) for the root, in the world, and (T, J, 4)."""
        roots = (SWAP * Rotation.from_rotvec(motion.global_orient.astype(float))).as_quat()
        return roots, quat.from_rotvec(motion.body_pose[:, self._entries].astype(float))

    def _poses(self, snapshots: Sequence[_Snapshot]) -> Poses:
        position, root, joints, centers, rotations = (np.array(column) for column in zip(*snapshots, strict=True))
        body_pose = np.zeros((len(snapshots), len(POSE_JOINTS), 3), np.float32)
        body_pose[:, self._entries] = quat.to_rotvec(joints)
        return Poses(
            transl=(swap(position) - self._shift).astype(np.float32),
            global_orient=quat.to_rotvec(quat.multiply(SWAP.as_quat(), root)).astype(np.float32),
            body_pose=body_pose,
            object_position=swap(centers).astype(np.float32),
            object_rotation=quat.multiply(SWAP.as_quat(), rotations).astype(np.float32),
        )


def _cap(spin: np.ndarray) -> np.ndarray:
    return spin * (MAX_SPIN / np.maximum(quat.length(spin), MAX_SPIN))
