"""The config of a ReactHuman run. The command line imports this module for `--help`, so it imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from clawfleet.engine.tasks.config import TaskConfig


@dataclass(frozen=True, kw_only=True)
class ReactConfig(TaskConfig):
    """Each field is the `clawfleet react run` flag of the same name."""

    task = "react"

    scenes: str | Path | None = None  # a set's folder
    agent: str = "model"  # or "always-dodge" or "oracle"
    views: str | Sequence[str] = "observer"  # "all", or names with commas between them
    prompt: str | Path | None = None  # each of these three is a file, in place of the one in choices/
    rule: str | Path | None = None
    keywords: str | Path | None = None
    execute: bool = False
    batch: bool = False
    video: bool = False
