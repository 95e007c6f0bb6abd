"""The HumanCLAW task: its settings, what it needs of the fleet, its jobs, and how it differs from the paper."""

import hashlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clawfleet.engine.agent.kinds import is_custom, kind_of
from clawfleet.engine.agent.loading import AgentSource
from clawfleet.engine.agent.prompts import IMAGES_NOTE
from clawfleet.engine.episode import run_episode
from clawfleet.engine.episode_config import EpisodeConfig
from clawfleet.engine.ports import MotionSetup
from clawfleet.engine.release import paper
from clawfleet.engine.release.profile import BenchmarkSection
from clawfleet.engine.release.release import replay_sections
from clawfleet.engine.runner import Job
from clawfleet.engine.sample_requests import BareSamples, SampleRequests, ToolSamples
from clawfleet.engine.simulator import open_simulator
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import Settings
from clawfleet.engine.store.rollout import Outcome, write_rollout
from clawfleet.engine.store.trajectories import house_sections
from clawfleet.engine.tasks.base import RequestProfile, Resources
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.episode import CATEGORIES, Episode
from clawfleet.engine.tasks.humanclaw_inputs import PLANNER_ONLY, HumanClawInputs, is_set_name
from clawfleet.engine.tasks.split import split_of
from clawfleet.engine.vlm.messages import Image, Request, prompt_of
from clawfleet.engine.world.camera import EGO_FOV, EGO_SIZE
from clawfleet.engine.world.config import BUILD_ADVICE, BULLET, DEFAULT_DEVICE, HABITAT, HabitatSetup, WorldSetup
from clawfleet.errors import InputError

_MAX_TILE_TOKENS = 9000  # above any provider's count for an image of the paper's size


class HumanClawTask(HumanClawInputs):
    config_type = RunConfig
    sweep_settings = (
        *(*PLANNER_ONLY, "images", "prompts", "observe", "camera_size", "camera_fov"),
        *("agent", "agent_args", "agent_revision", "agent_command"),
    )
    shared_inputs = ("release", "split", "episodes", "habitat", "scenes", "scoring", "inputs", "weights", "gpus")

    run_episode = staticmethod(run_episode)

    def check_inputs(self) -> None:
        quickest_first = ("model", "episodes", "camera", "inputs", "prompts", "custom", "outside", "weights", "device")
        for name in quickest_first:
            getattr(self, name)
        self.check_wording()
        self.check_habitat_installed()

    def check_wording(self) -> None:
        """Renders prompts of every kind, so that a mistake in the user's text shows before the run."""
        if self.prompts or self.templates:
            self.sample_requests().check()

    def check_habitat_installed(self) -> None:
        if self.generated or self.config.address:
            return
        for module in ("habitat_sim", "magnum"):
            if not find_spec(module):
                problem = f"need {module}, which this Python lacks"
                raise InputError(f"episodes {self.config.episodes}: {problem}; {BUILD_ADVICE}")

    @classmethod
    def check_sweep(cls, tasks: Sequence["HumanClawTask"]) -> None:
        sources: dict[str, AgentSource] = {}
        for task in tasks:
            if task.custom:  # runs with the same agent share its source, so that a policy is loaded once
                key = repr([task.config.agent, task.custom.args, task.config.agent_revision])
                task.custom = sources.setdefault(key, task.custom)
        paths: dict[str, Path] = {}  # one process holds all the agents, and can have only one module of each name
        for name, path in (each for task in tasks if task.custom for each in task.custom.files[1:]):
            if paths.setdefault(name, path) != path:
                raise InputError(f"two agents import a module {name}: {paths[name]} and {path}; rename one")

    @classmethod
    def unused_fields(cls, flags: Mapping[str, Any]) -> set[str]:
        agent = "command" if flags.get("agent_command") else flags.get("agent", "planner")
        kind = kind_of(agent)
        groups = {
            PLANNER_ONLY: agent != "planner",
            ("images",): not kind.images,
            ("agent_args", "agent_revision"): not (is_custom(agent) or kind.outside),
            ("model", "prompts", "observe", "camera_size", "camera_fov"): kind.is_baseline,
        }
        return {name for names, unused in groups.items() if unused for name in names}

    @classmethod
    def is_path(cls, name: str, value: Any) -> bool:
        if name == "episodes":
            return not is_set_name(value)
        if name in ("weights", "prompts"):
            return value not in ("builtin", "release")
        if name == "profile":
            return value.endswith(".json") or os.sep in value
        return name in ("release", "scene_dataset_config", "cache") or (name == "agent" and ".py:" in str(value))

    def warnings(self) -> Iterator[str]:
        if self.prompts and (drift := self.prompts.drift()):
            yield f"the release's wording has drifted from the paper's ({', '.join(drift)}); scores are not comparable"
        if self.prompts and not self.declared and (names := ", ".join(self.weights.declared)):
            advice = "give --prompts builtin to use them"
            yield f"the release's prompts cannot offer the declared skills ({names}); {advice}"
        if self.outside and self.config.cache and self.model:
            yield "the response cache does not apply to an outside agent's requests"
        if self.without_gpu:
            yield "PyTorch sees no GPU, so motion runs on the CPU, and Habitat most likely renders in software"

    @property
    def agent_name(self) -> str:
        return self.custom.name if self.custom else self.config.agent

    @property
    def has_metrics(self) -> bool:
        return self.config.metrics

    @property
    def has_known_requests(self) -> bool:
        return not self.custom and self.kind.is_isolated

    @property
    def may_sample(self) -> bool:
        return bool(self.custom)

    @property
    def has_conversations(self) -> bool:
        return self.kind.conversation

    @property
    def image_tokens(self) -> int:
        tiles = math.prod(math.ceil(side / EGO_SIZE) for side in self.camera.size) if self.camera.size else 0
        return tiles * _MAX_TILE_TOKENS

    @property
    def world(self) -> str:
        return self.config.world or (BULLET if self.generated else HABITAT)

    @cached_property
    def resources(self) -> Resources:
        config, scene_ids = self.config, {episode.scene_id for episode in self.episodes}
        return Resources(
            simulator=partial(open_simulator, self.habitat or self.world),
            motion=self.motion(threads=1),
            motion_devices=self.devices,
            gpus=self.gpus,
            habitat=self.habitat,
            mesh_bytes={name: scene.mesh_bytes for name, scene in self.scenes.items() if name in scene_ids},
            images=math.ceil((self.variant.images + self.camera.depth) * self._relative_pixels),
            sharing=config.sharing,
            workers_per_gpu=config.workers_per_gpu,
            cluster_address=config.address,
            cluster_gpus=self.cluster_gpus,
        )

    def motion(self, threads: int) -> MotionSetup:
        return MotionSetup(
            manifest=self.weights,
            precision=self.config.precision,
            device=self.device,
            threads=threads,
            solver_steps=self.config.solver_steps,
        )

    def habitat_on(self, simulator: int) -> HabitatSetup | None:
        """The set-up of the simulator with this index, if simulators take this machine's GPUs in turn."""
        devices = self.gpus or (DEFAULT_DEVICE,)
        return self.habitat and replace(self.habitat, device=devices[simulator % len(devices)])

    def world_on(self, simulator: int) -> WorldSetup:
        return self.habitat_on(simulator) or self.world

    def episode_config(self) -> EpisodeConfig:
        config = self.config
        return EpisodeConfig(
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
            declared=self.declared,
            parser=self.parser,
            observe=self.observe,
            camera=self.camera,
        )

    def episode_input(self, episode: Episode) -> EpisodeConfig:
        replay = None if self.world == BULLET else house_sections(self.world)
        if self.habitat:
            replay = replay_sections(self.release, self.habitat, self.config.agent_asset, episode.scene_id)
        return replace(self.episode_config(), replay=replay)

    def job(self, job_id: int, run_id: int, episode: Episode, journal: bytes) -> Job:
        job = super().job(job_id, run_id, episode, journal)
        sample_request = job.input.first_request if self.kind.model == "required" else None
        return replace(job, sample_request=sample_request, thumbnails=self.config.thumbnails)

    def publish(self, episode: Episode, result: Any) -> Outcome:
        log, _ = journal.read(journal.journal_path(self.folder, episode))
        if log is None:
            raise FileNotFoundError(f"{journal.journal_path(self.output, episode)} was removed")
        return write_rollout(self.folder, log)

    def sample_requests(self) -> SampleRequests:
        return SampleRequests(self.episode_config(), self.image_size)

    def largest_request(self) -> Request:
        return self._own_samples().largest

    def request_profile(self) -> RequestProfile:
        profile = self._own_samples().profile()
        return profile._replace(images=profile.images * self._relative_pixels)

    @property
    def _relative_pixels(self) -> float:
        """The area of an image, as a multiple of the paper's."""
        return math.prod(self.camera.size) / EGO_SIZE**2 if self.camera.size else 1

    def _own_samples(self) -> SampleRequests | ToolSamples | BareSamples:
        """A custom agent's requests are not known, so the planner's stand in for them."""
        if self.kind.conversation:
            return ToolSamples(self.episode_config(), self.image_size)
        if self.config.agent == "bare":
            return BareSamples(self.episode_config(), self.image_size)
        return self.sample_requests()

    def settings(self) -> Settings:
        config, own = self.config, self.custom or self.outside
        return Settings(
            agent=self.agent_name,
            agent_digest=own.digest if own else None,
            agent_args=own.args if own else {},
            agent_revision=config.agent_revision,
            model=self.model.identity() if self.model else None,
            prompts=self._prompt_settings() if self.model or own else None,
            world=self.world,
            renderer="embedded" if self.generated else "gpu" if self.gpus else "default",
            split=split_of(self.episodes[0].scene_id) if self.generated else self.benchmark.split,
            release=self.inputs,
            weights={"name": self.weights.name, "digest": self.weights.digest},
            skills={
                each.skill: {"id": each.action_id, "declaration": each.declaration.as_json()} for each in self.declared
            },
            precision=config.precision,
            solver_steps=config.solver_steps,
            device=self.device.partition(":")[0],
            seed=config.seed,
            max_steps=self.max_steps,
            metrics=config.metrics,
            parser=self.parser,
            observe=[*self.observe],
            camera_size=[*self.camera.size[::-1]] if self.camera.size else None,
            camera_fov=None if self.camera.fov == EGO_FOV else self.camera.fov,
            **asdict(self.variant),
        )

    def differences(self, episodes: list[Episode]) -> list[str]:
        config = self.config
        drift = self.prompts.drift() if self.prompts else []
        default_steps = self.weights.architecture.nfe_steps
        checks = {
            f"motion weights {self.weights.name}": self.weights.digest != paper.WEIGHTS_DIGEST,
            f"declared skills ({', '.join(each.skill for each in self.declared)})": self.declared,
            "built-in prompts": config.agent == "planner" and not self.prompts and not self.templates,
            "strict parser": self.prompts and self.parser == "strict",
            "own prompt templates": self.templates,
            f"own agent {self.custom and self.custom.name}": self.custom,
            f"{config.agent} agent": self.kind.protocol,
            "not isolated": not self.kind.is_isolated,
            f"observes {', '.join(self.observe)}": self.observe,
            "{1}×{0} camera".format(*self.image_size): self.camera.size,
            f"{self.camera.fov:g}° field of view": self.camera.fov != EGO_FOV,
            f"drifted prompts ({', '.join(drift)})": drift,
            f"{config.agent} baseline": self.kind.is_baseline,
            "temperature above 0": self.model and self.model.temperature,
            f"at most {self.max_steps} steps": self.max_steps != BenchmarkSection().max_steps,
            config.precision: config.precision != "float32",
            f"{config.solver_steps} solver steps": config.solver_steps not in (None, default_steps),
        }
        world = paper.differences(self.inputs) if self.inputs else ["generated houses"]
        requests = paper.request_differences(self.model) if self.model else []
        return [
            *world,
            *self.variant.differences(),
            *requests,
            *set_differences(episodes, self.generated),
            *(difference for difference, holds in checks.items() if holds),
        ]

    def _prompt_settings(self) -> dict[str, str]:
        config = self.episode_config()
        if protocol := self.kind.protocol:
            texts = [prompt_of(config.first_request(number, Image(b""))) for number in range(len(CATEGORIES))]
            return {"name": protocol, "digest": hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]}
        texts = [config.goal(category) for category in CATEGORIES]
        texts += [IMAGES_NOTE] if self.variant.images > 1 else []
        texts += [self.templates.digest()] if self.templates else []
        name = "templates" if self.templates else "release" if self.prompts else "builtin"
        return {"name": name, "digest": config.wording().digest(texts)}


def set_differences(episodes: list[Episode], generated: bool) -> list[str]:
    """The differences from the paper that come from the choice of episodes."""
    count = len({episode.folder for episode in episodes})
    checks = {
        f"{count:,} of the {paper.EPISODES:,} episodes": not generated and count != paper.EPISODES,
        "several rollouts of an episode": count < len(episodes),
    }
    return [difference for difference, holds in checks.items() if holds]
