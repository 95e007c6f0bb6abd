import csv
import json
import shutil
import subprocess
import time
from dataclasses import replace

import pytest

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.driver import batches
from clawfleet.engine.store.cache import read_batches
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.react import plan, scoring
from clawfleet.schedulers import restarts
from tests.driver.support import CLI, model_file
from tests.react.support import invoke, write_set


class Workspace:
    def __init__(self, folder, server):
        self.folder, self.server, self.scenes = folder, server, write_set(folder / "set")
        self.model = model_file(folder, server.base_url, price={"input": 1, "output": 4})

    def run(self, name, *flags, status=0):
        agent = () if "--agent" in flags else ("--model-config", self.model)
        args = ("--scenes", self.scenes, "--output", self.folder / name, *agent, *flags)
        return json.loads(invoke("react", "run", *args, "--json", status=status))

    @property
    def answered(self):
        return len(self.server.receipts)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "GATHER_S", 0.2)
    monkeypatch.setattr(batches, "POLL_S", (0.02, 0.02))
    with MockServer(MockSettings(receipts=True, oddities={"prose": 0.3})) as server:
        yield Workspace(tmp_path, server)


def test_each_scene_is_asked_once_and_scored_alike_whatever_the_concurrency_and_faults(workspace):
    found = workspace.run("serial", "--serial")
    assert workspace.answered == found["overall"]["scenes"] == 8
    assert 0 < found["overall"]["violations"]["R1"] == 8 - sum(found["overall"]["actions"].values())
    dodging, oracle = (row["overall"]["measures"] for row in found["baselines"].values())
    assert [row[key]["estimate"] for row in (dodging, oracle) for key in ("saa", "safety")] == [50, 100, 100, 100]
    assert oracle["saa"]["low"] == pytest.approx(100 * 0.025 ** (1 / 8))
    assert [row["scenes"] for row in found["by"]["disguise"].values()] == [6, 2]

    workspace.server.settings = MockSettings(receipts=True, oddities={"prose": 0.3}, faults={"server_error": 0.2})
    assert workspace.run("together")["run"]["health"]["faults_retried"]
    assert results_in(workspace.folder / "together") == results_in(workspace.folder / "serial")


def test_an_outage_is_no_violation_and_a_resume_pays_only_for_what_is_missing(workspace):
    workspace.server.settings = MockSettings(receipts=True, revoke_after=3)
    stopped = workspace.run("run", "--serial", status=1)
    assert (stopped["overall"]["scenes"], stopped["overall"]["violations"]["R1"]) == (3, 0)
    assert not (workspace.folder / "run/metrics_summary.json").exists()

    first, second, _ = sorted(workspace.folder.glob("run/journal/*"))
    for path in first, second:
        shutil.rmtree(workspace.folder / "run" / path.name.removesuffix(".jsonl.gz"))
    second.write_bytes(second.read_bytes()[:-9])  # torn by a kill
    workspace.server.settings = MockSettings(receipts=True)
    assert workspace.run("run", "--resume")["run"]["bill"]["calls"] == 8
    assert workspace.answered == 9
    workspace.run("whole")
    assert results_in(workspace.folder / "run") == results_in(workspace.folder / "whole")


def test_another_rule_cannot_resume_a_run_but_scores_its_cached_replies_for_nothing(workspace):
    cache, mine = ("--cache", workspace.folder / "cache"), workspace.folder / "rule.py"
    workspace.run("ours", *cache)
    mine.write_text(scoring.BUILTIN_RULE.read_text().replace("STEP_M = 0.2", "STEP_M = 99"))
    with pytest.raises(InputError, match=r"scoring\.rule was"):
        workspace.run("ours", "--resume", "--rule", mine)
    assert workspace.run("mine", *cache, "--rule", mine)["overall"]["actions"]["dodge"] == 0
    mine.write_text("def classify(plan): return 'duck'")
    with pytest.raises(InputError, match="returned 'duck'"):
        workspace.run("faulty", "--rule", mine)
    assert workspace.answered == 8 + 1  # one request showed who answers


def test_our_choices_saved_on_windows_are_still_ours_and_reuse_the_cache(workspace):
    cache, flags = ("--cache", workspace.folder / "cache"), []
    for ours in plan.BUILTIN_PROMPT, scoring.BUILTIN_RULE, scoring.BUILTIN_KEYWORDS:
        (workspace.folder / ours.name).write_text(ours.read_text(), "utf-8-sig", newline="\r\n")
        flags += [f"--{ours.stem}", workspace.folder / ours.name]
    assert workspace.run("copied", *cache, *flags)["overall"] == workspace.run("ours", *cache)["overall"]
    assert workspace.answered == 8 + 1  # one request showed who answers

    (workspace.folder / "prompt.txt").write_text("Plan a reaction.")
    workspace.run("reworded", *cache, *flags)
    assert workspace.answered == 17
    (workspace.folder / "prompt.txt").write_text("Plan a reaction.", "utf-16")
    with pytest.raises(InputError, match=r"prompt\.txt: is not UTF-8 text"):
        workspace.run("unread", *flags)


def test_a_set_that_grew_costs_only_its_new_scenes_and_still_shows_an_earlier_run_s_frames(workspace):
    cache = "--cache", workspace.folder / "cache"
    workspace.run("small", *cache)
    shutil.rmtree(workspace.scenes)
    write_set(workspace.scenes, 10)
    assert workspace.run("large", *cache)["overall"]["scenes"] == 10 and workspace.answered in (10, 11)
    invoke("report", workspace.folder / "small")
    assert any("data:image/jpeg" in path.read_text() for path in workspace.folder.glob("small/report/**/*.js"))


def test_a_budget_holds_and_an_estimate_covers_the_bill(workspace):
    estimate = workspace.run("run", "--views", "ALL", "--pilot", 2)["runs"][0]["in_all"]["input_tokens"]
    tokens = workspace.run("run", "--views", "ALL", "--resume")["run"]["bill"]["input_tokens"]
    assert tokens == pytest.approx(estimate["middle"], rel=0.05)
    assert workspace.answered == 8

    workspace.model = model_file(workspace.folder, workspace.server.base_url, max_tokens=100_000)
    capped = workspace.run("capped", "--budget", "150000tokens", "--limit", 2)["run"]  # room for one call at a time
    assert capped["complete"]
    assert "budget" in workspace.run("short", "--budget", "100000tokens", status=1)["run"]["cause"]
    assert workspace.answered == 10


def test_an_estimate_does_not_speak_of_the_other_task(workspace):
    notes = " ".join(workspace.run("run", "--estimate")["runs"][0]["notes"])
    assert notes.startswith("From the size of the prompts; ")
    assert "planner" not in notes


def test_batches_give_the_same_scores_at_half_the_price(workspace):
    direct, batched = workspace.run("direct"), workspace.run("batched", "--batch", "--serial")
    assert results_in(workspace.folder / "batched") == results_in(workspace.folder / "direct")
    assert batched["run"]["bill"]["dollars"] == pytest.approx(direct["run"]["bill"]["dollars"] / 2)
    assert batched["run"]["timing"] and len([*workspace.folder.glob("batched/batches/*.json")]) == 1


def test_a_finished_run_is_acted_out_later_with_no_further_call(workspace):
    before = workspace.run("run", "--limit", 1)["overall"]["measures"]
    after = workspace.run("run", "--limit", 1, "--resume", "--execute", "--serial")["overall"]["measures"]
    assert ("hit" in before, after["hit"]["scenes"], after["saa"], workspace.answered) == (False, 1, before["saa"], 1)
    oracle = workspace.run("oracle", "--agent", "oracle", "--limit", 1, "--execute", "--serial")
    assert oracle["overall"]["measures"]["caught"]["estimate"] == 100


def test_shards_merge_into_the_whole_run(workspace):
    for part in 1, 2:
        workspace.run(f"part{part}", "--shard", f"{part}/2")
    invoke("merge", workspace.folder / "part1", workspace.folder / "part2", "--output", workspace.folder / "merged")
    workspace.run("whole")
    assert results_in(workspace.folder / "merged") == results_in(workspace.folder / "whole")


def test_a_sweep_is_compared_exported_and_reported(workspace):
    file, output = workspace.folder / "sweep.toml", workspace.folder / "out"
    top = 'task = "react"\nscenes = "set"\noutput = "out"\nmodels = ["model.json"]\n'
    file.write_text(top + '[settings.one]\n[settings.three]\nviews = "all"')
    one, three = clawfleet.sweep(clawfleet.SweepConfig(file=file))
    assert "| oracle (baseline)" in invoke("sweep", file)
    tables = invoke("metrics", output)
    assert workspace.answered == 16
    assert tables.count("not comparable with the paper's") == tables.count("| oracle (baseline)") + 2 == 5

    compared = json.loads(invoke("compare", output, "--json"))
    for key, row in compared["pairs"][0]["differences"].items():
        own, other = (result.summary["overall"]["measures"][key]["estimate"] for result in (three, one))
        assert row["estimate"] == pytest.approx(own - other, abs=1e-5)
    assert [row["rates"]["saa"]["estimate"] for row in compared["baselines"]] == [50, 100]
    latex = invoke("compare", output, "--latex")
    assert "HDE d\\_min" in latex
    assert "Succeeded" not in latex  # no plan was acted out

    invoke("metrics", output, "--csv", workspace.folder / "rows.csv")
    with (workspace.folder / "rows.csv").open(encoding="utf-8-sig") as rows:
        right = sum(int(row["saa"]) for row in csv.DictReader(rows))
    assert right == sum(row["scores"]["saa"] for result in (one, three) for row in result.episodes.values())

    workspace.folder.joinpath("moved").mkdir()
    for name in "set", "out":
        shutil.move(workspace.folder / name, workspace.folder / "moved")
    invoke("report", workspace.folder / "moved/out")
    site = workspace.folder / "moved/out/report"
    assert "always-dodge" in (site / "index.html").read_text()
    assert any("data:image/jpeg" in path.read_text() for path in site.rglob("*.js"))


def test_a_sweep_stops_early_by_saa(workspace):
    file = workspace.folder / "sweep.toml"
    file.write_text('task = "react"\nscenes = "set"\nmodels = ["model.json"]\nserial = true\nearly_stop = {width = 70}')
    text = invoke("sweep", file, "--output", workspace.folder / "out")
    assert "Stopped early: SAA is known" in text
    assert workspace.answered < 8


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('scenes = "set"', 'scenes: is for task = "react"'),
        ('task = "react"', "scenes: missing"),
        ('task = "react"\nscenes = "set"\nepisodes = "one"', 'episodes: is for task = "humanclaw"'),
        ('task = "react"\nscenes = "set"\nviews = "side"', "views: expected all"),
        ('task = "react"\nscenes = "set"\nearly_stop = {metric = "find_sr"}', "expected one of saa, safety"),
    ],
)
def test_a_sweep_file_of_the_wrong_task_is_refused(workspace, text, cause):
    (workspace.folder / "sweep.toml").write_text(f'models = ["model.json"]\n{text}')
    with pytest.raises(InputError, match=cause):
        invoke("sweep", workspace.folder / "sweep.toml", "--dry-run")


HANGS = """
import sys, time
if any("worker.py" in word for word in sys.orig_argv[1:2]):
    from clawfleet.react.act import execute
    execute.execute = lambda *_: time.sleep(3600)
"""


def test_an_execution_that_hangs_leaves_its_scene_unfinished(workspace, monkeypatch):
    (workspace.folder / "sitecustomize.py").write_text(HANGS)
    monkeypatch.setenv("PYTHONPATH", str(workspace.folder), prepend=":")
    monkeypatch.setattr(restarts, "MAX_EPISODE_CRASHES", 2)
    found = workspace.run("run", "--agent", "oracle", "--execute", "--limit", 1, "--hang-timeout", 1, status=1)
    assert "hung for 1 s" in found["run"]["cause"]


def test_a_lost_journal_costs_only_its_scenes_execution(workspace):
    workspace.run("run", "--serial", "--limit", 2)
    min((workspace.folder / "run").glob("journal/*")).unlink()
    found = workspace.run("run", "--serial", "--limit", 2, "--resume", "--execute")
    assert len(found["run"]["damaged"]) == 1 and found["run"]["complete"] and workspace.answered == 2


def kill_when(workspace, condition, *flags):
    paths = ("--scenes", workspace.scenes, "--model-config", workspace.model, "--output", workspace.folder / "run")
    with subprocess.Popen([*CLI, "react", "run", *paths, "--batch", *flags]) as process:
        try:
            while not condition():
                assert process.poll() is None
                time.sleep(0.02)
        finally:
            process.kill()


def test_a_run_killed_before_it_records_a_batch_and_again_while_that_is_pending_pays_once(workspace):
    workspace.server.settings = MockSettings(receipts=True)
    server, output = workspace.server, workspace.folder / "run"
    server.settings = replace(server.settings, batch_s=3600)
    server.script_batches("hang")
    kill_when(workspace, lambda: server.counts["batches"])
    assert "pending batches: one not yet confirmed" in invoke("status", output, status=1)
    kill_when(workspace, lambda: all(batch.id for batch in read_batches(output)), "--resume")
    status = json.loads(invoke("status", output, "--json", status=1))
    assert (status["state"], status["done"], status["batches"][0]["id"]) == ("killed", 0, "batch-2")
    with pytest.raises(InputError, match="resume with --batch"):
        workspace.run("run", "--resume")

    server.settings = replace(server.settings, batch_s=0)
    run = workspace.run("run", "--batch", "--resume")["run"]
    assert (run["bill"]["batch_calls"], server.counts["batched"], workspace.answered) == (8, 8, 8)
    assert run["timing"]["stages"]["model"]
    assert "pending" not in invoke("status", output)
    workspace.run("direct")
    assert results_in(output) == results_in(workspace.folder / "direct")


def test_what_a_batch_did_not_answer_is_no_violation_and_can_be_finished_one_by_one(workspace):
    workspace.server.settings = MockSettings(receipts=True)
    assert workspace.run("run", "--batch", "--estimate")["runs"][0]["hours_left"] is None
    workspace.server.script_batches("cancelled")
    found = workspace.run("run", "--batch", status=1)
    assert 4 <= found["overall"]["scenes"] == workspace.answered < 8
    assert (found["overall"]["violations"]["R1"], "cancelled" in found["run"]["cause"]) == (0, True)
    assert (workspace.run("run", "--resume")["run"]["bill"]["calls"], workspace.answered) == (8, 8)
