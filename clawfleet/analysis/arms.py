"""Runs side by side: grouping them into arms, the settings in which they differ, and the caveats of comparing them.

An arm is one side of a comparison: a run, or several runs that differ only in their seed.
"""

import contextlib
import json
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from clawfleet.analysis.base import EpisodeMetrics, Json, RunResult, Verdict, damage_sentence, recorded_verdict
from clawfleet.analysis.results import TASK_ANALYSES, common_analysis, load_all
from clawfleet.engine.store.manifest import RunManifest, read_manifest
from clawfleet.engine.store.rollout import rollout_path
from clawfleet.engine.store.sweep_order import read_sweep_order
from clawfleet.engine.store.trajectories import MANIFEST
from clawfleet.errors import InputError
from clawfleet.utils.markup import TitledTable, short_list
from clawfleet.utils.validation import read_object, user_path

_log = logging.getLogger(__name__)
_MOTION_KEYS = ("kernels", "gpu", "driver", "cuda")
_VIDEO_ONLY = ("room_light_strength", "third_person_resolution")  # rendering settings that change no score
# Settings that belong to the benchmark and not to the agent.
_BENCHMARK = ("world", "renderer", "split", "release", "weights", "precision", "solver_steps", "max_steps", "scoring")

Repeat = tuple[int | None, int, int]  # seed, rollout, and copy: the release's shards may hold a rollout twice


@dataclass(frozen=True, eq=False)
class ScoredRollout:
    episode: str  # the same in every run and rollout
    rollout: int
    folder: Path
    metrics: EpisodeMetrics

    @property
    def key(self) -> str:
        """As `Episode.key`, for the release's rollouts too."""
        return f"{self.episode}_r{self.rollout:02d}" if self.rollout else self.episode


@dataclass(frozen=True)
class ComparedRun:
    """A run of ours or the release's output, with its settings and its scored rollouts."""

    result: RunResult
    judged: RunResult  # as it is scored: for a run that stopped early, only the episodes that the verdict used
    verdict: Verdict | None
    seed: int | None  # None for the release, which seeds nothing
    settings: dict[str, Any]  # by dotted name, without the seed
    environment: list[tuple[str, Any]]  # by dotted name: the machine of each launch, and who served the calls
    rollouts: list[ScoredRollout]


def read_compared_run(result: RunResult) -> ComparedRun:
    if result.from_release:
        rollouts = [_release_rollout(result.output / key, metrics) for key, metrics in result.episodes.items()]
        return ComparedRun(result, result, None, None, _release_settings(rollouts[0].folder), [], rollouts)
    manifest, judged = read_manifest(result.output), TASK_ANALYSES[result.task].judged(result)
    settings, scored = dict(_flatten(manifest.settings.model_dump(exclude={"seed"}))), judged.episodes
    if revisions := sorted({server["revision"] for server in result.served_by if server["revision"]}):
        settings["model.revision"] = ", ".join(revisions)
    return ComparedRun(
        result=result,
        judged=judged,
        verdict=recorded_verdict(result),
        seed=manifest.settings.seed,
        settings=settings,
        environment=[*_environment(manifest, result)],
        rollouts=[
            ScoredRollout(episode.folder, episode.rollout, rollout_path(result.output, episode), scored[episode.key])
            for episode in manifest.episodes
            if episode.key in scored
        ],
    )


def _environment(manifest: RunManifest, result: RunResult) -> Iterator[tuple[str, Any]]:
    for launch in manifest.launches:
        yield from _flatten({"environment": launch.get("environment")})
        yield from (("environment.renderer", name) for name in launch.get("renderers", ()))
        for checks in launch.get("motion_checks", ()):
            yield from _flatten({"motion": {key: checks.get(key) for key in _MOTION_KEYS}})
    for server in result.served_by:
        yield from _flatten({"served_by": {key: server.get(key) for key in ("model", "provider", "fingerprint")}})


def _release_rollout(folder: Path, metrics: EpisodeMetrics) -> ScoredRollout:
    row = metrics.get("episode") or {}
    try:
        episode = f"{row['scene_id']}_ep{row['episode_id']}_{row['object_category']}"
    except KeyError as error:
        raise InputError(f"metrics {folder / 'metrics.json'}: episode.{error.args[0]}: missing") from None
    return ScoredRollout(episode, index if isinstance(index := row.get("rollout_index"), int) else 0, folder, metrics)


def _release_settings(folder: Path) -> dict[str, Any]:
    """The few settings that the release's replay manifest holds, under our names for them."""
    row: dict[str, Any] = {}
    with contextlib.suppress(InputError):
        row = read_object(folder / MANIFEST, "rollout")
    names = {"profile": "release.profile", "episode.max_steps": "max_steps"}
    return {
        names.get(name, f"release.values.{name}"): value
        for name, value in _flatten(row)
        if name in names or (name.startswith(("physics.", "rendering.")) and not name.endswith(_VIDEO_ONLY))
    }


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, value


@dataclass(frozen=True)
class Arm:
    name: str
    runs: list[ComparedRun]

    @cached_property
    def episodes(self) -> dict[str, dict[Repeat, ScoredRollout]]:
        found: dict[str, dict[Repeat, ScoredRollout]] = defaultdict(dict)
        for run in self.runs:
            for scored in run.rollouts:
                copies = sum(repeat[:2] == (run.seed, scored.rollout) for repeat in found[scored.episode])
                found[scored.episode][run.seed, scored.rollout, copies] = scored
        return dict(found)


def load_arms(folders: Sequence[Path]) -> list[Arm]:
    """Each folder is a run, a folder of runs, or the release's output. The arms keep the order given."""
    given: list[list[ComparedRun]] = []
    for folder in folders:
        found = load_all(folder)
        if isinstance(found, list):  # skip runs already named, which is how a user picks a sweep's baseline
            known = {run.result.output.resolve() for runs in given for run in runs}
            new = [result for result in in_sweep_order(folder, found) if result.output.resolve() not in known]
            given.append([*map(read_compared_run, new)])
        else:
            given.append([read_compared_run(found)])
    common_analysis([run.result for runs in given for run in runs])
    groups = _pool_seeds([run for runs in given for run in runs])
    if len(groups) == 1:  # then the seeds are what the user wants compared
        groups = [runs for runs in given if runs]
    return [*map(Arm, _arm_names(groups), groups)]


def in_sweep_order(folder: Path, results: Sequence[RunResult]) -> list[RunResult]:
    """The runs in a sweep's folder, or in one model's or cell's part of it, in the order of the sweep file.

    Runs that the sweep does not list come last. Without a recorded order, they all stay as they are.
    """
    folder, order = user_path(folder).resolve(), list[Path]()
    try:
        order = next(filter(None, map(read_sweep_order, [folder, *folder.parents[:2]])), [])
    except InputError as error:  # the file may be another program's, and the runs can be read without it
        _log.warning("%s; the runs are taken in alphabetical order", error)
    places = {run.resolve(): place for place, run in enumerate(order)}
    return sorted(results, key=lambda result: places.get(result.output.resolve(), len(order)))


def _pool_seeds(runs: list[ComparedRun]) -> list[list[ComparedRun]]:
    """Groups runs that differ only in seed. Sibling folders go first, since two checkpoints may share a model name."""
    groups = [[run] for run in runs]
    for anywhere in False, True:
        merged: list[list[ComparedRun]] = []
        for group in groups:
            near = (other for other in merged if anywhere or _folder(other).parent == _folder(group).parent)
            if match := next((other for other in near if _only_seeds_differ(other, group)), None):
                match += group
            else:
                merged.append(group)
        groups = merged
    return groups


def _only_seeds_differ(some: list[ComparedRun], others: list[ComparedRun]) -> bool:
    seeds = [run.seed for run in some + others]
    return None not in seeds and len(set(seeds)) == len(seeds) and some[0].settings == others[0].settings


def _folder(group: list[ComparedRun]) -> Path:
    return Path(os.path.abspath(group[0].result.output))  # noqa: PTH100 (a link keeps the name that it was given)


def _arm_names(groups: list[list[ComparedRun]]) -> list[str]:
    """The models' names if they tell the arms apart, or else their folders'."""
    models = [_folder(group).name if group[0].result.from_release else group[0].result.name for group in groups]
    folders = [*map(_folder, groups)]
    unseeded = [folder.parent if re.fullmatch(r"seed--?\d+", folder.name) else folder for folder in folders]
    if unseeded != folders and len({folder.name for folder in unseeded}) == 1:  # a sweep with only one setting
        unseeded = [folder.parent for folder in unseeded]
    for names in models, _relative_names(unseeded), _relative_names(folders):
        if len(set(names)) == len(names):
            return names
    return [f"{name} #{number}" for number, name in enumerate(names, 1)]


def _relative_names(folders: list[Path]) -> list[str]:
    root = os.path.commonpath([folder.parent for folder in folders])
    return [folder.relative_to(root).as_posix() for folder in folders]


# Settings and caveats


def differing_settings(arms: Sequence[Arm]) -> dict[str, Json]:
    """Each setting that differs, as {arm: value}. The release's output is left out where it does not record one."""
    known = {arm.name: _recorded_settings(arm) for arm in arms}
    ours = {arm.name for arm in arms if not arm.runs[0].result.from_release}
    found = {}
    for setting in dict.fromkeys(setting for settings in known.values() for setting in settings):
        values = {
            name: settings.get(setting) for name, settings in known.items() if name in ours or setting in settings
        }
        first, *others = values.values()
        if any(other != first for other in others):
            found[setting] = values
    return found


def _recorded_settings(arm: Arm) -> Json:
    """An arm's settings and environment. An entry that varied between runs or launches is a list of its values."""
    environment: dict[str, list[Any]] = {}
    for name, value in (pair for run in arm.runs for pair in run.environment):
        if value not in environment.setdefault(name, []):
            environment[name].append(value)
    found = {name: values[0] if len(values) == 1 else sorted(values, key=str) for name, values in environment.items()}
    seeds = {} if arm.runs[0].result.from_release else {"seed": sorted(run.seed or 0 for run in arm.runs)}
    return arm.runs[0].settings | found | seeds


def settings_table(settings: dict[str, Json], arms: list[str]) -> TitledTable:
    rows = [[name, *(_setting_text(own.get(arm, "unknown")) for arm in arms)] for name, own in settings.items()]
    if len(arms) > max(len(rows), 3):  # a table with more arms than settings is transposed
        return "Settings that differ", [*map(list, zip(["Arm", *arms], *rows, strict=True))]
    return "Settings that differ", [["Setting", *arms], *rows]


def _setting_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting_text, value))
    if isinstance(value, str):
        return value[:12] if re.fullmatch("[0-9a-f]{64}", value) else value
    return "unset" if value is None else json.dumps(value)


def caveats(arms: Sequence[Arm], pairs: Sequence[tuple[Arm, Arm]], settings: Iterable[str]) -> list[str]:
    """What a reader must know before trusting a comparison, in plain text. `settings` are those that differ."""
    arms_of: dict[str, list[str]] = defaultdict(list)
    for arm in arms:
        for caveat in dict.fromkeys(caveat for run in arm.runs for caveat in _run_caveats(run, len(arm.runs) > 1)):
            arms_of[caveat].append(arm.name)
    lines = [f"{'All' if len(names) == len(arms) else ', '.join(names)}: {text}." for text, names in arms_of.items()]
    if parts := [part for part in _BENCHMARK if any(name.partition(".")[0] == part for name in settings)]:
        lines.append(f"The arms differ in {', '.join(parts)}, so a difference need not be the agent's.")
    for arm, baseline in pairs:
        counts = len(arm.episodes), len(baseline.episodes)
        if (shared := len(arm.episodes.keys() & baseline.episodes.keys())) < max(counts):
            paired = f"only the {shared} in both are paired" if shared else "none is in both, so nothing is paired"
            sizes = f"{arm.name} has {counts[0]} and {baseline.name} has {counts[1]}"
            lines.append(f"The scored episodes differ: {sizes}; {paired}.")
    return lines


def _run_caveats(run: ComparedRun, pooled: bool) -> Iterator[str]:
    result, which = run.result, f"seed {run.seed} is " if pooled else ""
    if run.verdict:
        yield (
            f"{which}stopped early ({run.verdict.reason}), and scored on the first {run.verdict.length} episodes of "
            "the screening order; these intervals do not allow for that stop"
        )
    elif not run.rollouts:
        yield f"{which}without a scored episode" + (f" ({result.cause})" if result.cause else "")
    elif result.unfinished:
        missing = short_list([*result.unfinished], 2)
        yield f"{which}partial, without {missing}; short episodes finish first, which biases it"
    if result.damaged:
        yield (f"seed {run.seed} has " if pooled else "") + f"files {damage_sentence(result.damaged)}"
    if result.simulated:
        yield "replies came from the simulated provider"
    if result.mixed:
        yield f"{which}mixed, since the model changed during the run"
    if starts := result.health.get("fresh_starts"):
        whose = f"seed {run.seed} had " if pooled else ""
        yield f"{whose}{starts} fresh start{'s' * (starts > 1)}, each of which gave an episode a further try"
    if result.from_release:
        yield "written without a run.json, as by the release, so its model and most other settings are unknown"
        if fallbacks := result.health["planner_fallbacks"] + result.health["verifier_fallbacks"]:
            yield f"{fallbacks} fallbacks, which is how the release scores an outage"
    elif not result.comparable:
        yield f"not comparable with the paper ({', '.join(result.differences) or 'simulated replies'})"
