"""What the driver asks of a run: its jobs, its fleet, its `run.json` and its results."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from clawfleet.engine.job import Job, Rules
from clawfleet.engine.ports import MotionSetup
from clawfleet.engine.release.profile import Rendering
from clawfleet.engine.release.replay import replay_sections
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import RunManifest
from clawfleet.engine.store.rollout import Outcome, write_rollout
from clawfleet.engine.store.trajectories import house_sections
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.messages import Request
from clawfleet.engine.world.habitat.setup import BUILD_ADVICE, DEFAULT_DEVICE, HabitatSetup
from clawfleet.engine.world.kinds import BULLET, HABITAT, WorldSetup
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.machine import free_gpu_memory, free_memory, open_files_limit, usable_cpus
from clawfleet.runs.planned import planned_manifest
from clawfleet.runs.samples import RequestSizes, SampleRequests
from clawfleet.runs.sources import Sources
from clawfleet.schedulers.dispatch import scenes_per_simulator
from clawfleet.schedulers.sizing import Demand, Gpu, Machine, Sizes, episodes_in, size_fleet

if TYPE_CHECKING:
    from clawfleet.runs.driver import Driver, Fleet


class Plan(Sources):
    """HumanCLAW's. Another task overrides what differs, and so gets the driver and all that hangs on it."""

    task = "humanclaw"
    image_tokens = 0  # the most that an image may take, if it is larger than an ego image
    uncached: tuple[str, ...] = (
        "max_steps",
        "scoring",
        "parser",
    )  # the settings that the response cache's key leaves out

    @property
    def films(self) -> bool:
        """Whether finished episodes are drawn from their stored poses."""
        return self.config.video

    def motion(self, threads: int) -> MotionSetup:
        return MotionSetup(
            manifest=self.weights,
            precision=self.config.precision,
            device=self.device,
            threads=threads,
            solver_steps=self.config.solver_steps,
        )

    @property
    def world(self) -> str:
        return self.config.world or (BULLET if self.generated else HABITAT)

    def habitat_on(self, simulator: int, gpus: Sequence[int] = ()) -> HabitatSetup | None:
        """Simulators take the GPUs in turn: a node's, or else this machine's."""
        devices = gpus or self.gpus or (DEFAULT_DEVICE,)
        return self.habitat and replace(self.habitat, device=devices[simulator % len(devices)])

    def world_on(self, simulator: int, gpus: Sequence[int] = ()) -> WorldSetup:
        return self.habitat_on(simulator, gpus) or self.world

    def check_habitat_installed(self) -> None:
        for module in () if self.generated or self.config.address else ("habitat_sim", "magnum"):
            if not find_spec(module):
                raise InputError(
                    f"episodes {self.config.episodes}: need {module}, which this Python lacks; {BUILD_ADVICE}"
                )

    def sample_requests(self) -> SampleRequests:
        height, width = (Rendering() if self.generated else self.release.profile.rendering).ego_resolution
        return SampleRequests(self.rules(), (height, width))

    def check_wording(self) -> None:
        """Writes prompts of every kind, so that a mistake in the user's text shows before the run."""
        if self.prompts or self.templates:
            self.sample_requests().check()

    def largest_request(self) -> Request:
        return self.sample_requests().largest

    def rules(self, run_id: int = 0) -> Rules:
        config = self.config
        return Rules(
            run_id=run_id,
            agent=config.agent,
            custom=self.custom,
            model=self.model,
            prompts=self.prompts,
            templates=self.templates,
            instruction_version=self.benchmark.instruction_version,
            max_history=self._max_history,
            variant=self.variant,
            seed=config.seed,
            max_steps=self.max_steps,
            metrics=config.metrics,
            scoring=self.scoring,
            thumbnails=config.thumbnails,
            declared=self.declared,
            parser=self.parser,
            caching=bool(config.cache),
        )

    def job(self, job_id: int, run_id: int, episode: Episode, journal: bytes) -> Job:
        replay = None if self.world == BULLET else house_sections(self.world)
        if self.habitat:
            replay = replay_sections(self.release, self.habitat, self.config.agent_asset, episode.scene_id)
        return Job(job_id=job_id, rules=self.rules(run_id), episode=episode, replay=replay, journal=journal)

    def manifest(self, episodes: list[Episode]) -> RunManifest:
        return planned_manifest(self, episodes)

    def request_sizes(self) -> RequestSizes:
        return self.sample_requests().sizes()

    @cached_property
    def machine(self) -> Machine:
        """As it was before anything started."""
        return self.read_machine()

    def read_machine(self) -> Machine:
        gpus = self.gpus if self.habitat else ()
        free = zip(gpus, free_gpu_memory(gpus), strict=True)
        return Machine(
            cpus=usable_cpus(),
            free_bytes=free_memory(),
            gpus=[Gpu(free_bytes, f"cuda:{index}" in self.devices) for index, free_bytes in free],
            motion_devices=len(self.devices),
            open_files=open_files_limit(),
        )

    def demand(self, episodes: int, concurrency: int | None, models: int = 1) -> Demand:
        played = {episode.scene_id for episode in self.episodes}
        return Demand(
            episodes=episodes,
            width=self.weights.architecture.hidden_dim,
            motion_on_gpu=self.device != "cpu",
            mesh_bytes=[scene.mesh_bytes for name, scene in self.scenes.items() if name in played],
            scenes_per_simulator=scenes_per_simulator(models),
            concurrency=concurrency,
            workers_per_gpu=self.config.workers_per_gpu,
            sharing=self.config.sharing,
        )

    def sizes(self, episodes: int, concurrency: int | None, models: int = 1) -> Sizes:
        """On a cluster this machine runs the hosts, and each node's other actors are sized as it is found."""
        demand = self.demand(episodes, concurrency, models)
        if self.config.address:
            in_hosts = max(1, int(episodes_in(self.machine.free_bytes)))
            demand = replace(demand, concurrency=concurrency or in_hosts, sharing=True)
        return size_fleet(self.machine, demand)

    def own_fleet(self, driver: "Driver", stack: ExitStack) -> "Fleet | None":
        """None is the fleet of hosts, motion servers and simulators."""
        return None

    def is_done(self, episode: Episode, outcome: Outcome) -> bool:
        """Whether an episode that has this outcome needs nothing more under the present flags."""
        return True

    def is_answered(self, episode: Episode) -> bool:
        """Whether an episode whose journal has no last step can still be published with no call."""
        return False

    def publish(self, episode: Episode) -> Outcome:
        """Scores an episode that has just been played, and writes its folder."""
        log, _ = journal.read(journal.journal_path(self.folder, episode))
        if log is None:
            raise FileNotFoundError(f"{journal.journal_path(self.output, episode)} was removed")
        return write_rollout(self.folder, log)


Prepare = Callable[[Any, Plan | None, bool], Plan]  # as `prepare`, for a task's own kind of config


def prepare(config: RunConfig, like: Plan | None = None, keyless: bool = False) -> Plan:
    """The checks that cost little, the quickest first. `like` has read the same episodes, world and weights."""
    plan = Plan(config, keyless)
    shared = ("release", "split", "episodes", "habitat", "scenes", "scoring", "inputs", "weights", "gpus")
    vars(plan).update({part: value for part, value in vars(like).items() if part in shared} if like else {})
    for part in ("model", "episodes", "inputs", "prompts", "custom", "weights", "device"):
        getattr(plan, part)
    plan.check_wording()
    plan.check_habitat_installed()
    return plan
