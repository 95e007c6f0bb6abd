"""A bill in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from clawfleet.analysis.bill import SERVER_KEYS, total
from clawfleet.analysis.markup import markdown, some
from clawfleet.analysis.run_result import RunResult

_NAMED = 5  # servers of a mixed run; --json has them all


def sentences(result: RunResult) -> list[str]:
    lines = _bill(result.bill) + _savings(result.bill) if result.bill else []
    if result.mixed:
        more = len(result.served_by) - _NAMED
        servers = "; ".join(map(_server, result.served_by[:_NAMED])) + (f"; and {more} more" if more > 0 else "")
        lines.append(f"Mixed: the model changed during the run. It was served by {servers}.")
    return lines


def total_sentence(results: Sequence[RunResult]) -> str:
    bill = total(results)
    dollars = money(bill["known_dollars"])
    if bill["unpriced"]:
        names = some([*map(markdown, bill["unpriced"])])
        dollars = f"{dollars} and an unknown amount for {names}" if bill["known_dollars"] else "price unknown"
    return f"Bill for all {len(results)} runs: {dollars}; {_used(bill)}."


def money(dollars: float) -> str:
    """A cost above zero never reads as $0.00."""
    return f"${dollars:,.2f}" if dollars >= 0.1 or not dollars else f"${max(dollars, 0.0001):.4f}"


def origin(price: Mapping[str, Any]) -> str:
    return markdown(f"prices from {price['source']}" + (f", as of {price['date']}" if price["date"] else ""))


def _bill(bill: dict[str, Any]) -> list[str]:
    calls = bill["calls"]
    if not calls:
        return ["Bill: nothing; no call reached the model."]
    what = _used(bill)
    if bill["dollars"] is None:
        lines = [f"Bill: {what}. The price is unknown; `price` in the model config gives one."]
    else:
        sources = ["as the provider charged"] if bill["charged_calls"] else []
        sources += [f"at {origin(bill['price'])}"] if bill["charged_calls"] < calls else []
        lines = [f"Bill: {money(bill['dollars'])} for {what}, {', or else '.join(sources)}."]
    if unscored := bill.get("unscored_calls"):
        lines.append(f"Of those calls {unscored:,} are not scored: checks of the set-up, and discarded replies.")
    if estimated := bill["estimated_calls"]:
        lines.append(f"The tokens of {estimated:,} calls are estimated, as their usage is not known.")
    return lines


def _used(bill: dict[str, Any]) -> str:
    reasoning = f" ({bill['reasoning_tokens']:,} of them reasoning)" if bill.get("reasoning_tokens") else ""
    tokens = f"{bill['input_tokens']:,} input and {bill['output_tokens']:,} output tokens"
    return f"{tokens}{reasoning} in {bill['calls']:,} calls"


def _savings(bill: dict[str, Any]) -> list[str]:
    def saved(key: str) -> str:
        if (dollars := bill[key]) is None:
            return "the saving is unknown"
        if not dollars:
            return "the price gives no discount for that"
        return f"that saved {money(dollars)}" if dollars > 0 else f"that cost {money(-dollars)} more than it saved"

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


def _server(server: dict[str, Any]) -> str:
    names = ", ".join(f"{key} {markdown(server[key][:120])}" for key in SERVER_KEYS if server.get(key))
    return f"{names or 'an unnamed model'} ({server['calls']:,} calls)"
