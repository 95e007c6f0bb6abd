"""`StreamAssembler`, which rebuilds from a streamed response the body that the provider would have sent whole.

That body is then decoded like any other, so streaming changes no reply. Each provider's module has a subclass.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Reply
from clawfleet.engine.vlm.providers.registry import BACKENDS
from clawfleet.engine.vlm.providers.wire import MAX_RESPONSE_BYTES, Json, parse_body, too_large

MAX_STREAM_BYTES = 128 << 20  # each token comes in an event of a few hundred bytes

_LINE_END = re.compile(rb"\r\n|\r|\n")


class TextPieces:
    """A string in a document that arrives in pieces. Joining them only at the end keeps a long reply linear."""

    def __init__(self, first: Any) -> None:
        self.pieces = [first] if isinstance(first, str) else []

    def __str__(self) -> str:
        return "".join(self.pieces)


def append_text(target: Json, name: str, piece: Any) -> bool:
    """Appends to a string of a document, and returns whether `piece` had any text."""
    if not (isinstance(piece, str) and piece):
        return False
    if not isinstance(target.get(name), TextPieces):
        target[name] = TextPieces(target.get(name))
    target[name].pieces.append(piece)
    return True


class StreamAssembler(ABC):
    """Takes the bytes of one response's server-sent events, in pieces of any size."""

    def __init__(self, backend: str) -> None:
        self.started = False  # whether any text, reasoning or tool call has arrived
        self.complete = False  # whether the provider has said that the reply is over
        self.ended = False  # whether it has sent the format's last event, so that not even token counts can follow
        self._error: Any = None  # one that the provider sent in the stream
        self._decode = BACKENDS[backend].load_module().decode_response
        self._bytes = 0
        self._line = bytearray()
        self._data: list[bytes] = []  # the lines of the current event
        self._unframed = bytearray()  # the lines since the last event that belong to none
        self._after_cr = False

    def feed(self, piece: bytes) -> None:
        """Raises a `Fault` if the stream is too long or damaged."""
        self._bytes += len(piece)
        if self._bytes > MAX_STREAM_BYTES:
            raise too_large(MAX_STREAM_BYTES)
        for data in self._events(piece):
            self._take(data)

    def outcome(self, headers: Mapping[str, str], now: float) -> Reply | Fault:
        """The reply, once the response has ended. A stream that ended early is a fault, whatever text it had."""
        for data in self._last_events():
            if data == b"[DONE]" or parse_body(data):  # anything else was cut in the middle
                self._take(data)
        if not (self.complete or self._error):  # Gemini breaks off a stream with an error in plain JSON
            self._error = parse_body(bytes(self._unframed)).get("error")
        if not (self.complete or self._error):
            return Fault("transient", "the stream ended before the reply did", unanswered=True)
        document = {"error": self._error} if self._error else self.document()
        # ASCII escapes let the two halves of a character that came in different events join up again.
        if len(body := json.dumps(document, default=str).encode()) > MAX_RESPONSE_BYTES:
            return too_large(MAX_RESPONSE_BYTES)
        outcome: Reply | Fault = self._decode(200, headers, body, now)
        if isinstance(outcome, Fault) and self.started:  # the provider may bill what it has generated
            return Fault(outcome.kind, outcome.message, outcome.wait_s, True, outcome.maybe_request_specific)
        return outcome

    @abstractmethod
    def add(self, event: Json) -> None:
        """Merges one event into the reply. The event may have any shape."""

    @abstractmethod
    def document(self) -> Json:
        """The reply so far, as the body of a response that is not streamed. Strings may be `TextPieces`."""

    def on_done(self) -> None:  # noqa: B027 (only chat completions end in this way)
        """Handles the event `[DONE]`."""

    def _take(self, data: bytes) -> None:
        if data == b"[DONE]":
            self.on_done()
            self.ended = True
        elif event := parse_body(data):
            self.add(event)
        elif data.startswith(b"{") and data != b"{}":  # skipping it could leave a gap in the text
            raise Fault("transient", "the stream holds an event that is not valid JSON", unanswered=True)

    def _events(self, piece: bytes) -> Iterator[bytes]:
        """Yields the data of each event that this piece completes."""
        if not piece:
            return
        *ended, rest = _LINE_END.split(piece.removeprefix(b"\n") if self._after_cr else piece)
        self._after_cr = piece.endswith(b"\r")
        for end in ended:
            line = (bytes(self._line) + end).removeprefix(b"\xef\xbb\xbf")
            self._line.clear()
            if line.startswith(b"data:"):
                self._data.append(line[5:])
                self._unframed.clear()
            elif not line and self._data:
                data, self._data = b"\n".join(self._data).strip(), []
                yield data
            elif not line.startswith(b":"):
                self._unframed += line
        self._line += rest

    def _last_events(self) -> Iterator[bytes]:
        """Some servers leave out the blank line after their last event."""
        return self._events(b"\n\n\n")


def stream_assembler(backend: str) -> StreamAssembler:
    """A new assembler for one response in this backend's format."""
    assembler: StreamAssembler = getattr(BACKENDS[backend].load_module(), BACKENDS[backend].stream_class)(backend)
    return assembler


def is_stream(status: int, content_type: str, requested: bool) -> bool:
    """Whether a response is a stream. A server may answer with plain JSON all the same, as it does for an error."""
    labelled = "event-stream" in content_type or "eventstream" in content_type
    return 200 <= status < 300 and (labelled or (requested and not re.search("json|html", content_type)))
