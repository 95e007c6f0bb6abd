"""Success against money, and where the time went, for any task that runs on the fleet.

The runs of a report, each under a name of its own, and what is said of them whatever their task.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from clawfleet.analysis import billing
from clawfleet.analysis.arms import Arm, ComparedRun, caveats, differing_settings, settings_table
from clawfleet.analysis.base import RunResult, run_marks
from clawfleet.analysis.billing import format_dollars
from clawfleet.analysis.report.content import Block, Cell, Label, Notes, Point, Scatter, Stack, Table
from clawfleet.analysis.results import TASK_ANALYSES, read_outcomes
from clawfleet.analysis.statistics import Interval
from clawfleet.analysis.tables import run_notes
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.utils.markup import unescape_markdown


class RunSpending(NamedTuple):
    label: Label
    rate: Interval | None
    bill: Mapping[str, Any] | None  # as `bill.as_json` gives it; None if no model was called
    episodes: int  # those finished
    finished_bill: Mapping[str, Any] | None = None  # theirs alone, if others have cost something too


def cost_blocks(rows: Sequence[RunSpending], rate: str, noun: str = "episode") -> list[Block]:
    """Against dollars where they are known, and against tokens if some run has no price."""
    scored = [(row._replace(bill=row.finished_bill or row.bill), row.rate) for row in rows if row.rate and row.episodes]
    dollars = [
        Point(row.label, total / row.episodes, format_dollars(total / row.episodes), interval)
        for row, interval in scored
        if (total := _dollars(row.bill)) is not None
    ]
    tokens = [
        Point(row.label, each := _tokens(row.bill) / row.episodes, f"{each:,.0f} tokens", interval)
        for row, interval in scored
    ]
    blocks: list[Block] = []
    cached = "Replies from the response cache count at what they would have cost."
    if any(point.x for point in dollars):
        blocks.append(Scatter(f"{rate} against dollars", f"Dollars per {noun}", f"{rate} (%)", dollars, cached, "$"))
    if len(dollars) < len(tokens) or (not blocks and any(point.x for point in tokens)):
        unpriced = ", ".join(row.label.name for row, _ in scored if _dollars(row.bill) is None)
        note = f'No price is known for {unpriced}; "price" in a model config gives one.' if unpriced else ""
        blocks.append(Scatter(f"{rate} against tokens", f"Tokens per {noun}", f"{rate} (%)", tokens, note))
    if not any(row.bill for row in rows):
        return [Notes("Bill", ["No model call is recorded."])]
    columns = ["Run", "Dollars", "Calls", "Input tokens", "Output tokens"]
    return [*blocks, Table("Bill", columns, [(row.label, _bill(row.bill)) for row in rows if row.bill])]


def time_blocks(rows: Sequence[tuple[Label, Mapping[str, Any] | None]]) -> list[Block]:
    """Each row has the `timing` of its last launch. Runs that shared a fleet have the same, and share a row."""
    launches: dict[str, tuple[list[Label], Mapping[str, Any]]] = {}
    for label, timing in rows:
        if timing:
            launches.setdefault(repr(timing), ([], timing))[0].append(label)
    named = [
        (labels[0] if len(labels) == 1 else Label(f"{labels[0].name} and {len(labels) - 1} more"), timing)
        for labels, timing in launches.values()
    ]
    if not named:
        return []
    parts = ("model", "rate limit", "motion", "world", "journal", "agent")
    shares = [(label, [timing["shares"].get(part, 0) for part in parts]) for label, timing in named]
    note = "The last launch of each run. Runs that shared a fleet share a row."
    columns = ["Launch", "Start-up", "Playing", "Steps/s", "Cores busy", "Bottleneck"]
    advice = " ".join(dict.fromkeys(f"For {t['bottleneck']}: {t['advice']}." for _, t in named))
    return [
        Stack("What episodes waited on", parts, shares, note),
        Table("Launches", columns, [(label, _launch(timing)) for label, timing in named], advice),
    ]


def _dollars(bill: Mapping[str, Any] | None) -> float | None:
    if not bill:
        return 0.0
    parts = [bill["dollars"], bill["saved_by_response_cache"] if bill["reused_calls"] else 0]
    return None if None in parts else sum(parts)


def _tokens(bill: Mapping[str, Any] | None) -> int:
    return bill["input_tokens"] + bill["output_tokens"] + bill["reused_tokens"] if bill else 0


def _bill(bill: Mapping[str, Any]) -> list[Cell]:
    dollars = "no price" if bill["dollars"] is None else format_dollars(bill["dollars"])
    return [Cell(dollars), *(Cell(f"{bill[key]:,}") for key in ("calls", "input_tokens", "output_tokens"))]


def _launch(timing: Mapping[str, Any]) -> list[Cell]:
    seconds = [f"{timing[key]:,.0f} s" for key in ("startup_s", "playing_s")]
    return [
        *map(Cell, [*seconds, f"{timing['steps_per_s']:.3g}", f"{timing['use']['cores']:.0%}", timing["bottleneck"]])
    ]


@dataclass(frozen=True)
class ReportRun:
    label: Label
    run: ComparedRun
    judged: RunResult  # what its scores are of

    def spending(self, rate: Interval | None) -> RunSpending:
        result, finished, scored = self.run.result, None, self.judged.episodes
        if result.bill and result.unfinished:
            manifest = read_manifest(result.output)
            outcomes, price = read_outcomes(result.output, manifest), billing.recorded_price(result.output, manifest)
            tallies = [tally for key, outcome in outcomes.items() if key in scored for tally in outcome.tallies]
            finished = billing.spend_as_json(billing.price_tallies(tallies, price), price)
        rate = rate if self.run.is_ours else None  # the release keeps no bill
        return RunSpending(self.label, rate, result.bill, len(scored), finished)


def report_runs(arms: Sequence[Arm]) -> list[ReportRun]:
    """Seeds are not pooled, as `compare` pools them: each has episodes of its own to look at."""
    runs: dict[str, ComparedRun] = {}
    for arm in arms:
        for run in arm.runs:
            name = arm.name + (f", seed {run.seed}" if len(arm.runs) > 1 else "")
            if not any(run.result.output.samefile(other.result.output) for other in runs.values()):
                runs[f"{name} #{len(runs) + 1}" if name in runs else name] = run
    return [
        ReportRun(
            Label(name, at, run_marks(run.result)),
            run,
            replace(TASK_ANALYSES[run.result.task].judged(run.result), name=name),
        )
        for at, (name, run) in enumerate(runs.items())
    ]


def report_warnings(entrants: Sequence[ReportRun]) -> list[str]:
    arms = [Arm(entrant.label.name, [entrant.run]) for entrant in entrants]
    ours = [entrant.run.settings for entrant in entrants if entrant.run.is_ours]
    differing = {name for settings in ours for name in settings if any(o.get(name) != settings[name] for o in ours)}
    lines = [line.replace("The arms differ", "The runs differ") for line in caveats(arms, [], differing)]
    if len({frozenset(arm.episodes) for arm in arms}) > 1:
        lines.append("The runs are not scored on the same episodes; the compare command pairs those that they share.")
    return lines


def note_blocks(entrants: Sequence[ReportRun]) -> list[Block]:
    results = [replace(entrant.run.result, name=entrant.label.name) for entrant in entrants]
    paragraphs = (unescape_markdown(text).split("\n- ") for text in run_notes(results))
    blocks: list[Block] = [Notes(heading.removesuffix(":"), lines, folded=True) for heading, *lines in paragraphs]
    if settings := differing_settings([Arm(entrant.label.name, [entrant.run]) for entrant in entrants]):
        title, (columns, *rows) = settings_table(settings, [entrant.label.name for entrant in entrants])
        blocks.insert(0, Table(title, columns, [(name, [*map(Cell, values)]) for name, *values in rows]))
    return blocks
