"""Joining an HSSD download, the release's modifications and the supplement into one scene dataset."""

import os
import shutil
from pathlib import Path
from stat import S_IRWXU
from typing import Any

from clawfleet.engine.release.checksums import Progress, in_parallel, refuse_faults, silent
from clawfleet.engine.release.modifications import DATASET_CONFIG, Requirements, load_modifications
from clawfleet.engine.release.staging import staged
from clawfleet.engine.release.supplement import find_supplement
from clawfleet.engine.store.files import json_bytes
from clawfleet.errors import InputError

_HSSD_REVISION = "4369cb9876214c7fbebcf552eb532380e4d287e4"
_COPIED, _LINKED = ("scenes", "objects"), ("stages", "semantics")


def prepare_hssd(
    hssd: Path,
    output: Path,
    modifications: Path,
    supplement: Path | None = None,
    *,
    hashes: bool = True,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Writes the dataset to `output`, which must be new. Returns its prepared.json, and where to find it."""
    hssd, output, modifications = _hssd_folder(hssd.resolve()), output.resolve(), modifications.resolve()
    _check_output(output, modifications)
    progress("reading the modifications", 0, 0)
    changes = load_modifications(modifications)
    needs = changes.requirements
    supplement_root, baked = find_supplement(
        changes, supplement and supplement.resolve(), hashes=hashes, progress=progress
    )
    _check_stages_and_semantics(hssd, needs, hashes, progress)
    meshes = _find_meshes(hssd, needs, baked, hashes, progress)
    record = {
        "schema": "humanclaw_prepared_hssd_v1",
        "source_hssd_root": str(hssd),
        "scene_count": needs.scene_count,
        "object_instance_count": needs.object_instance_count,
        "motion_counts": changes.motion_counts,
        "linked_object_asset_count": len(meshes),
        "supplement_version": changes.supplement.version,
        "supplement_root": str(supplement_root),
        "supplemental_object_asset_count": len(baked),
        "supplemental_object_asset_size_bytes": changes.supplement.logical_size_bytes,
        "hashes_verified": hashes,
    }
    progress("writing the dataset", 0, 0)
    try:
        with staged(output) as draft:
            _assemble(draft, hssd, modifications, meshes)
            (draft / "prepared.json").write_bytes(json_bytes(record))
    except shutil.Error as error:  # holds a (source, target, cause) for every file that failed
        raise InputError(f"output {output}: {error.args[0][0][2]}") from None
    except OSError as error:
        raise InputError(f"output {output}: {error}") from None
    return record | {"scene_dataset_config": str(output / DATASET_CONFIG), "output_root": str(output)}


def _hssd_folder(given: Path) -> Path:
    folder = given.parent if given.name == DATASET_CONFIG else given
    for name in DATASET_CONFIG, "objects/", "stages/", "semantics/":
        if not os.path.exists(f"{folder}/{name}"):  # noqa: PTH110 (keeps the slash, which only a folder satisfies)
            raise InputError(f"--hssd-root {given}: not an hssd-hab download, since it has no {name}")
    return folder


def _check_output(output: Path, modifications: Path) -> None:
    """Refuses now what would otherwise fail after the download and gigabytes of hashing."""
    if os.path.lexists(output):
        raise InputError(f"output {output}: already exists; delete it or name another folder")
    if any(output.is_relative_to(modifications / name) for name in _COPIED):
        raise InputError(f"output {output}: lies inside the modifications, which are copied into it")
    parent = next(filter(os.path.lexists, output.parents))
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise InputError(f"output {output}: {parent} is not a folder that you may write to")


def _check_stages_and_semantics(hssd: Path, needs: Requirements, hashes: bool, progress: Progress) -> None:
    pins = {hssd / group / name: pin for group in _LINKED for name, pin in getattr(needs.assets, group).items()}

    def fault(path: Path) -> str | None:
        cause = pins[path].fault(path, hashes=hashes)
        return cause and f"HSSD file {path}: {cause}{_wanted_version(needs)}"

    refuse_faults(in_parallel(fault, list(pins), "checking stages and semantics", progress))


def _find_meshes(
    hssd: Path, needs: Requirements, baked: dict[str, Path], hashes: bool, progress: Progress
) -> dict[str, Path]:
    """For each mesh, the first file in path order that has its name and matches its pin."""
    pins = needs.assets.objects
    candidates = {name: [baked[name]] if name in baked else [] for name in pins}
    for path in (hssd / "objects").rglob("*"):
        if path.name in candidates:
            candidates[path.name].append(path)

    def choose(name: str) -> Path | str:
        causes = []
        for path in sorted(candidates[name]):
            cause = None if path == baked.get(name) else pins[name].fault(path, hashes=hashes)
            if cause is None:
                return path.resolve()
            causes.append(f"{path}: {cause}")
        why = causes[0] if causes else f"{name}: missing from {hssd / 'objects'}"
        return f"HSSD file {why}{_wanted_version(needs)}"

    chosen = in_parallel(choose, list(pins), "checking meshes", progress)
    refuse_faults([choice if isinstance(choice, str) else None for choice in chosen])
    return {name: Path(choice) for name, choice in zip(pins, chosen, strict=True)}


def _wanted_version(needs: Requirements) -> str:
    if needs.hssd_version == "hssd-hab-v0.2.5":  # release 0.1.0 names that tag, but its sizes are this revision's
        return f"; all of hssd/hssd-hab at revision {_HSSD_REVISION} is needed, not its tag v0.2.5"
    return f"; all of {needs.hssd_version} is needed" if needs.hssd_version else ""


def _assemble(draft: Path, hssd: Path, modifications: Path, meshes: dict[str, Path]) -> None:
    shutil.copy2(modifications / DATASET_CONFIG, draft)
    for name in _COPIED:
        shutil.copytree(modifications / name, draft / name)
    for folder in draft.glob("**/"):  # a read-only release must not make its copy read-only
        folder.chmod(folder.stat().st_mode | S_IRWXU)
    links = draft / "objects" / "humanclaw"
    links.mkdir(exist_ok=True)
    for name, path in meshes.items():
        (links / name).symlink_to(path)
    for name in _LINKED:
        (draft / name).symlink_to((hssd / name).resolve())
