"""How a run differs from the paper's: in the release's inputs, and in the request settings of the paper's Table 2."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from clawfleet.engine.metrics.config import ScoringConfig
from clawfleet.engine.release.dataset import ReleaseSplit, SceneFiles
from clawfleet.engine.release.profile import Profile
from clawfleet.engine.vlm.config import NO_JSON_MODE, ModelConfig
from clawfleet.engine.world.config import HabitatSetup
from clawfleet.errors import InputError
from clawfleet.utils.validation import read_object

# The values of release 0.1.0, commit 13a8b6d.
EPISODES = 1218
WEIGHTS_DIGEST = "2da155fb48bef7edca7683b3842a9462c20e3b39549c38597512bcdca294808a"
_DIGESTS = {
    "episodes": "9aad762205887ab7",
    "scenes": "e545f1d8fc6b8ca6",
    "body": "b5baf59d145ef0f7",
    "physics config": "41284afe572b6480",
    "rest joints": "54d1d2852c02653c",
}
# The keys of each profile section that are not compared: they change no result, or name files that have a digest.
_IGNORED = {
    "benchmark": {"dataset_dir", "scene_dataset_config", "split", "n_episodes", "n_interact_episodes", "max_steps"},
    "agent": {"plan_horizon_steps"},
    "physics": {"agent_urdf", "agent_shift_npy", "physics_config"},
    "rendering": {"third_person_resolution"},
    "metrics": {"jerk_neutral_body22"},
}

_JSON_MODE = {"type": "json_object"}
_SNAPSHOT_SUFFIX = r"([-@]20\d\d-?\d\d-?\d\d)?"  # the date that may end a model's name


def describe(
    profile: Profile, split: ReleaseSplit, setup: HabitatSetup, scenes: dict[str, SceneFiles], scoring: ScoringConfig
) -> dict[str, Any]:
    """The profile values and file digests that decide a Habitat run's results.

    It holds no path, so a run can be resumed after its inputs have moved.
    """
    starts = [(e.key, e.init_offset, e.init_yaw) for e in split.episodes]
    return {
        "profile": profile.profile,
        "values": _values(profile),
        "digests": {
            "episodes": _digest([starts, [list(map(astuple, goals)) for goals in split.goals.values()]]),
            "scenes": _digest([_hashes([setup.dataset]), [scene.digest for scene in scenes.values()]]),
            "body": _digest([setup.shift, _hashes([setup.urdf, *_meshes(setup.urdf)])]),
            "physics config": _digest(read_object(setup.physics_config, "physics config")),
            "rest joints": _digest(scoring.rest_joints),
        },
    }


def differences(described: dict[str, Any]) -> list[str]:
    """Where the result of `describe` is not what the paper used."""
    paper = _values(Profile.model_validate({"profile": "paper"} | {name: {} for name in (*_IGNORED, "vlm", "motion")}))
    return [
        *(f"other {name}" for name, digest in described["digests"].items() if digest != _DIGESTS[name]),
        *(f"profile key {key}" for key, value in described["values"].items() if value != paper[key]),
    ]


def _values(profile: Profile) -> dict[str, Any]:
    return {
        f"{section}.{key}": value
        for section, ignored in _IGNORED.items()
        for key, value in getattr(profile, section).model_dump(exclude=ignored).items()
    }


def _meshes(urdf: Path) -> list[Path]:
    try:
        names = {mesh.get("filename", "") for mesh in ElementTree.parse(urdf).iter("mesh")}
    except (OSError, ElementTree.ParseError) as error:
        raise InputError(f"body {urdf}: {error}") from None
    return [urdf.parent / name for name in sorted(names)]


def _hashes(paths: Iterable[Path]) -> list[str]:
    try:
        return [hashlib.sha256(path.read_bytes()).hexdigest() for path in paths]
    except OSError as error:
        raise InputError(f"release file {error.filename}: {error.strerror}") from None


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class PublishedSettings:
    """The request settings of one row of Table 2. Every row has temperature 0, and no further option."""

    names: str  # a pattern, since the paper gives no provider's id
    max_tokens: int
    reasoning_budget_tokens: int | None = None
    json_mode: bool = True


TABLE_2 = {
    "GPT-5.5": PublishedSettings(r"gpt-?5[.-]?5", 4096, 512, json_mode=False),
    "Gemini-3.1": PublishedSettings(r"gemini-3[.-]1(-pro)?(-preview)?", 1200, 512),
    "Gemini-2.5": PublishedSettings(r"gemini-2[.-]5(-pro)?", 1200, 512),
    "Claude-4.8": PublishedSettings(r"claude(-opus)?-4[.-]8(-opus)?", 1200, 0),
    "Gemma-4-31B": PublishedSettings(r"gemma-4-31b(-it)?", 1200),
    "Qwen3.6-27B": PublishedSettings(r"qwen3\.6-27b", 4096),
    "Qwen3.6-35B-A3B": PublishedSettings(r"qwen3\.6-35b-a3b", 4096),
    "Qwen3.5-27B": PublishedSettings(r"qwen3\.5-27b", 4096),
    "InternVL3.5-38B": PublishedSettings(r"internvl3[._]5-38b(-hf)?", 2048),
}


def published_row(model: ModelConfig) -> str | None:
    """The model's row of Table 2, found by its name without owner or folder. A quantised or tuned model has none."""
    name = model.model.rstrip("/").rpartition("/")[2].lower()
    name = re.sub(r"^([a-z-]+\.)?anthropic\.(.*?)(-v\d+(:\d+)?)?$", r"\2", name)  # Bedrock's spelling
    return next((title for title, row in TABLE_2.items() if re.fullmatch(row.names + _SNAPSHOT_SUFFIX, name)), None)


def request_differences(model: ModelConfig) -> list[str]:
    """The config's `request_changes()` and, if the model has a row in Table 2, each setting that differs from it."""
    changes, sent = model.request_changes(), model.identity()
    if (title := published_row(model)) is None:
        return changes if model.send_temperature else [*changes, "no temperature sent"]
    row = TABLE_2[title]
    sent["temperature"] = model.temperature if model.send_temperature else None
    published = {
        "max_tokens": row.max_tokens,
        "temperature": 0.0,
        "reasoning_budget_tokens": row.reasoning_budget_tokens,
        "reasoning_effort": None,
        "response_format": _JSON_MODE if row.json_mode else None,
    }
    if NO_JSON_MODE in changes:
        del published["response_format"]
    differences = [
        f"{key} {_format_setting(sent.get(key))} ({title}: {_format_setting(value)})"
        for key, value in published.items()
        if sent.get(key) != value
    ]
    differences += model.serve.weights_changes(model.model) if model.serve else []
    if title == "Gemini-2.5" and model.endpoint.host == "generativelanguage.googleapis.com":  # as genai-prices notes
        differences.append("Google has served this name by a later model since 2026-12-01")
    return [*differences, *(f"extra_body sets {json.dumps(key)}" for key in sent["extra_body"] or ()), *changes]


def _format_setting(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("type", value)
    return "not sent" if value is None else json.dumps(value)
