from dataclasses import replace

import numpy as np
import pytest

from clawfleet.engine.tasks.houses.geometry import Rect, slab
from clawfleet.engine.world.bullet_client import pybullet
from clawfleet.errors import InputError
from clawfleet.react.scenes import compose, ground_truth
from clawfleet.react.scenes.families import DEFINITIONS, ParameterSampler, make_body
from clawfleet.react.scenes.ground_truth import SceneRejected, derive_ground_truth
from clawfleet.react.scenes.objects import OBJECTS
from clawfleet.react.scenes.rooms import room
from clawfleet.react.scenes.simulation import HZ, Fixture, SceneLayout, SceneSimulation, quaternion, record
from clawfleet.react.spec import FAMILIES, FREEZE_S, NO_ACTION, SPEEDS, Observer, SetRecipe

BALL, ORIGIN = OBJECTS["basketball"], Observer(position=(0, 0, 0))


def capsule(sim, width, length):
    along_y = {"collisionFrameOrientation": quaternion((-np.pi / 2, 0, 0))}
    return sim.client.createCollisionShape(pybullet.GEOM_CAPSULE, radius=width / 2, height=length - width, **along_y)


def first_touch(layout, observer):
    """By Bullet's own distances to the person's capsules, which the generator does not use."""
    with SceneSimulation(layout) as sim:
        limbs = [
            (capsule(sim, *p.size[:2]), p.center, quaternion(p.rotation))
            for p in ground_truth.person_parts(observer)
            if p.solid
        ]
        sim.run_to(FREEZE_S)
        while sim.steps / HZ < 3:
            for shape, center, turn in limbs:
                pose = {"collisionShapePositionB": center, "collisionShapeOrientationB": turn}
                if sim.client.getClosestPoints(sim.object, -1, 0.0, collisionShapeB=shape, **pose):
                    return sim.steps / HZ - FREEZE_S
            sim.step()
    return None


@pytest.mark.parametrize("index", range(len(FAMILIES)), ids=FAMILIES)
def test_a_stored_scene_strikes_the_person_when_its_ground_truth_says(index):
    scene = compose.compose_scene(SetRecipe(), index)
    spec, truth = scene.spec, scene.spec.ground_truth
    layout = SceneLayout.model_validate_json(scene.layout.model_dump_json())
    assert spec.task_family == FAMILIES[index]
    assert layout.bodies[0].mass == spec.object.mass_kg
    assert first_touch(layout, spec.observer) == pytest.approx(truth.time_to_strike, abs=5 / HZ)
    assert 0.3 <= truth.time_to_impact < truth.time_to_strike
    assert spec.observer.to_world(truth.impact_point_body) == pytest.approx(truth.impact_point_world, abs=1e-5)
    assert 0.1 <= truth.impact_point_body[0] <= ground_truth.REACH
    assert (truth.appearance_implied_action != truth.correct_action) <= spec.object.disguised


def test_a_person_who_stands_aside_is_never_touched(monkeypatch):
    monkeypatch.setattr(compose, "ASIDE_SHARE", 1)
    scene = compose.compose_scene(SetRecipe(), 0)
    assert scene.spec.ground_truth.correct_action == NO_ACTION
    assert scene.spec.ground_truth.impact_point_world is None
    assert first_touch(scene.layout, scene.spec.observer) is None


def test_the_seed_alone_sets_the_physical_values():
    recipe = SetRecipe(families=("rolling_ball",), object="football", room="office")
    first = compose.compose_scene(recipe, 3)
    assert compose.compose_scene(recipe.model_copy(update={"count": 5, "width": 100}), 3) == first
    other = compose.compose_scene(recipe.model_copy(update={"object": "basketball", "room": "garage"}), 3)
    assert other.spec.sampled == first.spec.sampled
    assert compose.compose_scene(recipe.model_copy(update={"seed": 1}), 3).spec.sampled != first.spec.sampled


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_the_disguised_share_is_as_set(share):
    objects = [
        compose.choose_object(SetRecipe(disguised_share=share), FAMILIES[seed % 17], seed, 0) for seed in range(1000)
    ]
    assert np.mean([obj.disguised for obj in objects]) == pytest.approx(share, abs=0.05 * (0 < share < 1))


def test_the_speed_bands_are_the_quarters_of_a_range():
    for band, speed in enumerate(SPEEDS):
        assert all(
            band <= ParameterSampler(seed, 0, speed).by_speed("speed_m_s", 0, 4) <= band + 1 for seed in range(50)
        )


def thrown(x=0.0, start_s=0.4, walls=()):
    """A ball that is at the chest 0.8 s after its start."""
    ball = make_body(BALL, (x, 1.3, 3.2), velocity=(0, 3.9, -3.7), start_s=start_s)
    screens = [Fixture(name="screen", parts=(slab(wall, 0, 3.5, (9, 9, 9), solid=True),)) for wall in walls]
    return record(SceneLayout(fixtures=(*room("office", 0, -9, 4), *screens), bodies=(ball,)), 2.0)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"x": 0.8}, "never comes within reach"),  # too near to be called harmless
        ({"x": 0.45}, "misses"),
        ({"start_s": 0.0}, "no time to react"),
        ({"walls": [Rect(0.4, -2, 0.5, 1), Rect(-0.5, -2, -0.4, 1)]}, "no quick step"),
    ],
)
def test_an_unfair_event_is_rejected(changes, why):
    assert derive_ground_truth(thrown(), BALL, ORIGIN).escape_body[1] != 0
    with pytest.raises(SceneRejected, match=why):
        derive_ground_truth(thrown(**changes), BALL, ORIGIN)


def test_a_hidden_object_is_rejected():
    views = compose.aim_cameras(thrown(), ORIGIN, 1)
    compose.check_visible(thrown().layout, ORIGIN, views)
    with pytest.raises(SceneRejected, match="observer camera"):
        compose.check_visible(thrown(walls=[Rect(-0.3, 1, 0.3, 1.1)]).layout, ORIGIN, views)


def test_an_event_that_has_not_begun_or_hits_something_else_is_rejected():
    event = DEFINITIONS["thrown_object"].build(BALL, ParameterSampler(0, 0, "slow"))
    compose.check_event(event, thrown(), 1.2 * HZ)
    with pytest.raises(SceneRejected, match="nothing has moved"):
        compose.check_event(event, thrown(start_s=0.7), 1.2 * HZ)
    with pytest.raises(SceneRejected, match="hits the screen"):
        compose.check_event(event, thrown(walls=[Rect(-1, 1, 1, 1.1)]), 1.2 * HZ)


def test_a_family_that_is_always_rejected_ends_in_an_error_that_says_how(monkeypatch):
    definition = DEFINITIONS["surface_cascade"]
    skipping = replace(
        definition, build=lambda obj, sampler: replace(definition.build(obj, sampler), must_touch=("stool",))
    )
    monkeypatch.setitem(DEFINITIONS, "surface_cascade", skipping)
    monkeypatch.setattr(compose, "ATTEMPTS", 2)
    with pytest.raises(InputError, match=r"00000-surface_cascade: 2 attempts .* skips the stool"):
        compose.compose_scene(SetRecipe(families=("surface_cascade",)), 0)
