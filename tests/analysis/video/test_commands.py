import json
import os
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from clawfleet.analysis.video.batch import read_batch_manifest
from clawfleet.analysis.video.render import COMPOSED, RENDER_REPORT, VIDEOS
from clawfleet.engine.store.trajectories import AFTER
from clawfleet.errors import InputError
from clawfleet.utils.video import write_video
from tests.analysis.rollouts import brief, edit_arrays, edit_json
from tests.commands import invoke

QUICK = ("--preset", "ultrafast", "--json")


def frames(path):
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24").astype(np.int16) for frame in container.decode(video=0)]


def result(*args):
    return json.loads(invoke(*args, *QUICK).stdout)


def test_render_skips_its_own_videos_and_replaces_others_only_when_forced(tmp_path):
    folder = brief(tmp_path / "a 'b'", length=1)
    render, output = ("render", "--rollout-dir", folder), folder / "rendered"
    output.mkdir()
    (output / ".ego.mp4.4194999.draft").touch()  # of a process that is gone
    assert result(*render)["frames"] == 2
    assert sorted(path.name for path in output.iterdir()) == ["ego.mp4", "exo.mp4", RENDER_REPORT]
    ego, exo = frames(output / "ego.mp4"), frames(output / "exo.mp4")
    assert np.shape(ego) == (2, 448, 448, 3) and np.shape(exo) == (2, 512, 512, 3)
    assert result(*render)["status"] == "skipped"

    other = shutil.copyfile(folder / AFTER, tmp_path / "other.npz")
    edit_arrays(other, lambda arrays: arrays["transl"].__iadd__([0, 0, 0.4]))
    with pytest.raises(InputError, match="add --force"):
        result(*render, "--trajectory-path", other)
    with pytest.raises(InputError, match="No such file"):
        result(*render, "--trajectory-path", tmp_path / "none.npz", "--force")
    assert np.array_equal(frames(output / "ego.mp4"), ego)
    result(*render, "--trajectory-path", other, "--force")
    assert np.abs(frames(output / "ego.mp4")[0] - ego[0]).mean() > 3

    edit_json(output / RENDER_REPORT, lambda row: row.update(version=2))
    with pytest.raises(InputError, match="version: 2 is unknown"):
        result(*render)


def test_a_decisions_text_comes_with_the_frame_that_it_was_made_on(tmp_path):
    folder = brief(tmp_path / "r")
    assert result("compose-video", "--rollout-dir", folder, "--hold", 0.1)["frames"] == 5 + 2 * 3 + 30
    text = np.array([frame[512:] for frame in frames(folder / COMPOSED)[:12]])
    changes = (np.abs(np.diff(text, axis=0)) > 100).sum(axis=(1, 2, 3))
    assert np.flatnonzero(changes > 500).tolist() == [4]  # the reset, three held frames and a frame of motion


def test_an_animation_loops_and_lasts_as_long_as_the_video(tmp_path):
    compose = ("compose-video", "--rollout-dir", brief(tmp_path / "r", length=1), "--output")
    assert result(*compose, tmp_path / "a.webp")["frames"] == 11
    with Image.open(tmp_path / "a.webp") as image:
        assert (image.width, image.info["loop"]) == (640, 0)
        durations = [frame.copy().info["duration"] for frame in ImageSequence.Iterator(image)]
    assert sum(durations) == pytest.approx(1100, abs=100)
    with pytest.raises(InputError, match=r"\.mp4 or \.webp"):
        result(*compose, tmp_path / "a.gif")


def test_compose_refuses_views_that_are_not_the_rollouts_and_writes_nothing(tmp_path):
    folder, output = brief(tmp_path / "r"), tmp_path / "new" / "out.mp4"
    result("render", "--rollout-dir", brief(tmp_path / "stopped", steps=0), "--output-dir", folder)
    with pytest.raises(InputError, match="has 1 frames, but the rollout has 4"):
        result("compose-video", "--rollout-dir", folder, "--output", output)
    with pytest.raises(InputError, match="one of the two views"):
        result("compose-video", "--rollout-dir", folder, "--output", folder / "ego.mp4", "--force")
    (folder / "ego.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"ego\.mp4: Invalid data"):
        result("compose-video", "--rollout-dir", folder, "--output", output)
    assert not output.parent.exists()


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


def test_what_the_release_rendered_is_skipped_and_composed(tmp_path):
    folder, output = brief(tmp_path / "r", length=1), tmp_path / "rendered"
    output.mkdir()
    for name in VIDEOS:
        write_video(output / name, np.zeros((2, 16, 16, 3), np.uint8), 30)
    stat = (folder / AFTER).stat()
    source = {"path": str(folder / AFTER), "size_bytes": stat.st_size, "mtime_ns": stat.st_mtime_ns}
    (output / RENDER_REPORT).write_text(json.dumps({"source_rollout_dir": str(folder), "source_trajectory": source}))
    render = ("render", "--rollout-dir", folder, "--output-dir", output)
    assert result(*render)["status"] == "skipped"
    assert result("compose-video", "--rollout-dir", output)["frames"] == 3 + 30
    os.utime(folder / AFTER, (0, 0))
    with pytest.raises(InputError, match="add --force"):
        result(*render)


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
