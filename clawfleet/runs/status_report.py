"""The status of a run or of several, as JSON and for a terminal."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from clawfleet.analysis.bill_report import money
from clawfleet.analysis.markup import markdown, markdown_table, printable
from clawfleet.analysis.notes import damage_sentence
from clawfleet.runs.status import STATES, Status

_COUNTS = ("planned", "done", "begun", "not_begun", "steps")
_USED = ("calls", "input_tokens", "output_tokens")


def together(folder: Path, runs: Sequence[Status]) -> dict[str, Any]:
    """`dollars` is None if any run's is."""
    first = min(runs, key=lambda run: (run.stopped_early, STATES.index(run.state)))
    bills = [run.bill for run in runs if run.bill]
    dollars = [bill["dollars"] for bill in bills]
    used = {key: sum(bill[key] for bill in bills) for key in _USED}
    return {
        "output": str(folder),
        "state": "complete" if first.stopped_early else first.state,
        **{key: sum(getattr(run, key) for run in runs) for key in _COUNTS},
        "last_advanced": max((run.last_advanced for run in runs if run.last_advanced), default=None),
        "bill": {"dollars": None if None in dollars else round(sum(dollars), 9), **used} if bills else None,
        "batches": [batch for run in runs for batch in run.batches],
        "next": first.next,
        "runs": [*map(asdict, runs)],
    }


def render(status: dict[str, Any]) -> str:
    """Of one run's fields, or of those that `together` gives."""
    counts = "{done:,} of {planned:,} done, {begun:,} begun, {not_begun:,} not begun".format_map(status)
    fields = {
        "run": status.get("name"),
        "shard": status.get("shard"),
        "state": _state(status),
        "cause": status.get("cause"),
        "episodes": counts,
        "steps": f"{status['steps']:,}",
        "last advanced": _when(status["last_advanced"]),
        "bill so far": _bill(status["bill"]),
        "pending batches": "; ".join(map(_batch, status["batches"])),
        "files": status.get("damaged") and damage_sentence(status["damaged"]),
        "next": status["next"],
    }
    lines = [printable(f"{name}: {value}") for name, value in fields.items() if value]
    return "\n".join([*_table(status), *lines])


def _table(status: dict[str, Any]) -> list[str]:
    if "runs" not in status:
        return []
    rows, causes = [["run", "state", "done", "begun", "not begun", "steps", "bill"]], []
    for run in status["runs"]:
        name = Path(run["output"]).relative_to(status["output"]).as_posix()
        counts = [f"{run[key]:,}" for key in _COUNTS[1:]]
        rows.append([markdown(name), _state(run), *counts, _dollars(run["bill"])])
        causes += [printable(f"{name}: {run['cause']}")] if run["cause"] else []
        causes += [printable(f"{name}: files {damage_sentence(run['damaged'])}")] if run["damaged"] else []
    return [markdown_table(printable(f"Runs in {status['output']}"), rows), "", *causes, *[""] * bool(causes)]


def _state(status: dict[str, Any]) -> str:
    return "stopped early" if status.get("stopped_early") else str(status["state"])


def _batch(batch: dict[str, Any]) -> str:
    return f"{batch['id'] or 'one not yet confirmed'}, {batch['requests']:,} requests, submitted {batch['submitted']}"


def _when(time: str | None) -> str:
    if not time:
        return "never"
    seconds = max(0.0, (datetime.now(timezone.utc) - datetime.fromisoformat(time)).total_seconds())
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next(((unit, size) for unit, size in units if seconds >= 2 * size), ("s", 1))
    return f"{time}, {seconds // size:.0f} {unit} ago"


def _dollars(bill: dict[str, Any] | None) -> str:
    return "nothing" if not bill else "price unknown" if bill["dollars"] is None else money(bill["dollars"])


def _bill(bill: dict[str, Any] | None) -> str:
    used = "; {input_tokens:,} input and {output_tokens:,} output tokens in {calls:,} calls"
    return _dollars(bill) + (used.format_map(bill) if bill else "")
