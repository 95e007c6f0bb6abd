import json

import numpy as np
import pytest

from clawfleet.bench import motion
from clawfleet.bench.motion_fidelity import distances
from clawfleet.bench.motion_measure import TYPICAL_CONDITIONS, chain_scripts
from clawfleet.engine.motion import frames
from clawfleet.engine.motion.manifest import BUNDLED, load_manifest

SHORT = ["--fidelity", "--chains", "3", "--chunks", "2", "--threads", "1"]


def test_distances_are_millimetres_and_degrees_with_joints_apart_from_the_root():
    still = np.zeros((2, 15, 219))
    moved = frames.transform(still[0], np.eye(3), np.array([0.003, 0.0, 0.004]))
    assert distances(moved, still[0]) == pytest.approx(
        {"joint_mm": 0, "joint_degrees": 0, "root_mm": 5, "root_degrees": 0}
    )
    bent, facing = still.copy(), still.copy()
    bent[..., 4], facing[..., 4] = np.radians(179), np.radians(-179)
    bent[..., 6], bent[..., 72], bent[..., 78] = np.radians(21), 1.0, 0.023  # a hip, an unused joint, a hip's position
    assert distances(bent, facing) == pytest.approx(
        {"joint_mm": 1, "joint_degrees": 1, "root_mm": 0, "root_degrees": 2}
    )


def test_only_a_changed_setting_moves_the_body(capsys):
    assert motion.main([*SHORT, "--solver-steps", "2,1", "--json"]) == 0
    options = json.loads(capsys.readouterr().out)["options"]
    assert list(options) == ["bfloat16", "solver steps 2", "solver steps 1", "other noise"]
    for name, option in options.items():
        errors = np.array([list(option[span].values()) for span in ("chunk", "chain")])
        assert errors.max() < 1e-9 if name == "solver steps 2" else 0 < errors.min() < errors.max() < 50
        assert option["by_chunk"] == [option["chunk"], option["chain"]]
        assert ("speed" in option) == (name != "other noise")


def test_it_prints_both_tables_and_draws_them(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert motion.main([*SHORT, "--plot", str(tmp_path / "errors.svg")]) == 0
    text = capsys.readouterr().out
    assert text.count("solver steps 1") == 2 and "one chunk" in text and "chunk 2 of a chain" in text
    assert "other noise" in (tmp_path / "errors.svg").read_text()


def test_every_skill_starts_a_chain_and_the_rest_follows_the_seed():
    manifest = load_manifest(BUNDLED)
    scripts = chain_scripts(manifest, 8, 6)
    assert {script[0][0] for script in scripts} == set(TYPICAL_CONDITIONS)
    assert scripts == chain_scripts(manifest, 8, 6) != chain_scripts(manifest, 8, 6, seed=1)
