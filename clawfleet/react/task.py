"""The ReactHuman task. Each scene is an episode of one step: one question, and optionally acting the answer out."""

import asyncio
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from clawfleet.engine.ports import Simulator, SimulatorCheck
from clawfleet.engine.records import Call
from clawfleet.engine.runner import EpisodeContext, Job
from clawfleet.engine.store.journal import journal_path, read_calls
from clawfleet.engine.store.manifest import RunManifest, Settings
from clawfleet.engine.store.rollout import VIDEO_FILE, Outcome, rollout_path
from clawfleet.engine.tasks.base import RequestProfile, Resources, Task
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.config import ModelConfig, with_batch_api
from clawfleet.engine.vlm.messages import Request, prompt_of
from clawfleet.errors import InputError
from clawfleet.react.config import ReactConfig
from clawfleet.react.plan import Plan, read_prompt
from clawfleet.react.scoring import BASELINE_PLANS, Json, SceneAnswer, Scorer, read_keywords, read_rule
from clawfleet.react.spec import BASELINES, FRAME_TIMES, VIEWS, SceneSet, View, read_set
from clawfleet.utils.validation import reject_given

_EGO_PIXELS = 448 * 448
_IMAGE_TOKENS, _TILE_TOKENS, _TILE = 2833, 5667, 512  # gpt-4o-mini's counts, which are the highest of any provider


@dataclass(frozen=True, kw_only=True)
class SceneInput:
    """What a job needs. Frames are read from the scene set on the episode host, so that jobs stay small."""

    scene_set: SceneSet
    make_request: Callable[[], Request]
    agent: str
    executes: bool
    video: Path | None  # absolute


class ExecutionSimulator(Simulator):
    """Acts out plans. That is a pure function of the scene and the plan, so it is safe to repeat after a crash."""

    threads = None

    def __init__(self, gpu: int) -> None:
        """Scenes are rendered on the CPU, so `gpu` is not used."""

    def measure(self, sample: Episode) -> SimulatorCheck:
        import_module("clawfleet.react.act.execute")  # it loads the physics
        return SimulatorCheck()

    def step(self, job_id: int, scene: Path, plan: Plan | None, video: Path | None) -> Json:
        from clawfleet.react.act.execute import execute

        return execute(scene, plan, video).model_dump(mode="json")


class ReactTask(Task):
    config_type = ReactConfig
    sweep_settings = ("views", "prompt", "rule", "keywords", "agent")
    shared_inputs = ("scene_set", "set_digest")
    uncached_settings = (*Task.uncached_settings, "prompts", "split")  # the request itself holds the prompt and frames
    config: ReactConfig

    def __init__(self, config: ReactConfig, keyless: bool = False) -> None:
        super().__init__(config, keyless)
        _check_config(config)
        self.views, self.executes = _read_views(config), config.execute or config.video
        self.prompt = read_prompt(config.prompt)
        self.scorer = Scorer(read_rule(config.rule), read_keywords(config.keywords))

    @staticmethod
    async def run_episode(job: Job, context: EpisodeContext) -> Json | None:
        """Asks the question once, whatever the answer is. Returns what happened if the plan was acted out."""
        scene: SceneInput = job.input
        key, execution = job.episode.key, None
        if job.model and not context.calls:
            await context.model.ask("react", await asyncio.to_thread(scene.make_request))
        if scene.executes:
            answer = await asyncio.to_thread(_answer, scene.scene_set, key, scene.agent, context.calls)
            folder = scene.scene_set.folder(key).absolute()
            execution = await context.simulator.step(job.job_id, folder, answer.plan, scene.video)
        await context.journal.end_step()
        return execution

    def episode_input(self, episode: Episode) -> SceneInput:
        return SceneInput(
            scene_set=self.scene_set,
            make_request=partial(self.prompt.request, self.scene_set, episode.key, self.views),
            agent=self.config.agent,
            executes=self.executes,
            video=self._video(episode),
        )

    def publish(self, episode: Episode, result: Json | None) -> Outcome:
        calls = read_calls(journal_path(self.folder, episode))
        if self.model and not calls:
            path = journal_path(self.output, episode)
            raise InputError(f"journal {path}: is missing, and with it the answer to act out or score")
        answer = _answer(self.scene_set, episode.key, self.config.agent, calls)
        return self.write_episode(episode, 1, answer.metrics(self.scorer, result), answer.as_json())

    def is_done(self, episode: Episode, outcome: Outcome) -> bool:
        """A scene that has been scored is run again, with no call, if it is now to be acted out or filmed."""
        if not (outcome.metrics and self.executes):
            return True
        video = self._video(episode)
        return bool(outcome.metrics.get("execution")) and (video is None or video.is_file())

    def is_answered(self, episode: Episode) -> bool:
        return not self.model or bool(read_calls(journal_path(self.folder, episode)))

    def check_inputs(self) -> None:
        # Scoring one scene applies the user's rule to the baselines, so a faulty rule shows before any call.
        SceneAnswer(self.scene_set.spec(self.episodes[0].key), None).metrics(self.scorer, None)
        _ = self.set_digest, self.model

    @classmethod
    def unused_fields(cls, flags: Mapping[str, Any]) -> set[str]:
        return {"model", "prompt", "batch", "views"} if flags.get("agent") in BASELINES else set()

    @classmethod
    def is_path(cls, name: str, value: Any) -> bool:
        return name in ("scenes", "prompt", "rule", "keywords", "cache")

    @cached_property
    def scene_set(self) -> SceneSet:
        return read_set(self.config.scenes or "")

    @cached_property
    def set_digest(self) -> str:
        return self.scene_set.digest()

    @cached_property
    def model(self) -> ModelConfig | None:
        if not self.model_source:
            return None
        model = self.model_source.load(self._keyless)
        return with_batch_api(model) if self.config.batch else model

    @cached_property
    def resources(self) -> Resources:
        return Resources(simulator=ExecutionSimulator if self.executes else None)

    @property
    def max_steps(self) -> int:
        return 1

    @property
    def agent_name(self) -> str:
        return self.config.agent

    @property
    def image_tokens(self) -> int:
        recipe = self.scene_set.recipe
        return _IMAGE_TOKENS + _TILE_TOKENS * math.ceil(recipe.width / _TILE) * math.ceil(recipe.height / _TILE)

    def all_episodes(self) -> list[Episode]:
        config, recipe = self.config, self.scene_set.recipe
        if config.offset >= recipe.count:
            raise InputError(f"--offset: cannot skip {config.offset} of the {recipe.count} scenes")
        indices = range(recipe.count)[config.offset :][: config.limit or None]
        return [Episode.of_scene(recipe.scene_id(index), recipe.family(index)) for index in indices]

    def settings(self) -> Settings:
        prompts = {"name": "own" if self.config.prompt else "builtin", "digest": self.prompt.digest}
        return self.settings_without_motion(
            agent=self.config.agent,
            prompts=prompts if self.model else None,
            views=[*self.views] if self.model else None,
            scoring={"rule": self.scorer.rule.digest, "keywords": self.scorer.keywords.digest},
            split=self.set_digest,
        )

    def differences(self, episodes: list[Episode]) -> list[str]:
        return ["our own prompt, rule, keywords, scenes and simulator"]

    def manifest(self, episodes: list[Episode]) -> RunManifest:
        manifest, path = super().manifest(episodes), self.scene_set.path.resolve()
        manifest.scene_set = [str(path), os.path.relpath(path, self.output.resolve())]
        return manifest

    def largest_request(self) -> Request:
        return self.prompt.request(self.scene_set, self.episodes[0].key, self.views)

    def request_profile(self) -> RequestProfile:
        recipe, chars = self.scene_set.recipe, len(prompt_of(self.largest_request()))
        images = len(self.views) * len(FRAME_TIMES) * recipe.width * recipe.height / _EGO_PIXELS
        return RequestProfile(np.array([chars]), np.array([images]), prefix_chars=len(self.prompt.before))

    def _video(self, episode: Episode) -> Path | None:
        return rollout_path(self.folder.resolve(), episode) / VIDEO_FILE if self.config.video else None


def _answer(scene_set: SceneSet, key: str, agent: str, calls: Sequence[Call]) -> SceneAnswer:
    spec = scene_set.spec(key)
    return SceneAnswer(spec, BASELINE_PLANS[agent](spec)) if agent in BASELINES else SceneAnswer.of(spec, calls[0])


def _check_config(config: ReactConfig) -> None:
    if not config.scenes:
        raise InputError("--scenes: missing; give the folder that `clawfleet react generate` made")
    if config.agent not in ("model", *BASELINES):
        raise InputError(f"--agent: expected model or {' or '.join(BASELINES)}, found {config.agent!r}")
    if config.agent == "model" and not (config.model_config or config.model):
        raise InputError("--model-config: missing; give one, or choose --agent always-dodge or --agent oracle")
    if config.agent in BASELINES:
        given = [name for name in ("model_config", "model", "model_args", "prompt", "batch") if getattr(config, name)]
        reject_given(config, given, f"the {config.agent} agent asks no model; leave one of the two out")


def _read_views(config: ReactConfig) -> list[View]:
    """The views in the cameras' own order, however they were typed."""
    text = config.views if isinstance(config.views, str) else ",".join(config.views)
    names = set(re.findall(r"[^\s,]+", text.lower()))
    if not names or not names <= {"all", *VIEWS}:
        raise InputError(f"--views: expected all, or some of {','.join(VIEWS)}; found {text!r}")
    return [view for view in VIEWS if {view, "all"} & names]
