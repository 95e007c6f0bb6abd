"""Which of a cache's replies a run reuses."""

import json
import time

import pytest

from clawfleet.bench.chaos import results_in
from clawfleet.driver.response_cache import ResponseCache, ServerProbe
from clawfleet.engine.store.cache import CacheStore
from clawfleet.engine.vlm import checks
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Reply, RequestContext, RequestInfo
from tests.driver.scripted_server import TURN, ScriptedServer, completion
from tests.driver.test_model_identity import credentials
from tests.engine.vlm.loopback import FIELDS

ASK = RequestInfo.of(("Where next?",), RequestContext())
OTHER = json.dumps({"action_name": "Turn<right><90>"})


# What changes in the server's replies and in its list of models, and whether the first run's replies are then reused.
CHANGES = [
    ({"model": "m-2026-12-01"}, {}, False),
    ({"system_fingerprint": "new"}, {}, False),
    ({}, {"root": "/checkpoints/2000"}, False),
    ({}, {"created": 1_700_000_000}, False),
    ({}, {}, True),
]


def test_replies_are_reused_only_while_the_same_model_answers(tmp_path):
    flags = {"cache": tmp_path / "cache", "episodes": "builtin:1"}
    with ScriptedServer(models=[{"id": "m", "root": "/checkpoints/1000"}]) as server:
        first, listed = server.run(tmp_path, "first", **flags), server.models
        assert len(server.bodies) == 2  # an empty cache costs no further request
        for number, (reply, entry, reused) in enumerate(CHANGES):
            server.answer = lambda *_, reply=reply: completion(OTHER, **reply)
            server.models, server.bodies = [listed[0] | entry], []
            second = server.run(tmp_path, f"second{number}", **flags)
            assert (results_in(second.output) == results_in(first.output)) == reused, (reply, entry)
            assert (len(server.bodies), second.bill["calls"]) == ((1, 1) if reused else (2, 2)), (reply, entry)
        server.answer, server.models = lambda *_: completion(), listed
        assert server.run(tmp_path, "third", **flags).bill["reused_calls"] == 2


async def test_a_creation_time_that_is_always_the_present_says_nothing(monkeypatch):
    async def listings(_):
        return [[{"id": "m", "created": int(time.time())}], [{"id": "m", "created": 5}]]

    monkeypatch.setattr(checks, "listings", listings)
    assert await checks.creation_times(ModelConfig(**FIELDS, base_url="http://127.0.0.1:1/v1")) == [5]


def test_fingerprints_that_answer_in_one_launch_are_one_model_and_the_parser_is_no_part_of_the_key(tmp_path):
    with ScriptedServer(lambda number, _: completion(system_fingerprint=f"fp{number % 3}")) as server:
        server.run(tmp_path, "first", cache=tmp_path / "cache")
        again = server.run(tmp_path, "second", cache=tmp_path / "cache", parser="release")
    assert (again.bill["reused_calls"], len(server.bodies)) == (4, 5)


def test_under_a_revision_a_rerun_needs_no_server(tmp_path):
    flags = {"cache": tmp_path / "cache", "model": {"revision": "r", "retry_deadline_s": 0.1}, "episodes": "builtin:1"}
    with ScriptedServer() as server:
        server.run(tmp_path, "first", **flags)
    assert server.run(tmp_path, "second", **flags).complete


async def opened(folder, url, fresh=Reply(text=TURN, model="m"), **fields):  # noqa: B008 (immutable)
    """A cache in a launch whose model has answered."""
    model = ModelConfig(**FIELDS, base_url=url, **fields)
    cache = ResponseCache(folder, {"model": model.identity()}, model, ServerProbe(model))
    cache.observe(RequestInfo.of(("Who answers?",), RequestContext()), fresh)
    return cache


async def is_reused(folder, first, second):
    cache = await opened(folder, **first)
    await cache.keep(ASK, Reply(text="kept", model="m"))
    cache.close()
    return bool(await (await opened(folder, **second)).get(ASK))


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.mark.parametrize(
    ("query", "is_same"),
    [
        ("?deployment=green&region=eu", False),
        ("", False),
        ("/?region=eu&deployment=blue", True),
        ("?deployment=blue&region=eu&api-key=made-up-anew", True),
    ],
)
async def test_a_urls_query_is_in_the_key_but_for_its_credentials(tmp_path, server, query, is_same):
    first = {"url": f"{server.base_url}?deployment=blue&region=eu&api-key=made-up"}
    assert await is_reused(tmp_path, first, {"url": server.base_url + query}) == is_same


async def test_a_new_credential_keeps_the_replies(tmp_path, server):
    first, second = ({"url": server.base_url, **credentials(mark)} for mark in ("made-up", "made-up-anew"))
    assert await is_reused(tmp_path, first, second)


@pytest.mark.parametrize(
    ("stored", "is_reused"),
    [
        (Reply(text="kept", model="m"), True),
        (Reply(text="kept", model="an earlier checkpoint"), False),
        (Reply(text="kept", model="m", fingerprint="earlier"), False),
        (Reply(text="{", model="m", finish_reason="network_error"), False),
        (Reply(text="", model="m", refused=True), False),
    ],
)
@pytest.mark.parametrize("body", [None, {"api_key": "made-up-1", "hf_token": "made-up-2"}])
async def test_a_stored_cache_keeps_the_hits_that_are_sound(tmp_path, server, body, stored, is_reused):
    model = ModelConfig(**FIELDS).identity() | {"extra_body": body and {"hf_token": "made-up-2"}}
    scope = {"settings": {"model": model}, "served_by": [None, server.base_url.removeprefix("http://")]}
    CacheStore(tmp_path, scope).put(ASK, stored)
    cache = await opened(tmp_path, f"{server.base_url}?key=made-up", extra_body=body)
    assert bool(await cache.get(ASK)) == is_reused
