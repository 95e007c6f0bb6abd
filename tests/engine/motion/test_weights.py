import numpy as np
import pytest
import torch

from clawfleet.bench.motion_measure import mixed_calls
from clawfleet.engine.motion.manifest import load_manifest
from clawfleet.engine.motion.solver import BatchedSolver, MotionCall
from clawfleet.engine.motion.weights import check_weights, load_weights, save_weights
from tests.engine.motion.cases import refusal

KEY = "zero_linears.1.bias"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_saved_weights_come_back_rounded_to_their_stored_type(random_weights, tmp_path, dtype):
    source = random_weights("golden")
    base, control = source.base(rounded=False), source.control("side_walk")
    loaded = load_weights(load_manifest(save_weights(tmp_path, "copy", base, {"s": control}, source.seed, dtype=dtype)))
    np.testing.assert_array_equal(loaded.seed, source.seed)
    for found, saved in (loaded.base(rounded=False), base), (loaded.control("s"), control):
        expected = {k: v if k.endswith("freqs") else v.to(dtype).float() for k, v in saved.state_dict().items()}
        torch.testing.assert_close(found.state_dict(), expected, rtol=0, atol=0)


def test_skills_are_whatever_the_manifest_lists(random_weights, tmp_path):
    source, (call,) = random_weights("golden"), mixed_calls(1)
    controls = {f"lean_{index}": source.control("side_walk") for index in range(9)}
    path = save_weights(tmp_path, "nine", source.base(rounded=False), controls, source.seed)
    found = BatchedSolver(load_weights(load_manifest(path))).solve(
        [MotionCall("lean_8", 0.2, call.history, call.noise)]
    )
    expected = BatchedSolver(source).solve([MotionCall("side_walk", 0.2, call.history, call.noise)])
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.pop("state_dict"), "state_dict: missing"),
        (lambda file: file.update(schema="humanclaw_motion_dit_state_v1"), "schema: expected"),
        (lambda file: file["state_dict"].pop(KEY), f"{KEY}: missing"),
        (lambda file: file["state_dict"].update(extra=torch.ones(1)), "'extra': not a tensor of the network"),
        (lambda file: file["state_dict"].update({KEY: [0.0] * 32}), f"{KEY}: expected a tensor, found list"),
        (lambda file: file["state_dict"].update({KEY: torch.ones(3)}), f"{KEY}: expected shape (32,), found (3,)"),
        (lambda file: file["state_dict"].update({KEY: torch.arange(32)}), f"{KEY}: expected dense float32"),
        (lambda file: file["state_dict"][KEY][7].fill_(torch.nan), f"{KEY}: holds NaN"),
        (lambda file: file["state_dict"][KEY][7].fill_(-torch.inf), f"{KEY}: holds NaN or infinity"),
    ],
)
def test_a_file_with_wrong_contents_is_named_with_its_key(manifest_path, damage, cause):
    manifest = load_manifest(manifest_path)
    path = manifest.skills["turn"].path
    content = torch.load(path, weights_only=True)
    damage(content)
    torch.save(content, path)
    assert refusal(check_weights, manifest).startswith(f"weight file {path}: {cause}")


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: b"<html>401</html>", lambda data: data[:-50]])
def test_a_file_that_is_no_torch_archive_is_named(manifest_path, damage):
    manifest = load_manifest(manifest_path)
    manifest.base_path.write_bytes(damage(manifest.base_path.read_bytes()))
    assert f"{manifest.base_path}: not a torch.save archive" in refusal(load_weights, manifest)


def test_a_file_that_would_run_code_is_refused_without_running_it(manifest_path, tmp_path):
    class Toucher:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    manifest = load_manifest(manifest_path)
    torch.save({"state_dict": Toucher()}, manifest.base_path)
    assert "not a torch.save archive of plain tensors" in refusal(load_weights, manifest)
    assert not (tmp_path / "touched").exists()


def test_a_seed_is_a_tensor_or_a_mapping_that_holds_one(manifest_path):
    manifest, seed = load_manifest(manifest_path), torch.arange(5 * 219.0).view(5, 219)
    torch.save({"state": seed, "note": "anything"}, manifest.seed_path)
    np.testing.assert_array_equal(load_weights(manifest).seed, seed.numpy())
    torch.save(seed[:4], manifest.seed_path)
    assert "expected shape (5, 219), found (4, 219)" in refusal(check_weights, manifest)
