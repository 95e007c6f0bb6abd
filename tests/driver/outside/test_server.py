"""The server as agents that connect by themselves meet it: through the official MCP client and the vendors' SDKs."""

import asyncio
import base64
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import aiohttp
import anthropic
import openai
import pytest
from google import genai

import clawfleet
from clawfleet.driver.outside import controller
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import logs_in, model_file

KEY = "sk-proj-Zq81hT0vLm3xW9aa27bYcD4e"


@pytest.fixture
def serve(tmp_path, capfd, monkeypatch):
    """Serves one episode, and yields the line that offers it. Its `result` is set on leaving."""
    monkeypatch.setattr(controller, "_ERROR_S", 60)  # the tests end their turns themselves

    @asynccontextmanager
    async def serving(**flags):
        flags |= {"episodes": "builtin:1", "max_steps": 2, "camera_size": 32, "serial": True}
        with ThreadPoolExecutor(1) as thread:
            run = thread.submit(clawfleet.run, clawfleet.RunConfig(output=tmp_path / "run", agent="connected", **flags))
            line = ""
            while not line.endswith("\n"):
                assert not run.done(), run.result().cause
                await asyncio.sleep(0.02)
                line += capfd.readouterr().out
            offer = json.loads(line)
            try:
                yield offer
            finally:
                async with aiohttp.ClientSession(headers=bearer(offer)) as http:
                    await http.post(offer["url"].replace("/mcp", "/end-turn"))
            offer["result"] = run.result()

    return serving


def bearer(offer):
    return {"Authorization": f"Bearer {offer['token']}"}


def turn(request_id, observation_id, action="Turn<left><30>"):
    return {"request_id": request_id, "observation_id": observation_id, "action_name": action, "visible_state": "Wall."}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="mcp needs Python 3.11")
async def test_the_official_client_plays_an_episode(serve):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    async with (
        serve() as offer,
        httpx2.AsyncClient(headers=bearer(offer), timeout=60) as http,
        Client(streamable_http_client(offer["url"], http_client=http)) as client,
    ):
        tools = (await client.list_tools()).tools
        assert [tool.name for tool in tools][:3] == ["walk_forward", "stand", "turn"] and len(tools) == 8
        assert all(tool.annotations.idempotent_hint and len(tool.input_schema["required"]) == 4 for tool in tools)

        for wrong in turn("a", 1), turn("a", 0.0), turn("a", 0, "Walk<forward><fast>"), {}:
            rejected = await client.call_tool("turn", wrong)
            assert rejected.is_error and len(rejected.content) == 1
        first, stale = await asyncio.gather(*(client.call_tool("turn", turn(name, 0)) for name in "ab"))
        assert sorted([first.is_error, stale.is_error]) == [False, True]

        last = await client.call_tool("turn", turn("c", 1))
        text, image = last.content
        assert base64.b64decode(image.data).startswith(b"\x89PNG") and image.mime_type == "image/png"
        expected = {"observation_id": 2, "done": True, "termination_reason": "environment_done"}
        assert json.loads(text.text).items() >= expected.items()
        assert (await client.call_tool("turn", turn("c", 1))).content == last.content
        assert "episode is over" in (await client.call_tool("turn", turn("d", 2))).content[0].text
    result = offer["result"]
    assert result.complete and (result.health["steps"], result.health["calls_rejected"]) == (2, 5)


async def test_the_transport_refuses_what_it_should(serve):
    def message(method, **fields):
        return {"jsonrpc": "2.0", "id": 7, "method": method, **fields}

    async with serve() as offer, aiohttp.ClientSession() as http:

        async def send(body=None, method="POST", headers=(), **options):
            headers = bearer(offer) | dict(headers)
            async with http.request(method, offer["url"], json=body, headers=headers, **options) as response:
                text = await response.text()
                return response.status, json.loads(text) if response.content_type == "application/json" else None

        assert (await send(message("ping"), headers={"Authorization": "Bearer other"}))[0] == 401
        assert (await send(message("ping"), headers={"Origin": "https://example.com"}))[0] == 403
        assert [(await send(method=method))[0] for method in ("GET", "DELETE")] == [405, 200]
        assert await send({"jsonrpc": "2.0", "method": "notifications/initialized"}) == (202, None)
        assert await send([message("ping")]) == (200, [{"jsonrpc": "2.0", "id": 7, "result": {}}])
        for asked, answered in ("2025-11-25", "2025-11-25"), ("1999", "2025-03-26"), ([], "2025-03-26"):
            _, reply = await send(message("initialize", params={"protocolVersion": asked}))
            assert reply["result"]["protocolVersion"] == answered
        errors = [await send(body) for body in (message("resources/list"), message("tools/call"), [], 3)]
        errors += [await send(data=data) for data in (b"{", b'{"a":' * 500 + b"1" + b"}" * 500)]
        assert [reply["error"]["code"] for _, reply in errors] == [-32601, -32602, -32600, -32600, -32700, -32600]
        assert (await send(data=b" " * (1 << 20) + b"{}"))[0] == 413
    assert offer["result"].health["turns_ended_early"] == 1


async def ask_openai(env, stream):
    async with openai.AsyncOpenAI(base_url=env["OPENAI_BASE_URL"], api_key=env["OPENAI_API_KEY"]) as client:
        messages = [{"role": "user", "content": "Hello."}]
        reply = await client.chat.completions.create(model="other", messages=messages, stream=stream, n=3)
        if stream:
            return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
        return reply.choices[0].message.content


async def ask_responses(env, stream):
    async with openai.AsyncOpenAI(base_url=env["OPENAI_BASE_URL"], api_key=env["OPENAI_API_KEY"]) as client:
        reply = await client.responses.create(model="other", input=[{"role": "user", "content": "Hi."}], stream=stream)
        return [event async for event in reply][-1].response.output_text if stream else reply.output_text


async def ask_anthropic(env, stream):
    async with anthropic.AsyncAnthropic(base_url=env["ANTHROPIC_BASE_URL"], api_key=env["ANTHROPIC_API_KEY"]) as client:
        request = {"model": "other", "max_tokens": 1, "messages": [{"role": "user", "content": "Hello."}]}
        if not stream:
            return (await client.messages.create(**request)).content[0].text
        async with client.messages.stream(**request) as events:
            return await events.get_final_text()


async def ask_gemini(env, stream):
    options = {"base_url": env["GOOGLE_GEMINI_BASE_URL"]}
    async with genai.Client(api_key=env["GEMINI_API_KEY"], http_options=options).aio as client:
        if not stream:
            return (await client.models.generate_content(model="other", contents="Hello.")).text
        chunks = await client.models.generate_content_stream(model="other", contents="Hello.")
        return "".join([chunk.text or "" async for chunk in chunks])


@pytest.mark.parametrize(
    ("backend", "askers"),
    [("openai_compatible", [ask_openai, ask_responses]), ("anthropic", [ask_anthropic]), ("gemini", [ask_gemini])],
)
async def test_an_sdk_gets_whole_replies_through_broken_streams_and_each_is_billed(serve, tmp_path, backend, askers):
    with MockServer(MockSettings(api_key=KEY)) as server:
        server.script("ok", "cut")
        async with serve(model_config=model_file(tmp_path, server.base_url, backend=backend, api_key=KEY)) as offer:
            texts = [await ask(offer["env"], stream) for ask in askers for stream in (False, True)]
    result = offer["result"]
    (log,) = logs_in(result.output)
    assert KEY not in json.dumps(offer["env"]) and server.counts["cut"] == 1
    assert texts == [call.reply.text for call in log.calls] and all(len(text) > 50 for text in texts)
    assert {call.reply.model for call in log.calls} == {"m"} and not result.bill["estimated_calls"]
    billed = [result.bill[key] for key in ("calls", "input_tokens", "output_tokens")]
    assert billed == [server.counts[key] for key in ("replies", "prompt_tokens", "completion_tokens")]
