"""Each comparison of the two sides of an episode, in the order of the protocol: so the first difference is a cause."""

import io
import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from scipy.spatial.transform import Rotation

from clawfleet.engine.metrics.score import as_released, score
from clawfleet.engine.motion.frames import ORIENTATION, MotionState
from clawfleet.engine.motion.manifest import FUTURE
from clawfleet.engine.store.trajectories import AFTER
from clawfleet.engine.world.readings import Poses
from clawfleet.verify.twin import Twin


class Reading(NamedTuple):
    stage: str
    step: int | None  # None for the whole episode
    gap: float  # 1 for things that are equal or not
    detail: str = ""


def readings(twin: Twin, folder: Path) -> Iterator[Reading]:
    """`folder` is the release's rollout."""
    log, theirs, before = twin.log, twin.theirs, twin.their_motion
    with np.load(folder / AFTER) as file:
        after = dict(file)
    yield Reading(
        "chunks", 0, _motion_gap(twin.first_pose[None], before["initial_xb_world_75"][None]), "the first pose"
    )
    yield Reading("chunks", 0, _state_gap(twin.first_state, theirs.states[0]), "the first history")
    requests = list(zip(log.calls, twin.requests, theirs.requests, strict=False))
    for step, (view, pixels) in enumerate(zip(log.views, theirs.target_pixels, strict=False)):
        for call, (prompt, png), (their_prompt, their_png) in requests:
            if call.step == step:
                yield Reading("images", step, *_image_gap(png, their_png))
                yield Reading("prompts", step, prompt != their_prompt, _parting(call.stage, prompt, their_prompt))
        yield _same("target pixels", step, "count", view.target_pixels, pixels)
        if step >= len(log.steps):
            break
        action, move = log.steps[step].decision.action, log.steps[step].move
        ours = [action.skill, action.cond, action.text] if move else "a Stop"
        yield _same("actions", step, "action", ours, _their_action(before, step))
        if move:
            made, (chunk, state) = twin.chunks[step], unrounded(move.chunk, move.state, theirs.roots[step + 1])
            yield Reading("chunks", step, _motion_gap(made.xb_world_75, chunk), "the chunk")
            yield Reading("chunks", step, _state_gap(made.state, state), "the history after it")
            yield from _pose_readings(step, move.played.poses, log.start.spawn.object_names, after)
    yield _same("prompts", None, "requests", len(twin.requests), len(theirs.requests))
    if twin.cut_short:
        yield Reading("actions", len(log.steps), 1, twin.cut_short)
        return
    trees = as_released(score(log)), json.loads((folder / "metrics.json").read_bytes())
    scores = [dict(_leaves(tree)) for tree in trees]
    for key in scores[0] | scores[1]:
        mine, other = (side.get(key, "nothing") for side in scores)
        if type(mine) is type(other) is float:
            yield Reading("figures", None, abs(mine - other), f"{key}: {mine} here, {other} in the release")
        else:
            yield _same("flags and counts", None, key, mine, other)


def _same(stage: str, step: int | None, name: str, ours: Any, theirs: Any) -> Reading:
    return Reading(stage, step, ours != theirs, f"{name}: {ours!r} here, {theirs!r} in the release")


def _their_action(before: dict[str, np.ndarray], step: int) -> Any:
    if step >= len(before["step_starts"]):
        return "a Stop"
    skill, cond, text = (str(before[f"step_action_{key}"][step]) for key in ("skill", "cond_json", "text"))
    return [skill, json.loads(cond), text]


def _parting(stage: str, ours: str, theirs: str) -> str:
    at = next((at for at, (a, b) in enumerate(zip_longest(ours, theirs)) if a != b), 0)
    return f"the {stage}'s, from character {at}: {ours[at:][:60]!r} here, {theirs[at:][:60]!r} in the release"


def _image_gap(*pngs: bytes) -> tuple[float, str]:
    ours, theirs = (np.asarray(Image.open(io.BytesIO(png)).convert("RGB"), int) for png in pngs)
    if ours.shape != theirs.shape:
        return 1, f"size {ours.shape[:2]} here, {theirs.shape[:2]} in the release"
    gaps = np.abs(ours - theirs).max(axis=-1)
    return float((gaps > 0).mean()), f"{np.count_nonzero(gaps):,} pixels, by up to {gaps.max()} of 255"


def _pose_readings(step: int, poses: Poses, names: tuple[str, ...], after: dict[str, np.ndarray]) -> Iterator[Reading]:
    frames = slice(step * FUTURE, (step + 1) * FUTURE)
    yield Reading("poses", step, _gap(poses.transl, after["transl"][frames]), "the body's position")
    for name, key in ("the body's rotation", "global_orient"), ("a joint", "body_pose"):
        yield Reading("poses", step, _angle(getattr(poses, key), after[key][frames]), name)
    for index, (name, their_name) in enumerate(zip_longest(names, after["object_names"].tolist())):
        if name != their_name:
            yield _same("poses", step, f"loose object {index}", name, their_name)
            return
        position, turn = (after[f"object_{index:03d}_{key}"][frames] for key in ("position", "rotation"))
        ours = poses.object_rotation[:, index]
        turn = turn * np.sign((turn * ours).sum(axis=1, keepdims=True))  # q and -q are one rotation
        yield Reading(
            "poses", step, _gap(np.hstack([poses.object_position[:, index], ours]), np.hstack([position, turn])), name
        )


def unrounded(
    chunk: np.ndarray, state: MotionState, roots: tuple[np.ndarray, np.ndarray] | None
) -> tuple[np.ndarray, MotionState]:
    """The release's chunk and state, with the root's rotations as it held them before it made vectors of them.

    It does that in float32, by an arc cosine, which errs by a milliradian or more when the body faces backwards.
    """
    if roots is None:
        return chunk, state
    in_world, in_history = map(Rotation.from_matrix, roots)
    frames, history = chunk.astype(float), state.history.astype(float)
    error = Rotation.from_rotvec(frames[:, ORIENTATION]).inv() * in_world
    frames[:, ORIENTATION] = in_world.as_rotvec()
    history[:, ORIENTATION] = (in_history * error[-len(history) :]).as_rotvec()  # it was made from those vectors
    return frames, replace(state, history=history)


def _state_gap(ours: MotionState, theirs: MotionState) -> float:
    gaps = [_gap(getattr(ours, name), getattr(theirs, name)) for name in ("rotation", "translation", "floor")]
    return float(np.max([*gaps, _motion_gap(ours.history, theirs.history)]))


def _motion_gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The root's rotation vector flips at a half turn, so it is compared as an angle."""
    rest = [np.delete(frames, ORIENTATION, axis=1) for frames in (ours, theirs)]
    return float(np.max([_gap(*rest), _angle(ours[:, ORIENTATION], theirs[:, ORIENTATION])]))


def _angle(*rotvecs: np.ndarray) -> float:
    if np.array_equal(rotvecs[0], rotvecs[1]):
        return 0.0
    ours, theirs = (Rotation.from_rotvec(each.reshape(-1, 3).astype(float)) for each in rotvecs)
    return float(np.max((ours.inv() * theirs).magnitude()))


def _gap(ours: Any, theirs: Any) -> float:
    return float(np.max(np.abs(np.subtract(ours, theirs, dtype=float))))


def _leaves(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        yield from _leaves(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]
