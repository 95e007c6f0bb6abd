"""Each provider's own SDK and our client take a batch to the simulated provider, through a tap."""

import asyncio
import io
import json
import re
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.vlm.loopback import APIS, FIELDS, KEY, QUESTION, serving

NAME, LABEL = "0" * 16, "0" * 16 + "-a"
HEADERS = ("Authorization", "api-key", "x-api-key", "x-goog-api-key", "anthropic-version", "X-Goog-Upload-Command")


def api_of(backend, base_url="http://127.0.0.1:1", **fields):
    place = {"azure_endpoint": base_url, "api_version": "1"} if backend == "azure_openai" else {"base_url": base_url}
    return APIS[backend](ModelConfig(**FIELDS | place | fields | {"backend": backend, "api_key": KEY}))


@asynccontextmanager
async def tapped(backend, path=""):
    """Takes our batch all the way, then lets the SDK. Numbers in the names of files and batches are left out."""
    seen = []

    async def tap(request):
        body = await request.read()
        said = body.replace(b"\r\n", b"\n").decode()
        if form := re.findall(r'; name="(\w+)".*?\n\n(.*?)\n--', said, re.DOTALL):
            said = json.dumps(dict(form))
        said = json.loads(re.sub(r"(file|batch)-\d+", r"\1", said) or "null")
        query = {name: value for name, value in request.query.items() if name in ("api-version", "alt")}
        headers = {name: request.headers[name] for name in HEADERS if name in request.headers}
        seen.append((request.method, re.sub(r"-\d+", "", request.path), query, headers, said))
        async with session.request(request.method, request.raw_path, data=body, headers=request.headers) as response:
            kept = {name: value for name, value in response.headers.items() if name.startswith(("X-", "Content-T"))}
            return web.Response(status=response.status, body=await response.read(), headers=kept)

    with MockServer(MockSettings(api_key=KEY)) as server:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as session, serving(tap) as url:
            api = api_of(backend, (root := url.removesuffix("/v1")) + path)
            body = api.transport.encode(QUESTION)
            content = api.frame[0] + api.entry(LABEL, body) + api.frame[2]
            token = await api.prepare(NAME, io.BytesIO(content), len(content))
            batch = await api.create(NAME, token, io.BytesIO(content), len(content))
            assert await api.find(NAME, token, 1) == batch
            [(label, reply)] = map(api.outcome, await api.rows(*(await api.status(batch)).results))
            await api.discard(token)
            await api.transport.close()
            ours, seen[:] = seen[:], []
            assert label == LABEL
            yield SimpleNamespace(root=root, ours=ours, theirs=seen, body=json.loads(body), text=reply.text)


def lines(row):
    return json.dumps(row, separators=(",", ":")).encode() + b"\n"


@pytest.mark.parametrize("azure", [False, True])
async def test_openai(azure):
    import openai

    route = "/chat/completions" if azure else "/v1/chat/completions"
    async with tapped(*(["azure_openai"] if azure else ["openai_compatible", "/v1"])) as tap:
        place = {"azure_endpoint": tap.root, "api_version": "1"} if azure else {"base_url": f"{tap.root}/v1"}
        content = lines({"custom_id": LABEL, "method": "POST", "url": route, "body": tap.body})
        async with (openai.AsyncAzureOpenAI if azure else openai.AsyncOpenAI)(api_key=KEY, **place) as sdk:
            file = await sdk.files.create(file=("requests.jsonl", content), purpose="batch")
            if azure:
                await sdk.files.wait_for_processing(file.id)
            batch = await sdk.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h")
            assert (await sdk.batches.list()).data[0].id == batch.id
            batch = openai.types.Batch.model_validate((await sdk.batches.retrieve(batch.id)).to_dict())
            row = (await sdk.files.content(batch.output_file_id)).json()
            await sdk.files.delete(file.id)
    assert tap.ours == tap.theirs
    assert (batch.status, row["response"]["body"]["choices"][0]["message"]["content"]) == ("completed", tap.text)


async def test_anthropic():
    import anthropic
    from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse

    async with (
        tapped("anthropic") as tap,
        anthropic.AsyncAnthropic(
            api_key=KEY, base_url=tap.root, default_headers={"anthropic-version": "2023-06-01"}
        ) as sdk,
    ):
        await sdk.messages.batches.list(limit=1)
        batch = await sdk.messages.batches.create(requests=[{"custom_id": LABEL, "params": tap.body}])
        listed = MessageBatch.model_validate((await sdk.messages.batches.list()).data[0].to_dict())
        [row] = [row async for row in await sdk.messages.batches.results(batch.id)]
    assert tap.ours[:3] + tap.ours[4:] == tap.theirs  # our search also opens the results
    assert (listed.id, listed.request_counts.succeeded) == (batch.id, 1)
    assert MessageBatchIndividualResponse.model_validate(row.to_dict()).result.message.content[0].text == tap.text


@pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")
async def test_gemini():
    genai = pytest.importorskip("google.genai", reason="it needs Python 3.11")
    async with tapped("gemini") as tap:
        place, named = {"base_url": tap.root, "api_version": "v1beta"}, {"display_name": f"clawfleet-{NAME}"}
        content = io.BytesIO(lines({"key": LABEL, "request": tap.body}))
        async with genai.Client(api_key=KEY, vertexai=False, http_options=place).aio as sdk:
            file = await sdk.files.upload(file=content, config=named | {"mime_type": "application/jsonl"})
            batch = await sdk.batches.create(model="m", src=file.name, config=named)
            assert (await sdk.batches.list())[0].display_name == named["display_name"]
            batch = await sdk.batches.get(name=batch.name)
            row = json.loads(await sdk.files.download(file=batch.dest.file_name))
            await sdk.files.delete(name=file.name)
    # The SDK says more of the file, sends its bytes with no key, and asks for the results without /download.
    del tap.ours[1][3]["x-goog-api-key"]
    assert [(method, path.removeprefix("/download"), *rest) for method, path, *rest in tap.ours[1:]] == tap.theirs[1:]
    assert tap.ours[0][:4] == tap.theirs[0][:4]
    assert (batch.state, row["response"]["candidates"][0]["content"]["parts"]) == (
        genai.types.JobState.JOB_STATE_SUCCEEDED,
        [{"text": tap.text}],
    )


@pytest.mark.parametrize("backend", APIS)
async def test_a_foreign_page_is_no_proof_that_a_batch_does_not_exist(backend):
    async def page(request):
        return web.Response(text=f"<html>Sign in, {KEY}</html>", status=status)

    async with serving(page) as url:
        api = api_of(backend, url)
        for status in (200, 503):  # noqa: B007 (the page reads it)
            asked = (
                api.find(NAME, "none/2000-01-01T00:00:00Z", 1),
                api.create(NAME, "f", io.BytesIO(), 0),
                api.status("b"),
            )
            for fault in await asyncio.gather(*asked, return_exceptions=True):
                assert (fault.kind, fault.unanswered, KEY in fault.message) == ("transient", True, False)
        await api.transport.close()


FILTERED = {"error": {"code": "content_filter", "message": "filtered"}}


@pytest.mark.parametrize(
    ("backend", "row", "kind"),
    [
        ("openai_compatible", {"response": None, "error": {"code": "batch_expired"}}, "transient"),
        ("openai_compatible", {"response": None, "error": {"code": "server_error"}}, "transient"),
        ("openai_compatible", {"response": {"status_code": 404, "body": {"error": {"message": "no"}}}}, "config"),
        ("azure_openai", {"response": {"status_code": 400, "body": FILTERED}}, "refused"),
        ("azure_openai", {"response": {"status_code": 400}, "error": {"code": None, "message": FILTERED}}, "refused"),
        ("anthropic", {"result": {"type": "errored", "error": {"error": {"type": "billing_error"}}}}, "quota"),
        ("anthropic", {"result": {"type": "errored", "error": {"error": {"type": "api_error"}}}}, "transient"),
        ("gemini", {"error": {"code": 14, "message": "unavailable"}}, "transient"),
        ("gemini", {"status": {"code": 7, "message": "denied"}}, "auth"),
        ("gemini", {"response": {"promptFeedback": {"blockReason": "SAFETY"}}}, "refused"),
    ],
)
def test_a_line_means_what_the_response_would_mean_alone(backend, row, kind):
    outcome = api_of(backend).outcome(row)[1]
    assert (outcome.kind if isinstance(outcome, Fault) else outcome.refused and "refused") == kind


FIELD = st.sampled_from(["response", "result", "error", "status", "body", "status_code", "type", "message", "code"])
LEAF = st.none() | st.integers() | st.floats() | st.sampled_from(["errored", "succeeded", "expired", "\ud800"])
VALUE = st.recursive(LEAF, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(FIELD, inner), max_leaves=8)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(FIELD, VALUE))
def test_a_line_with_no_answer_in_it_is_never_a_reply(row):
    for backend in APIS:
        assert not isinstance(api_of(backend).outcome(row)[1], Reply)
