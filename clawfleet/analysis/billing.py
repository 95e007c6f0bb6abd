"""A run's bill, and which models served it. Both cover every answered call, in unfinished episodes too.

"Tallies" are the `CallGroup`s that `health.json` stores under that key.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from clawfleet.analysis.base import RunResult
from clawfleet.engine.metrics.spend import CallGroup, Spend, group_calls
from clawfleet.engine.store.journal import abandoned_journals, journal_path, read_calls
from clawfleet.engine.store.manifest import MANIFEST_FILE, RunManifest
from clawfleet.engine.store.rollout import Outcome
from clawfleet.engine.vlm.usage import Price
from clawfleet.utils.markup import markdown, short_list
from clawfleet.utils.strict_model import validated

CLOSING_FOLDER = "closing"  # has the calls that outside agents made after their episodes' last steps
SERVER_KEYS = ("model", "provider", "fingerprint", "revision")
_MAX_SERVERS = 5  # named in the note on a mixed run; --json has them all


class _LaunchBilling(BaseModel):
    """The fields of a launch in `run.json` that billing reads."""

    unscored: list[CallGroup] = []
    fingerprints: set[str] = set()  # not recorded for vendors' APIs, whose fingerprints change from day to day


def run_spend(output: Path, manifest: RunManifest, outcomes: Mapping[str, Outcome], price: Price | None) -> Spend:
    return price_tallies([*episode_tallies(output, manifest, outcomes), *unscored_tallies(output, manifest)], price)


def run_bill(output: Path, manifest: RunManifest, tallies: Sequence[CallGroup]) -> dict[str, Any] | None:
    """The bill for the episodes' calls, given as `tallies`, and for the unscored calls. None if there is no call."""
    others, price = unscored_tallies(output, manifest), recorded_price(output, manifest)
    if not (tallies or others):
        return None
    spend = price_tallies([*tallies, *others], price)
    return spend_as_json(spend, price) | {"unscored_calls": sum(row.calls for row in others)}


def unscored_tallies(output: Path, manifest: RunManifest) -> list[CallGroup]:
    """Replies that were paid for and are in no episode's journal: those to checks, and any that no score rests on."""
    discarded = [row for launch in _launches(output, manifest) for row in launch.unscored]
    return [*discarded, *(row for path in unscored_journals(output) for row in group_calls(read_calls(path)))]


def unscored_journals(output: Path) -> list[Path]:
    """The journals of episodes that were started afresh, and the files of calls that came after an episode's end."""
    return [*abandoned_journals(output), *sorted((output / CLOSING_FOLDER).glob("*.jsonl.gz"))]


def _launches(output: Path, manifest: RunManifest) -> list[_LaunchBilling]:
    return [validated(_LaunchBilling, row, f"run {output / MANIFEST_FILE}: launches") for row in manifest.launches]


def price_tallies(tallies: Iterable[CallGroup], price: Price | None) -> Spend:
    return sum((Spend.of_group(row, price) for row in tallies), Spend())


def episode_tallies(output: Path, manifest: RunManifest, outcomes: Mapping[str, Outcome]) -> list[CallGroup]:
    """The calls of all episodes: from the outcome of a finished one, and otherwise from its journal."""
    tallies = []
    for episode in manifest.episodes:
        if outcome := outcomes.get(episode.key):
            tallies += outcome.tallies
        else:
            tallies += group_calls(read_calls(journal_path(output, episode)))
    return tallies


def recorded_price(output: Path, manifest: RunManifest) -> Price | None:
    """The price that the last launch recorded, which applies to the whole run."""
    row = manifest.launches[-1].get("price") if manifest.launches else None
    return None if row is None else validated(Price, row, f"run {output / MANIFEST_FILE}: launches: price")


def spend_as_json(spend: Spend, price: Price | None) -> dict[str, Any]:
    # Rounded, so that the order in which calls were summed does not show.
    figures = {key: round(value, 9) if isinstance(value, float) else value for key, value in vars(spend).items()}
    return figures | {"price": price and price.model_dump()}


def served_by(tallies: Iterable[CallGroup]) -> list[dict[str, Any]]:
    counts: Counter[tuple[str | None, ...]] = Counter()
    for row in tallies:
        counts[row.model, row.provider, row.fingerprint, row.revision] += row.calls
    rows = [dict(zip(SERVER_KEYS, server, strict=True), calls=calls) for server, calls in counts.most_common()]
    return [{key: value for key, value in row.items() if value or key != "provider"} for row in rows]


def is_mixed(output: Path, manifest: RunManifest, servers: list[dict[str, Any]]) -> bool:
    """Whether the model changed during the run.

    A reply with no model name, such as a refusal, is no change, but a revision that first appears midway is one.
    OpenAI serves one model under several fingerprints at once, so those count only if two launches share none.
    """
    named = [{server[key] for server in servers if server.get(key)} for key in ("model", "provider")]
    if any(len(values) > 1 for values in [*named, {server["revision"] for server in servers}]):
        return True
    fingerprints = {frozenset(launch.fingerprints) for launch in _launches(output, manifest) if launch.fingerprints}
    return any(a.isdisjoint(b) for a, b in combinations(fingerprints, 2))


def total_bill(results: Sequence[RunResult]) -> dict[str, Any]:
    """Sums the runs' bills. `dollars` is None if any run has no price; `known_dollars` sums the others."""
    bills = [result.bill for result in results if result.bill]
    unpriced = [result.name for result in results if result.bill and result.bill["dollars"] is None]
    known = round(math.fsum(bill["dollars"] or 0 for bill in bills), 9)
    counts = {key: sum(bill[key] for bill in bills) for key in ("calls", "input_tokens", "output_tokens")}
    return {"dollars": None if unpriced else known, "known_dollars": known, "unpriced": unpriced, **counts}


# The bill as text


def bill_sentences(result: RunResult) -> list[str]:
    lines = _cost_sentences(result.bill) + _saving_sentences(result.bill) if result.bill else []
    if result.mixed:
        servers = "; ".join(map(_server_text, result.served_by[:_MAX_SERVERS]))
        if (more := len(result.served_by) - _MAX_SERVERS) > 0:
            servers += f"; and {more} more"
        lines.append(f"Mixed: the model changed during the run. It was served by {servers}.")
    return lines


def total_sentence(results: Sequence[RunResult]) -> str:
    bill = total_bill(results)
    dollars = format_dollars(bill["known_dollars"])
    if bill["unpriced"]:
        names = short_list([*map(markdown, bill["unpriced"])])
        dollars = f"{dollars} and an unknown amount for {names}" if bill["known_dollars"] else "price unknown"
    return f"Bill for all {len(results)} runs: {dollars}; {_usage_text(bill)}."


def format_dollars(dollars: float) -> str:
    """A cost above zero never reads as $0.00."""
    return f"${dollars:,.2f}" if dollars >= 0.1 or not dollars else f"${max(dollars, 0.0001):.4f}"


def price_source(price: Mapping[str, Any]) -> str:
    return markdown(f"prices from {price['source']}" + (f", as of {price['date']}" if price["date"] else ""))


def _cost_sentences(bill: dict[str, Any]) -> list[str]:
    calls = bill["calls"]
    if not calls:
        return ["Bill: nothing; no call reached the model."]
    what = _usage_text(bill)
    if bill["dollars"] is None:
        lines = [f"Bill: {what}. The price is unknown; `price` in the model config gives one."]
    else:
        sources = ["as the provider charged"] if bill["charged_calls"] else []
        sources += [f"at {price_source(bill['price'])}"] if bill["charged_calls"] < calls else []
        lines = [f"Bill: {format_dollars(bill['dollars'])} for {what}, {', or else '.join(sources)}."]
    if unscored := bill.get("unscored_calls"):
        lines.append(f"Of those calls {unscored:,} are not scored: checks of the set-up, and discarded replies.")
    if estimated := bill["estimated_calls"]:
        lines.append(f"The tokens of {estimated:,} calls are estimated, as their usage is not known.")
    return lines


def _usage_text(bill: dict[str, Any]) -> str:
    reasoning = f" ({bill['reasoning_tokens']:,} of them reasoning)" if bill.get("reasoning_tokens") else ""
    tokens = f"{bill['input_tokens']:,} input and {bill['output_tokens']:,} output tokens"
    return f"{tokens}{reasoning} in {bill['calls']:,} calls"


def _saving_sentences(bill: dict[str, Any]) -> list[str]:
    def saved(key: str) -> str:
        if (dollars := bill[key]) is None:
            return "the saving is unknown"
        if not dollars:
            return "the price gives no discount for that"
        amount = format_dollars(abs(dollars))
        return f"that saved {amount}" if dollars > 0 else f"that cost {amount} more than it saved"

    lines = []
    if bill["cached_tokens"] or bill["cache_write_tokens"]:
        counts = f"{bill['cached_tokens']:,} input tokens read, {bill['cache_write_tokens']:,} written"
        lines.append(f"Prefix cache: {counts}; {saved('saved_by_prefix_cache')}.")
    if bill["flex_calls"]:
        lines.append(f"Flex tier: {bill['flex_calls']:,} calls; {saved('saved_by_flex')}.")
    if bill.get("batch_calls"):
        lines.append(f"Batches: {bill['batch_calls']:,} calls; {saved('saved_by_batch')}.")
    if bill["reused_calls"]:
        counts = f"{bill['reused_calls']:,} calls and {bill['reused_tokens']:,} tokens are not in the bill"
        lines.append(f"Response cache: {counts}; {saved('saved_by_response_cache')}.")
    return lines


def _server_text(server: dict[str, Any]) -> str:
    names = ", ".join(f"{key} {markdown(server[key][:120])}" for key in SERVER_KEYS if server.get(key))
    return f"{names or 'an unnamed model'} ({server['calls']:,} calls)"
