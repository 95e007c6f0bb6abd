"""`clawfleet compare --figures`: success against cost, by difficulty and by category, and the root causes."""

import textwrap
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clawfleet.analysis.arms import Arm
from clawfleet.analysis.base import Json
from clawfleet.analysis.causes import CAUSES, RECONSTRUCTION, TIERS
from clawfleet.analysis.comparison import Comparison
from clawfleet.analysis.comparison_tables import arm_label, comparability_sentence
from clawfleet.analysis.episodes import UNRATED, EpisodeRow, analyse, analysis_notes
from clawfleet.analysis.humanclaw import HUMANCLAW
from clawfleet.analysis.protocols import protocol_sentence
from clawfleet.analysis.report.runs import episode_cost
from clawfleet.analysis.report.writer import tick_text
from clawfleet.engine.tasks.episode import CATEGORIES
from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_file, make_folder
from clawfleet.utils.markup import printable, unescape_markdown

_WIDTH = 7.0  # inches: the width of a two-column page
_STAGES = ("find_sr", "nav_sr_20cm", "interact_sr")  # the rates that are drawn unless --metric names others
# Okabe and Ito's colours, which readers with any colour vision can tell apart, and three more.
_COLOURS = "#0072b2 #e69f00 #009e73 #cc79a7 #d55e00 #56b4e9 #333333 #999933 #882255 #999999".split()  # noqa: SIM905
_MARKERS = "osD^vP*Xp<>"
_LOG_RATIO = 30  # a cost axis is logarithmic if its largest value is this many times its smallest
_FONT_KEYS = ("font.family", "font.serif", "font.sans-serif")  # all that is taken from the user's matplotlibrc
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
    "text.parse_math": False,  # a model's name stays text
    "text.usetex": False,
    "pdf.fonttype": 42,  # many publishers refuse the default, Type 3
}


def check_figures(folder: Path) -> None:
    """Call it before the runs are read, so that a mistake is reported at once."""
    if not find_spec("matplotlib"):
        raise InputError("--figures: needs matplotlib; install it with: pip install matplotlib")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--figures {folder}: is a file, not a folder")


@dataclass(frozen=True)
class _Series:
    """An arm as the figures draw it."""

    arm: Arm
    summary: Json  # its entry in `Comparison.data`
    rows: dict[str, list[EpisodeRow]]  # by episode: one for each seed and rollout
    style: dict[str, Any]


class ComparisonFigures:
    """`release` and `dataset` say where Habitat's scenes are, in case one must be mapped."""

    def __init__(self, comparison: Comparison, release: Path | None = None, dataset: Path | None = None) -> None:
        if comparison.task is not HUMANCLAW:
            raise InputError(f"--figures: is for HumanCLAW runs, and these are {comparison.task.title} runs")
        self._comparison = comparison
        self._rates = [comparison.measures[key] for key in comparison.successes()[:4] or _STAGES]
        scored = [pair for pair in zip(comparison.arms, comparison.data["arms"], strict=True) if pair[0].episodes]
        results = [replace(run.result, name=arm.name) for arm, _ in scored for run in arm.runs]
        analyses = analyse(results, release, dataset)
        self.notes = [*map(unescape_markdown, analysis_notes(analyses))]
        self._series: list[_Series] = []
        for index, (arm, summary) in enumerate(scored):
            rows: dict[str, list[EpisodeRow]] = {}
            for run in arm.runs:
                for rollout, row in zip(run.rollouts, analyses.pop(0).rows, strict=True):
                    rows.setdefault(rollout.episode, []).append(row)
            style = {"color": _COLOURS[index % len(_COLOURS)], "marker": _MARKERS[index % len(_MARKERS)]}
            self._series.append(_Series(arm, summary, rows, style | {"markersize": 4, "linestyle": "none"}))

    def write(self, folder: Path) -> list[Path]:
        """Writes each figure as PDF and PNG, and returns their paths."""
        from matplotlib import rcParams, style

        make_folder(folder, "--figures")
        paths = []
        fonts = {str(key): value for key, value in rcParams.find_all("^font").items() if key in _FONT_KEYS}
        with style.context(["default", _STYLE, fonts]), warnings.catch_warnings(record=True) as caught:
            for name, figure in self.draw():
                for suffix, metadata in ("pdf", {"CreationDate": None}), ("png", {}):
                    paths.append(folder / f"{name}.{suffix}")
                    with atomic_file(paths[-1]) as draft:
                        figure.savefig(draft, format=suffix, dpi=200, metadata=metadata, bbox_inches="tight")
        self.notes += dict.fromkeys(f"warning: {warning.message}" for warning in caught)  # such as a missing glyph
        return paths

    def draw(self) -> Iterator[tuple[str, Any]]:
        yield "success-against-cost", self._cost_figure()
        yield "success-by-difficulty", self._group_figure("difficulty", [*TIERS, UNRATED], RECONSTRUCTION)
        yield "success-by-category", self._group_figure("category", CATEGORIES, "")
        yield "root-causes", self._cause_figure()

    def _cost_figure(self) -> Any:
        """A row of panels for dollars if any arm has a price, and one for tokens if any has none. Else for steps."""
        costs = [[episode_cost(run) for run in each.arm.runs if run.rollouts] for each in self._series]
        dollars = [_mean([cost.dollars for cost in own]) for own in costs]
        tokens = [_mean([cost.tokens for cost in own]) for own in costs]
        amounts = {"Dollars per episode": dollars} if any(dollars) else {}
        if any(tokens) and (None in dollars or not amounts):
            amounts["Tokens per episode"] = tokens
        steps = [each.summary["rates"].get("average_steps", {}).get("estimate") for each in self._series]
        amounts = amounts or {"Steps per episode": steps}
        figure, grid = _new_figure(len(amounts), len(self._rates), 2.3 * len(amounts))
        for (title, xs), row in zip(amounts.items(), grid, strict=True):
            for measure, axes in zip(self._rates, row, strict=True):
                for each, x in zip(self._series, xs, strict=True):
                    if x is not None and (rate := each.summary["rates"].get(measure.key)):
                        _draw_rate(axes, x, rate["estimate"], rate["low"], rate["high"], each.style)
                _cost_axis(axes, [x for x in xs if x is not None])
                axes.set(title=measure.heading, xlabel=title)
        notes = ["Cached replies count at what they would have cost." if any(tokens) else ""]
        if unknown := [each.arm.name for each, x in zip(self._series, dollars, strict=True) if x is None]:
            notes.append(f"No price is known for {', '.join(unknown)}.")
        if any(tokens) and (free := [each.arm.name for each, x in zip(self._series, tokens, strict=True) if not x]):
            notes.append(f"No model call is recorded for {', '.join(free)}.")
        return self._finish_rates(figure, grid, notes)

    def _group_figure(self, by: str, order: Sequence[str], note: str) -> Any:
        """A panel for each rate, with the arms side by side in each group of episodes."""
        groups = {name: getattr(rows[0], by) or UNRATED for each in self._series for name, rows in each.rows.items()}
        for each in self._series:  # an episode that one run could not rate gets its label from another
            groups |= {name: label for name, rows in each.rows.items() if (label := getattr(rows[0], by))}
        names = [name for name in dict.fromkeys([*order, *sorted(groups.values())]) if name in groups.values()]
        is_wide = len(names) > len(TIERS) + 1 or len(self._series) > 5
        shape = (len(self._rates), 1) if is_wide else (1, len(self._rates))
        figure, grid = _new_figure(*shape, 1.7 * shape[0] if is_wide else 2.3)
        spacing = min(0.8 / len(self._series), 0.2)
        for measure, axes in zip(self._rates, grid.flat, strict=True):
            counts = Counter[str]()
            for index, each in enumerate(self._series):
                scores = self._comparison.scores[each.arm.name][measure.key]
                for place, name in enumerate(names):
                    if own := [score for episode, score in scores.items() if groups[episode] == name]:
                        x = place + spacing * (index - (len(self._series) - 1) / 2)
                        _draw_rate(axes, x, *measure.interval(own)[:3], each.style)
                        counts[name] = max(counts[name], len(own))
            labels = [f"{printable(name).replace('_', ' ')}\nn = {counts[name]:,}" for name in names]
            axes.set(title=measure.heading, xlim=(-0.5, len(names) - 0.5))
            axes.set_xticks(range(len(names)), labels)
        return self._finish_rates(figure, grid, ["n is the most episodes that an arm has in the group.", note])

    def _cause_figure(self) -> Any:
        """A table of shares, shaded by size, which stays readable with many arms."""
        shares: list[dict[str | None, float]] = []
        for each in self._series:
            shares.append({})
            for rows in each.rows.values():
                for row in rows:
                    shares[-1][row.cause] = shares[-1].get(row.cause, 0) + 100 / len(rows) / len(each.rows)
        names = {key: f"{cause.stage.title()}: {cause.name}" for key, cause in CAUSES.items()}
        causes = [key for key in CAUSES if any(key in own for own in shares)]
        table = [[own.get(key, 0.0) for own in shares] for key in (*causes, None)]
        darkest = max((share for row in table[:-1] for share in row), default=1)
        figure, grid = _new_figure(1, 1, 0.2 * len(table) + 1.0)
        axes = grid[0, 0]
        shades = [*table[:-1], [0.0] * len(shares)]  # only failures are shaded
        axes.pcolormesh(shades, cmap="Oranges", vmin=0, vmax=1.5 * darkest, edgecolors="white", linewidth=1)
        for y, line in enumerate(table):
            for x, share in enumerate(line):
                axes.text(x + 0.5, y + 0.5, f"{share:.1f}" if share else "–", ha="center", va="center")
        axes.set_yticks([y + 0.5 for y in range(len(table))], [*map(names.get, causes), "No failure"])
        labels = [printable(arm_label(each.summary)) for each in self._series]
        if len(labels) > 5:
            axes.set_xticks([x + 0.5 for x in range(len(labels))], labels, rotation=30, ha="right")
            figure.set_figheight(figure.get_figheight() + 0.025 * max(map(len, labels)))
        else:
            wrapped = [textwrap.fill(label, 84 // len(labels)) for label in labels]
            axes.set_xticks([x + 0.5 for x in range(len(labels))], wrapped)
        axes.set(title="Root causes of failure (% of episodes)", ylim=(len(table), 0))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        return self._add_footnote(figure, [RECONSTRUCTION])

    def _finish_rates(self, figure: Any, grid: Any, notes: Sequence[str]) -> Any:
        from matplotlib.lines import Line2D

        for axes in grid.flat:
            axes.set_ylim(0, min(100, max(axes.get_ylim()[1], 1)))
            axes.grid(axis="y")
        for axes in grid[:, 0]:
            axes.set_ylabel("Success (%)")
        labels = [textwrap.fill(printable(arm_label(each.summary)), 110) for each in self._series]
        handles = [Line2D([], [], **each.style) for each in self._series]
        columns = max(1, 120 // (max(map(len, labels)) + 8))
        figure.legend(handles, labels, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=columns, frameon=False)
        return self._add_footnote(figure, ["Lines are 95% intervals, clustered by scene.", *notes])

    def _add_footnote(self, figure: Any, notes: Sequence[str]) -> Any:
        """A figure may be shown without its tables, so it names the protocols and says what is comparable."""
        arms = [each.summary for each in self._series]
        protocols = protocol_sentence((arm["name"], arm["protocol"]) for arm in arms)
        text = printable(" ".join(filter(None, [protocols, comparability_sentence(arms), *notes])))
        figure.text(0.005, -0.01, textwrap.fill(text, 140), va="top", fontsize=6.5, color="#555555")
        return figure


def _new_figure(rows: int, columns: int, height: float) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, sharey=True)


def _draw_rate(axes: Any, x: float, rate: float, low: float, high: float, style: dict[str, Any]) -> None:
    axes.errorbar(x, rate, [[max(rate - low, 0)], [max(high - rate, 0)]], elinewidth=1, clip_on=False, **style)


def _cost_axis(axes: Any, xs: Sequence[float]) -> None:
    positive = [x for x in xs if x > 0] or [1]
    if max(positive) < _LOG_RATIO * min(positive):
        axes.set_xlim(-0.06 * max(positive) * (0 in xs), 1.1 * max(positive))
        axes.locator_params(axis="x", nbins=4)
    elif 0 in xs:
        unit = 10.0 ** int(f"{min(positive):e}".partition("e")[2])  # the axis is linear from 0 to this power of ten
        axes.set_xscale("symlog", linthresh=unit)
        axes.set_xlim(-0.3 * unit, 2 * max(positive))
    else:
        axes.set_xscale("log")
    axes.xaxis.set_major_formatter(lambda x, _: tick_text(x))


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if len(known) == len(values) else None
