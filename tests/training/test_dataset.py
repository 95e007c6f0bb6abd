import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from clawfleet.engine.skeleton import PELVIS_OFFSET, REST_JOINTS
from clawfleet.errors import InputError
from clawfleet.training import amass
from clawfleet.training.amass import cut_chunks
from clawfleet.training.dataset import PARAMETERS, open_dataset, read_amounts, read_list, read_lists
from clawfleet.training.synthetic import write_body
from tests.data import RELEASE, needs_release
from tests.training.support import invoke, refusal, train

# A generated clip at 100 frames a second, and the first and last chunk that the release's builder made of it.
RECORDED = dict(np.load(Path(__file__).with_name("recorded") / "chunks.npz"))
CLIP = {key: RECORDED[key] for key in ("mocap_framerate", "poses", "trans")}


@pytest.fixture
def sources(tmp_path):
    (tmp_path / "amass/set").mkdir(parents=True)
    np.savez(tmp_path / "amass/set/good_poses.npz", **CLIP)
    write_body(tmp_path / "smpl.npz", RECORDED["rest"])
    return "prepare", "--amass", tmp_path / "amass", "--smpl", tmp_path / "smpl.npz", "--output", tmp_path / "data"


def test_chunks_and_conditions_are_the_releases(sources, tmp_path):
    assert train(*sources)["chunks"] == 3
    ours, theirs = open_dataset(tmp_path / "data").chunks[[0, 2]], RECORDED["chunks"]
    np.testing.assert_allclose(np.delete(ours, [3, 4, 5], -1), np.delete(theirs, [3, 4, 5], -1), atol=2e-5)
    turns = [Rotation.from_rotvec(chunks[..., 3:6].reshape(-1, 3)) for chunks in (ours, theirs)]
    assert (turns[0].inv() * turns[1]).magnitude().max() < 1e-4
    amounts = read_amounts(ours)
    np.testing.assert_allclose(amounts["yaw"], RECORDED["yaw"], atol=1e-3)
    np.testing.assert_allclose(np.c_[amounts["rise"], amounts["run"]], RECORDED["stairs"], atol=1e-5)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(frames=st.integers(0, 120), stride=st.integers(1, 5))
def test_a_chunk_starts_every_five_frames_while_21_samples_fit(frames, stride):
    poses = np.zeros((frames, 75))
    poses[:, 6 + 60] = np.arange(frames) / 1000  # a wrist's rotation names the frame
    starts = [start for start in range(0, frames, 5) if start + 20 * stride < frames]
    clip = amass.Clip(poses, stride)
    assert len(clip.chunk_starts) == len(starts)
    if starts:
        found = np.concatenate(list(cut_chunks(clip, REST_JOINTS + PELVIS_OFFSET)))[..., 66] * 1000
        np.testing.assert_allclose(found, np.add.outer(starts, stride * np.arange(20)), atol=1e-3)


def test_generated_chunks_show_the_amounts_that_were_commanded(data):
    dataset = open_dataset(data)
    assert isinstance(dataset.chunks, np.memmap)
    for skill in "walk_forward", "side_walk", "step_back", "turn":
        rows, commanded = dataset.conditions(skill, PARAMETERS[skill])
        shown = read_amounts(dataset.chunks[rows])
        for name, values in zip(PARAMETERS[skill], commanded.T, strict=True):
            np.testing.assert_allclose(shown[name], values, atol=2 if name == "yaw" else 0.03)


def test_two_workers_write_what_one_does(generated, data, tmp_path):
    sources = "--amass", generated / "amass", "--smpl", generated / "smpl.npz", "--lists", generated / "lists"
    train("prepare", *sources, "--output", tmp_path, "--workers", 2)
    for name in "chunks.npy", "dataset.json":
        assert (tmp_path / name).read_bytes() == (data / name).read_bytes()


def test_bad_clips_are_skipped_with_a_count_and_a_reason(sources, tmp_path, monkeypatch):
    folder, poses = tmp_path / "amass/set", CLIP["poses"]
    monkeypatch.setattr(amass, "MAX_BYTES", 1 << 20)
    bad = {
        "nan": ({"poses": poses * np.nan}, "poses: holds NaN"),
        "infinite": ({"poses": poses * np.inf}, "poses: holds NaN"),
        "short": ({"poses": poses[:60], "trans": CLIP["trans"][:60]}, "shorter than one chunk"),
        "empty": ({"poses": poses[:0], "trans": CLIP["trans"][:0]}, "shorter than one chunk"),
        "narrow": ({"poses": poses[:, :60]}, "poses: expected a row of at least 66"),
        "uneven": ({"trans": CLIP["trans"][1:]}, "trans: expected a row of 3"),
        "still": ({"mocap_framerate": 0}, "mocap_framerate: expected one number"),
        "pickled": ({"poses": np.array([{}])}, "pickled objects are not read"),
        "huge": ({"extra": np.zeros(1 << 18)}, "larger than the limit"),
    }
    for name, (changes, _) in bad.items():
        np.savez_compressed(folder / f"{name}_poses.npz", **CLIP | changes)
    np.savez(folder / "rateless_poses.npz", poses=poses, trans=CLIP["trans"])
    (folder / "cut_poses.npz").write_bytes((folder / "good_poses.npz").read_bytes()[:-100])
    np.savez(folder / "shape.npz", betas=np.zeros(16))  # AMASS has one for each subject
    reasons = {name: reason for name, (_, reason) in bad.items()}
    reasons |= {"rateless": "mocap_framerate: missing", "cut": "not a whole .npz"}

    printed = invoke(*sources, "--workers", 1).stdout
    assert "clips: 1\nchunks: 3\nskipped: 11\n" in printed and "  2: shorter than one chunk" in printed
    skipped = open_dataset(tmp_path / "data").index.skipped
    assert len(skipped) == len(reasons)
    for name, reason in reasons.items():
        assert reason in skipped[f"set/{name}"]


def test_a_list_selects_chunks_and_counts_those_that_are_not_there(sources, tmp_path):
    (tmp_path / "lists").mkdir()
    rows = "set/good.pkl,2,0.4\nset/good.pkl,3,0.5\nother/gone.pkl,0,0.6\nset/good.pkl,0,0.7\n"
    (tmp_path / "lists/sit.csv").write_text("rel_pkl,source_chunk_idx,target_h_raw\n" + rows)
    (tmp_path / "lists/turn.csv").write_text("rel_pkl,source_chunk_idx\nset/good.pkl,2\n")
    found = train(*sources, "--lists", tmp_path / "lists")["skills"]["sit"]
    assert found == {"listed": 4, "chunks": 2, "in_absent_clips": {"other": 1}, "past_a_clips_end": 1}
    dataset = open_dataset(tmp_path / "data")
    assert [part.tolist() for part in dataset.conditions("sit", ("height",))] == [[2, 0], [[0.4], [0.7]]]
    assert dataset.conditions("turn", ("yaw",))[1].item() == pytest.approx(RECORDED["yaw"][1], abs=1e-3)


@needs_release
def test_the_releases_lists_select_a_clip_of_theirs(sources, tmp_path):
    first = (RELEASE / "resources/motion/training/manifests/sit.csv").read_text().splitlines()[1].split(",")
    (clip := tmp_path / "amass" / first[0].replace(".pkl", "_poses.npz")).parent.mkdir(parents=True)
    np.savez(clip, **CLIP)
    assert train(*sources, "--release", RELEASE, "--workers", 1)["skills"].keys() == PARAMETERS.keys()
    rows, heights = open_dataset(tmp_path / "data").conditions("sit", ("height",))
    assert (rows[0], heights[0, 0]) == (int(first[1]), float(first[2]))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda p: (p / "smpl.npz").unlink(), "smpl.npz: No such file"),
        (lambda p: (p / "smpl.npz").write_bytes(b"\x80\x02}."), "smpl.npz: not a whole .npz archive"),
        (lambda p: np.savez(p / "smpl.npz", v_template=np.ones((9, 3)), J_regressor=np.ones((52, 9))), "not SMPL+H"),
        (lambda p: shutil.rmtree(p / "amass/set"), "holds no *_poses.npz"),
        (lambda p: (p / "amass/set/good_poses.npz").write_bytes(b""), "no clip can be used; set/good_poses.npz: not a"),
    ],
)
def test_unusable_sources_are_refused_and_leave_nothing(sources, tmp_path, spoil, cause):
    spoil(tmp_path)
    assert cause in refusal(*sources)
    assert not list(tmp_path.glob("data/*"))


def test_a_folder_in_use_is_left_alone(sources, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/mine").touch()
    assert "is not empty" in refusal(*sources) and (tmp_path / "data/mine").exists()


def test_after_an_interruption_the_same_command_works(sources, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("clawfleet.training.dataset.cut_chunks", interrupt)
        assert invoke(*sources).exit_code == 130
    assert train(*sources)["chunks"] == 3


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "version: this clawfleet reads 1, found 2"),
        ({"clips": {"a": [0, 4]}}, "chunks.npy: expected float32 of shape"),
        ({"skills": {"sit": {"rows": [3], "amounts": {}}}}, "skills.sit: "),
        ({"skills": {"sit": {"rows": [0], "amounts": {"height": []}}}}, "skills.sit: "),
    ],
)
def test_a_dataset_that_is_not_whole_is_refused(sources, tmp_path, change, cause):
    train(*sources)
    index = tmp_path / "data/dataset.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        open_dataset(tmp_path / "data")


HEAD = "rel_pkl,source_chunk_idx,height\n"
CLEAN = HEAD + "A/b c.pkl,3,0.5\nA/é.pkl,0,-1\n"


def read(folder, text):
    (folder / "sit.csv").write_bytes(text.encode())
    found = read_list(folder / "sit.csv")
    return found.clips, found.chunks, {name: column.tolist() for name, column in found.columns.items()}


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,\n",
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";").replace("0.5", "0,5"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace("height", "Target_H_Raw").replace(",3,", ",3.0,"),
        CLEAN.replace("/", "\\").replace(".pkl", "_poses.npz"),
        'note,height,source_chunk_idx,rel_pkl\n"a, b",5e-1,3,"A/b c.pkl"\n,-1,0,./A/é\n',
    ],
)
def test_a_list_as_people_save_it_reads_as_a_clean_one(tmp_path, text):
    assert read(tmp_path, text) == (["A/b c", "A/é"], [3, 0], {"height": [0.5, -1]})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "column rel_pkl: missing"),
        ("My list\n" + CLEAN, "column rel_pkl: missing; the first line must name the columns"),
        (HEAD + 'a,1,"0,5"\n', "line 2: height: expected a number, found '0,5'"),
        (HEAD.replace("\n", ",target_h_raw\n"), "column height: given twice"),
        (HEAD + "a,1,0,5\n", "line 2: expected 3 cells, found 4"),
        (HEAD + "a,-1,0\n", "line 2: source_chunk_idx: expected a whole number from 0, found '-1'"),
        (HEAD + "a,1.5,0\n", "line 2: source_chunk_idx: expected a whole"),
        (HEAD + "a,1,0\n\na,2,\n", "line 4: height: expected a number, found ''"),
        (HEAD + "a,1,0\na,2,nan\n", "line 3: height: expected a number"),
    ],
)
def test_a_bad_list_names_its_line_and_column(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"skill list .*sit.csv: {cause}"):
        read(tmp_path, text)


def test_the_releases_stop_is_stand_and_no_skill_has_two_lists(tmp_path):
    (tmp_path / "stop.csv").write_text(CLEAN)
    (tmp_path / "._stop.csv").write_bytes(b"\xff")
    assert list(read_lists(tmp_path)) == ["stand"]
    (tmp_path / "Stand.CSV").write_text(CLEAN)
    with pytest.raises(InputError, match="also lists the chunks of stand"):
        read_lists(tmp_path)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.text('ab ,"é'), st.integers(0, 10**6), st.floats(-1e6, 1e6)), min_size=1, max_size=5),
    st.text(',"\n a1.-\0', max_size=20),
)
def test_what_a_csv_writer_wrote_is_read_and_anything_else_is_read_or_refused(tmp_path_factory, rows, junk):
    folder = tmp_path_factory.mktemp("list")
    with (folder / "rows").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows((f"x{clip}.pkl", *rest) for clip, *rest in rows)
    clips, chunks, heights = map(list, zip(*rows, strict=True))
    text = HEAD + (folder / "rows").read_text(encoding="utf-8")
    assert read(folder, text) == ([f"x{clip}" for clip in clips], chunks, {"height": heights})
    try:
        assert read(folder, text + junk)[1][: len(rows)] == chunks
    except InputError as error:
        assert "line" in str(error)
