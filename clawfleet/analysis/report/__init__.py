"""The static HTML report. `humanclaw`, `humanclaw_viewer` and `react` know about a task; the rest serve any task."""
