"""A comparison in Markdown or LaTeX."""

import json
import re
import statistics
from collections.abc import Iterator
from typing import Any

from clawfleet.analysis.comparison import Json
from clawfleet.analysis.markup import latex, latex_table, markdown, markdown_table
from clawfleet.analysis.rates import COLUMNS, ONE_SCENE

Table = tuple[str, list[list[str]]]  # title and rows, in plain text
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
    labels = {arm["name"]: _label(arm) for arm in comparison["arms"]}
    yield from _rates(comparison, labels)
    pairs = [pair for pair in comparison["pairs"] if pair["differences"]]
    for pair in pairs:
        rows = [["Metric", "Episodes", pair["arm"], pair["baseline"], "Difference", "Interval", "Clear"]]
        for rate, row in pair["differences"].items():
            figures = [str(row["episodes"]), f"{row['rate']:.1f}", f"{row['baseline_rate']:.1f}"]
            interval = f"{row['low']:+.1f} to {row['high']:+.1f}{_mark(row)}"
            rows.append([COLUMNS[rate], *figures, f"{row['estimate']:+.1f}", interval, "yes" if row["clear"] else "no"])
        yield f"{labels[pair['arm']]} minus {labels[pair['baseline']]}, in points", rows
    if settings := comparison["settings"]:
        yield _settings(settings, list(labels))
    for pair in pairs:
        if table := _steps(pair, None if every_step else max(3, _LISTED // len(pairs))):
            yield table


def _label(arm: Json) -> str:
    words = [f"{len(arm['seeds'])} seeds"] * (len(arm["seeds"]) > 1) + arm["marks"]
    return arm["name"] + (f" ({', '.join(words)})" if words else "")


def _mark(interval: Json) -> str:
    return "^" if interval["scenes"] == 1 else ""


def _rates(comparison: Json, labels: dict[str, str]) -> Iterator[Table]:
    head = ["Arm", "Episodes", *(COLUMNS[rate] for rate in comparison["metrics"])]
    rates, spreads = [head], [["Arm", "Repeats", *head[2:]]]
    for arm in comparison["arms"]:
        rows = [arm["rates"].get(rate) for rate in comparison["metrics"]]
        rates.append([labels[arm["name"]], str(arm["episodes"]), *(_cell("{estimate:.1f}", row) for row in rows)])
        if any(rows):
            rates.append(["", "", *(_cell("{low:.1f}-{high:.1f}", row) + (_mark(row) if row else "") for row in rows)])
        found = [row and row["spread"] for row in rows]
        if repeats := max(len(row["each"]) if row else 0 for row in found):
            spreads.append([arm["name"], str(repeats), *(_cell("{min:.1f}-{max:.1f}", row) for row in found)])
            spreads.append(["", "", *(_cell("sd {sd:.1f}", row) for row in found)])
    yield "Rates (%), each above its 95% interval", rates
    if len(spreads) > 1:
        yield "Spread between seeds and rollouts (%): lowest to highest, and standard deviation", spreads


def _cell(form: str, row: Json | None) -> str:
    return form.format_map(row) if row else "n/a"


def _settings(settings: dict[str, Json], arms: list[str]) -> Table:
    columns = [
        [name, *(_setting(values[arm]) if arm in values else "unknown" for arm in arms)]
        for name, values in settings.items()
    ]
    # Whichever are more go down the page.
    rows = (
        [["Setting", *arms], *columns]
        if len(arms) <= max(len(columns), 3)
        else [*map(list, zip(["Arm", *arms], *columns, strict=True))]
    )
    return "Settings that differ", rows


def _setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting, value))
    if isinstance(value, str):
        return value[:12] if re.fullmatch("[0-9a-f]{64}", value) else value
    return "unset" if value is None else json.dumps(value)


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
    if count := comparison["comparisons"]:
        corrected = f"hold together for all {count} comparisons (Bonferroni) at" if count > 1 else "hold at"
        yield (
            f"Differences are paired by episode. Their intervals are clustered by scene, and {corrected} 95%. "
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
                + (f", at the median from step {statistics.median_low(steps)}" if steps else "")
                + (f"; the actions of {lost} more could not be read." if lost else ".")
            )
    yield from comparison["notes"]
