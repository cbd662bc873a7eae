"""Finding the parts of a frame that the image tower should see.

The tower squashes its input to a small square, so padding or an app's interface leaves little of a meme. Plain margins
hold nothing, so they are cut off, which costs no further run of the tower. Anything else around a picture might matter,
so a picture inside other surroundings, and each panel of a long strip, is scored in addition to the whole.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from hcedge.arrays import Pixels
from hcedge.inputs.outlines import find_outlined

# Raise this whenever a change here moves any box, because cached training features are keyed by it.
PICTURES_VERSION = 2
MAX_PICTURES = 8

_GRID_POINTS = 128  # along each side
_MIN_SIDE_PIXELS = 24
_TOLERANCE = 20  # of a margin's colour, in levels of 255, which allows for JPEG noise
_STRIP_ASPECT = 3
_MIN_STRIP_PIXELS = 100  # A narrower strip is a banner or a line of text, and has no panels.


class Box(NamedTuple):
    """A rectangle, in the form that `Image.crop` takes."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def area(self) -> int:
        return self.width * self.height


def find_pictures(frame: Image.Image) -> list[Box]:
    """Return the boxes to score in an RGB frame, with the most likely picture first.

    A picture inside other surroundings comes first. Next is the whole frame without its plain margins, which is the
    only box of an ordinary meme. The panels of a long strip come last.
    """
    pictures = [whole := trim(frame, Box(0, 0, *frame.size))]
    if min(whole.width, whole.height) >= 2 * _MIN_SIDE_PIXELS and (inner := find_outlined(frame, whole)):
        pictures.insert(0, trim(frame, Box(*inner)))
    return pictures + _panels(whole, MAX_PICTURES - len(pictures))


def _sample(frame: Image.Image, box: Box, columns: int = _GRID_POINTS, rows: int = _GRID_POINTS) -> Pixels:
    return np.asarray(frame.resize((min(columns, box.width), min(rows, box.height)), Image.Resampling.NEAREST, box))


def _bounds(points: Pixels, margin: NDArray[np.int_]) -> Box | None:
    """Return the box around the points that differ from the margin's colour."""
    levels = (margin + np.array([[-_TOLERANCE], [_TOLERANCE]])).clip(0, 255).astype(np.uint8)
    low, high = np.tile(levels, points.shape[1])
    differs = points.reshape(len(points), -1) - low > high - low  # A level below `low` wraps around.
    rows, columns = np.flatnonzero(differs.any(axis=1)).tolist(), (np.flatnonzero(differs.any(axis=0)) // 3).tolist()
    return Box(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1) if rows else None


def trim(frame: Image.Image, box: Box, layers: int = 2) -> Box:
    """Cut off a margin of one colour, and then a second one, which is the meme's own inside the padding.

    A margin on any side includes one of two opposite corners. A white, grey or black one may be on one side only. A
    coloured one must reach both corners, because a coloured band along one side is often the sky or a flag's stripe.
    """
    grid = _sample(frame, box)
    first, last = grid[0, 0].astype(int), grid[-1, -1].astype(int)
    greys = [colour for colour in (first, last) if np.ptp(colour) <= _TOLERANCE]
    for colour in [first] if np.abs(first - last).max() <= _TOLERANCE else greys:
        inner = _content(frame, box, grid, colour)
        if inner != box and min(inner.width, inner.height) >= _MIN_SIDE_PIXELS:
            return trim(frame, inner, layers - 1) if layers > 1 else inner
    return box


def _content(frame: Image.Image, box: Box, grid: Pixels, margin: NDArray[np.int_]) -> Box:
    """Find the box around all that differs from the margin's colour: on the grid, and then in the lines just outside.

    Exact edges give a padded meme the very pixels of the original, and so the same score.
    """
    if not (points := _bounds(grid, margin)):
        return box
    sides, reach = list(box), list(box)
    for side, point in enumerate(points):
        axis, is_end = side % 2, side // 2
        step = (box[axis + 2] - box[axis]) / grid.shape[1 - axis]
        if 0 < point < grid.shape[1 - axis]:
            before, after = (int(box[axis] + (point + shift) * step) + is_end for shift in (-0.5, 0.5))
            sides[side], reach[side] = (before, after) if is_end else (after, before)
    known = Box(*sides)
    for side, name in enumerate(Box._fields):
        if reach[side] != known[side]:
            band = known._replace(**{name: reach[side], Box._fields[side - 2]: known[side]})
            lines = _sample(frame, band, **{"rows" if side % 2 else "columns": abs(reach[side] - known[side])})
            if found := _bounds(lines, margin):
                sides[side] = band[side % 2] + found[side]
    return Box(*sides)


def _panels(box: Box, most: int) -> list[Box]:
    """Cover a long strip with evenly spaced squares. If that would take more than `most`, the panels get longer."""
    short, long = sorted((box.width, box.height))
    if long < _STRIP_ASPECT * short or short < _MIN_STRIP_PIXELS:
        return []
    count = min(math.ceil(long / short), most)
    length = max(short, math.ceil(long / count))
    starts = [round(index * (long - length) / (count - 1)) for index in range(count)]
    if box.height > box.width:
        return [box._replace(top=box.top + start, bottom=box.top + start + length) for start in starts]
    return [box._replace(left=box.left + start, right=box.left + start + length) for start in starts]
