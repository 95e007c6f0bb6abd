"""`clawfleet compare`: paired differences between arms, as JSON, Markdown or LaTeX."""

import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, zip_longest

from clawfleet.analysis.arms import Arm, Repeat, ScoredRollout, caveats, differing_settings, settings_table
from clawfleet.analysis.base import Json, RecordedAction, metric_named, run_marks, scene_of, with_marks
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.analysis.statistics import ALPHA, ONE_SCENE, difference_interval, mean_interval
from clawfleet.errors import InputError
from clawfleet.utils.markup import TitledTable, escaped_markdown_table, latex, latex_table, markdown

_MAX_DIVERGENCES = 40  # listed without --all-steps, over all pairs

_Scores = dict[str, tuple[float, str]]  # episode: its mean over seeds and rollouts, and its scene


class Comparison:
    """Compares each arm with the first that has a score, or with `all_pairs`, with every arm before it.

    `data` is what `--json` prints. The Markdown and LaTeX are made from it.
    """

    def __init__(self, arms: Sequence[Arm], metric_names: Sequence[str] = (), all_pairs: bool = False) -> None:
        first = arms[0].runs[0].result
        self._task = task = TASK_ANALYSES[first.task]
        episodes = [rollout.metrics for arm in arms for run in arm.runs for rollout in run.rollouts]
        if not (scored := [arm for arm in arms if arm.episodes]):
            raise InputError(f"run {first.output}: no episode is scored, here or in any other run given")
        self._columns, self._means = task.columns(episodes), task.means(episodes)
        named = (metric_named(name, self._columns, "--metric") for name in metric_names)
        self._metrics = list(dict.fromkeys(named) or self._columns)
        if sum(len(arm.runs) for arm in arms) == 1:
            raise InputError(f"run {first.output}: there is nothing to compare it with; name a second run")

        self._scores = {arm.name: {key: self._episode_scores(arm, key) for key in self._metrics} for arm in arms}
        self._actions = cache(lambda rollout: task.actions(rollout.folder, rollout.metrics))
        pairs = [(arm, baseline) for baseline, arm in combinations(scored, 2) if all_pairs or baseline is scored[0]]
        count = sum(len(self._paired(*pair)) for pair in pairs)
        settings, agents = differing_settings(arms), {arm.runs[0].settings.get("agent") for arm in arms}
        self.data: Json = {
            "task": first.task,
            "confidence": 1 - ALPHA,
            "comparisons": count,
            "metrics": self._metrics,
            "arms": [*map(self._arm_json, arms)],
            "baselines": [self._baseline_json(scored[0], name) for name in task.baselines if name not in agents],
            "pairs": [self._pair_json(*pair, count) for pair in pairs],
            "settings": settings,
            "notes": caveats(arms, pairs, settings),
        }

    def as_markdown(self, all_steps: bool) -> str:
        tables = [escaped_markdown_table(markdown(title), rows) for title, rows in self._tables(all_steps)]
        return "\n\n".join([*tables, "\n".join(f"- {markdown(note)}" for note in self._notes())]).rstrip()

    def as_latex(self, all_steps: bool) -> str:
        tables = [latex_table(latex(t), [[*map(latex, r)] for r in rows]) for t, rows in self._tables(all_steps)]
        return "\n\n".join([r"% Needs \usepackage{graphicx}.", *tables, *map(latex, self._notes())])

    # Computing `data`

    def _episode_scores(self, arm: Arm, metric: str) -> _Scores:
        found = {}
        for episode, repeats in sorted(arm.episodes.items()):
            rows = [rollout.metrics for rollout in repeats.values()]
            if values := self._task.values(rows, metric):
                found[episode] = statistics.fmean(x for x, _ in values), scene_of(rows[0], episode)
        return found

    def _mean(self, metric: str, values: Sequence[float]) -> float:
        return (1 if metric in self._means else 100) * statistics.fmean(values)

    def _arm_json(self, arm: Arm) -> Json:
        return {
            "name": arm.name,
            "runs": [str(run.result.output) for run in arm.runs],
            "seeds": [run.seed for run in arm.runs],
            "marks": list(dict.fromkeys(mark for run in arm.runs for mark in run_marks(run.result))),
            "comparable": all(run.result.comparable for run in arm.runs),
            "episodes": len(arm.episodes),
            "rates": {
                key: self._task.interval(own.values(), key in self._means).as_json()
                | {"spread": self._spread(arm, key)}
                for key, own in self._scores[arm.name].items()
                if own
            },
        }

    def _spread(self, arm: Arm, metric: str) -> Json | None:
        """How the score varies between seeds and rollouts, over the episodes that all of them have."""
        repeats = sorted({repeat for own in arm.episodes.values() for repeat in own})
        complete = (own for own in arm.episodes.values() if len(own) == len(repeats))
        values = ([self._task.value(own[repeat].metrics, metric) for repeat in repeats] for own in complete)
        if len(repeats) < 2 or not (rows := [row for row in values if None not in row]):
            return None
        rates = [self._mean(metric, column) for column in zip(*rows, strict=True)]
        each = [{"seed": at[0], "rollout": at[1], "rate": rate} for at, rate in zip(repeats, rates, strict=True)]
        deviation = statistics.stdev(rates)
        return {"episodes": len(rows), "min": min(rates), "max": max(rates), "sd": deviation, "each": each}

    def _baseline_json(self, arm: Arm, name: str) -> Json:
        """The scores of one of the task's baseline agents on this arm's episodes."""
        rows = [self._task.as_baseline(next(iter(own.values())).metrics, name) for own in arm.episodes.values()]
        rates = {
            key: self._task.interval(values, key in self._means).as_json() | {"spread": None}
            for key in self._metrics
            if (values := self._task.values(rows, key))
        }
        return {"name": name, "scenes_of": arm.name, "episodes": len(rows), "rates": rates}

    def _paired(self, arm: Arm, baseline: Arm) -> dict[str, list[tuple[float, float, str]]]:
        """By metric, both arms' scores and the scene, for each episode that both have. No list is empty."""
        found = {}
        for metric, other in self._scores[baseline.name].items():
            own = self._scores[arm.name][metric]
            if rows := [(x, other[episode][0], scene) for episode, (x, scene) in own.items() if episode in other]:
                found[metric] = rows
        return found

    def _pair_json(self, arm: Arm, baseline: Arm, comparisons: int) -> Json:
        differences = {}
        for metric, rows in self._paired(arm, baseline).items():
            own, other, scenes = zip(*rows, strict=True)
            gaps, alpha = [x - y for x, y, _ in rows], ALPHA / comparisons  # Bonferroni
            found = mean_interval(gaps, alpha) if metric in self._means else difference_interval(gaps, scenes, alpha)
            rates = {"rate": self._mean(metric, own), "baseline_rate": self._mean(metric, other)}
            differences[metric] = rates | found.as_json() | {"clear": found.low > 0 or found.high < 0}
        return {
            "arm": arm.name,
            "baseline": baseline.name,
            "only_in_arm": sorted(arm.episodes.keys() - baseline.episodes.keys()),
            "only_in_baseline": sorted(baseline.episodes.keys() - arm.episodes.keys()),
            "differences": differences,
            "divergences": [*self._divergences(arm, baseline)] if self._task.has_actions else [],
        }

    def _divergences(self, arm: Arm, baseline: Arm) -> Iterator[Json]:
        """Compares the actions of rollouts that have the same seed and number, or if none do, of each arm's first."""
        for episode, theirs in baseline.episodes.items():
            if not (ours := arm.episodes.get(episode)):
                continue
            matches: list[tuple[Repeat | None, ScoredRollout, ScoredRollout]]
            matches = [(repeat, ours[repeat], rollout) for repeat, rollout in theirs.items() if repeat in ours]
            for repeat, own, other in matches or [(None, next(iter(ours.values())), next(iter(theirs.values())))]:
                seed, rollout = repeat[:2] if repeat else (None, None)
                found = _first_difference(self._actions(own), self._actions(other))
                yield {"episode": episode, "seed": seed, "rollout": rollout, **found}

    # Formatting `data` as tables and notes

    def _tables(self, all_steps: bool) -> list[TitledTable]:
        labels = {arm["name"]: _arm_label(arm) for arm in self.data["arms"]}
        pairs = [pair for pair in self.data["pairs"] if pair["differences"]]
        tables = [*self._score_tables(labels), *(self._difference_table(pair, labels) for pair in pairs)]
        if settings := self.data["settings"]:
            tables.append(settings_table(settings, list(labels)))
        for pair in pairs:
            tables += self._divergence_table(pair, None if all_steps else max(3, _MAX_DIVERGENCES // len(pairs)))
        disclaimer = self._task.disclaimer
        return [(f"{title}. {disclaimer}" if disclaimer else title, rows) for title, rows in tables]

    def _score_tables(self, labels: dict[str, str]) -> Iterator[TitledTable]:
        measured = {key for arm in self.data["arms"] for key in arm["rates"]}
        metrics = [key for key in self._metrics if key in measured or key not in self._task.optional_metrics]
        headings = [self._columns[key] for key in metrics]
        rates, spreads = [["Arm", "Episodes", *headings]], [["Arm", "Repeats", *headings]]
        for arm in self.data["arms"] + self.data["baselines"]:
            name = arm["name"]
            label = f"{name} (on the scenes of {arm['scenes_of']})" if "scenes_of" in arm else labels[name]
            own = [(key, arm["rates"].get(key)) for key in metrics]
            rates.append([label, str(arm["episodes"]), *(self._cell("{estimate:#}", *pair) for pair in own)])
            if any(row for _, row in own):
                rates.append(["", "", *(self._cell("{low:#}-{high:#}" + _mark(row), key, row) for key, row in own)])
            own = [(key, row and row["spread"]) for key, row in own]
            if repeats := max((len(row["each"]) for _, row in own if row), default=0):
                spreads.append([name, str(repeats), *(self._cell("{min:#}-{max:#}", *pair) for pair in own)])
                spreads.append(["", "", *(self._cell("sd {sd:#}", *pair) for pair in own)])
        means = f" and {self._task.means_name}" * any(key in self._means for key in metrics)
        yield f"Rates (%){means}, each above its 95% interval", rates
        if len(spreads) > 1:
            yield "Spread between seeds and rollouts (%): lowest to highest, and standard deviation", spreads

    def _difference_table(self, pair: Json, labels: dict[str, str]) -> TitledTable:
        rows = [["Metric", "Episodes", pair["arm"], pair["baseline"], "Difference", "Interval", "Clear"]]
        for key, row in pair["differences"].items():
            templates = ("{rate:#}", "{baseline_rate:#}", "{estimate:+#}", "{low:+#} to {high:+#}" + _mark(row))
            cells = [self._cell(template, key, row) for template in templates]
            rows.append([self._columns[key], str(row["episodes"]), *cells, "yes" if row["clear"] else "no"])
        unit = "points" + f" or {self._task.means_unit}" * any(key in self._means for key in pair["differences"])
        return f"{labels[pair['arm']]} minus {labels[pair['baseline']]}, in {unit}", rows

    def _cell(self, template: str, metric: str, row: Json | None) -> str:
        """A # in `template` stands for the metric's number format. The mean of a single episode has no bounds."""
        if not row or ("low" in template and row["low"] is None):
            return "n/a"
        return template.replace("#", ".2f" if metric in self._means else ".1f").format_map(row)

    def _divergence_table(self, pair: Json, limit: int | None) -> list[TitledTable]:
        """A list of one table, or none if the two arms always acted alike."""
        rows = sorted((row for row in pair["divergences"] if row["status"] == "diverged"), key=lambda row: row["step"])
        varying = [key for key in ("seed", "rollout") if len({row[key] for row in pair["divergences"]} - {None}) > 1]
        has_steps = self._task.has_steps
        table = [["Episode", *["Step"] * has_steps, pair["arm"], pair["baseline"]]]
        for row in rows[:limit]:
            name = ", ".join([row["episode"], *(f"{key} {row[key]}" for key in varying if row[key] is not None)])
            actions = (row[key] or "out of steps" for key in ("action", "baseline_action"))
            table.append([name, *[str(row["step"])] * has_steps, *actions])
        what, which = ("First diverging step", "earliest") if has_steps else ("Differing actions", "first")
        cut = f": the {which} {limit} of {len(rows)} (--all-steps lists all)" if len(rows) >= len(table) else ""
        return [(f"{what} of {pair['arm']} and {pair['baseline']}{cut}", table)] if rows else []

    def _notes(self) -> Iterator[str]:
        pairs, has_steps = self.data["pairs"], self._task.has_steps
        if count := self.data["comparisons"]:
            clustered = "are clustered by scene, and " * has_steps
            corrected = f"hold together for all {count} comparisons (Bonferroni) at" if count > 1 else "hold at"
            yield (
                f"Differences are paired by episode. Their intervals {clustered}{corrected} 95%. "
                "A difference is clear if its interval leaves out 0."
            )
        intervals = [row for arm in self.data["arms"] for row in arm["rates"].values()]
        if any(map(_mark, intervals + [row for pair in pairs for row in pair["differences"].values()])):
            yield ONE_SCENE
        if pairs and not self.data["settings"]:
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
        yield from self.data["notes"]


def _arm_label(arm: Json) -> str:
    seeds = len(arm["seeds"])
    return with_marks(arm["name"], [f"{seeds} seeds", *arm["marks"]] if seeds > 1 else arm["marks"])


def _first_difference(own: list[RecordedAction] | None, other: list[RecordedAction] | None) -> Json:
    row = {"status": "same", "step": None, "action": None, "baseline_action": None}
    if own is None or other is None:
        return row | {"status": "unreadable"}
    for step, (ours, theirs) in enumerate(zip_longest(own, other)):
        if not ours or not theirs or (ours.skill, ours.condition) != (theirs.skill, theirs.condition):
            texts = {"action": ours and ours.text, "baseline_action": theirs and theirs.text}
            return {"status": "diverged", "step": step, **texts}
    return row


def _mark(interval: Json | None) -> str:
    """The footnote mark of an interval that comes from one scene."""
    return "^" if interval and interval["scenes"] == 1 else ""
