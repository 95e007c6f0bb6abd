"""Lost and damaged files, and a run's surroundings: each costs one episode at most."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

import clawfleet
from clawfleet.actors.in_process import InProcessFleet
from clawfleet.bench.chaos import results_in
from clawfleet.driver.status import read_status
from clawfleet.engine.ports import JobFailure
from clawfleet.engine.store import journal
from tests.commands import invoke
from tests.driver.scripted_server import ScriptedServer, completion
from tests.driver.support import CLI, cut, model_file, record_ends
from tests.test_stored import RUNS


@pytest.fixture
def copy(undisturbed, server, tmp_path):
    """The config that resumes a copy of the undisturbed run."""
    output, model = shutil.copytree(undisturbed.output, tmp_path / "run"), model_file(tmp_path, server.base_url)
    return clawfleet.RunConfig(output=output, model_config=model, resume=True, **undisturbed.flags)


def overwrite(path, at):
    data = path.read_bytes()
    path.write_bytes(data[:at] + b"x" * 64 + data[at + 64 :])


def assert_named_by_every_reader(output, name, undisturbed):
    assert name in clawfleet.load_run(output).damaged and name in read_status(output).damaged
    for command in ["metrics"], ["status"], ["compare", undisturbed.output]:
        assert name in invoke(*command, output).stdout.replace("\\", ""), command


def test_a_damaged_journal_is_set_aside_and_its_episode_goes_on_from_the_last_sound_record(copy, undisturbed, server):
    path = min(copy.output.glob("journal/*"))
    whole, ends = journal.read(path)[0], record_ends(path.read_bytes())
    cut(copy.output, len(ends) - 1)
    sound = journal.decode(path.read_bytes()[: ends[2]])[0]
    overwrite(path, ends[2] + 30)
    damaged = path.read_bytes()
    assert_named_by_every_reader(copy.output, f"journal/{path.name}", undisturbed)
    result = clawfleet.run(copy)
    assert result.complete and not result.damaged and results_in(copy.output) == undisturbed.files
    assert server.counts["requests"] == len(whole.calls) - len(sound.calls)
    assert [each.read_bytes() for each in copy.output.glob("damaged/*")] == [damaged]


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("step000_percept_mid_low.json", os.remove),
        ("trajectory_after.npz", lambda path: overwrite(path, 200)),
        ("metrics.json", lambda path: path.write_text('{"success": {"find_sr": "yes"}}')),
        ("health.json", lambda path: path.write_text("{")),
    ],
)
def test_any_file_of_a_rollout_is_named_and_rebuilt_with_no_call(copy, undisturbed, server, name, harm):
    harm(path := min(copy.output.glob(f"*/rollout_00/{name}")))
    assert_named_by_every_reader(copy.output, path.relative_to(copy.output).as_posix(), undisturbed)
    assert not clawfleet.run(copy).damaged and results_in(copy.output) == undisturbed.files
    assert not server.counts["requests"]


def test_a_finished_episode_is_run_again_only_when_its_folder_is_deleted_too(copy, undisturbed, server, caplog):
    (path := min(copy.output.glob("journal/*"))).unlink()
    result = clawfleet.run(copy)
    assert result.complete and result == clawfleet.load_run(copy.output) and f"journal/{path.name}" in result.damaged
    assert "delete its folder too" in caplog.text and not server.counts["requests"]
    shutil.rmtree(copy.output / path.name.partition(".")[0])
    assert clawfleet.run(copy).complete and server.counts["requests"] and results_in(copy.output) == undisturbed.files


@pytest.mark.parametrize("harm", [os.remove, lambda path: overwrite(path, 0)])
def test_a_lost_manifest_is_written_again_if_the_journals_match(copy, undisturbed, server, harm):
    kept = cut(copy.output, 4)
    harm(copy.output / "run.json")
    with pytest.raises(clawfleet.InputError, match=r"run\.json.*--resume"):
        read_status(copy.output) if harm is not os.remove else invoke("status", copy.output)
    for flags, words in ({"seed": 1}, "other settings"), ({"limit": 1}, "not among"), ({"resume": False}, "--resume"):
        with pytest.raises(clawfleet.InputError, match=words):
            clawfleet.run(replace(copy, **flags))
    assert clawfleet.run(copy).complete and results_in(copy.output) == undisturbed.files
    assert server.counts["requests"] == len(journal.read(min(copy.output.glob("journal/*")))[0].calls) - len(kept.calls)


def test_a_journal_that_is_too_old_to_be_matched_is_not_taken_on_trust(copy, tmp_path):
    output = shutil.copytree(RUNS[2], tmp_path / "old")
    (output / "run.json").unlink()
    with pytest.raises(clawfleet.InputError, match="too old"):
        clawfleet.run(replace(copy, output=output))


def test_an_episode_whose_host_dies_just_after_its_stop_is_scored(tmp_path, monkeypatch):
    run_job, results = InProcessFleet.run_job, []

    async def die_once(self, job, simulator):
        results.append(await run_job(self, job, simulator))
        return JobFailure("the episode host died", lost="episode host") if len(results) == 1 else results[-1]

    monkeypatch.setattr(InProcessFleet, "run_job", die_once)
    with ScriptedServer(lambda *_: completion('{"action_name": "Stop", "verdict": "accept"}')) as server:
        result = server.run(tmp_path, episodes="builtin:1")
    assert result.complete and (len(results), len(server.bodies), result.health["steps"]) == (2, 2, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /proc")
def test_a_run_keeps_to_its_folder_when_that_is_renamed(tmp_path):
    def rename(number, _):
        if number == 2:
            (tmp_path / "run").rename(tmp_path / "moved")
            (tmp_path / "run" / "journal").mkdir(parents=True)
        return completion()

    with ScriptedServer(rename) as server:
        result = server.run(tmp_path, budget="1Mtokens", trace=True)
    assert [path.name for path in (tmp_path / "run").rglob("*")] == ["journal"]
    assert result.complete and result == clawfleet.load_run(tmp_path / "moved")


def test_a_run_outlives_the_reader_of_its_progress_and_prints_in_any_locale(tmp_path, server):
    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    flags = ["--model-config", model_file(tmp_path, server.base_url, model="modèle"), "--serial", "--max-steps", "1"]
    reading, writing = os.pipe()
    os.close(reading)
    for command in ["run", "--episodes", "builtin:1", *flags, "--output"], ["metrics"], ["status"]:
        done = subprocess.run([*CLI, *command, tmp_path / "run"], env=environment, stdout=-1, stderr=writing)
        assert done.returncode == 0 and b"mod\\xe8le" in done.stdout
    os.close(writing)


def test_the_result_of_an_agent_of_ones_own_equals_the_loaded_one(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import clawfleet\nclass Mine:\n    async def act(self, seen):\n        return clawfleet.Choice('Stop/Stand')\n"
    )
    flags = {"episodes": "builtin:1", "agent": f"{tmp_path}/mine.py:Mine", "serial": True}
    result = clawfleet.run(config := clawfleet.RunConfig(output=tmp_path / "run", **flags))
    assert result.complete and result == clawfleet.load_run(config.output)


def test_runs_side_by_side_show_every_recorded_difference(copy, undisturbed, tmp_path):
    manifest = json.loads((copy.output / "run.json").read_bytes())
    manifest["settings"]["model"]["max_tokens"] = 77
    manifest["launches"].insert(0, manifest["launches"][0] | {"renderers": ["another GPU"]})
    (copy.output / "run.json").write_text(json.dumps(manifest))
    shutil.copytree(undisturbed.output, tmp_path / "first")
    invoke("report", tmp_path / "first", copy.output, "--output", tmp_path / ".report")
    texts = [invoke(command, tmp_path).stdout for command in ("metrics", "compare")]
    for text in *texts, (tmp_path / ".report" / "index.html").read_text():
        assert all(word in text for word in ("Settings that differ", "model.max_tokens", "77", "another GPU"))
