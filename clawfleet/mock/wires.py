"""The server side of each provider's wire format: its authentication, requests, replies and errors."""

import json
from typing import Any, ClassVar, Protocol

from aiohttp import web

from clawfleet.engine.vlm.providers.wire import Json, as_object
from clawfleet.mock import streams
from clawfleet.mock.conversations import read_anthropic, read_chat, read_gemini, read_responses, signature_of
from clawfleet.mock.replies import MockReply, MockRequest

_MESSAGES = {
    "server_error": "The simulated server failed.",
    "throttle": "The simulated rate limit was reached.",
    "quota": "The simulated credit balance is used up.",
    "unauthorized": "The simulated provider does not accept this API key.",
    "malformed": "Expected a JSON request in this route's format.",
    "not_found": "The simulated provider has no such batch or file.",
    "too_long": "The prompt is too long for the simulated context window.",
}
_GEMINI_METHODS = "{method:generateContent|streamGenerateContent}"
_VERTEX_MODELS = "/projects/{project}/locations/{region}/publishers"


class MockWire(Protocol):
    route: ClassVar[str]
    charges_for_writes: ClassVar[bool]  # whether it bills tokens that are written to its prompt cache

    def authorized(self, request: web.Request, key: str) -> bool: ...

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        """Parses a request. Raises `ValueError`, `LookupError`, `TypeError` or `AttributeError` if it is malformed."""

    def reply(self, answer: MockReply) -> Json: ...

    def add_reasoning(self, reply: Json, text: str) -> None: ...

    def stream(self, reply: Json, fields: Any) -> list[bytes]:
        """The events of a reply to the request with these fields, encoded."""

    def error(self, name: str, wait_s: float | None) -> tuple[int, Json]: ...


class MockChatWire:
    route: ClassVar[str] = "/v1/chat/completions"
    charges_for_writes: ClassVar[bool] = True
    _errors: ClassVar = {
        "server_error": (500, "server_error"),
        "throttle": (429, "rate_limit_exceeded"),
        "quota": (429, "insufficient_quota"),
        "unauthorized": (401, "invalid_api_key"),
        "malformed": (400, "invalid_request_error"),
        "not_found": (404, "not_found"),
        "too_long": (400, "context_length_exceeded"),
    }

    def authorized(self, request: web.Request, key: str) -> bool:
        return request.headers.get("Authorization") == f"Bearer {key}"

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        max_tokens, tier = fields.get("max_completion_tokens", fields.get("max_tokens")), fields.get("service_tier")
        if fields.get("tools"):
            return MockRequest.with_tools(fields["model"], read_chat(fields), max_tokens, tier)
        parts = _content(fields)
        marked = "prompt_cache_breakpoint" in parts[0]
        return MockRequest.of(fields["model"], parts, max_tokens, marked=marked, tier=tier)

    def reply(self, answer: MockReply) -> Json:
        message: Json = {"role": "assistant", "content": answer.text or None}
        if answer.call:
            function = {"name": answer.call[0], "arguments": json.dumps(answer.call[1])}
            message["tool_calls"] = [{"id": answer.call_id, "type": "function", "function": function}]
        ending = "tool_calls" if answer.call else answer.ending
        return {
            "id": f"chatcmpl-{answer.question.digest[:24]}",
            "object": "chat.completion",
            "created": 0,
            "model": answer.model,
            "choices": [{"index": 0, "message": message, "finish_reason": ending}],
            "usage": answer.totals | ({"prompt_tokens_details": answer.cache_counts} if answer.cache_counts else {}),
            **({"service_tier": "flex"} if answer.question.flex else {}),
        }

    def add_reasoning(self, reply: Json, text: str) -> None:
        reply["choices"][0]["message"]["reasoning"] = text

    def stream(self, reply: Json, fields: Any) -> list[bytes]:
        with_usage = bool(as_object(fields.get("stream_options")).get("include_usage"))
        return [*streams.server_sent(streams.chat_events(reply, with_usage)), b"data: [DONE]\n\n"]

    def error(self, name: str, wait_s: float | None) -> tuple[int, Json]:
        status, code = self._errors[name]
        return status, {"error": {"message": _MESSAGES[name], "type": code, "param": None, "code": code}}


class MockAzureWire(MockChatWire):
    route = "/openai/deployments/{model}/chat/completions"

    def authorized(self, request: web.Request, key: str) -> bool:
        return request.headers.get("api-key") == key or super().authorized(request, key)

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        if not request.query.get("api-version"):
            raise ValueError("no api-version")
        return super().parse(request, fields | {"model": request.match_info["model"]})


class MockAzureV1Wire(MockChatWire):
    route = "/openai/v1/chat/completions"

    def authorized(self, request: web.Request, key: str) -> bool:
        return MockAzureWire().authorized(request, key)


class MockResponsesWire(MockChatWire):
    route = "/v1/responses"
    _reasons: ClassVar = {"length": "max_output_tokens", "content_filter": "content_filter"}

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        max_tokens, tier = fields.get("max_output_tokens"), fields.get("service_tier")
        if fields.get("tools"):
            return MockRequest.with_tools(fields["model"], read_responses(fields), max_tokens, tier)
        given = _content(fields | {"messages": fields["input"]})
        parts = [
            _text(part["text"]) if "text" in part else {"type": "image_url", "image_url": {"url": part["image_url"]}}
            for part in given
        ]
        marked = "prompt_cache_breakpoint" in given[0]
        return MockRequest.of(fields["model"], parts, max_tokens, marked=marked, tier=tier)

    def reply(self, answer: MockReply) -> Json:
        name, reason = answer.question.digest[:24], self._reasons.get(answer.ending)
        content = [{"type": "output_text", "text": answer.text, "annotations": []}]
        output: list[Json] = [{"type": "message", "id": f"msg_{name}", "role": "assistant", "content": content}]
        if answer.call:
            tool, arguments = answer.call
            output = [
                {"type": "reasoning", "id": f"rs_{name}", "summary": [], "encrypted_content": signature_of(arguments)},
                {"type": "function_call", "call_id": answer.call_id, "name": tool, "arguments": json.dumps(arguments)},
            ]
            if answer.question.conversation and (namespace := answer.question.conversation.namespaces.get(tool)):
                output[1]["namespace"] = namespace
        return {
            "id": f"resp_{name}",
            "object": "response",
            "created_at": 0,
            "model": answer.model,
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": output if answer.text or answer.call else [],
            "service_tier": "flex" if answer.question.flex else "default",
            "usage": {
                "input_tokens": answer.question.tokens,
                "input_tokens_details": {"cached_tokens": answer.cached, "cache_write_tokens": answer.cache_write},
                "output_tokens": answer.tokens,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": answer.totals["total_tokens"],
            },
        }

    def add_reasoning(self, reply: Json, text: str) -> None:
        if not any(item["type"] == "reasoning" for item in reply["output"]):
            reply["output"].insert(0, {"type": "reasoning", "id": reply["id"].replace("resp_", "rs_")})
        reply["output"][0]["summary"] = [{"type": "summary_text", "text": text}]

    def stream(self, reply: Json, fields: Any) -> list[bytes]:
        return streams.server_sent(streams.responses_events(reply))


class MockAnthropicWire:
    route: ClassVar[str] = "/v1/messages"
    charges_for_writes: ClassVar[bool] = True
    _endings: ClassVar = {"stop": "end_turn", "length": "max_tokens", "content_filter": "refusal"}
    _errors: ClassVar = {
        "server_error": (529, "overloaded_error"),
        "throttle": (429, "rate_limit_error"),
        "unauthorized": (401, "authentication_error"),
        "not_found": (404, "not_found_error"),
    }

    def authorized(self, request: web.Request, key: str) -> bool:
        return request.headers.get("x-api-key") == key or request.headers.get("Authorization") == f"Bearer {key}"

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        if "anthropic-version" not in request.headers:
            raise ValueError("no anthropic-version")
        return self._parse(fields, request.headers.get("anthropic-beta", ""))

    def _parse(self, fields: Any, betas: str) -> MockRequest:
        if fields.get("tools"):
            conversation = read_anthropic(fields, betas)
            return MockRequest.with_tools(fields["model"], conversation, fields["max_tokens"])
        blocks = _content(fields)
        parts = [
            _text(block["text"]) if "text" in block else _image(block["source"]["media_type"], block["source"]["data"])
            for block in blocks
        ]
        return MockRequest.of(fields["model"], parts, fields["max_tokens"], marked="cache_control" in blocks[0])

    def reply(self, answer: MockReply) -> Json:
        content = [_text(answer.text)] if answer.text else []
        if answer.call:
            content = [
                {"type": "thinking", "thinking": "I look for the target.", "signature": answer.question.digest},
                {"type": "tool_use", "id": answer.call_id, "name": answer.call[0], "input": answer.call[1]},
            ]
        return {
            "id": f"msg_{answer.question.digest[:24]}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": content,
            "stop_reason": "tool_use" if answer.call else self._endings[answer.ending],
            "usage": {
                "input_tokens": answer.question.tokens - answer.cached - answer.cache_write,
                "cache_read_input_tokens": answer.cached,
                "cache_creation_input_tokens": answer.cache_write,
                "output_tokens": answer.tokens,
                "service_tier": "standard",
            },
        }

    def add_reasoning(self, reply: Json, text: str) -> None:
        if not any(block["type"] == "thinking" for block in reply["content"]):
            reply["content"].insert(0, {"type": "thinking", "signature": reply["id"]})
        reply["content"][0]["thinking"] = text

    def stream(self, reply: Json, fields: Any) -> list[bytes]:
        return streams.server_sent(streams.messages_events(reply))

    def error(self, name: str, wait_s: float | None) -> tuple[int, Json]:
        status, kind = self._errors.get(name, (400, "invalid_request_error"))
        return status, {"type": "error", "error": {"type": kind, "message": _MESSAGES[name]}}


class MockVertexAnthropicWire(MockAnthropicWire):
    route = "/v1" + _VERTEX_MODELS + "/anthropic/models/{model}:{method:rawPredict|streamRawPredict}"

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        if "model" in fields or not fields["anthropic_version"]:
            raise ValueError("the model belongs in the URL, and the version in the body")
        betas = ",".join([request.headers.get("anthropic-beta", ""), *fields.get("anthropic_beta", ())])
        return self._parse(fields | {"model": request.match_info["model"]}, betas)


class MockBedrockWire(MockVertexAnthropicWire):
    """It takes the key as a bearer token, or as the access key's id in a signature, which it does not verify."""

    route = "/model/{model}/{method:invoke|invoke-with-response-stream}"
    _statuses: ClassVar = {"server_error": 503, "throttle": 429, "quota": 429, "unauthorized": 403}

    def authorized(self, request: web.Request, key: str) -> bool:
        signed = request.headers.get("Authorization", "").startswith(f"AWS4-HMAC-SHA256 Credential={key}/")
        return signed or super().authorized(request, key)

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        if "stream" in fields:
            raise ValueError("the URL says whether to stream")
        return super().parse(request, fields)

    def stream(self, reply: Json, fields: Any) -> list[bytes]:
        return streams.bedrock_frames(streams.messages_events(reply))

    def error(self, name: str, wait_s: float | None) -> tuple[int, Json]:
        return self._statuses.get(name, 400), {"message": _MESSAGES[name]}


class MockGeminiWire:
    route: ClassVar[str] = "/{version:v1|v1beta}/models/{model}:" + _GEMINI_METHODS
    charges_for_writes: ClassVar[bool] = False
    _endings: ClassVar = {"stop": "STOP", "length": "MAX_TOKENS", "content_filter": "SAFETY"}
    _errors: ClassVar[dict[str, tuple[int, str, Json]]] = {
        "server_error": (500, "INTERNAL", {}),
        "throttle": (429, "RESOURCE_EXHAUSTED", {"violations": [{"quotaId": "RequestsPerMinute"}]}),
        "quota": (429, "RESOURCE_EXHAUSTED", {"violations": [{"quotaId": "RequestsPerDay"}], "retryDelay": "34s"}),
        "unauthorized": (400, "INVALID_ARGUMENT", {"reason": "API_KEY_INVALID"}),
        "not_found": (404, "NOT_FOUND", {}),
    }

    def authorized(self, request: web.Request, key: str) -> bool:
        return request.headers.get("x-goog-api-key") == key

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        model, tier = request.match_info["model"], fields.get("serviceTier")
        max_tokens = fields.get("generationConfig", {}).get("maxOutputTokens")
        if fields.get("tools"):
            return MockRequest.with_tools(model, read_gemini(fields | {"model": model}), max_tokens, tier)
        parts = [self._part(part) for turn in fields["contents"] for part in turn["parts"]]
        marked = [part["type"] for part in parts[:2]] == ["text", "text"]  # only the split marks a cached prefix
        return MockRequest.of(model, parts, max_tokens, marked=marked, tier=tier)

    def reply(self, answer: MockReply) -> Json:
        part: Json = {"text": answer.text}
        if answer.call:
            name, arguments = answer.call
            part = {"functionCall": {"name": name, "args": arguments}, "thoughtSignature": signature_of(arguments)}
        content = {"content": {"role": "model", "parts": [part]}} if answer.text or answer.call else {}
        usage = {
            "promptTokenCount": answer.question.tokens,
            "cachedContentTokenCount": answer.cached,
            "candidatesTokenCount": answer.tokens,
            "totalTokenCount": answer.question.tokens + answer.tokens,
            "serviceTier": "flex" if answer.question.flex else "standard",
        }
        return {
            "responseId": answer.question.digest[:24],
            "modelVersion": answer.model,
            "candidates": [content | {"finishReason": self._endings[answer.ending]}],
            "usageMetadata": {name: value for name, value in usage.items() if value},
        }

    def add_reasoning(self, reply: Json, text: str) -> None:
        content = reply["candidates"][0].setdefault("content", {"role": "model", "parts": []})
        content["parts"].insert(0, {"text": text, "thought": True})

    def stream(self, reply: Json, fields: Any) -> list[bytes]:
        return streams.server_sent(streams.gemini_events(reply))

    def error(self, name: str, wait_s: float | None) -> tuple[int, Json]:
        code, status, detail = self._errors.get(name, (400, "INVALID_ARGUMENT", {}))
        details = [each for each in (detail, wait_s and {"retryDelay": f"{wait_s:.6f}s"}) if each]
        # A daily quota and a per-minute limit have the same message, and differ only in the details.
        message = _MESSAGES["throttle" if name == "quota" else name]
        return code, {"error": {"code": code, "message": message, "status": status, "details": details}}

    def _part(self, part: Json) -> Json:
        """Protobuf's JSON has two spellings of each name and two base64 alphabets. Google's SDK uses the others."""
        if "text" in part:
            return _text(part["text"])
        blob = part["inlineData"]
        return _image(blob.get("mimeType") or blob["mime_type"], blob["data"].replace("-", "+").replace("_", "/"))


class MockVertexGeminiWire(MockGeminiWire):
    route = "/{version:v1|v1beta1}" + _VERTEX_MODELS + "/google/models/{model}:" + _GEMINI_METHODS
    _errors = MockGeminiWire._errors | {"unauthorized": (401, "UNAUTHENTICATED", {})}

    def authorized(self, request: web.Request, key: str) -> bool:
        return request.headers.get("Authorization") == f"Bearer {key}"


WIRES: tuple[MockWire, ...] = (
    MockChatWire(),
    MockResponsesWire(),
    MockAzureWire(),
    MockAnthropicWire(),
    MockGeminiWire(),
    MockAzureV1Wire(),
    MockVertexAnthropicWire(),
    MockVertexGeminiWire(),
    MockBedrockWire(),
)


def _content(fields: Any) -> list[Json]:
    contents = (message["content"] for message in fields["messages"])
    return [part for content in contents for part in ([_text(content)] if isinstance(content, str) else content)]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(media_type: str, data: str) -> Json:
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
