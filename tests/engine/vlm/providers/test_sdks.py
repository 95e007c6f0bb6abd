"""Each provider's own SDK and our transport put one question to the simulated provider, through a tap."""

import base64
import json
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest
from aiohttp import web

from clawfleet.engine.vlm.messages import AssistantTurn, Image, Tool, ToolResult
from clawfleet.engine.vlm.usage import normalize_usage
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.engine.vlm.loopback import KEY, connected, serving

PREFIX, REST, PNG = "Réponds: ", "give a mid_level_goal.", b"\x89PNG\xfb\xff\xfe\x00"
DATA = base64.b64encode(PNG).decode()
SCHEMA = {"type": "object", "properties": {"action_id": {"type": "integer"}}}
JSON_MODE = {"type": "json_object"}
WITH_SCHEMA = {"type": "json_schema", "json_schema": {"name": "plan", "schema": SCHEMA}}
TOOL, RESULT = Tool("turn", "Rotate on the spot.", SCHEMA), '{"observation_id": 1}'
RESPONSES_IMAGE = {"type": "input_image", "image_url": f"data:image/png;base64,{DATA}", "detail": "auto"}
HEADERS = ("Authorization", "api-key", "x-api-key", "x-goog-api-key", "anthropic-version", "Content-Type")


@asynccontextmanager
async def tapped():
    seen = []

    async def tap(request):
        body, headers = await request.read(), {name: request.headers.get(name) for name in HEADERS}
        seen.append({"target": f"{request.method} {request.raw_path}", "headers": headers, "body": json.loads(body)})
        given = {name: value for name, value in headers.items() if value}
        async with session.post(request.raw_path, data=body, headers=given) as response:
            return web.Response(status=response.status, body=await response.read(), content_type="application/json")

    async def ask(**fields):
        async with connected(api_key=KEY, **fields) as client:
            reply = await client.ask((PREFIX, REST, Image(PNG)))
        return reply.text, normalize_usage(reply.usage)

    async def converse(**fields):
        """Sends two requests of a conversation, and returns the first call. JSON mode must not reach the provider."""
        async with connected(api_key=KEY, response_format=JSON_MODE, **fields) as client:
            reply = await client.ask(first := (TOOL, PREFIX + REST, Image(PNG)))
            await client.ask((*first, AssistantTurn(reply), ToolResult(reply.tool_calls[0], RESULT), Image(PNG)))
        return reply.tool_calls[0]

    with MockServer(MockSettings(api_key=KEY)) as server:
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.port}") as session, serving(tap) as url:
            yield SimpleNamespace(root=url.removesuffix("/v1"), seen=seen, ask=ask, converse=converse)


def texts(mark):
    if mark is None:
        return [{"type": "text", "text": PREFIX + REST}]
    return [{"type": "text", "text": PREFIX, **mark}, {"type": "text", "text": REST}]


def canonical(body):
    """Protobuf's JSON also allows names in snake case and URL-safe base64, and Google's SDK uses some of each."""
    text = json.dumps(body).replace(base64.urlsafe_b64encode(PNG).decode(), DATA)
    for name, camel in (
        ("mime_type", "mimeType"),
        ("inline_data", "inlineData"),
        ("parameters_json_schema", "parametersJsonSchema"),
        ("thinking_budget", "thinkingBudget"),
        ("thinking_level", "thinkingLevel"),
    ):
        text = text.replace(name, camel)
    return json.loads(text)


REASONER = {"reasoning_effort": "low", "service_tier": "flex", "response_format": WITH_SCHEMA}


@pytest.mark.parametrize("azure", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs", "mark"),
    [
        (
            {"response_format": JSON_MODE, "extra_body": {"top_k": 1}},
            {"response_format": JSON_MODE, "extra_body": {"top_k": 1}, "max_tokens": 1200, "temperature": 0},
            None,
        ),
        (
            REASONER
            | {"max_tokens_parameter": "max_completion_tokens", "send_temperature": False, "cache_breakpoint": True},
            REASONER | {"max_completion_tokens": 1200, "prompt_cache_options": {"mode": "explicit"}},
            {"prompt_cache_breakpoint": {"mode": "explicit"}},
        ),
    ],
)
async def test_openai(azure, ours, theirs, mark):
    import openai

    content = [*texts(mark), {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}}]
    async with tapped() as tap:
        place = (
            {"azure_endpoint": f"{tap.root}/", "api_version": "2026-01-01"} if azure else {"base_url": f"{tap.root}/v1"}
        )
        backend = "azure_openai" if azure else "openai_compatible"
        text, usage = await tap.ask(backend=backend, model="my model", **place, **ours)
        async with (openai.AsyncAzureOpenAI if azure else openai.AsyncOpenAI)(api_key=KEY, **place) as sdk:
            messages = [{"role": "user", "content": content}]
            completion = await sdk.chat.completions.create(model="my model", messages=messages, **theirs)
    assert tap.seen[0] == tap.seen[1]
    parsed = openai.types.chat.ChatCompletion.model_validate(completion.to_dict())
    assert (parsed.choices[0].message.content, parsed.usage.total_tokens) == (text, usage.total_tokens)
    assert not mark or parsed.usage.prompt_tokens_details.cached_tokens == usage.cache_write_tokens > 0


@pytest.mark.parametrize(
    ("ours", "theirs", "mark"),
    [
        (
            {"response_format": JSON_MODE, "reasoning_budget_tokens": 0},
            {"thinking": {"type": "disabled"}, "extra_body": {"temperature": 0}},
            None,
        ),
        (
            {"send_temperature": False, "reasoning_budget_tokens": 1024, "cache_breakpoint": True},
            {"thinking": {"type": "enabled", "budget_tokens": 1024}},
            {"cache_control": {"type": "ephemeral"}},
        ),
        (
            {"send_temperature": False, "reasoning_budget_tokens": -1, "reasoning_effort": "low"}
            | {"response_format": WITH_SCHEMA},
            {"thinking": {"type": "adaptive"}}
            | {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
            None,
        ),
    ],
)
async def test_anthropic(ours, theirs, mark):
    import anthropic

    content = [*texts(mark), {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}]
    async with tapped() as tap:
        text, usage = await tap.ask(backend="anthropic", base_url=tap.root, **ours)
        version = {"anthropic-version": "2023-06-01"} if ours.get("send_temperature", True) else {}
        async with anthropic.AsyncAnthropic(api_key=KEY, base_url=tap.root, default_headers=version) as sdk:
            messages = [{"role": "user", "content": content}]
            message = await sdk.messages.create(model="m", max_tokens=1200, messages=messages, **theirs)
    assert tap.seen[0] == tap.seen[1]
    parsed = anthropic.types.Message.model_validate(message.to_dict())
    assert (parsed.content[0].text, parsed.usage.output_tokens) == (text, usage.visible_output_tokens)
    assert parsed.usage.input_tokens + parsed.usage.cache_read_input_tokens == usage.input_tokens


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (
            {"response_format": JSON_MODE, "reasoning_budget_tokens": 512, "model": "models/m"},
            {"temperature": 0, "thinking_config": {"thinking_budget": 512}},
        ),
        (
            REASONER
            | {"send_temperature": False, "cache_breakpoint": True, "extra_body": {"generationConfig": {"seed": 7}}},
            {"response_json_schema": SCHEMA, "thinking_config": {"thinking_level": "low"}}
            | {"service_tier": "flex", "seed": 7},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")
async def test_gemini(ours, theirs):
    genai = pytest.importorskip("google.genai", reason="it needs Python 3.11")
    said = [PREFIX, REST] if ours.get("cache_breakpoint") else [PREFIX + REST]
    contents = [*said, genai.types.Part.from_bytes(data=PNG, mime_type="image/png")]
    config = theirs | {"max_output_tokens": 1200, "response_mime_type": "application/json"}
    async with tapped() as tap:
        text, usage = await tap.ask(backend="gemini", base_url=tap.root, **ours)
        place = {"base_url": tap.root, "api_version": "v1beta"}
        async with genai.Client(api_key=KEY, vertexai=False, http_options=place).aio as sdk:
            response = await sdk.models.generate_content(model="m", contents=contents, config=config)
    assert tap.seen[0] == tap.seen[1] | {"body": canonical(tap.seen[1]["body"])}
    assert (response.text, response.usage_metadata.total_token_count) == (text, usage.total_tokens)


@pytest.mark.parametrize(
    ("ours", "theirs", "mark"),
    [
        ({"response_format": JSON_MODE}, {"text": {"format": JSON_MODE}, "temperature": 0}, None),
        (
            REASONER | {"send_temperature": False, "cache_breakpoint": True},
            {"reasoning": {"effort": "low"}, "service_tier": "flex", "prompt_cache_options": {"mode": "explicit"}}
            | {"text": {"format": {"type": "json_schema", "name": "plan", "schema": SCHEMA}}},
            {"prompt_cache_breakpoint": {"mode": "explicit"}},
        ),
    ],
)
async def test_openai_responses(ours, theirs, mark):
    import openai

    content = [*(part | {"type": "input_text"} for part in texts(mark)), RESPONSES_IMAGE]
    async with tapped() as tap:
        text, usage = await tap.ask(backend="openai_responses", base_url=f"{tap.root}/v1", **ours)
        async with openai.AsyncOpenAI(api_key=KEY, base_url=f"{tap.root}/v1") as sdk:
            given = [{"role": "user", "content": content}]
            response = await sdk.responses.create(model="m", input=given, max_output_tokens=1200, store=False, **theirs)
    assert tap.seen[0] == tap.seen[1]
    assert (response.output_text, response.usage.total_tokens) == (text, usage.total_tokens)


# In each of these the SDK sends a first message, and then the reply that it parsed, with a tool's result.


async def test_openai_tools():
    import openai

    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{DATA}"}}
    options = {"model": "m", "max_tokens": 1200, "temperature": 0, "parallel_tool_calls": False}
    options["tools"] = [{"type": "function", "function": vars(TOOL)}]
    async with tapped() as tap:
        ours = await tap.converse(backend="openai_compatible", base_url=f"{tap.root}/v1")
        async with openai.AsyncOpenAI(api_key=KEY, base_url=f"{tap.root}/v1") as sdk:
            messages = [{"role": "user", "content": [*texts(None), image]}]
            turn = (await sdk.chat.completions.create(messages=messages, **options)).choices[0].message
            result = {"role": "tool", "tool_call_id": turn.tool_calls[0].id, "content": RESULT}
            messages += [turn, result, {"role": "user", "content": [image]}]
            await sdk.chat.completions.create(messages=messages, **options)
    assert tap.seen[:2] == tap.seen[2:] and ours["arguments"] == turn.tool_calls[0].function.arguments


async def test_openai_responses_tools():
    import openai

    options = {"model": "m", "max_output_tokens": 1200, "temperature": 0, "parallel_tool_calls": False, "store": False}
    options["tools"] = [{"type": "function", **vars(TOOL), "strict": False}]
    async with tapped() as tap:
        ours = await tap.converse(backend="openai_responses", base_url=f"{tap.root}/v1")
        async with openai.AsyncOpenAI(api_key=KEY, base_url=f"{tap.root}/v1") as sdk:
            items = [{"role": "user", "content": [{"type": "input_text", "text": PREFIX + REST}, RESPONSES_IMAGE]}]
            reasoning, call = (await sdk.responses.create(input=items, **options)).output
            output = [{"type": "input_text", "text": RESULT}, RESPONSES_IMAGE]
            items += [reasoning, call, {"type": "function_call_output", "call_id": call.call_id, "output": output}]
            await sdk.responses.create(input=items, **options)
    assert tap.seen[:2] == tap.seen[2:] and ours["arguments"] == call.arguments and reasoning.encrypted_content


async def test_anthropic_tools():
    import anthropic

    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}
    mark = {"cache_control": {"type": "ephemeral"}}
    options = {"model": "m", "max_tokens": 1200, "tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}
    options["tools"] = [{"name": TOOL.name, "description": TOOL.description, "input_schema": SCHEMA}]
    async with tapped() as tap:
        ours = await tap.converse(backend="anthropic", base_url=tap.root, send_temperature=False)
        async with anthropic.AsyncAnthropic(api_key=KEY, base_url=tap.root) as sdk:
            first = [{"role": "user", "content": [*texts(None), image | mark]}]
            thinking, use = (await sdk.messages.create(messages=first, **options)).content
            result = {"type": "tool_result", "tool_use_id": use.id, "is_error": False, **mark}
            messages = [
                {"role": "user", "content": [*texts(None), image]},
                {"role": "assistant", "content": [thinking, use]},
                {"role": "user", "content": [result | {"content": [{"type": "text", "text": RESULT}, image]}]},
            ]
            await sdk.messages.create(messages=messages, **options)
    assert tap.seen[:2] == tap.seen[2:] and json.loads(ours["arguments"]) == use.input and thinking.signature


@pytest.mark.parametrize("model", ["gemini-3.1-pro", "gemini-2.5-flash"])
@pytest.mark.filterwarnings("ignore:Inheritance class AiohttpClientSession")
async def test_gemini_tools(model):
    genai = pytest.importorskip("google.genai", reason="it needs Python 3.11")
    types, nested = genai.types, model == "gemini-3.1-pro"
    image = types.Part.from_bytes(data=PNG, mime_type="image/png")
    declared = types.FunctionDeclaration(name=TOOL.name, description=TOOL.description, parameters_json_schema=SCHEMA)
    config = {"max_output_tokens": 1200, "temperature": 0, "tools": [types.Tool(function_declarations=[declared])]}
    async with tapped() as tap:
        ours = await tap.converse(backend="gemini", base_url=tap.root, model=model)
        place = {"base_url": tap.root, "api_version": "v1beta"}
        async with genai.Client(api_key=KEY, vertexai=False, http_options=place).aio as sdk:
            contents = [types.UserContent([PREFIX + REST, image])]
            response = await sdk.models.generate_content(model=model, contents=contents, config=config)
            (call,) = response.function_calls
            inner = [types.FunctionResponsePart.from_bytes(data=PNG, mime_type="image/png")] if nested else None
            result = types.Part.from_function_response(name=call.name, response={"output": RESULT}, parts=inner)
            contents += [response.candidates[0].content, types.UserContent([result])]
            contents += [] if nested else [types.UserContent([image])]
            await sdk.models.generate_content(model=model, contents=contents, config=config)
    assert tap.seen[:2] == [each | {"body": canonical(each["body"])} for each in tap.seen[2:]]
    assert json.loads(ours["arguments"]) == call.args
