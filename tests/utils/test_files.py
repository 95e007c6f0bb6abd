import itertools
import os
import threading

import pytest

from clawfleet.utils import files


def contents_of(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_file_is_replaced_only_if_the_block_succeeds(tmp_path):
    with files.atomic_file(tmp_path / "a") as draft:
        draft.write_text("old")
    with pytest.raises(KeyboardInterrupt), files.atomic_file(tmp_path / "a") as draft:
        draft.write_text("new")
        raise KeyboardInterrupt
    assert contents_of(tmp_path) == {"a": "old"}


def test_of_two_writers_of_a_folder_the_first_to_finish_wins(tmp_path):
    with pytest.raises(OSError), files.atomic_dir(tmp_path / "d") as slow, files.atomic_dir(tmp_path / "d") as quick:
        (slow / "a").write_text("slow")
        (quick / "a").write_text("quick")
    assert contents_of(tmp_path) == {"d/a": "quick"} and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("stale", [".d.draft", "d/.draft"])
def test_a_merge_clears_the_draft_of_a_killed_writer(tmp_path, stale):
    (tmp_path / stale).mkdir(parents=True)
    (tmp_path / stale / "half").touch()
    with files.atomic_dir(tmp_path / "d", merge=True) as draft:
        (draft / "a").write_text("new")
    assert contents_of(tmp_path) == {"d/a": "new"} and not (tmp_path / stale).exists()


def test_a_merge_keeps_other_files_and_moves_the_named_one_last(tmp_path):
    (tmp_path / "own").write_text("kept")
    (tmp_path / "index").mkdir()  # so that its move fails
    with pytest.raises(OSError), files.atomic_dir(tmp_path, merge=True, last="index") as draft:
        for name in "a", "index", "z":
            (draft / name).write_text("new")
    assert contents_of(tmp_path) == {"own": "kept", "a": "new", "z": "new"}


def test_files_wait_for_the_disk_side_by_side_and_each_is_written(tmp_path, monkeypatch):
    contents, together = {str(number): bytes([number]) for number in range(48)}, threading.Barrier(4, timeout=60)
    arrivals = itertools.count()
    monkeypatch.setattr(os, "fsync", lambda descriptor: next(arrivals) < 4 and together.wait())
    files.write_all_synced(tmp_path, contents)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == contents
