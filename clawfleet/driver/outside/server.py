"""The one HTTP server, on loopback, that all of a launch's outside agents talk to. A token names the episode.

`/mcp` is MCP's Streamable HTTP transport, stateless and with JSON replies. The other routes are those of the providers'
APIs, and lead to the model proxy.
"""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
from aiohttp import web
from yarl import URL

from clawfleet.driver.outside.episode import ModelRequest, OutsideEpisode
from clawfleet.engine.ports import FleetError
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import ToolCall, too_deep
from clawfleet.engine.vlm.providers.wire import Json, as_object

_HOST = "127.0.0.1"
_REVISIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
_DEFAULT_REVISION = "2025-03-26"
_SERVER_INFO = {"name": "humanclaw-environment", "version": "1.0.0"}
_ANNOTATIONS = {"idempotentHint": True, "readOnlyHint": False, "destructiveHint": False, "openWorldHint": False}
_PARSE_ERROR, _INVALID_REQUEST, _NO_SUCH_METHOD, _INVALID_PARAMS = -32700, -32600, -32601, -32602
_MAX_MCP_BYTES, _MAX_MODEL_BYTES = 1 << 20, 256 << 20
_SHUTDOWN_S = 1.0
_MODEL_ROUTES = {  # the wire format of each
    "/v1/chat/completions": "openai",
    "/openai/deployments/{model}/chat/completions": "openai",
    "/v1/responses": "openai_responses",
    "/v1/messages": "anthropic",
    "/{version:v1[a-z0-9]*}/models/{model:.+}:{method:generateContent|streamGenerateContent}": "gemini",
}
# The variables from which each vendor's SDK takes its address, with the path to add, and its key.
_VENDOR_VARIABLES = {
    "openai": ({"OPENAI_BASE_URL": "/v1"}, ("OPENAI_API_KEY",)),
    "openai_responses": ({"OPENAI_BASE_URL": "/v1"}, ("OPENAI_API_KEY",)),
    "anthropic": ({"ANTHROPIC_BASE_URL": ""}, ("ANTHROPIC_API_KEY",)),
    "gemini": ({"GOOGLE_GEMINI_BASE_URL": ""}, ("GEMINI_API_KEY", "GOOGLE_API_KEY")),
}

_Handler = Callable[[OutsideEpisode, web.Request], Awaitable[web.Response]]


class AgentServer:
    def __init__(self, port: int) -> None:
        self.episodes: dict[str, OutsideEpisode] = {}  # the live ones, by token
        self.url = ""
        self._port = port
        app = web.Application(client_max_size=_MAX_MODEL_BYTES)
        routes: list[tuple[str, str, _Handler]] = [
            ("POST", "/mcp", _mcp),
            ("DELETE", "/mcp", _end_session),
            ("POST", "/end-turn", _end_turn),
            ("GET", "/v1/models", _models),
            *(("POST", path, partial(_model, wire_format)) for path, wire_format in _MODEL_ROUTES.items()),
            ("POST", "/{api:v1[a-z0-9]*|openai}/{path:.+}", _other_route),
        ]
        for method, path, handler in routes:
            app.router.add_route(method, path, partial(self._authorize, handler))
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=_SHUTDOWN_S)

    async def start(self) -> None:
        try:
            listener = socket.create_server((_HOST, self._port))
        except OSError as error:
            raise FleetError(f"cannot listen on {_HOST}:{self._port}: {error.strerror}") from None
        self.url = f"http://{_HOST}:{listener.getsockname()[1]}"
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=1024).start()

    async def close(self) -> None:
        if self.url:
            await self._runner.cleanup()

    def vendor_variables(self, wire_format: str, azure: bool, token: str) -> dict[str, str]:
        """The variables that point a vendor's SDK at the proxy. Its key is the episode's token."""
        paths, keys = _VENDOR_VARIABLES[wire_format]
        if azure:
            paths, keys = paths | {"AZURE_OPENAI_ENDPOINT": ""}, (*keys, "AZURE_OPENAI_API_KEY")
        return {name: self.url + path for name, path in paths.items()} | dict.fromkeys(keys, token)

    async def _authorize(self, handler: _Handler, request: web.Request) -> web.Response:
        if not _is_local(request.headers.get("Origin")):  # MCP requires this check, against DNS rebinding
            return _api_error(403, "Requests from other sites' pages are refused.")
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        keys = (request.headers.get(name, "") for name in ("x-api-key", "x-goog-api-key", "api-key"))
        tokens = (bearer.strip() if scheme.lower() == "bearer" else "", *keys, request.query.get("key", ""))
        if not (episode := next(filter(None, map(self.episodes.get, tokens)), None)):
            return _api_error(401, "Expected the token of a live episode.")
        episode.contacted = True
        return await handler(episode, request)


def _is_local(origin: str | None) -> bool:
    try:
        return origin is None or URL(origin).host in (_HOST, "localhost", "::1")
    except ValueError:
        return False


async def _mcp(episode: OutsideEpisode, request: web.Request) -> web.Response:
    body = await request.clone(client_max_size=_MAX_MCP_BYTES).read()
    try:
        message = orjson.loads(body)
    except orjson.JSONDecodeError:
        return _json(_rpc_error(None, _PARSE_ERROR, "The body is not JSON."), 400)
    if is_batch := isinstance(message, list) and bool(message):  # the revision 2025-03-26 has batches
        replies = [await _reply_to(episode, each, request) for each in message]
    else:
        replies = [await _reply_to(episode, message, request)]
    if not any(replies):
        return web.Response(status=202)
    is_invalid = not is_batch and as_object(as_object(replies[0]).get("error")).get("code") == _INVALID_REQUEST
    return _json([*filter(None, replies)] if is_batch else replies[0], 400 if is_invalid else 200)


async def _reply_to(episode: OutsideEpisode, message: Any, request: web.Request) -> Json | None:
    """The reply to one JSON-RPC message, or None for a notification or a response."""
    if not isinstance(message, dict) or too_deep(message) or not message.keys() & {"method", "result", "error"}:
        return _rpc_error(None, _INVALID_REQUEST, "Expected a JSON-RPC message.")
    params, result = as_object(message.get("params")), Json()
    if message.get("method") == "notifications/cancelled":  # a client that times out may keep its connection
        episode.cancelled.add(repr(params.get("requestId")))
    if "id" not in message or "method" not in message:
        return None
    match message["method"]:
        case "initialize":
            asked = params.get("protocolVersion")
            revision = asked if asked in _REVISIONS else _DEFAULT_REVISION
            result = {"protocolVersion": revision, "capabilities": {"tools": {}}, "serverInfo": _SERVER_INFO}
        case "ping":
            pass
        case "tools/list":
            episode.listed_tools = True
            result["tools"] = [
                {"name": t.name, "description": t.description, "inputSchema": t.parameters, "annotations": _ANNOTATIONS}
                for t in episode.session.tools()
            ]
        case "tools/call" if isinstance(params.get("name"), str):
            call = ToolCall(id="", name=params["name"], arguments=orjson.dumps(params.get("arguments")).decode())
            episode.cancelled.discard(call_id := repr(message["id"]))  # a client that reconnects uses its ids again
            output = await episode.call_tool(call, lambda: _is_awaited(request) and call_id not in episode.cancelled)
            images = [{"type": "image", "mimeType": "image/png", "data": image.base64} for image in output.images]
            result = {"content": [{"type": "text", "text": output.text}, *images], "isError": output.is_error}
        case "tools/call":
            return _rpc_error(message["id"], _INVALID_PARAMS, "params.name must be the name of a tool.")
        case _:
            return _rpc_error(message["id"], _NO_SUCH_METHOD, "Method not found")
    return {"jsonrpc": "2.0", "id": message["id"], "result": result}


async def _end_session(episode: OutsideEpisode, request: web.Request) -> web.Response:
    """The server keeps no sessions, and a client may reconnect, so this ends nothing."""
    return web.Response()


async def _end_turn(episode: OutsideEpisode, request: web.Request) -> web.Response:
    """What exiting with status 0 is for an agent that clawfleet starts."""
    await episode.end_turn()
    episode.left = True
    return web.Response()


async def _models(episode: OutsideEpisode, request: web.Request) -> web.Response:
    names = [episode.proxy.model.model] if episode.proxy else []
    return _json({"object": "list", "data": [{"id": name, "object": "model"} for name in names]})


async def _model(wire_format: str, episode: OutsideEpisode, request: web.Request) -> web.Response:
    body = b""  # which the episode takes for a request that failed
    with suppress(ConnectionError, web.HTTPRequestEntityTooLarge):
        body = await request.read()
    stream_url = request.match_info.get("method") == "streamGenerateContent"
    try:
        response = await episode.ask_model(
            ModelRequest(wire_format, body, request.headers, stream_url, partial(_is_awaited, request))
        )
    except Fault as fault:  # with a status that no SDK retries, since the proxy has already done that
        return _api_error(400 if fault.kind == "request" else 403, fault.message)
    content_type = response.headers.get("content-type", "application/json")
    return web.Response(status=response.status, body=response.body, headers={"Content-Type": content_type})


async def _other_route(episode: OutsideEpisode, request: web.Request) -> web.Response:
    """Counts as a request that failed, unless it is a count of tokens, which harnesses can do without."""
    text = f"the proxy does not serve {request.rel_url.raw_path:.100}"
    if not request.path.lower().endswith("tokens"):
        await episode.refuse_request(text)
    return _api_error(404, text)


def _is_awaited(request: web.Request) -> bool:
    return bool(request.transport and not request.transport.is_closing())


def _rpc_error(message_id: Any, code: int, text: str) -> Json:
    return {"jsonrpc": "2.0", "id": message_id, "error": {"code": code, "message": text}}


def _api_error(status: int, text: str) -> web.Response:
    """In a shape that the SDKs of all the vendors read."""
    return _json({"type": "error", "error": {"type": "clawfleet_error", "code": status, "message": text}}, status)


def _json(document: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=orjson.dumps(document), content_type="application/json")
