"""Tables in Markdown and LaTeX, in which a user's text stays text."""

import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]  # the first names the columns, and the first column the rows

_PAGE = 40  # rows
_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*-"}  # else they are options of a row's end, or join into dashes
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r'\texttt{"}'}
)
TitledTable = tuple[str, list[list[str]]]  # its title and rows


def printable(text: str) -> str:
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


def latex(text: str) -> str:
    escaped = printable(text).translate(_LATEX)
    escaped = re.sub(r"(?<![^ (])\{-\}(?=\d)", "$-$", escaped)
    return re.sub(r"\{-\}(?!\{-\})", "-", escaped)


def latex_table(title: str, rows: Rows) -> str:
    """It shrinks to the line if need be, by the graphicx package. A float cannot break, so a long one is split."""
    pages = ([rows[0], *rows[at : at + _PAGE]] for at in range(1, len(rows), _PAGE))
    return "\n\n".join(_float(title + ", continued" * bool(number), page) for number, page in enumerate(pages))


def _float(title: str, rows: Rows) -> str:
    head, *body = (" & ".join(row) + r" \\" for row in rows)
    opening = [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{title}}}"]
    opening += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]
    opening += [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\hline"]
    return "\n".join([*opening, head, r"\hline", *body, r"\hline", r"\end{tabular}}", r"\end{table}"])


def short_list(names: Sequence[str], most: int = 5) -> str:
    """--json has them all."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
