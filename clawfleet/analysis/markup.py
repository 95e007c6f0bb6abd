"""Tables in Markdown, in which a user's text stays text."""

import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]  # the first names the columns, and the first column the rows


def printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text)


def markdown(text: str) -> str:
    return re.sub(r"([\\|<>\[\]*`])", r"\\\1", printable(text))


def markdown_table(title: str, rows: Rows) -> str:
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


def some(names: Sequence[str], most: int = 5) -> str:
    """--json has them all."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
