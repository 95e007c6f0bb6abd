"""`react check`: tests that a set's labels are achievable, by executing the oracle's plan and two control plans."""

from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clawfleet.react.act.execute import ExecutionResult, simulate_plan
from clawfleet.react.plan import STAND_STILL, Plan
from clawfleet.react.scenes.simulation import read_layout, scene_workers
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
    """In the report, `succeeded` gives the number of scenes and each agent's successes, by label and then family."""
    counts: dict[str, dict[str, Counter[str]]] = {label: defaultdict(Counter) for label in ACTIONS}
    failures, count = {}, scenes.recipe.count
    progress(0, count)
    with scene_workers(count, serial) as pool:
        trials = pool.map_unordered(_try_agents, map(scenes.folder, scenes.ids))
        for done, (spec, results) in enumerate(trials, 1):
            label = spec.ground_truth.correct_action
            for row in (spec.task_family, ALL):
                counts[label][row].update(scenes=1, **{name: int(it.succeeded) for name, it in results.items()})
            if not results["oracle"].succeeded:
                failures[spec.scene_id] = {"label": label, **results["oracle"].model_dump()}
            progress(done, count)
    order = (*scenes.recipe.families, ALL)
    return {
        "succeeded": {label: {row: dict(rows[row]) for row in order if row in rows} for label, rows in counts.items()},
        "oracle_failures": dict(sorted(failures.items())),
        "note": _CAVEAT,
    }


def shortfalls(report: dict[str, Any], percent: float) -> list[str]:
    """The labels in whose scenes the oracle succeeds less than `percent` of the time."""
    totals = {label: rows[ALL] for label, rows in report["succeeded"].items() if rows}
    return [label for label, total in totals.items() if 100 * total["oracle"] < percent * total["scenes"]]


def format_report(report: dict[str, Any]) -> str:
    blocks = []
    for label, goal in _GOALS.items():
        if rows := report["succeeded"][label]:
            cells = [[row, *(str(totals[name]) for name in ("scenes", *AGENTS))] for row, totals in rows.items()]
            shares = ["%", "", *(f"{100 * rows[ALL][name] / rows[ALL]['scenes']:.1f}" for name in AGENTS)]
            blocks.append(markdown_table(goal, [["Family", "Scenes", *AGENTS], *cells, shares]))
    if failures := list(report["oracle_failures"]):
        blocks.append(f"The oracle failed in {short_list(failures)}.")
    return "\n\n".join([*blocks, _CAVEAT])


def _try_agents(folder: Path) -> tuple[Spec, dict[str, ExecutionResult]]:
    spec, layout = read_spec(folder), read_layout(folder)
    return spec, {name: simulate_plan(spec, layout, plan(spec)).result for name, plan in AGENTS.items()}
