"""Plots on the unit square, as inline SVG."""

from xml.etree.ElementTree import Element

import numpy as np

from hcedge.arrays import Floats
from hcedge.reports.markup import tag

BLUE, RED, GREY = "#1f63c6", "#c9372c", "#8993a4"

_LEFT, _TOP, _SIDE = 52, 28, 330


def plot(title: str, x_name: str, y_name: str, *marks: Element) -> Element:
    axes = []
    for tick in np.linspace(0, 1, 6):
        ((x, y),) = _points([tick], [tick])
        axes += [
            line([tick, tick], [0, 1], "#e6eaf0", 1),
            line([0, 1], [tick, tick], "#e6eaf0", 1),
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


def _points(x: Floats | list[float], y: Floats | list[float]) -> list[tuple[float, float]]:
    """Positions to half a pixel, each once, so that the page's size does not grow with the number of memes."""
    positions = np.round(np.stack([_LEFT + _SIDE * np.array(x), _TOP + _SIDE * (1 - np.array(y))], axis=1) * 2) / 2
    return list(dict.fromkeys(map(tuple, positions.tolist())))
