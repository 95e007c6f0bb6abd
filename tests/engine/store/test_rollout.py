import hashlib
import json
import os
import stat
from dataclasses import replace

import numpy as np
import pytest

from clawfleet.engine.agent.actions import stop
from clawfleet.engine.agent.decision import Decision, Exchange
from clawfleet.engine.metrics.score import score, without_own_metrics
from clawfleet.engine.records import EpisodeLog, Step
from clawfleet.engine.store import rollout
from clawfleet.utils import files
from tests.data import GOLDEN
from tests.driver.support import logs_in

RECORDED = sorted((GOLDEN / "world" / "rollout").glob("*/rollout_00"))


@pytest.fixture
def log(undisturbed):
    return logs_in(undisturbed.output)[0]


def layout(value):
    return [(key, layout(inner)) for key, inner in value.items()] if isinstance(value, dict) else None


@pytest.mark.golden
@pytest.mark.parametrize("theirs", RECORDED, ids=lambda path: path.parent.name)
def test_the_folder_has_the_releases_layout(undisturbed, log, theirs):
    ours = rollout.rollout_path(undisturbed.output, log.start.episode)

    def both(name):
        return (json.loads((folder / name).read_bytes()) for folder in (ours, theirs))

    assert len({str(layout(without_own_metrics(row))) for row in both("metrics.json")}) == 1
    assert len(set(map(tuple, both("step000_percept_mid_low.json")))) == 1
    mine, recorded = both("replay_manifest.json")
    assert list(mine) == list(recorded)
    for section in ("episode", "execution", "replay", "initial_state", "files"):
        assert layout(mine[section]) == layout(recorded[section])
    for name, facts in mine["files"].items():
        assert hashlib.sha256((ours / name).read_bytes()).hexdigest() == facts["sha256"]
        mine_arrays, their_arrays = (
            {key: (a.ndim, a.dtype.kind == "U" or a.dtype) for key, a in np.load(folder / name).items()}
            for folder in (ours, theirs)
        )
        assert their_arrays.items() <= mine_arrays.items()
        assert all(key.startswith("object_") for key in mine_arrays.keys() - their_arrays.keys())


def test_the_arrays_hold_the_frames_of_the_journal_without_the_reset(undisturbed, log):
    folder = rollout.rollout_path(undisturbed.output, log.start.episode)
    before, after = np.load(folder / "trajectory_before.npz"), np.load(folder / "trajectory_after.npz")
    assert before["step_starts"].tolist() == [0, 15, 30] and after["frame_step"].tolist() == sorted([0, 1, 2] * 15)
    np.testing.assert_array_equal(before["xb_world_75"][15:30], log.moves[1].chunk)
    np.testing.assert_array_equal(after["transl"][:15], log.moves[0].played.poses.transl)
    np.testing.assert_array_equal(after["object_001_position"][30:], log.moves[2].played.poses.object_position[:, 1])


def test_a_stop_at_the_first_step_gives_empty_arrays_and_keeps_odd_text(log, tmp_path):
    exchange = Exchange(stage="planner", prompt="é", response="\ud83d", error="unusable")
    decision = Decision(action=stop(), proposed=stop(), visible_state="", exchanges=[exchange])
    outcome = rollout.write_rollout(
        tmp_path, EpisodeLog(log.start, [], [Step(step=0, decision=decision, agent_s=0, move=None)])
    )
    folder = rollout.rollout_path(tmp_path, log.start.episode)
    after = np.load(folder / "trajectory_after.npz")
    assert (after["body_pose"].shape, after["object_names"].shape) == ((0, 54, 3), (0,))
    assert outcome.metrics["success"]["active_stop"] and outcome.metrics["action_quality"]["motion_jerk_m_s3"] is None
    text = (folder / "step000_percept_mid_low.json").read_text(encoding="utf-8")
    assert "é" in text and json.loads(text) == {"prompt": "é", "response": "\ud83d", "error": "unusable"}


def test_a_write_that_fails_at_the_last_file_leaves_no_rollout(log, tmp_path, monkeypatch):
    write = files.write_synced

    def fail_on_metrics(path, data):
        if path.name == "metrics.json":
            raise OSError("disk full")
        write(path, data)

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(files, "write_synced", fail_on_metrics)
        rollout.write_rollout(tmp_path, log)
    assert not rollout.rollout_path(tmp_path, log.start.episode).exists()
    outcome = rollout.write_rollout(tmp_path, log)
    assert rollout.read_rollout(tmp_path, log.start.episode, metrics=True) == outcome
    assert [path.name for path in tmp_path.glob("*/*")] == ["rollout_00"]


def test_a_folder_gets_its_name_only_after_all_its_bytes_and_entries_are_synced(log, tmp_path, monkeypatch):
    folder, synced, sync = rollout.rollout_path(tmp_path, log.start.episode), {}, os.fsync

    def state(file):
        facts = os.stat(file)  # noqa: PTH116 (it may be a descriptor)
        return facts.st_ino, len(list(os.scandir(file))) if stat.S_ISDIR(facts.st_mode) else facts.st_size

    def note(descriptor):
        inode, contents = state(descriptor)
        sync(descriptor)
        if not folder.exists():
            synced[inode] = contents

    monkeypatch.setattr(os, "fsync", note)
    rollout.write_rollout(tmp_path, log)
    assert synced == dict(map(state, [folder, *folder.iterdir()])) and len(synced) > 9


def test_an_unfinished_episode_has_no_score(log):
    with pytest.raises(ValueError, match="unfinished"):
        score(replace(log, steps=log.steps[:-1]))


def test_find_counts_the_view_before_a_decision_and_never_the_last_one(log):
    def with_pixels_after(index):
        def seen(step):
            view = replace(step.move.played.view, target_pixels=500 * (step.step == index))
            return replace(step, move=replace(step.move, played=replace(step.move.played, view=view)))

        spawn = replace(log.start.spawn, view=replace(log.start.spawn.view, target_pixels=0))
        return score(EpisodeLog(replace(log.start, spawn=spawn), log.calls, [seen(step) for step in log.steps]))

    assert [with_pixels_after(index)["success"]["geo_find_sr"] for index in range(3)] == [True, True, False]
