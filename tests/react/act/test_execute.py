import av
import numpy as np
import pytest

from clawfleet.engine.world.frames import swap_frame
from clawfleet.engine.world.scene import Part
from clawfleet.react.act.execute import execute, simulate_plan
from clawfleet.react.plan import STAND_STILL, Keyframe, Plan
from clawfleet.react.scenes.compose import compose_scene
from clawfleet.react.scenes.simulation import Fixture, SceneSimulation
from clawfleet.react.scoring import oracle_plan
from clawfleet.react.spec import DODGE, FREEZE_S, SetRecipe
from tests.react.support import OBSERVER, ball, scene

AHEAD = (0.5, 0.0, -0.1)


def reach(point, t=0.0):
    hands = Keyframe(t=t, left_hand=np.add(point, (0, 0.03, 0)), right_hand=np.subtract(point, (0, 0.03, 0)))
    return Plan(walking_cmd=(0, 0, 0), walking_duration=0, keyframes=(hands,))


def step(forward, left):
    return Plan(walking_cmd=(forward, left, 0), walking_duration=0.6, keyframes=())


def words(result):
    return {word for word in ("touched", "caught", "hit", "clear", "succeeded") if getattr(result, word)}


def test_a_caught_ball_stays_in_the_hands():
    spec, layout = scene(ball(AHEAD))
    record = simulate_plan(spec, layout, oracle_plan(spec))
    assert words(record.result) == {"touched", "caught", "succeeded"}
    assert record.result.touched_at == pytest.approx(0.45, abs=0.05)
    assert OBSERVER.to_body(swap_frame(record.poses.object_position[-1, 0])) == pytest.approx(AHEAD, abs=0.15)


def test_the_oracle_s_hands_rise_in_front_of_a_shelf_and_not_into_it():
    shelf = compose_scene(SetRecipe(), 18)
    assert shelf.spec.task_family == "shelf_slide"
    assert words(simulate_plan(shelf.spec, shelf.layout, oracle_plan(shelf.spec)).result) >= {"caught", "succeeded"}


@pytest.mark.parametrize("plan", [STAND_STILL, reach((0.45, 0.2, -0.1)), reach(AHEAD, t=3)])
def test_a_ball_that_the_hands_miss_hits_the_body(plan):
    result = simulate_plan(*scene(ball(AHEAD)), plan).result
    assert words(result) == {"hit"}
    assert result.hit_by == "ball"
    assert result.hit_part in ("pelvis", "spine1", "spine2")


def test_a_heavy_thing_is_torn_from_the_hands():
    result = simulate_plan(*scene(ball(AHEAD, mass=40)), reach(AHEAD)).result
    assert result.touched
    assert not result.caught


def test_a_hanging_hand_is_hit_and_does_not_catch():
    result = simulate_plan(*scene(ball((0.0, 0.25, -0.47), velocity=(-5, 0, -2))), STAND_STILL).result
    assert (words(result), result.hit_part) == ({"hit"}, "left_wrist")


def test_a_ball_beyond_reach_flies_on_as_if_nobody_were_there():
    spec, layout = scene(ball((0.0, 1.1, 0.0)))
    record = simulate_plan(spec, layout, reach((0.0, 1.1, 0.0)))
    assert words(record.result) == {"clear"}
    with SceneSimulation(layout) as alone:
        alone.run_to(FREEZE_S + 0.5)
        assert swap_frame(record.poses.object_position[15]) == pytest.approx(alone.poses()[0], abs=1e-6)


def test_a_side_step_gets_clear():
    spec, layout = scene(ball(AHEAD), label=DODGE)
    result = simulate_plan(spec, layout, oracle_plan(spec)).result
    assert words(result) == {"clear", "succeeded"}
    assert result.walked_m == pytest.approx(1.2, abs=0.03)


def test_a_wall_stops_a_side_step():
    wall = Part("box", tuple(OBSERVER.to_world((0, 0.45, 0))), (0.2, 2.5, 4), (90, 90, 90), (0, OBSERVER.yaw, 0))
    blocked = scene(ball(AHEAD), label=DODGE, fixtures=[Fixture(name="wall", parts=(wall,))])
    result = simulate_plan(*blocked, step(0, 2)).result
    assert result.walked_m < 0.35


def test_stepping_into_the_path_of_another_body_is_a_hit():
    result = simulate_plan(
        *scene(ball(AHEAD), ball((0.2, 1.15, 0), after=0.8, name="can"), label=DODGE), step(0, 2)
    ).result
    assert (words(result), result.hit_by) == ({"hit"}, "can")


def test_a_stored_scene_gives_the_same_result_with_a_video(tmp_path):
    spec, layout = scene(ball(AHEAD))
    folder = tmp_path / spec.scene_id
    folder.mkdir()
    (folder / "spec.json").write_text(spec.model_dump_json())
    (folder / "layout.json").write_text(layout.model_dump_json())
    plan = oracle_plan(spec)
    assert execute(folder, plan, tmp_path / "a.mp4") == simulate_plan(spec, layout, plan).result
    with av.open(tmp_path / "a.mp4") as video:
        last = [frame.to_ndarray(format="rgb24") for frame in video.decode()][-1].astype(int)
    rows, _ = np.nonzero(last[..., 0] > 2 * last[..., 1] + 40)
    assert len(rows) > 50
    assert rows.max() < len(last) / 2  # the red ball is held up, and has not fallen to the floor
