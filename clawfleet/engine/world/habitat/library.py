"""habitat-sim and its maths library, imported so that they keep off standard output."""

import os

os.environ.setdefault("MAGNUM_LOG", "quiet")
os.environ.setdefault("HABITAT_SIM_LOG", "quiet")  # errors are still shown

import habitat_sim
import magnum as mn

__all__ = ["habitat_sim", "mn"]
