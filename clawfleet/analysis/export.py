"""Episode rows as CSV and as JSON Lines."""

import csv
import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import fields
from pathlib import Path
from typing import Any

from clawfleet.analysis.episodes import EpisodeRow
from clawfleet.utils.files import atomic_file
from clawfleet.utils.markup import printable

# Where commas are decimal points, spreadsheets split a line at semicolons, and heed no quotes that open mid-cell.
_CELL_START = re.compile(r"[^;]+")


def spreadsheet_text(text: str) -> str:
    """On one line, and with an apostrophe before whatever a spreadsheet could take for a formula."""
    return _CELL_START.sub(lambda part: "'" * _is_formula(part[0]) + part[0], printable(text))


def write_csv(path: Path, rows: Iterable[Any], kind: Any = EpisodeRow) -> None:
    """`kind` is the rows' dataclass."""
    # Excel reads UTF-8 only after a byte order mark.
    with atomic_file(path) as draft, draft.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(field.name for field in fields(kind))
        writer.writerows(map(_cell, vars(row).values()) for row in rows)


def write_jsonl(path: Path, rows: Iterable[Any]) -> None:
    with atomic_file(path) as draft, draft.open("w", encoding="ascii") as file:
        file.writelines(json.dumps(vars(row)) + "\n" for row in rows)


def _is_formula(text: str) -> bool:
    return unicodedata.normalize("NFKC", text).lstrip(' "').startswith(tuple("=+-@"))


def _cell(value: Any) -> Any:
    return spreadsheet_text(value) if isinstance(value, str) else int(value) if isinstance(value, bool) else value
