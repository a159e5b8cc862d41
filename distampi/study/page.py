"""A report's parts, and writing them as one HTML page with its figures and tables beside it."""

import base64
import io
import json
from typing import Any, NamedTuple

import jinja2
import numpy as np
from matplotlib.figure import Figure

from distampi.data.folder import Folder
from distampi.study.sheets import Sheet

PAGE, _DPI = "report.html", 200


class Plate(NamedTuple):
    """A figure, with the stem of its file names."""

    name: str
    title: str
    caption: str
    figure: Figure


class Page(NamedTuple):
    title: str
    #: By the stem of their file names.
    sheets: dict[str, Sheet]
    plates: list[Plate]
    #: Long tables, which follow the figures.
    details: dict[str, Sheet]
    #: Settings to list at the end, by heading.
    settings: dict[str, Any]


def _as_text(settings: Any) -> str:
    return json.dumps(
        settings, indent=1, ensure_ascii=False, default=lambda a: f"{np.shape(a)} array"
    )


def write_page(page: Page, out: Folder) -> str:
    images = {}
    for plate in page.plates:
        for kind in ("pdf", "png"):
            plate.figure.savefig(buffer := io.BytesIO(), format=kind, dpi=_DPI)
            (out / "figures").write(f"{plate.name}.{kind}", buffer.getvalue())
        images[plate.name] = base64.b64encode(buffer.getvalue()).decode()
    for name, sheet in (page.sheets | page.details).items():
        if sheet.columns and sheet.rows:
            (out / "tables").write(f"{name}.csv", sheet.csv().encode("utf-8-sig"))
            (out / "tables").write(f"{name}.tex", sheet.latex().encode())
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("distampi.study", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    html = templates.get_template(PAGE).render(page=page, images=images, as_text=_as_text)
    out.write(PAGE, html.encode())
    return str(out / PAGE)
