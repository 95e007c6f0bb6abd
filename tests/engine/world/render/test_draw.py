from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from clawfleet.engine.world.camera import Camera
from clawfleet.engine.world.render.draw import draw, draw_scene
from clawfleet.engine.world.scene import Part, Scene, Shapes
from tests.engine.world.recorded import CASES, FOLDER, arrays, every_case, room
from tests.engine.world.small_scenes import FLOOR, GREY

ABOVE = Camera(eye=(0, 2, 0), target=(0, 0, 0), up=(0, 0, -1), width=128, height=128)


def picture(*parts, camera=ABOVE):
    return np.asarray(draw_scene(Scene(scene_id="test", stage=parts, objects=()), camera)).astype(int)


def recorded_targets(name, step):
    """The mask of a case's targets from a recorded camera, with the loose objects where they were recorded."""
    data, scene = arrays(name), room()
    positions = {thing.name: thing.position for thing in scene.objects}
    rotations = dict.fromkeys(positions, np.eye(3))
    if step:
        for i, thing in enumerate(data["object_names"]):
            a, b, c = data["object_position"][15 * step - 1, i]
            turn = Rotation.from_quat([0, 1, 1, 0]) * Rotation.from_quat(data["object_rotation"][15 * step - 1, i])
            positions[thing], rotations[thing] = (-a, c, b), turn.as_matrix()
    shapes = Shapes.of([[part for part in scene.stage if part.visible], *(thing.parts for thing in scene.objects)])
    shapes = shapes.placed(np.array([(0, 0, 0), *positions.values()]), np.array([np.eye(3), *rotations.values()]))
    _, up, back, eye = data["ego_camera"][step, :3].T.astype(float)
    groups = draw(shapes, Camera(eye=eye, target=eye - back, up=up))[1]
    return np.isin(groups, [1 + list(positions).index(target) for target in CASES[name]["targets"]])


@every_case
def test_target_pixels_match_from_every_recorded_camera(name):
    recorded = arrays(name)["target_pixels"]
    counts = [recorded_targets(name, step).sum() for step in range(len(recorded))]
    np.testing.assert_allclose(counts, recorded, atol=5)


@pytest.mark.golden
def test_the_target_mask_matches_the_recorded_image():
    recorded = np.asarray(Image.open(FOLDER / "images" / "walk_target.png").convert("L")) > 0
    assert np.count_nonzero(recorded_targets("walk", len(CASES["walk"]["skills"])) != recorded) <= 5


def inside(part, points):
    local = Rotation.from_rotvec(part.rotation).inv().apply(points - part.center)
    half = np.divide(part.size, 2)
    x, y, z = np.abs(local / half).T
    if part.shape == "capsule":
        y = np.maximum(y * half[1] - (half[1] - half[0]), 0) / half[0]
    radius = {"box": np.maximum.reduce([x, y, z]), "cylinder": np.maximum(np.hypot(x, z), y)}
    return radius.get(part.shape, np.sqrt(x * x + y * y + z * z)) <= 1


@pytest.mark.parametrize("seed", range(4))
def test_every_pixel_sees_what_a_march_along_its_ray_meets_first(seed):
    rng = np.random.default_rng(seed)
    parts = []
    for shape in ("box", "cylinder", "ellipsoid", "capsule") * 2:
        size = (0.5, 1.5, 0.5) if shape == "capsule" else rng.uniform(0.4, 1.2, 3)
        parts.append(Part(shape, rng.uniform((-2, -1, -3), (2, 1, -1.2)), size, GREY, rng.normal(size=3)))
    camera = Camera(eye=(0, 0, 0), target=(0, 0, -1), width=41, height=27)  # not whole tiles
    seen = draw(Shapes.of([[part] for part in parts]), camera)[1]

    def march(rays, step):
        depths = np.arange(0.1, 4, step)
        points = (rays[:, None] * depths[:, None]).reshape(-1, 3)
        first = np.array([np.where(inside(part, points).reshape(-1, len(depths)), depths, 9).min(-1) for part in parts])
        return np.where(first.min(axis=0) < 9, first.argmin(axis=0), -1)

    y, x = np.mgrid[13:-14:-1, -20:21].reshape(2, -1) * 2 / 41
    rays = np.column_stack([x, y, -np.ones_like(x)])
    expected = march(rays, 0.03)
    doubtful = expected != seen.ravel()  # a coarse march steps over corners
    expected[doubtful] = march(rays[doubtful], 0.0002)
    assert (expected >= 0).sum() > 150
    np.testing.assert_array_equal(seen.ravel(), expected)


def test_the_six_faces_of_a_box_differ_in_brightness():
    box = Part("box", (0, 0, 0), (1, 1, 1), GREY)
    eyes = 3 * np.vstack([np.eye(3), -np.eye(3)])
    faces = [picture(box, camera=replace(ABOVE, eye=eye, up=(1, 1, 1)))[64, 64, 0] for eye in eyes]
    assert np.diff(sorted(faces)).min() >= 2


def test_round_parts_are_shaded_smoothly():
    row = picture(Part("ellipsoid", (0, 0, 0), (2, 2, 2), GREY))[64, 34:94, 0]
    assert np.ptp(row) > 30
    assert np.abs(np.diff(row)).max() <= 4


def test_the_floor_darkens_beside_a_box_and_nowhere_else():
    darkening = (picture(FLOOR) - picture(FLOOR, Part("box", (0, 0.2, 0), (1, 0.4, 1), GREY)))[64, :, 0]
    assert darkening[85] > 5
    assert not darkening[92:].any()


@pytest.mark.parametrize("pattern", ["planks", "tiles"])
def test_a_pattern_shows_and_runs_on_across_a_seam(pattern):
    whole = replace(FLOOR, pattern=pattern)
    halves = [replace(whole, center=(x + 0.3, -0.1, 0), size=(6, 0.2, 12)) for x in (-3, 3)]
    assert np.abs(picture(whole) - picture(FLOOR)).max() > 8
    assert np.abs(picture(*halves) - picture(whole)).max() <= 1


def test_invisible_parts_and_parts_around_the_eye_are_not_drawn():
    hidden = Part("box", (0, 1, 0), (1, 0.1, 1), GREY, visible=False)
    around = Part("ellipsoid", (0, 2, 0), (0.3, 0.3, 0.3), GREY)
    np.testing.assert_array_equal(picture(FLOOR, hidden, around), picture(FLOOR))


def test_an_empty_scene_is_one_colour():
    assert not np.ptp(picture(), axis=(0, 1)).any()


def test_a_camera_that_looks_along_its_up_vector_is_refused():
    with pytest.raises(ValueError, match="parallel"):
        picture(camera=Camera(eye=(0, 2, 0), target=(0, 0, 0)))
