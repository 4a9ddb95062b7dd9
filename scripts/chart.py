"""Draws the results of scripts/compare as SVG: one small bar chart for each piece of work."""

from typing import NamedTuple
from xml.sax.saxutils import escape

WIDTH, LABEL, LONGEST_BAR, ROW, HEADING, MARGIN = 440, 130, 220, 19, 44, 16
OURS, THEIRS = "#c2410c", "#94a3b8"


class Panel(NamedTuple):
    title: str
    unit: str
    figures: dict[str, float]


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def draw_panel(panel: Panel, left: float, top: float) -> list[str]:
    shapes = [text(left, top + 24, panel.title, 'font-weight="bold" font-size="14"')]
    longest = max(panel.figures.values())
    for row, (name, value) in enumerate(sorted(panel.figures.items(), key=lambda item: item[1])):
        x, y = left + LABEL, top + HEADING + row * ROW
        length = max(1, LONGEST_BAR * value / longest)
        colour = OURS if name.startswith("rmi") else THEIRS
        figure = f"{value:.3g}" if value < 100 else f"{value:,.0f}"
        shapes += [
            text(x - 8, y + 4, name, 'text-anchor="end"'),
            f'<rect x="{x}" y="{y - 7}" width="{length:.1f}" height="14" fill="{colour}"/>',
            text(x + length + 6, y + 4, f"{figure} {panel.unit}"),
        ]
    return shapes


def draw(panels: list[Panel]) -> str:
    shapes, top = [], 0
    for first in range(0, len(panels), 2):
        pair = panels[first : first + 2]
        for column, panel in enumerate(pair):
            shapes += draw_panel(panel, MARGIN + column * WIDTH, top)
        top += HEADING + ROW * max(len(panel.figures) for panel in pair)
    shapes.append(text(MARGIN, top + 14, "Time taken: shorter is better.", 'fill="#475569"'))
    width, height = 2 * WIDTH + MARGIN, top + 28
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )
