"""The static HTML report. Only the `humanclaw` modules know about a task; the others serve any task."""
