import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

import clawfleet
from clawfleet.engine.tasks.split import SELECTOR_FIELDS, TrainingEpisodes
from clawfleet.engine.vlm.checks import CheckedClient
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.analysis.export.support import planner_reply
from tests.driver.support import model_file


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Small runs of three agents, with every request that each model really got. Do not change their folders.

    The oracle has two episodes, and time to finish only the first.
    """
    folder, found = tmp_path_factory.mktemp("export"), {}
    (prompts := folder / "prompts").mkdir()
    (prompts / "goal.jinja").write_text("Please go to the {{ target }}.")
    near, far = TrainingEpisodes()[7], TrainingEpisodes()[8]
    rows = [{field: getattr(episode, field) for field in SELECTOR_FIELDS} for episode in (near, far)]
    (folder / "list.json").write_text(json.dumps({"episodes": rows}))
    ask = CheckedClient.ask

    async def recording_ask(self, request, context):
        reply = await ask(self, request, context)
        reply = replace(reply, text=planner_reply(context)) if name == "planner" else reply
        asked.append(SimpleNamespace(context=context, request=request, reply=reply))
        return reply

    with MockServer(MockSettings()) as server, pytest.MonkeyPatch.context() as patch:
        patch.setattr(CheckedClient, "ask", recording_ask)
        model = model_file(folder, server.base_url, attempt_backoff_s=0)
        with_model = {"model_config": model, "episodes": "builtin:1", "prompts": prompts, "images": 2, "max_steps": 4}
        for name, flags in {
            "planner": with_model | {"observe": "depth,proprioception,collisions", "camera_fov": 70},
            "tools": with_model | {"agent": "tools", "seed": 3},
            "oracle": {"agent": "oracle", "episodes": folder / "list.json", "max_steps": 9},
        }.items():
            asked = []
            result = clawfleet.run(clawfleet.RunConfig(output=folder / name, serial=True, camera_size="96x64", **flags))
            assert result.complete, result.cause
            found[name] = SimpleNamespace(output=result.output, result=result, asked=asked)
    (prompts / "goal.jinja").unlink()  # an export must not need it
    return SimpleNamespace(folder=folder, **found)
