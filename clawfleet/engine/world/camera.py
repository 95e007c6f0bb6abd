"""Pinhole cameras, and the one between the body's eyes."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

EGO_SIZE = 448


@dataclass(frozen=True, kw_only=True)
class Camera:
    eye: ArrayLike
    target: ArrayLike
    up: ArrayLike = (0.0, 1.0, 0.0)  # must not be parallel to the line of sight
    width: int = EGO_SIZE
    height: int = EGO_SIZE
    fov: float = 90.0  # horizontal, degrees

    @property
    def matrix(self) -> np.ndarray:
        """(4, 4), camera to world. The camera looks along its -z."""
        back = np.subtract(self.eye, self.target, dtype=float)
        right = np.cross(np.asarray(self.up, float), back)
        if not np.linalg.norm(right) > 0:
            raise ValueError("a camera needs a line of sight that is not parallel to its up vector")
        axes = np.column_stack([right, np.cross(back, right), back])
        matrix = np.eye(4)
        matrix[:3, :3] = axes / np.linalg.norm(axes, axis=0)
        matrix[:3, 3] = self.eye
        return matrix


def ego_camera(left_eye: np.ndarray, right_eye: np.ndarray, head_rotation: np.ndarray) -> Camera:
    """Just ahead of the eyes, pitched 33.7° below the head's forward axis."""
    up, forward = head_rotation[:, 1], head_rotation[:, 2]
    eye = (left_eye + right_eye) / 2 + 0.02 * forward
    return Camera(eye=eye, target=eye + 0.6 * forward - 0.4 * up, up=up)
