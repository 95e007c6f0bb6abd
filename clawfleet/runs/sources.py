"""The files and devices that a config names, read and checked before anything is started or written."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from clawfleet.engine.agent.declared import Declared, declared_actions
from clawfleet.engine.agent.history import MIN_WINDOW
from clawfleet.engine.agent.interface import offering
from clawfleet.engine.agent.parsers import ParserName
from clawfleet.engine.agent.source import AgentSource, find_agent
from clawfleet.engine.agent.templates import Templates, read_templates
from clawfleet.engine.agent.variant import Variant
from clawfleet.engine.metrics.rules import Scoring
from clawfleet.engine.motion.manifest import BUNDLED, Manifest, load_manifest
from clawfleet.engine.release import paper
from clawfleet.engine.release.profile import PAPER, SKILLS, Agent, Benchmark
from clawfleet.engine.release.prompts import ReleasePrompts
from clawfleet.engine.release.release import Release
from clawfleet.engine.release.scenes import SceneFiles, read_scenes
from clawfleet.engine.release.split import Split
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.engine.userfiles import read_object, user_path
from clawfleet.engine.vlm.config import ModelConfig, load_model_config
from clawfleet.engine.world.habitat.setup import HabitatSetup
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.devices import motion_device, motion_devices, pick_gpus
from clawfleet.runs.flags import BASELINES, check_flags, check_world
from clawfleet.runs.selection import is_generated, select


class Sources:
    """Each part is read on first use, and raises `InputError` if it cannot be. So `doctor` can try them one by one."""

    held: Path | None = None  # while a launch holds the output folder: a path that follows it if it is renamed

    def __init__(self, config: RunConfig, keyless: bool = False) -> None:
        """A `keyless` plan asks for no API key, and is good only for an estimate."""
        self._keyless = keyless
        check_flags(config)
        self.config = config
        self.output = user_path(config.output)
        self.generated = is_generated(config)
        check_world(config, self.generated)

    @property
    def folder(self) -> Path:
        """Where a launch reads and writes its files. Messages name `output`."""
        return self.held or self.output

    @cached_property
    def release(self) -> Release:
        return Release.open(self.config.release, self.config.profile or PAPER)

    @cached_property
    def split(self) -> Split:
        return Split(builtin_episodes(), {}) if self.generated else self.release.split()

    @cached_property
    def episodes(self) -> list[Episode]:
        return select(self.config, self.split.episodes, "the generated split" if self.generated else "the release")

    @cached_property
    def model(self) -> ModelConfig | None:
        if not self.config.model_config:
            return None
        path = user_path(self.config.model_config)
        model = load_model_config(path, self._keyless)
        if model.batch:
            raise InputError(
                f"model config {path}: batch: each step of an episode needs the reply to the last, and a batch may "
                'take a day; batches are for `clawfleet react run`, and "service_tier": "flex" is the discount here'
            )
        if not self.generated:
            vlm, because = self.release.profile.vlm, f"profile {self.release.profile_file}"
            for key in set(vlm.required_model_config_fields) - set(read_object(path, "model config")):
                raise InputError(f"model config {path}: {key}: missing, but {because} requires it")
            if vlm.temperature not in (None, model.temperature):
                raise InputError(f"model config {path}: temperature: {because} requires {vlm.temperature}")
        return model

    @cached_property
    def prompts(self) -> ReleasePrompts | None:
        """None is clawfleet's own wording, or the user's templates."""
        if self.config.agent in BASELINES or self._source(self.config.prompts) != "release":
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
        """The planner's. Unless one is named, a stored run keeps its own, and a new one follows its prompts."""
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
        if ":" not in self.config.agent:
            return None
        source = find_agent(self.config.agent)
        with offering(self.declared):
            source.load()
        return source

    @cached_property
    def declared(self) -> Declared:
        """The actions on offer beyond the paper's. The release's prompts have no words for any."""
        return () if self.config.agent == "planner" and self.prompts else declared_actions(self.weights.declared)

    @cached_property
    def variant(self) -> Variant:
        """Asking for the profile's own history is the same as not asking."""
        config = self.config
        history = None if config.history == max(self._max_history, MIN_WINDOW) else config.history
        return Variant(
            history=history, images=config.images, verifier=config.verifier, mid_level_goal=config.mid_level_goal
        )

    @cached_property
    def named_weights(self) -> Manifest:
        """Whichever skills they have."""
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
        """Of this machine. A cluster's are found on each node, as `cluster_gpus` says."""
        return () if self.config.address else pick_gpus(self.config.gpus or ("none" if self.generated else "auto"))

    @property
    def cluster_gpus(self) -> str:
        default = "none" if self.generated and self.config.device != "cuda" else "auto"
        return (self.config.gpus or default).strip().lower()

    @cached_property
    def device(self) -> str:
        if self.config.address:  # never by which nodes happen to be up
            return self.config.device or ("cpu" if self.cluster_gpus == "none" else self._default_device.split(":")[0])
        return motion_device(self.config.device, self._default_device, self.gpus)

    @cached_property
    def devices(self) -> list[str]:
        """One for each motion server."""
        return motion_devices(self.device, ":" in (self.config.device or self._default_device), self.gpus)

    @cached_property
    def habitat(self) -> HabitatSetup | None:
        """None is the embedded world."""
        if self.generated:
            return None
        config = self.config
        setup = self.release.habitat(self.split, config.scene_dataset_config, config.agent_asset)
        return replace(setup, sharing=config.sharing)

    @cached_property
    def scenes(self) -> dict[str, SceneFiles]:
        """Those of the whole split, so that their digest does not depend on the episodes chosen."""
        if not self.habitat:
            return {}
        needed = {episode.scene_id for episode in self.episodes}
        return read_scenes(self.habitat, (episode.scene_id for episode in self.split.episodes), needed)

    @cached_property
    def scoring(self) -> Scoring:
        return Scoring() if self.generated else self.release.scoring()

    @cached_property
    def inputs(self) -> dict[str, Any] | None:
        """The profile's values and the digests of the release's files."""
        if not self.habitat:
            return None
        return paper.describe(self.release.profile, self.split, self.habitat, self.scenes, self.scoring)

    @property
    def benchmark(self) -> Benchmark:
        return Benchmark() if self.generated else self.release.profile.benchmark

    @property
    def max_steps(self) -> int:
        return self.config.max_steps or self.benchmark.max_steps

    @property
    def without_gpu(self) -> bool:
        return not (self.generated or self.gpus or self.config.address) and (self.config.gpus or "").lower() != "none"

    @property
    def _max_history(self) -> int:
        return (Agent() if self.generated else self.release.profile.agent).max_history

    @property
    def _default_device(self) -> str:
        return "cuda" if self.generated else self.release.profile.motion.device

    def _source(self, choice: Any) -> Any:
        return choice or ("builtin" if self.generated else "release")
