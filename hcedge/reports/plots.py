"""Plots on the unit square, as inline SVG."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise, product
from xml.etree.ElementTree import Element

import numpy as np

from hcedge.arrays import Floats
from hcedge.reports.markup import tag

BLUE, RED, GREY = "#1f63c6", "#c9372c", "#8993a4"

_GRID_COLOUR = "#e6eaf0"
_SIZE, _LEFT, _TOP, _SIDE = 400, 52, 28, 330
_TICKS = np.linspace(0, 1, 6)
_RADIUS, _HALF_CHARACTER, _HALF_LINE = 4, 3.5, 8
_GAPS = (_RADIUS + 1, _RADIUS + 5)
_DIRECTIONS = ((1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1))


@dataclass(frozen=True)
class Marker:
    """A point with a short label beside it, and a longer text that shows under the pointer."""

    x: float
    y: float
    label: str
    details: str
    colour: str = BLUE


def plot(title: str, x_name: str, y_name: str, *marks: Element) -> Element:
    axes = []
    for tick in _TICKS:
        ((x, y),) = _points([tick], [tick])
        axes += [
            line([tick, tick], [0, 1], _GRID_COLOUR, 1),
            line([0, 1], [tick, tick], _GRID_COLOUR, 1),
            tag("text", f"{tick:g}", x=x, y=_TOP + _SIDE + 16, text_anchor="middle"),
            tag("text", f"{tick:g}", x=_LEFT - 6, y=y + 4, text_anchor="end"),
        ]
    middle = _SIDE / 2
    return tag(
        "svg",
        tag("text", title, x=_LEFT, y=16, font_weight="bold"),
        tag("text", x_name, x=_LEFT + middle, y=_TOP + _SIDE + 36, text_anchor="middle"),
        tag("text", y_name, transform=f"translate(14 {_TOP + middle}) rotate(-90)", text_anchor="middle"),
        *axes,
        *marks,
        viewBox=f"0 0 {_SIZE} {_SIZE}",
        role="img",
        aria_label=title,
    )


def line(x: Floats | list[float], y: Floats | list[float], colour: str, width: int = 2) -> Element:
    points = " ".join(f"{a},{b}" for a, b in _points(x, y))
    return tag("polyline", points=points, fill="none", stroke=colour, stroke_width=width)


def dots(x: Floats | list[float], y: Floats | list[float], colour: str, radius: float = 2.5) -> Element:
    return tag("g", *(tag("circle", cx=a, cy=b, r=radius) for a, b in _points(x, y)), fill=colour, fill_opacity=0.7)


def markers(points: Iterable[Marker], *curves: tuple[Floats | list[float], Floats | list[float]]) -> Element:
    """Draw points, each with its label at the nearest place that is clear of the curves, the points and other labels.

    Earlier points choose first and are on top. A label that finds no such place is left out.
    """
    placed = [(point, _points([point.x], [point.y])[0]) for point in points]
    taken = np.ones((2 * _SIZE, 2 * _SIZE), bool)  # These are the pixels, as [x, y], that a label may not cover.
    taken[_LEFT : _LEFT + _SIDE, _TOP : _TOP + _SIDE] = False
    for curve in curves:
        for start, end in pairwise(_points(*curve)):
            taken[tuple(np.linspace(start, end, 2 + 2 * int(math.dist(start, end))).round().astype(int).T)] = True
    for _, (x, y) in placed:
        taken[_box(x, y, _RADIUS, _RADIUS)] = True
    drawn = []
    for point, (x, y) in placed:
        drawn.append(tag("circle", tag("title", point.details), cx=x, cy=y, r=_RADIUS, fill=point.colour))
        half = len(point.label) * _HALF_CHARACTER + 2
        for gap, (right, down) in product(_GAPS, _DIRECTIONS):
            a, b = x + right * (gap + half), y + down * (gap + _HALF_LINE)
            if not taken[box := _box(a, b, half, _HALF_LINE)].any():
                taken[box] = True
                drawn.append(tag("text", point.label, x=a, y=b + 4, text_anchor="middle", fill=point.colour))
                break
    return tag("g", *reversed(drawn))


def _box(x: float, y: float, half_width: float, half_height: float) -> tuple[slice, slice]:
    return slice(round(x - half_width), round(x + half_width)), slice(round(y - half_height), round(y + half_height))


def _points(x: Floats | list[float], y: Floats | list[float]) -> list[tuple[float, float]]:
    """Round positions to half a pixel and drop repeats, so that a page does not grow with the number of memes."""
    positions = np.round(np.stack([_LEFT + _SIDE * np.array(x), _TOP + _SIDE * (1 - np.array(y))], axis=1) * 2) / 2
    return list(dict.fromkeys(map(tuple, positions.tolist())))
