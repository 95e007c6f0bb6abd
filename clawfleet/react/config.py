"""What a user asks of a ReactHuman run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clawfleet.runs.config import RunConfig

# The fields of `RunConfig` that mean something here, besides its output.
INHERITED = (
    *("model_config", "offset", "limit", "shard", "seed", "concurrency", "serial", "resume", "extend", "trace"),
    *("budget", "cache", "wait_for_endpoint", "hang_timeout"),
)


@dataclass(frozen=True, kw_only=True)
class ReactConfig(RunConfig):
    """Each field is the `clawfleet react run` flag of the same name."""

    scenes: str | Path | None = None  # a set's folder
    agent: str = "model"  # or "always-dodge" or "oracle"
    views: str | Sequence[str] = "observer"  # "all", or names with commas between them
    prompt: str | Path | None = None  # each of these three is a file, in place of the one in choices/
    rule: str | Path | None = None
    keywords: str | Path | None = None
    execute: bool = False
    batch: bool = False
