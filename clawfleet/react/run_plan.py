"""A ReactHuman run, as the driver sees it: each scene is an episode of one step."""

import math
import os
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np

from clawfleet.engine.agent.attempts import prompt_of
from clawfleet.engine.agent.variant import Variant
from clawfleet.engine.records import Call
from clawfleet.engine.store.calls import read_calls
from clawfleet.engine.store.files import json_bytes
from clawfleet.engine.store.journal import journal_path
from clawfleet.engine.store.manifest import RunManifest, Settings
from clawfleet.engine.store.rollout import ANSWER, VIDEO, Outcome, rollout_path, write_folder
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.userfiles import user_path
from clawfleet.engine.vlm.config import ModelConfig, in_batches, load_model_config
from clawfleet.engine.vlm.messages import Request
from clawfleet.errors import InputError
from clawfleet.react.answer import Answer
from clawfleet.react.baselines import PLANS
from clawfleet.react.checks import check_config, read_views
from clawfleet.react.config import INHERITED, ReactConfig
from clawfleet.react.fleet import ReactFleet
from clawfleet.react.keywords import read_keywords
from clawfleet.react.prompt import read_prompt
from clawfleet.react.rule import read_rule
from clawfleet.react.score import Judge
from clawfleet.react.sets import SceneSet, read_set
from clawfleet.react.spec import FRAME_TIMES
from clawfleet.react.troupe import Troupe
from clawfleet.runs.driver import Driver, Fleet
from clawfleet.runs.machine import usable_cpus
from clawfleet.runs.plan import Plan
from clawfleet.runs.samples import RequestSizes
from clawfleet.runs.shards import cut_shard
from clawfleet.runs.sweep_file import CELL_FLAGS, Kind
from clawfleet.schedulers.sizing import Sizes

DIFFERENCES = ["our own prompt, rule, keywords, scenes and simulator"]
_CONCURRENCY = 64
_EGO_PIXELS = 448 * 448
_IMAGE_TOKENS, _TILE_TOKENS, _TILE = 2833, 5667, 512  # gpt-4o-mini's, which are the most of any provider's


class ReactPlan(Plan):
    task = "react"
    uncached = (*Plan.uncached, "prompts", "split")  # the request itself holds the prompt and the frames
    declared = ()
    config: ReactConfig

    def __init__(self, config: ReactConfig, like: "ReactPlan | None" = None, keyless: bool = False) -> None:
        """Reads and checks every file. `like` has read the same scenes."""
        check_config(config)
        self.config, self.output, self.generated, self._keyless = config, user_path(config.output), True, keyless
        self.views, self.executes = read_views(config), config.execute or config.video
        self.prompt = read_prompt(config.prompt)
        self.judge = Judge(read_rule(config.rule), read_keywords(config.keywords))
        self.scene_set: SceneSet = like.scene_set if like else read_set(config.scenes or "")
        self.set_digest: str = like.set_digest if like else self.scene_set.digest()
        self.executions: dict[str, dict[str, Any]] = {}  # from the fleet, until they are published
        recipe = self.scene_set.recipe
        tiles = math.ceil(recipe.width / _TILE) * math.ceil(recipe.height / _TILE)
        self.image_tokens = _IMAGE_TOKENS + _TILE_TOKENS * tiles
        spec = self.scene_set.spec(self.episodes[0].key)
        Answer(spec, None).outcome(self.judge, None)  # a faulty rule shows on the baselines, before any call
        self.rules()

    @cached_property
    def model(self) -> ModelConfig | None:
        if not self.config.model_config:
            return None
        model = load_model_config(user_path(self.config.model_config), self._keyless)
        return in_batches(model) if self.config.batch else model

    @cached_property
    def episodes(self) -> list[Episode]:
        whole = self._whole
        return [whole[place] for place in cut_shard(self.config.shard, whole).places] if self.config.shard else whole

    @cached_property
    def variant(self) -> Variant:
        return Variant(images=len(self.views) * len(FRAME_TIMES), verifier=False)

    @cached_property
    def device(self) -> str:
        return "none"

    @property
    def max_steps(self) -> int:
        return 1

    @property
    def films(self) -> bool:
        """A scene is filmed as it is acted out."""
        return False

    def manifest(self, episodes: list[Episode]) -> RunManifest:
        config, path = self.config, self.scene_set.path.resolve()
        name = "own" if config.prompt else "builtin"
        settings = Settings(
            task="react",
            agent=config.agent,
            model=self.model.identity() if self.model else None,
            prompts={"name": name, "digest": self.prompt.digest} if self.model else None,
            views=[*self.views] if self.model else None,
            scoring={"rule": self.judge.rule.digest, "keywords": self.judge.keywords.digest},
            split=self.set_digest,
            seed=config.seed,
            **_FIXED,
        )
        return RunManifest(
            settings=settings,
            episodes=episodes,
            shard=cut_shard(config.shard, self._whole) if config.shard else None,
            scene_set=[str(path), os.path.relpath(path, self.output.resolve())],
            differences=DIFFERENCES,
        )

    def request(self, episode: Episode) -> Request:
        return self.prompt.request(self.scene_set, episode.key, self.views)

    def largest_request(self) -> Request:
        return self.request(self.episodes[0])

    def request_sizes(self) -> RequestSizes:
        recipe, chars = self.scene_set.recipe, len(prompt_of(self.largest_request()))
        images = self.variant.images * recipe.width * recipe.height / _EGO_PIXELS
        return RequestSizes(np.array([chars]), np.array([images]), 0, len(self.prompt.before))

    def sizes(self, episodes: int, concurrency: int | None, models: int = 1) -> Sizes:
        live = min(episodes, concurrency or _CONCURRENCY)
        simulators = min(live, 1 if self.config.serial else usable_cpus()) * self.executes
        return Sizes(concurrency=live, simulators=simulators, hosts=0, motion_servers=0, motion_threads=0, max_batch=0)

    def own_fleet(self, driver: Driver, stack: ExitStack) -> Fleet:
        plans, sizes = [cast(ReactPlan, cell.plan) for cell in driver.cells], driver.sizes
        troupe = Troupe(sizes.simulators, self.config.serial, self.config.hang_timeout, stack)
        return ReactFleet(plans, sizes.concurrency, troupe)

    def scene_folder(self, episode: Episode) -> Path:
        return self.scene_set.folder(episode.key).absolute()

    def video(self, episode: Episode) -> Path | None:
        return rollout_path(self.folder.resolve(), episode) / VIDEO if self.config.video else None

    def answer(self, episode: Episode) -> Answer:
        spec = self.scene_set.spec(episode.key)
        return Answer.of(spec, self._call(episode)) if self.model else Answer(spec, PLANS[self.config.agent](spec))

    def is_done(self, episode: Episode, outcome: Outcome) -> bool:
        """A scene that is scored is taken up again, with no call, if it is now to be acted out or filmed."""
        if not (outcome.metrics and self.executes):
            return True
        return bool(outcome.metrics.get("execution")) and not ((video := self.video(episode)) and not video.is_file())

    def is_answered(self, episode: Episode) -> bool:
        return not self.model or bool(read_calls(journal_path(self.folder, episode)))

    def publish(self, episode: Episode) -> Outcome:
        answer = self.answer(episode)
        outcome = answer.outcome(self.judge, self.executions.pop(episode.key, None))
        return write_folder(rollout_path(self.folder, episode), outcome, {ANSWER: json_bytes(answer.as_json())})

    def _call(self, episode: Episode) -> Call:
        if not (calls := read_calls(journal_path(self.folder, episode))):
            path = journal_path(self.output, episode)
            raise InputError(f"journal {path}: is missing, and with it the answer to act out or score")
        return calls[0]

    @cached_property
    def _whole(self) -> list[Episode]:
        """Of all shards together."""
        config, recipe = self.config, self.scene_set.recipe
        if config.offset >= recipe.count:
            raise InputError(f"--offset: cannot skip {config.offset} of the {recipe.count} scenes")
        unused: dict[str, Any] = {"episode_id": "", "init_offset": (0.0, 0.0, 0.0), "init_yaw": 0.0}
        return [
            Episode(scene_id=recipe.scene_id(at), object_category=recipe.family(at), geodesic_distance=None, **unused)
            for at in range(recipe.count)[config.offset :][: config.limit or None]
        ]


# No motion model takes part.
_FIXED: dict[str, Any] = {"world": "bullet", "renderer": "embedded", "release": None, "max_steps": 1, "metrics": True}
_FIXED |= {"weights": {}, "precision": "none", "solver_steps": None, "device": "none", "verifier": False}

_SETTING_FLAGS = ("views", "prompt", "rule", "keywords")
SWEEP = Kind(
    config=ReactConfig,
    prepare=lambda config, like, keyless: ReactPlan(config, cast(ReactPlan | None, like), keyless),
    flags=("scenes", *_SETTING_FLAGS, "execute", "video", "batch", *(f for f in INHERITED if f not in CELL_FLAGS)),
    setting_flags=_SETTING_FLAGS,
    is_path=lambda name, value: name in ("scenes", "prompt", "rule", "keywords", "cache"),
)
