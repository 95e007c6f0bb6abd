import json
import struct

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from clawfleet.engine.world.habitat.meshes import MeshUse, UnsupportedMesh, reduce_glb, support_vertices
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
