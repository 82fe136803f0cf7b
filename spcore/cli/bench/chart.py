"""Bar charts of benchmark results."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

# group -> series -> a value, or a word that says why there is none
Bars = Mapping[str, Mapping[str, float | str]]


def draw_bars(panels: Mapping[str, Bars], path: Path) -> None:
    """One panel of grouped bars under each title. The file's suffix chooses the format."""
    from matplotlib.figure import Figure

    series = list(dict.fromkeys(name for bars in panels.values() for group in bars.values() for name in group))
    groups = max(map(len, panels.values()))
    figure = Figure(figsize=(max(1.5 * groups, 6), 2.8 * len(panels) + 0.4), layout="constrained")
    width, handles = 0.85 / max(len(series), 1), {}
    for axes, (title, bars) in zip(figure.subplots(len(panels), squeeze=False)[:, 0], panels.items(), strict=True):
        for middle, group in enumerate(bars.values()):
            for index, (name, value) in enumerate(group.items()):
                place, colour = middle + (index - (len(group) - 1) / 2) * width, f"C{series.index(name)}"
                if isinstance(value, str):
                    axes.text(place, 0, f" {value}", rotation=90, ha="center", va="bottom", color=colour, fontsize=8)
                    continue
                handles[name] = axes.bar(place, value, width, color=colour)
                axes.bar_label(handles[name], [f"{value:,.0f}" if value >= 100 else f"{value:.3g}"], fontsize=7)
        axes.set_xticks(range(len(bars)), list(bars))
        axes.set_xlim(-0.55, len(bars) - 0.45)
        axes.set_title(title, loc="left", fontsize=10)
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    if handles:
        figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=len(handles), frameon=False)
    figure.savefig(path, dpi=130)
