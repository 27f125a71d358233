"""Charts as SVG panels, and bar charts as table rows.

User-provided names are never passed to matplotlib, which would parse `$` as math, hide labels with a leading `_`,
and lack glyphs for most scripts. Legends and captions are HTML text instead.
"""

import io
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from hf_sfod.errors import import_extra
from hf_sfod.reporting.page import MODEL_COLORS, Bar, Figure, Panel

Lines = Mapping[str, tuple[Any, Any]]
"""The x and y values of each line, by name."""

PALETTE = ("#1c2430", "#2a9d8f", "#c2457e", "#7b5cc4", "#c9a227", "#4aa8e0", "#8c5a3c", "#7aa53a", "#98a1b0")
DEFAULT_SIZE, SMALL_SIZE = (4.2, 2.9), (2.6, 2.3)  # inches
MAX_POINTS_WITH_MARKERS = 15
HISTOGRAM_EDGES = np.linspace(0, 1, 21)
STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "hf_sfod",  # makes the SVG ids, and so the page, deterministic
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8bfca",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    **dict.fromkeys(("axes.labelcolor", "xtick.color", "ytick.color"), "#566070"),
}


def _render_svg(
    draw: Callable[[Any], None], axes_settings: Mapping[str, Any], size: tuple[float, float] = DEFAULT_SIZE
) -> bytes:
    """Call `draw` on new axes and return the SVG, independently of the user's matplotlib settings and backend."""
    buffer = io.BytesIO()
    with import_extra("matplotlib.style", "report").context(["default", STYLE]):
        figure = import_extra("matplotlib.figure", "report").Figure(size, layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.set(**axes_settings)
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


def assign_colors(series_names: Iterable[str]) -> dict[str, str]:
    names = list(series_names)
    if set(names) <= MODEL_COLORS.keys():
        return {name: MODEL_COLORS[name] for name in names}
    return dict(zip(names, cycle(PALETTE)))


def plot_lines(
    lines: Lines, caption: str = "", size: tuple[float, float] = DEFAULT_SIZE, **axes_settings: Any
) -> Panel:
    """Return a line chart. `axes_settings` are passed to `Axes.set`."""

    def draw_lines(axes: Any) -> None:
        colors = assign_colors(lines)
        for name, (x, y) in lines.items():
            marker = "o" if len(x) <= MAX_POINTS_WITH_MARKERS else ""
            axes.plot(x, y, color=colors[name], marker=marker, markersize=4)
        axes.axhline(0, alpha=0)  # includes zero in the y range, so that small changes are not magnified

    return Panel(caption, "image/svg+xml", _render_svg(draw_lines, axes_settings, size))


def plot_histogram(values: Mapping[str, np.ndarray], **axes_settings: Any) -> Panel:
    """Return a grouped histogram of values in [0, 1], with one series per name."""

    def draw_histogram(axes: Any) -> None:
        axes.hist(list(values.values()), HISTOGRAM_EDGES, color=list(assign_colors(values).values()))

    return Panel("", "image/svg+xml", _render_svg(draw_histogram, {"xlim": (0, 1), **axes_settings}))


def plot_densities(points_by_name: Mapping[str, np.ndarray], **axes_settings: Any) -> list[Panel]:
    """Return a 2-D histogram of each `(point_count, 2)` array in the unit square, on one logarithmic color scale."""
    histograms = {
        name: np.histogram2d(points[:, 0], points[:, 1], (HISTOGRAM_EDGES, HISTOGRAM_EDGES))[0]
        for name, points in points_by_name.items()
    }
    max_count = max(10, *(counts.max() for counts in histograms.values()))

    def draw_density(counts: np.ndarray, axes: Any) -> None:
        axes.grid(False)
        mesh = axes.pcolormesh(
            HISTOGRAM_EDGES, HISTOGRAM_EDGES, counts.T, norm="log", vmin=1, vmax=max_count, cmap="YlGnBu"
        )
        axes.figure.colorbar(mesh, format="{x:,.0f}").minorticks_off()

    return [
        Panel(name, "image/svg+xml", _render_svg(partial(draw_density, counts), axes_settings))
        for name, counts in histograms.items()
    ]


def build_line_figure(title: str, description: str, lines: Lines, **axes_settings: Any) -> Figure:
    if not any(len(x) for x, _ in lines.values()):
        return Figure(title, "These images give no data for this chart.")
    return Figure(title, description, [plot_lines(lines, **axes_settings)], legend=assign_colors(lines))


def build_bar_figure(
    title: str,
    description: str,
    rows: list[tuple[str, Mapping[str, float]]],
    format_value: Callable[[float], str],
    max_value: float | None = None,
) -> Figure:
    """Return a bar chart.

    Args:
        rows: each row's name, and its value by model name.
        max_value: the value of a full-width bar. By default the largest value.
    """
    max_value = max_value or max(value for _, values in rows for value in values.values()) or 1
    bar_rows = []
    for row_name, values in rows:
        bars = {model_name: Bar(format_value(value), value / max_value) for model_name, value in values.items()}
        bar_rows.append((row_name, bars))
    model_names = rows[0][1].keys()
    return Figure(title, description, bar_rows=bar_rows, legend=assign_colors(model_names))
