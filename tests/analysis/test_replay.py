import io
import json
import random
import zipfile
from contextlib import suppress

import numpy as np
import pytest

from clawfleet.analysis.replay import StoredRollout, WorldLoader, find_rollouts
from clawfleet.engine.store.trajectories import AFTER, BEFORE, MANIFEST
from clawfleet.errors import InputError
from tests.analysis.rollouts import OURS, THE_RELEASES, brief, copied, edit_arrays, edit_json
from tests.commands import invoke
from tests.data import needs_habitat, needs_release_code
from tests.releases import made_up_release, room_release


def test_a_stored_rollout_replays_and_each_planted_deviation_is_found_in_its_place(tmp_path):
    def plant(arrays):
        arrays["transl"][17, 0] += 0.25
        arrays["object_001_position"][3, 2] += 0.5
        arrays["object_002_position"][:] = np.nan  # not recorded
        arrays["object_003_rotation"] *= -1  # the same rotation
        arrays["body_pose"][29, 40, 0] = np.radians(10)

    copied(tmp_path / "a")
    edit_arrays(copied(tmp_path / "b") / AFTER, plant)
    (copied(tmp_path / "c") / BEFORE).unlink()
    done = invoke("replay", tmp_path, "--json")
    found = json.loads(done.stdout)
    sound, planted = found["rollouts"]
    assert done.exit_code == 1 and list(found["failed"]) == [str(tmp_path / "c")]
    assert sound["within_tolerance"] and sound["frames"] == 30 and not planted["within_tolerance"]
    root, thing, joint = (planted["deviations"][kind] for kind in ("root_m", "object_m", "joint_degrees"))
    assert root == {"size": pytest.approx(0.25, abs=1e-3), "part": "pelvis", "frame": 17, "step": 1}
    assert thing == {
        "size": pytest.approx(0.5, abs=1e-3),
        "part": StoredRollout(OURS).object_names[1],
        "frame": 3,
        "step": 0,
    }
    assert (joint["size"], joint["frame"]) == (pytest.approx(10), 29) and found["largest"]["object_degrees"] < 0.1


def test_replay_simulates_the_stored_chunks(tmp_path):
    edit_arrays(brief(tmp_path / "r") / BEFORE, lambda arrays: arrays["xb_world_75"][1:, 0].__iadd__(0.05))
    done = invoke("replay", tmp_path)
    assert done.exit_code == 1 and "0 of 1 rollouts" in done.stdout and "pelvis at step" in done.stdout
    assert invoke("replay", tmp_path, "--tolerance-m", 1, "--tolerance-degrees", 180).exit_code == 0


def test_an_episode_that_stopped_at_once_replays(tmp_path):
    edit_arrays(brief(tmp_path / "r", steps=0) / AFTER, lambda arrays: arrays.update(object_names=np.array([])))
    assert json.loads(invoke("replay", tmp_path, "--json").stdout)["ok"]


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (MANIFEST, lambda row: row.update(schema="humanclaw_replay_v2"), "schema: .*humanclaw_replay_v1"),
        (MANIFEST, lambda row: row["episode"].update(scene_label="../x"), "not a generated house"),
        (MANIFEST, lambda row: row["episode"].update(scene_label="house03"), "differ from the loose objects"),
        (MANIFEST, lambda row: row["episode"].update(object_category="piano"), "has no piano"),
        (BEFORE, lambda arrays: arrays.update(step_starts=np.array([0, 99])), "step_starts: expected rising"),
        (BEFORE, lambda arrays: arrays["xb_world_75"].fill(np.inf), "xb_world_75: .* not finite"),
        (AFTER, lambda arrays: arrays.update(transl=np.array([{}])), "transl: missing, or not a plain array"),
        (AFTER, lambda arrays: arrays.update(body_pose=np.zeros((30, 21, 3))), r"body_pose: .*\(30, 54, 3\)"),
        (AFTER, lambda arrays: arrays.update(object_names=np.array(["ghost"])), "'ghost' is not among"),
    ],
)
def test_a_bad_rollout_is_refused_with_its_field(tmp_path, name, edit, message):
    (edit_json if name == MANIFEST else edit_arrays)(copied(tmp_path / "r") / name, edit)
    with pytest.raises(InputError, match=message):
        invoke("replay", tmp_path)


def test_a_damaged_archive_is_read_as_it_was_or_refused(tmp_path):
    rng, data, sound = random.Random(0), (OURS / AFTER).read_bytes(), StoredRollout(OURS)
    refused = 0
    for _ in range(60):
        at = rng.choice([rng.randrange(len(data)), len(data) - rng.randrange(1, 3000)])
        (tmp_path / AFTER).write_bytes(data[:at] + rng.choice([b"", rng.randbytes(2) + data[at + 2 :]]))
        rollout, refused = StoredRollout(OURS, tmp_path / AFTER), refused + 1
        rollout.before = sound.before
        with suppress(InputError):
            assert np.array_equal(rollout.poses.body_pose, sound.poses.body_pose)
            refused -= 1
    assert refused > 30


def test_a_header_that_claims_terabytes_is_refused_unread(tmp_path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (10**12, 3)})
    with zipfile.ZipFile(tmp_path / AFTER, "w") as archive:
        archive.writestr("transl.npy", header.getvalue())
    with pytest.raises(InputError, match="shorter than its header says"):
        _ = StoredRollout(OURS, tmp_path / AFTER).poses


def test_drafts_and_loops_of_links_are_skipped(tmp_path):
    with pytest.raises(InputError, match="holds no rollout"):
        find_rollouts(tmp_path)
    for name in ("e/rollout_00", "e/.rollout_01.draft"):
        copied(tmp_path / name)
    (tmp_path / "e" / "loop").symlink_to(tmp_path)
    assert find_rollouts(tmp_path) == [tmp_path / "e" / "rollout_00"]


def test_a_rollout_from_another_machine_finds_its_files_in_the_release_and_names_those_that_differ(tmp_path):
    def move(row):
        row["physics"]["friction"] = 0.7
        for asset in row["assets"].values():
            asset["path"] = f"/their/HumanCLAW/{asset['path']}"

    root, folder = made_up_release(tmp_path / "release"), copied(tmp_path / "r", THE_RELEASES)
    edit_json(folder / MANIFEST, move)
    setup, changed = WorldLoader(root).setup(StoredRollout(folder))
    assert setup.friction == 0.7 and setup.dataset == root / "scene" / "boxroom.scene_dataset_config.json"
    assert str(setup.urdf) in changed and str(setup.dataset) not in changed
    setup.urdf.unlink()
    with pytest.raises(InputError, match=r"assets\.agent_urdf: .* give --release"):
        WorldLoader(root).setup(StoredRollout(folder))


@needs_habitat
@needs_release_code
def test_the_releases_own_rollout_replays_in_habitat(tmp_path):
    found = json.loads(invoke("replay", THE_RELEASES, "--release", room_release(tmp_path / "r"), "--json").stdout)
    assert found["ok"] and [(r["world"], r["changed_files"]) for r in found["rollouts"]] == [("habitat", [])]
