"""Opt-in: the client against the real server that CLAWFLEET_LIVE_MODEL_CONFIG describes."""

import io
import os
from pathlib import Path

import PIL.Image
import pytest

from clawfleet.engine.vlm.checks import wait_until_ready
from clawfleet.engine.vlm.config import load_model_config
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.vlm.retry import RetryingClient
from clawfleet.engine.vlm.usage import normalize_usage
from tests.engine.vlm.loopback import RecordingPermits

CONFIG = os.environ.get("CLAWFLEET_LIVE_MODEL_CONFIG")
pytestmark = [pytest.mark.live, pytest.mark.skipif(not CONFIG, reason="CLAWFLEET_LIVE_MODEL_CONFIG is not set")]


async def test_a_real_model_receives_the_image_and_reports_its_usage():
    png = io.BytesIO()
    PIL.Image.new("RGB", (448, 448), "blue").save(png, "PNG")
    question = "What color is this image? Answer in JSON."
    config = load_model_config(Path(CONFIG))
    assert await wait_until_ready(config, 300, print) is None
    client = RetryingClient(config, RecordingPermits())
    try:
        blind = await client.ask((question,))
        reply = await client.ask((question, Image(png.getvalue())))
    finally:
        await client.close()
    assert reply.text.strip()
    assert not reply.simulated
    assert normalize_usage(reply.usage).input_tokens > normalize_usage(blind.usage).input_tokens + 50
