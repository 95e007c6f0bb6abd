"""Claude on Amazon Bedrock: Anthropic's Messages format, sent to InvokeModel and streamed in AWS's binary frames."""

import base64
import re
import struct
from collections.abc import Iterator

import orjson

from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.faults import Fault
from clawfleet.engine.vlm.messages import Request
from clawfleet.engine.vlm.providers import anthropic
from clawfleet.engine.vlm.providers.wire import encode_body, parse_body

_OLD_API_VERSION = "bedrock-2023-05-31"
_TAKES_NEW_VERSION = re.compile(r"claude-[a-z]+-(4-[7-9]|[5-9])\b")  # Bedrock offers it only from Claude 4.7
_STATUSES = {"throttlingException": 429, "validationException": 400, "modelTimeoutException": 504}

decode_response = anthropic.decode_response


def encode_request(config: ModelConfig, request: Request) -> bytes:
    """The model and the choice of streaming are in the URL, and what Anthropic takes as headers is in the body."""
    body = anthropic.request_body(config, request)
    version = anthropic.api_version(config, _OLD_API_VERSION)
    body["anthropic_version"] = (
        version if config.api_version or _TAKES_NEW_VERSION.search(config.model) else _OLD_API_VERSION
    )
    if betas := anthropic.betas(config, request):
        body["anthropic_beta"] = betas
    return encode_body(config, body)


def request_headers(config: ModelConfig, request: Request) -> dict[str, str | None]:
    return {"anthropic-beta": None}


class BedrockStream(anthropic.MessagesStream):
    """Each frame holds one of Anthropic's events in base64, or else an exception."""

    def __init__(self, backend: str) -> None:
        from botocore.eventstream import EventStreamBuffer

        super().__init__(backend)
        self._frames = EventStreamBuffer()

    def _events(self, piece: bytes) -> Iterator[bytes]:
        from botocore.eventstream import ParserError

        self._frames.add_data(piece)
        try:
            for frame in self._frames:
                payload = parse_body(frame.payload)
                if frame.headers.get(":message-type") == "event":
                    yield base64.b64decode(payload.get("bytes", ""))
                    continue
                name = frame.headers.get(":exception-type") or frame.headers.get(":error-code")
                message = f"{name}: {payload.get('message') or frame.headers.get(':error-message')}"
                yield orjson.dumps({"error": {"code": _STATUSES.get(name, 502), "message": ascii(message)[1:-1]}})
        except (ParserError, ValueError, TypeError, KeyError, struct.error):
            raise Fault("transient", "the stream holds a damaged frame", unanswered=True) from None

    def _last_events(self) -> Iterator[bytes]:
        return iter(())
