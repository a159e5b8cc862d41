"""The looks of all figures. Draw them inside `style()`."""

import io
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import matplotlib.figure
import matplotlib.style

#: Okabe and Ito's colours, which colour-blind readers can tell apart.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999"]
_STYLE = {
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.frameon": False,
    "lines.markersize": 4,
    "text.parse_math": False,  # a user's "$" is a dollar sign
}


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]):
        yield


class Figure(matplotlib.figure.Figure):
    """A notebook shows it without pyplot, and pyplot holds no reference to it."""

    def __init__(self, width: float, height: float) -> None:
        super().__init__((width, height), layout="constrained")

    def savefig(self, *args: Any, **options: Any) -> None:
        with matplotlib.rc_context(
            {"pdf.fonttype": 42, "ps.fonttype": 42}
        ):  # journals refuse Type 3
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=110)
        return buffer.getvalue()

    def key(self, entries: Mapping[Any, Any], columns: int) -> None:
        """A legend. Its labels are set afterwards, or those that start with _ would be dropped."""
        blank = [" "] * len(entries)
        legend = self.legend(entries.values(), blank, loc="outside lower center", ncols=columns)
        for text, label in zip(legend.get_texts(), entries, strict=True):
            text.set_text(wrapped(str(label), 70))


def wrapped(text: str, width: int = 44) -> str:
    return "\n".join(textwrap.wrap(text, width, max_lines=3, placeholder=" …"))
