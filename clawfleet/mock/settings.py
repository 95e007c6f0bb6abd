"""The simulated provider's settings, its rate limit, and a model config that reaches it.

The command line imports this module, so it stays light.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from clawfleet.errors import InputError

API_ERRORS = ("server_error", "throttle", "quota", "unauthorized")  # the faults that a wire format has an error for
FAULTS = (*API_ERRORS, "hang", "drop", "html", "cut", "gateway_timeout", "gave_up")
ODDITIES = ("prose", "truncated", "refusal", "empty")
BATCH_FAULTS = ("expired", "cancelled", "failed", "incomplete", "server_error", "throttle", "quota", "hang", "drop")


@dataclass(frozen=True, kw_only=True)
class MockSettings:
    """How the provider behaves. A fault is a failure of the service, and an oddity is an unusable reply."""

    seed: int = 0
    published_workload: bool = False  # whether actions and verdicts follow the frequencies of a published run
    reasoning: bool = False  # whether replies come with reasoning text, which adds no tokens
    latency_s: float = 0.0  # the median of a log-normal
    latency_sigma: float = 0.4  # the standard deviation of its logarithm
    slots: int | None = None  # requests served at once; the rest queue
    requests_per_s: float | None = None  # beyond this, and a burst of one second's worth, it answers 429
    wait_hints: bool = True  # whether a 429 says when to come back
    context_tokens: int | None = None  # a longer prompt gets 400
    reported_model: str | None = None  # the name that replies give, if not the one asked for
    api_key: str | None = field(default=None, repr=False)  # required of every request, if given
    revoke_after: int | None = None  # every request after this many gets 401
    receipts: bool = False  # keep a receipt for each reply, and put its number in the usage that journals store
    faults: Mapping[str, float] = field(default_factory=dict)  # share of attempts by name; a retry draws again
    oddities: Mapping[str, float] = field(default_factory=dict)  # share of requests by name; a retry gets the same
    batch_s: float = 0.0  # how long a batch takes
    batch_queue: int | None = None  # requests that may wait in batches; a batch that would exceed it is rejected
    batch_faults: Mapping[str, float] = field(default_factory=dict)  # share of batches by name

    def __post_init__(self) -> None:
        """Validates the settings. Errors name the matching flag of `serve-mock`."""
        _require(0 <= self.latency_s <= 3600, "latency", "seconds from 0 to 3600", self.latency_s)
        _require(0 <= self.latency_sigma <= 5, "latency-sigma", "a number from 0 to 5", self.latency_sigma)
        if self.requests_per_s is not None:
            _require(0 < self.requests_per_s < math.inf, "rate-limit", "a number above 0", self.requests_per_s)
        _require(0 <= self.batch_s <= 86400, "batch-seconds", "seconds from 0 to 86400", self.batch_s)
        for name, least in ("slots", 1), ("context_tokens", 1), ("batch_queue", 1), ("revoke_after", 0):
            if (count := getattr(self, name)) is not None:
                _require(count >= least, name.replace("_", "-"), f"a whole number from {least}", count)
        _require(self.api_key is None or bool(self.api_key.strip()), "require-key", "some text", self.api_key)
        for flag, shares, kinds in (
            ("fault", self.faults, FAULTS),
            ("oddity", self.oddities, ODDITIES),
            ("batch-fault", self.batch_faults, BATCH_FAULTS),
        ):
            for kind, share in shares.items():
                _require(kind in kinds, flag, f"one of {', '.join(kinds)}", kind)
                _require(0 <= share <= 1, f"{flag} {kind}", "a share from 0 to 1", share)
            total = math.fsum(shares.values())
            _require(total <= 1 + 1e-9, flag, "shares of 1 or less in all", total)


def _require(holds: bool, flag: str, expected: str, value: object) -> None:
    if not holds:
        raise InputError(f"--{flag}: expected {expected}, found {value!r}")


class MockRateLimit:
    """A token bucket that holds one second's worth of requests, and is full at the start."""

    def __init__(self) -> None:
        self._allowance = math.inf
        self._refilled = -math.inf

    def wait_s(self, requests_per_s: float | None, now: float) -> float:
        """Seconds until a request would be admitted. With 0, this request is admitted and counted."""
        if requests_per_s is None:
            return 0.0
        self._allowance = min(max(requests_per_s, 1.0), self._allowance + (now - self._refilled) * requests_per_s)
        self._refilled = now
        if self._allowance < 1:
            return (1 - self._allowance) / requests_per_s
        self._allowance -= 1
        return 0.0


def write_model_config(base_url: str, folder: Path, **keys: object) -> Path:
    """Writes `model.json` for an OpenAI-compatible server at `base_url`. `keys` add to or replace the usual ones."""
    model = {
        "backend": "openai_compatible",
        "model": "planner+verifier",
        "base_url": base_url,
        "api_key": "EMPTY",
        "max_tokens": 1200,
        "temperature": 0.0,
        "response_format": {"type": "json_object"},
    }
    path = folder / "model.json"
    path.write_text(json.dumps(model | keys))
    return path
