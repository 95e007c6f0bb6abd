import json
import pickle

import pytest

from clawfleet.engine.vlm.config import load_model_config
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.transport import Transport
from clawfleet.errors import InputError
from tests.data import RELEASE, ROOT, needs_release
from tests.engine.vlm.loopback import FIELDS, KEY

ABSENT = object()
AZURE = {"backend": "azure_openai", "base_url": ABSENT, "azure_endpoint": "https://lab.example", "api_version": "1"}
KEY_VARIABLES = [name for backend in BACKENDS.values() for name in backend.key_variables]


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in (*KEY_VARIABLES, "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_VERSION"):
        monkeypatch.delenv(name, raising=False)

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


@pytest.mark.parametrize(("name", "backend"), [("azure", "azure_openai"), ("queue", "filesystem_queue")])
def test_the_other_examples_load(name, backend, monkeypatch):
    for variable, value in {"ENDPOINT": "https://lab.example", "API_VERSION": "1", "API_KEY": KEY}.items():
        monkeypatch.setenv(f"AZURE_OPENAI_{variable}", value)
    config = load_model_config(ROOT / "configs" / "models" / f"{name}.json")
    assert config.backend == backend
    assert name != "azure" or not config.send_temperature  # its deployment may be a reasoning model's


@pytest.mark.parametrize(
    ("fields", "version"),
    [
        ({}, "2023-06-01"),
        ({"send_temperature": False, "extra_body": {"top_k": 1}}, "2023-06-01"),
        ({"send_temperature": False}, "2026-10-21"),
        ({"api_version": "2030-01-01"}, "2030-01-01"),
    ],
)
def test_anthropic_is_asked_in_a_version_that_takes_the_sampling_settings(load, fields, version):
    [endpoint] = Transport(load(backend="anthropic", **fields)).endpoints
    assert endpoint.headers["anthropic-version"] == version


@needs_release
def test_the_releases_vllm_config_loads_unchanged():
    config = load_model_config(RELEASE / "configs" / "models" / "vllm_openai_compatible.json")
    assert (config.max_tokens, config.response_format) == (1200, {"type": "json_object"})
    assert (config.timeout_s, config.retry_deadline_s, config.attempt_backoff_s) == (600, 120, 0)


@needs_release
def test_the_releases_azure_and_queue_configs_load_unchanged(monkeypatch):
    variables = {"ENDPOINT": "https://lab.example/", "API_VERSION": "2026-01-01", "API_KEY": KEY, "DEPLOYMENT": "mine"}
    for name, value in variables.items():
        monkeypatch.setenv(f"AZURE_OPENAI_{name}", value)
    folder = (RELEASE / "configs" / "models").resolve()
    [azure] = Transport(load_model_config(folder / "azure_openai_o_series.json")).endpoints
    assert str(azure.url) == "https://lab.example/openai/deployments/mine/chat/completions?api-version=2026-01-01"
    assert azure.headers["api-key"] == KEY
    assert load_model_config(folder / "filesystem_queue.json").queue_dir == str(folder / "running" / "vlm_queue")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"backend": "azure_openai"}, "azure_endpoint: Azure needs it; give it, or set $AZURE_OPENAI_ENDPOINT"),
        (AZURE | {"api_version": ABSENT}, "set $AZURE_OPENAI_API_VERSION"),
        (AZURE | {"azure_endpoint": ABSENT, "azure_endpoint_env": KEY}, "the variable that azure_endpoint_env names"),
        (AZURE | {"azure_endpoint": "lab.example"}, "azure_endpoint: expected an http"),
        (AZURE | {"azure_endpoint": "https://lab.openai.azure.com"}, "Azure needs a key; set $AZURE_OPENAI_API_KEY"),
        (AZURE | {"reasoning_budget_tokens": 512}, "no such setting; use reasoning_effort"),
        ({"base_url": ABSENT, "reasoning_budget_tokens": 512}, "no such setting; use reasoning_effort"),
        ({"backend": "filesystem_queue", "base_url": ABSENT}, "queue_dir: required"),
        ({"backend": "filesystem_queue", "queue_dir": "q"}, "base_url: backend filesystem_queue has no such"),
        ({"backend": "filesystem_queue", "queue_dir": "q\0"}, "queue_dir: not a usable path"),
        ({"backend": "anthropic", "service_tier": "flex"}, "service_tier: backend anthropic has no such"),
        ({"backend": "anthropic", "reasoning_budget_tokens": 512}, "from 1,024"),
        ({"backend": "anthropic", "api_version": "1\nHost: x"}, "api_version: "),
        ({"backend": "gemini", "reasoning_budget_tokens": 0, "reasoning_effort": "low"}, "not both"),
        ({"backend": "gemini", "response_format": {"type": "json_schema"}}, "response_format: expected"),
        ({"reasoning_budget_tokens": True}, "reasoning_budget_tokens: expected a number"),
        ({"reasoning_budget_parameter": "messages"}, "reasoning_budget_parameter: may not set 'messages'"),
        ({"base_url": []}, "base_url: expected one or more"),
        ({"base_url": ["http://localhost/v1", "http://localhost/v1/"]}, "each given once"),
        ({"base_url": ["http://localhost/v1", 8001]}, "base_url: expected an http"),
        ({"backend": ["x"], "zzz": 1}, "backend: expected 'openai_compatible'"),
        ({"max_tokens": ABSENT, "max_token": 5}, "unknown key 'max_token'; did you mean 'max_tokens'?"),
        ({"apikey": KEY}, "did you mean 'api_key'?"),
        ({"top_p": 1}, "extra_body"),
        ({"line\nbreak": 1}, "unknown key"),
        ({"\ud800": 1}, "model config"),
        ({"response_format": ABSENT}, "response_format: required"),
        ({"model": ""}, "model: "),
        ({"model": "\ud800"}, "model: "),
        ({"max_tokens": 0}, "max_tokens: expected more than 0"),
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
    assert load(base_url=ABSENT).api_key.get_secret_value() == "default"
    assert load(api_key_env="MY_KEY").api_key.get_secret_value() == KEY
    assert load(api_key_env="MY_KEY", api_key="given").api_key.get_secret_value() == "given"


def test_a_backend_falls_back_on_its_own_providers_key_only(load, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert load(backend="filesystem_queue", base_url=ABSENT, queue_dir="q").api_key is None
    others = [AZURE | {"azure_endpoint": "https://lab.openai.azure.com"}]
    others += [{"backend": backend, "base_url": ABSENT} for backend in ("anthropic", "gemini")]
    for fields in others:
        with pytest.raises(InputError, match="needs a key"):
            load(**fields)
    for name in ("AZURE_OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(name, name.lower())
    keys = [load(**fields).api_key.get_secret_value() for fields in others]
    assert keys == ["azure_openai_api_key", "anthropic_api_key", "gemini_api_key"]


@pytest.mark.parametrize(
    ("fields", "url"),
    [
        ({}, "https://api.openai.com/v1/chat/completions"),
        ({"backend": "anthropic"}, "https://api.anthropic.com/v1/messages"),
        ({"backend": "anthropic", "base_url": "https://gate.example/a/v1/"}, "https://gate.example/a/v1/messages"),
        ({"backend": "gemini"}, "https://generativelanguage.googleapis.com/v1beta/models/m:generateContent"),
        (
            {"backend": "gemini", "base_url": "https://gate.example/v1", "model": "../a?b"},
            "https://gate.example/v1/models/..%2Fa%3Fb:generateContent",
        ),
        (AZURE, "https://lab.example/openai/deployments/m/chat/completions?api-version=1"),
    ],
)
def test_each_backend_has_its_address(load, fields, url):
    [endpoint] = Transport(load(**{"base_url": ABSENT, "api_key": KEY} | fields)).endpoints
    assert str(endpoint.url) == url


def test_a_queue_lies_beside_its_config_or_in_the_home_folder(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for given, meant in (("my queue", "my queue"), ("~/q", "home/q")):
        config = load(backend="filesystem_queue", base_url=ABSENT, queue_dir=given, extra_body={})
        assert (config.queue_dir, config.timeout_s) == (str(tmp_path.resolve() / meant), 900)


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
    assert config.secrets == [KEY, KEY] and KEY not in repr(config)


def test_identity_follows_what_can_change_an_answer_and_nothing_else(load):
    plain = load().identity()
    assert load(api_key=KEY, base_url="http://localhost/", timeout_s=1, retry_deadline_s=1).identity() == plain
    assert load(extra_body={}, response_format={}, attempt_backoff_s=1).identity() == plain
    changes = {"model": "n", "max_tokens": 9, "temperature": 1, "send_temperature": False, "reasoning_effort": "low"}
    changes |= {"reasoning_budget_tokens": 0, "cache_breakpoint": True, "service_tier": "flex", "backend": "gemini"}
    for key, value in (changes | {"extra_body": {"top_k": 1}, "response_format": {"type": "text"}}).items():
        assert load(**{key: value}).identity() != plain


def test_the_identity_of_a_config_without_the_newer_settings_is_the_one_that_stored_runs_have(load):
    defaults = {"max_tokens_parameter": "max_tokens", "send_temperature": True, "reasoning_effort": None}
    config = load(base_url=["http://localhost:1/v1", "http://localhost:2/v1"], cache_breakpoint=False)
    assert (config.identity(), config.endpoint_count) == (FIELDS | defaults | {"extra_body": None}, 2)


@pytest.mark.parametrize("backend", ["openai_compatible", "anthropic", "gemini"])
def test_the_sdks_variable_for_a_gateway_is_honoured_unless_the_file_has_an_address(tmp_path, monkeypatch, backend):
    monkeypatch.setenv(BACKENDS[backend].url_variable, "http://127.0.0.1:1/gateway")
    for given, port in (({}, 1), ({"base_url": "http://127.0.0.1:2"}, 2)):
        (tmp_path / "m.json").write_text(json.dumps(FIELDS | {"backend": backend} | given))
        assert load_model_config(tmp_path / "m.json").endpoint.port == port
