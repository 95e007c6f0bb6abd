"""What a model's tokens cost: the config's price, or else the vendor's from the table."""

import re
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import orjson
from pydantic import Field, model_validator

from clawfleet.engine.form import Form
from clawfleet.engine.vlm.usage import Usage

if TYPE_CHECKING:
    from clawfleet.engine.vlm.config import ModelConfig

SHORT_TOKENS = 32_000  # no price has a surcharge on prompts up to this, so such calls can be priced as one sum

_TABLE = Path(__file__).with_name("prices.json")  # written by tools/price_table.py
_SNAPSHOT = re.compile(r"-20\d\d-?\d\d-?\d\d$")
_SURCHARGED = ("speed", "inference_geo", "tools", "web_search_options")  # request fields that the table does not price

PerMillion = Annotated[float, Field(ge=0, le=1e6)]
OrAsInput = Annotated[float | None, Field(ge=0, le=1e6)]
Factor = Annotated[float, Field(ge=1, le=100)]


class Price(Form):
    """US dollars for a million tokens, and the factors that multiply them."""

    input: PerMillion
    output: PerMillion  # reasoning included
    cached_input: OrAsInput = None
    cache_write: OrAsInput = None
    flex: Annotated[float, Field(gt=0, le=1)] = 1.0
    batch: Annotated[float, Field(gt=0, le=1)] = 0.5
    priority: Factor = 1.0
    long_context: Annotated[int, Field(ge=SHORT_TOKENS)] | None = None  # a longer prompt takes the next two factors
    long_input: Factor = 1.0
    long_output: Factor = 1.0
    source: str = "the model config"
    date: str | None = None

    def cost(self, usage: Usage, tier: str | None = None, calls: int = 1) -> float:
        """Dollars. With `calls`, `usage` is the sum of that many of like size."""
        read = min(usage.cached_tokens, usage.input_tokens)
        written = min(usage.cache_write_tokens, usage.input_tokens - read)
        given = self.input * (usage.input_tokens - read - written) + self._read * read + self._write * written
        output = self.output * (usage.visible_output_tokens + usage.reasoning_tokens)
        factors = {"flex": self.flex, "batch": self.batch, "priority": self.priority, "fast": self.priority}
        factor = factors.get((tier or "").lower(), 1.0)
        return factor * self._dollars(given, output, usage.input_tokens / calls)

    def most(self, input_tokens: int, output_tokens: int, batch: bool = False) -> float:
        """No call of up to this size costs more, on any tier or else in a batch, and whatever the prefix cache does."""
        given = max(self.input, self._read, self._write) * input_tokens
        factor = self.batch if batch else self.priority
        return factor * self._dollars(given, self.output * output_tokens, input_tokens)

    @model_validator(mode="before")
    @classmethod
    def _is_an_object(cls, value: Any) -> Any:
        if not isinstance(value, dict | Price):
            raise ValueError('expected dollars for a million tokens, such as {"input": 2, "output": 10}')
        return value

    @property
    def _read(self) -> float:
        return self.input if self.cached_input is None else self.cached_input

    @property
    def _write(self) -> float:
        return self.input if self.cache_write is None else self.cache_write

    def _dollars(self, given: float, output: float, prompt_tokens: float) -> float:
        if self.long_context and prompt_tokens > self.long_context:
            given, output = given * self.long_input, output * self.long_output
        return (given + output) / 1e6


def price_of(model: "ModelConfig") -> Price | None:
    """None is unknown. The table speaks only for requests that go to the vendor's own host."""
    if model.price:
        return model.price
    body = model.extra_body or {}
    if model.endpoint_count != 1 or any(key in body for key in _SURCHARGED):
        return None
    price = listed_price(model.endpoint.host or "", model.model, datetime.now(timezone.utc).date().isoformat())
    tier = requested_tier(model)
    plain = tier in ("auto", "default", "standard", "standard_only", "flex", "batch")
    return price if plain or (price and price.priority > 1 and tier in ("priority", "fast")) else None


def requested_tier(model: "ModelConfig") -> str:
    if model.batch:
        return "batch"
    body = model.extra_body or {}
    return str(body.get("service_tier") or body.get("serviceTier") or model.service_tier or "auto").lower()


def listed_price(host: str, name: str, day: str) -> Price | None:
    """A dated snapshot with no row of its own has its model's price."""
    table = orjson.loads(_TABLE.read_bytes())
    rows = [row for row in table["models"] if row["host"] == host and row.get("since", "") <= day]
    name = name.removeprefix("models/")
    for wanted in (name, _SNAPSHOT.sub("", name)):
        if found := [row for row in rows if wanted in row["names"]]:
            return Price(**found[-1]["price"], source=table["source"], date=table["date"])
    return None
