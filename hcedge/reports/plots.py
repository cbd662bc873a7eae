"""Plots on the unit square, as inline SVG."""

from collections.abc import Iterable
from dataclasses import dataclass
from xml.etree.ElementTree import Element

import numpy as np

from hcedge.arrays import Floats
from hcedge.reports.markup import tag

BLUE, RED, GREY = "#1f63c6", "#c9372c", "#8993a4"

_GRID_COLOUR = "#e6eaf0"
_LEFT, _TOP, _SIDE = 52, 28, 330
_TICKS = np.linspace(0, 1, 6)
_LABEL_OFFSET = 7
_LABEL_WIDTH, _LABEL_HEIGHT = 30, 13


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
        viewBox="0 0 400 400",
        role="img",
        aria_label=title,
    )


def line(x: Floats | list[float], y: Floats | list[float], colour: str, width: int = 2) -> Element:
    points = " ".join(f"{a},{b}" for a, b in _points(x, y))
    return tag("polyline", points=points, fill="none", stroke=colour, stroke_width=width)


def dots(x: Floats | list[float], y: Floats | list[float], colour: str, radius: float = 2.5) -> Element:
    return tag("g", *(tag("circle", cx=a, cy=b, r=radius) for a, b in _points(x, y)), fill=colour, fill_opacity=0.7)


def markers(points: Iterable[Marker]) -> Element:
    """Draw labelled points. A label that would overlap an earlier one is left out, and earlier points are on top."""
    drawn: list[Element] = []
    labelled: list[tuple[float, float]] = []
    for point in points:
        ((x, y),) = _points([point.x], [point.y])
        drawn.append(tag("circle", tag("title", point.details), cx=x, cy=y, r=4, fill=point.colour))
        if all(abs(x - a) > _LABEL_WIDTH or abs(y - b) > _LABEL_HEIGHT for a, b in labelled):
            labelled.append((x, y))
            right = x + _LABEL_WIDTH < _LEFT + _SIDE
            place = {"x": x + (_LABEL_OFFSET if right else -_LABEL_OFFSET), "y": y + _LABEL_HEIGHT}
            drawn.append(tag("text", point.label, **place, text_anchor="start" if right else "end", fill=point.colour))
    return tag("g", *reversed(drawn))


def _points(x: Floats | list[float], y: Floats | list[float]) -> list[tuple[float, float]]:
    """Round positions to half a pixel and drop repeats, so that a page does not grow with the number of memes."""
    positions = np.round(np.stack([_LEFT + _SIDE * np.array(x), _TOP + _SIDE * (1 - np.array(y))], axis=1) * 2) / 2
    return list(dict.fromkeys(map(tuple, positions.tolist())))
