"""Changing a run's `run.json`, and seeing that nothing else changed a folder."""

import json


def edit_run(output, change):
    row = json.loads((output / "run.json").read_bytes())
    change(row)
    (output / "run.json").write_text(json.dumps(row))


def snapshot(folder):
    return {path: (path.stat().st_ctime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}
