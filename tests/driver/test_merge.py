import json
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest

import clawfleet
from clawfleet import InputError, RunConfig
from clawfleet.bench.chaos import results_in
from clawfleet.driver import merge
from clawfleet.driver.merge import ShardRun, merge_manifests, merge_shards
from clawfleet.engine.release import paper
from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.store.sweep_order import read_sweep_order, write_sweep_order
from clawfleet.engine.tasks.humanclaw import HumanClawTask, set_differences
from clawfleet.engine.tasks.shards import cut_shard, partition
from clawfleet.engine.tasks.split import builtin_episodes
from clawfleet.mock.server import MockServer
from clawfleet.mock.settings import MockSettings
from clawfleet.utils.files import lock_folder
from tests.commands import invoke
from tests.driver.folders import edit_run, snapshot
from tests.driver.support import model_file
from tests.driver.sweeps import write_sweep


def test_shards_are_disjoint_whole_and_balanced_and_each_cuts_one_scene_at_most():
    rng = random.Random(0)
    for _ in range(300):
        scenes = rng.choices("abcdefghijkl", [rng.random() for _ in range(12)], k=rng.randint(1, 80))
        count = rng.randint(1, min(len(scenes), 14))
        shards = partition(scenes, count)
        assert sorted(place for shard in shards for place in shard) == list(range(len(scenes)))
        assert len(shards) == count and max(map(len, shards)) - min(map(len, shards)) <= 1
        assert sum(len({scenes[place] for place in shard}) for shard in shards) < len(set(scenes)) + count


def test_no_scene_is_cut_where_whole_ones_fill_a_shard():
    assert partition("aaabbcdd", 2) == [[3, 4, 6, 7], [0, 1, 2, 5]]  # jobs of any version have to agree on this


def test_a_shard_is_cut_after_the_other_selectors():
    config = RunConfig(output="", episodes="builtin:40", agent="random", offset=3, limit=5, n_rollouts=2)
    parts = [HumanClawTask(replace(config, shard=text)).episodes for text in ("1/3", " 2 / 3 ", "03/3")]
    assert Counter(episode for part in parts for episode in part) == Counter(HumanClawTask(config).episodes)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *(({"shard": text}, "I counts from 1 to N") for text in ("0/2", "3/2", "1", "1/0", "-1/2", "", 0.5)),
        ({"shard": "1/3"}, "more shards than episodes, of which there are 2"),
        ({"shard": "1/2", "extend": True}, "cannot go with --extend"),
    ],
)
def test_a_bad_shard_is_refused(tmp_path, flags, cause):
    with pytest.raises(InputError, match=f"--shard.*{cause}"):
        clawfleet.run(RunConfig(output=tmp_path, episodes="builtin:2", agent="random", serial=True, **flags))


@pytest.fixture(scope="module")
def sharded(undisturbed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    with MockServer(MockSettings()) as server:
        config = RunConfig(output="", model_config=model_file(folder, server.base_url), **undisturbed.flags)
        for index in 1, 2:
            assert clawfleet.run(replace(config, output=folder / f"s/{index}", shard=f"{index}/2")).complete
    return folder / "s", config


@pytest.fixture
def shards(sharded, tmp_path):
    return sorted(shutil.copytree(sharded[0], tmp_path / "s").iterdir())


def test_merged_shards_are_the_unsharded_run(undisturbed, sharded, shards, tmp_path):
    before, output = snapshot(tmp_path / "s"), tmp_path / "all"
    done = invoke("merge", *reversed(shards), "--output", output, "--json")
    assert done.exit_code == 0 and json.loads(done.stdout)["counts"]["episodes"] == 2
    assert results_in(output) == undisturbed.files and snapshot(tmp_path / "s") == before
    assert clawfleet.load_run(output).bill == undisturbed.result.bill
    ours, theirs = (read_manifest(o).model_dump(exclude={"launches", "health"}) for o in (output, undisturbed.output))
    assert ours == theirs
    assert [launch["shard"] for launch in read_manifest(output).launches] == ["1/2", "2/2"]
    assert "Time of shard 2/2: " in invoke("metrics", output).stdout
    assert invoke("compare", output, undisturbed.output).exit_code == 0

    shutil.rmtree(next(output.glob("*/rollout_00")))
    assert clawfleet.run(replace(sharded[1], output=output, resume=True)).complete  # its server is gone
    assert results_in(output) == undisturbed.files


def test_a_resumed_shard_merges_and_a_lost_folder_comes_from_its_journal(undisturbed, sharded, shards, tmp_path):
    with pytest.raises(InputError, match=r"cannot resume.*shard was 1/2, now 2/2"):
        clawfleet.run(replace(sharded[1], output=shards[0], shard="2/2", resume=True))
    assert clawfleet.run(replace(sharded[1], output=shards[0], shard="1/2", resume=True)).complete
    shutil.rmtree(next(shards[1].glob("*/rollout_00")))
    merge_shards(shards, tmp_path / "all")
    assert results_in(tmp_path / "all") == undisturbed.files and not list(shards[1].glob("*/rollout_00"))


def test_a_journal_cannot_lead_out_of_the_folder(sharded, shards, caplog):
    path = next(shards[0].glob("journal/*"))
    log, data = journal.read(path)
    start = replace(log.start, episode=replace(log.start.episode, scene_id="../out"))
    path.write_bytes(journal.encode(start) + data[len(journal.encode(log.start)) :])
    shutil.rmtree(next(shards[0].glob("*/rollout_00")))
    clawfleet.run(replace(sharded[1], output=shards[0], shard="1/2", resume=True, budget="1 token"))
    assert "is of another episode" in caplog.text and len([*shards[0].glob("damaged/*")]) == 1
    assert sorted(shards[0].parent.iterdir()) == shards


def test_a_sharded_sweep_cannot_stop_early(tmp_path):
    model_file(tmp_path, "http://127.0.0.1:1/v1")
    file = write_sweep(tmp_path, ["model"], 'shard = "1/2"\n[early_stop]\nwidth = 60')
    with pytest.raises(InputError, match="cannot go with shard"):
        clawfleet.sweep(clawfleet.SweepConfig(file=file))


def test_sharded_sweeps_are_merged_run_by_run(undisturbed, shards, tmp_path):
    for shard in shards:
        for model in "ab":
            shutil.copytree(shard, tmp_path / f"sweep{shard.name}/{model}/baseline/seed-0")
    for folder in tmp_path.glob("sweep*"):
        write_sweep_order(folder, sorted(folder.glob("*/*/*"), reverse=True))
    merge_shards(sorted(tmp_path.glob("sweep*")), tmp_path / "all")
    assert read_sweep_order(tmp_path / "all") == sorted(tmp_path.glob("all/*/*/seed-0"), reverse=True)
    assert [results_in(run) for run in tmp_path.glob("all/*/baseline/seed-0")] == [undisturbed.files] * 2


def test_whether_it_is_comparable_is_judged_on_the_whole_set(shards):
    whole, stored = builtin_episodes(), read_manifest(shards[0])
    settings = stored.settings.model_copy(update={"release": {}})

    def merged(whole, *others):
        parts = []
        for shard in (cut_shard(f"{index}/3", whole) for index in (1, 2, 3)):
            episodes = [whole[place] for place in shard.places]
            differences = [*set_differences(episodes, False), *others]
            fields = {"settings": settings, "episodes": episodes, "differences": differences}
            parts.append(ShardRun(shards[0], stored.model_copy(update=fields), shard))
        manifest = merge_manifests(parts)
        assert manifest.episodes == whole
        return manifest.comparable, manifest.differences

    assert len(whole) == paper.EPISODES and merged(whole) == (True, [])
    assert merged(whole, "bfloat16") == (False, ["bfloat16"])
    assert merged(whole[:100], "bfloat16") == (False, ["100 of the 1,218 episodes", "bfloat16"])


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda run: run["settings"].update(seed=7), "2/2 in .*other settings than shard 1/2 .*seed was 0, now 7"),
        (lambda run: run["shard"].update(digest="0"), "cut from other episodes"),
        (lambda run: run["shard"].update(count=3), "is one of 3, but shard 1/2"),
        (lambda run: run["shard"].update(index=1), "overlaps shard 1/2"),
        (lambda run: run["episodes"][0].update(episode_id="99"), "not the set that they were cut from"),
        (lambda run: run["episodes"][0].update(scene_id="../x"), "not a folder name"),
        (lambda run: run["episodes"].append(run["episodes"][0] | {"rollout": 1}), "has been extended"),
        (lambda run: run.update(shard=None), "was not run with --shard"),
        (lambda run: run.update(status="running"), r"2/2 in .*is unfinished \(killed\)"),
        (lambda run: run.update(status="incomplete", cause="no quota"), r"is unfinished \(no quota\)"),
    ],
)
def test_shards_that_do_not_add_up_are_refused_by_name(shards, tmp_path, edit, cause):
    edit_run(shards[1], edit)
    with pytest.raises(InputError, match=cause):
        merge_shards(shards, tmp_path / "all")
    assert list(tmp_path.iterdir()) == [tmp_path / "s"]


def test_a_merge_that_cannot_be_made_leaves_nothing(shards, tmp_path, monkeypatch):
    def refused(cause, folders=shards, output=tmp_path / "all"):
        before = snapshot(tmp_path / "s")
        with pytest.raises(InputError, match=cause):
            merge_shards(folders, output)
        assert list(tmp_path.iterdir()) == [tmp_path / "s"] and snapshot(tmp_path / "s") == before

    def fill_disk(*_):
        raise OSError(28, "No space left on device")

    refused("cannot be merged without 2/2", shards[:1])
    refused("overlaps", [*shards, shards[0]])
    refused("already exists", output=shards[0])
    refused("lies inside", output=shards[0] / "all")
    refused("No such file", [*shards, tmp_path / "absent"])
    with lock_folder(shards[1], ""):
        refused("is live")
    with monkeypatch.context() as patch:
        patch.setattr(merge, "write_summary", fill_disk)
        refused("No space left")
    shutil.rmtree(shards[1] / "journal")
    shutil.rmtree(next(shards[1].glob("*/rollout_00")))
    refused("has lost the files of house00_ep")


def test_shards_from_different_machines_are_merged_with_a_warning(shards, tmp_path, caplog):
    edit_run(shards[1], lambda run: run["launches"][0].update(environment={}))
    merge_shards(shards, tmp_path / "all")
    assert "different processors" in caplog.text and "prices" not in caplog.text
