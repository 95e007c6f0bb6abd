"""One stage's attempts at a usable answer."""

from collections.abc import Callable
from dataclasses import dataclass

from clawfleet.engine.agent.decision import Exchange, Model, Stage
from clawfleet.engine.agent.extraction import extract_object
from clawfleet.engine.agent.parsers import Reading
from clawfleet.engine.vlm.messages import Reply, Request

ATTEMPTS = 5


@dataclass(frozen=True)
class Answer:
    exchange: Exchange
    reading: Reading | None = None  # None when every attempt was unusable


async def consult(
    model: Model, stage: Stage, request: Request, read: Callable[[Reply], Reading | None], backoff_s: float
) -> Answer:
    """Sends the same request until a reply can be read. A fault is no attempt, and passes through."""
    request = sendable(request)
    prompt = prompt_of(request)
    for attempt in range(ATTEMPTS):
        if attempt:
            await model.pause(backoff_s * 2 ** (attempt - 1))
        reply = await model.ask(stage, request)
        if reading := read(reply):
            return Answer(Exchange(stage=stage, prompt=prompt, response=reading.fields), reading)
    error = f"UnusableAnswer: {ATTEMPTS} attempts, the last {_flaw(reply)}"
    return Answer(Exchange(stage=stage, prompt=prompt, response=reply.text, error=error))


def sendable(request: Request) -> Request:
    """A prompt can quote half a surrogate pair from an earlier reply, which UTF-8 cannot carry."""
    return tuple(part.encode(errors="replace").decode() if isinstance(part, str) else part for part in request)


def prompt_of(request: Request) -> str:
    return "".join(part for part in request if isinstance(part, str))


def _flaw(reply: Reply) -> str:
    if reply.refused:
        return "refused"
    if reply.truncated:
        return "cut off at the token limit"
    if extract_object(reply.text):
        return "without exactly one valid action"
    return "without a JSON object" if reply.text.strip() else "empty"
