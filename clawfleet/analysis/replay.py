"""Reads a rollout's folder, reopens the world that it ran in, and replays its motion through physics.

The folder may have been written by clawfleet or by the release.
"""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from pydantic import AliasPath, BaseModel, Field, field_validator

from clawfleet.engine.ports import FleetError
from clawfleet.engine.release.assets import PrintableText, size_and_sha256
from clawfleet.engine.release.profile import PhysicsSection, RenderingSection, find_release
from clawfleet.engine.release.release import habitat_setup
from clawfleet.engine.skeleton import POSE_JOINTS
from clawfleet.engine.store.trajectories import AFTER, BEFORE, MANIFEST, TrajectoryFile
from clawfleet.engine.tasks.houses import house
from clawfleet.engine.world import quaternions as quat
from clawfleet.engine.world.config import (
    BUILD_ADVICE,
    DEFAULT_DEVICE,
    HABITAT,
    HOUSE_WORLDS,
    HabitatSetup,
    make_house_world,
)
from clawfleet.engine.world.interface import Playback, Poses, World, fill_missing_poses
from clawfleet.errors import InputError
from clawfleet.utils.files import require_folder
from clawfleet.utils.strict_model import read_model
from clawfleet.utils.validation import user_path

if TYPE_CHECKING:
    from clawfleet.engine.world.habitat.world import HabitatRuntime

_BODY_SHAPES = {"transl": (3,), "global_orient": (3,), "body_pose": (len(POSE_JOINTS), 3)}
_OBJECT_WIDTHS = {"position": 3, "rotation": 4}
# The name in a replay manifest of each file that a `HabitatSetup` needs.
_ASSET_NAMES = {
    "dataset": "scene_dataset_config",
    "physics_config": "physics_config",
    "urdf": "agent_urdf",
    "shift": "agent_shift_npy",
}


class _ManifestEpisode(BaseModel, coerce_numbers_to_str=True):
    scene_label: PrintableText
    episode_id: str
    object_category: PrintableText
    max_steps: int


class _ManifestAsset(BaseModel):
    path: PrintableText
    sha256: str | None = None


class ReplayManifest(BaseModel):
    """The parts of `replay_manifest.json` that are needed to reopen the world."""

    schema_name: Literal["humanclaw_replay_v1"] = Field(alias="schema")
    episode: _ManifestEpisode
    compute_metrics: bool = Field(validation_alias=AliasPath("execution", "compute_metrics"))
    physics: PhysicsSection | None  # None for a generated house
    backend: str = Field("", validation_alias=AliasPath("physics", "backend"))
    rendering: RenderingSection
    assets: dict[str, _ManifestAsset]

    @field_validator("physics", mode="before")
    @classmethod
    def _drop_house_physics(cls, value: Any) -> Any:
        return None if isinstance(value, dict) and value.get("backend") in tuple(HOUSE_WORLDS) else value

    @field_validator("rendering", mode="before")
    @classmethod
    def _drop_light_strength(cls, value: Any) -> Any:
        return {k: v for k, v in value.items() if k != "room_light_strength"} if isinstance(value, dict) else value


@dataclass
class StoredRollout:
    """A rollout's folder. Each property is read on first use, and raises `InputError` if its file is invalid."""

    folder: Path
    trajectory: Path | None = None  # a file to read in place of the folder's trajectory_after.npz

    @cached_property
    def manifest(self) -> ReplayManifest:
        if not (path := self.folder / MANIFEST).exists():
            raise InputError(f"rollout {self.folder}: has no {MANIFEST}; give a folder such as EPISODE/rollout_00")
        return read_model(ReplayManifest, path, "replay manifest")

    @cached_property
    def before(self) -> TrajectoryFile:
        return TrajectoryFile(self.folder / BEFORE)

    @cached_property
    def after(self) -> TrajectoryFile:
        return TrajectoryFile(self.trajectory or self.folder / AFTER)

    @cached_property
    def starts(self) -> np.ndarray:
        """The first frame of each step that has motion, followed by the total number of frames."""
        starts = self.before.numbers("step_starts", None)
        starts = np.append(starts, len(self.before.numbers("xb_world_75", None, 75))).astype(int)
        if starts[0] != 0 or (np.diff(starts) <= 0).any():
            raise self.before.error("step_starts", "expected rising frame numbers from 0, all within xb_world_75")
        return starts

    @cached_property
    def object_names(self) -> tuple[str, ...]:
        return self.before.texts("initial_object_names")

    @cached_property
    def poses(self) -> Poses:
        """The poses at the reset and after every frame. An object's pose is NaN where it was not recorded."""
        before, after, names = self.before, self.after, self.object_names
        count = len(after.numbers("transl", None, 3))
        columns = {}
        for key, shape in _BODY_SHAPES.items():
            initial = before.numbers(f"initial_human_{key}", *shape)
            columns[key] = np.concatenate([initial[None], after.numbers(key, count, *shape)])
        for key, width in _OBJECT_WIDTHS.items():
            column = columns[f"object_{key}"] = np.full((count + 1, len(names), width), np.nan, np.float32)
            column[0] = before.numbers(f"initial_object_{key}", len(names), width)
            for index, name in enumerate(after.texts("object_names")):
                if name not in names:
                    raise after.error("object_names", f"{name!r} is not among the rollout's loose objects")
                column[1:, names.index(name)] = after.numbers(f"object_{index:03d}_{key}", count, width, gaps=True)
        if (np.linalg.norm(columns["object_rotation"], axis=-1) < 1e-6).any():
            raise after.error("object rotations", "one is all zeros, which is not a rotation")
        return Poses(**columns)

    def check_objects(self, names: tuple[str, ...]) -> None:
        """Raises unless the scene's loose objects, `names`, are those that the rollout recorded."""
        if names != self.object_names:
            example = min({*names} ^ {*self.object_names}, default="their order")
            cause = f"differ from the loose objects of {self.manifest.episode.scene_label}, as in {example}"
            raise self.before.error("initial_object_names", cause)


def concatenate_poses(parts: list[Poses]) -> Poses:
    return Poses(**{f.name: np.concatenate([getattr(part, f.name) for part in parts]) for f in fields(Poses)})


def find_rollouts(root: Path, *markers: str) -> list[Path]:
    """The folders at or below `root` that hold a replay manifest, or a file named in `markers`."""
    found, seen, markers = [], set(), (MANIFEST, *markers)
    for folder, children, files in os.walk(require_folder(root, "input"), followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(name for name in children if not name.startswith("."))  # skips drafts
        if any(marker in files for marker in markers):
            found.append(Path(folder))
            children.clear()
    if not found:
        raise InputError(f"input {root}: holds no rollout, which is a folder with a {MANIFEST}")
    return found


class WorldLoader:
    """Reopens the world of a stored rollout.

    It keeps Habitat and its last scene loaded from one rollout to the next. Use it from one thread, and close it. Until
    it has loaded Habitat it can be pickled, and so sent to a worker.
    """

    def __init__(
        self, release: str | Path | None = None, dataset: str | Path | None = None, sharing: bool = True
    ) -> None:
        self._release: Path | None = find_release(release) if release else None
        with suppress(InputError):  # needed only if a rollout's recorded paths no longer exist
            self._release = self._release or find_release(None)
        self._dataset = user_path(dataset).resolve() if dataset else None
        if self._dataset and not self._dataset.is_file():
            raise InputError(f"--scene-dataset-config: {self._dataset} is missing; check the path")
        self.device = DEFAULT_DEVICE  # the GPU that Habitat renders on
        self._sharing = sharing
        self._loaded: tuple[HabitatSetup, HabitatRuntime] | None = None

    def setup(self, rollout: StoredRollout) -> tuple[HabitatSetup | None, list[str]]:
        """Habitat's setup, or None for a generated house, and the files that have changed since the run."""
        manifest = rollout.manifest
        if manifest.physics is None:
            return None, []
        files = {field: self._find_asset(rollout, name) for field, name in _ASSET_NAMES.items()}
        setup = habitat_setup(manifest.physics, manifest.rendering, **files)
        setup = replace(setup, device=self.device, sharing=self._sharing)
        if not (scene := setup.scene_file(manifest.episode.scene_label)).is_file():
            raise InputError(f"rollout {rollout.folder}: its scene {scene} is missing; give --scene-dataset-config")
        used = {"scene_instance": scene} | {name: files[field] for field, name in _ASSET_NAMES.items()}
        recorded = {path: manifest.assets[name].sha256 for name, path in used.items() if name in manifest.assets}
        return setup, [str(path) for path, sha256 in recorded.items() if sha256 not in (None, size_and_sha256(path)[1])]

    def world(self, rollout: StoredRollout, setup: HabitatSetup | None) -> World:
        """A new physics world, which queries contacts only if the original run did."""
        episode, contacts = rollout.manifest.episode, rollout.manifest.compute_metrics
        if setup:
            return self._habitat(rollout, setup).open(episode.scene_label, None, contacts=contacts)
        scene = house(episode.scene_label)
        if all(item.category != episode.object_category for item in scene.objects):
            raise InputError(f"rollout {rollout.folder}: {scene.scene_id} has no {episode.object_category}")
        return make_house_world(rollout.manifest.backend, scene, episode.object_category, contacts=contacts)

    @contextmanager
    def playback(self, rollout: StoredRollout, setup: HabitatSetup | None) -> Iterator[Playback]:
        """A renderer of the stored poses, which runs no physics."""
        from clawfleet.engine.world.embedded import EmbeddedPlayback

        scene_id, poses = rollout.manifest.episode.scene_label, fill_missing_poses(rollout.poses)
        if setup:
            with self._habitat(rollout, setup).scene_renderer(scene_id) as scene_renderer:
                from clawfleet.engine.world.habitat.world import HabitatPlayback

                rollout.check_objects(tuple(scene_renderer.loose))
                yield HabitatPlayback(scene_renderer, setup, poses)
        else:
            scene = house(scene_id)
            rollout.check_objects(tuple(sorted(item.name for item in scene.objects if item.mass is not None)))
            yield EmbeddedPlayback(scene, poses)

    def close(self) -> None:
        if self._loaded:
            self._loaded[1].close()
            self._loaded = None

    def _habitat(self, rollout: StoredRollout, setup: HabitatSetup) -> "HabitatRuntime":
        if self._loaded and self._loaded[0] == setup:
            return self._loaded[1]
        self.close()
        if not find_spec("habitat_sim"):
            raise InputError(f"rollout {rollout.folder}: needs habitat_sim, which this Python lacks; {BUILD_ADVICE}")
        from clawfleet.engine.world.habitat.world import HabitatRuntime

        try:
            self._loaded = setup, HabitatRuntime(setup)
        except FleetError as error:
            raise InputError(f"rollout {rollout.folder}: {error}") from None
        return self._loaded[1]

    def _find_asset(self, rollout: StoredRollout, name: str) -> Path:
        """Looks at the recorded path, then for each suffix of that path inside the release.

        Of several files, the first with the recorded digest is preferred.
        """
        if name == "scene_dataset_config" and self._dataset:
            return self._dataset
        where = f"replay manifest {rollout.folder / MANIFEST}: assets.{name}"
        if not (asset := rollout.manifest.assets.get(name)):
            raise InputError(f"{where}: missing")
        candidates, parts = [Path(asset.path)], Path(asset.path).parts
        if self._release:
            candidates += [self._release.joinpath(*parts[at:]) for at in range(len(parts))]
        if not (found := [path.resolve() for path in candidates if path.is_file()]):
            flag = "--scene-dataset-config" if name == "scene_dataset_config" else "--release"
            raise InputError(f"{where}: {asset.path} is neither there nor in the release; give {flag}")
        return next((path for path in found if size_and_sha256(path)[1] == asset.sha256), found[0])


# Replaying through physics


@dataclass(frozen=True, kw_only=True)
class Deviation:
    """The largest deviation of one kind, and where it occurred. A deviation of zero has no location."""

    size: float
    part: str | None = None  # a joint or an object
    frame: int | None = None  # as in trajectory_after.npz; -1 is the reset
    step: int | None = None


@dataclass(frozen=True, kw_only=True)
class ReplayResult:
    rollout: str
    world: str
    steps: int
    frames: int
    changed_files: list[str]
    deviations: dict[str, Deviation]  # by kind, such as root_m or joint_degrees

    def within(self, metres: float, degrees: float) -> bool:
        return all(each.size <= (metres if name.endswith("_m") else degrees) for name, each in self.deviations.items())


def replay_rollout(rollout: StoredRollout, loader: WorldLoader) -> ReplayResult:
    """Simulates the stored chunks in a new world, and compares the result with the stored poses."""
    setup, changed = loader.setup(rollout)
    stored, starts = rollout.poses, rollout.starts
    rows, initial = rollout.before.numbers("xb_world_75", None, 75), rollout.before.numbers("initial_xb_world_75", 75)
    if len(stored.transl) != len(rows) + 1:
        raise rollout.after.error("transl", f"has {len(stored.transl) - 1} frames, but the chunks have {len(rows)}")
    with closing(loader.world(rollout, setup)) as world:
        spawn = world.reset(initial)
        rollout.check_objects(spawn.object_names)
        parts = [spawn.poses, *(world.step(rows[a:b], render=False).poses for a, b in pairwise(starts))]
    return ReplayResult(
        rollout=str(rollout.folder),
        world=HABITAT if setup else rollout.manifest.backend,
        steps=len(starts) - 1,
        frames=len(rows),
        changed_files=changed,
        deviations=_deviations(stored, concatenate_poses(parts), rollout),
    )


def _deviations(a: Poses, b: Poses, rollout: StoredRollout) -> dict[str, Deviation]:
    def angles(key: str) -> np.ndarray:
        return _angle_degrees(*(quat.from_rotvec(getattr(poses, key).astype(float)) for poses in (a, b)))

    def largest(sizes: np.ndarray, names: tuple[str, ...]) -> Deviation:
        if not sizes.any():
            return Deviation(size=0.0)
        row, column = map(int, np.unravel_index(sizes.argmax(), sizes.shape))
        step = int(np.searchsorted(rollout.starts, row - 1, "right")) - 1
        return Deviation(size=float(sizes.max()), part=names[column], frame=row - 1, step=step if row else None)

    objects = rollout.object_names  # a pose that was not recorded is NaN, and cannot be compared
    return {
        "root_m": largest(quat.length(a.transl - b.transl), ("pelvis",)),
        "root_degrees": largest(angles("global_orient")[:, None], ("pelvis",)),
        "joint_degrees": largest(angles("body_pose"), tuple(POSE_JOINTS)),
        "object_m": largest(np.nan_to_num(quat.length(a.object_position - b.object_position)[..., 0]), objects),
        "object_degrees": largest(np.nan_to_num(_angle_degrees(a.object_rotation, b.object_rotation)), objects),
    }


def _angle_degrees(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The angle between quaternions of either sign. Unlike an arc cosine, it is exactly zero for equal ones."""
    a, b = quat.unit(a.astype(float)), quat.unit(b.astype(float))
    chord = np.minimum(quat.length(a - b), quat.length(a + b))[..., 0]
    return np.degrees(4 * np.arcsin(chord / 2))
