import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import clawfleet
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest
from clawfleet.engine.motion.skills import PAPER_SKILLS
from clawfleet.engine.motion.weights import open_weights
from clawfleet.training.checkpoint import read_checkpoint
from clawfleet.training.dataset import open_dataset
from tests.data import RELEASE_CODE, needs_release_code
from tests.training.support import CROUCH, refusal, train, write_config

STORED = sorted(Path(__file__).with_name("stored").iterdir())  # one for each format version; never rewrite them


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    flags = "--data", data, "--config", write_config(folder), "--output", folder / "mine", "--steps", 2
    train("base", *flags)
    train("skill", "all", *flags)
    return folder / "mine"


@pytest.fixture
def crouch(data, tmp_path):
    (tmp_path / "crouch.json").write_text(json.dumps(CROUCH))
    flags = "--declaration", tmp_path / "crouch.json", "--weights", "builtin", "--steps", 2
    return *flags, "--data", data, "--output", tmp_path / "run"


def test_exported_weights_are_the_checkpoints_and_run_an_episode(run, tmp_path):
    result = train("export", run, "--output", tmp_path / "weights")
    weights = open_weights(load_manifest(Path(result["manifest"])))
    assert not result["warnings"] and set(result["skills"]) == set(PAPER_SKILLS)
    networks = {"base": weights.base(rounded=False)} | {f"skills/{s}": weights.control(s) for s in PAPER_SKILLS}
    for part, network in networks.items():
        torch.testing.assert_close(network.state_dict(), read_checkpoint(run / part).network, rtol=0, atol=0)
    flags = {"agent": "oracle", "episodes": "builtin:1", "max_steps": 1, "serial": True}
    assert clawfleet.run(clawfleet.RunConfig(output=tmp_path / "run", weights=result["manifest"], **flags)).complete


@needs_release_code
def test_the_releases_loader_takes_an_export(run, tmp_path):
    manifest = train("export", run, "--output", tmp_path)["manifest"]
    load = f"load_skill_models({list(PAPER_SKILLS)}, weights_root='.', manifest_path={manifest!r}, device='cpu')"
    code = f"import sys; sys.path.append({str(RELEASE_CODE.parent)!r})\n"
    code += f"from humanclaw_bench.motion.checkpoints import load_skill_models\nprint(len({load}))"
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["8"], done.stderr


def test_a_further_skill_is_one_more_file_and_no_other_byte_changes(crouch, tmp_path):
    train("skill", "crouch", *crouch)
    extended = load_manifest(Path(train("export", tmp_path / "run", "--output", tmp_path / "new")["manifest"]))
    given = load_manifest(BUNDLED)
    assert list(extended.skills) == [*given.skills, "crouch"]
    assert extended.declared["crouch"].prompt == CROUCH["prompt"]
    assert extended.seed_path == tmp_path / "new/seed.pt"
    assert extended.base_path.read_bytes() == given.base_path.read_bytes()
    for name, entry in given.skills.items():
        assert extended.skills[name].path.read_bytes() == entry.path.read_bytes()
        assert vars(extended.skills[name]) | {"path": entry.path} == vars(entry)


def test_weights_with_no_starting_pose_do_not_get_the_bundled_one_for_good(crouch, tmp_path):
    given = shutil.copytree(BUNDLED.parent, tmp_path / "given") / BUNDLED.name
    given.write_text(json.dumps({key: value for key, value in json.loads(given.read_text()).items() if key != "seed"}))
    pose = given.with_name("seed.pt").rename(tmp_path / "pose.pt")
    train("skill", "crouch", *crouch, "--weights", given)
    manifest = Path(train("export", tmp_path / "run", "--output", tmp_path / "new")["manifest"])
    assert load_manifest(manifest, default_seed=pose).seed_path == pose


def test_a_skill_that_its_data_or_name_does_not_fit_is_refused_before_training(crouch, tmp_path):
    assert "needs --declaration" in refusal("skill", "crouch", *crouch[2:])
    assert "no chunks of kneel" in refusal("skill", "kneel", *crouch)
    assert "skill name '../x'" in refusal("skill", "../x", *crouch)
    assert "holds no base" in refusal("skill", "sit", *crouch[4:])
    for change, cause in ({"name": "depth"}, "named depth"), ({"min": 50, "max": 85}, "none is in the declared range"):
        (tmp_path / "crouch.json").write_text(json.dumps(CROUCH | {"parameters": [CROUCH["parameters"][0] | change]}))
        assert cause in refusal("skill", "crouch", *crouch)
    assert not (tmp_path / "run").exists()


def test_skills_are_exported_only_with_the_base_that_they_were_trained_on(run, data, tmp_path):
    assert "another base" in refusal("export", run, "--output", tmp_path / "out", "--weights", "builtin")
    shutil.copytree(run / "base", (copy := tmp_path / "copy") / "base")
    train("base", "--data", data, "--config", run.with_name("paper.toml"), "--output", copy, "--steps", 3, "--resume")
    shutil.copytree(run / "skills", copy / "skills")
    assert "another base" in refusal("export", copy, "--output", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_base_that_skills_were_trained_on_takes_no_more_steps(run, data):
    command = "base", "--data", data, "--config", run.with_name("paper.toml"), "--output", run, "--resume", "--steps"
    stored = (run / "base/checkpoint.pt").read_bytes()
    assert "would spoil side_walk, sit, stand" in refusal(*command, 3)
    assert train(*command, 2)["base"]["steps"] == 2
    assert (run / "base/checkpoint.pt").read_bytes() == stored


def test_a_skill_on_another_base_than_its_runs_is_refused_before_training(run, crouch):
    assert "side_walk was trained on another base" in refusal("skill", "crouch", *crouch[:-1], run)
    assert not (run / "skills/crouch").exists()


def test_the_starting_pose_is_a_stand_even_if_the_base_was_trained_on_data_with_no_list_of_it(
    generated, data, tmp_path
):
    sources = "--amass", generated / "amass", "--smpl", generated / "smpl.npz"
    (lists := tmp_path / "lists").mkdir()
    shutil.copy(generated / "lists/sit.csv", lists)
    train("prepare", *sources, "--lists", lists, "--output", tmp_path / "bare", "--workers", 1)
    flags = "--config", write_config(tmp_path), "--output", tmp_path / "run", "--steps", 1
    train("base", "--data", tmp_path / "bare", *flags)
    train("skill", "stand", "--data", data, *flags)
    manifest = Path(train("export", tmp_path / "run", "--output", tmp_path / "weights")["manifest"])
    np.testing.assert_array_equal(open_weights(load_manifest(manifest)).seed, open_dataset(data).seed_pose())


@pytest.mark.parametrize("stored", STORED, ids=lambda path: path.name)
def test_a_stored_dataset_and_checkpoints_resume_and_export(stored, tmp_path):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    flags = "--data", stored / "data", "--config", stored / "config.toml", "--output", run, "--resume"
    assert train("base", *flags)["base"]["steps"] == 2
    assert train("skill", "sit", *flags, "--steps", 3)["sit"]["steps"] == 3
    assert torch.equal(
        read_checkpoint(run / "skills/sit").losses[:2], read_checkpoint(stored / "run/skills/sit").losses
    )
    result = train("export", run, "--output", tmp_path / "weights")
    assert result["skills"] == ["sit"] and "also needs walk_forward" in result["warnings"][0]
