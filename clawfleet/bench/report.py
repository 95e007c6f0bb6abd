"""What the benchmarks share for reporting: statistics of repeats, the machine, tables and plots.

It needs only the standard library, since `python -m clawfleet.bench.motion` imports it.
"""

import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from clawfleet.errors import InputError
from clawfleet.utils.machine import processor, usable_cpus, versions

_PICTURES = (".png", ".svg", ".pdf")


def spread(repeats: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(repeats), "min": min(repeats), "max": max(repeats)}


def show_spread(figure: dict[str, float], form: str = ".3g") -> str:
    return "{median:{0}} ({min:{0}}–{max:{0}})".format(form, **figure)


def hardware() -> dict[str, Any]:
    return {"cpu": processor(), "cores": usable_cpus()}


def machine_info(*packages: str) -> dict[str, Any]:
    """A result's `hardware`, and its `versions` of these packages."""
    return {"hardware": hardware(), "versions": versions(*packages)}


def heading(result: dict[str, Any]) -> str:
    """Two lines, from a result's `hardware` and `versions`."""
    return "\n".join(
        ", ".join(f"{name} {value}" for name, value in result[part].items()) for part in ("hardware", "versions")
    )


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligns rows as text. The first row names the columns, and the first column names the rows."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows)


def check_writable(flag: str, path: Path) -> None:
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"{flag} {path}: cannot be written; choose a file in a folder that exists")


def check_plot(path: Path | None) -> Path | None:
    """Validates `--plot` and returns it. Call it before measuring, so that minutes of work are not lost to a typo."""
    if path is not None:
        if path.suffix.lower() not in _PICTURES:
            raise InputError(f"--plot {path}: expected a name that ends in {', '.join(_PICTURES)}")
        check_writable("--plot", path)
        if not find_spec("matplotlib"):
            raise InputError("--plot: needs matplotlib; install it with: pip install matplotlib")
    return path


@contextmanager
def plot(path: Path, title: str, panels: int = 1, most_columns: int | None = None) -> Iterator[list[Any]]:
    """Yields the axes of a new figure, by default in one row, and then saves it as `path`."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"axes.spines.top": False, "axes.spines.right": False, "axes.formatter.min_exponent": 6}):
        columns = min(panels, most_columns or panels)
        rows = -(-panels // columns)
        figure = Figure(figsize=(4.8 * columns + 0.8, 3.2 * rows + 0.6), layout="constrained")
        figure.suptitle(title, parse_math=False)
        yield [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]
        figure.savefig(path, dpi=110)


def plot_spreads(axes: Any, xs: Sequence[int], spreads: Sequence[dict[str, float]], name: str, **band: Any) -> None:
    """Draws the medians as a line with this name, in a band from the minima to the maxima, styled by `band`."""
    median, low, high = ([each[key] for each in spreads] for key in ("median", "min", "max"))
    axes.plot(xs, median, "o-", label=name)
    axes.fill_between(xs, low, high, **band)
