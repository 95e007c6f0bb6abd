import csv
import json
import shutil

import pytest

import clawfleet
from clawfleet.bench.chaos import results_in
from clawfleet.driver import batches
from clawfleet.errors import InputError
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.react import plan, scoring
from clawfleet.schedulers import restarts
from tests import commands
from tests.driver.support import model_file
from tests.react.sets import write_set


def invoke(*args, status=0):
    result = commands.invoke(*args)
    assert result.exit_code == status, result.output
    return result.stdout


class Bench:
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
def bench(tmp_path):
    with MockServer(MockSettings(receipts=True, oddities={"prose": 0.3})) as server:
        yield Bench(tmp_path, server)


def test_each_scene_is_asked_once_and_scored_alike_whatever_the_concurrency_and_faults(bench):
    found = bench.run("serial", "--serial")
    assert bench.answered == found["overall"]["scenes"] == 8
    assert 0 < found["overall"]["violations"]["R1"] == 8 - sum(found["overall"]["actions"].values())
    dodging, oracle = (row["overall"]["measures"] for row in found["baselines"].values())
    assert [row[key]["estimate"] for row in (dodging, oracle) for key in ("saa", "safety")] == [50, 100, 100, 100]
    assert oracle["saa"]["low"] == pytest.approx(100 * 0.025 ** (1 / 8))
    assert [row["scenes"] for row in found["by"]["disguise"].values()] == [6, 2]

    bench.server.settings = MockSettings(receipts=True, oddities={"prose": 0.3}, faults={"server_error": 0.2})
    assert bench.run("together")["run"]["health"]["faults_retried"]
    assert results_in(bench.folder / "together") == results_in(bench.folder / "serial")


def test_an_outage_is_no_violation_and_a_resume_pays_only_for_what_is_missing(bench):
    bench.server.settings = MockSettings(receipts=True, revoke_after=3)
    stopped = bench.run("run", "--serial", status=1)
    assert (stopped["overall"]["scenes"], stopped["overall"]["violations"]["R1"]) == (3, 0)
    assert not (bench.folder / "run/metrics_summary.json").exists()

    first, second, _ = sorted(bench.folder.glob("run/journal/*"))
    for path in first, second:
        shutil.rmtree(bench.folder / "run" / path.name.removesuffix(".jsonl.gz"))
    second.write_bytes(second.read_bytes()[:-9])  # torn by a kill
    bench.server.settings = MockSettings(receipts=True)
    assert bench.run("run", "--resume")["run"]["bill"]["calls"] == 8
    assert bench.answered == 9
    bench.run("whole")
    assert results_in(bench.folder / "run") == results_in(bench.folder / "whole")


def test_another_rule_cannot_resume_a_run_but_scores_its_cached_replies_for_nothing(bench):
    cache, mine = ("--cache", bench.folder / "cache"), bench.folder / "rule.py"
    bench.run("ours", *cache)
    mine.write_text(scoring.BUILTIN_RULE.read_text().replace("STEP_M = 0.2", "STEP_M = 99"))
    with pytest.raises(InputError, match=r"scoring\.rule was"):
        bench.run("ours", "--resume", "--rule", mine)
    assert bench.run("mine", *cache, "--rule", mine)["overall"]["actions"]["dodge"] == 0
    mine.write_text("def classify(plan): return 'duck'")
    with pytest.raises(InputError, match="returned 'duck'"):
        bench.run("faulty", "--rule", mine)
    assert bench.answered == 8 + 1  # one request showed who answers


def test_our_choices_saved_on_windows_are_still_ours_and_reuse_the_cache(bench):
    cache, flags = ("--cache", bench.folder / "cache"), []
    for name, ours in {
        "prompt": plan.BUILTIN_PROMPT,
        "rule": scoring.BUILTIN_RULE,
        "keywords": scoring.BUILTIN_KEYWORDS,
    }.items():
        (bench.folder / ours.name).write_text(ours.read_text(), "utf-8-sig", newline="\r\n")
        flags += [f"--{name}", bench.folder / ours.name]
    assert bench.run("copied", *cache, *flags)["overall"] == bench.run("ours", *cache)["overall"]
    assert bench.answered == 8 + 1  # one request showed who answers

    (bench.folder / "prompt.txt").write_text("Plan a reaction.")
    bench.run("reworded", *cache, *flags)
    assert bench.answered == 17
    (bench.folder / "prompt.txt").write_text("Plan a reaction.", "utf-16")
    with pytest.raises(InputError, match=r"prompt\.txt: is not UTF-8 text"):
        bench.run("unread", *flags)


def test_a_set_that_grew_costs_only_its_new_scenes_and_still_shows_an_earlier_run_s_frames(bench):
    cache = "--cache", bench.folder / "cache"
    bench.run("small", *cache)
    shutil.rmtree(bench.scenes)
    write_set(bench.scenes, 10)
    assert bench.run("large", *cache)["overall"]["scenes"] == 10 and bench.answered in (10, 11)
    invoke("report", bench.folder / "small")
    assert any("data:image/jpeg" in path.read_text() for path in bench.folder.glob("small/report/**/*.js"))


def test_a_budget_holds_and_an_estimate_covers_the_bill(bench):
    estimate = bench.run("run", "--views", "ALL", "--pilot", 2)["runs"][0]["in_all"]["input_tokens"]
    tokens = bench.run("run", "--views", "ALL", "--resume")["run"]["bill"]["input_tokens"]
    assert tokens == pytest.approx(estimate["middle"], rel=0.05)
    assert bench.answered == 8

    bench.model = model_file(bench.folder, bench.server.base_url, max_tokens=100_000)
    capped = bench.run("capped", "--budget", "150000tokens", "--limit", 2)["run"]  # room for one call at a time
    assert capped["complete"]
    assert "budget" in bench.run("short", "--budget", "100000tokens", status=1)["run"]["cause"]
    assert bench.answered == 10


def test_an_estimate_does_not_speak_of_the_other_task(bench):
    notes = " ".join(bench.run("run", "--estimate")["runs"][0]["notes"])
    assert notes.startswith("From the size of the prompts; ")
    assert "planner" not in notes


def test_batches_give_the_same_scores_at_half_the_price(bench, monkeypatch):
    monkeypatch.setattr(batches, "GATHER_S", 0.2)
    monkeypatch.setattr(batches, "POLL_S", (0.02, 0.02))
    direct, batched = bench.run("direct"), bench.run("batched", "--batch", "--serial")
    assert results_in(bench.folder / "batched") == results_in(bench.folder / "direct")
    assert batched["run"]["bill"]["dollars"] == pytest.approx(direct["run"]["bill"]["dollars"] / 2)
    assert batched["run"]["timing"] and len([*bench.folder.glob("batched/batches/*.json")]) == 1


def test_a_finished_run_is_acted_out_later_with_no_further_call(bench):
    before = bench.run("run", "--limit", 1)["overall"]["measures"]
    after = bench.run("run", "--limit", 1, "--resume", "--execute", "--serial")["overall"]["measures"]
    assert ("hit" in before, after["hit"]["scenes"], after["saa"], bench.answered) == (False, 1, before["saa"], 1)
    oracle = bench.run("oracle", "--agent", "oracle", "--limit", 1, "--execute", "--serial")
    assert oracle["overall"]["measures"]["caught"]["estimate"] == 100


def test_shards_merge_into_the_whole_run(bench):
    for part in 1, 2:
        bench.run(f"part{part}", "--shard", f"{part}/2")
    invoke("merge", bench.folder / "part1", bench.folder / "part2", "--output", bench.folder / "merged")
    bench.run("whole")
    assert results_in(bench.folder / "merged") == results_in(bench.folder / "whole")


def test_a_sweep_is_compared_exported_and_reported(bench):
    file, output = bench.folder / "sweep.toml", bench.folder / "out"
    top = 'task = "react"\nscenes = "set"\noutput = "out"\nmodels = ["model.json"]\n'
    file.write_text(top + '[settings.one]\n[settings.three]\nviews = "all"')
    one, three = clawfleet.sweep(clawfleet.SweepConfig(file=file))
    tables = invoke("sweep", file)
    assert bench.answered == 16
    assert tables.count("not comparable with the paper's") == tables.count("| oracle (baseline)") + 2 == 5

    compared = json.loads(invoke("compare", output, "--json"))
    for key, row in compared["pairs"][0]["differences"].items():
        own, other = (result.summary["overall"]["measures"][key]["estimate"] for result in (three, one))
        assert row["estimate"] == pytest.approx(own - other, abs=1e-5)
    assert [row["rates"]["saa"]["estimate"] for row in compared["baselines"]] == [50, 100]
    latex = invoke("compare", output, "--latex")
    assert "HDE d\\_min" in latex
    assert "Succeeded" not in latex  # no plan was acted out

    invoke("metrics", output, "--csv", bench.folder / "rows.csv")
    with (bench.folder / "rows.csv").open(encoding="utf-8-sig") as rows:
        right = sum(int(row["saa"]) for row in csv.DictReader(rows))
    assert right == sum(row["scores"]["saa"] for result in (one, three) for row in result.episodes.values())

    bench.folder.joinpath("moved").mkdir()
    for name in "set", "out":
        shutil.move(bench.folder / name, bench.folder / "moved")
    invoke("report", bench.folder / "moved/out")
    site = bench.folder / "moved/out/report"
    assert "always-dodge" in (site / "index.html").read_text()
    assert any("data:image/jpeg" in path.read_text() for path in site.rglob("*.js"))


def test_a_sweep_stops_early_by_saa(bench):
    file = bench.folder / "sweep.toml"
    file.write_text('task = "react"\nscenes = "set"\nmodels = ["model.json"]\nserial = true\nearly_stop = {width = 70}')
    text = invoke("sweep", file, "--output", bench.folder / "out")
    assert "Stopped early: SAA is known" in text
    assert bench.answered < 8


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
def test_a_sweep_file_of_the_wrong_task_is_refused(bench, text, cause):
    (bench.folder / "sweep.toml").write_text(f'models = ["model.json"]\n{text}')
    with pytest.raises(InputError, match=cause):
        invoke("sweep", bench.folder / "sweep.toml", "--dry-run")


HANGS = """
import sys, time
if any("worker.py" in word for word in sys.orig_argv[1:2]):
    from clawfleet.react.act import execute
    execute.execute = lambda *_: time.sleep(3600)
"""


def test_an_execution_that_hangs_leaves_its_scene_unfinished(bench, monkeypatch):
    (bench.folder / "sitecustomize.py").write_text(HANGS)
    monkeypatch.setenv("PYTHONPATH", str(bench.folder), prepend=":")
    monkeypatch.setattr(restarts, "MAX_EPISODE_CRASHES", 2)
    found = bench.run("run", "--agent", "oracle", "--execute", "--limit", 1, "--hang-timeout", 1, status=1)
    assert "hung for 1 s" in found["run"]["cause"]


def test_a_lost_journal_costs_only_its_scenes_execution(bench):
    bench.run("run", "--serial", "--limit", 2)
    min((bench.folder / "run").glob("journal/*")).unlink()
    found = bench.run("run", "--serial", "--limit", 2, "--resume", "--execute")
    assert len(found["run"]["damaged"]) == 1 and found["run"]["complete"] and bench.answered == 2
