"""What `clawfleet metrics` prints: each task's tables, then the notes that a reader needs about each run."""

from collections import Counter
from collections.abc import Sequence

from clawfleet.analysis import billing, profiling
from clawfleet.analysis.arms import Arm, differing_settings, read_compared_run, settings_table
from clawfleet.analysis.base import Json, RunResult, damage_sentence, recorded_verdict, run_label
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.utils.markup import escaped_markdown_table, markdown, printable, short_list

_HEALTH = {
    "planner_fallbacks": "planner fallbacks",
    "verifier_fallbacks": "verifier fallbacks",
    "broken_replies_read_as_stop": "broken replies read as Stop",
    "actions_misread": "actions that the release's parser read as another",
    "actions_guessed": "unclear actions that the release's parser guessed at",
    "calls_rejected": "rejected tool calls",
    "turns_ended_early": "episodes that the agent left without a Stop",
    "attempts_used_up": "episodes ended by too many tries with no action",
    "truncations": "truncations",
    "refusals": "refusals",
    "verifier_overrides": "verifier overrides",
    "faults_retried": "faults retried",
    "timeouts": "timeouts",
    "falls": "falls out of the world",
}
_OUTAGE = "The release scores an outage as a fallback: a blind walk (planner) or an unchecked action (verifier)."
_SIMULATED = "Replies came from the simulated provider, which never looks at the image."
_MANY = 3  # with at least this many runs, a note that holds for all of them is given once


def format_results(results: Sequence[RunResult]) -> str:
    """The tables and notes in Markdown."""
    blocks = []
    for task in dict.fromkeys([*TASK_ANALYSES, *(result.task for result in results)]):
        blocks += TASK_ANALYSES[task].tables([result for result in results if result.task == task])
    bills = [billing.total_sentence(results)] if sum(bool(result.bill) for result in results) > 1 else []
    return "\n\n".join([*blocks, *_settings_tables(results), *run_notes(results), *bills])


def result_as_json(result: RunResult) -> Json:
    """The summary's keys, if any episode is scored, and everything else under `run`."""
    analysis, verdict = TASK_ANALYSES[result.task], recorded_verdict(result)
    rest = {key: value for key, value in vars(result).items() if key not in ("summary", "episodes")}
    statistics = analysis.statistics(result) | {"early_stop": verdict and vars(verdict)}
    run = {"complete": result.complete, **rest, "output": str(result.output), "statistics": statistics}
    return {**(analysis.judged(result).summary or {}), "run": run}


def _settings_tables(results: Sequence[RunResult]) -> list[str]:
    if len(results) < 2 or len({result.task for result in results}) > 1:
        return []
    names = [result.name for result in results]
    names = names if len(set(names)) == len(names) else [str(result.output) for result in results]
    arms = [Arm(name, [read_compared_run(result)]) for name, result in zip(names, results, strict=True)]
    settings = differing_settings(arms)
    return [escaped_markdown_table(*settings_table(settings, names))] if settings else []


def run_notes(results: Sequence[RunResult]) -> list[str]:
    """A Markdown paragraph for each run, after one for what holds for all of them."""
    many = len(results) >= _MANY
    differences = _common([result.differences for result in results]) if many else []
    notes = [_own_notes(result, differences) for result in results]
    shared = _common(notes) if many else []
    if differences:
        shared.insert(0, f"Not comparable with the paper: {', '.join(differences)}.")
    paragraphs = [(f"Each of the {len(results)} runs:", shared)] if shared else []
    if many and _SIMULATED not in shared and any(result.simulated for result in results):
        paragraphs.append(("Each run that is marked simulated:", [_SIMULATED]))
    given = {line for _, lines in paragraphs for line in lines}
    for result, lines in zip(results, notes, strict=True):
        paragraphs.append((_heading(result), [line for line in lines if line not in given]))
    return ["\n- ".join(map(printable, [heading, *lines])) for heading, lines in paragraphs]


def _common(lists: Sequence[list[str]]) -> list[str]:
    return [item for item in lists[0] if all(item in other for other in lists)]


def _heading(result: RunResult) -> str:
    if result.planned is None:
        found = len(result.episodes) + len(result.unfinished)
        done = f"{len(result.episodes)} of {found} rollouts found are scored"
    else:
        done = f"{result.planned - len(result.unfinished)} of {result.planned} episodes finished"
    return f"{run_label(result)}: {done}, in {result.output}"


def _own_notes(result: RunResult, given: list[str]) -> list[str]:
    """The notes on one run. `given` are the differences from the paper that were already given for all runs."""
    lines = []
    if verdict := recorded_verdict(result):
        lines.append(
            f"Stopped early: {markdown(verdict.reason)}. Only the first {verdict.length} episodes of the screening "
            f"order are scored. Over all {result.planned} that rate lies in {verdict.low:.1f}-{verdict.high:.1f}%; "
            "unlike those in the tables, this interval allows for the stop."
        )
    elif result.unfinished:
        lines.append(f"Incomplete: {markdown(result.cause or '')}")
        bias = " Short episodes finish first, so a partial score is biased." if result.episodes else ""
        lines.append(f"Not scored: {short_list(list(result.unfinished))}.{bias}")
    if result.simulated:
        lines.append(_SIMULATED)
    if given:
        if further := [difference for difference in result.differences if difference not in given]:
            lines.append(f"Also unlike the paper: {', '.join(further)}.")
    elif not result.comparable:
        standing = "Not known to be comparable" if result.from_release else "Not comparable"
        lines.append(f"{standing} with the paper: {', '.join(result.differences) or 'simulated replies'}.")
    elif result.complete:
        lines.append("Comparable with the paper: its episodes, scenes, body, weights, prompts and settings.")
    timing = profiling.timing_sentences(result.timing) if result.timing else []
    return [*lines, *_health_notes(result), *_fault_notes(result), *billing.bill_sentences(result), *timing]


def _fault_notes(result: RunResult) -> list[str]:
    """Damaged files, restarted actors, and replays that drifted from their journals."""
    lines = [f"Files {markdown(damage_sentence(result.damaged))}."] if result.damaged else []
    if causes := Counter(restart["cause"] for restart in result.restarts):
        listed = short_list([f"{cause} ({count})" for cause, count in causes.most_common()])
        outcome = "went on from the journal" + " or started afresh" * bool(result.health.get("fresh_starts"))
        lines.append(f"Actors lost: {len(result.restarts)}; their episodes {outcome}. Causes: {listed}.")
    if drift := result.drift_m:
        lines.append(
            f"Replayed up to {max(drift.values()):.2g} m from their journals, as on other hardware, so their later "
            f"steps may differ from an undisturbed run's: {short_list(list(drift))}."
        )
    return lines


def _health_notes(result: RunResult) -> list[str]:
    lines, health = [], result.health
    if counts := [f"{words} {health[key]}" for key, words in _HEALTH.items() if health.get(key)]:
        lines.append(f"In {health['steps']} steps: {', '.join(counts)}.")
    if starts := health.get("fresh_starts"):
        lines.append(f"Fresh starts: {starts}. Each gave an unfinished episode a further try, from its first step.")
    if result.from_release and (health["planner_fallbacks"] or health["verifier_fallbacks"]):
        lines.append(f"{_OUTAGE} Fallbacks that got no reply at all: {health['fallbacks_without_reply']}.")
    if unchecked := health.get("unchecked_steps"):
        lines.append(f"Steps whose file is missing or damaged, and may hide a fallback: {unchecked}.")
    return lines
