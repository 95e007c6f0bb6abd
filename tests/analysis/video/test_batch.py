import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from clawfleet.analysis.video.batch import read_batch_manifest
from clawfleet.analysis.video.render import COMPOSED
from clawfleet.engine.store.trajectories import AFTER
from clawfleet.errors import InputError
from tests.analysis.rollouts import brief
from tests.analysis.video.support import QUICK, frames, result
from tests.commands import invoke


def test_a_batch_goes_on_past_a_bad_rollout_and_what_it_rendered_can_be_composed(tmp_path):
    source, rendered = tmp_path / "in", tmp_path / "rendered"
    (brief(source / "bad" / "rollout_00") / AFTER).write_bytes(b"PK")
    good = brief(source / "good" / "rollout_00", length=1)
    batch = ("render-batch", "--input-root", source, "--output-root", rendered)
    done = invoke(*batch, *QUICK)
    counts = json.loads(done.stdout)
    assert (done.exit_code, counts["completed"], counts["failed"]) == (1, 1, 1)
    assert "not a readable NPZ" in counts["errors"][str(rendered / "bad" / "rollout_00")]
    shutil.rmtree(source / "bad")
    assert result(*batch)["skipped"] == 1

    (good / AFTER).unlink()  # so the views have to come from the videos
    assert result("compose-video-batch", "--input-root", rendered, "--output-root", tmp_path / "out")["completed"] == 1
    composed, exo = frames(tmp_path / "out/good/rollout_00" / COMPOSED), frames(rendered / "good/rollout_00/exo.mp4")
    assert [np.argmin([np.abs(frame[:512, 512:] - view).mean() for view in exo]) for frame in composed[:3]] == [0, 0, 1]


def test_a_manifest_may_use_the_releases_other_names(tmp_path):
    (tmp_path / "m").write_text(json.dumps({"jobs": [{"source_rollout_dir": "/x/y", "output_key": "k"}]}))
    assert read_batch_manifest(tmp_path / "m") == [(Path("/x/y"), Path("k"), None)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("lines", [False, True])
def test_a_manifest_is_json_or_json_lines_however_it_was_saved(tmp_path, encoding, lines):
    rows = [{"rollout_dir": "é/rollout_00"}, {"rollout_dir": "/x/y", "episode_key": "k", "trajectory_path": "t.npz"}]
    text = "\r\n\r\n".join(map(json.dumps, rows)) if lines else json.dumps(rows, indent=2, ensure_ascii=False)
    (tmp_path / "m").write_text(text + "\r\n", encoding)
    assert read_batch_manifest(tmp_path / "m") == [
        (tmp_path / "é/rollout_00", Path("é/rollout_00"), None),
        (Path("/x/y"), Path("k"), tmp_path / "t.npz"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "has no rows"),
        ("[3]", "row 1: expected an object"),
        ('{"rollout_dir": "a"}\n{"rollout_dir": }', "not valid JSON at line 2"),
        ('{"rollout": "a"}', "row 1: rollout_dir: required, but missing"),
        ('{"rollout_dir": "a", "episode_key": "../up"}', "not within the output root"),
        ('{"rollout_dir": "a", "episode_key": "/top"}', "not within the output root"),
        ('{"rollout_dir": "a"}\n{"rollout_dir": "a"}', "2 rows would write to"),
    ],
)
def test_a_bad_manifest_is_refused(tmp_path, text, message):
    (tmp_path / "m").write_text(text)
    with pytest.raises(InputError, match=message):
        invoke("render-batch", "--manifest", tmp_path / "m", "--output-root", tmp_path / "out")
