"""What decides a Habitat run's results, as values and digests, and where that is not what the paper used."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import astuple
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from clawfleet.engine.metrics.rules import Scoring
from clawfleet.engine.release.profile import Profile
from clawfleet.engine.release.scenes import SceneFiles
from clawfleet.engine.release.split import Split
from clawfleet.engine.userfiles import read_object
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.errors import InputError

# Of release 0.1.0, commit 13a8b6d.
EPISODES = 1218
WEIGHTS_DIGEST = "2da155fb48bef7edca7683b3842a9462c20e3b39549c38597512bcdca294808a"
_DIGESTS = {
    "episodes": "9aad762205887ab7",
    "scenes": "e545f1d8fc6b8ca6",
    "body": "b5baf59d145ef0f7",
    "physics config": "41284afe572b6480",
    "rest joints": "54d1d2852c02653c",
}
# Of these sections, every key counts but those that change no result, and paths, whose contents have a digest.
_IGNORED = {
    "benchmark": {"dataset_dir", "scene_dataset_config", "split", "n_episodes", "n_interact_episodes", "max_steps"},
    "agent": {"plan_horizon_steps"},
    "physics": {"agent_urdf", "agent_shift_npy", "physics_config"},
    "rendering": {"third_person_resolution"},
    "metrics": {"jerk_neutral_body22"},
}


def describe(
    profile: Profile, split: Split, setup: HabitatSetup, scenes: dict[str, SceneFiles], scoring: Scoring
) -> dict[str, Any]:
    """No path is in it, so a run can be resumed after its inputs have moved."""
    starts = [(e.key, e.init_offset, e.init_yaw) for e in split.episodes]
    return {
        "profile": profile.profile,
        "values": _values(profile),
        "digests": {
            "episodes": _digest([starts, [list(map(astuple, goals)) for goals in split.goals.values()]]),
            "scenes": _digest([_hashes([setup.dataset]), [scene.digest for scene in scenes.values()]]),
            "body": _digest([setup.shift, _hashes([setup.urdf, *_meshes(setup.urdf)])]),
            "physics config": _digest(read_object(setup.physics_config, "physics config")),
            "rest joints": _digest(scoring.rest_joints),
        },
    }


def differences(described: dict[str, Any]) -> list[str]:
    paper = _values(Profile.model_validate({"profile": "paper"} | {name: {} for name in (*_IGNORED, "vlm", "motion")}))
    return [
        *(f"other {name}" for name, digest in described["digests"].items() if digest != _DIGESTS[name]),
        *(f"profile key {key}" for key, value in described["values"].items() if value != paper[key]),
    ]


def _values(profile: Profile) -> dict[str, Any]:
    return {
        f"{section}.{key}": value
        for section, ignored in _IGNORED.items()
        for key, value in getattr(profile, section).model_dump(exclude=ignored).items()
    }


def _meshes(urdf: Path) -> list[Path]:
    try:
        names = {mesh.get("filename", "") for mesh in ElementTree.parse(urdf).iter("mesh")}
    except (OSError, ElementTree.ParseError) as error:
        raise InputError(f"body {urdf}: {error}") from None
    return [urdf.parent / name for name in sorted(names)]


def _hashes(paths: Iterable[Path]) -> list[str]:
    try:
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    except OSError as error:
        raise InputError(f"release file {error.filename}: {error.strerror}") from None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
