import json
import os
import pickle
import shutil
from functools import reduce

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from clawfleet.engine.motion import manifest as module
from clawfleet.engine.motion.manifest import Architecture, load_manifest
from clawfleet.engine.motion.skills import PAPER_SKILLS
from clawfleet.errors import InputError
from tests.data import RELEASE, needs_release
from tests.engine.motion.cases import refusal

ABSENT = object()


def edited(path, field, value):
    """A sibling of the manifest with one dotted field changed."""
    content = json.loads(path.read_bytes())
    *parents, key = field.split(".")
    parent = reduce(dict.get, parents, content)
    parent.pop(key) if value is ABSENT else parent.update({key: value})
    path.with_name("edited.json").write_text(json.dumps(content))
    return path.with_name("edited.json")


def fields(content, prefix=""):
    for key, value in content.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from fields(value, f"{prefix}{key}.")


def test_a_manifest_survives_pickling(manifest_path):
    manifest = load_manifest(manifest_path)
    assert {pickle.loads(pickle.dumps(manifest)), manifest} == {manifest}
    assert (manifest.name, manifest.architecture.hidden_dim) == ("random_32x2", 32)


@pytest.mark.parametrize("layout", ["subfolder", "release", "root"])
def test_files_are_found_in_every_layout_with_the_same_digest(manifest_path, tmp_path, layout):
    digest = load_manifest(manifest_path).digest
    place, folder = {
        "subfolder": ("model/m.json", "model/weights"),
        "release": ("release/resources/weights/m.json", "release/weights/random_32x2"),
        "root": ("here/m.json", "there"),
    }[layout]
    (tmp_path / place).parent.mkdir(parents=True)
    manifest_path.rename(tmp_path / place)
    shutil.move(manifest_path.parent, tmp_path / folder)
    manifest = load_manifest(tmp_path / place, tmp_path / folder if layout == "root" else None)
    assert manifest.skills["turn"].path == tmp_path / folder / "skills" / "turn.pt"
    assert manifest.digest == digest


@pytest.mark.parametrize(
    ("field", "value", "changes"),
    [
        ("skills.turn.nfe_steps", 7, True),
        ("skills.turn.base_variant", "fp32", True),
        ("skills.turn.network", "SitCtrlDiT", True),
        ("skills.turn", ABSENT, True),
        ("base.architecture.num_heads", 2, True),
        ("base.architecture.prediction", "sample", True),
        ("profile", "renamed", False),
        ("notes", ["anything"], False),
        ("seed", ABSENT, False),
    ],
)
def test_the_digest_follows_what_decides_the_output(manifest_path, field, value, changes):
    digests = {load_manifest(path).digest for path in (manifest_path, edited(manifest_path, field, value))}
    assert len(digests) == 1 + changes


def test_an_unlisted_seed_is_the_one_beside_the_manifest_or_else_the_bundled(manifest_path, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "BUNDLED", tmp_path / "manifest.json")
    (tmp_path / "seed.pt").write_bytes(b"another seed")
    path = edited(manifest_path, "seed", ABSENT)
    beside = load_manifest(path)
    assert beside.seed_path == path.with_name("seed.pt")
    beside.seed_path.unlink()
    bundled = load_manifest(path)
    assert bundled.seed_path == tmp_path / "seed.pt" and bundled.digest != beside.digest


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("schema", "humanclaw_weight_manifest_v1"),
        ("profile", ABSENT),
        ("base", []),
        ("base.path", "a\0b"),
        ("base.path", "x" * 5000),
        ("base.size_bytes", "12"),
        ("base.sha256", "abc"),
        ("base.architecture.x_dim", 263),
        ("base.architecture.hidden_dim", 30),
        ("base.architecture.num_layers", True),
        ("base.architecture.mlp_ratio", float("nan")),
        ("base.architecture.use_qk_norm", True),
        ("base.architecture.prediction", "noise"),
        ("base_variants.fp32.transform", "fp8"),
        ("skills", {}),
        ("skills", {"two\nlines": {}}),
        ("skills.sit.network", "LieDownCtrlDiT"),
        ("skills.sit.base_variant", ["fp32"]),
        ("skills.sit.nfe_steps", 0),
        ("seed.sha256", None),
    ],
    ids=lambda value: "absent" if value is ABSENT else str(value)[:40],
)
def test_a_malformed_field_is_named(manifest_path, field, value):
    path = edited(manifest_path, field, value)
    assert refusal(load_manifest, path).startswith(f"weight manifest {path}: {field}: ")


@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck), database=None)
@given(
    data=st.data(),
    value=st.just(ABSENT)
    | st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text("a./\n\0é", max_size=4),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a\n", max_size=2), inner, max_size=2),
        max_leaves=3,
    ),
)
def test_any_changed_field_loads_or_is_refused_in_one_line(manifest_path, data, value):
    field = data.draw(st.sampled_from(list(fields(json.loads(manifest_path.read_bytes())))))
    try:
        assert load_manifest(edited(manifest_path, field, value)).skills
    except InputError as error:
        assert len(str(error).splitlines()) == 1


@pytest.mark.parametrize("name", ["base/motion_dit.pt", "skills/sit.pt", "seed.pt"])
def test_a_changed_cut_missing_or_special_file_is_named(manifest_path, name):
    file = manifest_path.parent / name
    data = file.read_bytes()
    file.write_bytes(data[::-1])
    assert f"{file}: has SHA-256" in refusal(load_manifest, manifest_path)
    file.write_bytes(data[:100])
    assert f"{file}: has 100 bytes" in refusal(load_manifest, manifest_path)
    file.unlink()
    assert name in refusal(load_manifest, manifest_path)
    os.mkfifo(file)
    assert f"{file}: not a regular file" in refusal(load_manifest, manifest_path)


@needs_release
def test_the_releases_manifest_describes_the_papers_model(tmp_path, monkeypatch):
    monkeypatch.setattr(module._WeightFile, "verify", lambda self: None)
    monkeypatch.setattr(module, "size_and_sha256", lambda path: (0, ""))
    manifest = load_manifest(RELEASE / "resources" / "weights" / "paper_fullval_v1.json", tmp_path)
    assert manifest.architecture == Architecture()
    assert {name: (skill.network, skill.rounded_base) for name, skill in manifest.skills.items()} == {
        name: (network, variant == "bf16_roundtrip") for name, (network, variant) in PAPER_SKILLS.items()
    }
