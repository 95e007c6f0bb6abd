"""Executing a plan: the humanoid joins the frozen scene, and its contacts decide the result."""
