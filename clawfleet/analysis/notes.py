"""What a reader must know about each row of the tables."""

from collections import Counter
from collections.abc import Mapping, Sequence

from clawfleet.analysis import bill_report, bottleneck
from clawfleet.analysis.markup import markdown, printable, some
from clawfleet.analysis.run_result import RunResult
from clawfleet.analysis.screening import Verdict

_HEALTH = {
    "planner_fallbacks": "planner fallbacks",
    "verifier_fallbacks": "verifier fallbacks",
    "broken_replies_read_as_stop": "broken replies read as Stop",
    "actions_misread": "actions that the release's parser read as another",
    "actions_guessed": "unclear actions that the release's parser guessed at",
    "truncations": "truncations",
    "refusals": "refusals",
    "verifier_overrides": "verifier overrides",
    "faults_retried": "faults retried",
    "timeouts": "timeouts",
    "falls": "falls out of the world",
}
_OUTAGE = "The release scores an outage as a fallback: a blind walk (planner) or an unchecked action (verifier)."
_SIMULATED = "Replies came from the simulated provider, which never looks at the image."
_MANY = 3  # from this many rows on, what holds for all is said once


def marks(result: RunResult, verdict: Verdict | None) -> list[str]:
    held = {
        "simulated": result.simulated,
        "mixed": result.mixed,
        "stopped early": verdict,
        "partial": not result.complete,
    }
    return [mark for mark, holds in held.items() if holds]


def label(result: RunResult, verdict: Verdict | None) -> str:
    found = marks(result, verdict)
    return markdown(result.name) + (f" ({', '.join(found)})" if found else "")


def notes(results: Sequence[RunResult], verdicts: Sequence[Verdict | None]) -> list[str]:
    """A paragraph for each run, after one for all."""
    many = len(results) >= _MANY
    differences = _common([result.differences for result in results]) if many else []
    remarks = [_remarks(result, verdict, differences) for result, verdict in zip(results, verdicts, strict=True)]
    shared = _common(remarks) if many else []
    if differences:
        shared.insert(0, f"Not comparable with the paper: {', '.join(differences)}.")
    paragraphs = [(f"Each of the {len(results)} runs:", shared)] if shared else []
    if many and _SIMULATED not in shared and any(result.simulated for result in results):
        paragraphs.append(("Each run that is marked simulated:", [_SIMULATED]))
    said = {line for _, lines in paragraphs for line in lines}
    for result, verdict, lines in zip(results, verdicts, remarks, strict=True):
        paragraphs.append((_heading(result, verdict), [line for line in lines if line not in said]))
    return ["\n- ".join(map(printable, [heading, *lines])) for heading, lines in paragraphs]


def _common(lists: Sequence[list[str]]) -> list[str]:
    return [item for item in lists[0] if all(item in other for other in lists)]


def _heading(result: RunResult, verdict: Verdict | None) -> str:
    if result.planned is None:
        found = len(result.episodes) + len(result.unfinished)
        done = f"{len(result.episodes)} of {found} rollouts found are scored"
    else:
        done = f"{result.planned - len(result.unfinished)} of {result.planned} episodes finished"
    return f"{label(result, verdict)}: {done}, in {result.output}"


def _remarks(result: RunResult, verdict: Verdict | None, said: list[str]) -> list[str]:
    """`said` are the differences from the paper that have been given for all runs."""
    lines = []
    if verdict:
        lines.append(
            f"Stopped early: {markdown(verdict.reason)}. Only the first {verdict.length} episodes of the screening "
            f"order are scored. Over all {result.planned} that rate lies in {verdict.low:.1f}-{verdict.high:.1f}%; "
            "unlike those in the tables, this interval allows for the stop."
        )
    elif result.unfinished:
        lines.append(f"Incomplete: {markdown(result.cause or '')}")
        bias = " Short episodes finish first, so a partial score is biased." if result.episodes else ""
        lines.append(f"Not scored: {some(list(result.unfinished))}.{bias}")
    if result.simulated:
        lines.append(_SIMULATED)
    if said:
        if further := [difference for difference in result.differences if difference not in said]:
            lines.append(f"Also unlike the paper: {', '.join(further)}.")
    elif not result.comparable:
        standing = "Not known to be comparable" if result.planned is None else "Not comparable"
        lines.append(f"{standing} with the paper: {', '.join(result.differences) or 'simulated replies'}.")
    elif result.complete:
        lines.append("Comparable with the paper: its episodes, scenes, body, weights, prompts and settings.")
    timing = bottleneck.sentences(result.timing) if result.timing else []
    return [*lines, *_health(result), *_disturbances(result), *bill_report.sentences(result), *timing]


def damage_sentence(damaged: Mapping[str, str]) -> str:
    """Plain text."""
    listed = some([f"{name} ({cause})" for name, cause in damaged.items()])
    return f"lost or damaged: {listed}; --resume rebuilds what the journals hold"


def _disturbances(result: RunResult) -> list[str]:
    lines = [f"Files {markdown(damage_sentence(result.damaged))}."] if result.damaged else []
    if causes := Counter(restart["cause"] for restart in result.restarts):
        listed = some([f"{cause} ({count})" for cause, count in causes.most_common()])
        lines.append(f"Actors lost: {len(result.restarts)}; their episodes went on from the journal. Causes: {listed}.")
    if drift := result.drift_m:
        lines.append(
            f"Replayed up to {max(drift.values()):.2g} m from their journals, as on other hardware, so their later "
            f"steps may differ from an undisturbed run's: {some(list(drift))}."
        )
    return lines


def _health(result: RunResult) -> list[str]:
    lines, health = [], result.health
    if counts := [f"{words} {health[key]}" for key, words in _HEALTH.items() if health.get(key)]:
        lines.append(f"In {health['steps']} steps: {', '.join(counts)}.")
    if result.planned is None and (health["planner_fallbacks"] or health["verifier_fallbacks"]):
        lines.append(f"{_OUTAGE} Fallbacks that got no reply at all: {health['fallbacks_without_reply']}.")
    if unchecked := health.get("unchecked_steps"):
        lines.append(f"Steps whose file is missing or damaged, and may hide a fallback: {unchecked}.")
    return lines
