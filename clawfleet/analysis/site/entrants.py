"""The runs of a report, each under a name of its own, and what is said of them whatever their task."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from clawfleet.analysis import bill
from clawfleet.analysis.arms import Arm
from clawfleet.analysis.caveats import caveats
from clawfleet.analysis.differences import differing_settings, settings_table
from clawfleet.analysis.intervals import Interval
from clawfleet.analysis.markup import plain
from clawfleet.analysis.notes import marks, notes
from clawfleet.analysis.plays import Run
from clawfleet.analysis.results import read_outcomes
from clawfleet.analysis.run_result import RunResult
from clawfleet.analysis.site.blocks import Block, Cell, Label, Notes, Table
from clawfleet.analysis.site.spending import Spending
from clawfleet.analysis.stopped import as_judged
from clawfleet.engine.store.manifest import read_manifest


@dataclass(frozen=True)
class Entrant:
    label: Label
    run: Run
    judged: RunResult  # what its scores are of

    def spending(self, rate: Interval | None) -> Spending:
        result, finished, scored = self.run.result, None, self.judged.episodes
        if result.bill and result.unfinished:
            manifest = read_manifest(result.output)
            outcomes, price = read_outcomes(result.output, manifest), bill.recorded_price(result.output, manifest)
            tallies = [tally for key, outcome in outcomes.items() if key in scored for tally in outcome.tallies]
            finished = bill.as_json(bill.priced(tallies, price), price)
        rate = rate if self.run.is_ours else None  # the release keeps no bill
        return Spending(self.label, rate, result.bill, len(scored), finished)


def entrants_of(arms: Sequence[Arm]) -> list[Entrant]:
    """Seeds are not pooled, as `compare` pools them: each has episodes of its own to look at."""
    runs: dict[str, Run] = {}
    for arm in arms:
        for run in arm.runs:
            name = arm.name + (f", seed {run.seed}" if len(arm.runs) > 1 else "")
            if not any(run.result.output.samefile(other.result.output) for other in runs.values()):
                runs[f"{name} #{len(runs) + 1}" if name in runs else name] = run
    return [
        Entrant(
            Label(name, at, marks(run.result, run.verdict)), run, replace(as_judged(run.result, run.verdict), name=name)
        )
        for at, (name, run) in enumerate(runs.items())
    ]


def warnings_of(entrants: Sequence[Entrant]) -> list[str]:
    arms = [Arm(entrant.label.name, [entrant.run]) for entrant in entrants]
    ours = [entrant.run.settings for entrant in entrants if entrant.run.is_ours]
    differing = {name for settings in ours for name in settings if any(o.get(name) != settings[name] for o in ours)}
    lines = [line.replace("The arms differ", "The runs differ") for line in caveats(arms, [], differing)]
    if len({frozenset(arm.episodes) for arm in arms}) > 1:
        lines.append("The runs are not scored on the same episodes; the compare command pairs those that they share.")
    return lines


def note_blocks(entrants: Sequence[Entrant]) -> list[Block]:
    results = [replace(entrant.run.result, name=entrant.label.name) for entrant in entrants]
    paragraphs = (plain(text).split("\n- ") for text in notes(results, [s.run.verdict for s in entrants]))
    blocks: list[Block] = [Notes(heading.removesuffix(":"), lines, folded=True) for heading, *lines in paragraphs]
    if settings := differing_settings([Arm(entrant.label.name, [entrant.run]) for entrant in entrants]):
        title, (columns, *rows) = settings_table(settings, [entrant.label.name for entrant in entrants])
        blocks.insert(0, Table(title, columns, [(name, [*map(Cell, values)]) for name, *values in rows]))
    return blocks
