"""Unit quaternions (xyzw) over any leading axes. SciPy's `Rotation` is several times slower on such small arrays."""

import numpy as np

# A component of a·b sums a's w, x, y and z, in that order, times these components of b, with these signs.
_ORDER = np.array([[0, 3, 2, 1], [1, 2, 3, 0], [2, 1, 0, 3], [3, 0, 1, 2]])
_SIGNS = np.array([[1.0, 1, 1, -1], [1, -1, 1, 1], [1, 1, -1, 1], [1, -1, -1, -1]])
_WXYZ, _YZX, _ZXY = np.array([[3, 0, 1, 2]]), np.array([1, 2, 0]), np.array([2, 0, 1])


def multiply(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a[..., _WXYZ] * _SIGNS * b[..., _ORDER]).sum(axis=-1)


def unit(q: np.ndarray) -> np.ndarray:
    return q / length(q)


def rotate(q: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    across = _cross(q, vectors)
    return vectors + 2 * (q[..., 3:] * across + _cross(q, across))


def length(vectors: np.ndarray) -> np.ndarray:
    """The length of each vector, with the last axis kept."""
    return np.sqrt((vectors * vectors).sum(axis=-1, keepdims=True))


def from_rotvec(rotvec: np.ndarray) -> np.ndarray:
    angle = np.maximum(length(rotvec), 1e-30)
    return np.concatenate([rotvec * (np.sin(angle / 2) / angle), np.cos(angle / 2)], axis=-1)


def to_rotvec(q: np.ndarray) -> np.ndarray:
    """The rotation vectors of the shorter arcs."""
    sine, cosine = np.maximum(length(q[..., :3]), 1e-30), q[..., 3:]
    return q[..., :3] * np.copysign(2 * np.arctan2(sine, np.abs(cosine)) / sine, cosine)


def to_matrix(q: np.ndarray) -> np.ndarray:
    """The rotation matrices, (..., 3, 3)."""
    return rotate(q[..., None, :], np.eye(3)).swapaxes(-1, -2)


def _cross(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a[..., _YZX] * b[..., _ZXY] - a[..., _ZXY] * b[..., _YZX]
