"""Unit quaternions, xyzw, over any leading axes. In the controller's loop a SciPy Rotation costs several times more."""

import numpy as np

_CONJUGATE = np.array([-1.0, -1.0, -1.0, 1.0])
# a·b = L(a) b, where L(a) holds a's components in this order and with these signs.
_ORDER = np.array([[3, 2, 1, 0], [2, 3, 0, 1], [1, 0, 3, 2], [0, 1, 2, 3]])
_SIGNS = np.array([[1.0, -1, 1, 1], [1, 1, -1, 1], [-1, 1, 1, 1], [-1, -1, -1, 1]])


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a[..., _ORDER] * _SIGNS * b[..., None, :]).sum(axis=-1)


def invert(q: np.ndarray) -> np.ndarray:
    return q * _CONJUGATE


def length(vectors: np.ndarray) -> np.ndarray:
    """With the last axis kept."""
    return np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))


def from_rotvec(rotvec: np.ndarray) -> np.ndarray:
    angle = np.maximum(length(rotvec), 1e-30)
    return np.concatenate([rotvec * (np.sin(angle / 2) / angle), np.cos(angle / 2)], axis=-1)


def to_rotvec(q: np.ndarray) -> np.ndarray:
    """By the shorter arc."""
    sine, cosine = np.maximum(length(q[..., :3]), 1e-30), q[..., 3:]
    return q[..., :3] * np.copysign(2 * np.arctan2(sine, np.abs(cosine)) / sine, cosine)


def to_matrix(q: np.ndarray) -> np.ndarray:
    """(..., 3, 3)."""
    q = q[..., None, :]
    return multiply(multiply(q, np.eye(4)[:3]), invert(q))[..., :3].swapaxes(-1, -2)
