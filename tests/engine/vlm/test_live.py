"""Opt-in: the client against the real server that CLAWFLEET_LIVE_MODEL_CONFIG describes."""

import io
import os
from pathlib import Path

import PIL.Image
import pytest

from clawfleet.engine.vlm.client import Client
from clawfleet.engine.vlm.config import load_model_config
from clawfleet.engine.vlm.messages import Image
from clawfleet.engine.vlm.usage import normalize_usage
from tests.engine.vlm.loopback import RecordingGate

CONFIG = os.environ.get("CLAWFLEET_LIVE_MODEL_CONFIG")
pytestmark = [pytest.mark.live, pytest.mark.skipif(not CONFIG, reason="CLAWFLEET_LIVE_MODEL_CONFIG is not set")]


@pytest.mark.parametrize("colour", ["red", "blue"])
async def test_a_real_model_sees_the_image_and_reports_its_usage(colour):
    png = io.BytesIO()
    PIL.Image.new("RGB", (448, 448), colour).save(png, "PNG")
    client = Client(load_model_config(Path(CONFIG)), RecordingGate())
    try:
        reply = await client.ask(("What color is this image? Answer in JSON.", Image(png.getvalue())))
    finally:
        await client.close()
    assert colour in reply.text.lower()
    assert normalize_usage(reply.usage).visible_output_tokens > 0
    assert not reply.simulated
