"""The figures of `clawfleet compare`: each arm's scores, paired differences, and the episodes won and lost."""

import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, product, zip_longest
from pathlib import Path

from clawfleet.analysis.arms import Arm, Repeat, ScoredRollout, caveats, differing_settings
from clawfleet.analysis.base import Json, RecordedAction, metric_named, run_marks
from clawfleet.analysis.humanclaw import HUMANCLAW, PAPER_SCORES, TASK_SUCCESS
from clawfleet.analysis.measures import EpisodeScore, Measure, task_measures
from clawfleet.analysis.protocols import protocol_name
from clawfleet.analysis.report.links import ReportLinks
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.analysis.statistics import ALPHA
from clawfleet.errors import InputError

_Scores = dict[str, EpisodeScore]  # by episode
_Paired = tuple[list[EpisodeScore], list[EpisodeScore]]  # two arms' scores in the episodes that both have


class Comparison:
    """Compares each arm with the first that has a score, or with `all_pairs`, with every arm before it.

    `data` is what `--json` prints, and what the tables and figures are made from.
    """

    def __init__(
        self,
        arms: Sequence[Arm],
        metric_names: Sequence[str] = (),
        all_pairs: bool = False,
        links: ReportLinks | None = None,
    ) -> None:
        first = arms[0].runs[0].result
        self.arms, self._links = arms, links
        self.task = task = TASK_ANALYSES[first.task]
        episodes = [rollout.metrics for arm in arms for run in arm.runs for rollout in run.rollouts]
        if not (scored := [arm for arm in arms if arm.episodes]):
            raise InputError(f"run {first.output}: no episode is scored, here or in any other run given")
        self.measures = task_measures(task, episodes)
        self.named = _named_metrics(metric_names, self.measures)
        # Each further difference widens the others' intervals, so Navigation and Overall join in only for such agents.
        calls_tools = any(run.result.protocol for arm in arms for run in arm.runs)
        usual = [*task.columns(episodes), *(TASK_SUCCESS if task is HUMANCLAW and calls_tools else ())]
        self._compared = self.named or list(dict.fromkeys(usual))

        self.scores = {arm.name: {key: _episode_scores(arm, m) for key, m in self.measures.items()} for arm in arms}
        self._actions = cache(lambda rollout: task.actions(rollout.folder, rollout.metrics))
        pairs = [(arm, baseline) for baseline, arm in combinations(scored, 2) if all_pairs or baseline is scored[0]]
        count = sum(len(self._paired(*pair)) for pair in pairs)
        settings, agents = differing_settings(arms), {arm.runs[0].settings.get("agent") for arm in arms}
        arm_rows = [*map(self._arm_json, arms)]
        self.data: Json = {
            "task": first.task,
            "confidence": 1 - ALPHA,
            "comparisons": count,
            "metrics": self._compared,
            "arms": arm_rows,
            "baselines": [self._baseline_json(scored[0], name) for name in task.baselines if name not in agents],
            "published": self._published() if any(row["comparable"] and row["episodes"] for row in arm_rows) else {},
            "pairs": [self._pair_json(*pair, count) for pair in pairs],
            "report": links and {"folder": str(links.folder), "command": links.command},
            "settings": settings,
            "notes": caveats(arms, pairs, settings),
        }

    def _arm_json(self, arm: Arm) -> Json:
        return {
            "name": arm.name,
            "runs": [str(run.result.output) for run in arm.runs],
            "seeds": [run.seed for run in arm.runs],
            "protocol": protocol_name(arm.runs[0].result) if self.task is HUMANCLAW else None,
            "marks": list(dict.fromkeys(mark for run in arm.runs for mark in run_marks(run.result))),
            "comparable": all(run.result.comparable and run.result.complete for run in arm.runs),
            "episodes": len(arm.episodes),
            "rates": {
                key: measure.interval(own).as_json() | {"spread": _spread(arm, measure)}
                for key, measure in self.measures.items()
                if measure.estimate(own := self.scores[arm.name][key].values()) is not None
            },
        }

    def _baseline_json(self, arm: Arm, name: str) -> Json:
        """The scores of one of the task's baseline agents on this arm's episodes."""
        rows = [self.task.as_baseline(next(iter(own.values())).metrics, name) for own in arm.episodes.values()]
        rates = {
            key: self.task.interval(values, not measure.is_rate).as_json() | {"spread": None}
            for key, measure in self.measures.items()
            if (values := self.task.values(rows, key))
        }
        return {"name": name, "scenes_of": arm.name, "episodes": len(rows), "rates": rates}

    def _published(self) -> Json:
        """The paper's scores, by model and by our key for each."""
        keys = {measure.heading: key for key, measure in self.measures.items()}
        rows = PAPER_SCORES if self.task is HUMANCLAW else {}
        return {model: {keys[heading]: value for heading, value in row.items()} for model, row in rows.items()}

    def _paired(self, arm: Arm, baseline: Arm) -> dict[str, _Paired]:
        """By metric, both arms' scores. A metric that either arm lacks in the shared episodes is left out."""
        found = {}
        for key in self._compared:
            own, other = self.scores[arm.name][key], self.scores[baseline.name][key]
            shared = [episode for episode in own if episode in other]
            both = [own[episode] for episode in shared], [other[episode] for episode in shared]
            if None not in map(self.measures[key].estimate, both):
                found[key] = both
        return found

    def _pair_json(self, arm: Arm, baseline: Arm, comparisons: int) -> Json:
        differences = {}
        for key, (own, other) in self._paired(arm, baseline).items():
            measure = self.measures[key]
            found = measure.difference(own, other, ALPHA / comparisons)  # Bonferroni
            rates = {"rate": measure.estimate(own), "baseline_rate": measure.estimate(other)}
            differences[key] = rates | found.as_json() | {"clear": found.low > 0 or found.high < 0}
        return {
            "arm": arm.name,
            "baseline": baseline.name,
            "only_in_arm": sorted(arm.episodes.keys() - baseline.episodes.keys()),
            "only_in_baseline": sorted(baseline.episodes.keys() - arm.episodes.keys()),
            "differences": differences,
            "outcomes": self._outcomes(arm, baseline),
            "divergences": [*self._divergences(arm, baseline)] if self.task.has_actions else [],
        }

    def successes(self) -> list[str]:
        """The metrics of `--metric` that count an episode as a success or a failure."""
        flags = {*self.task.success, *(TASK_SUCCESS if self.task is HUMANCLAW else ())}
        return [key for key in self.named if self.measures[key].is_rate and (key in flags or not flags)]

    def _outcomes(self, arm: Arm, baseline: Arm) -> Json | None:
        """The episodes in which an arm succeeded more often than the baseline, and those in which less often."""
        key = next(iter(self.successes()), self.task.default_metric)
        if key not in self.measures:
            return None
        own, other = self.scores[arm.name][key], self.scores[baseline.name][key]
        found: Json = {"metric": key, "won": [], "lost": [], "tied": 0}
        for episode in (episode for episode in own if episode in other):
            if not (gap := own[episode].value - other[episode].value):
                found["tied"] += 1
                continue
            row = {"episode": episode, "score": own[episode].value, "baseline_score": other[episode].value}
            found["won" if gap > 0 else "lost"].append(row | {"link": self._link(arm, baseline, episode, key, gap)})
        return found

    def _link(self, arm: Arm, baseline: Arm, episode: str, metric: str, gap: float) -> str | None:
        """The viewer's address for two rollouts that show the gap. It sets only those with one number side by side."""

        def merit(pair: tuple[Repeat, Repeat]) -> tuple[float, bool]:
            rollouts = arm.episodes[episode][pair[0]], baseline.episodes[episode][pair[1]]
            own, other = (self.task.value(rollout.metrics, metric) or 0.0 for rollout in rollouts)
            return (own - other) * gap, pair[0][0] == pair[1][0]

        def folder(side: Arm, repeat: Repeat) -> Path:
            return next(run.result.output for run in side.runs if run.seed == repeat[0])

        pairs = [(a, b) for a, b in product(arm.episodes[episode], baseline.episodes[episode]) if a[1] == b[1]]
        if not self._links or not pairs:
            return None
        own, other = max(pairs, key=merit)
        return self._links.episode(arm.episodes[episode][own].key, folder(arm, own), folder(baseline, other))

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


def _named_metrics(names: Sequence[str], measures: dict[str, Measure]) -> list[str]:
    """The keys that the values of `--metric` name. A heading may be typed without its unit, as in "jerk"."""
    headings = {key: measure.heading for key, measure in measures.items()}
    short = {heading.partition(" (")[0].lower(): key for key, heading in headings.items()}
    short |= {heading.lower(): key for key, heading in TASK_SUCCESS.items() if key in measures}
    keys: list[str] = []
    for name in names:
        typed = name.strip().lower()
        keys += measures if typed == "all" else [short.get(typed) or metric_named(name, headings, "--metric")]
    return list(dict.fromkeys(keys))


def _episode_scores(arm: Arm, measure: Measure) -> _Scores:
    return {
        episode: score
        for episode, repeats in sorted(arm.episodes.items())
        if (score := measure.score([rollout.metrics for rollout in repeats.values()], episode))
    }


def _spread(arm: Arm, measure: Measure) -> Json | None:
    """How the score varies between seeds and rollouts, over the episodes that all of them have."""
    repeats = sorted({repeat for own in arm.episodes.values() for repeat in own})
    if len(repeats) < 2:
        return None
    complete = (own for own in arm.episodes.values() if len(own) == len(repeats))
    scores = ([measure.score([own[repeat].metrics], "") for repeat in repeats] for own in complete)
    rows = [row for row in scores if None not in row]
    rates = [rate for column in zip(*rows, strict=True) if (rate := measure.estimate(column)) is not None]
    if len(rates) < len(repeats):
        return None
    each = [{"seed": at[0], "rollout": at[1], "rate": rate} for at, rate in zip(repeats, rates, strict=True)]
    return {"episodes": len(rows), "min": min(rates), "max": max(rates), "sd": statistics.stdev(rates), "each": each}


def _first_difference(own: list[RecordedAction] | None, other: list[RecordedAction] | None) -> Json:
    row = {"status": "same", "step": None, "action": None, "baseline_action": None}
    if own is None or other is None:
        return row | {"status": "unreadable"}
    for step, (ours, theirs) in enumerate(zip_longest(own, other)):
        if not ours or not theirs or (ours.skill, ours.condition) != (theirs.skill, theirs.condition):
            texts = {"action": ours and ours.text, "baseline_action": theirs and theirs.text}
            return {"status": "diverged", "step": step, **texts}
    return row
