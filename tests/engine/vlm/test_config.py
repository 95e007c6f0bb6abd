import json
import pickle

import pytest

from clawfleet.engine.vlm.config import load_model_config
from clawfleet.errors import InputError
from tests.data import RELEASE, ROOT, needs_release
from tests.engine.vlm.loopback import FIELDS

KEY = "sk-test-0123456789abcdef"
ABSENT = object()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def load(**changes):
        fields = FIELDS | {"base_url": "http://127.0.0.1:8000/v1"} | changes
        path = tmp_path / "model.json"
        path.write_text(json.dumps({key: value for key, value in fields.items() if value is not ABSENT}))
        return load_model_config(path)

    return load


@pytest.mark.parametrize(
    ("name", "endpoint"),
    [("vllm", "http://127.0.0.1:8000"), ("simulated", "http://127.0.0.1:8100"), ("openai", "https://api.openai.com")],
)
def test_the_examples_load(name, endpoint, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    config = load_model_config(ROOT / "configs" / "models" / f"{name}.json")
    assert str(config.endpoint) == f"{endpoint}/v1"
    assert (config.api_key and config.api_key.get_secret_value() == KEY) or name != "openai"


@needs_release
def test_the_releases_vllm_config_loads_unchanged():
    config = load_model_config(RELEASE / "configs" / "models" / "vllm_openai_compatible.json")
    assert (config.max_tokens, config.response_format) == (1200, {"type": "json_object"})
    assert (config.timeout_s, config.retry_deadline_s, config.attempt_backoff_s) == (600, 120, 0)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"backend": ["x"], "zzz": 1}, "backend: input should be 'openai_compatible'"),
        ({"max_tokens": ABSENT, "max_token": 5}, "unknown key 'max_token'; did you mean 'max_tokens'?"),
        ({"apikey": KEY}, "did you mean 'api_key'?"),
        ({"top_p": 1}, "extra_body"),
        ({"line\nbreak": 1}, "unknown key"),
        ({"\ud800": 1}, "model config"),
        ({"response_format": ABSENT}, "response_format: required"),
        ({"model": ""}, "model: "),
        ({"model": "\ud800"}, "model: "),
        ({"max_tokens": 0}, "max_tokens: input should be greater than 0"),
        ({"max_tokens": True}, "max_tokens: expected a number"),
        ({"temperature": float("nan")}, "temperature: "),
        ({"timeout_s": 0}, "timeout_s: "),
        ({"attempt_backoff_s": -1}, "attempt_backoff_s: "),
        ({"api_key": [KEY]}, "api_key: "),
        ({"api_key": f"{KEY}\nHost: x"}, "api_key: it holds a character"),
        ({"base_url": ABSENT}, "set $OPENAI_API_KEY"),
        ({"base_url": ABSENT, "api_key_env": KEY}, "the variable that api_key_env names"),
        ({"base_url": "http://gpu..example/v1"}, "base_url: expected an http"),
        ({"base_url": ""}, "base_url: expected an http"),
        ({"base_url": "localhost:8000/v1"}, "base_url: expected an http"),
        ({"base_url": f"http://ann:{KEY}/v1"}, "base_url: expected an http"),
        ({"base_url": "http://localhost/v1/chat/completions"}, "leave /chat/completions off"),
        ({"extra_body": {"stream": True}}, "extra_body: may not set 'stream'"),
        ({"extra_body": {"seed": 10**30}}, "extra_body: holds a value"),
        ({"extra_body": {"top_p": float("inf")}}, "extra_body: holds a value"),
    ],
)
def test_a_bad_config_gets_one_line_naming_file_field_and_cause(load, changes, words):
    with pytest.raises(InputError) as caught:
        load(**changes)
    message = str(caught.value)
    assert words in message
    assert "model.json" in message
    assert message.isprintable()
    assert KEY not in message


def test_the_key_comes_from_the_file_or_else_the_named_variable(load, monkeypatch):
    assert load().api_key is None
    monkeypatch.setenv("OPENAI_API_KEY", "default")
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    assert load().api_key.get_secret_value() == "default"
    assert load(api_key_env="MY_KEY").api_key.get_secret_value() == KEY
    assert load(api_key_env="MY_KEY", api_key="given").api_key.get_secret_value() == "given"


def test_a_variable_that_is_set_overrides_the_model(load, monkeypatch):
    monkeypatch.setenv("MY_MODEL", "")
    assert load(model_env="MY_MODEL").model == "m"
    monkeypatch.setenv("MY_MODEL", "other")
    assert load(model_env="MY_MODEL").identity()["model"] == "other"


def test_secrets_survive_pickling_but_show_nowhere(load):
    config = load(api_key=KEY, base_url=f"http://ann:{KEY}@localhost/v1")
    assert pickle.loads(pickle.dumps(config)).api_key.get_secret_value() == KEY
    assert KEY not in f"{config} {config!r} {json.dumps(config.identity())}"


def test_a_key_in_the_extra_body_is_a_secret_too(load):
    config = load(extra_body={"api_key": KEY, "headers": {"X-Auth-Token": KEY}, "eos_token": "</s>"})
    assert config.identity()["extra_body"] == {"headers": {}, "eos_token": "</s>"}
    assert config.body_secrets == [KEY, KEY] and KEY not in repr(config)


def test_identity_follows_what_can_change_an_answer_and_nothing_else(load):
    plain = load().identity()
    assert load(api_key=KEY, base_url="http://localhost/", timeout_s=1, retry_deadline_s=1).identity() == plain
    assert load(extra_body={}, response_format={}, attempt_backoff_s=1).identity() == plain
    changes = {"model": "n", "max_tokens": 9, "temperature": 1, "send_temperature": False, "reasoning_effort": "low"}
    for key, value in (changes | {"extra_body": {"top_k": 1}, "response_format": {"type": "text"}}).items():
        assert load(**{key: value}).identity() != plain
