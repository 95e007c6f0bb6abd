"""What the release needs, in a rollout's manifest, to replay or render that rollout."""

from pathlib import Path
from typing import Any

from clawfleet.engine.release.checksums import measure
from clawfleet.engine.release.release import Release
from clawfleet.engine.world.habitat.setup import HabitatSetup

_CONTROLLER = Path(__file__).parents[1] / "world" / "controller.py"


def replay_sections(release: Release, setup: HabitatSetup, asset: str | None, scene_id: str) -> dict[str, Any]:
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
        "assets": {name: _identity(path) for name, path in files.items()},
    }


def _identity(path: Path) -> dict[str, Any]:
    size, sha256 = measure(path)
    return {"path": str(path), "size_bytes": size, "sha256": sha256}
