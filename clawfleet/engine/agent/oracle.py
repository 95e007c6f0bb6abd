"""A baseline that knows the map and where it is, and acts through the same eight actions as a model."""

import asyncio
import math
from functools import lru_cache

from clawfleet.engine.agent import actions
from clawfleet.engine.agent.decision import Action, Decision
from clawfleet.engine.agent.oracle_body import Pose, shift
from clawfleet.engine.agent.oracle_goals import Sit, Touch
from clawfleet.engine.agent.oracle_route import Route
from clawfleet.engine.tasks.episode import SEATS, Episode
from clawfleet.engine.tasks.houses import house, house_plan
from clawfleet.engine.tasks.occupancy import OccupancyMap
from clawfleet.engine.world.readings import View

_SEEN_PIXELS = 100  # the benchmark's threshold for a target in view


class OracleAgent:
    """Its actions depend on the body's poses alone, never on the image, so a replay without rendering repeats them."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self._pilot: _Pilot | None = None

    async def decide(self, view: View) -> Decision:
        action = await asyncio.to_thread(self._act, view)
        name = self._episode.object_category.replace("_", " ")
        state = f"The {name} is in view." if view.target_pixels >= _SEEN_PIXELS else f"The {name} is not visible."
        return Decision(action=action, proposed=action, visible_state=state)

    def _act(self, view: View) -> Action:
        self._pilot = self._pilot or _Pilot(_map_of(self._episode.scene_id), self._episode.object_category)
        return self._pilot.act(view)


@lru_cache(maxsize=8)
def _map_of(scene_id: str) -> OccupancyMap:
    return OccupancyMap(house_plan(scene_id), house(scene_id))


class _Pilot:
    def __init__(self, grid: OccupancyMap, category: str) -> None:
        self._goal = Sit(grid, category) if category in SEATS else Touch(grid, category)
        self._route = Route(grid, self._goal.goals)
        self._walked: tuple[Pose, float] | None = None  # where the last step began and its length, if it was a walk

    def act(self, view: View) -> Action:
        pose = Pose(view.root[0], view.root[2], view.heading)
        action = self._goal.finish(self._route, pose, view)
        if action is None and self._blocked(pose):
            self._route.avoid(*pose.after(0, 0.3)[:2])
            action = actions.step_back(0.25)
        action = action or self._route.advance(pose, view.root[1])
        self._walked = (pose, shift(action)[1]) if action.skill == "walk_forward" else None
        return action

    def _blocked(self, pose: Pose) -> bool:
        return self._walked is not None and math.dist(pose[:2], self._walked[0][:2]) < 0.4 * self._walked[1]
