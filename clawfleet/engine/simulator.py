"""HumanCLAW's simulator: the Bullet or Habitat worlds of many episodes in one process."""

from dataclasses import replace
from typing import Any

import numpy as np
import psutil

from clawfleet.engine.ports import Simulator, SimulatorCheck
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.houses import house
from clawfleet.engine.world.camera import PAPER_CAMERA, CameraSettings
from clawfleet.engine.world.config import BULLET, DEFAULT_DEVICE, HabitatSetup, WorldSetup, make_house_world
from clawfleet.engine.world.interface import Spawn, StepResult, World


class WorldSimulator(Simulator):
    """Holds one world for each job, by the job's id."""

    def __init__(self, setup: WorldSetup = BULLET) -> None:
        self._setup = setup
        self._worlds: dict[int, World] = {}
        self._probe_worlds = 2  # that `measure` opens beside the first
        self.renderer = "the embedded renderer"
        self._habitat: Any = None
        if isinstance(setup, HabitatSetup):
            from clawfleet.engine.world.habitat.world import HabitatRuntime

            self._habitat = HabitatRuntime(setup)
            self._probe_worlds = int(setup.sharing)  # an HSSD scene is slow to load
            self.renderer = self._habitat.renderer
            self.threads = None  # a software renderer has threads of its own

    def new_world(self, episode: Episode, contacts: bool) -> World:
        if isinstance(self._setup, HabitatSetup):
            return self._habitat.open(episode.scene_id, episode.object_category, contacts=contacts)
        return make_house_world(self._setup, house(episode.scene_id), episode.object_category, contacts=contacts)

    def open(
        self, job_id: int, episode: Episode, initial: np.ndarray, contacts: bool, camera: CameraSettings = PAPER_CAMERA
    ) -> Spawn:
        world = self._worlds[job_id] = self.new_world(episode, contacts)
        return world.reset(initial, camera)

    def step(self, job_id: int, chunk: np.ndarray, render: bool) -> StepResult:
        return self._worlds[job_id].step(chunk, render=render)

    def close(self, job_id: int) -> None:
        if world := self._worlds.pop(job_id, None):
            world.close()

    def measure(self, sample: Episode) -> SimulatorCheck:
        """Opens and renders a few worlds, to see how much memory they take."""
        pose, memory = np.zeros(75, np.float32), psutil.Process().memory_info
        empty = memory().rss
        self.open(-1, sample, pose, True)  # this one also pays for imports, compilation and the scene
        loaded = memory().rss
        for index in range(self._probe_worlds):
            self.open(-2 - index, sample, pose, True)
        world_bytes = max(0, memory().rss - loaded) // max(1, self._probe_worlds)
        for index in range(self._probe_worlds + 1):
            self.close(-1 - index)
        scene_bytes = max(0, loaded - empty) if self._habitat and self._probe_worlds else 0
        return SimulatorCheck(renderer=self.renderer, world_bytes=world_bytes, scene_bytes=scene_bytes)

    def check(self, job_id: int, sample: Episode) -> None:
        """Opens, steps and renders a world, which fails once the GL context or the GPU is lost."""
        pose = np.zeros(75, np.float32)
        self.close(job_id)
        self.open(job_id, sample, pose, True)
        self.step(job_id, np.tile(pose, (15, 1)), True)
        self.close(job_id)

    def shut_down(self) -> None:
        for job_id in list(self._worlds):
            self.close(job_id)
        if self._habitat:
            self._habitat.close()


def open_simulator(setup: WorldSetup, gpu: int = DEFAULT_DEVICE) -> WorldSimulator:
    return WorldSimulator(replace(setup, device=gpu) if isinstance(setup, HabitatSetup) else setup)
