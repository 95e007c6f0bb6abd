"""Time left, on a virtual clock and a driver that holds only what the tracker reads."""

from collections import Counter
from types import SimpleNamespace as Fields

import pytest

from clawfleet.driver.progress import ProgressTracker, steps_per_ending
from clawfleet.schedulers.budget import Cost


class Launch:
    """Episodes of 100 steps, of which each has made `journalled` in an earlier launch. The first `jobs` are run."""

    def __init__(self, journalled, jobs=None):
        episodes = [Fields(key=str(index)) for index in range(len(journalled))]
        manifest = Fields(settings=Fields(task="humanclaw"), simulated=False, episodes=episodes)
        self.steps = {episode.key: steps for episode, steps in zip(episodes, journalled, strict=True)}
        state = Fields(steps=self.steps, outcomes={}, causes={}, manifest=manifest)
        admission = Fields(stopped=None, simulated=False, billed=Cost(), costs=None)
        run = Fields(state=state, admission=admission, task=Fields(max_steps=100), model="m", label="m", batches=None)
        self.driver = Fields(runs=[run], jobs=[(0, episode) for episode in episodes[:jobs]], limiters={})
        self.live, self.now = range(len(self.driver.jobs)), 0.0
        vars(self.driver).update(steps=0, concurrency=len(self.live), tracks=dict.fromkeys(self.live))
        self.driver.timeline = Fields(simulated=Counter())
        self.driver.server_state = lambda model: None
        self.tracker = ProgressTracker(self.driver, lambda: self.now)

    def replay(self, seconds):
        for _ in range(seconds):
            progress = self._tick(Counter(world=len(self.live)))
        self.driver.timeline.simulated.update({job: self.steps[str(job)] for job in self.live})
        self._tick(Counter(model=len(self.live)))
        return progress

    def step(self, count):
        """Each live episode makes a step a second, and waits for its model meanwhile."""
        for _ in range(count):
            for job in self.live:
                self.steps[str(job)] += 1
                self.driver.steps += 1
            progress = self._tick(Counter(model=len(self.live)))
        return progress

    def _tick(self, waiting):
        self.now += 1
        self.tracker.tick()
        return self.tracker.read(waiting)


def test_the_replay_after_a_resume_does_not_count_against_the_rate():
    launch = Launch([60] * 4)
    replaying = launch.replay(20)
    assert (replaying.replaying, replaying.seconds_left, replaying.share_done) == (4, None, 0.6)
    running = launch.step(5)
    assert (running.replaying, running.steps_per_s, running.seconds_left) == (0, 4, 35)


def test_the_episode_that_is_furthest_behind_decides_the_time_left():
    launch = Launch([90, 90, 90, 10])
    launch.replay(1)
    assert launch.step(5).seconds_left == 85


def test_episodes_that_a_pilot_leaves_out_take_no_time():
    assert Launch([0] * 50, jobs=2).step(10).seconds_left == 90


def test_time_left_is_not_misled_by_the_short_episodes_that_end_first():
    assert steps_per_ending([], [10, 0], 100) == 100
    assert steps_per_ending([5], [40, 40, 40], 100) == 125
    assert steps_per_ending([10] * 9, [10, 0], 100) == pytest.approx(100 / 9)
