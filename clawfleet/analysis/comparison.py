"""Paired differences between arms, as the object that `clawfleet compare --json` prints.

A comparison in Markdown or LaTeX.
"""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any

from clawfleet.analysis.arms import Arm, caveats, differing_settings, divergences, settings_table
from clawfleet.analysis.base import run_marks, scene_of
from clawfleet.analysis.humanclaw import episode_value
from clawfleet.analysis.react.results import DISTANCES, EXECUTION, OWN_CHOICES, as_baseline
from clawfleet.analysis.react.results import measure_interval as interval_of
from clawfleet.analysis.results import COLUMNS
from clawfleet.analysis.statistics import ALPHA, ONE_SCENE, Interval, difference_interval, mean_interval, rate_interval
from clawfleet.errors import InputError
from clawfleet.react.spec import BASELINES
from clawfleet.utils.markup import TitledTable, latex, latex_table, markdown, markdown_table

Json = dict[str, Any]
Means = dict[str, tuple[float, str]]  # episode: its mean over seeds and rollouts, and its scene


def compare(arms: Sequence[Arm], rates: Sequence[str], all_pairs: bool = False) -> Json:
    """Each arm against the first that has a score, or against every one before it."""
    scored = [arm for arm in arms if arm.episodes]
    if not scored:
        raise InputError(f"run {arms[0].runs[0].result.output}: no episode is scored, here or in any other run given")
    if sum(len(arm.runs) for arm in arms) == 1:
        raise InputError(f"run {arms[0].runs[0].result.output}: there is nothing to compare it with; name a second run")
    means = {arm.name: {rate: _means(arm, rate) for rate in rates} for arm in arms}
    pairs = [(arm, first) for first, arm in combinations(scored, 2) if all_pairs or first is scored[0]]
    shared = [{rate: _shared(means[a.name][rate], means[b.name][rate]) for rate in rates} for a, b in pairs]
    count = sum(bool(rows) for pair in shared for rows in pair.values())
    settings = differing_settings(arms)
    return {
        "task": arms[0].runs[0].result.task,
        "confidence": 1 - ALPHA,
        "comparisons": count,
        "metrics": list(rates),
        "arms": [_arm(arm, means[arm.name]) for arm in arms],
        "baselines": [_baseline(scored[0], name, rates) for name in _baselines(arms)],
        "pairs": [
            {
                "arm": arm.name,
                "baseline": baseline.name,
                "only_in_arm": sorted(arm.episodes.keys() - baseline.episodes.keys()),
                "only_in_baseline": sorted(baseline.episodes.keys() - arm.episodes.keys()),
                "differences": {rate: _difference(rate, rows, ALPHA / count) for rate, rows in pair.items() if rows},
                "divergences": divergences(arm, baseline),
            }
            for (arm, baseline), pair in zip(pairs, shared, strict=True)
        ],
        "settings": settings,
        "notes": caveats(arms, pairs, settings),
    }


def _means(arm: Arm, rate: str) -> Means:
    found = {}
    for episode, plays in sorted(arm.episodes.items()):
        if values := [x for play in plays.values() if (x := episode_value(play.metrics, rate)) is not None]:
            found[episode] = statistics.fmean(values), scene_of(next(iter(plays.values())).metrics)
    return found


def _shared(own: Means, other: Means) -> list[tuple[float, float, str]]:
    return [(x, other[episode][0], scene) for episode, (x, scene) in own.items() if episode in other]


def _difference(rate: str, rows: list[tuple[float, float, str]], alpha: float) -> Json:
    own, other, scenes = zip(*rows, strict=True)
    gaps = [x - y for x, y, _ in rows]
    interval = mean_interval(gaps, alpha) if rate in DISTANCES else difference_interval(gaps, scenes, alpha)
    rates = {"rate": _scale(rate) * statistics.fmean(own), "baseline_rate": _scale(rate) * statistics.fmean(other)}
    return {**rates, **_fields(interval), "clear": interval.low > 0 or interval.high < 0}


def _scale(rate: str) -> int:
    return 1 if rate in DISTANCES else 100


def _rate(rate: str, rows: Iterable[tuple[float, str]]) -> Json:
    values, scenes = zip(*rows, strict=True)
    return _fields(interval_of(rate, values) if rate in DISTANCES else rate_interval(values, scenes))


def _fields(interval: Interval) -> Json:
    return interval._asdict() | ({} if math.isfinite(interval.high) else dict.fromkeys(("low", "high")))


def _baselines(arms: Sequence[Arm]) -> list[str]:
    """ReactHuman's, less those that are arms."""
    agents = {arm.runs[0].settings.get("agent") for arm in arms}
    return [name for name in BASELINES if name not in agents and arms[0].runs[0].result.task == "react"]


def _baseline(arm: Arm, name: str, rates: Sequence[str]) -> Json:
    """On this arm's scenes."""
    scenes = [as_baseline(next(iter(plays.values())).metrics, name) for plays in arm.episodes.values()]
    rows = {
        rate: [(x, scene_of(row)) for row in scenes if (x := episode_value(row, rate)) is not None] for rate in rates
    }
    found = {rate: _rate(rate, own) | {"spread": None} for rate, own in rows.items() if own}
    return {"name": name, "scenes_of": arm.name, "episodes": len(scenes), "rates": found}


def _arm(arm: Arm, means: dict[str, Means]) -> Json:
    rates = {rate: _rate(rate, rows.values()) | {"spread": _spread(arm, rate)} for rate, rows in means.items() if rows}
    return {
        "name": arm.name,
        "runs": [str(run.result.output) for run in arm.runs],
        "seeds": [run.seed for run in arm.runs],
        "marks": list(dict.fromkeys(mark for run in arm.runs for mark in run_marks(run.result, run.verdict))),
        "comparable": all(run.result.comparable for run in arm.runs),
        "episodes": len(arm.episodes),
        "rates": rates,
    }


def _spread(arm: Arm, rate: str) -> Json | None:
    """Between seeds and rollouts, over the episodes that all of them have."""
    repeats = sorted({repeat for plays in arm.episodes.values() for repeat in plays})
    whole = (plays for plays in arm.episodes.values() if len(plays) == len(repeats))
    rows = [
        row for plays in whole if None not in (row := [episode_value(plays[each].metrics, rate) for each in repeats])
    ]
    if len(repeats) < 2 or not rows:
        return None
    rates = [_scale(rate) * statistics.fmean(column) for column in zip(*rows, strict=True)]
    each = [{"seed": seed, "rollout": rollout, "rate": x} for (seed, rollout, _), x in zip(repeats, rates, strict=True)]
    return {"episodes": len(rows), "min": min(rates), "max": max(rates), "sd": statistics.stdev(rates), "each": each}


_LISTED = 40  # first diverging steps, over all pairs


def as_markdown(comparison: Json, every_step: bool) -> str:
    tables = [
        markdown_table(markdown(title), [[*map(markdown, row)] for row in rows])
        for title, rows in _tables(comparison, every_step)
    ]
    return "\n\n".join([*tables, "\n".join(f"- {markdown(note)}" for note in _notes(comparison))]).rstrip()


def as_latex(comparison: Json, every_step: bool) -> str:
    tables = [
        latex_table(latex(title), [[*map(latex, row)] for row in rows])
        for title, rows in _tables(comparison, every_step)
    ]
    return "\n\n".join([r"% Needs \usepackage{graphicx}.", *tables, *map(latex, _notes(comparison))])


def _tables(comparison: Json, every_step: bool) -> Iterator[TitledTable]:
    for title, rows in _untitled(comparison, every_step):
        yield title + f". {OWN_CHOICES}" * (comparison["task"] == "react"), rows


def _untitled(comparison: Json, every_step: bool) -> Iterator[TitledTable]:
    labels = {arm["name"]: _label(arm) for arm in comparison["arms"]}
    yield from _rate_tables(comparison, labels)
    pairs = [pair for pair in comparison["pairs"] if pair["differences"]]
    for pair in pairs:
        rows = [["Metric", "Episodes", pair["arm"], pair["baseline"], "Difference", "Interval", "Clear"]]
        for rate, row in pair["differences"].items():
            forms = ("{rate:#}", "{baseline_rate:#}", "{estimate:+#}", "{low:+#} to {high:+#}" + _mark(row))
            figures = [_cell(form, rate, row) for form in forms]
            rows.append([COLUMNS[rate], str(row["episodes"]), *figures, "yes" if row["clear"] else "no"])
        unit = "points or metres" if DISTANCES.keys() & pair["differences"].keys() else "points"
        yield f"{labels[pair['arm']]} minus {labels[pair['baseline']]}, in {unit}", rows
    if settings := comparison["settings"]:
        yield settings_table(settings, list(labels))
    for pair in pairs:
        if table := _steps(pair, None if every_step else max(3, _LISTED // len(pairs))):
            yield table if comparison["task"] == "humanclaw" else _stepless(*table)


def _stepless(title: str, rows: list[list[str]]) -> TitledTable:
    title = title.replace("First diverging step", "Differing actions", 1).replace(": the earliest", ": the first")
    return title, [[row[0], *row[2:]] for row in rows]


def _label(arm: Json) -> str:
    words = [f"{len(arm['seeds'])} seeds"] * (len(arm["seeds"]) > 1) + arm["marks"]
    return arm["name"] + (f" ({', '.join(words)})" if words else "")


def _mark(interval: Json | None) -> str:
    return "^" if interval and interval["scenes"] == 1 else ""


def _rate_tables(comparison: Json, labels: dict[str, str]) -> Iterator[TitledTable]:
    measured = {rate for arm in comparison["arms"] for rate, row in arm["rates"].items() if row}
    metrics = [rate for rate in comparison["metrics"] if rate in measured or rate not in EXECUTION]
    head = ["Arm", "Episodes", *(COLUMNS[rate] for rate in metrics)]
    rates, spreads = [head], [["Arm", "Repeats", *head[2:]]]
    for arm in comparison["arms"] + comparison["baselines"]:
        label = f"{arm['name']} (on the scenes of {arm['scenes_of']})" if "scenes_of" in arm else labels[arm["name"]]
        rows = {rate: arm["rates"].get(rate) for rate in metrics}
        rates.append([label, str(arm["episodes"]), *(_cell("{estimate:#}", *row) for row in rows.items())])
        if any(rows.values()):
            rates.append(["", "", *(_cell("{low:#}-{high:#}" + _mark(row), rate, row) for rate, row in rows.items())])
        found = {rate: row and row["spread"] for rate, row in rows.items()}
        if repeats := max(len(row["each"]) if row else 0 for row in found.values()):
            spreads.append([arm["name"], str(repeats), *(_cell("{min:#}-{max:#}", *row) for row in found.items())])
            spreads.append(["", "", *(_cell("sd {sd:#}", *row) for row in found.items())])
    yield f"Rates (%){' and distances' * bool(DISTANCES.keys() & metrics)}, each above its 95% interval", rates
    if len(spreads) > 1:
        yield "Spread between seeds and rollouts (%): lowest to highest, and standard deviation", spreads


def _cell(form: str, rate: str, row: Json | None) -> str:
    """A # in `form` stands for the decimals. The distance in one scene has no bounds."""
    if not row or ("low" in form and row["low"] is None):
        return "n/a"
    return form.replace("#", ".2f" if rate in DISTANCES else ".1f").format_map(row)


def _steps(pair: Json, most: int | None) -> TitledTable | None:
    rows = sorted((row for row in pair["divergences"] if row["status"] == "diverged"), key=lambda row: row["step"])
    several = [key for key in ("seed", "rollout") if len({row[key] for row in pair["divergences"]} - {None}) > 1]
    table = [["Episode", "Step", pair["arm"], pair["baseline"]]]
    for row in rows[:most]:
        name = ", ".join([row["episode"], *(f"{key} {row[key]}" for key in several if row[key] is not None)])
        table.append([name, str(row["step"]), *(row[key] or "out of steps" for key in ("action", "baseline_action"))])
    cut = f": the earliest {most} of {len(rows)} (--all-steps lists all)" if len(rows) >= len(table) else ""
    return (f"First diverging step of {pair['arm']} and {pair['baseline']}{cut}", table) if rows else None


def _notes(comparison: Json) -> Iterator[str]:
    stepped = comparison["task"] == "humanclaw"
    if count := comparison["comparisons"]:
        clustered = "are clustered by scene, and " * stepped
        corrected = f"hold together for all {count} comparisons (Bonferroni) at" if count > 1 else "hold at"
        yield (
            f"Differences are paired by episode. Their intervals {clustered}{corrected} 95%. "
            "A difference is clear if its interval leaves out 0."
        )
    intervals = [row for arm in comparison["arms"] for row in arm["rates"].values()]
    if any(map(_mark, intervals + [row for pair in comparison["pairs"] for row in pair["differences"].values()])):
        yield ONE_SCENE
    if comparison["pairs"] and not comparison["settings"]:
        yield "No recorded setting differs."
    for pair in comparison["pairs"]:
        if rows := pair["divergences"]:
            steps = [row["step"] for row in rows if row["status"] == "diverged"]
            lost = sum(row["status"] == "unreadable" for row in rows)
            yield (
                f"{pair['arm']} and {pair['baseline']} acted differently in {len(steps)} of {len(rows) - lost} rollouts"
                + (f", at the median from step {statistics.median_low(steps)}" if steps and stepped else "")
                + (f"; the actions of {lost} more could not be read." if lost else ".")
            )
    yield from comparison["notes"]
