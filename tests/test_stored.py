"""`tests/stored` has a run of each format version, as it was written. Add to it, and never rewrite it."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

import clawfleet
from clawfleet.driver.status import read_status
from clawfleet.engine.metrics.score import without_own_metrics
from clawfleet.engine.store import journal
from clawfleet.engine.store.cache import CacheStore
from clawfleet.engine.vlm.messages import Image, RequestContext, RequestInfo
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.react.config import ReactConfig
from tests.driver.support import cut, logs_in, model_file

RUNS = sorted(Path(__file__).with_name("stored").iterdir())
BUNDLED_RUNS = [run for run in RUNS if run.name != "v4"]  # its weights, with a declared skill, are not kept


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: path.name)
def test_a_stored_run_opens_and_its_journal_alone_gives_its_scores(stored, tmp_path):
    summary = json.loads((stored / "metrics_summary.json").read_bytes())
    whole = clawfleet.load_run(stored)
    assert (
        whole.complete
        and without_own_metrics(whole.summary) == without_own_metrics(summary)
        and whole.health["calls"]
        and whole.timing
    )

    shutil.copy(stored / "run.json", tmp_path)
    shutil.copytree(stored / "journal", tmp_path / "journal")
    bare = clawfleet.load_run(tmp_path)
    assert bare.complete and bare.health == whole.health
    for section, figures in summary.items():
        if isinstance(figures, dict):
            for name, figure in figures.items():
                assert bare.summary[section][name] == pytest.approx(figure)


@pytest.mark.parametrize("stored", BUNDLED_RUNS, ids=lambda path: path.name)
def test_a_stored_run_resumes_after_its_first_move_and_keeps_it(stored, tmp_path):
    output = shutil.copytree(stored, tmp_path / "run")
    settings = json.loads((output / "run.json").read_bytes())["settings"]
    before = cut(output, 4)
    with MockServer(MockSettings()) as server:
        model = model_file(tmp_path, server.base_url, **{k: settings["model"][k] for k in ("model", "response_format")})
        flags = {"episodes": "builtin:1", "max_steps": 2, "images": settings.get("images", 1), "serial": True}
        assert clawfleet.run(clawfleet.RunConfig(output=output, model_config=model, resume=True, **flags)).complete
    (after,) = logs_in(output)
    assert len(before.moves) == 1 and after.moves[0].chunk.tobytes() == before.moves[0].chunk.tobytes()
    assert server.counts["requests"] == len(after.calls) - len(before.calls) > 0


def test_a_stored_cache_still_answers(tmp_path):
    cache = CacheStore(
        shutil.copytree(Path(__file__).with_name("stored_cache") / "v1", tmp_path / "cache"), {"seed": 0}
    )
    context = RequestContext(episode="house00_ep6_chair", step=1, stage="verifier", attempt=2)
    reply = cache.get(RequestInfo.of(("Where next?", Image(b"ego image")), context))
    assert (reply.text, reply.usage["prompt_tokens"], reply.reused) == ('{"verdict": "accept"}', 259, True)


@pytest.mark.parametrize("read", [clawfleet.load_run, read_status])
@pytest.mark.parametrize("name", ["run.json", "health.json", "journal"])
def test_a_file_from_a_newer_clawfleet_is_refused_by_name(tmp_path, read, name):
    output = shutil.copytree(RUNS[-1], tmp_path / "run")
    (path,) = output.rglob(name)
    if name == "journal":
        cut(output, 4)
        journal.append(next(path.iterdir()), gzip.compress(b'{"version": 99, "record": "call"}\n', mtime=0))
    else:
        path.write_text(json.dumps(json.loads(path.read_bytes()) | {"version": 99}))
    with pytest.raises(clawfleet.InputError, match=f"{path}.*: version: 99"):
        read(output)


def test_a_stored_react_run_opens_and_is_extended_with_its_answer_kept(server, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("stored_react") / "v3", tmp_path / "react")
    stored = clawfleet.load_run(folder / "run")
    assert stored.complete and stored.task == "react" and stored.health["calls"] == 1

    model = model_file(tmp_path, server.base_url, model="simulated", response_format={"type": "json_object"})
    flags = {"scenes": folder / "scenes", "execute": True, "serial": True, "resume": True, "extend": True}
    extended = clawfleet.run(ReactConfig(output=folder / "run", model_config=model, **flags))
    assert len(extended.episodes) == 2 and stored.episodes.items() <= extended.episodes.items()
    assert server.counts["requests"] == 1


def test_a_stored_run_of_the_tools_agent_resumes_its_conversation(server, tmp_path):
    output = shutil.copytree(Path(__file__).with_name("stored_tools") / "v5", tmp_path / "run")
    assert clawfleet.load_run(output).protocol == "native-actions-v2"
    before = cut(output, 3)
    model = model_file(tmp_path, server.base_url, model="simulated", response_format={"type": "json_object"})
    flags = {"agent": "tools", "episodes": "builtin:1", "max_steps": 2, "serial": True, "resume": True}
    assert clawfleet.run(clawfleet.RunConfig(output=output, model_config=model, **flags)).complete
    (after,) = logs_in(output)
    assert len(before.moves) == 1 and after.calls[0] == before.calls[0]
    assert server.counts["requests"] == len(after.calls) - 1 > 0
