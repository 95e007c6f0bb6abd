"""The default analysis, on runs of a task that `analysis` has never heard of."""

import json

import pytest

import clawfleet
from clawfleet.analysis.early_stopping import EarlyStop, EarlyStopper
from clawfleet.analysis.results import TASK_ANALYSES
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import ANSWER_FILE, Outcome, rollout_path, write_folder
from clawfleet.engine.tasks.episode import Episode
from tests.commands import invoke
from tests.data import ROOT

EPISODES = [Episode.of_scene(f"maze{number}", "maze") for number in range(20)]


def metrics_of(number, solved):
    scores = {"Solved": number < solved, "progress": 0.5, "moves": number + solved, "last": "up", "bonus": None}
    return {"episode": {"size": 3}, "scores": scores}


@pytest.fixture
def run(tmp_path):
    def write(name, solved, finished=20):
        """The run solves the first `solved` episodes."""
        manifest, output = read_manifest(ROOT / "tests" / "stored" / "v3"), tmp_path / name
        manifest.settings = manifest.settings.model_copy(update={"task": "toy", "agent": name, "model": None})
        manifest.episodes, manifest.launches, manifest.status = EPISODES, [], "running"
        output.mkdir()
        manifest.write(output)
        for number, episode in enumerate(EPISODES[:finished]):
            outcome = Outcome(metrics_of(number, solved), {"steps": 1})
            write_folder(rollout_path(output, episode), outcome, {ANSWER_FILE: b"0"})
        return output

    return write


def test_flags_and_fractions_are_rates_and_other_numbers_are_means(run):
    result = clawfleet.load_run(run("a", solved=5))
    found = {key: (row["estimate"], row["unit"], row["scenes"]) for key, row in result.summary["scores"].items()}
    assert found == {"Solved": (25, "%", 20), "progress": (50, "%", 20), "moves": (14.5, "", 20)}
    assert result.complete and not result.damaged and result.task == "toy"


def test_a_folder_of_runs_gets_a_table_and_exported_rows(run, tmp_path):
    run("a", solved=5), run("b", solved=1, finished=1), run("c", solved=0, finished=0)
    done = invoke("metrics", tmp_path, "--csv", tmp_path / "rows.csv")
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()]
    assert done.exit_code == 1 and ["a", "20", "25.0%", "50.0%", "14.50"] in cells
    assert ["b (partial)", "1", "100.0%", "50.0%", "100.0%"] in cells and "^ From one scene" in done.stdout
    assert ["c (partial)", "0", "n/a", "n/a", "n/a"] in cells
    header, first, *others = (tmp_path / "rows.csv").read_text("utf-8-sig").splitlines()
    assert header == "run,key,simulated,size,Solved,progress,moves,last,bonus"
    assert (first, len(others)) == ("a,maze0,0,3,1,0.5,5,up,", 20)


def test_every_score_is_compared_in_its_own_unit(run):
    folders = run("a", solved=2), run("b", solved=16)
    (pair,) = json.loads(invoke("compare", *folders, "--json").stdout)["pairs"]
    found = {key: (row["estimate"], row["clear"]) for key, row in pair["differences"].items()}
    assert found == {"Solved": (70, True), "progress": (0, False), "moves": (14, True)}
    text = invoke("compare", *folders, "--metric", "solved").stdout
    assert "+70.0" in text and "moves" not in text and "acted differently" not in text


def test_the_bounds_of_a_negative_mean_keep_their_signs(run):
    folder = run("a", solved=-30)  # its moves run from -30 to -11
    assert "-23.27 to -17.73" in invoke("compare", folder, "--paper").stdout
    assert "$-$23.27 to $-$17.73" in invoke("compare", folder, "--paper", "--latex").stdout


def test_a_damaged_metrics_file_leaves_its_episode_unfinished(run):
    output = run("a", solved=5)
    (rollout_path(output, EPISODES[0]) / "metrics.json").write_text('{"scores": {}}')
    result = clawfleet.load_run(output)
    assert list(result.unfinished) == ["maze0"] and "episode" in result.damaged["maze0/rollout_00/metrics.json"]


@pytest.mark.parametrize("args", [["metrics", "--by", "cause"], ["metrics", "--recompute"], ["report"]])
def test_what_needs_a_task_of_ours_says_so(run, args):
    with pytest.raises(clawfleet.InputError, match="toy"):
        invoke(*args, run("a", solved=5))


def test_early_stopping_goes_by_any_flag_but_no_other_score():
    assert [TASK_ANALYSES["toy"].stop_metric(name) for name in (None, "Solved")] == ["success", "Solved"]
    stopper = EarlyStopper(EarlyStop(metric="Solved", width=0), EPISODES, ["a", "b"], "toy")
    for number, episode in enumerate(EPISODES[:15]):
        stopper.record("a", episode.key, metrics_of(number, solved=20))
        stopper.record("b", episode.key, metrics_of(number, solved=0))
    assert stopper.verdict("b").reason == "Solved is behind a" and not stopper.verdict("a")
    with pytest.raises(clawfleet.InputError, match="expected progress to be true or false"):
        EarlyStopper(EarlyStop(metric="progress"), EPISODES, ["a"], "toy").record("a", "maze0", metrics_of(0, 0))
