import subprocess
import sys

import pytest

from tests.data import ROOT

STAND_IN = """
try:
    import torch
except ImportError:
    torch = None
import scipy.stats  # looks in sys.modules for torch, and uses whatever it finds
"""


@pytest.mark.parametrize("loaded", [False, True])
def test_habitat_gets_torch_only_if_it_was_loaded_and_scipy_is_not_upset(tmp_path, loaded):
    (tmp_path / "habitat_sim.py").write_text(STAND_IN)
    (tmp_path / "magnum.py").write_text("class Matrix4: pass")
    (tmp_path / "torch.py").write_text("class Tensor: pass")
    script = f"""
import sys
sys.path.insert(0, sys.argv[1])
if {loaded}:
    import torch
from clawfleet.engine.world.habitat.scene import habitat_sim
assert (habitat_sim.torch is not None) == ("torch" in sys.modules) == {loaded}
import torch
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
