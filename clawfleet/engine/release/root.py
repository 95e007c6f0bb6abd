"""Finding the user's copy of the HumanCLAW release, without importing it."""

import os
from importlib.util import find_spec
from pathlib import Path

from clawfleet.errors import InputError
from clawfleet.utils.validation import user_path

HOME_VARIABLE = "HUMANCLAW_BENCH_HOME"
PACKAGE = "humanclaw_bench"


def find_release(given: str | Path | None) -> Path:
    """The folder that `--release` names, or else the variable's, or else the installed package's."""
    for source, value in ("--release", given), (f"${HOME_VARIABLE}", os.environ.get(HOME_VARIABLE)):
        if value:
            root = user_path(value).resolve()
            if not is_release(root):
                raise InputError(f"{source} {value}: not a HumanCLAW release, which has configs/ and resources/")
            return root
    if package := installed_package():
        for folder in package.parents:
            if is_release(folder):
                return folder
    raise InputError(
        f"no HumanCLAW release was found: give --release DIR, set ${HOME_VARIABLE}, or install it; "
        "`run --episodes builtin:N` needs none"
    )


def installed_package() -> Path | None:
    spec = find_spec(PACKAGE)
    return Path(spec.origin).resolve().parent if spec and spec.origin else None


def find_package(root: Path) -> Path | None:
    """The folder of the release's code: its own, or the installed one if `root` holds only data."""
    own = root / "src" / PACKAGE
    return own if os.path.isfile(own / "__init__.py") else installed_package()  # noqa: PTH113


def in_release(root: Path, path: str | Path) -> Path:
    """A path as the release reads it: a relative one starts at the root."""
    return (root / user_path(path)).resolve()


def is_release(folder: Path) -> bool:
    return all(os.path.isdir(folder / name) for name in ("configs", "resources"))  # noqa: PTH112 (never raises)
