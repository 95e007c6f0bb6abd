"""Faults that only a whole run shows the outcome of."""

from dataclasses import replace

import numpy as np
import pytest

import clawfleet
from clawfleet.analysis import tables
from clawfleet.bench.chaos import results_in
from clawfleet.driver.config import load_runs
from clawfleet.driver.launch import launch
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import cut, logs_in, model_file


def test_a_request_that_is_never_answered_shows_in_the_progress_and_is_asked_again(undisturbed, tmp_path):
    shown = []
    with MockServer(MockSettings()) as server:
        server.script("hang")
        model = model_file(tmp_path, server.base_url, timeout_s=2)
        config = clawfleet.RunConfig(output=tmp_path, model_config=model, **undisturbed.flags)
        (result,) = launch(*load_runs([config]), lambda progress: shown.append((server.counts, progress.waiting)))
    assert {"model": 1} in [waiting for counts, waiting in shown if counts["requests"] == 1]
    assert result.health["timeouts"] >= 1 and results_in(tmp_path) == undisturbed.files


def test_a_body_that_falls_out_of_the_world_is_scored_and_flagged(undisturbed, tmp_path, monkeypatch):
    open_world, play, aside = (
        WorldSimulator.open,
        WorldSimulator.step,
        np.eye(75, dtype=np.float32)[0] * 500,
    )  # off the floor
    monkeypatch.setattr(WorldSimulator, "open", lambda *args: open_world(*args[:3], args[3] + aside, args[4]))
    monkeypatch.setattr(WorldSimulator, "step", lambda *args: play(*args[:2], args[2] + aside, args[3]))
    config = clawfleet.RunConfig(output=tmp_path, episodes="builtin:1", agent="random", max_steps=4, serial=True)
    result = clawfleet.run(config)
    assert result.complete and len(result.episodes) == result.health["falls"] == 1
    assert "falls out of the world" in tables.format_results([result])
    assert "falls out of the world" not in tables.format_results([undisturbed.result])


@pytest.mark.parametrize("queried", [True, False])
def test_a_resume_queries_contacts_as_the_run_did(tmp_path, monkeypatch, queried):
    flags = {"episodes": "builtin:1", "agent": "random", "max_steps": 3, "serial": True}
    config = clawfleet.RunConfig(output=tmp_path, metrics=queried, resume=True, **flags)
    clawfleet.run(config)
    expected = results_in(tmp_path)
    cut(tmp_path, 3)
    with pytest.raises(clawfleet.InputError, match=f"metrics was {queried}"):
        clawfleet.run(replace(config, metrics=not queried))
    modes, open_world = [], WorldSimulator.open
    monkeypatch.setattr(WorldSimulator, "open", lambda *args: modes.append(args[-1]) or open_world(*args))
    clawfleet.run(config)
    assert modes[-1] == logs_in(tmp_path)[0].start.metrics == queried and results_in(tmp_path) == expected
