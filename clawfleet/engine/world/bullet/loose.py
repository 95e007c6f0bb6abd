"""The loose objects of a simulation, put to sleep while they lie still."""

import numpy as np

from clawfleet.engine.world.bullet.client import Client, pybullet

STILL = np.array([2e-4] * 3 + [5e-4] * 4)  # the most that a still pose drifts: metres, then quaternion components
STEPS_PER_CHECK = 4
STILL_CHECKS = 6


class LooseObjects:
    """A sleeping object costs nothing and cannot creep. Bullet wakes it when something awake comes near.

    Bullet's own rule for falling asleep (under 0.8 m/s for two seconds) would freeze a chair in mid-topple.
    """

    def __init__(self, client: Client, handles: list[int]) -> None:
        self._client = client
        self._handles = handles
        self._steps = 0
        self._poses: np.ndarray | None = None
        self._anchors = self.poses.copy()  # where each was when it last moved
        self._still_checks = np.zeros(len(handles), int)
        self._pairs: list[tuple[int, int]] = []
        self._paired_at = np.empty((0, 7))

    @property
    def poses(self) -> np.ndarray:
        """(K, 7): positions and quaternions."""
        if self._poses is None:
            self._poses = self._read()
        return self._poses

    def stepped(self) -> None:
        """Call after each step."""
        self._poses = None
        self._steps += 1
        if self._steps % STEPS_PER_CHECK:
            return
        poses = self.poses
        moved = (np.abs(poses - self._anchors) > STILL).any(axis=1)
        self._set(moved & (self._still_checks >= STILL_CHECKS), pybullet.ACTIVATION_STATE_DISABLE_SLEEPING)
        self._anchors[moved] = poses[moved]
        self._still_checks = np.where(moved, 0, self._still_checks + 1)
        self._set(self._still_checks == STILL_CHECKS, pybullet.ACTIVATION_STATE_ENABLE_SLEEPING)
        self._set(self._still_checks == STILL_CHECKS, pybullet.ACTIVATION_STATE_SLEEP)

    def pairs(self) -> list[tuple[int, int]]:
        """The handles of those that touch each other, after a collision pass."""
        if not np.array_equal(self.poses, self._paired_at):
            self._paired_at = self.poses
            touching = {(min(point[1:3]), max(point[1:3])) for point in self._client.getContactPoints()}
            self._pairs = sorted(pair for pair in touching if set(pair).issubset(self._handles))
        return self._pairs

    def _read(self) -> np.ndarray:
        poses = map(self._client.getBasePositionAndOrientation, self._handles)
        return np.reshape([position + rotation for position, rotation in poses], (-1, 7))

    def _set(self, chosen: np.ndarray, state: int) -> None:
        for index in np.flatnonzero(chosen):
            self._client.changeDynamics(self._handles[index], -1, activationState=state)
