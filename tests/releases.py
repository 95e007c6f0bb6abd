"""Release folders whose split is the recorded room: one with the real body and code, and one made up throughout."""

import gzip
import json
import shutil

import numpy as np

from clawfleet.engine.release.profile import PAPER_PROFILE, Profile
from clawfleet.engine.release.release import Release
from clawfleet.engine.skeleton import REST_JOINTS
from clawfleet.engine.world.body import HUMANOID
from tests.data import GOLDEN, RELEASE, RELEASE_CODE

SECTIONS = ("benchmark", "agent", "vlm", "motion", "physics", "rendering", "metrics")
DEFAULTS = Profile.model_validate({"profile": PAPER_PROFILE} | {name: {} for name in SECTIONS})
ROOM = {
    "benchmark.dataset_dir": "episodes",
    "benchmark.scene_dataset_config": "scene/boxroom.scene_dataset_config.json",
    "motion.weights_manifest": "motion/manifest.json",
    "motion.weights_root": "motion/weights",
    "motion.device": "cpu",
    "vlm.temperature": 0.0,
}


def write(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(value if isinstance(value, str) else json.dumps(value))
    return path


def write_profile(root, changes=(), name=PAPER_PROFILE):
    """`changes` has keys such as "physics.friction"."""
    profile = DEFAULTS.model_dump(exclude={"schema_name"}) | {"profile": name}
    for key, value in (ROOM | dict(changes)).items():
        section, _, field = key.rpartition(".")
        (profile[section] if section else profile)[field] = value
    return write(root / "configs" / f"{name}.json", profile)


def _room(root):
    for folder in ("world/episodes", "world/scene", "motion"):
        shutil.copytree(GOLDEN / folder, root / folder.rpartition("/")[2], copy_function=shutil.copyfile)
    write_profile(root)


def room_release(root):
    """Its code, if there is any, is a copy and may be edited."""
    _room(root)
    (root / "resources").symlink_to(RELEASE / "resources")
    shutil.copytree(RELEASE_CODE or RELEASE / "src" / "humanclaw_bench", root / "src" / "humanclaw_bench")
    write(root / "pyproject.toml", "")
    return root


def made_up_release(root):
    """Enough to plan a run, but not to play one."""
    _room(root)
    write(root / DEFAULTS.physics.agent_urdf, HUMANOID.urdf)
    np.save(root / DEFAULTS.physics.agent_shift_npy, [HUMANOID.shift])
    write(root / DEFAULTS.physics.physics_config, {"physics_simulator": "bullet"})
    write(root / DEFAULTS.metrics.jerk_neutral_body22, {"positions_m": REST_JOINTS[:22].tolist()})
    (root / DEFAULTS.motion.seed_pt).parent.mkdir()
    shutil.copyfile(GOLDEN / "motion" / "seed.pt", root / DEFAULTS.motion.seed_pt)
    return root


def edit_shard(root, edit, name="boxroom"):
    """Writes the room's shard, as `edit` leaves it, under that name."""
    folder = root / "episodes" / "val" / "content"
    shard = json.loads(
        gzip.decompress((folder / "boxroom.json.gz").read_bytes()).replace(b'boxroom"', f'{name}"'.encode())
    )
    shard["goals_by_category"] = {key.replace("boxroom", name): v for key, v in shard["goals_by_category"].items()}
    edit(shard)
    (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(shard).encode()))


def add_second_room(root, name="twin"):
    """The same room without its ledge, so that a mix-up of the two would show."""
    scene = json.loads((root / "scene" / "scenes" / "boxroom.scene_instance.json").read_bytes())
    del scene["object_instances"][0]
    write(root / "scene" / "scenes" / f"{name}.scene_instance.json", scene)
    edit_shard(root, lambda shard: None, name)


def habitat_setup(root, asset=None):
    release = Release.open(root, PAPER_PROFILE)
    return release.habitat(release.split(), None, asset)
