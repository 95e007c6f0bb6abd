"""What the half-physics controller needs of a physics engine. World frame; quaternions are xyzw."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from clawfleet.engine.world.readings import Contact

GRAVITY = 9.8


class Physics(Protocol):
    """One body in one scene. The body has a free root and J spherical joints; the scene has K loose objects."""

    joints: tuple[str, ...]  # each named as its child link, in the order of every (J, ...) array
    loose: tuple[str, ...]  # sorted, in the order of every (K, ...) array

    def place(self, position: np.ndarray, rotation: np.ndarray, joints: np.ndarray) -> None:
        """Put the body, at rest, in a pose: (3,), (4,), (J, 4)."""

    def pose(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The body's pose, as `place` takes it."""

    def velocity(self) -> Sequence[float]:
        """The root's linear velocity."""

    def set_velocity(self, velocity: Sequence[float]) -> None: ...

    def root_turn(self, orient: np.ndarray) -> np.ndarray:
        """The rotation vector, in world axes, from the root's rotation to `orient`, one in the trajectory frame."""

    def begin_frame(self, velocity: Sequence[float], root_spin: np.ndarray, joint_spins: np.ndarray) -> None:
        """Write every velocity: the root's two in world axes, and (J, 3), each in its child link's axes."""

    def drive(self, targets: Sequence[Sequence[float]], gains: Sequence[float]) -> None:
        """Aim the motors at (J, 4). In one step of h, each changes its joint's velocity by 0.2·gain·error/h."""

    def step(self, seconds: float) -> None:
        """Advance once. Loose objects feel gravity; the body feels only contacts and its motors."""

    def object_poses(self) -> tuple[np.ndarray, np.ndarray]:
        """(K, 3) centres and (K, 4) rotations."""

    def contacts(self, frame: int) -> tuple[list[Contact], list[tuple[int, str, str]]]:
        """Detect collisions now: the body's contact points, and the pairs of loose objects that touch."""
