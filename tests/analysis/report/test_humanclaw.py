import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import clawfleet
from clawfleet.analysis.maps.scene_map import build_map, write_map
from clawfleet.analysis.report.content import Cell, Label
from clawfleet.analysis.report.humanclaw import humanclaw_report
from clawfleet.analysis.report.humanclaw_viewer import EpisodeFiles, map_shapes
from clawfleet.analysis.report.runs import RunSpending, cost_blocks
from clawfleet.analysis.statistics import Interval
from clawfleet.cli.results import write_report
from clawfleet.engine.metrics.spend import Spend
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.rollout import rollout_path
from tests.analysis.made_up import write_run

TESTS = Path(__file__).parents[2]
STORED = TESTS / "stored"


def blocks_of(report):
    return {block.title: block for section in report.sections for block in section.blocks}


def test_the_funnel_needs_each_stage_and_only_a_comparable_run_gets_the_published_rows(tmp_path):
    first = read_manifest(STORED / "v3").episodes[0]
    categories = ("bed", "bed", "bed", "tv", "tv")
    episodes = [replace(first, episode_id=str(n), object_category=name) for n, name in enumerate(categories)]
    outcomes = dict(zip(episodes, (True, True, False, True, None), strict=True))
    run = write_run(STORED / "v3", tmp_path, outcomes, health={"simulated_calls": 0, "refusals": 2})
    path = rollout_path(run, episodes[0]) / "metrics.json"  # it sat on a bed that it never said it saw
    path.write_text(path.read_text().replace('"find_sr": true', '"find_sr": false'))

    report = humanclaw_report([run])
    blocks = blocks_of(report)
    [(label, cells)] = blocks["Success (%)"].rows
    assert [cell.text for cell in cells[:4]] == ["4", "50.0", "75.0", "75.0"] and label.marks == ["partial"]
    assert cells[1].below == "6.8–93.2^"  # Clopper and Pearson's for 2 of 4
    funnel = blocks["Find → navigate → interact"].panels[0][1]
    assert [bar.text for bar in funnel] == ["2 of 4 · 50%", "2 of 4 · 50%", "1 of 3 · 33%"]
    assert blocks["How episodes ended"].rows[0][1] == [2, 2, 0, 0]
    health = blocks["What went wrong on the way"]
    alerts = {name: cell.text for name, cell in zip(health.columns[1:], health.rows[0][1], strict=True) if cell.alert}
    assert alerts == {"Unfinished episodes": "1", "Refusals": "8"}
    assert [bool(entry.detail) for entry in report.listing.entries] == [True] * 4 + [False]
    assert any("partial" in line for line in report.warnings)

    read_manifest(run).model_copy(update={"comparable": True, "differences": []}).write(run)
    published = {label.name: cells for label, cells in blocks_of(humanclaw_report([run]))["Success (%)"].rows[2:]}
    assert len(published) == 9 and [cell.text for cell in published["Gemini-3.1"][1:4]] == ["64.9", "69.9", "42.4"]


def test_seeds_get_rows_of_their_own_and_a_run_with_nothing_scored_has_a_report(tmp_path):
    episodes = read_manifest(STORED / "v3").episodes
    runs = [
        write_run(STORED / "v3", tmp_path / "sweep" / name, dict.fromkeys(episodes, success), name=name[0], **settings)
        for name, success, settings in (
            ("a0", True, {"seed": 0}),
            ("a1", False, {"seed": 1}),
            ("begun", None, {}),
            ("unscored", True, {"metrics": False}),
        )
    ]
    report = humanclaw_report([tmp_path / "sweep"])
    assert [run.name for run in report.runs] == ["a, seed 0", "a, seed 1", "b", "u"]
    assert [entry.values["Status"] for entry in report.listing.entries] == [
        "scored",
        "scored",
        "unfinished",
        "not scored",
    ]
    for run in runs[2:]:
        page = write_report([run]).read_text()
        assert "without a scored episode" in page and "FindSR" not in page


def test_the_viewer_marks_the_collisions_that_were_scored_on_an_unbroken_path(markup_report):
    marked = 0
    for entry in humanclaw_report([markup_report.runs / "a", markup_report.runs / "b"]).listing.entries:
        moments = entry.detail().moments
        moves = [moment for moment in moments if moment.path]
        assert 100 * sum(len(moment.hits) for moment in moves) / len(moves) == pytest.approx(
            entry.values["Coll. %"], abs=0.1
        )
        assert [moment.path[-1] for moment in moves] == [moment.place for moment in moments[1:]]
        marked += sum(len(moment.hits) for moment in moves)
    assert marked


def test_the_csv_has_each_episode_and_no_formula(markup_report):
    with markup_report.index.with_name("episodes.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [*csv.DictReader(file)]
    assert [row["run"] for row in rows] == [f"'{markup_report.name}", "m", "m", "killed", "killed"]
    assert [(row["status"], row["steps"]) for row in rows if row["status"] != "scored"] == [("unfinished", "")]


def test_cost_per_episode_leaves_out_what_unfinished_episodes_have_spent(markup_report):
    killed = clawfleet.load_run(markup_report.runs / "c")
    [cost] = (metrics["cost"] for metrics in killed.episodes.values())
    blocks = blocks_of(humanclaw_report([markup_report.runs]))
    assert blocks["NavSR@20cm against tokens"].points[2].x == cost["input_tokens"] + cost["visible_output_tokens"]
    [priced] = blocks["NavSR@20cm against dollars"].points
    assert priced.x == clawfleet.load_run(markup_report.runs / "a").bill["dollars"] > 0


def test_a_cached_reply_counts_at_its_price():
    bill = vars(Spend(dollars=1.0, reused_calls=3, saved_by_response_cache=3.0))
    chart, _ = cost_blocks([RunSpending(Label("m"), Interval(50, 40, 60, 8, 2), bill, 8)], "rate")
    assert chart.points[0].x == 0.5


@pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_a_stored_run_has_a_report(stored):
    [entry] = humanclaw_report([stored]).listing.entries
    first = entry.detail().moments[0]
    assert first.passages[0].title == "Planner" and bool(first.images) == (stored.name not in ("v1", "v2"))


def test_the_releases_output_is_shown_from_its_step_files(tmp_path):
    tree = shutil.copytree(TESTS / "golden" / "world" / "rollout", tmp_path / "tree")
    [entry] = humanclaw_report([tree]).listing.entries
    moments = entry.detail().moments
    assert entry.key == "boxroom_ep1_couch" and len(moments) == entry.values["Steps"]
    assert [passage.title for passage in moments[0].passages] == ["Planner", "Verifier"]
    assert moments[0].path == [moments[1].place] != [moments[0].place]
    assert "Difficulty" in write_report([tree]).with_name("list.js").read_text()


def test_a_damaged_journal_leaves_the_step_files_to_be_shown(tmp_path):
    run = shutil.copytree(STORED / "v3", tmp_path / "run")
    [entry] = humanclaw_report([run]).listing.entries
    whole = entry.detail()
    next(run.glob("journal/*")).write_bytes(b"overwritten")
    detail = entry.detail()
    assert "not a compressed journal" in detail.note and detail.moments[0].passages[0] == whole.moments[0].passages[0]
    assert detail.moments[1].place == pytest.approx(whole.moments[1].place, abs=0.011)


def test_a_habitat_scene_is_drawn_for_the_storey_that_was_walked(tmp_path):
    folder = shutil.copytree(next((TESTS / "golden" / "world" / "rollout").glob("*/rollout_00")), tmp_path / "rollout")
    digest = json.loads((folder / "replay_manifest.json").read_bytes())["assets"]["scene_instance"]["sha256"]
    points = np.array([(x / 10, y, 0) for y, xs in ((0, (0, 1, 2, 5)), (0.5, (15,)), (3, (9,))) for x in xs])
    boxes = np.array([[(1, 0, -1), (2, 0.45, 2)], [(4, 3, 4), (5, 4, 5)], [(0, 0, -1), (0.3, 1, 1)]], float)
    files = EpisodeFiles(tmp_path, folder, scene="boxroom")
    write_map(files.map_file, replace(build_map(points, np.zeros(6), boxes, {}), loose=(2,)), digest)
    drawn = [[(s.kind, s.corners[0][0], s.corners[1][0]) for s in map_shapes(files, [0, y, 0], None)] for y in (1, 4)]
    assert drawn[0] == [("fixed", 1, 2), ("floor", -0.05, 0.25), ("floor", 0.45, 0.55), ("loose", 0, 0.3)]
    assert drawn[1] == [("fixed", 4, 5), ("floor", 0.85, 0.95)]


def test_an_outside_agents_protocol_fresh_starts_and_prefix_cache_are_shown(tmp_path):
    run = shutil.copytree(TESTS / "stored_tools" / "v5", tmp_path / "run")
    manifest = read_manifest(run)
    manifest.settings = manifest.settings.model_copy(update={"agent": "command"})
    manifest.differences.append("not isolated")
    manifest.launches[-1]["prefix_cache"] = {"hit_rate": 0.004, "prompts_allow": None, "calls": 9}
    manifest.write(run)
    (run / "abandoned").mkdir()
    shutil.copy(next(run.glob("journal/*")), run / "abandoned" / f"{manifest.episodes[0].key}.1.jsonl.gz")

    report = humanclaw_report([run])
    blocks = blocks_of(report)
    assert report.lead == "Protocol: native-actions-v2 over MCP." and "not isolated" in report.runs[0].marks
    assert all(mark in report.meanings for mark in report.runs[0].marks)
    health = blocks["What went wrong on the way"]
    assert dict(zip(health.columns[1:], health.rows[0][1], strict=True))["Fresh starts"] == Cell("1", alert=True)
    assert any("1 fresh start," in line for line in report.warnings)
    assert [cell.text for cell in blocks["Prefix cache"].rows[0][1]] == ["0.4%", "n/a"]
