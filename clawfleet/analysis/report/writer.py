"""Writes a report's folder.

The pages open from disk, where a browser loads scripts but not data files, so all data is written as scripts: one for
each episode, and one for each distinct set of images or shapes. These are named by digests, so that no id from a run's
files becomes a path, and files whose sources have not changed are kept.
"""

import base64
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from jinja2 import Environment, PackageLoader, StrictUndefined

from clawfleet.analysis.base import ExportTable
from clawfleet.analysis.episodes import write_csv
from clawfleet.analysis.report.content import EpisodeDetail, Listing, ListingEntry, Passage, ReportContent, Scatter
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import replace_json, replace_unsynced
from clawfleet.utils.pool import WorkerPool
from clawfleet.utils.validation import read_object
from clawfleet.version import __version__

_FORMAT, _VERSION = "clawfleet report", 1
MARKER, _LOCK = "report.json", ".report.lock"
_STATIC = Path(__file__).with_name("static")
_MAX_CHARACTERS = 20_000  # of one field of a passage
_MIN_POOLED = 200  # fewer episodes than this are written sooner without starting workers
_GENERATED = re.compile(r"[0-9a-f]{20}\.js|\.[0-9a-f]+\.draft")  # the names of the viewer's files and of their drafts
_LOG_RATIO = 30  # an x axis is logarithmic if its largest value is this many times its smallest
_ZERO_PERCENT = 12  # the width that a logarithmic axis sets aside for the value 0


def write_report_folder(
    report: ReportContent,
    output: Path,
    *,
    steps: bool = True,
    workers: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Path:
    """Returns the path of the first page. `progress` gets the episodes written so far, and the number to write."""
    check_output(output)
    output.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output / _LOCK, timeout=0):
            marker = {"format": _FORMAT, "version": _VERSION}
            replace_json(output / MARKER, marker)
            entries = [entry if steps else replace(entry, detail=None) for entry in report.listing.entries]
            files = write_details(entries, output, workers, progress)
            for path in _STATIC.iterdir():
                _write_file(output / "static" / path.name, path.read_bytes())
            if report.listing.csv_columns:
                _write_csv(report.listing, output)
            _write_file(output / "list.js", _script(_listing_data(report, files)))
            for page in "episode.html", "index.html":
                _write_file(output / page, _render(page, report))
            _remove_unused(output, [*filter(None, files)])
            # `compare` links to episodes by these names. Relative paths let a sweep move with its report.
            places = [os.path.relpath(folder.resolve(), output.resolve()) for folder in report.folders if steps]
            replace_json(
                output / MARKER, marker | {"runs": dict(zip(places, (run.name for run in report.runs), strict=False))}
            )
    except Timeout:
        raise InputError(f"report {output}: another command is writing it") from None
    return output / "index.html"


def check_output(output: Path) -> None:
    """Raises unless `output` is new, empty or an earlier report, so that no other files are overwritten."""
    if os.path.lexists(output) and not output.is_dir():
        raise InputError(f"report {output}: is not a folder")
    if (output / MARKER).exists() and (row := read_object(output / MARKER, "report")).get("format") == _FORMAT:
        if (version := row.get("version")) not in range(1, _VERSION + 1):
            raise InputError(f"report {output / MARKER}: {unknown_version(version, _VERSION)}")
    elif output.exists() and any(path.name not in (_LOCK, f".{MARKER}.draft") for path in output.iterdir()):
        raise InputError(f"report {output}: holds files that are not a report's; give --output a new or empty folder")


def _listing_data(report: ReportContent, files: Sequence[str | None]) -> dict[str, object]:
    listing = report.listing
    rows = [
        [entry.run, entry.key, file, *(entry.values.get(column.title) for column in listing.columns)]
        for entry, file in zip(listing.entries, files, strict=True)
    ]
    names = {"noun": listing.noun, "runs": report.runs, "meanings": report.meanings}
    return names | {"columns": listing.columns, "rows": rows}


def _write_csv(listing: Listing, output: Path) -> None:
    """Writes a row for each entry, and the same lines as a script, from which the page saves the rows that it shows."""
    path = output / listing.csv_file
    write_csv(path, ExportTable(listing.csv_columns, [dict(entry.exported) for entry in listing.entries]))
    _write_file(output / "csv.js", _script(path.read_bytes().decode().split("\r\n")))


def _split_at_terms(text: str, meanings: Mapping[str, str]) -> list[str]:
    """Splits a title or sentence so that the metrics and protocols in it can be explained. Plain words are not."""
    terms = sorted((term for term in meanings if re.search(r".[A-Z]|-", term)), key=len, reverse=True)
    return re.split(rf"(?<![\w-])({'|'.join(map(re.escape, terms))})(?![\w-])", text) if terms else [text]


def _render(page: str, report: ReportContent) -> bytes:
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # blocks.html chooses each block's macro by the name of its class.
    pages.globals.update(kind=lambda value: type(value).__name__, lay_out_scatter=lay_out_scatter, version=__version__)
    pages.globals.update(meanings=report.meanings, split_at_terms=partial(_split_at_terms, meanings=report.meanings))
    return pages.get_template(page).render(report=report).encode(errors="backslashreplace")  # for lone surrogates


def _script(value: Any) -> bytes:
    """A script that passes `value` to `receive` in common.js."""
    return f"receive({json.dumps(value, default=vars, separators=(',', ':'))});\n".encode()


def _write_file(path: Path, data: bytes) -> None:
    """Atomic but not synced, since a report has thousands of files and can be written again."""
    path.parent.mkdir(exist_ok=True)
    replace_unsynced(path, data)


# The episode viewer's files


def write_details(
    entries: Sequence[ListingEntry], output: Path, workers: int, progress: Callable[[int, int], None]
) -> list[str | None]:
    """Writes the viewer's file of each entry that has changed. Returns each entry's file name, or None."""
    files = [f"episodes/{_digest(_fingerprint(entry))}.js" if entry.detail else None for entry in entries]
    jobs = [
        (file, entry.detail)
        for entry, file in zip(entries, files, strict=True)
        if file and not (entry.sources and _shared_files(output, file))
    ]
    with WorkerPool(workers if workers > 1 and len(jobs) >= _MIN_POOLED else 0) as pool:
        for done, _ in enumerate(pool.map(partial(_write_detail, output), jobs, chunksize=8), 1):
            progress(done, len(jobs))
    return files


def _write_detail(output: Path, job: tuple[str, Callable[[], EpisodeDetail]]) -> None:
    """The file's first line is a comment that names the shared files that it needs."""
    file, detail = job[0], job[1]()
    images = _write_shared(output, [[*map(_data_url, moment.images)] for moment in detail.moments])
    shapes = _write_shared(output, detail.shapes)
    moments = [replace(moment, images=(), passages=[*map(_truncate, moment.passages)]) for moment in detail.moments]
    shown = replace(detail, moments=moments, passages=[*map(_truncate, detail.passages)])
    script = _script(vars(shown) | {"images": images, "shapes": shapes})
    _write_file(output / file, f"// {images} {shapes}\n".encode() + script)


def _write_shared(output: Path, value: Any) -> str:
    data = _script(value)
    file = f"shared/{_digest(data)}.js"
    _write_file(output / file, data)
    return file


def _shared_files(output: Path, file: str) -> list[str]:
    """The shared files that an episode's file needs. Empty if it, or any of them, is missing."""
    try:
        with (output / file).open() as lines:
            shared = lines.readline(200).split()[1:]
        return shared if all((output / name).stat().st_size for name in shared) else []
    except (OSError, ValueError):
        return []


def _remove_unused(output: Path, files: Sequence[str]) -> None:
    """Deletes the viewer's files from earlier reports, and leaves any that the user put there."""
    kept = {*files, *(name for file in files for name in _shared_files(output, file))}
    for folder in "episodes", "shared":
        for path in (output / folder).glob("*"):
            if _GENERATED.fullmatch(path.name) and f"{folder}/{path.name}" not in kept:
                path.unlink()


def _fingerprint(entry: ListingEntry) -> bytes:
    """Changes whenever the entry's file has to be written again."""
    stats = [(str(path.absolute()), path.stat()) for path in entry.sources if path.exists()]
    sources = [(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats]
    return ascii((_code_version(), entry.key, sources or entry.run)).encode()


@cache
def _code_version() -> str:
    """Includes a digest of this package's source, since the version number of a checkout does not change."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return __version__ + _digest(b"".join(path.read_bytes() for path in sources))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _data_url(image: bytes) -> str:
    return f"data:image/{'png' if image[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(image).decode()}"


def _truncate(passage: Passage) -> Passage:
    def shorten(text: str) -> str:
        more = len(text) - _MAX_CHARACTERS
        return f"{text[:_MAX_CHARACTERS]}… ({more:,} more characters are in the run's files)" if more > 0 else text

    return replace(passage, fields=[(shorten(name), shorten(text)) for name, text in passage.fields])


# Scatter plots


class ScatterLayout(NamedTuple):
    """The positions of a scatter plot's ticks and points, in percent of its width and height."""

    x_ticks: list[tuple[float, str]]  # position and text
    y_ticks: list[tuple[float, str]]
    points: list[tuple[float, float, float, float]]  # x, y, and the interval's two ends
    is_log: bool


def lay_out_scatter(scatter: Scatter) -> ScatterLayout:
    xs = [point.x for point in scatter.points]
    positive = [x for x in xs if x > 0]
    is_log = bool(positive) and max(positive) >= _LOG_RATIO * min(positive)
    x_at, x_values = _log_axis(positive, 0 in xs) if is_log else _linear_axis(max(xs))
    y_at, y_values = _linear_axis(max(point.rate.high for point in scatter.points))
    return ScatterLayout(
        [(x_at(x), scatter.prefix + tick_text(x)) for x in x_values],
        [(y_at(y), tick_text(y)) for y in y_values],
        [(x_at(p.x), y_at(p.rate.estimate), y_at(p.rate.low), y_at(p.rate.high)) for p in scatter.points],
        is_log,
    )


def _linear_axis(largest: float) -> tuple[Callable[[float], float], list[float]]:
    """A function from a value to its position, and the values that get ticks."""
    largest = largest or 1.0
    unit = 10 ** math.floor(math.log10(largest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if largest / (unit * factor) <= 5)
    count = math.ceil(largest / step - 1e-9)
    return lambda value: round(100 * value / (count * step), 2), [step * index for index in range(count + 1)]


def _log_axis(values: list[float], with_zero: bool) -> tuple[Callable[[float], float], list[float]]:
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    start = _ZERO_PERCENT * with_zero

    def at(value: float) -> float:
        return round(start + (100 - start) * (math.log10(value) - low) / (high - low), 2) if value else 0.0

    return at, [0.0] * with_zero + [10.0**power for power in range(low, high + 1)]


def tick_text(value: float) -> str:
    for size, letter in (1e6, "M"), (1e3, "k"):
        if value >= size:
            return f"{value / size:g}{letter}"
    return f"{value:.9f}".rstrip("0").rstrip(".")
