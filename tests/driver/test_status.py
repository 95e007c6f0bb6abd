import fcntl
import json
import os
import shutil
import subprocess
import sys

import pytest

from clawfleet import InputError
from clawfleet.driver.status import find_runs, read_status
from clawfleet.engine.store import journal
from clawfleet.engine.store.journal import read_journal_progress
from clawfleet.utils import files
from clawfleet.utils.files import lock_folder
from tests.commands import invoke
from tests.driver.folders import edit_run, snapshot
from tests.driver.support import cut, record_ends


@pytest.fixture
def output(undisturbed, tmp_path):
    return shutil.copytree(undisturbed.output, tmp_path / "my run")


def status(folder):
    done = invoke("status", folder, "--json")
    return json.loads(done.stdout) | {"exit": done.exit_code}


def test_a_complete_run(undisturbed, output):
    for path in output.glob("journal/*"):
        os.utime(path, (0, 86400))
    found = status(output)
    assert [found[key] for key in ("state", "exit", "done", "begun", "not_begun")] == ["complete", 0, 2, 0, 0]
    assert (found["steps"], found["bill"]) == (undisturbed.result.health["steps"], undisturbed.result.bill)
    assert "last advanced: 1970-01-02T00:00:00+00:00, " in invoke("status", output).stdout


def test_fresh_starts_are_shown_only_if_there_were_any(output):
    assert "fresh starts" not in invoke("status", output).stdout
    (output / journal.ABANDONED_FOLDER).mkdir()
    shutil.copy(min(output.glob("journal/*")), output / journal.ABANDONED_FOLDER / "episode.1.jsonl.gz")
    assert "fresh starts: 1" in invoke("status", output).stdout and status(output.parent)["fresh_starts"] == 1


def test_a_killed_run_is_told_from_a_live_one_and_neither_is_touched(output, monkeypatch):
    log = cut(output, 5)
    torn, other = sorted(output.glob("journal/*"))
    journal.append(torn, other.read_bytes()[:100])
    other.unlink()
    shutil.rmtree(output / other.name.removesuffix(".jsonl.gz"))
    edit_run(output, lambda run: run.update(status="running"))
    with lock_folder(output, ""), monkeypatch.context() as patch:
        before = snapshot(output)
        for name in "flock", "lockf":
            patch.setattr(fcntl, name, lambda *_: pytest.fail("a lock was tried"))
        live = status(output)
        assert snapshot(output) == before
    killed = status(output)
    assert (live["state"], live["cause"], killed["state"]) == ("live", None, "killed")
    assert "--resume" in killed["next"] and "--resume" not in live["next"]
    for found in live, killed:
        assert [found[key] for key in ("exit", "done", "begun", "not_begun")] == [1, 0, 1, 1]
        assert found["steps"] == len(log.steps) > 0 and found["bill"]["calls"] == len(log.calls)


@pytest.mark.parametrize("lock", ["flock", "lockf"])  # NFS turns the first into the second
def test_the_lock_of_another_process_shows_until_it_is_killed(tmp_path, lock):
    code = f"import fcntl; file = open('.lock', 'w'); fcntl.{lock}(file, fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-S", "-c", code], cwd=tmp_path, **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(InputError, match="a run is starting there"):
            find_runs(tmp_path)
        with (tmp_path / ".lock").open("rb") as file:
            assert files._would_conflict(file.fileno()) or lock == "flock"
        holder.kill()
    assert not files.is_locked(tmp_path)
    with pytest.raises(InputError, match=r"no run\.json in it or below it"):
        find_runs(tmp_path)


def test_a_complete_run_that_has_lost_files_is_incomplete(output):
    shutil.rmtree(next(output.glob("*/rollout_00")))
    found = read_status(output)
    assert (found.state, found.done) == ("incomplete", 2) and "1 of its episodes have lost files" in found.cause


def test_a_journal_that_is_being_written_reaches_as_far_as_its_whole_records(output):
    path = min(output.glob("journal/*"))
    data = path.read_bytes()
    for end in {0, 3, *(end + more for end in record_ends(data) for more in (-9, -1, 0, 1, 8, 9, 40))}:
        path.write_bytes(data[:end])
        log, _ = journal.decode(data[:end])
        assert read_journal_progress(path, 3) == (log and (len(log.steps), log.finished))


def test_a_sweep_has_a_row_for_each_run(undisturbed, tmp_path):
    runs = [shutil.copytree(undisturbed.output, tmp_path / f"{model}/baseline/seed-0") for model in "ab"]
    cut(runs[1], 1)
    edit_run(runs[1], lambda run: run.update(status="interrupted", cause="a \x1b[2J cause"))
    found, text = status(tmp_path), invoke("status", tmp_path).stdout
    assert [run["state"] for run in found["runs"]] == ["complete", "interrupted"]
    assert [found[key] for key in ("state", "exit", "planned", "done", "begun")] == ["interrupted", 1, 4, 3, 1]
    assert found["bill"]["calls"] == sum(run["bill"]["calls"] for run in found["runs"])
    assert "b/baseline/seed-0: a  [2J cause" in text and "next: the same command continues the sweep" in text

    edit_run(runs[1], lambda run: run.update(status="incomplete", launches=[{"early_stop": {"reason": "behind"}}]))
    assert (status(tmp_path)["state"], status(tmp_path)["exit"]) == ("complete", 0)
    assert "stopped early" in invoke("status", tmp_path).stdout
