"""Writes a report's folder. Its pages open from disk, where a browser loads scripts but not data files.

The viewer's files: a script for each episode, and one for each distinct set of images or shapes.

Their names are digests, so no id from a run's files becomes a path, and what has not changed is kept.

Where a scatter plot's points and ticks go, in percent of its width and height.
"""

import base64
import hashlib
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from jinja2 import Environment, PackageLoader, StrictUndefined

from clawfleet import __version__
from clawfleet.analysis.report.content import EpisodeDetail, Label, Listing, ListingEntry, Passage, Scatter, Section
from clawfleet.errors import InputError, unknown_version
from clawfleet.utils.files import replace_json, replace_unsynced
from clawfleet.utils.pool import process_map
from clawfleet.utils.validation import read_object

MAX_CHARACTERS = 20_000  # of one field
_POOLED = 200  # fewer episodes than this are written before a pool has started
_FOLDERS = ("episodes", "shared")
_OURS = re.compile(r"[0-9a-f]{20}\.js|\.[0-9a-f]{20}\.js\.\d+\.draft")


def script(value: Any) -> bytes:
    return f"receive({json.dumps(value, default=vars, separators=(',', ':'))});\n".encode()


def put(path: Path, data: bytes) -> None:
    """Whole or not at all, but not synced: a report has thousands of files, and can be made again."""
    path.parent.mkdir(exist_ok=True)
    replace_unsynced(path, data)


def write_details(
    entries: Sequence[ListingEntry], output: Path, workers: int, progress: Callable[[int, int], None]
) -> list[str | None]:
    """Each entry's file, if it has one."""
    files = [f"episodes/{_digest(_stamp(entry))}.js" if entry.detail else None for entry in entries]
    jobs = [
        (file, entry.detail)
        for entry, file in zip(entries, files, strict=True)
        if file and not (entry.sources and _shared_by(output, file))
    ]
    for done, _ in enumerate(_each(partial(_write, output), jobs, workers), 1):
        progress(done, len(jobs))
    return files


def remove_others(output: Path, files: Sequence[str]) -> None:
    kept = {*files, *(name for file in files for name in _shared_by(output, file))}
    for folder in _FOLDERS:
        for path in (output / folder).glob("*"):
            if _OURS.fullmatch(path.name) and f"{folder}/{path.name}" not in kept:
                path.unlink()


def _each(work: Callable[[Any], None], jobs: Sequence[Any], workers: int) -> Iterator[None]:
    with process_map(workers if len(jobs) >= _POOLED else 1, chunksize=8) as each:
        yield from each(work, jobs)


def _write(output: Path, job: tuple[str, Callable[[], EpisodeDetail]]) -> None:
    file, detail = job[0], job[1]()
    images = _share(output, [[*map(_address, moment.images)] for moment in detail.moments])
    shapes = _share(output, detail.shapes)
    moments = [replace(moment, images=(), passages=[*map(_clipped, moment.passages)]) for moment in detail.moments]
    shown = replace(detail, moments=moments, passages=[*map(_clipped, detail.passages)])
    put(output / file, f"// {images} {shapes}\n".encode() + script(vars(shown) | {"images": images, "shapes": shapes}))


def _share(output: Path, value: Any) -> str:
    data = script(value)
    file = f"shared/{_digest(data)}.js"
    put(output / file, data)
    return file


def _shared_by(output: Path, file: str) -> list[str]:
    """From the first line of an episode's file. Empty unless all are there."""
    try:
        with (output / file).open() as lines:
            shared = lines.readline(200).split()[1:]
        return shared if all((output / name).stat().st_size for name in shared) else []
    except (OSError, ValueError):
        return []


def _stamp(entry: ListingEntry) -> bytes:
    stats = [
        (str(path.absolute()), (s := path.stat()).st_size, s.st_mtime_ns) for path in entry.sources if path.exists()
    ]
    return ascii((_code(), entry.key, stats or entry.run)).encode()


@cache
def _code() -> str:
    """Changes with the code that makes and shows the files, in a clone too, whose version stays the same."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    return __version__ + _digest(b"".join(path.read_bytes() for path in sources))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _address(image: bytes) -> str:
    return f"data:image/{'png' if image[1:4] == b'PNG' else 'jpeg'};base64,{base64.b64encode(image).decode()}"


def _clipped(passage: Passage) -> Passage:
    def clip(text: str) -> str:
        more = len(text) - MAX_CHARACTERS
        return f"{text[:MAX_CHARACTERS]}… ({more:,} more characters are in the run's files)" if more > 0 else text

    return replace(passage, fields=[(clip(name), clip(text)) for name, text in passage.fields])


_LOG_FROM = 30  # the ratio of largest to smallest from which the x axis is logarithmic
_ZERO = 12  # the room that a logarithmic axis keeps for 0

Ticks = list[tuple[float, str]]


class ScatterLayout(NamedTuple):
    x_ticks: Ticks
    y_ticks: Ticks
    points: list[tuple[float, float, float, float]]  # x, y, and the interval's two ends
    is_log: bool


def lay_out(scatter: Scatter) -> ScatterLayout:
    xs = [point.x for point in scatter.points]
    positive = [x for x in xs if x > 0]
    is_log = bool(positive) and max(positive) >= _LOG_FROM * min(positive)
    x_at, x_values = _logarithmic(positive, 0 in xs) if is_log else _linear(max(xs))
    y_at, y_values = _linear(max(point.rate.high for point in scatter.points))
    return ScatterLayout(
        [(x_at(x), scatter.prefix + _number(x)) for x in x_values],
        [(y_at(y), _number(y)) for y in y_values],
        [(x_at(p.x), y_at(p.rate.estimate), y_at(p.rate.low), y_at(p.rate.high)) for p in scatter.points],
        is_log,
    )


def _linear(most: float) -> tuple[Callable[[float], float], list[float]]:
    most = most or 1.0
    unit = 10 ** math.floor(math.log10(most / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if most / (unit * factor) <= 5)
    count = math.ceil(most / step - 1e-9)
    return lambda value: round(100 * value / (count * step), 2), [step * index for index in range(count + 1)]


def _logarithmic(values: list[float], with_zero: bool) -> tuple[Callable[[float], float], list[float]]:
    low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
    start = _ZERO * with_zero

    def at(value: float) -> float:
        return round(start + (100 - start) * (math.log10(value) - low) / (high - low), 2) if value else 0.0

    return at, [0.0] * with_zero + [10.0**power for power in range(low, high + 1)]


def _number(value: float) -> str:
    for size, letter in (1e6, "M"), (1e3, "k"):
        if value >= size:
            return f"{value / size:g}{letter}"
    return f"{value:.9f}".rstrip("0").rstrip(".")


_FORMAT, VERSION = "clawfleet report", 1
MARKER, _LOCK = "report.json", ".report.lock"
_STATIC = Path(__file__).with_name("static")


@dataclass(frozen=True, kw_only=True)
class ReportContent:
    task: str
    runs: Sequence[Label]
    warnings: Sequence[str] = ()  # what must be read before any score
    sections: Sequence[Section]
    listing: Listing
    downloads: Mapping[str, Callable[[Path], None]] = field(default_factory=dict)  # file name: what writes it


def write_report_folder(
    site: ReportContent,
    output: Path,
    *,
    steps: bool = True,
    workers: int = 1,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Path:
    """Returns the first page. `progress` is told how many episodes are written, of those that have changed."""
    check_output(output)
    output.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(output / _LOCK, timeout=0):
            replace_json(output / MARKER, {"format": _FORMAT, "version": VERSION})
            entries = [entry if steps else replace(entry, detail=None) for entry in site.listing.entries]
            files = write_details(entries, output, workers, progress)
            for path in _STATIC.iterdir():
                put(output / "static" / path.name, path.read_bytes())
            for name, write in site.downloads.items():
                write(output / name)
            put(output / "list.js", script(_list(site, files)))
            for page in "episode.html", "index.html":
                put(output / page, _render(page, site))
            remove_others(output, [*filter(None, files)])
    except Timeout:
        raise InputError(f"report {output}: another command is writing it") from None
    return output / "index.html"


def check_output(output: Path) -> None:
    """A report replaces only a report."""
    if os.path.lexists(output) and not output.is_dir():
        raise InputError(f"report {output}: is not a folder")
    if (output / MARKER).exists() and (row := read_object(output / MARKER, "report")).get("format") == _FORMAT:
        if (version := row.get("version")) not in range(1, VERSION + 1):
            raise InputError(f"report {output / MARKER}: {unknown_version(version, VERSION)}")
    elif output.exists() and any(path.name not in (_LOCK, f".{MARKER}.draft") for path in output.iterdir()):
        raise InputError(f"report {output}: holds files that are not a report's; give --output a new or empty folder")


def _list(site: ReportContent, files: Sequence[str | None]) -> dict[str, object]:
    listing = site.listing
    rows = [
        [entry.run, entry.key, file, *(entry.values.get(column.title) for column in listing.columns)]
        for entry, file in zip(listing.entries, files, strict=True)
    ]
    return {"noun": listing.noun, "runs": site.runs, "columns": listing.columns, "rows": rows}


def _render(page: str, site: ReportContent) -> bytes:
    pages = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.globals |= {"kind": lambda value: type(value).__name__, "lay_out": lay_out, "version": __version__}
    return pages.get_template(page).render(site=site).encode(errors="backslashreplace")  # lone surrogates
