"""What makes a model the same one, on a resume. Its credentials do not, and are written nowhere."""

import gzip
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import clawfleet
from clawfleet.driver.resume import manifest_for
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from tests.commands import invoke
from tests.driver.support import cut, model_file
from tests.driver.sweeps import write_model, write_sweep

STORED = Path(__file__).parents[1] / "stored" / "v3"


def credentials(mark):
    """Made-up ones, each of which holds `mark`."""
    body = {"fallbacks": [{"api_key": f"{mark}-1"}], "hf_token": f"{mark}-2", "aws_access_key_id": f"{mark}-3"}
    return {"api_key": f"{mark}-0", "extra_body": body | {"user": f"{mark}-0"}}


def files_holding(text, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [p for p in files if text.encode() in (gzip.decompress if p.suffix == ".gz" else bytes)(p.read_bytes())]


def test_no_credential_reaches_a_sweeps_folder_its_cache_its_report_or_the_terminal(tmp_path):
    with MockServer(MockSettings(reported_model="m for made-up-0 and made-up-2", revoke_after=3)) as server:
        url = f"{server.base_url}?key=made-up-4"
        write_model(tmp_path, "m", server, base_url=url, **credentials("made-up"))
        swept = invoke("sweep", write_sweep(tmp_path, "m", 'cache = "out/cache"', steps=1), "--concurrency", 1)
    reported = invoke("report", tmp_path / "out", "--output", tmp_path / "out" / "report")
    assert (swept.exit_code, reported.exit_code) == (1, 0) and "401" in swept.output
    assert files_holding("m for *** and ***", tmp_path / "out" / "cache")
    assert "made-up" not in swept.output + reported.output and not files_holding("made-up", tmp_path / "out")


@pytest.fixture
def stored(tmp_path):
    """The config that resumes a stored run, but for its model."""
    output = shutil.copytree(STORED, tmp_path / "run")
    images = json.loads((output / "run.json").read_bytes())["settings"]["images"]
    return clawfleet.RunConfig(
        output=output, episodes="builtin:1", max_steps=2, images=images, serial=True, resume=True
    )


def test_a_stored_run_that_holds_credentials_resumes_and_is_rid_of_them(stored, tmp_path):
    manifest = json.loads((stored.output / "run.json").read_bytes())
    manifest["settings"]["model"]["extra_body"] = credentials("made-up")["extra_body"]
    (stored.output / "run.json").write_text(json.dumps(manifest))
    cut(stored.output, 4)
    with MockServer(MockSettings()) as server:
        fields = credentials("made-up")
        fields["extra_body"]["hf_token"] = "made-up-anew"
        assert clawfleet.run(replace(stored, model_config=model_file(tmp_path, server.base_url, **fields))).complete
    assert not files_holding("made-up", stored.output)


@pytest.mark.parametrize("lost", ["journal", "house00_ep6_chair"])
def test_a_revision_may_not_be_named_once_a_call_has_been_answered(stored, tmp_path, lost):
    shutil.rmtree(stored.output / lost)
    config = replace(stored, model_config=model_file(tmp_path, "http://127.0.0.1:1/v1", revision="b"))
    with pytest.raises(clawfleet.InputError, match=r"model\.revision was None, now 'b'"):
        manifest_for(HumanClawTask(config))


def test_a_resume_keeps_to_the_revision_that_answered(tmp_path):
    with MockServer(MockSettings(revoke_after=0)) as server:

        def run(revision):
            model = model_file(tmp_path, server.base_url, revision=revision)
            flags = {"episodes": "builtin:1", "max_steps": 2, "serial": True, "resume": True}
            return clawfleet.run(clawfleet.RunConfig(output=tmp_path / "run", model_config=model, **flags))

        assert not run("misspelt").complete
        server.settings = MockSettings(revoke_after=server.counts["requests"] + 1)
        assert not run("a").complete and server.counts["replies"] == 1
        server.settings = MockSettings()
        with pytest.raises(clawfleet.InputError, match=r"model\.revision was 'a', now 'b'"):
            run("b")
        result = run("a")
    assert result.complete and not result.mixed
