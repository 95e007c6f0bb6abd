"""Decides the order of a launch's jobs, the size of its fleet, and which runs of a sweep stop early."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import zip_longest
from typing import Any

from clawfleet.analysis.early_stopping import EarlyStop, EarlyStopper, screening_order
from clawfleet.analysis.results import load_run
from clawfleet.driver.admission import AdmissionController
from clawfleet.driver.config import LaunchOptions, RunSpec
from clawfleet.driver.forecast import pilot_episodes
from clawfleet.driver.run_state import RunState
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.episode import Episode
from clawfleet.schedulers.placement import QueuedJob, scenes_per_simulator
from clawfleet.schedulers.sizing import FleetDemand, FleetSize, Gpu, Machine, episodes_in, size_fleet
from clawfleet.utils.machine import free_gpu_memory, free_memory, open_files_limit, usable_cpus

_CONCURRENCY_WITHOUT_MOTION = 64
_WAVE_PER_SCENE = 4  # under early stopping, a scene is loaded once for this many episodes
# Episodes that are live when a run stops early were paid for in vain, so only a share of them may be live at once.
_LIVE_SHARE, _MIN_LIVE = 0.1, 8


class FleetSizer:
    """Applies the sizing policy of `schedulers/sizing.py` to a task's resources and to this machine."""

    def __init__(self, task: Task, *others: Task, gpu_bytes: Mapping[int, int] | None = None) -> None:
        """`others` are the other runs of a sweep, which share the first one's fleet but may send more images.

        `gpu_bytes` is the most that the fleet may use of each GPU that it shares with model servers.
        """
        self._gpu_bytes = gpu_bytes or {}
        self._resources, self._config = task.resources, task.config
        self._images = max(each.resources.images for each in (task, *others))

    @cached_property
    def machine(self) -> Machine:
        """The machine as it was when first read, which is before any actor has started."""
        return self.read_machine()

    def read_machine(self) -> Machine:
        devices = self._resources.motion_devices
        gpus = self._resources.gpus if self._resources.habitat else ()
        measured = zip(gpus, free_gpu_memory(gpus), strict=True)
        free = [(index, min(free_bytes, self._gpu_bytes.get(index, free_bytes))) for index, free_bytes in measured]
        return Machine(
            cpus=usable_cpus(),
            free_bytes=free_memory(),
            gpus=[Gpu(free_bytes, f"cuda:{index}" in devices) for index, free_bytes in free],
            motion_devices=len(devices),
            open_files=open_files_limit(),
        )

    def demand(self, episodes: int, concurrency: int | None, models: int = 1) -> FleetDemand:
        resources = self._resources
        assert resources.motion
        return FleetDemand(
            episodes=episodes,
            width=resources.motion.manifest.architecture.hidden_dim,
            motion_on_gpu=resources.motion.device != "cpu",
            mesh_bytes=[*resources.mesh_bytes.values()],
            scenes_per_simulator=scenes_per_simulator(models),
            concurrency=concurrency,
            workers_per_gpu=resources.workers_per_gpu,
            sharing=resources.sharing,
            images=self._images,
        )

    def size(self, episodes: int, concurrency: int | None, models: int = 1) -> FleetSize:
        """On a cluster this machine runs only the hosts, and each node's actors are sized when the node is found."""
        if not self._resources.motion:
            return self._size_without_motion(min(episodes, concurrency or _CONCURRENCY_WITHOUT_MOTION))
        demand = self.demand(episodes, concurrency, models)
        if self._resources.cluster_address:
            in_hosts = max(1, int(episodes_in(self.machine.free_bytes, images=self._images)))
            demand = replace(demand, concurrency=concurrency or in_hosts, sharing=True)
        return size_fleet(self.machine, demand)

    def size_for_runs(self, runs: Sequence[RunSpec], episodes: Mapping[str, int]) -> tuple[dict[str, int], FleetSize]:
        """From each model's number of episodes, returns each model's limit on live episodes, and the fleet's size.

        Each model gets as many live episodes as it would alone. Otherwise a slow one would come to hold them all.
        """
        serial = self._config.serial
        asked = 1 if serial else self._config.concurrency
        limits = {model: self.size(count, asked).concurrency for model, count in episodes.items()}
        together = sum(limits.values()) if self._resources.sharing and not serial else asked
        if batched := {run.model for run in runs if run.task.model and run.task.model.batch} & episodes.keys():
            limits |= {model: episodes[model] for model in batched}  # all their calls wait for the same batch
            together = sum(limits.values())
        return limits, self.size(sum(episodes.values()), together, len(episodes))

    def _size_without_motion(self, live: int) -> FleetSize:
        serial = self._config.serial
        simulators = min(live, 1 if serial else usable_cpus()) if self._resources.simulator else 0
        hosts = int(simulators > 0 and not serial)
        return FleetSize(
            concurrency=live, simulators=simulators, hosts=hosts, motion_servers=0, motion_threads=0, max_batch=0
        )


class EarlyStopController:
    """Orders a sweep's episodes for early stopping, and stops each run once the statistical test allows it."""

    def __init__(
        self,
        rule: EarlyStop,
        options: LaunchOptions,
        runs: Sequence[RunSpec],
        states: Sequence[RunState],
        admissions: Sequence[AdmissionController],
    ) -> None:
        order = screening_order(runs[0].task.episodes, rule.seed)
        self.ranks = {episode.key: rank for rank, episode in enumerate(order)}
        self.wave_size = _WAVE_PER_SCENE * len({episode.scene_id for episode in order})
        self.live_episodes = max(_MIN_LIVE, math.ceil(_LIVE_SHARE * len(order)))
        self._stopper = EarlyStopper(rule, order, list(options.labels.values()), runs[0].task.config.task)
        self._admissions = {run.label: admission for run, admission in zip(runs, admissions, strict=True)}
        for folder in options.other_runs(runs).keys() & options.labels.keys():
            for key, metrics in load_run(folder).episodes.items():
                self.record(options.labels[folder], key, metrics)
        for run, state in zip(runs, states, strict=True):
            for key, outcome in state.outcomes.items():
                self.record(run.label, key, outcome.metrics)

    def record(self, label: str, key: str, metrics: dict[str, Any] | None) -> None:
        assert metrics
        self._stopper.record(label, key, metrics)
        for name, admission in self._admissions.items():
            if not admission.stop_cause and (verdict := self._stopper.verdict(name)):
                admission.stop_cause = f"stopped early: {verdict.reason}"

    def verdict(self, label: str) -> dict[str, Any] | None:
        verdict = self._stopper.verdict(label)
        return asdict(verdict) if verdict else None


def order_jobs(
    runs: Sequence[RunSpec], states: Sequence[RunState], early_stop: EarlyStopController | None, pilot: int
) -> tuple[list[tuple[int, Episode]], list[QueuedJob]]:
    """The launch's jobs in order: first as (run id, episode), and then as the placement policy sees them."""
    by_run = [
        [(run_id, episode) for episode in _pending_in_order(state, early_stop, pilot)]
        for run_id, (run, state) in enumerate(zip(runs, states, strict=True))
        if not (early_stop and early_stop.verdict(run.label))
    ]
    jobs = [job for turn in zip_longest(*by_run) for job in turn if job]  # runs take turns, so that each advances

    def queued(run_id: int, episode: Episode) -> QueuedJob:
        # Jobs are grouped by scene only if scenes are slow to load. Otherwise their order stays, for any prefix of it
        # is a fair sample.
        if not runs[0].task.resources.mesh_bytes:
            return QueuedJob(runs[run_id].model, "")
        wave = early_stop.ranks[episode.key] // early_stop.wave_size if early_stop else 0
        return QueuedJob(runs[run_id].model, episode.scene_id, wave)

    return jobs, [queued(*job) for job in jobs]


def _pending_in_order(state: RunState, early_stop: EarlyStopController | None, pilot: int) -> list[Episode]:
    """Episodes that have begun go first, since what they cost gives no score until they end."""
    episodes = state.pending
    if pilot:
        keys = list(early_stop.ranks)[:pilot] if early_stop else [e.key for e in pilot_episodes(state.task, pilot)]
        episodes = [episode for episode in episodes if episode.key in keys]
    if early_stop:
        return sorted(episodes, key=lambda episode: early_stop.ranks[episode.key])
    return sorted(episodes, key=lambda episode: not state.steps[episode.key])
