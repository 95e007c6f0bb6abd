"""A disturbed run's files against its twin's, and its journals against what the provider answered."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clawfleet.bench.mock_provider import Receipt
from clawfleet.engine.store.calls import read_calls


class Kill(NamedTuple):
    """A time, by the monotonic clock, in which an answer could not reach the journal."""

    kind: str
    began: float
    ended: float


def results_in(output: Path) -> dict[str, Any]:
    """Every bit of every result. Only the health files are left out, since they hold timings."""
    found: dict[str, Any] = {}
    for path in sorted([*output.glob("*/rollout_00/*"), *output.glob("metrics_summary.json")]):
        name = str(path.relative_to(output))
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                found |= {f"{name}:{key}": (value.shape, value.tobytes()) for key, value in arrays.items()}
        elif path.name != "health.json":
            found[name] = path.read_bytes()
    return found


def differing(ours: Mapping[str, Any], twins: Mapping[str, Any]) -> list[str]:
    """The episodes, and the summary, in which any bit differs or any file is missing."""
    return sorted({Path(name).parts[0] for name in {*ours, *twins} if ours.get(name) != twins.get(name)})


def journalled(output: Path) -> dict[int, str]:
    """The episode of each receipt that is on disk."""
    paths = output.glob("journal/*.jsonl.gz")
    usages = [(call.reply.usage, path.name.split(".")[0]) for path in paths for call in read_calls(path)]
    return {usage["receipt"]: episode for usage, episode in usages if usage}


def repeats(
    receipts: Sequence[Receipt],
    kept: Mapping[int, str],
    once_kept: Collection[int],
    kills: Sequence[Kill],
    destroyed: Collection[int] = (),
) -> list[dict[str, Any]]:
    """Each answer that is in no journal, with the kind of fault that excuses that, or None.

    It was in flight at a kill if it was never seen on disk, and its episode asked nothing else between it and the kill.
    """
    episodes = {receipts[number].digest: episode for number, episode in kept.items()}
    checks = _checks(receipts, {*kept, *once_kept, *destroyed}, episodes.keys())
    answers = [(n, each) for n, each in enumerate(receipts) if n in kept or not (each.flawed or n in checks)]
    found = []
    for at, (number, receipt) in enumerate(answers):
        if number in kept:
            continue
        episode, excuse = episodes.get(receipt.digest), "damaged_journal" if number in destroyed else None
        following = next((each for _, each in answers[at + 1 :] if episodes.get(each.digest) == episode), None)
        if not excuse and following and following.digest == receipt.digest and number not in once_kept:
            excuse = next((k.kind for k in kills if receipt.at <= k.ended and k.began <= following.at), None)
        found.append({"episode": episode, "receipt": number, "in_flight_at": excuse})
    return found


def _checks(receipts: Sequence[Receipt], recorded: Collection[int], of_episodes: Collection[str]) -> set[int]:
    """Each flawed reply allows one check: a repeat of a request that is on disk, or one that no episode makes."""
    checks, seen, allowed = set(), set(), 0
    for number, (digest, _, flawed) in enumerate(receipts):
        if flawed:
            allowed += 1
        elif number in recorded:
            seen.add(digest)
        elif allowed and (digest in seen or digest not in of_episodes):
            checks.add(number)
            allowed -= 1
    return checks
