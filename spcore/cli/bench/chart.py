"""Bar charts of benchmark results."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.container import BarContainer

# group -> series -> a value, or a word that says why there is none
Bars = Mapping[str, Mapping[str, float | str]]

_GROUP_WIDTH = 0.85  # of the distance between two groups


def draw_bars(panels: Mapping[str, Bars], path: Path) -> None:
    """One panel of grouped bars under each title. The file's suffix chooses the format."""
    from matplotlib.figure import Figure

    colours = _series_colours(panels)
    most_groups = max(len(bars) for bars in panels.values())
    width_inches = max(1.5 * most_groups, 6)
    height_inches = 2.8 * len(panels) + 0.4
    figure = Figure(figsize=(width_inches, height_inches), layout="constrained")
    all_axes = figure.subplots(len(panels), squeeze=False)[:, 0]
    legend: dict[str, Any] = {}
    for axes, (title, bars) in zip(all_axes, panels.items(), strict=True):
        legend |= _draw_panel(axes, title, bars, colours)
    if legend:
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=130)


def _series_colours(panels: Mapping[str, Bars]) -> dict[str, str]:
    """A series has one colour in all panels. "C0", "C1" and so on are matplotlib's default colours."""
    colours: dict[str, str] = {}
    for bars in panels.values():
        for group in bars.values():
            for series in group:
                colours.setdefault(series, f"C{len(colours)}")
    return colours


def _draw_panel(axes: Axes, title: str, bars: Bars, colours: Mapping[str, str]) -> dict[str, BarContainer]:
    """Returns one bar of each series, for the legend."""
    width = _GROUP_WIDTH / max(len(colours), 1)
    drawn = {}
    for centre, group in enumerate(bars.values()):
        leftmost = centre - (len(group) - 1) / 2 * width
        for index, (series, value) in enumerate(group.items()):
            x = leftmost + index * width
            if isinstance(value, str):
                axes.text(x, 0, f" {value}", rotation=90, ha="center", va="bottom", color=colours[series], fontsize=8)
            else:
                drawn[series] = axes.bar(x, value, width, color=colours[series])
                label = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
                axes.bar_label(drawn[series], [label], fontsize=7)
    axes.set_xticks(range(len(bars)), list(bars))
    axes.set_xlim(-0.55, len(bars) - 0.45)
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(y=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    return drawn
