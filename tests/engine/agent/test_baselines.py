"""The random agent, and whole oracle episodes with the bundled motion model and real physics."""

import math
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.baselines import OracleAgent, RandomAgent
from clawfleet.engine.metrics.score import acknowledges
from clawfleet.engine.motion.frames import advance_all, initial_state
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.motion.solver import BatchedSolver, MotionCall, draw_noise
from clawfleet.engine.motion.weights import load_weights
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.engine.tasks.houses import house
from clawfleet.engine.tasks.houses.geometry import box, moved, piece
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.engine.world.embedded import EmbeddedWorld
from clawfleet.engine.world.interface import View
from tests.engine.agent.scripted import view

EPISODES = {episode.key: episode for episode in builtin_episodes()}
UPSTAIRS, DOWNSTAIRS, NEAR_TOILET, NEAR_CHAIR = (
    EPISODES[key] for key in ("house01_ep2_bed", "house24_ep21_tv", "house01_ep10_toilet", "house00_ep6_chair")
)


@dataclass
class Trip:
    views: list
    actions: list = field(default_factory=list)
    touched: set = field(default_factory=set)  # objects
    seated: bool = False

    @property
    def skills(self):
        return [action.skill for action in self.actions]

    @property
    def arrived(self):
        points, boxes = self.views[-1].body_points[:, None], self.views[-1].target_boxes
        gaps = np.linalg.norm(points - points.clip(boxes[:, 0], boxes[:, 1]), axis=-1)
        return self.actions[-1].is_stop and gaps.min() <= 0.2


@pytest.fixture(scope="module")
def run_episode():
    weights = load_weights(load_manifest(BUNDLED))
    solver = BatchedSolver(weights)

    async def run_episode(episode, *, unmapped=(), tamper=lambda action, trip: action):
        scene, agent = house(episode.scene_id), OracleAgent(episode)
        state, initial = initial_state(weights.seed, episode.init_offset, episode.init_yaw)
        with closing(EmbeddedWorld(replace(scene, objects=scene.objects + unmapped), episode.object_category)) as world:
            spawn = world.reset(initial)
            trip = Trip([spawn.view])
            for step in range(100):
                action = tamper((await agent.decide(trip.views[-1])).action, trip)
                trip.actions.append(action)
                if action.is_stop:
                    break
                call = MotionCall(action.skill, action.cond, state.history, draw_noise(0, episode.key, step))
                state, chunk = advance_all([state], solver.solve([call]))[0]
                played = world.step(chunk, render=False)
                trip.views.append(played.view)
                trip.touched |= {contact.other for contact in played.contacts} - {"stage"}
                trip.seated = any(
                    (c.frame, c.part) == (14, "pelvis") and c.other in spawn.targets for c in played.contacts
                )
        return trip

    return run_episode


async def test_it_climbs_the_stairs_and_sits_on_a_bed(run_episode):
    trip = await run_episode(UPSTAIRS)
    assert trip.arrived and trip.seated
    assert "step_climb_up" in trip.skills and len(trip.actions) <= 30
    assert all(name.startswith("bed") for name in trip.touched)


async def test_it_goes_down_the_stairs_and_stops_by_a_tv_without_touching_anything(run_episode):
    trip = await run_episode(DOWNSTAIRS)
    assert trip.arrived and not trip.touched
    assert "step_climb_down" in trip.skills and "sit" not in trip.skills


async def test_it_backs_off_and_goes_round_what_the_map_does_not_show(run_episode):
    x, _, z = (await run_episode(NEAR_CHAIR)).views[3].root
    pillar = moved(piece("pillar", [box((0.4, 2.0, 0.5), (0, 0, 0), (90, 90, 90), solid=True)]), x=x, z=z)
    trip = await run_episode(NEAR_CHAIR, unmapped=(pillar,))
    assert "pillar" in trip.touched and "step_back" in trip.skills
    assert trip.arrived


async def test_a_sit_that_misses_is_tried_again(run_episode):
    def spoil_the_first_sit(action, trip):
        return actions.sit(0.85) if action.skill == "sit" and "sit" not in trip.skills else action

    trip = await run_episode(NEAR_TOILET, tamper=spoil_the_first_sit)
    assert trip.skills.count("sit") == 2
    assert trip.arrived and trip.seated


async def test_the_same_poses_give_the_same_actions_whatever_is_seen(run_episode):
    trip, agent = await run_episode(NEAR_TOILET), OracleAgent(NEAR_TOILET)
    again = [(await agent.decide(replace(view, png=b"", target_pixels=5000))).action for view in trip.views]
    assert again == trip.actions


@pytest.mark.parametrize("category", CATEGORIES)
async def test_it_acknowledges_the_target_from_a_hundred_pixels(category):
    episode = replace(NEAR_CHAIR, object_category=category)
    a, b, _ = episode.init_offset
    root = (-a, 0.94, b)
    view = View(
        png=None,
        target_pixels=0,
        root=root,
        heading=math.pi,
        body_points=np.array([root]),
        target_boxes=np.full((1, 2, 3), 50.0),
    )
    for pixels, expected in (99, False), (100, True):
        decision = await OracleAgent(episode).decide(replace(view, target_pixels=pixels))
        assert acknowledges(category, decision.visible_state) == expected


async def random_actions(seed, key, steps=20):
    agent = RandomAgent(seed, key)
    return [(await agent.decide(view(png=None))).action for _ in range(steps)]


async def test_the_seed_and_the_episode_decide_the_actions():
    first = await random_actions(0, "a")
    assert first == await random_actions(0, "a")
    assert first != await random_actions(1, "a")
    assert first != await random_actions(0, "b")


async def test_it_uses_all_eight_skills_and_stops_rarely():
    skills = Counter(action.skill for action in await random_actions(0, "a", 3000))
    assert len(skills) == 8
    assert skills["stand"] < 60
