"""What a report's first page is made of. Every string is plain text; the templates escape it.

A report's episode list, and what its viewer shows of one episode. Every string is plain text.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from clawfleet.analysis.statistics import Interval

Filters = Mapping[str, str]  # a column of the episode list, or "Run": the value that it must have


@dataclass(frozen=True)
class Label:
    """Names a run, or something to hold runs against."""

    name: str
    series: int | None = None  # the run's place in the report, which sets its colour; None is grey
    marks: Sequence[str] = ()  # such as "simulated" or "partial"


@dataclass(frozen=True)
class Cell:
    text: str
    below: str = ""  # in small print
    shade: float = 0.0  # from 0 to 1
    alert: bool = False
    filters: Filters | None = None  # makes it a link to those episodes

    @classmethod
    def of(cls, rate: Interval | None) -> "Cell":
        return cls(f"{rate.estimate:.1f}", interval_text(rate)) if rate else cls("n/a")


@dataclass(frozen=True)
class Term:
    name: str
    meaning: str


TableRow = tuple[Label | Term | str, Sequence[Cell]]  # one without cells is a heading


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str | Label]  # the first is that of the rows' labels
    rows: Sequence[TableRow]
    note: str = ""
    folded: bool = False


@dataclass(frozen=True)
class Bar:
    label: Label | str
    percent: float | None
    text: str
    interval: tuple[float, float] | None = None
    filters: Filters | None = None

    @classmethod
    def of(cls, label: Label | str, rate: Interval | None, filters: Filters | None = None) -> "Bar":
        if not rate:
            return cls(label, None, "n/a")
        return cls(label, rate.estimate, f"{rate.estimate:.1f}%", (rate.low, rate.high), filters)


@dataclass(frozen=True)
class Bars:
    """Small charts side by side. A bar has the colour of its label, or else that of its panel's."""

    title: str
    panels: Sequence[tuple[Label | str, Sequence[Bar]]]
    note: str = ""
    full: float = 100.0  # the percentage that fills a bar


@dataclass(frozen=True)
class Stack:
    """For each row, how a whole divides among up to six parts."""

    title: str
    parts: Sequence[str]
    rows: Sequence[tuple[Label, Sequence[float]]]  # amounts, in any unit
    note: str = ""


@dataclass(frozen=True)
class Point:
    label: Label
    x: float  # 0 or more
    text: str  # x in words
    rate: Interval


@dataclass(frozen=True)
class Scatter:
    """A rate against an amount."""

    title: str
    x_title: str
    y_title: str
    points: Sequence[Point]
    note: str = ""
    prefix: str = ""  # of the x axis's numbers


@dataclass(frozen=True)
class Notes:
    title: str
    lines: Sequence[str]
    folded: bool = False


Block = Table | Bars | Stack | Scatter | Notes


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    lead: str = ""


def interval_text(rate: Interval) -> str:
    return f"{rate.low:.1f}–{rate.high:.1f}{'^' * (rate.scenes == 1)}"


Value = str | float | bool | None
XY = tuple[float, float]  # metres; x to the right, y down the page
Pairs = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Column:
    title: str
    kind: Literal["choice", "flag", "number", "text"]  # the first two get a filter
    decimals: int = 0
    order: Sequence[str] = ()  # of a choice's values, if not the alphabet's
    listed: bool = True  # False: only a filter
    fact: bool = True  # shown in the viewer; if not listed, only when it is neither 0 nor empty


@dataclass(frozen=True)
class MapShape:
    kind: Literal["floor", "wall", "fixed", "loose", "target"]
    corners: Sequence[XY]
    name: str = ""


@dataclass(frozen=True)
class Passage:
    title: str
    fields: Pairs  # a name, which may be empty, and its text
    alert: bool = False


@dataclass(frozen=True, kw_only=True)
class Moment:
    """One stop of the scrubber."""

    title: str
    images: Sequence[bytes] = ()  # JPEG or PNG
    passages: Sequence[Passage] = ()
    good: Sequence[str] = ()  # short tags; they also colour the scrubber
    bad: Sequence[str] = ()
    place: XY | None = None
    facing: XY | None = None  # a unit vector
    path: Sequence[XY] = ()  # from here to the next moment
    hits: Sequence[XY] = ()  # collisions on that way


@dataclass(frozen=True, kw_only=True)
class EpisodeDetail:
    """It has a map if it has a shape or a place."""

    moments: Sequence[Moment]
    shapes: Sequence[MapShape] = ()  # drawn in this order
    passages: Sequence[Passage] = ()  # shown at every moment
    note: str = ""
    unit: str = "Step"  # what a moment is called


@dataclass(frozen=True, kw_only=True)
class ListingEntry:
    run: int  # its place among the report's runs
    key: str  # unique in a run; entries with the same key can be viewed side by side
    values: Mapping[str, Value]  # by column title
    detail: Callable[[], EpisodeDetail] | None = (
        None  # a `partial` of a module's function, as another process may call it
    )
    sources: Sequence[Path] = ()  # while these files stay as they are, the detail is not made again


@dataclass(frozen=True)
class Listing:
    columns: Sequence[Column]
    entries: Sequence[ListingEntry]
    noun: str = "Episode"
    note: str = ""  # under the list
