"""Checking files against the sizes and SHA-256 hashes that the release's manifests list, as `clawfleet assets` does."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, Field, StringConstraints

from clawfleet.utils.pool import WorkerPool
from clawfleet.utils.strict_model import read_model

Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-fA-F]{64}$", to_lower=True)]
PrintableText = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f]+$")]
Count = Annotated[int, Field(ge=0)]
ProgressCallback = Callable[[str, int, int], None]  # the stage, the items done, and their total (0 if it counts none)

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_LFS_POINTER = b"version https://git-lfs"

MANIFEST = "resources/assets.json"
# A row of `clawfleet assets --json`: `path` and `ok`, then `error`, or else each measured key and its `expected_` key.
AssetCheck = dict[str, Any]


class Checksum(BaseModel, frozen=True):
    size_bytes: Count
    sha256: Sha256

    def problem(self, path: Path, *, hashes: bool) -> str | None:
        """Why `path` is not the expected file, or None if it is. Without `hashes`, the right size is enough."""
        try:
            if not path.is_file():
                return "missing"
            if (size := path.stat().st_size) != self.size_bytes:
                with path.open("rb") as file:
                    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                        return "a Git LFS pointer; fetch its contents with `git lfs pull`"
                return f"has {size} bytes, but size_bytes is {self.size_bytes}"
            if hashes and (found := size_and_sha256(path)[1]) != self.sha256:
                return f"has SHA-256 {found}, but sha256 is {self.sha256}"
        except OSError as error:
            return str(error.strerror)
        return None


def size_and_sha256(path: Path) -> tuple[int, str]:
    """A file's size and SHA-256."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(1 << 18):
            digest.update(block)
        return file.tell(), digest.hexdigest()


def no_progress(stage: str, done: int, total: int) -> None:
    """The callback of a caller that shows no progress."""


def in_parallel(
    work: Callable[[_Item], _Result], items: Sequence[_Item], stage: str = "", progress: ProgressCallback = no_progress
) -> list[_Result]:
    """The result of `work` for each item, in order. Threads suffice, since reading and hashing release the GIL."""
    results: list[_Result] = []
    size = len(items) // 256 + 1  # a future for each item would cost more than hashing a small file
    progress(stage, 0, len(items))
    with WorkerPool(min(os.cpu_count() or 1, 16), threads=True) as pool:
        for result in pool.map(work, items, chunksize=size):
            results.append(result)
            if len(results) % size == 0 or len(results) == len(items):
                progress(stage, len(results), len(items))
    return results


class _AssetFile(BaseModel):
    path: PrintableText
    sha256: Sha256
    size_bytes: Count | None = None

    def measure(self, path: Path) -> dict[str, Any] | None:
        if not path.is_file():
            return None
        size, sha256 = size_and_sha256(path)
        return {"sha256": sha256, "size_bytes": size}

    def check(self, root: Path) -> AssetCheck:
        path = Path(os.path.realpath(root / self.path))  # Path.resolve raises for a loop of links
        try:
            measured = self.measure(path)
        except OSError as error:
            return {"path": str(path), "ok": False, "error": f"cannot read {error.filename}: {error.strerror}"}
        if measured is None:
            return {"path": str(path), "ok": False, "error": "missing"}
        ok = all(getattr(self, key) in (value, None) for key, value in measured.items())
        return {"path": str(path), "ok": ok} | measured | {f"expected_{key}": getattr(self, key) for key in measured}


class _AssetTree(_AssetFile):
    file_count: Count
    size_bytes: Count

    def measure(self, path: Path) -> dict[str, Any] | None:
        if not path.is_dir():
            return None
        # Ordered by components, as paths are, and not as strings: "a/b" comes before "a.txt".
        files = sorted(filter(Path.is_file, path.rglob("*")), key=lambda file: file.parts)
        digest, total, depth = hashlib.sha256(), 0, len(path.parts)
        for file, (size, sha256) in zip(files, in_parallel(size_and_sha256, files), strict=True):
            digest.update(os.fsencode(f"{sha256}  ./{'/'.join(file.parts[depth:])}\n"))
            total += size
        return {"sha256": digest.hexdigest(), "file_count": len(files), "size_bytes": total}


class _AssetManifest(BaseModel):
    files: list[_AssetFile] = []
    trees: list[_AssetTree] = []


class _WeightFiles(BaseModel):
    base: _AssetFile
    skills: dict[str, _AssetFile] = {}
    seed: _AssetFile | None = None  # only clawfleet's own manifests list one


def check_assets(root: Path) -> list[AssetCheck]:
    """Checks each file that the release's manifest lists, then each folder."""
    listed = read_model(_AssetManifest, root / MANIFEST, "asset manifest")
    return [entry.check(root) for entry in (*listed.files, *listed.trees)]


def check_weight_files(manifest: Path, folder: Path) -> list[AssetCheck]:
    """Checks the base model's file, then each skill's."""
    listed = read_model(_WeightFiles, manifest, "weight manifest")
    entries = [listed.base, *listed.skills.values(), *([listed.seed] if listed.seed else [])]
    return in_parallel(lambda entry: entry.check(folder), entries)
