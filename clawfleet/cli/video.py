"""The release's four video commands.

`clawfleet replay`.
"""

import json
import logging
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from clawfleet.cli.flags import config_flags, not_nan
from clawfleet.cli.output import AsJson, print_fields, say
from clawfleet.errors import InputError
from clawfleet.utils.files import require_folder
from clawfleet.utils.validation import user_path

if TYPE_CHECKING:
    from clawfleet.analysis.replay import ReplayResult, WorldLoader
    from clawfleet.analysis.video.batch import VideoJob


venue_flags = config_flags("release", "scene_dataset_config", "sharing")


@venue_flags
def replay(
    folder: Annotated[Path, Argument(metavar="DIR", help="A rollout's folder, or any folder above rollouts.")],
    tolerance_m: Annotated[float, Option(min=0, help="The most that a position may deviate.")] = 0.001,
    tolerance_degrees: Annotated[float, Option(min=0, help="The most that a rotation may deviate.")] = 0.1,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Play stored motion through physics again, and print the largest deviation. Exit 1 if it is past the tolerance."""
    from clawfleet.analysis import replay as deviation
    from clawfleet.analysis.replay import StoredRollout, find_rollouts
    from clawfleet.utils.markup import printable
    from clawfleet.utils.validation import user_path

    folders, replays, failed = find_rollouts(user_path(folder)), [], {}
    with closing(open_venues(flags)) as venues:
        for each in folders:
            try:
                replays.append(deviation.replay_rollout(StoredRollout(each), venues))
            except InputError as error:
                if len(folders) == 1:
                    raise
                failed[str(each)] = str(error)
                say(f"error: {printable(str(error))}")
                continue
            if not as_json:
                print(*map(printable, _lines(replays[-1])), sep="\n", flush=True)
    agreeing = sum(each.within(tolerance_m, tolerance_degrees) for each in replays)
    kinds = replays[0].deviations if replays else ()
    largest = {kind: max(each.deviations[kind].size for each in replays) for kind in kinds}
    if as_json:
        rows = [asdict(each) | {"within_tolerance": each.within(tolerance_m, tolerance_degrees)} for each in replays]
        found = {"ok": agreeing == len(folders), "largest": largest, "rollouts": rows, "failed": failed}
        print(json.dumps(found, indent=2))
    else:
        print(
            f"{agreeing} of {len(folders)} rollouts replay within {tolerance_m:g} m and {tolerance_degrees:g} degrees"
        )
        if largest:
            print("largest deviation:", ", ".join(_amount(*entry) for entry in largest.items()))
    if agreeing < len(folders):
        raise Exit(1)


def open_venues(flags: dict[str, Any]) -> "WorldLoader":
    from clawfleet.analysis.replay import WorldLoader

    return WorldLoader(flags["release"], flags["scene_dataset_config"], sharing=flags["sharing"])


def _lines(found: "ReplayResult") -> list[str]:
    apart = {kind: each for kind, each in found.deviations.items() if each.size}
    lines = [f"{found.rollout}: {found.frames} frames in {found.world}, {'deviates' if apart else 'no deviation'}"]
    for kind, each in apart.items():
        when = "the reset" if each.step is None else f"step {each.step}, frame {each.frame}"
        lines.append(f"  {_amount(kind, each.size)}: {each.part} at {when}")
    return lines + [f"  changed since the run: {path}" for path in found.changed_files]


def _amount(kind: str, size: float) -> str:
    what, unit = kind.split("_")
    return f"{what} {size:.3g} {unit}"


RolloutDir = Annotated[Path, Option(metavar="DIR", help="A folder such as EPISODE/rollout_00.")]
OutputRoot = Annotated[Path, Option("--output", "--output-root", metavar="DIR", help="Gets a folder for each rollout.")]
Preset = Annotated[str, Option(help="Of x264, from ultrafast to veryslow.")]
Crf = Annotated[int, Option(help="Of x264, from 0 to 51; lower is better and larger.")]
Force = Annotated[bool, Option("--force", help="Replace videos that are already there.")]
Threads = Annotated[int, Option(min=1, max=64, help="Of each encoder.")]
Parallel = Annotated[int, Option("--concurrency", "--max-parallel", min=1, max=256, help="Rollouts at once.")]
Hold = Annotated[
    float, Option(min=0, max=60, callback=not_nan, metavar="SECONDS", help="Pause at each decision, to let it be read.")
]


@venue_flags
def render(
    rollout_dir: RolloutDir,
    output_dir: Annotated[
        Path | None,
        Option("--output", "--output-dir", metavar="DIR", help="Gets the videos.  [default: the rollout's rendered/]"),
    ] = None,
    trajectory_path: Annotated[Path | None, Option(metavar="FILE", help="In place of trajectory_after.npz.")] = None,
    progress_every: Annotated[int, Option(min=0, metavar="FRAMES", help="0 is never.")] = 100,
    preset: Preset = "veryfast",
    crf: Crf = 20,
    force: Force = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Draw a rollout's ego and outside videos from its stored poses."""
    from clawfleet.analysis.video.render import RenderJob
    from clawfleet.utils.video import Encoding

    task = RenderJob(
        rollout=require_folder(user_path(rollout_dir), "rollout"),
        output=user_path(output_dir or rollout_dir / "rendered"),
        trajectory=trajectory_path and user_path(trajectory_path),
        encoding=Encoding(preset=preset, crf=crf),
        force=force,
        progress_every=progress_every,
    )
    _one(task, flags, as_json)


@venue_flags
def render_batch(
    output_root: OutputRoot,
    input_root: Annotated[Path | None, Option(metavar="DIR", help="Any folder above rollouts.")] = None,
    manifest: Annotated[
        Path | None, Option(metavar="FILE", help="JSON or JSON Lines rows: rollout_dir, episode_key, trajectory_path.")
    ] = None,
    max_parallel: Parallel = 1,
    devices: Annotated[
        str, Option("--gpus", "--devices", help="For Habitat: ids such as 0,1, or auto.  [default: EGL's first]")
    ] = "",
    preset: Preset = "veryfast",
    crf: Crf = 20,
    force: Force = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """`render` for many rollouts. The same command again continues."""
    from clawfleet.analysis.replay import find_rollouts
    from clawfleet.analysis.video.batch import read_batch_manifest
    from clawfleet.analysis.video.render import RenderJob
    from clawfleet.utils.machine import pick_gpus
    from clawfleet.utils.video import Encoding

    encoding, root = Encoding(preset=preset, crf=crf), user_path(output_root)
    if manifest and not input_root:
        rows = read_batch_manifest(user_path(manifest))
    elif input_root and not manifest:
        rows = [(each, each.relative_to(user_path(input_root)), None) for each in find_rollouts(user_path(input_root))]
    else:
        raise InputError("--input-root and --manifest: give one of the two")
    tasks: list[VideoJob] = [
        RenderJob(rollout=folder, output=root / key, trajectory=poses, encoding=encoding, force=force)
        for folder, key, poses in rows
    ]
    gpus = pick_gpus(devices, "--gpus") if devices else ()
    _many(tasks, flags, max_parallel, gpus, as_json)


@venue_flags
def compose_video(
    rollout_dir: RolloutDir,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="An .mp4 or a .webp.  [default: its full_ego_exo_reasoning.mp4]"),
    ] = None,
    hold: Hold = 0.0,
    threads: Threads = 2,
    preset: Preset = "veryfast",
    crf: Crf = 20,
    force: Force = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Make one video of a rollout's ego view, outside view and reasoning. Draws the views if it has to."""
    from clawfleet.analysis.video.render import COMPOSED, ComposeJob
    from clawfleet.utils.video import Encoding

    encoding, path = Encoding(preset=preset, crf=crf, threads=threads), user_path(output or rollout_dir / COMPOSED)
    task = ComposeJob(
        rollout=require_folder(user_path(rollout_dir), "rollout"),
        output=path,
        encoding=encoding,
        force=force,
        hold_s=hold,
    )
    _one(task, flags, as_json)


@venue_flags
def compose_video_batch(
    input_root: Annotated[Path, Option(metavar="DIR", help="Any folder above rollouts, or render-batch's output.")],
    output_root: OutputRoot,
    max_parallel: Parallel = 4,
    hold: Hold = 0.0,
    threads: Threads = 2,
    preset: Preset = "veryfast",
    crf: Crf = 20,
    force: Force = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """`compose-video` for many rollouts. The same command again continues."""
    from clawfleet.analysis.replay import find_rollouts
    from clawfleet.analysis.video.render import COMPOSED, RENDER_REPORT, ComposeJob
    from clawfleet.utils.video import Encoding

    encoding, source = Encoding(preset=preset, crf=crf, threads=threads), user_path(input_root)
    outputs = {each: user_path(output_root) / each.relative_to(source) for each in find_rollouts(source, RENDER_REPORT)}
    tasks: list[VideoJob] = [
        ComposeJob(rollout=folder, output=output / COMPOSED, encoding=encoding, force=force, hold_s=hold)
        for folder, output in outputs.items()
    ]
    _many(tasks, flags, max_parallel, (), as_json)


def _one(task: "VideoJob", flags: dict[str, Any], as_json: bool) -> None:

    _show_progress()
    with closing(open_venues(flags)) as venues:
        frames = None if task.is_done() else task.run(venues)
    status = {"status": "written", "frames": frames} if frames else {"status": "skipped"}
    print_fields({"output": str(task.output)} | status, as_json)
    if not frames:
        logging.getLogger(__name__).warning("it is already there; --force makes it again")


def _many(tasks: "list[VideoJob]", flags: dict[str, Any], count: int, gpus: tuple[int, ...], as_json: bool) -> None:
    from clawfleet.analysis.video.batch import VideoWorkerConfig, run_video_jobs

    open_venues(flags)  # a wrong flag is refused once, not by every worker
    _show_progress()
    site = VideoWorkerConfig(release=flags["release"], dataset=flags["scene_dataset_config"], sharing=flags["sharing"])
    counts = run_video_jobs(tasks, site, count, gpus)
    print_fields(counts if as_json else {key: value for key, value in counts.items() if key != "errors"}, as_json)
    if counts["failed"]:
        raise Exit(1)


def _show_progress() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("clawfleet.analysis.video").setLevel(logging.INFO)
