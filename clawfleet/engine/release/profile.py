"""Finding the user's copy of the HumanCLAW release, and reading its profile.

A profile is the release's JSON file of benchmark settings. Every default here is the paper's value. A key or value that
clawfleet would not honour is an error.
"""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints, ValidationInfo, field_validator

from clawfleet.engine.skeleton import POSE_JOINTS
from clawfleet.engine.world.config import SOFT_GAINS, GravityMode, Lighting
from clawfleet.errors import InputError
from clawfleet.utils.strict_model import StrictModel, read_model
from clawfleet.utils.validation import user_path

HOME_VARIABLE = "HUMANCLAW_BENCH_HOME"
PACKAGE = "humanclaw_bench"

PAPER_PROFILE = "paper_fullval_v1"
MAX_STEPS = 1000  # step files are numbered with three digits
SKILLS = ["walk_forward", "side_walk", "step_back", "turn", "step_climb_up", "step_climb_down", "sit", "stand"]
_BODY = "resources/agent/neutral_beta0_handmerged"

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]
Amount = Annotated[float, Field(ge=0, le=1e6)]
Resolution = Annotated[list[Annotated[int, Field(ge=1, le=8192)]], Field(min_length=2, max_length=2)]


class ReleaseNotFound(InputError):
    """No release was named, and none is installed."""


def find_release(given: str | Path | None) -> Path:
    """The release's folder: that of `--release`, else of $HUMANCLAW_BENCH_HOME, else of the installed package."""
    for source, value in ("--release", given), (f"${HOME_VARIABLE}", os.environ.get(HOME_VARIABLE)):
        if value:
            root = user_path(value).resolve()
            if not is_release(root):
                raise InputError(f"{source} {value}: not a HumanCLAW release, which has configs/ and resources/")
            return root
    if package := installed_package():
        for folder in package.parents:
            if is_release(folder):
                return folder
    raise ReleaseNotFound(
        f"no HumanCLAW release was found: give --release DIR, set ${HOME_VARIABLE}, or install it; "
        "`run --episodes builtin:N` needs none"
    )


def installed_package() -> Path | None:
    spec = find_spec(PACKAGE)
    return Path(spec.origin).resolve().parent if spec and spec.origin else None


def find_package(root: Path) -> Path | None:
    """The folder of the release's code: its own, or the installed one if `root` holds only data."""
    own = root / "src" / PACKAGE
    return own if os.path.isfile(own / "__init__.py") else installed_package()  # noqa: PTH113


def in_release(root: Path, path: str | Path) -> Path:
    """Resolves a path as the release does: a relative one starts at its root."""
    return (root / user_path(path)).resolve()


def is_release(folder: Path) -> bool:
    return all(os.path.isdir(folder / name) for name in ("configs", "resources"))  # noqa: PTH112 (never raises)


class BenchmarkSection(StrictModel):
    dataset_dir: Text = "resources/benchmark/episodes"
    scene_dataset_config: Text = "data/humanclaw-hssd-val41/hssd-hab.scene_dataset_config.json"
    split: Text = "val"
    n_episodes: int = 1218
    n_interact_episodes: int = 597
    max_steps: Annotated[int, Field(ge=1, le=MAX_STEPS)] = 100
    instruction_version: Literal["v0", "v1"] = "v1"


class AgentSection(StrictModel):
    type: Literal["psv_ego"] = "psv_ego"
    prompt_version: Literal["v4"] = "v4"
    verifier_version: Literal["v3"] = "v3"
    max_history: Annotated[int, Field(ge=0, le=MAX_STEPS)] = 10
    plan_horizon_steps: int = 6


class VlmSection(StrictModel):
    required_model_config_fields: list[str] = []
    temperature: float | None = None  # None allows any
    model_config_required: Any = None
    model_invocation_manifest: Any = None
    max_tokens_policy: Any = None
    output_contract: Any = None
    response_format_policy: Any = None


class MotionSection(StrictModel):
    skills: list[str] = SKILLS
    weights_manifest: Text = f"resources/weights/{PAPER_PROFILE}.json"
    weights_root: Text = f"weights/{PAPER_PROFILE}"
    verify_weights: Literal[True] = True
    seed_mode: Literal["pt"] = "pt"
    seed_pt: Text = "resources/seeds/natural_beta0_fk_seed.pt"
    seed_pkl: None = None
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:[0-9]{1,3})?)$")] = "cuda"

    @field_validator("skills")
    @classmethod
    def _all_eight(cls, value: list[str]) -> list[str]:
        if set(value) != set(SKILLS):
            raise ValueError(f"expected all of {', '.join(SKILLS)}")
        return SKILLS


class PhysicsSection(StrictModel):
    backend: Literal["hp"] = "hp"
    agent_urdf: Text = f"{_BODY}/neutral_beta0_handmerged.urdf"
    agent_shift_npy: Text = f"{_BODY}/shift.npy"
    physics_config: Text = "src/humanclaw_bench/envs/half_physics/humanclaw.physics_config.json"
    fps: float = 30.0
    root_gravity_scale: Amount = 1.0
    root_gravity_mode: GravityMode = "midpoint"
    inherit_downward_root_y_velocity: bool = True
    pjsc_lambda: float = 1.0
    pjsc_lambda_by_link: dict[str, float] = SOFT_GAINS
    pjsc_substeps: Annotated[int, Field(ge=1, le=64)] = 4
    root_linear_xz_command_substeps: Annotated[list[int], Field(validate_default=True)] = [0, 2]
    friction: Amount = 0.4

    @field_validator("fps")
    @classmethod
    def _as_generated(cls, value: float) -> float:
        if value != 30:
            raise ValueError("expected 30, the rate at which motion is generated")
        return value

    @field_validator("pjsc_lambda_by_link")
    @classmethod
    def _known_joints(cls, value: dict[str, float]) -> dict[str, float]:
        for joint, gain in value.items():
            if joint not in POSE_JOINTS:
                raise ValueError(f"{joint!r} is not a joint of the body")
            if joint.endswith(("shoulder", "wrist")) and gain != SOFT_GAINS[joint]:
                raise ValueError(f"{joint} is always {SOFT_GAINS[joint]}; the release would ignore {gain}")
        return SOFT_GAINS | value

    @field_validator("root_linear_xz_command_substeps")
    @classmethod
    def _are_substeps(cls, value: list[int], info: ValidationInfo) -> list[int]:
        if 0 not in value or not set(value) <= set(range(info.data.get("pjsc_substeps", 0))):
            raise ValueError("expected 0, and otherwise numbers below pjsc_substeps")
        return sorted(set(value))


class RenderingSection(StrictModel):
    lighting: Lighting = "ambient"
    ambient_strength: Amount = 1.2
    ego_resolution: Resolution = [448, 448]
    third_person_resolution: Resolution = [512, 512]


class MetricsSection(StrictModel):
    find_pixel_threshold: Annotated[int, Field(ge=0)] = 100
    nav_distance_m: Amount = 0.2
    nav_relaxed_distance_m: Amount = 1.0
    collision_contact_source: Literal["post_physics_30hz"] = "post_physics_30hz"
    fixed_contact_min_height_m: float = 0.0205
    initial_penetration_threshold_m: Amount = 0.01
    floor_ray_max_distance_m: Amount = 100.0
    floor_select_epsilon_m: float = 0.05
    jerk_neutral_body22: Text = "resources/metrics/smpl_neutral_body22.json"
    jerk_smooth_window: Annotated[int, Field(ge=1, le=999)] = 3
    jerk_stride: Annotated[int, Field(ge=1, le=9999)] = 8

    @field_validator("jerk_smooth_window")
    @classmethod
    def _is_odd(cls, value: int) -> int:
        if value % 2 == 0:
            raise ValueError("expected an odd number")
        return value


class Profile(StrictModel):
    schema_name: Annotated[Literal["humanclaw_release_profile_v1"] | None, Field(alias="schema")] = None
    profile: Text
    description: Any = None
    benchmark: BenchmarkSection
    agent: AgentSection
    vlm: VlmSection
    motion: MotionSection
    physics: PhysicsSection
    rendering: RenderingSection
    metrics: MetricsSection


def profile_path(root: Path, name: str | Path) -> Path:
    """The file that `--profile` names. A bare name is one of the release's own, unless a file here has that name."""
    path = user_path(name)
    return path.resolve() if path.suffix or path.is_file() else root / "configs" / f"{path.name}.json"


def load_profile(path: Path) -> Profile:
    return read_model(Profile, path, "profile")
