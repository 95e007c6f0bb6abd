"""What `--observe` tells an agent, in small real scenes."""

import io
import math

import numpy as np
import pytest
from PIL import Image

from clawfleet.engine.agent.senses import OBSERVATIONS, observation_images, observation_text, with_senses
from clawfleet.engine.world.camera import MAX_DEPTH_M, CameraSettings
from clawfleet.engine.world.embedded import EmbeddedWorld
from clawfleet.engine.world.scene import Part
from tests.engine.world.small_scenes import FLOOR, FORWARD, GREY, block, pose, scene, simulate


def views_while_walking(where, steps):
    world = EmbeddedWorld(where, "bed")
    views = [with_senses(OBSERVATIONS, world.reset(pose()), None)]
    for result in simulate(world, [FORWARD] * steps):
        views.append(with_senses(OBSERVATIONS, result, views[-1]))
    return views


def test_a_wall_is_felt_as_a_collision_and_as_a_step_that_goes_nowhere():
    wall = Part("box", (0, 1.3, -1.35), (6, 2.6, 0.1), GREY)
    _, free, *_, blocked = views_while_walking(scene(stage=(FLOOR, wall)), 5)
    assert free.senses.collisions == () and free.senses.proprioception.forward_m == pytest.approx(0.48, abs=0.06)
    assert blocked.senses.collisions and abs(blocked.senses.proprioception.forward_m) < 0.05
    assert "moved 0.4" in observation_text(free) and "the ground: none." in observation_text(free)


def test_a_loose_object_is_felt_by_the_leg_that_meets_it():
    views = views_while_walking(scene(block("box", (-0.2, 0, -0.6), (0.2, 0.3, 0.2), mass=1.0)), 2)
    assert {part for view in views for part in view.senses.collisions} == {"left leg"}


def test_nothing_is_added_unless_it_is_asked_for():
    view = with_senses((), EmbeddedWorld(scene(), "bed").reset(pose()), None)
    assert observation_text(view) == "" and len(observation_images(view)) == 1


@pytest.mark.parametrize(("size", "fov"), [(None, 90), ((100, 150), 60), ((224, 224), 120)])
def test_any_camera_gives_true_depths_and_the_targets_apparent_size(size, fov):
    where = scene(block("tv", (0, 0, -2), (0.5, 0.8, 0.2), category="tv"))
    paper = EmbeddedWorld(where, "tv").reset(pose()).view
    world = EmbeddedWorld(where, "tv")
    view = world.reset(pose(), CameraSettings(size=size, fov=fov, depth=True)).view
    height, width = size or (448, 448)
    assert view.depth.shape == (height, width) and view.depth.max() <= MAX_DEPTH_M
    # The floor beside the middle of the image, whose rays descend at the camera's pitch.
    floor = view.depth[height // 2 - 1 : height // 2 + 1, 0].mean()
    assert floor == pytest.approx(world.camera().eye[1] / math.sin(math.atan2(0.4, 0.6)), rel=0.01)
    assert view.target_pixels == pytest.approx(paper.target_pixels, rel=0.05)
    assert (view.png == paper.png) == (size is None)
    grey = np.asarray(Image.open(io.BytesIO(observation_images(view)[1].png)))
    assert grey[height // 2, 0, 0] == pytest.approx(255 * (1 - floor / 5), abs=3)
