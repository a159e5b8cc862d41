"""The figure of a `slices.survey`."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.ticker import MaxNLocator

from distampi.core.spaces import Array
from distampi.plots.style import Figure, style, wrapped

_SCALES = {"value": "viridis", "error": "magma"}
#: Light colours, on which the visited states show. More choices than these get a scale.
_CHOICES = ["#77AADD", "#EE8866", "#EEDD88", "#44BB99", "#FFAABB", "#99DDFF", "#BBCC33", "#DDDDDD"]
_VISITED, _DOTS = "visited states", 400


def draw(survey: dict[str, Any]) -> Figure:
    """A column for each layer. Lines share their panel, and each plane has a row."""
    slices, flat = survey["slices"], len(survey["axes"]) == 1
    count, rows = len(slices[0]["layers"]), 1 if flat else len(slices)
    with style():
        figure = Figure(3.6 * count, 2.7 * rows + 0.4)
        panels, key = figure.subplots(rows, count, squeeze=False), dict[str, Any]()
        for k, (title, kind, _) in enumerate(slices[0]["layers"]):
            values = np.array([each["layers"][k][2] for each in slices], dtype=float)
            (_lines if flat else _planes)(panels[:, k], survey, title, kind, values, key)
        for axes in panels.flat:
            axes.set_xlabel(wrapped(survey["axes"][0]))
            for axis, ticks in zip((axes.xaxis, axes.yaxis), survey["ticks"], strict=False):
                axis.set_major_locator(
                    MaxNLocator(6, integer=not np.mod(ticks, 1).any(), steps=[1, 2, 5, 10])
                )
        if key:
            figure.key(key, min(len(key), 3))
    return figure


def _name_choices(axis: Axis, words: list[str], values: Array) -> None:
    if words and len(taken := np.unique(values).astype(int)) <= 12:
        axis.set_ticks(taken, [wrapped(words[each], 16) for each in taken], parse_math=False)
    else:
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _lines(
    panels: Any, survey: dict[str, Any], title: str, kind: str, values: Array, key: dict[str, Any]
) -> None:
    axes: Axes = panels[0]
    (ticks,) = survey["ticks"]
    for each, line in zip(survey["slices"], values, strict=True):
        (drawn,) = axes.plot(ticks, line, drawstyle="steps-mid" if kind == "choice" else "default")
        key |= {each["title"]: drawn} if each["title"] else {}
    axes.set_title(wrapped(title))
    if kind == "choice":
        _name_choices(axes.yaxis, survey["choices"], values)
    if visited := [x for each in survey["slices"] for x in each["visited"][0]]:
        half = (ticks[1] - ticks[0]) / 2
        counts, edges = np.histogram(
            visited, min(len(ticks), 40), (ticks[0] - half, ticks[-1] + half)
        )
        heights = 0.25 * counts / max(counts.max(), 1)
        looks: dict[str, Any] = {
            "transform": axes.get_xaxis_transform(),
            "color": "0.85",
            "zorder": 0,
        }
        key[_VISITED] = axes.fill_between(edges, [*heights, 0], step="post", lw=0, **looks)


def _planes(
    panels: Any, survey: dict[str, Any], title: str, kind: str, values: Array, key: dict[str, Any]
) -> None:
    """The slices of one layer share a scale of colours."""
    (across, up), low, high = survey["ticks"], values.min(), values.max()
    colours: Any = _SCALES.get(kind, "cividis")
    if kind == "choice":
        few = high < len(_CHOICES)
        colours = ListedColormap(_CHOICES[int(low) : int(high) + 1]) if few else colours
        low, high = low - 0.5, high + 0.5
    for axes, each, plane in zip(panels, survey["slices"], values, strict=True):
        shaped = plane.reshape(len(up), len(across))
        mesh = axes.pcolormesh(
            across, up, shaped, cmap=colours, vmin=low, vmax=high, rasterized=True
        )
        axes.set(title=wrapped(", ".join(filter(None, [title, each["title"]]))))
        axes.set(ylabel=wrapped(survey["axes"][1], 30), xlim=axes.get_xlim(), ylim=axes.get_ylim())
        if each["visited"][0] and kind in ("choice", "amount"):
            dots = np.array(each["visited"])[:, :: len(each["visited"][0]) // _DOTS + 1]
            key[_VISITED] = axes.scatter(*dots, s=4, c="black", ec="white", lw=0.25)
        bar = axes.figure.colorbar(mesh, ax=axes)
        if kind == "choice":
            _name_choices(bar.ax.yaxis, survey["choices"], values)
