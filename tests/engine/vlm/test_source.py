import json
import random
from pathlib import Path

import pytest

from clawfleet.engine.vlm.config import load_model_config
from clawfleet.engine.vlm.overrides import apply_overrides, parse_overrides
from clawfleet.engine.vlm.source import ModelSource
from clawfleet.errors import InputError

CONFIGS = Path(__file__).parents[3] / "configs" / "models"
KEY = "sk-made-up-0123456789abcdef"


@pytest.fixture(autouse=True)
def no_servers_in_the_environment(monkeypatch):
    for name in ("OPENAI", "ANTHROPIC", "GOOGLE_GEMINI", "VLLM", "SGLANG", "LLAMACPP"):
        monkeypatch.delenv(f"{name}_BASE_URL", raising=False)


def load(name, *arguments):
    given = {"file": CONFIGS / name} if name.endswith("vllm.json") else {"name": name}
    return ModelSource(**given, overrides=parse_overrides(arguments)).load(keyless=True)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("openai/gpt-5.5", "gpt-5.5"),
        ("anthropic/claude-opus-4-8", "claude-4.8"),
        ("google/gemini-2.5-pro", "gemini-2.5"),
        ("google/gemini-3.1-pro-preview", "gemini-3.1"),
    ],
)
def test_the_name_of_a_paper_model_gives_the_same_config_as_its_file(name, file):
    assert load(name) == load_model_config(CONFIGS / "paper" / f"{file}.json", keyless=True)


@pytest.mark.parametrize("file", ["gemma-4-31b", "internvl3.5-38b", "qwen3.5-27b", "qwen3.6-27b", "qwen3.6-35b-a3b"])
def test_an_open_paper_model_is_served_by_name_as_its_file_serves_it(file):
    config = load_model_config(CONFIGS / "paper" / f"{file}.json")
    named = load(f"vllm/{config.model}")
    assert (named.identity(), named.serve.gpu_memory_gb) == (config.identity(), config.serve.gpu_memory_gb)


def test_any_other_name_gets_the_settings_that_the_papers_rows_share():
    config = load("anthropic/claude-haiku-4-5")
    assert (config.max_tokens, config.temperature, config.send_temperature) == (1200, 0, True)
    assert config.response_format == {"type": "json_object"}


def test_a_self_hosted_name_uses_a_running_server_only_if_it_has_an_address(monkeypatch):
    assert ModelSource(name="vllm/Qwen/Qwen3.6-27B").fields()["serve"]["preset"] == "vllm"
    config = load("vllm/Qwen/Qwen3.6-27B", "base_url=http://127.0.0.1:9/v1")
    assert (config.model, config.max_tokens, config.endpoint.port) == ("Qwen/Qwen3.6-27B", 4096, 9)
    monkeypatch.setenv("SGLANG_BASE_URL", "http://127.0.0.1:7")
    monkeypatch.setenv("SGLANG_API_KEY", KEY)
    config = ModelSource(name="sglang/a/b").load()
    assert (config.base_url, config.secrets) == ("http://127.0.0.1:7/v1", [KEY])


def test_an_override_wins_over_the_file_and_over_what_would_hide_it(monkeypatch):
    monkeypatch.setenv("VLLM_MODEL", "from-the-environment")
    config = load("vllm.json", "model=typed", "extra_body.chat_template_kwargs.enable_thinking=False", "max_tokens=9")
    assert (config.model, config.max_tokens) == ("typed", 9)
    assert config.extra_body == {"chat_template_kwargs": {"enable_thinking": False}}
    assert load("openai/gpt-5.5", "revision=1234567").revision == "1234567"
    assert load("openai/gpt-5.5", "temperature=1").send_temperature
    assert load("google/gemini-3.1-pro-preview", "reasoning_effort=low").reasoning_budget_tokens is None


@pytest.mark.parametrize(
    ("name", "argument", "message"),
    [
        ("gpt-5.5", "max_tokens=1", "--model: expected PROVIDER/NAME.*the providers are openai"),
        ("opnai/gpt-5.5", "max_tokens=1", "did you mean 'openai'"),
        ("my.json", "max_tokens=1", "a file goes in --model-config"),
        ("openai/x", KEY, "-M: expected KEY=VALUE"),
        ("openai/x", f"{KEY}=1", "-M: expected a key of the model config"),
        ("openai/x", "max_token=1", "-M max_token: unknown key 'max_token'; did you mean 'max_tokens'"),
        ("vllm.json", "max_tokens=many", "-M max_tokens: "),
        ("openai/x", "max_tokens.a=1", "-M max_tokens.a: max_tokens is not an object"),
        ("openai/x", "extra_body.model=y", "-M extra_body.model: may not set 'model'"),
        ("openai/x", "extra_body.stop=[a]", "-M extra_body.stop: not valid JSON"),
        ("openai/x", "queue_dir=q", "-M queue_dir: backend openai_compatible has no such setting"),
        ("openai/x", f"api_key={KEY}", "-M api_key: a key would be visible"),
        ("openai/x", f"extra_body.hf_token={KEY}", "-M extra_body.hf_token: holds a credential"),
    ],
)
def test_a_mistake_is_reported_under_its_flag_and_shows_no_key(name, argument, message):
    with pytest.raises(InputError, match=message) as raised:
        load(name, argument)
    assert KEY not in str(raised.value)


def test_any_json_value_arrives_at_its_dotted_key_and_leaves_the_rest_alone():
    rng = random.Random(0)
    values = [0, -1.5, True, None, "a=b", "1", [1, "x"], {"k": {}}]
    for _ in range(200):
        path, value = rng.choices("abc", k=rng.randint(1, 4)), rng.choice(values)
        fields = {"a": {"kept": 1}, "kept": 2}
        result = apply_overrides(fields, parse_overrides([f"{'.'.join(path)}={json.dumps(value)}"]))
        assert fields == {"a": {"kept": 1}, "kept": 2}
        assert result["kept"] == 2
        assert path == ["a"] or result["a"]["kept"] == 1
        for key in path:
            result = result[key]
        assert result == value
    texts = ["low", "NaN", "1e999", "2024-10-21", "", "{{ template }}", "${TEAM}"]
    assert [parse_overrides([f"a={text}"])["a"] for text in texts] == texts


@pytest.mark.parametrize("given", [{"name": "openai/gpt-5.5"}, {"file": CONFIGS / "paper" / "gpt-5.5.json"}])
def test_a_temperature_that_is_set_is_sent_unless_that_is_turned_off_beside_it(given):
    def is_sent(**overrides):
        return ModelSource(**given, overrides=overrides).load(keyless=True).send_temperature

    assert (is_sent(), is_sent(temperature=0.7), is_sent(send_temperature=False, temperature=0.7)) == (
        False,
        True,
        False,
    )
