"""The episodes, files and devices that a HumanCLAW config names, read and checked before anything starts."""

import filecmp
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from clawfleet.engine.agent.actions import DeclaredActions, declared_actions
from clawfleet.engine.agent.interface import allow_declared_actions
from clawfleet.engine.agent.kinds import AGENT_KINDS, COMMAND_AGENT, NAMED_AGENTS, AgentKind, is_custom, kind_of
from clawfleet.engine.agent.loading import AgentSource, find_agent, read_agent_args
from clawfleet.engine.agent.outside import OutsideAgent, find_outside_agent
from clawfleet.engine.agent.parsers import ParserName
from clawfleet.engine.agent.planner import MIN_HISTORY, Variant
from clawfleet.engine.agent.senses import OBSERVATIONS
from clawfleet.engine.agent.templates import Templates, read_templates
from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.motion.manifest import BUNDLED, Manifest, load_manifest
from clawfleet.engine.release import paper
from clawfleet.engine.release.dataset import ReleaseSplit, SceneFiles, read_scenes
from clawfleet.engine.release.profile import (
    MAX_STEPS,
    PAPER_PROFILE,
    SKILLS,
    AgentSection,
    BenchmarkSection,
    find_release,
)
from clawfleet.engine.release.prompts import ReleasePrompts
from clawfleet.engine.release.release import Release
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.tasks.base import Task
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.houses import is_house
from clawfleet.engine.tasks.split import (
    SELECTOR_FIELDS,
    builtin_episodes,
    filter_episodes,
    generated_list,
    generated_set,
    is_generated_set,
    read_episode_list,
    read_list_rows,
)
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.world.camera import EGO_FOV, EGO_SIZE, CameraSettings
from clawfleet.engine.world.config import HABITAT, HOUSE_WORLDS, HabitatSetup
from clawfleet.errors import InputError
from clawfleet.utils.machine import motion_device, motion_devices, pick_gpus
from clawfleet.utils.validation import check_bool, check_choice, check_range, reject_given, user_path

_RANGES = {
    "max_steps": (1, MAX_STEPS),
    "history": (0, MAX_STEPS),
    "images": (1, 100),
    "solver_steps": (1, 1000),
    "workers_per_gpu": (1, 256),
    "n_rollouts": (1, 100),  # their folders are numbered with two digits
}
_CAMERA_SIDES, _CAMERA_FOVS = (32, 2048), (10, 150)
PLANNER_ONLY = ("parser", "history", "verifier", "mid_level_goal")
_HABITAT_ONLY = ("profile", "scene_dataset_config", "agent_asset", "sharing")
_RELEASE_SETS = ("one", "val100", "fullval")
_VAL100 = "resources/benchmark/val100.json"


def is_generated(config: RunConfig) -> bool:
    """Whether the episodes are in the generated houses. For a list, its first row decides."""
    if name := _set_name(config):
        return name not in _RELEASE_SETS
    return is_house(read_list_rows(_list_path(config))[0][0])


def select_episodes(config: RunConfig, split: list[Episode], split_name: str) -> list[Episode]:
    """The episodes that `--episodes` and the selector flags choose, for all shards together."""
    name = _set_name(config)
    episodes: Sequence[Episode] = split
    if name == "val100":
        episodes = read_episode_list(find_release(config.release) / _VAL100, split, split_name)
    elif name is None:
        path = _list_path(config)
        episodes = generated_list(path) if is_generated(config) else read_episode_list(path, split, split_name)
    elif name not in _RELEASE_SETS:
        episodes = generated_set(str(config.episodes))

    selectors = {field: value for field in SELECTOR_FIELDS if (value := getattr(config, field)) is not None}
    episodes = filter_episodes(episodes, config.episodes, selectors)
    if name == "one":
        if selectors and len(episodes) > 1:
            raise InputError(f"episodes one: {len(episodes)} match; add --episode-id, or give --episodes fullval")
        episodes = episodes[:1]
    if config.offset >= len(episodes):
        raise InputError(f"episodes {config.episodes}: cannot skip {config.offset} of the {len(episodes)} that match")
    episodes = episodes[config.offset :][: config.limit or None]
    return [replace(episode, rollout=index) for episode in episodes for index in range(config.n_rollouts)]


def is_set_name(episodes: str) -> bool:
    """Whether `--episodes` names a set. Otherwise it is the path of an episode list."""
    return episodes.lower() in _RELEASE_SETS or is_generated_set(episodes)


def _set_name(config: RunConfig) -> str | None:
    return config.episodes.lower() if isinstance(config.episodes, str) and is_set_name(config.episodes) else None


def _list_path(config: RunConfig) -> Path:
    """The release reads a relative path from its root, and everything else from the working folder. Both work."""
    here = there = user_path(config.episodes)
    with suppress(InputError):
        there = find_release(config.release) / here
    found = list(filter(os.path.isfile, (here, there)))
    if len(found) == 2 and not filecmp.cmp(here, there, shallow=False):
        raise InputError(f"episode list {here}: {here.absolute()} and {there} differ; give the full path of one")
    return found[0] if found else here


def _check_flags(config: RunConfig) -> None:
    """The checks that need no file."""
    kind = kind_of(config.agent)
    if isinstance(config.agent, str) and config.agent not in AGENT_KINDS and ":" not in config.agent:
        raise InputError(
            f"--agent: expected one of {', '.join(NAMED_AGENTS)}, found {config.agent!r}; "
            "one of your own is MODULE:CLASS or FILE.py:CLASS"
        )
    check_choice(config, "world", (*HOUSE_WORLDS, HABITAT))
    check_choice(config, "precision", ("float32", "bfloat16"))
    check_choice(config, "parser", ("release", "strict"))
    for name, (low, high) in _RANGES.items():
        check_range(config, name, low, high)
    for name in ("verifier", "mid_level_goal", "thumbnails", "video"):
        check_bool(config, name)
    if config.agent != "planner":
        reject_given(config, PLANNER_ONLY, f"is a setting of the planner, not of --agent {config.agent}")
    if not kind.images and config.images != 1:
        reject_given(config, ["images"], f"is a setting of the planner and of tools, not of --agent {config.agent}")
    if kind.model == "required" and not (config.model_config or config.model):
        raise InputError("--model-config: missing; give one or a --model, or choose --agent oracle or --agent random")
    if config.agent != COMMAND_AGENT:
        reject_given(config, ["agent_command"], "cannot go with --agent; leave one of the two out")
    if not (is_custom(config.agent) or kind.outside):
        given = [name for name in ("agent_args", "agent_revision") if getattr(config, name)]
        reject_given(config, given, f"is for an agent of your own, not for --agent {config.agent}")
    if config.agent_revision is not None and not (
        isinstance(config.agent_revision, str) and config.agent_revision.strip()
    ):
        raise InputError(f"--agent-revision: expected a text that names the weights, found {config.agent_revision!r}")
    if kind.is_baseline:
        given = [name for name in ("model_config", "model", "model_args", "prompts") if getattr(config, name)]
        reject_given(config, given, f"the {config.agent} agent asks no model; leave one of the two out")
    if config.address is not None:
        _check_cluster_flags(config)


def _read_observe(config: RunConfig) -> tuple[str, ...]:
    given = config.observe or ()
    words = re.findall(r"[^,\s]+", given) if isinstance(given, str) else given
    names = {str(word).strip().lower() for word in words}
    if unknown := sorted(names - set(OBSERVATIONS)):
        raise InputError(f"--observe: expected any of {', '.join(OBSERVATIONS)}, found {unknown[0]!r:.80}")
    if "collisions" in names and not config.metrics:
        raise InputError("--observe collisions: needs contacts, which --no-metrics turns off")
    return tuple(name for name in OBSERVATIONS if name in names)


def _read_camera_size(given: str | int) -> tuple[int, int]:
    """Returns the height and the width."""
    found = re.fullmatch(r"\s*([0-9]{1,9})(?:\s*[x×]\s*([0-9]{1,9}))?\s*", str(given).lower())
    low, high = _CAMERA_SIDES
    if not found or not all(low <= int(side) <= high for side in found.groups(found[1])):
        expected = f"WIDTHxHEIGHT or one number, each from {low} to {high}"
        raise InputError(f"--camera-size: expected {expected}, found {given!r:.80}")
    return int(found[2] or found[1]), int(found[1])


def _check_cluster_flags(config: RunConfig) -> None:
    advice = "to choose GPUs, set CUDA_VISIBLE_DEVICES where each node is started"
    if config.serial:
        raise InputError("--address: a serial run stays in one process; leave one of the two out")
    if (config.gpus or "auto").strip().lower() not in ("auto", "first", "none"):
        raise InputError(f"--gpus: with --address, expected auto, first or none, found {config.gpus!r}; {advice}")
    if config.device not in (None, "cpu", "cuda"):
        raise InputError(f"--device: with --address, expected cpu or cuda, found {config.device!r}; {advice}")


def _check_world(config: RunConfig, generated: bool) -> None:
    if generated:
        if config.world == HABITAT:
            raise InputError(f"--world habitat: episodes {config.episodes} are in generated houses, which need bullet")
        reject_given(config, _HABITAT_ONLY, f"is for Habitat, but episodes {config.episodes} are in generated houses")
    elif config.world in HOUSE_WORLDS:
        raise InputError(f"--world {config.world}: episodes {config.episodes} are the release's, which need habitat")
    elif config.agent == "oracle":
        raise InputError("--agent oracle: has maps of the generated houses only; give --episodes builtin:N")


class HumanClawInputs(Task):
    """The part of `HumanClawTask` that reads its inputs. Each is read on first use, and may raise `InputError`."""

    config: RunConfig

    def __init__(self, config: RunConfig, keyless: bool = False) -> None:
        if config.agent_command is not None and config.agent == RunConfig.agent:
            config = replace(config, agent=COMMAND_AGENT)
        _check_flags(config)
        super().__init__(config, keyless)
        self.kind: AgentKind = kind_of(config.agent)
        self.observe = _read_observe(config)
        self.generated = is_generated(config)
        _check_world(config, self.generated)

    @cached_property
    def release(self) -> Release:
        return Release.open(self.config.release, self.config.profile or PAPER_PROFILE)

    @cached_property
    def split(self) -> ReleaseSplit:
        return ReleaseSplit(builtin_episodes(), {}) if self.generated else self.release.split()

    def all_episodes(self) -> list[Episode]:
        split_name = "the generated split" if self.generated else "the release"
        return select_episodes(self.config, self.split.episodes, split_name)

    @cached_property
    def model(self) -> ModelConfig | None:
        if not (source := self.model_source):
            return None
        model = source.load(self._keyless)
        if model.batch:
            raise source.error(
                "batch: each step of an episode needs the reply to the last, and a batch may take a day; "
                'batches are for `clawfleet react run`, and "service_tier": "flex" is the discount here'
            )
        if self.kind.conversation:
            if model.backend == "filesystem_queue":
                raise source.error("backend: the file queue cannot carry an agent's tool calls")
            if "tools" in (model.extra_body or {}):
                raise source.error("extra_body: sets tools, which would replace the agent's")
        if not self.generated:
            vlm, because = self.release.profile.vlm, f"profile {self.release.profile_file}"
            for key in set(vlm.required_model_config_fields) - set(source.fields()) if source.file else ():
                raise source.error(f"{key}: missing, but {because} requires it")
            if vlm.temperature not in (None, model.temperature):
                raise source.error(f"temperature: {because} requires {vlm.temperature}")
        return model

    @cached_property
    def prompts(self) -> ReleasePrompts | None:
        """The release's prompts. None means clawfleet's own, or the user's templates."""
        if self.kind.is_baseline or self._source(self.config.prompts) != "release":
            return None
        prompts = self.release.prompts()
        prompts.wording(self.config.mid_level_goal)
        return prompts

    @cached_property
    def templates(self) -> Templates | None:
        source = self._source(self.config.prompts)
        return None if source in ("builtin", "release") else read_templates(user_path(source))

    @cached_property
    def parser(self) -> ParserName | None:
        """The planner's parser. By default a stored run keeps its own, and a new run's follows its prompts."""
        config = self.config
        if config.agent != "planner" or config.parser:
            return cast(ParserName | None, config.parser)
        with suppress(InputError):
            if (config.resume or config.extend) and (stored := read_manifest(self.output).settings.parser):
                return stored
        return "release" if self.prompts else "strict"

    @cached_property
    def custom(self) -> AgentSource | None:
        """The user's own agent."""
        if not is_custom(self.config.agent):
            return None
        source = replace(
            find_agent(self.config.agent), args=read_agent_args(self.config.agent_args), echo=self.config.serial
        )
        with allow_declared_actions(self.declared):
            source.check()
        return source

    @cached_property
    def outside(self) -> OutsideAgent | None:
        """The program that acts over MCP."""
        config = self.config
        if not self.kind.outside:
            return None
        return find_outside_agent(config.agent, config.agent_command, read_agent_args(config.agent_args), self.model)

    @cached_property
    def declared(self) -> DeclaredActions:
        """The actions beyond the paper's that the agent is offered. The release's prompts cannot describe any."""
        return () if self.config.agent == "planner" and self.prompts else declared_actions(self.weights.declared)

    @cached_property
    def variant(self) -> Variant:
        """The planner's settings. Giving the profile's own history length is the same as giving none."""
        config = self.config
        history = None if config.history == max(self._max_history, MIN_HISTORY) else config.history
        images = config.images or self.kind.images or 1
        return Variant(history=history, images=images, verifier=config.verifier, mid_level_goal=config.mid_level_goal)

    @cached_property
    def camera(self) -> CameraSettings:
        """Giving the paper's own size or field of view is the same as giving none."""
        config, (low, high) = self.config, _CAMERA_FOVS
        size = self._paper_image_size if config.camera_size is None else _read_camera_size(config.camera_size)
        fov = EGO_FOV if config.camera_fov is None else config.camera_fov
        if not (type(fov) in (int, float) and low <= fov <= high):
            raise InputError(f"--camera-fov: expected degrees from {low} to {high}, found {fov!r}")
        own_size = None if size == self._paper_image_size else size
        return CameraSettings(size=own_size, fov=float(fov), depth="depth" in self.observe, thumbnail=config.thumbnails)

    @property
    def image_size(self) -> tuple[int, int]:
        """The ego image's height and width."""
        return self.camera.size or self._paper_image_size

    @property
    def _paper_image_size(self) -> tuple[int, int]:
        height, width = (EGO_SIZE, EGO_SIZE) if self.generated else self.release.profile.rendering.ego_resolution
        return height, width

    @cached_property
    def named_weights(self) -> Manifest:
        """The weights that the config names, without checking that they have every skill."""
        source = self._source(self.config.weights)
        if source == "builtin":
            return load_manifest(BUNDLED)
        if source == "release":
            return self.release.weights()
        seed = None if self.generated else self.release.file("motion.seed_pt")
        return load_manifest(user_path(source), default_seed=seed)

    @cached_property
    def weights(self) -> Manifest:
        manifest = self.named_weights
        if manifest.path == BUNDLED.absolute():
            return manifest
        for skill in SKILLS:
            if skill != "stand":  # a Stop moves nothing
                manifest.skill(skill)
        from clawfleet.engine.motion.weights import check_weights  # the bundled model needs no torch in the driver

        check_weights(manifest)
        return manifest

    @cached_property
    def gpus(self) -> tuple[int, ...]:
        """The GPUs of this machine to use. On a cluster they are chosen on each node, by `cluster_gpus`."""
        return () if self.config.address else pick_gpus(self.config.gpus or ("none" if self.generated else "auto"))

    @property
    def cluster_gpus(self) -> str:
        default = "none" if self.generated and self.config.device != "cuda" else "auto"
        return (self.config.gpus or default).strip().lower()

    @cached_property
    def device(self) -> str:
        if self.config.address:  # it must not depend on which nodes happen to be up
            return self.config.device or ("cpu" if self.cluster_gpus == "none" else self._default_device.split(":")[0])
        return motion_device(self.config.device, self._default_device, self.gpus)

    @cached_property
    def devices(self) -> list[str]:
        """The device of each motion server."""
        return motion_devices(self.device, ":" in (self.config.device or self._default_device), self.gpus)

    @cached_property
    def habitat(self) -> HabitatSetup | None:
        """None means the embedded world."""
        if self.generated:
            return None
        config = self.config
        setup = self.release.habitat(self.split, config.scene_dataset_config, config.agent_asset)
        return replace(setup, sharing=config.sharing)

    @cached_property
    def scenes(self) -> dict[str, SceneFiles]:
        """The scenes of the whole split, so that their digest does not depend on the episodes chosen."""
        if not self.habitat:
            return {}
        needed = {episode.scene_id for episode in self.episodes}
        return read_scenes(self.habitat, (episode.scene_id for episode in self.split.episodes), needed)

    @cached_property
    def scoring(self) -> ScoringConfig:
        return ScoringConfig() if self.generated else self.release.scoring()

    @cached_property
    def inputs(self) -> dict[str, Any] | None:
        """The profile's values and the digests of the release's files."""
        if not self.habitat:
            return None
        return paper.describe(self.release.profile, self.split, self.habitat, self.scenes, self.scoring)

    @property
    def benchmark(self) -> BenchmarkSection:
        return BenchmarkSection() if self.generated else self.release.profile.benchmark

    @property
    def max_steps(self) -> int:
        return self.config.max_steps or self.benchmark.max_steps

    @property
    def without_gpu(self) -> bool:
        return not (self.generated or self.gpus or self.config.address) and (self.config.gpus or "").lower() != "none"

    @property
    def _max_history(self) -> int:
        return (AgentSection() if self.generated else self.release.profile.agent).max_history

    @property
    def _default_device(self) -> str:
        return "cuda" if self.generated else self.release.profile.motion.device

    def _source(self, choice: Any) -> Any:
        return choice or ("builtin" if self.generated else "release")
