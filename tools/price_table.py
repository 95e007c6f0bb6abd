"""Rewrites the price table from the installed genai-prices (0.4 or later, MIT), which clawfleet itself does not need.

pip install -U genai-prices && python tools/price_table.py
"""

import json
import re
from collections.abc import Iterator
from datetime import date, datetime, time, timezone
from pathlib import Path
from typing import Any

import genai_prices
from genai_prices.data import providers

TABLE = Path(__file__).parents[1] / "clawfleet/engine/vlm/prices.json"

_HOSTS = {"openai": "api.openai.com", "anthropic": "api.anthropic.com", "google": "generativelanguage.googleapis.com"}
_WANTED = {
    "openai": r"gpt-(4o|4\.1|[5-9])|o[134]",
    "anthropic": r"claude-[a-z]+-\d",
    "google": r"gemini-(2\.5|[3-9]|rob)",
}
_UNWANTED = r"audio|realtime|tts|transcribe|search|image|live|streaming|cyber|health|law|rosalind|:|ft-"
_KINDS = {"input": "input", "output": "output", "cached_input": "cache_read", "cache_write": "cache_write"}


def rows(provider: Any, today: date) -> Iterator[dict[str, Any]]:
    """For each model, today's price and then each announced change."""
    for model in provider.models:
        if model.deprecated or not re.match(_WANTED[provider.id], model.id) or re.search(_UNWANTED, model.id):
            continue
        names = sorted(name for name in {model.id, *_names(model.match)} if provider.find_model(name) is model)
        dated = [*(model.prices if isinstance(model.prices, list) else ()), *(model.price_variants or ())]
        for day in sorted({today, *(max(today, item.constraint.start_date) for item in dated if item.constraint)}):
            since = {"since": day.isoformat()} if day > today else {}
            yield {"host": _HOSTS[provider.id], "names": names, **since, "price": _price(model, day)}


def _names(match: Any) -> Iterator[str]:
    yield from (getattr(match, key) for key in ("equals", "starts_with") if hasattr(match, key))
    for clause in getattr(match, "or_", ()):
        yield from _names(clause)


def _price(model: Any, day: date) -> dict[str, float]:
    def rates(tier: str) -> dict[str, Any]:
        prices = vars(model.get_prices(datetime.combine(day, time(12), timezone.utc), {"service_tier": tier}))
        return {ours: rate for ours, theirs in _KINDS.items() if (rate := prices.get(f"{theirs}_mtok")) is not None}

    standard = rates("default")
    price = {kind: _base(rate) for kind, rate in standard.items()}
    for tier in ("flex", "priority"):  # vendors round the cached rate, which would give another factor
        factors = {_base(rates(tier)[kind]) / price[kind] for kind in ("input", "output")} - {1}
        price |= {tier: round(max(factors), 4)} if factors else {}
    for kind in ("input", "output"):
        for step in getattr(standard[kind], "tiers", ()):
            price |= {"long_context": step.start, f"long_{kind}": round(float(step.price) / price[kind], 4)}
    return price


def _base(rate: Any) -> float:
    return float(getattr(rate, "base", rate))


if __name__ == "__main__":
    today = date.today()
    lines = ",\n".join(json.dumps(row) for p in providers if p.id in _HOSTS for row in rows(p, today))
    head = f'"source": "genai-prices {genai_prices.__version__}", "date": "{today}"'
    TABLE.write_text(f'{{{head}, "models": [\n{lines}\n]}}\n')
