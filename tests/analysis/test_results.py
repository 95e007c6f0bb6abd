import json
import shutil

import pytest

import clawfleet
from clawfleet.engine.metrics.score import summarise, without_own_metrics
from clawfleet.engine.release.prompts import IsolatedImporter
from tests.commands import invoke
from tests.data import GOLDEN, RELEASE, RELEASE_CODE, close, needs_release_code, protocol_cases

TREE = GOLDEN / "world" / "rollout"
FOLDER = "boxroom_ep1_couch/rollout_00"


def metrics(*args):
    return invoke("metrics", *args)


def copy(source, target):
    """Writable, whatever the source's permissions."""
    for path in source.rglob("*.*"):
        (target / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / path.relative_to(source))
    return target


def change(path, place, value):
    row = inner = json.loads(path.read_bytes())
    *outer, last = place.split(".")
    for key in outer:
        inner = inner[key]
    inner[last] = value
    path.write_text(json.dumps(row))


@pytest.fixture
def tree(tmp_path):
    return copy(TREE, tmp_path / "tree")


@protocol_cases("aggregation")
def test_the_summary_is_the_recorded_one(case, tmp_path):
    for name, row in case["files"].items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(json.dumps(row))
    if not case["files"]:
        with pytest.raises(clawfleet.InputError, match=r"no run\.json, and no metrics\.json below it$"):
            metrics(tmp_path, "--write-json")
        assert not list(tmp_path.iterdir())
        return
    printed = json.loads(metrics(tmp_path, "--json", "--write-json").stdout)
    assert printed.pop("run")["planned"] is None
    assert printed == json.loads((tmp_path / "metrics_summary.json").read_bytes())
    assert without_own_metrics(printed) == close(case["expected"])


@needs_release_code
def test_shards_and_null_fields_give_the_releases_own_summary(tree):
    nulls = ["cost", "action_quality", "body_scene", "cost.decision_steps", "cost.token_source", "success.find_sr"]
    nulls += ["body_scene.affected_dynamic_object_count", "body_scene.by_body_group_step_fraction"]
    for place in nulls:
        change(copy(TREE, tree / ".shards" / place) / FOLDER / "metrics.json", place, None)
    aggregate = IsolatedImporter(RELEASE, RELEASE_CODE).module("evaluation.metrics").aggregate_metric_files
    assert clawfleet.load_run(tree).summary == close(aggregate(tree, write_summary=False))


def test_a_tree_says_what_it_does_not_record_and_is_left_untouched(tree):
    before = sorted(tree.rglob("*"))
    done = metrics(tree)
    assert done.exit_code == 0 and sorted(tree.rglob("*")) == before
    assert "Not known to be comparable" in done.stdout and "fallback" not in done.stdout
    assert "the model is not recorded, the planned episodes are not recorded." in done.stdout
    result = clawfleet.load_run(tree)
    assert (list(result.episodes), result.planned, result.comparable) == ([FOLDER], None, False)


def test_repeated_episodes_and_other_profiles_are_counted_and_named(tree):
    again = copy(tree / FOLDER, tree / "boxroom_ep1_couch" / "rollout_01")
    change(again / "metrics.json", "success.find_sr", False)
    change(again / "metrics.json", "profile", "mine")
    result = clawfleet.load_run(tree)
    assert result.summary["high_level_success_percent"]["find_sr"] == 50
    assert result.differences[2:] == ["profile 'mine'", "1 of 2 rollouts repeat an episode"]


def test_a_rollout_without_metrics_is_named(tree):
    (tree / "boxroom_ep2_bed" / "rollout_00").mkdir(parents=True)
    done = metrics(tree, "--write-json")
    assert done.exit_code == 1 and (tree / "metrics_summary.json").exists()
    assert "1 of 2 rollouts found" in done.stdout and "Not scored: boxroom_ep2_bed/rollout_00" in done.stdout
    (tree / FOLDER / "metrics.json").unlink()
    with pytest.raises(clawfleet.InputError, match="2 rollout folders crashed or were run without --metrics"):
        metrics(tree)


def test_fallbacks_and_unreadable_steps_are_counted(tree):
    for name, response in ("001_percept_mid_low", ""), ("002_percept_mid_low", "prose"), ("000_verifier", ""):
        (tree / FOLDER / f"step{name}.json").write_text(json.dumps({"response": response, "error": "Timeout"}))
    (tree / FOLDER / "step003_percept_mid_low.json").write_text('{"prompt": "cut o')
    change(tree / FOLDER / "step000_percept_mid_low.json", "response.error", "a field of the model's own")
    text = metrics(tree).stdout
    assert "In 4 steps: planner fallbacks 2, verifier fallbacks 1." in text
    assert "blind walk" in text and "no reply at all: 2." in text and "may hide a fallback: 1." in text


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("success", []),
        ("success", None),
        ("success.find_sr", "false"),
        ("body_scene.by_body_group_step_fraction.leg", "1"),
        ("cost.input_tokens", 10**400),
        ("cost.decision_steps", -1),
        ("profile", {}),
    ],
)
def test_a_wrong_type_names_file_and_field(tree, place, value):
    change(tree / FOLDER / "metrics.json", place, value)
    with pytest.raises(clawfleet.InputError) as raised:
        metrics(tree)
    [line] = str(raised.value).splitlines()
    assert line.startswith(f"metrics {tree / FOLDER / 'metrics.json'}: {place}: ")


@pytest.mark.parametrize(("text", "flaw"), [("", "not valid JSON at line 1"), ("[]", "expected a JSON object")])
def test_a_damaged_file_is_named(tree, text, flaw):
    (tree / FOLDER / "metrics.json").write_text(text)
    with pytest.raises(clawfleet.InputError, match=f"{FOLDER}/metrics.json: {flaw}"):
        metrics(tree)


@pytest.mark.parametrize(("name", "flaw"), [("absent", "No such file"), ("replies.json", "Not a directory")])
def test_a_path_that_is_no_folder_is_named(name, flaw):
    with pytest.raises(clawfleet.InputError, match=f"{name}: {flaw}"):
        clawfleet.load_run(TREE / name)


def test_our_run_gets_a_summary_only_when_complete(undisturbed, tmp_path):
    summary = copy(undisturbed.output, tmp_path) / "metrics_summary.json"
    summary.unlink()
    assert metrics(tmp_path, "--write-json").exit_code == 0
    assert summary.read_bytes() == (undisturbed.output / summary.name).read_bytes()
    for path in summary, min(tmp_path.rglob("metrics.json")), *tmp_path.glob("journal/*"):
        path.unlink()
    done = metrics(tmp_path, "--write-json")
    assert done.exit_code == 1 and "not written: the run is not complete" in done.stderr and not summary.exists()


def test_a_wrong_type_in_our_run_is_named_too(undisturbed, tmp_path):
    change(min(copy(undisturbed.output, tmp_path).rglob("metrics.json")), "cost", None)
    assert "metrics.json (cost: expected a JSON object" in metrics(tmp_path).stdout


def test_our_runs_are_never_pooled_with_the_releases(undisturbed, tree):
    copy(undisturbed.output, tree / "deep" / "ours")
    ours, theirs = json.loads(metrics(tree, "--json").stdout)["runs"]
    assert (ours["run"]["planned"], ours["counts"]["episodes"], theirs["counts"]["episodes"]) == (2, 2, 1)
    with pytest.raises(clawfleet.InputError, match="a folder of runs"):
        clawfleet.load_run(tree)


def test_simulated_rollouts_stay_marked_without_their_manifest(undisturbed, tmp_path):
    (copy(undisturbed.output, tmp_path) / "run.json").unlink()
    result = clawfleet.load_run(tmp_path)
    assert result.simulated and result.summary == undisturbed.result.summary


def test_an_episode_with_no_cost_section_is_left_out_of_the_average_steps(tree):
    row = json.loads((tree / FOLDER / "metrics.json").read_bytes())
    steps = row.pop("cost")["decision_steps"]
    (tree / "other").mkdir()
    (tree / "other" / "metrics.json").write_text(json.dumps(row))
    result = clawfleet.load_run(tree)
    for summary in result.summary, summarise([*result.episodes.values()]):
        assert summary["cost"]["average_steps"] == steps
