"""Rows of words and figures, for a terminal or a notebook."""

import html
import math
from collections.abc import Iterable, Sequence

Cells = Iterable[Sequence[str]]


def rounded(value: float, digits: int = 2) -> str:
    """120 and not 1.2e+02."""
    return f"{float(f'{value:.{digits}g}'):.9g}"


def give_or_take(value: float, margin: float) -> str:
    """With the digits that the margin leaves meaningful."""
    if not (value and 1e-7 * abs(value) < margin < math.inf):
        return f"{value:.6g}" + (f" ± {margin:.2g}" if not value and margin else "")
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(margin)) + 2
    return f"{rounded(value, max(digits, 1))} ± {rounded(margin)}"


def as_text(cells: Cells) -> str:
    """In columns. A control character in a user's name is shown, and not obeyed."""
    rows = [[cell if cell.isprintable() else repr(cell)[1:-1] for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(cells: Cells, *, header: bool = False) -> str:
    """The class keeps a notebook from reading a user's dollar signs as mathematics."""
    rows = []
    for number, row in enumerate(cells):
        tags = ["th" if (not number if header else not k) else "td" for k in range(len(row))]
        pairs = zip(tags, map(html.escape, row), strict=True)
        rows.append(
            "".join(
                f'<{t} style="text-align:left;padding:0 .5em">{cell}</{t}>' for t, cell in pairs
            )
        )
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<table class="tex2jax_ignore mathjax_ignore">{body}</table>'
