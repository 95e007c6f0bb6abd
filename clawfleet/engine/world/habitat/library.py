"""habitat-sim and its maths library, imported so that they keep off standard output."""

import os
import sys

os.environ.setdefault("MAGNUM_LOG", "quiet")
os.environ.setdefault("HABITAT_SIM_LOG", "quiet")  # errors are still shown

# habitat-sim imports torch if it can, only to hand it images on a GPU. That takes most of the import's time and memory.
_hide_torch = sys.modules.setdefault("torch", None) is None  # type: ignore[arg-type]
try:
    import habitat_sim
    import magnum as mn
finally:
    if _hide_torch:
        del sys.modules["torch"]

__all__ = ["habitat_sim", "mn"]
