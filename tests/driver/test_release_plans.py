"""Planning a run of a release's episodes. Nothing here opens a world."""

import json
import shutil
from dataclasses import replace

import pytest

from clawfleet import InputError, RunConfig
from clawfleet.cli import run
from clawfleet.driver import estimate
from clawfleet.driver.config import load_runs
from clawfleet.driver.estimate import estimate as estimate_2
from clawfleet.driver.resume import manifest_for
from clawfleet.engine.release import paper
from clawfleet.engine.release import profile as roots
from clawfleet.engine.release.profile import HOME_VARIABLE
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.utils import machine
from tests.commands import invoke
from tests.data import RELEASE, needs_release
from tests.driver.support import model_file
from tests.releases import DEFAULTS, add_second_room, made_up_release, write, write_profile


def rehearse(config):
    return estimate.dry_run_rows(load_runs([config])[0])[0]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv(HOME_VARIABLE, raising=False)
    monkeypatch.setattr(roots, "installed_package", lambda: None)
    monkeypatch.setattr(machine, "gpu_count", lambda: 0)
    root = made_up_release(tmp_path / "release")
    add_second_room(root)
    model = model_file(tmp_path, "http://127.0.0.1:1/v1")
    return RunConfig(output=tmp_path / "run", release=root, episodes="fullval", model_config=model, prompts="builtin")


def keys(config, **changes):
    return [episode.key for episode in HumanClawTask(replace(config, **changes)).episodes]


def test_the_hours_of_an_estimate_allow_for_episodes_that_share_a_simulator(config):
    def hours(simulators):
        plan = HumanClawTask(replace(config, n_rollouts=20, workers_per_gpu=simulators))
        return estimate_2(plan, len(plan.episodes)).hours_left.middle

    assert hours(1) > 5 * hours(200)


def listing(*rows):
    return {"episodes": [dict(zip(("scene_id", "episode_id", "object_category"), row, strict=True)) for row in rows]}


def test_sets_and_selectors(config):
    assert keys(config, episodes="one") == ["boxroom_ep0_couch"] and len(keys(config, episodes="FullVal")) == 28
    assert keys(config, episodes="one", scene_id="twin", episode_id=2) == ["twin_ep2_bed"]
    assert keys(config, episode_id="2") == ["boxroom_ep2_bed", "twin_ep2_bed"]
    assert keys(config, offset=14, limit=1, n_rollouts=2) == ["twin_ep0_couch", "twin_ep0_couch_r01"]
    write(config.release / "resources/benchmark/val100.json", listing(("twin", "2", "bed"), ("boxroom", "0", "couch")))
    assert keys(config, episodes="val100") == ["twin_ep2_bed", "boxroom_ep0_couch"]


@needs_release
def test_val100_is_the_releases():
    plan = HumanClawTask(RunConfig(output="", release=RELEASE, episodes="val100", agent="random"))
    rows = json.loads((RELEASE / "resources/benchmark/val100.json").read_bytes())["episodes"]
    assert [episode.key for episode in plan.episodes] == [
        "{scene_id}_ep{episode_id}_{object_category}".format(**row) for row in rows
    ]


def test_a_relative_list_is_found_here_or_in_the_release_but_not_in_both(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(config.release / "mine.json", listing(("twin", "2", "bed")))
    assert keys(config, episodes="mine.json") == ["twin_ep2_bed"]
    write(tmp_path / "mine.json", listing(("house00", "0", "couch")))
    with pytest.raises(InputError, match="differ; give the full path"):
        keys(config, episodes="mine.json")
    (config.release / "mine.json").unlink()
    assert HumanClawTask(replace(config, episodes="mine.json")).generated


def test_the_episodes_imply_world_weights_and_prompts_wherever_a_release_is(config, monkeypatch):
    monkeypatch.setenv(HOME_VARIABLE, str(config.release))
    root, config = config.release, replace(config, release=None, prompts=None)
    generated, real = HumanClawTask(replace(config, episodes="builtin:1")), HumanClawTask(config)
    assert generated.habitat is generated.prompts is None and generated.weights.name != "miniature"
    assert real.habitat.dataset.parent == root / "scene" and real.weights.name == "miniature"
    assert real.weights.seed_path == root / DEFAULTS.motion.seed_pt
    with pytest.raises(InputError, match=r"prompts are in its code.*--prompts builtin"):
        _ = real.prompts
    assert HumanClawTask(replace(config, episodes="builtin:1", weights="release")).weights == real.weights
    assert HumanClawTask(replace(config, weights="builtin")).weights == generated.weights


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"release": None}, "no HumanCLAW release was found"),
        ({"release": "."}, "--release .: not a HumanCLAW release"),
        ({"profile": "nowhere"}, "configs/nowhere.json: No such file"),
        ({"episodes": "one", "scene_id": "twin"}, "episodes one: 14 match"),
        ({"offset": 28}, "cannot skip 28"),
        ({"world": "bullet"}, "need habitat"),
        ({"episodes": "builtin:1", "world": "habitat"}, "need bullet"),
        ({"episodes": "builtin:1", "agent_asset": "paper"}, "--agent-asset: is for Habitat"),
        ({"agent": "oracle", "model_config": None, "prompts": None}, "generated houses only"),
        ({"scene_dataset_config": "nowhere.json"}, "--scene-dataset-config: .*nowhere.json is missing"),
        ({"gpus": "0"}, "no GPU '0'; PyTorch sees no CUDA devices"),
        ({"device": "cuda"}, "--device cuda: PyTorch sees 0"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_written(config, changes, cause):
    with pytest.raises(InputError, match=cause):
        rehearse(replace(config, **changes))
    assert not config.output.exists()


@pytest.mark.parametrize(
    ("pattern", "content", "cause"),
    [
        ("scene/*.json", None, "benchmark.scene_dataset_config: .* is missing; run `clawfleet prepare-hssd"),
        ("scene/scenes/twin*", None, "twin.scene_instance.json: No such file"),
        ("scene/scenes/twin*", "{", "twin.scene_instance.json: not valid JSON"),
        ("scene/objects/*/bed.glb", None, "render_asset: bed.glb is missing"),
        ("scene/objects/*/*_bed.object_config.json", None, "has no template hcbv3r_boxroom_0002_bed"),
        ("scene/stages/*.glb", None, r"stage_config.json: render_asset: .* is missing"),
        ("motion/weights/**/*.pt", None, "motion.weights_root: .* holds no weight files"),
        ("motion/weights/skills/sit.pt", "cut", "sit.pt: has 3 bytes"),
        ("resources/agent/*/*.urdf", "<robot", "body .*urdf: unclosed token"),
        ("resources/agent/*/shift.npy", "text", "body shift .*: expected a NumPy array"),
        ("resources/metrics/*", '{"positions_m": []}', "rest joints .*: positions_m: "),
        ("src/**/*.json", "{,}", "physics config .*: not valid JSON"),
    ],
)
def test_a_missing_or_damaged_file_is_named(config, pattern, content, cause):
    for path in list(config.release.glob(pattern)):
        path.write_text(content) if content else path.unlink()
    with pytest.raises(InputError, match=cause):
        rehearse(config)


def test_the_model_config_must_suit_the_profile(config, tmp_path):
    with pytest.raises(InputError, match=r"model.json: temperature: profile .* requires 0.0"):
        rehearse(replace(config, model_config=model_file(tmp_path, "http://127.0.0.1:1", temperature=0.5)))
    write_profile(config.release, {"vlm.required_model_config_fields": ["reasoning_effort"]})
    with pytest.raises(InputError, match="reasoning_effort: missing, but profile"):
        rehearse(config)


def test_each_departure_from_the_paper_is_listed_and_none_is_invented(config, monkeypatch):
    plan = HumanClawTask(config)
    for name, value in ("EPISODES", 28), ("WEIGHTS_DIGEST", plan.weights.digest), ("_DIGESTS", plan.inputs["digests"]):
        monkeypatch.setattr(paper, name, value)

    def differences(**changes):
        return manifest_for(HumanClawTask(replace(config, **changes))).differences

    assert differences() == ["built-in prompts"]
    assert differences(limit=5, n_rollouts=2, max_steps=7, weights="builtin")[:2] == [
        "5 of the 28 episodes",
        "several rollouts of an episode",
    ]
    changed = {"physics.friction": 0.5, "rendering.lighting": "original", "metrics.nav_distance_m": 0.3}
    write_profile(config.release, changed | {"rendering.third_person_resolution": [64, 64]}, "other")
    assert differences(profile="other") == [*(f"profile key {key}" for key in changed), "built-in prompts"]
    for pattern in ("scenes/twin*", "stages/*.json", "stages/*.glb", "objects/*/*bed.object*", "objects/*/bed.glb"):
        (path,) = config.release.glob(f"scene/{pattern}")
        path.write_bytes((before := path.read_bytes()) + b" ")
        assert differences() == ["other scenes", "built-in prompts"], pattern
        path.write_bytes(before)


def test_a_scene_that_is_not_played_may_be_absent(config):
    (config.release / "scene/scenes/twin.scene_instance.json").unlink()
    assert list(HumanClawTask(replace(config, scene_id="boxroom")).scenes) == ["boxroom"]


def test_a_rollout_is_not_resumed_into_a_new_folder():
    with pytest.raises(InputError, match="--resume: give the run's folder"):
        invoke("rollout", "--scene-id", "x", "--resume")


def test_a_run_resumes_from_a_moved_release_but_not_from_an_edited_one(config, tmp_path):
    config.output.mkdir()
    manifest_for(HumanClawTask(config)).write(config.output)
    moved = replace(config, resume=True, release=shutil.move(config.release, tmp_path / "moved"))
    assert len(manifest_for(HumanClawTask(moved)).episodes) == 28
    write_profile(moved.release, {"physics.pjsc_lambda": 0.9})
    with pytest.raises(InputError, match=r"physics.pjsc_lambda was 1.0, now 0.9"):
        manifest_for(HumanClawTask(moved))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("run --output o --gpus none --workers-per-gpu 1 --metrics", ["boxroom_ep0_couch"]),
        ("rollout --scene-id twin --compute-metrics --device cpu", ["twin_ep0_couch"]),
        ("rollout --scene-id twin --object-category chair --episode-index 1", ["twin_ep6_chair"]),
        (
            "rollout --scene-id twin --episode-id 2 --episode-index 9 --n-rollouts 2",
            ["twin_ep2_bed", "twin_ep2_bed_r01"],
        ),
        (
            "batch --output-root o --max-parallel 4 --offset 13 --limit 2 --resume",
            ["boxroom_ep13_bed", "twin_ep0_couch"],
        ),
    ],
)
def test_the_releases_command_lines_pick_its_episodes(config, monkeypatch, command, expected):
    asked = []
    monkeypatch.setattr(run, "_evaluate", lambda config, *_: asked.append(config))
    shared = ["--release", str(config.release), "--model-config", str(config.model_config)]
    assert invoke(*command.split(), *shared).exit_code == 0
    assert keys(*asked) == expected


def test_config_prints_the_profile(config):
    done = invoke("config", "--release", str(config.release))
    assert json.loads(done.stdout) == json.loads(write_profile(config.release).read_bytes())


@pytest.mark.parametrize(
    ("visible", "wanted", "picked"),
    [(None, "auto", (0, 1, 2)), (None, "first", (0,)), (None, "2, 1", (2, 1)), ("4,GPU-ab,7", "7,GPU-ab", (2, 1))],
)
def test_gpus_are_named_as_the_driver_names_them_and_simulators_take_them_in_turn(
    config, monkeypatch, visible, wanted, picked
):
    monkeypatch.setattr(machine, "gpu_count", lambda: 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible) if visible else monkeypatch.delenv(
        "CUDA_VISIBLE_DEVICES", False
    )
    write_profile(config.release, {"motion.device": "cuda"})
    plan = HumanClawTask(replace(config, gpus=wanted))
    assert [plan.habitat_on(simulator).device for simulator in range(2 * len(picked))] == [*picked, *picked]
    assert plan.device == f"cuda:{picked[0]}"
    monkeypatch.setattr(machine, "gpu_name", lambda index: "another" if index == 1 else "one model")
    assert plan.devices == [f"cuda:{index}" for index in picked if index != 1]
    assert HumanClawTask(replace(config, gpus=wanted, device="cuda:1")).devices == ["cuda:1"]
    for bad in ("3", "7,7", ","):
        with pytest.raises(InputError, match="--gpus"):
            machine.pick_gpus(bad)
