import json
import shutil
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import given, settings
from hypothesis import strategies as st

from clawfleet.analysis.report import writer
from clawfleet.analysis.report.content import EpisodeDetail, Label, ListingEntry, Moment, Point, Scatter
from clawfleet.analysis.report.writer import lay_out_scatter
from clawfleet.analysis.statistics import Interval
from clawfleet.cli.results import write_report
from clawfleet.errors import InputError
from tests.commands import invoke

STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "v3", tmp_path / "run")


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("*/*.js") if path.parent.name != "static"}


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.just(0.0) | st.floats(1e-7, 1e9), st.floats(0, 100)), min_size=1, max_size=4))
def test_points_lie_in_the_plot_and_keep_their_order(pairs):
    points = [Point(Label("m"), x, "", Interval(y / 2, 0, y if y > 1e-6 else 0, 1, 1)) for x, y in sorted(pairs)]
    layout = lay_out_scatter(Scatter("", "", "", points))
    xs = [place[0] for place in layout.points]
    assert xs == sorted(xs) and all(0 <= x <= 100 and 0 <= high <= 100 for x, _, _, high in layout.points)


def test_writing_again_redoes_only_what_changed_and_keeps_the_users_files(run):
    done = invoke("report", str(run), "--json")
    report = Path(json.loads(done.stdout)["index"]).parent
    assert report == run / "report"
    (mine := report / "episodes" / "notes.txt").write_text("mine")
    before = files_in(report)
    write_report([run])
    assert files_in(report) == before and len(before) == 3

    next(report.glob("shared/*")).unlink()
    write_report([run])
    assert files_in(report).keys() == before.keys()
    next(run.glob("journal/*")).unlink()
    write_report([run])
    assert len(files_in(report)) == 3 and not files_in(report).keys() & before.keys()
    write_report([run], steps=False)
    assert not files_in(report) and mine.exists()


def test_only_a_report_is_replaced(run, tmp_path):
    with pytest.raises(InputError, match="holds files that are not a report's"):
        write_report([run], run)
    with pytest.raises(InputError, match="is not a folder"):
        write_report([run], run / "run.json")
    with pytest.raises(InputError, match="No such file"):
        write_report([tmp_path / "absent"])
    assert not (tmp_path / "absent").exists() and not (run / "index.html").exists()

    report = write_report([run]).parent
    with FileLock(report / ".report.lock"), pytest.raises(InputError, match="another command is writing it"):
        write_report([run])
    (report / "report.json").write_text('{"format": "clawfleet report", "version": 2}')
    with pytest.raises(InputError, match="version: 2 is unknown"):
        write_report([run])


def test_a_pool_writes_the_same_files_and_no_key_becomes_a_path(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MIN_POOLED", 2)
    detail = partial(EpisodeDetail, moments=[Moment(title="t", images=[b"jpeg"])])
    entries = [ListingEntry(run=0, key=f"../../{n}", values={}, detail=detail) for n in range(3)]
    written = []
    for workers in 1, 2:
        (output := tmp_path / str(workers)).mkdir()
        writer.write_details(entries, output, workers, lambda done, total: None)
        written.append({path.relative_to(output): path.read_bytes() for path in files_in(output)})
    assert written[0] == written[1] and len(written[0]) == 5  # the images and the shapes are shared
