"""A comparison in Markdown or LaTeX."""

import statistics
from collections.abc import Iterator

from clawfleet.analysis.comparison import Json
from clawfleet.analysis.differences import settings_table
from clawfleet.analysis.markup import Table, latex, latex_table, markdown, markdown_table
from clawfleet.analysis.rates import ONE_SCENE
from clawfleet.analysis.react.measures import DISTANCES, EXECUTION, OWN_CHOICES
from clawfleet.analysis.tasks import COLUMNS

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


def _tables(comparison: Json, every_step: bool) -> Iterator[Table]:
    for title, rows in _untitled(comparison, every_step):
        yield title + f". {OWN_CHOICES}" * (comparison["task"] == "react"), rows


def _untitled(comparison: Json, every_step: bool) -> Iterator[Table]:
    labels = {arm["name"]: _label(arm) for arm in comparison["arms"]}
    yield from _rates(comparison, labels)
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


def _stepless(title: str, rows: list[list[str]]) -> Table:
    title = title.replace("First diverging step", "Differing actions", 1).replace(": the earliest", ": the first")
    return title, [[row[0], *row[2:]] for row in rows]


def _label(arm: Json) -> str:
    words = [f"{len(arm['seeds'])} seeds"] * (len(arm["seeds"]) > 1) + arm["marks"]
    return arm["name"] + (f" ({', '.join(words)})" if words else "")


def _mark(interval: Json | None) -> str:
    return "^" if interval and interval["scenes"] == 1 else ""


def _rates(comparison: Json, labels: dict[str, str]) -> Iterator[Table]:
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


def _steps(pair: Json, most: int | None) -> Table | None:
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
