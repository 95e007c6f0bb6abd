"""`tests/stored` has a run of each format version, as it was written. Add to it, and never rewrite it."""

import json
import shutil
from pathlib import Path

import pytest

import clawfleet

RUNS = sorted(Path(__file__).with_name("stored").iterdir())


@pytest.mark.parametrize("stored", RUNS, ids=lambda path: path.name)
def test_a_stored_run_opens_and_its_journal_alone_gives_its_scores(stored, tmp_path):
    summary = json.loads((stored / "metrics_summary.json").read_bytes())
    whole = clawfleet.load_run(stored)
    assert whole.complete and whole.summary == summary and whole.health["calls"] and whole.timing

    shutil.copy(stored / "run.json", tmp_path)
    shutil.copytree(stored / "journal", tmp_path / "journal")
    bare = clawfleet.load_run(tmp_path)
    assert bare.complete and bare.health == whole.health
    for section, figures in summary.items():
        if isinstance(figures, dict):
            for name, figure in figures.items():
                assert bare.summary[section][name] == pytest.approx(figure)
