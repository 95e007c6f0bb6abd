import gzip
import hashlib
import json
import os
import shutil
from collections import Counter

import pytest

from clawfleet.engine.release import dataset as split
from clawfleet.engine.release import paper
from clawfleet.engine.release.dataset import load_split
from clawfleet.engine.release.profile import PAPER_PROFILE
from clawfleet.engine.release.release import Release
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.errors import InputError
from tests.data import RELEASE, needs_release
from tests.releases import edit_shard, made_up_release


@pytest.fixture
def root(tmp_path):
    return made_up_release(tmp_path)


@needs_release
def test_the_releases_split_body_and_rest_joints_are_known_as_the_papers():
    release = Release.open(RELEASE, PAPER_PROFILE)
    found = release.split()
    assert found.episodes[0].key == "102343992_ep0_bed" and sum(map(len, found.goals.values())) == 1651
    counts = {"bed": 218, "couch": 231, "toilet": 148, "chair": 231, "potted_plant": 205, "tv": 185}
    assert Counter(episode.object_category for episode in found.episodes) == counts
    (dataset,) = RELEASE.glob("resources/hssd/*/*.scene_dataset_config.json")
    described = paper.describe(release.profile, found, release.habitat(found, dataset, None), {}, release.scoring())
    assert paper.differences(described) == ["other scenes"]


@needs_release
def test_a_dataset_with_hssds_configs_and_mesh_sizes_is_known_as_the_papers(tmp_path):
    source = RELEASE / "resources" / "hssd" / "humanclaw-hssd-val41"
    if not (source / "asset_requirements.json").exists():
        pytest.skip("the release's scenes are absent")
    pins = json.loads((source / "asset_requirements.json").read_bytes())["assets"]
    dataset = shutil.copytree(source, tmp_path / "hssd") / "hssd-hab.scene_dataset_config.json"
    (dataset.parent / "stages").mkdir()
    for folder, files in ("objects/humanclaw", pins["objects"]), ("stages", pins["stages"]):
        for name, pin in files.items():
            path = dataset.parent / folder / name
            if name.endswith(".json"):
                stage = {"render_asset": name.replace("stage_config.json", "glb"), "up": [0, 1, 0], "front": [0, 0, -1]}
                stage |= {"margin": 0.01, "friction_coefficient": 0.8, "restitution_coefficient": 0.0}
                path.write_text(json.dumps(stage, indent=4))
                assert hashlib.sha256(path.read_bytes()).hexdigest() == pin["sha256"]
            else:
                path.touch()
                os.truncate(path, pin["size_bytes"])
    plan = HumanClawTask(RunConfig(output="", release=RELEASE, scene_dataset_config=dataset, agent="random"))
    assert paper.differences(plan.inputs) == [], plan.inputs["digests"]


@needs_release
def test_a_start_without_offset_and_yaw_is_placed_by_its_habitat_pose(tmp_path):
    source = min(RELEASE.glob("resources/benchmark/episodes/val/content/*"))
    shard = json.loads(gzip.decompress(source.read_bytes()))
    shipped = [(*row.pop("init_offset")[:2], row.pop("init_yaw")) for row in shard["episodes"]]
    (tmp_path / "content").mkdir()
    (tmp_path / "content" / source.name).write_bytes(gzip.compress(json.dumps(shard).encode(), 1))
    for episode, start in zip(load_split(tmp_path).episodes, shipped, strict=True):
        assert (*episode.init_offset[:2], episode.init_yaw) == pytest.approx(start, abs=1e-3)


def test_a_scene_may_be_named_by_its_path_and_an_id_by_a_number(root):
    clean = load_split(root / "episodes" / "val")
    loosely = {"scene_id": "data/scenes/boxroom.scene_instance.json", "episode_id": 0}
    edit_shard(root, lambda shard: shard["episodes"][0].update(loosely))
    assert load_split(root / "episodes" / "val") == clean


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda shard: shard["episodes"][1].update(episode_id="0"), "episodes.1: scene boxroom already has"),
        (lambda shard: shard["episodes"][1].update(episode_id="../x"), "episodes.1.episode_id: string should match"),
        (lambda shard: shard["episodes"][2].update(init_yaw=float("nan")), "episodes.2.init_yaw: .* finite"),
        (lambda shard: shard["goals_by_category"].clear(), "goals_by_category.boxroom_couch: no goal"),
    ],
)
def test_a_bad_shard_is_refused_with_its_field(root, edit, cause):
    edit_shard(root, edit)
    with pytest.raises(InputError, match=f"boxroom.json.gz: {cause}"):
        load_split(root / "episodes" / "val")


def test_a_cut_huge_or_absent_shard_is_refused(root, monkeypatch):
    folder = root / "episodes" / "val"
    (path,) = folder.glob("content/*")
    with monkeypatch.context() as patch, pytest.raises(InputError, match="more than the limit"):
        patch.setattr(split, "MAX_SHARD_BYTES", 100)
        load_split(folder)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(InputError, match=f"episode shard {path}: Compressed file ended"):
        load_split(folder)
    path.unlink()
    with pytest.raises(InputError, match="no episodes"):
        load_split(folder)
