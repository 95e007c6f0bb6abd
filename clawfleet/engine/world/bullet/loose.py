"""The loose objects of a simulation, put to sleep while they lie still."""

import operator

import numpy as np

from clawfleet.engine.world.bullet.client import Client, pybullet

STILL = (2e-4,) * 3 + (5e-4,) * 4  # the most that a still pose drifts: metres, then quaternion components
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
        self._rows = self._checked = self._read()
        self._poses = np.reshape(self._rows, (-1, 7))
        self._stale = False
        self._anchors = list(self._rows)  # where each was when it last moved
        self._still_checks = [0] * len(handles)
        self._paired_at = np.empty((0, 7))
        self._pairs: list[tuple[int, int]] = []

    @property
    def poses(self) -> np.ndarray:
        """(K, 7): positions and quaternions. It stays the same array while nothing moves."""
        self._refresh()
        return self._poses

    def stepped(self) -> None:
        """Call after each step."""
        self._stale = True
        self._steps += 1
        if self._steps % STEPS_PER_CHECK == 0:
            self._check()

    def pairs(self) -> list[tuple[int, int]]:
        """The handles of those that touch each other, after a collision pass."""
        if self.poses is not self._paired_at:
            self._paired_at = self.poses
            touching = {point[1:3] for point in self._client.getContactPoints()}
            self._pairs = sorted({(min(pair), max(pair)) for pair in touching if set(pair).issubset(self._handles)})
        return self._pairs

    def _refresh(self) -> None:
        if self._stale and (rows := self._read()) != self._rows:
            self._rows, self._poses = rows, np.array(rows)
        self._stale = False

    def _check(self) -> None:
        self._refresh()
        for index, (row, anchor) in enumerate(zip(self._rows, self._anchors, strict=True)):
            checks = self._still_checks[index]
            moved = row != self._checked[index] and any(map(_apart, row, anchor, STILL))
            self._still_checks[index] = 0 if moved else checks + 1
            if moved:
                self._anchors[index] = row
                if checks >= STILL_CHECKS:
                    self._set(index, pybullet.ACTIVATION_STATE_DISABLE_SLEEPING)
            elif checks + 1 == STILL_CHECKS:
                self._set(index, pybullet.ACTIVATION_STATE_ENABLE_SLEEPING)
                self._set(index, pybullet.ACTIVATION_STATE_SLEEP)
        self._checked = self._rows

    def _read(self) -> list[tuple[float, ...]]:
        read, client = pybullet.getBasePositionAndOrientation, self._client.id
        return [operator.add(*read(handle, client)) for handle in self._handles]

    def _set(self, index: int, state: int) -> None:
        self._client.changeDynamics(self._handles[index], -1, activationState=state)


def _apart(a: float, b: float, limit: float) -> bool:
    return abs(a - b) > limit
