"""One run, with an episode steered into each failure, and all that `clawfleet metrics` makes of it."""

import csv
import io
import json
import re
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clawfleet
from clawfleet.actors.in_process import LocalMotion
from clawfleet.analysis import humanclaw
from clawfleet.analysis.causes import CAUSES, read_trail
from clawfleet.analysis.episodes import analyse, spreadsheet_text
from clawfleet.analysis.maps import build
from clawfleet.analysis.results import load_run
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.ports import MotionSetup
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import rollout_path, write_rollout
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.errors import InputError
from tests.analysis import failures
from tests.commands import invoke
from tests.data import ROOT

SCRIPTS = {
    "find_in_view_unseen": ("house00_ep15_bed", failures.say_nothing),
    "find_near_not_in_view": ("house04_ep9_potted_plant", failures.stop_at_once),
    "find_too_far": ("house04_ep15_toilet", failures.stroll),
    "find_stuck": ("house00_ep24_potted_plant", failures.walk_into_a_wall),
    "find_ineffective": ("house00_ep5_couch", failures.mill_about),
    "find_gave_up": ("house00_ep19_tv", failures.go_and_return),
    "find_poor_exploration": ("house00_ep5_couch", failures.stroll),
    "nav_arrived_unaware": ("house00_ep15_bed", failures.never_stop),
    "nav_stopped_far": ("house00_ep15_bed", failures.stop_on_sight),
    "nav_found_late": ("house00_ep6_chair", failures.look_late),
    "nav_stuck": ("house00_ep6_chair", failures.look_from_a_wall),
    "nav_ineffective": ("house00_ep15_bed", failures.only_look),
    "nav_hallucinated": ("house00_ep15_bed", failures.insist),
    "nav_lost": ("house00_ep15_bed", failures.look_away),
    "interact_sat_then_rose": ("house00_ep15_bed", failures.get_up_again),
    "interact_sat_on_air": ("house00_ep15_bed", failures.sit_high),
    "interact_wrong_place": ("house00_ep15_bed", failures.sit_on_the_floor),
    "interact_never_sat": ("house00_ep15_bed", failures.stand_by),
    None: ("house00_ep15_bed", failures.succeed),
}
SPLIT = {episode.key: episode for episode in builtin_episodes()}
EPISODES = {cause: replace(SPLIT[key], rollout=index) for index, (cause, (key, _)) in enumerate(SCRIPTS.items())}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    output = tmp_path_factory.mktemp("scripted")
    motion = LocalMotion(MotionSetup(manifest=load_manifest(BUNDLED), precision="float32", device="cpu", threads=1))
    (output / "journal").mkdir()
    for cause, (key, script) in SCRIPTS.items():
        log = failures.perform(motion, SPLIT[key], script)
        log.start = replace(log.start, episode=EPISODES[cause])
        records = b"".join(journal.encode(record, thumbnails=False) for record in (log.start, *log.steps))
        journal.journal_path(output, EPISODES[cause]).write_bytes(records)
        write_rollout(output, log)
    manifest = read_manifest(ROOT / "tests" / "stored" / "v3")
    manifest.episodes, manifest.launches = list(EPISODES.values()), []
    manifest.write(output)
    return output


@pytest.fixture(scope="module", autouse=True)
def _each_house_surveyed_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "build_house_map", cache(build.build_house_map))
        yield


@pytest.fixture(scope="module")
def rows(scripted):
    return rows_of(scripted)


@pytest.fixture
def run(scripted, tmp_path):
    return shutil.copytree(scripted, tmp_path / "run")


def rows_of(output):
    """By the cause that each was steered into."""
    found = {row.rollout: row for row in analyse([load_run(output)])[0].rows}
    return {cause: found[episode.rollout] for cause, episode in EPISODES.items()}


def metrics(*args):
    return invoke("metrics", *args)


def remove(output, *patterns):
    for path in [path for pattern in patterns for path in output.glob(pattern)]:
        path.unlink()


def files_in(output):
    return {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}


@pytest.mark.parametrize("cause", [*(cause for cause in CAUSES if "undetermined" not in cause), None])
def test_an_episode_steered_into_a_failure_gets_its_cause(rows, cause):
    assert rows[cause].cause == cause and rows[cause].failed_stage == (cause and CAUSES[cause].stage)


def test_trails_stand_in_for_journals_and_journals_for_lost_trails(run, rows):
    lost = [EPISODES[cause] for cause in ("nav_hallucinated", "interact_sat_on_air", "nav_stopped_far")]
    for episode, text in zip(lost, ("", '{"version": 1, "skills": [], "pelvis": []}', "[]"), strict=True):
        (rollout_path(run, episode) / "trail.json").write_text(text)
    for episode in set(EPISODES.values()) - set(lost):
        journal.journal_path(run, episode).write_bytes(b"not to be read")
    assert rows_of(run) == rows


def test_a_newer_trail_is_refused(run):
    (rollout_path(run, EPISODES["nav_lost"]) / "trail.json").write_text('{"version": 2}')
    with pytest.raises(InputError, match=r"trail\.json: version: 2 is unknown"):
        rows_of(run)


def test_the_releases_files_give_the_same_cause_or_none(run, rows):
    folder = rollout_path(run, EPISODES["find_gave_up"])
    recorded = read_trail(folder, None, generated=True)
    remove(run, "run.json", "journal/*", "*/*/trail.json", "*/*/health.json")
    np.testing.assert_allclose(read_trail(folder, None, generated=True).pelvis, recorded.pelvis, atol=1e-3)
    found = rows_of(run)
    assert {cause for cause, row in found.items() if row.cause != cause} == {
        *("nav_found_late", "nav_stuck", "nav_ineffective", "nav_hallucinated", "nav_lost"),
        *("interact_sat_on_air", "interact_wrong_place"),
    }
    assert all(row.cause in (cause, f"{row.failed_stage}_undetermined") for cause, row in found.items())
    assert [row.difficulty for row in found.values()] == [row.difficulty for row in rows.values()]
    assert "Undetermined causes: 7, since the release records no pixels" in metrics(run, "--by", "cause").stdout


def test_other_houses_give_no_difficulty(run):
    manifest = read_manifest(run)
    manifest.settings = manifest.settings.model_copy(update={"split": "split_v0"})
    manifest.write(run)
    text = metrics(run, "--by", "difficulty").stdout
    assert "unrated |       19 |" in text and "19 of 19 episodes: the houses have changed since the run" in text


def test_breakdowns_follow_the_tables_and_add_up(scripted):
    text = metrics(scripted, "--by", "Category, cause").stdout
    assert text.startswith(metrics(scripted).stdout) and "By scene" not in text and "reconstruction" in text
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["m", "bed", "11", "90.9", "100.0", "45.5", "54.5"] in [row[:7] for row in cells]
    assert ["Interact: sat on air", "1 (5.3%)"] in cells and ["No failure", "1 (5.3%)"] in cells

    whole = json.loads(metrics(scripted, "--by", "all", "--json").stdout)
    assert whole["breakdowns"]["cause"] == dict.fromkeys(filter(None, SCRIPTS), 1)
    assert list(whole["breakdowns"]["difficulty"]) == ["easy", "medium", "hard"]
    for kind in "category", "difficulty", "scene":
        for rate, percent in whole["high_level_success_percent"].items():
            parts = [group["rates"][rate] for group in whole["breakdowns"][kind].values() if rate in group["rates"]]
            sizes = [part["episodes"] for part in parts]
            assert np.average([part["estimate"] for part in parts], weights=sizes) == pytest.approx(percent)


def test_rows_of_several_runs_are_exported_and_names_stay_text(run, tmp_path, monkeypatch):
    shutil.copytree(run, tmp_path / "=1+1")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert metrics(tmp_path, "--csv", "~/new folder/rows.csv", "--jsonl", "~/rows.jsonl").exit_code == 0
    lines = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    with (tmp_path / "new folder" / "rows.csv").open(encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert [line["run"] for line in lines] == ["=1+1"] * 19 + ["run"] * 19 and table[0]["run"] == "'=1+1"
    assert [line["cause"] for line in lines] == [row["cause"] or None for row in table] == [*SCRIPTS] * 2
    assert list(table[0]) == list(lines[0]) and [row["interact_sr"] for row in table[-2:]] == ["0", "1"]
    assert (table[1]["interact_sr"], lines[1]["interact_sr"], lines[-1]["interact_sr"]) == ("", None, True)
    assert float(table[2]["route_m"]) == pytest.approx(EPISODES["find_too_far"].geodesic_distance, abs=0.01)


def test_recompute_changes_scores_and_causes_but_no_file(run, tmp_path):
    before, path = files_in(run), tmp_path / "rows.jsonl"
    flags = ["--threshold", "nav_distance_m = 2.5", "--threshold", "find_pixel_threshold=100", "--jsonl", path]
    found = json.loads(metrics(run, "--recompute", "--json", *flags).stdout)
    causes = dict(zip(SCRIPTS, (json.loads(line)["cause"] for line in path.read_text().splitlines()), strict=True))
    assert causes["nav_stopped_far"] == "interact_never_sat" and causes["find_too_far"] == "find_too_far"
    assert found["high_level_success_percent"]["nav_sr_20cm"] == pytest.approx(100 * 8 / 19)
    assert found["run"]["name"] == "m (nav_distance_m=2.5)"
    assert found["run"]["differences"][-1] == "scored again with nav_distance_m=2.5" and files_in(run) == before


def test_recompute_in_several_processes_gives_the_stored_scores(scripted, monkeypatch):
    monkeypatch.setattr(humanclaw, "_BYTES_PER_PROCESS", 1)
    result = load_run(scripted)
    assert humanclaw.recompute([result], {}, cores=2) == [result]


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--by room", "--by: expected category, difficulty, scene, cause or all, found 'room'"),
        ("--threshold nav_distance_m=1", "needs --recompute"),
        ("--recompute --write-json", "leaves a run's files alone"),
        ("--recompute --threshold nav_distance=1", "one of find_pixel_threshold, nav_distance_m"),
        ("--recompute --threshold nav_distance_m=0,5", "nav_distance_m: expected a valid number"),
        ("--recompute --threshold nav_distance_m=nan", "nav_distance_m: expected a finite number"),
        ("--recompute --threshold jerk_smooth_window=4", "jerk_smooth_window: expected an odd number"),
        ("--recompute --threshold jerk_stride=4 --threshold jerk_stride=5", "given twice"),
        ("--csv run.json", "only a .csv file is replaced"),
        ("--jsonl journal", "only a .jsonl file is replaced"),
        ("--csv run.json/rows.csv", "--csv run.json/rows.csv: "),
        ("--csv rows --jsonl ./rows", "both name"),
    ],
)
def test_wrong_flags_are_refused(scripted, monkeypatch, flags, error):
    monkeypatch.chdir(scripted)
    with pytest.raises(InputError, match=error):
        metrics(".", *flags.split())


def test_recompute_leaves_out_an_episode_whose_journal_is_not_whole(run):
    path, other = (journal.journal_path(run, episode) for episode in [*EPISODES.values()][:2])
    for damage, cause in (
        (lambda: path.write_bytes(path.read_bytes()[:-9]), "ends before its episode does"),
        (lambda: shutil.copyfile(other, path), "is that of house04_ep9_potted_plant_r01"),
        (path.unlink, "No such file"),
    ):
        damage()
        (result,) = humanclaw.recompute([clawfleet.load_run(run)], {})
        assert cause in result.damaged[f"journal/{path.name}"] and len(result.unfinished) == 1 and result.episodes
    (run / "run.json").unlink()
    with pytest.raises(InputError, match="without journals"):
        metrics(run, "--recompute")


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(1)", " =1", "\t=1", "\r=1", "\uff1d1", "\ufeff=1"])
def test_a_formula_gets_an_apostrophe(text):
    assert spreadsheet_text(text).startswith("'")


@pytest.mark.parametrize("text", ["gpt-5.5", "a=b", '模型, "new"', "a;b", ""])
def test_other_text_is_kept(text):
    assert spreadsheet_text(text) == text


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.text('=+-@;,"\t\r\n a\ud800', max_size=8), min_size=1, max_size=3))
def test_no_cell_is_a_formula_whichever_the_separator(texts):
    line = io.StringIO()
    csv.writer(line).writerow(["key", *map(spreadsheet_text, texts)])
    for separator in ",;\t":
        (cells,) = csv.reader(io.StringIO(line.getvalue().encode().decode()), delimiter=separator)
        assert not any(re.match(r"\s*[=+\-@]", cell) for cell in cells)
