"""The server side of each provider's wire format: its authentication, requests, replies and errors."""

from typing import Any, ClassVar, Protocol

from aiohttp import web

from clawfleet.engine.vlm.providers.wire import Json
from clawfleet.mock.replies import MockReply, MockRequest

_MESSAGES = {
    "server_error": "The simulated server failed.",
    "throttle": "The simulated rate limit was reached.",
    "quota": "The simulated credit balance is used up.",
    "unauthorized": "The simulated provider does not accept this API key.",
    "malformed": "Expected a JSON request in this route's format, without streaming.",
    "not_found": "The simulated provider has no such batch or file.",
    "too_long": "The prompt is too long for the simulated context window.",
}


class MockWire(Protocol):
    route: ClassVar[str]
    charges_for_writes: ClassVar[bool]  # whether it bills tokens that are written to its prompt cache

    def authorized(self, request: web.Request, key: str) -> bool: ...

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        """Parses a request. Raises `ValueError`, `LookupError`, `TypeError` or `AttributeError` if it is malformed."""

    def reply(self, answer: MockReply) -> Json: ...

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
        parts, max_tokens = _content(fields), fields.get("max_completion_tokens", fields.get("max_tokens"))
        marked = "prompt_cache_breakpoint" in parts[0]
        return MockRequest.of(fields["model"], parts, max_tokens, marked=marked, tier=fields.get("service_tier"))

    def reply(self, answer: MockReply) -> Json:
        message = {"role": "assistant", "content": answer.text or None}
        return {
            "id": f"chatcmpl-{answer.question.digest[:24]}",
            "object": "chat.completion",
            "created": 0,
            "model": answer.model,
            "choices": [{"index": 0, "message": message, "finish_reason": answer.ending}],
            "usage": answer.totals | ({"prompt_tokens_details": answer.cache_counts} if answer.cache_counts else {}),
            **({"service_tier": "flex"} if answer.question.flex else {}),
        }

    def error(self, name: str, wait_s: float | None) -> tuple[int, Json]:
        status, code = self._errors[name]
        return status, {"error": {"message": _MESSAGES[name], "type": code, "param": None, "code": code}}


class MockAzureWire(MockChatWire):
    route = "/openai/deployments/{model}/chat/completions"

    def authorized(self, request: web.Request, key: str) -> bool:
        return request.headers.get("api-key") == key

    def parse(self, request: web.Request, fields: Any) -> MockRequest:
        if not request.query.get("api-version"):
            raise ValueError("no api-version")
        return super().parse(request, fields | {"model": request.match_info["model"]})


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
        blocks = _content(fields)
        parts = [
            _text(block["text"]) if "text" in block else _image(block["source"]["media_type"], block["source"]["data"])
            for block in blocks
        ]
        return MockRequest.of(fields["model"], parts, fields["max_tokens"], marked="cache_control" in blocks[0])

    def reply(self, answer: MockReply) -> Json:
        return {
            "id": f"msg_{answer.question.digest[:24]}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": [_text(answer.text)] if answer.text else [],
            "stop_reason": self._endings[answer.ending],
            "usage": {
                "input_tokens": answer.question.tokens - answer.cached - answer.cache_write,
                "cache_read_input_tokens": answer.cached,
                "cache_creation_input_tokens": answer.cache_write,
                "output_tokens": answer.tokens,
                "service_tier": "standard",
            },
        }

    def error(self, name: str, wait_s: float | None) -> tuple[int, Json]:
        status, kind = self._errors.get(name, (400, "invalid_request_error"))
        return status, {"type": "error", "error": {"type": kind, "message": _MESSAGES[name]}}


class MockGeminiWire:
    route: ClassVar[str] = "/{version:v1|v1beta}/models/{model}:generateContent"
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
        parts = [self._part(part) for turn in fields["contents"] for part in turn["parts"]]
        marked = [part["type"] for part in parts[:2]] == ["text", "text"]  # only the split marks a cached prefix
        max_tokens = fields.get("generationConfig", {}).get("maxOutputTokens")
        return MockRequest.of(
            request.match_info["model"], parts, max_tokens, marked=marked, tier=fields.get("serviceTier")
        )

    def reply(self, answer: MockReply) -> Json:
        content = {"content": {"role": "model", "parts": [{"text": answer.text}]}} if answer.text else {}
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


WIRES: tuple[MockWire, ...] = (MockChatWire(), MockAzureWire(), MockAnthropicWire(), MockGeminiWire())


def _content(fields: Any) -> list[Json]:
    if fields.get("stream"):
        raise ValueError("a stream")
    contents = (message["content"] for message in fields["messages"])
    return [part for content in contents for part in ([_text(content)] if isinstance(content, str) else content)]


def _text(text: str) -> Json:
    return {"type": "text", "text": text}


def _image(media_type: str, data: str) -> Json:
    return {"type": "image_url", "image_url": {"url": f"data:{media_type};base64,{data}"}}
