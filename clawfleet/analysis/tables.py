"""The paper's tables in Markdown, a row for each run, and what a reader must know about each row."""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any

from clawfleet.analysis.bottleneck import sentences
from clawfleet.analysis.run_result import RunResult

_SUCCESS, _GROUP = "high_level_success_percent.", "body_scene.collision_by_body_group_percent."
# title: {column: (place in the summary, decimals)}
_TABLES = {
    "Success (%)": {
        "Episodes": ("counts.episodes", 0),
        "FindSR": (_SUCCESS + "find_sr", 1),
        "GeoFindSR": (_SUCCESS + "geo_find_sr", 1),
        "NavSR@20cm": (_SUCCESS + "nav_sr_20cm", 1),
        "GeoNavSR@20cm": (_SUCCESS + "geo_nav_sr_20cm", 1),
        "NavSR@1m": (_SUCCESS + "nav_sr_1m", 1),
        "InteractSR": (_SUCCESS + "interact_sr", 1),
        "GeoInteractSR": (_SUCCESS + "geo_interact_sr", 1),
    },
    "Body and scene": {
        "Coll. %": ("body_scene.collision_step_percent", 1),
        "Hand/arm %": (_GROUP + "hand_arm", 1),
        "Torso %": (_GROUP + "torso", 1),
        "Leg %": (_GROUP + "leg", 1),
        "Head %": (_GROUP + "head", 1),
        "#Dtb": ("body_scene.disturbed_objects_per_episode", 2),
        "dDtb (m)": ("body_scene.disturbed_object_path_length_mean_m", 2),
    },
    "Motion and cost": {
        "Jerk (m/s^3)": ("action_quality.motion_jerk_m_s3", 1),
        "Steps": ("cost.average_steps", 1),
        "Input tokens/step": ("cost.input_tokens_per_step", 0),
        "Output tokens/step": ("cost.visible_output_tokens_per_step", 0),
    },
}
_HEALTH = {
    "planner_fallbacks": "planner fallbacks",
    "verifier_fallbacks": "verifier fallbacks",
    "broken_replies_read_as_stop": "broken replies read as Stop",
    "truncations": "truncations",
    "refusals": "refusals",
    "verifier_overrides": "verifier overrides",
    "faults_retried": "faults retried",
    "falls": "falls out of the world",
}
_OUTAGE = "The release scores an outage as a fallback: a blind walk (planner) or an unchecked action (verifier)."
_NAMED = 5  # unfinished episodes; --json has them all


def render(results: Sequence[RunResult]) -> str:
    scored = [result for result in results if result.summary]
    blocks = [_table(title, columns, scored) for title, columns in _TABLES.items()] if scored else []
    return "\n\n".join([*blocks, *map(_notes, results)])


def as_json(result: RunResult) -> dict[str, Any]:
    """The summary's keys, if any episode is scored, and all else under `run`."""
    rest = {key: value for key, value in vars(result).items() if key not in ("summary", "episodes")}
    return {**(result.summary or {}), "run": {"complete": result.complete, **rest, "output": str(result.output)}}


def _label(result: RunResult) -> str:
    name = re.sub(r"([\\|<>\[\]*`])", r"\\\1", "".join(c if c.isprintable() else " " for c in result.name))
    marks = [mark for mark, holds in (("simulated", result.simulated), ("partial", not result.complete)) if holds]
    return f"{name} ({', '.join(marks)})" if marks else name


def _table(title: str, columns: dict[str, tuple[str, int]], results: Sequence[RunResult]) -> str:
    rows = [["Agent", *columns]]
    rows += [[_label(result), *(_cell(result.summary, *column) for column in columns.values())] for result in results]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


def _cell(summary: Any, place: str, decimals: int) -> str:
    value = reduce(dict.__getitem__, place.split("."), summary)
    return "n/a" if value is None else f"{value:.{decimals}f}"


def _notes(result: RunResult) -> str:
    if result.planned is None:
        found = len(result.episodes) + len(result.unfinished)
        done = f"{len(result.episodes)} of {found} rollouts found are scored"
    else:
        done = f"{result.planned - len(result.unfinished)} of {result.planned} episodes finished"
    lines = [f"{_label(result)}: {done}, in {result.output}"]
    if result.unfinished:
        more = len(result.unfinished) - _NAMED
        names = ", ".join(list(result.unfinished)[:_NAMED]) + (f" and {more} more" if more > 0 else "")
        lines.append(f"- Incomplete: {result.cause}")
        lines.append(f"- Not scored: {names}. Short episodes finish first, so a partial score is biased.")
    if result.simulated:
        lines.append("- Replies came from the simulated provider, which never looks at the image.")
    if not result.comparable:
        verdict = "Not known to be comparable" if result.planned is None else "Not comparable"
        lines.append(f"- {verdict} with the paper: {', '.join(result.differences) or 'simulated replies'}.")
    elif result.complete:
        lines.append("- Comparable with the paper: its episodes, scenes, body, weights, prompts and settings.")
    if counts := [f"{words} {result.health[key]}" for key, words in _HEALTH.items() if result.health.get(key)]:
        lines.append(f"- In {result.health['steps']} steps: {', '.join(counts)}.")
    if result.planned is None and (result.health["planner_fallbacks"] or result.health["verifier_fallbacks"]):
        lines.append(f"- {_OUTAGE} Fallbacks that got no reply at all: {result.health['fallbacks_without_reply']}.")
    if unchecked := result.health.get("unchecked_steps"):
        lines.append(f"- Steps whose file is missing or damaged, and may hide a fallback: {unchecked}.")
    if result.timing:
        lines += [f"- {sentence}" for sentence in sentences(result.timing)]
    return "\n".join(lines)
