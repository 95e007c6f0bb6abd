"""Measures the peak memory of `clawfleet export` for 100 and for 1,218 episodes: `python tools/export_memory.py`.

Running that many episodes would take far longer than exporting them. So one short episode is run in each house of the
test split, and stands in for all the episodes of that house.
"""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from clawfleet.engine.store import journal
from clawfleet.engine.store.manifest import read_manifest
from clawfleet.engine.tasks.split import SELECTOR_FIELDS, builtin_episodes

SIZES = (100, 1218)
STEPS = 4
FORMATS = {"episodes": [], "steps": [], "sft": ["--concurrency", "1"]}  # one process, so that its peak is the whole


def peak_megabytes(*args: object) -> float:
    """Runs a command of clawfleet's, and returns its largest resident size."""
    process = subprocess.Popen([sys.executable, "-m", "clawfleet", *map(str, args)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"clawfleet {args[0]} failed")
    return usage.ru_maxrss / 1024


def run_sample(folder: Path) -> Path:
    of_house = {episode.scene_id: episode for episode in builtin_episodes()}
    rows = [{field: getattr(episode, field) for field in SELECTOR_FIELDS} for episode in of_house.values()]
    (listing := folder / "list.json").write_text(json.dumps({"episodes": rows}))
    flags = "--agent", "oracle", "--max-steps", STEPS, "--serial"
    peak_megabytes("run", "--episodes", listing, "--output", folder / "sample", *flags)
    return folder / "sample"


def replicate(sample: Path, output: Path, size: int) -> None:
    manifest, episodes = read_manifest(sample), []
    of_house = {episode.scene_id: episode for episode in manifest.episodes}
    (output / "journal").mkdir(parents=True)
    for planned in builtin_episodes()[:size]:
        source = of_house[planned.scene_id]
        episodes.append(episode := replace(source, episode_id=planned.episode_id))
        log, _ = journal.read(journal.journal_path(sample, source))
        records = replace(log.start, episode=episode), *log.steps
        journal.journal_path(output, episode).write_bytes(b"".join(map(journal.encode, records)))
        (output / episode.folder).symlink_to(sample / source.folder)
    manifest.model_copy(update={"episodes": episodes}).write(output)


def main() -> None:
    with TemporaryDirectory() as name:
        sample = run_sample(folder := Path(name))
        for size in SIZES:
            replicate(sample, folder / str(size), size)
        for kind, flags in FORMATS.items():
            export = "export", "--format", kind, "--output", (path := folder / "export.parquet"), *flags
            small, large = (peak_megabytes(*export, folder / str(size)) for size in SIZES)
            peaks = f"{small:.0f} MB for {SIZES[0]} episodes, {large:.0f} MB for {SIZES[1]:,} ({large / small:.2f}x)"
            print(f"{kind}: {peaks}, whose file has {path.stat().st_size / 2**20:.1f} MB", flush=True)


if __name__ == "__main__":
    main()
