"""Whether a set's labels can be lived up to: the oracle acts each scene out, beside two plans that ignore it."""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

from clawfleet.react.act.execute import ExecutionResult, simulate_plan
from clawfleet.react.plan import STAND_STILL, Plan
from clawfleet.react.pool import spread
from clawfleet.react.scenes.simulation import read_layout
from clawfleet.react.scoring import BASELINE_PLANS
from clawfleet.react.spec import ACTIONS, CATCH, DODGE, NO_ACTION, SceneSet, Spec, read_spec
from clawfleet.utils.markup import markdown_table, short_list

AGENTS: dict[str, Callable[[Spec], Plan]] = {
    "oracle": BASELINE_PLANS["oracle"],
    "no-action": lambda spec: STAND_STILL,
    "always-dodge": BASELINE_PLANS["always-dodge"],
}
ALL = "all"

_GOALS = {CATCH: "Catch scenes: caught", DODGE: "Dodge scenes: got clear", NO_ACTION: "No-action scenes: stayed clear"}
_CAVEAT = "The scenes, the body and its limits are clawfleet's own. These figures are not comparable with the paper's."


def check_set(
    scenes: SceneSet, *, serial: bool = False, progress: Callable[[int, int], None] = lambda done, count: None
) -> dict[str, Any]:
    """`succeeded` has, by label and then by family, the number of scenes and each agent's successes."""
    tallies: dict[str, dict[str, Counter[str]]] = {label: defaultdict(Counter) for label in ACTIONS}
    failures, count = {}, scenes.recipe.count
    progress(0, count)
    with closing(spread(_trial, map(scenes.folder, scenes.ids), count, serial=serial)) as trials:
        for done, (spec, outcomes) in enumerate(trials, 1):
            label = spec.ground_truth.correct_action
            for row in (spec.task_family, ALL):
                tallies[label][row].update(scenes=1, **{name: int(it.succeeded) for name, it in outcomes.items()})
            if not outcomes["oracle"].succeeded:
                failures[spec.scene_id] = {"label": label, **outcomes["oracle"].model_dump()}
            progress(done, count)
    order = (*scenes.recipe.families, ALL)
    return {
        "succeeded": {label: {row: dict(rows[row]) for row in order if row in rows} for label, rows in tallies.items()},
        "oracle_failures": dict(sorted(failures.items())),
        "note": _CAVEAT,
    }


def shortfalls(checked: dict[str, Any], percent: float) -> list[str]:
    """The labels in whose scenes the oracle succeeds less often than that."""
    totals = {label: rows[ALL] for label, rows in checked["succeeded"].items() if rows}
    return [label for label, total in totals.items() if 100 * total["oracle"] < percent * total["scenes"]]


def render(checked: dict[str, Any]) -> str:
    blocks = []
    for label, goal in _GOALS.items():
        if rows := checked["succeeded"][label]:
            cells = [[row, *(str(tally[name]) for name in ("scenes", *AGENTS))] for row, tally in rows.items()]
            shares = ["%", "", *(f"{100 * rows[ALL][name] / rows[ALL]['scenes']:.1f}" for name in AGENTS)]
            blocks.append(markdown_table(goal, [["Family", "Scenes", *AGENTS], *cells, shares]))
    if failures := list(checked["oracle_failures"]):
        blocks.append(f"The oracle failed in {short_list(failures)}.")
    return "\n\n".join([*blocks, _CAVEAT])


def _trial(folder: Path) -> tuple[Spec, dict[str, ExecutionResult]]:
    spec, layout = read_spec(folder), read_layout(folder)
    return spec, {name: simulate_plan(spec, layout, plan(spec)).outcome for name, plan in AGENTS.items()}
