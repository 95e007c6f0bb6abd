"""Failures of the infrastructure. None of them ever reaches an agent as an answer."""

from collections.abc import Iterable
from typing import Literal

from clawfleet.engine.vlm.secrets import scrubbed

Kind = Literal[
    "transient",  # network, 5xx, a cut or foreign body: retry
    "timeout",  # sent, but not answered in time: retry
    "throttled",  # rate limit: wait, then retry
    "auth",  # the key is refused: stop the model
    "quota",  # out of money or daily quota: stop the model
    "config",  # wrong URL, model name or parameter: stop the model
    "request",  # this request alone cannot be served: leave its episode unfinished
    "stopped",  # raised by the gate once the model has been stopped
]
RETRIED: frozenset[Kind] = frozenset({"transient", "timeout", "throttled"})
FATAL: frozenset[Kind] = frozenset({"auth", "quota", "config"})


class Fault(Exception):
    """`message` is one line, free of keys. `wait_s` is the provider's hint of when to come back.

    `unanswered` means that the model may have done the work, and the provider may bill it. `maybe_own` means that the
    provider's error does not tell whether it would reject any request, or only this one.
    """

    def __init__(
        self, kind: Kind, message: str, wait_s: float | None = None, unanswered: bool = False, maybe_own: bool = False
    ) -> None:
        super().__init__(kind, message, wait_s, unanswered, maybe_own)
        self.maybe_own = maybe_own
        self.kind = kind
        self.message = message
        self.wait_s = wait_s
        self.unanswered = unanswered or kind == "timeout"

    def __str__(self) -> str:
        return self.message

    def at(self, place: str, secrets: Iterable[str]) -> "Fault":
        """Fit to be shown, if its message quotes a provider."""
        return self.saying(f"{place}: {scrubbed(self.message, secrets)}")

    def saying(self, message: str) -> "Fault":
        return Fault(self.kind, message, self.wait_s, self.unanswered, self.maybe_own)
