"""Opt-in: a few steps against a real server with a real model. See docs/models.md."""

import os

import pytest

import clawfleet
from tests.driver.support import logs_in

CONFIG = os.environ.get("CLAWFLEET_LIVE_MODEL_CONFIG")


@pytest.mark.live
@pytest.mark.timeout(3600)
@pytest.mark.skipif(not CONFIG, reason="CLAWFLEET_LIVE_MODEL_CONFIG is not set")
def test_a_real_model_steers_for_a_few_steps(tmp_path):
    result = clawfleet.run(clawfleet.RunConfig(output=tmp_path, episodes="builtin:1", max_steps=2, model_config=CONFIG))
    assert result.complete, result.cause
    (log,) = logs_in(tmp_path)
    assert not result.simulated and any(call.reply.text for call in log.calls)
    assert result.summary["cost"]["token_sources"] == ["provider_exact"]
    for step in log.steps:  # a small model answers in prose: that must cost five attempts and be counted
        attempts = [call for call in log.calls if (call.step, call.stage) == (step.step, "planner")]
        assert len(attempts) == 5 if step.decision.fallback == "planner" else 1 <= len(attempts) <= 5
