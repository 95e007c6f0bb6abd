"""The endpoint benchmark's table and plot."""

from pathlib import Path
from typing import Any

from clawfleet.bench.report import heading, plot, show_spread, table

_COLUMNS = ("concurrency", "timed", "p50 s", "p95 s", "p99 s", "requests/s", "tokens in/s", "tokens out/s", "errors")


def describe(result: dict[str, Any]) -> str:
    rows = result["levels"]
    examples = {kind: message for row in rows for kind, message in row["error_examples"].items()}
    lines = [_title(result), heading(result), "", table([_COLUMNS, *map(_cells, rows)]), ""]
    lines += [f"{kind}, for example: {message}" for kind, message in examples.items()]
    if truncated := sum(row["truncated"] for row in rows):
        lines.append(f"{truncated} answers were cut off at max_tokens.")
    return "\n".join([*lines, _advice(result)])


def draw(result: dict[str, Any], path: Path) -> None:
    rows = [row for row in result["levels"] if row["latency_s"]]
    levels = [row["concurrency"] for row in rows]
    with plot(path, _title(result), panels=2) as (rates, latencies):
        median, low, high = ([row["requests_per_s"][part] for row in rows] for part in ("median", "min", "max"))
        rates.plot(levels, median, "o-", label="median of the rounds")
        rates.fill_between(levels, low, high, alpha=0.2, label="slowest to quickest")
        for row, rate in zip(rows, median, strict=True):
            if failed := sum(row["errors"].values()):
                place = {"xytext": (0, 7), "textcoords": "offset points", "ha": "center"}
                rates.annotate(f"{failed} failed", (row["concurrency"], rate), color="C3", **place)
        for rank in "p50", "p95", "p99":
            latencies.plot(levels, [row["latency_s"][rank] for row in rows], "o-", label=rank)
        for axes, label in (rates, "answers a second"), (latencies, "latency, s"):
            if (knee := result["knee"]) and knee["reached"]:
                axes.axvline(knee["concurrency"], color="grey", linestyle=":", label="knee")
            axes.set_xscale("log", base=2)
            axes.set_xticks(levels, map(str, levels))
            axes.set(xlabel="requests in flight", ylabel=label, ylim=(0, None))
            axes.legend(frameon=False)


def _title(result: dict[str, Any]) -> str:
    name = "".join(char if char.isprintable() else "?" for char in result["model"][:60])
    label = " (simulated provider)" if result["simulated"] else ""
    return f"Model {name}{label}: {result['requests']:,} requests, {result['workload']['prompts']} prompts"


def _cells(row: dict[str, Any]) -> list[str]:
    latencies = [f"{value:.2f}" for value in row["latency_s"].values()] if row["latency_s"] else ["-"] * 3
    tokens = (row[name] for name in ("input_tokens_per_s", "output_tokens_per_s"))
    errors = ", ".join(f"{count} {kind}" for kind, count in row["errors"].items())
    return [
        str(row["concurrency"]),
        str(row["timed_answers"]),
        *latencies,
        show_spread(row["requests_per_s"], ".2f"),
        *(f"{rate['median']:,.0f}" if rate else "-" for rate in tokens),
        f"{errors} of {row['requests']}" if errors else "0",
    ]


def _advice(result: dict[str, Any]) -> str:
    if not (knee := result["knee"]):
        return "No knee: " + ("the sweep was stopped." if result["stopped"] else "too many requests failed.")
    at = knee["concurrency"]
    if knee["reached"]:
        return f"Knee: {at}, {knee['rule']}.\nGive `clawfleet run` --concurrency {at}."
    return (
        f"No knee up to {at}: give `clawfleet run` --concurrency {at} or more, or raise --max-concurrency to find it."
    )
