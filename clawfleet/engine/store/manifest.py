"""`run.json`: what a run set out to do, under which settings, and how far it got."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, field_validator, model_validator

from clawfleet.engine.form import validated
from clawfleet.engine.store.files import replace_json
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.userfiles import read_object
from clawfleet.engine.vlm.secrets import public_identity
from clawfleet.engine.world.kinds import HABITAT
from clawfleet.errors import InputError, unknown_version

VERSION = 5  # each version only adds fields, whose defaults mean what the one before did
NAME = "run.json"
REBUILD_ADVICE = "the run's own command with --resume writes it again"


class Settings(BaseModel, frozen=True):
    """Everything that can change a result. A run is resumed only under the same."""

    task: Literal["humanclaw", "react"] = "humanclaw"
    agent: str
    agent_digest: str | None = None  # of the source of a user's own
    model: dict[str, Any] | None
    prompts: dict[str, str] | None  # name and digest
    world: str
    renderer: str
    split: str  # changes with the generated houses
    release: dict[str, Any] | None  # the profile's values, and digests of the files that it names
    weights: dict[str, str]  # name and digest
    skills: dict[str, dict[str, Any]] = {}  # declared ones, by name: the action's `id`, and its `declaration`
    precision: str
    solver_steps: int | None  # None is the weights' own
    device: str
    seed: int
    max_steps: int
    metrics: bool
    history: int | None = None  # None is the profile's
    images: int = 1
    verifier: bool = True
    mid_level_goal: bool = True
    parser: Literal["release", "strict"] | None = None  # the planner's
    views: list[str] | None = None  # ReactHuman's cameras
    scoring: dict[str, str] | None = None  # digests of ReactHuman's rule and keywords

    @model_validator(mode="before")
    @classmethod
    def _has_a_parser(cls, row: Any) -> Any:
        """Before version 5 the planner had only the release's."""
        return {"parser": "release"} | row if isinstance(row, dict) and row.get("agent") == "planner" else row

    @field_validator("model")
    @classmethod
    def _holds_no_credential(cls, model: dict[str, Any] | None) -> dict[str, Any] | None:
        """A stored run may hold one, which must neither reach a report nor stand in the way of a resume."""
        return model and public_identity(model)

    @property
    def digest(self) -> str:
        """Journals hold it, so that they can be matched to their settings if `run.json` is lost."""
        text = json.dumps(self.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    @property
    def name(self) -> str:
        return str(self.model["model"]) if self.model else self.agent

    @property
    def generated(self) -> bool:
        """In the generated houses, not the release's scenes."""
        return self.world != HABITAT


class Shard(BaseModel, frozen=True):
    index: int  # from 1
    count: int
    digest: str  # of the whole set
    places: list[int]  # of the run's episodes in the whole set

    @property
    def name(self) -> str:
        return f"{self.index}/{self.count}"


class RunManifest(BaseModel):
    version: int = VERSION
    status: Literal["running", "complete", "incomplete", "interrupted"] = "running"
    cause: str | None = None  # why it stopped early
    simulated: bool = False
    comparable: bool = False  # with the paper's tables
    differences: list[str]  # from the paper's set-up
    settings: Settings
    motion: dict[str, int | float | None] = {}
    health: dict[str, int | float] = {}
    launches: list[dict[str, Any]] = []  # the first, then each resume: machine, versions, sizes, time
    unfinished: dict[str, str] = {}  # episode key: cause
    shard: Shard | None = None
    scene_set: list[str] = []  # where ReactHuman's was last read: its full path, and its path from the run
    episodes: list[Episode]

    def write(self, output: Path) -> None:
        replace_json(output / NAME, self.model_dump(mode="json") | {"version": VERSION})


class DamagedManifest(InputError):
    """`run.json` cannot be read, but the run has journals, which `--resume` can match to its settings."""


def has_journals(output: Path) -> bool:
    return any(output.glob("journal/*.jsonl.gz"))


def read_manifest(output: Path) -> RunManifest:
    path, version = output / NAME, None
    try:
        row = read_object(path, "run")
        version = row.get("version")
        return _checked(row, path)
    except InputError as error:
        if (isinstance(version, int) and version > VERSION) or not has_journals(output):
            raise
        raise DamagedManifest(f"{error}; {REBUILD_ADVICE}") from None


def _checked(row: dict[str, Any], path: Path) -> RunManifest:
    if (version := row.get("version")) not in range(1, VERSION + 1):
        raise InputError(f"run {path}: {unknown_version(version, VERSION)}")
    manifest = validated(RunManifest, row, f"run {path}")
    for episode in manifest.episodes:
        if Path(episode.key).name != episode.key:
            raise InputError(f"run {path}: episodes: {episode.key!r} is not a folder name")
    return manifest
