"""A static report. Only `humanclaw/` knows a task; all beside it serves any."""
