"""Reads and writes the motion model's weight files, in the release's format."""

import json
import shutil
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from clawfleet.engine.motion.manifest import (
    BUNDLED,
    COLUMNS,
    FIXED_ARCHITECTURE,
    HISTORY,
    MAX_STEPS,
    SCHEMA,
    Architecture,
    Manifest,
    size_and_sha256,
)
from clawfleet.engine.motion.network import Control, MotionDiT
from clawfleet.engine.motion.skills import DEFAULT_N_FREQS, Declaration, check_skill_name, conditioning_of
from clawfleet.errors import InputError

_Network = TypeVar("_Network", bound=nn.Module)
_STORED_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_BASE_SCHEMA, _CONTROL_SCHEMA = "humanclaw_motion_dit_state_v1", "humanclaw_control_state_v1"
MANIFEST_FILE, _BASE, _SEED = "manifest.json", "base/motion_dit.pt", "seed.pt"
# The `kind` that the release's loader expects for each network.
_KINDS = {
    "WalkForwardCtrlDiTFourierXZYaw": "fast_xzyaw",
    "SideWalkCtrlDiTFourier": "side_fourier",
    "WalkForwardCtrlDiTFourier": "fourier",
    "TurnCtrlDiT": "base",
    "StepClimbUpCtrlDiT": "base",
    "StepClimbDownCtrlDiT": "step_down_mlp",
    "SitCtrlDiT": "sit_mlp",
    "NonCondCtrlDiT": "noncond_fast",
}


@dataclass(frozen=True, eq=False)
class Weights:
    """A model's networks, each read on request so that a solver can pack one and free it before reading the next.

    Their float32 tensors are views of the memory-mapped file. Copy what you keep, or the whole file stays in memory.
    """

    manifest: Manifest
    seed: np.ndarray  # (5, 219) float32, the history that an episode starts from

    def base(self, *, rounded: bool) -> MotionDiT:
        """The base in float32; if `rounded`, with every tensor taken to bfloat16 and back."""
        network, state = _read_base(self.manifest)
        return _load_state(network, {key: tensor.bfloat16() for key, tensor in state.items()} if rounded else state)

    def control(self, skill: str) -> Control:
        return _load_state(*_read_control(self.manifest, skill))

    def only(self, skill: str) -> "Weights":
        return replace(self, manifest=replace(self.manifest, skills={skill: self.manifest.skill(skill)}))

    def with_steps(self, steps: int | None) -> "Weights":
        """A copy in which every skill has `steps` solver steps. None keeps the manifest's."""
        if steps is None:
            return self
        if not 1 <= steps <= MAX_STEPS:
            raise InputError(f"solver steps: expected a whole number from 1 to {MAX_STEPS}, found {steps!r}")
        skills = {name: replace(skill, nfe_steps=steps) for name, skill in self.manifest.skills.items()}
        return replace(self, manifest=replace(self.manifest, skills=skills))


def load_weights(manifest: Manifest) -> Weights:
    """Checks every file, and then opens the weights."""
    check_weights(manifest)
    return open_weights(manifest)


def open_weights(manifest: Manifest) -> Weights:
    """Opens the weights without checking first, for a caller that reads every network at once anyway."""
    return Weights(manifest, _read_seed(manifest.seed_path))


def check_weights(manifest: Manifest) -> None:
    """Raises InputError unless every file loads and has the right keys and shapes. Maps files; copies nothing."""
    _read_base(manifest)
    for skill in manifest.skills:
        _read_control(manifest, skill)
    _read_seed(manifest.seed_path)


def _load_state(network: _Network, state: dict[str, Tensor]) -> _Network:
    network.load_state_dict({key: tensor.float() for key, tensor in state.items()}, assign=True)
    return network.requires_grad_(False).eval()


def _read_base(manifest: Manifest) -> tuple[MotionDiT, dict[str, Tensor]]:
    with torch.device("meta"):
        network = MotionDiT(manifest.architecture)
    return network, _read_state(manifest.base_path, _BASE_SCHEMA, network)


def _read_control(manifest: Manifest, name: str) -> tuple[Control, dict[str, Tensor]]:
    skill = manifest.skill(name)
    with torch.device("meta"):
        network = Control(manifest.architecture, skill.network, skill.n_freqs)
    return network, _read_state(skill.path, _CONTROL_SCHEMA, network)


def _read_state(path: Path, schema: str, network: nn.Module) -> dict[str, Tensor]:
    content = _read(path)
    if not isinstance(content, dict) or not isinstance(content.get("state_dict"), dict):
        raise InputError(f"weight file {path}: state_dict: missing; expected a mapping of tensors")
    if content.get("schema") != schema:
        raise InputError(f"weight file {path}: schema: expected {schema!r}")
    state, expected = content["state_dict"], network.state_dict()
    for key, tensor in expected.items():
        _check_tensor(path, key, state.get(key), tuple(tensor.shape))
    for key in state:
        if key not in expected:
            raise InputError(f"weight file {path}: {key!r}: not a tensor of the network that the manifest describes")
    return state


def _read_seed(path: Path) -> np.ndarray:
    content = _read(path)
    seed = content.get("state") if isinstance(content, dict) else content
    return _check_tensor(path, "state", seed, (HISTORY, COLUMNS)).detach().float().numpy().copy()


def _check_tensor(path: Path, key: str, tensor: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(tensor, Tensor):
        cause = "missing" if tensor is None else f"expected a tensor, found {type(tensor).__name__}"
    elif tuple(tensor.shape) != shape:
        cause = f"expected shape {shape}, found {tuple(tensor.shape)}"
    elif tensor.dtype not in _STORED_TYPES or tensor.layout != torch.strided or tensor.is_meta:
        cause = f"expected dense float32, bfloat16 or float16 values, found {tensor.type()}"
    elif not all(extreme.isfinite() for extreme in tensor.aminmax()):
        cause = "holds NaN or infinity"
    else:
        return tensor
    raise InputError(f"weight file {path}: {key}: {cause}")


def _read(path: Path) -> object:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"weight file {path}: {error.strerror}") from None
    except Exception as error:  # a damaged archive or pickle can raise nearly anything
        cause = f"not a torch.save archive of plain tensors ({type(error).__name__})"
        raise InputError(f"weight file {path}: {cause}") from error


def save_weights(
    folder: Path,
    name: str,
    base: MotionDiT,
    controls: Mapping[str, Control],
    seed: np.ndarray,
    *,
    dtype: torch.dtype = torch.float32,
    rounded_base: Collection[str] = (),
) -> Path:
    """Writes the files and returns the manifest's path. Skills in `rounded_base` get the bfloat16-rounded base."""
    skills = _write_controls(folder, controls, base.architecture.nfe_steps, dtype, rounded_base)
    stored_base = _write(folder, _BASE, _file_content(_BASE_SCHEMA, base, dtype))
    stored_seed = _write(folder, _SEED, torch.tensor(seed, dtype=torch.float32))
    return _write_manifest(folder, name, base.architecture, stored_base, skills, stored_seed)


def extend_weights(folder: Path, name: str, given: Manifest, controls: Mapping[str, Control]) -> Path:
    """Writes `controls` together with byte-for-byte copies of the files of `given`, and returns the manifest's path.

    A control replaces the skill of the same name in `given`.
    """
    trained = _write_controls(folder, controls, given.architecture.nfe_steps, torch.float32, ())
    skills = {
        skill: trained.get(skill)
        or _write(folder, f"skills/{skill if skill.isidentifier() else index}.pt", entry.path)
        | _skill_entry(entry.network, entry.n_freqs, entry.nfe_steps, entry.rounded_base)
        for index, (skill, entry) in enumerate(given.skills.items())
    }
    # If `given` has no starting pose, none is written: in Habitat it must get the release's, not the bundled one.
    borrowed = given.seed_path == BUNDLED.with_name(_SEED) and given.path != BUNDLED.absolute()
    base, seed = _write(folder, _BASE, given.base_path), None if borrowed else _write(folder, _SEED, given.seed_path)
    return _write_manifest(folder, name, given.architecture, base, skills | trained, seed)


def _write_controls(
    folder: Path, controls: Mapping[str, Control], nfe_steps: int, dtype: torch.dtype, rounded_base: Collection[str]
) -> dict[str, Any]:
    for skill, control in controls.items():
        if isinstance(control.network, Declaration):
            check_skill_name(skill)
    return {
        skill: _write(folder, f"skills/{skill}.pt", _file_content(_CONTROL_SCHEMA, control, dtype))
        | _skill_entry(control.network, control.n_freqs, nfe_steps, skill in rounded_base)
        for skill, control in controls.items()
    }


def _skill_entry(network: str | Declaration, n_freqs: int, nfe_steps: int, rounded_base: bool) -> dict[str, Any]:
    if isinstance(network, str):
        kind: dict[str, Any] = {"network": network, "kind": _KINDS[network]}
    else:
        kind = {"declaration": network.as_json()}
    # The release passes n_freqs on to the network, and only its Fourier networks take it.
    frequencies = {"n_freqs": n_freqs} if conditioning_of(network).n_fourier or n_freqs != DEFAULT_N_FREQS else {}
    variant = "bf16_roundtrip" if rounded_base else "fp32"
    return {"storage": "control_state_v1", **kind, "base_variant": variant, **frequencies, "nfe_steps": nfe_steps}


def _file_content(schema: str, network: nn.Module, dtype: torch.dtype) -> dict[str, Any]:
    # Frequencies stay float32: rounding 32π to 16 bits would shift the encoder's phases.
    state = {
        key: tensor.to("cpu", torch.float32 if key.endswith(".freqs") else dtype, copy=True)
        for key, tensor in network.state_dict().items()
    }
    return {"schema": schema, "state_dict": state}


def _write(folder: Path, relative: str, content: object) -> dict[str, Any]:
    """Saves `content`, or copies it if it is a path, and returns the file's fields for the manifest."""
    path = folder / relative
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Path):
        shutil.copyfile(content, path)
    else:
        with path.open("wb") as file:
            torch.save(content, file)
    size, sha256 = size_and_sha256(path)
    return {"path": relative, "size_bytes": size, "sha256": sha256}


def _write_manifest(
    folder: Path,
    name: str,
    architecture: Architecture,
    base: dict[str, Any],
    skills: dict[str, Any],
    seed: dict[str, Any] | None,
) -> Path:
    # The release's loader requires this key. It is left out for a model that predicts clean frames, which the release
    # would misread as a velocity.
    policy = {"selection_policy": "exact_step_only"} if architecture.prediction == "velocity" else {}
    manifest = {
        "schema": SCHEMA,
        "profile": name,
        **policy,
        "base": base | {"storage": "motion_dit_state_v1", "architecture": FIXED_ARCHITECTURE | asdict(architecture)},
        "base_variants": {"fp32": {"transform": "identity"}, "bf16_roundtrip": {"transform": "bf16_roundtrip"}},
        "skills": skills,
        **({"seed": seed} if seed else {}),
    }
    path = folder / MANIFEST_FILE
    path.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")
    return path
