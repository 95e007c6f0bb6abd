"""Headers, the vendors' variables, and tokens that expire. Every credential is made up."""

import asyncio
import io
import pickle
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from aiohttp import web

from clawfleet.engine.vlm import credentials
from clawfleet.engine.vlm.config import resolve_model_config
from clawfleet.engine.vlm.credentials import AccessToken, TokenIssuer, issue_token
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.transport import Transport
from tests.engine.vlm.loopback import FIELDS, KEY, completion, serving

TEAM = "team-4711-of-robotics"
GATEWAY = "https://gate.example/v1"  # nothing is sent there


def load(keyless=False, **fields):
    return resolve_model_config(FIELDS | fields, Path(), keyless)


def headers_of(**fields):
    return {name.lower(): value for name, value in Transport(load(**fields)).endpoints[0].headers.items()}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "AZURE_OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TEAM", TEAM)


async def test_a_header_from_the_environment_is_sent_and_never_shown_or_recorded():
    async def echo(request):
        told = f"you are {request.headers['X-Team']}"
        return (
            web.json_response({"error": told}, status=403)
            if await request.read()
            else web.json_response(completion(told))
        )

    async with serving(echo) as url:
        config = pickle.loads(pickle.dumps(load(base_url=url, headers={"X-Team": "the ${TEAM}", "X-Try": 2})))
        async with Transport(config) as transport:
            reply, fault = await transport.send(b""), await transport.send(b"{}")
    assert reply.text == "you are the ***" and "you are the ***" in fault.message
    assert TEAM not in repr(config) + str(config.identity())


def test_only_a_header_that_selects_a_model_or_feature_is_part_of_the_identity(monkeypatch):
    plain = load(base_url=GATEWAY).identity()
    who = {"X-Team": "${TEAM}", "X-Title": "ours", "X-Provider-Key": "made-up-1234"}
    assert load(base_url=GATEWAY, headers=who, api_key_command=[sys.executable]).identity() == plain
    fields = {"base_url": GATEWAY, "headers": who | {"Anthropic-Beta": "long-context"}}
    expected = plain | {"headers": {"anthropic-beta": "long-context"}}
    assert load(**fields).identity() == expected
    monkeypatch.delenv("TEAM")
    keyless = load(keyless=True, **fields)
    assert (keyless.identity(), keyless.secrets) == (expected, [])


def test_a_header_may_carry_the_key_replace_it_or_remove_another():
    moved = headers_of(api_key=KEY, headers={"x-api-key": "{key}", "user-agent": None})
    assert moved == {"x-api-key": KEY, "content-type": "application/json"}
    assert headers_of(headers={"authorization": "Token ${TEAM}"})["authorization"] == f"Token {TEAM}"
    assert "authorization" not in headers_of(base_url=GATEWAY, headers={"Ocp-Apim-Subscription-Key": "${TEAM}"})


def test_the_vendors_variables_go_only_where_the_vendors_key_may(monkeypatch):
    variables = {"OPENAI_API_KEY": KEY, "OPENAI_ORG_ID": "org-1", "OPENAI_PROJECT_ID": "proj_1"}
    variables |= {
        "ANTHROPIC_AUTH_TOKEN": TEAM,
        "ANTHROPIC_CUSTOM_HEADERS": "A: 1\r\nB: 2:3",
        "AZURE_OPENAI_AD_TOKEN": TEAM,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    openai = headers_of(headers={"openai-project": "proj_2"})
    assert (openai["openai-organization"], openai["openai-project"]) == ("org-1", "proj_2")
    anthropic = headers_of(backend="anthropic")
    assert (anthropic["authorization"], anthropic["a"], anthropic["b"]) == (f"Bearer {TEAM}", "1", "2:3")
    for backend in "openai_compatible", "anthropic":
        elsewhere = headers_of(backend=backend, base_url=GATEWAY)
        assert elsewhere["authorization"] == "Bearer EMPTY" and not {"openai-project", "a"} & elsewhere.keys()
    azure = {"backend": "azure_openai", "azure_endpoint": "https://ours.openai.azure.com", "api_version": "1"}
    assert (headers_of(**azure)["authorization"], headers_of(**azure).get("api-key")) == (f"Bearer {TEAM}", None)
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", KEY)
    assert (headers_of(**azure).get("authorization"), headers_of(**azure)["api-key"]) == (None, KEY)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"headers": {"X-Team": "${NO_SUCH_TEAM}"}}, r"headers.X-Team: \$NO_SUCH_TEAM is not set"),
        ({"headers": {"X-Team": "$TEAM"}}, r"headers.X-Team: write a variable as \$\{NAME\}"),
        ({"headers": {"X-Team": "${TWO_LINES}"}}, "headers.X-Team: .* cannot go in an HTTP header"),
        ({"headers": {"X-Team": f"{KEY}\r\nHost: other"}}, "headers: .* cannot go in an HTTP header"),
        ({"headers": {f"Authorization: {KEY}": ""}}, "headers: has a name that cannot"),
        ({"headers": {"Content-Length": 1}}, "may not set Content-Length"),
        ({"headers": {"a": "1", "A": "2"}}, "gives a header twice"),
        ({"api_key_command": []}, "api_key_command: expected a command"),
        ({"api_key_command": "no-such-program --flag"}, "api_key_command: found no program 'no-such-program'"),
        ({"api_key_command": KEY}, "api_key_command: found no program of that name"),
        ({"api_key_command": ["sh"], "api_key_env": "A"}, "api_key_env: does not go with api_key_command"),
        ({"cloud_credentials": "aws"}, "goes with the backend anthropic_bedrock"),
        ({"backend": "anthropic_bedrock", "region": "evil.example/"}, "region: "),
        ({"region": "us-east-1"}, "region: backend openai_compatible has no such setting"),
    ],
)
def test_a_mistake_names_its_key_and_shows_no_credential(monkeypatch, fields, message):
    monkeypatch.setenv("TWO_LINES", f"{KEY}\nb")
    with pytest.raises(ValueError, match=message) as raised:
        load(base_url=GATEWAY, **fields)
    assert KEY not in str(raised.value)


@asynccontextmanager
async def gateway(folder, script='echo >> "$0"; echo "made-up-token-$(wc -l < "$0" | tr -d " ")"'):
    """A server that takes only the token numbered `valid`, and a command that prints the next one each time."""
    runs = folder / "runs"
    state = SimpleNamespace(valid=1, runs=lambda: len(runs.read_text()), file=runs)

    async def answer(request):
        sent = request.headers["Authorization"]
        if sent == f"Bearer made-up-token-{state.valid}":
            return web.json_response(completion(sent))
        return web.json_response({"error": {"message": f"{sent.split()[1]} is stale"}}, status=401)

    async with serving(answer) as url:
        state.config = load(base_url=url, api_key_command=["sh", "-c", script, str(runs)])
        yield state


async def test_all_hosts_and_requests_share_one_renewal_of_an_expired_token(tmp_path):
    async with gateway(tmp_path) as state:
        driver = partial(issue_token, state.config)
        async with Transport(state.config, driver) as one, Transport(state.config, driver) as two:
            for state.valid in 1, 2, 3:
                replies = await asyncio.gather(*(host.send(b"{}") for host in (one, two) for _ in range(15)))
                assert ({reply.text for reply in replies}, state.runs()) == ({"Bearer ***"}, state.valid)


async def test_a_token_that_renewing_does_not_mend_stops_the_model(tmp_path):
    async with gateway(tmp_path) as state, Transport(state.config) as transport:
        state.valid = None
        fault = await transport.send(b"{}")
        assert (fault.kind, state.runs()) == ("auth", 2) and fault.message.endswith("*** is stale")
        state.valid = 3
        assert (await transport.send(b"{}")).text
        state.valid = None  # after a success, one more renewal is tried before the model stops
        assert [(await transport.send(b"{}")).kind for _ in range(2)] == ["transient", "auth"]


async def test_an_upload_is_not_sent_twice_but_its_retry_has_the_new_token(tmp_path):
    async with gateway(tmp_path) as state, Transport(state.config) as transport:
        state.valid, url = 2, transport.endpoints[0].url
        with pytest.raises(Fault, match="renewed") as raised:
            await transport.exchange("POST", url, 0, data=io.BytesIO(b"{}"))
        assert raised.value.kind == "transient"
        assert (await transport.exchange("POST", url, 0, data=io.BytesIO(b"{}"))).status == 200


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"echo {KEY}; echo please log in >&2; exit 3", "api_key_command: sh ended with status 3: please log in"),
        (f"echo Your token:; echo {KEY}", "sh printed more than a token"),
        ("cat", "sh printed nothing"),
    ],
)
async def test_a_command_that_fails_is_run_once_for_all_requests_and_says_why(tmp_path, monkeypatch, script, message):
    monkeypatch.setattr(credentials, "FAILURE_S", 600)
    async with gateway(tmp_path, f'echo >> "$0"; {script}') as state, Transport(state.config) as transport:
        faults = await asyncio.gather(*(transport.send(b"{}") for _ in range(5)))
    assert state.runs() == 1
    assert all(fault.kind == "auth" and message in fault.message and KEY not in fault.message for fault in faults)


async def test_a_command_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "COMMAND_TIMEOUT_S", 0.01)
    async with gateway(tmp_path, "exec sleep 60") as state, Transport(state.config) as transport:
        assert "sh did not finish within 0.01 s" in (await transport.send(b"{}")).message


def test_a_token_is_renewed_before_it_expires_and_outlasts_an_outage_of_its_source(monkeypatch):
    clock = SimpleNamespace(now=0.0, down=False, monotonic=lambda: clock.now)
    monkeypatch.setattr(credentials, "time", clock)

    def source():
        while not clock.down:
            yield AccessToken(value=f"at {clock.now:g}", renew_in_s=100)
        raise OSError("unreachable")

    issuer = TokenIssuer("login", source)

    def at(now, rejected=None):
        clock.now = now
        return issuer.get(rejected)

    assert [(each.value, each.renew_in_s) for each in map(at, (0, 99, 100))] == [
        ("at 0", 100),
        ("at 0", 1),
        ("at 100", 100),
    ]
    clock.down = True
    kept = at(200)
    assert kept.value == "at 100"
    with pytest.raises(Fault, match="login: unreachable") as raised:
        at(210, kept.serial)
    assert raised.value.kind == "transient"
    clock.down = False
    assert at(220, kept.serial).value == at(221, kept.serial).value == "at 220"
