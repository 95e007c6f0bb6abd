"""What the two cameras see, and the commands that make one rollout's videos."""

import io
import json
import os
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageSequence

from clawfleet.analysis.replay import StoredRollout, WorldLoader, concatenate_poses
from clawfleet.analysis.video.render import COMPOSED, DISTANCE_M, RENDER_REPORT, VIDEOS, chase_camera, draw_views
from clawfleet.engine.store.trajectories import AFTER
from clawfleet.engine.world.body import HUMANOID, SHIRT
from clawfleet.engine.world.embedded import EmbeddedPlayback
from clawfleet.engine.world.frames import swap_frame
from clawfleet.engine.world.interface import Poses, fill_missing_poses
from clawfleet.engine.world.scene import Part, Scene, SceneObject
from clawfleet.errors import InputError
from clawfleet.utils.video import write_video
from tests.analysis.rollouts import OURS, THE_RELEASES, brief, copied, edit_arrays, edit_json
from tests.analysis.video.support import frames, result
from tests.data import needs_habitat, needs_release_code
from tests.releases import room_release

GREY = (128, 128, 128)


def pixels(png):
    return np.asarray(Image.open(io.BytesIO(png)).convert("RGB"))


def share_that_differs(a, b):
    return (np.abs(a.astype(int) - b).max(axis=-1) > 8).mean()


def standing(roots, objects=0):
    """Upright and facing +z."""
    count = len(roots)
    return Poses(
        transl=swap_frame(np.array(roots, float)) - HUMANOID.shift,
        global_orient=np.tile([0, np.pi / 2**0.5, np.pi / 2**0.5], (count, 1)),
        body_pose=np.zeros((count, 54, 3)),
        object_position=np.zeros((count, objects, 3)),
        object_rotation=np.tile([0.0, 0, 0, 1], (count, objects, 1)),
    )


def follow(walls, roots, headings):
    stage = (Part("box", (0, -0.1, 0), (30, 0.2, 30), GREY), *(Part("box", *wall, GREY) for wall in walls))
    playback = EmbeddedPlayback(Scene(scene_id="s", stage=stage, objects=()), standing(roots))
    return playback, *chase_camera(playback.roots, np.array(headings, float), playback.clearance)


def live_and_redrawn(folder, loader):
    """The ego image after the last chunk: as the model saw it, and from the stored poses."""
    rollout = StoredRollout(folder)
    with closing(loader.world(rollout, loader.setup(rollout)[0])) as world:
        world.reset(rollout.before.numbers("initial_xb_world_75", 75))
        chunks = np.split(rollout.before.numbers("xb_world_75", None, 75), rollout.starts[1:-1])
        views = [world.step(chunk).view for chunk in chunks]
    ((ego, _),) = draw_views(rollout, loader, rollout.starts[-1])
    return pixels(views[-1].png), pixels(views[0].png), ego


def test_the_redrawn_ego_view_is_what_the_model_saw():
    last, earlier, ego = live_and_redrawn(OURS, WorldLoader())
    assert share_that_differs(last, ego) < 0.001 < 0.05 < share_that_differs(earlier, ego)


@pytest.fixture(scope="module")
def habitat(tmp_path_factory):
    with closing(WorldLoader(room_release(tmp_path_factory.mktemp("release")))) as loader:
        yield loader


@needs_habitat
@needs_release_code
def test_in_habitat_the_redrawn_ego_view_matches_and_rays_hit_the_room_but_not_the_body(habitat):
    rollout = StoredRollout(THE_RELEASES)
    setup = habitat.setup(rollout)[0]
    # At the reset: these random weights then fling the body so that Habitat's links part from its own joint angles.
    with closing(habitat.world(rollout, setup)) as world:
        live = pixels(world.reset(rollout.before.numbers("initial_xb_world_75", 75)).view.png)
    with habitat.playback(rollout, setup) as playback:
        root = playback.roots[0]
        (later, _), (ego, outside) = (playback.views(frame, root + 1, root) for frame in (15, 0))
        assert playback.clearance(root, np.array([[0.0, -1, 0]]), 5) == pytest.approx(root[1], abs=0.05)
    assert share_that_differs(live, ego) < 0.001 < 0.05 < share_that_differs(live, later)
    assert outside.shape == (512, 512, 3) and outside.std() > 10


@needs_habitat
@needs_release_code
def test_in_habitat_too_the_camera_leaves_a_wall_that_would_hide_the_body(habitat, tmp_path):
    def against_the_wall(arrays):
        arrays["transl"][:], arrays["global_orient"][:], arrays["body_pose"][:] = pose.transl, pose.global_orient, 0

    pose, rollout = standing([(2, 0.95, -4)]), StoredRollout(copied(tmp_path / "r", THE_RELEASES))
    edit_arrays(rollout.folder / AFTER, against_the_wall)
    with habitat.playback(rollout, habitat.setup(rollout)[0]) as playback:
        (eye,), (target,) = chase_camera(playback.roots[1:2], np.zeros(1), playback.clearance)

        def body(eye):
            """The share of the picture that changes when the body is elsewhere."""
            return share_that_differs(*(playback.views(frame, eye, target)[1] for frame in (0, 1)))

        assert eye[2] > -5 and np.linalg.norm(eye - target) > 1.5
        assert body(target + np.array([0, 0.6, -1.6])) == 0 and body(eye) > 0.01


def test_in_the_open_the_camera_is_behind_and_with_a_wall_there_it_still_shows_the_body():
    roots = [(0, 0.95, 0)] * 3
    _, eyes, targets = follow([], roots, [0] * 3)
    assert np.linalg.norm(eyes - targets, axis=1) == pytest.approx(DISTANCE_M) and (eyes[:, 2] < -1.5).all()
    playback, moved, targets = follow([((0, 1.5, -0.45), (8, 3, 0.1))], roots, [0] * 3)
    assert (moved[:, 2] > -0.4).all() and np.linalg.norm(moved - targets, axis=1).min() > 1.5

    def shirt(eye):
        red, green, _ = playback.views(0, eye, targets[0])[1].astype(int).transpose(2, 0, 1)
        return (green - red > (SHIRT[1] - SHIRT[0]) / 3).sum()

    assert shirt(eyes[0]) == 0 and shirt(moved[0]) > 1000


@pytest.mark.parametrize("seed", range(4))
def test_among_random_pillars_under_a_low_ceiling_no_line_of_sight_is_cut(seed):
    rng = np.random.default_rng(seed)
    roots = np.linspace((0, 0.95, -3), (0, 0.95, 3), 90)
    places = rng.uniform((0.55, 1, -4), (1.2, 1, 4), (24, 3)) * np.where(rng.random((24, 1)) < 0.5, (-1, 1, 1), 1)
    walls = [((0, 1.9, 0), (9, 0.1, 12)), *((tuple(place), (0.5, 2, 0.5)) for place in places)]
    _, eyes, targets = follow(walls, roots, np.cumsum(rng.normal(0, 0.3, 90)))
    points = np.linspace(targets, eyes, 200)
    assert not any((np.abs(points - center) < np.divide(size, 2)).all(axis=-1).any() for center, size in walls)
    assert np.linalg.norm(np.diff(eyes, axis=0), axis=1).max() < 0.3


def test_a_loose_object_is_drawn_where_it_was_last_recorded():
    crate = SceneObject(
        name="c", category=None, parts=(Part("box", (0, 3, 0), (1, 1, 1), (255, 0, 0)),), position=(9, 0, 9), mass=1
    )
    poses = standing([(0, 0.95, 0)], objects=1)
    centers = [(9, 3, 9), (2, 1, 0), (np.nan,) * 3]
    poses = concatenate_poses(
        [replace(poses, object_position=swap_frame(np.array([[center]], float))) for center in centers]
    )
    playback = EmbeddedPlayback(
        Scene(scene_id="s", stage=(Part("box", (0, -1, 0), (1, 1, 1), GREY),), objects=(crate,)),
        fill_missing_poses(poses),
    )
    middles = [playback.views(frame, np.array([2.0, 1, 3]), np.array([2.0, 1, 0]))[1][256, 256] for frame in range(3)]
    assert [int(red) - int(green) > 80 for red, green, _ in middles] == [False, True, True]


def test_render_skips_its_own_videos_and_replaces_others_only_when_forced(tmp_path):
    folder = brief(tmp_path / "a 'b'", length=1)
    render, output = ("render", "--rollout-dir", folder), folder / "rendered"
    output.mkdir()
    (output / ".ego.mp4.4194999.draft").touch()  # of a process that is gone
    assert result(*render)["frames"] == 2
    assert sorted(path.name for path in output.iterdir()) == ["ego.mp4", "exo.mp4", RENDER_REPORT]
    ego, exo = frames(output / "ego.mp4"), frames(output / "exo.mp4")
    assert np.shape(ego) == (2, 448, 448, 3) and np.shape(exo) == (2, 512, 512, 3)
    assert result(*render)["status"] == "skipped"

    other = shutil.copyfile(folder / AFTER, tmp_path / "other.npz")
    edit_arrays(other, lambda arrays: arrays["transl"].__iadd__([0, 0, 0.4]))
    with pytest.raises(InputError, match="add --force"):
        result(*render, "--trajectory-path", other)
    with pytest.raises(InputError, match="No such file"):
        result(*render, "--trajectory-path", tmp_path / "none.npz", "--force")
    assert np.array_equal(frames(output / "ego.mp4"), ego)
    result(*render, "--trajectory-path", other, "--force")
    assert np.abs(frames(output / "ego.mp4")[0] - ego[0]).mean() > 3

    edit_json(output / RENDER_REPORT, lambda row: row.update(version=2))
    with pytest.raises(InputError, match="version: 2 is unknown"):
        result(*render)


def test_a_decisions_text_comes_with_the_frame_that_it_was_made_on(tmp_path):
    folder = brief(tmp_path / "r")
    assert result("compose-video", "--rollout-dir", folder, "--hold", 0.1)["frames"] == 5 + 2 * 3 + 30
    text = np.array([frame[512:] for frame in frames(folder / COMPOSED)[:12]])
    changes = (np.abs(np.diff(text, axis=0)) > 100).sum(axis=(1, 2, 3))
    assert np.flatnonzero(changes > 500).tolist() == [4]  # the reset, three held frames and a frame of motion


def test_an_animation_loops_and_lasts_as_long_as_the_video(tmp_path):
    compose = ("compose-video", "--rollout-dir", brief(tmp_path / "r", length=1), "--output")
    assert result(*compose, tmp_path / "a.webp")["frames"] == 11
    with Image.open(tmp_path / "a.webp") as image:
        assert (image.width, image.info["loop"]) == (640, 0)
        durations = [frame.copy().info["duration"] for frame in ImageSequence.Iterator(image)]
    assert sum(durations) == pytest.approx(1100, abs=100)
    with pytest.raises(InputError, match=r"\.mp4 or \.webp"):
        result(*compose, tmp_path / "a.gif")


def test_compose_refuses_views_that_are_not_the_rollouts_and_writes_nothing(tmp_path):
    folder, output = brief(tmp_path / "r"), tmp_path / "new" / "out.mp4"
    result("render", "--rollout-dir", brief(tmp_path / "stopped", steps=0), "--output-dir", folder)
    with pytest.raises(InputError, match="has 1 frames, but the rollout has 4"):
        result("compose-video", "--rollout-dir", folder, "--output", output)
    with pytest.raises(InputError, match="one of the two views"):
        result("compose-video", "--rollout-dir", folder, "--output", folder / "ego.mp4", "--force")
    (folder / "ego.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"ego\.mp4: Invalid data"):
        result("compose-video", "--rollout-dir", folder, "--output", output)
    assert not output.parent.exists()


def test_what_the_release_rendered_is_skipped_and_composed(tmp_path):
    folder, output = brief(tmp_path / "r", length=1), tmp_path / "rendered"
    output.mkdir()
    for name in VIDEOS:
        write_video(output / name, np.zeros((2, 16, 16, 3), np.uint8), 30)
    stat = (folder / AFTER).stat()
    source = {"path": str(folder / AFTER), "size_bytes": stat.st_size, "mtime_ns": stat.st_mtime_ns}
    (output / RENDER_REPORT).write_text(json.dumps({"source_rollout_dir": str(folder), "source_trajectory": source}))
    render = ("render", "--rollout-dir", folder, "--output-dir", output)
    assert result(*render)["status"] == "skipped"
    assert result("compose-video", "--rollout-dir", output)["frames"] == 3 + 30
    os.utime(folder / AFTER, (0, 0))
    with pytest.raises(InputError, match="add --force"):
        result(*render)
