import json
import shutil
from types import SimpleNamespace

import pytest

import clawfleet
from clawfleet.cli.results import write_report
from clawfleet.mock import replies
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.driver.support import cut, model_file

NAME = '=1+1</title><img src=x onerror="hit=1">&amp; #?%'
TEXT = (
    '</script><script>hit=1</script><img src=x onerror="hit=1"><!-- ");hit=1;// {{ 7*7 }} ${hit=1} &lt; \\ '
    "\u2028\u202e\ud7ff 沙发 🛋 " + "w" * 400
)
PLAN = {"visible_state": TEXT, "mid_level_goal": {"deep": [TEXT]}, "__proto__": {TEXT: 1}, "action_id": 0}


@pytest.fixture(scope="session")
def markup_report(undisturbed, tmp_path_factory):
    """The report on a model whose name and replies hold markup, an ordinary run, and one that was killed."""
    folder = tmp_path_factory.mktemp("a report #1")
    plan = json.dumps(PLAN | {"action_name": "Walk<forward><fast>", "low_level_action_reasoning": "x" * 20_050})
    plan = plan.replace('"action_id"', '"mid_level_progress_analysis": "\\ud800", "n": NaN, "action_id"')
    replace = {"verdict": "replace", "reason": TEXT, "final_action_id": 2, "final_action_name": "Turn<left><30>"}
    reviews = [f"<b>{TEXT}", json.dumps(replace)]

    def answer(prompt, *_):
        if "final_action_name" not in prompt:
            return plan
        return reviews.pop(0) if reviews else '{"verdict": "accept"}'

    with pytest.MonkeyPatch.context() as patch, MockServer(MockSettings()) as server:
        patch.setattr(replies, "answer", answer)
        price = {"input": 1.0, "output": 2.0}
        model = model_file(folder, server.base_url, model=NAME, max_tokens=30_000, price=price)
        flags = undisturbed.flags | {"episodes": "builtin:1", "max_steps": 6}
        assert clawfleet.run(clawfleet.RunConfig(output=folder / "runs" / "a", model_config=model, **flags)).complete
    shutil.copytree(undisturbed.output, folder / "runs" / "b")
    killed = shutil.copytree(undisturbed.output, folder / "runs" / "c")
    log = cut(killed, 5)
    manifest = json.loads((killed / "run.json").read_bytes())
    manifest["settings"]["model"]["model"] = "killed"
    manifest["unfinished"] = {log.start.episode.key: TEXT}
    (killed / "run.json").write_text(json.dumps(manifest))
    index = write_report([folder / "runs"])
    return SimpleNamespace(runs=folder / "runs", index=index, name=NAME, text=TEXT, killed=log)
