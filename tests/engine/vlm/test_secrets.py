"""Where a key may go, and that no credential comes back in a record or a message. Every key here is made up."""

import json
from dataclasses import asdict
from urllib.parse import quote

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.vlm.config import ModelConfig, load_model_config
from clawfleet.engine.vlm.providers.batch import batch_api
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.secrets import public_identity, scrub_message
from clawfleet.engine.vlm.transport import Transport
from clawfleet.errors import InputError
from tests.engine.vlm.loopback import FIELDS, KEY, QUESTION, completion, connected, serving

SECRET = "made-up-9f8e7d6c5b4a"
RANDOM = "f00d4c0ffee5ca1ab1e0ddba11"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads a config while every vendor's variable holds a key. Loading connects to nothing."""
    for backend in BACKENDS.values():
        for variable in backend.key_variables:
            monkeypatch.setenv(variable, KEY)

    def load(backend="openai_compatible", url=None, **fields):
        place = {"azure_endpoint": url, "api_version": "1"} if backend == "azure_openai" else {"base_url": url}
        (tmp_path / "model.json").write_text(json.dumps(FIELDS | {"backend": backend} | place | fields))
        return load_model_config(tmp_path / "model.json")

    return load


async def send_once(config):
    transport = Transport(config)
    try:
        return await transport.send(transport.encode(QUESTION))
    finally:
        await transport.close()


@pytest.mark.parametrize(
    ("backend", "url", "gets_key"),
    [
        *[(backend, None, True) for backend in ("openai_compatible", "anthropic", "gemini")],
        ("openai_compatible", "https://API.openai.com:443/v1", True),
        ("openai_compatible", "https://eu.api.openai.com/v1", True),
        ("anthropic", "https://api.anthropic.com/v1", True),
        ("azure_openai", "https://lab.openai.azure.com", True),
        ("openai_compatible", "http://api.openai.com/v1", False),
        ("openai_compatible", "https://api.openai.com:8443/v1", False),
        ("openai_compatible", "https://api.openai.com.example/v1", False),
        ("openai_compatible", "https://api.openai.com@gate.example/api.openai.com", False),
        ("openai_compatible", "https://api.anthropic.com/v1", False),
        ("openai_compatible", ["https://api.openai.com/v1", "https://gate.example/v1"], False),
        *[(backend, "http://127.0.0.1:8000/v1", False) for backend in ("openai_compatible", "anthropic", "gemini")],
    ],
)
def test_a_default_key_is_chosen_only_for_its_vendors_host(load, backend, url, gets_key):
    assert load(backend, url).secrets.count(KEY) == gets_key
    assert KEY in load(backend, url, api_key_env=BACKENDS[backend].key_variables[0]).secrets


@pytest.mark.parametrize("backend", ["openai_compatible", "anthropic", "gemini", "azure_openai"])
def test_a_default_key_is_chosen_for_the_url_in_its_vendors_variable(load, monkeypatch, backend):
    monkeypatch.setenv(BACKENDS[backend].url_variable, "https://gate.example/ours")
    assert load(backend).secrets == load(backend, "https://gate.example/ours/").secrets == [KEY]
    for other in ("https://gate.example/theirs", "http://gate.example/ours", "https://gate.example:1/ours"):
        if backend == "azure_openai":
            with pytest.raises(InputError, match=r"Azure needs a key; name the variable .* in api_key_env"):
                load(backend, other)
        else:
            assert load(backend, other).api_key is None


@pytest.mark.parametrize("backend", ["openai_compatible", "anthropic", "gemini"])
async def test_another_host_is_sent_no_default_key_and_its_401_says_what_to_do(load, backend):
    seen = []

    async def deny(request):
        seen.append(KEY in str(request.headers))
        return web.Response(status=401, text="No. " * 200)

    async with serving(deny) as url:
        unnamed = await send_once(load(backend, url))
        unset = await send_once(load(backend, url, api_key_env="NO_SUCH_KEY"))
        named = await send_once(load(backend, url, api_key_env=BACKENDS[backend].key_variables[0]))
    assert seen == [False, False, True]
    assert "no key was sent" in unnamed.message and "api_key_env" in unnamed.message
    assert unset.message.endswith("no key was sent: set $NO_SUCH_KEY")
    assert named.kind == "auth" and "no key" not in named.message


NAMES = (
    "api_key apiKey hf_token aws_access_key_id aws_secret_access_key aws_session_token X-Auth-Token azure_ad_token "
    "Ocp-Apim-Subscription-Key client_secret passwd Authorization Cookie vertex_credentials private_key auth jwt"
)
PLACES = [
    *[lambda secret, name=name: {name: secret} for name in NAMES.split()],
    lambda secret: {"fallbacks": [{"model": "b", "api_key": secret}]},
    lambda secret: {"a": [[{"b": {"token": secret}}]]},
    lambda secret: {"api_keys": [secret]},
    lambda secret: {"credentials": {"id": secret}},
    lambda secret: {"headers": [{"name": "X-Api-Key", "value": secret}]},
    lambda secret: {"headers": [["X-Api-Key", secret]]},
    lambda secret: {"headers": [f"X-Api-Key: {secret}"]},
    lambda secret: {"headers": {"X-Team": f"Bearer {secret}"}},
    lambda secret: {"api_base": f"https://ann:{secret}@gate.example/v1"},
    lambda secret: {"api_base": f"https://gate.example/v1?deployment=blue&key={secret}"},
    lambda secret: {"config": json.dumps({"targets": [{"api_key": secret}]})},
    lambda secret: {"note": f"sk-{secret}"},
]


@pytest.mark.parametrize("place", PLACES, ids=lambda place: json.dumps(place("S")))
def test_a_credential_anywhere_in_the_extra_body_is_sent_but_is_no_part_of_the_identity(place):
    config, rotated = (ModelConfig(**FIELDS, extra_body=place(secret) | {"top_k": 1}) for secret in (SECRET, RANDOM))
    assert SECRET.encode() in Transport(config).encode(QUESTION)
    assert SECRET not in f"{config.identity()} {config!r} {scrub_message(f'Bad: {config.extra_body}', config.secrets)}"
    assert config.identity() == rotated.identity() == public_identity(config.identity())
    assert config.identity()["extra_body"]["top_k"] == 1


@pytest.mark.parametrize(
    "body",
    [
        {"eos_token": "end_of_turn", "boi_token": "<start_of_image>", "stop_token_ids": [1], "min_tokens": 12345678},
        {"prompt_cache_key": "humanclaw-planner", "use_auth_token": True, "stop": ["token", "key"]},
        {"guided_json": {"properties": {"password": {"type": "string"}, "key": {"type": "string"}}}},
        {
            "chat_template": "{% set key=name %}{{ key }}",
            "system": "Basic instructions: reply in JSON.",
            "x": "[1,  2]",
        },
        {"provider": {"order": ["deepinfra/turbo"]}, "api_base": "https://gate.example/v1?deployment=blue"},
    ],
)
def test_an_ordinary_setting_stays_in_the_identity(body):
    config = ModelConfig(**FIELDS, extra_body=body)
    assert (config.identity()["extra_body"], config.secrets) == (body, [])


TEXTS = st.lists(st.sampled_from([*'?&=:@/ "{}[]\\é', "://", "key", "Bearer ", "X-Key", KEY, SECRET])).map("".join)
BODIES = st.recursive(
    TEXTS | st.none() | st.integers(0, 10**9),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["a", "key", "name", "value", "headers", "auth", "hf_token"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(BODIES)
def test_the_configs_own_key_is_in_no_identity_wherever_it_is_repeated(body):
    config = ModelConfig(**FIELDS, api_key=SECRET, extra_body={"a": body})
    assert SECRET not in json.dumps(config.identity()) + scrub_message(str(body), config.secrets)
    assert config.extra_body == {"a": body}


@pytest.mark.parametrize("field", ["model", "revision", "reasoning_effort"])
def test_a_key_in_a_field_that_is_recorded_is_refused(load, field):
    with pytest.raises(InputError, match=f"{field}: holds one of the config's keys") as caught:
        load(**{field: KEY})
    assert KEY not in str(caught.value)


def test_a_config_that_is_loaded_without_its_key_has_the_same_identity(load, tmp_path):
    identity = load(api_key=SECRET, extra_body={"user": SECRET}).identity()
    keyless = load_model_config(tmp_path / "model.json", keyless=True)
    assert (keyless.api_key, keyless.identity(), identity["extra_body"]) == (None, identity, {"user": "***"})


def test_a_key_in_place_of_its_variables_name_is_not_repeated(load):
    with pytest.raises(InputError, match="the variable that api_key_env names"):
        load(api_key_env=RANDOM.upper())


@pytest.mark.parametrize("spell", [str, repr, json.dumps, quote, lambda secret: f"{secret[:14]}..."])
def test_an_echo_is_masked_however_it_is_escaped_or_cut(spell):
    secret = 'made/up/9f8e7d6c"é\\5b4a3f'
    assert "9f8e" not in scrub_message(f"Bad key {spell(secret)}.", [secret])


@pytest.mark.parametrize("status", [200, 307, 400])
async def test_no_credential_that_a_server_echoes_is_in_its_reply_or_fault(status):
    async def tell_all(request):
        told = f"{request.raw_path} {request.headers['Authorization']} {(await request.json())['fallbacks']}"
        body = completion(told) | {"model": told, "system_fingerprint": told, "usage": {told: [told]}}
        return web.json_response(body if status == 200 else told, status=status, headers={"Location": request.raw_path})

    async with serving(tell_all) as url:
        url = f"{url}/{RANDOM}/v1?deployment=blue-green&code={RANDOM[::-1]}"
        config = ModelConfig(**FIELDS, base_url=url, api_key=KEY, extra_body={"fallbacks": [{"hf_token": SECRET}]})
        outcome = await send_once(config)
    shown = f"{asdict(outcome) if status == 200 else outcome!r} {batch_api(config.backend)(config).address}"
    assert "/v1/***/v1/chat/completions" in shown
    assert not [secret for secret in (KEY, SECRET, RANDOM, RANDOM[::-1]) if secret in shown]
    assert status != 200 or "deployment=blue-green" in outcome.text


def test_an_echo_in_a_batchs_results_is_masked_too():
    api = batch_api("openai_compatible")(ModelConfig(**FIELDS, api_key=KEY))
    _, reply = api.outcome({"custom_id": "a", "response": {"status_code": 200, "body": completion(f"Yours is {KEY}")}})
    assert reply.text == "Yours is ***"


@pytest.mark.parametrize("placeholder", ["x", "EMPTY", "anything", "visible_state", "0.123456"])
async def test_a_placeholder_for_a_key_leaves_replies_as_they_are(placeholder):
    async def answer(request):
        return web.json_response(completion(f"I see {placeholder}."))

    async with serving(answer) as url, connected(url, api_key=placeholder) as client:
        assert (await client.ask(QUESTION)).text == f"I see {placeholder}."
