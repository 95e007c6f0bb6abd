"""`Task`, which is all that the driver and the fleet know about a benchmark, and the registry of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from clawfleet.engine.metrics.score import call_health
from clawfleet.engine.metrics.spend import group_calls
from clawfleet.engine.ports import MotionSetup, Simulator
from clawfleet.engine.runner import EpisodeContext, Job
from clawfleet.engine.store.journal import journal_path, read_calls
from clawfleet.engine.store.manifest import RunManifest, Settings
from clawfleet.engine.store.rollout import ANSWER_FILE, Outcome, rollout_path, write_folder
from clawfleet.engine.tasks.config import TaskConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.shards import cut_shard, read_shard
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Image, Request, prompt_of
from clawfleet.engine.vlm.overrides import read_overrides
from clawfleet.engine.vlm.source import ModelSource
from clawfleet.engine.world.config import DEFAULT_DEVICE, HabitatSetup
from clawfleet.errors import InputError
from clawfleet.utils.files import json_bytes
from clawfleet.utils.validation import check_range, reject_given, user_path

_RANGES = {"seed": (0, 2**63 - 1), "concurrency": (1, 100_000), "offset": (0, 10**9), "limit": (0, 10**9)}
_DAY_S = 86_400


@dataclass(frozen=True, kw_only=True)
class Resources:
    """What a task needs of the fleet. With the defaults its episodes only call a model, and Ray is not started."""

    simulator: Callable[[int], Simulator] | None = None  # is pickled, and called with the GPU to render on, or -1
    motion: MotionSetup | None = None  # a task with a motion model also needs a simulator
    motion_devices: Sequence[str] = ()  # one for each motion server
    gpus: tuple[int, ...] = ()  # those of this machine that the run may use
    habitat: HabitatSetup | None = None
    mesh_bytes: Mapping[str, int] = field(default_factory=dict)  # by scene, for scenes that are slow to load
    images: int = 1  # the most ego images in one request, which an episode's host must hold
    sharing: bool = True  # whether one simulator may hold several live episodes
    workers_per_gpu: int | None = None
    cluster_address: str | None = None
    cluster_gpus: str = "none"  # which GPUs of each cluster node to use: "auto", "first" or "none"

    @property
    def motion_device(self) -> str:
        return self.motion.device if self.motion else "none"

    def simulator_on(self, gpus: Sequence[int], index: int) -> Callable[[], Simulator]:
        """The factory of a node's simulator with this index. Simulators take the GPUs in turn."""
        assert self.simulator
        return partial(self.simulator, gpus[index % len(gpus)] if gpus else DEFAULT_DEVICE)


class RequestProfile(NamedTuple):
    """The sizes of a task's requests, from which `--estimate` works out tokens before any has been sent."""

    chars: np.ndarray  # at each step
    images: np.ndarray  # at each step, in ego images' worth of pixels
    prefix_chars: int = 0  # of the part that a provider can cache
    verifier_chars: int = 0  # of a step's second request, if it has one
    mid_level_goal: bool = True  # whether replies include one, which makes them longer


class Task(ABC):
    """One run of a benchmark: its episodes, how to run one, and how to score it.

    The object lives in the driver. Only `run_episode`, the job's input and its result travel to the fleet and back.
    The constructor checks the config alone. Files are read on first use, so that `doctor` can try them one by one.
    """

    config_type: ClassVar[type[TaskConfig]]  # its fields are also the keys of a sweep file
    sweep_settings: ClassVar[tuple[str, ...]] = ()  # the fields that may differ between the runs of a sweep
    shared_inputs: ClassVar[tuple[str, ...]] = ()  # the cached properties that a sweep reads once for all its runs
    uncached_settings: ClassVar[tuple[str, ...]] = ("max_steps", "scoring", "parser")  # left out of the cache's key

    held_folder: Path | None = None  # while a launch holds the output folder, a path that follows it if it is renamed

    def __init__(self, config: Any, keyless: bool = False) -> None:
        """A `keyless` task asks for no API key, and is good only for an estimate."""
        _check_config(config)
        self.config = config
        self.output = user_path(config.output)
        self._keyless = keyless

    # What every task defines.

    @property
    @abstractmethod
    def max_steps(self) -> int: ...

    @abstractmethod
    def all_episodes(self) -> list[Episode]:
        """The episodes that the config selects, before they are divided into shards."""

    @abstractmethod
    def settings(self) -> Settings:
        """Everything that can change a result. A run is resumed only under the same settings."""

    @abstractmethod
    def largest_request(self) -> Request:
        """The largest request that the run could send, which `doctor` tries."""

    @abstractmethod
    def episode_input(self, episode: Episode) -> Any:
        """Whatever `run_episode` needs, which it finds in `job.input`. It must be picklable."""

    @staticmethod
    @abstractmethod
    async def run_episode(job: Job, context: EpisodeContext) -> Any:
        """Runs one episode on an episode host, and returns a picklable result for `publish`.

        After a crash or a resume it is called again from the start, and `context.model` first gives the replies that
        the journal holds. So the same replies must lead to the same requests.
        """

    @abstractmethod
    def publish(self, episode: Episode, result: Any) -> Outcome:
        """Scores an episode that has ended, and writes its folder under `self.folder`."""

    # What a task may override.

    @cached_property
    def resources(self) -> Resources:
        return Resources()

    @cached_property
    def model(self) -> ModelConfig | None:
        return self.model_source.load(self._keyless) if self.model_source else None

    @property
    def agent_name(self) -> str:
        """What the run is called if it has no model."""
        return str(self.config.task)

    @property
    def has_metrics(self) -> bool:
        return True

    @property
    def has_known_requests(self) -> bool:
        """False for an agent of the user's own, whose requests and image sizes cannot be foreseen."""
        return True

    @property
    def may_sample(self) -> bool:
        """Whether the agent may draw random numbers of its own. If a replay then differs, its episode starts afresh."""
        return False

    @property
    def has_conversations(self) -> bool:
        """Whether each request repeats the one before and adds to it, which changes what a step is expected to cost."""
        return False

    @property
    def image_tokens(self) -> int:
        """The most tokens that one image may take, if images are larger than HumanCLAW's ego image."""
        return 0

    def request_profile(self) -> RequestProfile:
        request = self.largest_request()
        chars, images = len(prompt_of(request)), sum(isinstance(part, Image) for part in request)
        return RequestProfile(np.full(self.max_steps, chars), np.full(self.max_steps, images))

    def check_inputs(self) -> None:
        """Reads every file that the run needs, so that a bad one raises `InputError` before anything starts."""
        _ = self.model, self.episodes

    @classmethod  # noqa: B027
    def check_sweep(cls, tasks: Sequence[Any]) -> None:
        """Raises `InputError` if these runs cannot share a fleet."""

    @classmethod
    def unused_fields(cls, flags: Mapping[str, Any]) -> set[str]:
        """The config fields that mean nothing to the agent that these flags choose. "model" stands for any model."""
        return set()

    @classmethod
    def is_path(cls, name: str, value: Any) -> bool:
        """Whether this value of a config field is a path, which a sweep file gives relative to its own folder."""
        return name == "cache"

    def warnings(self) -> Iterable[str]:
        """What the user should know before the run starts, though it can go ahead."""
        return ()

    def differences(self, episodes: list[Episode]) -> list[str]:
        """How a run of these episodes differs from the paper's. With none, it is called comparable."""
        return ["no published result to compare with"]

    def manifest(self, episodes: list[Episode]) -> RunManifest:
        differences = self.differences(episodes)
        shard = cut_shard(self.config.shard, self.all_episodes()) if self.config.shard else None
        return RunManifest(
            settings=self.settings(),
            episodes=episodes,
            shard=shard,
            differences=differences,
            comparable=not differences,
        )

    def job(self, job_id: int, run_id: int, episode: Episode, journal: bytes) -> Job:
        return Job(
            job_id=job_id,
            run_id=run_id,
            episode=episode,
            run_episode=self.run_episode,
            input=self.episode_input(episode),
            journal=journal,
            model=self.model,
            caching=bool(self.config.cache),
        )

    def is_done(self, episode: Episode, outcome: Outcome) -> bool:
        """Whether an episode that has been published needs no more work under the present config."""
        return True

    def is_answered(self, episode: Episode) -> bool:
        """Whether an episode that is published but not done can be run again with no model call."""
        return False

    # What the base class provides.

    @property
    def folder(self) -> Path:
        """Where a launch reads and writes its files. Messages name `output` instead."""
        return self.held_folder or self.output

    @cached_property
    def model_source(self) -> ModelSource | None:
        config = self.config
        if not (config.model_config or config.model):
            reject_given(config, ["model_args"] * bool(config.model_args), "needs --model or --model-config")
            return None
        return ModelSource(
            file=config.model_config, name=config.model, overrides=read_overrides(config.model_args or None)
        )

    @cached_property
    def episodes(self) -> list[Episode]:
        """The episodes of this run, which may be one shard of all."""
        whole = self.all_episodes()
        return [whole[index] for index in cut_shard(self.config.shard, whole).places] if self.config.shard else whole

    def settings_without_motion(self, **own: Any) -> Settings:
        """Settings for a task with no motion model. `own` needs `agent`, `prompts` and `split`."""
        common = {"task": self.config.task, "seed": self.config.seed, "max_steps": self.max_steps, "metrics": True}
        common["model"] = self.model.identity() if self.model else None
        unused: dict[str, Any] = {"world": "bullet", "renderer": "embedded", "release": None, "verifier": False}
        unused |= {"weights": {}, "precision": "none", "solver_steps": None, "device": "none"}
        return Settings(**common | unused | own)

    def write_episode(self, episode: Episode, steps: int, metrics: dict[str, Any], answer: Any) -> Outcome:
        """Writes the folder of an episode whose journal holds only calls, for `publish`.

        `metrics` needs two objects: `episode`, which describes it, and `scores`. `answer` is any JSON to keep too.
        """
        calls = read_calls(journal_path(self.folder, episode))
        health = {"steps": steps, **call_health(calls), "agent_s": sum(call.reply.latency_s for call in calls)}
        outcome = Outcome(metrics, health, group_calls(calls))
        return write_folder(rollout_path(self.folder, episode), outcome, {ANSWER_FILE: json_bytes(answer)})


def _check_config(config: TaskConfig) -> None:
    for name, (low, high) in _RANGES.items():
        check_range(config, name, low, high)
    if not (type(config.hang_timeout) in (int, float) and 1 <= config.hang_timeout <= _DAY_S):
        raise InputError(f"--hang-timeout: expected seconds from 1 to {_DAY_S}, found {config.hang_timeout!r}")
    if config.shard is not None:
        read_shard(config.shard)
        if config.extend:
            raise InputError("--shard: cannot go with --extend; merge the shards, then extend the merged run")
    if config.serial and (config.concurrency or 1) > 1:
        raise InputError("--concurrency: a serial run has one episode at a time; leave one of the two out")


# The built-in tasks are imported on first use, since some live in packages above this one.
TASKS: dict[str, type[Task] | str] = {
    "humanclaw": "clawfleet.engine.tasks.humanclaw:HumanClawTask",
    "react": "clawfleet.react.task:ReactTask",
}
_TaskClass = TypeVar("_TaskClass", bound=type[Task])


def register_task(cls: _TaskClass) -> _TaskClass:
    """A class decorator that makes a task known to `run` and to sweep files, under its config's `task`."""
    TASKS[cls.config_type.task] = cls
    return cls


def task_class(name: str) -> type[Task]:
    entry = TASKS[name]
    return resolve_name(entry) if isinstance(entry, str) else entry
