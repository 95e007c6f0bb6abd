"""How the proxy rewrites an agent's request."""

import json
import random

import pytest

from clawfleet.driver.outside.requests import ImageLimit, rewrite_request
from clawfleet.engine.agent.tool_agent import Conversation
from clawfleet.engine.vlm.config import load_model_config
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import AssistantTurn, Image, Reply, Tool, ToolResult
from clawfleet.engine.vlm.providers.registry import BACKENDS
from tests.driver.support import model_file

FORMATS = ("openai_compatible", "openai_responses", "anthropic", "gemini")


@pytest.fixture
def model(tmp_path):
    return lambda backend, **keys: load_model_config(
        model_file(tmp_path, "http://127.0.0.1:1", backend=backend, **keys)
    )


def rewritten(config, fields, limit=None, headers=()):
    request = rewrite_request(config, json.dumps(fields).encode(), dict(headers), False, limit)
    return json.loads(request.body), request


def test_the_config_decides_the_model_and_what_a_reply_may_cost(model):
    own = {"messages": [{"role": "user", "content": "Hello."}], "response_format": {"type": "json_object"}, "seed": 3}
    asked = {"model": "x", "max_completion_tokens": 10**6, "n": 9, "service_tier": "priority", "temperature": 2}
    body, _ = rewritten(model("openai_compatible", reasoning_effort="low", extra_body={"top_k": 5}), own | asked)
    assert body == own | {"model": "m", "max_tokens": 1200, "temperature": 0, "reasoning_effort": "low", "top_k": 5}

    asked = {"generation_config": {"max_output_tokens": 10**6, "candidate_count": 9, "top_k": 5}, "contents": []}
    body, _ = rewritten(model("gemini"), asked)
    assert body == {"contents": [], "generationConfig": {"maxOutputTokens": 1200, "temperature": 0, "top_k": 5}}

    config = model("anthropic", reasoning_budget_tokens=-1, send_temperature=False)
    asked = {"messages": [], "thinking": {"type": "enabled", "budget_tokens": 10**5}}
    body, request = rewritten(config, asked, headers={"anthropic-beta": "theirs"})
    assert body["thinking"] == {"type": "adaptive"} and request.headers == {"anthropic-beta": "theirs"}


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"tools": [{"type": "web_search_20250305"}]},
        {"tools": [{"googleSearch": {}}]},
        {"web_search_options": {}},
        [],
    ],
)
def test_a_request_whose_cost_has_no_bound_is_refused(model, fields):
    with pytest.raises(Fault) as refusal:
        rewritten(model("openai_responses"), fields)
    assert refusal.value.kind == "request"


@pytest.mark.parametrize("backend", FORMATS)
@pytest.mark.parametrize(("most", "each"), [(1, 1), (2, 1), (7, 1), (24, 1), (10, 2)])
def test_the_images_that_are_kept_are_those_that_the_tools_agent_keeps(model, backend, most, each):
    config, images = model(backend), []
    whole, limited = (Conversation((Tool("turn", "", {}), "Go."), limit) for limit in (1000, most))
    for step in range(30):
        images += [Image(f"image {step:03}.{n}!".encode()) for n in range(each)]
        for conversation in whole, limited:
            if step:
                conversation.add(AssistantTurn(Reply(text="")))
                conversation.add(ToolResult({"id": "a", "name": "turn", "arguments": "{}"}, "Done."))
            conversation.add_observation(images[-each:])
        sent = BACKENDS[backend].load_module().encode_request(config, whole.request())
        request = rewrite_request(config, sent, {}, False, ImageLimit(observations=most // each or 1, images_each=each))
        kept = [image for image in images if image.base64.encode() in request.body]
        assert kept == [part for part in limited.request() if isinstance(part, Image)]
        assert request.images == len(kept) and not any(image.base64 in request.text for image in images)


def test_any_json_is_rewritten_or_refused(model):
    rng, configs = random.Random(0), [*map(model, FORMATS)]
    names = ["messages", "content", "tools", "type", "image_url", "source", "inlineData", "generationConfig", "stream"]
    names += ["stream_options", "thinking", "functionResponse", "data"]

    def value(depth):
        kind = rng.randrange(3 if depth else 1)
        if kind == 1:
            return [value(depth - 1) for _ in range(rng.randrange(4))]
        return document(depth - 1) if kind else rng.choice([None, True, 1.5, "image", "image_url", "thinking", ""])

    def document(depth):
        return {name: value(depth) for name in rng.sample(names, 4)}

    for _ in range(500):
        config = rng.choice(configs)
        body, _ = rewritten(config, document(3), ImageLimit(observations=rng.randint(1, 3), images_each=1))
        assert 1200 in (body | (body["generationConfig"] if config.backend == "gemini" else {})).values()
