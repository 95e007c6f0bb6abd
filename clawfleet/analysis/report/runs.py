"""The runs of a report, and the sections that are the same for every task: warnings, cost, time and notes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from clawfleet.analysis import billing
from clawfleet.analysis.arms import Arm, ComparedRun, caveats, differing_settings, settings_table
from clawfleet.analysis.base import RunResult, run_marks
from clawfleet.analysis.billing import format_dollars
from clawfleet.analysis.report.content import Block, Cell, Label, Notes, Point, Scatter, Section, StackedBars, Table
from clawfleet.analysis.results import read_outcomes
from clawfleet.analysis.statistics import Interval
from clawfleet.analysis.tables import run_notes
from clawfleet.engine.agent.kinds import kind_of
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.utils.markup import unescape_markdown


class RunSpending(NamedTuple):
    label: Label
    rate: Interval | None  # None leaves the run out of the plots
    bill: Mapping[str, Any] | None  # as `billing.spend_as_json` returns it; None if no model was called
    episodes: int  # the number finished
    finished_bill: Mapping[str, Any] | None = None  # of the finished episodes, if some are unfinished


class EpisodeCost(NamedTuple):
    """The mean over a run's scored episodes."""

    dollars: float | None  # None if the price is unknown
    tokens: float | None


@dataclass(frozen=True)
class ReportRun:
    """A run under the report's name for it."""

    label: Label
    compared: ComparedRun

    @cached_property
    def result(self) -> RunResult:
        return replace(self.compared.result, name=self.label.name)

    @cached_property
    def judged(self) -> RunResult:
        return replace(self.compared.judged, name=self.label.name)

    @cached_property
    def arm(self) -> Arm:
        return Arm(self.label.name, [self.compared])


def report_runs(arms: Sequence[Arm]) -> list[ReportRun]:
    """Gives every run a unique name. Unlike `compare`, it keeps seeds apart, so that each can be viewed."""
    runs: dict[str, ComparedRun] = {}
    for arm in arms:
        for run in arm.runs:
            name = arm.name + (f", seed {run.seed}" if len(arm.runs) > 1 else "")
            if not any(run.result.output.samefile(other.result.output) for other in runs.values()):
                runs[f"{name} #{len(runs) + 1}" if name in runs else name] = run
    labels = [Label(name, index, run_marks(run.result)) for index, (name, run) in enumerate(runs.items())]
    return [*map(ReportRun, labels, runs.values())]


def report_warnings(runs: Sequence[ReportRun]) -> list[str]:
    arms = [run.arm for run in runs]
    ours = [run.compared.settings for run in runs if not run.result.from_release]
    differing = {name for settings in ours for name in settings if any(o.get(name) != settings[name] for o in ours)}
    lines = [line.replace("The arms differ", "The runs differ") for line in caveats(arms, [], differing)]
    if len({frozenset(arm.episodes) for arm in arms}) > 1:
        lines.append("The runs are not scored on the same episodes; the compare command pairs those that they share.")
    return lines


def common_sections(
    runs: Sequence[ReportRun], rates: Sequence[Interval | None], rate_name: str, noun: str, health: Sequence[Block] = ()
) -> list[Section]:
    """The last sections of every report. `rates` has each run's headline rate, and `noun` is an episode's name."""
    return [
        Section("Cost", [*cost_blocks([*map(_spending, runs, rates)], rate_name, noun), *_prefix_cache(runs)]),
        Section("Time", _time_blocks(runs)),
        Section("Health", [*health, *_note_blocks(runs)]),
    ]


def _note_blocks(runs: Sequence[ReportRun]) -> list[Block]:
    """The notes that `metrics` prints, and a table of the settings in which the runs differ."""
    notes = run_notes([run.result for run in runs])
    paragraphs = (unescape_markdown(text).split("\n- ") for text in notes)
    blocks: list[Block] = [Notes(heading.removesuffix(":"), lines, folded=True) for heading, *lines in paragraphs]
    if settings := differing_settings([run.arm for run in runs]):
        title, (columns, *rows) = settings_table(settings, [run.label.name for run in runs])
        blocks.insert(0, Table(title, columns, [(name, [*map(Cell, values)]) for name, *values in rows]))
    return blocks


def unfinished_values(cause: str | None) -> dict[str, str | None]:
    """An unfinished episode's values in the episode list."""
    return {"Status": "unfinished", "Unfinished because": cause}


def _spending(run: ReportRun, rate: Interval | None) -> RunSpending:
    rate = None if run.result.from_release or _is_unmetered(run.compared) else rate  # neither records a bill
    return RunSpending(run.label, rate, run.result.bill, len(run.judged.episodes), _finished_bill(run.compared))


def _is_unmetered(run: ComparedRun) -> bool:
    """Whether an outside agent made no call through the proxy. It may have used a model, so its cost is unknown."""
    return not run.result.bill and kind_of(run.settings.get("agent")).outside


def _finished_bill(run: ComparedRun) -> Mapping[str, Any] | None:
    """The bill of the scored episodes alone, if the run has others."""
    result = run.result
    if not (result.bill and result.unfinished):
        return None
    manifest = read_manifest(result.output)
    outcomes, price = read_outcomes(result.output, manifest), billing.recorded_price(result.output, manifest)
    tallies = [tally for key, outcome in outcomes.items() if key in run.judged.episodes for tally in outcome.tallies]
    return billing.spend_as_json(billing.price_tallies(tallies, price), price)


def episode_cost(run: ComparedRun) -> EpisodeCost:
    """The run must have a scored episode. The release's output has no bill, so its tokens come from its metrics."""
    count = len(run.rollouts)
    if run.result.from_release:
        costs = [rollout.metrics.get("cost") or {} for rollout in run.rollouts]
        keys = ("input_tokens", "visible_output_tokens", "reasoning_tokens")
        return EpisodeCost(None, sum(cost.get(key) or 0 for cost in costs for key in keys) / count)
    if _is_unmetered(run):
        return EpisodeCost(None, None)
    bill = _finished_bill(run) or run.result.bill
    dollars = _dollars(bill)
    return EpisodeCost(dollars and dollars / count, _tokens(bill) / count)


def cost_blocks(rows: Sequence[RunSpending], rate: str, noun: str = "episode") -> list[Block]:
    """Plots a rate against dollars where they are known, and against tokens if any run has no price."""
    if not any(row.bill for row in rows):
        return [Notes("Bill", ["No model call is recorded."])]
    dollars, tokens, unpriced = [], [], []
    for row in rows:
        if not row.rate or not row.episodes:
            continue
        bill = row.finished_bill or row.bill
        mean_tokens = _tokens(bill) / row.episodes
        tokens.append(Point(row.label, mean_tokens, f"{mean_tokens:,.0f} tokens", row.rate))
        if (total := _dollars(bill)) is None:
            unpriced.append(row.label.name)
        else:
            dollars.append(Point(row.label, total / row.episodes, format_dollars(total / row.episodes), row.rate))
    blocks: list[Block] = []
    cached = "Replies from the response cache count at what they would have cost."
    if any(point.x for point in dollars):
        blocks.append(Scatter(f"{rate} against dollars", f"Dollars per {noun}", f"{rate} (%)", dollars, cached, "$"))
    if unpriced or (not blocks and any(point.x for point in tokens)):
        note = f'No price is known for {", ".join(unpriced)}; "price" in a model config gives one.' if unpriced else ""
        blocks.append(Scatter(f"{rate} against tokens", f"Tokens per {noun}", f"{rate} (%)", tokens, note))
    columns = ["Run", "Dollars", "Calls", "Input tokens", "Output tokens"]
    return [*blocks, Table("Bill", columns, [(row.label, _bill_cells(row.bill)) for row in rows if row.bill])]


def _prefix_cache(runs: Sequence[ReportRun]) -> list[Table]:
    rows = []
    for run in (run for run in runs if not run.result.from_release):
        launches = reversed(read_manifest(run.result.output).launches)
        if found := next((launch["prefix_cache"] for launch in launches if launch.get("prefix_cache")), None):
            shares = (found.get(key) for key in ("hit_rate", "prompts_allow"))
            rows.append((run.label, [Cell("n/a" if share is None else f"{share:.1%}") for share in shares]))
    note = (
        "From the last launch that measured it. A hit rate far below what the prompts allow wastes the server's time."
    )
    return [Table("Prefix cache", ["Run", "Hit rate", "Prompts allow"], rows, note)] if rows else []


def _time_blocks(runs: Sequence[ReportRun]) -> list[Block]:
    """Where the time of each run's last launch went. Runs that shared a fleet have equal timings, and share a row."""
    launches: dict[str, tuple[list[Label], Mapping[str, Any]]] = {}
    for run in runs:
        if timing := run.judged.timing:
            shared = {key: value for key, value in timing.items() if key not in ("earlier", "prefix_cache")}
            launches.setdefault(repr(shared), ([], timing))[0].append(run.label)
    named = [
        (labels[0] if len(labels) == 1 else Label(f"{labels[0].name} and {len(labels) - 1} more"), timing)
        for labels, timing in launches.values()
    ]
    if not named:
        return []
    parts = ("model", "rate limit", "motion", "world", "journal", "agent")
    shares = [(label, [timing["shares"].get(part, 0) for part in parts]) for label, timing in named]
    note = "The last launch of each run. Runs that shared a fleet share a row."
    columns = ["Launch", "Start-up", "Running", "Steps/s", "Cores busy", "Bottleneck"]
    advice = " ".join(dict.fromkeys(f"For {t['bottleneck']}: {t['advice']}." for _, t in named))
    return [
        StackedBars("What episodes waited on", parts, shares, note),
        Table("Launches", columns, [(label, _launch_cells(timing)) for label, timing in named], advice),
    ]


def _dollars(bill: Mapping[str, Any] | None) -> float | None:
    """The cost, with cached replies at their price. None if the price is unknown."""
    if not bill:
        return 0.0
    parts = [bill["dollars"], bill["saved_by_response_cache"] if bill["reused_calls"] else 0]
    return None if None in parts else sum(parts)


def _tokens(bill: Mapping[str, Any] | None) -> int:
    return bill["input_tokens"] + bill["output_tokens"] + bill["reused_tokens"] if bill else 0


def _bill_cells(bill: Mapping[str, Any]) -> list[Cell]:
    dollars = "no price" if bill["dollars"] is None else format_dollars(bill["dollars"])
    return [Cell(dollars), *(Cell(f"{bill[key]:,}") for key in ("calls", "input_tokens", "output_tokens"))]


def _launch_cells(timing: Mapping[str, Any]) -> list[Cell]:
    seconds = [f"{timing[key]:,.0f} s" for key in ("startup_s", "playing_s")]
    figures = [f"{timing['steps_per_s']:.3g}", f"{timing['use']['cores']:.0%}"]
    return [Cell(text) for text in (*seconds, *figures, timing["bottleneck"])]
