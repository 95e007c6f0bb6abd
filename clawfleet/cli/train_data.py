"""`clawfleet train generate` and `train prepare`."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, ProgressMeter, print_fields, say

NewFolder = Annotated[Path, Option(metavar="DIR", help="A new or empty folder.")]


def generate(
    output: NewFolder,
    clips: Annotated[int, Option(min=1, max=10_000, help="Each is six seconds long.")] = 400,
    seed: Annotated[int, Option(min=0, help="Decides every clip.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Write procedural gaits as AMASS clips, with a body model and skill lists: all that `train prepare` reads."""
    from clawfleet.training.synthetic import write_clips

    print_fields(write_clips(output, clips, seed), as_json)


@config_flags("release")
def prepare(
    amass: Annotated[Path, Option(metavar="DIR", help="Holds the *_poses.npz clips, at any depth.")],
    smpl: Annotated[Path, Option(metavar="FILE", help="The neutral SMPL model, as .npz.")],
    output: NewFolder,
    lists: Annotated[
        Path | None, Option(metavar="DIR", help="A CSV file of chunks for each skill.  [default: the release's]")
    ] = None,
    workers: Annotated[int | None, Option(min=1, max=256, help="Processes.  [default: one for each core]")] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Cut AMASS clips into the chunks that training reads, and select each skill's."""
    from clawfleet.engine.release.profile import HOME_VARIABLE, find_release, installed_package
    from clawfleet.training import dataset as work
    from clawfleet.training.dataset import IN_RELEASE
    from clawfleet.utils.machine import usable_cpus

    if not lists and (flags["release"] or os.environ.get(HOME_VARIABLE) or installed_package()):
        lists = find_release(flags["release"]) / IN_RELEASE
    with ProgressMeter("clips") as meter:
        result = work.prepare(amass, smpl, lists, output, workers or usable_cpus(), meter)
    print_fields(result if as_json else _in_words(result), as_json)
    if not lists:
        say("warning: with no --lists or --release, these chunks can train a base but no skill")


def _in_words(result: dict[str, Any]) -> dict[str, Any]:
    fields = {key: result[key] for key in ("output", "clips", "chunks")}
    fields["skipped"] = f"{sum(result['skipped'].values())}" + "".join(
        f"\n  {count}: {reason}" for reason, count in result["skipped"].items()
    )
    for skill, found in result["skills"].items():
        parts = [f"{found['chunks']} of {found['listed']} listed chunks"]
        if absent := found["in_absent_clips"]:
            parts.append(f"{sum(absent.values())} in absent or skipped clips of {', '.join(absent)}")
        if found["past_a_clips_end"]:
            parts.append(f"{found['past_a_clips_end']} past a clip's end")
        fields[f"skill {skill}"] = "; ".join(parts)
    return fields
