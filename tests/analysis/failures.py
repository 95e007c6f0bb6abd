"""Scripts that steer the real body, in the real houses, into each kind of failure."""

import asyncio
import math
from dataclasses import replace
from types import SimpleNamespace

from clawfleet.actors.in_process import LocalSimulator
from clawfleet.engine.agent import actions
from clawfleet.engine.agent.baselines import GroundPose, Navigator, TouchGoal, _map_of, _OraclePolicy
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.episode import run_episode
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.records import EpisodeLog
from clawfleet.engine.runner import EpisodeContext
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.engine.world.camera import PAPER_CAMERA

STOP = actions.stop()


class OutOfStepsError(Exception):
    pass


class Puppet:
    """An agent that follows a script. The episode runs out of steps where the script ends."""

    def __init__(self, episode, script):
        self.grid, self.category = _map_of(episode.scene_id), episode.object_category
        self.claims = None  # None tells the truth
        self._actions = script(self)

    async def decide(self, view):
        self.view, self.pose = view, GroundPose(view.root[0], view.root[2], view.heading)
        if not (action := next(self._actions, None)):
            raise OutOfStepsError
        claims = self.sees if self.claims is None else self.claims
        return Decision(action=action, proposed=action, visible_state=f"The target is {'' if claims else 'not '}here.")

    @property
    def sees(self):
        return self.view.target_pixels >= 100

    def look(self):
        while not self.sees:
            yield actions.turn(60)

    def approach(self, *, sit):
        """As the oracle does, up to its Stop."""
        yield from self.look()
        pilot = _OraclePolicy(self.grid, self.category)
        if not sit:
            pilot._goal = TouchGoal(self.grid, self.category)
            pilot._route = Navigator(self.grid, pilot._goal.goals)
        while not (action := pilot.act(self.view)).is_stop:
            yield action

    def press_on(self):
        """Straight ahead, until it has got nowhere nine times running."""
        blocked, moved = 0, math.inf
        while blocked < 9:
            before = self.pose
            yield actions.walk("fast" if moved > 0.35 else "slow")
            moved = math.dist(before[:2], self.pose[:2])
            blocked = blocked + 1 if moved < 0.095 else 0

    def dither(self, steps):
        for step in range(steps):
            yield actions.turn(10 if step % 2 else -10)


def stop_at_once(body):
    yield STOP


def stroll(body):
    yield from (actions.walk(), actions.turn(20), STOP)


def say_nothing(body):
    body.claims = False
    yield from body.look()
    yield STOP


def walk_into_a_wall(body):
    yield from body.press_on()


def mill_about(body):
    yield from body.dither(25)


def go_and_return(body):
    grid, field = body.grid, body.grid.geodesic(body.category)
    first = field[grid.node(*body.pose[:2])]
    for goals in field < 0.4 * first, (field > 0.75 * first) & (field < first) & _around(grid, body.pose, 0.4 * first):
        route = Navigator(grid, goals)
        while route.remaining(body.pose) > 0.2:
            yield route.advance(body.pose, body.view.root[1])


def _around(grid, pose, metres):
    return (grid.x[:, None] - pose.x) ** 2 + (grid.z - pose.z) ** 2 < metres**2


def succeed(body):
    yield from body.approach(sit=True)
    yield STOP


def never_stop(body):
    yield from body.approach(sit=True)


def stop_on_sight(body):
    yield from body.look()
    yield STOP


def look_late(body):
    yield from body.dither(71)
    yield from only_look(body)


def look_from_a_wall(body):
    yield from body.press_on()
    yield from only_look(body)


def only_look(body):
    yield from body.look()
    yield actions.turn(10)


def look_away(body):
    yield from body.look()
    yield from (actions.turn(90), actions.turn(90), actions.turn(10))


def insist(body):
    body.claims = True
    yield from look_away(body)


def get_up_again(body):
    yield from body.approach(sit=True)
    yield from (actions.walk(), STOP)


def sit_high(body):
    yield from body.approach(sit=False)
    yield from (actions.walk(), actions.sit(0.6), STOP)


def sit_on_the_floor(body):
    yield from body.approach(sit=False)
    yield from (actions.walk(), actions.sit(0.15), actions.sit(0.15), STOP)


def stand_by(body):
    yield from body.approach(sit=False)
    yield from (actions.walk(), STOP)


def perform(motion, episode, script, most=100):
    """The episode's log, from the engine's own loop."""
    records, simulator = [], WorldSimulator()

    async def append(record):
        records.append(record)

    config = SimpleNamespace(
        max_steps=most, metrics=True, scoring=ScoringConfig(), seed=0, replay=None, observe=(), camera=PAPER_CAMERA
    )
    job = SimpleNamespace(job_id=0, input=config, episode=episode, remote=False)
    journal = SimpleNamespace(append=append)
    context = EpisodeContext(model=None, journal=journal, motion=motion, simulator=LocalSimulator(simulator))
    try:
        asyncio.run(run_episode(job, context, Puppet(episode, script)))
    except OutOfStepsError:
        records[0] = replace(records[0], max_steps=len(records) - 1)
    finally:
        simulator.shut_down()
    return EpisodeLog(records[0], [], records[1:])
