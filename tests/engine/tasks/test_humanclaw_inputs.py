"""Choosing episodes, and reading and checking a release's inputs before a run. Nothing here opens a world."""

import json
import shutil
from dataclasses import replace

import pytest

from clawfleet.cli import run
from clawfleet.driver import estimate
from clawfleet.driver.config import load_runs
from clawfleet.driver.resume import manifest_for
from clawfleet.engine.release import paper, profile
from clawfleet.engine.release.profile import HOME_VARIABLE
from clawfleet.engine.tasks import humanclaw_inputs
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.engine.tasks.humanclaw import HumanClawTask
from clawfleet.engine.tasks.split import SELECTOR_FIELDS, builtin_episodes
from clawfleet.errors import InputError
from clawfleet.utils import machine
from tests.commands import invoke
from tests.data import RELEASE, needs_release
from tests.driver.support import model_file
from tests.releases import DEFAULTS, add_second_room, made_up_release, write, write_profile


def dry_run(config):
    return estimate.dry_run_rows(load_runs([config])[0])[0]


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.delenv(HOME_VARIABLE, raising=False)
    monkeypatch.setattr(profile, "installed_package", lambda: None)
    monkeypatch.setattr(machine, "gpu_count", lambda: 0)
    root = made_up_release(tmp_path / "release")
    add_second_room(root)
    model = model_file(tmp_path, "http://127.0.0.1:1/v1")
    return RunConfig(output=tmp_path / "run", release=root, episodes="fullval", model_config=model, prompts="builtin")


def keys(config, **changes):
    return [episode.key for episode in HumanClawTask(replace(config, **changes)).episodes]


def test_the_hours_of_an_estimate_allow_for_episodes_that_share_a_simulator(config):
    def hours(simulators):
        task = HumanClawTask(replace(config, n_rollouts=20, workers_per_gpu=simulators))
        return estimate.estimate(task, len(task.episodes)).hours_left.middle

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
    task = HumanClawTask(RunConfig(output="", release=RELEASE, episodes="val100", agent="random"))
    rows = json.loads((RELEASE / "resources/benchmark/val100.json").read_bytes())["episodes"]
    assert [episode.key for episode in task.episodes] == [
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
        dry_run(replace(config, **changes))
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
        dry_run(config)


def test_the_model_config_must_suit_the_profile(config, tmp_path):
    with pytest.raises(InputError, match=r"model.json: temperature: profile .* requires 0.0"):
        dry_run(replace(config, model_config=model_file(tmp_path, "http://127.0.0.1:1", temperature=0.5)))
    write_profile(config.release, {"vlm.required_model_config_fields": ["reasoning_effort"]})
    with pytest.raises(InputError, match="reasoning_effort: missing, but profile"):
        dry_run(config)


def test_each_departure_from_the_paper_is_listed_and_none_is_invented(config, monkeypatch):
    task = HumanClawTask(config)
    for name, value in ("EPISODES", 28), ("WEIGHTS_DIGEST", task.weights.digest), ("_DIGESTS", task.inputs["digests"]):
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


def test_a_scene_that_is_not_used_may_be_absent(config):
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
    monkeypatch.setattr(run, "evaluate_config", lambda config, *_: asked.append(config))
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
    task = HumanClawTask(replace(config, gpus=wanted))
    assert [task.habitat_on(simulator).device for simulator in range(2 * len(picked))] == [*picked, *picked]
    assert task.device == f"cuda:{picked[0]}"
    monkeypatch.setattr(machine, "gpu_name", lambda index: "another" if index == 1 else "one model")
    assert task.devices == [f"cuda:{index}" for index in picked if index != 1]
    assert HumanClawTask(replace(config, gpus=wanted, device="cuda:1")).devices == ["cuda:1"]
    for bad in ("3", "7,7", ","):
        with pytest.raises(InputError, match="--gpus"):
            machine.pick_gpus(bad)


SPLIT = builtin_episodes()
PLANT = next(episode for episode in SPLIT if episode.object_category == "potted_plant")


def select_episodes(source, **selectors):
    return humanclaw_inputs.select_episodes(RunConfig(output="", episodes=source, **selectors), SPLIT, "the split")


def row(episode, **changes):
    return {field: getattr(episode, field) for field in SELECTOR_FIELDS} | changes


def test_builtin_is_a_prefix_of_the_split():
    assert select_episodes("builtin:5") == SPLIT[:5]
    assert select_episodes("builtin:1218") == SPLIT


def test_selectors_filter_any_set():
    chosen = select_episodes(
        "builtin:1218", scene_id=PLANT.scene_id, episode_id=int(PLANT.episode_id), object_category="Potted plant"
    )
    assert chosen == [PLANT]
    assert PLANT in select_episodes("builtin:1218", object_category="potted-plant")
    with pytest.raises(InputError, match="scene_id 'nowhere'"):
        select_episodes("builtin:5", scene_id="nowhere")


@pytest.mark.parametrize("source", ["builtin:0", "builtin:1219", "builtin:-1", "builtin:x", "builtin"])
def test_an_unknown_set_is_refused(source):
    with pytest.raises(InputError, match=f"episodes {source}: .*builtin:N"):
        select_episodes(source)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_list_as_people_type_it_keeps_its_order(tmp_path, encoding):
    first = next(episode for episode in SPLIT if episode.episode_id == "0" and episode != PLANT)
    rows = [row(PLANT, object_category="Potted Plant ", note="kept out"), row(first, episode_id=0)]
    path = tmp_path / "my list.json"
    path.write_text(json.dumps({"name": "mine", "n_episodes": 2, "episodes": rows}, indent=1), encoding, newline="\r\n")
    assert select_episodes(str(path)) == [PLANT, first]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON at line 1"),
        ("[]", "expected a JSON object"),
        ('{"episodes": [], "episodes": []}', "'episodes' is given 2 times"),
        ("[" * 100_000, "nested too deeply"),
        ({"episodes": []}, "episodes: expected a list"),
        ({"Episodes": [row(PLANT)], "n_episodes": 1}, "episodes: missing; is 'Episodes' a misspelling"),
        ({"episodes": [{"sceneID": "house00"}]}, "scene_id: missing; is 'sceneID' a misspelling"),
        ({"episodes": ["x"]}, r"episodes\[0\]: expected an object"),
        ({"episodes": [{"scene_id": "house00"}]}, r"episodes\[0\].episode_id: missing"),
        ({"episodes": [row(PLANT, episode_id=True)]}, "episode_id: expected text or a number"),
        ({"episodes": [row(PLANT, scene_id="../x")]}, "no episode .* in scene '../x'"),
        ({"episodes": [row(PLANT, object_category="bed")]}, "object_category: .*'potted_plant', not 'bed'"),
        ({"episodes": [row(PLANT), row(PLANT)]}, r"episodes\[1\]: repeats episodes\[0\]"),
        ({"episodes": [row(PLANT)], "n_episodes": 3}, "n_episodes: is 3, but 1"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_list_is_refused_with_its_file_field_and_cause(tmp_path, content, cause):
    path = tmp_path / "list.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=f"episode list {path}: .*{cause}"):
        select_episodes(path)
