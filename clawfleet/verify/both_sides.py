"""`verify` from end to end: choose episodes, play them through the release and through clawfleet, and compare."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import uvloop

from clawfleet.engine.generator import Generator
from clawfleet.engine.ports import EpisodeError, FleetError, MotionSetup
from clawfleet.engine.release.root import find_package
from clawfleet.engine.store.rollout import rollout_path, write_rollout
from clawfleet.engine.store.trajectories import BEFORE
from clawfleet.engine.tasks.episode import Episode
from clawfleet.errors import InputError
from clawfleet.runs.config import RunConfig
from clawfleet.runs.machine import usable_cpus
from clawfleet.runs.plan import Plan, prepare
from clawfleet.runs.selection import is_generated
from clawfleet.verify.compare import readings
from clawfleet.verify.peer import Order, Taps, play_release
from clawfleet.verify.report import Report
from clawfleet.verify.scripts import script
from clawfleet.verify.twin import Twin, play_twins

_PEERS = 3  # at once; each holds a scene and the weights
_PER_SCENE = 2  # at least, so that sharing is put to the test


def verify_release(config: RunConfig, count: int, say: Callable[[str], None]) -> Report:
    """Leaves each side's rollouts and ego images in `release/` and `clawfleet/` under `config.output`."""
    if is_generated(config):
        raise InputError(f"episodes {config.episodes}: the release cannot play the generated houses")
    with TemporaryDirectory() as scratch:
        model = Path(scratch, "model.json")
        plan = prepare(_with_unused_model(config, model))
        if plan.output.is_file() or any(plan.output.glob("*")):
            raise InputError(f"output {plan.output}: is not an empty folder; choose another")
        episodes, habitat = spread(plan.episodes, count), plan.habitat_on(0)
        assert habitat and plan.prompts
        theirs, ours = plan.output / "release", plan.output / "clawfleet"
        theirs.mkdir(parents=True)
        say(f"playing {len(episodes)} episodes through the release")
        pool = ThreadPoolExecutor(min(usable_cpus(), _PEERS))
        try:
            taps = list(pool.map(lambda i: _play_release(plan, model, episodes[i], i, say), range(len(episodes))))
        finally:
            pool.shutdown(cancel_futures=True)

    say("playing them through clawfleet")
    generator = Generator(
        MotionSetup(manifest=plan.weights, precision="float32", device=plan.device, threads=usable_cpus())
    )
    twins = []
    for index, episode in enumerate(episodes):
        with np.load(rollout_path(theirs, episode) / BEFORE) as motion:
            twins.append(Twin(plan.job(index, 0, episode, b""), script(index), taps[index], dict(motion), generator))
    try:
        uvloop.run(play_twins(twins, habitat))
    except (EpisodeError, FleetError) as error:
        raise InputError(str(error)) from None

    report = Report(episodes=[episode.key for episode in episodes], drift=plan.prompts.drift())
    for episode, twin in zip(episodes, twins, strict=True):
        for reading in readings(twin, rollout_path(theirs, episode)):
            report.add(episode.key, reading)
        if twin.log.finished:
            write_rollout(ours, twin.log)
        for side, requests in (ours, twin.requests), (theirs, twin.theirs.requests):
            rollout_path(side, episode).mkdir(parents=True, exist_ok=True)
            for call, (_, png) in zip(twin.log.calls, requests, strict=False):
                (rollout_path(side, episode) / f"step{call.step:03d}_ego.png").write_bytes(png)
    return report


def spread(episodes: list[Episode], count: int) -> list[Episode]:
    """From as few scenes as give two each, and evenly spaced within a scene, whose episodes come by category."""
    scenes: dict[str, list[Episode]] = {}
    for episode in episodes:
        scenes.setdefault(episode.scene_id, []).append(episode)
    groups = list(scenes.values())
    used = min(len(groups), -(-count // _PER_SCENE))
    picks = [group[:: max(1, len(group) * used // count)] for group in groups[:used]]
    in_turn = [episode for turn in zip_longest(*picks) for episode in turn if episode]
    return list(dict.fromkeys([*in_turn, *episodes]))[:count]


def _with_unused_model(config: RunConfig, path: Path) -> RunConfig:
    """Both sides insist on a model config that suits the profile, though neither opens a connection."""
    config = replace(config, model_config=path)
    model = {
        "backend": "openai_compatible",
        "model": "scripted",
        "base_url": "http://127.0.0.1/unused",
        "api_key": "EMPTY",
        "max_tokens": 1,
        "temperature": Plan(config).release.profile.vlm.temperature or 0,
        "response_format": None,
    }
    path.write_text(json.dumps(model))
    return config


def _play_release(plan: Plan, model: Path, episode: Episode, index: int, say: Callable[[str], None]) -> Taps:
    config, release, habitat = plan.config, plan.release, plan.habitat_on(0)
    package, output = find_package(release.root), plan.output.absolute() / "release"
    assert habitat and package
    flags = {
        "profile": release.profile_file,
        "model-config": model,
        "scene-id": episode.scene_id,
        "episode-id": episode.episode_id,
        "scene-dataset-config": habitat.dataset,
        "output-root": output,
        "device": plan.device,
        "max-steps": plan.max_steps,
        "agent-asset": config.agent_asset,
    }
    order = Order(
        arguments=[
            "rollout",
            "--metrics",
            *(f"--{flag}={value}" for flag, value in flags.items() if value is not None),
        ],
        replies=script(index),
        seed=config.seed,
        episode_key=episode.key,
        render_device=habitat.device,
    )
    taps = play_release(order, release.root, package, output / f"{episode.key}.pickle")
    say(f"  {episode.key}")
    return taps
