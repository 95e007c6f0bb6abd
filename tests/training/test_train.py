import numpy as np
import pytest
import torch
import typer

from clawfleet.engine.motion.manifest import Architecture, load_manifest
from clawfleet.engine.motion.skills import PAPER_SKILLS, encoder_input
from clawfleet.engine.motion.weights import load_weights
from clawfleet.training import bundled
from clawfleet.training.bundled import train
from clawfleet.training.synthetic import generate_chunks, seed_frames
from clawfleet.training.trainer import orthogonalise


@pytest.mark.parametrize("shape", [(2, 8, 24), (2, 24, 8)])
def test_orthogonalising_evens_out_singular_values(shape):
    values = torch.linalg.svdvals(orthogonalise(100 * torch.randn(shape)))
    assert values.min() > 0.6 and values.max() < 1.25


def test_training_lowers_the_loss_and_the_export_computes_the_same():
    data, losses = generate_chunks(np.random.default_rng(0), 100, 2), []
    data = {skill: data[skill] for skill in ("walk_forward", "sit", "stand")}  # one of each kind of encoder
    architecture = Architecture(hidden_dim=16, num_layers=1, num_heads=1, prediction="sample")
    student = train(data, architecture, 60, lambda step, loss: losses.append(loss))
    assert np.mean(losses[-10:]) < 0.95 * np.mean(losses[:10])

    base, controls = student.export()
    history = torch.from_numpy(np.stack([chunks.frames[-1, :5] for chunks in data.values()]))
    inputs = [torch.tensor([encoder_input(PAPER_SKILLS[s][0], chunks.commands[-1])]) for s, chunks in data.items()]
    noisy, tau = torch.randn(len(data), 15, 219), torch.tensor([0.3])
    expected = student(history, noisy, tau, inputs)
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
