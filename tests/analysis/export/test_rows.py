import csv
import json
import shutil
from pathlib import Path

import pytest

import clawfleet
from clawfleet.analysis.episodes import analyse
from clawfleet.analysis.export import exporter, parquet
from clawfleet.analysis.export.rows import EPISODE_ROW_COLUMNS, STEP_COLUMNS
from clawfleet.analysis.export.sft import SFT_COLUMNS
from clawfleet.errors import InputError
from tests.analysis.export.support import AWKWARD_TEXT, export
from tests.commands import invoke
from tests.driver.support import cut

TESTS = Path(__file__).parents[2]


def test_a_step_has_its_action_verdict_and_texts(runs, tmp_path):
    rows, _ = export(tmp_path / "steps.parquet", "steps", runs.planner.output)
    names = "proposed_action", "action", "verdict", "verifier_reason", "fallback", "calls"
    assert [tuple(row[name] for name in names) for row in rows] == [
        ("Walk<forward><fast>", "Turn<left><30>", "replace", "A wall.", None, 2),
        ("Walk<forward><slow>", "Walk<forward><slow>", None, None, "planner", 5),
        ("Turn<right><40>", "Turn<right><40>", None, None, None, 2),
        ("Stop/Stand", "Stop/Stand", "accept", "Done.", None, 2),
    ]
    assert [row["visible_state"] for row in rows[:3]] == ['["a", 1]', "", AWKWARD_TEXT[:-1] + "?"]
    assert (rows[1]["reply"], rows[2]["mid_level_goal"]) == ("Let me think.", "Look around.")
    assert rows[0]["end_heading_deg"] - rows[0]["heading_deg"] == pytest.approx(30, abs=10)
    assert [row["end_x"] for row in rows] == [*(row["x"] for row in rows[1:]), rows[-1]["x"]]
    assert rows[0]["motion_s"] > 0 and rows[0]["contacts"] > 0 and rows[-1]["motion_s"] is None


def test_the_steps_add_up_to_their_episode_s_scores(runs, tmp_path):
    steps, _ = export(tmp_path / "steps.parquet", "steps", runs.folder)
    episodes, _ = export(tmp_path / "episodes.parquet", "episodes", runs.folder)
    assert [(row["model"], row["agent"], row["seed"], row["success"]) for row in episodes] == [
        ("oracle", "oracle", 0, True),
        ("oracle", "oracle", 0, False),
        ("m", "planner", 0, False),
        ("m", "tools", 3, False),
    ]
    assert episodes[0]["setting"] == "camera_size=[96, 64]" and "images=2" in episodes[-1]["setting"]
    for episode in episodes:
        own = [row for row in steps if (row["run"], row["key"]) == (episode["run"], episode["key"])]
        moves = [row["collided"] for row in own if row["skill"] != "stand"]
        assert [row["step"] for row in own] == list(range(episode["steps"]))
        assert own[-1]["end_distance_m"] == episode["final_distance_m"] and own[0]["success"] == episode["success"]
        assert max(row["target_pixels"] for row in own) == episode["max_target_pixels"]
        assert sum(moves) / len(moves) == episode["collision_step_fraction"]
        for tokens in "input_tokens", "output_tokens":
            assert sum(row[tokens] for row in own) == episode[tokens]


def test_a_result_gives_the_rows_of_the_files(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_BATCH_BYTES", 5000)  # several batches
    result = runs.oracle.result
    assert list(result.step_rows()) == export(tmp_path / "a.parquet", "steps", result.output)[0]
    rows = clawfleet.load_run(result.output).episode_rows()
    assert rows == export(tmp_path / "b.parquet", "episodes", result.output, result.output)[0]
    for row, analysed in zip(rows, analyse([result])[0].rows, strict=True):
        assert row["difficulty"] and row.items() >= (vars(analysed) | {"run": str(result.output)}).items()


def test_a_sweep_s_folder_names_the_setting(runs, tmp_path):
    shutil.copytree(runs.tools.output, tmp_path / "sweep" / "small" / "two-images" / "seed-3")
    rows, _ = export(tmp_path / "steps.parquet", "steps", tmp_path / "sweep")
    assert {(row["model"], row["setting"], row["seed"]) for row in rows} == {("m", "two-images", 3)}


def test_runs_that_differ_but_have_the_same_labels_are_named(runs, tmp_path):
    for name in "low", "same", "warm":
        shutil.copytree(runs.planner.output, tmp_path / "runs" / name)
    manifest = json.loads((path := tmp_path / "runs" / "warm" / "run.json").read_text())
    manifest["settings"]["model"]["temperature"] = 0.9
    path.write_text(json.dumps(manifest))
    _, done = export(tmp_path / "steps.parquet", "steps", tmp_path / "runs", runs.tools.output)
    (note,) = (line for line in done.stderr.splitlines() if line.startswith("Runs "))
    assert f"low and {path.parent} have" in note and "differ in settings.model." in note


def test_a_csv_file_is_safe_in_a_spreadsheet_and_needs_no_pyarrow(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install 'pyarrow"):
        export(tmp_path / "steps.parquet", "steps", runs.planner.output)
    path = tmp_path / "new" / "steps.CSV"
    done = invoke("export", runs.planner.output, "--format", "steps", "--output", path)
    assert done.exit_code == 0 and "cell: 1 in visible_state, 1 in reply. Export to a .parquet" in done.stderr
    lines = path.read_text("utf-8-sig").splitlines()
    rows = list(csv.DictReader(lines))
    assert len(lines) == 5 and list(rows[0]) == list(STEP_COLUMNS)
    assert rows[2]["visible_state"] == '\'=HYPERLINK("x"),"a" +1;\'@SUM(1) é?'
    assert rows[3]["visible_state"] == "x" * 15_994 + " [cut]" and float(rows[0]["z"]) < 0


@pytest.mark.parametrize("kind", ["steps", "episodes", "sft"])
def test_an_unfinished_episode_is_reported_and_success_can_be_required(runs, tmp_path, kind):
    rows, _ = export(tmp_path / "a.parquet", kind, runs.oracle.output, "--successful")
    assert len({row["key"] for row in rows}) == 1 and all(row["success"] for row in rows)
    key = cut(shutil.copytree(runs.oracle.output, tmp_path / "run"), 2).start.episode.key
    rows, done = export(tmp_path / "a.parquet", kind, tmp_path / "run", "--json", status=1)
    assert rows and key not in {row["key"] for row in rows}
    assert json.loads(done.stdout).items() >= {"complete": False, "unfinished": 1, "rows": len(rows)}.items()


def test_a_damaged_journal_is_named(runs, tmp_path):
    path = min(shutil.copytree(runs.oracle.output, tmp_path / "run").glob("journal/*"))
    path.write_bytes(b"not a journal")
    rows, done = export(tmp_path / "a.parquet", "steps", tmp_path / "run", status=1)
    assert len({row["key"] for row in rows}) == 1 and f"{path}: not a compressed journal" in done.stderr


@pytest.mark.parametrize("stored", sorted((TESTS / "stored").iterdir()), ids=lambda path: path.name)
def test_a_run_of_any_version_gives_its_steps(stored):
    result = clawfleet.load_run(stored)
    assert len(list(result.step_rows())) == result.health["steps"]


@pytest.mark.parametrize(
    ("folder", "column", "why"),
    [("golden/world/rollout", "nav_sr_20cm", "has no journals"), ("stored_react/v3/run", "saa", "journals no steps")],
)
def test_the_release_s_output_and_other_tasks_give_only_episodes(tmp_path, folder, column, why):
    rows, _ = export(tmp_path / "a.parquet", "episodes", TESTS / folder)
    assert rows == clawfleet.load_run(TESTS / folder).episode_rows() and rows[0][column] is not None
    with pytest.raises(InputError, match=why):
        export(tmp_path / "a.parquet", "steps", TESTS / folder)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--format parquet --output old.parquet", "--format: expected steps, episodes or sft"),
        ("--format sft --output a.csv", "expected the name of a .parquet file"),
        ("--format steps --output run.json", "expected the name of a .parquet or .csv file"),
        ("--format steps --output folder.csv", "it exists, and is not a file"),
        ("--format steps --output old.parquet/a.csv", "is a file, not a folder"),
        ("--format steps --output old.parquet --bare", "--bare: is for --format sft"),
        ("--format steps --output old.parquet missing", "run missing: No such file"),
        ("--format steps --output old.parquet folder.csv", "no run.json"),
        ("--format sft --output old.parquet --successful", "no finished episode succeeded"),
    ],
)
def test_a_refused_export_changes_nothing(runs, tmp_path, monkeypatch, args, message):
    monkeypatch.chdir(tmp_path)
    Path("old.parquet").write_text("old")
    Path("folder.csv").mkdir()
    with pytest.raises(InputError, match=message):
        invoke("export", runs.planner.output, *args.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder.csv", "old.parquet"]
    assert Path("old.parquet").read_text() == "old"


def test_the_docs_name_every_column():
    docs = "".join((TESTS.parent / "docs" / name).read_text() for name in ("export.md", "scores.md"))
    assert not [name for name in STEP_COLUMNS | EPISODE_ROW_COLUMNS | SFT_COLUMNS if f"`{name}`" not in docs]
