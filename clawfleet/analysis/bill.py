"""What a run has cost and what served it, over every answered call, in unfinished episodes too."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from clawfleet.analysis.run_result import RunResult
from clawfleet.engine.form import validated
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.metrics.tally import Tally, tally
from clawfleet.engine.store.calls import read_calls
from clawfleet.engine.store.journal import journal_path
from clawfleet.engine.store.manifest import NAME, RunManifest
from clawfleet.engine.store.rollout import Outcome
from clawfleet.engine.vlm.price import Price

SERVER_KEYS = ("model", "provider", "fingerprint", "revision")


class _Launch(BaseModel):
    unscored: list[Tally] = []
    fingerprints: set[str] = set()  # not recorded of a vendor, whose own change from day to day


def spent(output: Path, manifest: RunManifest, outcomes: Mapping[str, Outcome], price: Price | None) -> Spend:
    return priced([*answered(output, manifest, outcomes), *unscored(output, manifest)], price)


def of_run(output: Path, manifest: RunManifest, tallies: Sequence[Tally]) -> dict[str, Any] | None:
    """The bill of the episodes' calls, which are `tallies`, and of the unscored ones. None if there is no call."""
    others, price = unscored(output, manifest), recorded_price(output, manifest)
    if not (tallies or others):
        return None
    return as_json(priced([*tallies, *others], price), price) | {"unscored_calls": sum(row.calls for row in others)}


def unscored(output: Path, manifest: RunManifest) -> list[Tally]:
    """Replies that were paid for and are in no journal: those to checks, and those that were discarded or lost."""
    launches = (validated(_Launch, launch, f"run {output / NAME}: launches") for launch in manifest.launches)
    return [row for launch in launches for row in launch.unscored]


def priced(tallies: Iterable[Tally], price: Price | None) -> Spend:
    return sum((Spend.of_tally(row, price) for row in tallies), Spend())


def answered(output: Path, manifest: RunManifest, outcomes: Mapping[str, Outcome]) -> list[Tally]:
    tallies = []
    for episode in manifest.episodes:
        if outcome := outcomes.get(episode.key):
            tallies += outcome.tallies
        else:
            tallies += tally(read_calls(journal_path(output, episode)))
    return tallies


def recorded_price(output: Path, manifest: RunManifest) -> Price | None:
    """The last launch's, which prices the whole run."""
    row = manifest.launches[-1].get("price") if manifest.launches else None
    return None if row is None else validated(Price, row, f"run {output / NAME}: launches: price")


def as_json(spend: Spend, price: Price | None) -> dict[str, Any]:
    # Rounded, so that the order in which calls were summed does not show.
    figures = {key: round(value, 9) if isinstance(value, float) else value for key, value in vars(spend).items()}
    return figures | {"price": price and price.model_dump()}


def served_by(tallies: Iterable[Tally]) -> list[dict[str, Any]]:
    counts: Counter[tuple[str | None, ...]] = Counter()
    for row in tallies:
        counts[row.model, row.provider, row.fingerprint, row.revision] += row.calls
    rows = [dict(zip(SERVER_KEYS, server, strict=True), calls=calls) for server, calls in counts.most_common()]
    return [{key: value for key, value in row.items() if value or key != "provider"} for row in rows]


def is_mixed(servers: list[dict[str, Any]]) -> bool:
    """A reply with no name, such as a refusal, shows no change. A revision named midway does.

    Fingerprints do not count, since OpenAI serves one model under several at once.
    """
    given = [{server[key] for server in servers if server.get(key)} for key in ("model", "provider")]
    return any(len(values) > 1 for values in [*given, {server["revision"] for server in servers}])


def changed_between_launches(manifest: RunManifest) -> bool:
    """Whether two launches were served under fingerprints of which they share none."""
    seen = [validated(_Launch, launch, f"run {NAME}: launches").fingerprints for launch in manifest.launches]
    return any(a.isdisjoint(b) for a, b in combinations({frozenset(each) for each in seen if each}, 2))


def total(results: Sequence[RunResult]) -> dict[str, Any]:
    """`dollars` is None if any run's is; `known_dollars` sums those of the others."""
    bills = [result.bill for result in results if result.bill]
    unpriced = [result.name for result in results if result.bill and result.bill["dollars"] is None]
    known = round(math.fsum(bill["dollars"] or 0 for bill in bills), 9)
    counts = {key: sum(bill[key] for bill in bills) for key in ("calls", "input_tokens", "output_tokens")}
    return {"dollars": None if unpriced else known, "known_dollars": known, "unpriced": unpriced, **counts}
