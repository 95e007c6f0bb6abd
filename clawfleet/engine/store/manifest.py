"""The files that describe a whole run.

`run.json`, the manifest, has the run's episodes, settings and status. `spending.json` has the most that it may have
been charged, over all its launches and including requests in flight. Under a budget that is written before each request
is sent, so the budget holds even if the reply is never recorded.
"""

import hashlib
import json
import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, field_validator, model_validator

from clawfleet.engine.agent.kinds import kind_of
from clawfleet.engine.tasks.episode import Episode
from clawfleet.engine.vlm.secrets import public_identity
from clawfleet.engine.world.config import HABITAT
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import replace_json
from clawfleet.utils.strict_model import validated
from clawfleet.utils.validation import read_object

VERSION = 5  # each version only adds fields, whose defaults mean what the one before did
MANIFEST_FILE = "run.json"
REBUILD_ADVICE = "the run's own command with --resume writes it again"

SPENDING_VERSION = 1
SPENDING_FILE = "spending.json"

_log = logging.getLogger(__name__)
_Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Settings(BaseModel, frozen=True):
    """Everything that can change a result. A run can be resumed only with the same settings.

    The field names and defaults are part of `digest` and of the response cache's key.
    """

    task: str = "humanclaw"
    agent: str
    agent_digest: str | None = None  # of the source code of a custom agent
    agent_args: dict[str, Any] = {}
    agent_revision: str | None = None
    observe: list[str] = []
    camera_size: list[int] | None = None  # width and height
    camera_fov: float | None = None
    model: dict[str, Any] | None
    prompts: dict[str, str] | None  # name and digest
    world: str
    renderer: str
    split: str  # changes with the generated houses
    release: dict[str, Any] | None  # the profile's values, and digests of the files that it names
    weights: dict[str, str]  # name and digest
    skills: dict[str, dict[str, Any]] = {}  # declared skills, by name: the action's `id`, and its `declaration`
    precision: str
    solver_steps: int | None  # None means the weights' default
    device: str
    seed: int
    max_steps: int
    metrics: bool
    history: int | None = None  # None means the profile's default
    images: int = 1
    verifier: bool = True
    mid_level_goal: bool = True
    parser: Literal["release", "strict"] | None = None  # the planner's
    views: list[str] | None = None  # ReactHuman's cameras
    scoring: dict[str, str] | None = None  # digests of ReactHuman's rule and keywords

    @model_validator(mode="before")
    @classmethod
    def _default_parser(cls, row: Any) -> Any:
        """Before version 5, the planner always used the release's parser."""
        return {"parser": "release"} | row if isinstance(row, dict) and row.get("agent") == "planner" else row

    @field_validator("model")
    @classmethod
    def _remove_credentials(cls, model: dict[str, Any] | None) -> dict[str, Any] | None:
        """An older run may have stored a credential. It must neither reach a report nor prevent a resume."""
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
    def protocol(self) -> str | None:
        """An agent that does not follow the paper's protocol stores its own as the name of its prompts."""
        return self.prompts["name"] if self.prompts and kind_of(self.agent).protocol else None

    @property
    def generated(self) -> bool:
        """Whether the run is in the generated houses, rather than the release's scenes."""
        return self.world != HABITAT


class Shard(BaseModel, frozen=True):
    index: int  # from 1
    count: int
    digest: str  # of the whole set
    places: list[int]  # the indices of the run's episodes in the whole set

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
    scene_set: list[str] = []  # where ReactHuman's scenes were last read: absolute, and relative to the run
    episodes: list[Episode]

    def write(self, output: Path) -> None:
        """A manifest that was read from an older version is written as the current one."""
        replace_json(output / MANIFEST_FILE, self.model_dump(mode="json") | {"version": VERSION})


class DamagedManifest(InputError):
    """`run.json` cannot be read, but the run has journals, which `--resume` can match to its settings."""


def has_journals(output: Path) -> bool:
    return any(output.glob("journal/*.jsonl.gz"))


def read_manifest(output: Path) -> RunManifest:
    """Raises `DamagedManifest` if `--resume` could rebuild the file, and otherwise a plain `InputError`."""
    path, version = output / MANIFEST_FILE, None
    try:
        row = read_object(path, "run")
        if (version := row.get("version")) not in range(1, VERSION + 1):
            raise InputError(f"run {path}: {unknown_version(version, VERSION)}")
        manifest = validated(RunManifest, row, f"run {path}")
        for episode in manifest.episodes:
            if Path(episode.key).name != episode.key:
                raise InputError(f"run {path}: episodes: {episode.key!r} is not a folder name")
        return manifest
    except InputError as error:
        if (isinstance(version, int) and version > VERSION) or not has_journals(output):
            raise
        raise DamagedManifest(f"{error}; {REBUILD_ADVICE}") from None


class _Spending(BaseModel):
    tokens: _Amount
    dollars: _Amount


def write_spending(output: Path, tokens: float, dollars: float) -> None:
    row = {"version": SPENDING_VERSION, "tokens": max(tokens, 0), "dollars": max(dollars, 0)}
    replace_json(output / SPENDING_FILE, row)


def read_spending(output: Path) -> tuple[float, float]:
    """Tokens and dollars, which are 0 if the file is absent or damaged."""
    path, version = output / SPENDING_FILE, None
    try:
        row = read_object(path, "spending") if path.exists() else {"tokens": 0, "dollars": 0}
        if not (isinstance(version := row.get("version"), int) and version > SPENDING_VERSION):
            found = validated(_Spending, row, f"spending {path}")
            return found.tokens, found.dollars
    except InputError as error:
        _log.warning("%s; what was spent is counted from the journals", error)
        return 0, 0
    raise InputError(f"spending {path}: {unknown_version(version, SPENDING_VERSION)}")
