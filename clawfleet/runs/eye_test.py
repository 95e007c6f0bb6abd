"""One small request that shows whether a model can be reached, and whether it sees the image."""

import random
import re

import numpy as np

from clawfleet.engine.vlm.client import Client
from clawfleet.engine.vlm.config import ModelConfig
from clawfleet.engine.vlm.messages import Image, Reply
from clawfleet.engine.world.camera import EGO_SIZE
from clawfleet.engine.world.png import encode_png
from clawfleet.runs.gate import RunGate

COLORS = {"red": (230, 20, 20), "green": (20, 170, 40), "blue": (20, 50, 230), "yellow": (250, 230, 20)}
# It names no colour, so that an echo cannot pass; it names JSON, which some servers' JSON mode demands.
_QUESTION = 'The image has two halves, each of one colour. Name both colours, in JSON: {"left": "...", "right": "..."}'
_PATIENCE_S = 10.0  # of retries


async def eye_test(model: ModelConfig) -> tuple[Reply, set[str], set[str]]:
    """The reply, the colours shown, and those that it names. Raises `Fault`."""
    shown = random.sample(list(COLORS), 2)
    halves = np.array([[COLORS[name] for name in shown]], np.uint8)
    image = halves.repeat(EGO_SIZE, axis=0).repeat(EGO_SIZE // 2, axis=1)
    model = model.model_copy(update={"retry_deadline_s": min(model.retry_deadline_s, _PATIENCE_S)})
    client = Client(model, RunGate(model))
    try:
        reply = await client.ask((_QUESTION, Image(encode_png(image))))
    finally:
        await client.close()
    answer = reply.text.rpartition("</think>")[2].lower()
    return reply, set(shown), set(re.findall("[a-z]+", answer)) & set(COLORS)
