"""The rows of the tables `steps` and `episodes`. docs/export.md defines every column."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args, get_type_hints

from clawfleet.analysis.base import Json, RunResult, TaskAnalysis
from clawfleet.analysis.episodes import EpisodeRow, rate_scene_by_scene
from clawfleet.analysis.export.runs import (
    EPISODE_COLUMNS,
    RUN_COLUMNS,
    ColumnTypes,
    JournaledRun,
    episode_columns,
    is_success,
    read_finished,
    run_columns,
)
from clawfleet.engine.agent.decision import Decision
from clawfleet.engine.agent.parsers import rejects_proposal
from clawfleet.engine.metrics.score import box_distance, colliding_groups, select_floor
from clawfleet.engine.metrics.spend import cost_scores
from clawfleet.engine.records import Call, EpisodeLog, Move
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.world.interface import View

_POSE = ("x", "y", "z", "heading_deg", "distance_m")
_TOKENS = {"input_tokens": "input_tokens", "output_tokens": "visible_output_tokens"}
_TOKENS |= {"reasoning_tokens": "reasoning_tokens"}
_PLANNER_FIELDS = ("mid_level_progress_analysis", "mid_level_goal", "low_level_action_reasoning")

STEP_COLUMNS: ColumnTypes = {
    **RUN_COLUMNS,
    **EPISODE_COLUMNS,
    "step": int,
    **dict.fromkeys(("skill", "action", "proposed_action", "verdict", "route", "fallback", "early_end"), str),
    **dict.fromkeys(("visible_state", *_PLANNER_FIELDS, "verifier_reason"), str),
    **dict.fromkeys(("reply", "verifier_reply", "reasoning"), str),
    "target_pixels": int,
    **dict.fromkeys(_POSE, float),
    **{f"end_{name}": float for name in _POSE},
    "contacts": int,
    "collided": bool,
    **dict.fromkeys(("collided_parts", "touched_objects"), str),
    **dict.fromkeys(("calls", *_TOKENS), int),
    **dict.fromkeys(("model_s", "agent_s", "motion_s", "world_s"), float),
}
# `EpisodeRow` has `run` too, which keeps its place here. A hint such as `int | None` gives its first type.
EPISODE_ROW_COLUMNS: ColumnTypes = {
    **RUN_COLUMNS,
    **EPISODE_COLUMNS,
    **{name: (*get_args(hint), hint)[0] for name, hint in get_type_hints(EpisodeRow).items()},
}


def run_step_rows(run: JournaledRun) -> Iterator[Json]:
    for episode in run.episodes:
        if log := read_finished(run.output, episode):
            yield from step_rows(run, log)


def step_rows(run: JournaledRun, log: EpisodeLog) -> Iterator[Json]:
    """A row for each decision of a finished episode. A Stop moves nothing, so it ends where it began."""
    shared, views, spawn = run.columns | episode_columns(log), log.views, log.start.spawn
    floor, _ = select_floor(spawn.body_min_y, spawn.floor_hits, log.start.scoring.floor_select_epsilon_m)
    calls = defaultdict(list)
    for call in log.calls:
        calls[call.step].append(call)
    for step in log.steps:
        seen, move = views[step.step], step.move
        values = {
            **shared,
            "step": step.step,
            **_decision_columns(step.decision),
            **_call_columns(calls[step.step]),
            **_pose_columns(seen),
            **{f"end_{name}": value for name, value in _pose_columns(move.played.view if move else seen).items()},
            "agent_s": step.agent_s,
        }
        if log.start.metrics:  # otherwise the world reported neither contacts nor pixels
            values["target_pixels"] = seen.target_pixels
            values |= _contact_columns(move, floor, log.start.scoring.fixed_contact_min_height_m) if move else {}
        if move:
            values |= {"motion_s": move.motion_s, "world_s": move.world_s}
        yield _row(STEP_COLUMNS, values)


def _decision_columns(decision: Decision) -> Json:
    answers = {each.stage: each.response for each in decision.exchanges if isinstance(each.response, dict)}
    plan, review = answers.get("planner", {}), answers.get("verifier")
    return {
        "skill": decision.action.skill,
        "action": decision.action.action_name,
        "proposed_action": decision.proposed.action_name,
        "verdict": None if review is None else "replace" if rejects_proposal(review) else "accept",
        "route": decision.route,
        "fallback": decision.fallback,
        "early_end": decision.early_end,
        "visible_state": decision.visible_state,
        **{name: plan.get(name) for name in _PLANNER_FIELDS},
        "verifier_reason": (review or {}).get("reason"),
    }


def _call_columns(calls: Sequence[Call]) -> Json:
    """The texts are of each stage's last attempt, and the counts of all attempts."""
    replies = {call.stage == "verifier": call.reply for call in calls}
    reply, review = replies.get(False), replies.get(True)
    cost = cost_scores([(call.prompt_chars, call.reply) for call in calls], 1)
    tool_calls = [f"{call['name']}({call['arguments']})" for call in reply.tool_calls] if reply else []
    return {
        "reply": reply and "\n".join(filter(None, [reply.text, *tool_calls])),
        "verifier_reply": review and review.text,
        "reasoning": reply and reply.reasoning,
        "calls": len(calls),
        **{name: cost[key] for name, key in _TOKENS.items()},
        "model_s": math.fsum(call.reply.latency_s for call in calls),
    }


def _pose_columns(view: View) -> Json:
    distance = box_distance(view.body_points, view.target_boxes) if len(view.target_boxes) else None
    return dict(zip(_POSE, (*view.root, math.degrees(view.heading), distance), strict=True))


def _contact_columns(move: Move, floor: float, clearance: float) -> Json:
    contacts = move.played.contacts
    parts = colliding_groups(contacts, floor, clearance)
    return {
        "contacts": len(contacts),
        "collided": bool(parts),
        "collided_parts": ", ".join(sorted(parts)),
        "touched_objects": ", ".join(sorted({contact.other for contact in contacts} - {"stage"})),
    }


def episode_rows(
    result: RunResult, analysis: TaskAnalysis, release: Path | None = None, dataset: Path | None = None
) -> tuple[list[Json], list[str]]:
    """A row for each scored episode of any task, and notes on the values that could not be found."""
    if result.from_release:
        shared = dict.fromkeys(RUN_COLUMNS) | {"run": str(result.output)}
    else:
        shared = run_columns(result.output, read_manifest(result.output).settings)
    if result.task != "humanclaw":
        table = analysis.export([result])
        return [shared | {name: row.get(name) for name in table.columns} | shared for row in table.rows], []
    rows, notes = rate_scene_by_scene(result, release, dataset)
    values = (vars(row) | shared | {"success": is_success(result.episodes[row.key])} for row in rows)
    return [_row(EPISODE_ROW_COLUMNS, each) for each in values], notes


def _row(columns: ColumnTypes, values: Json) -> Json:
    return {name: typed(values.get(name), kind) for name, kind in columns.items()}


def typed(value: Any, kind: type) -> Any:
    """A value as its column holds it. A model may give any JSON where a text is asked for, or a lone surrogate."""
    if value is None:
        return None
    if kind is str:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return text.encode(errors="replace").decode()
    return None if kind is float and not math.isfinite(value) else kind(value)
