"""The worlds of many episodes in one process. Each physics library is imported only when it is chosen."""

from typing import Any, Protocol

import numpy as np
import psutil

from clawfleet.engine.ports import Trial
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.engine.world.readings import Played, Spawn


class World(Protocol):
    def reset(self, initial_xb_world_75: np.ndarray) -> Spawn: ...

    def play(self, chunk: np.ndarray, *, render: bool) -> Played: ...

    def close(self) -> None: ...


class Simulator:
    def __init__(self, habitat: HabitatSetup | None = None) -> None:
        self._worlds: dict[int, World] = {}
        self._trials = 2 if habitat is None else int(habitat.sharing)  # a real scene is slow to load
        self._habitat: Any = None
        if habitat:
            from clawfleet.engine.world.habitat.habitat import Habitat

            self._habitat = Habitat(habitat)
        self.renderer: str = self._habitat.renderer if habitat else "the embedded renderer"

    def new_world(self, episode: Episode, contacts: bool) -> World:
        make = self._habitat.open if self._habitat else _embedded
        return make(episode.scene_id, episode.object_category, contacts=contacts)

    def open(self, job_id: int, episode: Episode, initial: np.ndarray, contacts: bool) -> Spawn:
        world = self._worlds[job_id] = self.new_world(episode, contacts)
        return world.reset(initial)

    def play(self, job_id: int, chunk: np.ndarray, render: bool) -> Played:
        return self._worlds[job_id].play(chunk, render=render)

    def close(self, job_id: int) -> None:
        if world := self._worlds.pop(job_id, None):
            world.close()

    def try_out(self, episode: Episode) -> Trial:
        """Opens worlds and draws them before any call is paid for."""
        pose, memory = np.zeros(75, np.float32), psutil.Process().memory_info
        empty = memory().rss
        self.open(-1, episode, pose, True)  # this one also pays for imports, compilation and the scene
        loaded = memory().rss
        for trial in range(self._trials):
            self.open(-2 - trial, episode, pose, True)
        world_bytes = max(0, memory().rss - loaded) // max(1, self._trials)
        for trial in range(self._trials + 1):
            self.close(-1 - trial)
        scene_bytes = max(0, loaded - empty) if self._habitat and self._trials else 0
        return Trial(renderer=self.renderer, world_bytes=world_bytes, scene_bytes=scene_bytes)

    def shut_down(self) -> None:
        for job_id in list(self._worlds):
            self.close(job_id)
        if self._habitat:
            self._habitat.close()


def _embedded(scene_id: str, category: str, *, contacts: bool) -> World:
    from clawfleet.engine.tasks.houses import house
    from clawfleet.engine.world.embedded import EmbeddedWorld

    return EmbeddedWorld(house(scene_id), category, contacts=contacts)
