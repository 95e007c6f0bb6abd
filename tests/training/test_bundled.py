"""What the committed weights must do, through the engine's solver, and the command that trains them."""

import numpy as np
import pytest
import torch
import typer
from scipy.spatial.transform import Rotation

from clawfleet.engine.motion.frames import TOES, heading, posed_joints
from clawfleet.engine.motion.manifest import BUNDLED, Architecture, load_manifest
from clawfleet.engine.motion.skills import PAPER_SKILLS, encoder_input
from clawfleet.engine.motion.solver import BatchedSolver
from clawfleet.engine.motion.weights import load_weights
from clawfleet.engine.skeleton import JOINTS
from clawfleet.training import bundled
from clawfleet.training.bundled import ARCHITECTURE, train
from clawfleet.training.evaluation import foot_slide, joint_mismatch, random_scripts, ratios, roll_out
from clawfleet.training.synthetic import generate_chunks, seed_frames

WALKS = [("walk_forward", (0, z, 0)) for z in (0.2, 0.4, 0.6)]
SITS = [("sit", (height,)) for height in (0.15, 0.5, 0.85)]
STAND = ("stand", ())
EXTREMES = [
    *WALKS,
    *SITS,
    *(("turn", (degrees,)) for degrees in (-120, -10, 10, 120)),
    *(("side_walk", (x,)) for x in (-0.5, -0.1, 0.1, 0.5)),
    *(("step_back", (0, -z)) for z in (0.1, 0.6)),
    ("step_climb_up", (0.28, 0.3)),
    ("step_climb_down", (0.2, 0.4)),
    STAND,
]


def assert_within_a_tenth(scripts, rollouts):
    spans = {name: (values.min(), values.max()) for name, values in ratios(scripts, rollouts).items()}
    assert len(spans) == 9
    assert {name: span for name, span in spans.items() if not 0.9 < span[0] <= span[1] < 1.1} == {}


@pytest.fixture(scope="module")
def mixed(perform):
    scripts = random_scripts(7, 4, 100)
    return scripts, perform(scripts)


@pytest.fixture(scope="module")
def repeated(perform):
    """One command 100 times, for each skill."""
    commands = [*WALKS, SITS[1], ("turn", (10,)), ("side_walk", (-0.1,)), *EXTREMES[-4:]]
    return dict(zip(commands, perform([[command] * 100 for command in commands]), strict=True))


def test_the_files_are_small_and_are_what_the_command_trains(weights):
    assert sum(path.stat().st_size for path in BUNDLED.parent.rglob("*") if path.is_file()) < 6e6
    assert weights.manifest.architecture == ARCHITECTURE
    assert weights.seed == pytest.approx(seed_frames(), abs=1e-6)


def test_random_chains_meet_every_command(mixed):
    assert_within_a_tenth(*mixed)


def test_a_repeated_skill_meets_every_command(repeated):
    assert_within_a_tenth([[command] * 100 for command in repeated], np.stack(list(repeated.values())))


def test_every_extreme_command_is_met_from_the_seed_and_after_every_other(perform):
    scripts = [[first, second] for first in EXTREMES for second in EXTREMES]
    assert_within_a_tenth(scripts, perform(scripts))


def test_bfloat16_meets_the_commands_too(weights):
    scripts = [[command] * 2 for command in EXTREMES]
    assert_within_a_tenth(scripts, roll_out(BatchedSolver(weights, "bfloat16"), weights.seed, scripts))


def test_a_walk_can_curve(perform):
    rollout = perform([[("walk_forward", (0.1, 0.4, 20))]])[0]
    assert rollout[-1, [0, 2]] == pytest.approx([0.1, 0.4], rel=0.1)
    assert np.degrees(heading(rollout)[-1]) == pytest.approx(20, rel=0.1)


@pytest.mark.parametrize("walk", WALKS)
def test_a_straight_walk_keeps_its_heading(repeated, walk):
    assert abs(np.degrees(heading(repeated[walk])[-1])) < 3


def test_turning_standing_and_staying_seated_creep_under_two_millimetres_a_chunk(repeated):
    for command in ("turn", (10,)), STAND, SITS[1]:
        assert np.abs(repeated[command][-1, :3] - repeated[command][15, :3]).max() / 99 < 0.002, command


def test_positions_agree_with_rotations(mixed):
    mismatch = joint_mismatch(mixed[1])
    assert mismatch.mean() < 0.005 and np.percentile(mismatch, 99) < 0.04


def test_nothing_jumps_between_chunks(mixed):
    """A jump shows as a change of velocity, here in metres a frame."""
    change = np.linalg.norm(np.diff(posed_joints(mixed[1]), 2, axis=1), axis=-1)
    seams = np.concatenate([change[:, 14::15], change[:, 15::15]])
    assert seams[..., 0].max() < 0.04 and seams.max() < 0.15


def test_a_foot_stays_planted(mixed):
    slide = foot_slide(mixed[1])
    assert slide.mean() < 0.003 and np.percentile(slide, 99) < 0.015


def test_chunks_end_upright_with_the_arms_close_and_at_standing_height(mixed):
    scripts, rollouts = mixed
    frames = rollouts[:, 15::15].reshape(-1, 219)
    ends = posed_joints(frames)
    chest = Rotation.from_rotvec(frames[:, 3:6])
    for name in "spine1", "spine2", "spine3":
        chest = chest * Rotation.from_rotvec(frames[:, 3 + 3 * JOINTS.index(name) :][:, :3])
    assert np.degrees(np.arccos(chest.apply([0, 1, 0])[:, 1])).max() < 5
    hands = ends[:, JOINTS.index("left_hand")] - ends[:, JOINTS.index("right_hand")]
    assert np.linalg.norm(hands, axis=1).max() < 0.52
    upright = [skill != "sit" for script in scripts for skill, _ in script]
    assert (ends[:, 0, 1] - ends[:, TOES, 1].min(1))[upright] == pytest.approx(0.922, abs=0.015)


def test_training_lowers_the_loss_and_the_export_computes_the_same():
    data, losses = generate_chunks(np.random.default_rng(0), 100, 2), []
    data = {skill: data[skill] for skill in ("walk_forward", "sit", "stand")}  # one of each kind of encoder
    architecture = Architecture(hidden_dim=16, num_layers=1, num_heads=1, prediction="sample")
    model = train(data, architecture, 60, lambda step, loss: losses.append(loss))
    assert np.mean(losses[-10:]) < 0.95 * np.mean(losses[:10])

    base, controls = model.export()
    history = torch.from_numpy(np.stack([chunks.frames[-1, :5] for chunks in data.values()]))
    inputs = [torch.tensor([encoder_input(PAPER_SKILLS[s][0], chunks.commands[-1])]) for s, chunks in data.items()]
    noisy, tau = torch.randn(len(data), 15, 219), torch.tensor([0.3])
    expected = model(history, noisy, tau, inputs)
    for i, control in enumerate(controls.values()):
        found = base(history[i, None], noisy[i, None], tau, control, control.encode(inputs[i]))
        torch.testing.assert_close(found[0], expected[i], atol=1e-5, rtol=0)


def test_the_command_writes_the_same_weights_for_the_same_seed(tmp_path, monkeypatch):
    monkeypatch.setattr(bundled, "_CHAIN_LENGTH", 2)
    manifests = []
    for folder, seed in ("a", 0), ("b", 0), ("c", 1):
        bundled.main(tmp_path / folder, steps=2, chains=100, seed=seed)
        manifests.append(load_manifest(tmp_path / folder / "manifest.json"))
    assert manifests[0].digest == manifests[1].digest != manifests[2].digest
    assert set(manifests[0].skills) == set(PAPER_SKILLS)
    assert np.array_equal(load_weights(manifests[0]).seed, seed_frames())


def test_an_unusable_output_folder_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(typer.BadParameter, match="Not a directory"):
        bundled.main(tmp_path / "file" / "weights")
