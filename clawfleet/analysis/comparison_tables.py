"""A `Comparison` as tables and notes, in Markdown or LaTeX."""

import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from clawfleet.analysis.arms import settings_table
from clawfleet.analysis.base import Json, with_marks
from clawfleet.analysis.comparison import Comparison
from clawfleet.analysis.humanclaw import HUMANCLAW, TASK_SUCCESS
from clawfleet.analysis.measures import TABLE_2, TABLE_4
from clawfleet.analysis.protocols import PAPER_PROTOCOL, protocol_sentence
from clawfleet.analysis.statistics import ONE_SCENE
from clawfleet.utils.markup import TitledTable, escaped_markdown_table, latex, latex_table, markdown

_MAX_LISTED = 40  # episodes in the lists of one kind, over all pairs, unless all are asked for
_MAX_FLOATS = 16  # between two \clearpage commands; LaTeX fails if too many tables wait for a place
_PUBLISHED = "Published in the paper"
_ABOVE = "each above its 95% interval"
_LATEX_MARK = r"\textsuperscript{*}"
_LATEX_HEAD = r"% Needs \usepackage{graphicx}."


@dataclass(frozen=True)
class ComparisonTables:
    comparison: Comparison
    scores_only: bool = False  # leaves out all that compares one arm with another
    all_steps: bool = False
    all_episodes: bool = False

    @property
    def _data(self) -> Json:
        return self.comparison.data

    @property
    def _pairs(self) -> list[Json]:
        return [] if self.scores_only else [pair for pair in self._data["pairs"] if pair["differences"]]

    def as_markdown(self) -> str:
        def table(title: str, rows: list[list[str]]) -> str:
            return escaped_markdown_table(markdown(title), rows)

        blocks = [table(*each) for each in self._score_tables()]
        for pair in self._pairs:
            blocks += [table(*self._difference_table(pair)), *self._outcome_list(pair)]
        blocks += [table(*each) for each in self._detail_tables()]
        notes = [*self._notes(), *self._link_notes()]
        return "\n\n".join([*blocks, "\n".join(f"- {markdown(note)}" for note in notes)]).rstrip()

    def as_latex(self) -> str:
        """With `scores_only` the notes are comments, so that a paper can include the text as it is."""
        blocks = [_latex_scores(*each, self._data["arms"]) for each in self._score_tables()]
        tables = [table for pair in self._pairs for table in (self._difference_table(pair), *self._outcome_table(pair))]
        blocks += [
            latex_table(latex(title), [[*map(latex, row)] for row in rows])
            for title, rows in (*tables, *self._detail_tables())
        ]
        notes = [f"% {latex(note)}" if self.scores_only else latex(note) for note in self._notes()]
        floats = "\n\n".join(blocks).split("\n\n")  # a long table is several floats
        batches = ("\n\n".join(floats[at : at + _MAX_FLOATS]) for at in range(0, len(floats), _MAX_FLOATS))
        return "\n\n".join([_LATEX_HEAD, "\n\n\\clearpage\n\n".join(batches), *notes])

    def _caption(self, title: str, pair: Json | None = None, published: bool = False) -> str:
        """Adds the protocol of each arm that the table shows, or the task's disclaimer."""
        arms = [arm for arm in self._data["arms"] if not pair or arm["name"] in (pair["arm"], pair["baseline"])]
        protocols = [(arm["name"], arm["protocol"]) for arm in arms if arm["protocol"]]
        protocols += [("the published rows", PAPER_PROTOCOL)] * published
        ending = protocol_sentence(protocols) if protocols else self.comparison.task.disclaimer
        return f"{title}. {ending}" if ending else title

    def _label(self, name: str) -> str:
        return arm_label(next(arm for arm in self._data["arms"] if arm["name"] == name))

    def _cell(self, template: str, metric: str, row: Json | None) -> str:
        """A # in `template` stands for the metric's number format. The mean of a single episode has no bounds."""
        if not row or ("low" in template and row["low"] is None):
            return "n/a"
        text = template.replace("#", f".{self.comparison.measures[metric].decimals}f").format_map(row)
        return re.sub(r"^(-[\d.]+)-", r"\1 to ", text)  # a dash after a negative bound would read as a sign

    # Each arm's scores

    def _score_tables(self) -> Iterator[TitledTable]:
        groups = self._column_groups()
        for title, headings in groups.items():
            yield self._score_table(title, headings)
        headings = next(iter(groups.values()))
        rows = [["Agent", "Repeats", *headings.values()]]
        for arm in self._data["arms"]:
            own = [(key, arm["rates"].get(key, {}).get("spread")) for key in headings]
            if repeats := max((len(row["each"]) for _, row in own if row), default=0):
                rows.append([arm["name"], str(repeats), *(self._cell("{min:#}-{max:#}", *pair) for pair in own)])
                rows.append(["", "", *(self._cell("sd {sd:#}", *pair) for pair in own)])
        if len(rows) > 1:
            yield self._caption("Spread between seeds and rollouts: lowest to highest, and standard deviation"), rows

    def _column_groups(self) -> dict[str, dict[str, str]]:
        """Each table's title, and its headings by metric."""
        task, measures, named = self.comparison.task, self.comparison.measures, self.comparison.named

        def headings(keys: Sequence[str]) -> dict[str, str]:
            return {key: measures[key].heading for key in keys}

        if task is HUMANCLAW and (not named or len(named) == len(measures)):
            return {
                f"The columns of the paper's Table 2, {_ABOVE}. Success and collision rates are in %": headings(
                    TABLE_2
                ),
                f"The success variants of the paper's Table 4 (%), {_ABOVE}": headings(TABLE_4),
                f"Success (%) as tool-calling agents report it, {_ABOVE}": TASK_SUCCESS,
            }
        measured = {key for arm in self._data["arms"] for key in arm["rates"]}
        keys = [key for key in named or measures if key in measured or key not in task.optional_metrics]
        means = f" and {task.means_name}" * any(not measures[key].is_rate for key in keys)
        return {f"Rates (%){means}, {_ABOVE}": headings(keys)}

    def _score_table(self, title: str, headings: dict[str, str]) -> TitledTable:
        rows = [["Agent", "Episodes", *headings.values()]]
        for arm in self._data["arms"] + self._data["baselines"]:
            label = f"{arm['name']} (on the scenes of {arm['scenes_of']})" if "scenes_of" in arm else arm_label(arm)
            own = [(key, arm["rates"].get(key)) for key in headings]
            rows.append([label, str(arm["episodes"]), *(self._cell("{estimate:#}", *pair) for pair in own)])
            if any(row for _, row in own):
                rows.append(["", "", *(self._cell("{low:#}-{high:#}" + _mark(row), key, row) for key, row in own)])
        published = {model: row for model, row in self._data["published"].items() if headings.keys() <= row.keys()}
        if published:
            rows.append([_PUBLISHED, *[""] * (len(headings) + 1)])
        for model, row in published.items():
            rows.append([model, "1218", *(self._cell("{value:#}", key, {"value": row[key]}) for key in headings)])
        caption = self._caption(title, published=bool(published))
        if self.comparison.task is HUMANCLAW:
            caption += f" {comparability_sentence(self._data['arms'])}"
        return caption, rows

    # Arms against each other

    def _difference_table(self, pair: Json) -> TitledTable:
        measures = self.comparison.measures
        rows = [["Metric", "Episodes", pair["arm"], pair["baseline"], "Difference", "Interval", "Clear"]]
        for key, row in pair["differences"].items():
            templates = ("{rate:#}", "{baseline_rate:#}", "{estimate:+#}", "{low:+#} to {high:+#}" + _mark(row))
            cells = [self._cell(template, key, row) for template in templates]
            rows.append([measures[key].heading, str(row["episodes"]), *cells, "yes" if row["clear"] else "no"])
        has_means = any(not measures[key].is_rate for key in pair["differences"])
        unit = "points" + f" or {self.comparison.task.means_unit}" * has_means
        return self._caption(f"{self._label(pair['arm'])} minus {self._label(pair['baseline'])}, in {unit}", pair), rows

    def _outcomes(self, pair: Json) -> tuple[str, list[tuple[str, Json]]]:
        """A title with the counts, and the episodes to list, each after "won" or "lost"."""
        found = pair["outcomes"]
        limit = None if self.all_episodes else max(3, _MAX_LISTED // (2 * len(self._pairs)))
        listed = [(result, row) for result in ("won", "lost") for row in found[result][:limit]]
        title = (
            f"By {self.comparison.measures[found['metric']].heading}, {pair['arm']} won {len(found['won'])}, lost "
            f"{len(found['lost'])} and tied {found['tied']} {self.comparison.task.unit} against {pair['baseline']}"
        )
        is_cut = len(listed) < len(found["won"]) + len(found["lost"])
        return title + f"; the first {limit} of each follow (--all-episodes lists all)" * is_cut, listed

    def _outcome_list(self, pair: Json) -> list[str]:
        """A list and not a table, because its links are long."""
        if not pair["outcomes"]:
            return []
        title, listed = self._outcomes(pair)
        lines = []
        for result, row in listed:
            name, scores = markdown(row["episode"]), (row["score"], row["baseline_score"])
            shares = "" if set(scores) == {0, 1} else ", {:.0%} against {:.0%}".format(*scores)
            lines.append(f"- {result}{shares}: " + (f"[{name}]({row['link']})" if row["link"] else name))
        return [f"{markdown(title)}.", *["\n".join(lines)] * bool(lines)]

    def _outcome_table(self, pair: Json) -> list[TitledTable]:
        if not pair["outcomes"]:
            return []
        title, listed = self._outcomes(pair)
        rows = [
            [row["episode"], result, f"{row['score']:.0%}", f"{row['baseline_score']:.0%}"] for result, row in listed
        ]
        return [(self._caption(title, pair), [["Episode", "Result", pair["arm"], pair["baseline"]], *rows])] * bool(
            rows
        )

    def _detail_tables(self) -> Iterator[TitledTable]:
        if (settings := self._data["settings"]) and not self.scores_only:
            title, rows = settings_table(settings, [arm["name"] for arm in self._data["arms"]])
            yield self._caption(title), rows
        for pair in self._pairs:
            yield from self._divergence_table(pair, None if self.all_steps else max(3, _MAX_LISTED // len(self._pairs)))

    def _divergence_table(self, pair: Json, limit: int | None) -> list[TitledTable]:
        """A list of one table, or none if the two arms always acted alike."""
        rows = sorted((row for row in pair["divergences"] if row["status"] == "diverged"), key=lambda row: row["step"])
        varying = [key for key in ("seed", "rollout") if len({row[key] for row in pair["divergences"]} - {None}) > 1]
        has_steps = self.comparison.task.has_steps
        table = [["Episode", *["Step"] * has_steps, pair["arm"], pair["baseline"]]]
        for row in rows[:limit]:
            name = ", ".join([row["episode"], *(f"{key} {row[key]}" for key in varying if row[key] is not None)])
            actions = (row[key] or "out of steps" for key in ("action", "baseline_action"))
            table.append([name, *[str(row["step"])] * has_steps, *actions])
        what, which = ("First diverging step", "earliest") if has_steps else ("Differing actions", "first")
        cut = f": the {which} {limit} of {len(rows)} (--all-steps lists all)" if len(rows) >= len(table) else ""
        return [(self._caption(f"{what} of {pair['arm']} and {pair['baseline']}{cut}", pair), table)] if rows else []

    # Notes

    def _notes(self) -> Iterator[str]:
        pairs, has_steps = self._pairs, self.comparison.task.has_steps
        if pairs:
            count, clustered = self._data["comparisons"], "are clustered by scene, and " * has_steps
            corrected = f"hold together for all {count} comparisons (Bonferroni) at" if count > 1 else "hold at"
            yield (
                f"Differences are paired by episode. Their intervals {clustered}{corrected} 95%. "
                "A difference is clear if its interval leaves out 0."
            )
        shown = {key for headings in self._column_groups().values() for key in headings}
        intervals = [row for arm in self._data["arms"] for key, row in arm["rates"].items() if key in shown]
        if any(map(_mark, intervals + [row for pair in pairs for row in pair["differences"].values()])):
            yield ONE_SCENE
        if pairs and not self._data["settings"]:
            yield "No recorded setting differs."
        for pair in (pair for pair in pairs if pair["divergences"]):
            steps = [row["step"] for row in pair["divergences"] if row["status"] == "diverged"]
            lost = sum(row["status"] == "unreadable" for row in pair["divergences"])
            read = len(pair["divergences"]) - lost
            yield (
                f"{pair['arm']} and {pair['baseline']} acted differently in {len(steps)} of {read} rollouts"
                + (f", at the median from step {statistics.median_low(steps)}" if steps and has_steps else "")
                + (f"; the actions of {lost} more could not be read." if lost else ".")
            )
        yield from self._data["notes"]

    def _link_notes(self) -> Iterator[str]:
        has_links = any(row["link"] for pair in self._pairs if pair["outcomes"] for _, row in self._outcomes(pair)[1])
        if has_links and (command := self._data["report"]["command"]):
            yield f"The links open once this command has written the report: {command}"


def arm_label(arm: Json) -> str:
    seeds = len(arm["seeds"])
    return with_marks(arm["name"], [f"{seeds} seeds", *arm["marks"]] if seeds > 1 else arm["marks"])


def comparability_sentence(arms: Sequence[Json]) -> str:
    others = [arm["name"] for arm in arms if not arm["comparable"]]
    if len(others) in (0, len(arms)):
        return f"{'Not comparable' if others else 'Comparable'} with the paper."
    return f"Not comparable with the paper: {', '.join(others)}."


def _latex_scores(title: str, rows: list[list[str]], arms: Sequence[Json]) -> str:
    """Sets each arm's second line in small type. To keep the table narrow, that line also takes the arm's marks."""
    names = {arm_label(arm): arm["name"] for arm in arms}
    lines = [[*map(_latex_heading, rows[0])]]
    for above, (label, *cells), below in zip(rows, rows[1:], [*rows[2:], None], strict=False):
        if label == _PUBLISHED and not cells[0]:
            lines.append([rf"\hline\emph{{{_PUBLISHED}}}", *cells])
        elif label:
            has_intervals = below and not below[0]
            lines.append([latex(names.get(label, label) if has_intervals else label), *map(latex, cells)])
        else:
            marks = latex(above[0].removeprefix(names.get(above[0], above[0])).strip())
            signed = (re.sub(r"(?<!\d)-", "$-$", cell) for cell in cells)
            ranges = (re.sub(r"(?<=\d)-", "--", cell).replace("^", _LATEX_MARK) for cell in signed)
            lines.append([cell and rf"\raisebox{{2pt}}{{\scriptsize {cell}}}" for cell in (marks, *ranges)])
    has_mark = any(not row[0] and cell.endswith("^") for row in rows for cell in row)
    table = latex_table(latex(title) + f" {_LATEX_MARK}{latex(ONE_SCENE[2:])}" * has_mark, lines)
    return table.replace(
        "\n\\centering\n", "\n\\centering\\setlength{\\tabcolsep}{4pt}\\setlength{\\belowcaptionskip}{4pt}\n"
    )


def _latex_heading(heading: str) -> str:
    """A long heading takes two lines."""
    parts = re.split(r" (?=\S+$)|(?=@)", heading, maxsplit=1) if len(heading) > 8 else [heading]
    parts = [latex(part).replace(r"\textasciicircum{}3", r"\textsuperscript{3}") for part in parts]
    return parts[0] if len(parts) == 1 else rf"\shortstack[r]{{\strut {parts[0]}\\{parts[1]}}}"


def _mark(interval: Json | None) -> str:
    """The footnote mark of an interval that comes from one scene."""
    return "^" if interval and interval["scenes"] == 1 and interval["low"] is not None else ""
