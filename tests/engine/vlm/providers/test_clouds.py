"""Vertex AI, Bedrock and Azure with Entra ID: our requests beside those of the vendors' SDKs, on loopback.

The credentials are made up, each library's look-up of a metadata address is turned off, and no other host resolves.
"""

import asyncio
import json
import os
import socket
import sys
import time
from contextlib import asynccontextmanager
from datetime import datetime
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from clawfleet.engine.vlm.credentials import issuer_for
from clawfleet.engine.vlm.source import ModelSource
from clawfleet.engine.vlm.transport import Transport
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.vlm.loopback import serving

TOKEN, PROMPT = "made-up-token-0123456789", "Give a mid_level_goal."
MESSAGES = [{"role": "user", "content": [{"type": "text", "text": PROMPT}]}]
HEADERS = ("Authorization", "api-key", "anthropic-version", "anthropic-beta", "x-goog-user-project", "Content-Type")
CLOUD_VARIABLES = ("AWS_", "AZURE_", "GOOGLE_", "GEMINI_", "CLOUD_ML_", "ANTHROPIC_", "OPENAI_")
streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(CLOUD_VARIABLES) or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    def set_variables(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))

    def loopback_only(host, *args, resolve=socket.getaddrinfo, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a library tried to reach {host}")
        return resolve(host, *args, **options)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    set_variables(AWS_EC2_METADATA_DISABLED="true", NO_GCE_CHECK="true", AZURE_TOKEN_CREDENTIALS="AzureCliCredential")
    set_variables(AWS_CONFIG_FILE=tmp_path / "none", AWS_SHARED_CREDENTIALS_FILE=tmp_path / "aws", HOME=tmp_path)
    issuer_for.cache_clear()
    yield set_variables
    issuer_for.cache_clear()


@pytest.fixture(scope="module")
def service_account():
    from cryptography.hazmat.primitives import serialization as s
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048).private_bytes(s.Encoding.PEM, s.PrivateFormat.PKCS8, s.NoEncryption())
    return {"type": "service_account", "project_id": "p", "client_email": "a@p.example", "private_key": key.decode()}


@asynccontextmanager
async def tapped(key=TOKEN):
    """Records the requests on their way to the simulated provider, and is Google's token endpoint too."""
    seen, raw = [], []

    async def tap(request):
        if request.path == "/token":
            return web.json_response({"access_token": TOKEN, "expires_in": 3600})
        body, headers = await request.read(), {name: request.headers.get(name) for name in HEADERS}
        seen.append({"target": request.raw_path, "headers": headers, "body": json.loads(body)})
        raw.append(SimpleNamespace(headers=request.headers, body=body))
        given = {name: value for name, value in headers.items() if value}
        async with session.post(request.raw_path, data=body, headers=given) as response:
            return web.Response(status=response.status, body=await response.read(), content_type=response.content_type)

    with MockServer(MockSettings(api_key=key, reasoning=True)) as server:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as session, serving(tap) as url:
            yield SimpleNamespace(root=url.removesuffix("/v1"), seen=seen, raw=raw)


def load(name, **overrides):
    return ModelSource(name=name, overrides=overrides).load()


async def ask(name, **overrides):
    async with Transport(load(name, **overrides)) as transport:
        return await transport.send(transport.encode((PROMPT,)), headers=transport.headers_for((PROMPT,)))


async def claude(sdk, model, stream, **options):
    async with sdk:
        options |= {"model": model, "max_tokens": 1200, "messages": MESSAGES}
        if not stream:
            return await sdk.messages.create(**options)
        async with sdk.messages.stream(**options) as events:
            return await events.get_final_message()


def log_in_to_google(environment, folder, account, tap):
    (folder / "google.json").write_text(json.dumps(account | {"token_uri": f"{tap.root}/token"}))
    environment(GOOGLE_APPLICATION_CREDENTIALS=folder / "google.json")


@streamed_or_not
@pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")
async def test_gemini_on_vertex(environment, tmp_path, service_account, stream):
    genai = pytest.importorskip("google.genai", reason="it needs Python 3.11")
    from google.oauth2.credentials import Credentials

    async with tapped() as tap:
        log_in_to_google(environment, tmp_path, service_account, tap)
        environment(GOOGLE_VERTEX_BASE_URL=tap.root, GOOGLE_CLOUD_PROJECT="ours", GOOGLE_CLOUD_QUOTA_PROJECT="billed")
        reply = await ask("vertex/m", region="europe-west4", stream=stream)
        login = Credentials(TOKEN, quota_project_id="billed")
        place = {"project": "ours", "location": "europe-west4", "http_options": {"base_url": tap.root}}
        config = {"max_output_tokens": 1200, "response_mime_type": "application/json", "temperature": 0}
        call = {"model": "m", "contents": PROMPT, "config": config}
        async with genai.Client(vertexai=True, credentials=login, **place).aio as sdk:
            if stream:
                text = "".join([each.text or "" async for each in await sdk.models.generate_content_stream(**call)])
            else:
                text = (await sdk.models.generate_content(**call)).text
    assert tap.seen[0] == tap.seen[1]
    assert text == reply.text


@streamed_or_not
async def test_claude_on_vertex(environment, tmp_path, service_account, stream):
    import anthropic

    async with tapped() as tap:
        log_in_to_google(environment, tmp_path, service_account, tap)
        environment(ANTHROPIC_VERTEX_BASE_URL=f"{tap.root}/v1", ANTHROPIC_VERTEX_PROJECT_ID="p", CLOUD_ML_REGION="us")
        reply = await ask("vertex/claude-m@20260101", send_temperature=False, stream=stream)
        message = await claude(anthropic.AsyncAnthropicVertex(access_token=TOKEN), "claude-m@20260101", stream)
    assert tap.seen[0] == tap.seen[1]
    assert (message.content[0].thinking, message.content[1].text) == (reply.reasoning, reply.text)


@streamed_or_not
@pytest.mark.parametrize("model", ["us.anthropic.claude-opus-4-8-v1:0", "arn:aws:bedrock:r:1:profile/claude-opus-5"])
async def test_claude_on_bedrock_with_an_api_key(environment, model, stream):
    import anthropic

    async with tapped() as tap:
        environment(ANTHROPIC_BEDROCK_BASE_URL=tap.root, AWS_REGION="us-west-2", AWS_BEARER_TOKEN_BEDROCK=TOKEN)
        beta = {"anthropic-beta": "one, two"}
        ours = {"send_temperature": False, "reasoning_budget_tokens": None, "headers": beta}
        reply = await ask(f"bedrock/{model}", stream=stream, **ours)
        message = await claude(anthropic.AsyncAnthropicBedrock(default_headers=beta), model, stream)
    assert tap.seen[0] == tap.seen[1]
    assert message.content[1].text == reply.text


async def test_bedrock_is_signed_as_botocores_own_client_signs_and_a_new_login_is_picked_up(
    environment, tmp_path, monkeypatch
):
    import botocore.auth
    import botocore.session

    def log_in(key_id):
        lines = f"aws_access_key_id={key_id}\naws_secret_access_key=made-up-secret\naws_session_token={TOKEN}"
        (tmp_path / "aws").write_text(f"[default]\n{lines}\n")

    monkeypatch.setattr(botocore.auth, "get_current_datetime", lambda: datetime(2026, 1, 1))
    model = "profile/us.anthropic.claude-sonnet-4-5"  # with no colon, which botocore escapes and Anthropic does not
    async with tapped("MADEUPNEWID") as tap:
        environment(ANTHROPIC_BEDROCK_BASE_URL=tap.root, AWS_DEFAULT_REGION="us-west-2")
        log_in("MADEUPOLDID")
        assert (await ask(f"bedrock/{model}")).kind == "auth"
        log_in("MADEUPNEWID")
        assert (await ask(f"bedrock/{model}")).text
        client = botocore.session.Session().create_client("bedrock-runtime", endpoint_url=tap.root)
        call = {"modelId": model, "body": tap.raw[-1].body, "contentType": "application/json"}
        answer = await asyncio.to_thread(client.invoke_model, **call)
        answer["body"].close()
        client.close()
    ours, theirs = tap.raw[-2:]
    assert tap.seen[-1]["body"]["anthropic_version"] == "bedrock-2023-05-31"  # older models take no other
    assert tap.seen[-2]["target"] == tap.seen[-1]["target"]
    assert ours.headers["X-Amz-Security-Token"] == TOKEN
    assert ours.headers["Authorization"] == theirs.headers["Authorization"]


@streamed_or_not
@pytest.mark.parametrize("version", ["2026-01-01", "v1"])
async def test_azure_with_entra_id(environment, tmp_path, version, stream):
    import openai

    printed = json.dumps({"accessToken": TOKEN, "expires_on": int(time.time()) + 3600})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho \"$@\" > {tmp_path}/asked\necho '{printed}'\n")
    (tmp_path / "az").chmod(0o755)
    async with tapped() as tap:
        environment(PATH=f"{tmp_path}:{os.environ['PATH']}", AZURE_OPENAI_ENDPOINT=tap.root)
        if version == "v1":
            sdk = openai.AsyncOpenAI(base_url=f"{tap.root}/openai/v1/", api_key=TOKEN)
        else:
            environment(AZURE_OPENAI_API_VERSION=version)
            sdk = openai.AsyncAzureOpenAI(api_version=version, azure_ad_token_provider=lambda: TOKEN)
        reply = await ask("azure/ours", cloud_credentials="azure", response_format=None, stream=stream)
        call = {"model": "ours", "messages": MESSAGES, "max_completion_tokens": 1200, "temperature": 0}
        async with sdk:
            if stream:
                async with sdk.chat.completions.stream(**call, stream_options={"include_usage": True}) as events:
                    completion = await events.get_final_completion()
            else:
                completion = await sdk.chat.completions.create(**call)
    assert tap.seen[0] == tap.seen[1]
    assert (completion.choices[0].message.content, completion.usage.to_dict()) == (reply.text, reply.usage)
    assert "https://cognitiveservices.azure.com" in (tmp_path / "asked").read_text()


async def test_openais_sdk_reads_the_same_stream_of_the_responses_api(environment):
    import openai

    async with tapped() as tap:
        environment(OPENAI_BASE_URL=f"{tap.root}/v1", OPENAI_API_KEY=TOKEN, OPENAI_ORG_ID="o", OPENAI_PROJECT_ID="p")
        reply = await ask("openai-responses/m", response_format=None, stream=True)
        given = [{"role": "user", "content": [{"type": "input_text", "text": PROMPT}]}]
        call = {"model": "m", "input": given, "max_output_tokens": 1200, "store": False, "temperature": 0}
        async with openai.AsyncOpenAI() as sdk, sdk.responses.stream(**call) as events:
            response = await events.get_final_response()
    assert tap.seen[0] == tap.seen[1]
    assert {(each.headers["OpenAI-Organization"], each.headers["OpenAI-Project"]) for each in tap.raw} == {("o", "p")}
    assert (response.output_text, response.output[0].summary[0].text) == (reply.text, reply.reasoning)


@pytest.mark.parametrize("region", ["global", "eu", "us-east5"])
def test_the_addresses_are_the_sdks_and_a_login_goes_nowhere_else_unasked(region):
    import anthropic

    for name, place, sdk in (
        ("vertex/claude-m", {"project": "p", "region": region}, anthropic.AnthropicVertex(region=region)),
        ("bedrock/m", {"region": "us-gov-west-1"}, anthropic.AnthropicBedrock(aws_region="us-gov-west-1")),
    ):
        config = load(name, **place)
        assert (config.endpoint.host, config.at_vendor) == (sdk.base_url.host, True)
        assert config.cloud_credentials
        for host in "gate.example", f"{sdk.base_url.host}.example", "bedrock-runtime.s3.amazonaws.com":
            assert not load(name, **place, base_url=f"https://{host}").cloud_credentials
        sdk.close()


def test_azures_v1_address_may_be_pasted_whole(environment):
    environment(AZURE_OPENAI_ENDPOINT="https://a.openai.azure.com/openai/v1/", AZURE_OPENAI_API_VERSION="2026-01-01")
    with pytest.raises(InputError, match='for Entra ID set cloud_credentials to "azure"'):
        load("azure/ours")
    environment(AZURE_OPENAI_API_KEY=TOKEN)
    assert (
        str(Transport(load("azure/ours")).endpoints[0].url) == "https://a.openai.azure.com/openai/v1/chat/completions"
    )


async def test_what_is_missing_is_named(environment, monkeypatch):
    with pytest.raises(InputError, match=r"project: Vertex AI needs it; give it, or set \$GOOGLE_CLOUD_PROJECT"):
        load("vertex/gemini-2.5-pro")
    environment(ANTHROPIC_BEDROCK_BASE_URL="http://127.0.0.1:9")  # with no credentials, nothing is sent
    fault = await ask("bedrock/m", region="us-east-1")
    assert fault.kind == "auth" and "`aws configure`" in fault.message
    monkeypatch.setitem(sys.modules, "botocore", None)
    with pytest.raises(InputError, match=r"pip install 'botocore'"):
        load("bedrock/m", region="us-east-1")
