"""The same outcomes over all transports, each against the simulated provider."""

import asyncio
from dataclasses import replace

import pytest

from clawfleet.engine.vlm import retry
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.usage import normalize_usage
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.vlm.loopback import KEY, QUESTION, RecordingPermits, connected

HTTP = [name for name in BACKENDS if name != "filesystem_queue"]
every_backend = pytest.mark.parametrize("backend", BACKENDS)


@pytest.fixture
def server(tmp_path):
    with MockServer(MockSettings(api_key=KEY), queue_dir=tmp_path) as server:
        yield server


def client_of(server, backend, permits=None, **fields):
    return connected(permits=permits, **server.model_fields(backend) | {"api_key": KEY} | fields)


async def test_every_transport_carries_the_same_reply_and_counts(server):
    server.settings = replace(server.settings, reported_model="m-2026")
    replies = []
    for backend in BACKENDS:
        async with client_of(server, backend, revision="r1") as client:
            replies.append(await client.ask(("Give a ", "mid_level_goal.", Image(b"\xff\xfe"), Image(b"two"))))
    [(text, usage)] = {(reply.text, normalize_usage(reply.usage)) for reply in replies}
    assert "visible_state" in text
    assert (usage.input_tokens, len(BACKENDS) * usage.total_tokens) == (6 + 2 * 256, server.counts["total_tokens"])
    labels = {(reply.model, reply.fingerprint, reply.revision, reply.simulated) for reply in replies}
    assert labels == {("m-2026", "clawfleet-simulated", "r1", True)}
    assert all(reply.latency_s > 0 for reply in replies)


@every_backend
async def test_refusals_and_truncations_are_answers(server, backend):
    server.script("refusal", "truncated")
    async with client_of(server, backend) as client:
        replies = [await client.ask(QUESTION) for _ in range(3)]
    assert [(reply.refused, reply.truncated) for reply in replies] == [(True, False), (False, True), (False, False)]
    assert [normalize_usage(reply.usage).visible_output_tokens for reply in replies[:2]] == [0, 1200]


@every_backend
async def test_passing_faults_are_retried(server, backend, monkeypatch):
    monkeypatch.setattr(retry, "FIRST_BACKOFF_S", 0.001)
    server.settings = replace(server.settings, wait_hints=False)
    server.script("server_error", "throttle", "html", "cut", "drop")
    async with client_of(server, backend) as client:
        assert (await client.ask(QUESTION)).faults == ["transient", "throttled", *["transient"] * 3]


@every_backend
@pytest.mark.parametrize(
    ("settings", "kind"),
    [({"api_key": "other"}, "auth"), ({"faults": {"quota": 1}}, "quota"), ({"context_tokens": 256}, "request")],
)
async def test_lasting_faults_have_one_kind(server, backend, settings, kind):
    server.settings = replace(server.settings, **settings)
    async with client_of(server, backend, RecordingPermits(limit=1)) as client:
        with pytest.raises(Fault, match="simulated") as caught:
            await client.ask(QUESTION)
    assert caught.value.kind == kind


@pytest.mark.parametrize("backend", HTTP)
@pytest.mark.parametrize(("wait_hints", "wait_s"), [(True, 1.0), (False, None)])
async def test_a_wait_hint_reaches_the_rate_limiter(server, backend, wait_hints, wait_s):
    server.settings = replace(server.settings, wait_hints=wait_hints, faults={"throttle": 1})
    permits = RecordingPermits(limit=1)
    async with client_of(server, backend, permits, retry_deadline_s=0.001) as client:
        with pytest.raises(Fault):
            await client.ask(QUESTION)
    assert (permits.outcomes[0].kind, permits.outcomes[0].wait_s) == ("throttled", wait_s)


@pytest.mark.parametrize("backend", HTTP)
async def test_a_breakpoint_is_read_from_the_cache_when_its_prefix_comes_again(server, backend):
    first, second = [("x" * 400, f"mid_level_goal {step}", Image(b"ego")) for step in range(2)]
    async with client_of(server, backend) as client:
        plain = [await client.ask(request) for request in (first, second)]
    async with client_of(server, backend, cache_breakpoint=True) as client:
        split = [await client.ask(request) for request in (first, second, QUESTION)]
    usages = [normalize_usage(reply.usage) for reply in (*plain, *split)]
    written = 0 if backend.startswith("gemini") else 100
    expected = [(0, 0), (0, 0), (0, written), (100, 0), (0, 0)]
    assert [(usage.cached_tokens, usage.cache_write_tokens) for usage in usages] == expected
    assert {usage.input_tokens for usage in usages[:4]} == {104 + 256}
    assert [reply.text for reply in split[:2]] == [reply.text for reply in plain]


@pytest.mark.parametrize("backend", ["openai_compatible", "azure_openai", "gemini"])
async def test_a_reply_says_whether_it_was_served_on_the_flex_tier(server, backend):
    async with client_of(server, backend, service_tier="flex") as flex, client_of(server, backend) as plain:
        assert (await flex.ask(QUESTION)).tier == "flex" != (await plain.ask(QUESTION)).tier


async def test_each_try_goes_to_the_endpoint_that_its_permit_names():
    class Choosing(RecordingPermits):
        async def acquire(self, ask):
            await super().acquire(ask)
            return int(self.acquired > 1)

    with MockServer(MockSettings()) as one, MockServer(MockSettings()) as two:
        async with connected([one.base_url, two.base_url], Choosing()) as client:
            await asyncio.gather(*(client.ask(QUESTION) for _ in range(3)))
    assert (one.counts["replies"], two.counts["replies"]) == (1, 2)
