"""The release's three replay files: making them from a journal, and reading the two that are NPZ files.

`trajectory_before.npz` has the generated motion, before physics. `trajectory_after.npz` has the simulated result.
"""

import hashlib
import io
import json
import math
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np
from numpy.lib import format as npy

from clawfleet.engine.records import EpisodeLog
from clawfleet.engine.skeleton import FPS
from clawfleet.engine.world.config import BULLET
from clawfleet.errors import InputError
from clawfleet.utils.files import json_bytes

REPLAY_FILES = BEFORE, AFTER, MANIFEST = "trajectory_before.npz", "trajectory_after.npz", "replay_manifest.json"

MAX_BYTES = 1 << 30  # unpacked; 1,000 steps among 500 loose objects take a fifth of it
_LARGEST = 1e9


def house_sections(world: str = BULLET) -> dict[str, Any]:
    """The sections of a replay manifest that describe a generated house."""
    return {
        "physics": {"backend": world, "fps": float(FPS)},
        "rendering": {"ego_resolution": [448, 448]},
        "assets": {},  # house and body are generated, not read from files
    }


def replay_files(log: EpisodeLog) -> dict[str, bytes]:
    """The contents of the three files, by name."""
    files = {BEFORE: _npz(_before(log)), AFTER: _npz(_after(log))}
    return {**files, MANIFEST: json_bytes(_manifest(log, files))}


def _before(log: EpisodeLog) -> dict[str, Any]:
    spawn = log.start.spawn
    actions = [step.decision.action for step in log.steps if step.move]
    count = len(spawn.object_names)
    return {
        "xb_world_75": log.generated,
        **_steps(log),
        "step_action_skill": np.array([action.skill for action in actions]),
        "step_action_text": np.array([action.text for action in actions]),
        "step_action_cond": np.array([np.nan if isinstance(a.cond, list) else a.cond for a in actions], np.float32),
        "step_action_cond_json": np.array([_compact(action.cond) for action in actions]),
        "initial_xb_world_75": log.start.initial_xb_world_75.astype(np.float32),
        "initial_human_transl": spawn.poses.transl[0],
        "initial_human_global_orient": spawn.poses.global_orient[0],
        "initial_human_body_pose": spawn.poses.body_pose[0],
        # Every episode has a new world, in which nothing moves yet.
        "initial_human_root_linear_velocity": np.zeros(3, np.float32),
        "initial_human_root_angular_velocity": np.zeros(3, np.float32),
        "initial_human_joint_velocities": np.zeros(3 * spawn.joint_count, np.float32),
        "initial_object_names": np.array(spawn.object_names),
        "initial_object_ids": np.array(spawn.object_ids, np.int32),
        "initial_object_motion_types": np.array(["MotionType.DYNAMIC"] * count),
        "initial_object_position": spawn.poses.object_position[0],
        "initial_object_rotation": spawn.poses.object_rotation[0],
        "initial_object_linear_velocity": np.zeros((count, 3), np.float32),
        "initial_object_angular_velocity": np.zeros((count, 3), np.float32),
        "meta_json": _meta(log, "humanclaw_trajectory_before_v2", "generated_motion_before_half_physics"),
    }


def _after(log: EpisodeLog) -> dict[str, Any]:
    poses, steps = log.poses, _steps(log)
    names = log.start.spawn.object_names if log.moves else ()
    arrays = {
        "transl": poses.transl,
        "global_orient": poses.global_orient,
        "body_pose": poses.body_pose,
        "frame_step": np.repeat(steps["step_indices"], steps["step_lengths"]),
        **steps,
        "object_names": np.array(names),
        "meta_json": _meta(log, "humanclaw_trajectory_after_v1", "actual_half_physics_simulator_state"),
    }
    for index in range(len(names)):
        arrays[f"object_{index:03d}_position"] = poses.object_position[:, index]
        arrays[f"object_{index:03d}_rotation"] = poses.object_rotation[:, index]
    return arrays


def _steps(log: EpisodeLog) -> dict[str, Any]:
    lengths = np.array([len(move.chunk) for move in log.moves], np.int32)
    return {
        "fps": np.float32(FPS),
        "step_indices": np.arange(len(lengths), dtype=np.int32),
        "step_starts": np.cumsum(lengths, dtype=np.int32) - lengths,
        "step_lengths": lengths,
    }


def _manifest(log: EpisodeLog, files: dict[str, bytes]) -> dict[str, Any]:
    metrics, world = log.start.metrics, log.start.replay or house_sections()
    return {
        "schema": "humanclaw_replay_v1",
        "profile": world.get("profile", log.profile),
        "episode": _episode(log),
        "physics": world["physics"],
        "rendering": world["rendering"],
        "execution": {"video_enabled": False, "compute_metrics": metrics, "pre_motion_metric_reset": metrics},
        "assets": world["assets"],
        "coordinate_frames": {
            "trajectory_before": "motion frame, Y up",
            "trajectory_after": "trajectory frame, Z up",
            "object_rotation": "xyzw quaternion",
        },
        "replay": {"input": BEFORE, "reference_output": AFTER, "initial_state_location": BEFORE},
        "initial_state": {"stored_in": BEFORE, "dynamic_object_count": len(log.start.spawn.object_names)},
        "files": {
            name: {"size_bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()} for name, data in files.items()
        },
    }


def _episode(log: EpisodeLog) -> dict[str, Any]:
    episode = log.start.episode
    paths = {name: asset["path"] for name, asset in (log.start.replay or house_sections())["assets"].items()}
    return {
        "episode_id": episode.episode_id,
        "scene_id": paths.get("scene_instance", episode.scene_id),
        "scene_label": episode.scene_id,
        "scene_dataset_config": paths.get("scene_dataset_config"),
        "object_category": episode.object_category,
        "init_offset": list(episode.init_offset),
        "init_yaw": episode.init_yaw,
        "max_steps": log.start.max_steps,
        "rollout_index": episode.rollout,
    }


def _meta(log: EpisodeLog, schema: str, source: str) -> np.ndarray:
    return np.array(_compact({"schema": schema, "state_source": source, "episode": _episode(log)}))


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _npz(arrays: dict[str, Any]) -> bytes:
    buffer = io.BytesIO()
    # This is the driver's largest cost. Using zlib's quickest level, or storing the arrays that barely compress, saved
    # only a sixth of it on real rollouts.
    np.savez_compressed(buffer, **arrays)
    return buffer.getvalue()


class TrajectoryFile:
    """A rollout's NPZ file, which anyone may have written. Every problem is an `InputError` that names the file."""

    def __init__(self, path: Path, keys: Collection[str] | None = None) -> None:
        """With `keys`, only those arrays are unpacked. Arrays that only unpickling could read are left out."""
        self.path = path
        self.arrays: dict[str, np.ndarray] = {}
        try:
            with ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                    raise ValueError(f"it unpacks to more than {MAX_BYTES >> 30} GiB")
                for name in archive.namelist():
                    key = name.removesuffix(".npy")
                    if (keys is None or key in keys) and (array := _member(archive, name)) is not None:
                        self.arrays[key] = array
        except OSError as error:
            raise InputError(f"trajectory {path}: {error.strerror or error}") from None
        except (BadZipFile, ValueError, EOFError, RuntimeError, zlib.error) as error:
            raise InputError(f"trajectory {path}: not a readable NPZ file: {error}") from None

    def numbers(self, key: str, *shape: int | None, gaps: bool = False) -> np.ndarray:
        """A float32 array of finite values. None in `shape` allows any length. With `gaps`, NaN is allowed."""
        array = self._get(key)
        if not array.size and shape[0] in (0, None):  # an empty array may have been saved with any shape
            return np.empty([length or 0 for length in shape], np.float32)
        fits = array.ndim == len(shape) and all(n in (None, m) for n, m in zip(shape, array.shape, strict=True))
        if not fits or array.dtype.kind not in "fiu":
            wanted = ", ".join("any" if length is None else str(length) for length in shape)
            raise self.error(key, f"expected numbers of shape ({wanted}), found {array.dtype} {array.shape}")
        array = array.astype(np.float32)
        if not ((np.abs(array) < _LARGEST) | (np.isnan(array) & gaps)).all():
            raise self.error(key, f"holds a value that is not finite, or is beyond {_LARGEST:g}")
        return array

    def indices(self, key: str) -> np.ndarray:
        array = self._get(key)
        if array.size and (array.ndim != 1 or array.dtype.kind not in "iu"):
            raise self.error(key, f"expected a list of whole numbers, found {array.dtype} {array.shape}")
        return array.ravel().astype(np.int64)

    def texts(self, key: str) -> tuple[str, ...]:
        array = self._get(key)
        if array.size and (array.ndim != 1 or array.dtype.kind != "U"):
            raise self.error(key, f"expected a list of texts, found {array.dtype} {array.shape}")
        return tuple(array.ravel().tolist())

    def error(self, key: str, cause: str) -> InputError:
        return InputError(f"trajectory {self.path}: {key}: {cause}")

    def _get(self, key: str) -> np.ndarray:
        if (array := self.arrays.get(key)) is None:
            raise self.error(key, "missing, or not a plain array")
        return array


def _member(archive: ZipFile, name: str) -> np.ndarray | None:
    """Reads one array, after checking that its header does not ask for more memory than it has data."""
    with archive.open(name) as file:
        header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = header(file)
        if dtype.hasobject:
            return None
        if math.prod(shape) * max(dtype.itemsize, 1) > archive.getinfo(name).file_size:
            raise ValueError(f"{name} is shorter than its header says")
        file.seek(0)
        return npy.read_array(file, allow_pickle=False)
