"""The content of a report, as plain data: the first page's blocks, the episode list, and the episode viewer.

Every string is plain text, which the templates escape. templates/blocks.html refers to blocks by class name, and the
scripts in static/ refer to fields by name.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from clawfleet.analysis.statistics import Interval

Filters = Mapping[str, str]  # selects episodes: the required value, by the title of a column or "Run"


@dataclass(frozen=True)
class Label:
    """The name of a run, or of a reference such as a published model."""

    name: str
    series: int | None = None  # the run's index in the report, which sets its colour; None is grey
    marks: Sequence[str] = ()  # such as "simulated" or "partial"


@dataclass(frozen=True)
class Cell:
    text: str
    below: str = ""  # a second line, in small print
    shade: float = 0.0  # the background's intensity, from 0 to 1
    alert: bool = False
    filters: Filters | None = None  # makes the cell a link to the episodes that match


@dataclass(frozen=True)
class Term:
    name: str
    meaning: str


TableRow = tuple[Label | Term | str, Sequence[Cell]]  # a row without cells is a heading


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str | Label]  # the first column holds the rows' labels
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
    """Small bar charts side by side. A bar takes the colour of its label, or else that of its panel."""

    title: str
    panels: Sequence[tuple[Label | str, Sequence[Bar]]]
    note: str = ""
    full: float = 100.0  # the percentage that fills a bar


@dataclass(frozen=True)
class StackedBars:
    """One bar for each row, divided into up to six parts."""

    title: str
    parts: Sequence[str]
    rows: Sequence[tuple[Label, Sequence[float]]]  # amounts, in any unit
    note: str = ""


@dataclass(frozen=True)
class Point:
    label: Label
    x: float  # 0 or more
    text: str  # x, formatted with its unit
    rate: Interval


@dataclass(frozen=True)
class Scatter:
    """A plot of a rate against an amount, such as cost."""

    title: str
    x_title: str
    y_title: str
    points: Sequence[Point]
    note: str = ""
    prefix: str = ""  # put before each number on the x axis


@dataclass(frozen=True)
class Notes:
    title: str
    lines: Sequence[str]
    folded: bool = False


Block = Table | Bars | StackedBars | Scatter | Notes


@dataclass(frozen=True)
class Section:
    title: str
    blocks: Sequence[Block]
    lead: str = ""


# The episode list and the viewer

Value = str | float | bool | None
XY = tuple[float, float]  # metres; x to the right, y down the page
EventKind = Literal["view", "seated", "collision", "override"]  # static/timeline.js gives each a name and a key


@dataclass(frozen=True)
class Column:
    title: str
    kind: Literal["choice", "flag", "number", "text"]  # a choice or a flag gets a filter
    decimals: int = 0
    order: Sequence[str] = ()  # of a choice's values; alphabetical by default
    listed: bool = True  # if false, the column is hidden but can still be filtered
    fact: bool = True  # shown in the viewer; a hidden column only if its value is not 0 or empty


@dataclass(frozen=True)
class MapShape:
    kind: Literal["floor", "wall", "fixed", "loose", "target"]
    corners: Sequence[XY]
    name: str = ""


@dataclass(frozen=True)
class Passage:
    """A titled box of text in the viewer, such as one reply of the model."""

    title: str
    fields: Sequence[tuple[str, str]]  # (name, text); the name may be empty
    alert: bool = False


@dataclass(frozen=True, kw_only=True)
class Moment:
    """One position of the viewer's slider: a step or a frame."""

    title: str
    images: Sequence[bytes] = ()  # JPEG or PNG
    passages: Sequence[Passage] = ()
    events: Mapping[EventKind, str] = field(default_factory=dict)  # what happened, as a short tag of each kind
    bad: Sequence[str] = ()  # short tags for what was wrong with the agent's replies
    place: XY | None = None
    facing: XY | None = None  # a unit vector
    path: Sequence[XY] = ()  # from here to the next moment
    hits: Sequence[XY] = ()  # collisions along that path


@dataclass(frozen=True, kw_only=True)
class EpisodeDetail:
    """What the viewer shows of one episode. A map is drawn if there is any shape or position."""

    moments: Sequence[Moment]
    shapes: Sequence[MapShape] = ()  # drawn in this order
    passages: Sequence[Passage] = ()  # shown at every moment
    recorded: Sequence[EventKind] = ()  # the timeline has a row for these even if none happened
    note: str = ""
    unit: str = "Step"  # what a moment is called


@dataclass(frozen=True, kw_only=True)
class ListingEntry:
    run: int  # its index among the report's runs
    key: str  # unique in a run; entries with the same key can be viewed side by side
    values: Mapping[str, Value]  # by column title
    exported: Mapping[str, Any] = field(default_factory=dict)  # its row of the CSV, by the CSV's column
    detail: Callable[[], EpisodeDetail] | None = None  # must be picklable, since a worker may call it
    sources: Sequence[Path] = ()  # the detail is rebuilt only when one of these changes


@dataclass(frozen=True)
class Listing:
    columns: Sequence[Column]
    entries: Sequence[ListingEntry]
    noun: str = "Episode"
    note: str = ""  # shown under the list
    csv_columns: Sequence[str] = ()  # without any, there is no CSV

    @property
    def csv_file(self) -> str:
        return f"{self.noun.lower()}s.csv"


@dataclass(frozen=True, kw_only=True)
class ReportContent:
    task: str
    runs: Sequence[Label]
    folders: Sequence[Path] = ()  # of the runs
    warnings: Sequence[str] = ()  # shown above all scores
    sections: Sequence[Section]
    listing: Listing
    lead: str = ""  # a sentence under the runs' names
    meanings: Mapping[str, str] = field(default_factory=dict)  # of terms in headings, marks and the list's values
