"""Making a folder appear whole or not at all."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """An empty folder, which becomes `destination` if the block succeeds and is removed otherwise."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=f".{destination.name[:64]}.", dir=destination.parent) as holder:
        draft = Path(holder) / "draft"  # the holder is private to its owner; this follows the umask
        draft.mkdir()
        yield draft
        draft.rename(destination)  # fails if another process has filled it meanwhile
