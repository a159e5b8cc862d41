"""A study's figures and tables as objects, for a paper."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from distampi.core.errors import SettingsError
from distampi.data.folder import Folder
from distampi.study import store, summary, table
from distampi.study.sheets import Sheet

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _results(study: Any) -> store.Results:
    if isinstance(study, store.Results):
        return study
    if not isinstance(study, pa.Table):
        return store.load_study(study)
    if lacking := [name for name in table.RUNS if name not in study.column_names]:
        raise SettingsError(f"This table lacks {lacking[0]!r}. Give all columns of `sweep`'s.")
    about = json.loads((study.schema.metadata or {}).get(b"distampi", "{}")).get("about", {})
    return store.Results(study, pa.schema(table.ITERATIONS).empty_table(), about)


def study_figures(study: Any) -> dict[str, "Figure"]:
    """The report's matplotlib figures, by name.

    `study` is its folder, what `load_study` returns, or some rows of the table from `sweep`.
    """
    from distampi.plots.style import style  # matplotlib is slow to import
    from distampi.study.plates import plates

    folders = [] if isinstance(study, pa.Table | store.Results) else [Folder.at(study)]
    with style():
        return {plate.name: plate.figure for plate in plates(_results(study), folders)}


def study_tables(study: Any, target: float | Mapping[str, float] | None = None) -> dict[str, Sheet]:
    """The report's tables, by name. Each has `csv()` and `latex()`."""
    return summary.sheets(_results(study), target)
