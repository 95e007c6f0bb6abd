import io
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.metrics.score import score
from clawfleet.engine.ports import EpisodeError
from clawfleet.engine.records import EpisodeLog, Move, Start, Step
from clawfleet.engine.release.profile import PAPER_PROFILE
from clawfleet.engine.release.release import Release
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.camera import CameraSettings
from clawfleet.engine.world.config import GoalObject
from tests.data import ROOT, close, needs_habitat
from tests.engine.world.habitat.glb import glb, lumpy
from tests.engine.world.recorded import CASES, FOLDER, arrays, every_case, recorded_rows
from tests.releases import add_second_room, habitat_setup, room_release


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = room_release(tmp_path_factory.mktemp("release"))
    add_second_room(root)
    return root


@contextmanager
def opened(root, asset=None, **changes):
    from clawfleet.engine.world.habitat.world import HabitatRuntime

    habitat = HabitatRuntime(replace(habitat_setup(root, asset), **changes))
    try:
        yield habitat
    finally:
        habitat.close()


def episode_steps(habitat, name, scene="boxroom", contacts=True, chunks=None):
    """Yields the world and what it gave, at the reset and after each chunk."""
    data = arrays(name)
    world = habitat.open(scene, CASES[name]["object_category"], contacts=contacts)
    try:
        yield world, world.reset(data["initial_xb_world_75"])
        for chunk in data["xb_world_75"][:chunks]:
            yield world, world.step(chunk)
    finally:
        world.close()


def log_of(root, name, spawn, steps):
    """As an episode that ends with a Stop and never acknowledges the target."""
    case = CASES[name]
    episode = Episode(
        scene_id="boxroom",
        episode_id="0",
        object_category=case["object_category"],
        init_offset=(0, 0, 0),
        init_yaw=0,
        geodesic_distance=None,
    )
    scoring = Release.open(root, PAPER_PROFILE).scoring()
    start = Start(
        episode=episode,
        max_steps=100,
        metrics=True,
        scoring=scoring,
        replay=None,
        initial_xb_world_75=None,
        state=None,
        spawn=spawn,
    )
    moves = [
        Move(chunk=chunk, state=None, played=results, batch_size=1, motion_s=0, world_s=0)
        for chunk, results in zip(arrays(name)["xb_world_75"], steps, strict=True)
    ]
    chosen = [actions.sit(0.5) if skill == "sit" else actions.walk() for skill in case["skills"]] + [actions.stop()]
    decisions = [Decision(action=action, proposed=action, visible_state="") for action in chosen]
    return EpisodeLog(
        start,
        [],
        [
            Step(step=n, decision=d, agent_s=0, move=m)
            for n, (d, m) in enumerate(zip(decisions, [*moves, None], strict=True))
        ],
    )


def third_person(renderer):
    """The release's third-person image: from behind and above the body, even if a wall is in the way."""
    root = renderer.body.root_scene_node.transformation
    eye, target = root.translation - root[2].xyz * 1.5, root.translation + root.translation.y_axis()
    eye.y = root.translation.y + 1.8
    return renderer.outside(list(eye), list(target)).copy()


def picture(source):
    return np.asarray(Image.open(io.BytesIO(source) if isinstance(source, bytes) else FOLDER / "images" / source))


@needs_habitat
class TestRecorded:
    @pytest.fixture(scope="class")
    @staticmethod
    def habitat(root):
        with opened(root) as habitat:
            yield habitat

    @every_case
    def test_a_recorded_case_is_reproduced_bit_for_bit(self, habitat, root, name):
        data, case, cameras, results = arrays(name), CASES[name], [], []
        for world, result in episode_steps(habitat, name):
            cameras.append(np.array(world.renderer().ego_camera()))
            results.append(result)
        spawn, *steps = results
        log = log_of(root, name, spawn, steps)
        assert (list(spawn.object_names), list(spawn.targets)) == (data["object_names"].tolist(), case["targets"])
        for key in ("transl", "global_orient", "object_position"):
            np.testing.assert_array_equal(getattr(log.poses, key).round(12), data[key].round(12), err_msg=key)
        np.testing.assert_allclose(log.poses.body_pose, data["body_pose"], rtol=0, atol=1e-12)
        np.testing.assert_allclose(np.abs((log.poses.object_rotation * data["object_rotation"]).sum(-1)), 1, atol=1e-6)
        rows = [(15 * n + c.frame, c.part, c.other, c.height) for n, step in enumerate(steps) for c in step.contacts]
        assert rows == recorded_rows(name)
        order = spawn.object_names.index
        pairs = {
            (15 * n + frame, *sorted(map(order, pair))) for n, step in enumerate(steps) for frame, *pair in step.pairs
        }
        assert pairs == {(frame, *sorted(pair)) for frame, *pair in data["pair_contacts"].tolist()}
        assert [view.target_pixels for view in log.views] == data["target_pixels"].tolist()
        np.testing.assert_allclose(cameras, data["ego_camera"], rtol=0, atol=1e-6)
        np.testing.assert_allclose(log.views[-1].body_points, data["final_body_points"], atol=1e-6)
        np.testing.assert_allclose(log.views[-1].target_boxes, data["final_target_boxes"], atol=1e-6)
        scores = score(log)
        for section in ("success", "body_scene", "action_quality"):
            assert scores[section] == close(case[section])

    @every_case
    def test_without_metrics_no_contact_query_disturbs_the_trajectory(self, habitat, name):
        _, *steps = (result for _, result in episode_steps(habitat, name, contacts=False))
        np.testing.assert_array_equal(np.vstack([step.poses.transl for step in steps]), arrays(name)["plain_transl"])
        assert not any(step.contacts for step in steps)

    @pytest.mark.golden
    @pytest.mark.parametrize("path", sorted((FOLDER / "images").iterdir()), ids=lambda path: path.stem)
    def test_a_recorded_image_is_reproduced(self, habitat, path):
        name, camera = next((name, path.stem[len(name) + 1 :]) for name in CASES if path.stem.startswith(f"{name}_"))
        for world, result in episode_steps(habitat, name):
            renderer = world.renderer()
            mask = renderer.target_mask(CASES[name]["targets"])
            shots = {
                "ego": picture(result.view.png),
                "third_person": third_person(renderer),
                "target": mask,
            }
        np.testing.assert_array_equal(shots[camera], picture(path.name).astype(shots[camera].dtype))


def bits(result):
    view = result.view
    return [array.tobytes() for array in vars(result.poses).values()], result.contacts, view.png, view.target_pixels


@needs_habitat
@pytest.mark.parametrize("lighting", ["ambient", "room-lamps"])
def test_sharing_changes_no_pose_or_pixel_in_whatever_order_episodes_start_and_end(root, lighting):
    jobs = [("kick", "boxroom"), ("sit", "boxroom"), ("trip", "boxroom"), ("trip", "twin")]
    with opened(root, sharing=False, lighting=lighting) as habitat:
        alone = {job: [bits(result) for _, result in episode_steps(habitat, *job, chunks=3)] for job in jobs}
    assert alone["trip", "boxroom"] != alone["trip", "twin"]
    for seed in range(2):
        rng, waiting, live = random.Random(seed), jobs * 3, {}
        rng.shuffle(waiting)
        with opened(root, lighting=lighting) as habitat:
            while waiting or live:
                if waiting and len(live) <= rng.randrange(5):
                    job = waiting.pop()
                    live[episode_steps(habitat, *job, chunks=3)] = iter(alone[job])
                episode = rng.choice(list(live))
                turn, expected = next(episode, None), next(live[episode], None)
                assert (turn and bits(turn[1])) == expected
                if turn is None or rng.random() < 0.1:
                    episode.close()
                    del live[episode]


@needs_habitat
def test_reduced_meshes_change_no_bit_of_a_collision_with_a_mesh_full_of_ties(tmp_path):
    crate = room_release(tmp_path) / "scene" / "objects" / "humanclaw" / "crate.glb"
    rng, nodes = np.random.default_rng(0), [{"mesh": 0, "scale": [0.2, 0.2, 0.2], "translation": [0, 0.2, 0]}]
    crate.write_bytes(glb([lumpy(rng), lumpy(rng) * 0.7 + 0.4], nodes))
    results = {}
    for sharing in True, False:
        with opened(tmp_path, sharing=sharing) as habitat:
            results[sharing] = [bits(result) for _, result in episode_steps(habitat, "kick")]
    assert results[True] == results[False]
    assert any("crate" in contact.other for _, contacts, *_ in results[True] for contact in contacts)
    assert (
        max(path.stat().st_size for path in tmp_path.glob("scene/clawfleet-physics/*/meshes/*"))
        < crate.stat().st_size / 3
    )


@needs_habitat
def test_a_scene_is_loaded_once_for_rendering_and_dropped_when_the_next_comes(root):
    with opened(root) as habitat:
        first, second = episode_steps(habitat, "walk"), episode_steps(habitat, "sit")
        renderer = next(first)[0].renderer()
        assert next(second)[0].renderer() is renderer
        first.close(), second.close()
        assert [world.renderer() for world, _ in episode_steps(habitat, "turn", chunks=0)] == [renderer]
        list(episode_steps(habitat, "turn", "twin", chunks=0))
        assert [world.renderer() for world, _ in episode_steps(habitat, "turn", chunks=0)] != [renderer]


@needs_habitat
def test_a_scene_without_its_goals_is_an_error_that_spares_its_neighbours(root):
    goals = habitat_setup(root).goals | {("boxroom", "tv"): (GoalObject("no_such_template", (0, 0, 0)),)}
    with opened(root, goals=goals) as habitat:
        neighbour = episode_steps(habitat, "walk", chunks=1)
        next(neighbour)
        with pytest.raises(EpisodeError, match="none of the split's tv goals"):
            habitat.open("boxroom", "tv", contacts=True)
        ((_, results),) = neighbour
    np.testing.assert_array_equal(results.poses.transl, arrays("walk")["transl"][:15])


@needs_habitat
def test_a_catalogue_knows_a_scenes_templates_by_name_unless_habitat_would_take_another(tmp_path):
    from clawfleet.engine.world.habitat.scene import TemplateCatalogue

    crate, carton = "hcbv3r_boxroom_0003_crate", "hcbv3r_boxroom_0004_carton"
    folder = room_release(tmp_path) / "scene" / "objects" / "humanclaw"
    shutil.copyfile(folder / f"{carton}.object_config.json", folder / f"A_{crate.upper()}.object_config.json")
    with TemplateCatalogue(habitat_setup(tmp_path)).for_renderer("boxroom") as mediator:
        templates = mediator.object_template_manager
        assert templates.get_template_by_handle(carton).mass == 0.5
        assert not templates.get_library_has_handle(crate)
    assert not templates.get_library_has_handle(carton)


@needs_habitat
def test_importing_habitat_neither_imports_torch_nor_hides_it_afterwards():
    script = "import sys, clawfleet.engine.world.habitat.world; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@pytest.mark.habitat
@needs_habitat
def test_episodes_of_one_scene_may_have_different_cameras(root):
    name = next(iter(CASES))
    cameras = [CameraSettings(), CameraSettings(size=(200, 300), fov=110, depth=True), CameraSettings(depth=True)]
    with opened(root) as habitat:
        worlds = [habitat.open("boxroom", CASES[name]["object_category"], contacts=True) for _ in cameras]
        start = arrays(name)["initial_xb_world_75"]
        paper, wide, deep = (world.reset(start, camera).view for world, camera in zip(worlds, cameras, strict=True))
        for world in worlds:
            world.close()
    assert paper.png == deep.png and paper.depth is None and Image.open(io.BytesIO(wide.png)).size == (300, 200)
    assert wide.depth[99:101, 149:151].mean() == pytest.approx(deep.depth[223:225, 223:225].mean(), rel=0.02)
    assert wide.target_pixels == pytest.approx(paper.target_pixels, rel=0.1) and paper.target_pixels > 1000
