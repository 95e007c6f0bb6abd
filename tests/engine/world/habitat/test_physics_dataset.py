import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from clawfleet.engine.ports import FleetError
from clawfleet.engine.world.habitat.meshes import FOLDER, PhysicsDataset
from tests.data import GOLDEN
from tests.engine.world.habitat.glb import arrays_of, glb, lumpy

CRATE = "hcbv3r_boxroom_0003_crate"


@pytest.fixture
def root(tmp_path, monkeypatch):
    """The recorded room, whose crate has a render mesh and a collision mesh of its own."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    root = tmp_path / "scene"
    shutil.copytree(GOLDEN / "world/scene", root, copy_function=shutil.copyfile)
    for folder in root, *(path for path in root.rglob("*") if path.is_dir()):
        folder.chmod(0o755)
    for name in "crate.glb", "crate.collider.glb":
        (root / "objects/humanclaw" / name).write_bytes(glb([lumpy(np.random.default_rng(0))]))
    edit_crate(root, collision_asset="crate.collider.glb", user_defined={"a": 1})
    return root


def edit_crate(root, **changes):
    path = root / f"objects/humanclaw/{CRATE}.object_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cached(root):
    objects = {path.name.partition(".")[0]: path for path in sorted(root.glob("objects/*/*.json"))}
    files = (
        "boxroom.scene_dataset_config.json",
        "scenes/boxroom.scene_instance.json",
        "stages/boxroom.stage_config.json",
    )
    return PhysicsDataset(*(root / name for name in files), objects).cached().parent


def crate(folder):
    return json.loads((folder / f"objects/{CRATE}.object_config.json").read_text())


def vertices(path):
    return sum(len(points) for points, _ in arrays_of(Path(path).read_bytes()))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_scene_keeps_its_objects_and_their_physical_values_with_reduced_meshes(root):
    folder = cached(root)
    assert folder.parent == root / FOLDER
    config, original = crate(folder), json.loads((root / f"objects/humanclaw/{CRATE}.object_config.json").read_text())
    assert vertices(config.pop("render_asset")) <= 6 and 100 < vertices(config.pop("collision_asset")) < 130
    assert config == {key: value for key, value in original.items() if "asset" not in key and key != "user_defined"}
    ours, theirs = (json.loads((each / "scenes/boxroom.scene_instance.json").read_text()) for each in (folder, root))
    for instance, source in zip(ours["object_instances"], theirs["object_instances"], strict=True):
        assert instance.pop("template_name") == str(
            folder / f"objects/{source.pop('template_name')}.object_config.json"
        )
        assert instance == source


def test_without_its_collision_mesh_an_object_keeps_the_hull_of_its_render_mesh(root):
    (root / "objects/humanclaw/crate.collider.glb").unlink()
    assert vertices(crate(cached(root))["render_asset"]) > 100


def test_a_mesh_that_cannot_be_reduced_is_used_as_it_is(root):
    (root / "objects/humanclaw/crate.obj").write_text("v 0 0 0\n")
    edit_crate(root, collision_asset="crate.obj")
    assert crate(cached(root))["collision_asset"] == str(root / "objects/humanclaw/crate.obj")


def test_it_is_written_once_and_again_when_a_config_or_a_mesh_changes(root):
    first = cached(root)
    inodes = {path: path.stat().st_ino for path in contents(first)}
    assert cached(root) == first and inodes == {path: path.stat().st_ino for path in contents(first)}
    edit_crate(root, mass=77.5)
    assert crate(second := cached(root))["mass"] == 77.5
    mesh = root / "objects/humanclaw/crate.collider.glb"
    mesh.write_bytes(glb([lumpy(np.random.default_rng(1))]))  # of the same size
    os.utime(mesh, (1, 1))
    assert len({first, second, cached(root)}) == 3


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_any_lost_or_damaged_file_is_written_again(root, damage):
    whole = contents(cached(root))
    for path in whole:
        damage(path)
        assert contents(cached(root)) == whole


def test_the_users_cache_is_taken_when_the_dataset_cannot_be_written(root, tmp_path):
    (root / FOLDER).touch()  # unlike a folder's mode, this stops root too
    assert cached(root).parent == tmp_path / "cache" / FOLDER
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    with pytest.raises(FleetError, match=r"cannot be cached in .*scene.* or .*cache.*set XDG_CACHE_HOME"):
        cached(root)
