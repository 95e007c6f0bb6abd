"""What a reader must know before trusting a comparison."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from clawfleet.analysis.arms import Arm
from clawfleet.analysis.markup import some
from clawfleet.analysis.notes import damage_sentence
from clawfleet.analysis.plays import Run

_TEST_BED = ("world", "renderer", "split", "release", "weights", "precision", "solver_steps", "max_steps", "scoring")


def caveats(arms: Sequence[Arm], pairs: Sequence[tuple[Arm, Arm]], settings: Iterable[str]) -> list[str]:
    """Plain text. `settings` are those that differ."""
    holders: dict[str, list[str]] = defaultdict(list)
    for arm in arms:
        for remark in dict.fromkeys(remark for run in arm.runs for remark in _remarks(run, len(arm.runs) > 1)):
            holders[remark].append(arm.name)
    lines = [
        f"{'All' if len(names) == len(arms) else ', '.join(names)}: {remark}." for remark, names in holders.items()
    ]
    if parts := [part for part in _TEST_BED if any(name.partition(".")[0] == part for name in settings)]:
        lines.append(f"The arms differ in {', '.join(parts)}, so a difference need not be the agent's.")
    for arm, baseline in pairs:
        counts = len(arm.episodes), len(baseline.episodes)
        if (shared := len(arm.episodes.keys() & baseline.episodes.keys())) < max(counts):
            paired = f"only the {shared} in both are paired" if shared else "none is in both, so nothing is paired"
            sizes = f"{arm.name} has {counts[0]} and {baseline.name} has {counts[1]}"
            lines.append(f"The scored episodes differ: {sizes}; {paired}.")
    return lines


def _remarks(run: Run, pooled: bool) -> Iterator[str]:
    result, which = run.result, f"seed {run.seed} is " if pooled else ""
    if run.verdict:
        yield (
            f"{which}stopped early ({run.verdict.reason}), and scored on the first {run.verdict.length} episodes of "
            "the screening order; these intervals do not allow for that stop"
        )
    elif not run.plays:
        yield f"{which}without a scored episode" + (f" ({result.cause})" if result.cause else "")
    elif result.unfinished:
        yield f"{which}partial, without {some([*result.unfinished], 2)}; short episodes finish first, which biases it"
    if result.damaged:
        yield f"{which and which.replace(' is ', ' has ')}files {damage_sentence(result.damaged)}"
    if result.simulated:
        yield "replies came from the simulated provider"
    if result.mixed:
        yield f"{which}mixed, since the model changed during the run"
    if not run.is_ours:
        yield "written without a run.json, as by the release, so its model and most other settings are unknown"
        if fallbacks := result.health["planner_fallbacks"] + result.health["verifier_fallbacks"]:
            yield f"{fallbacks} fallbacks, which is how the release scores an outage"
    elif not result.comparable:
        yield f"not comparable with the paper ({', '.join(result.differences) or 'simulated replies'})"
