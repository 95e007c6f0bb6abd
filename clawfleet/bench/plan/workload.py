"""How long the episodes of a predicted run are, and how often they ask the model."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clawfleet.engine import workload
from clawfleet.engine.release.profile import MAX_STEPS
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import read_rollout, rollout_path
from clawfleet.errors import InputError

_MOST_CALLS = 10  # in a step: five attempts at each of two stages


@dataclass(frozen=True, kw_only=True)
class Course:
    """One episode."""

    scene: str
    steps: int
    moves: int  # one fewer, if it ends with a Stop
    calls: int


def assumed_courses(scenes: Sequence[str], max_steps: int, seed: int) -> list[Course]:
    """Drawn from the published workload."""
    rng, courses = random.Random(f"{seed}/courses"), []
    for scene in scenes:
        skills = workload.draw_episode(rng, max_steps)
        steps, moves = len(skills), len(skills) - (skills[-1] == workload.STOP)
        verified = sum(rng.random() < workload.VERIFIED_SHARE for _ in range(steps))
        courses.append(Course(scene=scene, steps=steps, moves=moves, calls=steps + verified))
    return courses


def courses_like(output: Path, scenes: Sequence[str]) -> list[Course]:
    """The run's episodes in their order, over and over. None of its times is read."""
    manifest, rows = read_manifest(output), []
    for episode in manifest.episodes:
        if not (outcome := read_rollout(output, episode, metrics=False)):
            raise InputError(
                f"--like {output}: {episode.key} is unfinished, and the short episodes alone would mislead"
            )
        steps, moves, calls = counts = [outcome.health.get(name, -1) for name in ("steps", "chunks", "calls")]
        whole = all(type(count) is int and count >= 0 for count in counts)
        if not (whole and 1 <= steps <= MAX_STEPS and moves <= steps and calls <= _MOST_CALLS * steps):
            raise InputError(f"--like {rollout_path(output, episode)}: health.json does not hold an episode's counts")
        rows.append({"steps": int(steps), "moves": int(moves), "calls": int(calls)})
    if not rows:
        raise InputError(f"--like {output}: the run has no episodes")
    return [Course(scene=scene, **rows[index % len(rows)]) for index, scene in enumerate(scenes)]
