"""The planner's settings in whole runs, and the requests that a plan foresees."""

import io
import json
import shutil
from dataclasses import replace

import PIL.Image
import pytest

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.driver.resume import manifest_for
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.vlm.messages import Image, prompt_of
from clawfleet.engine.vlm.retry import RetryingClient
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import cut, logs_in, model_file
from tests.engine.agent.scripted import prompt_input
from tests.engine.release.made_up_agent import made_up_prompts


@pytest.fixture
def config(tmp_path):
    with MockServer(MockSettings()) as server:
        model = model_file(tmp_path, server.base_url)
        yield clawfleet.RunConfig(output=tmp_path / "run", model_config=model, episodes="builtin:1", serial=True)


@pytest.fixture
def sent(monkeypatch):
    requests, ask = [], RetryingClient.ask
    monkeypatch.setattr(
        RetryingClient, "ask", lambda self, request, *rest: requests.append(request) or ask(self, request, *rest)
    )
    return requests


def images_in(request):
    return [part.png for part in request if isinstance(part, Image)]


def test_a_resumed_episode_sends_the_very_same_images(config, sent):
    config = replace(config, images=3, max_steps=5, verifier=False)
    clawfleet.run(config)
    whole, files = list(sent), results_in(config.output)
    assert [len(set(images_in(request))) for request in whole] == [1, 2, 3, 3, 3]
    assert len({request[0] for request in whole}) == 1 and all(request[1].startswith("{") for request in whole)
    for records in (3, 8, 9):  # after step 0; within step 3; after it
        log = cut(config.output, records)
        sent.clear()
        assert clawfleet.run(replace(config, resume=True)).complete
        assert sent and sent == whole[len(log.calls) :] and results_in(config.output) == files


def test_settings_are_recorded_and_listed_and_cannot_change(config):
    config = replace(config, history=0, images=2, verifier=False, mid_level_goal=False, max_steps=1)
    clawfleet.run(config)
    manifest = json.loads((config.output / "run.json").read_bytes())
    assert [manifest["settings"][key] for key in ("history", "images", "verifier", "mid_level_goal")] == [0, 2, 0, 0]
    assert {"history 0", "2 images", "no verifier", "no mid-level goal"} < set(manifest["differences"])
    assert {call.stage for log in logs_in(config.output) for call in log.calls} == {"planner"}
    for name, value in {"history": 20, "images": 5, "verifier": True, "mid_level_goal": True}.items():
        with pytest.raises(clawfleet.InputError, match=f"{name} was {getattr(config, name)}, now {value}"):
            clawfleet.run(replace(config, resume=True, **{name: value}))


def test_a_run_from_before_the_settings_resumes(config, undisturbed):
    shutil.copytree(undisturbed.output, config.output)
    manifest = json.loads((config.output / "run.json").read_bytes()) | {"version": 1}
    for name in ("history", "images", "verifier", "mid_level_goal"):
        del manifest["settings"][name]
    (config.output / "run.json").write_text(json.dumps(manifest))
    assert cut(config.output, 4).steps
    assert clawfleet.run(replace(config, resume=True, **undisturbed.flags)).complete
    assert results_in(config.output) == undisturbed.files


def test_the_profiles_own_history_is_no_difference(config):
    assert manifest_for(HumanClawTask(replace(config, history=10))) == manifest_for(HumanClawTask(config))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"history": -1}, "--history: expected a whole number from 0"),
        ({"images": 0}, "--images: expected a whole number from 1"),
        ({"verifier": "false"}, "--verifier: expected true or false, found 'false'"),
        ({"agent": "random", "model_config": None, "verifier": False}, "--no-verifier: is a setting of the planner"),
    ],
)
def test_a_bad_setting_is_refused(config, flags, cause):
    with pytest.raises(clawfleet.InputError, match=cause):
        HumanClawTask(replace(config, **flags))


def test_samples_grow_with_the_step_up_to_the_settings(config):
    samples = HumanClawTask(replace(config, history=20, images=5)).sample_requests()
    requests = [samples.planner(step) for step in (0, 3, 50)]
    assert [(len(prompt_input(prompt_of(r))["history"]), len(set(images_in(r)))) for r in requests] == [
        *((0, 1), (3, 4), (20, 5))
    ]
    assert len(images_in(samples.verifier)) == 5 and "final_action_name" in prompt_of(samples.verifier)
    assert HumanClawTask(replace(config, verifier=False)).sample_requests().verifier is None


def test_the_largest_request_has_every_row_at_its_limits(config):
    largest = HumanClawTask(replace(config, history=100, images=10)).largest_request()
    rows = prompt_input(prompt_of(largest))["history"]
    assert len(rows) == 99 and len(images_in(largest)) == 10
    assert {tuple(len(text) for text in list(row.values())[1:]) for row in rows} == {(220, 220, 160, 180, 80, 240)}
    png = images_in(largest)[0]
    assert PIL.Image.open(io.BytesIO(png)).size == (448, 448) and 150_000 < len(png) < 350_000
    assert len(images_in(HumanClawTask(replace(config, images=10, max_steps=2)).largest_request())) == 2


def test_several_images_are_refused_if_the_releases_prompts_cannot_explain_them(config, tmp_path):
    plan = HumanClawTask(replace(config, images=2))
    plan.prompts = made_up_prompts(tmp_path / "whole")
    plan.check_wording()
    plan.prompts = made_up_prompts(tmp_path / "drifted", "{action.skill} {input_obj}", "{action.skill}")
    with pytest.raises(clawfleet.InputError, match="--images: the release's prompts no longer show their input"):
        plan.check_wording()
