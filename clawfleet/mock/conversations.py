"""Reads a conversation with tools in each wire format, and checks it as the provider would.

Each reader raises `ValueError`, `LookupError` or `TypeError` for a request that the provider would reject.
"""

import hashlib
import json
from collections.abc import Iterable
from functools import reduce
from operator import getitem
from typing import Any

from clawfleet.engine.vlm.providers.wire import Json

IMAGE_TOKENS = 256  # 448 x 448 pixels in patches of 28
CHARS_PER_TOKEN = 4


class MockConversation:
    """The same conversation has the same digest in every format, and so gets the same reply."""

    def __init__(self, model: str, tools: Iterable[tuple[str, str, Json]]) -> None:
        """`tools` are each one's name, description and schema."""
        self.descriptions: dict[str, str] = {}  # by the tool's name, without any prefix
        self.offered_names: dict[str, str] = {}  # a harness calls `turn` something like `mcp__humanclaw__turn`
        self.namespaces: dict[str, str] = {}  # by tool, for those that the Responses API was given in a namespace
        self.texts: list[str] = []
        self.images = 0
        self.prefixes: list[tuple[str, int]] = []  # the digest and tokens of all that precedes each assistant turn
        self._hash = hashlib.sha256(model.encode())
        self._chars = 0
        self._unanswered: list[str] = []  # the ids of calls
        for name, description, schema in tools:
            short = name.rpartition("__")[2]
            self.descriptions[short], self.offered_names[short] = description, name
            self.add_text(json.dumps([name, description, schema], sort_keys=True))

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    @property
    def tokens(self) -> int:
        return self._chars // CHARS_PER_TOKEN + IMAGE_TOKENS * self.images

    def add_text(self, text: str) -> None:
        self.texts.append(text)
        self._chars += len(text)
        self._hash.update(text.encode())

    def add_content(self, content: Any, *image_keys: str) -> None:
        """Adds a message's content, which is a text or a list of parts."""
        for part in [{"text": content}] if isinstance(content, str) else content:
            self.add_part(part, *image_keys)

    def add_part(self, part: Any, *image_keys: str) -> None:
        """Adds a text, or else the image that these keys lead to: base64 in either alphabet, or a data URL."""
        if "text" in part:
            self.add_text(part["text"])
        else:
            data = reduce(getitem, image_keys, part).rpartition(",")[2]
            self.images += 1
            self._hash.update(data.replace("-", "+").replace("_", "/").encode())

    def begin_turn(self) -> None:
        self.check_answered()
        self.prefixes.append((self.digest, self.tokens))

    def add_call(self, call_id: str, name: str, arguments: Json) -> None:
        self._unanswered.append(call_id)
        self.add_text(name + json.dumps(arguments, sort_keys=True))

    def add_result(self, call_id: str) -> None:
        self._unanswered.remove(call_id)

    def check_answered(self) -> None:
        if self._unanswered:
            raise ValueError("a tool call has no result")


def signature_of(arguments: Json) -> str:
    """Stands for the encrypted reasoning that comes with a call, and must be sent back with it."""
    return hashlib.sha256(json.dumps(arguments, sort_keys=True).encode()).hexdigest()


def read_chat(fields: Any) -> MockConversation:
    functions = (tool["function"] for tool in fields["tools"])
    found = MockConversation(fields["model"], ((f["name"], f["description"], f["parameters"]) for f in functions))
    for message in fields["messages"]:
        if message["role"] == "assistant":
            found.begin_turn()
            for call in message.get("tool_calls") or ():
                found.add_call(call["id"], call["function"]["name"], json.loads(call["function"]["arguments"]))
        elif message["role"] == "tool":
            found.add_result(message["tool_call_id"])
            found.add_text(message["content"])
        else:
            found.check_answered()
            found.add_content(message["content"], "image_url", "url")
    return found


def read_responses(fields: Any) -> MockConversation:
    tools = (tool for entry in fields["tools"] for tool in entry.get("tools", [entry]))
    found = MockConversation(fields["model"], ((t["name"], t["description"], t["parameters"]) for t in tools))
    found.namespaces = {tool["name"]: entry["name"] for entry in fields["tools"] for tool in entry.get("tools", ())}
    reasoning = None
    for item in fields["input"]:
        if item.get("type") == "reasoning":
            found.begin_turn()
            reasoning = item["encrypted_content"]
        elif item.get("type") == "function_call":
            if reasoning != signature_of(arguments := json.loads(item["arguments"])):
                raise ValueError("a function call without its reasoning item")
            found.add_call(item["call_id"], item["name"], arguments)
        else:
            if item.get("type") == "function_call_output":
                found.add_result(item["call_id"])
            found.add_content(item.get("output") or item["content"], "image_url")
    return found


def read_anthropic(fields: Any, betas: str) -> MockConversation:
    binding = fields.get("thinking", {}).get("block_binding")
    if binding and "thinking-binding-controls" not in betas:
        raise ValueError("block_binding without its beta header")
    drops_stale_blocks = binding == {"prefix_mismatch_behavior": "drop_block"}
    tools = ((tool["name"], tool["description"], tool["input_schema"]) for tool in fields["tools"])
    found = MockConversation(fields["model"], tools)
    for message in fields["messages"]:
        if message["role"] == "assistant":
            found.begin_turn()
        blocks: Any = [{"type": "text", "text": text}] if isinstance(text := message["content"], str) else text
        for block in blocks:
            if block["type"] == "thinking":
                if block["signature"] != found.digest and not drops_stale_blocks:
                    raise ValueError("the messages before a thinking block have changed")
            elif block["type"] == "tool_use":
                found.add_call(block["id"], block["name"], block["input"])
            else:
                if block["type"] == "tool_result":
                    found.add_result(block["tool_use_id"])
                found.add_content(block.get("content", [block]), "source", "data")
    return found


def read_gemini(fields: Any) -> MockConversation:
    """`fields` must include the model, which this API has in the URL."""
    declared = (each for tool in fields["tools"] for each in tool["functionDeclarations"])
    # Protobuf's JSON has two spellings of each name, and Google's SDK uses some of each.
    schemas = ((d, d.get("parametersJsonSchema") or d["parameters_json_schema"]) for d in declared)
    found = MockConversation(fields["model"], ((d["name"], d["description"], schema) for d, schema in schemas))
    for content in fields["contents"]:
        if content["role"] == "model":
            found.begin_turn()
        for part in content["parts"]:
            if call := part.get("functionCall"):
                if part["thoughtSignature"] != signature_of(call["args"]):
                    raise ValueError("a function call without its thought signature")
                found.add_call(call["name"], call["name"], call["args"])
            elif response := part.get("functionResponse"):
                found.add_result(response["name"])
                found.add_text(*response["response"].values())
                for inner in response.get("parts", ()):
                    found.add_part(inner, "inlineData" if "inlineData" in inner else "inline_data", "data")
            elif not part.get("thought"):
                found.add_part(part, "inlineData", "data")
    return found
