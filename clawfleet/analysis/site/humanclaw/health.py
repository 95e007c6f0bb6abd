"""The counts that say how far each run's scores can be trusted."""

from collections.abc import Sequence

from clawfleet.analysis.site.blocks import Cell, Table
from clawfleet.analysis.site.humanclaw.subjects import Subject

HEALTH = {
    "planner_fallbacks": "Planner fallbacks",
    "verifier_fallbacks": "Verifier fallbacks",
    "truncations": "Truncations",
    "refusals": "Refusals",
    "broken_replies_read_as_stop": "Broken replies read as Stop",
    "actions_misread": "Actions misread",
    "actions_guessed": "Actions guessed",
    "falls": "Falls",
    "verifier_overrides": "Verifier overrides",
    "repeated_attempts": "Asked again",
    "faults_retried": "Faults retried",
}
_ORDINARY = ("verifier_overrides", "repeated_attempts", "faults_retried")
_NOTE = (
    "A count leads to its episodes. Red ones can change a score. An unusable answer is asked again, and a fallback "
    "follows the fifth; a fault is the network's or the server's, and never reaches the agent. All but the first "
    "column count finished episodes."
)


def health_table(subjects: Sequence[Subject]) -> Table:
    rows = [(subject.label, [_unfinished(subject), *(_count(subject, key) for key in HEALTH)]) for subject in subjects]
    return Table("What went wrong on the way", ["Run", "Unfinished episodes", *HEALTH.values()], rows, _NOTE)


def _unfinished(subject: Subject) -> Cell:
    count = len(subject.judged.unfinished)
    filters = subject.filters({"Status": "unfinished"}) if count else None
    return Cell(f"{count:,}", alert=bool(count) and not subject.run.verdict, filters=filters)


def _count(subject: Subject, key: str) -> Cell:
    count = subject.judged.health.get(key)
    if not count:
        return Cell("n/a" if count is None else "0")
    filters = subject.filters({HEALTH[key]: "some"}) if subject.run.is_ours else None
    return Cell(f"{count:,}", alert=key not in _ORDINARY, filters=filters)
