import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.engine.simulator import WorldSimulator
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import cut, logs_in, model_file


def test_each_view_keeps_a_small_likeness_of_the_image_that_the_model_saw(undisturbed):
    log = logs_in(undisturbed.output)[0]
    simulator = WorldSimulator()
    seen = [simulator.open(0, log.start.episode, log.start.initial_xb_world_75, True).view]
    seen += [simulator.step(0, move.chunk, True).view for move in log.moves]
    simulator.shut_down()
    for kept, view in zip(log.views, seen, strict=True):
        small = Image.open(io.BytesIO(kept.thumbnail))
        assert small.size == (224, 224) and len(kept.thumbnail) < 8000
        assert np.abs(np.asarray(small, int) - np.asarray(Image.open(io.BytesIO(view.png)).reduce(2))).mean() < 4


def test_a_resume_may_turn_thumbnails_off_and_gets_the_same_results(undisturbed, tmp_path):
    output = shutil.copytree(undisturbed.output, tmp_path / "run")
    before = cut(output, 1)
    with MockServer(MockSettings()) as server:
        config = clawfleet.RunConfig(
            output=output, model_config=model_file(tmp_path, server.base_url), **undisturbed.flags
        )
        assert clawfleet.run(replace(config, resume=True, thumbnails=False)).complete
    first, *later = (view.thumbnail for view in logs_in(output)[0].views)
    assert first == before.views[0].thumbnail and later == [None] * 3
    assert results_in(output) == undisturbed.files


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_resumes_and_only_its_older_records_lack_thumbnails(version, tmp_path):
    output = shutil.copytree(Path(__file__).parents[1] / "stored" / f"v{version}", tmp_path / "run")
    settings = json.loads((output / "run.json").read_bytes())["settings"]
    cut(output, 3)  # before the first move, whose bits would depend on the processor
    with MockServer(MockSettings()) as server:
        model = model_file(tmp_path, server.base_url, **{k: settings["model"][k] for k in ("model", "response_format")})
        flags = {"episodes": "builtin:1", "max_steps": 2, "images": settings.get("images", 1), "serial": True}
        assert clawfleet.run(clawfleet.RunConfig(output=output, model_config=model, resume=True, **flags)).complete
    assert [bool(view.thumbnail) for view in logs_in(output)[0].views] == [version >= 3, True, True]
