"""The request settings behind each row of the paper's Table 2, and how a model config's differ."""

import json
import re
from dataclasses import dataclass
from typing import Any

from clawfleet.engine.vlm.config import NO_JSON_MODE, ModelConfig

_JSON_MODE = {"type": "json_object"}
_ENDING = r"([-@]20\d\d-?\d\d-?\d\d)?"  # a dated snapshot


@dataclass(frozen=True)
class Row:
    """Every row has temperature 0, and no further option."""

    names: str  # a pattern, since the paper gives no provider's id
    max_tokens: int
    reasoning_budget_tokens: int | None = None
    json_mode: bool = True


TABLE_2 = {
    "GPT-5.5": Row(r"gpt-?5[.-]?5", 4096, 512, json_mode=False),
    "Gemini-3.1": Row(r"gemini-3[.-]1(-pro)?(-preview)?", 1200, 512),
    "Gemini-2.5": Row(r"gemini-2[.-]5(-pro)?", 1200, 512),
    "Claude-4.8": Row(r"claude(-opus)?-4[.-]8(-opus)?", 1200, 0),
    "Gemma-4-31B": Row(r"gemma-4-31b(-it)?", 1200),
    "Qwen3.6-27B": Row(r"qwen3\.6-27b", 4096),
    "Qwen3.6-35B-A3B": Row(r"qwen3\.6-35b-a3b", 4096),
    "Qwen3.5-27B": Row(r"qwen3\.5-27b", 4096),
    "InternVL3.5-38B": Row(r"internvl3[._]5-38b(-hf)?", 2048),
}


def published_row(model: ModelConfig) -> str | None:
    """Told by the model's name, less any owner or folder. A quantised or fine-tuned variant has no row."""
    name = model.model.rstrip("/").rpartition("/")[2].lower()
    return next((title for title, row in TABLE_2.items() if re.fullmatch(row.names + _ENDING, name)), None)


def request_differences(model: ModelConfig) -> list[str]:
    """All of `request_changes()`, and with a published row, each setting that is not that row's."""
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
        f"{key} {_shown(sent.get(key))} ({title}: {_shown(value)})"
        for key, value in published.items()
        if sent.get(key) != value
    ]
    if title == "Gemini-2.5" and model.endpoint.host == "generativelanguage.googleapis.com":  # as genai-prices notes
        differences.append("Google has served this name by a later model since 2026-12-01")
    return [*differences, *(f"extra_body sets {json.dumps(key)}" for key in sent["extra_body"] or ()), *changes]


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        value = value.get("type", value)
    return "not sent" if value is None else json.dumps(value)
