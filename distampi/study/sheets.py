"""A small table of findings, as text, CSV and LaTeX. A user's words stay words in each."""

import csv
import io
import math
import re
from typing import Any, NamedTuple

from distampi.text import showing

_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # after \\ they would be its arguments
    | {char: f"${char}$" for char in "<>|"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"α": r"$\alpha$", "γ": r"$\gamma$", "λ": r"$\lambda$", "ν": r"$\nu$", "η": r"$\eta$"}
    | {"∞": r"$\infty$", "²": "$^2$", "ᵐ": "$^m$", "₀": "$_0$", "–": "--", "−": "$-$"}
)


def number(value: Any) -> str:
    """Whole numbers in full, and others to three digits."""
    if value is None or isinstance(value, str):
        return "–" if value is None else value
    if isinstance(value, int) or not value:
        return f"{value:,}".removesuffix(".0")
    if 100 <= abs(value) < 1e10:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value:#.3g}" if math.isfinite(value) else str(value).replace("inf", "∞")


def _latex(cell: Any) -> str:
    if cell is None or isinstance(cell, str) or not math.isfinite(cell):
        return " ".join(number(cell).split()).translate(_LATEX)
    digits = number(cell).replace(",", "{,}")
    return "$" + re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", digits) + "$"


def _inert(cell: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


class Sheet(NamedTuple):
    """Its cells are numbers, text or None."""

    title: str
    columns: list[str]
    rows: list[list[Any]]
    notes: list[str]

    @property
    def cells(self) -> list[list[str]]:
        return [list(map(number, row)) for row in self.rows]

    def __repr__(self) -> str:
        table = [showing.as_text([self.columns, *self.cells])] if self.rows else []
        return "\n".join([self.title, *table, *self.notes])

    def _repr_html_(self) -> str:
        return showing.as_html([self.columns, *self.cells], header=True)

    def csv(self) -> str:
        """With every digit."""
        csv.writer(text := io.StringIO()).writerows(
            map(_inert, row) for row in (self.columns, *self.rows)
        )
        return text.getvalue()

    def latex(self) -> str:
        """A `tabular`, which needs the package booktabs."""
        columns = zip(*self.rows, strict=True)
        sides = "".join("l" if any(isinstance(c, str) for c in each) else "r" for each in columns)
        head, *body = (" & ".join(map(_latex, row)) + r" \\" for row in (self.columns, *self.rows))
        lines = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule", *body]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
