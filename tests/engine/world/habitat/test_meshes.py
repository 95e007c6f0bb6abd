import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clawfleet.engine.ports import FleetError
from clawfleet.engine.world.habitat.meshes import (
    FOLDER,
    MeshUse,
    PhysicsDataset,
    UnsupportedMesh,
    reduce_glb,
    support_vertices,
)
from tests.data import GOLDEN
from tests.engine.world.habitat.glb import arrays_of, glb, head_of, lumpy


def scan(points, directions):
    """Bullet's support point: the first vertex with the largest dot product, each operation rounded to float32."""
    x, y, z = (points[:, axis] * directions[:, axis, None] for axis in range(3))
    assert x.dtype == np.float32
    return points[(x + y + z).argmax(axis=1)]


def hard_directions(rng, axes):
    """Random ones, zero, and those at and very near the normals of the flat faces, where rounding decides."""
    normals = np.repeat(np.concatenate([axes, -axes]), 150, axis=0)
    near = normals + rng.normal(size=normals.shape) * 10.0 ** rng.integers(-10, -4, (len(normals), 1))
    return np.concatenate([np.zeros((1, 3)), axes, -axes, near, rng.normal(size=(300, 3))]).astype(np.float32)


@pytest.mark.parametrize("seed", range(12))
def test_the_scan_finds_the_same_point_in_the_reduced_mesh_under_its_nodes_transform(seed):
    rng = np.random.default_rng(seed)
    points, turn = lumpy(rng), Rotation.random(random_state=seed)
    scale, shift = 10.0 ** rng.uniform(-2, 1, 3), rng.normal(size=3) * 10.0 ** (seed % 3)
    nodes = [
        {"children": [1], "translation": shift.tolist(), "rotation": turn.as_quat().tolist()},
        {"mesh": 0, "matrix": np.diag([*scale, 1]).ravel().tolist()},
    ]
    ((kept, _),) = arrays_of(reduce_glb(glb([points], nodes), MeshUse.HULLS))
    matrix = (turn.as_matrix() * scale).astype(np.float32)

    def placed(rows):
        return sum(rows[:, [axis]] * matrix[:, axis] for axis in range(3)) + shift.astype(np.float32)

    directions = hard_directions(rng, turn.as_matrix().T)
    np.testing.assert_array_equal(scan(placed(kept), directions), scan(placed(points), directions))
    assert len(kept) < len(points) / 2


def test_the_first_vertex_and_ties_are_kept_in_order_but_not_duplicates_or_the_interior():
    corners = [[x, y, z] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)]
    points = np.array([[0, 0, 0], [0, 1, 0], *corners, [0.5, 0, 0], corners[2], [0, 0, 1 - 1e-7]], np.float32)
    assert support_vertices(points, 1e-5).tolist() == [*range(10), 12]


@pytest.mark.parametrize("points", [[[0, 0, 0]], [[0, 0, 0], [1, 0, 0], [2, 0, 0], [0, 1, 0], [0.2, 0.2, 0]]])
def test_a_flat_mesh_keeps_every_vertex(points):
    assert support_vertices(np.array(points * 2, np.float32), 1e-5).tolist() == list(range(len(points)))


@pytest.mark.parametrize("kind", ["f4", "i2"])
def test_each_use_keeps_the_bounds_of_every_primitive_and_a_stage_keeps_its_triangles(kind):
    rng = np.random.default_rng(0)
    primitives = [(lumpy(rng) * 1000).astype(kind) for _ in range(2)]
    source = glb(primitives)
    for use in MeshUse:
        reduced = reduce_glb(source, use)
        assert "materials" not in head_of(reduced)
        for (kept, faces), (points, original) in zip(arrays_of(reduced), arrays_of(source), strict=True):
            np.testing.assert_array_equal([kept.min(0), kept.max(0)], [points.min(0), points.max(0)])
            assert kept.dtype == points.dtype and (use is not MeshUse.BOUNDS or len(kept) <= 6)
            if use is MeshUse.TRIANGLES:
                np.testing.assert_array_equal(kept[faces], points[original])


def test_a_transform_keeps_the_spelling_of_its_numbers():
    source = glb([lumpy(np.random.default_rng(0))], [{"mesh": 0, "scale": [0.5000000298023224, 1, 1]}])
    assert b"0.5000000298023223," in reduce_glb(source.replace(b"3224,", b"3223,"), MeshUse.HULLS)


@pytest.mark.parametrize(
    "edit",
    [
        lambda head: head.update(skins=[{}]),
        lambda head: head["buffers"][0].update(uri="other.bin"),
        lambda head: head["accessors"][0].update(sparse={}),
        lambda head: head["accessors"][0].pop("bufferView"),  # as with Draco compression
        lambda head: head["accessors"][0].update(count=10**6),
        lambda head: head["bufferViews"][0].update(extensions={"EXT_meshopt_compression": {}}),
        lambda head: head["meshes"][0]["primitives"][0].update(targets=[]),
        lambda head: head["nodes"][0].update(children=[0]),
    ],
)
def test_a_file_that_cannot_be_reduced_exactly_is_refused(edit):
    with pytest.raises(UnsupportedMesh):
        reduce_glb(glb([lumpy(np.random.default_rng(0))], edit=edit), MeshUse.HULLS)


@pytest.mark.parametrize("data", [b"", b"solid ascii stl, which is long enough", json.dumps({"asset": {}}).encode()])
def test_other_formats_are_refused(data):
    with pytest.raises(UnsupportedMesh):
        reduce_glb(data, MeshUse.HULLS)


def test_the_header_gives_the_length_of_the_file():
    reduced = reduce_glb(glb([lumpy(np.random.default_rng(0))]), MeshUse.HULLS)
    assert struct.unpack_from("<4sII", reduced) == (b"glTF", 2, len(reduced)) and len(reduced) % 4 == 0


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
