"""`clawfleet prepare-hssd`: builds the scene dataset that Habitat loads, from three sources.

- The user's download of HSSD has the stages and most meshes.
- The release's *modifications* are its scenes, a config for each object in them, and checksums of the files they need.
- The *supplement* has the baked meshes that HSSD lacks. It comes from a folder, an archive, the cache or Hugging Face.
"""

import errno
import gzip
import logging
import os
import shutil
import tarfile
import zlib
from collections import Counter
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from stat import S_IRWXU
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from clawfleet.engine.release.assets import Checksum, Count, PrintableText, ProgressCallback, in_parallel, no_progress
from clawfleet.errors import InputError
from clawfleet.utils.files import atomic_dir, json_bytes
from clawfleet.utils.strict_model import read_model
from clawfleet.utils.validation import read_object, user_path

DATASET_CONFIG = "hssd-hab.scene_dataset_config.json"
REQUIREMENTS, SUPPLEMENT = "asset_requirements.json", "supplement.json"
_OBJECT_SUFFIX = ".object_config.json"

CACHE = "~/.cache/humanclaw-bench/assets"  # the release's own, so that neither program downloads what the other has
MAX_HEADER_BYTES = 64 << 10  # of an archive, between one mesh and the next; tar writes 512 to 1,536
_SUPPLEMENT_FOLDER = "supplemental_objects"
_HSSD_REVISION = "4369cb9876214c7fbebcf552eb532380e4d287e4"
_COPIED, _LINKED = ("scenes", "objects"), ("stages", "semantics")


def _inside_folder(path: str) -> str:
    if path.startswith("/") or ".." in PurePosixPath(path).parts:
        raise ValueError("expected a path that stays inside its folder")
    return path


def _bare_name(name: str) -> str:
    if "/" in name or name in (".", ".."):
        raise ValueError("expected a file name without folders")
    return name


_RelativePath = Annotated[PrintableText, AfterValidator(_inside_folder)]
_FileName = Annotated[PrintableText, AfterValidator(_bare_name)]


class RequiredFiles(BaseModel):
    objects: dict[_FileName, Checksum]
    stages: dict[_RelativePath, Checksum]
    semantics: dict[_RelativePath, Checksum]


class Requirements(BaseModel):
    format: Literal["humanclaw_hssd_asset_requirements_v1"] = Field(alias="schema")
    hssd_version: PrintableText | None = None
    scene_count: Count
    object_instance_count: Count
    required_object_asset_count: Count
    supplemental_object_asset_count: Count = 0
    supplemental_object_asset_size_bytes: Count = 0
    assets: RequiredFiles


class HubFile(BaseModel):
    repo_id: PrintableText
    repo_type: Literal["dataset", "model", "space"] = "dataset"
    filename: _RelativePath


class Supplement(BaseModel):
    format: Literal["humanclaw_hssd_supplement_v1"] = Field(alias="schema")
    version: _FileName
    source_hssd_version: PrintableText | None = None
    asset_count: Count
    logical_size_bytes: Count
    files: dict[_FileName, Checksum]
    archive: Checksum
    hf: HubFile


class _ModifiedInstance(BaseModel):
    template_name: PrintableText
    motion_type: PrintableText


class _ModifiedScene(BaseModel):
    object_instances: list[_ModifiedInstance] = []


class _ObjectConfig(BaseModel):
    render_asset: PrintableText
    collision_asset: str | None = None


@dataclass(frozen=True, kw_only=True)
class Modifications:
    folder: Path
    requirements: Requirements
    supplement: Supplement
    motion_counts: dict[str, int]  # object instances by motion type


def prepare_hssd(
    hssd: Path,
    output: Path,
    modifications: Path,
    supplement: Path | None = None,
    *,
    hashes: bool = True,
    progress: ProgressCallback = no_progress,
) -> dict[str, Any]:
    """Writes the dataset to `output`, which must be new. Returns its prepared.json, and where to find it."""
    hssd, output, modifications = _hssd_folder(hssd.resolve()), output.resolve(), modifications.resolve()
    _check_output(output, modifications)
    progress("reading the modifications", 0, 0)
    changes = load_modifications(modifications)
    required = changes.requirements
    supplement_root, baked = _find_supplement(changes, supplement and supplement.resolve(), hashes, progress)
    linked = [
        (hssd / group / name, each) for group in _LINKED for name, each in getattr(required.assets, group).items()
    ]
    _check_files(linked, "HSSD file", _version_advice(required), hashes, "checking stages and semantics", progress)
    meshes = _find_meshes(hssd, required, baked, hashes, progress)
    record = {
        "schema": "humanclaw_prepared_hssd_v1",
        "source_hssd_root": str(hssd),
        "scene_count": required.scene_count,
        "object_instance_count": required.object_instance_count,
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
        with atomic_dir(output) as draft:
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
    """Rejects now an output that would otherwise fail after the download and gigabytes of hashing."""
    if os.path.lexists(output):
        raise InputError(f"output {output}: already exists; delete it or name another folder")
    if any(output.is_relative_to(modifications / name) for name in _COPIED):
        raise InputError(f"output {output}: lies inside the modifications, which are copied into it")
    parent = next(filter(os.path.lexists, output.parents))
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise InputError(f"output {output}: {parent} is not a folder that you may write to")


def _check_files(
    files: list[tuple[Path, Checksum]], what: str, advice: str, hashes: bool, stage: str, progress: ProgressCallback
) -> None:
    causes = in_parallel(lambda file: file[1].problem(file[0], hashes=hashes), files, stage, progress)
    problems = [cause and f"{what} {path}: {cause}{advice}" for (path, _), cause in zip(files, causes, strict=True)]
    _raise_first_problem(problems)


def _raise_first_problem(problems: list[str | None]) -> None:
    """Raises `InputError` for the first of the files' problems, if there is one, and counts the rest."""
    if found := [problem for problem in problems if problem]:
        raise InputError(found[0] + (f" ({len(found)} of {len(problems)} files are wrong)" if found[1:] else ""))


def _find_meshes(
    hssd: Path, required: Requirements, baked: dict[str, Path], hashes: bool, progress: ProgressCallback
) -> dict[str, Path]:
    """For each mesh, the first file in path order that has its name and its checksum."""
    checksums = required.assets.objects
    candidates = {name: [baked[name]] if name in baked else [] for name in checksums}
    for path in (hssd / "objects").rglob("*"):
        if path.name in candidates:
            candidates[path.name].append(path)

    def choose(name: str) -> Path | str:
        causes = []
        for path in sorted(candidates[name]):
            cause = None if path == baked.get(name) else checksums[name].problem(path, hashes=hashes)
            if cause is None:
                return path.resolve()
            causes.append(f"{path}: {cause}")
        why = causes[0] if causes else f"{name}: missing from {hssd / 'objects'}"
        return f"HSSD file {why}{_version_advice(required)}"

    chosen = in_parallel(choose, list(checksums), "checking meshes", progress)
    _raise_first_problem([choice if isinstance(choice, str) else None for choice in chosen])
    return {name: Path(choice) for name, choice in zip(checksums, chosen, strict=True)}


def _version_advice(required: Requirements) -> str:
    if required.hssd_version == "hssd-hab-v0.2.5":  # release 0.1.0 names that tag, but its sizes are this revision's
        return f"; all of hssd/hssd-hab at revision {_HSSD_REVISION} is needed, not its tag v0.2.5"
    return f"; all of {required.hssd_version} is needed" if required.hssd_version else ""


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


def load_modifications(folder: Path) -> Modifications:
    """Reads the folder, and checks that its scenes, object configs and two manifests agree."""
    read_object(folder / DATASET_CONFIG, "dataset config")
    required = read_model(Requirements, folder / REQUIREMENTS, "HSSD manifest")
    supplement = read_model(Supplement, folder / SUPPLEMENT, "HSSD manifest")
    scenes = sorted(folder.glob("scenes/*.scene_instance.json"))
    configs = sorted((folder / "objects").rglob(f"*{_OBJECT_SUFFIX}"), key=str)
    instances = [instance for path in scenes for instance in read_model(_ModifiedScene, path, "scene").object_instances]
    meshes, extra = required.assets.objects, supplement.files
    extra_bytes = sum(checksum.size_bytes for checksum in extra.values())

    for manifest, field, found, where in (
        (required, "scene_count", len(scenes), "scenes/"),
        (required, "object_instance_count", len(configs), "objects/"),
        (required, "object_instance_count", len(instances), "the scenes"),
        (required, "required_object_asset_count", len(meshes), "assets.objects"),
        (required, "supplemental_object_asset_count", len(extra), SUPPLEMENT),
        (required, "supplemental_object_asset_size_bytes", extra_bytes, SUPPLEMENT),
        (supplement, "asset_count", len(extra), "files"),
        (supplement, "logical_size_bytes", extra_bytes, "files"),
        (supplement, "source_hssd_version", required.hssd_version, REQUIREMENTS),
    ):
        if (listed := getattr(manifest, field)) != found:
            path = folder / (REQUIREMENTS if manifest is required else SUPPLEMENT)
            raise InputError(f"HSSD manifest {path}: {field}: is {listed}, but found {found} in {where}")
    for name, checksum in extra.items():
        if meshes.get(name) != checksum:
            raise InputError(f"HSSD manifest {folder / SUPPLEMENT}: files.{name}: not listed alike in {REQUIREMENTS}")

    templates = {path.name.removesuffix(_OBJECT_SUFFIX) for path in configs}
    _check_same_names(folder, {instance.template_name for instance in instances}, "the scenes", templates, "objects/")
    objects = [read_model(_ObjectConfig, path, "object config") for path in configs]
    used = {name for config in objects for name in (config.render_asset, config.collision_asset) if name}
    _check_same_names(folder, used, "the object configs", meshes.keys(), REQUIREMENTS)
    motion_counts = dict(Counter(instance.motion_type for instance in instances))
    return Modifications(folder=folder, requirements=required, supplement=supplement, motion_counts=motion_counts)


def _check_same_names(folder: Path, used: Set[str], used_in: str, listed: Set[str], listed_in: str) -> None:
    for extra, present, absent in (used - listed, used_in, listed_in), (listed - used, listed_in, used_in):
        if extra:
            raise InputError(f"HSSD modifications {folder}: {min(extra)!r} is in {present}, but not in {absent}")


class _LimitedGzipFile(gzip.GzipFile):
    """Limits how much may be read, since tarfile keeps every header, and reads a long name whole at any size."""

    allowance = MAX_HEADER_BYTES

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self.allowance:
            raise InputError(f"supplement {self.name}: has headers beyond the limit of {MAX_HEADER_BYTES >> 10} KiB")
        self.allowance -= size
        return super().read(size)


def _find_supplement(
    modifications: Modifications, given: Path | None, hashes: bool, progress: ProgressCallback
) -> tuple[Path, dict[str, Path]]:
    """The supplement's folder, and its checked files by mesh name."""
    manifest, bundled = modifications.supplement, modifications.folder / _SUPPLEMENT_FOLDER
    cached = user_path(CACHE) / f"{manifest.version}-{manifest.archive.sha256[:12]}"
    if given is None and any(path.is_file() for path in bundled.glob("*")):
        given = bundled
    if given is not None and os.path.isdir(given):  # noqa: PTH112 (never raises)
        return given, _checked_meshes(given, manifest, hashes, progress)

    if given is not None:
        _check_archive(given, manifest, f"give a copy of {manifest.hf.filename}, or a folder of its meshes")
    if not (cached / "blobs").is_dir():
        if given is None:
            progress("downloading the supplement", 0, 0)
            given = download(manifest.hf)
            _check_archive(given, manifest, "delete it, so that it is downloaded again")
        _unpack(given, manifest, cached, progress)
    advice = f"; delete {cached}, so that it is unpacked again"
    return cached, _checked_meshes(cached, manifest, hashes, progress, advice)


def _check_archive(archive: Path, manifest: Supplement, advice: str) -> None:
    # Hashed even when meshes are not: the cache is named after this hash, and outlives the command.
    if problem := manifest.archive.problem(archive, hashes=True):
        raise InputError(f"supplement {archive}: {problem}; {advice}")


def _checked_meshes(
    folder: Path, manifest: Supplement, hashes: bool, progress: ProgressCallback, advice: str = ""
) -> dict[str, Path]:
    if (folder / "blobs").is_dir():
        paths = {name: folder / "blobs" / f"{checksum.sha256}.glb" for name, checksum in manifest.files.items()}
    else:
        home = folder / _SUPPLEMENT_FOLDER if (folder / _SUPPLEMENT_FOLDER).is_dir() else folder
        paths = {name: home / name for name in manifest.files}
    files = [(path, manifest.files[name]) for name, path in paths.items()]
    _check_files(files, "supplement", advice, hashes, "checking the supplement", progress)
    return paths


def _unpack(archive: Path, manifest: Supplement, destination: Path, progress: ProgressCallback) -> None:
    """Unpacks only the listed blobs, as plain files. No link, mode or other name in the archive is used."""
    left = {Path("blobs", f"{checksum.sha256}.glb"): checksum for checksum in manifest.files.values()}
    total = len(left)
    try:
        with (
            atomic_dir(destination) as draft,
            _LimitedGzipFile(archive) as stream,
            tarfile.open(mode="r:", fileobj=stream) as tar,
        ):
            (draft / "blobs").mkdir()
            for member in tar:
                name, where = Path(member.name), f"supplement {archive}: member {member.name!r}"
                if member.isdir() and name in (Path(), Path("blobs")):
                    continue
                checksum = left.pop(name, None)
                source = tar.extractfile(member) if member.isreg() else None
                if checksum is None or source is None or member.size != checksum.size_bytes:
                    raise InputError(f"{where}: expected each listed blob once, as a regular file of its listed size")
                stream.allowance = checksum.size_bytes + MAX_HEADER_BYTES
                with source, (draft / name).open("wb") as file:
                    shutil.copyfileobj(source, file)
                if problem := checksum.problem(draft / name, hashes=True):
                    raise InputError(f"{where}: {problem}")
                progress("unpacking the supplement", total - len(left), total)
            if left:
                raise InputError(f"supplement {archive}: member '{min(left)}': missing")
    except InputError:
        raise
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError) as error:
        raise InputError(f"supplement {archive}: not a whole tar.gz archive: {error}") from None
    except OSError as error:
        if not os.path.isdir(destination / "blobs"):  # noqa: PTH112 (if it is, another process was quicker)
            cause = error.strerror or error
            raise InputError(f"supplement {archive}: cannot unpack to {destination}: {cause}") from None


def download(file: HubFile) -> Path:
    """Downloads the file to the Hugging Face cache, and returns its path. The library finds the token and endpoint."""
    from huggingface_hub import hf_hub_download

    # The library's errors and warnings can quote a request's headers or a signed URL, so none of their text is shown.
    logger = logging.getLogger("huggingface_hub")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        return Path(hf_hub_download(file.repo_id, file.filename, repo_type=file.repo_type)).resolve()
    except Exception as error:  # its HTTP client, and so its errors' types, change from version to version
        advice = f"{_download_advice(error)}; or give a copy with --supplement"
        raise InputError(f"cannot download {file.filename} from {file.repo_id}: {advice}") from None
    finally:
        logger.setLevel(level)


def _download_advice(error: BaseException) -> str:
    from huggingface_hub import constants, errors

    chain = [error]  # an HTTP error or an outage may come wrapped as "not in the cache"
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    responses = [response for link in chain if (response := getattr(link, "response", None)) is not None]
    if responses:
        return _status_advice(responses[0].status_code, responses[0].headers.get("X-Error-Code") == "GatedRepo")
    if any(isinstance(link, errors.OfflineModeIsEnabled) for link in chain):
        return "offline mode is on and the file is not cached; unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE"
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
        path = error.filename or constants.HF_HUB_CACHE
        return f"{path}: {error.strerror}; set HF_HOME to a writable folder with room"
    if isinstance(error, UnicodeError):
        return "the token has characters that no token has; check HF_TOKEN, or run `hf auth login` again"
    return f"no usable reply from the hub ({type(chain[-1]).__name__}); check the network, any proxy and HF_ENDPOINT"


def _status_advice(status: int, gated: bool) -> str:
    request, log_in = "request access on its Hugging Face page", "run `hf auth login` or set HF_TOKEN"
    if status == 401:
        if gated:
            return f"it is gated and you are not logged in (HTTP 401); {request}, then {log_in}"
        return f"the token is missing, wrong or expired (HTTP 401); {log_in}"
    if status == 403:
        if gated:
            return f"it is gated and your account has no access yet (HTTP 403); {request} and wait for approval"
        return "the token may not read it (HTTP 403); use one with read access to gated repositories"
    if status == 404:
        return f"the hub has no such file for this account (HTTP 404); check hf in supplement.json, and {log_in}"
    return f"the hub answered HTTP {status}; try again later"
