"""The commands that work on stored rollouts: `replay`, and the release's four video commands."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from clawfleet.analysis import video
from clawfleet.cli.flags import config_flags, not_nan
from clawfleet.cli.output import AsJson, print_fields, print_json, say
from clawfleet.errors import InputError
from clawfleet.utils.files import require_folder
from clawfleet.utils.machine import pick_gpus
from clawfleet.utils.markup import printable
from clawfleet.utils.validation import user_path

if TYPE_CHECKING:
    from clawfleet.analysis.replay import ReplayResult, WorldLoader
    from clawfleet.analysis.video.batch import VideoJob

_world_flags = config_flags("release", "scene_dataset_config", "sharing")

RolloutDir = Annotated[Path, Option(metavar="DIR", help="A folder such as EPISODE/rollout_00.")]
OutputRoot = Annotated[
    Path, Option("--output", "--output-root", metavar="DIR", help="Where to make a folder for each rollout.")
]
Preset = Annotated[str, Option(help="The x264 preset, from ultrafast to veryslow.")]
Crf = Annotated[int, Option(help="The x264 quality, from 0 to 51; lower is better and larger.")]
Force = Annotated[bool, Option("--force", help="Replace videos that are already there.")]
Threads = Annotated[int, Option(min=1, max=64, help="Threads for each encoder.")]
Parallel = Annotated[
    int, Option("--concurrency", "--max-parallel", min=1, max=256, help="How many rollouts to draw at once.")
]
Hold = Annotated[
    float, Option(min=0, max=60, callback=not_nan, metavar="SECONDS", help="Pause at each decision, to let it be read.")
]


@_world_flags
def replay(
    folder: Annotated[Path, Argument(metavar="DIR", help="A rollout's folder, or any folder above rollouts.")],
    tolerance_m: Annotated[float, Option(min=0, help="The most that a position may deviate.")] = 0.001,
    tolerance_degrees: Annotated[float, Option(min=0, help="The most that a rotation may deviate.")] = 0.1,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Simulate stored motion again, and print the largest deviation. Exit 1 if it exceeds the tolerance."""
    from clawfleet.analysis.replay import StoredRollout, find_rollouts, replay_rollout

    folders, replays, failed = find_rollouts(user_path(folder)), [], {}
    with closing(_world_loader(flags)) as loader:
        for each in folders:
            try:
                replays.append(replay_rollout(StoredRollout(each), loader))
            except InputError as error:
                if len(folders) == 1:
                    raise
                failed[str(each)] = str(error)
                say(f"error: {printable(str(error))}")
                continue
            if not as_json:
                print(*map(printable, _replay_lines(replays[-1])), sep="\n", flush=True)
    passed = sum(each.within(tolerance_m, tolerance_degrees) for each in replays)
    kinds = replays[0].deviations if replays else ()
    largest = {kind: max(each.deviations[kind].size for each in replays) for kind in kinds}
    if as_json:
        rows = [asdict(each) | {"within_tolerance": each.within(tolerance_m, tolerance_degrees)} for each in replays]
        print_json({"ok": passed == len(folders), "largest": largest, "rollouts": rows, "failed": failed})
    else:
        print(f"{passed} of {len(folders)} rollouts replay within {tolerance_m:g} m and {tolerance_degrees:g} degrees")
        if largest:
            print("largest deviation:", ", ".join(_describe_deviation(*entry) for entry in largest.items()))
    if passed < len(folders):
        raise Exit(1)


@_world_flags
def render(
    rollout_dir: RolloutDir,
    output_dir: Annotated[
        Path | None,
        Option("--output", "--output-dir", metavar="DIR", help="Output folder.  [default: the rollout's rendered/]"),
    ] = None,
    trajectory_path: Annotated[
        Path | None, Option(metavar="FILE", help="Poses to draw, in place of trajectory_after.npz.")
    ] = None,
    progress_every: Annotated[
        int, Option(min=0, metavar="FRAMES", help="Frames between progress lines; 0 for none.")
    ] = 100,
    preset: Preset = "veryfast",
    crf: Crf = 20,
    force: Force = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Draw a rollout's ego and outside videos from its stored poses."""
    from clawfleet.analysis.video.render import RenderJob
    from clawfleet.utils.video import Encoding

    job = RenderJob(
        rollout=require_folder(user_path(rollout_dir), "rollout"),
        output=user_path(output_dir or rollout_dir / "rendered"),
        trajectory=trajectory_path and user_path(trajectory_path),
        encoding=Encoding(preset=preset, crf=crf),
        force=force,
        progress_every=progress_every,
    )
    _run_one(job, flags, as_json)


@_world_flags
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
    """Run `render` on many rollouts. Repeat the command to continue a batch that was stopped."""
    from clawfleet.analysis.replay import find_rollouts
    from clawfleet.analysis.video.batch import read_batch_manifest
    from clawfleet.analysis.video.render import RenderJob
    from clawfleet.utils.video import Encoding

    encoding, root = Encoding(preset=preset, crf=crf), user_path(output_root)
    if manifest and not input_root:
        rows = read_batch_manifest(user_path(manifest))
    elif input_root and not manifest:
        rows = [(each, each.relative_to(user_path(input_root)), None) for each in find_rollouts(user_path(input_root))]
    else:
        raise InputError("--input-root and --manifest: give one of the two")
    jobs: list[VideoJob] = [
        RenderJob(rollout=folder, output=root / key, trajectory=poses, encoding=encoding, force=force)
        for folder, key, poses in rows
    ]
    gpus = pick_gpus(devices, "--gpus") if devices else ()
    _run_many(jobs, flags, max_parallel, gpus, as_json)


@_world_flags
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
    rollout = require_folder(user_path(rollout_dir), "rollout")
    _run_one(ComposeJob(rollout=rollout, output=path, encoding=encoding, force=force, hold_s=hold), flags, as_json)


@_world_flags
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
    """Run `compose-video` on many rollouts. Repeat the command to continue a batch that was stopped."""
    from clawfleet.analysis.replay import find_rollouts
    from clawfleet.analysis.video.render import COMPOSED, RENDER_REPORT, ComposeJob
    from clawfleet.utils.video import Encoding

    encoding, source = Encoding(preset=preset, crf=crf, threads=threads), user_path(input_root)
    outputs = {each: user_path(output_root) / each.relative_to(source) for each in find_rollouts(source, RENDER_REPORT)}
    jobs: list[VideoJob] = [
        ComposeJob(rollout=folder, output=output / COMPOSED, encoding=encoding, force=force, hold_s=hold)
        for folder, output in outputs.items()
    ]
    _run_many(jobs, flags, max_parallel, (), as_json)


def _world_loader(flags: dict[str, Any]) -> "WorldLoader":
    from clawfleet.analysis.replay import WorldLoader

    return WorldLoader(flags["release"], flags["scene_dataset_config"], sharing=flags["sharing"])


def _replay_lines(found: "ReplayResult") -> list[str]:
    nonzero = {kind: each for kind, each in found.deviations.items() if each.size}
    lines = [f"{found.rollout}: {found.frames} frames in {found.world}, {'deviates' if nonzero else 'no deviation'}"]
    for kind, each in nonzero.items():
        when = "the reset" if each.step is None else f"step {each.step}, frame {each.frame}"
        lines.append(f"  {_describe_deviation(kind, each.size)}: {each.part} at {when}")
    return lines + [f"  changed since the run: {path}" for path in found.changed_files]


def _describe_deviation(kind: str, size: float) -> str:
    what, unit = kind.split("_")
    return f"{what} {size:.3g} {unit}"


def _run_one(job: "VideoJob", flags: dict[str, Any], as_json: bool) -> None:
    _enable_progress_log()
    with closing(_world_loader(flags)) as loader:
        frames = None if job.is_done() else job.run(loader)
    status = {"status": "written", "frames": frames} if frames else {"status": "skipped"}
    print_fields({"output": str(job.output)} | status, as_json)
    if not frames:
        logging.getLogger(__name__).warning("it is already there; --force makes it again")


def _run_many(jobs: "list[VideoJob]", flags: dict[str, Any], workers: int, gpus: Sequence[int], as_json: bool) -> None:
    from clawfleet.analysis.video.batch import run_video_jobs

    _enable_progress_log()
    counts = run_video_jobs(jobs, _world_loader(flags), workers, gpus)
    print_fields(counts if as_json else {key: value for key, value in counts.items() if key != "errors"}, as_json)
    if counts["failed"]:
        raise Exit(1)


def _enable_progress_log() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger(video.__name__).setLevel(logging.INFO)
