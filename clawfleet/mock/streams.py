"""Splits the simulated provider's replies into the events in which each provider streams them."""

import base64
import struct
import zlib
from collections.abc import Iterable, Iterator

import orjson

from clawfleet.engine.vlm.providers.wire import Json

_PIECE_CHARS = 16  # about four tokens


def chat_events(reply: Json, with_usage: bool) -> Iterator[Json]:
    head = {name: value for name, value in reply.items() if name not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"
    (choice,) = reply["choices"]
    message = choice["message"]
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    deltas += [{name: piece} for name in ("reasoning", "content") for piece in _pieces(message.get(name))]
    for index, call in enumerate(message.get("tool_calls", ())):
        deltas.append({"tool_calls": [call | {"index": index, "function": call["function"] | {"arguments": ""}}]})
        pieces = _pieces(call["function"]["arguments"])
        deltas += [{"tool_calls": [{"index": index, "function": {"arguments": piece}}]} for piece in pieces]
    for delta in deltas:
        yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": reply["usage"]}


def responses_events(reply: Json) -> Iterator[Json]:
    begun: Json = reply | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[Json] = [{"type": "response.created", "response": begun}]
    for index, item in enumerate(reply["output"]):
        events += [event | {"output_index": index} for event in _item_events(item)]
    ending = "incomplete" if reply["status"] == "incomplete" else "completed"
    events.append({"type": f"response.{ending}", "response": reply})
    return (event | {"sequence_number": number} for number, event in enumerate(events))


def _item_events(item: Json) -> Iterator[Json]:
    at = {"item_id": item.get("id") or item["call_id"]}
    empty = {name: type(item[name])() for name in ("content", "arguments") if name in item}
    yield {"type": "response.output_item.added", "item": item | empty}
    for index, part in enumerate(item.get("content", ())):
        in_part = at | {"content_index": index}
        yield {"type": "response.content_part.added", "part": part | {"text": ""}} | in_part
        for piece in _pieces(part["text"]):
            yield {"type": "response.output_text.delta", "delta": piece, "logprobs": []} | in_part
        yield {"type": "response.content_part.done", "part": part} | in_part
    for piece in _pieces(item.get("arguments")):
        yield {"type": "response.function_call_arguments.delta", "delta": piece} | at
    yield {"type": "response.output_item.done", "item": item}


def messages_events(reply: Json) -> Iterator[Json]:
    begun: Json = reply | {"content": [], "stop_reason": None, "usage": reply["usage"] | {"output_tokens": 1}}
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(reply["content"]):
        empty = {name: type(block[name])() for name in ("text", "thinking", "signature", "input") if name in block}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        deltas = [{"type": f"{name}_delta", name: p} for name in ("text", "thinking") for p in _pieces(block.get(name))]
        if "signature" in block:
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        if "input" in block:
            pieces = _pieces(orjson.dumps(block["input"]).decode())
            deltas += [{"type": "input_json_delta", "partial_json": piece} for piece in pieces]
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    ending = {"stop_reason": reply["stop_reason"], "stop_sequence": None}
    yield {"type": "message_delta", "delta": ending, "usage": {"output_tokens": reply["usage"]["output_tokens"]}}
    yield {"type": "message_stop"}


def gemini_events(reply: Json) -> Iterator[Json]:
    (candidate,) = reply["candidates"]
    head = {name: value for name, value in reply.items() if name != "usageMetadata"}
    for part in candidate.get("content", {}).get("parts", ()):
        for piece in [part | {"text": text} for text in _pieces(part.get("text"))] or [part]:
            yield head | {"candidates": [{"content": {"role": "model", "parts": [piece]}}]}
    yield reply | {"candidates": [candidate | {"content": {"role": "model", "parts": [{"text": ""}]}}]}


def server_sent(events: Iterable[Json]) -> list[bytes]:
    """Events that have a type also get it as their name."""
    return [
        (b"event: %s\n" % event["type"].encode() if "type" in event else b"") + b"data: %s\n\n" % orjson.dumps(event)
        for event in events
    ]


def bedrock_frames(events: Iterable[Json]) -> list[bytes]:
    headers = {":message-type": "event", ":event-type": "chunk", ":content-type": "application/json"}
    return [aws_frame(headers, {"bytes": base64.b64encode(orjson.dumps(event)).decode()}) for event in events]


def aws_frame(headers: dict[str, str], payload: Json) -> bytes:
    """Two lengths and their checksum, the headers (type 7 is a string), the payload, and a checksum of it all."""
    encoded = b"".join(
        struct.pack("!B", len(name)) + name.encode() + struct.pack("!BH", 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    body = orjson.dumps(payload)
    lengths = struct.pack("!II", 16 + len(encoded) + len(body), len(encoded))
    frame = lengths + struct.pack("!I", zlib.crc32(lengths)) + encoded + body
    return frame + struct.pack("!I", zlib.crc32(frame))


def _pieces(text: str | None) -> list[str]:
    return [text[at : at + _PIECE_CHARS] for at in range(0, len(text), _PIECE_CHARS)] if text else []
