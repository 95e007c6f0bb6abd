"""Waiting for a server to start. Whole runs in tests/driver/test_checks.py cover the checks of replies."""

import asyncio

import pytest
from aiohttp import web

from clawfleet.engine.vlm import checks
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.vlm.loopback import FIELDS, serving, until


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(checks, "POLL_S", 0.005)


def wait(base_url, seconds, said):
    return checks.wait_until_ready(ModelConfig(**FIELDS, base_url=base_url), seconds, said.append)


async def loading(request):
    return web.Response(status=503)


async def test_it_waits_for_a_server_to_listen_and_asks_it_nothing():
    said = []
    with MockServer(MockSettings(api_key="not ours")) as server:
        pass
    waiting = asyncio.create_task(wait(server.base_url, 60, said))
    await until(lambda: said)
    with server:
        assert await waiting is None
    assert len(said) == 1 and "cannot connect" in said[0]
    assert not server.counts


async def test_it_waits_for_a_server_that_lists_its_model_while_loading_it():
    paths = []

    async def llama_cpp(request):
        paths.append(request.path)
        return web.Response(status=503 if request.path == "/health" and len(paths) < 6 else 200)

    async with serving(llama_cpp) as url:
        assert await wait(url, 60, []) is None
    assert paths == ["/v1/models", "/health"] * 3 + ["/v1/models"]


async def test_it_waits_until_the_server_lists_the_named_model():
    listed, said = [[], ["previous"], ["previous"], ["other", FIELDS["model"]]], []

    async def replaced(request):
        if request.path == "/health" and len(listed) > 1:
            del listed[0]
        return web.json_response({"data": [{"id": name} for name in listed[0]]})

    async with serving(replaced) as url:
        assert await wait(url, 60, said) is None
        assert len(listed) == 1 and len(said) == 1 and f"it lists previous, and not {FIELDS['model']}" in said[0]
        listed[0] = ["other"]
        assert "it lists other" in (await wait(url, 0.02, [])).message
        skipping = ModelConfig(**FIELDS, base_url=url, skip_checks=["model_name"])
        assert await checks.wait_until_ready(skipping, 0.02, print) is None


async def test_it_gives_up_only_if_no_url_is_ready():
    said = []
    with MockServer(MockSettings()) as server:
        async with serving(loading) as url:
            fault = await wait(url, 0.02, [])
            assert await wait([url, server.base_url], 0.02, said) is None
    assert fault.kind == "transient" and "HTTP 503 Service Unavailable; still not ready after 0.02 s" in fault.message
    assert said[-1].startswith(f"Not waiting any longer for {url}")


async def test_it_does_not_wait_for_what_time_cannot_mend():
    async with serving(loading) as url:
        assert (await wait(url.replace("http", "https"), 600, [])).kind == "config"
