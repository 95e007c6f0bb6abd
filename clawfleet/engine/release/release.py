"""A release and one of its profiles, turned into the engine's own settings."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.motion.manifest import Manifest, load_manifest
from clawfleet.engine.release.assets import PrintableText, size_and_sha256
from clawfleet.engine.release.dataset import ReleaseSplit, load_split
from clawfleet.engine.release.profile import (
    PhysicsSection,
    Profile,
    RenderingSection,
    find_package,
    find_release,
    in_release,
    load_profile,
    profile_path,
)
from clawfleet.engine.release.prompts import ReleasePrompts
from clawfleet.engine.world.config import ControllerConfig, HabitatSetup
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import read_model
from clawfleet.utils.validation import read_object, user_path

_PREPARE = "run `clawfleet prepare-hssd --hssd-root DIR`, or give --scene-dataset-config"

# A replay manifest records this file's hash, as the release records its own controller's. No replay checks it.
_CONTROLLER = Path(__file__).parents[1] / "world" / "controller.py"


class _BodyFiles(BaseModel):
    urdf: PrintableText
    shift: PrintableText


class _BodyList(BaseModel):
    assets: dict[str, _BodyFiles]


class _RestJoints(BaseModel):
    positions_m: Annotated[list[tuple[FiniteFloat, FiniteFloat, FiniteFloat]], Field(min_length=22, max_length=22)]


@dataclass(frozen=True)
class Release:
    root: Path
    profile_file: Path
    profile: Profile

    @classmethod
    def open(cls, given: str | Path | None, profile: str | Path) -> "Release":
        root = find_release(given)
        path = profile_path(root, profile)
        return cls(root, path, load_profile(path))

    def file(self, key: str, advice: str = "restore it, or correct the profile") -> Path:
        """The file that a key such as `physics.agent_urdf` names."""
        section, name = key.split(".")
        path = in_release(self.root, getattr(getattr(self.profile, section), name))
        return _existing(path, f"profile {self.profile_file}: {key}", advice)

    def split(self) -> ReleaseSplit:
        return load_split(in_release(self.root, self.profile.benchmark.dataset_dir) / self.profile.benchmark.split)

    def weights(self) -> Manifest:
        folder = in_release(self.root, self.profile.motion.weights_root)
        manifest = self.file("motion.weights_manifest")
        if not any(folder.glob("**/*.pt")):
            raise InputError(
                f"profile {self.profile_file}: motion.weights_root: {folder} holds no weight files; "
                "install them as the release's README says, or give --weights"
            )
        return load_manifest(manifest, folder, seed=self.file("motion.seed_pt"))

    def prompts(self) -> ReleasePrompts:
        if not (package := find_package(self.root)):
            raise InputError(
                f"release {self.root}: the paper's prompts are in its code, which is neither in src/ nor installed; "
                "install it, or give --prompts builtin"
            )
        return ReleasePrompts(
            root=self.root, package=package, instruction_version=self.profile.benchmark.instruction_version
        )

    def scoring(self) -> ScoringConfig:
        joints = np.array(read_model(_RestJoints, self.file("metrics.jerk_neutral_body22"), "rest joints").positions_m)
        thresholds = self.profile.metrics.model_dump(include={field.name for field in fields(ScoringConfig)})
        return ScoringConfig(profile=self.profile.profile, rest_joints=(joints - joints[0]).tolist(), **thresholds)

    def body(self, asset: str | None) -> tuple[Path, Path]:
        """The URDF and its shift file: the profile's, or those of a named asset."""
        if asset is None:
            return self.file("physics.agent_urdf"), self.file("physics.agent_shift_npy")
        registry = self.root / "resources" / "agent" / "assets.json"
        bodies = read_model(_BodyList, registry, "body list").assets
        if asset not in bodies:
            raise InputError(f"--agent-asset: expected {' or '.join(bodies)}, found {asset!r}")
        where = f"body list {registry}: assets.{asset}"
        urdf, shift = (in_release(self.root, path) for path in (bodies[asset].urdf, bodies[asset].shift))
        return _existing(urdf, where, "restore it"), _existing(shift, where, "restore it")

    def habitat(self, split: ReleaseSplit, dataset: str | Path | None, asset: str | None) -> HabitatSetup:
        urdf, shift = self.body(asset)
        if dataset:
            scenes = _existing(user_path(dataset).resolve(), "--scene-dataset-config", "check the path")
        else:
            scenes = self.file("benchmark.scene_dataset_config", _PREPARE)
        physics, rendering, config = self.profile.physics, self.profile.rendering, self.file("physics.physics_config")
        setup = habitat_setup(physics, rendering, dataset=scenes, physics_config=config, urdf=urdf, shift=shift)
        return replace(setup, goals=split.goals, floor_ray_m=self.profile.metrics.floor_ray_max_distance_m)


def habitat_setup(
    physics: PhysicsSection,
    rendering: RenderingSection,
    *,
    dataset: Path,
    physics_config: Path,
    urdf: Path,
    shift: Path,
) -> HabitatSetup:
    """The Habitat set-up for a profile's physics and rendering. It has no goals."""
    # Habitat would go on with its defaults in place of a file that it cannot parse.
    read_object(physics_config, "physics config")
    return HabitatSetup(
        dataset=dataset,
        physics_config=physics_config,
        urdf=urdf,
        shift=_read_shift(shift),
        goals={},
        controller=ControllerConfig(
            substeps=physics.pjsc_substeps,
            command_substeps=tuple(physics.root_linear_xz_command_substeps),
            gravity_scale=physics.root_gravity_scale,
            gravity_mode=physics.root_gravity_mode,
            keep_falling=physics.inherit_downward_root_y_velocity,
            gain=physics.pjsc_lambda,
            gains=physics.pjsc_lambda_by_link,
        ),
        friction=physics.friction,
        lighting=rendering.lighting,
        ambient_strength=rendering.ambient_strength,
        ego_resolution=(rendering.ego_resolution[0], rendering.ego_resolution[1]),
        third_person_resolution=(rendering.third_person_resolution[0], rendering.third_person_resolution[1]),
    )


def _existing(path: Path, where: str, advice: str) -> Path:
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise InputError(f"{where}: {path} is missing; {advice}")
    return path


def _read_shift(path: Path) -> tuple[float, float, float]:
    try:
        x, y, z = map(float, np.asarray_chkfinite(np.load(path)[0]))
    except (OSError, EOFError, ValueError, TypeError, LookupError):
        raise InputError(f"body shift {path}: expected a NumPy array whose first row is three numbers") from None
    return x, y, z


def replay_sections(release: Release, setup: HabitatSetup, asset: str | None, scene_id: str) -> dict[str, Any]:
    """The sections of a rollout's replay manifest that the release needs to replay or render it."""
    profile = release.profile
    files = {
        "scene_dataset_config": setup.dataset,
        "scene_instance": setup.scene_file(scene_id),
        "physics_config": setup.physics_config,
        "agent_urdf": setup.urdf,
        "agent_shift_npy": release.body(asset)[1],
        "half_physics_backend": _CONTROLLER,
    }
    by_name = release.profile_file == release.root / "configs" / f"{profile.profile}.json"
    return {
        "profile": profile.profile if by_name else str(release.profile_file),  # the release has to load it
        "physics": profile.physics.model_dump(exclude=set(files)),
        "rendering": profile.rendering.model_dump() | {"room_light_strength": 1.0},
        "assets": {name: _file_identity(path) for name, path in files.items()},
    }


def _file_identity(path: Path) -> dict[str, Any]:
    size, sha256 = size_and_sha256(path)
    return {"path": str(path), "size_bytes": size, "sha256": sha256}
