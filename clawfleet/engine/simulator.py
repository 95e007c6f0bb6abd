"""The worlds of many episodes in one process."""

import numpy as np
import psutil

from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.houses import house
from clawfleet.engine.world.embedded import EmbeddedWorld
from clawfleet.engine.world.readings import Played, Spawn

_TRIAL_WORLDS = 2


class Simulator:
    def __init__(self) -> None:
        self._worlds: dict[int, EmbeddedWorld] = {}

    def open(self, job_id: int, episode: Episode, initial: np.ndarray, contacts: bool) -> Spawn:
        world = EmbeddedWorld(house(episode.scene_id), episode.object_category, contacts=contacts)
        self._worlds[job_id] = world
        return world.reset(initial)

    def play(self, job_id: int, chunk: np.ndarray, render: bool) -> Played:
        return self._worlds[job_id].play(chunk, render=render)

    def close(self, job_id: int) -> None:
        if world := self._worlds.pop(job_id, None):
            world.close()

    def try_out(self, episode: Episode) -> int:
        """Opens worlds and draws them before any call is paid for. Returns the bytes that one more world takes."""
        pose = np.zeros(75, np.float32)
        self.open(-1, episode, pose, True)  # this one also pays for imports and compilation
        before = psutil.Process().memory_info().rss
        for trial in range(_TRIAL_WORLDS):
            self.open(-2 - trial, episode, pose, True)
        grown = psutil.Process().memory_info().rss - before
        for trial in range(_TRIAL_WORLDS + 1):
            self.close(-1 - trial)
        return max(0, grown) // _TRIAL_WORLDS
