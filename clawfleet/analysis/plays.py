"""A run as a comparison sees it: its settings, and each scored rollout. The release's output will do as well."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clawfleet.analysis.rates import Metrics
from clawfleet.analysis.react.measures import ACTIONS
from clawfleet.analysis.run_result import RunResult
from clawfleet.analysis.screening import Verdict
from clawfleet.analysis.stopped import as_judged, recorded_verdict
from clawfleet.engine.store.manifest import RunManifest, read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.store.trajectories import BEFORE, MANIFEST
from clawfleet.engine.userfiles import read_object
from clawfleet.errors import InputError

_MOTION_KEYS = ("kernels", "gpu", "driver", "cuda")
_FOR_VIDEOS = ("room_light_strength", "third_person_resolution")


class Move(NamedTuple):
    skill: str
    condition: str
    text: str  # two texts may name one action


@dataclass(frozen=True)
class Play:
    episode: str  # the same in every run and rollout
    rollout: int
    folder: Path
    metrics: Metrics

    @cached_property
    def actions(self) -> list[Move] | None:
        """One for each step, or None if the file is lost. It is the only place where the release keeps them."""
        if scores := self.metrics.get("scores"):  # an episode of one question
            action = ACTIONS.get(scores.get("action"), "no plan")
            return [Move(action, "", action)]
        if (moves := read_moves(self.folder)) is None:
            return None
        return [*moves, *[Move("stand", "", "Stop")] * bool(self.metrics["success"].get("active_stop"))]


def read_moves(folder: Path) -> list[Move] | None:
    try:
        with np.load(folder / BEFORE) as arrays:
            return [*map(Move, *(arrays[f"step_action_{name}"].tolist() for name in ("skill", "cond_json", "text")))]
    except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error):
        return None


@dataclass(frozen=True, kw_only=True)
class Run:
    result: RunResult
    verdict: Verdict | None
    seed: int | None  # the release seeds nothing
    settings: dict[str, Any]  # by dotted name, without the seed
    circumstances: list[tuple[str, Any]]  # by dotted name: the machine of each launch, and who served the calls
    plays: list[Play]

    @property
    def is_ours(self) -> bool:
        return self.result.planned is not None


def read_run(result: RunResult) -> Run:
    if result.planned is None:
        plays = [_release_play(result.output / key, metrics) for key, metrics in result.episodes.items()]
        settings = _release_settings(plays[0].folder)
        return Run(result=result, verdict=None, seed=None, settings=settings, circumstances=[], plays=plays)
    manifest, verdict = read_manifest(result.output), recorded_verdict(result)
    scored = as_judged(result, verdict).episodes
    revisions = sorted({server["revision"] for server in result.served_by if server["revision"]})
    return Run(
        result=result,
        verdict=verdict,
        seed=manifest.settings.seed,
        settings=dict(_flat(manifest.settings.model_dump(exclude={"seed"})))
        | ({"model.revision": ", ".join(revisions)} if revisions else {}),
        circumstances=[*_circumstances(manifest, result)],
        plays=[
            Play(episode.folder, episode.rollout, rollout_path(result.output, episode), scored[episode.key])
            for episode in manifest.episodes
            if episode.key in scored
        ],
    )


def _circumstances(manifest: RunManifest, result: RunResult) -> Iterator[tuple[str, Any]]:
    for launch in manifest.launches:
        yield from _flat({"environment": launch.get("environment")})
        yield from (("environment.renderer", name) for name in launch.get("renderers", ()))
        for checks in launch.get("motion_checks", ()):
            yield from _flat({"motion": {key: checks.get(key) for key in _MOTION_KEYS}})
    for server in result.served_by:
        yield from _flat({"served_by": {key: server.get(key) for key in ("model", "provider", "fingerprint")}})


def _release_play(folder: Path, metrics: Metrics) -> Play:
    row = metrics.get("episode") or {}
    try:
        episode = f"{row['scene_id']}_ep{row['episode_id']}_{row['object_category']}"
    except KeyError as error:
        raise InputError(f"metrics {folder / 'metrics.json'}: episode.{error.args[0]}: missing") from None
    return Play(episode, index if isinstance(index := row.get("rollout_index"), int) else 0, folder, metrics)


def _release_settings(folder: Path) -> dict[str, Any]:
    """The few that a replay manifest holds, under our names for them."""
    row: dict[str, Any] = {}
    with contextlib.suppress(InputError):
        row = read_object(folder / MANIFEST, "rollout")
    names = {"profile": "release.profile", "episode.max_steps": "max_steps"}
    return {
        names.get(name, f"release.values.{name}"): value
        for name, value in _flat(row)
        if name in names or (name.startswith(("physics.", "rendering.")) and not name.endswith(_FOR_VIDEOS))
    }


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value
