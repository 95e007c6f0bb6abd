"""Reads AMASS clips and the SMPL body model, and cuts clips into training chunks.

Both kinds of file are `.npz` archives, and nothing in them is unpickled.
"""

import glob
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import POSITIONS, VELOCITIES, posed_joints, recentre
from clawfleet.engine.motion.manifest import COLUMNS, FUTURE, HISTORY
from clawfleet.engine.skeleton import FPS, JOINTS
from clawfleet.errors import InputError

SUFFIX = "_poses.npz"
MAX_BYTES = 1 << 30  # of an archive, unpacked
Z_UP_TO_Y_UP = Rotation.from_euler("x", -90, degrees=True)
_BODY = 66  # a clip's numbers for the root and 21 joints; fingers follow
_LARGEST = 1e4  # limit on any value, in metres, radians or frames a second
LENGTH = HISTORY + FUTURE  # frames in a training chunk
SPACING = 5  # source frames from one chunk's start to the next's, whatever the frame rate
_BLOCK = 256  # chunks cut at once


class UnusableArchive(Exception):
    """An archive cannot be used. The message names no file, so that skipped clips can be counted by reason."""


@dataclass(frozen=True)
class Clip:
    poses: np.ndarray  # (T, 75), Y up: translation, root orientation and 23 joint rotations, of which two are zero
    stride: int  # source frames in a thirtieth of a second

    @property
    def chunk_starts(self) -> range:
        return range(0, len(self.poses) - LENGTH * self.stride, SPACING)  # a 21st frame gives the last velocity


def find_clips(root: Path) -> list[str]:
    """Each clip's path under `root`, without its suffix."""
    if not root.is_dir():
        raise InputError(f"--amass {root}: not a folder")
    found = glob.glob(f"**/*{SUFFIX}", root_dir=root, recursive=True)  # noqa: PTH207 (follows linked folders)
    if not found:
        raise InputError(
            f"--amass {root}: holds no *{SUFFIX}; unpack AMASS's SMPL+H downloads there, not the SMPL-X ones"
        )
    return sorted(name.removesuffix(SUFFIX) for name in found)


def read_clip(path: Path) -> Clip:
    rate, poses, translation = _read(path, "mocap_framerate", "poses", "trans")
    if rate.size != 1 or rate.item() < FPS / 2:
        raise UnusableArchive(f"mocap_framerate: expected one number of at least {FPS // 2}")
    if poses.ndim != 2 or poses.shape[1] < _BODY:
        raise UnusableArchive(f"poses: expected a row of at least {_BODY} numbers for each frame")
    if translation.shape != (len(poses), 3):
        raise UnusableArchive("trans: expected a row of 3 numbers for each frame of poses")
    upright = np.zeros((len(poses), 75))
    if len(poses):
        # The translation is turned as if it were the pelvis, as in the release: that only shifts the whole clip.
        upright[:, :3] = Z_UP_TO_Y_UP.apply(translation)
        upright[:, 3:6] = (Z_UP_TO_Y_UP * Rotation.from_rotvec(poses[:, :3])).as_rotvec()
        upright[:, 6 : 3 + _BODY] = poses[:, 3:_BODY]
    return Clip(upright, max(1, round(rate.item() / FPS)))


def read_rest_joints(path: Path) -> np.ndarray:
    """The 24 joints of an SMPL model's mean shape in its rest pose, (24, 3)."""
    try:
        vertices, regressor = _read(path, "v_template", "J_regressor")
        if vertices.ndim != 2 or vertices.shape[1] != 3:
            raise UnusableArchive(f"v_template: expected shape (vertices, 3), found {vertices.shape}")
        if regressor.shape != (expected := (len(JOINTS), len(vertices))):
            raise UnusableArchive(
                f"J_regressor: expected shape {expected}, found {regressor.shape}; use SMPL, not SMPL+H or SMPL-X"
            )
    except UnusableArchive as error:
        raise InputError(f"SMPL model {path}: {error}") from None
    return regressor @ vertices


def _read(path: Path, *keys: str) -> list[np.ndarray]:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if sum(member.file_size for member in ZipFile(file).infolist()) > MAX_BYTES:
                raise UnusableArchive(f"larger than the limit of {MAX_BYTES >> 30} GiB, unpacked")
            return [_numbers(archive, key) for key in keys]
    except UnusableArchive:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise UnusableArchive(error.strerror) from None
    except Exception:  # a damaged archive can raise nearly anything
        raise UnusableArchive("not a whole .npz archive") from None


def _numbers(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    if key not in archive:
        raise UnusableArchive(f"{key}: missing")
    try:
        values = archive[key].astype(float)
    except ValueError:
        raise UnusableArchive(
            f"{key}: expected a plain array of numbers; text and pickled objects are not read"
        ) from None
    if not (np.abs(values) < _LARGEST).all():
        raise UnusableArchive(f"{key}: holds NaN or a number beyond {_LARGEST:g}")
    return values


def cut_chunks(clip: Clip, rest: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the clip's chunks in order, in float32 blocks (N, 20, 219), each re-centred on its last history frame."""
    frames = np.zeros((len(clip.poses), COLUMNS))
    frames[:, : POSITIONS.start] = clip.poses
    frames[:, POSITIONS] = posed_joints(clip.poses, rest).reshape(len(frames), -1)
    frames[: -clip.stride, VELOCITIES] = frames[clip.stride :, POSITIONS] - frames[: -clip.stride, POSITIONS]
    starts = np.array(clip.chunk_starts)
    for first in range(0, len(starts), _BLOCK):
        rows = starts[first : first + _BLOCK, None] + clip.stride * np.arange(LENGTH)
        yield np.stack([state.history for state in recentre(frames[rows], HISTORY - 1)])
