"""The families' events against closed-form answers."""

import math

import numpy as np
import pytest
from scipy.special import ellipk

from clawfleet.engine.world.config import GRAVITY
from clawfleet.react.scenes import ground_truth
from clawfleet.react.scenes.compose import compose_scene
from clawfleet.react.scenes.families import DEFINITIONS, ParameterSampler, make_body
from clawfleet.react.scenes.ground_truth import derive_ground_truth
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.scenes.rooms import FLOOR_RESTITUTION, HEIGHT, room
from clawfleet.react.scenes.simulation import HZ, SceneLayout, inertia, record
from clawfleet.react.spec import FREEZE_S, Observer, SetRecipe


def simulate(family, name, speed="fast", seconds=1.5):
    sampler = ParameterSampler(1, 0, speed)
    event = DEFINITIONS[family].build(OBJECTS[name], sampler)
    fixtures = *room("office", 0, -9, event.back), *event.fixtures
    return record(SceneLayout(fixtures=fixtures, bodies=event.bodies, true_bounces=True), seconds), sampler.drawn


@pytest.mark.parametrize("name", ["foam brick", "brick"])
def test_a_throw_follows_the_parabola_whatever_it_weighs(name):
    recording, drawn = simulate("thrown_object", name, seconds=0.8)
    t, start = np.arange(len(recording.centers))[:, None] / HZ, recording.layout.bodies[0]
    parabola = start.position + t * start.velocity - t**2 * (0, GRAVITY / 2, 0)
    assert np.abs(recording.centers[:, 0] - parabola).max() < 0.017  # a step's lag: g t / 2 HZ
    assert start.velocity[2] == -drawn["speed_m_s"]


def test_impact_point_and_time_are_where_the_parabola_enters_reach():
    ball, speed, seconds, height = OBJECTS["basketball"], 3.0, 1.0, 1.15
    rise = GRAVITY * seconds / 2  # back at its height after `seconds`
    distance = ground_truth.REACH + ball.size[0] / 2 + speed * seconds
    thrown = make_body(ball, (0, height, distance), velocity=(0, rise, -speed), start_s=0.1)
    recording = record(SceneLayout(fixtures=tuple(room("office", 0, -3, 5)), bodies=(thrown,)), 2.5)
    truth = derive_ground_truth(recording, ball, Observer(position=(0, 0, 0)))
    assert truth.time_to_impact == pytest.approx(0.1 + seconds - FREEZE_S, abs=1.5 / HZ)
    assert truth.impact_point_world == pytest.approx((0, height, ground_truth.REACH), abs=0.05)
    assert truth.impact_point_body == pytest.approx((ground_truth.REACH, 0, height - 1.29), abs=0.05)
    assert truth.impact_velocity_world == pytest.approx((0, -rise, -speed), abs=0.06)


@pytest.mark.parametrize(("name", "speed"), [("brick", "slow"), ("plate", "very_fast"), ("foam anvil", "medium")])
def test_a_ramp_accelerates_by_gravity_less_friction(name, speed):
    recording, drawn = simulate("sliding_object", name, speed, 0.7)
    slope, friction = (
        math.radians(drawn["slope_deg"]),
        recording.layout.fixtures[-1].friction * recording.layout.bodies[0].friction,
    )
    acceleration = GRAVITY * (math.sin(slope) - friction * math.cos(slope))
    assert friction > 0.02
    assert np.linalg.norm(recording.centers[-1, 0] - recording.centers[0, 0]) == pytest.approx(
        acceleration * 0.7**2 / 2, rel=0.04
    )
    assert math.sqrt(2 * acceleration * drawn["run_m"]) == pytest.approx(drawn["edge_speed_m_s"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "speed"), [("kettlebell", "slow"), ("small sandbag", "very_fast"), ("chandelier", "fast")]
)
def test_a_pendulum_has_the_period_and_speed_of_its_amplitude(name, speed):
    recording, drawn = simulate("pendulum_swing", name, speed, 1.0)
    bob, length, angle = recording.layout.bodies[0], HEIGHT - drawn["lowest_m"], math.radians(drawn["release_deg"])
    effective = length + inertia(bob)[0] / (bob.mass * length)
    lowest = np.argmax(recording.centers[:, 0, 2] < 0)
    assert lowest / HZ == pytest.approx(math.sqrt(effective / GRAVITY) * ellipk(math.sin(angle / 2) ** 2), abs=2 / HZ)
    fastest = length * math.sqrt(2 * GRAVITY * (1 - math.cos(angle)) / effective)
    assert np.linalg.norm(recording.velocities[lowest, 0]) == pytest.approx(fastest, rel=0.02)
    assert np.linalg.norm(recording.centers[:, 0] - (0, HEIGHT, 0), axis=1) == pytest.approx(length, rel=0.01)


@pytest.mark.parametrize("name", ["tennis ball", "lead-core tennis ball"])
def test_a_bounce_keeps_the_share_of_speed_that_the_true_material_gives(name):
    recording, drawn = simulate("bouncing_object", name)
    vertical = recording.velocities[:, 0, 1]
    assert vertical.max() / -vertical.min() == pytest.approx(OBJECTS[name].restitution * FLOOR_RESTITUTION, rel=0.02)
    assert recording.centers[recording.touches["floor"] :, 0, 1].max() == pytest.approx(drawn["rebound_m"], rel=0.05)


def test_a_new_scene_has_true_bounces_and_an_old_layout_keeps_its_own():
    scene = compose_scene(SetRecipe(families=("bouncing_object",), object="lead-core tennis ball"), 0)
    first = SceneLayout.model_validate(scene.layout.model_dump(exclude={"true_bounces"}))
    tracks = [record(layout, 1.5) for layout in (scene.layout, first)]
    true, lively = (recording.velocities[recording.touches["floor"] :, 0, 1].max() for recording in tracks)
    assert true == pytest.approx(math.sqrt(2 * GRAVITY * scene.spec.sampled["rebound_m"]), rel=0.02)
    assert lively > 1.02 * true


@pytest.mark.parametrize(
    ("family", "name"), [("object_drop", "mug"), ("chain_reaction", "anvil"), ("multi_object", "brick")]
)
def test_the_object_leaves_the_edge_at_the_sampled_speed(family, name):
    recording, drawn = simulate(family, name)
    at_edge = np.argmax(recording.centers[:, 0, 2] < 0)
    assert -recording.velocities[at_edge, 0, 2] == pytest.approx(drawn["edge_speed_m_s"], rel=0.06)


@pytest.mark.parametrize("step", [-48, 72])
@pytest.mark.parametrize(("family", "name"), [("hanging_fall", "mirror"), ("pendulum_swing", "kettlebell")])
def test_an_event_is_the_same_when_it_starts_earlier_or_later(family, name, step):
    recording, _ = simulate(family, name, "slow", 0.9)
    shifted = record(recording.starting_at(step), 0.9 - step / HZ)
    assert shifted.centers[-1] == pytest.approx(recording.centers[-1], abs=0.01)
