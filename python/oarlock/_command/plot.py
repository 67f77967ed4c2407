"""The plot of `oarlock scale`, as SVG."""

import html
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

# Okabe and Ito's, which readers who are colour-blind can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_TITLES = ("Time (s)", "Speed-up", "Efficiency (%)")
_PANEL, _WIDTH, _HEIGHT, _LEFT, _TOP, _LINE = 320, 250, 200, 55, 70, 20


class Point(NamedTuple):
    nodes: int
    seconds: float
    speedup: float
    efficiency: float


def _text(x: float, y: float, text: str, anchor: str = "middle", style: str = "") -> str:
    printable = "".join(each if each.isprintable() else " " for each in text)
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{html.escape(printable)}</text>'


def _line(points: list[tuple[float, float]], colour: str, style: str = "") -> str:
    return f'<polyline points="{" ".join(f"{x:.1f},{y:.1f}" for x, y in points)}" fill="none" stroke="{colour}" {style}/>'


def _panel(column: int, curves: list[list[Point]], counts: list[int]) -> Iterator[str]:
    left, span = _LEFT + (column - 1) * _PANEL, math.log(counts[-1] / counts[0])
    ideal = [(nodes, nodes / counts[0] if column == 2 else 100.0) for nodes in counts if column > 1]
    highest = max([*(point[column] for curve in curves for point in curve), *(value for _, value in ideal)])
    unit = 10 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5.001 >= highest)
    ticks = [step * index for index in range(math.ceil(highest / step) + 1)]

    def place(nodes: int, value: float) -> tuple[float, float]:
        across = math.log(nodes / counts[0]) / span if span else 0.5
        return left + 10 + across * (_WIDTH - 20), _TOP + _HEIGHT * (1 - value / ticks[-1])

    yield _text(left + _WIDTH / 2, _TOP - 14, _TITLES[column - 1], style='font-weight="bold"')
    for tick in ticks:
        y = place(counts[0], tick)[1]
        yield _line([(left, y), (left + _WIDTH, y)], "#e2e2e2") + _text(left - 6, y + 4, f"{tick:g}", "end")
    yield from (_text(place(nodes, 0)[0], _TOP + _HEIGHT + 18, str(nodes)) for nodes in counts)
    yield _text(left + _WIDTH / 2, _TOP + _HEIGHT + 36, "nodes")
    yield _line([place(*point) for point in ideal], "#888", 'stroke-dasharray="4 4"')
    for curve, colour in zip(curves, itertools.cycle(_COLOURS), strict=False):
        points = [place(point.nodes, point[column]) for point in curve]
        yield _line(points, colour, 'stroke-width="2"')
        yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3.5" fill="{colour}"/>' for x, y in points)


def svg(title: str, curves: dict[str, list[Point]]) -> str:
    counts = sorted({point.nodes for curve in curves.values() for point in curve})
    parts = [_text(_LEFT, 26, title, "start", 'font-size="16" font-weight="bold"')]
    for column in (1, 2, 3) if counts else ():
        parts += _panel(column, list(curves.values()), counts)
    y = _TOP + _HEIGHT + 44
    for label, colour in [*zip(curves, itertools.cycle(_COLOURS), strict=False), ("ideal", "#888")]:
        y += _LINE
        parts += (
            _line([(_LEFT, y - 4), (_LEFT + 20, y - 4)], colour, 'stroke-width="3"'),
            _text(_LEFT + 28, y, label, "start"),
        )
    size = f'width="{3 * _PANEL + 10}" height="{y + _LINE}"'
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#222">'
    )
    return "\n".join([opening, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
