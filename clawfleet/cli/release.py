"""Commands for the user's copy of the HumanCLAW release: `verify`, `config`, `assets` and `prepare-hssd`."""

import json
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from typer import Argument, Exit, Option

from clawfleet.cli.flags import config_flags
from clawfleet.cli.output import AsJson, ProgressMeter, print_json, say
from clawfleet.engine.tasks.config import RunConfig
from clawfleet.utils.validation import read_object, user_path


@config_flags(
    *("scene_id", "episode_id", "object_category", "release", "profile", "scene_dataset_config", "agent_asset"),
    *("device", "gpus", "sharing", "seed", "max_steps"),
)
def verify(
    episodes: Annotated[str, Option(metavar="SET", help="one, val100, fullval, or a list to draw from.")] = "fullval",
    limit: Annotated[int, Option(min=1, max=100, help="Episodes to run, at most.")] = 6,
    output: Annotated[Path | None, Option(metavar="DIR", help="Keep both sides' rollouts and images here.")] = None,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Run a few episodes through the release and through clawfleet, with no model call; exit 1 if they differ."""
    from clawfleet.verify.compare import verify_release

    with TemporaryDirectory(prefix="clawfleet-verify-") as folder:
        config = RunConfig(output=output or folder, episodes=episodes, **flags)
        report = verify_release(config, limit, say)
    print(json.dumps({"ok": report.passed, **asdict(report)}, indent=2) if as_json else report.text())
    raise Exit(0 if report.passed else 1)


@config_flags("release")
def config(
    profile: Annotated[str, Argument(help="A profile's name or path.")] = "paper_fullval_v1",
    as_json: AsJson = True,
    **flags: Any,
) -> None:
    """Check one of the release's profiles, and print it as JSON."""
    from clawfleet.engine.release.profile import find_release, load_profile, profile_path

    path = profile_path(find_release(flags["release"]), profile)
    load_profile(path)
    print_json(read_object(path, "profile"))


@config_flags("release")
def assets(
    weights_root: Annotated[str | None, Option(metavar="DIR", help="Also check the weights in this folder.")] = None,
    weights_manifest: Annotated[
        Path, Option(metavar="FILE", help="The list of weights; a relative path starts at the release.")
    ] = Path("resources/weights/paper_fullval_v1.json"),
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Check the sizes and hashes of a release's files and weights."""
    from clawfleet.engine.release.assets import check_assets, check_weight_files
    from clawfleet.engine.release.profile import find_release, in_release

    root = find_release(flags["release"])
    weights = check_weight_files(in_release(root, weights_manifest), user_path(weights_root)) if weights_root else []
    own = check_assets(root)
    wrong = [row for row in own + weights if not row["ok"]]
    if as_json:
        print_json(own + weights)
    else:
        for row in wrong:
            print(f"{row['path']}: {_difference(row)}")
        print(f"assets: {_count_matches(own)}")
        print(f"weights: {_count_matches(weights) if weights else 'not checked; give --weights-root'}")
    if wrong:
        raise Exit(1)


def _count_matches(rows: list[dict[str, Any]]) -> str:
    return f"{sum(row['ok'] for row in rows)} of {len(rows)} match"


def _difference(row: dict[str, Any]) -> str:
    for key in "file_count", "size_bytes", "sha256":
        if row.get(f"expected_{key}") not in (row.get(key), None):
            return f"{key} is {row[key]}, expected {row[f'expected_{key}']}"
    return row["error"]


@config_flags("release")
def prepare_hssd(
    hssd_root: Annotated[Path, Option(metavar="DIR", help="Your hssd-hab download, or its dataset config.")],
    output: Annotated[Path, Option(metavar="DIR", help="A new folder; a relative path starts at the release.")] = Path(
        "data/humanclaw-hssd-val41"
    ),
    modifications: Annotated[
        Path, Option(metavar="DIR", help="The changes to HSSD; a relative path starts at the release.")
    ] = Path("resources/hssd/humanclaw-hssd-val41"),
    supplement: Annotated[
        Path | None, Option(metavar="PATH", help="The baked meshes, as an archive or folder.  [default: download]")
    ] = None,
    skip_hash_check: Annotated[bool, Option("--skip-hash-check", help="Check HSSD and meshes by size only.")] = False,
    as_json: AsJson = False,
    **flags: Any,
) -> None:
    """Build the benchmark's scene dataset from an HSSD download."""
    from clawfleet.engine.release import hssd
    from clawfleet.engine.release.profile import find_release, in_release

    root = find_release(flags["release"])
    with ProgressMeter("files") as meter:
        result = hssd.prepare_hssd(
            user_path(hssd_root),
            in_release(root, output),
            in_release(root, modifications),
            supplement and user_path(supplement),
            hashes=not skip_hash_check,
            progress=lambda stage, done, total: meter(done, total, label=stage),
        )
    if as_json:
        print_json(result)
    else:
        counts = "{scene_count} scenes, {object_instance_count} objects, {linked_object_asset_count} meshes"
        print(f"{counts.format(**result)}; checked by size{' only' if skip_hash_check else ' and SHA-256'}")
        print(f"scene dataset config: {result['scene_dataset_config']}")
