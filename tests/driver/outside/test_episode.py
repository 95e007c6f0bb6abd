"""Agents that lose patience, against the real server and a stand-in for the episode loop."""

import asyncio
import sys
from contextlib import suppress
from types import SimpleNamespace

import aiohttp
import pytest

from clawfleet.driver.outside.episode import ModelRequest, OutsideEpisode
from clawfleet.driver.outside.server import AgentServer
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.transport import HttpResponse

VIEW = SimpleNamespace(png=b"image", depth=None, senses=None)


@pytest.fixture
async def served():
    """An episode at step 0 and its server's address. Nothing is simulated until a test hands over the next view."""

    async def record(call, closing):
        pass

    config = SimpleNamespace(declared=(), max_steps=9, variant=SimpleNamespace(images=1), goal=str)
    job = SimpleNamespace(input=config, episode=SimpleNamespace(key="e", object_category="bed"))
    episode, server = OutsideEpisode(job, None, record, is_preset=False), AgentServer(0)
    server.episodes[episode.token] = episode
    await server.start()
    deciding = asyncio.create_task(episode.decide(0, VIEW))
    await episode.first_observation()
    yield episode, server.url, deciding
    deciding.cancel()
    await asyncio.gather(deciding, return_exceptions=True)
    await server.close()


def arguments(step, action):
    return {"request_id": f"r{step}", "observation_id": step, "action_name": action, "visible_state": "A wall."}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="mcp needs Python 3.11")
@pytest.mark.parametrize("move", ["acts", "leaves", "repeats"])
async def test_a_call_that_times_out_in_a_slow_simulator_changes_no_score(served, move):
    import httpx2
    from mcp import Client
    from mcp.client.streamable_http import streamable_http_client

    (episode, url, deciding), turn, cancelled = served, arguments(0, "Turn<left><30>"), asyncio.Event()

    async def note(response):
        if b"notifications/cancelled" in response.request.content:
            cancelled.set()

    headers = {"Authorization": f"Bearer {episode.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, event_hooks={"response": [note]}) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http)) as client,
    ):
        calling = asyncio.create_task(client.call_tool("turn", turn))
        await deciding
        calling.cancel()  # as a timeout does
        await asyncio.wait_for(cancelled.wait(), 60)
        deciding = asyncio.create_task(episode.decide(1, VIEW))
        if move == "repeats":
            assert len((await client.call_tool("turn", turn)).content) == 2
        if move == "leaves":
            await episode.end_turn()
        else:
            standing = asyncio.create_task(client.call_tool("stand", arguments(1, "Stop/Stand")))
        (outcome,) = await asyncio.gather(deciding, return_exceptions=True)
        if move != "leaves":
            episode._views.put_nowait(VIEW)
            await standing
    assert outcome.action.is_stop if move == "repeats" else "did not wait" in str(outcome)


@pytest.mark.parametrize(("path", "scored"), [("/v1/embeddings", False), ("/v1/messages/count_tokens", True)])
async def test_an_exit_after_a_request_that_the_proxy_does_not_serve_is_not_scored(served, path, scored):
    episode, url, _ = served
    async with aiohttp.ClientSession(headers={"x-api-key": episode.token}) as http:
        assert (await http.post(url + path, json={})).status == 404
    await episode.end_turn()
    assert episode.cut_short if scored else path in episode.failure


async def test_a_client_that_times_out_and_retries_pays_once(served):
    episode, sent = served[0], []

    async def send(wire_format, request, *_):
        sent.append(request)
        return Reply(text=""), HttpResponse(200, {}, b"reply %d" % len(sent))

    async def ask(is_awaited, body=b'{"messages": []}'):
        with suppress(Fault):
            return (await episode.ask_model(ModelRequest("openai", body, {}, False, is_awaited))).body

    model = ModelConfig(backend="openai_compatible", model="m", max_tokens=9, temperature=0, response_format=None)
    episode.proxy = SimpleNamespace(config_for=lambda wire_format: model, send=send)
    await ask(lambda: not sent)  # it times out while the model works
    await ask(lambda: False)  # and these while they wait for their turn
    await ask(lambda: False, b'{"messages": [{}]}')
    assert [await ask(lambda: True) for _ in range(2)] == [b"reply 1", b"reply 2"]
    await episode.end_turn()
    assert episode.cut_short and not episode.failure
