"""Run folders with chosen outcomes, made from a real run's files."""

import json
from dataclasses import replace

from clawfleet.analysis.humanclaw import SUCCESS
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.store.trajectories import REPLAY_FILES
from clawfleet.engine.tasks.episode import SEAT_CATEGORIES


def write_run(real, output, outcomes, *, name="m", early_stop=None, differences=(), health=None, **settings):
    """`outcomes` maps each planned episode to its success in everything, or to None if it is unfinished."""
    manifest = read_manifest(real)
    source = rollout_path(real, manifest.episodes[0])
    metrics, counts = (json.loads((source / file).read_bytes()) for file in ("metrics.json", "health.json"))
    counts["counts"] |= health or {}
    for episode, success in outcomes.items():
        if success is None:
            continue
        folder = rollout_path(output, episode)
        folder.mkdir(parents=True)
        metrics["episode"] = {key: getattr(episode, key) for key in ("episode_id", "scene_id", "object_category")}
        metrics["episode"]["rollout_index"] = episode.rollout
        metrics["success"] = dict.fromkeys(SUCCESS, bool(success))
        metrics["success"]["is_interact_episode"] = episode.object_category in SEAT_CATEGORIES
        (folder / "metrics.json").write_text(json.dumps(metrics))
        (folder / "health.json").write_text(json.dumps(counts))
        for file in REPLAY_FILES:
            (folder / file).write_bytes((source / file).read_bytes() if file == REPLAY_FILES[0] else b"-")
    model = manifest.settings.model | {"model": name}
    manifest.settings = manifest.settings.model_copy(update={"model": model, **settings})
    manifest.episodes, manifest.launches = list(outcomes), [{"early_stop": early_stop} if early_stop else {}]
    manifest.differences = ["generated houses", *differences]
    manifest.status = "incomplete" if None in outcomes.values() else "complete"
    output.mkdir(parents=True, exist_ok=True)
    manifest.write(output)
    return output


def again(episode):
    return replace(episode, rollout=episode.rollout + 1)
