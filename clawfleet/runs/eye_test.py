"""One small request whose answer shows whether a model sees the image."""

import random
import re

import numpy as np

from clawfleet.engine.agent.extraction import after_thinking
from clawfleet.engine.vlm.messages import Image, Request
from clawfleet.engine.world.camera import EGO_SIZE
from clawfleet.engine.world.png import encode_png

COLORS = {"red": (230, 20, 20), "green": (20, 170, 40), "blue": (20, 50, 230), "yellow": (250, 230, 20)}
# It names no colour, so that an echo cannot pass; it names JSON, which some servers' JSON mode demands.
_QUESTION = 'The image has two halves, each of one colour. Name both colours, in JSON: {"left": "...", "right": "..."}'


def eye_test() -> tuple[Request, set[str]]:
    """The request, and the colours that it shows."""
    shown = random.sample(list(COLORS), 2)
    halves = np.array([[COLORS[name] for name in shown]], np.uint8)
    image = halves.repeat(EGO_SIZE, axis=0).repeat(EGO_SIZE // 2, axis=1)
    return (_QUESTION, Image(encode_png(image))), set(shown)


def colors_in(answer: str) -> set[str]:
    return set(re.findall("[a-z]+", after_thinking(answer).lower())) & set(COLORS)
