import json

import pytest

from clawfleet.engine.release.paper import TABLE_2, published_row, request_differences
from clawfleet.engine.vlm.config import ModelConfig, load_model_config
from tests.data import RELEASE, ROOT, needs_release
from tests.engine.vlm.loopback import FIELDS

JSON_MODE = {"response_format": {"type": "json_object"}}


def model(name, **fields):
    return ModelConfig(**FIELDS | JSON_MODE | {"model": name} | fields)


def test_each_row_has_a_config_which_differs_only_where_its_provider_forces_it(monkeypatch):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(variable, "made-up")
    configs = {path.stem: load_model_config(path) for path in (ROOT / "configs" / "models" / "paper").iterdir()}
    assert {name: published_row(config) for name, config in configs.items()} == {row.lower(): row for row in TABLE_2}
    assert {name: found for name, config in configs.items() if (found := request_differences(config))} == {
        "gpt-5.5": [
            "temperature not sent (GPT-5.5: 0.0)",
            "reasoning_budget_tokens not sent (GPT-5.5: 512)",
            'reasoning_effort "low" (GPT-5.5: not sent)',
        ],
        "claude-4.8": ["temperature not sent (Claude-4.8: 0.0)", "no JSON mode"],
        "gemini-2.5": ["Google has served this name by a later model since 2026-12-01"],
    }


@needs_release
def test_the_rows_are_those_that_the_release_records():
    recorded = json.loads((RELEASE / "configs" / "paper_table_model_invocations.json").read_text())["models"]
    keys = ("max_tokens", "reasoning_budget_tokens", "json_object_response_requested_by_runner")
    ours = {title: [row.max_tokens, row.reasoning_budget_tokens, row.json_mode] for title, row in TABLE_2.items()}
    assert ours == {row["display_name"]: [row[key] for key in keys] for row in recorded}


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("/models/Qwen3.6-27B/", "Qwen3.6-27B"),
        ("anthropic/claude-opus-4.8", "Claude-4.8"),
        ("us.anthropic.claude-opus-4-8-v1:0", "Claude-4.8"),
        ("gpt-5.5-2026-04-23", "GPT-5.5"),
        *[(name, None) for name in ("gpt-5.5-pro", "gemini-2.5-flash", "Qwen/Qwen3.6-27B-FP8", "my-gemma-4-31b")],
    ],
)
def test_a_row_is_told_by_the_name(name, row):
    assert published_row(model(name)) == row


def test_every_difference_is_listed():
    extra = {"extra_body": {"top_k": 1, "api_key": "secret"}, "cache_breakpoint": True, "service_tier": "flex"}
    changes = ["prompt split at a cache breakpoint", "flex tier"]
    assert request_differences(model("qwen3.5-27b", response_format={}, reasoning_budget_tokens=0, **extra)) == [
        "max_tokens 1200 (Qwen3.5-27B: 4096)",
        "reasoning_budget_tokens 0 (Qwen3.5-27B: not sent)",
        'response_format not sent (Qwen3.5-27B: "json_object")',
        'extra_body sets "top_k"',
        *changes,
    ]
    assert request_differences(model("unpublished", **extra)) == changes
    assert request_differences(model("claude-opus-4-8", backend="filesystem_queue", reasoning_budget_tokens=0)) == []
