"""A planner's script that meets every case of a step, and ways to export and to alter a run."""

import json
import shutil

import pyarrow.parquet as pq

from clawfleet.engine.store import journal
from tests.commands import invoke

AWKWARD_TEXT = '=HYPERLINK("x"),"a"\n+1;@SUM(1) é\ud800'


def planner_reply(context):
    """Step 0 is overridden, step 1 gets no usable reply, step 2 gets one at the second attempt, and step 3 stops."""
    if context.stage == "verifier":
        replacement = {"verdict": "replace", "reason": "A wall.", "final_action_name": "Turn<left><30>"}
        return json.dumps(replacement if context.step == 0 else {"verdict": "accept", "reason": "Done."})
    if context.step == 1 or (context.step, context.attempt) == (2, 0):
        return "Let me think."
    name = {0: "Walk<forward><fast>", 2: "Turn<right><40>", 3: "Stop/Stand"}[context.step]
    seen = {0: ["a", 1], 2: AWKWARD_TEXT, 3: "x" * 40_000}[context.step]
    return json.dumps({"visible_state": seen, "mid_level_goal": "Look around.", "action_name": name})


def export(path, kind, *args, status=0):
    """The rows that were written to a Parquet file, and Typer's result."""
    done = invoke("export", *args, "--format", kind, "--output", path)
    assert done.exit_code == status, done.output
    return pq.read_table(path).to_pylist(), done


def copy_with(run, folder, change):
    """Copies a run, and passes each step of its first journal through `change`. Returns the episode's key."""
    shutil.copytree(run, folder)
    path = min(folder.glob("journal/*"))
    log, _ = journal.read(path)
    records = [log.start]
    for step in log.steps:
        records += [*(call for call in log.calls if call.step == step.step), change(step)]
    path.write_bytes(b"".join(map(journal.encode, records)))
    return log.start.episode.key
