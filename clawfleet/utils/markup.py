"""Tables in Markdown and LaTeX, and escaping that keeps a user's text from being read as markup."""

import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]  # the first row holds the headings, and the first column the labels
TitledTable = tuple[str, list[list[str]]]  # a title and rows

_LATEX_ROWS = 40  # the most rows that fit on a page
_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*-"}  # unbraced, they would be read as options of \\, or join into dashes
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}'}
)


def printable(text: str) -> str:
    """Replaces control characters, which a terminal would act on, with spaces."""
    return "".join(c if c.isprintable() else " " for c in text)


def markdown(text: str) -> str:
    return re.sub(r"([\\|<>\[\]*`~]|\b_|_\b)", r"\\\1", printable(text))


def unescape_markdown(marked: str) -> str:
    """Undoes `markdown`."""
    return re.sub(r"\\([\\|<>\[\]*`~_])", r"\1", marked)


def markdown_table(title: str, rows: Rows) -> str:
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    lines = [[row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows]
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join([title, "", *(f"| {' | '.join(line)} |" for line in lines)])


def escaped_markdown_table(title: str, rows: Rows) -> str:
    """As `markdown_table`, for cells of plain text."""
    return markdown_table(title, [[markdown(cell) for cell in row] for row in rows])


def latex(text: str) -> str:
    escaped = printable(text).translate(_LATEX)
    escaped = re.sub(r"(?<![^ (])\{-\}(?=\d)", "$-$", escaped)
    return re.sub(r"\{-\}(?!\{-\})", "-", escaped)


def latex_table(title: str, rows: Rows) -> str:
    """A table that is scaled down to the line's width if necessary, which needs the graphicx package.

    A float cannot span pages, so a long table is split into several.
    """
    pages = ([rows[0], *rows[at : at + _LATEX_ROWS]] for at in range(1, len(rows), _LATEX_ROWS))
    return "\n\n".join(_latex_float(title + ", continued" * bool(number), page) for number, page in enumerate(pages))


def _latex_float(title: str, rows: Rows) -> str:
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    opening = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{title}}}"]
    opening += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    opening += [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\hline"]
    return "\n".join([*opening, head, r"\hline", *body, r"\hline", r"\end{tabular}}", r"\end{table}"])


def short_list(names: Sequence[str], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
